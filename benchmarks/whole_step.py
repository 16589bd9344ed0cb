"""Measures a whole training step, and prints it beside the peer's."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable

import numpy as np
import spot_check
import workloads

from minigrad import Context, Device, GlobalCounters, Tensor, TinyJit

Build = Callable[[str], Callable[..., Tensor]]  # from a type's name to a step that gives the loss
Batch = Callable[[int], list[np.ndarray]]

_ROWS = (
    ("seconds", "step, ms", 1e3),
    ("device", "on the device, ms", 1e3),
    ("memory", "peak memory, GB", 1e-9),
    ("first_step", "to the first step, s", 1),
    ("captured", "to the captured step, s", 1),
    ("first_loss", "first loss", 1),
)


@Tensor.train()
def measure(build: Build, batch: Batch, dtype: str) -> dict[str, float]:
    def prepare(seed: int) -> list[Tensor]:
        return [Tensor(array) for array in batch(seed)]

    gc.collect()
    wait = Device[Device.DEFAULT].synchronize
    wait()  # the device is opened before the clock starts, as the peer's is
    start = time.perf_counter()
    step = TinyJit(build(dtype))
    figures = {"first_loss": step(*prepare(0)).item(), "first_step": time.perf_counter() - start}
    step(*prepare(1)).item()
    figures["captured"] = time.perf_counter() - start
    figures["seconds"] = workloads.best_time(prepare, lambda inputs: step(*inputs), wait)
    inputs, replay = prepare(0), step.captures[0].replay
    kept = step(*inputs)  # noqa: F841 (the graph goes on writing it)
    times = (Device.default.measure(replay.launch) for _ in range(workloads.count("CNT", 10)))
    with workloads.timing():
        figures["device"] = min(times)
    # A captured step keeps the memory of all its intermediates, so this level is its peak.
    figures["memory"] = GlobalCounters.mem_used
    spot_check.check(step, *prepare(0))
    return figures


def report(work: str, build: Build, batch: Batch) -> bool:
    types, compared = workloads.float_types("BFLOAT16"), workloads.wants_peer()
    size, *_, length = shape = batch(0)[0].shape
    length_name = "SEQ_LEN" if len(shape) == 2 else "SIDE"
    peer = workloads.run_peer([work], types) if compared else {}
    for dtype in types:
        with Context(DEFAULT_FLOAT="FLOAT32"):
            ours = measure(build, batch, dtype)
        print(f"\n{work}: {dtype} on {Device.DEFAULT}, BS={size} {length_name}={length}")
        print(f"{'':<26}{'minigrad':>10}" + (f"{'torch':>10}{'ratio':>8}" if compared else ""))
        for key, label, unit in _ROWS:
            theirs = peer.get((work, dtype), {}).get(key)
            beside = f"{theirs * unit:>10.2f}{ours[key] / theirs:>8.2f}" if theirs else ""
            print(f"{label:<26}{ours[key] * unit:>10.2f}{beside}", flush=True)
    return not compared or len(peer) == len(set(types))
