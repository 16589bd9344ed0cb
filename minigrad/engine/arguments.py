"""A jitted function's arguments and results: finding their tensors, and keying on the rest."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Container, Hashable
from types import SimpleNamespace
from typing import Any

import numpy as np

from minigrad.engine.cell import Handle, PackedCell
from minigrad.ir.symbol import Symbol


def _field_names(value: Any) -> list[str]:
    """Of a dataclass or a namespace. Anything else has none."""
    kind = type(value)
    if kind is SimpleNamespace:
        return list(vars(value))
    return [name for name in getattr(kind, "__dataclass_fields__", ()) if hasattr(value, name)]


def _is_sequence(tree: Any) -> bool:
    return type(tree) in (list, tuple) or (isinstance(tree, tuple) and hasattr(tree, "_fields"))


def map_leaves(
    function: Callable[[Any], Any], tree: Any, records: bool = False, whole: Container[int] = ()
) -> Any:
    """The same lists, tuples and dicts, with `function` applied to everything else.

    With `records`, dataclasses and namespaces are looked into too. Objects whose ids are in
    `whole` are not.
    """
    if id(tree) in whole:
        return function(tree)
    if _is_sequence(tree):
        items = [map_leaves(function, item, records, whole) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, dict):
        result = tree.copy()
        for key, item in tree.items():
            result[key] = map_leaves(function, item, records, whole)
        return result
    if records and (names := _field_names(tree)):
        changed = copy.copy(tree)
        for name in names:
            field = map_leaves(function, getattr(tree, name), records, whole)
            object.__setattr__(changed, name, field)
        return changed
    return function(tree)


def parts(tree: Any) -> list[Any]:
    """`tree` and everything in its lists, tuples and dicts."""
    items = tree.values() if isinstance(tree, dict) else tree if _is_sequence(tree) else ()
    return [tree, *(each for item in items for each in parts(item))]


def contents(container: Any) -> list[Any]:
    """What a function may change: a list's items, or a dict's keys and values in turn."""
    if isinstance(container, dict):
        return [each for pair in container.items() for each in pair]
    return list(container) if type(container) is list else []


def refill(container: Any, items: list[Any]) -> None:
    """The inverse of `contents`."""
    container.clear()
    if isinstance(container, dict):
        for key, item in zip(items[::2], items[1::2], strict=True):
            container[key] = item
    else:
        container.extend(items)


class Identity:
    """Equal only for the same object, which it avoids keeping alive."""

    def __init__(self, value: object) -> None:
        self.number = id(value)
        try:
            self.get: Callable[[], object] = weakref.ref(value)
        except TypeError:
            self.get = lambda: value

    def __hash__(self) -> int:
        return self.number

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.get() is other.get() is not None


def _value_key(value: Any) -> Any:
    if isinstance(value, float):
        return float, value.hex()
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, slice):
        return slice, *map(_value_key, (value.start, value.stop, value.step))
    if isinstance(value, Symbol):
        return Symbol, value.evaluate({})
    if value is None or type(value).__hash__ not in (None, object.__hash__):
        try:
            return type(value), hash(value), value
        except TypeError:
            pass
    return Identity(value), *[_field_key(getattr(value, name)) for name in _field_names(value)]


def _field_key(value: Any) -> Hashable:
    """A record's settings count, and which tensors it holds: those are state, like its layers."""
    if isinstance(value, Handle):
        return Identity(value)
    return _value_key(value) if isinstance(value, int | float | str) else None


def describe(tree: Any, leaves: list[Any]) -> Hashable:
    """A key for all of `tree` but its tensors and Variables, which are added to `leaves`."""
    if isinstance(tree, Handle) and isinstance(tree._cell, PackedCell):
        return Identity(tree)  # it cannot change, so it is state like the weights in a closure
    if isinstance(tree, Handle | Symbol):
        leaves.append(tree)
        return None
    if _is_sequence(tree):
        return type(tree), *[describe(item, leaves) for item in tree]
    if isinstance(tree, dict):
        return dict, *[(key, describe(item, leaves)) for key, item in tree.items()]
    return _value_key(tree)
