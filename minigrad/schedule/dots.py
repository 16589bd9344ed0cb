"""Turns a DOT into a MATMUL, or where one operand is a vector, into a sum of products."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from minigrad.dtype import dtypes
from minigrad.ir.index import stride_of, variable
from minigrad.ir.lower import Lowering
from minigrad.ir.node import Node, accumulator, inverse, toposort
from minigrad.ir.ops import ELEMENTWISE, VIEWS, Op
from minigrad.schedule.dot_times import choose_splits
from minigrad.schedule.packed import FUSED, VECTOR, multiplied_as, unpacking_of
from minigrad.schedule.target import Target
from minigrad.schedule.tiles import Dot, hopper_tiles, is_thin, unpacking_span

# From this length on, padding a row to whole 16-byte packs costs next to nothing.
LONG_ROW = 4096
_LARGE_MATRIX = 1 << 16  # elements: worth a launch that copies its vector


def fold(op: Op, nodes: Sequence[Node]) -> Node:
    return functools.reduce(lambda left, right: left.apply(op, right), nodes)


def slices(node: Node, axis: int) -> list[Node]:
    """A short axis taken apart, so that reducing it is elementwise work that fuses anywhere."""
    return [node.slice_axis(axis, range(i, i + 1)) for i in range(node.shape[axis])]


def strides_of(node: Node) -> list[int | None]:
    """How far apart each axis's elements are in whatever `node` is a view of."""
    inner, loaded = node, []
    while inner.op in VIEWS or inner.op is Op.CAST:
        inner, *numbers = inner.sources
        loaded += [each for each in numbers if each.op is not Op.VARIABLE]
    lowering = Lowering({each: place for place, each in enumerate([inner, *loaded])})
    axes = [variable(f"axis{axis}", size) for axis, size in enumerate(node.shape)]
    lowering.value(node, axes)
    index = next((index for source, index in lowering.loads if source is inner), None)
    return [None if index is None else stride_of(index, axis) for axis in axes]


def is_strided(operand: Node, axes: Sequence[int] = (1, 2)) -> bool:
    """Whether a MATMUL's operand lies in aligned lines along one of `axes`."""
    strides, unit = strides_of(operand), 16 // operand.dtype.itemsize
    aligned = all(n is not None and (n == 1 or n % unit == 0) for n in strides)
    return aligned and any(strides[axis] == 1 for axis in axes)


def are_direct(operands: Sequence[Node]) -> bool:
    """As `Dot.direct` has it."""
    return len(operands) == 2 and is_strided(operands[1], axes=(2,))


def _plain_vector(vector: Node) -> Node:
    """The matrix-vector skeleton needs one that is read whole, not cut out of something larger."""

    def below(node: Node) -> Sequence[Node]:
        return node.sources if node.op in ELEMENTWISE or node.op is Op.RESHAPE else ()

    ends = [n for n in toposort([vector], below) if n.size == vector.size and not below(n)]
    cut = all(node.op in VIEWS or node.op is Op.GATHER for node in ends)
    return vector.mark(Op.IDENTITY) if cut else vector


def _summed_product(node: Node) -> Node:
    """A dot as plain ops, summed along the axis that suits how its larger operand is stored."""
    large = max(node.sources, key=lambda source: source.size)
    strides, wide = strides_of(large), accumulator(node.sources[0].dtype)
    kept = [axis for axis in range(len(node.shape)) if axis not in node.arg]
    last = [axis for axis in kept if strides[axis] == 1]
    depth = large.size // node.size if not last and large.size >= _LARGE_MATRIX else None
    left, right = (
        (_plain_vector(each) if each is not large and each.size == depth else each).cast(wide)
        for each in node.sources
    )
    order = [*(axis for axis in kept if axis not in last), *node.arg, *last]
    product = left.permute(order) * right.permute(order)
    return product.sum(*map(order.index, node.arg)).permute(inverse(order)).cast(node.dtype)


def _aligned(operand: Node) -> Node:
    """A padded or transposed copy, if the tensor cores could not be fed from it as it is."""
    strides, unit = strides_of(operand), 16 // operand.dtype.itemsize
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


def _split(operand: Node, parts: int, length: int) -> Node:
    batch, lines, depth = operand.shape
    operand = operand.pad_axis(2, 0, parts * length - depth).reshape((batch, lines, parts, length))
    return operand.swap(1, 2).reshape((batch * parts, lines, length))


def _dealt(operand: Node, span: int) -> Node:
    """Hopper's tensor cores take pairs along K from four threads in turn. With K reordered like
    this in both operands, what each thread brings is a run of the original."""
    pairs = operand.reshape((operand.size // span, 4, span // 8, 2))
    return pairs.swap(1, 2).reshape(operand.shape)


def _likely_dot(node: Node, first: Node, second: Node, copies: int) -> Dot:
    """Judged from strides, to split K by. The tile is chosen later, from the kernel's own loads."""
    (batch, rows, depth), left, wide = first.shape, node.sources[0], node.dtype.itemsize > 2
    unpacking, strides = [*map(unpacking_of, node.sources)], [*map(strides_of, (first, second))]
    packed = FUSED in unpacking
    flips = strides[0][1] == 1, not packed and strides[1][1] == 1
    copied = left.dtype.is_half and not any(unpacking) and None in strides[0] + strides[1]
    shape, direct = (copies * batch, rows, second.shape[1], depth), are_direct((first, second))
    return Dot(shape, multiplied_as(left), packed, flips, direct, copied, wide)


def to_matmul(node: Node, order: Sequence[int], copies: int, target: Target) -> Node:
    """So many `copies` of it are likely to share a launch."""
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
    fused = [unpacking_of(source) == FUSED for source in node.sources]
    # A batch of vectors times quantized matrices is a dot with one row: that unpacks far better.
    vectors = narrowest == 1 and not (own[0] and any(fused) and own[-1 if fused[1] else 1])
    if not tiled or vectors or depth < 4 or node.size * depth <= 4096:
        return _summed_product(node)

    # N is the last run of one operand's axes and M the run before it. Any axis further out counts
    # as batch, which stores the result in the order wanted, unless that would starve the tiles.
    runs = [list(run) for _, run in itertools.groupby(kept, side)]
    rows, columns = runs[-2:]
    sign = side(columns[0]) or -1
    roomy = all(extent(run) >= min(32, extent(own[side(run[0])])) for run in (rows, columns))
    if not (roomy and side(rows[0]) * side(columns[0]) == -1):
        rows, columns = own[-sign], own[sign]
    if any(fused):  # kernels look for the quantized operand on the right
        sign = -1 if fused[1] else 1
        rows, columns = own[-sign], own[sign]
    batch = [axis for axis in kept if axis not in rows + columns]
    sizes = (extent(batch), extent(rows), extent(columns), depth)

    def operand(source: Node, axes: list[int], reuse: int) -> Node:
        used = [*batch, *axes, *node.arg]
        shape = [extent([axis]) if axis in used else 1 for axis in range(len(node.shape))]
        unused = [axis for axis in range(len(shape)) if axis not in used]
        source = (
            source.expand(shape).permute(unused + used).reshape((sizes[0], extent(axes), depth))
        )
        large = target.kind == "cuda" and reuse >= 256 and source.size >= 1 << 16
        return _aligned(source) if large else source

    first, second = (left, right) if sign == -1 else (right, left)
    first, second = operand(first, rows, sizes[2]), operand(second, columns, sizes[1])
    splits = 1
    if target.kind == "cuda":
        dot = _likely_dot(node, first, second, copies)
        splits = choose_splits(dot, target)
        dot = dot.split(splits)
        if dot.packed and hopper_tiles(dot, target) and not is_thin(dot, target):
            first = _dealt(first, unpacking_span(dot)).mark(Op.CONTIGUOUS)
            second = _dealt(second, unpacking_span(dot))
        if splits > 1:
            first, second = (_split(each, splits, dot.shape[3]) for each in (first, second))
    dtype = node.dtype if splits == 1 else accumulator(left.dtype)
    if target.kind == "cuda" and sizes[2] % 8 and sizes[2] >= LONG_ROW:  # so that stores are wide
        second = second.pad_axis(1, 0, -sizes[2] % 64)
    result = Node(Op.MATMUL, dtype, (*first.shape[:2], second.shape[1]), (first, second))
    result = result.slice_axis(2, range(sizes[2]))
    result = result.reshape((sizes[0], splits, sizes[1] * sizes[2]))
    result = fold(Op.ADD, slices(result, 1)) if splits <= 8 else result.sum(1)
    stored = [
        *(axis for axis in range(len(node.shape)) if axis not in kept),
        *batch,
        *rows,
        *columns,
    ]
    result = result.cast(node.dtype).reshape([node.shape[axis] for axis in stored])
    return result.permute(inverse(stored))
