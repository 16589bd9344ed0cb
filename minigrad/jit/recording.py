"""Watches one real call of a jitted function: the state that it touches and the steps it runs."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

from minigrad.engine.cell import Cell, Handle, lazy_readers, recorded_by
from minigrad.engine.execute import Step
from minigrad.engine.randomness import random_stream
from minigrad.engine.realize import Schedule, realize
from minigrad.ir.extents import fix_sizes
from minigrad.ir.label import Label, here
from minigrad.ir.node import Node, Shape, serials
from minigrad.ir.ops import Op, Scalar
from minigrad.ir.symbol import Assumptions, Symbol, Variable
from minigrad.runtime.buffer import Buffer
from minigrad.schedule.outline import Outline

# A graph of so many nodes takes seconds to plan again, which a few bytes are not worth.
_LARGE, _TRIFLE = 10_000, 4096


class JitError(RuntimeError):
    """Something that a jitted function did cannot be replayed."""


class Unrepeatable(Exception):
    """The call was right, but a replay of it would not be. The function goes on running plainly."""


class _Assumptions(Assumptions):
    needed_at: Label | None = None  # the first line that needed a Length as a number

    def require(self, symbol: Symbol, low: int, high: int) -> None:
        super().require(symbol, low, high)
        if low == high and not self.needed_at and symbol.is_length:
            self.needed_at = here() if all(map(self.fixes, symbol.variables)) else None


def gradient_of(tensor: Handle) -> Any:
    """What identifies a `.grad`: its cell, since each replay may give it a new Tensor."""
    gradient = tensor._grad
    return gradient._cell if isinstance(gradient, Handle) and not gradient._view else gradient


class Recording:
    """Cells are held weakly throughout: whether one outlives the call is what decides its fate."""

    def __init__(self, capturing: bool, inputs: list[Cell], variables: list[Variable]) -> None:
        self.capturing, self.inputs, self.arguments = capturing, inputs, set(inputs)
        self.outputs: list[Cell] = []
        self.hopeful = False  # whether it is captured only if that turns out to be possible
        self.reads_host = False
        self.assumed = _Assumptions(variables)
        self.token, self.first_serial = object(), next(serials)
        self.first_draw = random_stream.next
        self.born: weakref.WeakSet[Cell] = weakref.WeakSet()
        self.handles: list[weakref.ref[Handle]] = []  # the tensors that the call made
        # Older tensors that it used, with their generations; their cells; those that it wrote.
        self.touched: dict[int, tuple[weakref.ref[Handle], int]] = {}
        self.state: weakref.WeakSet[Cell] = weakref.WeakSet()
        self.written: weakref.WeakKeyDictionary[Cell, int] = weakref.WeakKeyDictionary()
        self.histories: set[int] = set()  # serials of given values that a gradient would go beyond
        self.differentiated: set[int] = set()  # serials of all that a loss was computed from
        # By id: the tensors whose `.grad` was set, and what was found in those read before that.
        # An argument has None in place of the tensor.
        self.gradients_set: dict[int, Handle | None] = {}
        self.gradients_found: dict[int, tuple[Handle | None, Any]] = {}
        self._gradient_cells: set[int] = set()
        # Shapes of state through which, without TinyJit, the next call's gradient would reach this.
        self.carried: list[Shape] = []
        self.trace: list[Hashable] = []  # equal for two calls that did the same
        self.promised: list[Cell] = []

        # Each schedule's outline, how many outputs were asked for, and the slots that it reads
        # and that it makes.
        self._runs: list[tuple[Outline, int, list[int], list[int]]] = []
        self.slots: weakref.WeakKeyDictionary[Buffer, int] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self._given: dict[int, Buffer] = {}  # by slot, the buffers that no step made
        self.sizes: dict[int, tuple[str, int]] = {}  # the device and size of all the others
        self.scalars: dict[int, tuple[str, Scalar]] = {}

    def made(self, tensor: Handle) -> bool:
        return tensor._birth is self.token

    def produced(self, cell: Cell) -> bool:
        """Whether a recorded step gives the cell its value, or will."""
        return cell.home is None or self.slots.get(cell.home.buffer) in self.sizes

    def state_tensors(self) -> dict[int, Handle]:
        """By id, the older tensors that the call used, other than gradients."""
        tensors = {number: each() for number, (each, _) in self.touched.items()}
        if any(t is None or t._generation != self.touched[n][1] for n, t in tensors.items()):
            raise Unrepeatable("it replaces tensors that it reads; use assign")
        return tensors  # type: ignore[return-value]

    # What the engine reports while the function runs.

    def touch(self, tensor: Handle) -> None:
        """Older state is put in memory before the call uses it, or each replay would remake it."""
        cell = tensor._cell
        if id(tensor) not in self.touched and id(cell) not in self._gradient_cells:
            self.touched[id(tensor)] = weakref.ref(tensor), tensor._generation
        if cell.birth is not self.token and cell not in self.state:
            self.state.add(cell)
            self.trace.append(id(cell))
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
            if not self.produced(cell):
                cell.home = None
        elif cell not in self.written and cell.home is not None:
            self.written[cell] = cell.node.serial
            readers = lazy_readers([cell.home], self.first_serial)
            with recorded_by(None):
                realize([x for x in readers if x.birth is not self.token and x not in self.written])

    def before_host_read(self) -> None:
        self.reads_host = True
        if self.capturing and not self.hopeful:
            raise JitError(
                "TinyJit: a tensor was read (item, numpy, tolist) inside a jitted function, which "
                "a replay cannot do; return the tensor and read it outside"
            )

    def on_gradient_read(self, tensor: Handle) -> None:
        holder = tensor if tensor._original is None else tensor._original
        if not self.made(holder) and id(holder) not in self.gradients_set:
            found = gradient_of(holder)
            self.gradients_found.setdefault(
                id(holder), (tensor if holder is tensor else None, found)
            )
            self._gradient_cells.add(id(found))

    def before_gradient_write(self, tensor: Handle) -> None:
        holder = tensor if tensor._original is None else tensor._original
        if not self.made(holder):
            self.gradients_set[id(holder)] = tensor if holder is tensor else None

    def before_schedule(self, outline: Outline, scalars: list[Scalar]) -> None:
        own = (x for x in scalars if isinstance(x.origin, Symbol) and not x.origin.tracer)
        self.trace += [hash(outline), *(scalar.value for scalar in own)]

    def _slots(self, table: dict[int, Any], entries: Iterable[Any]) -> list[int]:
        table |= (new := dict(zip(self._numbers, entries, strict=False)))
        return list(new)

    def record(self, schedule: Schedule) -> None:
        given = [buffer for buffer in dict.fromkeys(schedule.inputs) if buffer not in self.slots]
        made = [buffer for buffer in schedule.fresh if buffer not in self.slots]
        sizes = [(buffer.backend.name, buffer.nbytes) for buffer in made]
        numbers = self._slots(self._given, given) + self._slots(self.sizes, sizes)
        self.slots.update(zip(given + made, numbers, strict=True))
        read = [self.slots[buffer] for buffer in schedule.inputs]
        read += self._slots(self.scalars, schedule.scalars)
        fresh = [self.slots[buffer] for buffer in schedule.fresh]
        self._runs.append((schedule.outline, schedule.asked, read, fresh))

    # Once it has returned.

    def flush(self) -> None:
        """Computes all that the call left pending, since no replay will run its Python again."""
        for cell, first in self.written.items():
            node = cell.node
            if first in self.differentiated and node.tracked and node.op is not Op.DETACH:
                self.carried += [node.shape] * any(source.tracked for source in node.sources)
        left = [each for handle in self.handles if (each := handle()) is not None]
        for each in left:
            each._fix_shape()  # a replay could not change it
        # Replays overwrite what the function leaves behind, and an output must last.
        held = {each._cell for each in left}
        self.outputs = [Cell(x.node.mark(Op.DETACH)) if x in held else x for x in self.outputs]
        realize(sorted([*self.written, *self.born], key=lambda cell: cell.node.serial))

    def hand_over(self) -> list[Cell]:
        fix_sizes(cell.node for cell in self.outputs)
        return self.outputs

    def steps(self) -> list[Step]:
        """What a replay runs. A tensor that was stored only because it had a name, and that
        neither a later step nor the caller needs, is planned away."""
        from minigrad.engine.plan import plan_for  # the compiler is imported when first needed

        needed, steps = set(self.slots.values()), []  # the buffers that have outlived the call
        for outline, asked, read, fresh in reversed(self._runs):
            unused = iter(fresh)
            outputs = [(x, next(unused) if x[1] is None else None) for x in outline.outputs]
            spare = {at for _, at in outputs[asked:] if at is not None and at not in needed}
            if len(outline.entries) < _LARGE or sum(self.sizes[at][1] for at in spare) > _TRIFLE:
                outputs = [(output, at) for output, at in outputs if at not in spare]
            plan = plan_for(outline._replace(outputs=tuple(output for output, _ in outputs)))
            plan.prepare()
            slots = read + [slot for _, slot in outputs if slot is not None]
            slots += self._slots(self.sizes, plan.temporaries)
            for step in reversed(plan.steps):
                steps.append(dataclasses.replace(step, slots=tuple([slots[i] for i in step.slots])))
                needed.update(steps[-1].slots)
        return steps[::-1]
