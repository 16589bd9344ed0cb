"""Times a training step (forward, backward, LAMB) of each kind of layer in BERT-large.

    DEFAULT_FLOAT=HALF,BFLOAT16 PEER=torch python benchmarks/bert_layers.py [LAYER...]

Settings: BS (16), SEQ_LEN (512), CNT (timed calls, 10), JITCNT (steps a call, 1), ASSIGN (0 leaves
the optimizer out), DISABLE_DROPOUT, DEFAULT_FLOAT (one type or several), ALLOW_TF32, PEER.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import spot_check
import workloads
from workloads import LAYER_COUNTS

from extra.models.bert import Bert
from minigrad import Context, Device, GlobalCounters, Tensor, TinyJit, getenv, nn
from minigrad.engine.realize import run_schedule
from minigrad.helpers import SettingError


class Result(NamedTuple):
    seconds: float
    operations: float
    traffic: float
    kernels: float


def build_layer(name: str, dropout: float) -> Any:
    model = Bert(
        num_hidden_layers=1, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout
    )
    block = model.encoder.layer[0]
    return {
        "embedding": model.embeddings,
        "attention_self": block.attention.self,
        "attention_output": block.attention.output,
        "intermediate": block.intermediate,
        "output": block.output,
    }[name]


def fresh_inputs(name: str) -> list[Tensor]:
    inputs = [
        Tensor.randint(*shape, high=limit) if limit else Tensor.randn(*shape)
        for shape, limit in workloads.layer_inputs(name)
    ]
    Tensor.realize(*inputs)
    GlobalCounters.reset()
    return inputs


@Tensor.train()
def measure(name: str) -> Result:
    layer, repeats = build_layer(name, workloads.dropout()), workloads.count("JITCNT", 1)
    optimizer = nn.optim.LAMB(nn.state.get_parameters(layer))
    Tensor.realize(*nn.state.get_parameters(optimizer))

    @TinyJit
    def step(inputs: list[Tensor]) -> None:
        optimizer.zero_grad()
        # The output and its gradient are both put in memory, as they would be inside a model.
        output = layer(*inputs).contiguous().contiguous_backward()
        output.sum().backward()
        if getenv("ASSIGN", 1):
            schedule = output.schedule(*optimizer.schedule_step())
        else:
            schedule = output.schedule(*(p.grad for p in optimizer.params if p.grad is not None))
        for _ in range(repeats):
            run_schedule(schedule)

    for _ in range(2):  # compile, then capture
        step(fresh_inputs(name))
    wait = Device[Device.DEFAULT].synchronize
    seconds = workloads.best_time(lambda _: fresh_inputs(name), step, wait)
    work = GlobalCounters.global_ops, GlobalCounters.global_mem, GlobalCounters.kernel_count
    spot_check.check(step, fresh_inputs(name))
    return Result(*(figure / repeats for figure in (seconds, *work)))


def row(name: str, result: Result) -> str:
    seconds = result.seconds
    return (
        f"{name:<18}{seconds * 1e3:>10.3f}{result.operations / seconds / 1e12:>10.2f}"
        f"{result.traffic / seconds / 1e9:>8.0f}{result.kernels:>9.0f}"
    )


def main() -> bool:
    names, types = sys.argv[1:] or list(LAYER_COUNTS), workloads.float_types("FLOAT32")
    for name in set(names) - set(LAYER_COUNTS):
        raise SettingError(f"there is no layer {name!r}; the layers are {', '.join(LAYER_COUNTS)}")
    batch, length = workloads.bert_shape()
    compared = workloads.wants_peer()
    peer = workloads.run_peer(names, types) if compared else {}
    for dtype in types:
        print(f"\n{dtype} on {Device.DEFAULT}, BS={batch} SEQ_LEN={length}")
        heading = f"{'layer':<18}{'ms':>10}{'TFLOP/s':>10}{'GB/s':>8}{'kernels':>9}"
        print(heading + (f"{'torch ms':>11}{'ratio':>8}" if compared else ""))
        total, peer_total = Result(0, 0, 0, 0), 0.0
        for name in names:
            with Context(DEFAULT_FLOAT=dtype):
                result = measure(name)
            theirs = peer.get((name, dtype), {}).get("seconds", float("nan"))
            beside = f"{theirs * 1e3:>11.3f}{result.seconds / theirs:>8.2f}" if compared else ""
            print(row(name, result) + beside, flush=True)
            times = LAYER_COUNTS[name]
            total = Result(*(sum_ + times * own for sum_, own in zip(total, result, strict=True)))
            peer_total += times * theirs
        if set(names) == set(LAYER_COUNTS):
            beside = (
                f"{peer_total * 1e3:>11.3f}{total.seconds / peer_total:>8.2f}" if compared else ""
            )
            print(row("estimated step", total) + beside)
    return not compared or len(peer) == len(set(names)) * len(set(types))


if __name__ == "__main__":
    workloads.run_main(main)
