"""Times both passes of one layer of experts, with its router. The sizes are Qwen3-30B-A3B's.

    PEER=torch python benchmarks/experts.py

Settings: TOKENS (8192), EXPERTS (128), CHOSEN (for each token, 8), SIZE (of a token, 2048), WIDTH
(of an expert, 768), CNT (timed runs, 10), DEFAULT_FLOAT (BFLOAT16), PEER.
benchmarks/llama.py times the whole model's decoding, with MODEL=Qwen3-30B-A3B.
"""

from __future__ import annotations

import sys
from pathlib import Path

import spot_check
import workloads

from extra.models.experts import Mixture
from extra.models.llama import LlamaConfig
from minigrad import Context, Device, GlobalCounters, Tensor, TinyJit, nn


def build(dtype: str) -> tuple[TinyJit, list[Tensor]]:
    """A step that gives the result and every gradient, and its arguments."""
    tokens, experts, chosen, size, width = workloads.expert_sizes()
    sizes = {"hidden_size": size, "num_experts": experts, "num_experts_per_tok": chosen}
    config = LlamaConfig.from_dict({"model_type": "qwen3_moe", "head_dim": 128, **sizes})
    with Context(DEFAULT_FLOAT=dtype):
        layer = Mixture(config, width, normalize=True)
        inputs = [Tensor.randn(tokens, size).realize() for _ in range(2)]
    weights = [each.realize() for each in nn.state.get_parameters(layer)]

    @TinyJit
    def step(x: Tensor, upstream: Tensor) -> list[Tensor]:
        result = layer(x)
        return [result, *result.gradient(x, *weights, gradient=upstream)]

    return step, inputs


def main() -> bool:
    dtype, sizes = workloads.float_types("BFLOAT16")[0], workloads.expert_sizes()
    device = "cuda" if Device.DEFAULT.startswith("CUDA") else "cpu"
    command = [sys.executable, str(Path(__file__).with_name("experts_peer.py")), device, dtype]
    peer = workloads.peer_rows(command) if workloads.wants_peer() else []
    step, inputs = build(dtype)
    for _ in range(3):
        step(*inputs)
    seconds = workloads.best_time(
        lambda _: None, lambda _: step(*inputs), Device.default.synchronize
    )
    memory = GlobalCounters.mem_used
    spot_check.check(step, *inputs)
    operations = 18 * sizes.tokens * sizes.chosen * sizes.size * sizes.width
    print(f"{sizes}, {dtype} on {Device.DEFAULT}")
    print(f"both passes: {seconds * 1e3:.2f} ms, {operations / seconds / 1e12:.3g} TFLOP/s")
    print(f"memory: {memory / 1e9:.2f} GB")
    if peer:
        theirs = min(row["seconds"] for row in peer)
        print(f"torch.compile {theirs * 1e3:.2f} ms: {seconds / theirs:.2f}")
    return bool(peer) or not workloads.wants_peer()


if __name__ == "__main__":
    workloads.run_main(main)
