"""Casts to and from 8-bit floats, as work on their bits. codegen/common.h has the same in C.

Triton's own e4m3 needs sm_89, and its e5m2 saturates where ours overflows.
"""

from __future__ import annotations

from minigrad.dtype import DType, dtypes
from minigrad.ir.index import Expr, literal
from minigrad.ir.ops import Op
from minigrad.ir.scalar import apply, bitcast, convert, where


def _with(op: Op, x: Expr, y: Expr | int) -> Expr:
    return apply(op, x, y if isinstance(y, Expr) else literal(y, x.dtype))


def _decoded(x: Expr) -> Expr:
    bits = convert(bitcast(x, dtypes.uint8), dtypes.uint32)
    half, gain = _with(Op.SHL, bits, 8), 1.0
    if x.dtype is dtypes.fp8e4m3:
        size = _with(Op.AND, bits, 0x7F)
        half, gain = _with(Op.OR, _with(Op.AND, half, 0x8000), _with(Op.SHL, size, 7)), 256.0
        half = where(_with(Op.EQ, size, 0x7F), literal(0x7E00, half.dtype), half)
    value = convert(bitcast(convert(half, dtypes.uint16), dtypes.float16), dtypes.float32)
    return apply(Op.MUL, value, literal(gain, dtypes.float32))


def _encoded(x: Expr, dtype: DType) -> Expr:
    exponent, mantissa = dtypes.finfo(dtype)
    bias, cut = (1 << exponent - 1) - 1, 23 - mantissa
    bits, lining = bitcast(x, dtypes.uint32), 2.0 ** (1 - bias + cut)
    size = _with(Op.AND, bits, 0x7FFFFFFF)
    lined = apply(Op.ADD, apply(Op.ABS, x), literal(lining, x.dtype))
    small = _with(Op.AND, bitcast(lined, dtypes.uint32), 0xFF)
    normal = _with(Op.ADD, size, _with(Op.AND, _with(Op.SHR, size, cut), 1))
    normal = _with(Op.SHR, _with(Op.SUB, normal, (127 - bias << 23) - (1 << cut - 1) + 1), cut)
    normal = _with(Op.MIN, normal, 0x7E if dtype is dtypes.fp8e4m3 else 0x7C)
    code = where(_with(Op.LT, size, 128 - bias << 23), small, normal)
    code = where(_with(Op.LE, size, 0x7F800000), code, literal(0x7F, code.dtype))
    return convert(_with(Op.OR, _with(Op.AND, _with(Op.SHR, bits, 24), 0x80), code), dtypes.uint8)


def spelled_out(expr: Expr) -> Expr | None:
    """If `expr` is such a cast, an expression with the same bits."""
    if expr.op is not Op.CAST:
        return None
    (source,) = expr.sources
    if expr.dtype.is_fp8:
        return _encoded(source, expr.dtype)
    return _decoded(source) if source.dtype.is_fp8 else None
