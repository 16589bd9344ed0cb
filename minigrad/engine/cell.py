"""Mutable state over immutable nodes."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Iterable
from typing import Any, ClassVar, Self

from minigrad.ir.extents import fix_sizes
from minigrad.ir.node import Node, Shape, toposort
from minigrad.ir.ops import Op
from minigrad.ir.packed import QuantizedDType, unpack


class _Active(threading.local):
    recording: Any = None  # the Recording of the TinyJit call that this thread is inside
    rehearsing = False  # see engine/rehearsal.py


active = _Active()
# Held while cells take storage or give it up, so that several threads can realize at once.
lock = threading.RLock()


class _Edits:
    """`latest` is replaced when any tensor is written, replaced, frozen or unfrozen. While it is
    the same, a replay need not look at each of its tensors."""

    latest = object()


edits = _Edits()


class recorded_by:
    """Not a generator: one that Ctrl-C abandons would bring back an old recording much later."""

    def __init__(self, recording: Any) -> None:
        self.recording = recording

    def __enter__(self) -> None:
        self.previous, active.recording = active.recording, self.recording

    def __exit__(self, *exception: object) -> None:
        active.recording = self.previous


def forget_sources(node: Node) -> None:
    for source in node.sources:
        assert source.users is not None
        source.users.discard(weakref.ref(node))
    node.op, node.sources, node.arg = Op.BUFFER, (), None


class Cell:
    """What a tensor and its views share. An assign gives it a new node.

    `home` is the last node that was put in memory. A cell keeps one buffer for life, so that a
    captured graph can go on using it: realizing a newer node overwrites `home` in place.
    A gradient's cell, which each replay overwrites, lists its `tenants`: the tensors over it.
    """

    __slots__ = ("node", "home", "birth", "tenants", "__weakref__")

    def __init__(self, node: Node) -> None:
        self.birth: object = None
        self.tenants: list[weakref.ref[Handle]] | None = None
        self._take(node)
        self.home = self.node if self.node.buffer is not None else None
        if recording := active.recording:
            self.birth = recording.token
            recording.born.add(self)

    def _take(self, node: Node) -> None:
        self.node = node if node.cell is None else node.mark(Op.IDENTITY)
        self.node.cell = weakref.ref(self)

    @property
    def realized(self) -> bool:
        return self.node is self.home

    def assign(self, node: Node) -> None:
        if recording := active.recording:
            recording.before_write(self)
        with lock:
            edits.latest = object()
            self._take(node.mark(Op.IDENTITY))

    def settle(self, buffer: Any) -> None:
        """Records that `buffer` holds this cell's node, and no longer any earlier one."""
        node = self.node
        if self.home is not None:
            self.home.buffer = None
        self.home, node.buffer = node, buffer
        if node.op is Op.DETACH or not (node.tracked and any(s.tracked for s in node.sources)):
            forget_sources(node)

    def admit(self, tensor: Handle) -> None:
        if self.tenants is not None:
            self.tenants.append(weakref.ref(tensor))

    def vacate(self) -> None:
        """Moves the tenants to a lazy copy, where they keep this value and are still aliases."""
        copy = None
        for reference in self.tenants or ():
            if (tensor := reference()) is not None and tensor._cell is self:
                copy = copy or Cell(self.node.mark(Op.DETACH))
                tensor._cell = copy
                tensor._become(tensor._generation + 2)
        self.tenants = []

    def renew(self) -> None:
        """Starts a new version in the same buffer, which a replay is about to overwrite."""
        old, edits.latest = self.node, object()
        self._take(Node(Op.BUFFER, old.dtype, old.shape, device=old.device))
        self.settle(old.buffer)


class PackedCell(Cell):
    """A quantized matrix. Only its parts are ever stored, and they are never written."""

    __slots__ = ("dtype", "parts")

    def __init__(self, dtype: QuantizedDType, shape: Shape, parts: dict[str, Cell]) -> None:
        self.dtype, self.parts = dtype, parts
        self.birth = self.home = self.tenants = None
        self.node = unpack(dtype, shape, {name: part.node for name, part in parts.items()})
        # No cell holds it, or the matrix that `dequantize` gives, so that no schedule keeps them.
        matrix = self.node.sources[0] if self.node.op is Op.ROUNDS_INPUT else self.node
        self.node.cell = matrix.cell = lambda: None

    def assign(self, node: Node) -> None:
        raise TypeError(f"assign: a {self.dtype} tensor cannot be written; replace it instead")

    def copy_on(self, device: str) -> PackedCell:
        """Parts that are kept on another device than the codes stay there."""
        parts = {
            name: Cell(part.node.to(device))
            if part.node.device == self.node.device != device
            else part
            for name, part in self.parts.items()
        }
        return PackedCell(self.dtype, self.node.shape, parts)


def stored_cells(cell: Cell) -> Iterable[Cell]:
    """The cells that are put in memory when `cell` is realized."""
    return cell.parts.values() if isinstance(cell, PackedCell) else (cell,)


def holder(node: Node) -> Cell | None:
    """The live cell whose present value is `node`."""
    cell = node.cell() if node.cell else None
    return cell if cell is not None and cell.node is node else None


def lazy_readers(
    nodes: Iterable[Node], before: float = math.inf, past: object = None
) -> list[Cell]:
    """The cells that would lose their value if the memory of `nodes` were overwritten now.

    Only nodes with a serial below `before` are followed. The search goes on beyond cells whose
    birth is `past`, to find what it would if those had no name.
    """
    found, seen, stack = [], set(), list(nodes)
    while stack:
        for reference in list(stack.pop().users or ()):
            user = reference()
            if user is None or user.buffer is not None or user in seen or user.serial > before:
                continue
            seen.add(user)
            if cell := holder(user):
                found.append(cell)
            if not cell or past and cell.birth is past and cell.home is None:
                stack.append(user)
    return sorted(found, key=lambda cell: cell.node.serial)


class Handle:
    """What the engine knows of a Tensor."""

    public: ClassVar[Any]  # the class that users see, which has `training` and `no_grad`

    _cell: Cell
    # For a view: the cell's node when it was last read, and the view of that node.
    _view: tuple[Node, Node] | None = None
    _requires_grad: bool | None = None
    _is_leaf = True  # whether gradients end here
    _grad: Any = None  # a Tensor, or a Node or Cell that becomes one when it is asked for
    _birth: object = None  # the TinyJit recording in which it was made
    _generation = 0  # for TinyJit: its low bit flips with `requires_grad`, and `replace` adds 2
    _original: Any = None  # the argument that it stands for in a jitted function, which has `_grad`

    @classmethod
    def _over(cls, cell: Cell, view: tuple[Node, Node] | None = None) -> Self:
        return cls.__new__(cls)._start(cell, view)

    def _fix_shape(self) -> None:
        """Puts numbers in place of its run-time lengths."""
        base, top = self._view or (self._cell.node, self._cell.node)
        fix_sizes([self._cell.node, *toposort([top], lambda n: () if n is base else n.sources)])

    def _become(self, generation: int) -> None:
        if generation != self._generation:
            self._generation, edits.latest = generation, object()

    def _start(self, cell: Cell, view: tuple[Node, Node] | None) -> Self:
        self._cell, self._view = cell, view
        cell.admit(self)
        if active.recording:
            self._birth = active.recording.token
            active.recording.handles.append(weakref.ref(self))
        return self
