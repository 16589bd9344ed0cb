"""Times the CPU back end beside llama.cpp, NumPy and PyTorch, on the same number of threads.

    python benchmarks/cpu.py [decode] [prompt] [matmul] [bert] [import]

Each side has a process of its own. They take turns, and each figure is the median of CNT (5) runs.
Settings: THREADS, MODEL (a Llama, which is written as GGUF files that both sides load), TYPES (of
those files: F16,Q8_0,Q4_0), TOKENS (128, decoded after a prompt of 64), PROMPT (4096 tokens),
LAYERS (of BERT, 12), and LLAMA_PYTHON (an interpreter that has llama-cpp-python, if this one does
not). A peer that is not installed is left out.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

RUNS, TOKENS = int(os.getenv("CNT", 5)), int(os.getenv("TOKENS", 128))
SIDE, BATCH = 2048, (8, 128)
LENGTHS = {"decode": (64, TOKENS + 1), "prompt": (int(os.getenv("PROMPT", 4096)), 1)}
BERT = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
BERT["num_hidden_layers"] = int(os.getenv("LAYERS", 12))


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def take_turns(measure: Callable[[], list[float]], warm_up: Callable[[], object]) -> None:
    """The part of a side's process that `alternate` drives."""
    warm_up()
    print("[]", flush=True)
    for _ in sys.stdin:
        print(json.dumps(measure()), flush=True)


def time_text(
    work: str, tokens: Callable[[list[int], int], Iterator[object]], compiles: bool
) -> None:
    """The first token ends the prompt's work, and starts the clock of decoding."""
    length, count = LENGTHS[work]
    prompt = [1000 + place % 4096 for place in range(length)]

    def rate() -> list[float]:
        start = time.perf_counter()
        first, *times = (time.perf_counter() for _ in tokens(prompt, count))
        return [len(times) / (times[-1] - first) if times else length / (first - start)]

    take_turns(rate, rate if compiles else lambda: list(tokens(prompt[:64], count)))


def write_gguf(model: str, kind: str, file: Path) -> None:
    """Every matrix has the type `kind`. There is no vocabulary, as only ids are used."""
    import gguf

    from extra.loading.checkpoint import open_checkpoint
    from extra.models.llama import LlamaConfig

    checkpoint, writer = open_checkpoint(model, LlamaConfig), gguf.GGUFWriter(file, "llama")
    config, block_type = checkpoint.config, gguf.GGMLQuantizationType[kind]
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, lazy in checkpoint.weights.items():
        weight, name = lazy.read().astype(np.float32), names.get_name(name, (".weight",)) or name
        if "attn_q" in name or "attn_k" in name:  # GGUF keeps RoPE's pairs side by side
            halves = weight.reshape(-1, 2, config.head_dim // 2, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        if weight.ndim == 1:
            writer.add_tensor(name, weight)
        else:
            writer.add_tensor(name, gguf.quantize(weight, block_type), raw_dtype=block_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def text_minigrad(work: str, file: str, kind: str) -> None:
    from spot_check import checked

    from extra.models.llama import LlamaForCausalLM

    dtype = {"F16": "float16", "BF16": "bfloat16"}.get(kind)
    model = LlamaForCausalLM.from_pretrained(file, dtype=dtype)
    time_text(work, lambda prompt, count: model.stream(prompt, count, eos_token_id=[]), True)
    model.release_cache()
    with checked():
        length, count = LENGTHS[work]
        list(model.stream(list(range(length)), count, eos_token_id=[]))


def text_peer(work: str, file: str) -> None:
    import llama_cpp

    threads = dict.fromkeys(("n_threads", "n_threads_batch"), int(os.environ["THREADS"]))
    model = llama_cpp.Llama(
        file, n_ctx=sum(LENGTHS[work]), flash_attn=True, verbose=False, **threads
    )

    def tokens(ids: list[int], count: int) -> Iterator[object]:
        model.reset()
        for _ in range(count):
            model.eval(ids)
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            yield (ids := [int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())])

    time_text(work, tokens, False)


def time_product(multiply: Callable[[], object]) -> None:
    take_turns(lambda: [2e-9 * SIDE**3 / min(seconds(multiply) for _ in range(3))], multiply)


def time_bert(*runs: Callable[[], object]) -> None:
    take_turns(lambda: [1e3 * seconds(run) for run in runs], lambda: [run() for run in runs * 2])


def _matrices() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((2, SIDE, SIDE), np.float32)


def matmul_minigrad() -> None:
    from spot_check import checked

    from minigrad import Tensor

    left, right = (Tensor(each).realize() for each in _matrices())
    with checked():
        (left @ right).realize()
    time_product(lambda: (left @ right).realize())


def matmul_peer() -> None:
    left, right = _matrices()
    time_product(lambda: left @ right)


def _bert_inputs() -> list[np.ndarray]:
    """Ids, a mask and labels."""
    random = np.random.default_rng(0)
    mask = np.arange(BATCH[1]) < random.integers(BATCH[1] // 2, BATCH[1] + 1, (BATCH[0], 1))
    return [random.integers(0, 30000, BATCH), mask.astype(int), random.integers(0, 2, BATCH[0])]


def bert_minigrad() -> None:
    from spot_check import check

    from extra.models.bert import BertForSequenceClassification
    from minigrad import Tensor, TinyJit, nn

    model, inputs = BertForSequenceClassification(**BERT), list(map(Tensor, _bert_inputs()))
    optimizer = nn.optim.AdamW(nn.state.get_parameters(model), 1e-5)

    @TinyJit
    def forward(ids: Tensor, mask: Tensor) -> Tensor:
        with Tensor.test():
            return model(ids, mask).realize()

    @TinyJit
    def step(ids: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        with Tensor.train():
            optimizer.zero_grad()
            loss = model(ids, mask).cross_entropy(labels)
            loss.backward()
            return loss.realize(*optimizer.schedule_step())

    time_bert(lambda: forward(*inputs[:2]).numpy(), lambda: step(*inputs).item())
    check(forward, *inputs[:2])
    check(step, *inputs)


def bert_peer() -> None:
    import torch
    from peer_imports import transformers

    torch.set_num_threads(int(os.environ["THREADS"]))
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**BERT))
    ids, mask, labels = map(torch.tensor, _bert_inputs())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        model.train()(ids, mask, labels=labels).loss.backward()
        optimizer.step()

    forward = torch.inference_mode()(lambda: model.eval()(ids, mask))
    time_bert(forward, step)


def import_time(module: str) -> float:
    code = f"from time import perf_counter as now; t = now(); import {module}; print(now() - t)"
    with tempfile.TemporaryDirectory() as folder:  # the first run leaves bytecode, as pip would
        settings = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", code]
        runs = (subprocess.check_output(command, env=settings) for _ in range(1 + 3 * RUNS))
        return 1e3 * min(map(float, runs))


def alternate(*sides: list[str]) -> list[list[float]]:
    """Each side's medians, or nothing if it fails. A side is an interpreter, the name of a function
    here, and its arguments."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    runs: dict[Any, list[list[float]]] = {}
    for python, *call in sides:
        runs[side := subprocess.Popen([python, __file__, "--side", *call], **pipes)] = []
        side.stdout.readline()
    for side in [*runs] * RUNS:
        with contextlib.suppress(BrokenPipeError):
            os.write(side.stdin.fileno(), b"\n")
            runs[side] += [json.loads(line)] if (line := side.stdout.readline()) else []
    for side in runs:
        side.communicate()
    return [[] if side.returncode else np.median(own, 0).tolist() for side, own in runs.items()]


def report(works: list[str], unit: str, peer: str, ours: list[float], theirs: list[float]) -> None:
    if not ours:
        sys.exit(1)
    for place, (work, figure) in enumerate(zip(works, ours, strict=True)):
        line = f"{work:28} {figure:8.1f} {unit:8}"
        if theirs:
            line += f" {peer:10} {theirs[place]:8.1f}   ratio {figure / theirs[place]:.2f}"
        print(line, flush=True)


def main(works: list[str]) -> None:
    from minigrad import Device
    from minigrad.runtime.cpu.compiler import processor_description

    known = [*LENGTHS, "matmul", "bert", "import"]
    if unknown := [work for work in works if work not in known]:
        sys.exit(f"error: {unknown[0]!r} is not one of {', '.join(known)}")
    works, threads = works or known, str(Device["CPU"].target.processors)
    for name in ("THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[name] = threads
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they would hold NumPy back
        os.environ.pop(name, None)
    os.environ["DEV"] = "CPU"
    print(f"{threads} threads on", " ".join(processor_description().split("flags")[0].split()))
    python, model = sys.executable, os.getenv("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    texts = [work for work in LENGTHS if work in works]
    for kind in os.getenv("TYPES", "F16,Q8_0,Q4_0").split(",") if texts else ():
        with tempfile.TemporaryDirectory() as folder:
            write_gguf(model, kind, file := Path(folder, "model.gguf"))
            for work in texts:
                peer = [os.getenv("LLAMA_PYTHON", python), "text_peer", work, str(file)]
                ours = [python, "text_minigrad", work, str(file), kind]
                figures = alternate(ours, peer)
                report([f"{work}, {kind}"], "tokens/s", "llama.cpp", *figures)
    if "matmul" in works:
        figures = alternate([python, "matmul_minigrad"], [python, "matmul_peer"])
        report([f"{SIDE}^3 float32 matmul"], "GFLOP/s", "NumPy", *figures)
    if "bert" in works:
        figures = alternate([python, "bert_minigrad"], [python, "bert_peer"])
        report(["BERT forward, 8x128", "BERT training step, 8x128"], "ms", "PyTorch", *figures)
    if "import" in works:
        report(["import"], "ms", "NumPy", [import_time("minigrad")], [import_time("numpy")])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--side"]:
        try:
            globals()[sys.argv[2]](*sys.argv[3:])
        except ModuleNotFoundError as error:
            sys.exit(f"{sys.argv[2]} is left out: {error}")
    else:
        main(sys.argv[1:])
