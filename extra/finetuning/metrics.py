"""Figures by step, in the event files that TensorBoard opens."""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path


class Metrics:
    def __init__(self, folder: Path, first_step: int) -> None:
        """Whatever an earlier run wrote from `first_step` on is no longer shown."""
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event, self._writer = event_pb2.Event, EventFileWriter(str(folder))
        start = {"status": event_pb2.SessionLog.START}
        self._writer.add_event(
            self._event(wall_time=time.time(), step=first_step, session_log=start)
        )

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        summary = {"value": [{"tag": tag, "simple_value": each} for tag, each in figures.items()]}
        self._writer.add_event(self._event(wall_time=time.time(), step=step, summary=summary))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
