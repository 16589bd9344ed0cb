"""The benchmarks' work under torch.compile, with the whole step in one CUDA graph.

The benchmarks run this for PEER=torch; it reads the same settings and prints a line of JSON for
each work and type. Compiling is slow; to fill Inductor's cache first, run several of these at once:

    python benchmarks/torch_peer.py --warm --types HALF attention_self
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import json
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch_models
import workloads
from torch.nn.attention import SDPBackend, sdpa_kernel

from minigrad import getenv

WORKS = (*workloads.LAYER_COUNTS, "bert_train", "gpt2_train", "resnet_train")
FASTEST_FIRST = [
    *(SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION),
    *(SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH),
]


class Work(NamedTuple):
    step: Callable[[], Any]
    refill: Callable[[int], None]  # writes fresh inputs where the step reads them, untimed
    repeats: int = 1


def layer_work(name: str, dtype: torch.dtype, device: str) -> Work:
    with torch.device(device):
        layer = torch_models.build_layer(name, workloads.dropout()).to(dtype)
    layer.compile(dynamic=False)
    optimizer = torch_models.Lamb([list(layer.parameters())], 0.001, 0.0, compiled=True)
    inputs = [
        (torch.zeros(shape, dtype=torch.int32 if limit else dtype, device=device), limit)
        for shape, limit in workloads.layer_inputs(name)
    ]

    def refill(seed: int) -> None:
        for tensor, limit in inputs:
            tensor.random_(limit) if limit else tensor.normal_()

    def step() -> None:
        layer.zero_grad()
        output = layer(*(tensor for tensor, _ in inputs))
        output.backward(torch.ones_like(output))
        if getenv("ASSIGN", 1):
            optimizer.step()

    return Work(step, refill, workloads.count("JITCNT", 1))


def model_work(name: str, dtype: torch.dtype, device: str) -> Work:
    """float32 parameters under autocast. float16 gets no loss scaling, which spares it work."""
    dropout = workloads.dropout()
    model: Any
    optimizer: Any
    with torch.device(device):
        if name == "bert_train":
            model = torch_models.Bert(workloads.count("LAYERS", 24), dropout)
        elif name == "resnet_train":
            model = torch_models.ResNet(workloads.resnet_blocks(), workloads.CLASSES)
        else:
            model = torch_models.GPT2(workloads.count("LAYERS", 12), dropout, **workloads.GPT2)
    if name == "bert_train":
        batch, groups = workloads.bert_batch, [list(part.parameters()) for part in model.parts]
        optimizer = torch_models.Lamb(groups, 1e-4, 0.01, compiled=True)
    elif name == "resnet_train":
        torch.backends.cudnn.benchmark = True
        batch, model = workloads.resnet_batch, model.to(memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, fused=True)
    else:
        batch, graphed = workloads.gpt2_batch, device == "cuda"
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable=graphed)
    for part in model.parts:
        part.compile(dynamic=False)
    inputs = [
        each.contiguous(memory_format=torch.channels_last) if each.ndim == 4 else each.long()
        for each in (torch.tensor(array, device=device) for array in batch(0))
    ]

    def refill(seed: int) -> None:
        for tensor, array in zip(inputs, batch(seed), strict=True):
            tensor.copy_(torch.from_numpy(array))

    def step() -> torch.Tensor:
        model.zero_grad()
        with torch.autocast(device, dtype, enabled=dtype.itemsize == 2, cache_enabled=False):
            loss = model(*inputs)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return Work(step, refill)


def measure(build: Callable[[], Work], device: str, warm: bool = False) -> dict[str, float]:
    on_gpu = device == "cuda"
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    torch.compiler.reset()
    gc.collect()
    wait()
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    work = build()
    work.refill(0)
    wait()

    def run() -> None:
        for _ in range(work.repeats):
            work.step()

    # Capture needs the earlier steps to have run off the default stream too.
    stream = torch.cuda.Stream() if on_gpu else None
    with torch.cuda.stream(stream) if on_gpu else contextlib.nullcontext():
        loss = work.step()
        wait()
        figures = {"first_step": time.perf_counter() - start}
        if loss is not None:
            figures["first_loss"] = loss.item()
        if warm:
            return figures
        work.step()
    wait()
    replay = run
    if on_gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            run()
        replay = graph.replay
        replay()
        wait()
        figures["memory"] = torch.cuda.max_memory_allocated()
    figures["captured"] = time.perf_counter() - start
    figures["seconds"] = workloads.best_time(work.refill, lambda _: replay(), wait) / work.repeats
    return figures


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="+", choices=WORKS)
    parser.add_argument("--types", help="float types; by default DEFAULT_FLOAT's")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--warm", action="store_true", help="only compile, to fill the cache")
    options = parser.parse_args()
    if options.types:
        os.environ["DEFAULT_FLOAT"] = options.types
    torch.set_float32_matmul_precision("high" if getenv("ALLOW_TF32") else "highest")
    torch._dynamo.config.recompile_limit = 64  # past the limit it would quietly run uncompiled
    for name in options.works:
        default = "FLOAT32" if name in workloads.LAYER_COUNTS else "BFLOAT16"
        for dtype in workloads.float_types(default):
            kind = layer_work if name in workloads.LAYER_COUNTS else model_work
            build = functools.partial(kind, name, getattr(torch, dtype), options.device)
            with sdpa_kernel(FASTEST_FIRST, set_priority=True):
                figures = measure(build, options.device, options.warm)
            print(json.dumps({"work": name, "type": dtype, **figures}), flush=True)
    return True


if __name__ == "__main__":
    workloads.run_main(main)
