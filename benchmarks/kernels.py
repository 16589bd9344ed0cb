"""Times dots and attention on a GPU, at shapes drawn from published models.

    PEER=torch python benchmarks/kernels.py [dots] [attention] [int4]

Settings: SEED (0, which draws the shapes), DOTS (40 of them), CNT (timed runs, 7), DEFAULT_FLOAT
(BFLOAT16), PEER (torch: cuBLAS, and the faster of cuDNN's attention and FlashAttention). Both sides
replay a CUDA graph in turn, over enough copies of the operands to miss the cache.
"""

from __future__ import annotations

import random
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import spot_check
import workloads

from minigrad import Device, Tensor, TinyJit, getenv
from minigrad.helpers import SettingError, ceil_div, flatten
from minigrad.quant import Int4WeightOnlyConfig

# Width, inner width, heads, key heads, head size, vocabulary, and whether it is causal.
MODELS = {
    "MiniLM": (384, 1536, 12, 12, 32, 30528, False),
    "BERT-base": (768, 3072, 12, 12, 64, 30528, False),
    "BERT-large": (1024, 4096, 16, 16, 64, 30528, False),
    "SmolLM2-135M": (576, 1536, 9, 3, 64, 49152, True),
    "GPT-2-XL": (1600, 6400, 25, 25, 64, 50304, True),
    "Qwen2-0.5B": (896, 4864, 14, 2, 64, 151936, True),
    "Llama-3.2-1B": (2048, 8192, 32, 8, 64, 128256, True),
    "Phi-2": (2560, 10240, 32, 32, 80, 51200, True),
    "Phi-3-mini": (3072, 8192, 32, 32, 96, 32064, True),
    "Qwen2-7B": (3584, 18944, 28, 4, 128, 152064, True),
    "Llama-2-7B": (4096, 11008, 32, 32, 128, 32000, True),
    "Llama-3-8B": (4096, 14336, 32, 8, 128, 128256, True),
    "Llama-2-13B": (5120, 13824, 40, 40, 128, 32000, True),
    "Gemma-2-2B": (2304, 9216, 8, 4, 256, 256000, True),
}
_UNCACHED_BYTES, _MOST_COPIES, _LEAST_CALLS = 150_000_000, 16, 4


class Work(NamedTuple):
    name: str
    shapes: list[tuple[int, ...]]
    ours: Callable[..., Sequence[Tensor]]
    peers: list[Callable[..., Any]]  # the fastest counts
    quantized: bool = False


def dot_shapes(seed: int, count: int) -> list[tuple[int, int, int, str]]:
    """M, K, N and the layout: of a layer's product, or of either of its gradients."""
    draw, found = random.Random(seed), []
    while len(found) < count:
        width, inner, heads, key_heads, head, words, _ = draw.choice(list(MODELS.values()))
        outputs = (heads * head, (heads + 2 * key_heads) * head, inner, inner, words)
        depth, columns = draw.choice([*((width, each) for each in outputs), *[(inner, width)] * 2])
        unit = draw.choice((4, 64, 512))
        rows = ceil_div(int(2 ** draw.uniform(6, 14)), unit) * unit
        layout = draw.choice(("nt", "nt", "nt", "nn", "tn") if rows >= 512 else ("nt",))
        sizes = {"nt": (rows, depth, columns), "nn": (rows, columns, depth)}
        if rows * depth * columns < 6e11:
            found.append((*sizes.get(layout, (columns, rows, depth)), layout))
    return found


def dot(rows: int, depth: int, columns: int, layout: str) -> Work:
    def product(x: Any, weight: Any) -> list[Any]:
        return [(x.T if layout[0] == "t" else x) @ (weight.T if layout[1] == "t" else weight)]

    shapes = [(rows, depth), (depth, columns)]
    stored = [each[:: -1 if how == "t" else 1] for each, how in zip(shapes, layout, strict=True)]
    return Work(f"{rows}x{depth}x{columns} {layout}", stored, product, [product])


def attention_shapes(seed: int) -> list[tuple[int, int, int, int, int, bool]]:
    """One for each model: batch, length, heads, key heads, head size, and whether it is causal."""
    draw, found = random.Random(seed), []
    for _, _, heads, key_heads, head, _, causal in MODELS.values():
        length = draw.choice((1024, 1500, 2048, 4096, 8192) if causal else (197, 384, 512))
        found.append(
            (max(draw.choice((8192, 16384)) // length, 1), length, heads, key_heads, head, causal)
        )
    return found


def attention(shape: tuple[int, int, int, int, int, bool], both: bool) -> Work:
    batch, length, heads, key_heads, head, causal = shape

    def ours(*inputs: Tensor) -> list[Tensor]:
        query, key, value = (each.transpose(1, 2) for each in inputs[:3])
        mixed = query.scaled_dot_product_attention(key, value, is_causal=causal, enable_gqa=True)
        mixed = mixed.transpose(1, 2).contiguous()
        return [mixed, *(mixed.gradient(*inputs[:3], gradient=inputs[3]) if both else ())]

    def peer(backend: str) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            import torch
            from torch.nn.attention import SDPBackend, sdpa_kernel

            leaves = [each.detach().requires_grad_(both) for each in inputs[:3]]
            with sdpa_kernel(getattr(SDPBackend, backend)):
                mixed = torch.nn.functional.scaled_dot_product_attention(
                    *(each.transpose(1, 2) for each in leaves), is_causal=causal, enable_gqa=True
                ).transpose(1, 2)
            return torch.autograd.grad(mixed, leaves, inputs[3]) if both else mixed

        return run

    shapes = [(batch, length, count, head) for count in (heads, key_heads, key_heads, heads)]
    name = f"{batch}x{heads}/{key_heads}x{length}x{head}{' causal' * causal}"
    return Work(
        name, shapes[: 3 + both], ours, [*map(peer, ("CUDNN_ATTENTION", "FLASH_ATTENTION"))]
    )


def peer_timer(run: Callable[..., Any], copies: list[list[Any]]) -> Callable[[], float] | None:
    """None if PyTorch does not have that kernel for the shape."""
    import torch

    try:
        run(*copies[0])
    except RuntimeError:
        return None
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for inputs in copies:
            run(*inputs)

    def seconds() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(250_000)  # as in `Backend.measure`, so that the launch is not timed
        start.record(), graph.replay(), end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return seconds


def copy_of(tensor: Tensor) -> Tensor:
    """By the driver, so that no kernel is compiled for each shape."""
    address = tensor._cell.node.buffer.address
    return Tensor.from_blob(address, tensor.shape, dtype=tensor.dtype)


def measure(work: Work, first: list[Tensor]) -> list[float]:
    """Our seconds, and the peer's if it is wanted."""
    count = min(ceil_div(_UNCACHED_BYTES, sum(each.nbytes() for each in first)), _MOST_COPIES)
    floats = [first, *(list(map(copy_of, first)) for _ in range(count - 1))]
    floats *= ceil_div(_LEAST_CALLS, count)
    copies = floats
    if work.quantized:
        packed = Int4WeightOnlyConfig().quantize
        copies = [[x, packed(weight).realize()] for x, weight in floats * 2]

    @TinyJit
    def step() -> None:
        for inputs in copies:
            Tensor.realize(*work.ours(*inputs))

    step(), step()
    timers = [lambda: Device.default.measure(step) / len(copies)]
    if workloads.wants_peer():
        import torch

        shared = [list(map(torch.from_dlpack, inputs)) for inputs in floats]
        found = filter(None, (peer_timer(run, shared) for run in work.peers))
        timers += [lambda timer=timer: timer() / len(floats) for timer in found]
    with workloads.timing():
        runs = [[timer() for timer in timers] for _ in range(workloads.count("CNT", 7))]
    spot_check.check(step)
    ours, *theirs = map(statistics.median, zip(*runs, strict=True))
    return [ours, min(theirs)] if theirs else [ours]


def report(title: str, works: list[Work], dtype: str) -> None:
    print(f"\n{title:<36}{'us':>9}" + f"{'torch':>9}{'ratio':>7}" * workloads.wants_peer())
    inputs = [[Tensor.randn(*shape, dtype=dtype) for shape in work.shapes] for work in works]
    Tensor.realize(*flatten(inputs))
    # Running them all once compiles them side by side.
    Tensor.realize(*flatten(work.ours(*own) for work, own in zip(works, inputs, strict=True)))
    ratios = []
    for work, first in zip(works, inputs, strict=True):
        ours, *peer = measure(work, first)
        ratios += [ours / theirs for theirs in peer]
        beside = "".join(f"{theirs * 1e6:>9.1f}{ours / theirs:>7.2f}" for theirs in peer)
        print(f"{work.name:<36}{ours * 1e6:>9.1f}{beside}", flush=True)
    if ratios:
        print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")


def main() -> bool:
    if not Device.DEFAULT.startswith("CUDA"):
        raise SettingError("this benchmark needs a GPU; benchmarks/cpu.py times the CPU")
    seed, dtype = getenv("SEED", 0), workloads.float_types("BFLOAT16")[0]
    tables = {
        "dots": {
            "dot, MxKxN": [dot(*each) for each in dot_shapes(seed, workloads.count("DOTS", 40))]
        },
        "attention": {
            title: [attention(each, both) for each in attention_shapes(seed)]
            for both, title in ((False, "attention, forward"), (True, "attention, both passes"))
        },
        "int4": {
            "int4, beside 16 bits": [
                dot(rows, 4096, 14336, "nt")._replace(quantized=True)
                for rows in (1, 8, 32, 128, 256, 2048)
            ]
        },
    }
    for name in set(sys.argv[1:]) - set(tables):
        raise SettingError(f"{name!r} is not one of {', '.join(tables)}")
    for name in sys.argv[1:] or tables:
        for title, works in tables[name].items():
            report(title, works, dtype)
    return True


if __name__ == "__main__":
    workloads.run_main(main)
