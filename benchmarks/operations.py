"""Times sorts, scans, convolutions and pooling, one at a time.

    PEER=torch python benchmarks/operations.py

Settings: ONLY (a pattern for the rows' names), SHRINK (divides the sizes, 1), CNT (timed calls,
10), PEER, PROFILE. Images are [batch, channels, height, width] in memory for both, so both pay for
changing that; inside a network neither does (resnet_train.py).
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import spot_check
import workloads

from minigrad import Device, Tensor, TinyJit, getenv

_CALLS = 8


class Operation(NamedTuple):
    shapes: list[tuple[int, ...]]
    dtype: str
    ours: Callable[..., Any]
    theirs: Callable[..., Any]  # is given torch.nn.functional first
    gradients: bool = False


def operations(shrink: int) -> dict[str, Operation]:
    def part(size: int) -> int:
        return max(size // shrink, 1)

    def line(method: str, argument: int, dtype: str, *shape: int) -> Operation:
        def ours(x: Any) -> Any:
            return getattr(x, method)(argument)

        return Operation([tuple(map(part, shape))], dtype, ours, lambda _, x: ours(x))

    def convolution(channels: int, side: int, stride: int = 1, groups: int = 1) -> Operation:
        options: dict[str, Any] = {"stride": stride, "padding": 1, "groups": groups}
        return Operation(
            [(part(64), channels, part(side), part(side)), (channels, channels // groups, 3, 3)],
            "bfloat16",
            lambda x, weight: x.conv2d(weight, **options),
            lambda plain, x, weight: plain.conv2d(x, weight, **options),
            gradients=True,
        )

    def pooling(method: str) -> Operation:
        return Operation(
            [(part(64), 64, part(112), part(112))],
            "bfloat16",
            lambda x: getattr(x, method)(3, 2, padding=1),
            lambda plain, x: getattr(plain, method)(x, 3, 2, padding=1),
            gradients=True,
        )

    return {
        "sort 32x128256": line("sort", 1, "float32", 32, 128256),
        "sort 4096x1000": line("sort", 1, "float32", 4096, 1000),
        "topk 50 of 32x128256": line("topk", part(50), "float32", 32, 128256),
        "cumsum 2^26": line("cumsum", 0, "float32", 1 << 26),
        "cumsum 2^26, bfloat16": line("cumsum", 0, "bfloat16", 1 << 26),
        "cumsum along 32x128256": line("cumsum", 1, "float32", 32, 128256),
        "cumsum down 8192x4096": line("cumsum", 0, "float32", 8192, 4096),
        "3x3 conv, 64 at 56": convolution(64, 56),
        "3x3 conv, 256 at 14": convolution(256, 14),
        "3x3 conv, 128 at 56, stride 2": convolution(128, 56, stride=2),
        "3x3 conv, 144 at 56, depthwise": convolution(144, 56, groups=144),
        "3x3 max pool, 64 at 112": pooling("max_pool2d"),
        "3x3 mean pool, 64 at 112": pooling("avg_pool2d"),
    }


def best(run: Callable[[], object], wait: Callable[[], None]) -> float:
    def calls(_: object) -> None:
        for _ in range(_CALLS):
            run()

    return workloads.best_time(lambda _: None, calls, wait) / _CALLS


def seconds(operation: Operation) -> float:
    inputs = [Tensor.randn(*shape, dtype=operation.dtype).realize() for shape in operation.shapes]
    if operation.gradients:
        seed = Tensor.randn(*operation.ours(*inputs).shape, dtype=operation.dtype).realize()

    def work() -> Any:
        result = operation.ours(*inputs)
        return [result, *result.gradient(*inputs, gradient=seed)] if operation.gradients else result

    step = TinyJit(work)
    step(), step()
    took = best(step, Device[Device.DEFAULT].synchronize)
    spot_check.check(step)
    return took


def peer_seconds(operation: Operation) -> float:
    import torch

    on_gpu = Device.DEFAULT.startswith("CUDA")
    kind = {"device": "cuda" if on_gpu else "cpu", "dtype": getattr(torch, operation.dtype)}
    inputs = [torch.randn(shape, **kind) for shape in operation.shapes]
    seed = (
        torch.randn_like(operation.theirs(torch.nn.functional, *inputs))
        if operation.gradients
        else None
    )

    def work() -> None:
        leaves = [each.detach().requires_grad_(operation.gradients) for each in inputs]
        result = operation.theirs(torch.nn.functional, *leaves)
        if operation.gradients:
            torch.autograd.grad(result, leaves, seed)

    work()
    if not on_gpu:
        return best(work, lambda: None)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return best(graph.replay, torch.cuda.synchronize)


def main() -> bool:
    compared = workloads.wants_peer()
    print(f"On {Device.DEFAULT}, in us. Convolutions and pooling are both passes, at batch 64.")
    print(f"{'':<32}{'minigrad':>10}" + f"{'torch':>10}{'ratio':>8}" * compared)
    for name, operation in operations(workloads.count("SHRINK", 1)).items():
        if re.search(getenv("ONLY", ""), name):
            ours, theirs = seconds(operation), peer_seconds(operation) if compared else np.nan
            beside = f"{theirs * 1e6:>10.0f}{ours / theirs:>8.2f}" * compared
            print(f"{name:<32}{ours * 1e6:>10.0f}{beside}", flush=True)
    return True


if __name__ == "__main__":
    workloads.run_main(main)
