"""What a debugging check found. It waits for the work's end, so that no update is half done."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any


class _Findings:
    def __init__(self) -> None:
        self.error: Exception | None = None
        self.loss_scales: weakref.WeakSet[Any] = weakref.WeakSet()
        self.step_skipped = False  # one of those has fallen, so an overflow did no harm
        self.holds = 0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Treats several schedules as one piece of work."""
        self.holds += 1
        try:
            yield
        finally:
            self.holds -= 1
        raise_finding()


findings = _Findings()


def raise_finding() -> None:
    if (findings.error or findings.step_skipped) and not findings.holds:
        harmless = findings.step_skipped and isinstance(findings.error, FloatingPointError)
        try:
            if findings.error and not harmless:
                raise findings.error.with_traceback(None)
        finally:
            findings.error, findings.step_skipped = None, False
