"""Turns lazy cells into stored ones."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from minigrad.engine.cell import Cell, active, holder, lazy_readers, lock, recorded_by, stored_cells
from minigrad.engine.clock import spent_on
from minigrad.engine.execute import Step, run_steps, scalar_addresses
from minigrad.engine.findings import raise_finding
from minigrad.engine.history import detached
from minigrad.ir.extents import at_capacity, has_extents
from minigrad.ir.node import Node, needed_sources, toposort
from minigrad.ir.ops import ELEMENTWISE, MARKERS, VIEWS, Op
from minigrad.ir.shape import capacity
from minigrad.runtime.buffer import Buffer
from minigrad.runtime.devices import Device
from minigrad.schedule.outline import outline

_PASSING = ELEMENTWISE | VIEWS | MARKERS - {Op.CONTIGUOUS}
_REHEARSED_BYTES = 1 << 17  # results up to this size are zeros in a rehearsal


def _gather(wanted: list[Cell]) -> tuple[list[Cell], list[Node]]:
    """Every cell that is stored along with `wanted`, and all that they depend on, sources first.

    A live cell met on the way is kept, so that later work does not compute it again, unless only a
    broadcast makes it large. One with a pending assign is written in place, which in turn brings in
    every lazy reader of its old value.
    """
    cells = dict.fromkeys(wanted)
    order: list[Node] = []
    extent: dict[Node, int] = {}  # the most elements of real data behind a node
    while wanted:
        met = []
        for node in toposort([c.node for c in wanted], lambda n: _unseen_sources(n, extent)):
            if node in extent:
                continue
            order.append(node)
            if node.buffer is None and node.op in _PASSING:
                extent[node] = max([extent[source] for source in needed_sources(node)])
            else:
                extent[node] = 0 if node.op is Op.CONSTANT else capacity(node.size)
            if node.cell and node.buffer is None and (cell := holder(node)) and cell not in cells:
                dense = node.op is not Op.IOTA and capacity(node.size) <= extent[node]
                if cell.home is not None or dense:
                    met.append(cell)
        cells.update(dict.fromkeys(met))
        overwritten = [cell.home for cell in wanted + met if cell.home is not None]
        readers = lazy_readers(overwritten, past=active.recording and active.recording.token)
        wanted = [cell for cell in readers if cell not in cells]
        cells.update(dict.fromkeys(wanted))
    order += [cell.home for cell in cells if cell.home is not None and cell.home not in extent]
    return list(cells), order


def _unseen_sources(node: Node, seen: dict[Node, int]) -> Any:
    return () if node in seen else needed_sources(node)


class Schedule(list[Step]):
    """The steps that compute some cells, bound to buffers. It can be run any number of times."""

    def __init__(self, wanted: list[Cell]) -> None:
        # The compiler is imported when first needed.
        from minigrad.engine.plan import collector_paused, known_plan, plan_for
        from minigrad.engine.varying import with_variables

        with spent_on("scheduling"):
            self.cells, order = _gather(wanted)
            outputs: Any = [(cell.node, cell.home) for cell in self.cells]
            if has_extents(order):
                with collector_paused():
                    order, outputs = at_capacity(order, outputs)
            graph = outline(order, outputs)
            if active.recording:
                active.recording.before_schedule(graph[0], [node.arg for node in graph[2]])
            plan = known_plan(graph[0])
            if not plan:
                capturing = active.recording and active.recording.capturing
                graph = with_variables(graph, numbers=not capturing) or graph
            self.outline, stored, variables = graph
            self.plan = plan or plan_for(self.outline)
        self.asked = len(wanted)  # the outline's other outputs are stored for having a name
        super().__init__(self.plan.steps)
        self.inputs: list[Buffer] = [node.buffer for node in stored]
        self.scalars = [(node.device, node.arg) for node in variables]
        self.fresh: list[Buffer] = []
        self.results = []
        self.stored = [weakref.ref(cell) for cell in self.cells]
        self.recording = active.recording
        self.ahead = False  # it has run before being asked to, because other work needed it
        for node, home in outputs:
            if home is None:
                self.fresh.append(Buffer(Device[node.device], node.nbytes))
            self.results.append(self.fresh[-1] if home is None else home.buffer)

    def commit(self) -> None:
        for cell, buffer in zip(self.cells, self.results, strict=True):
            cell.settle(buffer)
        self.cells, self.results = [], []

    def bind(self) -> tuple[list[int], list[Buffer]]:
        """Each slot's address, and the buffers that a run must hold. All that can fail is here, so
        that a failure leaves every cell as it was."""
        self.plan.prepare()
        addresses = [buffer.address for buffer in self.inputs]
        blocks, places = scalar_addresses([(name, each.value) for name, each in self.scalars])
        addresses += places + [buffer.address for buffer in self.fresh]
        arenas = {name: Buffer(Device[name], size) for name, size in self.plan.arenas.items()}
        addresses += [arenas[device].address + offset for device, offset in self.plan.places]
        return addresses, [*blocks, *arenas.values()]

    def _rehearse(self) -> None:
        for step in self:
            if step.program:
                Device[step.device].start_compiling(step.program)
        for buffer in self.fresh:
            if 0 < buffer.nbytes <= _REHEARSED_BYTES:
                buffer.backend.write(buffer.address, np.zeros(buffer.nbytes, np.uint8))
        self.commit()

    def run(self) -> None:
        if active.rehearsing:
            return self._rehearse()
        addresses, held = self.bind()
        with uninterrupted() if self.plan.overwrites else contextlib.nullcontext():
            run_steps(self, addresses)
            self.commit()
        del held
        if active.recording:
            active.recording.record(self)


class uninterrupted:
    """Holds Ctrl-C back, since stopping halfway through in-place updates would corrupt them.

    Every replay passes here, and `signal`'s wrappers cost several times as much as `_signal`.
    """

    def __enter__(self) -> None:
        self.caught: list[Any] = []
        self.previous = _signal.getsignal(_signal.SIGINT)
        try:
            if callable(self.previous):
                _signal.signal(_signal.SIGINT, lambda *details: self.caught.append(details))
                return
        except ValueError:  # this is not the main thread, which alone is interrupted
            pass
        self.previous = None

    def __exit__(self, kind: object, *rest: object) -> None:
        if self.previous:
            _signal.signal(_signal.SIGINT, self.previous)
        if self.caught and kind is None:
            self.previous(*self.caught[0])


# Schedules handed out and not yet run. Their cells count as stored, so any other work runs them.
_owed: list[Schedule] = []


def run_owed() -> None:
    while _owed:
        schedule = _owed[0]
        with uninterrupted(), recorded_by(schedule.recording):
            schedule.run()
            schedule.ahead, schedule.recording = True, None
            del _owed[0]


_promised: list[Cell] = []


def promised() -> list[Cell]:
    """Cells that the next schedule stores whether it needs them or not: those of collectives."""
    return active.recording.promised if active.recording else _promised


_side_effects: weakref.WeakSet[Cell] = weakref.WeakSet()


def store_soon(cells: Iterable[Cell]) -> None:
    """Has the next schedule store these too. Nothing may ever ask for them, and until then their
    pending assigns would pile up, holding the inputs of every step."""
    if not active.recording:  # which runs what is pending when the call ends
        with lock:
            _side_effects.update(cells)


def _unrealized(cells: Iterable[Cell]) -> list[Cell]:
    if not (pending := [cell for cell in (*promised(), *cells) if cell.node is not cell.home]):
        return pending
    stored = (part for cell in pending for part in stored_cells(cell))
    return list(dict.fromkeys(cell for cell in stored if not cell.realized))


def settle_pending() -> None:
    """Does now what the next schedule would do unasked."""
    realize(list(_side_effects))


def is_settled(cells: list[Cell]) -> bool:
    """Whether `realize` would have nothing to do, outside a recording. It is quicker to ask."""
    for cell in cells:
        if cell.node is not cell.home:
            return False
    return not (_owed or _promised)


def realize(cells: Iterable[Cell]) -> None:
    with lock:
        run_owed()
        if wanted := _unrealized(cells):
            if _side_effects and not active.recording:
                wanted = _unrealized(wanted + sorted(_side_effects, key=lambda c: c.node.serial))
                _side_effects.clear()
            Schedule(wanted).run()
            promised().clear()
            detached.sweep()
        raise_finding()


def release(cells: list[Cell]) -> list[Cell]:
    """Computes whatever still needs the memory of `cells`. Returns those to `renew` once it has
    been overwritten."""
    realize([cell for cell in cells if cell.node is not cell.home])
    watched = [cell for cell in cells if cell.node.users]
    if watched:
        realize(lazy_readers([cell.node for cell in watched]))
    return watched


def create_schedule(cells: Iterable[Cell]) -> Schedule:
    with lock:
        schedule = Schedule(_unrealized(cells))
        schedule.bind()
        # Or a later assign to one, inside TinyJit, could be run by a schedule that is not recorded.
        _side_effects.difference_update(schedule.cells)
        schedule.commit()
        promised().clear()
        _owed.append(schedule)
        return schedule


def run_schedule(schedule: Schedule, var_vals: Any = None, do_update_stats: bool = True) -> None:
    """Runs what `Tensor.schedule` returned. Variables keep the values that they were bound to."""
    if not isinstance(schedule, Schedule):
        kind = type(schedule).__name__
        raise TypeError(f"run_schedule: expected a whole schedule from Tensor.schedule, got {kind}")
    with lock:
        run_owed()
        if not schedule.ahead:
            stored = [cell for reference in schedule.stored if (cell := reference())]
            watched = release(stored)
            with uninterrupted():
                schedule.run()
                for cell in watched:
                    cell.renew()
        schedule.ahead = False
        raise_finding()


def run_linear(linear: Schedule, var_vals: Any = None, *, update_stats: bool = True) -> None:
    """`run_schedule`, as tinygrad now names it."""
    run_schedule(linear)
