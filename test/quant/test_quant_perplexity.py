"""Quantized real models on WikiText-2. `pytest -s -m slow` prints the figures of the docs."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from support.data import model_folder, shared_file
from support.llama import assert_close
from test_quant_methods import mixed_hqq

from extra import cli
from extra.models.llama import LlamaForCausalLM
from extra.perplexity import compare, perplexity, split_windows, window_losses, word_perplexity
from extra.text_files import read_text
from extra.tokenizer import Tokenizer
from minigrad import Context, Tensor, dtypes
from minigrad.quant import GPTQConfig, HqqConfig, Int4WeightOnlyGPTQQuantizer, MultiTensor

pytestmark = pytest.mark.slow
SMOL, ROOT = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parents[2]
# The perplexity that other implementations reach: NumPy, hqq 0.2.8 and IST-DASLab/gptq.
OTHERS = {
    "rtn4": 36.43,
    "rtn4:zero=float": 38.55,
    "hqq8:quant_zero=false": 27.54,
    "hqq4:quant_zero=false": 34.06,
    "hqq4": 34.06,
    "hqq4:quant_zero=false:axis=1": 38.09,
    "hqq3:g32:quant_zero=false:axis=1": 105.3,
}


def windows(folder, part, count, length=512):
    text = read_text(shared_file(f"data/wikitext2-{part}.txt"))
    return split_windows(Tokenizer.from_pretrained(folder).encode(text, False), length, count)


def measure(label, folder, quant=None):
    test = windows(folder, "test", 16)
    model = LlamaForCausalLM.from_pretrained(folder, dtype="float32", quant=quant)
    result = perplexity(window_losses(model, test, model.device))
    print(f"\n{label}: {result:.3f}")
    return result


@pytest.mark.parametrize("spec", OTHERS)
def test_methods_without_calibration(spec):
    assert measure(spec, model_folder(SMOL), spec) <= 1.02 * OTHERS[spec]


@pytest.mark.parametrize(
    "act_order, clip, theirs",
    [(False, False, 34.23), (True, False, 32.54), (True, True, 31.77)],
)
def test_gptq_as_published(act_order, clip, theirs):
    calibration = list(windows(folder := model_folder(SMOL), "valid", 32)[:, None])
    config = GPTQConfig(act_order=act_order, clip=clip, fit_float=False, calibration=calibration)
    assert measure(config, folder, config) <= 1.02 * theirs


def test_gptq_in_torchaos_format():
    calibration = list(windows(folder := model_folder(SMOL), "valid", 32)[:, None])
    config = GPTQConfig(zero="float", act_order=False, calibration=calibration)
    assert measure(config, folder, config) <= 31.0


def test_the_command_with_its_defaults(tmp_path):
    words = [model_folder(SMOL), tmp_path / "out", "--method", "gptq", "--dtype", "float32"]
    words += ["--calibration", shared_file("data/wikitext2-valid.txt")]
    assert cli.main(["quantize", *map(str, words)]) == 0
    assert measure("minigrad quantize --method gptq", tmp_path / "out") <= 31.0


def python_windows(folder):
    names = "argparse ast calendar configparser difflib fractions heapq inspect pathlib random"
    files = (Path(sysconfig.get_path("stdlib"), f"{name}.py") for name in names.split())
    text = "".join(file.read_text("utf-8")[10000:12500] for file in files if file.is_file())
    return split_windows(Tokenizer.from_pretrained(folder).encode(text, False), 512, 8)


@pytest.mark.parametrize("bits", [4, 3])
def test_tuned_against_gptq(bits, tmp_path):
    folder, found = model_folder(SMOL), {}
    reference = LlamaForCausalLM.from_pretrained(folder, dtype="float32")
    texts = {"WikiText": windows(folder, "test", 16), "Python": python_windows(folder)}
    for method in ("gptq", "tuned"):
        words = [folder, tmp_path / method, "--method", method, "--dtype", "float32"]
        words += ["--bits", bits, "--calibration", shared_file("data/wikitext2-valid.txt")]
        assert cli.main(["quantize", *map(str, words)]) == 0
        model = LlamaForCausalLM.from_pretrained(tmp_path / method, dtype="float32")
        for name, text in texts.items():
            losses, _, divergences, _ = compare(model, reference, text, model.device)
            found[method, name] = perplexity(losses), np.mean(divergences)
            print(f"\n{method}, {bits} bits, {name}: perplexity and KL {found[method, name]}")
    assert all(found["tuned", name][1] <= 0.7 * found["gptq", name][1] for name in texts)
    assert bits < 4 or found["tuned", "WikiText"][0] <= 29.0


def test_lora_lowers_the_held_out_loss(tmp_path):
    command = [ROOT / "examples/finetune_lora.py", shared_file("data/wikitext2-valid.txt")]
    command += ["--model", model_folder(SMOL), "--save", tmp_path / "adapters.safetensors"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    output = subprocess.check_output([sys.executable, *command], text=True, env=environment)
    print(output)
    before, after = (float(line.split()[-1]) for line in output.splitlines())
    assert after < before - 0.1 and (tmp_path / "adapters.safetensors").is_file()


@pytest.mark.gpu
def test_two_kernels_agree_on_a_published_gptq_checkpoint():
    model = LlamaForCausalLM.from_pretrained(model_folder("TheBloke/Llama-7B-GPTQ"), dtype="half")
    layer, x = model.model.layers[0].self_attn.q_proj, Tensor.randn(1, 2048, 4096, dtype="half")
    with Context(QUANT_KERNEL="fused"):
        fused = layer(x.realize()).numpy()
    assert_close(layer(x), fused, 2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config, dtype", [(HqqConfig(8, quant_zero=False), "float16"), (mixed_hqq(), "bfloat16")]
)
def test_hqq_on_tinyllama(config, dtype):
    folder = model_folder("TinyLlama/TinyLlama-1.1B-Chat-v1.0")
    model = LlamaForCausalLM.from_pretrained(folder, dtype=dtype, quant=config)
    logits = model(Tensor.zeros(1, 1024, dtype=dtypes.int32))
    assert logits.shape[:2] == (1, 1024) and logits.dtype.name == dtype
    assert logits.isfinite().all().item()


@pytest.mark.gpu
def test_gptq_on_llama_2_chat():
    """torchao's test: 100 tokens of calibration, and the test set's first article."""
    folder = model_folder("meta-llama/Llama-2-7b-chat-hf")
    model, tokenizer = (
        LlamaForCausalLM.from_pretrained(folder, dtype="bfloat16"),
        Tokenizer.from_pretrained(folder),
    )
    Int4WeightOnlyGPTQQuantizer().quantize(
        model, MultiTensor(Tensor(windows(folder, "test", 1, 100)))
    )
    article = read_text(shared_file("data/wikitext2-test.txt")).partition(" = Du Fu = ")[0]
    test = split_windows(ids := tokenizer.encode(article), len(ids))
    assert word_perplexity(window_losses(model, test, model.device), test, tokenizer.decode) < 7.77
