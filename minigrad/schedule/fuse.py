"""Merges stages into kernels.

Two stages can share a loop when one reads the other only at the element that the loop is on, or at
that element's row. Merging is greedy: first along rows, then into dots, then between siblings.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from minigrad.helpers import FUSE
from minigrad.ir.index import flatten, variable
from minigrad.ir.lower import Lowering
from minigrad.ir.node import Node
from minigrad.ir.ops import Op
from minigrad.schedule.forms import CHUNK_ROWS
from minigrad.schedule.kernel import Kernel, body_of, loop_size, read_sources, structure_of
from minigrad.schedule.stages import cost_of
from minigrad.schedule.storage import Storage


class Access(enum.Enum):
    SAME = enum.auto()
    ROW = enum.auto()
    OTHER = enum.auto()


_UNFUSED = frozenset({Op.ATTENTION, Op.SCAN, Op.COPY, Op.CALL})
# Their results exist only once the whole kernel is done, or are meant to be read from memory.
_FINAL = frozenset({Op.CHUNK, Op.SCATTER, Op.CONTIGUOUS})
_MOST_NODES = 600
_MOST_BUFFERS = 40
_WIDEST_ROW_WITH_CHUNKS = 4096  # column sums are kept in registers
_MOST_EPILOGUE_BYTES = 10  # for each element: more would not fit beside a tile in registers
_MOST_EPILOGUE_COST = 96
_SEARCH_LIMIT = 256
_SPACING = 1024


def _accesses(stage: Node, inputs: list[Node]) -> list[Access]:
    if stage.op in _UNFUSED or stage.op is Op.MATMUL:
        return [Access.OTHER] * len(inputs)
    roots = read_sources(stage) if stage.op in (Op.REDUCE, Op.CHUNK, Op.SCATTER) else [stage]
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
        found[node] = access if found.get(node, access) is access else Access.OTHER
    return [found.get(node, Access.OTHER) for node in inputs]


@dataclass(eq=False)
class _Group:
    stages: list[Node]
    size: int
    columns: int | None
    rank: int  # above that of every group it depends on
    nodes: int
    cost: int
    ops: set[Op]
    chunks: set[int]
    parents: set[_Group] = field(default_factory=set)
    children: set[_Group] = field(default_factory=set)


class _Fuser:
    def __init__(self, stages: list[Node], storage: Storage) -> None:
        self.stages, self.storage = stages, storage
        self.is_stage, self.outputs = set(stages), set(storage.outputs)
        self.reads: dict[Node, dict[Node, Access]] = {}
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        self.group: dict[Node, _Group] = {}
        known: dict[Any, list[Access]] = {}
        for rank, stage in enumerate(stages):
            body, inputs = body_of([stage], self.is_stage)
            key = structure_of(body, set(inputs))
            if key not in known:
                known[key] = _accesses(stage, inputs)
            self.reads[stage] = dict(zip(inputs, known[key], strict=True))
            if stage.op is Op.SCATTER:
                self.reads[stage][storage.victims[stage]] = Access.OTHER
            rowed = stage.op in (Op.REDUCE, Op.CHUNK)
            columns = stage.sources[0].shape[1] if rowed else None
            group = self.group[stage] = _Group(
                [stage],
                loop_size(stage),
                stage.shape[2] if stage.op is Op.MATMUL else columns,
                rank * _SPACING,
                len(body),
                sum(cost_of(node) for node in body if node not in self.reads[stage]),
                {stage.op},
                {stage.arg[1]} if stage.op is Op.CHUNK else set(),
            )
            for source in self.reads[stage]:
                self.readers[source].append(stage)
                if source in self.group:
                    group.parents.add(self.group[source])
                    self.group[source].children.add(group)

    def is_stored(self, stage: Node, members: set[Node]) -> bool:
        kept = stage in self.outputs or stage.op in _FINAL
        return kept or any(reader not in members for reader in self.readers[stage])

    def _columns(self, large: _Group, small: _Group) -> tuple[bool, int | None]:
        """Whether the two loops can be one, and its row length."""
        if large.size == small.size:
            fits = None in (large.columns, small.columns) or large.columns == small.columns
            return fits, large.columns or small.columns
        # Work done once a row needs a kernel in which one block owns the whole row.
        per_row = Op.REDUCE in large.ops and small.columns is None
        return per_row and small.size * (large.columns or 0) == large.size, large.columns

    def _allowed(self, large: _Group, small: _Group) -> bool:
        fits, columns = self._columns(large, small)
        ops, chunks = large.ops | small.ops, large.chunks | small.chunks
        if not fits or ops & _UNFUSED or large.nodes + small.nodes > _MOST_NODES:
            return False
        if large.stages[0].device != small.stages[0].device or len(chunks) > 1:
            return False
        if chunks and not ops.isdisjoint({Op.REDUCE, Op.MATMUL}) and chunks != {CHUNK_ROWS}:
            return False
        if chunks and Op.REDUCE in ops and (columns or 0) > _WIDEST_ROW_WITH_CHUNKS:
            return False
        members = {*large.stages, *small.stages}
        buffers = {stage for stage in members if self.is_stored(stage, members)}
        for stage in members:
            for source, access in self.reads[stage].items():
                if source not in members:
                    buffers.add(source)
                elif access is Access.OTHER or source.op in _FINAL:
                    return False
                elif access is Access.ROW and source.size * (columns or 0) != loop_size(stage):
                    return False
        if Op.MATMUL in ops:
            return self._epilogue_fits(members, buffers, large.cost + small.cost)
        return len(buffers) <= _MOST_BUFFERS

    def _epilogue_fits(self, members: set[Node], buffers: set[Node], cost: int) -> bool:
        dots = [stage for stage in members if stage.op is Op.MATMUL]
        dot = dots[0]
        for stage in members - {dot}:
            if stage.op in (Op.MATMUL, Op.REDUCE, Op.SCATTER) or stage in self.storage.victims:
                return False
            if stage.op is Op.CHUNK and (dot.shape[0] > 1 or stage.arg[0] is not Op.ADD):
                return False
        streams = [n for n in buffers if n.size >= dot.size and n not in self.reads[dot]]
        moved = sum(node.dtype.itemsize for node in streams)
        return (
            moved <= _MOST_EPILOGUE_BYTES * dot.dtype.itemsize // 2 and cost <= _MOST_EPILOGUE_COST
        )

    @staticmethod
    def _separated(early: _Group, late: _Group) -> bool:
        """Whether a third group must run between the two. A long search assumes so."""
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

    def merge(self, first: Node, second: Node, force: bool = False) -> None:
        early, late = sorted((self.group[first], self.group[second]), key=lambda g: g.rank)
        large, small = (early, late) if early.size > late.size else (late, early)
        if early is late:
            return
        if not force and (not self._allowed(large, small) or self._separated(early, late)):
            return
        large.columns, large.rank = self._columns(large, small)[1], late.rank
        large.stages += small.stages
        large.nodes, large.cost = large.nodes + small.nodes, large.cost + small.cost
        large.ops |= small.ops
        large.chunks |= small.chunks
        self.group.update(dict.fromkeys(small.stages, large))
        for parent in small.parents:
            parent.children.discard(small)
            parent.children.add(large)
        for child in small.children:
            child.parents.discard(small)
            child.parents.add(large)
        large.parents = (large.parents | small.parents) - {large, small}
        large.children = (large.children | small.children) - {large, small}
        stack = [large]
        while stack:
            group = stack.pop()
            for child in group.children:
                if child.rank <= group.rank:
                    child.rank = group.rank + 1
                    stack.append(child)

    def merge_edges(self, dots: bool) -> None:
        for stage in self.stages:
            sources = [s for s, how in self.reads[stage].items() if how is not Access.OTHER]
            for source in sorted(filter(self.group.get, sources), key=lambda node: -node.serial):
                ops = self.group[source].ops | self.group[stage].ops
                # A scalar that many kernels share would tie them all to the first.
                shared = source.size == 1 < stage.size and source.op is not Op.REDUCE
                shared = shared and len(self.readers[source]) > 4
                if (Op.MATMUL in ops) == dots and not shared:
                    self.merge(source, stage)

    def merge_siblings(self) -> None:
        for source, readers in list(self.readers.items()):
            alike = [
                stage
                for stage in readers
                if self.reads[stage][source] is Access.SAME
                and Op.MATMUL not in self.group[stage].ops
            ]
            for place in range(1, len(alike) if source.size > 1 else 0):
                for earlier in alike[max(place - 4, 0) : place]:
                    self.merge(earlier, alike[place])

    def merge_attention(self) -> None:
        """One kernel gives the output and its statistics, another both of a key's gradients."""
        families = {"largest": "output", "log2_sum": "output", "value": "key"}
        first: dict[Any, Node] = {}
        for stage in self.stages:
            if stage.op is Op.ATTENTION:
                family = families.get(stage.arg.part, stage.arg.part)
                key = (stage.sources, stage.arg._replace(part=family, order=None))
                self.merge(first.setdefault(key, stage), stage, force=True)

    def kernel(self, group: _Group) -> Kernel:
        stages = sorted(group.stages, key=lambda node: node.serial)
        members = set(stages)
        body, inputs = body_of(stages, self.is_stage)
        outputs = [stage for stage in stages if self.is_stored(stage, members)]
        in_step = set(inputs)
        for stage in stages:
            for source, access in self.reads[stage].items():
                by_row = Op.REDUCE in group.ops and source.size * (group.columns or 0) == group.size
                if access is Access.OTHER or (access is Access.ROW and not by_row):
                    in_step.discard(source)
        position = stages[0].serial
        return Kernel(stages, outputs, inputs, body, group.size, group.columns, position, in_step)


def fuse(stages: Sequence[Node], storage: Storage) -> list[Kernel]:
    """`stages` has sources first."""
    fuser = _Fuser(list(stages), storage)
    fuser.merge_attention()
    if FUSE:
        # Twice, because work done once a row can only join after the row's reduction has.
        fuser.merge_edges(dots=False)
        fuser.merge_edges(dots=False)
        fuser.merge_edges(dots=True)
        fuser.merge_siblings()
    return [fuser.kernel(group) for group in dict.fromkeys(map(fuser.group.__getitem__, stages))]
