"""Recorded steps over a planned arena, replayed as few native calls."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from typing import ClassVar

from minigrad.engine import execute
from minigrad.engine.execute import Step
from minigrad.helpers import JIT
from minigrad.runtime.backend import Call, Graph, Launch
from minigrad.runtime.buffer import Buffer
from minigrad.runtime.devices import Device


def stepwise() -> bool:
    return execute.observed() or JIT.value == 2


def _graph_device(step: Step) -> str | None:
    recorded = step.external and step.external.in_graph and Device[step.device].records_calls
    return step.device if step.program or recorded else None


class Replay:
    """Each run of steps that one device can record is a graph. The rest run between the graphs."""

    supervisor: ClassVar[Callable[[Replay], None] | None] = None  # the profiler; it calls `launch`

    def __init__(
        self,
        steps: list[Step],
        addresses: list[int],
        spans: Mapping[int, tuple[int, int]],
        moving: Container[int | None] = (),
        leading: int = 0,
    ) -> None:
        """Only the `moving` slots are ever rebound. The first `leading` steps stay out of the
        graphs, so that they can be started early."""
        self.steps, self.addresses, self.leading = steps, addresses, steps[:leading]
        self.name, self.spans = "a function", spans
        steps = steps[leading:]
        self.segments: list[Graph | list[Step]] = []
        self.uses: dict[int, list[tuple[Graph, int, Step]]] = defaultdict(list)
        graphed = [step for step in steps if _graph_device(step)]
        self.calls = [step.external for step in graphed if step.external]
        # A recorded call cannot be rebound, so a moving slot is copied to and from a fixed one.
        self.fixed: dict[int, Buffer] = {}
        self.outside: dict[int, int] = {}
        for step in (step for step in graphed if step.external):
            for slot, node in zip(step.slots, step.kernels[0].parameters, strict=True):
                if slot in moving and slot not in self.fixed:
                    self.fixed[slot] = Buffer(Device[step.device], node.nbytes)
                    self.outside[slot], addresses[slot] = addresses[slot], self.fixed[slot].address
        self.changed = {s for step in steps for s in step.slots[: step.written] if s in self.fixed}
        self.work = len(graphed), sum(s.operations for s in graphed), sum(s.nbytes for s in graphed)
        for device, group in itertools.groupby(steps, _graph_device):
            run = list(group)
            if not device:
                self.segments.append(run)
                continue
            graph = Device[device].graph(self._launches(run))
            self.segments.append(graph)
            for position, step in enumerate(run):
                for slot in set(step.slots):
                    self.uses[slot].append((graph, position, step))

    def _launches(self, steps: list[Step]) -> list[Launch | Call]:
        launches: list[Launch | Call] = []
        written: set[int] = set()
        for step in steps:
            pointers = self._pointers(step)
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

    def _pointers(self, step: Step) -> list[int]:
        return [self.addresses[slot] for slot in step.slots]

    def rebind(self, addresses: Mapping[int, int]) -> None:
        stale = []
        for slot, address in addresses.items():
            if slot in self.fixed:
                self.outside[slot] = address
            elif self.addresses[slot] != address:
                self.addresses[slot] = address
                stale += self.uses[slot]
        for graph, position, step in dict.fromkeys(stale):
            graph.rebind(position, self._pointers(step))

    def run(self, started: bool = False) -> None:
        for slot, buffer in self.fixed.items():
            buffer.backend.copy(buffer.address, self.outside[slot], buffer.nbytes)
        if Replay.supervisor and not started:
            Replay.supervisor(self)
        else:
            self.launch(started)
        for slot in self.changed:
            buffer = self.fixed[slot]
            buffer.backend.copy(self.outside[slot], buffer.address, buffer.nbytes)

    def launch(self, started: bool = False) -> None:
        if stepwise():
            execute.run_steps(self.steps, self.addresses)
            return
        if started:
            for step in self.leading:
                execute.count(1, step.operations, step.nbytes)
        elif self.leading:
            execute.run_steps(self.leading, self.addresses)
        for call in self.calls:
            call.queued()
        for segment in self.segments:
            if isinstance(segment, list):
                execute.run_steps(segment, self.addresses)
            else:
                segment.replay()
        execute.count(*self.work)
