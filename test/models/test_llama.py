"""Llama, Mistral and Qwen2 give transformers' logits."""

import copy

import numpy as np
import pytest
import transformers
from support.llama import (
    SMALL,
    assert_close,
    edit_json,
    random_ids,
    reference_greedy,
    reference_logits,
    reference_model,
)

from extra.models.attention import Positions
from extra.models.llama import LlamaConfig, LlamaForCausalLM
from minigrad import GlobalCounters, Tensor, dtypes, nn

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
VARIANTS = {
    "grouped": ("llama", {}),
    "llama 1": ("llama", {"num_key_value_heads": 8}),
    "llama 3": (
        "llama",
        {"rope_parameters": LLAMA_3_ROPE, "head_dim": 16, "tie_word_embeddings": True},
    ),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "gelu": ("llama", {"hidden_act": "gelu", "rope_theta": 3.5e9}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {"sliding_window": 5}),
    "qwen2 sliding": (
        "qwen2",
        {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1},
    ),
}


def pair(folder, kind="llama", dtype="float32", **settings):
    theirs = reference_model(kind, **settings)
    theirs.save_pretrained(folder)
    return LlamaForCausalLM.from_pretrained(folder, dtype=dtype), theirs


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_and_saving(tmp_path, name):
    kind, settings = VARIANTS[name]
    (ours, theirs), ids = pair(tmp_path, kind, **settings), random_ids(2, 24)
    expected = reference_logits(theirs, ids)
    assert_close(ours(Tensor(ids)), expected)
    assert nn.state.get_state_dict(ours).keys() == theirs.state_dict().keys()

    ours.save_pretrained(tmp_path / "saved")
    again = type(theirs).from_pretrained(tmp_path / "saved").requires_grad_(False)
    np.testing.assert_array_equal(reference_logits(again, ids), expected)
    assert LlamaForCausalLM.from_pretrained(tmp_path / "saved").config == ours.config


@pytest.mark.parametrize(
    "kind, changes",
    [
        ("mistral", {"sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"]}),
        ("mistral", {"attention_bias": True}),
        ("qwen2", {"mlp_bias": True}),
        ("llama", {"rope_parameters": LLAMA_3_ROPE, "original_max_position_embeddings": 8}),
        ("llama", {"rope_parameters": dict(list(LLAMA_3_ROPE.items())[:-1])}),
    ],
)
def test_an_unusual_config_means_what_it_does_to_transformers(tmp_path, kind, changes):
    reference_model(kind).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    ours, ids = LlamaForCausalLM.from_pretrained(tmp_path), random_ids(2, 24)
    assert_close(ours(ids), reference_logits(theirs, ids))
    assert LlamaConfig.from_dict(ours.config.to_dict()) == ours.config


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2"])
def test_a_silent_config_has_transformers_defaults(kind):
    ours = LlamaConfig.from_dict({"model_type": kind})
    assert ours == LlamaConfig.from_dict(
        transformers.AutoConfig.for_model(kind, bos_token_id=None, eos_token_id=None).to_dict()
    )


def test_settings_are_not_passed_over():
    assert LlamaConfig(rope_scaling=LLAMA_3_ROPE).rope_theta == 50
    with pytest.raises(ValueError, match="is_causal"):
        LlamaConfig.from_dict({"is_causal": False})
    with pytest.raises(TypeError, match="LlamaConfig.from_dict"):
        LlamaForCausalLM(transformers.LlamaConfig())


def test_a_window_of_one_key(tmp_path):
    ours, theirs = pair(tmp_path, "mistral", sliding_window=1)
    ids = ours.generate(random_ids(7), 12).numpy()  # transformers' own cache fails at this size
    assert ids[0, 7:].tolist() == reference_logits(theirs, ids)[0, 6:-1].argmax(-1).tolist()


@pytest.mark.parametrize("name", ["mistral", "qwen2 sliding"])
def test_decoding_past_a_sliding_window(tmp_path, name):
    kind, settings = VARIANTS[name]
    (ours, theirs), prompt = pair(tmp_path, kind, **settings), random_ids(7)
    assert ours.generate(prompt, 12).tolist() == [reference_greedy(theirs, prompt, 12)]


def test_left_padding_in_float16(tmp_path):
    model, _ = pair(tmp_path, dtype="float16")
    ids, mask = random_ids(2, 12), np.arange(12) >= np.array([[0], [5]])
    logits = model(ids, attention_mask=mask).numpy()
    assert logits.dtype == np.float16 and np.isfinite(logits).all()
    assert_close(logits[1:, 5:], model(ids[1:, 5:]).numpy(), relative=4e-3)


def test_bfloat16_tells_position_256_from_257():
    config = LlamaConfig(**SMALL)
    ones = Tensor.ones(1, 1, 2, config.head_dim, dtype=dtypes.bfloat16)
    turned = Positions(config, 2, ones.device, ids=Tensor([[256, 257]])).rotate(ones)
    angles = np.array([[256], [257]]) * 10000.0 ** -(np.arange(2) / 2)
    expected = np.hstack([np.cos(angles) - np.sin(angles), np.cos(angles) + np.sin(angles)])
    assert turned.dtype is dtypes.bfloat16
    np.testing.assert_allclose(turned.numpy()[0, 0], expected, rtol=2**-8)


def test_a_float32_residual_holds_what_float16_cannot():
    results = []
    for wide in (False, True):
        model = LlamaForCausalLM(LlamaConfig(**SMALL, residual_in_fp32=wide), dtype="float16")
        model.model.embed_tokens.weight.assign(60000.0)
        model.model.layers[0].mlp.down_proj.bias = Tensor.full((32,), 60000, dtype=dtypes.float16)
        hidden = model.model([[1, 2]])
        assert hidden.dtype is dtypes.float16
        results.append(np.isfinite(hidden.numpy()).all())
    assert results == [False, True]


def test_building_allocates_nothing():
    before = GlobalCounters.mem_used
    model = LlamaForCausalLM(LlamaConfig(), dtype="bfloat16")
    assert sum(weight.numel() for weight in nn.state.get_parameters(model)) == 6_738_415_616
    assert GlobalCounters.mem_used <= before


def test_a_deep_copy_is_equal_and_independent():
    model, ids = LlamaForCausalLM(LlamaConfig(**SMALL, tie_word_embeddings=True)), random_ids(2, 24)
    twin = copy.deepcopy(model)
    expected = model(ids).numpy()
    assert twin.lm_head.weight is twin.model.embed_tokens.weight
    model.model.norm.weight.assign(0).realize()
    np.testing.assert_array_equal(twin(ids).numpy(), expected)
    assert not model(ids).numpy().any()


@pytest.mark.parametrize(
    "ids, cause",
    [
        ([[]], "not empty"),
        ([1, 2], r"must be \[batch, length\]"),
        ([[1, 96]], "holds 96"),
        ([[-1]], "holds -1"),
        ([[0.5]], "holds 0.5"),
        ([[1], [1, 2]], "unequal lengths"),
        (np.zeros((1, 513), int), "513 tokens; the model's context is 512"),
    ],
)
def test_bad_ids(ids, cause):
    with pytest.raises(ValueError, match=cause):
        LlamaForCausalLM(LlamaConfig(**SMALL))(ids)
