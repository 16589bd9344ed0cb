"""Integers that the host supplies for each run: Variables, lengths, and arithmetic on them.

A Symbol behaves as the integer that it stands for. While TinyJit traces a call, whatever Python
learns of that integer is noted as a guard, and the capture serves the values that pass every guard.
So code that knows nothing of Symbols is still right: it only ties the capture to one value.
"""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from minigrad.dtype import DType, dtypes

Bindings = Mapping[int, int]  # the id of a bound Variable, and the value to use in place of its own
Bounds = tuple[int, int]  # both included
Product = tuple[Any, ...]  # of Variables and _Quotients, oldest first
_serials = itertools.count()


class Assumptions:
    """What one traced call has assumed of its Variables."""

    def __init__(self, variables: Iterable[Variable]) -> None:
        self.variables = list(variables)
        self.ranges: dict[Any, tuple[Symbol, int, int]] = {}
        self.quotients: dict[Any, _Quotient] = {}

    def __enter__(self) -> Assumptions:
        for variable in self.variables:
            variable.assumed = self
        return self

    def __exit__(self, *exception: object) -> None:
        for variable in self.variables:
            variable.assumed = None

    def require(self, symbol: Symbol, low: int, high: int) -> None:
        factor, unit = symbol.primitive()
        low, high = sorted(each - symbol.offset for each in (low, high))[:: 1 if factor > 0 else -1]
        least, most = unit.bounds()
        low, high = max(-(-low // factor), least), min(high // factor, most)
        if (low, high) != (least, most):
            self.ranges[unit.key] = unit, low, high

    def fixes(self, variable: Variable) -> bool:
        _, low, high = self.ranges.get(variable.key, (variable, variable.low, variable.high))
        return low == high

    def hold(self, bindings: Bindings) -> bool:
        ranges = self.ranges.values()
        return all(low <= symbol.evaluate(bindings) <= high for symbol, low, high in ranges)


def _as_number(operation: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def apply(self: Symbol, other: Any) -> Any:
        known = isinstance(other, Symbol | numbers.Number | np.ndarray | np.generic)
        other = other.val if isinstance(other, Symbol) else other
        return operation(self.val, other) if known else NotImplemented

    return apply


def _both_ways(
    operation: Callable[[Any, Any], Any],
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _as_number(operation), _as_number(lambda one, other: operation(other, one))


def _is_whole(value: Any) -> bool:
    return isinstance(value, Symbol | int | np.integer)


def _comparison(test: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    """A capture then serves all the values that give the same answer."""

    def compare(self: Symbol, other: Any) -> Any:
        if not _is_whole(other):
            return _as_number(test)(self, other)
        if not isinstance(difference := self - other, Symbol):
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


def _order(product: Product) -> tuple[int, ...]:
    return len(product), *(atom.serial for atom in product)


def _parts(value: Any) -> list[tuple[Product, int]]:
    if isinstance(value, Symbol) and (value.tracer or not value.is_length):
        return [*value.terms, ((), value.offset)]
    return [((), int(value))]


def _total(parts: Iterable[tuple[Product, int]]) -> Any:
    """A Symbol, or an integer if every Variable cancels."""
    merged: dict[tuple[int, ...], tuple[Product, int]] = {}
    for product, factor in parts:
        key = _order(product)
        merged[key] = product, factor + merged.get(key, (product, 0))[1]
    offset = merged.pop(_order(()), ((), 0))[1]
    terms = tuple(merged[key] for key in sorted(merged) if merged[key][1])
    return Symbol(terms, offset) if terms else offset


def _divided(dividend: Any, divisor: Symbol) -> Any:
    """Long division of polynomials. None if it leaves a remainder."""
    quotient, (lead, lead_factor) = 0, divisor.terms[-1]
    while isinstance(dividend, Symbol):
        product, factor = dividend.terms[-1]
        rest = list(product)
        for atom in lead:
            place = next((i for i, each in enumerate(rest) if each is atom), None)
            if place is None or factor % lead_factor:
                return None
            del rest[place]
        step = _total([(tuple(rest), factor // lead_factor)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return None if dividend else quotient


class Symbol:
    """A polynomial in Variables, and in quotients of such polynomials by numbers."""

    __array_priority__ = 100  # makes `array + symbol` call Symbol.__radd__

    def __init__(self, terms: tuple[tuple[Product, int], ...], offset: int) -> None:
        self.terms, self.offset = terms, offset

    @functools.cached_property
    def key(self) -> tuple[Any, ...]:
        """Equal for Symbols that are equal whatever the values."""
        return *[(_order(product), factor) for product, factor in self.terms], self.offset

    @functools.cached_property
    def variables(self) -> list[Variable]:
        atoms = (atom for product, _ in self.terms for atom in product)
        return [variable for atom in atoms for variable in atom.variables]

    @property
    def tracer(self) -> Assumptions | None:
        return next((each.assumed for each in self.variables if each.assumed), None)

    @property
    def is_length(self) -> bool:
        """Whether the plain function would have an `int` here, and so must not see a difference."""
        return all(type(variable) is Length for variable in self.variables)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int if self.is_length else type(self)  # what `isinstance` falls back on

    def __repr__(self) -> str:
        if self.is_length:
            return repr(self.val)
        terms = ("*".join(map(repr, [k] * (k != 1) + [*product])) for product, k in self.terms)
        return " + ".join([*terms, *[str(self.offset)] * bool(self.offset)])

    def __format__(self, specification: str) -> str:
        return format(self.val, specification) if specification else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (int, (self.val,)) if self.is_length else (Symbol, (self.terms, self.offset))

    def _span(self, bounds_of: Callable[[Any], Bounds]) -> Bounds:
        low = high = self.offset
        for product, factor in self.terms:
            ends = [factor]
            for atom in product:
                ends = [end * bound for end in ends for bound in bounds_of(atom)]
            low, high = low + min(ends), high + max(ends)
        return low, high

    @property
    def vmin(self) -> int:
        return self._span(lambda atom: (atom.low, atom.high))[0]

    @property
    def vmax(self) -> int:
        return self._span(lambda atom: (atom.low, atom.high))[1]

    def primitive(self) -> tuple[int, Symbol]:
        """As `factor * unit + offset`. All multiples of a Symbol have one unit."""
        factor = math.gcd(*[k for _, k in self.terms]) * (1 if self.terms[-1][1] > 0 else -1)
        return factor, Symbol(tuple((product, k // factor) for product, k in self.terms), 0)

    def bounds(self) -> Bounds:
        """Of the values that pass the guards so far. Outside a trace there is only one."""
        low, high = self._span(lambda atom: atom.narrowed())
        if low < high and (assumed := self.tracer):
            factor, unit = self.primitive()
            if known := assumed.ranges.get(unit.key):
                least, most = sorted(factor * each + self.offset for each in known[1:])
                return max(low, least), min(high, most)
        return low, high

    def evaluate(self, bindings: Bindings) -> int:
        total = self.offset
        for product, factor in self.terms:
            for atom in product:
                factor *= atom.evaluate(bindings)
            total += factor
        return total

    def within(self, low: int, high: int) -> bool:
        """Whether the value is in [low, high]. If so, replays are only used while it still is."""
        inside = low <= (value := self.evaluate({})) <= high
        if assumed := self.tracer:
            assumed.require(self, *((low, high) if inside else (value, value)))
        return inside

    @property
    def val(self) -> int:
        value = self.evaluate({})
        self.within(value, value)
        return value

    def __index__(self) -> int:
        return self.val

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        return hash(self.val)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.val, dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.val, name)

    def __add__(self, other: Any) -> Any:
        if not _is_whole(other):
            return _as_number(operator.add)(self, other)
        return _total(_parts(self) + _parts(other))

    def __mul__(self, other: Any) -> Any:
        if not _is_whole(other) or (isinstance(other, Symbol) and not self.tracer):
            return _as_number(operator.mul)(self, other)
        return _total(
            (tuple(sorted(left + right, key=lambda atom: atom.serial)), j * k)
            for left, j in _parts(self)
            for right, k in _parts(other)
        )

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: Any) -> Any:
        if not (_is_whole(other) and (assumed := self.tracer) and other > 0):
            return _as_number(operator.floordiv)(self, other)
        if isinstance(other, Symbol) and (exact := _divided(self, other)) is not None:
            return exact
        divisor = operator.index(other)
        whole = _total((product, k // divisor) for product, k in _parts(self))
        if not isinstance(rest := self - whole * divisor, Symbol):
            return whole
        quotient = assumed.quotients.setdefault((rest.key, divisor), _Quotient(rest, divisor))
        return whole + Symbol((((quotient,), 1),), 0)

    def __mod__(self, other: Any) -> Any:
        if not _is_whole(other):
            return _as_number(operator.mod)(self, other)
        return self - self // other * other if self.tracer else self.val % other

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __invert__(self) -> Any:
        return -self - 1

    def __sub__(self, other: Any) -> Any:
        if not _is_whole(other):
            return _as_number(operator.sub)(self, other)
        return _total(_parts(self) + [(product, -k) for product, k in _parts(other)])

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None else round(self.val, digits)

    __trunc__ = __floor__ = __ceil__ = __pos__
    __rfloordiv__, __rmod__ = _both_ways(operator.floordiv)[1], _both_ways(operator.mod)[1]
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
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


class _Quotient:
    """Rounded down."""

    def __init__(self, dividend: Symbol, divisor: int) -> None:
        self.dividend, self.divisor, self.serial = dividend, divisor, next(_serials)
        self.low, self.high = dividend.vmin // divisor, dividend.vmax // divisor
        self.variables = dividend.variables

    def __repr__(self) -> str:
        return f"(({self.dividend!r}) // {self.divisor})"

    def evaluate(self, bindings: Bindings) -> int:
        return self.dividend.evaluate(bindings) // self.divisor

    def narrowed(self) -> Bounds:
        low, high = self.dividend.bounds()
        return low // self.divisor, high // self.divisor


class Variable(Symbol):
    """A named integer in [min_val, max_val]. `bind` gives it a value for one call."""

    assumed: Assumptions | None = None  # of the call that is being traced with it

    def __init__(self, name: str, min_val: int, max_val: int, dtype: DType = dtypes.int32) -> None:
        """`dtype` is accepted as in tinygrad. The range decides how wide the integer is."""
        if dtype not in dtypes.ints:
            raise TypeError(f"Variable {name!r}: the dtype must be an integer type, not {dtype!r}")
        self.name, self.low, self.high = name, operator.index(min_val), operator.index(max_val)
        if self.low > self.high:
            raise ValueError(f"Variable {name!r}: the range [{min_val}, {max_val}] is empty")
        self._value: int | None = None
        self.offset, self.serial = 0, next(_serials)

    @property
    def terms(self) -> tuple[tuple[Product, int], ...]:  # type: ignore[override]
        return (((self,), 1),)

    @property
    def variables(self) -> list[Variable]:
        return [self]

    def __repr__(self) -> str:
        bound = "" if self._value is None else f".bind({self._value})"
        stated = f"Variable({self.name!r}, {self.low}, {self.high}){bound}"
        return repr(self.val) if self.is_length else stated

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is another Variable."""
        return Variable, (self.name, self.low, self.high), {"_value": self._value}

    def bind(self, value: int) -> Variable:
        bound = type(self)(self.name, self.low, self.high)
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

    def evaluate(self, bindings: Bindings) -> int:
        return bindings.get(id(self), self.bound_value())

    def narrowed(self) -> Bounds:
        if self.assumed is None:
            return self.bound_value(), self.bound_value()
        known = self.assumed.ranges.get(self.key)
        return known[1:] if known else (self.low, self.high)


class Length(Variable):
    """The size of an argument's axis, which TinyJit has seen change."""
