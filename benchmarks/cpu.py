"""Times the CPU back end beside llama.cpp, NumPy and PyTorch, on the same number of threads.

    python benchmarks/cpu.py [decode] [matmul] [bert] [import]

Each measurement has a process of its own, and is the best of CNT (3) runs. Settings: THREADS, MODEL
(a Llama, which is written as GGUF files that both sides load), TOKENS (128, after a prompt of 64),
LAYERS (of BERT, 12), and LLAMA_PYTHON (an interpreter that has llama-cpp-python, if this one does
not). A peer that is not installed is left out.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

RUNS, TOKENS = int(os.getenv("CNT", 3)), int(os.getenv("TOKENS", 128))
PROMPT, SIDE, BATCH = list(range(1000, 1064)), 2048, (8, 128)
BERT = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
BERT["num_hidden_layers"] = int(os.getenv("LAYERS", 12))
_GGUF_NAMES = {"F16": "16-bit", "Q8_0": "Q8_0", "Q4_0": "Q4_0"}


def best_seconds(run: Callable[[], object], warm_ups: int, runs: int = RUNS) -> float:
    times = []
    for _ in range(warm_ups + runs):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times[warm_ups:])


def token_rate(tokens: Callable[[], Iterator[object]]) -> float:
    """From the first token, which ends the prompt's work, to the last."""
    runs = ([time.perf_counter() for _ in tokens()] for _ in range(1 + RUNS))
    return max((len(times) - 1) / (times[-1] - times[0]) for times in runs)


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


def decode_minigrad(file: str, kind: str) -> list[float]:
    from spot_check import checked

    from extra.models.llama import LlamaForCausalLM

    model = LlamaForCausalLM.from_pretrained(file, dtype="float16" if kind == "F16" else None)
    rate = token_rate(lambda: model.stream(PROMPT, TOKENS + 1, eos_token_id=[]))
    model.release_cache()
    with checked():
        list(model.stream(PROMPT, TOKENS + 1, eos_token_id=[]))
    return [rate]


def decode_peer(file: str, kind: str) -> list[float]:
    import llama_cpp

    threads, context = int(os.environ["THREADS"]), len(PROMPT) + TOKENS + 1
    model = llama_cpp.Llama(
        file, n_ctx=context, n_threads=threads, n_threads_batch=threads, verbose=False
    )

    def tokens() -> Iterator[object]:
        model.reset()
        ids = PROMPT
        for _ in range(TOKENS + 1):
            model.eval(ids)
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            yield (ids := [int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())])

    return [token_rate(tokens)]


def _matrices() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((2, SIDE, SIDE), np.float32)


def matmul_minigrad() -> list[float]:
    from spot_check import checked

    from minigrad import Tensor

    left, right = (Tensor(each).realize() for each in _matrices())
    with checked():
        (left @ right).realize()
    return [2e-9 * SIDE**3 / best_seconds(lambda: (left @ right).realize(), 1, 4 * RUNS)]


def matmul_peer() -> list[float]:
    left, right = _matrices()
    return [2e-9 * SIDE**3 / best_seconds(lambda: left @ right, 1, 4 * RUNS)]


def _bert_inputs() -> list[np.ndarray]:
    """Ids, a mask and labels."""
    random = np.random.default_rng(0)
    mask = np.arange(BATCH[1]) < random.integers(BATCH[1] // 2, BATCH[1] + 1, (BATCH[0], 1))
    return [random.integers(0, 30000, BATCH), mask.astype(int), random.integers(0, 2, BATCH[0])]


def bert_minigrad() -> list[float]:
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

    runs = (lambda: forward(*inputs[:2]).numpy(), lambda: step(*inputs).item())
    times = [1e3 * best_seconds(run, 2) for run in runs]
    check(forward, *inputs[:2])
    check(step, *inputs)
    return times


def bert_peer() -> list[float]:
    import torch
    from transformers import BertConfig, BertForSequenceClassification

    torch.set_num_threads(int(os.environ["THREADS"]))
    model = BertForSequenceClassification(BertConfig(**BERT))
    ids, mask, labels = map(torch.tensor, _bert_inputs())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        model.train()(ids, mask, labels=labels).loss.backward()
        optimizer.step()

    forward = torch.inference_mode()(lambda: model.eval()(ids, mask))
    return [1e3 * best_seconds(run, 1) for run in (forward, step)]


def import_time(module: str) -> float:
    code = f"from time import perf_counter as now; t = now(); import {module}; print(now() - t)"
    with tempfile.TemporaryDirectory() as folder:  # the first run leaves bytecode, as pip would
        settings = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", code]
        runs = (subprocess.check_output(command, env=settings) for _ in range(1 + 3 * RUNS))
        return 1e3 * min(map(float, runs))


def measure(function: Callable[..., list[float]], *arguments: str, python: str = "") -> list[float]:
    """Nothing if it fails, with the reason on standard error."""
    command = [python or sys.executable, __file__, "--measure", function.__name__, *arguments]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        reason = finished.stderr.strip().rpartition("\n")[2] or f"status {finished.returncode}"
        print(f"{function.__name__} failed: {reason}", file=sys.stderr)
        return []
    return json.loads(finished.stdout.splitlines()[-1])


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

    known = ["decode", "matmul", "bert", "import"]
    if unknown := [work for work in works if work not in known]:
        sys.exit(f"error: {unknown[0]!r} is not one of {', '.join(known)}")
    works, threads = works or known, str(Device["CPU"].target.processors)
    for name in ("THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[name] = threads
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they would hold NumPy back
        os.environ.pop(name, None)
    os.environ["DEV"] = "CPU"
    print(f"{threads} threads")
    for kind, name in _GGUF_NAMES.items() if "decode" in works else ():
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "model.gguf")
            write_gguf(os.getenv("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"), kind, file)
            ours = measure(decode_minigrad, str(file), kind)
            theirs = measure(decode_peer, str(file), kind, python=os.getenv("LLAMA_PYTHON", ""))
        report([f"decode, {name}"], "tokens/s", "llama.cpp", ours, theirs)
    if "matmul" in works:
        figures = measure(matmul_minigrad), measure(matmul_peer)
        report([f"{SIDE}^3 float32 matmul"], "GFLOP/s", "NumPy", *figures)
    if "bert" in works:
        figures = measure(bert_minigrad), measure(bert_peer)
        report(["BERT forward, 8x128", "BERT training step, 8x128"], "ms", "PyTorch", *figures)
    if "import" in works:
        report(["import"], "ms", "NumPy", [import_time("minigrad")], [import_time("numpy")])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    else:
        main(sys.argv[1:])
