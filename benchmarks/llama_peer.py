"""The Llama benchmark's peers: torch.compile decoding in one CUDA graph, and transformers.

benchmarks/llama.py runs this for PEER=torch; it reads the same settings, and prints a line of JSON
for each measurement. With QUANT=int4 it decodes with PyTorch's 4-bit kernel.
Compiling is slow, so to fill Inductor's cache first, run one for each case:

    BS=16 SEQ_LEN=125 python benchmarks/llama_peer.py --warm --attention fused
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import math
import time
from collections.abc import Callable

import llama_cases
import torch
import torch._inductor.config
import workloads
from llama_cases import Case
from torch import nn

from extra.models.llama import LlamaConfig
from extra.models.qwen3 import Qwen3Config, Qwen3MoeConfig
from minigrad.helpers import round_up

# Inductor's own code for attention wins on short caches, and PyTorch's kernels on long ones.
ATTENTIONS = ("written", "fused")


class Int4Linear(nn.Module):
    """PyTorch's 4-bit product, on weights rounded as `QUANT=int4` rounds ours."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.group = math.gcd(weight.shape[1], 128)
        groups = weight.float().unflatten(1, (-1, self.group))
        low, high = groups.aminmax(dim=2, keepdim=True)
        scale = ((high - low) / 15).clamp(min=1e-6)
        codes = ((groups - low) / scale).round().flatten(1).int()
        if weight.is_cuda:
            pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).byte()
            self.codes = torch._convert_weight_to_int4pack(pairs, self.group // 16)
            self.multiply = torch.ops.aten._weight_int4pack_mm
        else:
            self.codes = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
            self.multiply = torch.ops.aten._weight_int4pack_mm_for_cpu
        # The kernel computes (code - 8) * scale + middle.
        grids = torch.cat([scale, low + 8 * scale], 2)
        self.grids = grids.transpose(0, 1).contiguous().to(weight.dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.multiply(x, self.codes, self.group, self.grids)


class Dense(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        size, width = config.hidden_size, config.intermediate_size
        self.gate, self.up = (nn.Linear(size, width, bias=False) for _ in range(2))
        self.down = nn.Linear(width, size, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class Routed(nn.Module):
    """Written as sums of products, into which Inductor fuses the choice of matrices."""

    def __init__(self, config: Qwen3MoeConfig) -> None:
        super().__init__()
        size, width = config.hidden_size, config.moe_intermediate_size
        self.chosen = config.num_experts_per_tok
        self.router, self.gate, self.up, self.down = (
            nn.Parameter(torch.randn(config.experts, *shape) * 0.02)
            for shape in ((size,), (width, size), (width, size), (size, width))
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        shares, ids = (x @ self.router.T).float().softmax(-1).topk(self.chosen)
        gate, up = ((stack[ids] * x[:, None, None]).sum(-1) for stack in (self.gate, self.up))
        results = (self.down[ids] * (nn.functional.silu(gate) * up)[:, :, None]).sum(-1)
        return (results * (shares / shares.sum(-1, keepdim=True))[..., None]).sum(1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        size = config.hidden_size
        self.heads, self.shared = config.num_attention_heads, config.num_key_value_heads
        self.size, self.eps = config.head_dim, config.rms_norm_eps
        self.qkv = nn.Linear(size, (self.heads + 2 * self.shared) * self.size, bias=False)
        self.out = nn.Linear(self.heads * self.size, size, bias=False)
        self.mlp = Routed(config) if isinstance(config, Qwen3MoeConfig) else Dense(config)
        normed = isinstance(config, Qwen3Config)
        self.head_gains = nn.Parameter(torch.ones(2, self.size)) if normed else None
        self.first_gain, self.second_gain = (nn.Parameter(torch.ones(size)) for _ in range(2))

    def forward(
        self,
        hidden: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        position: torch.Tensor,
        turn: torch.Tensor,
        allowed: torch.Tensor,
        attention: str,
    ) -> torch.Tensor:
        batch = hidden.shape[0]
        joined = self.qkv(normalize(hidden, self.first_gain, self.eps)).view(
            batch, -1, 1, self.size
        )
        query, key, value = joined.split([self.heads, self.shared, self.shared], 1)
        if self.head_gains is not None:
            query = normalize(query, self.head_gains[0], self.eps)
            key = normalize(key, self.head_gains[1], self.eps)
        query = rotate(query, turn)
        keys[:, :, position], values[:, :, position] = rotate(key, turn), value
        # The queries that share a head of keys stand in for a sequence, so nothing is repeated.
        query = query.view(batch, self.shared, -1, self.size)
        if attention == "fused":
            mixed = nn.functional.scaled_dot_product_attention(query, keys, values, allowed)
        else:
            scores = (query @ keys.transpose(2, 3)).float() * self.size**-0.5
            mixed = scores.masked_fill(~allowed, -torch.inf).softmax(-1).to(values.dtype) @ values
        hidden = hidden + self.out(mixed.reshape(batch, -1))
        return hidden + self.mlp(normalize(hidden, self.second_gain, self.eps))


def normalize(x: torch.Tensor, gain: torch.Tensor, eps: float) -> torch.Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype) * gain


def rotate(x: torch.Tensor, turn: torch.Tensor) -> torch.Tensor:
    (first, second), (cos, sin) = x.float().chunk(2, -1), turn.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Decoder(nn.Module):
    def __init__(self, config: LlamaConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size, dtype=dtype)
        self.blocks = nn.ModuleList(
            Block(config).to(dtype) for _ in range(config.num_hidden_layers)
        )
        self.gain = nn.Parameter(torch.ones(config.hidden_size, dtype=dtype))
        self.head = nn.Linear(config.hidden_size, config.vocab_size, bias=False, dtype=dtype)

    def quantize_(self) -> None:
        """The head stays float, as ours does."""
        for owner in list(self.blocks.modules()):
            for name, layer in list(owner.named_children()):
                if isinstance(layer, nn.Linear):
                    setattr(owner, name, Int4Linear(layer.weight))

    def choose(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.head(normalize(hidden, self.gain, self.config.rms_norm_eps)).argmax(-1)

    def stepper(
        self, case: Case, attention: str, compiled: bool = True
    ) -> tuple[Callable[[], torch.Tensor], torch.Tensor]:
        """A step that decodes and feeds itself one token, and the position that it advances."""
        config, like, device = self.config, self.gain.detach(), self.gain.device
        places = torch.arange(round_up(case.prompt + case.steps + 1, 16), device=device)
        shape = (case.batch, config.num_key_value_heads, len(places), config.head_dim)
        caches = [[like.new_zeros(shape) for _ in range(2)] for _ in self.blocks]
        angles = places[:, None] * torch.tensor(config.rope_frequencies(), device=device)
        turns = torch.cat([angles.cos(), angles.sin()], -1)
        token, position = places.new_zeros(case.batch), places.new_zeros(1)

        def begin() -> tuple[torch.Tensor, ...]:
            return self.embedding(token), turns[position], (places <= position).view(1, 1, 1, -1)

        def finish(hidden: torch.Tensor) -> None:
            token.copy_(self.choose(hidden))
            position.add_(1)

        first, layer, last = (
            torch.compile(part, dynamic=False, fullgraph=True, disable=not compiled)
            for part in (begin, Block.forward, finish)
        )

        def step() -> torch.Tensor:
            hidden, turn, allowed = first()
            for block, (keys, values) in zip(self.blocks, caches, strict=True):
                hidden = layer(block, hidden, keys, values, position, turn, allowed, attention)
            last(hidden)
            return token

        return step, position


@workloads.timing()
def best_time(run: Callable[[], object], on_gpu: bool) -> float:
    wait, times = torch.cuda.synchronize if on_gpu else lambda: None, []
    for _ in range(llama_cases.repeats() + 1):
        wait()
        start = time.perf_counter()
        run()
        wait()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def measure_decoding(model: Decoder, case: Case, attention: str, warm: bool) -> dict[str, float]:
    on_gpu = model.gain.is_cuda
    torch.compiler.reset()
    start = time.perf_counter()
    step, position = model.stepper(case, attention)
    stream = torch.cuda.Stream() if on_gpu else None
    if stream:  # capture needs the earlier steps to have run off the default stream too
        stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream) if on_gpu else contextlib.nullcontext():
        for _ in range(2):
            position.fill_(case.prompt)
            step().tolist()
    figures = {"compile": time.perf_counter() - start}
    if warm:
        return figures
    replay: Callable[[], object] = step
    if on_gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            step()
        replay = graph.replay

    def run() -> None:
        position.fill_(case.prompt)
        for _ in range(case.steps):
            replay()

    return {**figures, "seconds": best_time(run, on_gpu) / case.steps}


def measure_prefill(
    config: LlamaConfig, dtype: torch.dtype, device: str, lengths: list[int]
) -> None:
    from peer_imports import transformers

    settings = config.to_dict()
    theirs = transformers.AutoConfig.for_model(settings.pop("model_type"), **settings)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(theirs, dtype=dtype).eval()
    for length in lengths:
        ids = torch.randint(config.vocab_size, (1, length), device=device)

        def run(ids: torch.Tensor = ids) -> object:
            return model(ids, use_cache=True, logits_to_keep=1).logits.argmax(-1).tolist()

        seconds = best_time(run, device == "cuda")
        print(json.dumps({"case": f"prefill {length}", "seconds": seconds}), flush=True)


@torch.no_grad()
def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--type", help="by default DEFAULT_FLOAT's, or bfloat16")
    parser.add_argument("--attention", nargs="+", choices=ATTENTIONS, default=ATTENTIONS)
    parser.add_argument("--warm", action="store_true", help="only compile, with one layer")
    options = parser.parse_args()
    name = options.type or workloads.float_types("BFLOAT16")[0]
    dtype = getattr(torch, name)
    quantized = llama_cases.peer_is_quantized(options.device == "cuda", name)
    torch._inductor.config.coordinate_descent_tuning = True
    config = llama_cases.config()
    config = dataclasses.replace(config, num_hidden_layers=1) if options.warm else config
    with torch.device(options.device):
        model = Decoder(config, dtype).requires_grad_(False)
    if quantized:
        model.quantize_()
    for case in llama_cases.cases():
        for attention in options.attention:
            figures = measure_decoding(model, case, attention, options.warm)
            print(json.dumps({"case": str(case), "attention": attention, **figures}), flush=True)
    del model
    if not options.warm and (lengths := llama_cases.prefill_lengths()):
        measure_prefill(config, dtype, options.device, lengths)
    return True


if __name__ == "__main__":
    workloads.run_main(main)
