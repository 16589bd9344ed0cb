"""Times a product with a quantized weight, by row count and kernel, beside the same in floats.

    PEER=torch python benchmarks/quantized_linear.py

Settings: QUANT (int4; as in the Llama benchmark), SIZE (4096), ROWS (1,16,128,2048), KERNELS
(default; also vector, fused, dequantize), COPIES (16 weights taken in turn, so that each misses the
cache), PASSES (over them in one call; 8 on a GPU), CNT (timed runs, 10), DEFAULT_FLOAT (HALF on a
GPU), PEER (torch: its own float product).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import spot_check
import workloads

from minigrad import Context, Device, Tensor, TinyJit, getenv
from minigrad.formats.gguf_blocks import BLOCKS, Block, from_blocks
from minigrad.formats.lazy_array import LazyArray
from minigrad.formats.packed_array import parts_of
from minigrad.helpers import SettingError
from minigrad.quant import RoundingConfig, compute_error
from minigrad.quant.api import to_config
from minigrad.quant.layers import Config

_CALLS = 8


def passes() -> int:
    """On a GPU one pass over the weights can be shorter than a call takes the host."""
    return workloads.count("PASSES", 8 if Device.DEFAULT.startswith("CUDA") else 1)


class ActOrder(RoundingConfig):
    """The layout of a GPTQ checkpoint with act-order, without the wait for calibration."""

    def quantize(self, weight: Tensor, name: str = "") -> Tensor:
        plain = super().quantize(weight)
        order = np.random.default_rng(list(name.encode())).permutation(weight.shape[1])
        parts = {**parts_of(plain.realize()), "order": Tensor(order, weight.device, "int32")}
        return Tensor._packed(plain.dtype.changed(act_order=True), weight.shape, parts)


@dataclass
class RandomBlocks(Config):
    """The layout of a GGUF file. The bytes are small, so that every scale among them is too."""

    block: Block

    def quantize(self, weight: Tensor, name: str = "") -> Tensor:
        if weight.shape[1] % self.block.weights:
            raise SettingError(f"QUANT: {self.block.name} blocks do not divide {weight!r}")
        shape = (weight.shape[0], weight.shape[1] // self.block.weights * self.block.nbytes)
        row = np.random.default_rng(0).integers(0, 4, shape[1], np.uint8)
        raw = LazyArray(row.dtype, shape, lambda: np.broadcast_to(row, shape))
        return from_blocks(self.block, raw).tensor(weight.dtype, weight.device)


def config(spec: str) -> Config:
    blocks = {block.name: block for block in BLOCKS.values()}
    if spec.upper() in blocks:
        return RandomBlocks(blocks[spec.upper()])
    try:
        return ActOrder(4, 128) if spec.upper() == "ACT_ORDER" else to_config(spec)
    except ValueError as error:
        raise SettingError(f"QUANT: {error}") from None


def seconds(weights: list[Tensor], first: Tensor) -> float:
    """For one product. Each waits for the one before, as a model's layers do."""

    def chain() -> None:
        for _ in range(passes()):
            x = first
            for weight in weights:
                x = (x @ weight.T).realize()

    step = TinyJit(chain)
    step(), step()
    took = best(step, Device[first.device].synchronize) / len(weights)
    spot_check.check(step)
    return took


def best(run: Callable[[], object], wait: Callable[[], None]) -> float:
    """For one pass."""

    def calls(_: object) -> None:
        for _ in range(_CALLS):
            run()

    return workloads.best_time(lambda _: None, calls, wait) / (_CALLS * passes())


def peer_seconds(rows: int, size: int, copies: int, dtype: str) -> float:
    import torch

    on_gpu = Device.DEFAULT.startswith("CUDA")
    kind = {"device": "cuda" if on_gpu else "cpu", "dtype": getattr(torch, dtype)}
    weights = [torch.randn(size, size, **kind) / size**0.5 for _ in range(copies)]
    first = torch.randn(rows, size, **kind)

    def chain() -> None:
        for _ in range(passes()):
            x = first
            for weight in weights:
                x = x @ weight.T

    chain()
    if not on_gpu:
        return best(chain, lambda: None) / copies
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        chain()
    return best(graph.replay, torch.cuda.synchronize) / copies


def main() -> bool:
    dtype = workloads.float_types("HALF" if Device.DEFAULT.startswith("CUDA") else "FLOAT32")[0]
    size, copies = workloads.count("SIZE", 4096), workloads.count("COPIES", 16)
    method = config(getenv("QUANT", "int4"))
    counts = getenv("ROWS", "1,16,128,2048").split(",")
    if not all(word.strip().isdecimal() and int(word) for word in counts):
        raise SettingError(f"ROWS={','.join(counts)}: expected whole numbers of at least 1")
    floats = [(Tensor.randn(size, size, dtype=dtype) / size**0.5).realize() for _ in range(copies)]
    packed = [method.quantize(weight, str(i)).realize() for i, weight in enumerate(floats)]
    print(f"{size}x{size}, {packed[0].dtype} on {Device.DEFAULT}")
    for rows in map(int, counts):
        x = Tensor.randn(rows, size, dtype=dtype).realize()
        others = {dtype: seconds(floats, x)}
        if workloads.wants_peer():
            others["PyTorch"] = peer_seconds(rows, size, copies, dtype)
        expected = (x @ packed[0].dequantize().contiguous().T).realize()
        for kernel in getenv("KERNELS", "default").split(","):
            with Context(QUANT_KERNEL="" if kernel == "default" else kernel):
                ours, agreement = seconds(packed, x), compute_error(expected, x @ packed[0].T)
            beside = [
                f"{name} {t * 1e6:.1f} us: {t / ours:.2f} times" for name, t in others.items()
            ]
            line = f"M={rows:<5} {kernel:10} {ours * 1e6:7.1f} us, {agreement:.0f} dB"
            print("; ".join([line, *beside]), flush=True)
    return True


if __name__ == "__main__":
    workloads.run_main(main)
