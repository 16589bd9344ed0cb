"""A run's folder: what was asked for, the last checkpoint and the metrics, beside the result."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from minigrad.atomic import atomic_write, remove_leftovers

from ..text_files import read_json

VERSION = 1


class RunFolder:
    def __init__(self, name: str) -> None:
        self.name, self.path = name, Path(name).expanduser()
        state = self.path / "training"
        self.record, self.checkpoint = state / "run.json", state / "checkpoint.safetensors"
        self.metrics = state / "metrics"

    def earlier(self, resume: bool) -> dict[str, Any]:
        """The settings of the run to resume, if there is one. Refuses a folder that is in use."""
        if self.checkpoint.is_file():
            if not resume:
                raise FileExistsError(f"{self.name} holds a run already; --resume continues it")
        elif not self.record.parent.is_dir() or set(os.listdir(self.path)) != {"training"}:
            if self.path.exists() and (not self.path.is_dir() or os.listdir(self.path)):
                raise FileExistsError(f"{self.name} is neither an empty folder nor a run to resume")
        if not resume or not (self.record.is_file() or self.checkpoint.is_file()):
            return {}
        match read_json(self.record):
            case {"version": int(version)} if version > VERSION:
                raise ValueError(f"{self.record} has version {version}: it needs a newer minigrad")
            case {"version": 1, "settings": dict(settings)}:
                return settings
        raise ValueError(f"{self.record} was not written by minigrad finetune")

    @contextlib.contextmanager
    def claimed(self, settings: dict[str, Any]) -> Iterator[None]:
        """Creates the folder, and keeps other runs out of it."""
        self.record.parent.mkdir(parents=True, exist_ok=True)
        with open(self.record.with_name("lock"), "wb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FileExistsError(f"another run is writing to {self.name}") from None
            except OSError:
                pass  # a file system without locks
            remove_leftovers(self.checkpoint.parent, self.checkpoint.name)
            with atomic_write(self.record) as file:
                record = {"version": VERSION, "settings": settings}
                file.write(json.dumps(record, indent=2).encode())
            yield
