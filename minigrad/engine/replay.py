"""Recorded steps over a planned arena, replayed as few native calls."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from minigrad.engine import execute
from minigrad.engine.execute import Step
from minigrad.helpers import JIT
from minigrad.runtime.backend import Graph, Launch
from minigrad.runtime.devices import Device


def dependencies(steps: Sequence[Step], spans: Mapping[int, tuple[int, int]]) -> list[list[int]]:
    """For each step, the earlier ones that it must wait for, leaving out those implied by others.

    `spans` has the addresses of slots that share an arena; any other slot overlaps nothing.
    """
    edges = sorted({edge for span in spans.values() for edge in span})
    writer: dict[object, int] = {}
    readers: dict[object, list[int]] = defaultdict(list)
    ancestors: list[int] = []
    result = []
    for position, step in enumerate(steps):
        direct = set()
        for place, slot in reversed(list(enumerate(step.slots))):
            ends = [bisect.bisect_left(edges, edge) for edge in spans.get(slot, ())]
            for piece in range(*ends) if ends else [("slot", slot)]:
                direct.add(writer.get(piece, position))
                if place < step.written:
                    direct.update(readers.pop(piece, ()))
                    writer[piece] = position
                else:
                    readers[piece].append(position)
        reached, needed = 0, []
        for earlier in sorted(direct - {position}, reverse=True):
            if not reached >> earlier & 1:
                needed.append(earlier)
                reached |= ancestors[earlier] | 1 << earlier
        ancestors.append(reached)
        result.append(needed)
    return result


def stepwise() -> bool:
    return execute.observed() or JIT.value == 2


class Replay:
    """Each run of kernels on one device is a graph. Copies and calls run between the graphs."""

    def __init__(
        self,
        steps: list[Step],
        addresses: list[int],
        spans: Mapping[int, tuple[int, int]],
        leading: int = 0,
    ) -> None:
        """The first `leading` steps stay out of the graphs, so that they can be started early."""
        self.steps, self.addresses, self.leading = steps, addresses, steps[:leading]
        steps = steps[leading:]
        self.segments: list[Graph | list[Step]] = []
        self.uses: dict[int, list[tuple[Graph, int, Step]]] = defaultdict(list)
        graphed = [step for step in steps if step.program]
        self.work = len(graphed), sum(s.operations for s in graphed), sum(s.nbytes for s in graphed)
        for device, group in itertools.groupby(steps, lambda step: step.program and step.device):
            run = list(group)
            if not device:
                self.segments.append(run)
                continue
            launches = [
                Launch(step.program, self._pointers(step), after)
                for step, after in zip(run, dependencies(run, spans), strict=True)
                if step.program
            ]
            graph = Device[device].graph(launches)
            self.segments.append(graph)
            for position, step in enumerate(run):
                for slot in set(step.slots):
                    self.uses[slot].append((graph, position, step))

    def _pointers(self, step: Step) -> list[int]:
        return [self.addresses[slot] for slot in step.slots]

    def rebind(self, addresses: Mapping[int, int]) -> None:
        stale = []
        for slot, address in addresses.items():
            if self.addresses[slot] != address:
                self.addresses[slot] = address
                stale += self.uses[slot]
        for graph, position, step in dict.fromkeys(stale):
            graph.rebind(position, self._pointers(step))

    def run(self, started: bool = False) -> None:
        if stepwise():
            execute.run_steps(self.steps, self.addresses)
            return
        if started:
            for step in self.leading:
                execute.count(1, step.operations, step.nbytes)
        elif self.leading:
            execute.run_steps(self.leading, self.addresses)
        for segment in self.segments:
            if isinstance(segment, list):
                execute.run_steps(segment, self.addresses)
            else:
                segment.replay()
        execute.count(*self.work)
