"""Sorting and top-k.

Each element becomes one int64: its rank among 32-bit values above its index. These keys all differ,
so any method of sorting them is stable, and the sorted keys hold the indices.
"""

from __future__ import annotations

import math
from typing import Self

from minigrad.dtype import dtypes
from minigrad.helpers import ceil_div
from minigrad.ir.gradient import settled
from minigrad.ir.node import Node, positions
from minigrad.ir.ops import Op
from minigrad.tensor.arithmetic import is_nan
from minigrad.tensor.checks import OperandError, to_axis, to_shape
from minigrad.tensor.joining import padded
from minigrad.tensor.operands import Topic

_LAST = dtypes.int64.max
_SHORT_ROW, _FEW_PAIRS = 64, 1 << 24  # within either limit, comparing every pair is cheapest


def _ordered_integers(x: Node) -> Node:
    """int32 or int64 values in the same order as `x`, with NaN last."""
    x = x.widen()
    if x.dtype.itemsize < 4:
        return x.cast(dtypes.int32)
    signed = dtypes.int32 if x.dtype.itemsize == 4 else dtypes.int64
    bits = x.bitcast(signed)
    if x.dtype.is_float:  # a sign and a magnitude, so that both zeros are equal
        return is_nan(x).where(signed.max, (bits < 0).where(-(bits & signed.max), bits))
    return bits ^ signed.min if x.dtype.kind == "u" else bits


def _take(x: Node, columns: Node) -> Node:
    return x.gather([positions(x.shape, 0, x.device), columns])


def _sort_by_counting(keys: Node) -> Node:
    rows, size = keys.shape
    keys = keys.mark(Op.CONTIGUOUS)
    smaller = keys.reshape((rows, 1, size)) < keys.reshape((rows, size, 1))
    rank = smaller.cast(dtypes.int32).sum(2).reshape(keys.shape)
    # Only padding can tie, and its places are filled already.
    rank = keys.equals(_LAST).where(-1, rank)
    return keys.like(_LAST).scatter([positions(keys.shape, 0, keys.device), rank], keys)


def _smallest(keys: Node, count: int) -> Node:
    """The least `count` keys of each row, in order."""
    size = keys.shape[1]
    if count == 1:
        return ~(~keys).reduce(Op.MAX, [1])
    few = size <= _SHORT_ROW or keys.size * size <= _FEW_PAIRS
    return (_sort_by_counting(keys) if few else keys.mark(Op.SORT)).slice_axis(1, range(count))


def _order(values: Node, count: int) -> Node:
    """The columns of the least `count` integers of each row; of equal ones, the earlier first."""
    rows, size = values.shape
    if values.dtype is dtypes.int64:  # by the low half, then stably by the high half
        first = _order(values.cast(dtypes.int32) ^ dtypes.int32.min, size)
        return _take(first, _order((_take(values, first) >> 32).cast(dtypes.int32), count))
    column = positions(values.shape, 1, values.device).cast(dtypes.int64)
    keys = values.cast(dtypes.int64) << 32 | column
    width = math.isqrt(size // count)
    if count > 1 and width > 2 and size > _SHORT_ROW:
        # Cut into blocks, the least keys all lie in the `count` blocks with the least minima.
        blocks = ceil_div(size, width)
        table = padded(keys, [(0, 0), (0, blocks * width - size)], _LAST).mark(Op.CONTIGUOUS)
        minima = _smallest(table.reshape((rows * blocks, width)), 1).reshape((rows, blocks))
        starts = _order((minima >> 32).cast(dtypes.int32), count).reshape((rows, count, 1)) * width
        columns = starts + positions((1, 1, width), 2, keys.device)
        keys = _take(table, columns.reshape((rows, count * width)))
    return _smallest(keys, count).cast(dtypes.int32)


class Sorting(Topic):
    def _sorted(self, axis: int, count: int, descending: bool) -> tuple[Self, Self]:
        x = settled(self.node).reshape(self.shape or (1,)).swap(axis, -1)
        *batch, size = x.shape
        if size > dtypes.int32.max:
            raise OperandError(f"sort: axis {axis} of {self!r} is too long for int32 indices")
        x = x.reshape((math.prod(batch), size))
        if x.size and count:
            values = _ordered_integers(x)
            order = _order(~values if descending else values, count)
        else:
            order = self._constant(0, dtypes.int32).expand((x.shape[0], count))
        results = [
            node.reshape((*batch, count)).swap(axis, -1) for node in (_take(x, order), order)
        ]
        first, second = (self._computed(r if self.shape else r.reshape(())) for r in results)
        return first, second

    def sort(self, dim: int = -1, descending: bool = False) -> tuple[Self, Self]:
        """The sorted values and their indices. It is stable, and NaN counts as the greatest."""
        axis = to_axis("sort", dim, self.ndim)
        return self._sorted(axis, (self.shape or (1,))[axis], descending)

    def argsort(self, dim: int = -1, descending: bool = False) -> Self:
        return self.sort(dim, descending)[1]

    def topk(
        self, k: int, dim: int = -1, largest: bool = True, sorted_: bool = True
    ) -> tuple[Self, Self]:
        """The first `k` of what `sort` gives. They are in order whatever `sorted_` is."""
        axis, (count,) = to_axis("topk", dim, self.ndim), to_shape("topk", [k])
        if count > (self.shape or (1,))[axis] or not (count or self.shape):
            raise OperandError(f"topk: k={k} is out of range for axis {dim} of {self!r}")
        return self._sorted(axis, count, largest)
