"""A call's arguments: their tensors, and a key for all the rest."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.engine.cell import Cell, Handle, PackedCell
from minigrad.engine.modes import modes
from minigrad.engine.realize import realize
from minigrad.helpers import ALLOW_TF32, CPU, CUDA, DEFAULT_FLOAT, DEV, FUSE, QUANT_KERNEL
from minigrad.ir.node import toposort
from minigrad.ir.ops import Op
from minigrad.ir.symbol import Symbol, Variable
from minigrad.walk import is_sequence

ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None)})
_SETTINGS = (DEV, CPU, CUDA, DEFAULT_FLOAT, ALLOW_TF32, FUSE, QUANT_KERNEL)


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


def is_array(value: Any) -> bool:
    return any(hasattr(type(value), name) for name in ("__array__", "__dlpack__", "tobytes"))


def value_key(value: Any) -> Any:
    """Equal for two values that no program can tell apart, unlike 1 and 1.0, or 0.0 and -0.0."""
    kind = type(value)
    if issubclass(kind, float):
        return kind, value.hex()
    if issubclass(kind, np.ndarray | np.generic):
        return value.dtype, value.shape, value.tobytes()
    if kind in (list, tuple, set, bytearray):
        return kind, *value
    if kind is slice:
        return kind, *map(value_key, (value.start, value.stop, value.step))
    if issubclass(kind, Symbol):
        return Symbol, repr(value)
    if kind in ATOMS or kind.__hash__ not in (None, object.__hash__) and not is_array(value):
        with contextlib.suppress(TypeError):
            return kind, hash(value), value
    return Identity(value)


class Call:
    """One call. Captures are kept under its `signature`."""

    def __init__(self, function: Any, state: Any, args: Any, kwargs: Any, copy_views: bool) -> None:
        """With `copy_views` a view is passed as a copy, so that every slice shares a capture."""
        self.function, self.state, self.args, self.kwargs = function, state, args, kwargs
        self.copy_views = copy_views
        self.tensors: list[Any] = []
        self.variables: list[Variable] = []
        self.objects: list[tuple[int | str, Any]] = []  # what they hold is for a guard to check
        self._places: dict[int, int] = {}  # numbers tensors, cells and Variables, to show sharing
        settings = [modes.training, modes.no_grad, *[each.value for each in _SETTINGS]]
        keys = [(name, self._key(x, name)) for name, x in (*enumerate(args), *kwargs.items())]
        self.signature = ("mode or setting", *settings), *keys

    def _key(self, value: Any, name: int | str) -> Any:
        kind, places = type(value), self._places
        # A quantized tensor cannot change, so it is state like the weights in a closure.
        if issubclass(kind, Handle) and type(value._cell) is not PackedCell:
            self.tensors.append(value)
            cell, node = value._cell, value._cell.node
            shape = self._view_key(*value._view) if value._view else node.shape
            same = places.setdefault(id(value), len(places))
            shared = places.setdefault(id(cell), len(places))
            role = bool(value._requires_grad), value._is_leaf
            return shape, node.dtype, node.device, role, same, shared
        if kind is list or is_sequence(value):
            return kind, *[self._key(each, name) for each in value]
        if issubclass(kind, dict):
            own = getattr(value, "__dict__", value)
            items = [(value_key(key), self._key(each, name)) for key, each in value.items()]
            return kind, own is value or self._key(own, name), *items
        if issubclass(kind, Symbol):
            self.variables += [v for v in value.variables if id(v) not in places]
            terms = [(places.setdefault(id(v), len(places)), v, k) for (v,), k in value.terms]
            return kind, value.offset, *[(at, v.name, v.low, v.high, k) for at, v, k in terms]
        if kind not in ATOMS and not issubclass(kind, np.ndarray | np.generic | set | bytearray):
            self.objects.append((name, value))
        return value_key(value)

    def _view_key(self, base: Any, view: Any) -> Any:
        if self.copy_views:
            return "a copy", view.shape
        links = toposort([view], lambda node: () if node is base else node.sources)
        args = [(n.op, n.arg.value if n.op is Op.VARIABLE else n.arg) for n in links[1:]]
        return *[link.shape for link in links], *args

    def cells(self, copy_views: bool) -> list[Cell]:
        """The memory that the call reads each tensor from."""
        cells = [tensor._cell for tensor in self.tensors]
        views = {id(t): t for t in self.tensors if t._view} if copy_views else {}
        if views:
            realize([tensor._cell for tensor in self.tensors if not tensor._view])
            dense = {number: view._dense() for number, view in views.items()}
            cells = [dense.get(id(tensor), tensor._cell) for tensor in self.tensors]
        realize(cells)
        return cells
