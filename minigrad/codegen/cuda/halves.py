"""Two half-precision values in one register, as the tensor cores take them."""

from __future__ import annotations

from minigrad.codegen.cuda.printer import CUDAPrinter
from minigrad.codegen.unpacking import paired_weights, warp_weight
from minigrad.dtype import dtypes
from minigrad.ir.index import Expr
from minigrad.ir.ops import Op


def _brain(value: Expr) -> str:
    return "true" if value.dtype is dtypes.bfloat16 else "false"


def pair(out: CUDAPrinter, low: Expr, high: Expr) -> str:
    if all(each.op is Op.CAST and each.sources[0].dtype is dtypes.float32 for each in (low, high)):
        return f"round_pair<{_brain(low)}>({out(low.sources[0])}, {out(high.sources[0])})"
    return f"join_pair({out(low)}, {out(high)})"


def weight_pair(out: CUDAPrinter, low: Expr, high: Expr) -> str:
    """Of quantized weights, which may be unpacked together."""
    if not (paired := paired_weights(low, high)):
        return pair(out, warp_weight(low), warp_weight(high))
    text = out(paired[0])
    for factor, addend in paired[1]:
        text = f"scale_pair<{_brain(low)}>({text}, {out(factor)}, {out(addend)})"
    return text
