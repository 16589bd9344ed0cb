"""Times fine-tuning steps of Llama in bfloat16 with AdamW, and measures their memory.

    PEER=torch python benchmarks/finetune.py [full] [lora] [checkpointed] [long]

full          Llama-3.2-1B's shape, all weights, 2 x 2,048 tokens
lora          Llama-7B in int4 with adapters of rank 16 on every layer, 1 x 2,048
checkpointed  the same with checkpointing
long          Llama-3-8B's shape in the same way, 1 x 16,384

The weights are random. Settings: MODEL (a size, as for llama.py), BS, SEQ_LEN, LAYERS, CNT (timed
steps, 10), PEER (for full and lora), PROFILE=1 (each kernel's time).
"""

from __future__ import annotations

import argparse
import dataclasses
import gc
import sys
import time
from collections.abc import Callable
from pathlib import Path

import finetune_cases
import spot_check
import workloads
from finetune_cases import RANK, RATE, Work

from extra.models.llama import LlamaConfig, LlamaForCausalLM
from minigrad import Context, Device, GlobalCounters, Profile, Tensor, TinyJit, getenv, nn
from minigrad.quant import add_lora, quantize_

# Every layer has the same kernels, and checking one copies its operands to the host.
_CHECKED_LAYERS = 2


def build(work: Work, config: LlamaConfig, spread: float = 0.0) -> Callable[[Tensor], Tensor]:
    """`spread` is that of random adapters, which leave no product all zeros."""
    model = LlamaForCausalLM(config, dtype="bfloat16")
    params = nn.state.get_parameters(model)
    if work.adapters:
        quantize_(model, "int4")
        params = add_lora(model, RANK)
        for param in params if spread else ():
            param.assign(param.randn_like() * spread)
    for weight in nn.state.get_parameters(model):
        weight.realize()
    if work.checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = nn.optim.AdamW(params, RATE)
    trainer = nn.training.Trainer(optimizer, dtype=None if work.adapters else "bfloat16")
    return lambda ids: trainer.step(model.loss(ids))


@Tensor.train()
def measure(work: Work, profiled: bool) -> dict[str, float]:
    def prepare(seed: int) -> Tensor:
        return Tensor(work.ids(seed)[0])

    config, start = work.config(), time.perf_counter()
    layers = min(config.num_hidden_layers, _CHECKED_LAYERS)
    with spot_check.checked():
        build(work, dataclasses.replace(config, num_hidden_layers=layers), 0.01)(prepare(0))
    gc.collect()
    print(f"checked the kernels in {time.perf_counter() - start:.0f} s", file=sys.stderr)

    step = TinyJit(build(work, config))
    figures = {"first_loss": step(prepare(0)).item()}
    step(prepare(1)).item()
    figures["seconds"] = workloads.best_time(prepare, step, Device.default.synchronize)
    # A captured step keeps the memory of all its intermediates, so this level is its peak.
    figures["memory"] = GlobalCounters.mem_used
    if profiled:
        profile = Profile()
        with profile:
            for _ in range(2):
                step(prepare(0)).item()
        with workloads.timing(), profile:
            for _ in range(4):
                step(prepare(0)).item()
        print(profile.table(rows=60), file=sys.stderr)
    return figures


def run_peer(names: list[str]) -> dict[str, dict[str, float]]:
    script = Path(__file__).with_name("finetune_peer.py")
    device = "cuda" if Device.DEFAULT.startswith("CUDA") else "cpu"
    rows = workloads.peer_rows([sys.executable, str(script), "--device", device, *names])
    return {row["work"]: row for row in rows}


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("works", nargs="*", metavar="WORK", help=", ".join(finetune_cases.WORKS))
    names = parser.parse_args().works or list(finetune_cases.WORKS)
    for name in set(names) - set(finetune_cases.WORKS):
        parser.error(f"{name!r} is not one of {', '.join(finetune_cases.WORKS)}")
    compared = [
        name for name in names if name in finetune_cases.COMPARED and workloads.wants_peer()
    ]
    peer, found = run_peer(compared) if compared else {}, {}
    for name in names:
        with Context(DEFAULT_FLOAT="FLOAT32", PROFILE=0):
            ours = found[name] = measure(finetune_cases.WORKS[name], bool(getenv("PROFILE")))
        line = f"{name}: {ours['seconds'] * 1e3:.1f} ms, {ours['memory'] / 1e9:.2f} GB"
        line += f", first loss {ours['first_loss']:.2f}"
        if theirs := peer.get(name):
            line += f"; torch.compile {theirs['seconds'] * 1e3:.1f} ms"
            line += f", {theirs['memory'] / 1e9:.2f} GB" if "memory" in theirs else ""
            line += f": {ours['seconds'] / theirs['seconds']:.2f}"
        if name == "checkpointed" and "lora" in found:
            line += f"; {ours['seconds'] / found['lora']['seconds']:.2f} times as long as lora"
        print(line, flush=True)
    return len(peer) == len(set(compared))


if __name__ == "__main__":
    workloads.run_main(main)
