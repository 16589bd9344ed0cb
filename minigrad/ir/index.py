"""Scalar expressions, and the algebra that keeps index arithmetic small.

Inside a kernel every value is an `Expr`. They are interned, so equal means identical. An index is a
sum of multiples of atoms (LINEAR), where an atom is a named variable, a loaded integer, or
`(x // divisor) % modulus` of another index (DIGIT). Splitting an index into coordinates and joining
them again therefore cancels, which is what makes views free.
"""

from __future__ import annotations

import math
import weakref
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from minigrad.dtype import ConstType, DType, dtypes, index_dtype
from minigrad.ir.ops import Op

Terms = dict["Expr", int]


class Expr:
    __slots__ = ("op", "dtype", "sources", "arg", "low", "high", "names", "rank", "__weakref__")
    op: Op
    dtype: DType
    sources: tuple[Expr, ...]
    arg: Any
    low: Any  # bounds on the value, both included
    high: Any
    names: frozenset[str]  # the variables that it depends on
    rank: int  # orders the terms of a sum alike in every process, so that sources cache well

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.arg!r} {list(self.sources)}>"

    def __add__(self, other: Expr | int) -> Expr:
        return weighted_sum([(self, 1), (other, 1)])

    def __sub__(self, other: Expr | int) -> Expr:
        return weighted_sum([(self, 1), (other, -1)])

    def __mul__(self, factor: int) -> Expr:
        return weighted_sum([(self, factor)])

    def __floordiv__(self, divisor: int) -> Expr:
        return _floor_divide(self, divisor)

    def __mod__(self, modulus: int) -> Expr:
        return _modulo(self, modulus)


_interned: weakref.WeakValueDictionary[Any, Expr] = weakref.WeakValueDictionary()


def make(
    op: Op,
    dtype: DType,
    sources: tuple[Expr, ...] = (),
    arg: Any = None,
    bounds: tuple[Any, Any] | None = None,
) -> Expr:
    key = (op, dtype, sources, arg.hex() if isinstance(arg, float) else arg, bounds)
    if (known := _interned.get(key)) is not None:
        return known
    expr = _interned[key] = Expr()
    expr.op, expr.dtype, expr.sources, expr.arg = op, dtype, sources, arg
    expr.low, expr.high = bounds or (dtype.min, dtype.max)
    own = [arg] if op is Op.VARIABLE else []
    expr.names = frozenset(own).union(*[source.names for source in sources])
    expr.rank = hash((op, zlib.crc32(repr(arg).encode()), *[source.rank for source in sources]))
    return expr


def literal(value: ConstType, dtype: DType) -> Expr:
    return make(Op.CONSTANT, dtype, (), value, None if dtype.is_float else (value, value))


def number(value: int) -> Expr:
    return literal(value, index_dtype(abs(value)))


def variable(name: str, size: int) -> Expr:
    """A name that the kernel defines, in [0, size)."""
    return make(Op.VARIABLE, index_dtype(size), (), name, (0, size - 1)) if size > 1 else ZERO


def placeholder(name: str, dtype: DType) -> Expr:
    """Any value that the kernel has put under `name`."""
    return make(Op.VARIABLE, dtype, (), name)


ZERO, TRUE, FALSE = number(0), literal(True, dtypes.bool), literal(False, dtypes.bool)


def terms_of(index: Expr | int) -> tuple[Terms, int]:
    """The coefficient of each atom, and the constant."""
    if isinstance(index, int):
        return {}, index
    while index.op is Op.CAST and keeps_value(index.sources[0], index.dtype):
        index = index.sources[0]
    if index.low == index.high:
        return {}, int(index.low)
    if index.op is Op.LINEAR:
        return dict(zip(index.sources, index.arg[0], strict=True)), index.arg[1]
    return {index: 1}, 0


def keeps_value(expr: Expr, dtype: DType) -> bool:
    return expr.dtype.is_int and dtype.is_int and dtype.min <= expr.low and expr.high <= dtype.max


def weighted_sum(parts: Iterable[tuple[Expr | int, int]]) -> Expr:
    total: Terms = {}
    offset = 0
    for part, factor in parts:
        terms, constant = terms_of(part)
        offset += constant * factor
        for atom, coefficient in terms.items():
            total[atom] = total.get(atom, 0) + coefficient * factor
    return linear(total, offset)


def _span(terms: Terms, offset: int) -> tuple[int, int]:
    low = offset + sum(k * (atom.low if k > 0 else atom.high) for atom, k in terms.items())
    high = offset + sum(k * (atom.high if k > 0 else atom.low) for atom, k in terms.items())
    return low, high


def _undivided(digit: Expr) -> tuple[Expr, int]:
    """Its index and divisor. A digit of `whole + x // n` is also one of `whole * n + x`."""
    (index,), divisor = digit.sources, digit.arg[0]
    for atom, k in terms_of(index)[0].items():
        if k == 1 and atom.op is Op.DIGIT and not atom.arg[1]:
            return (index - atom) * atom.arg[0] + atom.sources[0], atom.arg[0] * divisor
    return index, divisor


def linear(terms: Terms, offset: int) -> Expr:
    terms = {atom: k for atom, k in terms.items() if k}
    digits = [atom for atom in terms if atom.op is Op.DIGIT]
    for lower in digits:
        modulus = lower.arg[1]
        for upper in digits if modulus else ():
            if terms[upper] != terms[lower] * modulus:
                continue
            index, divisor = _undivided(lower)
            if _undivided(upper) == (index, divisor * modulus):
                joined = index // divisor
                if upper.arg[1]:
                    joined %= upper.arg[1] * modulus
                others = [(atom, k) for atom, k in terms.items() if atom not in (lower, upper)]
                return weighted_sum([*others, (joined, terms[lower]), (offset, 1)])
    if not terms:
        return number(offset)
    atoms = tuple(sorted(terms, key=lambda atom: (-abs(terms[atom]), atom.rank)))
    if not offset and list(terms.values()) == [1]:
        return atoms[0]
    # Wide enough for every partial sum, in whatever order a compiler adds them.
    magnitude = abs(offset) + sum(abs(k) * max(-a.low, a.high) for a, k in terms.items())
    arg = (tuple(terms[atom] for atom in atoms), offset)
    return make(Op.LINEAR, index_dtype(magnitude), atoms, arg, _span(terms, offset))


def _split(terms: Terms, offset: int, divisor: int) -> tuple[Terms, int, Terms, int]:
    """As `divisor * whole + rest`, where the least value of `rest` is in [0, divisor)."""
    whole = {atom: k // divisor for atom, k in terms.items() if k % divisor == 0}
    rest = {atom: k for atom, k in terms.items() if k % divisor}
    carried = _span(rest, offset)[0] // divisor
    return whole, carried, rest, offset - carried * divisor


def common_factor(terms: Terms, offset: int, divisor: int) -> tuple[int, Expr, Expr] | None:
    """As `factor * high + low`, with `low` in [0, factor), for a factor of `divisor` above 1."""
    for factor in sorted({math.gcd(k, divisor) for k in terms.values()} - {1}, reverse=True):
        whole, carried, rest, remainder = _split(terms, offset, factor)
        if _span(rest, remainder)[1] < factor:
            return factor, linear(whole, carried), linear(rest, remainder)
    return None


def _digit(index: Expr, divisor: int, modulus: int | None) -> Expr:
    bounds = (0, modulus - 1) if modulus else (index.low // divisor, index.high // divisor)
    return make(Op.DIGIT, index_dtype(index.high), (index,), (divisor, modulus), bounds)


def _floor_divide(index: Expr, divisor: int) -> Expr:
    if divisor == 1:
        return index
    whole, carried, terms, offset = _split(*terms_of(index), divisor)
    quotient, rest = linear(whole, carried), linear(terms, offset)
    if rest.high < divisor:
        return quotient
    if found := common_factor(terms, offset, divisor):
        return quotient + found[1] // (divisor // found[0])
    if rest.op is Op.DIGIT and (rest.arg[1] or 0) % divisor == 0:
        inner = rest.sources[0] // (rest.arg[0] * divisor)
        return quotient + (inner % (rest.arg[1] // divisor) if rest.arg[1] else inner)
    return quotient + _digit(rest, divisor, None)


def _modulo(index: Expr, modulus: int) -> Expr:
    _, _, terms, offset = _split(*terms_of(index), modulus)
    rest = linear(terms, offset)
    if rest.high < modulus:
        return rest
    if found := common_factor(terms, offset, modulus):
        return found[1] % (modulus // found[0]) * found[0] + found[2]
    if rest.op is Op.DIGIT and (rest.arg[1] or 0) % modulus == 0:
        return _digit(rest.sources[0], rest.arg[0], modulus)
    return _digit(rest, 1, modulus)


def flatten(coordinates: Sequence[Expr], shape: Sequence[int]) -> Expr:
    parts, stride = [], 1
    for coordinate, size in zip(reversed(coordinates), reversed(shape), strict=True):
        parts.append((coordinate, stride))
        stride *= size
    return weighted_sum(parts)


def unflatten(index: Expr, shape: Sequence[int]) -> tuple[Expr, ...]:
    coordinates, stride, total = [], 1, math.prod(shape)
    for size in reversed(shape):
        if size == 1:
            coordinates.append(ZERO)
        else:
            outer = index // stride
            stride *= size
            coordinates.append(outer if stride == total else outer % size)
    return tuple(reversed(coordinates))


def stride_of(index: Expr, axis: Expr) -> int | None:
    """How far `index` moves for each step of a variable, or None if that is not constant."""
    if axis.op is not Op.VARIABLE:
        return 0
    terms, _ = terms_of(index)
    if any(axis.arg in atom.names for atom in terms if atom is not axis):
        return None
    return terms.get(axis, 0)


def alignment(index: Expr) -> int:
    """A number that divides every value of `index`; 0 if it is always 0."""
    terms, offset = terms_of(index)
    return math.gcd(offset, *terms.values())
