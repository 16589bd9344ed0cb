"""Turns the dots of `ir/indexed.py` into batches of ordinary ones. There are three forms:

direct    each choice is a batch, which reads its matrix where it lies
grouped   the rows are sorted on the device into blocks that each have one id, and a block is a
          batch. In the stack's gradient each id is a batch, whose sums end with its run of blocks
copied    a matrix in memory for each choice: for tiny ones, and those that are yet to be computed

No shape depends on the ids, so there are blocks for the worst case. Kernels skip the unused ones.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from minigrad.dtype import dtypes
from minigrad.helpers import CHECK_KERNELS, CHECK_NAN, ceil_div, next_power_of_two
from minigrad.ir import indexed
from minigrad.ir.node import Node, constant, iota, positions, toposort, under_views
from minigrad.ir.ops import ELEMENTWISE, Extent, Op
from minigrad.ir.simplify import rebuild, rewrite
from minigrad.schedule.dots import fold, slices
from minigrad.schedule.target import Target

DIRECT, COPIED = "direct", "copied"
_BLOCKS = (4, 8, 16, 32, 64, 128, 256)  # their rows, which name the grouped forms
_CHUNK = 128  # choices that are ranked by comparing each pair
_STEP = 64  # the most of K that a dot takes at once
_TALL = 64  # so many rows make a good block as they are
_SMALLEST_MATRIX = 256  # elements
_GROUPING_BYTES = {"cuda": 16 << 20, "cpu": 1 << 20}  # can be read in the time that it takes
_MOST_UNROLLED = 16


def _take(table: Node, ids: Node) -> Node:
    return Node(Op.TAKE, table.dtype, (*ids.shape, *table.shape[1:]), (table, ids))


def _valid(ids: Node, count: int) -> Node:
    return (ids > -1) & (ids < count)


def _batched(left: Node, right: Node, node: Node) -> Node:
    """[B, M, K] by [B, N, K], in the type of `node`."""
    return left.matmul(right.swap(), node.dtype)


class Blocks:
    """A counting sort of `ids` below `count`, in which each id's run fills whole blocks."""

    def __init__(self, ids: Node, count: int, rows: int) -> None:
        (total,), device = ids.shape, ids.device
        chunks, width = ceil_div(total, _CHUNK), min(total, _CHUNK)
        self.rows, self.blocks = rows, (total + min(count, total) * (rows - 1)) // rows
        own = (ids + 1).pad_axis(0, 0, chunks * width - total).reshape((chunks, width, 1)) - 1
        own = own.mark(Op.CONTIGUOUS)
        chunk, turn = (positions(own.shape, axis, device) for axis in range(2))
        rank = (own.equals(own.swap()) & (turn.swap() < turn)).cast(ids.dtype).sum(2)
        counts = constant(0, ids.dtype, device, (count, chunks))
        counts = counts.scatter([own, chunk], own.like(1), Op.ADD)
        so_far = counts.scan(Op.ADD, 1)
        totals = so_far.slice_axis(1, range(chunks - 1, chunks)).reshape((count,))
        sizes = (totals + (rows - 1)) / rows
        ends, step = sizes.scan(Op.ADD, 0), min(rows, _STEP)
        # For each id, its first block and its rows. Whole steps spare a dot masking its tiles.
        self.starts, self.lengths = ends - sizes, (totals + (step - 1)) / step * step
        self.used = ends.slice_axis(0, range(count - 1, count)).reshape(()).mark(Op.IDENTITY)
        places = self.starts.gather([own]) * rows + so_far.gather([own, chunk - 1]) + rank
        places = _valid(own, count).where(places, -1).reshape((own.size,)).mark(Op.CONTIGUOUS)
        # Where each choice goes, and which one each row of the blocks holds. -1 is for none.
        self.places = places.slice_axis(0, range(total))
        self.choices = constant(-1, ids.dtype, device, (self.blocks * rows,))
        self.choices = self.choices.scatter([self.places], iota(total, device))
        self.owners = _take(ids, self.choices.slice_axis(0, range(0, self.blocks * rows, rows)))

    def in_use(self, grouped: Node) -> Node:
        """As [blocks, rows, width]. Says that nothing needs the unused blocks."""
        grouped = grouped.reshape((self.blocks, self.rows, grouped.shape[-1]))
        if CHECK_KERNELS or CHECK_NAN:  # they would take those for a fault
            return grouped
        sources = grouped, self.used
        return Node(Op.EXTENT, grouped.dtype, grouped.shape, sources, Extent(0, zeros=False))

    def grouped(self, x: Node, width: int) -> Node:
        x = x.reshape((x.size // width, width))
        return x.gather(indexed.by_rows(self.choices, x.shape))

    def ungrouped(self, grouped: Node) -> Node:
        rows = self.in_use(grouped).reshape((self.choices.size, grouped.shape[-1]))
        return (self.places > -1).reshape((self.places.size, 1)).where(_take(rows, self.places), 0)

    def runs(self, grouped: Node) -> Node:
        """[ids, width, rows]: each id's rows, and then zeros. It is only a view."""
        length = self.choices.size
        rows = self.in_use(grouped).reshape((length, grouped.shape[-1]))
        windows = rows.pad_axis(0, 0, length - self.rows).window(0, length, self.rows, 1)
        runs = _take(windows, self.starts)
        return Node(Op.EXTENT, runs.dtype, runs.shape, (runs, self.lengths), Extent(2, zeros=True))


def _block_rows(share: float, target: Target) -> int:
    """For ids with `share` rows each. Half a block is wasted on each id, and each block reads
    a matrix. A CPU pays for every row, and a GPU little for a tile's first hundred."""
    rows = next_power_of_two(math.ceil(share))
    if target.kind == "cuda":
        return min(max(min(rows, 128), rows // 8, 16), _BLOCKS[-1])
    return min(max(min(rows, next_power_of_two(math.isqrt(16 * rows))), _BLOCKS[0]), _BLOCKS[-1])


def _form(node: Node, target: Target) -> str | int:
    left, right, ids = node.sources
    stack = right if node.op is Op.GATHER_DOT else node
    count, choices, rows = stack.shape[0], ids.size, left.shape[1]
    if target.kind == "cuda" and left.dtype is dtypes.float64:  # it has no tiled dot
        return COPIED
    form: str | int = _block_rows(choices * rows / count, target)
    if stack.size < _SMALLEST_MATRIX * count:
        form = COPIED
    elif node.op is Op.GATHER_DOT:
        # Grouping saves reading a matrix again, as often as random ids would repeat.
        repeats = choices - count * (1 - (1 - 1 / count) ** choices)
        worth = repeats * stack.nbytes / count > _GROUPING_BYTES.get(target.kind, 0)
        if choices < count and under_views(stack)[1].op in ELEMENTWISE:
            form = COPIED
        elif left.shape[0] < choices and rows > 1 and stack.shape[1] < _TALL:
            form = COPIED  # side by side, narrow matrices make one wide dot
        elif rows >= _TALL or not worth:
            form = DIRECT
    options: list[str | int] = [COPIED, *[DIRECT] * (node.op is Op.GATHER_DOT), *_BLOCKS]
    return target.choose("indexed", options, form)


def _keeps_places(node: Node) -> bool:
    """Whether each element comes from the same place of its sources."""
    return node.op in ELEMENTWISE or node.op is Op.RESHAPE or _says_unused(node)


def _says_unused(node: Node) -> bool:
    return node.op is Op.EXTENT and not node.arg.zeros


class _Former:
    def __init__(self, target_of: Callable[[str], Target]) -> None:
        self.target_of, self.blocks = target_of, functools.cache(self._blocks)
        self.rebuilt: dict[Node, Node] = {}
        self.following: set[Node] = set()  # results, and elementwise work on them
        self.in_blocks: dict[tuple[Node, Blocks], Node] = {}  # results, before they are ungrouped

    def _blocks(self, ids: Node, repeats: int, count: int, rows: int) -> Blocks:
        each = self.rebuilt[ids].reshape((ids.size, 1)).expand((ids.size, repeats))
        return Blocks(each.reshape((each.size,)), count, rows)

    def grouped(self, x: Node, blocks: Blocks) -> Node:
        """The rows of `x` in blocks. Work between two dots on the same ids is done there, where it
        can be the first one's epilogue."""
        width, known = x.shape[2], dict[Node, Node]()
        shape = blocks.choices.size, width

        def parents(node: Node) -> Sequence[Node]:
            if node not in self.following or not _keeps_places(node):
                return ()
            return node.sources[:1] if _says_unused(node) else node.sources

        order = toposort([x], parents)
        direct = {node: self.in_blocks.get((node, blocks)) for node in order}
        if not any(direct.values()):
            whole = self.rebuilt[x].expand((blocks.places.size // x.shape[1], *x.shape[1:]))
            return blocks.grouped(whole, width)
        for node in order:
            sources = tuple(known[source] for source in parents(node))
            if result := direct[node]:
                known[node] = result.reshape(shape)
            elif node.op is Op.CONSTANT:
                known[node] = constant(node.arg, node.dtype, node.device, shape)
            elif not sources:
                known[node] = blocks.grouped(self.rebuilt[node], width)
            elif node.op in ELEMENTWISE:
                known[node] = Node(node.op, node.dtype, shape, sources, node.arg)
            else:
                known[node] = sources[0]
        return (blocks.choices > -1).reshape((shape[0], 1)).where(known[x], 0)

    def product(self, node: Node) -> Node:
        form = _form(node, self.target_of(node.device))
        left, right, ids = (self.rebuilt[source] for source in node.sources)
        if form == COPIED:
            return indexed.plain(node.replace(left, right, ids))
        if form == DIRECT:
            left = left.expand((ids.size, *left.shape[1:])) if left.shape[1] > 1 else left
            valid = _valid(ids, right.shape[0]).reshape((ids.size, 1, 1))
            return valid.where(_batched(left, _take(right, ids), node), 0)
        count = (right if node.op is Op.GATHER_DOT else node).shape[0]
        blocks = self.blocks(node.sources[2], left.shape[1], count, form)
        rows = self.grouped(node.sources[0], blocks)
        if node.op is Op.SCATTER_DOT:
            others = self.grouped(node.sources[1], blocks)
            return _batched(blocks.runs(rows), blocks.runs(others), node)
        rows = rows.reshape((blocks.blocks, blocks.rows, left.shape[2]))
        result = self.in_blocks[node, blocks] = _batched(rows, _take(right, blocks.owners), node)
        return blocks.ungrouped(result).reshape(node.shape)

    def rebuild(self, node: Node) -> Node:
        follows = not self.following.isdisjoint(node.sources)
        if node.op is Op.GATHER_DOT or follows and _keeps_places(node):
            self.following.add(node)
        if node.op in (Op.GATHER_DOT, Op.SCATTER_DOT):
            return self.product(node)
        sources = [self.rebuilt[source] for source in node.sources]
        if follows and node.op is Op.REDUCE and node.arg[0] is Op.ADD:
            # Unrolled, the sum over a token's choices fuses with what comes after it.
            axis, *others = node.arg[1]
            shape = sources[0].shape
            if not others and shape[axis] <= _MOST_UNROLLED < math.prod(shape[axis + 1 :]):
                return fold(Op.ADD, slices(sources[0], axis))
        return node.replace(*sources)


def indexed_forms(roots: Sequence[Node], target_of: Callable[[str], Target]) -> Sequence[Node]:
    if not any(node.op in (Op.GATHER_DOT, Op.SCATTER_DOT) for node in toposort(roots)):
        return roots
    roots = rewrite(roots)  # so that equal ids are one node, and are sorted once
    former = _Former(target_of)
    return rebuild(roots, former.rebuild, former.rebuilt)
