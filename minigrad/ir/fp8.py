"""Operands of a product, rounded to 8-bit floats with scales.

Such an operand is `codes * scales` in ordinary nodes. Where both of a dot's are, and the scales do
not vary along the sum, schedule/fp8.py multiplies the codes themselves.
"""

from __future__ import annotations

from collections.abc import Sequence

from minigrad.dtype import DType, dtypes
from minigrad.ir.composite import composite, gradient_of
from minigrad.ir.node import Node
from minigrad.ir.ops import Op

_LEAST_SCALE = 2.0**-100  # for a run of zeros


def scales_for(x: Node, axes: Sequence[int], dtype: DType = dtypes.fp8e4m3) -> Node:
    """Those that take the largest element along `axes` to the type's largest value."""
    largest = x.cast(dtypes.float32).apply(Op.ABS).reduce(Op.MAX, axes)
    return (largest * (1 / dtype.max)).apply(Op.MAX, _LEAST_SCALE)


def codes_for(x: Node, scales: Node, dtype: DType = dtypes.fp8e4m3) -> Node:
    return (x.cast(dtypes.float32) * (1 / scales)).cast(dtype)


def rounded(x: Node, scales: Node) -> Node:
    """`x` as e4m3 codes times `scales`. Its gradient passes straight through."""
    value = codes_for(x, scales).cast(dtypes.float32) * scales
    return composite("straight_through", value.cast(x.dtype), [x])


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
