"""Builds scalar expressions, folding what bounds and constants decide.

Narrow floats only come and go here: their arithmetic is spelled as float32 between casts, so that
no printer has to know how they round.
"""

from __future__ import annotations

import math

import numpy as np

from minigrad.dtype import ConstType, DType, dtypes
from minigrad.ir import interpreter
from minigrad.ir.index import (
    FALSE,
    TRUE,
    Expr,
    common_factor,
    keeps_value,
    linear,
    literal,
    make,
    number,
    terms_of,
)
from minigrad.ir.ops import COMPARISONS, Op

_INDEX_LIMIT = 1 << 60  # sums of a few such values still fit 64 bits
_ON_BOOLS = {Op.ADD: Op.OR, Op.MAX: Op.OR, Op.MUL: Op.AND, Op.MIN: Op.AND, Op.SUB: Op.XOR}


def fold(op: Op, dtype: DType, *operands: tuple[ConstType, DType]) -> ConstType:
    arrays = (np.array(value, kind.numpy) for value, kind in operands)
    return dtype.hold(interpreter.elementwise(op, dtype, *arrays).item())


def load(
    parameter: int, dtype: DType, index: Expr, mask: Expr, bounds: tuple[int, int] | None = None
) -> Expr:
    """An element of a kernel's parameter, or 0 where `mask` is false."""
    if mask is FALSE:
        return literal(dtype.hold(0), dtype)
    return make(Op.LOAD, dtype, (index, mask), parameter, bounds)


def convert(expr: Expr, dtype: DType) -> Expr:
    while expr.op is Op.CAST and keeps_value(expr.sources[0], expr.dtype):
        expr = expr.sources[0]
    if expr.dtype is dtype:
        return expr
    if expr.op is Op.CONSTANT:
        return literal(fold(Op.CAST, dtype, (expr.arg, expr.dtype)), dtype)
    if expr.dtype is dtypes.bool:
        return where(expr, literal(dtype.hold(1), dtype), literal(dtype.hold(0), dtype))
    if _is_choice(expr):
        return where(expr.sources[0], *(convert(branch, dtype) for branch in expr.sources[1:]))
    if dtype is dtypes.bool:
        return apply(Op.NOT, apply(Op.EQ, expr, literal(expr.dtype.hold(0), expr.dtype)))
    if (expr.dtype.is_narrow or dtype.is_narrow) and dtypes.float32 not in (expr.dtype, dtype):
        return convert(convert(expr, dtypes.float32), dtype)
    if expr.op is Op.CAST and expr.sources[0].dtype is dtype and dtype.is_narrow:
        return expr.sources[0]
    return make(Op.CAST, dtype, (expr,), None, _bounds(expr) if keeps_value(expr, dtype) else None)


def _bounds(expr: Expr) -> tuple[int, int]:
    return expr.low, expr.high


def _is_choice(expr: Expr) -> bool:
    """Whether it picks one of two constants, as a mask does that was built as numbers."""
    return expr.op is Op.WHERE and all(branch.op is Op.CONSTANT for branch in expr.sources[1:])


def where(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    if condition.op is Op.CONSTANT or chosen is otherwise:
        return chosen if condition.arg else otherwise
    dtype = chosen.dtype
    if dtype is dtypes.bool:
        negated = apply(Op.NOT, condition)
        return apply(Op.OR, both(condition, chosen), both(negated, otherwise))
    bounds = (min(chosen.low, otherwise.low), max(chosen.high, otherwise.high))
    return make(Op.WHERE, dtype, (condition, chosen, otherwise), None, bounds)


def both(left: Expr, right: Expr) -> Expr:
    return apply(Op.AND, left, right)


def negative(index: Expr) -> Expr:
    """Whether `index` is below zero."""
    if index.high < 0 or index.low >= 0:
        return TRUE if index.high < 0 else FALSE
    terms, offset = terms_of(index)
    # Dropping the terms too small to matter lets a whole vector share one test.
    if found := common_factor(terms, offset, 0):
        return negative(found[1])
    left = linear({atom: k for atom, k in terms.items() if k > 0}, 0)
    right = linear({atom: -k for atom, k in terms.items() if k < 0}, -offset)
    narrow = keeps_value(left, dtypes.int32) and keeps_value(right, dtypes.int32)
    dtype = dtypes.int32 if narrow else dtypes.int64
    return make(Op.LT, dtypes.bool, (convert(left, dtype), convert(right, dtype)))


def in_range(index: Expr, size: int) -> Expr:
    if is_index(index):
        return both(negative(index * -1 - 1), negative(index - size))
    return apply(Op.LT, convert(index, dtypes.uint64), literal(size, dtypes.uint64))


def clamp(index: Expr, size: int) -> Expr:
    """`index` with bounds that later arithmetic can rely on, where it is used only if in range."""
    if -4 * size <= index.low and index.high <= 4 * size:
        return index
    dtype = number(size).dtype
    inside = where(in_range(index, size), convert(index, dtype), literal(0, dtype))
    if inside.op is not Op.WHERE or inside.sources[2].arg != 0:
        return inside
    return make(Op.WHERE, dtype, inside.sources, None, (0, size - 1))


def nearest(index: Expr, most: int) -> Expr:
    """The value from 0 to `most` that is nearest to `index`."""
    raised = apply(Op.MAX, index, literal(0, index.dtype))
    return apply(Op.MIN, raised, literal(most, raised.dtype))


def is_index(expr: Expr) -> bool:
    return expr.dtype.is_int and -_INDEX_LIMIT < expr.low and expr.high < _INDEX_LIMIT


def _index_arithmetic(op: Op, left: Expr, right: Expr) -> Expr | None:
    """The operation in index algebra, if it is one and cannot overflow."""
    if op is Op.LT or op is Op.LE:
        return negative(left - right - int(op is Op.LE))
    if op is Op.MIN or op is Op.MAX:
        pick = min if op is Op.MIN else max
        if left.high <= right.low or right.high <= left.low:
            return pick(left, right, key=_bounds)
        bounds = (pick(left.low, right.low), pick(left.high, right.high))
        return make(op, left.dtype, (left, right), None, bounds)
    if op is Op.ADD or op is Op.SUB:
        result = left + right if op is Op.ADD else left - right
    elif op is Op.MUL and Op.CONSTANT in (left.op, right.op):
        result = left * right.arg if right.op is Op.CONSTANT else right * left.arg
    elif op in (Op.DIV, Op.MOD) and right.op is Op.CONSTANT and right.arg > 0 <= left.low:
        result = left // right.arg if op is Op.DIV else left % right.arg
    else:
        return None
    fits = is_index(result) and keeps_value(result, left.dtype)
    return convert(result, left.dtype) if fits else None


def _logic(op: Op, operands: tuple[Expr, ...]) -> Expr | None:
    if op is Op.NOT:
        inner = operands[0]
        if inner.op is Op.LT and inner.sources[0].dtype.kind == "i":
            if all(map(is_index, inner.sources)):
                return negative(inner.sources[1] - inner.sources[0] - 1)
        return inner.sources[0] if inner.op is Op.NOT else None
    for one, other in (operands, operands[::-1]):
        if one.op is Op.CONSTANT and op in (Op.AND, Op.OR):
            return other if one.arg == (op is Op.AND) else one
        if one.op is Op.CONSTANT and op in (Op.XOR, Op.EQ):
            return other if one.arg == (op is Op.EQ) else apply(Op.NOT, other)
    return operands[0] if operands[0] is operands[1] and op in (Op.AND, Op.OR) else None


def apply(op: Op, *operands: Expr) -> Expr:
    """An elementwise operation other than a cast or WHERE, on operands of one dtype."""
    kind = operands[0].dtype
    dtype = dtypes.bool if op in COMPARISONS else kind
    varying = [operand for operand in operands if operand.op is not Op.CONSTANT]
    if not varying:
        return literal(fold(op, dtype, *((each.arg, kind) for each in operands)), dtype)
    if len(varying) == 1 and _is_choice(choice := varying[0]):
        branches = (
            apply(op, *(branch if each is choice else each for each in operands))
            for branch in choice.sources[1:]
        )
        return where(choice.sources[0], *branches)
    if kind.is_narrow:
        return convert(apply(op, *(convert(each, dtypes.float32) for each in operands)), dtype)
    result = None
    if kind is dtypes.bool:
        op = _ON_BOOLS.get(op, op)
        if op not in (Op.NOT, Op.AND, Op.OR, Op.XOR, Op.EQ):
            return convert(apply(op, *(convert(each, dtypes.int32) for each in operands)), dtype)
        result = _logic(op, operands)
    elif kind.kind == "i" and kind.itemsize >= 4 and all(map(is_index, operands)):
        if op is Op.NEG:
            return apply(Op.SUB, literal(0, kind), operands[0])
        result = _index_arithmetic(op, *operands) if len(operands) == 2 else None
    elif op is Op.NOT and kind.kind == "u":  # Triton's interpreter cannot invert these
        return apply(Op.XOR, operands[0], literal(kind.max, kind))
    elif op is Op.DIV and kind.is_float and operands[1].op is Op.CONSTANT:
        fraction, exponent = math.frexp(operands[1].arg)
        if abs(fraction) == 0.5 and abs(exponent) < 100:  # a power of two has an exact reciprocal
            return apply(Op.MUL, operands[0], literal(1 / operands[1].arg, kind))
    return result or make(op, dtype, operands, None, _bit_bounds(op, operands))


def _bit_bounds(op: Op, operands: tuple[Expr, ...]) -> tuple[int, int] | None:
    last = operands[-1]
    if last.op is not Op.CONSTANT or not last.dtype.is_int or last.arg < 0:
        return None
    if op is Op.SHR:
        return operands[0].low >> min(last.arg, 64), operands[0].high >> min(last.arg, 64)
    return (0, last.arg) if op is Op.AND else None


def bitcast(expr: Expr, dtype: DType) -> Expr:
    if expr.dtype.is_int and dtype.is_int or dtypes.bool in (expr.dtype, dtype):
        return convert(expr, dtype)
    return make(Op.BITCAST, dtype, (expr,))


def without_hidden(allowed: Expr, bias: Expr) -> tuple[Expr, Expr]:
    """Attention's mask and bias, with a choice of -inf in the bias moved to the mask."""
    if bias.op is Op.CAST and bias.sources[0].op is Op.WHERE:
        condition, *branches = bias.sources[0].sources
        bias = where(condition, *(convert(branch, bias.dtype) for branch in branches))
    if bias.op is Op.WHERE:
        condition, chosen, otherwise = bias.sources
        options = ((chosen, otherwise, condition), (otherwise, chosen, apply(Op.NOT, condition)))
        for kept, other, test in options:
            if other.op is Op.CONSTANT and other.arg == -math.inf:
                return both(allowed, test), kept
    return allowed, bias


def conjuncts(condition: Expr) -> list[Expr]:
    """The conditions that must all hold."""
    found, stack = [], [condition]
    while stack:
        each = stack.pop()
        if each.op is Op.AND:
            stack += each.sources
        elif each is not TRUE:
            found.append(each)
    return found


def linear_limits(condition: Expr) -> list[Expr]:
    """Index expressions that must all be negative wherever `condition` holds."""
    tests = (each for each in conjuncts(condition) if each.op is Op.LT)
    return [t.sources[0] - t.sources[1] for t in tests if all(map(is_index, t.sources))]
