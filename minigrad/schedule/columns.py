"""A GPU's reductions over pixels: the few in a window, and all of those in a channel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from minigrad.dtype import dtypes
from minigrad.helpers import ceil_div
from minigrad.ir.node import Node, identity_of, positions
from minigrad.ir.ops import ELEMENTWISE, VIEWS, Op
from minigrad.schedule.dots import fold, slices
from minigrad.schedule.target import Target

_MOST_UNROLLED = 25  # elements
_TALL = 256  # rows
# For each multiprocessor: enough to fill it, and few enough that adding them up takes no time.
_PARTIAL_SUMS, _BLOCKS = 1024, 4


def padded_for(node: Node, axis: int, multiple: int, op: Op) -> Node:
    """Padded to a multiple with what a reduction ignores."""
    size = node.shape[axis]
    padded = node.pad_axis(axis, 0, -size % multiple)
    if padded is node or op is Op.ADD:
        return padded
    inside = positions(padded.shape, axis, node.device) < size
    return inside.where(padded, identity_of(op, node.dtype))


def _steady(x: Node, axes: Sequence[int]) -> Node | None:
    """`x` before it was repeated along all of `axes`, if it was."""
    if x.op is Op.EXPAND and all(x.sources[0].shape[axis] == 1 for axis in axes):
        return x.sources[0]
    return None


def _deviating(square: Node, axes: Sequence[int]) -> tuple[Node, Node] | None:
    """The `x` and the centre of `(x - centre) ** 2` in float32."""
    if square.op is not Op.MUL or square.dtype is not dtypes.float32:
        return None
    difference, other = square.sources
    if difference is not other or difference.op is not Op.SUB:
        return None
    centre = _steady(difference.sources[1], axes)
    return (difference.sources[0], centre) if centre else None


def _factored(x: Node, axes: Sequence[int]) -> tuple[Node, list[Node]]:
    """A product without the factors that are the same all along `axes`, and those."""
    if x.op is not Op.MUL:
        return x, []
    for varying, other in (x.sources, x.sources[::-1]):
        if steady := _steady(other, axes):
            return varying, [steady]
    (left, first), (right, second) = (_factored(source, axes) for source in x.sources)
    return left * right if first or second else x, first + second


class ColumnSums:
    """A window is unrolled, which makes it elementwise work that fuses anywhere. A batch norm reads
    its input once for both statistics, and needs only two sums for its gradient."""

    def __init__(self, order: Sequence[Node], target_of: Callable[[str], Target]) -> None:
        self.target_of = target_of
        self.windows: set[Node] = set()  # and what is worked out from them in place
        for node in order:
            inline = node.op in ELEMENTWISE or node.op in VIEWS
            if (
                node.op in (Op.WINDOW, Op.GATHER)
                or inline
                and self.windows.intersection(node.sources)
            ):
                self.windows.add(node)
        sums = [node for node in order if node.op is Op.REDUCE and node.arg[0] is Op.ADD]
        found = ((_deviating(node.sources[0], node.arg[1]), node.arg[1]) for node in sums)
        self.with_variance = {(pair[0], axes) for pair, axes in found if pair}

    def reduce(self, node: Node, x: Node, axes: Sequence[int], channels: int) -> Node:
        """`node`, whose source and axes are these once its `channels` axes, a count, are last."""
        op, first = node.arg[0], len(x.shape) - channels
        length = math.prod(x.shape[axis] for axis in axes)
        if length <= _MOST_UNROLLED and node.sources[0] in self.windows:
            pieces = [x]
            for axis in axes:
                pieces = [piece for each in pieces for piece in slices(each, axis)]
            return fold(op, pieces)
        pixels = math.prod(x.shape[axis] for axis in axes if axis < first)
        if math.prod(x.shape[first:]) < 8 or pixels <= _TALL or op is not Op.ADD:
            return x.reduce(op, axes)
        if pair := _deviating(x, axes):
            # float64 has the digits that expanding the square cancels.
            wide, centre = (each.cast(dtypes.float64) for each in pair)
            squares, total = (
                self.tall_sum(wide * wide, axes, first),
                self.tall_sum(wide, axes, first),
            )
            spread = squares - centre * (total * 2 - centre * length)
            endless = squares + centre * 0  # NaN only if the centre is not finite either
            return squares.equals(math.inf).where(endless, spread.apply(Op.MAX, 0)).cast(x.dtype)
        if (node.sources[0], node.arg[1]) in self.with_variance:
            return self.tall_sum(x.cast(dtypes.float64), axes, first).cast(x.dtype)
        x, steady = _factored(x, axes)
        return fold(Op.MUL, [self.tall_sum(x, axes, first), *steady])

    def tall_sum(self, x: Node, axes: Sequence[int], first: int) -> Node:
        """In two kernels. The second sums along rows, so that what follows can join it."""
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        kept = [axis for axis in range(first) if axis not in axes]
        pixels, channels = [axis for axis in axes if axis < first], x.shape[first:]
        outer, width = math.prod(shape[:first]), math.prod(channels)
        length, processors = x.size // (outer * width), self.target_of(x.device).processors
        runs = min(processors * _PARTIAL_SUMS // width, processors * _BLOCKS) // outer
        run = max(ceil_div(length, max(runs, 1)), 16)
        if outer > 1:  # sums of padded runs could not share a kernel
            run = next((n for n in range(run, 2 * run) if not length % n), run)
        x = x.permute([*kept, *pixels, *range(first, len(shape))]).reshape((outer, length, width))
        x = padded_for(x, 1, run, Op.ADD) if outer > 1 else x
        rows, runs = x.reshape((x.size // width, width)), ceil_div(length, run)
        partial = Node(Op.CHUNK, x.dtype, (outer * runs, width), (rows,), (Op.ADD, run))
        summed = [2 + axis - first for axis in axes if axis >= first]
        others = [axis for axis in range(2, 2 + len(channels)) if axis not in summed]
        across = partial.reshape((outer, runs, *channels)).permute([0, *others, 1, *summed])
        count = math.prod(shape)
        return across.reshape((count, partial.size // count)).sum(1).reshape(shape)
