"""Times FP8 at Llama-3-8B's sizes: dots beside `torch._scaled_mm`, and training beside bfloat16.

    PEER=torch python benchmarks/fp8.py dots
    python benchmarks/fp8.py training
    MODEL=HuggingFaceTB/SmolLM2-135M-Instruct TEXT=text.txt python benchmarks/fp8.py losses

Settings: MODEL (8B) and LAYERS (4 for training), as in the Llama benchmark; ROWS (of the dots,
2048,8192), SCALES (row; also tensor, or group: runs of 128 inputs and blocks of 128x128 weights),
BS and SEQ_LEN (of a training step, 4 and 2048), STEPS and LR (for the losses, 200 and 1e-4), CNT
(timed runs, 10), PEER.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import llama_cases
import numpy as np
import spot_check
import workloads

from extra.models.llama import LlamaForCausalLM
from extra.text_files import read_text
from extra.tokenizer import Tokenizer
from minigrad import Device, Tensor, TinyJit, dtypes, getenv, nn
from minigrad.helpers import SettingError
from minigrad.ir import fp8
from minigrad.ir.ops import ROUNDED, Op
from minigrad.nn.training import Trainer, warmup_cosine

_CALLS = 8  # in a row, so that the host's share does not count
_GROUP = 128


def timed(run: Callable[[], object], wait: Callable[[], None]) -> float:
    return workloads.best_time(lambda _: None, lambda _: run(), wait)


def operand(lines: int, depth: int, scales: str) -> tuple[Tensor, Tensor]:
    """Codes as [lines, groups, their length], and a scale for each group."""
    groups = depth // _GROUP if scales in ("group", "block") else 1
    x = Tensor.randn(lines, groups, depth // groups)
    x = x * (Tensor.rand(lines, groups, 1) + 0.5)
    together = {"tensor": lines, "block": _GROUP}.get(scales, 1)
    blocks = x.reshape(-1, together, *x.shape[1:])
    found = Tensor._computed(fp8.scales_for(blocks.node, [1, 3])).realize()
    codes = (blocks / found).cast(dtypes.fp8e4m3).reshape(x.shape).realize()
    return codes, found.expand(-1, together, -1, -1).reshape(lines, groups, 1)


def our_dot(sizes: tuple[int, int, int], scales: str) -> float:
    rows, depth, columns = sizes
    left = operand(rows, depth, scales)
    right = operand(columns, depth, "block" if scales == "group" else scales)

    def product() -> Tensor:
        x, w = (
            Tensor._computed((codes.float() * own).cast("bfloat16").node.mark(Op.UNPACKED, ROUNDED))
            for codes, own in (left, right)
        )
        return (x.flatten(1) @ w.flatten(1).T).realize()

    @TinyJit
    def step() -> None:
        for _ in range(_CALLS):
            product()

    picked = [np.linspace(0, lines - 1, 97).astype(np.int32) for lines in (rows, columns)]
    x, w = (
        (codes[Tensor(lines)].float() * own[Tensor(lines)]).numpy()
        for (codes, own), lines in zip((left, right), picked, strict=True)
    )
    exact = np.tensordot(x.astype(np.float64), w, ((1, 2), (1, 2)))
    found = product()[Tensor(picked[0][:, None]), Tensor(picked[1])].numpy()
    if not (error := np.linalg.norm(found - exact) / np.linalg.norm(exact)) < 0.01:
        raise spot_check.WrongValues(f"the dot {sizes} has a relative error of {error:.2g}")
    step(), step()
    return timed(step, Device.default.synchronize) / _CALLS


def peer_dot(sizes: tuple[int, int, int], scales: str, fast: bool) -> float:
    import torch

    rows, depth, columns = sizes
    x, w = (torch.randn(lines, depth, device="cuda") for lines in (rows, columns))
    x, w = ((each * 448 / each.abs().amax(1, True)).to(torch.float8_e4m3fn) for each in (x, w))
    one = functools.partial(torch.ones, device="cuda")
    groups = depth // _GROUP
    both = {
        "tensor": lambda: (one(()), one(())),
        "row": lambda: (one(rows, 1), one(1, columns)),
        "group": lambda: (one(groups, rows).T, one(columns // _GROUP, groups).T),
    }[scales]()
    call = functools.partial(
        torch._scaled_mm, x, w.T, *both, out_dtype=torch.bfloat16, use_fast_accum=fast
    )
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(_CALLS):
            call()
    return timed(graph.replay, torch.cuda.synchronize) / _CALLS


def dots() -> None:
    config = llama_cases.config()
    size, width = config.hidden_size, config.intermediate_size
    joined = size + 2 * config.num_key_value_heads * config.head_dim
    for scales in getenv("SCALES", "row").split(","):
        if scales not in ("tensor", "row", "group"):
            raise SettingError(f"SCALES={scales}: expected tensor, row or group")
        for rows in map(int, getenv("ROWS", "2048,8192").split(",")):
            for depth, columns in (size, size), (size, joined), (size, width), (width, size):
                ours = our_dot(sizes := (rows, depth, columns), scales)
                rate = 2e-12 * rows * depth * columns / ours
                line = (
                    f"{rows}x{depth}x{columns}, {scales}: {ours * 1e6:.1f} us, {rate:.0f} TFLOP/s"
                )
                for fast in (False, True)[: (2 - (scales == "group")) * workloads.wants_peer()]:
                    theirs = peer_dot(sizes, scales, fast)
                    line += f"; {'fast_accum' if fast else '_scaled_mm'} {theirs * 1e6:.1f} us"
                    line += f": {ours / theirs:.2f}"
                print(line, flush=True)


def training_step(
    model: Any, loss: Callable[..., Tensor], in_fp8: bool, **settings: Any
) -> TinyJit:
    optimizer = nn.optim.AdamW(nn.state.get_parameters(model), getenv("LR", 1e-4))
    trainer = Trainer(optimizer, dtype="bfloat16", model=model, fp8=in_fp8, **settings)
    return TinyJit(Tensor.train()(lambda *batch: trainer.step(loss(*batch))))


def step_seconds(in_fp8: bool) -> float:
    """Of the layers alone: the vocabulary is tiny."""
    layers = workloads.count("LAYERS", 4)
    config = dataclasses.replace(llama_cases.config(), num_hidden_layers=layers, vocab_size=512)
    model = LlamaForCausalLM(config, dtype="bfloat16")
    shape = workloads.count("BS", 4), workloads.count("SEQ_LEN", 2048)
    ids, step = Tensor.randint(*shape, high=512).realize(), training_step(model, model.loss, in_fp8)
    first, second = step(ids).item(), step(ids).item()
    took = timed(lambda: step(ids), Device.default.synchronize)
    print(f"{'FP8' if in_fp8 else 'bfloat16'}: {took * 1e3:.2f} ms", end="; ")
    print(f"the first losses are {first:.3f} and {second:.3f}", flush=True)
    spot_check.check(step, ids)
    return took


def training() -> None:
    print(f"FP8 is {step_seconds(False) / step_seconds(True):.2f} times as fast")


def losses() -> None:
    """From real weights, on batches that are each seen once."""
    name, steps = llama_cases.model_name(), workloads.count("STEPS", 200)
    shape = steps, workloads.count("BS", 4), workloads.count("SEQ_LEN", 256)
    ids = Tokenizer.from_pretrained(name).encode(read_text(getenv("TEXT", "")))
    if len(ids) < np.prod(shape):
        raise SettingError(f"TEXT has {len(ids)} tokens, and {np.prod(shape)} are needed")
    windows = np.int32(ids[: np.prod(shape)]).reshape(-1, shape[2])
    batches, curves = np.random.default_rng(0).permutation(windows).reshape(shape), []
    for in_fp8 in (False, True):
        model = LlamaForCausalLM.from_pretrained(name, dtype="bfloat16")
        step = training_step(model, model.loss, in_fp8, schedule=warmup_cosine(steps // 20, steps))
        curves.append(np.array([step(Tensor(batch)).item() for batch in batches]))
        means = [f"{part.mean():.4f}" for part in np.array_split(curves[-1], min(steps, 10))]
        print(f"{'FP8' if in_fp8 else 'bfloat16':8}", *means, flush=True)
    excess = curves[1] / curves[0] - 1
    print(f"FP8's loss is {excess.mean():+.2%} on average, and {excess.max():+.2%} at most")


def main() -> bool:
    os.environ.setdefault("MODEL", "8B")
    works = {each.__name__: each for each in (dots, training, losses)}
    for name in sys.argv[1:] or ["dots", "training"]:
        if name not in works:
            raise SettingError(f"there is no {name!r} to measure, only {', '.join(works)}")
        works[name]()
    return True


if __name__ == "__main__":
    workloads.run_main(main)
