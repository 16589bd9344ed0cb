"""Watches one real call of a jitted function: the state that it touches and the steps it runs."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

from minigrad.engine.cell import Cell, Handle, lazy_readers, recorded_by
from minigrad.engine.execute import Step
from minigrad.engine.randomness import random_stream
from minigrad.engine.realize import Schedule, realize
from minigrad.ir.node import Node, serials
from minigrad.ir.ops import Op, Scalar
from minigrad.runtime.buffer import Buffer


class JitError(RuntimeError):
    """Something that a jitted function did cannot be replayed."""


class Recording:
    """Cells are held weakly throughout: whether one outlives the call is what decides its fate."""

    def __init__(self, capturing: bool, arguments: list[Cell]) -> None:
        self.capturing, self.arguments = capturing, set(arguments)
        self.token, self.first_serial = object(), next(serials)
        self.born: weakref.WeakSet[Cell] = weakref.WeakSet()
        self.written: weakref.WeakSet[Cell] = weakref.WeakSet()
        self.handles: list[weakref.ref[Handle]] = []  # the tensors that the call made
        # Tensors reached through a closure or an attribute, with their generations; their cells.
        self.closure: dict[weakref.ref[Handle], int] = {}
        self.state: weakref.WeakSet[Cell] = weakref.WeakSet()
        self.histories: set[int] = set()  # serials of given values that a gradient would go beyond
        self.differentiated: set[int] = set()  # serials of all that a loss was computed from
        self.first_values: weakref.WeakKeyDictionary[Cell, int] = weakref.WeakKeyDictionary()
        self.first_draw = random_stream.next
        # By id: the tensors whose `.grad` was set, and what was found in those read before that.
        self.gradients_set: dict[int, weakref.ref[Handle]] = {}
        self.gradients_found: dict[int, tuple[weakref.ref[Handle], Any]] = {}
        self.gradients_given: dict[int, tuple[weakref.ref[Handle], Any]] = {}  # in arguments
        self.gradients_changed: set[int] = set()  # of state and arguments alike

        self.obstacle: str | None = None  # what the call did that no replay could

        self.promised: list[Cell] = []
        self.steps: list[Step] = []
        self.slot_count = 0
        self.slots: weakref.WeakKeyDictionary[Buffer, int] = weakref.WeakKeyDictionary()
        self.given: dict[int, Buffer] = {}  # buffers that no recorded step made
        self.made: dict[int, tuple[str, int]] = {}  # the device and size of all the others
        self.scalars: dict[int, tuple[str, Scalar]] = {}

    def touch(self, tensor: Handle) -> None:
        """Older state is put in memory before the call uses it, or each replay would remake it."""
        self.closure.setdefault(weakref.ref(tensor), tensor._generation)
        cell = tensor._cell
        if cell.birth is not self.token and cell not in self.state:
            self.state.add(cell)
            if cell not in self.arguments:
                with recorded_by(None):
                    realize([cell])
                if any(source.tracked for source in cell.node.sources):
                    self.histories.add(cell.node.serial)

    def before_backward(self, history: Iterable[Node]) -> None:
        for node in history:
            self.differentiated.add(node.serial)
            if node.serial in self.histories and node.tracked and node.op is not Op.DETACH:
                raise JitError(
                    f"TinyJit: a gradient would leave the jitted function through {node!r}, which "
                    "was computed from a parameter outside it; detach it, or compute it inside"
                )

    def before_write(self, cell: Cell) -> None:
        if cell.birth is self.token:
            # Data from the host is uploaded once, so every replay must find it unchanged.
            if cell.home is not None and not self.produced(cell):
                cell.home = None
        elif cell not in self.written and cell.home is not None:
            self.written.add(cell)
            self.first_values[cell] = cell.node.serial
            older = [
                reader
                for reader in lazy_readers([cell.home], self.first_serial)
                if reader.birth is not self.token and reader not in self.written
            ]
            with recorded_by(None):
                realize(older)

    def produced(self, cell: Cell) -> bool:
        return cell.home is None or self.slots.get(cell.home.buffer) in self.made

    def before_host_read(self) -> None:
        if self.capturing:
            raise JitError(
                "TinyJit: a tensor was read (item, numpy, tolist) inside a jitted function, which "
                "a replay cannot do; return the tensor and read it outside"
            )

    def before_gradient_read(self, tensor: Handle) -> None:
        holder = tensor if tensor._original is None else tensor._original
        if holder._birth is not self.token and id(holder) not in self.gradients_changed:
            found = weakref.ref(holder._grad) if isinstance(holder._grad, Handle) else None
            table = self.gradients_found if holder is tensor else self.gradients_given
            table.setdefault(id(holder), (weakref.ref(holder), found))

    def before_gradient_write(self, tensor: Handle) -> None:
        if tensor._original is not None:
            self.gradients_changed.add(id(tensor._original))
        elif tensor._birth is not self.token:
            self.gradients_changed.add(id(tensor))
            self.gradients_set[id(tensor)] = weakref.ref(tensor)

    def _new_slot(self, table: dict[int, Any], entry: Any) -> int:
        table[self.slot_count] = entry
        self.slot_count += 1
        return self.slot_count - 1

    def record(self, schedule: Schedule) -> None:
        for buffer in schedule.inputs:
            if buffer not in self.slots:
                self.slots[buffer] = self._new_slot(self.given, buffer)
        for buffer in schedule.fresh:
            if buffer not in self.slots:
                self.slots[buffer] = self._new_slot(self.made, (buffer.backend.name, buffer.nbytes))
        if self.capturing:
            slots = [self.slots[buffer] for buffer in schedule.inputs]
            slots += [self._new_slot(self.scalars, scalar) for scalar in schedule.scalars]
            slots += [self.slots[buffer] for buffer in schedule.fresh]
            slots += [self._new_slot(self.made, each) for each in schedule.plan.temporaries]
            self.steps += [
                dataclasses.replace(step, slots=tuple([slots[slot] for slot in step.slots]))
                for step in schedule
            ]

    def carried_history(self) -> Node | None:
        """State through which, without TinyJit, the next call's gradient would reach this one."""
        for cell, first in self.first_values.items():
            node = cell.node
            if first in self.differentiated and node.tracked and node.op is not Op.DETACH:
                if any(source.tracked for source in node.sources):
                    return node
        return None

    def flush(self) -> None:
        """Computes all that the call left pending, since no replay will run its Python again."""
        cells = [*self.written, *self.born]
        realize(sorted(cells, key=lambda cell: cell.node.serial))
