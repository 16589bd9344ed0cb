"""A recorded call made ready to repeat: when it still applies, and how it meets new arguments."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from typing import Any

from minigrad.engine.cell import Cell, Handle, PackedCell
from minigrad.engine.execute import SCALAR_BYTES, write_scalars
from minigrad.engine.lead import Lead, leading_steps
from minigrad.engine.randomness import Draw, random_stream
from minigrad.engine.realize import Schedule, realize, release, uninterrupted
from minigrad.engine.recording import Recording
from minigrad.engine.replay import Replay
from minigrad.ir.node import stored
from minigrad.ir.ops import Scalar
from minigrad.ir.symbol import Assumptions, Symbol, Variable
from minigrad.runtime.buffer import Buffer
from minigrad.runtime.devices import Device

_OWN_REFERENCES = 3  # a capture's list, a variable, and the argument of `getrefcount`


class Capture:
    def __init__(
        self,
        recording: Recording,
        inputs: Sequence[Cell],
        paths: Sequence[tuple[Any, ...]],
        guards: Assumptions,
        outputs: Sequence[Cell],
        arenas: dict[str, Buffer],
    ) -> None:
        """`arenas` belongs to the TinyJit: its captures never run at once, so they share them."""
        from minigrad.engine.plan import place_temporaries

        slots = recording.slots
        self.input_slots = [slots.get(cell.node.buffer) for cell in inputs]
        self.written_inputs = [i for i, cell in enumerate(inputs) if cell in recording.written]
        self.outputs = [
            (slots[node.buffer], node.dtype, node.shape, node.device, node.buffer.nbytes)
            for node in (cell.node for cell in outputs)
        ]
        self.closure = list(recording.closure.items())
        # A quantized weight cannot be written, so it never has anything pending.
        self.state = [weakref.ref(c) for c in recording.state if not isinstance(c, PackedCell)]
        # Tensors that the function made and left somewhere, such as gradients, are kept up to date.
        left = dict.fromkeys(cell for cell in recording.born if recording.produced(cell))
        passed = {*inputs, *outputs}
        self.written = [weakref.ref(c) for c in (*recording.written, *left) if c not in passed]
        self.gradients_found = list(recording.gradients_found.values())
        tensors = [reference() for reference in recording.gradients_set.values()]
        self.gradients_set = [(weakref.ref(t), t._grad) for t in tensors if t is not None]
        made = [
            isinstance(g, Handle) and not g._view and g._cell in left for _, g in self.gradients_set
        ]
        private = [i for i, own in enumerate(made) if own and not self._is_held(i)]
        self.private_gradients = [(i, self.gradients_set[i][1]._cell) for i in private]
        for place, cell in self.private_gradients:
            cell.tenants = [weakref.ref(self.gradients_set[place][1])]

        self.variables, self.guards = guards.variables, guards
        self.first_draw, self.last_draw = recording.first_draw, random_stream.next
        self.draw_count = self.last_draw.position - self.first_draw.position
        self.scalars = [scalar for _, scalar in recording.scalars.values()]
        size = SCALAR_BYTES * len(self.scalars)
        self.blocks = {name: Buffer(Device[name], size) for name, _ in recording.scalars.values()}

        addresses = [0] * recording.slot_count
        for place, (slot, (device, _)) in enumerate(recording.scalars.items()):
            addresses[slot] = self.blocks[device].address + SCALAR_BYTES * place
        alive = {slot: buffer for buffer, slot in slots.items()}
        for slot, buffer in alive.items():
            addresses[slot] = buffer.address
        supplied = {*self.input_slots, *(slot for slot, *_ in self.outputs)}
        self.kept = [buffer for slot, buffer in alive.items() if slot not in supplied]
        temporaries = {slot: each for slot, each in recording.made.items() if slot not in alive}
        places, sizes = place_temporaries(recording.steps, temporaries)
        for device, size in sizes.items():
            if device not in arenas or arenas[device].nbytes < size:
                arenas[device] = Buffer(Device[device], size)
            self.kept.append(arenas[device])
        spans = {}
        for slot, (device, offset) in places.items():
            addresses[slot] = arenas[device].address + offset
            spans[slot] = (addresses[slot], addresses[slot] + temporaries[slot][1])
        # The next random keys can be foreseen, unlike Variables.
        foreseen = all(isinstance(scalar.origin, Draw) for scalar in self.scalars)
        late = {*(() if foreseen else recording.scalars), *(slot for slot, *_ in self.outputs)}
        self._keys_from: Draw | None = None  # where in the stream the lead took its keys
        leading = leading_steps(recording.steps, temporaries, late)
        self.replay = Replay(recording.steps, addresses, spans, supplied, leading)
        arguments = zip(self.input_slots, paths, inputs, strict=True)
        found = {slot: (path, c.node.buffer) for slot, path, c in arguments if slot is not None}
        self.lead = (
            Lead(self.replay.leading, addresses, found, recording.scalars) if leading else None
        )

    def start_early(self, arguments: Any) -> tuple[dict[int, int], int] | None:
        """Starts the lead. Returns its pointers, and `Schedule.runs` at that time."""
        self._keys_from = None
        pointers = self.lead.start(arguments, self._foresee_keys) if self.lead else None
        return None if pointers is None else (pointers, Schedule.runs)

    def _foresee_keys(self) -> None:
        self._keys_from = random_stream.next
        self._write_scalars({}, self._keys_from)

    def _write_scalars(self, bindings: dict[int, int], start: Draw) -> None:
        values = [self._scalar(scalar, bindings, start) for scalar in self.scalars]
        for block in self.blocks.values():
            write_scalars(block, values)

    def is_stale(self) -> bool:
        """Whether a tensor that it reads has been replaced, so that it can never apply again."""
        for reference, generation in self.closure:
            tensor = reference()
            if tensor is None or tensor._generation != generation:
                return True
        return False

    def _bindings(self, variables: Sequence[Variable]) -> dict[int, int]:
        pairs = zip(self.variables, variables, strict=True)
        return {id(captured): given.bound_value() for captured, given in pairs}

    def applies(self, variables: Sequence[Variable]) -> bool:
        """Whether the function's Python would take the path that it took when captured."""
        for reference, found in self.gradients_found:
            tensor, expected = reference(), found and found()
            if tensor is not None and (tensor._grad is not expected or found and expected is None):
                return False
        return not self.guards.ranges or self.guards.hold(self._bindings(variables))

    def _is_held(self, place: int) -> bool:
        """Whether anything refers to a gradient, other than this capture and its tensor."""
        reference, gradient = self.gradients_set[place]
        attached = getattr(reference(), "_grad", None) is gradient
        return sys.getrefcount(gradient) > _OWN_REFERENCES + attached

    def _spare_held_gradients(self) -> None:
        """A `.grad` kept from an earlier call, or a view of one, moves to memory of its own."""
        for place, cell in self.private_gradients:
            held = self._is_held(place)
            reference, gradient = self.gradients_set[place]
            if held or gradient._cell is not cell:
                cell.vacate()
                self.gradients_set[place] = reference, gradient._over(cell)
            elif cell.tenants and len(cell.tenants) > 1:
                cell.vacate(staying=gradient)

    def _scalar(self, scalar: Scalar, bindings: dict[int, int], start: Draw) -> int:
        origin = scalar.origin
        if not isinstance(origin, Draw):
            return origin.evaluate(bindings) if isinstance(origin, Symbol) else scalar.value
        if origin.seeding != self.first_draw.seeding:  # the function seeded the stream itself
            return scalar.value
        position = start.position + origin.position - self.first_draw.position
        return Draw(start.seeding, start.seed, position).key

    def __call__(
        self,
        inputs: Sequence[Cell],
        variables: Sequence[Variable],
        started: tuple[dict[int, int], int] | None = None,
    ) -> list[Cell]:
        """`started` is what `start_early` returned for this call."""
        written = [cell for reference in self.written if (cell := reference()) is not None]
        written += [inputs[place] for place in self.written_inputs]
        state: list[Any] = [reference() for reference in self.state]
        if pending := [cell for cell in state if cell.node is not cell.home]:
            realize(pending)
        self._spare_held_gradients()
        watched = release(written)

        moved = {
            slot: cell.node.buffer.address
            for slot, cell in zip(self.input_slots, inputs, strict=True)
            if slot is not None
        }
        results = []
        bindings = self._bindings(variables)
        for slot, dtype, shape, device, nbytes in self.outputs:
            sizes = [n.evaluate(bindings) if isinstance(n, Symbol) else n for n in shape]
            node = stored(Buffer(Device[device], nbytes), dtype, tuple(sizes), device)
            moved[slot] = node.buffer.address
            results.append(Cell(node))

        with uninterrupted():
            reseeds = self.last_draw.seeding != self.first_draw.seeding
            start = random_stream.advance(0 if reseeds else self.draw_count)
            if reseeds:
                random_stream.seed(self.last_draw.seed, self.last_draw.position)
            foreseen = self._keys_from if started else None
            if self.scalars and foreseen != start:
                self._write_scalars(self._bindings(variables), start)
            self.replay.rebind(moved)
            # Any schedule that ran since the lead started may have changed what it read.
            pointers, runs = started or ({}, -1)
            same = [self.replay.addresses[slot] for slot in pointers] == list(pointers.values())
            self.replay.run(started=same and runs == Schedule.runs and foreseen in (None, start))
            for cell in watched:
                cell.renew()
            for reference, gradient in self.gradients_set:
                if (tensor := reference()) is not None:
                    tensor._grad = gradient
        return results
