"""The layer of experts.py with PyTorch's grouped product, compiled and in one CUDA graph.

python benchmarks/experts_peer.py cuda bfloat16
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable

import torch
import workloads


def mixture(
    x: torch.Tensor, router: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor, chosen: int
) -> torch.Tensor:
    """The stacks are [experts, outputs, inputs], and one has the gate above the up projection."""
    shares, ids = (x @ router.T).float().softmax(-1).topk(chosen)
    shares = shares / shares.sum(-1, keepdim=True)
    in_order, order = ids.flatten().sort()
    experts = torch.arange(len(router), device=x.device)
    ends = torch.searchsorted(in_order, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // chosen], gate_up.mT, ends).chunk(2, -1)
    results = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, ends)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (results[places.view_as(ids)] * shares.unsqueeze(-1)).sum(1).to(x.dtype)


def main() -> bool:
    device, dtype = sys.argv[1], getattr(torch, sys.argv[2])
    tokens, experts, chosen, size, width = workloads.expert_sizes()
    x, upstream = (torch.randn(tokens, size, dtype=dtype, device=device) for _ in range(2))
    shapes = (experts, size), (experts, 2 * width, size), (experts, size, width)
    leaves = [
        each.requires_grad_() for each in (x, *(x.new_empty(s).normal_(0, 0.02) for s in shapes))
    ]
    compiled = torch.compile(mixture, dynamic=False, fullgraph=True)
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    def step() -> object:
        return torch.autograd.grad(compiled(*leaves, chosen), leaves, upstream)

    def report(how: str, run: Callable[[], object]) -> None:
        seconds = workloads.best_time(lambda _: None, lambda _: run(), wait)
        print(json.dumps({"how": how, "seconds": seconds}), flush=True)

    stream = torch.cuda.Stream() if device == "cuda" else None
    wait()
    with torch.cuda.stream(stream):  # capture needs the earlier steps to be off the default stream
        step()
        report("launched one by one", step)
    if stream:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            step()
        report("in a graph", graph.replay)
    return True


if __name__ == "__main__":
    workloads.run_main(main)
