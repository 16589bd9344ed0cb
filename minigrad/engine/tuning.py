"""BEAM=1: times a kernel's configurations on its device, and remembers the fastest on disk.

They run on made-up data in memory of their own, so a kernel that works in place harms nothing.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.codegen.program import Program
from minigrad.codegen.select import kernel_name, render
from minigrad.engine.samples import Sample
from minigrad.helpers import DEBUG
from minigrad.runtime.backend import Backend, Launch
from minigrad.runtime.cache import DiskCache
from minigrad.runtime.errors import CompileError, DeviceError
from minigrad.schedule.kernel import Kernel

_choices = DiskCache("tuning")
_MARGIN = 0.97  # a smaller gain may be noise
_HOPELESS = 1.3  # times the best so far: not worth timing again
_ROUNDS, _LAUNCHES = 4, 4
# Runs take turns among so much memory, or they would time the cache.
_ROTATED_BYTES, _MOST_SAMPLES = 128 << 20, 16


class TuningWarning(RuntimeWarning):
    """Two configurations of one kernel gave different results."""


def _loaded(backend: Backend, programs: dict[Any, Program]) -> dict[Any, Program]:
    """Without those that the compiler or the device refuses."""
    with contextlib.suppress(CompileError, DeviceError):
        backend.prepare(list(programs.values()))
        return programs
    if len(programs) == 1:
        return {}
    items = list(programs.items())
    halves = items[: len(items) // 2], items[len(items) // 2 :]
    return _loaded(backend, dict(halves[0])) | _loaded(backend, dict(halves[1]))


def _seconds(
    backend: Backend, programs: dict[Any, Program], samples: Sequence[Sample]
) -> dict[Any, float]:
    """The least time of each. They take turns, so that a change of clock speed meets them all."""
    turns = [*samples] * math.ceil(_LAUNCHES / len(samples))
    graphs = {}
    for option, program in programs.items():
        with contextlib.suppress(DeviceError):  # as when its threads need too many registers
            graph = backend.graph([Launch(program, sample.addresses) for sample in turns])
            graph.replay()
            graphs[option] = graph
    backend.synchronize()  # a fault is no refusal, and is reported
    least = dict.fromkeys(graphs, math.inf)
    for _ in range(_ROUNDS):
        for option, graph in graphs.items():
            if least[option] == math.inf or least[option] < _HOPELESS * min(least.values()):
                least[option] = min(least[option], backend.measure(graph.replay) / len(turns))
    return least


def _fastest(
    kernel: Kernel, backend: Backend, copies: int, programs: dict[Any, Program], preferred: Any
) -> Any:
    programs, samples = _loaded(backend, programs), [Sample(kernel, copies, backend)]
    more = min(_ROTATED_BYTES // samples[0].nbytes, _MOST_SAMPLES - 1)
    samples += [Sample(kernel, copies, backend) for _ in range(more)]
    seconds = _seconds(backend, programs, samples)
    if not seconds:
        return preferred  # running it will say what is wrong
    reference = preferred if preferred in seconds else max(seconds, key=seconds.__getitem__)
    usual, name, wanted = seconds[reference], programs[reference].name, None
    for chosen in sorted(
        seconds, key=lambda each: seconds[each] * (_MARGIN if each == reference else 1)
    ):
        if chosen == reference:
            break
        wanted = wanted or samples[0].results(programs[reference])
        with np.errstate(all="ignore"):
            if samples[0].agree(samples[0].results(programs[chosen]), wanted):
                break
        message = (
            f"BEAM: {name} gives other results as {chosen} than as {reference}, so it is not used"
        )
        warnings.warn(message, TuningWarning, stacklevel=1)
    if DEBUG.value >= 1:
        gain = f"{usual * 1e6:.1f} us as {reference}, {seconds[chosen] * 1e6:.1f} us as {chosen}"
        print(f"BEAM: {name} takes {gain}")
    return chosen


def render_tuned(kernel: Kernel, backend: Backend, copies: int) -> Program | None:
    name = kernel_name(kernel)
    offered: list[Any] = []  # the options, and the one preferred

    def rendered(*forced: Any) -> Any:
        def chooser(decision: str, options: Sequence[Any], preferred: Any) -> Any:
            if decision != name:
                return preferred
            offered[:] = options, preferred
            return forced[0] if forced else preferred

        return render(kernel, dataclasses.replace(backend.target, chooser=chooser), copies)

    usual = rendered()
    if not offered or len(offered[0]) == 1:
        return usual
    options, preferred = offered
    key = repr((backend.target, options, usual.grid, usual.source))
    known = _choices.get(key)
    for option in options:
        if repr(option).encode() == known:
            return rendered(option)
    programs = {option: rendered(option) for option in options}
    try:
        chosen = _fastest(kernel, backend, copies, programs, preferred)
    except MemoryError:
        return usual
    _choices.put(key, repr(chosen).encode())
    return programs[chosen]
