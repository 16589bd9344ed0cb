"""Stages, how they read one another, and the groups that they are merged into."""

from __future__ import annotations

import enum
import heapq
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from minigrad.ir.index import flatten, variable
from minigrad.ir.lower import Lowering
from minigrad.ir.node import Node
from minigrad.ir.ops import Op
from minigrad.ir.simplify import without_reshapes
from minigrad.schedule.kernel import Kernel, body_of, loop_size, read_sources, structure_of
from minigrad.schedule.stages import cost_of
from minigrad.schedule.storage import Storage


class Access(enum.Enum):
    """Which element of an input a stage reads, given the element that its loop is on."""

    SAME = enum.auto()
    ROW = enum.auto()
    COLUMN = enum.auto()
    OTHER = enum.auto()


UNFUSED = frozenset({Op.ATTENTION, Op.SCAN, Op.SORT, Op.COPY, Op.CALL})
# Their results exist only once the whole kernel is done, or are meant to be read from memory.
FINAL = frozenset({Op.CHUNK, Op.SCATTER, Op.CONTIGUOUS})
_SEARCH_LIMIT = 256
_SPACING = 1024


def element_roots(stage: Node) -> list[Node]:
    """What a stage's loop evaluates at each element."""
    looped = stage.op in (Op.REDUCE, Op.CHUNK, Op.SCATTER)
    return list(read_sources(stage)) if looped else [stage]


def _accesses(stage: Node, inputs: list[Node]) -> list[Access]:
    if stage.op in UNFUSED or stage.op is Op.MATMUL:
        return [Access.OTHER] * len(inputs)
    roots = element_roots(stage)
    axes = [variable(f"axis{axis}", size) for axis, size in enumerate(roots[0].shape)]
    position, size = flatten(axes, roots[0].shape), roots[0].size
    lowering = Lowering({node: place for place, node in enumerate(inputs)})
    for root in roots:
        lowering.value(root, axes)
    found: dict[Node, Access] = {}
    for node, index in lowering.loads:
        access = Access.OTHER
        if size % node.size == 0 and index is position // (size // node.size):
            access = Access.SAME if node.size == size else Access.ROW
        elif size % node.size == 0 and index is position % node.size:
            access = Access.COLUMN
        found[node] = access if found.get(node, access) is access else Access.OTHER
    return [found.get(node, Access.OTHER) for node in inputs]


@dataclass(eq=False)
class Group:
    stages: list[Node]
    size: int
    columns: int | None
    rank: int  # above that of every group it depends on
    nodes: int
    cost: int
    parents: set[Group] = field(default_factory=set)
    children: set[Group] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.ops = {stage.op for stage in self.stages}


class Grouping:
    """Starts with a group for each stage. Merging never makes a cycle."""

    def __init__(self, stages: list[Node], storage: Storage) -> None:
        self.stages, self.victims = stages, storage.victims
        self.is_stage, self.outputs = set(stages), set(storage.outputs)
        self.reads: dict[Node, dict[Node, Access]] = {}
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        self.group: dict[Node, Group] = {}
        known: dict[Any, list[Access]] = {}
        for rank, stage in enumerate(stages):
            body, inputs = body_of([stage], self.is_stage)
            key = structure_of(body, set(inputs))
            if key not in known:
                known[key] = _accesses(stage, inputs)
            self.reads[stage] = dict(zip(inputs, known[key], strict=True))
            if len(read_sources(stage)) < len(stage.sources):
                self.reads[stage][storage.victims[stage]] = Access.OTHER
            columns = stage.sources[0].shape[1] if stage.op in (Op.REDUCE, Op.CHUNK) else None
            columns = stage.shape[2] if stage.op is Op.MATMUL else columns
            cost = sum(cost_of(node) for node in body if node not in self.reads[stage])
            group = Group([stage], loop_size(stage), columns, rank * _SPACING, len(body), cost)
            self.group[stage] = group
            for source in self.reads[stage]:
                self.readers[source].append(stage)
                if source in self.group:
                    group.parents.add(self.group[source])
                    self.group[source].children.add(group)

    def groups(self) -> list[Group]:
        return list(dict.fromkeys(map(self.group.__getitem__, self.stages)))

    def is_stored(self, stage: Node, members: set[Node]) -> bool:
        kept = stage in self.outputs or stage.op in FINAL
        return kept or any(reader not in members for reader in self.readers[stage])

    @staticmethod
    def separated(one: Group, other: Group) -> bool:
        """Whether a third group must run between the two. A long search assumes so."""
        early, late = sorted((one, other), key=lambda group: group.rank)
        if all(child.rank >= late.rank for child in early.children):
            return False
        stack = [group for group in late.parents if group.rank > early.rank]
        seen = set(stack)
        while stack and len(seen) < _SEARCH_LIMIT:
            parents = stack.pop().parents
            if early in parents:
                return True
            fresh = [group for group in parents if group.rank > early.rank and group not in seen]
            seen.update(fresh)
            stack += fresh
        return len(seen) >= _SEARCH_LIMIT

    def absorb(self, large: Group, small: Group) -> None:
        large.columns, large.rank = large.columns or small.columns, max(large.rank, small.rank)
        large.stages += small.stages
        large.nodes, large.cost = large.nodes + small.nodes, large.cost + small.cost
        large.ops |= small.ops
        self.group.update(dict.fromkeys(small.stages, large))
        for parent in small.parents:
            parent.children.discard(small)
            parent.children.add(large)
        for child in small.children:
            child.parents.discard(small)
            child.parents.add(large)
        large.parents = (large.parents | small.parents) - {large, small}
        large.children = (large.children | small.children) - {large, small}
        # Taken in the order of their old ranks, each group is visited once, after its parents.
        waiting, raised = [(0, 0, large)], {large}
        while waiting:
            group = heapq.heappop(waiting)[2]
            for child in group.children:
                if child.rank <= group.rank:
                    if child not in raised:
                        raised.add(child)
                        heapq.heappush(waiting, (child.rank, len(raised), child))
                    child.rank = group.rank + 1

    def kernel(self, group: Group, prologue: Group | None = None) -> Kernel:
        first, stages = (
            sorted(each.stages if each else [], key=lambda node: node.serial)
            for each in (prologue, group)
        )
        members = set(stages)
        body, inputs = body_of(first + stages, self.is_stage)
        if Op.CALL in group.ops:  # it takes a pointer for each source, repeated or not
            inputs = [without_reshapes(source) for source in stages[0].sources]
        outputs = [stage for stage in stages if self.is_stored(stage, members)]
        in_step = set(inputs).difference(*(self.reads[stage] for stage in first))
        for stage in stages:
            for source, access in self.reads[stage].items():
                by_row = Op.REDUCE in group.ops and source.size * (group.columns or 0) == group.size
                if access is not Access.SAME and not (access is Access.ROW and by_row):
                    in_step.discard(source)
        position = stages[0].serial
        return Kernel(
            stages, outputs, inputs, body, group.size, group.columns, position, in_step, first
        )
