"""Models exported to GGUF, compressed-tensors and GPTQ, read by those formats' own programs."""

import json
import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import transformers
from support.data import model_folder
from support.llama import (
    assert_close,
    random_ids,
    reference_logits,
    reference_model,
    train_sentencepiece,
)
from support.quant import normal, on_the_host, uncompiled, values  # noqa: F401
from support.quant_peers import in_transformers

from extra import cli
from extra.export.gguf import save_gguf
from extra.export.gguf_tokenizer import tokenizer_metadata
from extra.models.llama import LlamaConfig, LlamaForCausalLM
from extra.perplexity import perplexity, split_windows
from extra.tokenizer import Tokenizer
from minigrad import Tensor
from minigrad.formats.gguf_blocks import WRITTEN, block_for, to_blocks
from minigrad.quant import RoundingConfig, compute_error, quantize_
from minigrad.quant.api import to_config

pytestmark = pytest.mark.usefixtures("uncompiled")
IDS, TEXT = random_ids(2, 7), "the quick brown fox saw the other lazy dog jump over 12 čats. "
CALIBRATED = ["--calibration", "TEXT", "--samples", 2, "--seq-len", 16, "--block-size", 32]
TUNED = ["--method", "tuned", *CALIBRATED, "--block-steps", 1, "--distil-steps", 1]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = train_sentencepiece(tmp_path_factory.mktemp("source"))
    transformers.logging.disable_progress_bar()
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
    reference_model(vocab_size=304, num_hidden_layers=1, **sizes).save_pretrained(folder)
    (folder / "text.txt").write_text(TEXT * 30)
    return folder


@pytest.fixture
def quantize(source, capsys):
    def run(out, *words):
        words = [source / "text.txt" if word == "TEXT" else word for word in words]
        return cli.main(["quantize", *map(str, (source, out, *words))]), *capsys.readouterr()

    return run


@pytest.mark.parametrize("name", WRITTEN)
def test_blocks_are_read_by_the_gguf_package(name):
    matrix = normal(6, 512) * np.float32([[1], [1e-2], [30], [0], [1], [1e-7]])
    matrix[4] = np.abs(matrix[4]) + 1
    weight = RoundingConfig(gguf_type=name, clip=True).quantize(Tensor(matrix)).realize()
    kind, block = gguf.GGMLQuantizationType[name], block_for(weight)
    assert (
        block.name == name
        and 8 * weight.nbytes() <= 1.1 * matrix.size * 8 * block.nbytes / block.weights
    )
    np.testing.assert_allclose(
        gguf.dequantize(to_blocks(block, weight), kind), values(weight), 1e-6, 1e-7
    )
    ours = compute_error(Tensor(matrix[:3]), weight[:3])
    assert ours > 6 * block.dtype.bits - 4
    if not name.endswith("K"):  # which the package cannot make
        theirs = gguf.dequantize(gguf.quantize(matrix[:3], kind), kind)
        assert ours >= compute_error(Tensor(matrix[:3]), Tensor(theirs))


@pytest.mark.parametrize(
    "spec, name", [("rtn4:g128", "Q4_1"), ("int8", "Q8_0"), ("hqq5:axis=1", "Q5_1")]
)
def test_longer_groups_are_spread_over_blocks(spec, name):
    weight = to_config(spec).quantize(Tensor(normal(4, 192))).realize()
    found = gguf.dequantize(to_blocks(block_for(weight), weight), gguf.GGMLQuantizationType[name])
    assert_close(found, values(weight), 2e-3)


@pytest.mark.parametrize(
    "words", [[], slow(["--gguf-type", "q4_0", *CALIBRATED]), slow(TUNED)], ids=len
)
def test_quantize_to_gguf(words, quantize, source, tmp_path):
    status, table, _ = quantize(out := tmp_path / "model.gguf", *words)
    assert status == 0 and "lm_head" in table and list(tmp_path.iterdir()) == [out]
    types = {each.name: each.tensor_type.name for each in gguf.GGUFReader(out).tensors}
    wanted = ["Q4_0", "Q4_0"] if "q4_0" in words else ["Q4_K", "Q5_0"]
    names = ("blk.0.ffn_down", "blk.0.attn_q", "token_embd", "output", "output_norm")
    assert [types[f"{name}.weight"] for name in names] == [*wanted, "Q8_0", "Q8_0", "F32"]
    logits = LlamaForCausalLM.from_pretrained(out, dtype="float32")(IDS)
    assert_close(logits, reference_logits(in_transformers(tmp_path, gguf_file=out.name), IDS))
    assert compute_error(LlamaForCausalLM.from_pretrained(source)(IDS), logits) > 8
    assert Tokenizer.from_pretrained(out).encode(TEXT) == Tokenizer.from_pretrained(source).encode(
        TEXT
    )
    assert quantize(out)[0] == 1


LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 16}
ARCHITECTURES = [
    {"rope_scaling": LLAMA_3 | ORIGINAL, "tie_word_embeddings": True},
    {"rope_scaling": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL},
    *({"model_type": name} for name in ("qwen2", "qwen3", "phi3")),
    {"model_type": "smollm3", "num_hidden_layers": 4},
    {"model_type": "gemma2", "query_pre_attn_scalar": 16, "sliding_window": 8},
    {"model_type": "gemma3_text", "query_pre_attn_scalar": 16, "num_hidden_layers": 6},
    {"model_type": "mixtral", "num_local_experts": 3},
    {
        "model_type": "qwen3_moe",
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "moe_intermediate_size": 32,
    },
]


def small(**settings):
    sizes = {"vocab_size": 304, "hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"max_position_embeddings": 64, "initializer_range": 0.15}
    return LlamaForCausalLM(LlamaConfig(**sizes | settings))


def exported(settings, source, file):
    quantize_(model := small(**settings), "rtn8:gguf_type=Q8_0")
    save_gguf(model, Tokenizer.from_pretrained(source), file)
    return model


@pytest.mark.parametrize("settings", ARCHITECTURES, ids=lambda s: s.get("model_type", "llama"))
def test_each_architecture_comes_back_from_gguf(settings, source, tmp_path):
    model = exported(settings, source, file := tmp_path / "model.gguf")
    assert_close(LlamaForCausalLM.from_pretrained(file, dtype="float32")(IDS), model(IDS).numpy())


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="needs llama.cpp's programs")
@pytest.mark.parametrize("settings", ARCHITECTURES, ids=lambda s: s.get("model_type", "llama"))
def test_llama_cpp_predicts_the_same(settings, source, tmp_path):
    model = exported(settings, source, file := tmp_path / "model.gguf")
    command = ["llama-perplexity", "-m", file, "-f", source / "text.txt", "-c", 32, "--chunks", 8]
    run = subprocess.run(
        [*map(str, command), "-b", "32", "-t", "1"],
        capture_output=True,
        text=True,
        errors="replace",
    )
    # The figure after four windows: it may exit before its last lines are written.
    theirs = float(re.search(r"\[4\]([\d.]+)", run.stdout + run.stderr)[1])
    tokenizer = Tokenizer.from_pretrained(source)
    windows = split_windows(tokenizer.encode(TEXT * 30), 32, 4)
    windows[:, 0] = tokenizer.bos_token_id  # it starts each window so, and scores the second half
    loss = model(windows)[:, 16:-1].sparse_categorical_crossentropy(Tensor(windows[:, 17:]))
    assert theirs == pytest.approx(perplexity([loss.item()]), 0.02)


@pytest.mark.parametrize(
    "settings, spec, message",
    [
        ({}, "nf4", "q_proj.weight: none of the GGUF types .* holds q4_g64_table"),
        ({}, "rtn4:g16", "holds q4_g16_integer"),
        ({"hidden_act": "gelu"}, "int8", "llama cannot hold this model's hidden_act"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "int8", "model's RoPE"),
        ({"model_type": "gemma2"}, "int8", "query_pre_attn_scalar"),
    ],
)
def test_what_gguf_cannot_hold_is_refused_by_name(settings, spec, message, source, tmp_path):
    quantize_(model := small(**settings), spec)
    with pytest.raises(ValueError, match=message):
        save_gguf(model, Tokenizer.from_pretrained(source), tmp_path / "model.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_real_tokenizers_in_gguf():
    for name, rule in (
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"),
        ("openai-community/gpt2", "gpt-2"),
    ):
        tokenizer = Tokenizer.from_pretrained(model_folder(name))
        assert tokenizer_metadata(tokenizer, tokenizer.vocab_size + 3)["tokenizer.ggml.pre"] == rule
    words = Tokenizer.from_pretrained(model_folder("sentence-transformers/all-MiniLM-L6-v2"))
    with pytest.raises(ValueError, match="cannot hold this tokenizer: its model is WordPiece"):
        tokenizer_metadata(words, words.vocab_size)


@pytest.mark.parametrize(
    "specs",
    [
        ["rtn4:g32"],
        ["rtn4:g32:zero=symmetric:skip_modules=down_proj"],
        ["int8"],
        ["fp8"],
        ["fp8:g32:inputs=float"],
        ["rtn3:g32", "rtn5"],
    ],
    ids="+".join,
)
@pytest.mark.usefixtures("on_the_host")
def test_transformers_reads_our_compressed_tensors(specs, source, tmp_path):
    model = LlamaForCausalLM.from_pretrained(source)
    if len(specs) > 1:
        quantize_(model, specs[0], lambda _, name: "self_attn" in name)
    quantize_(model, specs[-1], (lambda _, name: "mlp" in name) if len(specs) > 1 else None)
    model.save_pretrained(tmp_path, format="compressed-tensors")
    assert_close(model(IDS), reference_logits(in_transformers(tmp_path), IDS))
    assert_close(LlamaForCausalLM.from_pretrained(tmp_path)(IDS), model(IDS).numpy(), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("words", [CALIBRATED, [*TUNED, "--bits", 3.5]], ids=["gptq", "tuned"])
def test_quantize_to_compressed_tensors(words, quantize, tmp_path):
    assert quantize(tmp_path / "out", "--format", "compressed-tensors", *words)[0] == 0
    ours = LlamaForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(ours(IDS), reference_logits(in_transformers(tmp_path / "out"), IDS))


@pytest.mark.parametrize("zero, version", [("integer", "gptq_v2"), ("symmetric", "gptq")])
def test_gptq_files_have_the_version_that_gptqmodel_accepts(zero, version, quantize, tmp_path):
    status, _, notes = quantize(tmp_path / "out", "--format", "gptq", "--zero", zero)
    settings = json.loads((tmp_path / "out/quantize_config.json").read_text())
    assert (status, settings["checkpoint_format"]) == (0, version)
    assert ("vLLM" in notes) == (zero != "symmetric")


def test_transformers_refuses_our_own_format(quantize, tmp_path):
    assert quantize(tmp_path / "out")[0] == 0
    with pytest.raises(ValueError, match="quant_method"):
        in_transformers(tmp_path / "out")


@pytest.mark.parametrize(
    "words, message",
    [
        ("--format gptq --skip-modules lm_head down_proj", "down_proj: other programs read"),
        ("--format gptq --skip-modules", "lm_head: other programs read"),
        ("--format gptq --method tuned --bits 3.5", "2, 3, 4 or 8 bits, not 3.5"),
        ("--format compressed-tensors --zero float", "rules out .* --zero float"),
        ("--format compressed-tensors --group-size 48", "q_proj: .* 48 must divide its 64"),
        (
            "--format compressed-tensors --no-static-groups --calibration TEXT --seq-len 8",
            "act-order",
        ),
        ("--format gguf --bits 3", "gguf cannot have 3 bits"),
        ("--gguf-type Q4_0 --bits 8", "Q4_0 cannot have 8 bits"),
        ("--gguf-type Q4_0 --format gptq", "not an option of --format gptq"),
        ("--format gguf --method hqq", "rules out hqq"),
        ("--bits 3.5", "needs --method tuned"),
        ("--method tuned --bits 1.5 --calibration TEXT", "only from 2 to 8"),
        ("--method tuned --block-steps -1 --calibration TEXT", "block_steps must be"),
    ],
)
def test_refusals_come_before_the_work(words, message, quantize, tmp_path, monkeypatch):
    monkeypatch.delattr("extra.commands.quantize.quantize_")
    status, output, error = quantize(tmp_path / "out", *words.split())
    assert (status, output, error.count("\n")) == (1, "", 1) and re.search(message, error)
    assert not list(tmp_path.iterdir())
