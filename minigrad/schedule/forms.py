"""Rewrites heavy nodes into the few forms that kernel skeletons take, sized for the device.

REDUCE     [rows, columns] along the columns
CHUNK      [rows, columns] along runs of rows
SCAN       [outer, length, inner] along the length
MATMUL     [B, M, K] by [B, N, K]
ATTENTION  on a GPU, and for a few queries on a CPU; otherwise plain ops
"""

from __future__ import annotations

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from minigrad.dtype import dtypes
from minigrad.helpers import ceil_div, round_up
from minigrad.ir import attention
from minigrad.ir.node import (
    Node,
    concatenate,
    identity_of,
    inverse,
    positions,
    resized,
    toposort,
)
from minigrad.ir.ops import Op
from minigrad.ir.simplify import lift_dot, rewrite, without_reshapes
from minigrad.schedule.dots import LONG_ROW, fold, slices, to_matmul
from minigrad.schedule.packed import place_unpacking
from minigrad.schedule.target import Target

# Column sums first add runs of this many rows: few enough for one block of a row kernel to take.
CHUNK_ROWS = 32
_LONGEST_CHUNK = 256
_SCAN_RUN = 64
_WIDEST_HEAD = 256
_MOST_CPU_QUERIES = 8  # with more, packing the keys for a dot pays


def to_forms(roots: Sequence[Node], target_of: Callable[[str], Target]) -> list[Node]:
    unpacked: Counter[Node] = Counter()

    def expand(node: Node, original: Node) -> Node | None:
        if node.op is Op.DOT:
            return place_unpacking(node, target_of(node.device), unpacked)
        if node.op is Op.ATTENTION:
            return _attention(node, target_of(node.device))
        if node.op is Op.REDUCE and (source := node.sources[0]).op is Op.PERMUTE:
            # Memory order, not the view's, decides between summing rows and summing columns.
            axes = [source.arg[axis] for axis in node.arg[1]]
            return source.sources[0].reduce(node.arg[0], axes).permute(source.arg)
        if node.op is Op.SCATTER and target_of(node.device).kind == "cuda":
            return _few_rows(node)
        return lift_dot(node, original)

    roots = rewrite(roots, expand)
    consumers = defaultdict(list)
    for node in toposort(roots):
        for source in node.sources:
            consumers[source].append(node)
    for root in roots:
        consumers[root] = []  # an output must be stored in its own order

    def shape(node: Node, original: Node) -> Node | None:
        if node.op is Op.DOT:
            order = _wanted_order(original, consumers) if original.op is Op.DOT else None
            return to_matmul(node, order or range(len(node.shape)), target_of(node.device))
        if node.op is Op.ATTENTION and node.arg.order is None:
            return _laid_out(node, _wanted_order(original, consumers))
        if node.op is Op.REDUCE:
            return _reduce(node, target_of(node.device))
        return _scan(node, target_of(node.device)) if node.op is Op.SCAN else None

    return rewrite(roots, shape)


def _wanted_order(node: Node, consumers: dict[Node, list[Node]]) -> list[int]:
    """The order into which the program permutes `node`, so that it can be stored that way."""
    axes = [axis for axis, size in enumerate(node.shape) if size > 1]
    units = [axis for axis, size in enumerate(node.shape) if size == 1]
    while True:
        long = [axis for axis, size in enumerate(node.shape) if size > 1]
        sizes = [node.shape[axis] for axis in long]
        for user in consumers[node]:
            if user.op is Op.PERMUTE:
                axes = [axes[long.index(axis)] for axis in user.arg if axis in long]
                break
            if user.op is Op.RESHAPE and [size for size in user.shape if size > 1] == sizes:
                break
        else:
            return units + axes
        node = user


def _laid_out(node: Node, order: list[int]) -> Node:
    if order[-1] != len(order) - 1:  # kernels write whole rows
        order = sorted(order)
    shape = tuple(node.shape[axis] for axis in order)
    arg = node.arg._replace(order=tuple(order))
    return Node(Op.ATTENTION, node.dtype, shape, node.sources, arg).permute(inverse(order))


def _attention(node: Node, target: Target) -> Node | None:
    query, key, value = node.sources[:3]
    widest = max(query.shape[-1], value.shape[-1]) * query.dtype.itemsize // 2
    if target.kind == "cpu" and query.dtype is not dtypes.float64 and node.arg.part == "output":
        whole_vectors = math.gcd(query.shape[-1], value.shape[-1]) % (target.vector_bytes // 4) == 0
        if whole_vectors and query.shape[-2] <= _MOST_CPU_QUERIES and widest <= 4 * _WIDEST_HEAD:
            return None
    if target.kind != "cuda" or query.dtype is dtypes.float64 or widest > _WIDEST_HEAD:
        return attention.plain(node)
    if node.arg.part != "output" or node.arg.order or query.shape[-2] > 16:
        return None
    return _grouped_heads(node) or _split_keys(node, target)


def _grouped_heads(node: Node) -> Node | None:
    """Heads that share keys, with one query each, become one head that reads the keys once."""
    query, *repeated = node.sources[:3]
    shared = []
    for each in repeated:
        inner = without_reshapes(each)
        if inner.op is not Op.EXPAND or len(inner.shape) < 3 or inner.shape[-2:] != each.shape[-2:]:
            return None
        if inner.sources[0].shape[-3] == inner.shape[-3] or query.shape[-2] != 1:
            return None
        one = inner.sources[0].expand(resized(inner.shape, -3, 1))
        shared.append(one.reshape(inner.shape[:-3] + inner.shape[-2:]))
    if shared[0].shape[:-2] != shared[1].shape[:-2]:
        return None
    rows = without_reshapes(repeated[0]).shape[:-2]
    query, *holes = (each.reshape((*rows, each.shape[-1])) for each in (query, *node.sources[3:]))
    shape = (*rows, node.shape[-1])
    return Node(Op.ATTENTION, node.dtype, shape, (query, *shared, *holes), node.arg).reshape(
        node.shape
    )


def _split_keys(node: Node, target: Target) -> Node | None:
    """Few queries make few blocks, so each block takes a part of the keys."""
    query, key, value = node.sources[:3]
    (*batch, queries, _), keys = query.shape, key.shape[-2]
    wanted = min(2 * target.processors // math.prod(batch), keys // 256, 16)
    splits = next((n for n in range(wanted, 1, -1) if keys % n == 0), 1)
    if splits == 1:
        return None
    rank, run = len(batch), keys // splits
    sources = (
        query.reshape((*batch, 1, *query.shape[-2:])).expand((*batch, splits, *query.shape[-2:])),
        *(each.reshape((*batch, splits, run, each.shape[-1])) for each in (key, value)),
        *(each.reshape((*batch, queries, splits, run)).swap(-3, -2) for each in node.sources[3:]),
    )
    arg = node.arg._replace(empty="zero", order=tuple(range(rank + 3)))
    shape = (*batch, splits, queries)
    parts = Node(Op.ATTENTION, dtypes.float32, (*shape, value.shape[-1]), sources, arg)
    largest, log2_sums = (slices(each, rank) for each in attention.statistics(sources, arg))
    overall = fold(Op.MAX, largest)
    weights = [
        ((each - overall) * math.log2(math.e) + log2_sum).apply(Op.EXP2)
        for each, log2_sum in zip(largest, log2_sums, strict=True)
    ]
    total = fold(Op.ADD, weights)
    result = fold(Op.ADD, list(map(operator.mul, weights, slices(parts, rank)))) / total
    result = result if node.arg.empty == "zero" else (total < 0.5).where(math.nan, result)
    return result.cast(node.dtype).reshape(node.shape)


def _few_rows(node: Node) -> Node | None:
    """Many rows added into a tiny table are column sums: atomic adds would wait on one another."""
    if node.arg is not Op.ADD or len(node.shape) != 2 or node.shape[0] > 4:
        return None
    base, values, rows, columns = node.sources
    if (
        values.size < 64 * node.size
        or values.shape[-1] != node.shape[1]
        or columns.op is not Op.EXPAND
    ):
        return None
    along = columns.sources[0]
    if (
        without_reshapes(along).op is not Op.IOTA
        or not along.size == along.shape[-1] == node.shape[1]
    ):
        return None
    chosen = (rows.equals(row).where(values, 0) for row in range(node.shape[0]))
    return base + concatenate(
        [each.reshape((values.size // along.size, along.size)).sum(0) for each in chosen], 0
    )


def _padded(node: Node, axis: int, multiple: int, op: Op) -> Node:
    size = node.shape[axis]
    padded = node.pad_axis(axis, 0, -size % multiple)
    if padded is node or op is Op.ADD:
        return padded
    inside = positions(padded.shape, axis, node.device) < size
    return inside.where(padded, identity_of(op, node.dtype))


def _row_length(rows: int, columns: int, target: Target) -> int:
    """How long a row one block or thread should take, so that all of the device has work."""
    longest = 16384 if target.kind == "cuda" else 32768
    if columns <= longest or (rows >= 2 * target.processors and columns <= 8 * longest):
        return columns
    lengths = [*range(4096, 511, -8), *range(4095, 511, -1)]
    return next((length for length in lengths if columns % length == 0), 4096)


def _reduce(node: Node, target: Target) -> Node | None:
    (op, axes), source = node.arg, node.sources[0]
    kept = [axis for axis in range(len(source.shape)) if axis not in axes]
    inner_axes = [axis for axis in kept if axis > axes[-1]]
    width = math.prod(source.shape[axis] for axis in inner_axes)
    length = math.prod(source.shape[axis] for axis in axes)
    if width >= 8:
        outer = node.size // width
        source = source.permute([*kept[: len(kept) - len(inner_axes)], *axes, *inner_axes])
        source = source.reshape((outer, length, width))
        run = length if length <= _LONGEST_CHUNK else CHUNK_ROWS
        source = _padded(source, 1, run, op) if outer > 1 else source
        source = source.reshape((source.size // width, width))
        runs = ceil_div(source.shape[0], run)
        partial = Node(Op.CHUNK, node.dtype, (runs, width), (source,), (op, run))
        return partial.reshape((outer, runs // outer, width)).reduce(op, [1]).reshape(node.shape)
    run = _row_length(node.size, length, target)
    if target.kind == "cuda" and run == length > 2 * LONG_ROW:  # padded rows may load in packs
        run = round_up(length, 8)
    if source.shape == (node.size, run) and axes == (1,):
        return None
    source = _padded(source.permute([*kept, *axes]).reshape((node.size, length)), 1, run, op)
    partial = source.reshape((source.size // run, run)).reduce(op, [1])
    return (
        partial.reshape((node.size, partial.size // node.size)).reduce(op, [1]).reshape(node.shape)
    )


def _scan(node: Node, target: Target) -> Node | None:
    (op, axis), source = node.arg, node.sources[0]
    length = node.shape[axis]
    shape = (math.prod(node.shape[:axis]), length, math.prod(node.shape[axis + 1 :]))
    if length == 1:
        return source
    if target.kind != "cuda" or length <= 2 * _SCAN_RUN or node.size // length >= 1 << 14:
        canonical = shape == node.shape and axis == 1
        return None if canonical else source.reshape(shape).scan(op, 1).reshape(node.shape)
    # One thread scans each short run; then every run is offset by the scan of those before it.
    runs = ceil_div(length, _SCAN_RUN)
    source = source.reshape(shape).pad_axis(1, 0, runs * _SCAN_RUN - length)
    local = source.reshape((shape[0], runs, _SCAN_RUN, shape[2])).scan(op, 2)
    totals = local.slice_axis(2, range(_SCAN_RUN - 1, _SCAN_RUN)).slice_axis(1, range(runs - 1))
    offset = local.apply(op, totals.scan(op, 1).pad_axis(1, 1, 0))
    result = (positions(local.shape, 1, node.device) < 1).where(local, offset)
    result = result.reshape(resized(shape, 1, runs * _SCAN_RUN))
    return result.slice_axis(1, range(length)).reshape(node.shape)
