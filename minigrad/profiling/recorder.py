"""Times launches as they run. Nothing is ever run twice."""

from __future__ import annotations

import itertools
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from minigrad.engine import execute
from minigrad.engine.clock import HostClock, spent_on
from minigrad.engine.execute import Step
from minigrad.helpers import GlobalCounters
from minigrad.jit.replay import Replay, stepwise
from minigrad.profiling.attribution import Attributor, Work
from minigrad.runtime.devices import Device

# These bound what a long program costs in time and memory.
MOST_SAMPLES = 16  # replays timed in each way; later ones run untouched
MOST_IN_ORDER = 20_000  # launches outside replays; later ones are only added up


@dataclass
class Launch:
    work: Work
    samples: list[float]  # seconds, one for each replay that was timed kernel by kernel
    memory: int  # the bytes in use while it ran
    calls: int = 1


@dataclass
class Section:
    """One captured step, or all that ran outside replays."""

    name: str
    launches: list[Launch] = field(default_factory=list)
    overflow: dict[Work, Launch] = field(default_factory=dict)
    replays: int = 0
    whole: list[float] = field(default_factory=list)  # seconds, of replays that ran in one piece


def _idle_bytes(replay: Replay) -> list[int]:
    """At each step, how far the live intermediates are below their peak."""
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for position, step in enumerate(replay.steps):
        for slot in replay.sizes.keys() & step.slots:
            first.setdefault(slot, position)
            last[slot] = position
    changes = [0] * (len(replay.steps) + 1)
    for slot, position in first.items():
        changes[position] += replay.sizes[slot]
        changes[last[slot] + 1] -= replay.sizes[slot]
    live = list(itertools.accumulate(changes))
    peak = max(live)
    return [peak - each for each in live[:-1]]


def _time_whole(replay: Replay) -> float:
    backends = [Device[name] for name in {step.device for step in replay.steps}]
    if len(backends) == 1:
        return backends[0].measure(replay.launch)

    def wait() -> float:  # no one device's clock sees it all
        for backend in backends:
            backend.synchronize()
        return time.perf_counter()

    start = wait()
    replay.launch()
    return wait() - start


class Recorder:
    def __init__(self) -> None:
        self.outside = Section("outside replays")
        self.steps: list[Section] = []
        self._sections: weakref.WeakKeyDictionary[Replay, Section] = weakref.WeakKeyDictionary()
        self.host = HostClock()
        self._attributor = Attributor()
        self._works: dict[Work, Work] = {}  # equal ones share their memory

    def _timed(self, step: Step, pointers: Sequence[int], run: Callable[[], None]) -> Launch:
        work = self._attributor.describe(step, pointers)
        seconds = Device[step.device].measure(run)
        return Launch(self._works.setdefault(work, work), [seconds], GlobalCounters.mem_used)

    def observe(self, step: Step, pointers: Sequence[int], run: Callable[[], None]) -> None:
        """An observer of steps that run outside replays."""
        launch = self._timed(step, pointers, run)
        if len(self.outside.launches) < MOST_IN_ORDER:
            self.outside.launches.append(launch)
        elif (total := self.outside.overflow.setdefault(launch.work, launch)) is not launch:
            total.samples[0] += launch.samples[0]
            total.calls, total.memory = total.calls + 1, max(total.memory, launch.memory)

    def supervise(self, replay: Replay) -> None:
        """Runs a replay once: in turn kernel by kernel, and whole, as it runs when not profiled."""
        if not replay.steps:
            return
        if replay not in self._sections:
            self._sections[replay] = Section(replay.name)
            self.steps.append(self._sections[replay])
        section, observers = self._sections[replay], execute.observers[:]
        execute.observers.remove(self.observe)
        try:
            with spent_on("running"):
                apart = len(section.launches[0].samples) if section.launches else 0
                if len(section.whole) < apart and not stepwise():
                    section.whole.append(_time_whole(replay))
                elif apart < MOST_SAMPLES:
                    self._time_apart(replay, section)
                else:
                    replay.launch()
                section.replays += 1
        finally:
            execute.observers[:] = observers

    def _time_apart(self, replay: Replay, section: Section) -> None:
        found: list[Launch] = []

        def observe(step: Step, pointers: Sequence[int], run: Callable[[], None]) -> None:
            if section.launches:
                work, seconds = section.launches[len(found)].work, Device[step.device].measure(run)
                found.append(Launch(work, [seconds], GlobalCounters.mem_used))
            else:
                found.append(self._timed(step, pointers, run))

        execute.observers.insert(0, observe)
        replay.launch()
        for launch, idle in zip(found, _idle_bytes(replay), strict=True):
            launch.memory -= idle
        for launch, earlier in zip(found, section.launches, strict=False):
            launch.samples += earlier.samples
            launch.memory = max(launch.memory, earlier.memory)
        section.launches = found
