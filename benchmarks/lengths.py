"""Work whose shapes keep changing.

    PEER=torch python benchmarks/lengths.py [finetune] [epochs] [packed] [chat] [lstm]

finetune  60 steps of BERT-base on 32 rows of 20 to 128 tokens, with empty caches; then its steps
          beside those captured for one shape, and eager PyTorch's
epochs    captures and compiles in three epochs with a short last batch, and evaluation between them
packed    BERT-large's pretraining step on 16 rows of 32 to 512 tokens, padded and packed
chat      kernels compiled in each turn of a chat, on the CPU
lstm      distinct kernels of an unrolled LSTM and its gradients

Settings: LAYERS, BS, STEPS, CNT (timed calls, 10), DEFAULT_FLOAT (BFLOAT16), PEER, and TEXT, a file
whose lines give the epochs their lengths in words.
"""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import spot_check
import workloads
from workloads import BERT_BASE, VOCABULARY, count, finetune_batches, padded_batch

from extra.models.bert import IGNORED, BertForPretraining, BertForSequenceClassification
from extra.models.llama import LlamaConfig, LlamaForCausalLM
from extra.models.packing import first_tokens, pack
from extra.text_files import read_text
from minigrad import Context, Device, Tensor, TinyJit, getenv, nn
from minigrad.engine.clock import HostClock
from minigrad.helpers import SettingError

Arrays = Sequence[np.ndarray]
COMPARED_LENGTHS = (38, 74, 110)  # the middle of each third


@contextlib.contextmanager
def sources_compiled(device: str) -> Iterator[set[str]]:
    """Collects the kernels that the device is asked for, whether or not its cache has them."""
    backend, sources = Device[device], set[str]()
    prepare = backend.prepare

    def noting(programs: Any) -> None:
        sources.update(program.source for program in programs)
        prepare(programs)

    with mock.patch.object(backend, "prepare", noting):
        yield sources


def show(label: str, value: float, unit: str = "", **others: float | None) -> None:
    beside = (f"{value / n:.2f} of {name}'s {n:.2f}" for name, n in others.items() if n)
    print(f"{label:<34}{value:>9.2f} {unit:<4}{', '.join(beside)}", flush=True)


def best_time(step: Callable[..., Any], batch: Arrays) -> float:
    wait = Device[Device.DEFAULT].synchronize
    return workloads.best_time(lambda _: list(map(Tensor, batch)), lambda x: step(*x), wait)


def require_close(found: Arrays, wanted: Arrays, dtype: str) -> None:
    """Each is a loss, and then some gradients."""
    errors, sizes = (
        np.array([np.square(x.astype(np.float32)).sum() for x in arrays])
        for arrays in ([one - other for one, other in zip(found, wanted, strict=True)], wanted)
    )
    loss, gradients = (errors[0] / sizes[0]) ** 0.5, (errors[1:].sum() / sizes[1:].sum()) ** 0.5
    allowed = 1e-3 if dtype == "float32" else 0.05
    if not (loss < allowed / 4 and gradients < allowed):
        raise spot_check.WrongValues(f"the loss is off by {loss:.2g}, gradients by {gradients:.2g}")


def check_same(optimizer: Any, step: TinyJit, exact: TinyJit, batch: Arrays, dtype: str) -> None:
    """A step with run-time lengths must give the loss and gradients of one without."""
    optimizer.lr, results = 0.0, []
    means = optimizer.m[1:21]  # of the first layer, which every other's gradient goes through
    for function in (step, exact):
        Tensor.realize(*(mean.assign(0) for mean in means))  # so that they show the gradient
        Tensor.manual_seed(0)
        results.append([each.numpy() for each in (function(*map(Tensor, batch)), *means)])
    require_close(results[0], results[1], dtype)


def classifier(dtype: str, layers: int) -> tuple[Any, Any, Callable[..., Tensor]]:
    model = BertForSequenceClassification(**BERT_BASE, num_hidden_layers=count("LAYERS", layers))
    optimizer = nn.optim.AdamW(nn.state.get_parameters(model), lr=2e-5)
    trainer = nn.training.Trainer(optimizer, dtype=dtype)

    def step(ids: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        return trainer.step(model(ids, mask).float().sparse_categorical_crossentropy(labels))

    return model, optimizer, step


@Tensor.train()
def finetune(dtype: str) -> None:
    peer: dict[str, Any] = {}
    if workloads.wants_peer():
        device = "cuda" if Device.DEFAULT.startswith("CUDA") else "cpu"
        script = str(Path(__file__).with_name("lengths_peer.py"))
        (peer,) = workloads.peer_rows([sys.executable, script, device, dtype])
    _, optimizer, function = classifier(dtype, 12)
    step, batches = TinyJit(function), finetune_batches()

    @workloads.timing()
    def run() -> float:
        start = time.perf_counter()
        for batch in batches:
            step(*map(Tensor, batch)).item()
        return time.perf_counter() - start

    HostClock.current = clock = HostClock()
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, MINIGRAD_CACHE=empty):
        first = run()
    HostClock.current = None
    show(f"{len(batches)} steps with empty caches", first, "s", torch=peer.get("first_run"))
    print("    " + ", ".join(f"{name} {seconds:.1f}" for name, seconds in clock.seconds.items()))
    again = 1e3 * run() / len(batches)
    show("a step of a second run", again, "ms", torch=peer.get("step_ms"))
    exact, totals = TinyJit(function, dynamic=False), np.zeros(2)
    for length in COMPARED_LENGTHS:
        batch = finetune_batches([length])[0]
        check_same(optimizer, step, exact, batch, dtype)
        exact(*map(Tensor, batch))
        totals += (times := [1e3 * best_time(each, batch) for each in (step, exact)])
        show(f"a step of {length} tokens", times[0], "ms", exact=times[1])
    show("their sum", totals[0], "ms", exact=totals[1])
    spot_check.check(exact, *map(Tensor, batch))


def epochs(dtype: str) -> None:
    random, size = np.random.default_rng(0), count("BS", 32)
    if path := getenv("TEXT", ""):
        lengths = np.array([len(line.split()) for line in read_text(path).splitlines()])
    else:
        lengths = random.lognormal(4.2, 0.8, 114 * size - size // 2).astype(int)
    lengths = np.minimum(lengths[lengths > 0] + 2, workloads.POSITIONS)[
        : count("STEPS", 114) * size
    ]
    held_out, lengths = np.split(lengths, [len(lengths) // 10])
    model, _, function = classifier(dtype, 2)
    step, shapes = TinyJit(function), set()
    evaluate = TinyJit(lambda ids, mask, labels: (model(ids, mask).argmax(-1) == labels).sum())

    def batches(rows: np.ndarray) -> Iterator[list[Tensor]]:
        for start in range(0, len(rows), size):
            batch = padded_batch(rows[start : start + size], random)
            shapes.add(batch[0].shape)
            yield list(map(Tensor, batch))

    with sources_compiled(Device.DEFAULT) as sources:
        for epoch in (1, 2, 3):
            start, known = time.perf_counter(), len(sources)
            with Tensor.train():
                losses = [step(*batch).item() for batch in batches(random.permutation(lengths))]
            with Tensor.test():
                right = sum(evaluate(*batch).item() for batch in batches(held_out))
            if not np.isfinite(losses).all() or right > len(held_out):
                raise spot_check.WrongValues(f"losses of {losses}, and {right} right answers")
            print(
                f"epoch {epoch}: {len(losses)} steps in {time.perf_counter() - start:.1f} s, "
                f"{len(sources) - known} new kernels; so far {len(shapes)} shapes and "
                f"{len(step.captures) + len(evaluate.captures)} captures"
            )


def pretraining_batch(seed: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The same sequences padded, and packed."""
    (size, longest), random = workloads.bert_shape(), np.random.default_rng(seed)
    lengths = random.integers(longest // 16, longest + 1, size)
    ids, mask, follows = padded_batch(lengths, random, longest)
    places = np.zeros((size, max(longest * 76 // 512, 1)), np.int32)
    words = np.full_like(places, IGNORED)
    for row, length in enumerate(lengths):
        chosen = np.sort(random.choice(length, max(length * 76 // 512, 1), replace=False))
        places[row, : len(chosen)], words[row, : len(chosen)] = chosen, ids[row, chosen]
    tokens, positions = pack(mask, ids)
    starts, scored = first_tokens(positions), words != IGNORED
    masked = [(places + starts[:, None])[scored][None], words[scored][None]]
    return [ids, mask, places, words, follows], [tokens, positions, starts, *masked, follows]


def padded_loss(model: Any, ids: Tensor, mask: Tensor, places: Tensor, *labels: Tensor) -> Tensor:
    return model.loss(*model(ids, mask, None, places), *labels)


def packed_loss(
    model: Any, ids: Tensor, positions: Tensor, starts: Tensor, *rest: Tensor
) -> Tensor:
    places, *labels = rest
    return model.loss(
        *model(ids, None, None, places, position_ids=positions, starts=starts), *labels
    )


def check_packing(batch: tuple[Arrays, Arrays], dtype: str) -> None:
    """Packing must change no loss or gradient. One layer has all the kernels, but for dropout."""
    with Context(DEFAULT_FLOAT=dtype):
        model = BertForPretraining(num_hidden_layers=1)
    weights, results = nn.state.get_parameters(model.bert.encoder), []  # type: ignore[attr-defined]
    for function, arrays in zip((packed_loss, padded_loss), batch[::-1], strict=True):
        loss = function(model, *map(Tensor, arrays))
        tensors = [loss, *loss.gradient(*weights)]
        Tensor.realize(*tensors)
        results.append([each.numpy() for each in tensors])
    require_close(results[0], results[1], dtype)


def packed(dtype: str) -> None:
    batches = [pretraining_batch(seed) for seed in range(count("STEPS", 8))]
    check_packing(batches[0], dtype)
    model = BertForPretraining(num_hidden_layers=count("LAYERS", 24))
    optimizer = nn.optim.LAMB(nn.state.get_parameters(model), lr=1e-4, weight_decay=0.01)
    trainer = nn.training.Trainer(optimizer, dtype=dtype)

    def measured(loss: Callable[..., Tensor], place: int) -> tuple[TinyJit, float]:
        step = TinyJit(Tensor.train()(lambda *batch: trainer.step(loss(model, *batch))))
        for batch in batches:
            step(*map(Tensor, batch[place])).item()
        seconds = sum(best_time(step, batch[place]) for batch in batches)
        return step, len(batches) * workloads.bert_shape()[0] / seconds

    _, padded = measured(padded_loss, 0)
    show("padded, sequences", padded, "/s")
    step, rate = measured(packed_loss, 1)
    check_same(optimizer, step, TinyJit(step.fxn), batches[0][1], dtype)
    real = np.mean([batch[0][1].mean() for batch in batches])
    show(f"packed ({real:.0%} is real), sequences", rate, "/s", padded=padded)


@Context(DEV="CPU")
def chat(dtype: str) -> None:
    sizes = dict(
        hidden_size=576, intermediate_size=1536, num_attention_heads=9, num_key_value_heads=3
    )
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=count("LAYERS", 2)))  # type: ignore[arg-type]
    random, text = np.random.default_rng(0), []
    with sources_compiled("CPU") as sources:
        for turn in range(1, 9):
            text += random.integers(3, VOCABULARY, random.integers(10, 40)).tolist()
            start, known, asked = time.perf_counter(), len(sources), len(text)
            (text,) = model.generate(text, 24, eos_token_id=[]).tolist()
            seconds, new = time.perf_counter() - start, len(sources) - known
            print(f"turn {turn}: {asked} tokens and 24 more in {seconds:.2f} s, {new} new kernels")
    logits = model([text[:-1]])[0, asked - 1 :].numpy()
    chosen = logits[np.arange(24), text[asked:]]
    if (logits.max(1) - chosen).max() > 1e-3 * np.abs(logits).max():
        raise spot_check.WrongValues("the last answer is not the model's likeliest")


def lstm(dtype: str) -> None:
    for steps in (25, 200):
        cell, state = nn.LSTMCell(64, 128), None
        cell.bias_ih = (
            Tensor.arange(512) // 128 == 1
        ) * 3.0  # slow forgetting keeps gradients alive
        x, weights = Tensor.randn(16, steps, 64), nn.state.get_parameters(cell)
        Tensor.realize(x, *weights)
        for step in range(steps):
            state = cell(x[:, step], state)
        assert state is not None
        loss = state[0].square().sum()
        with sources_compiled(Device.DEFAULT) as sources, spot_check.checked():
            loss.realize(*loss.gradient(*weights))
        print(f"{steps} steps: {len(sources)} distinct kernels")


def main() -> bool:
    works = {work.__name__: work for work in (finetune, epochs, packed, chat, lstm)}
    if unknown := set(sys.argv[1:]) - set(works):
        raise SettingError(f"{min(unknown)!r} is not one of {', '.join(works)}")
    for name in sys.argv[1:] or works:
        for dtype in workloads.float_types("BFLOAT16"):
            print(f"\n{name}", flush=True)
            with Context(DEFAULT_FLOAT="FLOAT32"):
                works[name](dtype)
    return True


if __name__ == "__main__":
    workloads.run_main(main)
