"""GPTQ, AWQ and GGUF files, our own, and the commands that read and write them."""

import json
import struct
import time
import tracemalloc

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from support.data import model_folder, shared_file
from support.gguf_models import llama_as_gguf
from support.llama import (
    assert_close,
    edit_json,
    random_ids,
    reference_logits,
    reference_model,
    train_sentencepiece,
)
from support.quant import (  # noqa: F401
    BLOCK_TYPES,
    awq_layer,
    bit_stream,
    gguf_blocks,
    gptq_layer,
    uncompiled,
    values,
    write_gguf,
)

from extra import cli
from extra.commands import quantize
from extra.loading.save_gptq import tensors_for
from extra.models.llama import LlamaForCausalLM
from extra.tokenizer import Tokenizer
from minigrad import Tensor, dtypes
from minigrad.formats.lazy_array import CheckpointError
from minigrad.nn.state import gguf_load, safe_load, safe_save
from minigrad.quant import add_lora, from_awq, from_gptq, to_gptq

pytestmark = pytest.mark.usefixtures("uncompiled")
IDS = random_ids(1, 7)
VECTORS = "awq_gemm_b4 gptq_b2_g32_act gptq_b2 gptq_b3 gptq_b4_g32_act gptq_b4 gptq_b8".split()


@pytest.mark.parametrize("name", VECTORS)
def test_layers_written_by_autogptq_and_autoawq(name):
    name += "" if name.endswith("act") else "_g32" if "awq" in name else "_g32_noact"
    tensors = safe_load(shared_file(f"vectors/{name}.safetensors"))
    parts = [tensors[key] for key in ("qweight", "qzeros", "scales", "g_idx") if key in tensors]
    weight = from_awq(*parts) if "awq" in name else from_gptq(*parts, bits=int(name[6]))
    error = np.abs(values(weight) - tensors["expected_weight"].numpy()).max()
    assert error <= (2**-14 if "awq" in name else 0)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_both_gptq_versions_load_and_save(bits):
    for version, form in enumerate(("gptq", "gptq_v2"), 1):
        tensors, expected = gptq_layer(32, 160, bits, 64, shuffled=True, version=version)
        weight = from_gptq(**tensors, bits=bits, checkpoint_format=form)
        np.testing.assert_array_equal(values(weight), expected)
        np.testing.assert_equal(to_gptq(weight, form), tensors)


def test_groups_of_unequal_sizes():
    tensors, expected = gptq_layer(8, 64, size=16, zeros=[8])
    codes = expected / tensors["scales"][tensors["g_idx"]].T
    tensors["g_idx"] = np.random.default_rng(0).choice([0, 0, 0, 2], 64).astype(np.int32)
    expected, weight = codes * tensors["scales"][tensors["g_idx"]].T, from_gptq(**tensors)
    assert_close(values(weight), expected, 1e-6)
    assert_close(Tensor.eye(64) @ weight.T, expected.T, 1e-6)
    with pytest.raises(ValueError, match="groups differ in size"):
        tensors_for(weight, {"checkpoint_format": "gptq"})
    with pytest.raises(ValueError, match="group_size"):
        from_gptq(**tensors, group_size=0)


def test_zero_points_of_zero():
    zeros = [5, 5, 0, 5, 5, 5, 5, 5]
    tensors, expected = gptq_layer(8, 32, version=2, zeros=zeros)
    weight = from_gptq(**tensors, checkpoint_format="gptq_v2")
    np.testing.assert_equal(to_gptq(weight), tensors)
    with pytest.raises(ValueError, match="gptq_v2"):
        to_gptq(weight, "gptq")
    borrowed = {**tensors, "qzeros": tensors["qzeros"] - 0x11111111}
    np.testing.assert_array_equal(
        values(from_gptq(**borrowed, checkpoint_format="gptqmodel")), expected
    )
    wrapped = {**tensors, "qzeros": bit_stream((np.array([zeros]).T - 1) % 16, 4)}
    np.testing.assert_array_equal(values(from_gptq(**wrapped)), expected)


def write_checkpoint(folder, make, name="model.safetensors"):
    """Returns the float model that it stands for."""
    model = reference_model(hidden_size=64, intermediate_size=96, head_dim=16)
    model.config.save_pretrained(folder)
    tensors = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}
    for seed, (key, weight) in enumerate(model.state_dict().items()):
        if "proj" not in key:
            tensors[key] = weight.numpy()
            continue
        parts, expected = make(*weight.shape, seed=seed)
        weight.copy_(torch.tensor(expected))
        parts["bias"] = np.full(len(weight), 0.5 * ("down" in key), np.float16)
        if "down" in key:
            model.get_submodule(key[:-7]).bias = torch.nn.Parameter(torch.full((64,), 0.5), False)
        tensors |= {key.removesuffix("weight") + part: array for part, array in parts.items()}
    safe_save(tensors, folder / name)
    return model


def act_order(*shape, seed):
    return gptq_layer(*shape, shuffled=True, seed=seed)


def assert_loads_packed(source, reference):
    model = LlamaForCausalLM.from_pretrained(source, dtype="float32")
    assert model.model.layers[1].mlp.up_proj.weight.dtype not in dtypes.all
    assert_close(model(IDS), reference_logits(reference, IDS))
    return model


def test_a_gptq_checkpoint_with_an_old_name(tmp_path):
    reference = write_checkpoint(tmp_path, act_order, "x-GPTQ-4bit.act-order.safetensors")
    edit_json(tmp_path / "quantize_config.json", bits=4, group_size=32, desc_act=False)
    model = assert_loads_packed(tmp_path, reference)
    for form in ("minigrad", "gptq"):
        model.save_pretrained(tmp_path / form, format=form)
        assert_loads_packed(tmp_path / form, reference)
    (tmp_path / "y.safetensors").touch()
    with pytest.raises(CheckpointError, match="x-GPTQ-4bit.act-order.safetensors, y.safetensors"):
        LlamaForCausalLM.from_pretrained(tmp_path)


def test_a_checkpoint_with_a_zero_point_of_zero_is_exported_as_v2(tmp_path):
    def make(*shape, seed):
        return gptq_layer(*shape, version=2, seed=seed, zeros=[5, 5, 0, 5, 5, 5, 5, 5])

    reference = write_checkpoint(tmp_path, make)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "format": "gptq_v2"}
    edit_json(tmp_path / "config.json", quantization_config=settings)
    assert_loads_packed(tmp_path, reference).save_pretrained(tmp_path / "out", format="gptq")
    assert "gptq_v2" in (tmp_path / "out/quantize_config.json").read_text()
    assert_loads_packed(tmp_path / "out", reference)


def test_an_awq_checkpoint(tmp_path):
    reference = write_checkpoint(tmp_path, awq_layer)
    edit_json(
        tmp_path / "quant_config.json", w_bit=4, q_group_size=32, zero_point=True, version="GEMM"
    )
    assert_loads_packed(tmp_path, reference)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"bits": 5}, "bits=5"),
        ({"bits": 8}, r"q_proj does not fit its config \(gptq, 8 bits\): qweight"),
        ({"group_size": 64}, "q_proj .*groups of 64"),
        ({"checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "awq"}, "q_proj does not fit"),
        (
            {"dynamic": {r"+:.*\.1\..*up_proj": {"bits": 2}}},
            r"layers\.1\.mlp\.up_proj does not fit",
        ),
        (None, "no quantize_config.json"),
    ],
)
def test_a_config_that_contradicts_its_tensors(changes, message, tmp_path):
    write_checkpoint(tmp_path, act_order)
    if changes:
        edit_json(tmp_path / "quantize_config.json", **{"bits": 4, "group_size": 32, **changes})
    with pytest.raises(CheckpointError, match=message):
        LlamaForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("bits, version", [(2, 1), (3, 2), (4, 1), (4, 2), (8, 2)])
def test_a_symmetric_checkpoint_labelled_as_the_other_version(bits, version, tmp_path):
    def make(*shape, seed):
        return gptq_layer(*shape, bits, version=version, seed=seed, zeros=[1 << bits - 1])

    reference, file = write_checkpoint(tmp_path, make), tmp_path / "quantize_config.json"
    right, wrong = ("gptq", "gptq_v2") if version == 1 else ("gptq_v2", "gptq")
    edit_json(file, bits=bits, group_size=32, sym=True, checkpoint_format=right)
    assert_loads_packed(tmp_path, reference)
    edit_json(file, checkpoint_format=wrong)
    with pytest.raises(CheckpointError, match=f"q_proj.qzeros .* checkpoint_format '{right}'"):
        LlamaForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_gguf_blocks_match_the_gguf_package(name, tmp_path):
    blocks, expected = gguf_blocks(name, 6, 512)
    path = write_gguf(tmp_path / "a.gguf", {"w": (name, blocks)}, {"words": ["a", "é"], "n": 2.5})
    for source in (path, Tensor(path.read_bytes())):
        metadata, tensors = gguf_load(source)
        assert metadata == {"general.architecture": "llama", "words": ["a", "é"], "n": 2.5}
        assert_close(tensors["w"], expected, 1e-6)
        # Scales of 4 or 6 bits take a byte each, and a table of levels takes 64.
        levels = 64 * (tensors["w"].dtype.code == "table")
        more = {"Q2_K": 16, "Q3_K": 4, "Q4_K": 4, "Q5_K": 4, "IQ4_XS": 2}.get(name, 0)
        assert tensors["w"].nbytes() == blocks.nbytes + levels + more * expected.size // 256


def test_damaged_and_unsupported_gguf_files(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", {"w": ("IQ2_XS", np.zeros((1, 74), np.uint8))})
    with pytest.raises(CheckpointError, match="w has the type IQ2_XS"):
        gguf_load(path)
    whole = write_gguf(path, {"w": np.ones(8, np.float32)}, {"words": ["a"]}).read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(CheckpointError, match="a.gguf"):
            gguf_load(path)


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_a_float_gguf_model_with_shared_heads(kind, tmp_path):
    reference = reference_model(kind)
    llama_as_gguf(tmp_path / "model.gguf", reference)
    model = LlamaForCausalLM.from_pretrained(tmp_path, dtype="float32")
    assert_close(model(IDS), reference_logits(reference, IDS))
    nameless = (tmp_path / "model.gguf").rename(tmp_path / "sha256-0123")
    assert LlamaForCausalLM.from_pretrained(nameless).config == model.config


def test_a_quantized_gguf_model_whose_frequencies_are_divided(tmp_path):
    reference = reference_model(hidden_size=256, intermediate_size=256)
    divisors = np.linspace(1, 3, 16, dtype=np.float32)
    reference.model.rotary_emb.inv_freq /= torch.tensor(divisors)
    path = llama_as_gguf(tmp_path / "m.gguf", reference, "Q4_K", {"rope_freqs.weight": divisors})
    assert_loads_packed(path, reference).save_pretrained(tmp_path / "saved")
    assert_loads_packed(tmp_path / "saved", reference)


TEXT = "The quick  fox's 1234   5 dogs,\n\n  naïve 日本 🦊 "


def assert_same_tokenizer(path, expected, tmp_path):
    ours = Tokenizer.from_pretrained(path)
    ours.save_pretrained(tmp_path / "saved")
    for each in (ours, Tokenizer.from_pretrained(tmp_path / "saved")):
        assert each.encode(TEXT) == expected.encode(TEXT) and each.decode(each.encode(TEXT)) == TEXT
        assert (each.eos_token, each.chat_template) == (expected.eos_token, "{{ messages }}")


def test_an_embedded_sentencepiece_tokenizer(tmp_path):
    expected = Tokenizer.from_pretrained(train_sentencepiece(tmp_path))
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    ids = range(expected.vocab_size)
    kinds = [
        2 if pieces.IsUnknown(i) else 3 if pieces.IsControl(i) else 6 if pieces.IsByte(i) else 1
        for i in ids
    ]
    keys = {"model": "llama", "tokens": [pieces.IdToPiece(i) for i in ids], "token_type": kinds}
    keys |= {"scores": [pieces.GetScore(i) for i in ids], "bos_token_id": 1, "eos_token_id": 2}
    keys = {f"tokenizer.ggml.{k}": v for k, v in keys.items()} | {
        "tokenizer.chat_template": "{{ messages }}"
    }
    assert_same_tokenizer(write_gguf(tmp_path / "m.gguf", {}, keys), expected, tmp_path)


def test_an_embedded_byte_level_tokenizer(tmp_path):
    folder = model_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    expected, model = (
        Tokenizer.from_pretrained(folder),
        json.loads((folder / "tokenizer.json").read_text())["model"],
    )
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    keys = {"model": "gpt2", "pre": "smollm", "tokens": tokens, "eos_token_id": 2}
    keys["merges"] = [each if isinstance(each, str) else " ".join(each) for each in model["merges"]]
    keys["token_type"] = [3 if token in expected.special_ids else 1 for token in tokens]
    keys = {f"tokenizer.ggml.{k}": v for k, v in keys.items()} | {
        "tokenizer.chat_template": "{{ messages }}"
    }
    assert_same_tokenizer(write_gguf(tmp_path / "m.gguf", {}, keys), expected, tmp_path)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = train_sentencepiece(tmp_path_factory.mktemp("source"))
    transformers.logging.disable_progress_bar()
    reference_model(vocab_size=300, hidden_size=64, tie_word_embeddings=True).save_pretrained(
        folder
    )
    (folder / "text.txt").write_text("the quick brown fox saw the other lazy dog jump over " * 30)
    return folder


@pytest.fixture
def run(capsys):
    return lambda *words: (cli.main([str(word) for word in words]), *capsys.readouterr())


@pytest.mark.parametrize("method, form", [("rtn", "gptq"), ("hqq", "minigrad"), ("gptq", "gptq")])
def test_quantize_then_perplexity(method, form, run, source, tmp_path):
    def measure(*model):
        output = run(
            "perplexity", model[0], source / "text.txt", "--seq-len", 32, "--windows", 2, *model[1:]
        )[1]
        assert "per word: " in output
        return float(output.split()[-1])

    more = ["--calibration", source / "text.txt", "--samples", 2, "--seq-len", 32] * (
        method == "gptq"
    )
    out = tmp_path / "new" / "out"
    status, table, _ = run(
        "quantize", source, out, "--method", method, "--bits", 8, "--format", form, *more
    )
    assert status == 0 and table.count("_proj") == 14 and "%" in table
    assert (out / "model.safetensors").stat().st_size < (
        source / "model.safetensors"
    ).stat().st_size * 0.6
    assert measure(out) == pytest.approx(measure(source), 0.05) != 0
    if method != "gptq":
        assert measure(out) == pytest.approx(
            measure(source, "--quant", f"{method}8" + ":quant_zero=false" * (method == "hqq")), 5e-3
        )


@pytest.mark.parametrize(
    "words, message",
    [
        (["--bits", 7], "7 bits"),
        (["--method", "gptq"], "needs calibration text"),
        (["--calibration", "TEXT"], "calibration text .* is too short"),
        (["--method", "hqq", "--format", "gptq"], "rules out hqq"),
        (["--method", "rtn", "--damping", 1], "--damping is not an option"),
        (["--skip-modules", "router"], "'router'.*mlp.up_proj"),
        (["--skip-modules", "up_proj", "--format", "gptq"], "no quantized embeddings"),
    ],
)
def test_quantize_refuses_in_one_line(words, message, run, source, tmp_path):
    import re

    words = [source / "text.txt" if word == "TEXT" else word for word in words]
    status, output, error = run("quantize", source, tmp_path / "out", *words)
    assert (status, output, error.count("\n")) == (1, "", 1) and re.search(message, error)
    assert not list(tmp_path.iterdir())


def test_a_quantized_model_saved_as_floats_loads_in_transformers(source, tmp_path):
    model, ids = LlamaForCausalLM.from_pretrained(source, quant="rtn3:g32"), random_ids(1, 6)
    model.save_pretrained(tmp_path / "floats", format="float")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "floats")
    assert_close(model(ids), reference_logits(theirs.requires_grad_(False), ids))


def test_a_model_with_adapters_is_not_saved_as_a_checkpoint_that_cannot_load(source, tmp_path):
    add_lora(model := LlamaForCausalLM.from_pretrained(source))
    with pytest.raises(ValueError, match="merge_lora.*save_adapter"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_quantize_into_the_working_folder(run, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run("quantize", source, ".")[0] == 0
    assert not list(tmp_path.glob(".*"))
    assert LlamaForCausalLM.from_pretrained(".")(IDS).shape == (1, 7, 300)


def test_quantize_harms_nothing(run, source, tmp_path, monkeypatch):
    before = {file: file.read_bytes() for file in source.iterdir()}
    assert run("quantize", source, source)[0] == 1

    def interrupted(model, folder, *more):
        (folder / "model.safetensors").write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(quantize, "save_checkpoint", interrupted)
    assert run("quantize", source, tmp_path / "out", "--method", "rtn")[0] == 130
    assert not list(tmp_path.iterdir())
    assert before == {file: file.read_bytes() for file in source.iterdir()}


def test_a_fuzzed_gguf_file_loads_or_is_refused_quickly(tmp_path):
    tensors = {"w": np.ones((2, 8), np.float32), "q": ("Q4_0", gguf_blocks("Q4_0", 2, 32, 0)[0])}
    keys = {"words": ["a", "bc"], "numbers": [1, 2, 3], "name": "x", "rate": 0.5}
    path = write_gguf(tmp_path / "a.gguf", tensors, keys)
    whole, generator, refused = path.read_bytes(), np.random.default_rng(0), 0
    tracemalloc.start()
    try:
        for _ in range(600):
            damaged = bytearray(whole)
            for place in generator.integers(len(whole), size=generator.integers(1, 4)):
                damaged[place] = generator.choice([0, 1, 9, 127, 255, generator.integers(256)])
            path.write_bytes(damaged)
            start = time.process_time()
            try:
                with np.errstate(all="ignore"):
                    Tensor.realize(Tensor(0), *gguf_load(path)[1].values())
            except CheckpointError as error:
                assert "a.gguf" in str(error)
                refused += 1
            assert time.process_time() - start < 2
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
    assert 0 < refused < 600


def test_gguf_metadata_nested_too_deeply(tmp_path):
    header = b"GGUF" + struct.pack("<IQQQ1sI", 3, 0, 1, 1, b"k", 9)
    (tmp_path / "a.gguf").write_bytes(header + struct.pack("<IQ", 9, 1) * 5000)
    with pytest.raises(CheckpointError, match="more than 8 deep"):
        gguf_load(tmp_path / "a.gguf")
