"""Casts, and elementwise operations on two or three operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Self, TypeVar

from minigrad.dtype import DTypeLike, dtypes, least_upper_dtype, to_dtype
from minigrad.ir.node import Node, iota
from minigrad.ir.ops import COMPARISONS, Op
from minigrad.tensor.checks import OperandError, common_shape, describe, one_of
from minigrad.tensor.core import TensorCore
from minigrad.tensor.operands import OPERAND_TYPES, Operand, Topic

T = TypeVar("T", bound="Arithmetic")

_ON_BOOLS = {Op.ADD: Op.OR, Op.MUL: Op.AND, Op.MAX: Op.OR, Op.MIN: Op.AND}
_UNSIGNED = {dtype.itemsize: dtype for dtype in dtypes.uints}


def is_nan(x: Node) -> Node:
    return ~x.equals(x)


def truth(x: Node) -> Node:
    return x.cast(dtypes.bool)


def _rounded_past(remainder: Node, divisor: Node) -> Node:
    """Where dividing towards zero gave one more than dividing downwards would."""
    return (divisor < 0).where(remainder > 0, remainder < 0)


def _remainder(x: Node, y: Node) -> Node:
    remainder = x.apply(Op.MOD, y)
    if x.dtype.kind == "u":
        return remainder
    return _rounded_past(remainder, y).where(remainder + y, remainder)


def _floor_divide(x: Node, y: Node) -> Node:
    if x.dtype.kind == "u":
        return x / y
    x, y = x.widen(), y.widen()
    remainder = x.apply(Op.MOD, y)
    excess = _rounded_past(remainder, y).cast(x.dtype)
    if x.dtype.is_int:
        return x / y - excess
    # Flooring the rounded quotient would make 1 // 0.1 ten, in conflict with the remainder.
    return y.equals(0).where(x / y, ((x - remainder) / y - excess).apply(Op.ROUND))


def _truncating_divide(x: Node, y: Node) -> Node:
    return x / y if x.dtype.is_int else (x.widen() / y.widen()).apply(Op.TRUNC)


def _whole_power(base: Node, exponent: int) -> Node:
    """By squaring. `exponent` is positive."""
    if exponent == 1:
        return base
    root = _whole_power(base, exponent // 2)
    return root * root * base if exponent % 2 else root * root


def _power(base: Node, exponent: Node, known: Any) -> Node:
    """`known` is the exponent if it is a number, for which there are shortcuts."""
    if base.dtype.is_float:
        if known in (1, 2, 3, 4, -1, -2, 0.5, -0.5):
            wide, size = base.widen(), abs(known)
            result = wide.apply(Op.SQRT) if size == 0.5 else _whole_power(wide, int(size))
            if known > 0:
                return result
            if size <= 1:  # the gradient of 1 / (x * x) would be NaN at 0
                return 1 / result
        return base.apply(Op.POW, exponent)
    if known is not None and known > 0:
        return _whole_power(base, known)
    result, square = base.like(1), base
    for bit in range(8 * base.dtype.itemsize):
        result = truth(exponent >> bit & 1).where(result * square, result)
        square = square * square
    # A negative power is a fraction, and so 0, unless the base is 1 or -1.
    return ((exponent < 0) & ~(base.equals(1) | base.equals(-1))).where(0, result)


def _copy_sign(x: Node, sign: Node) -> Node:
    magnitude = x.apply(Op.ABS)
    negative = truth(sign.bitcast(_UNSIGNED[sign.dtype.itemsize]) >> 8 * sign.dtype.itemsize - 1)
    # The last term is zero. It gives `sign` a gradient of zero, rather than none.
    return negative.where(-magnitude, magnitude) - (sign < sign).where(sign, 0)


def as_operator(method: Callable[..., Any], **options: Any) -> Callable[[T, Operand], T]:
    def apply(self: T, other: Operand) -> T:
        return (
            method(self, other, **options) if isinstance(other, OPERAND_TYPES) else NotImplemented
        )

    return apply


def in_place(method: Callable[..., Any], **options: Any) -> Callable[[T, Operand], T]:
    def apply(self: T, other: Operand) -> T:
        result, dtype = method(self, other, **options).node, self.dtype
        narrows = "buif".index(result.dtype.kind) > "buif".index(dtype.kind.replace("u", "i"))
        if result.shape != self.shape or narrows:
            raise OperandError(
                f"{method.__name__} in place: the result {describe(result)} does not fit {self!r}"
            )
        return self._write(result.cast(dtype))

    return apply


class Arithmetic(Topic):
    def bitcast(self, dtype: DTypeLike) -> Self:
        """The same bytes as another dtype. If its size differs, so does the last axis."""
        dtype, node = to_dtype(dtype), self.node
        if dtype is node.dtype:
            return self
        old, new = node.dtype.itemsize, dtype.itemsize
        if old != new and (not node.shape or node.shape[-1] * old % new):
            raise OperandError(f"bitcast: the last axis of {self!r} holds no whole {dtype.name}s")
        node = node.cast(dtypes.uint8) if node.dtype is dtypes.bool else node
        if old != new:
            node, shape = node.bitcast(_UNSIGNED[old]), node.shape
            narrow, wide = sorted((old, new))
            shifts = (iota(wide // narrow, node.device) * (8 * narrow)).cast(_UNSIGNED[wide])
            if new < old:
                node = (node.reshape((*shape, 1)) >> shifts).cast(_UNSIGNED[new])
            else:
                parts = node.reshape((*shape[:-1], shape[-1] * old // new, new // old))
                node = (parts.cast(_UNSIGNED[new]) << shifts).sum(-1)
            node = node.reshape((*shape[:-1], shape[-1] * old // new))
        return self._computed(truth(node) if dtype is dtypes.bool else node.bitcast(dtype))

    def _binary(self, operation: str, op: Op, other: Operand, reverse: bool = False) -> Self:
        x, y, dtype = self._pair(operation, other, op is Op.DIV, op not in COMPARISONS)
        operands = (y, x) if reverse else (x, y)
        if op in COMPARISONS:
            return self._computed(Node(op, dtypes.bool, x.shape, operands))
        if dtype.is_float:
            if Op.AND <= op <= Op.SHR:
                raise OperandError(f"{operation}: takes integers, not {dtype.name} ({self!r})")
        elif dtype is dtypes.bool:
            if op in (Op.SUB, Op.SHL, Op.SHR):
                raise OperandError(f"{operation}: is not defined on bools; cast {self!r} first")
            op = _ON_BOOLS.get(op, op)
        return self._computed(Node(op, x.dtype, x.shape, operands).cast(dtype))

    def _combined(
        self, operation: str, formula: Callable[[Node, Node], Node], other: Operand, reverse: bool
    ) -> Self:
        x, y, dtype = self._pair(operation, other)
        if dtype is dtypes.bool:
            x, y = x.cast(dtypes.uint8), y.cast(dtypes.uint8)
        return self._computed((formula(y, x) if reverse else formula(x, y)).cast(dtype))

    def add(self, x: Operand, reverse: bool = False) -> Self:
        return self._binary("add", Op.ADD, x, reverse)

    def sub(self, x: Operand, reverse: bool = False) -> Self:
        return self._binary("sub", Op.SUB, x, reverse)

    def mul(self, x: Operand, reverse: bool = False) -> Self:
        return self._binary("mul", Op.MUL, x, reverse)

    def div(self, x: Operand, reverse: bool = False, rounding_mode: str | None = None) -> Self:
        """True division, or with a `rounding_mode` whole quotients in the operands' dtype."""
        if rounding_mode is None:
            return self._binary("div", Op.DIV, x, reverse)
        one_of("div", "rounding_mode", rounding_mode, (None, "trunc", "floor"))
        formula = _floor_divide if rounding_mode == "floor" else _truncating_divide
        return self._combined("div", formula, x, reverse)

    def idiv(self, x: Operand, reverse: bool = False) -> Self:
        """Division that rounds towards zero, unlike `//`."""
        return self._combined("idiv", _truncating_divide, x, reverse)

    def mod(self, x: Operand, reverse: bool = False) -> Self:
        """The remainder of `//`, which has the divisor's sign."""
        return self._combined("mod", _remainder, x, reverse)

    def fmod(self, x: Operand) -> Self:
        """The remainder of `idiv`, which has the dividend's sign."""
        return self._combined("fmod", lambda left, right: left.apply(Op.MOD, right), x, False)

    def pow(self, x: Operand, reverse: bool = False) -> Self:
        known = x if isinstance(x, int | float) and not reverse else None
        return self._combined("pow", lambda base, power: _power(base, power, known), x, reverse)

    def maximum(self, x: Operand) -> Self:
        return self._binary("maximum", Op.MAX, x)

    def minimum(self, x: Operand) -> Self:
        return self._binary("minimum", Op.MIN, x)

    def copysign(self, other: Operand) -> Self:
        x, sign, dtype = self._pair("copysign", other, floating=True)
        return self._computed(_copy_sign(x, sign).cast(dtype))

    def bitwise_and(self, x: Operand, reverse: bool = False) -> Self:
        return self._binary("bitwise_and", Op.AND, x, reverse)

    def bitwise_or(self, x: Operand, reverse: bool = False) -> Self:
        return self._binary("bitwise_or", Op.OR, x, reverse)

    def bitwise_xor(self, x: Operand, reverse: bool = False) -> Self:
        return self._binary("bitwise_xor", Op.XOR, x, reverse)

    def lshift(self, x: Operand, reverse: bool = False) -> Self:
        return self._binary("lshift", Op.SHL, x, reverse)

    def rshift(self, x: Operand, reverse: bool = False) -> Self:
        return self._binary("rshift", Op.SHR, x, reverse)

    def bitwise_not(self) -> Self:
        if self.dtype.is_float:
            raise OperandError(f"bitwise_not: takes integers or bools, not {self!r}")
        return self._computed(~self.node)

    def logical_not(self) -> Self:
        return self._computed(~truth(self.node))

    def neg(self) -> Self:
        return self._computed(~self.node if self.dtype is dtypes.bool else -self.node)

    def abs(self) -> Self:
        return self._computed(self.node.apply(Op.ABS) if self.dtype.kind in "if" else self.node)

    def eq(self, x: Operand) -> Self:
        return self._binary("eq", Op.EQ, x)

    def ne(self, x: Operand) -> Self:
        left, right, _ = self._pair("ne", x, exact=False)
        return self._computed(~left.equals(right))

    def __lt__(self, x: Operand) -> Self:
        return self._binary("<", Op.LT, x)

    def __le__(self, x: Operand) -> Self:
        return self._binary("<=", Op.LE, x)

    def __gt__(self, x: Operand) -> Self:
        return self._binary(">", Op.LT, x, reverse=True)

    def __ge__(self, x: Operand) -> Self:
        return self._binary(">=", Op.LE, x, reverse=True)

    def where(self, x: Operand, y: Operand) -> Self:
        """`x` where this tensor is true, and `y` elsewhere."""
        beside = next((z.dtype for z in (x, y) if isinstance(z, TensorCore)), dtypes.bool)
        condition = truth(self.node)
        chosen, otherwise = self._number("where", x, beside), self._number("where", y, beside)
        common_shape("where", condition, chosen, otherwise)
        dtype = least_upper_dtype(chosen.dtype, otherwise.dtype)
        return self._computed(condition.where(chosen.cast(dtype), otherwise.cast(dtype)))

    def masked_fill(self, mask: Self, value: Operand) -> Self:
        self._same_device("masked_fill", mask)
        common_shape("masked_fill", self.node, mask.node)
        return mask.where(value, self)

    def clamp(self, min_: Operand = None, max_: Operand = None) -> Self:
        """An element that equals a bound keeps its whole gradient."""
        if min_ is None and max_ is None:
            raise OperandError("clamp: min_ and max_ are both None")
        result = self
        for bound, op in ((min_, Op.MAX), (max_, Op.MIN)):
            if bound is None:
                continue
            x, limit, dtype = result._pair("clamp", bound, exact=False)
            if dtype.is_float:
                beyond = x < limit if op is Op.MAX else x > limit
                if limit.op is not Op.CONSTANT or math.isnan(limit.arg):
                    beyond = beyond | is_nan(limit)
                result = self._computed(beyond.where(limit, x).cast(dtype))
            else:
                result = result._binary("clamp", op, bound)
        return result

    clip = clamp

    def lerp(self, end: Self, weight: Operand) -> Self:
        """`self + (end - self) * weight`. Bytes with a tensor of weights stay bytes."""
        start, stop, dtype = self._pair("lerp", end, floating=True)
        start, stop = start.widen(), stop.widen()
        share = self._number("lerp", weight, start.dtype).cast(start.dtype)
        common_shape("lerp", start, share)
        result = start + (stop - start) * share
        if self.dtype is dtypes.uint8 and isinstance(weight, TensorCore):
            return self._computed((result + 0.5).cast(dtypes.uint8))
        return self._computed(result.cast(dtype))

    def isclose(
        self, other: Operand, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False
    ) -> Self:
        x, y, dtype = self._pair("isclose", other, exact=False)
        x, y = (z.widen() if dtype.is_float else z.cast(dtypes.float64) for z in (x, y))
        distance = (x - y).apply(Op.ABS)
        near = distance.apply(Op.LE, y.apply(Op.ABS) * rtol + atol) & (distance < math.inf)
        close = near | x.equals(y)
        return self._computed(close | is_nan(x) & is_nan(y) if equal_nan else close)

    def __neg__(self) -> Self:
        return self.neg()

    def __pos__(self) -> Self:
        return self._computed(self.node)

    def __abs__(self) -> Self:
        return self.abs()

    def __invert__(self) -> Self:
        return self.bitwise_not()

    __hash__ = object.__hash__
    __eq__, __ne__ = as_operator(eq), as_operator(ne)  # type: ignore[assignment]
    __add__, __radd__, __iadd__ = as_operator(add), as_operator(add, reverse=True), in_place(add)
    __sub__, __rsub__, __isub__ = as_operator(sub), as_operator(sub, reverse=True), in_place(sub)
    __mul__, __rmul__, __imul__ = as_operator(mul), as_operator(mul, reverse=True), in_place(mul)
    __mod__, __rmod__, __imod__ = as_operator(mod), as_operator(mod, reverse=True), in_place(mod)
    __pow__, __rpow__, __ipow__ = as_operator(pow), as_operator(pow, reverse=True), in_place(pow)
    __truediv__, __rtruediv__ = as_operator(div), as_operator(div, reverse=True)
    __itruediv__ = in_place(div)
    __floordiv__ = as_operator(div, rounding_mode="floor")
    __rfloordiv__ = as_operator(div, reverse=True, rounding_mode="floor")
    __ifloordiv__ = in_place(div, rounding_mode="floor")
    __and__, __rand__ = as_operator(bitwise_and), as_operator(bitwise_and, reverse=True)
    __or__, __ror__ = as_operator(bitwise_or), as_operator(bitwise_or, reverse=True)
    __xor__, __rxor__ = as_operator(bitwise_xor), as_operator(bitwise_xor, reverse=True)
    __iand__, __ior__, __ixor__ = in_place(bitwise_and), in_place(bitwise_or), in_place(bitwise_xor)
    __lshift__, __rlshift__ = as_operator(lshift), as_operator(lshift, reverse=True)
    __rshift__, __rrshift__ = as_operator(rshift), as_operator(rshift, reverse=True)
    __ilshift__, __irshift__ = in_place(lshift), in_place(rshift)
