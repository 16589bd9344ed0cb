"""How fast a device can go, measured with minigrad's own copy and dot."""

from __future__ import annotations

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator, Sequence

from minigrad.dtype import DType, dtypes
from minigrad.engine import execute
from minigrad.engine.cell import Cell, recorded_by
from minigrad.engine.realize import Schedule
from minigrad.helpers import ALLOW_TF32, THREADS, Context, GlobalCounters
from minigrad.ir.node import iota
from minigrad.ir.ops import Op
from minigrad.runtime.buffer import Buffer
from minigrad.runtime.cache import DiskCache
from minigrad.runtime.devices import Device

# Sizes are tried in turn, until one takes long enough that the next would be slow. A GPU skips
# the middle one, which would only cost it another compilation.
_COPY_ELEMENTS = (1 << 18, 1 << 25, 1 << 27)
_DOT_SIDES = (128, 1024, 4096)
_LONG_ENOUGH = 3e-3
_RUNS = 5
_COUNTERS = ("global_ops", "global_mem", "kernel_count")

_cache = DiskCache("roofline")
_known: dict[tuple[object, ...], float] = {}


@contextlib.contextmanager
def _unnoticed() -> Iterator[None]:
    """Measuring happens in the middle of the user's work, and must leave no trace in it."""
    observers, peak = execute.observers[:], Buffer.peak
    counters = {name: getattr(GlobalCounters, name) for name in _COUNTERS}
    execute.observers.clear()
    try:
        with recorded_by(None), Context(DEBUG=0, FUSE=1):
            yield
    finally:
        execute.observers[:], Buffer.peak = observers, peak
        for name, value in counters.items():
            setattr(GlobalCounters, name, value)


def _varied(size: int, dtype: DType, device: str) -> Cell:
    """Stored values that differ, since a GPU multiplies zeros at a higher clock rate."""
    whole = iota(size, device).apply(Op.MOD, 251) - 125
    cell = Cell((whole.cast(dtypes.float32) * 0.0137).cast(dtype))
    Schedule([cell]).run()
    return cell


def _least_seconds(result: Cell) -> float:
    schedule = Schedule([result])
    addresses, held = schedule.bind()
    measure, least = Device[result.node.device].measure, float("inf")
    for run in range(_RUNS):
        least = min(least, measure(lambda: execute.run_steps(schedule, addresses)))
        if run and least > 100 * _LONG_ENOUGH:  # the first run also pays for fresh pages
            break
    del held
    return max(least, 1e-9)


def _rate(
    what: str, device: str, sizes: Sequence[int], work: Callable[[int], tuple[Cell, int]]
) -> float:
    """Work a second at the largest size that is quick and fits, kept on disk for the day."""
    key = (what, device, Device[device].target, THREADS.value)
    if key not in _known:
        name = repr((*key, os.uname().nodename, datetime.date.today()))
        rate = float(_cache.get(name) or 0)
        if not rate:
            with _unnoticed(), contextlib.suppress(MemoryError):
                for size in sizes[:: 2 if Device[device].target.kind == "cuda" else 1]:
                    result, amount = work(size)
                    seconds = _least_seconds(result)
                    rate = amount / seconds
                    if seconds > _LONG_ENOUGH:
                        break
                _cache.put(name, repr(rate).encode())
        _known[key] = rate
    return _known[key]


def bandwidth(device: str) -> float:
    """Bytes read and written a second. 0 if there was no memory left to measure with."""

    def copy(size: int) -> tuple[Cell, int]:
        source = _varied(size, dtypes.float32, device).node
        return Cell(source.mark(Op.CONTIGUOUS)), 2 * source.nbytes

    def update(size: int) -> tuple[Cell, int]:
        """Faster on a CPU, which reads whatever it is about to write."""
        cell = _varied(size, dtypes.float32, device)
        cell.assign(-cell.node)
        return cell, 2 * cell.node.nbytes

    return max(_rate(work.__name__, device, _COPY_ELEMENTS, work) for work in (copy, update))


def precision(device: str, dtype: DType) -> str:
    rounded = ALLOW_TF32 and dtype is dtypes.float32 and Device[device].target.kind == "cuda"
    return "tf32" if rounded else dtype.name


def dot_rate(device: str, dtype: DType) -> float:
    """Operations a second in a large square dot."""

    def dot(side: int) -> tuple[Cell, int]:
        cells = [_varied(side * side, dtype, device) for _ in range(2)]
        left, right = (cell.node.reshape((side, side)) for cell in cells)
        return Cell(left.matmul(right.swap())), 2 * side**3

    return _rate(precision(device, dtype), device, _DOT_SIDES, dot)
