"""Operands of a product, rounded to 8-bit floats with scales.

Such an operand is `codes * scales` in ordinary nodes, under a mark. Where both of a dot's are,
schedule/fp8.py may multiply the codes themselves.
"""

from __future__ import annotations

from collections.abc import Sequence

from minigrad.dtype import DType, dtypes
from minigrad.ir.composite import composite, gradient_of
from minigrad.ir.node import Node
from minigrad.ir.ops import ROUNDED, Op

_LEAST_SCALE = 2.0**-100  # for a run of zeros


def scales_for(x: Node, axes: Sequence[int], dtype: DType = dtypes.fp8e4m3) -> Node:
    """Those that take the largest element along `axes` to the type's largest value."""
    largest = x.cast(dtypes.float32).apply(Op.ABS).reduce(Op.MAX, axes)
    return (largest * (1 / dtype.max)).apply(Op.MAX, _LEAST_SCALE)


def codes_for(x: Node, scales: Node, dtype: DType = dtypes.fp8e4m3) -> Node:
    return (x.cast(dtypes.float32) * (1 / scales)).cast(dtype)


def _standing_for(x: Node, codes: Node, scales: Node) -> Node:
    """Their product, whose gradient passes straight through to `x`."""
    value = (codes.cast(dtypes.float32) * scales).cast(x.dtype)
    return composite("straight_through", value.mark(Op.UNPACKED, ROUNDED), [x])


def rounded(x: Node, scales: Node) -> Node:
    """`x` as e4m3 codes times `scales`."""
    return _standing_for(x, codes_for(x, scales), scales)


@gradient_of("straight_through")
def _straight_through(gradient: Node, output: Node, x: Node) -> list[Node]:
    return [gradient]


def rounded_runs(x: Node, axis: int, size: int) -> Node:
    """With a scale for each run of `size` along an axis. The last may be short."""
    length = x.shape[axis]
    if size >= length:
        return rounded(x, scales_for(x, [axis]))
    padded = x.pad_axis(axis, 0, -length % size)
    runs = padded.reshape((*x.shape[:axis], padded.shape[axis] // size, size, *x.shape[axis + 1 :]))
    runs = rounded(runs, scales_for(runs, [axis + 1]))
    return runs.reshape(padded.shape).slice_axis(axis, range(length))


def _row_scales(matrix: Node) -> Node:
    """Powers of two, so that a code can move to another row's scale without being rounded again."""
    bits = scales_for(matrix, [1]).bitcast(dtypes.uint32)
    return ((bits + 0x7FFFFF) & 0x7F800000).bitcast(dtypes.float32)


def _by_rows(matrix: Node) -> Node:
    """For a product that sums along its rows."""
    return rounded(matrix, _row_scales(matrix))


def _as_a_whole(matrix: Node, dtype: DType = dtypes.fp8e4m3) -> Node:
    """For a product that sums down its columns: the same codes, moved to the largest scale."""
    scales = _row_scales(matrix)
    largest = scales.reduce(Op.MAX, [0]).apply(Op.MAX, _LEAST_SCALE)
    codes = codes_for(matrix, scales).mark(Op.CONTIGUOUS).cast(dtypes.float32)
    codes = (codes * (scales * (1 / largest))).swap().cast(dtype).swap()
    return _standing_for(matrix, codes, largest)


def linear(x: Node, weight: Node) -> Node:
    """[M, K] by [N, K], with FP8 operands here and in both gradients.

    Each matrix is rounded once and by rows, which the kernel that makes its rows can do.
    """
    return composite("fp8_linear", _by_rows(x).matmul(_by_rows(weight).swap()), [x, weight])


@gradient_of("fp8_linear")
def _linear(gradient: Node, output: Node, x: Node, weight: Node) -> list[Node]:
    # Tokens' gradients differ in size by more than e4m3 can span.
    together = _as_a_whole(gradient, dtypes.fp8e5m2)
    return [_by_rows(gradient).matmul(_as_a_whole(weight)), together.swap().matmul(_as_a_whole(x))]
