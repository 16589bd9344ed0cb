"""One call of a jitted function, as far as it can be known before the function runs."""

from __future__ import annotations

from collections.abc import Container, Hashable
from typing import Any

from minigrad.engine.arguments import Identity, describe
from minigrad.engine.cell import Cell, Handle
from minigrad.engine.realize import realize
from minigrad.helpers import ALLOW_TF32, DEFAULT_FLOAT, FUSE, QUANT_KERNEL
from minigrad.ir.node import toposort
from minigrad.ir.ops import Op
from minigrad.ir.symbol import Symbol
from minigrad.runtime.devices import Device


class Call:
    """One call's arguments, and the signature under which a capture of it is kept."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.root = (function, args, kwargs)  # all that the function can reach starts here
        self.leaves: list[Any] = []
        self.structure = {}
        for name, value in (*enumerate(args), *kwargs.items()):
            first = len(self.leaves)
            self.structure[name] = (describe(value, self.leaves), first, len(self.leaves))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, Handle)]
        symbols = [leaf for leaf in self.leaves if isinstance(leaf, Symbol)]
        self.variables = list({id(v): v for each in symbols for v in each.variables}.values())
        self.places = {id(variable): place for place, variable in enumerate(self.variables)}

    def _leaf_key(
        self, leaf: Any, seen: dict[int, int], held: Container[Cell], views: bool
    ) -> Hashable:
        if isinstance(leaf, Symbol):
            terms = [(self.places[id(v)], v.name, v.low, v.high, k) for (v,), k in leaf.terms]
            return type(leaf), leaf.offset, *terms
        cell, view = leaf._cell, None
        if leaf._view and views:
            links = toposort([leaf._view[1]], lambda n: () if n is leaf._view[0] else n.sources)
            shapes = [link.shape for link in links]
            args = [(n.op, n.arg.value if n.op is Op.VARIABLE else n.arg) for n in links[1:]]
            view = (*shapes, *args)
        # Which arguments share memory, with each other or with the function's own state.
        same = seen.setdefault(id(leaf), len(seen))
        shared = seen.setdefault(id(cell), len(seen)), bool(leaf._view)
        state = Identity(cell) if cell in held else None
        role = bool(leaf._requires_grad), leaf._is_leaf
        return leaf.shape, leaf.dtype, leaf.device, role, view, same, shared, state

    def signature(self, held: Container[Cell], views: bool) -> tuple[Any, ...]:
        """`held` is the function's own state. With `views`, it matters which view a tensor is."""
        seen: dict[int, int] = {}
        keys = [self._leaf_key(leaf, seen, held, views) for leaf in self.leaves]
        modes = (Handle.public.training, Handle.public.no_grad, Device.DEFAULT)
        settings = (DEFAULT_FLOAT.value, ALLOW_TF32.value, FUSE.value, QUANT_KERNEL.value)
        described = self.structure.items()
        parts = [(name, key, *keys[first:end]) for name, (key, first, end) in described]
        return ("mode or setting", modes, settings), *parts

    def cells(self, copy_views: bool) -> list[Cell]:
        """The memory that the call reads each tensor from."""
        copied: Any = {id(t): t for t in self.tensors if t._view} if copy_views else {}
        cells = [tensor._cell for tensor in self.tensors if id(tensor) not in copied]
        realize(cells)
        if not copied:
            return cells
        dense = {number: tensor._dense() for number, tensor in copied.items()}
        realize(dense.values())
        return [dense.get(id(tensor), tensor._cell) for tensor in self.tensors]
