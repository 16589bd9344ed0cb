"""A call's arguments: their tensors, and a key for all the rest."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.engine.cell import Cell, Handle, PackedCell
from minigrad.engine.modes import modes
from minigrad.engine.realize import is_settled, realize
from minigrad.helpers import ALLOW_TF32, CPU, CUDA, DEFAULT_FLOAT, DEV, FUSE, QUANT_KERNEL
from minigrad.ir.node import Node, Shape, stored, toposort
from minigrad.ir.ops import Op
from minigrad.ir.symbol import Symbol, Variable
from minigrad.runtime.buffer import Buffer
from minigrad.walk import is_sequence

ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None)})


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
    if kind in ATOMS:
        return kind, value
    if issubclass(kind, np.ndarray | np.generic):
        return value.dtype, value.shape, value.tobytes()
    if kind in (list, tuple, set, bytearray):
        return kind, *value
    if kind is slice:
        return kind, *map(value_key, (value.start, value.stop, value.step))
    if issubclass(kind, Symbol):
        return Symbol, repr(value)
    if kind.__hash__ not in (None, object.__hash__) and not is_array(value):
        with contextlib.suppress(TypeError):
            return kind, hash(value), value
    return Identity(value)


class Call:
    """One call. Captures are kept under its `signature`."""

    shapes: dict[int, Shape] = {}  # by their places, those of the tensors that have Lengths
    exact: Call | None = None  # the same call without them
    _shape_key: Any = tuple

    def __init__(self, function: Any, state: Any, args: Any, kwargs: Any, copy_views: bool) -> None:
        """With `copy_views` a view is passed as a copy, so that every slice shares a capture."""
        self.function, self.state, self.args, self.kwargs = function, state, args, kwargs
        self.copy_views = copy_views
        self.tensors: list[Any] = []
        self.variables: list[Variable] = []
        self.objects: list[tuple[int | str, Any]] = []  # what they hold is for a guard to check
        self._places: dict[int, int] = {}  # numbers tensors, cells and Variables, to show sharing
        self.given: list[Cell] = []  # the tensors' cells
        self._has_views = False
        device = DEV.value, CPU.value, CUDA.value
        kernels = DEFAULT_FLOAT.value, ALLOW_TF32.value, FUSE.value, QUANT_KERNEL.value
        keys: list[Any] = [("mode or setting", modes.training, modes.no_grad, device, kernels)]
        for name, value in (*enumerate(args), *kwargs.items()):
            keys.append((name, self._key(value, name)))
        self.signature: tuple[Any, ...] = tuple(keys)

    @functools.cached_property
    def family(self) -> tuple[Any, ...]:
        """The signature without the sizes of the tensors."""
        return _Unsized(
            self.function, self.state, self.args, self.kwargs, self.copy_views
        ).signature

    @functools.cached_property
    def sizes(self) -> list[int]:
        return [size for tensor in self.tensors for size in tensor.shape]

    def with_lengths(self, form: Any, sizes: list[Any], lengths: list[Variable]) -> Call:
        """The same call with other `sizes`, some of which are `lengths`."""
        call, remaining = object.__new__(Call), iter(sizes)
        vars(call).update(vars(self), shapes={}, variables=self.variables + lengths, exact=self)
        call.signature = *self.family, ("its shape", form)
        for place, tensor in enumerate(self.tensors):
            shape = tuple(itertools.islice(remaining, tensor.ndim))
            if Symbol in map(type, shape):
                call.shapes[place] = shape
        return call

    def _key(self, value: Any, name: int | str) -> Any:
        kind, places = type(value), self._places
        if kind in ATOMS:
            return value_key(value)
        # A quantized tensor cannot change, so it is state like the weights in a closure.
        if issubclass(kind, Handle) and type(value._cell) is not PackedCell:
            self.tensors.append(value)
            cell, node = value._cell, value._cell.node
            self.given.append(cell)
            shape = self._view_key(*value._view) if value._view else self._shape_key(node.shape)
            same = places.setdefault(id(value), len(places))
            shared = places.setdefault(id(cell), len(places))
            role = bool(value._requires_grad), value._is_leaf
            return shape, node.dtype, node.device, role, same, shared
        if kind is list or is_sequence(value):
            return kind, *map(self._key, value, itertools.repeat(name))
        if issubclass(kind, dict):
            own = getattr(value, "__dict__", value)
            items = [(value_key(key), self._key(each, name)) for key, each in value.items()]
            return kind, own is value or self._key(own, name), *items
        if issubclass(kind, Symbol):
            if value.is_length:  # one that an earlier call left behind
                return value_key(int(value))
            self.variables += [v for v in value.variables if id(v) not in places]
            terms = [(places.setdefault(id(v), len(places)), v, k) for (v,), k in value.terms]
            return kind, value.offset, *[(at, v.name, v.low, v.high, k) for at, v, k in terms]
        if not issubclass(kind, np.ndarray | np.generic | set | bytearray):
            self.objects.append((name, value))
        return value_key(value)

    def _view_key(self, base: Any, view: Any) -> Any:
        self._has_views = True
        if self.copy_views:
            return "a copy", self._shape_key(view.shape)
        links = toposort([view], lambda node: () if node is base else node.sources)
        args = [(n.op, n.arg.value if n.op is Op.VARIABLE else n.arg) for n in links[1:]]
        return *[link.shape for link in links], *args

    def cells(self, copy_views: bool) -> list[Cell]:
        """The memory that the call reads each tensor from."""
        if not (self._has_views or self.shapes) and is_settled(self.given):
            return self.given
        cells = [tensor._cell for tensor in self.tensors]
        copied = self.tensors if copy_views else [self.tensors[place] for place in self.shapes]
        views = {id(t): t for t in copied if t._view}
        if views:
            realize([tensor._cell for tensor in self.tensors if not tensor._view])
            dense = {number: view._dense() for number, view in views.items()}
            cells = [dense.get(id(tensor), tensor._cell) for tensor in self.tensors]
        realize(cells)
        roomy: dict[Cell, Cell] = {}
        for place, shape in self.shapes.items():
            cell = cells[place]
            cells[place] = roomy[cell] = roomy.get(cell) or _with_room(cell.node, shape)
        return cells


class _Unsized(Call):
    _shape_key = len


def _with_room(node: Node, shape: Shape) -> Cell:
    """A copy, at the start of a buffer that would hold the largest of its Lengths."""
    backend = node.buffer.backend
    most = math.prod(size.vmax if isinstance(size, Symbol) else size for size in shape)
    buffer = Buffer(backend, most * node.dtype.itemsize)
    if node.nbytes:
        backend.copy(buffer.address, node.buffer.address, node.nbytes)
    return Cell(stored(buffer, node.dtype, shape, node.device))
