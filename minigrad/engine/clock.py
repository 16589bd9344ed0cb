"""Where the host's time goes, for the profiler."""

from __future__ import annotations

import time
from typing import ClassVar

ACTIVITIES = ("tracing", "scheduling", "compiling", "capturing", "guards", "replaying", "running")


class HostClock:
    """Each moment counts for the innermost activity. They all run under the engine's lock."""

    current: ClassVar[HostClock | None] = None

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self.captures: list[tuple[str, str, float]] = []  # the function, the reason, the seconds
        self.activity: str | None = None
        self._since = 0.0

    def switch(self, activity: str | None) -> None:
        now = time.perf_counter()
        if self.activity:
            self.seconds[self.activity] += now - self._since
        self.activity, self._since = activity, now


class spent_on:
    def __init__(self, activity: str) -> None:
        self.activity, self.clock = activity, HostClock.current

    def __enter__(self) -> None:
        if self.clock:
            self.outer = self.clock.activity
            # What runs inside a launch is the profiler's own measuring.
            self.clock.switch("running" if self.outer == "running" else self.activity)

    def __exit__(self, *exception: object) -> None:
        if self.clock:
            self.clock.switch(self.outer)
