"""Merges stages into kernels.

Two stages can share a loop when one reads the other only at the element that the loop is on, or at
that element's row. Merging is greedy: first along rows, then into dots, then between siblings.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from minigrad.helpers import FUSE
from minigrad.ir.attention import BASE, kernel_of
from minigrad.ir.node import Node
from minigrad.ir.ops import Op
from minigrad.ir.recompute import is_signal
from minigrad.ir.simplify import without_reshapes
from minigrad.schedule.forms import CHUNK_ROWS
from minigrad.schedule.groups import FINAL, UNFUSED, Access, Group, Grouping
from minigrad.schedule.kernel import Kernel, loop_size
from minigrad.schedule.packed import dot_of
from minigrad.schedule.reasons import why_stored
from minigrad.schedule.storage import Storage
from minigrad.schedule.target import Target
from minigrad.schedule.tiles import hopper_tiles
from minigrad.schedule.vectors import is_matrix_vector, vector_kernels

_MOST_NODES = 600
_MOST_BUFFERS = 40
_WIDEST_ROW_WITH_CHUNKS = 4096  # column sums are kept in registers
_MOST_EPILOGUE_STREAMS = 5  # tiles loaded or stored: more would not fit in registers
_MOST_EPILOGUE_COST = 96
# An update in place hides behind the next tile's products if each processor has several tiles, and
# they are this deep for each byte of an element that the update moves.
_SEVERAL_TILES, _DEPTH_A_BYTE = 3 * 128 * 256, 128
_MOST_MATRICES = 3
_TINY = 1 << 18  # elements: such a kernel costs its launch and little else


def _same_loop(large: Group, small: Group) -> bool:
    if large.size == small.size:
        return None in (large.columns, small.columns) or large.columns == small.columns
    # Work done once a row needs a kernel in which one block owns the whole row.
    per_row = Op.REDUCE in large.ops and small.columns is None
    return per_row and small.size * (large.columns or 0) == large.size


class _Fuser(Grouping):
    def __init__(
        self, stages: list[Node], storage: Storage, target_of: Callable[[str], Target]
    ) -> None:
        super().__init__(stages, storage)
        self.target_of = target_of

    def obstacle(self, large: Group, small: Group) -> str | None:
        """Why the two cannot be one kernel, in the words that the profiler shows."""
        ops, columns = large.ops | small.ops, large.columns or small.columns or 0
        if not _same_loop(large, small) or ops & UNFUSED:
            return "read by a kernel that loops over another shape"
        if large.nodes + small.nodes > _MOST_NODES:
            return "one kernel would be too long"
        members = {*large.stages, *small.stages}
        runs = {stage.arg[1] for stage in members if stage.op is Op.CHUNK}
        if large.stages[0].device != small.stages[0].device or len(runs) > 1:
            return "read by a kernel that sums other runs of rows"
        if runs and Op.REDUCE in ops and runs != {CHUNK_ROWS}:
            return "read by a kernel that sums other runs of rows"
        if runs and Op.REDUCE in ops and columns > _WIDEST_ROW_WITH_CHUNKS:
            return "rows too wide to sum both ways in one kernel"
        for stage in self.victims.keys() & members:
            later = large.children | small.children
            if any(
                self.group[r] in later and r not in members
                for r in self.readers[self.victims[stage]]
            ):
                return "its reader overwrites what a later kernel needs"
        buffers = {stage for stage in members if self.is_stored(stage, members)}
        for stage in members:
            for source, access in self.reads[stage].items():
                by_row = access is Access.ROW and source.size * columns == loop_size(stage)
                if source not in members:
                    buffers.add(source)
                elif source.op in FINAL or not (access is Access.SAME or by_row):
                    return "its reader also needs another result of this kernel in full"
        if Op.MATMUL in ops:
            fits = large.cost + small.cost <= _MOST_EPILOGUE_COST and self.fits(members, buffers)
            return None if fits else "its reader does not fit in a dot's epilogue"
        return None if len(buffers) <= _MOST_BUFFERS else "one kernel would take too many buffers"

    def fits(self, members: set[Node], buffers: set[Node]) -> bool:
        """Whether `members` make one dot and an epilogue."""
        dot = next(stage for stage in members if stage.op is Op.MATMUL)
        # Summing a tile's columns across warps costs more than a kernel of its own does.
        unfit = (Op.MATMUL, Op.REDUCE, Op.CHUNK, Op.SCATTER)
        if any(stage.op in unfit for stage in members - {dot}):
            return False
        streams = [n for n in buffers if n.size >= dot.size and n not in self.reads[dot]]
        # A larger result is likely to be read whole, as by a sum over a short axis.
        moved = sum(n.dtype.itemsize * (n.size // dot.size if n.sources else 1) for n in streams)
        if not (members - {dot}).isdisjoint(self.victims):
            return self.hides(dot, moved)
        return moved <= _MOST_EPILOGUE_STREAMS * dot.dtype.itemsize

    def hides(self, dot: Node, moved: int) -> bool:
        """Whether an update in place, such as an optimizer's, can run behind the products."""
        sizes, target = dot_of(dot), self.target_of(dot.device)
        overlaps = sizes.dtype.is_half and bool(hopper_tiles(sizes, target))
        several = dot.size >= _SEVERAL_TILES * target.processors
        return overlaps and several and moved * _DEPTH_A_BYTE <= sizes.shape[3]

    def merge(self, first: Node, second: Node) -> None:
        large, small = sorted((self.group[first], self.group[second]), key=lambda g: -g.size)
        if not (large is small or self.obstacle(large, small) or self.separated(large, small)):
            self.absorb(large, small)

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

    def merge_among(self, stages: Sequence[Node], suits: Callable[[Group, Group], bool]) -> None:
        for place, stage in enumerate(stages):
            for earlier in stages[max(place - 4, 0) : place]:
                one, other = self.group[earlier], self.group[stage]
                if Op.MATMUL not in one.ops | other.ops and suits(one, other):
                    self.merge(earlier, stage)

    def merge_siblings(self) -> None:
        """Readers of one large input read it once. Like work with one consumer shares a launch."""

        def both_reduce(one: Group, other: Group) -> bool:
            reduce = Op.REDUCE in one.ops & other.ops
            return one.size == other.size and (reduce or one.size <= _TINY)

        def few_matrices(one: Group, other: Group) -> bool:
            matrices = sum(stage.op is Op.REDUCE for stage in one.stages + other.stages)
            vectors = is_matrix_vector(self, one) and is_matrix_vector(self, other)
            return vectors and one.size == other.size and matrices <= _MOST_MATRICES

        for source, readers in list(self.readers.items()):
            for access, suits in ((Access.SAME, lambda *_: True), (Access.COLUMN, few_matrices)):
                alike = [stage for stage in readers if self.reads[stage][source] is access]
                self.merge_among(alike if source.size > 1 else [], suits)
        for group in self.groups():
            parents = sorted(group.parents, key=lambda parent: parent.stages[0].serial)
            self.merge_among([parent.stages[0] for parent in parents], both_reduce)

    def merge_recomputed(self) -> None:
        """What a backward pass computes again joins a dot's epilogue that has the same inputs."""
        for stage in self.stages:
            same = [source for source, how in self.reads[stage].items() if how is Access.SAME]
            if same and any(map(is_signal, self.reads[stage])):
                for other in self.readers[same[0]]:
                    group = self.group[other]
                    shared = all(any(s in self.reads[x] for x in group.stages) for s in same)
                    if shared and Op.MATMUL in group.ops - self.group[stage].ops:
                        self.merge(other, stage)

    def merge_attention(self) -> None:
        """One kernel gives the output and its statistics, another two or three gradients."""
        first: dict[Any, Node] = {}
        for stage in self.stages:
            if stage.op is Op.ATTENTION:
                key = (stage.sources[:BASE], stage.arg._replace(part=kernel_of(stage), order=None))
                if first.setdefault(key, stage) is not stage:
                    self.absorb(self.group[first[key]], self.group[stage])

    def merge_bases(self) -> None:
        """The zeros that attention adds to are stored by the kernel that sums its rows."""
        for stage in self.stages:
            if stage.op is Op.ATTENTION and stage.sources[BASE:]:
                if (row_sums := without_reshapes(stage.sources[BASE - 1])) in self.group:
                    self.merge(row_sums, stage.sources[BASE])


def fuse(stages: list[Node], storage: Storage, target_of: Callable[[str], Target]) -> list[Kernel]:
    """`stages` has sources first."""
    fuser = _Fuser(stages, storage, target_of)
    fuser.merge_attention()
    if FUSE:
        # Twice, because work done once a row can only join after the row's reduction has.
        fuser.merge_edges(dots=False)
        fuser.merge_edges(dots=False)
        fuser.merge_edges(dots=True)
        fuser.merge_recomputed()
        fuser.merge_siblings()
        fuser.merge_bases()
    special = vector_kernels(fuser, target_of) if FUSE else {}
    kernels = [special[g] if g in special else fuser.kernel(g) for g in fuser.groups()]
    for kernel in filter(None, kernels) if Node.labeller else ():
        kernel.reasons = {node: why_stored(fuser, fuser.obstacle, node) for node in kernel.outputs}
    return [kernel for kernel in kernels if kernel is not None]
