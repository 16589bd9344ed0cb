"""Integers that the host supplies for each run: Variables.

Kernels read them from memory, so a new value needs neither a new kernel nor a new capture.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

from minigrad.dtype import DType, dtypes
from minigrad.engine.cell import active
from minigrad.ir.node import Node, constant
from minigrad.ir.ops import Op, Scalar

Bindings = Mapping[int, int]  # the id of a bound Variable, and the value to use in place of its own


def _as_number(operation: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda self, other: (
        operation(self.val, other) if isinstance(other, int | float | Symbol) else NotImplemented
    )


def _both_ways(
    operation: Callable[[Any, Any], Any],
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _as_number(operation), _as_number(lambda one, other: operation(other, one))


def _comparison(test: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    """A capture then serves all the values that give the same answer."""

    def compare(self: Symbol, other: Any) -> Any:
        if not isinstance(other, int | Symbol):
            return _as_number(test)(self, other)
        if isinstance(difference := self - other, int):
            return test(difference, 0)
        answer = test(value := difference.evaluate({}), 0)
        sign = (value > 0) - (value < 0)
        # The run of signs, around this one, that give the same answer.
        alike = [each for each in (-1, 0, 1) if abs(each - sign) < 2 and test(each, 0) == answer]
        low, high = alike[0], alike[-1]
        difference.within(
            difference.vmin if low < 0 else low, difference.vmax if high > 0 else high
        )
        return answer

    return compare


class Symbol:
    """A constant plus multiples of Variables.

    As the start of a slice or inside a Tensor it stays symbolic. Wherever Python needs the number
    itself, as for a shape, it gives it, and TinyJit then captures once for each value.
    """

    def __init__(self, terms: tuple[tuple[Variable, int], ...], offset: int) -> None:
        self.terms, self.offset = terms, offset

    def __repr__(self) -> str:
        return " + ".join([*(f"{k}*{variable!r}" for variable, k in self.terms), str(self.offset)])

    @property
    def vmin(self) -> int:
        return self.offset + sum(min(k * v.low, k * v.high) for v, k in self.terms)

    @property
    def vmax(self) -> int:
        return self.offset + sum(max(k * v.low, k * v.high) for v, k in self.terms)

    def evaluate(self, bindings: Bindings) -> int:
        return self.offset + sum(k * bindings.get(id(v), v.bound_value()) for v, k in self.terms)

    def within(self, low: int, high: int) -> bool:
        """Whether the value is in [low, high]. If so, replays are only used while it still is."""
        inside = low <= self.evaluate({}) <= high
        if active.recording:
            value = self.evaluate({})
            active.recording.require(self, *((low, high) if inside else (value, value)))
        return inside

    @property
    def val(self) -> int:
        value = self.evaluate({})
        self.within(value, value)
        return value

    def node(self, device: str) -> Node:
        fits = max(-self.vmin, self.vmax) + abs(self.offset) <= dtypes.int32.max
        dtype = dtypes.int32 if fits else dtypes.int64
        total = constant(self.offset, dtype, device)
        for variable, factor in self.terms:
            arg = Scalar(variable.low, variable.high, variable.bound_value(), variable)
            total = total + Node(Op.VARIABLE, dtype, (), (), arg, device) * factor
        return total

    def __index__(self) -> int:
        return self.val

    def __bool__(self) -> bool:
        return self.within(1, self.vmax) or self.val != 0

    def __hash__(self) -> int:
        return hash(self.val)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, int):
            return Symbol(self.terms, self.offset + other)
        if not isinstance(other, Symbol):
            return self.val + other if isinstance(other, float) else NotImplemented
        merged: dict[int, tuple[Variable, int]] = {}
        for variable, factor in self.terms + other.terms:
            merged[id(variable)] = variable, factor + merged.get(id(variable), (variable, 0))[1]
        terms = tuple(term for term in merged.values() if term[1])
        return Symbol(terms, self.offset + other.offset) if terms else self.offset + other.offset

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, int):
            return self.val * other if isinstance(other, float | Symbol) else NotImplemented
        return other and Symbol(tuple((v, k * other) for v, k in self.terms), self.offset * other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other if isinstance(other, int | float | Symbol) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __format__(self, specification: str) -> str:
        return format(self.val, specification) if specification else repr(self)

    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __divmod__, __rdivmod__ = _both_ways(divmod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)


class Variable(Symbol):
    """A named integer in [min_val, max_val]. `bind` gives it a value for one call."""

    def __init__(self, name: str, min_val: int, max_val: int, dtype: DType = dtypes.int32) -> None:
        """`dtype` is accepted as in tinygrad. The range decides how wide the integer is."""
        if dtype not in dtypes.ints:
            raise TypeError(f"Variable {name!r}: the dtype must be an integer type, not {dtype!r}")
        self.name, self.low, self.high = name, operator.index(min_val), operator.index(max_val)
        if self.low > self.high:
            raise ValueError(f"Variable {name!r}: the range [{min_val}, {max_val}] is empty")
        self._value: int | None = None
        self.offset = 0

    @property
    def terms(self) -> tuple[tuple[Variable, int], ...]:  # type: ignore[override]
        return ((self, 1),)

    def __repr__(self) -> str:
        bound = "" if self._value is None else f".bind({self._value})"
        return f"Variable({self.name!r}, {self.low}, {self.high}){bound}"

    def bind(self, value: int) -> Variable:
        bound = Variable(self.name, self.low, self.high)
        bound._value = number = operator.index(value)
        if not self.low <= number <= self.high:
            raise ValueError(
                f"Variable {self.name!r}: {number} is outside [{self.low}, {self.high}]"
            )
        return bound

    def unbind(self) -> tuple[Variable, int]:
        return Variable(self.name, self.low, self.high), self.val

    def bound_value(self) -> int:
        if self._value is None:
            raise ValueError(f"Variable {self.name!r} has no value: use .bind(value)")
        return self._value
