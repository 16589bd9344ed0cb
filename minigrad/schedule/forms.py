"""Rewrites heavy nodes into the few forms that kernel skeletons take, sized for the device.

REDUCE     [rows, columns] along the columns
CHUNK      [rows, columns] along runs of rows
SCAN       [outer, length, inner] along the length
MATMUL     [B, M, K] by [B, N, K]
ATTENTION  on a GPU; elsewhere plain ops
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from minigrad.dtype import dtypes
from minigrad.helpers import ceil_div
from minigrad.ir import attention
from minigrad.ir.index import stride_of, variable
from minigrad.ir.lower import Lowering
from minigrad.ir.node import (
    Node,
    accumulator,
    concatenate,
    identity_of,
    inverse,
    positions,
    resized,
    toposort,
)
from minigrad.ir.ops import VIEWS, Op
from minigrad.ir.simplify import lift_dot, rewrite, without_reshapes
from minigrad.schedule.packed import VECTOR, place_unpacking, unpacking_of
from minigrad.schedule.target import Target
from minigrad.schedule.tiles import choose_splits

# Column sums first add runs of this many rows: few enough for one block of a row kernel to take.
CHUNK_ROWS = 32
_LONGEST_CHUNK = 256
_SCAN_RUN = 64
_WIDEST_HEAD = 256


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
            return _dot(node, order or range(len(node.shape)), target_of(node.device))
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


def _fold(op: Op, nodes: Sequence[Node]) -> Node:
    return functools.reduce(lambda left, right: left.apply(op, right), nodes)


def _slices(node: Node, axis: int) -> list[Node]:
    """A short axis taken apart, so that reducing it is elementwise work that fuses anywhere."""
    return [node.slice_axis(axis, range(i, i + 1)) for i in range(node.shape[axis])]


def _attention(node: Node, target: Target) -> Node | None:
    query, key, value = node.sources[:3]
    widest = max(query.shape[-1], value.shape[-1]) * query.dtype.itemsize // 2
    if target.kind != "cuda" or query.dtype is dtypes.float64 or widest > _WIDEST_HEAD:
        return attention.plain(node)
    *batch, queries, _ = query.shape
    keys = key.shape[-2]
    if node.arg.part != "output" or node.arg.order or queries > 16:
        return None
    # Few queries make few blocks, so each takes a part of the keys.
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
    largest, log2_sums = (_slices(each, rank) for each in attention.statistics(sources, arg))
    overall = _fold(Op.MAX, largest)
    weights = [
        ((each - overall) * math.log2(math.e) + log2_sum).apply(Op.EXP2)
        for each, log2_sum in zip(largest, log2_sums, strict=True)
    ]
    total = _fold(Op.ADD, weights)
    result = _fold(Op.ADD, list(map(operator.mul, weights, _slices(parts, rank)))) / total
    result = result if node.arg.empty == "zero" else (total < 0.5).where(math.nan, result)
    return result.cast(node.dtype).reshape(node.shape)


def _few_rows(node: Node) -> Node | None:
    """Many rows added into a tiny table are column sums: atomic adds would wait on one another."""
    if node.arg is not Op.ADD or len(node.shape) != 2 or node.shape[0] > 4:
        return None
    base, values, rows, columns = node.sources
    if values.size < 64 * node.size or values.shape[-1] != node.shape[1] or columns.op is not Op.EXPAND:
        return None
    along = columns.sources[0]
    if without_reshapes(along).op is not Op.IOTA or not along.size == along.shape[-1] == node.shape[1]:
        return None
    chosen = (rows.equals(row).where(values, 0) for row in range(node.shape[0]))
    return base + concatenate([each.reshape((values.size // along.size, along.size)).sum(0) for each in chosen], 0)


def _strides(node: Node) -> list[int | None]:
    """How far apart each axis's elements are in whatever `node` is a view of."""
    inner = node
    while inner.op in VIEWS or inner.op is Op.CAST:
        inner = inner.sources[0]
    lowering = Lowering({inner: 0})
    axes = [variable(f"axis{axis}", size) for axis, size in enumerate(node.shape)]
    lowering.value(node, axes)
    index = next((index for _, index in lowering.loads), None)
    return [None if index is None else stride_of(index, axis) for axis in axes]


def _summed_product(node: Node) -> Node:
    """A dot as plain ops, summed along the axis that suits how its larger operand is stored."""
    wide = accumulator(node.sources[0].dtype)
    left, right = (source.cast(wide) for source in node.sources)
    strides = _strides(max(node.sources, key=lambda source: source.size))
    kept = [axis for axis in range(len(node.shape)) if axis not in node.arg]
    last = [axis for axis in kept if strides[axis] == 1]
    order = [*(axis for axis in kept if axis not in last), *node.arg, *last]
    product = left.permute(order) * right.permute(order)
    return product.sum(*map(order.index, node.arg)).permute(inverse(order)).cast(node.dtype)


def _aligned(operand: Node) -> Node:
    """A padded or transposed copy, if the tensor cores could not be fed from it as it is."""
    strides, unit = _strides(operand), 16 // operand.dtype.itemsize
    if None in strides or 1 not in strides[1:] or operand.shape[0] > 1 and not strides[0]:
        return operand
    # Tensor cores can transpose only two-byte elements.
    along_depth = strides[2] == 1 or operand.dtype.itemsize > 2
    aligned = all(stride == 1 or (stride or 0) % unit == 0 for stride in strides)
    if aligned and along_depth == (strides[2] == 1):
        return operand
    rows = operand if along_depth else operand.swap()
    length = rows.shape[2]
    rows = rows.pad_axis(2, 0, -length % 64).mark(Op.CONTIGUOUS).slice_axis(2, range(length))
    return rows if along_depth else rows.swap()


def _dot(node: Node, order: Sequence[int], target: Target) -> Node:
    left, right = node.sources
    kept = [axis for axis in order if node.shape[axis] > 1]

    def side(axis: int) -> int:
        """1 if only the left operand has the axis, -1 if only the right, 0 if both do."""
        return (left.shape[axis] > 1) - (right.shape[axis] > 1)

    def extent(axes: Sequence[int]) -> int:
        return math.prod(max(left.shape[axis], right.shape[axis]) for axis in axes)

    own = {sign: [axis for axis in kept if side(axis) == sign] for sign in (1, -1, 0)}
    depth, narrowest = extent(node.arg), min(extent(own[1]), extent(own[-1]))
    tiled = left.dtype.is_float and (target.kind != "cuda" or left.dtype is not dtypes.float64)
    tiled = tiled and VECTOR not in map(unpacking_of, node.sources)
    if not tiled or narrowest == 1 or depth < 4 or node.size * depth <= 4096:
        return _summed_product(node)

    # N is the last run of one operand's axes and M the run before it. Any axis further out counts
    # as batch, which stores the result in the order wanted, unless that would starve the tiles.
    runs = [list(run) for _, run in itertools.groupby(kept, side)]
    rows, columns = runs[-2:]
    sign = side(columns[0]) or -1
    roomy = all(extent(run) >= min(32, extent(own[side(run[0])])) for run in (rows, columns))
    if not (roomy and side(rows[0]) * side(columns[0]) == -1):
        rows, columns = own[-sign], own[sign]
    batch = [axis for axis in kept if axis not in rows + columns]
    sizes = (extent(batch), extent(rows), extent(columns), depth)
    splits = choose_splits(sizes, left.dtype.itemsize, target) if target.kind == "cuda" else 1

    def operand(source: Node, axes: list[int], reuse: int) -> Node:
        used = [*batch, *axes, *node.arg]
        shape = [extent([axis]) if axis in used else 1 for axis in range(len(node.shape))]
        unused = [axis for axis in range(len(shape)) if axis not in used]
        source = source.expand(shape).permute(unused + used)
        if target.kind == "cuda" and reuse >= 256 and source.size >= 1 << 16:
            source = _aligned(source.reshape((sizes[0], extent(axes), depth)))
        source = source.reshape((sizes[0], extent(axes), splits, depth // splits)).swap(1, 2)
        return source.reshape((sizes[0] * splits, extent(axes), depth // splits))

    first, second = (left, right) if sign == -1 else (right, left)
    dtype = node.dtype if splits == 1 else accumulator(left.dtype)
    shape = (sizes[0] * splits, *sizes[1:3])
    operands = (operand(first, rows, sizes[2]), operand(second, columns, sizes[1]))
    result = Node(Op.MATMUL, dtype, shape, operands)
    result = result.reshape((sizes[0], splits, sizes[1] * sizes[2]))
    result = _fold(Op.ADD, _slices(result, 1)) if splits <= 8 else result.sum(1)
    stored = [
        *(axis for axis in range(len(node.shape)) if axis not in kept),
        *batch,
        *rows,
        *columns,
    ]
    result = result.cast(node.dtype).reshape([node.shape[axis] for axis in stored])
    return result.permute(inverse(stored))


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
