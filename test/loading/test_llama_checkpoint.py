"""Each way that Llama's weights are stored, and each way that they can be wrong."""

import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.llama import (
    assert_close,
    edit_json,
    random_ids,
    reference_logits,
    reference_model,
    save_as_meta,
)

from extra.loading.checkpoint import open_checkpoint
from extra.loading.meta import config_from_params, merge_shards
from extra.models.llama import LlamaConfig, LlamaForCausalLM
from minigrad import GlobalCounters, dtypes
from minigrad.formats.lazy_array import LazyArray
from minigrad.nn.state import get_state_dict

IDS = random_ids(2, 24)
QUERY = "model.layers.1.self_attn.q_proj"


@pytest.fixture(scope="module")
def reference():
    return reference_model()


@pytest.fixture
def folder(tmp_path, reference):
    reference.save_pretrained(tmp_path)
    return tmp_path


def load(source):
    return LlamaForCausalLM.from_pretrained(source, dtype="float32")


def change_weights(folder, model, changes):
    """None removes a tensor."""
    weights = {**model.state_dict(), **changes}
    kept = {name: weight.clone() for name, weight in weights.items() if weight is not None}
    save_file(kept, folder / "model.safetensors")


def save_as_bin(model, folder, shards):
    model.config.save_pretrained(folder)
    weights = list(model.state_dict().items())
    weights.append(("model.layers.0.self_attn.rotary_emb.inv_freq", torch.ones(2)))
    files = [f"pytorch_model-{n}.bin" if shards > 1 else "pytorch_model.bin" for n in range(shards)]
    for number, file in enumerate(files):
        torch.save(dict(weights[number::shards]), folder / file)
    if shards > 1:
        places = {name: files[number % shards] for number, (name, _) in enumerate(weights)}
        edit_json(folder / "pytorch_model.bin.index.json", weight_map=places)


LAYOUTS = {
    "safetensors": lambda model, folder: model.save_pretrained(folder),
    "safetensors shards": lambda model, folder: model.save_pretrained(
        folder, max_shard_size="30KB"
    ),
    "bin": lambda model, folder: save_as_bin(model, folder, 1),
    "bin shards": lambda model, folder: save_as_bin(model, folder, 3),
    "meta": save_as_meta,
    "meta shards": lambda model, folder: save_as_meta(model, folder, 2),
    "llama 3 shards": lambda model, folder: save_as_meta(model, folder, 2, embedding_axis=0),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_weights_and_logits(tmp_path, reference, layout):
    LAYOUTS[layout](reference, tmp_path)
    before = GlobalCounters.mem_used
    model = load(tmp_path)
    assert GlobalCounters.mem_used <= before
    assert_close(model(IDS), reference_logits(reference, IDS))
    for name, weight in get_state_dict(model).items():
        np.testing.assert_array_equal(weight.numpy(), reference.state_dict()[name])


def test_a_file_names_its_checkpoint(folder, reference):
    save_as_meta(reference, folder, 2, max_seq_len=77)
    contexts = {"": 512, "model.safetensors": 512, "params.json": 77, "consolidated.01.pth": 77}
    for name, context in contexts.items():
        assert load(str(folder / name)).config.max_position_embeddings == context


@pytest.mark.parametrize(
    "params, width, vocabulary, shards, embedding_axis",
    [
        ({"dim": 4096, "n_layers": 32, "n_heads": 32}, 11008, 32000, 1, 1),
        ({"dim": 5120, "n_layers": 40, "n_heads": 40}, 13824, 32000, 2, 1),
        (
            {"dim": 8192, "n_layers": 80, "n_heads": 64, "n_kv_heads": 8}
            | {"multiple_of": 4096, "ffn_dim_multiplier": 1.3},
            *(28672, 128256, 8, 0),
        ),
    ],
    ids=["7B", "13B", "70B"],
)
def test_meta_at_full_size_has_the_models_keys_and_shapes(
    params, width, vocabulary, shards, embedding_axis
):
    dim, layers = params["dim"], params["n_layers"]
    part, shared = dim // shards, 128 * params.get("n_kv_heads", params["n_heads"]) // shards
    block = {"attention_norm": (dim,), "ffn_norm": (dim,)}
    block |= {"attention.wq": (part, dim), "attention.wo": (dim, part)}
    block |= {"attention.wk": (shared, dim), "attention.wv": (shared, dim)}
    block |= {f"feed_forward.w{n}": (width // shards, dim) for n in (1, 3)}
    block |= {"feed_forward.w2": (dim, width // shards)}
    shapes = {f"layers.{n}.{name}": shape for n in range(layers) for name, shape in block.items()}
    shapes |= {"norm": (dim,), "output": (vocabulary // shards, dim)}
    shapes["tok_embeddings"] = (vocabulary, part) if embedding_axis else shapes["output"]
    shard = {f"{name}.weight": LazyArray(np.dtype("f2"), s, None) for name, s in shapes.items()}

    config = config_from_params({**params, "vocab_size": -1}, vocabulary)
    merged, own = merge_shards([shard] * shards, config), get_state_dict(LlamaForCausalLM(config))
    assert {k: v.shape for k, v in merged.items()} == {k: v.shape for k, v in own.items()}


def test_what_params_json_leaves_unsaid():
    common = {
        "n_heads": 32,
        "use_scaled_rope": True,
        "multiple_of": 1024,
        "ffn_dim_multiplier": 1.3,
    }
    large = config_from_params({**common, "dim": 4096, "n_layers": 32}, 128256)
    small = config_from_params({**common, "dim": 2048, "n_layers": 16}, 128256)
    assert (large.rope_scaling["factor"], small.rope_scaling["factor"]) == (8, 32)
    assert large.intermediate_size == 14336 and 128009 in large.end_tokens


def test_old_and_new_spellings_of_a_config():
    new = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5}}
    old = {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 5e5}
    assert LlamaConfig.from_dict(new) == LlamaConfig.from_dict(old) != LlamaConfig()
    assert LlamaConfig.from_dict({"architectures": ["MistralForCausalLM"]}).window(0) == 4096
    assert (
        LlamaConfig.from_dict({"model_type": "mistral", "sliding_window": None}).window(0) is None
    )
    qwen = {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}
    assert [LlamaConfig.from_dict(qwen).window(layer) for layer in (0, 1)] == [None, 4096]


def test_default_dtype(folder):
    edit_json(folder / "config.json", dtype="bfloat16", torch_dtype="float16")
    checkpoint = open_checkpoint(folder)
    assert checkpoint.default_dtype("CUDA") is dtypes.bfloat16
    assert checkpoint.default_dtype("CPU") is dtypes.float32


def test_a_tied_head_may_be_absent_or_present(folder, reference):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    embedding = reference.model.embed_tokens.weight
    for head, tied in ((None, True), (embedding, True), (embedding + 1, False)):
        change_weights(folder, reference, {"lm_head.weight": head})
        model = load(folder)
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
        np.testing.assert_array_equal(model.lm_head.weight.numpy(), embedding if tied else head)


def test_a_zero_bias_is_dropped_and_another_is_applied(folder):
    changed = reference_model()
    changed.get_submodule(QUERY).bias = torch.nn.Parameter(torch.randn(32), requires_grad=False)
    change_weights(folder, changed, {"model.layers.0.mlp.up_proj.bias": torch.zeros(96)})
    model = load(folder)
    assert model.model.layers[0].mlp.up_proj.bias is None
    assert_close(model(IDS), reference_logits(changed, IDS))


def test_a_pruned_model_is_saved_only_with_its_config(folder, tmp_path):
    model = LlamaForCausalLM.from_pretrained(folder)
    del model.model.layers[0]
    with pytest.raises(ValueError, match="layers.1.* is absent in the model"):
        model.save_pretrained(tmp_path / "pruned")
    model.config.num_hidden_layers -= 1
    model.save_pretrained(tmp_path / "pruned")
    assert_close(LlamaForCausalLM.from_pretrained(tmp_path / "pruned")(IDS), model(IDS).numpy())
    model.config.rms_norm_eps = 0.5
    with pytest.raises(ValueError, match="eps is .* in the model and 0.5 by its config"):
        model.save_pretrained(tmp_path / "pruned")


def test_saving_over_the_source(folder, reference):
    model = load(folder)
    model.save_pretrained(folder)
    for each in (model, load(folder)):
        assert_close(each(IDS), reference_logits(reference, IDS))


def refused(folder, cause):
    with pytest.raises((ValueError, FileNotFoundError), match=cause) as caught:
        load(folder)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"lm_head.weight": None}, "has no lm_head.weight"),
        ({"model.norm.weight": None}, "has no model.norm.weight"),
        ({f"{QUERY}.weight": torch.ones(32, 16)}, rf"{QUERY}.weight has shape \(32, 16\).*32, 32"),
        ({f"{QUERY}.weight": torch.ones(32, 32, dtype=torch.int8)}, "int8"),
        ({"model.layers.0.self_attn.q_norm.weight": torch.ones(4)}, "q_norm.*no place"),
    ],
)
def test_wrong_tensors(folder, reference, changes, cause):
    change_weights(folder, reference, changes)
    refused(folder, cause)


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"architectures": ["GemmaForCausalLM"], "model_type": "gemma"}, "'GemmaForCausalLM'"),
        ({"architectures": None, "model_type": "gpt2"}, "architecture 'gpt2'"),
        ({"model_type": "qwen3"}, "has no .*q_norm"),
        ({"model_type": "bert"}, "decoder architecture 'bert'"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "twist": 1}}, "RoPE setting 'twist'"),
        ({"per_layer_config": {"0": {"head_dim": 2}}}, "per_layer_config"),
        ({"rope_scaling": {"type": "spiral", "factor": 2}}, "RoPE kind 'spiral'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "factor of yarn RoPE"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "xielu"}, "activation 'xielu'"),
        ({"num_key_value_heads": 3}, "num_key_value_heads 3 does not divide 8"),
        ({"num_hidden_layers": 1}, "model.layers.1.*no place"),
        ({"num_hidden_layers": 3}, "has no model.layers.2"),
        ({"num_hidden_layers": 10**9}, "too few for 1000000000 layers"),
        ({"attention_bias": True}, "has no .*q_proj.bias"),
    ],
)
def test_wrong_configs(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    refused(folder, cause)


@pytest.mark.parametrize("file", ["config.json", "params.json"])
def test_any_setting_of_the_wrong_type_loads_or_is_refused(folder, reference, file):
    if file == "params.json":
        save_as_meta(reference, folder, ffn_dim_multiplier=1, rope_theta=1e4, max_seq_len=64)
    settings, refusals = json.loads((folder / file).read_text()), 0
    for name in settings:
        for value in (None, "x", -2, 0, 1.5, [[]], {"a": 1}, float("nan"), 10**30):
            (folder / file).write_text(json.dumps({**settings, name: value}))
            try:
                load(folder / file)
            except ValueError:
                refusals += 1
    assert refusals > 50


@pytest.mark.parametrize("layout", ["safetensors shards", "bin shards", "meta shards"])
def test_truncated_and_missing_shards(tmp_path, reference, layout):
    LAYOUTS[layout](reference, tmp_path)
    shards = sorted(path for path in tmp_path.iterdir() if path.suffix != ".json")
    for shard in (shards[0], shards[-1]):
        whole = shard.read_bytes()
        os.truncate(shard, len(whole) - 100)
        refused(tmp_path, f"{shard.name}.*(truncated|cut short)")
        shard.unlink()
        refused(tmp_path, f"{shard.name}.*missing")
        shard.write_bytes(whole)


def test_an_empty_folder(tmp_path):
    refused(tmp_path, "no config.json or params.json")
