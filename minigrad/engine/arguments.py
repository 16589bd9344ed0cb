"""A jitted function's arguments and results: finding their tensors, and keying on the rest."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any

import numpy as np

from minigrad.engine.cell import Handle, PackedCell
from minigrad.engine.scalars import Symbol


def _field_names(value: Any) -> list[str]:
    """Of a dataclass or a namespace. Anything else has none."""
    kind = type(value)
    if kind is SimpleNamespace:
        return list(vars(value))
    return [name for name in getattr(kind, "__dataclass_fields__", ()) if hasattr(value, name)]


def map_leaves(function: Callable[[Any], Any], tree: Any, records: bool = False) -> Any:
    """The same lists, tuples and dicts, with `function` applied to everything else.

    With `records`, dataclasses and namespaces are looked into too.
    """
    kind = type(tree)
    if kind is list or kind is tuple:
        return kind([map_leaves(function, item, records) for item in tree])
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return kind(*[map_leaves(function, item, records) for item in tree])
    if isinstance(tree, dict):
        result = tree.copy()
        for key, item in tree.items():
            result[key] = map_leaves(function, item, records)
        return result
    if records and (names := _field_names(tree)):
        changed = copy.copy(tree)
        for name in names:
            object.__setattr__(changed, name, map_leaves(function, getattr(tree, name), records))
        return changed
    return function(tree)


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
    if type(tree) in (list, tuple) or (isinstance(tree, tuple) and hasattr(tree, "_fields")):
        return type(tree), *[describe(item, leaves) for item in tree]
    if isinstance(tree, dict):
        return dict, *[(key, describe(item, leaves)) for key, item in tree.items()]
    return _value_key(tree)
