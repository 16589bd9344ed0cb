"""Every decoder from GGUF files, and what else a model's files may hold."""

import json

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from support.decoders import small_model
from support.gguf_models import llama_as_gguf, save_as_gguf
from support.llama import assert_close, edit_json, random_ids, reference_logits
from support.quant import gguf_blocks, uncompiled, write_gguf  # noqa: F401

from extra import cli
from extra.models.llama import LlamaForCausalLM
from minigrad.nn.state import gguf_load

pytestmark = pytest.mark.usefixtures("uncompiled")
IDS = random_ids(2, 24)
# GGUF has no key for some settings, so they are as in the published models.
PUBLISHED = {
    "qwen3": {"use_sliding_window": False},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "mixtral": {},
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3_text": {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None}
    | {"hidden_activation": "gelu_pytorch_tanh"},
    "phi3": {},
    "smollm3": {"no_rope_layer_interval": 4, "num_hidden_layers": 4, "sliding_window": None},
}


def load(source):
    return LlamaForCausalLM.from_pretrained(source, dtype="float32")


@pytest.mark.parametrize("block", [pytest.param(None, marks=pytest.mark.slow), "Q4_0"])
@pytest.mark.parametrize("kind", PUBLISHED)
def test_each_architecture_from_gguf(tmp_path, kind, block):
    theirs = small_model(kind, **PUBLISHED[kind])
    ours = load(save_as_gguf(theirs, tmp_path / "m.gguf", block))
    assert_close(ours(IDS), expected := reference_logits(theirs, IDS))
    ours.save_pretrained(tmp_path / "saved", format="float")
    attention = theirs.config._attn_implementation
    again = type(theirs).from_pretrained(tmp_path / "saved", attn_implementation=attention)
    assert_close(reference_logits(again.requires_grad_(False), IDS), expected)


def test_a_gguf_model_in_parts(tmp_path):
    save_as_gguf(theirs := small_model("llama"), tmp_path / "m.gguf", parts=2)
    first, second = sorted(tmp_path.iterdir())
    for source in (tmp_path, first, second):
        assert_close(load(source)(IDS), reference_logits(theirs, IDS))
    second.unlink()
    with pytest.raises(FileNotFoundError, match=f"{second.name}.* is missing"):
        load(first)
    with pytest.raises(ValueError, match="one of 2 parts"):
        load(first.rename(tmp_path / "m.gguf"))


@pytest.mark.parametrize(
    "block, at", [("Q4_0", 0), ("Q5_1", 2), ("Q4_K", 2), ("Q6_K", 208), ("Q2_K", 82)]
)
def test_a_gguf_block_whose_scale_is_not_a_number(tmp_path, block, at):
    blocks = gguf_blocks(block, 3, 256)[0]
    blocks[2, at : at + 2] = np.float16([np.nan]).view(np.uint8)
    with pytest.raises(ValueError, match=f"w in .*{block} block's scale is NaN"):
        gguf_load(write_gguf(tmp_path / "a.gguf", {"w": (block, blocks)}))


def test_a_model_with_such_a_block_is_refused_by_the_weights_name(tmp_path):
    blocks = np.full((96, 18), 255, np.uint8)
    file = llama_as_gguf(tmp_path / "m.gguf", small_model("llama", tie_word_embeddings=False))
    entries = {name: each.numpy() for name, each in gguf_load(file)[1].items()}
    keys = {key: value for key, value in gguf_load(file)[0].items() if key.startswith("llama.")}
    with pytest.raises(ValueError, match="lm_head.weight.*NaN"):
        load(write_gguf(tmp_path / "bad.gguf", entries | {"output.weight": ("Q4_0", blocks)}, keys))


@pytest.mark.parametrize(
    "key, value", [("logit_scale", 0.5), ("attention.causal", False), ("rope.dimension_count", 2)]
)
def test_a_gguf_setting_is_not_passed_over(tmp_path, key, value):
    file = llama_as_gguf(
        tmp_path / "m.gguf", small_model("llama"), metadata={f"llama.{key}": value}
    )
    with pytest.raises(ValueError, match=key):
        load(file)


def test_the_names_that_torch_compile_leaves(tmp_path):
    (theirs := small_model("llama")).save_pretrained(tmp_path)
    weights = load_file(file := tmp_path / "model.safetensors")
    save_file({f"_orig_mod.{name}": weight.clone() for name, weight in weights.items()}, file)
    assert_close(load(tmp_path)(IDS), reference_logits(theirs, IDS))


@pytest.mark.parametrize("kind, form", [("mixtral", "gptq"), ("gemma2", "minigrad")])
def test_quantize_carries_the_generation_config_over(tmp_path, kind, form):
    (theirs := small_model(kind)).save_pretrained(source := tmp_path / "source")
    edit_json(source / "generation_config.json", eos_token_id=[5, 6], temperature=0.6)
    words = [
        "quantize",
        source,
        out := tmp_path / "out",
        "--bits=8",
        "--group-size=32",
        "--format",
        form,
    ]
    assert cli.main(list(map(str, words))) == 0
    assert (out / "generation_config.json").read_bytes() == (
        source / "generation_config.json"
    ).read_bytes()
    model, expected = load(out), reference_logits(theirs, IDS)
    assert np.median(np.abs(model(IDS).numpy() - expected)) < 0.02 * expected.std()
    model.config.eos_token_id = 5
    model.save_pretrained(out)
    assert load(out).config.end_tokens == [5]
    assert json.loads((out / "generation_config.json").read_text())["temperature"] == 0.6
