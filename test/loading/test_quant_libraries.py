"""Checkpoints that compressed-tensors, transformers' FP8 and bitsandbytes wrote."""

import json
import types

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from support.llama import assert_close, edit_json, random_ids, reference_logits, reference_model
from support.quant import bit_stream, on_the_host, values  # noqa: F401
from support.quant_peers import in_transformers, save_compressed

from extra.loading.checkpoint import open_checkpoint
from extra.models.llama import LlamaForCausalLM
from minigrad.formats.lazy_array import CheckpointError

pytestmark = pytest.mark.usefixtures("on_the_host")
IDS, UP = random_ids(2, 7), "model.layers.1.mlp.up_proj"


def small():
    return reference_model(hidden_size=64, intermediate_size=96, num_key_value_heads=4)


def assert_same_model(folder, theirs, most_bits, tolerance=1e-4):
    model = LlamaForCausalLM.from_pretrained(folder, dtype="float32")
    weight = model.model.layers[1].mlp.up_proj.weight
    assert 8 * weight.nbytes() <= most_bits * weight.numel()
    assert_close(model(IDS), reference_logits(theirs, IDS), tolerance)
    array = open_checkpoint(folder).weights[f"{UP}.weight"]
    np.testing.assert_array_equal(array.run(0, range(13, 70)).read(), values(weight)[13:70])
    if weight.dtype.group_size <= 32:
        np.testing.assert_array_equal(array.run(1, range(32, 64)).read(), values(weight)[:, 32:])
    model.save_pretrained(folder / "own")
    again = LlamaForCausalLM.from_pretrained(folder / "own", dtype="float32")
    np.testing.assert_array_equal(again(IDS).numpy(), model(IDS).numpy())


@pytest.mark.parametrize(
    "scheme, changes, most_bits",
    [
        ("W4A16", {"group_size": 32}, 5),
        ("W4A16_ASYM", {"group_size": 16}, 6.5),
        ("W4A16_ASYM", {"group_size": 32, "num_bits": 3}, 4.25),
        ("W8A16", {"strategy": "channel", "group_size": None}, 8.5),
        ("FP8", {}, 8.6),
        ("FP8_DYNAMIC", {}, 8.5),
    ],
)
def test_compressed_tensors(scheme, changes, most_bits, tmp_path):
    save_compressed(small(), tmp_path, scheme, **changes)
    assert_same_model(tmp_path, in_transformers(tmp_path), most_bits)


@pytest.mark.parametrize("scheme, tolerance", [("MXFP4A16", 1e-4), ("NVFP4A16", 2e-2)])
def test_compressed_tensors_in_fp4(scheme, tolerance, tmp_path):
    """The library unpacks to bfloat16, which holds MXFP4's values and rounds NVFP4's."""
    save_compressed(small(), tmp_path, scheme)
    config = transformers.CompressedTensorsConfig(dequantize=True)
    theirs = in_transformers(tmp_path, quantization_config=config).float()
    assert_same_model(tmp_path, theirs, 4.6, tolerance)


def test_compressed_tensors_with_blocks_of_fp8(tmp_path):
    model = reference_model(hidden_size=128, intermediate_size=256, num_key_value_heads=8)
    save_compressed(model, tmp_path, "FP8_BLOCK")
    assert_same_model(tmp_path, in_transformers(tmp_path), 8.25)


def test_the_act_order_of_earlier_compressed_tensors(tmp_path):
    save_compressed(small(), tmp_path, "W4A16", group_size=16)
    expected = open_checkpoint(tmp_path).weights[f"{UP}.weight"].read().copy()
    tensors = safetensors.torch.load_file(file := tmp_path / "model.safetensors")
    order = np.random.default_rng(0).permutation(64)
    codes = (tensors[f"{UP}.weight_packed"].numpy()[..., None] >> np.arange(0, 32, 4)) & 15
    words = bit_stream(codes.reshape(-1, 64)[:, order].T, 4).T
    tensors[f"{UP}.weight_packed"] = torch.tensor(words).contiguous()
    tensors[f"{UP}.weight_g_idx"] = torch.tensor(order // 16).int()
    safetensors.torch.save_file(tensors, file)
    found = open_checkpoint(tmp_path).weights[f"{UP}.weight"].read()
    np.testing.assert_array_equal(found, expected[:, order])


@pytest.mark.parametrize("block", [(32, 32), None])
def test_transformers_fp8(block, tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model, config = small(), transformers.FineGrainedFP8Config(weight_block_size=block)
    rounding = Fp8Quantize(types.SimpleNamespace(quantization_config=config))
    model.save_pretrained(tmp_path)
    tensors = model.state_dict()
    for name in [name for name in tensors if "proj" in name]:
        tensors |= rounding.convert({name: [tensors[name]]})
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    edit_json(tmp_path / "config.json", quantization_config=config.to_dict())
    assert_same_model(tmp_path, in_transformers(tmp_path), 9)


@pytest.mark.parametrize(
    "kind, nested, storage",
    [("nf4", False, "uint8"), ("nf4", True, "float32"), ("fp4", True, "uint8")],
)
def test_bitsandbytes(kind, nested, storage, tmp_path):
    dequantize_4bit = pytest.importorskip("bitsandbytes.functional").dequantize_4bit
    (model := small()).save_pretrained(tmp_path / "float")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_quant_storage=storage,
    )
    theirs = in_transformers(tmp_path / "float", quantization_config=config, device_map="cpu")
    theirs.save_pretrained(tmp_path)
    for name, weight in theirs.named_parameters():  # its CPU kernel multiplies in bfloat16
        if "proj" in name:
            model.get_parameter(name).copy_(dequantize_4bit(weight.data, weight.quant_state))
    assert_same_model(tmp_path, model, 4.6)


def weights_of(settings):
    return next(iter(settings["config_groups"].values()))["weights"]


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda s: s.update(kv_cache_scheme={"num_bits": 8}), "kv_cache_scheme"),
        (lambda s: s.update(transform_config={"config_groups": {}}), "transform_config"),
        (lambda s: s.update(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (lambda s: s.update(ignore=["re:.*up_proj"]), "up_proj.*not quantized"),
        (lambda s: s.update(config_groups=[1]), "config.json"),
        (lambda s: s["config_groups"]["group_0"].update(format="marlin-24"), "marlin-24"),
        (lambda s: s["config_groups"]["group_0"].update(input_activations={"type": "int"}), "int8"),
        (lambda s: weights_of(s).update(num_bits=8), "weight_packed has shape"),
        (lambda s: weights_of(s).update(group_size=16), "weight_scale has shape"),
        (lambda s: weights_of(s).update(symmetric=True), "weight_zero_point"),
        (lambda s: weights_of(s).update(actorder="group"), "no 'weight_g_idx'"),
        (lambda s: s.update(quant_method="fp8"), "no tensor is a weight_scale_inv"),
        (lambda s: s.update(quant_method="bitsandbytes", load_in_8bit=True), "8 bits"),
        (lambda s: s.update(quant_method="quanto"), "quanto"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(change, message, asymmetric, tmp_path):
    config = json.loads((asymmetric / "config.json").read_text())
    change(config["quantization_config"])
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").symlink_to(asymmetric / "model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        LlamaForCausalLM.from_pretrained(tmp_path)


@pytest.fixture(scope="module")
def asymmetric(tmp_path_factory):
    return save_compressed(small(), tmp_path_factory.mktemp("packed"), "W4A16_ASYM", group_size=32)
