"""A plan: the steps of a graph with a slot for every buffer, cached by the graph's structure."""

from __future__ import annotations

import contextlib
import gc
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from minigrad.codegen.program import ALIGNMENT, Program
from minigrad.codegen.select import kernel_name, render
from minigrad.engine import stored_plans
from minigrad.engine.clock import spent_on
from minigrad.engine.execute import Step, observers
from minigrad.engine.tuning import render_tuned
from minigrad.helpers import ALLOW_TF32, BEAM, CHECK_KERNELS, CHECK_NAN, FUSE, QUANT_KERNEL
from minigrad.ir.node import Node
from minigrad.ir.ops import Op
from minigrad.runtime.devices import Device
from minigrad.schedule.kernel import Kernel
from minigrad.schedule.memory import pack
from minigrad.schedule.order import Task
from minigrad.schedule.outline import Outline
from minigrad.schedule.passes import schedule

T = TypeVar("T")
_STORED_FROM = 1500  # nodes


class RecentCache(Generic[T]):
    """Keeps the values used most recently, up to a total weight."""

    def __init__(self, capacity: int) -> None:
        self.room = capacity
        self.entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()

    def find(self, key: Hashable) -> T | None:
        if (entry := self.entries.pop(key, None)) is None:
            return None
        self.entries[key] = entry
        return entry[0]

    def get(self, key: Hashable, make: Callable[[], T], weight: int = 1) -> T:
        if (value := self.find(key)) is None:
            value = make()
            self.room -= weight
            while self.room < 0 and self.entries:
                self.room += self.entries.popitem(last=False)[1][1]
            self.entries[key] = value, weight
        return value


@dataclass(eq=False)
class Plan:
    steps: list[Step]
    temporaries: list[tuple[str, int]]  # the device and bytes of each slot after the caller's
    places: list[tuple[str, int]]  # and its offset in that device's arena
    arenas: dict[str, int]
    overwrites: bool
    _prepared: bool = False

    def prepare(self) -> None:
        if not self._prepared:
            programs = defaultdict(list)
            for step in self.steps:
                if step.program:
                    programs[step.device].append(step.program)
            with spent_on("compiling"):
                for device, wanted in programs.items():
                    Device[device].prepare(list(dict.fromkeys(wanted)))
            self._prepared = True


def place_temporaries(
    steps: Sequence[Step], temporaries: dict[int, tuple[str, int]]
) -> tuple[dict[int, tuple[str, int]], dict[str, int]]:
    """The device and offset of each temporary slot, and the size of each device's arena."""
    places, arenas = {}, {}
    for device in dict.fromkeys(device for device, _ in temporaries.values()):
        sizes = {slot: size for slot, (where, size) in temporaries.items() if where == device}
        offsets, arenas[device] = pack([step.slots for step in steps], sizes, ALIGNMENT)
        places.update({slot: (device, offset) for slot, offset in offsets.items()})
    return places, arenas


_kernels: RecentCache[tuple[str, Program | None, int, int]] = RecentCache(8192)
_plans: RecentCache[Plan] = RecentCache(400_000)  # nodes


def _settings(device: str) -> tuple[Any, ...]:
    backend = Device[device]
    return backend, backend.target, ALLOW_TF32.value, FUSE.value, QUANT_KERNEL.value, BEAM.value


def _generate(kernel: Kernel, copies: int) -> tuple[str, Program | None, int, int]:
    with spent_on("compiling"):
        backend = Device[kernel.device]
        if BEAM.value > 0 and not backend.target.chooser:
            program = render_tuned(kernel, backend, copies)
        else:
            program = render(kernel, backend.target, copies)
    name = program.name if program else kernel_name(kernel)
    return name, program, copies * kernel.operations(), copies * kernel.nbytes()


def _step(batch: list[Task], slots: dict[Any, int]) -> Step:
    kernel = batch[0].kernel
    key = (kernel.structure(), len(batch), _settings(kernel.device))
    name, program, operations, nbytes = _kernels.get(key, lambda: _generate(kernel, len(batch)))
    written = [slots[node] for task in batch for node in task.kernel.outputs]
    read = [slots[node] for task in batch for node in task.reads]
    kernels = tuple(task.kernel for task in batch)
    return Step(
        name, kernel.device, program, kernels, (*written, *read), len(written), operations, nbytes
    )


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Planning makes objects that all stay alive, which the collector would keep scanning."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _disk_key(outline: Outline, settings: tuple[Any, ...]) -> str | None:
    """None where the disk would not help, or where someone will look inside the kernels."""
    if len(outline.entries) < _STORED_FROM or Node.labeller or observers:
        return None
    if any(entry[0] is Op.CALL or entry[-1] is not None for entry in outline.entries):
        return None
    return repr((outline, [each[1:] for each in settings]))


@collector_paused()
def _build(outline: Outline, settings: tuple[Any, ...]) -> Plan:
    key = _disk_key(outline, settings)
    if key and (found := stored_plans.fetch(key)):
        steps, temporaries = found
    else:
        scheduled = schedule(outline, lambda device: Device[device].target)
        steps = [_step(batch, scheduled.slots) for batch in scheduled.batches]
        temporaries = {slot: (n.device, n.nbytes) for slot, n in scheduled.temporaries.items()}
        if key:
            stored_plans.store(key, steps, temporaries)
    places, arenas = place_temporaries(steps, temporaries)
    overwrites = any(home is not None for _, home in outline.outputs)
    ordered = [places[slot] for slot in temporaries]
    return Plan(steps, list(temporaries.values()), ordered, arenas, overwrites)


def _key(outline: Outline) -> tuple[Any, ...]:
    devices = dict.fromkeys(entry[5] for entry in outline.entries)
    # With labels on, kernels also say why they store their results.
    watched = Node.labeller is None, bool(observers), bool(CHECK_KERNELS or CHECK_NAN)
    return outline, tuple(map(_settings, devices)), watched


def known_plan(outline: Outline) -> Plan | None:
    return _plans.find(_key(outline))


def plan_for(outline: Outline) -> Plan:
    key = _key(outline)
    return _plans.get(key, lambda: _build(outline, key[1]), len(outline.entries) + 100)
