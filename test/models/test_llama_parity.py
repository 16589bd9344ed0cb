"""float16 error against transformers' own, at any size; and SmolLM2 in float32.

CHECKPOINT_DIR names real weights: a Hugging Face folder, or one that holds llama/7B-hf (and so on),
perhaps with Meta's llama/7B beside it.
"""

import contextlib
import dataclasses
import gc
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support.data import model_folder, shared_file
from support.llama import assert_close, random_ids, reference_logits

from extra.cli import main
from extra.models.llama import LlamaConfig, LlamaForCausalLM
from extra.tokenizer import Tokenizer
from minigrad import Device, GlobalCounters, Tensor, getenv, nn
from minigrad.ir.node import stored
from minigrad.runtime.buffer import Buffer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = LlamaConfig(
    vocab_size=512,
    hidden_size=128,
    intermediate_size=352,
    num_hidden_layers=3,
    num_attention_heads=2,
)
LLAMA_13B = LlamaConfig(
    hidden_size=5120, intermediate_size=13824, num_hidden_layers=40, num_attention_heads=40
)
PROMPT, NEW = 100, 50


def torch_device():
    return "cuda" if Device.DEFAULT == "CUDA" and not getenv("EMULATE_GPU") else "cpu"


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def in_float32(model):
    """Widens each part only while it runs, so that 13B needs no more room than in float16."""

    def widen(part, _):
        part.float()

    def narrow(part, *_):
        part.half()

    with contextlib.ExitStack() as hooks:
        inner = model.model
        for part in (inner.embed_tokens, *inner.layers, inner.norm, model.lm_head):
            hooks.enter_context(part.register_forward_pre_hook(widen))
            hooks.enter_context(part.register_forward_hook(narrow))
        yield


@torch.no_grad()
def run_transformers(model, generation):
    """Inputs, and transformers' results on them in float16 and in float32."""
    size = model.config.vocab_size
    ids = torch.tensor(random_ids(2, 256, vocab_size=size), device=model.device)

    def forward(ids):
        hidden = model.model(ids, use_cache=False).last_hidden_state
        return hidden.float().cpu().numpy(), model.lm_head(hidden).float().cpu().numpy()

    results = {"ids": ids.cpu().numpy(), "half": forward(ids)}
    with in_float32(model):
        results["exact"] = forward(ids)
    if generation:
        model.generation_config = transformers.GenerationConfig()  # greedy, and never ending
        prompt = ids[:1, :PROMPT]
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=NEW,
            eos_token_id=None,
            return_dict_in_generate=True,
            output_logits=True,
        )
        results["sequences"] = output.sequences.cpu().numpy()
        results["scores"] = torch.stack(output.logits, 1).float().cpu().numpy()
        with in_float32(model):
            results["exact scores"] = forward(output.sequences)[1][:, PROMPT - 1 : -1]
    return results


def move_weights(theirs, ours):
    """Hands each weight over without leaving the device, and frees PyTorch's."""
    backend, targets = Device[ours.device], nn.state.get_state_dict(ours)
    if theirs.device.type == "cuda":
        torch.cuda.synchronize()
    for name, weight in theirs.named_parameters():
        target = targets.pop(name)
        assert weight.is_contiguous() and weight.dtype == torch.float16
        if weight.is_cuda or ours.device == "CPU":
            buffer = Buffer(backend, weight.nbytes)
            backend.copy(buffer.address, weight.data_ptr(), weight.nbytes)
            backend.synchronize()
            node = stored(buffer, target.dtype, tuple(weight.shape), ours.device)
            target.replace(Tensor._computed(node))
        else:
            target.replace(Tensor(weight.detach().numpy()))
        weight.data = weight.new_empty(0)
        if name.endswith("0.input_layernorm.weight"):
            torch.cuda.empty_cache()
    assert not targets


def distance(left, right):
    return np.abs(left.astype(np.float32) - right.astype(np.float32)).max()


def check_bounds(model, results):
    """Prints every error as a multiple of transformers' own before it judges any."""
    ids, ratios = Tensor(results["ids"].astype(np.int32)), {}
    outputs = model.model(ids).numpy(), model(ids).numpy()
    for name, ours, half, exact in zip(
        ("hidden states", "logits"), outputs, results["half"], results["exact"], strict=True
    ):
        ratios[name] = distance(ours, exact) / distance(half, exact), 3
    if "sequences" in results:
        sequences, exact = results["sequences"], results["exact scores"]
        assert sequences.shape == (1, PROMPT + NEW)
        options = {"teacher_outputs": sequences, "output_scores": True}
        plain, graphed = (
            np.stack([step.numpy() for step in output.scores], 1)
            for graph in (False, True)
            for output in [model.generate(sequences[:, :PROMPT], NEW, graph=graph, **options)]
        )
        parallel = model(sequences).numpy()[:, PROMPT - 1 : -1]
        error = distance(results["scores"], exact)
        ratios["parallel logits"] = distance(parallel, exact) / error, 8
        ratios["step-by-step logits"] = distance(plain, parallel) / error, 2
    print(*(f"{name}: {ratio:.2f} (bound {bound})" for name, (ratio, bound) in ratios.items()))
    assert all(ratio < bound for ratio, bound in ratios.values()), ratios
    if "sequences" in results:
        np.testing.assert_array_equal(graphed, plain)


@pytest.mark.parametrize(
    "config, wide_residual, generation",
    [
        pytest.param(SMALL, True, True, id="small"),
        pytest.param(SMALL, False, False, id="small, float16 residual"),
        pytest.param(LlamaConfig(), True, True, id="7B", marks=pytest.mark.gpu),
        pytest.param(LLAMA_13B, True, False, id="13B", marks=pytest.mark.gpu),
    ],
)
def test_float16_bounds_on_random_weights(config, wide_residual, generation):
    if config is not SMALL and not (torch_device() == "cuda" and torch.cuda.is_available()):
        pytest.skip("needs minigrad and PyTorch both on the GPU")
    free_memory()
    torch.manual_seed(0)
    with torch.device(torch_device() if torch.cuda.is_available() else "cpu"):
        described = transformers.LlamaConfig.from_dict(config.to_dict())
        theirs = transformers.AutoModelForCausalLM.from_config(described, dtype=torch.float16)
    results, before = run_transformers(theirs.eval(), generation), GlobalCounters.mem_used
    config = dataclasses.replace(config, residual_in_fp32=wide_residual)
    ours = LlamaForCausalLM(config, dtype="float16")
    move_weights(theirs, ours)
    del theirs
    free_memory()
    check_bounds(ours, results)
    if config.num_hidden_layers > SMALL.num_hidden_layers and generation:
        weights = sum(weight.nbytes() for weight in nn.state.get_parameters(ours))
        cache = 4 * config.num_hidden_layers * config.hidden_size * (PROMPT + NEW)
        assert GlobalCounters.mem_used - before <= 1.05 * (weights + cache)


def real_checkpoints():
    root = Path(os.environ.get("CHECKPOINT_DIR") or "no such folder")
    found = [root] if (root / "config.json").is_file() else sorted(root.glob("llama/*-hf"))
    skip = pytest.mark.skip(reason="CHECKPOINT_DIR does not name real weights")
    return [pytest.param(each, id=each.name) for each in found] or [pytest.param(None, marks=skip)]


@pytest.mark.parametrize("folder", real_checkpoints())
def test_float16_bounds_on_real_weights(folder):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16)
    device = torch_device() if torch.cuda.is_available() else "cpu"
    results = run_transformers(theirs.to(device).eval(), generation=True)
    del theirs
    free_memory()
    meta = folder.with_name(folder.name.removesuffix("-hf"))
    ours = LlamaForCausalLM.from_pretrained(meta if meta.is_dir() else folder, dtype="float16")
    ours.config.residual_in_fp32 = True
    check_bounds(ours, results)


def test_smollm2_logits_and_64_greedy_tokens():
    folder = model_folder(SMOL)
    question = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]
    prompt = Tokenizer.from_pretrained(folder).encode_chat(question)
    ours = LlamaForCausalLM.from_pretrained(folder, dtype="float32")
    sequences = ours.generate(prompt, 64).numpy()
    assert sequences.shape == (1, len(prompt) + 64)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = reference_logits(theirs.requires_grad_(False), sequences)
    # Each token is transformers' first choice after the ones before it.
    assert expected[0, len(prompt) - 1 : -1].argmax(-1).tolist() == sequences[0, -64:].tolist()
    assert_close(ours(sequences), expected, relative=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [2048, 4096])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@torch.no_grad()
def test_smollm2_on_long_texts(dtype, length):
    folder = model_folder(SMOL)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).cuda()
    ids = random_ids(1, length, vocab_size=theirs.config.vocab_size)
    exact = theirs(torch.tensor(ids).cuda()).logits.cpu().numpy()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).cuda()
    rounded = theirs(torch.tensor(ids).cuda()).logits.float().cpu().numpy()
    ours = LlamaForCausalLM.from_pretrained(folder, dtype=dtype)
    allowed = max(2 * distance(rounded, exact), 1e-4 * np.abs(exact).max())
    whole = distance(ours(Tensor(ids)).float().numpy(), exact)
    (last,) = ours.generate(ids, 1, output_scores=True).scores
    print(f"{dtype}, {length}: off by {whole:.3g}, transformers by {distance(rounded, exact):.3g}")
    assert whole < allowed and distance(last.numpy(), exact[:, -1]) < allowed


@pytest.mark.slow
def test_smollm2_perplexity(capsys):
    text = shared_file("data/wikitext2-test.txt")
    folder = model_folder(SMOL)
    assert (
        main(["perplexity", str(folder), str(text), "--windows", "16", "--dtype", "float32"]) == 0
    )
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(27.476, abs=0.01)
