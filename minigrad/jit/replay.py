"""Recorded steps over a planned arena, replayed as few native calls."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any, ClassVar

from minigrad.engine import execute
from minigrad.engine.execute import Step
from minigrad.helpers import DEBUG, JIT
from minigrad.runtime.backend import Call, Launch
from minigrad.runtime.buffer import Buffer
from minigrad.runtime.devices import Device

# Arguments keep returning to a few addresses, and pointing a graph at others takes as long as a
# small kernel. So a replay makes several copies of its graphs, each for a set of addresses.
_MOST_COPIES = 3


def stepwise() -> bool:
    """Whether steps must run one at a time."""
    return bool(execute.observers) or DEBUG.value >= 2 or JIT.value == 2


def _graph_device(step: Step) -> str | None:
    recorded = step.external and step.external.in_graph and Device[step.device].records_calls
    return step.device if step.program or recorded else None


class Replay:
    """Each run of steps that one device can record is a graph. The rest run between the graphs."""

    supervisor: ClassVar[Callable[[Replay], None] | None] = None  # the profiler; it calls `launch`

    def __init__(
        self,
        steps: list[Step],
        addresses: dict[int, int],
        sizes: dict[int, tuple[str, int]],
        moving: Collection[int],
        arenas: dict[str, Buffer],
    ) -> None:
        """By slot, each buffer has an address or else, as a temporary, a device and a size.
        Only the `moving` slots get other addresses later."""
        from minigrad.engine.plan import place_temporaries

        self.steps, self.addresses, self.name = steps, addresses, "a function"
        temporaries = {x: sizes[x] for step in steps for x in step.slots if x not in addresses}
        places, needed = place_temporaries(steps, temporaries)
        for device, size in needed.items():
            if device not in arenas or arenas[device].nbytes < size:
                arenas[device] = Buffer(Device[device], size)
        self._arenas = [arenas[device] for device in needed]
        self.sizes = {slot: size for slot, (_, size) in temporaries.items()}
        addresses |= {slot: arenas[device].address + at for slot, (device, at) in places.items()}

        graphed = [step for step in steps if _graph_device(step)]
        self._work = (
            len(graphed),
            sum(s.operations for s in graphed),
            sum(s.nbytes for s in graphed),
        )
        self._calls = [step.external for step in graphed if step.external]
        # A recorded call cannot be rebound, so a moving slot is copied to and from a fixed one.
        self._fixed: dict[int, Buffer] = {}
        for step in (step for step in graphed if step.external):
            for slot, node in zip(step.slots, step.kernels[0].parameters, strict=True):
                if slot in moving and slot not in self._fixed:
                    self._fixed[slot] = Buffer(Device[step.device], node.nbytes)
                    addresses[slot] = self._fixed[slot].address
        self._copied_out = {x for s in steps for x in s.slots[: s.written] if x in self._fixed}

        self._runs = [(name, list(run)) for name, run in itertools.groupby(steps, _graph_device)]
        self._uses: dict[int, list[tuple[int, int]]] = {slot: [] for slot in moving}
        for number, (name, run) in enumerate(self._runs):
            for position, step in enumerate(run if name else ()):
                for slot in self._uses.keys() & step.slots:
                    self._uses[slot].append((number, position))
        self._copies = [self._segments()]  # the most recently used first
        self._bound = [{slot: addresses[slot] for slot in moving}]
        self.segments = self._copies[0]

    def _segments(self) -> list[Any]:
        return [Device[x].graph(self._launches(run)) if x else run for x, run in self._runs]

    def _launches(self, steps: list[Step]) -> list[Launch | Call]:
        launches: list[Launch | Call] = []
        written: set[int] = set()
        for step in steps:
            pointers = [self.addresses[slot] for slot in step.slots]
            if program := step.program:
                if any(pointers[place] in written for place in program.early_reads):
                    program = dataclasses.replace(program, dependent_launch=False)
                launches.append(Launch(program, pointers))
            elif call := step.external:
                backend = Device[step.device]
                launches.append(
                    Call(functools.partial(call.launch, backend, pointers[0], pointers[1:]))
                )
            written.update(pointers[: step.written])
        return launches

    def run(self, moved: dict[int, int]) -> None:
        """Runs once, with these addresses in the moving slots."""
        if self._fixed:
            for slot, buffer in self._fixed.items():
                buffer.backend.copy(buffer.address, moved[slot], buffer.nbytes)
            outside, moved = moved, moved | {slot: x.address for slot, x in self._fixed.items()}
        self.addresses.update(moved)
        if moved not in self._bound and len(self._bound) < _MOST_COPIES and not self._calls:
            self._bound.append(moved)
            self._copies.append(self._segments())
        used = self._bound.index(moved) if moved in self._bound else -1
        bound, self.segments = self._bound.pop(used), self._copies.pop(used)
        self._bound.insert(0, moved)
        self._copies.insert(0, self.segments)
        if used < 0:
            stale = (
                use for slot in moved if moved[slot] != bound[slot] for use in self._uses[slot]
            )
            for number, position in dict.fromkeys(stale):
                pointers = [self.addresses[slot] for slot in self._runs[number][1][position].slots]
                self.segments[number].rebind(position, pointers)
        (Replay.supervisor or Replay.launch)(self)
        for slot in self._copied_out:
            buffer = self._fixed[slot]
            buffer.backend.copy(outside[slot], buffer.address, buffer.nbytes)

    def launch(self) -> None:
        if stepwise():
            execute.run_steps(self.steps, self.addresses)
            return
        for call in self._calls:
            call.queued()
        for segment in self.segments:
            if isinstance(segment, list):
                execute.run_steps(segment, self.addresses)
            else:
                segment.replay()
        execute.count(*self._work)
