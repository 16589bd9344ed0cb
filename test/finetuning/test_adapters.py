"""LoRA adapters against peft: their files both ways, merging, and files that do not fit."""

import copy
import shutil

import numpy as np
import pytest
import torch
import transformers
from support.decoders import small_model
from support.llama import assert_close, edit_json, random_ids, reference_logits, reference_model

from extra.models.bert import BertForMaskedLM, BertForSequenceClassification
from extra.models.llama import LlamaForCausalLM
from minigrad import Context, Tensor, nn
from minigrad.nn.state import get_parameters, load_state_dict, safe_load, safe_save
from minigrad.quant import (
    GPTQConfig,
    add_lora,
    load_adapter,
    lora_state_dict,
    merge_lora,
    quantize_,
    save_adapter,
)

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = random_ids(2, 7)
SETTINGS = {
    "plain": {"target_modules": ["q_proj", "v_proj"]},
    "patterns": {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.1}
    | {"rank_pattern": {r"layers\.1\..*": 3, "up_proj": 2}, "alpha_pattern": {"k_proj": 5}},
    "one layer": {"target_modules": ["o_proj"], "layers_to_transform": [1], "bias": "all"},
    "dora": {"target_modules": r".*mlp\.\w+_proj", "use_dora": True},
    "ends": {"target_modules": ["embed_tokens", "lm_head"]},
    "whole": {"target_modules": ["k_proj"], "modules_to_save": ["lm_head", "norm"]}
    | {"lora_bias": True},
}


@pytest.fixture(autouse=True)
def interpreted():
    with Context(DEV="NUMPY"):
        yield


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    reference_model(tie_word_embeddings=True, attention_bias=True).save_pretrained(folder)
    return folder


def their_adapter(base, folder, kind=transformers.AutoModelForCausalLM, **settings):
    """Everything that peft would train is moved away from its start."""
    model = peft.get_peft_model(kind.from_pretrained(base), peft.LoraConfig(r=4, **settings))
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * 0.1 * weight.requires_grad
    model.save_pretrained(folder)
    return model.eval().requires_grad_(False)


def disturb(tensors, spread=0.1):
    for tensor in tensors:
        tensor.assign(tensor.detach() + tensor.randn_like() * spread).realize()


def in_peft(folder):
    return reference_logits(peft.AutoPeftModelForCausalLM.from_pretrained(folder), IDS)


@pytest.mark.parametrize("name", SETTINGS)
def test_pefts_adapter_loads_saves_again_and_merges(base, tmp_path, name):
    theirs = their_adapter(base, tmp_path / "theirs", **SETTINGS[name])
    expected = reference_logits(theirs, IDS)
    model = LlamaForCausalLM.from_pretrained(base, adapter=tmp_path / "theirs")
    assert_close(model(IDS), expected)
    save_adapter(model, tmp_path / "ours")
    with torch.no_grad():
        assert_close(in_peft(tmp_path / "ours"), expected)
    merge_lora(model)
    assert not lora_state_dict(model)
    model.save_pretrained(tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_close(reference_logits(merged.requires_grad_(False), IDS), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dora", "ends", "whole"])
def test_gradients_are_pefts(base, tmp_path, name):
    their_adapter(base, tmp_path, **SETTINGS[name])
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path, is_trainable=True)
    theirs(torch.as_tensor(IDS), labels=torch.as_tensor(IDS)).loss.backward()
    trained = load_adapter(model := LlamaForCausalLM.from_pretrained(base), tmp_path)
    model.loss(IDS).backward()
    expected = [each.grad.norm().item() for each in theirs.parameters() if each.requires_grad]
    found = [np.linalg.norm(each.grad.numpy()) for each in trained]
    np.testing.assert_allclose(sorted(found), sorted(expected), rtol=1e-3)


@pytest.mark.parametrize("kind", ["llama", "phi3", "qwen3_moe"])
def test_our_adapter_loads_in_peft(tmp_path, kind):
    small_model(kind).save_pretrained(tmp_path / "base")
    model = LlamaForCausalLM.from_pretrained(tmp_path / "base")
    disturb(add_lora(model, 3, alpha=5, targets=["layers.0"], dropout=0.2))
    disturb(add_lora(model, 2, targets=["layers.1.self_attn", "embed_tokens"]))
    disturb([model.model.norm.weight.requires_grad_()])
    save_adapter(model, tmp_path / "adapter")
    with torch.no_grad():
        assert_close(model(IDS), in_peft(tmp_path / "adapter"))
    assert_close(LlamaForCausalLM.from_pretrained(tmp_path / "adapter")(IDS), model(IDS).numpy())


def test_an_encoders_adapter_brings_its_head(tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
    config = transformers.BertConfig(vocab_size=96, num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path / "base")
    kind = transformers.AutoModelForSequenceClassification
    theirs = their_adapter(tmp_path / "base", tmp_path / "adapter", kind, task_type="SEQ_CLS")
    model = BertForSequenceClassification.from_pretrained(tmp_path / "adapter")
    assert_close(model(IDS), reference_logits(theirs, IDS))


@pytest.mark.parametrize("kind", ["bert", "distilbert"])
def test_adapters_on_an_encoders_tables_and_word_head_are_applied(tmp_path, kind):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24, "hidden_dim": 24}
    config = transformers.AutoConfig.for_model(kind, vocab_size=96, num_hidden_layers=1, **sizes)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(tmp_path / "base")
    targets = ["position_embeddings", "token_type_embeddings", "decoder", "vocab_projector"]
    theirs = their_adapter(
        tmp_path / "base",
        tmp_path / "adapter",
        transformers.AutoModelForMaskedLM,
        target_modules=targets,
    )
    model = BertForMaskedLM.from_pretrained(tmp_path / "adapter")
    assert_close(model(IDS), reference_logits(theirs, IDS))


def test_an_adapter_beside_the_model_or_by_the_state_dict_is_applied(base, tmp_path):
    expected = reference_logits(their_adapter(base, tmp_path, **SETTINGS["plain"]), IDS)
    shutil.copytree(base, tmp_path, dirs_exist_ok=True)
    assert_close(LlamaForCausalLM.from_pretrained(tmp_path)(IDS), expected)
    model = LlamaForCausalLM.from_pretrained(tmp_path, adapter=False)
    with pytest.warns(UserWarning, match="will be applied on loading"):
        model.save_pretrained(tmp_path)
    add_lora(model, 4, alpha=8, targets=["q_proj", "v_proj"])
    load_state_dict(model, safe_load(tmp_path / "adapter_model.safetensors"), False, False)
    assert_close(model(IDS), expected)


def test_a_state_dict_of_adapters_is_never_used_in_part_silently(base, tmp_path):
    disturb(add_lora(model := LlamaForCausalLM.from_pretrained(base), 2, alpha=7))
    safe_save(lora_state_dict(model), file := tmp_path / "adapters.safetensors")
    held = add_lora(fewer := LlamaForCausalLM.from_pretrained(base), 2, targets=["q_proj"])
    with pytest.warns(UserWarning, match="no adapter for .*k_proj.lora_a"):
        load_state_dict(fewer, safe_load(file), strict=False, verbose=False)
    assert set(map(id, held)) < set(map(id, load_adapter(fewer, file)))
    assert_close(fewer(IDS), model(IDS).numpy())


@pytest.mark.parametrize(
    "model, settings, complaint",
    [
        ({"hidden_size": 64}, {}, r"q_proj.lora_a is \(4, 32\) .* should be \(4, 64\)"),
        ({"num_hidden_layers": 1}, {}, "no place for .*layers.1.self_attn.q_proj"),
        ({"num_hidden_layers": 3}, {}, "nothing for model.layers.2.self_attn.q_proj"),
        ({}, {"r": 8}, r"should be \(8, 32\)"),
        ({}, {"use_dora": True}, "lora_magnitude is absent"),
        ({}, {"peft_type": "IA3"}, "IA3"),
        ({}, {"init_lora_weights": "pissa"}, "pissa"),
        ({}, {"lora_alpha": "8"}, "lora_alpha='8'"),
        ({}, {"target_modules": "("}, "unterminated"),
        ({}, {"layer_replication": [[0, 2]]}, "layer_replication"),
        ({}, {"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
    ],
)
def test_an_adapter_that_does_not_fit_changes_nothing(base, tmp_path, model, settings, complaint):
    their_adapter(base, tmp_path / "adapter", **SETTINGS["plain"])
    edit_json(tmp_path / "adapter/adapter_config.json", **settings)
    reference_model(**model).save_pretrained(tmp_path / "other")
    other = LlamaForCausalLM.from_pretrained(tmp_path / "other")
    with pytest.raises(ValueError, match=complaint):
        load_adapter(other, tmp_path / "adapter")
    assert not lora_state_dict(other) and other.lm_head.weight.requires_grad is None


def test_dropout_acts_on_the_adapters_input_while_training():
    layer, x = nn.Linear(4000, 1, bias=False), Tensor.ones(1, 4000)
    for tensor in add_lora(layer, 1, alpha=1, dropout=0.25):
        tensor.assign(tensor.ones_like())
    plain = layer.weight.sum().item()
    assert layer(x).item() - plain == pytest.approx(4000)
    with Tensor.train():
        draws = [layer(x).item() - plain for _ in range(40)]
    assert np.mean(draws) == pytest.approx(4000, rel=0.01)
    assert np.std(draws) == pytest.approx((4000 / 3) ** 0.5, rel=0.4)


@pytest.mark.parametrize("spread", [0.002, 0.1])
@pytest.mark.parametrize(
    "spec", ["int4", "gptq", "rtn3:g48", "hqq4", "int8", "nf4", "mxfp4", "fp8"]
)
def test_merging_into_quantized_weights_keeps_even_a_small_change(spec, spread):
    layer = nn.Linear(256, 192)
    layer.weight = Tensor.randn(192, 256) / 28
    quantize_(layer, GPTQConfig(calibration=[Tensor.randn(99, 256)]) if spec == "gptq" else spec)
    disturb(add_lora(layer, 4), spread)
    old, change, kind = layer.weight.numpy(), layer.change().numpy(), layer.weight.dtype
    merge_lora(exact := copy.deepcopy(layer), dequantize=True)
    assert_close(exact.weight, old + change, 1e-6)
    merge_lora(layer)
    moved = layer.weight.numpy() - old
    assert layer.weight.dtype.bits == (bits := kind.bits) and len(get_parameters(layer)) == 2
    assert layer.weight.dtype is kind or spread > 0.01
    for half in np.split(np.argsort(np.abs(change), axis=None), 2):  # its small entries too
        ours, exact = moved.ravel()[half], change.ravel()[half]
        noise = np.linalg.norm((ours - exact) * exact) / (exact @ exact)
        assert ours @ exact / (exact @ exact) == pytest.approx(1, abs=0.1 + 3 * float(noise))
        assert noise < 0.2
    assert (moved - change).std() < max(2.5 / 2**bits, 0.05) * (old + change).std()
