"""Every decoder architecture against transformers: logits, tokens, gradients and saved files."""

import dataclasses
import json
import pickle

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.data import model_folder
from support.decoders import ARCHITECTURES, LONGROPE, YARN, small_model
from support.llama import SMALL, assert_close, edit_json, random_ids, reference_logits
from support.quant import uncompiled, values  # noqa: F401

from extra.generation import decoder
from extra.loading import registry
from extra.models import register
from extra.models.attention import Attention
from extra.models.llama import LlamaConfig, LlamaForCausalLM
from extra.tokenizer import Tokenizer
from minigrad import Tensor, nn
from minigrad.quant import GPTQConfig, add_lora

IDS = random_ids(2, 24)
IDS[0, 4] = 3  # the padding of some
load = LlamaForCausalLM.from_pretrained
each_architecture = pytest.mark.parametrize("kind", ARCHITECTURES)
interpreted = pytest.mark.usefixtures("uncompiled")


def quick(*kinds):
    """Every architecture, of which the others are slow tests."""
    return [k if k in kinds else pytest.param(k, marks=pytest.mark.slow) for k in ARCHITECTURES]


def pair(folder, kind, **changes):
    theirs = small_model(kind, **changes)
    theirs.save_pretrained(folder)
    return load(folder, dtype="float32"), theirs


def reloaded(folder, **settings):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **settings
    )
    assert not any(report.values())
    return model.requires_grad_(False)


def check_generation(ours, theirs, prompt, count, **options):
    ids = torch.tensor(prompt)
    expected = theirs.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    sequences, scores = ours.generate(prompt, count, output_scores=True)
    assert sequences.tolist() == expected.sequences.tolist()
    assert_close(np.stack([each.numpy() for each in scores]), torch.stack(expected.logits).numpy())


def check_gradients(ours, theirs, folder):
    """The gradients are saved as a model, which gives them transformers' names and layout."""
    weights = {id(each): each.requires_grad_() for each in nn.state.get_parameters(ours)}.values()
    ours(IDS)[:, :-1].sparse_categorical_crossentropy(Tensor(IDS[:, 1:])).backward()
    gradients = [weight.grad for weight in weights]
    Tensor.realize(*gradients)
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.requires_grad_(False).assign(gradient).realize()
    ours.save_pretrained(folder)
    theirs.requires_grad_()(torch.tensor(IDS), labels=torch.tensor(IDS)).loss.backward()
    found = reloaded(folder).state_dict()
    for name, weight in theirs.named_parameters():
        np.testing.assert_allclose(
            found[name], weight.grad, atol=2e-4 * weight.grad.abs().max() + 1e-7
        )


def check_architecture(folder, kind):
    ours, theirs = pair(folder, kind)
    expected = reference_logits(theirs, IDS)
    assert_close(ours(IDS), expected)
    # Some releases of transformers lose the prompt where longrope drops their cache.
    check_generation(ours, theirs, IDS[1:, :7], 10, use_cache=kind != "phi3")
    ours.save_pretrained(folder / "saved")
    again = reloaded(folder / "saved", attn_implementation=theirs.config._attn_implementation)
    np.testing.assert_array_equal(reference_logits(again, IDS), expected)
    assert load(folder / "saved").config == ours.config
    check_gradients(ours, theirs, folder / "gradients")


@interpreted
@each_architecture
def test_logits_tokens_gradients_and_saving(tmp_path, kind):
    check_architecture(tmp_path, kind)


@pytest.mark.slow
@each_architecture
def test_the_same_compiled(tmp_path, kind):
    check_architecture(tmp_path, kind)


@pytest.mark.slow
@interpreted
@each_architecture
def test_a_padded_batch_generates_as_its_rows_do(tmp_path, kind):
    ours, _ = pair(tmp_path, kind)
    prompts = [IDS[0, :6].tolist(), IDS[1, :2].tolist()]
    together = ours.generate(prompts, 4).numpy()[:, -4:].tolist()
    assert together == [ours.generate(prompt, 4).tolist()[0][-4:] for prompt in prompts]


@interpreted
@pytest.mark.parametrize("kind", quick("qwen3_moe", "phi3"))
def test_quantizing_and_each_way_to_save_it(tmp_path, kind):
    pair(tmp_path, kind)
    ours = load(tmp_path, dtype="float32", quant="rtn4:g16")
    packed = [n for n, w in nn.state.get_state_dict(ours).items() if w.dtype.name.startswith("q4")]
    assert packed == [n for n in nn.state.get_state_dict(ours) if n.endswith("proj.weight")]
    logits = ours(IDS).numpy()
    for form in ("float", "minigrad", "gptq"):
        ours.save_pretrained(tmp_path / form, format=form)
    assert_close(logits, reference_logits(reloaded(tmp_path / "float"), IDS))
    np.testing.assert_array_equal(load(tmp_path / "minigrad", dtype="float32")(IDS).numpy(), logits)
    exported = nn.state.get_state_dict(load(tmp_path / "gptq", dtype="float32"))
    for name in packed:  # its scales are float16
        assert_close(values(exported[name]), values(nn.state.get_state_dict(ours)[name]), 1e-3)


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize("kind", ["mixtral", "phi3"])
def test_calibration_beats_rounding_and_adapters_train(tmp_path, kind):
    exact = reference_logits(pair(tmp_path, kind, num_hidden_layers=1)[1], ids := random_ids(8, 32))
    configs = GPTQConfig(3, 32, calibration=[Tensor(ids)], clip=False), "rtn3:g32"
    fitted, rounded = (load(tmp_path, dtype="float32", quant=each) for each in configs)
    errors = [np.square(each(ids).numpy() - exact).mean() for each in (fitted, rounded)]
    assert errors[0] < errors[1]
    adapters = add_lora(fitted, rank=2)
    fitted(IDS).square().mean().backward()
    assert all(each.grad.numpy().any() for each in adapters[1::2])


@each_architecture
def test_a_silent_config_has_transformers_defaults(kind):
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    full = transformers.AutoConfig.for_model(kind, **tokens).to_dict()
    assert LlamaConfig.from_dict({"model_type": kind, **tokens}) == LlamaConfig.from_dict(full)
    assert LlamaConfig(model_type=kind, **tokens) == LlamaConfig.from_dict(full)


def test_model_type_chooses_the_class_however_it_is_given():
    later = LlamaConfig(**SMALL)
    later.model_type = "qwen2"
    replaced = dataclasses.replace(LlamaConfig(**SMALL, model_type="mistral"), model_type="qwen2")
    for config in (later, replaced, pickle.loads(pickle.dumps(replaced))):
        assert LlamaForCausalLM(config).model.layers[0].self_attn.q_proj.bias is not None


ROPES = {
    "yarn": {**YARN, "beta_fast": 8, "beta_slow": 0.5, "truncate": False},
    "yarn with scales": {**YARN, "mscale": 0.7, "mscale_all_dim": 1.3},
    "yarn with a factor": {**YARN, "attention_factor": 1.4},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 40.0},
    "longrope": LONGROPE
    | {"partial_rotary_factor": 1.0, "original_max_position_embeddings": 10, "factor": 3.0},
}


@interpreted
@pytest.mark.parametrize("name", ROPES)
def test_rope_scalings_within_and_beyond_the_trained_context(tmp_path, name):
    context = 10 if name == "dynamic" else 512
    settings = {"head_dim": 6, "max_position_embeddings": context}
    ours, theirs = pair(tmp_path, "llama", rope_parameters=ROPES[name], **settings)
    for length in (9, 10, 11, 24):
        assert_close(ours(IDS[:, :length]), reference_logits(theirs, IDS[:, :length]))
    ours.save_pretrained(tmp_path)
    # When longrope switches its frequencies, transformers reads the text again only for Phi-3.
    check_generation(ours, reloaded(tmp_path), IDS[:1, :7], 8, use_cache=name != "longrope")


@interpreted
@pytest.mark.parametrize("name", ["dynamic", "longrope"])
def test_a_prompt_in_chunks_has_the_frequencies_of_its_whole_length(tmp_path, name, monkeypatch):
    monkeypatch.setattr(decoder, "_CPU_TOKENS", (16,))
    rope = ROPES[name] | ({"original_max_position_embeddings": 20} if name == "longrope" else {})
    settings = {"head_dim": 6, "max_position_embeddings": 20 if name == "dynamic" else 64}
    check_generation(*pair(tmp_path, "llama", rope_parameters=rope, **settings), IDS[:1], 2)


def test_yarn_and_dynamic_rope_stretch_the_context():
    assert LlamaConfig(max_position_embeddings=160, rope_scaling=YARN).context == 512
    assert LlamaConfig(max_position_embeddings=10, rope_scaling=ROPES["dynamic"]).context == 40


@interpreted
def test_gemma_3_in_its_older_spelling_and_inside_a_model_with_images(tmp_path):
    _, theirs = pair(tmp_path, "gemma3_text", tie_word_embeddings=True)
    text = json.loads((tmp_path / "config.json").read_text())
    del text["rope_parameters"], text["layer_types"], text["architectures"]
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0}
    text["sliding_window_pattern"] = 2
    outer = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
    (tmp_path / "config.json").write_text(json.dumps({**outer, "text_config": text}))
    weights = load_file(file := tmp_path / "model.safetensors")
    weights = {f"language_model.{name}": weight.clone() for name, weight in weights.items()}
    save_file({**weights, "vision_tower.head.weight": torch.ones(2)}, file)
    assert_close(load(tmp_path, dtype="float32")(IDS), reference_logits(theirs, IDS))


@pytest.mark.parametrize(
    "kind, changes, cause",
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("mixtral", {"num_local_experts": 5}, "4 experts.*config 5"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok is 5, of 4"),
        ("qwen3_moe", {"mlp_only_layers": []}, "has no model.layers.1.mlp.gate.weight"),
        ("phi3", {"rope_parameters": {**LONGROPE, "long_factor": [1]}}, "long_factor needs"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
    ],
)
def test_settings_that_do_not_fit(tmp_path, kind, changes, cause):
    small_model(kind).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ValueError, match=cause):
        load(tmp_path)


@each_architecture
def test_any_setting_of_the_wrong_type_is_read_or_refused(kind):
    settings, refusals = small_model(kind).config.to_dict(), 0
    for name in settings:
        for value in (None, "x", -2, 0, 1.5, [[]], {"a": 1}, float("nan"), 10**30):
            try:
                LlamaConfig.from_dict({**settings, name: value})
            except ValueError:
                refusals += 1
    assert refusals > 100


@interpreted
def test_new_weights_follow_initializer_range():
    config = LlamaConfig(**SMALL, model_type="mixtral", initializer_range=0.5)
    for name, weight in nn.state.get_state_dict(LlamaForCausalLM(config)).items():
        assert "norm" in name or weight.numpy().std() == pytest.approx(0.5, 0.15)


@interpreted
@pytest.mark.parametrize(
    "settings",
    [
        {"attention_dropout": 0.5},
        {"model_type": "gemma2", "attention_dropout": 0.5},
        {"model_type": "phi3", "resid_pdrop": 0.5},
        {"model_type": "mixtral", "router_jitter_noise": 0.5},
    ],
)
def test_noise_applies_only_in_training(settings):
    model = LlamaForCausalLM(LlamaConfig(**SMALL, **settings))
    assert model(IDS).tolist() == model(IDS).tolist()
    with Tensor.train():
        assert model(IDS).tolist() != model(IDS).tolist()


@interpreted
def test_a_users_own_architecture(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.ARCHITECTURES, "granite", LlamaConfig)  # so that it is removed

    @register
    @dataclasses.dataclass(kw_only=True)
    class GraniteConfig(LlamaConfig):
        model_type: str = "granite"
        attention_multiplier: float = 1.0
        logits_scaling: float = 1.0
        title = "Granite"

        def make_attention(self, layer):
            return Attention(self, layer, scale=self.attention_multiplier)

        def adjust_logits(self, logits):
            return logits / self.logits_scaling

    ours, theirs = pair(tmp_path, "granite", attention_multiplier=0.3, logits_scaling=4.0)
    check_generation(ours, theirs, IDS[:1, :5], 3)
    check_gradients(ours, theirs, tmp_path / "gradients")
    with pytest.raises(TypeError, match="its own model_type"):
        register(type("Nameless", (LlamaConfig,), {}))


@interpreted
@pytest.mark.parametrize("kind", ["gemma2", "mixtral"])
def test_the_loss_with_padding_labels_embeddings_and_balanced_experts(tmp_path, kind):
    ours, theirs = pair(tmp_path, kind, output_router_logits=True, router_aux_loss_coef=0.5)
    ids, mask = torch.tensor(IDS), np.arange(24) < np.array([[24], [15]])
    labels = np.where(mask & (IDS % 5 > 0), IDS, -100)
    given = {"attention_mask": torch.tensor(mask), "labels": torch.tensor(labels)}
    name = "model.layers.0.post_attention_layernorm.weight"
    (expected := theirs.requires_grad_()(ids, **given).loss).backward()
    weight = nn.state.get_state_dict(ours)[name].requires_grad_()
    (found := ours.loss(IDS, labels, attention_mask=mask)).backward()
    assert found.item() == pytest.approx(expected.item(), 1e-5)
    assert_close(weight.grad, theirs.get_parameter(name).grad.numpy())
    embedded = Tensor(theirs.get_input_embeddings()(ids).detach().numpy())
    found = ours.loss(inputs_embeds=embedded, labels=IDS)
    assert found.item() == pytest.approx(theirs(ids, labels=ids).loss.item(), 1e-5)


@interpreted
def test_the_hidden_states_of_every_layer(tmp_path):
    ours, theirs = pair(tmp_path, "gemma2")
    expected = theirs(torch.tensor(IDS), output_hidden_states=True).hidden_states
    for found, wanted in zip(ours.hidden_states(IDS), expected, strict=True):
        assert_close(found, wanted.numpy())


@interpreted
def test_no_packed_sequence_is_predicted_from_the_one_before(tmp_path):
    ours, _ = pair(tmp_path, "qwen3")
    packed = ours.loss(IDS.reshape(1, -1), position_ids=[[*range(24)] * 2])
    assert packed.item() == pytest.approx(ours.loss(IDS).item(), 1e-5)
    with pytest.raises(ValueError, match="labels is"):
        ours.loss(IDS, IDS[:, 1:])
    with pytest.raises(ValueError, match="one of input_ids and inputs_embeds"):
        ours()


@pytest.mark.slow
def test_the_first_layers_of_the_real_smollm3(tmp_path):
    """Four, of which the last has no RoPE. All of them in float32 would take 12 GB."""
    folder = model_folder("HuggingFaceTB/SmolLM3-3B")
    config = transformers.AutoConfig.from_pretrained(folder)
    config.num_hidden_layers, config.layer_types = 4, config.layer_types[:4]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, config=config)
    theirs.save_pretrained(tmp_path)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    options = {"add_generation_prompt": True, "enable_thinking": False, "return_dict": False}
    ids = Tokenizer.from_pretrained(folder).apply_chat_template(chat, **options)
    assert ids == transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat, **options
    )
    expected = reference_logits(theirs.float().requires_grad_(False), [ids])
    assert_close(load(tmp_path, dtype="float32")([ids]), expected)
