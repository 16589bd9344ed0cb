"""Finds the axes of a function's arguments that change between calls, and gives each a range."""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minigrad.engine.cell import Cell
from minigrad.helpers import next_power_of_two
from minigrad.ir.shape import Stated
from minigrad.ir.symbol import Length, Symbol
from minigrad.jit.recording import Recording
from minigrad.jit.signature import Call

_STEADY = 3  # calls with one size, after which another is taken for an exception, like a last batch
_REPEATS = 100  # calls in a row with one shape, which then earns exact kernels
_MOST_REMEMBERED = 1024
# A short row of a small argument, such as token ids, is given room to grow without a compile.
_SHORT_ROW, _SMALL = 128, 1 << 14
_LARGEST_STATED = 1 << 26  # elements of an argument


class Form(NamedTuple):
    """The shapes that one capture may serve. Axes are numbered through all of a call's tensors."""

    axes: tuple[int | tuple[int], ...]  # a size, or which of `ranges` it has
    ranges: tuple[tuple[int, int], ...]

    def applied(self, call: Call) -> Call | None:
        """The same call with Lengths in its shapes, if they are of this form."""
        values: dict[int, int] = {}
        for axis, size in zip(self.axes, call.sizes, strict=True):
            if size != (values.setdefault(axis[0], size) if type(axis) is tuple else axis):
                return None
        if not all(low <= values[at] <= high for at, (low, high) in enumerate(self.ranges)):
            return None
        lengths = [Length("length", *each).bind(values[at]) for at, each in enumerate(self.ranges)]
        symbols = [Symbol(each.terms, 0) for each in lengths]  # no program expects a Variable here
        sizes: list[Any] = [symbols[axis[0]] if type(axis) is tuple else axis for axis in self.axes]
        return call.with_lengths(self, sizes, lengths)

    @property
    def room(self) -> tuple[int, int]:
        sizes = (self.ranges[axis[0]][1] if type(axis) is tuple else axis for axis in self.axes)
        return len(self.ranges), math.prod(sizes)  # type: ignore[arg-type]


@dataclass
class _Axis:
    tensor: int
    is_first: bool
    usual: int = 0  # its first size above 1
    since: int = 0  # the call that had it
    changes: bool = False
    is_steady: bool = False
    largest: int = 0
    trail: int = 0  # equal for axes that have had the same sizes

    def note(self, size: int, count: int) -> None:
        self.trail, self.largest = hash((self.trail, size)), max(self.largest, size)
        if size > 1 and not self.usual:
            self.usual, self.since = size, count
        elif size > 1 and size != self.usual and not self.changes:
            self.changes, self.is_steady = True, count - self.since >= _STEADY

    def range(self, size: int, elements: int) -> tuple[int, int] | None:
        """None if it is to keep its size. One of 0 or 1 does, since it makes for other kernels."""
        across = max(elements // max(size, 1), 1)
        if type(size) is Stated and size.high * across <= _LARGEST_STATED:
            return max(size.low, 0), size.high
        is_full_batch = self.is_first and self.is_steady and size == self.usual
        if size < 2 or not self.changes or is_full_batch:
            return None
        if self.is_steady and self.largest == self.usual:
            return 2, self.usual
        spare = (
            0 if self.is_first else min(_SHORT_ROW, next_power_of_two(_SMALL // across + 1) // 2)
        )
        return 2, max(next_power_of_two(self.largest), spare)


@dataclass
class _Family:
    """Calls that differ only in their shapes."""

    axes: list[_Axis]
    forms: list[Form] = field(default_factory=list)  # the narrowest first
    has_run: bool = False
    written: set[int] = field(default_factory=set)  # the tensors that the function assigns


class ChangingAxes:
    """Is told only of calls that no exact capture serves."""

    def __init__(self) -> None:
        self._families: dict[Hashable, _Family] = {}
        self._exact: dict[Hashable, None] = {}  # signatures that are to have kernels of their own
        self._written: weakref.WeakSet[Cell] = weakref.WeakSet()
        self._latest: tuple[Hashable, int] = None, 0  # a signature, and its calls in a row

    def known(self, call: Call) -> Iterator[Call]:
        """The call in each form that has been traced and that it fits."""
        family = self._families.get(call.family)
        if family and family.forms and call.signature not in self._exact:
            for form in family.forms:
                if (general := form.applied(call)) and self._can_copy(general, family):
                    yield general

    def served(self, call: Call) -> None:
        signature, repeats = self._latest
        self._latest = call.signature, 1 + repeats * (signature == call.signature)
        if self._latest[1] == _REPEATS:
            self.keep_exact(call)

    def keep_exact(self, call: Call) -> None:
        self._exact[call.signature] = None
        _forget_oldest(self._exact)

    def widened(self, call: Call, count: int) -> Call:
        """Notes the shapes of call number `count`, and gives it in the form to trace."""
        if not (family := self._families.get(call.family)):
            shapes = enumerate(tensor.shape for tensor in call.tensors)
            axes = [
                _Axis(place, axis == 0) for place, shape in shapes for axis in range(len(shape))
            ]
            family = self._families[call.family] = _Family(axes)
            _forget_oldest(self._families)
        for axis, size in zip(family.axes, call.sizes, strict=True):
            axis.note(size, count)
        if call.signature in self._exact:
            return call
        if general := next(self.known(call), None):
            return general
        form = _form_of(call, family.axes)
        if not (
            form.ranges and (general := form.applied(call)) and self._can_copy(general, family)
        ):
            return call
        family.forms = sorted([*family.forms, form], key=lambda each: each.room)
        return general

    def has_run(self, call: Call) -> bool:
        return self._families[call.family].has_run

    def assigns_changing(self, call: Call) -> bool:
        """Whether the function assigns an argument whose shape has changed."""
        family = self._families.get(call.family)
        return bool(family and any(x.changes and x.tensor in family.written for x in family.axes))

    def ran(self, call: Call, recording: Recording) -> None:
        self._written.update(recording.written)
        if family := self._families.get(call.family):
            places, family.has_run = enumerate(call.tensors), True
            family.written.update(at for at, each in places if each._cell in recording.written)

    def _can_copy(self, call: Call, family: _Family) -> bool:
        """A tensor with Lengths is copied to where there is room. That must change nothing."""
        return not any(
            place in family.written or tensor._cell in self._written or not tensor._is_leaf
            for place, tensor in ((place, call.tensors[place]) for place in call.shapes)
        )


def serves_others(call: Call, recording: Recording) -> bool:
    """Whether a capture of a call with Lengths would be of use for any other shape."""
    if recording.reads_host or any(recording.inputs[at] in recording.written for at in call.shapes):
        return False
    lengths = (each for each in call.variables if type(each) is Length)
    return not all(map(recording.assumed.fixes, lengths))


def _form_of(call: Call, axes: list[_Axis]) -> Form:
    """Axes that have always been equal share a Length, with the least room that any asks for."""
    keys = [(axis.trail, size, type(size)) for axis, size in zip(axes, call.sizes, strict=True)]
    ranges: dict[Any, tuple[int, int]] = {}
    for key, axis in zip(keys, axes, strict=True):
        if wanted := axis.range(key[1], call.tensors[axis.tensor].numel()):
            ranges[key] = min(wanted, ranges.get(key, wanted))
    sizes = tuple((list(ranges).index(key),) if key in ranges else int(key[1]) for key in keys)
    return Form(sizes, tuple(ranges.values()))


def _forget_oldest(table: dict[Hashable, Any]) -> None:
    if len(table) > _MOST_REMEMBERED:
        del table[next(iter(table))]
