"""A recorded call made ready to repeat: when it applies, and how it meets new arguments."""

from __future__ import annotations

import operator
import weakref
from typing import Any

from minigrad.engine.cell import Cell, Handle, PackedCell, edits
from minigrad.engine.execute import scalar_addresses, write_scalars
from minigrad.engine.randomness import Draw, random_stream
from minigrad.engine.realize import realize, release, uninterrupted
from minigrad.ir.node import Node, stored
from minigrad.ir.symbol import Symbol
from minigrad.jit.guards import Guard
from minigrad.jit.recording import Recording, gradient_of
from minigrad.jit.replay import Replay
from minigrad.jit.results import Results
from minigrad.jit.signature import Call
from minigrad.runtime.buffer import Buffer

_tenants = operator.attrgetter("tenants")


class Capture:
    made_at = 0  # how many calls of its function had been replayed by then
    _checked_version: object = None

    def __init__(
        self, call: Call, recording: Recording, results: Results, guard: Guard, arenas: Any
    ) -> None:
        inputs, outputs, slots = recording.inputs, recording.outputs, recording.slots
        self.signature, self.results, self.guard = call.signature, results, guard
        self.trace, self.labeller, self.replays = recording.trace, Node.labeller, 0
        self._assumed, self._draws = recording.assumed, (recording.first_draw, random_stream.next)

        # Tensors that the function made and left somewhere, such as gradients, are kept up to date.
        passed = {*inputs, *outputs}
        left = {cell for cell in recording.born if recording.produced(cell)} - passed
        self._written = [cell for cell in (*recording.written, *left) if cell not in passed]
        self._written_inputs = [i for i, cell in enumerate(inputs) if cell in recording.written]
        # A quantized weight cannot be written, so it never has anything pending.
        self._read = [cell for cell in recording.state if not isinstance(cell, PackedCell)]
        # As of the last replay: `edits.latest`, and the readers of each cell that it writes.
        self._edit, self._readers = object(), list[Any]()
        self._own = {*self._read, *left}
        self._shared = [cell if cell in self._own else None for cell in call.given]

        places = {id(tensor): place for place, tensor in enumerate(call.tensors)}
        self._gradients_found = [
            (places[number] if tensor is None else weakref.ref(tensor), found)
            for number, (tensor, found) in recording.gradients_found.items()
        ]
        holders = [each for each in recording.gradients_set.values() if each is not None]
        self._gradients = [cell for tensor in holders if (cell := _take_gradient(tensor, left))]
        self._gradients_set = [(weakref.ref(tensor), tensor._grad) for tensor in holders]

        buffers = [cell.node.buffer for cell in inputs]
        self._inputs = [(place, slots[each]) for place, each in enumerate(buffers) if each in slots]
        nodes = [cell.node for cell in outputs]
        self._outputs = [(slots[x.buffer], x.buffer.backend, x.buffer.nbytes) for x in nodes]
        self._output_types = [(node.dtype, node.shape, node.device) for node in nodes]
        moving = {slot for _, slot in self._inputs} | {slot for slot, *_ in self._outputs}
        self._kept = [buffer for buffer, slot in slots.items() if slot not in moving]
        addresses = {slot: buffer.address for buffer, slot in slots.items()}
        self.scalars = [scalar for _, scalar in recording.scalars.values()]
        origins = enumerate(scalar.origin for scalar in self.scalars)
        self._symbols = [(place, each) for place, each in origins if isinstance(each, Symbol)]
        self._values: tuple[Draw | None, list[int]] = None, []
        self._blocks, at = scalar_addresses([(name, 0) for name, _ in recording.scalars.values()])
        self._is_random = recording.first_draw != random_stream.next
        self._start, self._written_for = recording.first_draw, tuple[Any, ...]()
        addresses.update(zip(recording.scalars, at, strict=True))
        self.replay = Replay(recording.steps(), addresses, recording.sizes, moving, arenas)

    def is_dead(self) -> bool:
        """Whether a tensor that it reads has been freed or replaced, so that it cannot apply."""
        tensors = self.guard.generations
        return any([getattr(each(), "_generation", None) != old for each, old in tensors])

    def _bindings(self, call: Call) -> dict[int, int]:
        pairs = zip(self._assumed.variables, call.variables, strict=True)
        return {id(captured): given.bound_value() for captured, given in pairs}

    def objection(self, call: Call, version: object) -> str | None:
        """Why the function might not do for `call`, which has this signature, what it did then."""
        if self._assumed.ranges and not self._assumed.hold(self._bindings(call)):
            return "a Variable or a length that it needs as a number changed"
        for holder, found in self._gradients_found:
            tensor = call.tensors[holder] if isinstance(holder, int) else holder()
            if tensor is not None and gradient_of(tensor) is not found:
                return "a .grad that it reads changed"
        for cell, shared in zip(call.given, self._shared):  # noqa: B905 (a keyword is slow)
            if cell is not shared and (shared or cell in self._own):
                return "the memory that its arguments share with its state changed"
        if version is None or version is not self._checked_version:
            for label in self.guard.changes(call):
                return f"{label} changed"
            self._checked_version = version
        if self._edit is not edits.latest and self.is_dead():
            return "a tensor was replaced, frozen or unfrozen"
        return None if Node.labeller in (None, self.labeller) else "it lacks the profiler's labels"

    def _values_from(self, start: Draw) -> list[int]:
        """The scalars, with the random keys that follow `start`. Those of Symbols are not set."""
        if self._values[0] != start:
            first, values = self._draws[0], []
            for scalar in self.scalars:
                value, origin = scalar.value, scalar.origin
                if isinstance(origin, Draw) and origin.seeding == first.seeding:
                    position = start.position + origin.position - first.position
                    value = Draw(0, start.seed, position).key
                values.append(value)
            self._values = start, values
        return self._values[1]

    def _write_scalars(self, start: Draw, bindings: dict[int, int]) -> None:
        values, self._written_for = self._values_from(start), (start, bindings)
        for place, symbol in self._symbols:
            values[place] = symbol.evaluate(bindings)
        for block in self._blocks:
            write_scalars(block, values)

    def run(self, call: Call) -> Any:
        """The GPU is idle until the launch, so whatever can wait comes after it."""
        inputs = call.cells(call.copy_views)
        bindings = self._bindings(call) if call.variables else {}
        if any(map(_tenants, self._gradients)):
            self._spare()
        written = [*map(inputs.__getitem__, self._written_inputs)]
        if disturbed := self._edit is not edits.latest or any(self._readers):
            realize(self._read)
            written += self._written
        watched = written and release(written)

        moved, buffers = {}, []
        for place, slot in self._inputs:
            moved[slot] = inputs[place].node.buffer.address
        for slot, backend, nbytes in self._outputs:
            buffers.append(buffer := Buffer(backend, nbytes))
            moved[slot] = buffer.address
        with uninterrupted():
            start = random_stream.repeat(*self._draws) if self._is_random else self._start
            if self._blocks and self._written_for != (start, bindings):
                self._write_scalars(start, bindings)
            self.replay.run(moved)
            for cell in watched:
                cell.renew()
            for reference, gradient in self._gradients_set:
                if (tensor := reference()) is not None:
                    tensor._grad = gradient
        if disturbed:
            for node in (nodes := [cell.node for cell in self._written]):
                node.users = node.users if node.users is not None else set()
            self._edit, self._readers = edits.latest, [node.users for node in nodes]
        if self._blocks:  # in a loop, the stream moves by as much on each turn
            stride, self._start = start.position - self._start.position, start
            following = start._replace(position=start.position + stride)
            if not bindings:
                self._write_scalars(following, bindings)
            elif self._is_random:
                self._values_from(following)
        self.replays += 1
        if self.guard.leaves_tensors:
            self.guard.restore(call)
        outputs = []
        for buffer, (dtype, shape, device) in zip(buffers, self._output_types, strict=True):
            sizes = [n.evaluate(bindings) if isinstance(n, Symbol) else n for n in shape]
            outputs.append(Cell(stored(buffer, dtype, tuple(sizes), device)))
        return self.results.fill(call, outputs, bindings)

    def _spare(self) -> None:
        """A `.grad` kept from an earlier call, or a view of one, moves to memory of its own."""
        for reference, gradient in self._gradients_set:
            if (tensor := reference()) is not None and gradient_of(tensor) is gradient:
                tensor._grad = gradient  # frees the Tensor over it, unless someone has kept that
        for cell in self._gradients:
            cell.vacate()


def _take_gradient(tensor: Handle, left: set[Cell]) -> Cell | None:
    """Leaves only the cell in `.grad`, so that any Tensor over it is known to be the caller's.
    A gradient that the function also stored elsewhere stays as it is."""
    if (cell := gradient_of(tensor)) is not tensor._grad and cell in left:
        gradient, tensor._grad = weakref.ref(tensor._grad), cell
        if gradient() is None:
            cell.tenants = []
            return cell
        tensor._grad = gradient()
    return None
