"""Sizes and shapes. While TinyJit traces a call, a size may be a Symbol.

Comparing a Symbol makes a guard. Where the answer would change no value, use `identical`, `is_one`
and `same_shape`, which make none.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

from minigrad.ir.symbol import Symbol

Shape = tuple[int, ...]


class Stated(int):
    """A size that a Variable gave outside any jitted function. TinyJit takes its range from it."""

    low: int
    high: int

    def __reduce__(self) -> Any:
        return int, (int(self),)


def as_size(value: Any) -> Any:
    """For a shape: a Symbol only where the call that is being traced can serve several values."""
    if not isinstance(value, Symbol):
        return value if type(value) is Stated else operator.index(value)
    low, high = value.bounds()
    if low < high:
        return value
    if value.tracer or value.is_length:
        return low
    size = Stated(low)
    size.low, size.high = value.vmin, value.vmax
    return size


def identical(one: Any, other: Any) -> bool:
    """Whether two sizes are equal whatever the values. Unlike `==`, it makes no guard."""
    if isinstance(one, Symbol):
        return isinstance(other, Symbol) and one.key == other.key
    return not isinstance(other, Symbol) and one == other


def capacity(size: Any) -> int:
    return size.bounds()[1] if isinstance(size, Symbol) else size


def broadcast_shape(*shapes: Shape) -> Shape:
    """The common shape. Where sizes clash the first wins, so callers check the result."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(functools.reduce(_common_size, column) for column in columns)


def _common_size(size: int, other: int) -> int:
    return other if stretches(size, other) else size


def is_one(size: int) -> bool:
    return not isinstance(size, Symbol) and size == 1


def stretches(size: int, to: int) -> bool:
    """Whether broadcasting must repeat an axis of `size` to meet one of `to`."""
    return not is_one(to) and (is_one(size) or size != to and size == 1)


def same_shape(one: Shape, other: Shape) -> bool:
    return one is other or len(one) == len(other) and all(map(identical, one, other))


class Run(NamedTuple):
    """Like a range, but its start and its length may be Symbols."""

    start: int
    length: int
    step: int = 1


def as_run(kept: range | Run) -> Run:
    return Run(kept.start, len(kept), kept.step) if isinstance(kept, range) else kept


def is_whole(run: Run, size: int) -> bool:
    if type(run.length) is Stated is not type(size):  # the result's shape must have it
        return False
    in_order = run.start == 0 and (run.step == 1 or is_one(size))
    return identical(run.length, size) and (in_order or identical(size, 0))
