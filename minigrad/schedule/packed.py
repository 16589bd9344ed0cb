"""Where a product unpacks a quantized matrix. That depends on how many rows it multiplies.

vector      in the loop of a matrix-vector kernel, once for each row
fused       in a dot's prologue, once for each tile of rows
dequantize  in a kernel of its own, into memory that the dot then reads
"""

from __future__ import annotations

import math
from collections import Counter

from minigrad.helpers import QUANT_KERNEL, SettingError
from minigrad.ir.node import Node, accumulator
from minigrad.ir.ops import Op
from minigrad.ir.packed import through_views, under_views, unrounded
from minigrad.schedule.target import Target

KERNELS = ("vector", "fused", "dequantize")
# An UNPACKED node's arg becomes one of the first two, or (the last, which of its uses this is).
VECTOR, FUSED, DEQUANTIZE = KERNELS
_MOST_FUSED_ROWS = {"cuda": 256, "cpu": math.inf, "numpy": 0}


def _kernel(rows: int, target: Target) -> str:
    if not (forced := str(QUANT_KERNEL.value).lower()):
        return (
            VECTOR if rows == 1 else FUSED if rows <= _MOST_FUSED_ROWS[target.kind] else DEQUANTIZE
        )
    if forced not in KERNELS:
        raise SettingError(f"QUANT_KERNEL={forced}: expected one of {', '.join(KERNELS)}")
    return forced


def place_unpacking(dot: Node, target: Target, uses: Counter[Node]) -> Node | None:
    """The same DOT with that choice made, if it has such an operand and none was made yet."""
    for place, source in enumerate(dot.sources):
        views, marker = under_views(source)
        if marker.op is not Op.UNPACKED or marker.arg is not None:
            continue
        other = dot.sources[1 - place]
        rows = math.prod(n for n, own in zip(other.shape, source.shape, strict=True) if own == 1)
        value, arg = marker.sources[0], _kernel(rows, target)
        if arg == VECTOR and value.dtype.is_half:  # rounding each weight would only cost time
            value, other = unrounded(marker), other.cast(accumulator(other.dtype))
        # Each product gets a copy of its own: one kept from a forward pass for the backward pass
        # would put the whole model in memory, unpacked.
        uses[marker] += arg == DEQUANTIZE
        chosen = (arg, uses[marker]) if arg == DEQUANTIZE else arg
        weight = through_views(views, Node(Op.UNPACKED, value.dtype, value.shape, (value,), chosen))
        operands = (weight, other) if place == 0 else (other, weight)
        return Node(Op.DOT, dot.dtype, dot.shape, operands, dot.arg)
    return None


def unpacking_of(operand: Node) -> str | None:
    """The choice that was made for a dot's operand, if it is quantized."""
    marker = under_views(operand)[1]
    if marker.op is not Op.UNPACKED:
        return None
    return marker.arg[0] if isinstance(marker.arg, tuple) else marker.arg
