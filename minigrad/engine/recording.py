"""Watches one real call of a jitted function: the state that it touches and the steps it runs."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any

from minigrad.engine.cell import Cell, Handle, active, lazy_readers
from minigrad.engine.execute import Step
from minigrad.engine.realize import Schedule, realize
from minigrad.engine.scalars import Symbol, random_stream
from minigrad.ir.node import serials
from minigrad.ir.ops import Scalar
from minigrad.runtime.buffer import Buffer


class JitError(RuntimeError):
    """Something that a jitted function did cannot be replayed."""


@contextlib.contextmanager
def recorded_by(recording: Recording | None) -> Iterator[None]:
    previous, active.recording = active.recording, recording
    try:
        yield
    finally:
        active.recording = previous


class Recording:
    """Cells are held weakly throughout: whether one outlives the call is what decides its fate."""

    def __init__(self, capturing: bool, arguments: list[Cell]) -> None:
        self.capturing, self.arguments = capturing, set(arguments)
        self.token, self.first_serial = object(), next(serials)
        self.born: weakref.WeakSet[Cell] = weakref.WeakSet()
        self.written: weakref.WeakSet[Cell] = weakref.WeakSet()
        # Cells reached through a closure or an attribute, and the generation of each.
        self.closure: dict[weakref.ref[Cell], int] = {}
        self.ranges: list[tuple[Symbol, int, int]] = []
        self.first_draw = random_stream.next
        # By id: the tensors whose `.grad` was set, and what was found in those read before that.
        self.gradients_set: dict[int, weakref.ref[Handle]] = {}
        self.gradients_found: dict[int, tuple[weakref.ref[Handle], Any]] = {}

        self.steps: list[Step] = []
        self.slot_count = 0
        self.slots: weakref.WeakKeyDictionary[Buffer, int] = weakref.WeakKeyDictionary()
        self.given: dict[int, Buffer] = {}  # buffers that no recorded step made
        self.made: dict[int, tuple[str, int]] = {}  # the device and size of all the others
        self.scalars: dict[int, tuple[str, Scalar]] = {}

    def touch(self, cell: Cell) -> None:
        """Older state is put in memory before the call uses it, or each replay would remake it."""
        if cell.birth is not self.token and weakref.ref(cell) not in self.closure:
            self.closure[weakref.ref(cell)] = cell.generation
            if cell not in self.arguments:
                with recorded_by(None):
                    realize([cell])

    def before_write(self, cell: Cell) -> None:
        if cell.birth is self.token:
            # Data from the host is uploaded once, so every replay must find it unchanged.
            if cell.home is not None and not self.produced(cell):
                cell.home = None
        elif cell not in self.written and cell.home is not None:
            self.written.add(cell)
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
        if tensor._birth is not self.token and id(tensor) not in self.gradients_set:
            found = tensor._grad if isinstance(tensor._grad, Handle) else None
            entry = (weakref.ref(tensor), None if found is None else weakref.ref(found))
            self.gradients_found.setdefault(id(tensor), entry)

    def before_gradient_write(self, tensor: Handle) -> None:
        if tensor._birth is not self.token:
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

    def flush(self) -> None:
        """Computes all that the call left pending, since no replay will run its Python again."""
        cells = [*self.written, *self.born]
        realize(sorted(cells, key=lambda cell: cell.node.serial))
