"""HQQ and GPTQ against other implementations, and the checks that their authors make."""

import copy
import threading

import numpy as np
import pytest
from support.llama import assert_close, random_ids
from support.quant import linear, normal, uncompiled, values  # noqa: F401

from extra.models.llama import LlamaConfig, LlamaForCausalLM
from minigrad import Tensor, dtypes, nn
from minigrad.formats.packed_array import parts_of
from minigrad.quant import (
    GPTQConfig,
    HqqConfig,
    Int4WeightOnlyConfig,
    Int4WeightOnlyGPTQQuantizer,
    MultiTensor,
    MultiTensorInputRecorder,
    compute_error,
    quantize_,
)
from minigrad.quant.gptq_statistics import statistics
from minigrad.quant.layers import layers_of

interpreted = pytest.mark.usefixtures("uncompiled")
SMALL = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "vocab_size": 500}
WIDTHS = [pytest.param(SMALL, id="small"), pytest.param({}, id="7B", marks=pytest.mark.gpu)]


@interpreted
@pytest.mark.parametrize("bits, axis", [(8, 0), (4, 0), (4, 1), (3, 1), (2, 0), (1.58, 1), (1, 0)])
def test_hqq_matches_the_hqq_package(bits, axis):
    import torch

    theirs = pytest.importorskip("hqq.core.quantize").Quantizer
    weight = normal(48, 200)  # rows of 200 make groups of 64 cross them
    settings = {"nbits": bits, "group_size": 64, "axis": axis, "round_zero": bits == 4}
    codes, meta = theirs.quantize(
        torch.tensor(weight), optimize=True, bitpack=False, device="cpu", **settings
    )
    expected = ((codes - meta["zero"]) * meta["scale"]).reshape(48, 200).numpy()
    ours = values(HqqConfig(bits, 64, quant_zero=False, axis=axis).quantize(Tensor(weight)))
    assert np.mean(np.abs(ours - expected) < 1e-3) > 0.99  # a tie may fall either way
    assert np.abs(ours - weight).mean() == pytest.approx(np.abs(expected - weight).mean(), 1e-3)


def test_hqq_config_as_a_dict():
    config = HqqConfig()
    assert config.to_dict() == config.quant_config and config.skip_modules == ["lm_head"]
    assert config.quant_config["weight_quant_params"] == {
        **{"nbits": 4, "channel_wise": True, "group_size": 64, "optimize": True},
        **{"round_zero": True, "axis": 0, "view_as_float": False},
    }
    assert config.quant_config["scale_quant_params"] is None
    assert config.quant_config["zero_quant_params"]["group_size"] is None
    offloaded = HqqConfig(offload_meta=True).to_dict()
    assert offloaded["scale_quant_params"] == offloaded["zero_quant_params"]
    assert offloaded["zero_quant_params"]["group_size"] == 128


def test_hqq_codes_its_scales_and_zeros():
    weight = Tensor(normal(64, 256))
    plain, coded = (
        HqqConfig(quant_zero=on, quant_scale=on).quantize(weight) for on in (False, True)
    )
    assert coded.nbytes() < 64 * 256 // 2 + 256 * 2 + 32 < plain.nbytes()
    assert compute_error(weight, coded) > compute_error(weight, plain) - 0.2 > 20


@interpreted
@pytest.mark.parametrize("constant", [0.0, 0.05])
def test_constant_groups_cost_coded_scales_no_precision(constant):
    weight = normal(64, 256) / 50
    weight[:, ::50] = constant
    assert (
        compute_error(Tensor(weight), HqqConfig(8, offload_meta=True).quantize(Tensor(weight))) > 44
    )


def llama(width, dtype):
    """As PyTorch would start it: N(0, 1) embeddings, and linear weights within 1 / sqrt(inputs)."""
    Tensor.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **width), dtype=dtype)
    for name, weight in nn.state.get_state_dict(model).items():
        if "proj" in name or "lm_head" in name:
            weight.replace(nn.Linear(*weight.shape[::-1]).weight.cast(dtype))
    embedding = model.model.embed_tokens.weight
    embedding.replace(Tensor.randn(*embedding.shape, dtype=dtype))
    return model


def mixed_hqq():
    four = {"nbits": 4, "group_size": 64, "quant_zero": False, "quant_scale": False}
    three = {**four, "nbits": 3, "group_size": 32, "offload_meta": True}
    tags = {f"self_attn.{letter}_proj": four for letter in "qkvo"}
    return HqqConfig(dynamic_config=tags | {f"mlp.{w}_proj": three for w in ("gate", "up", "down")})


@interpreted
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    "config, dtype, decibels",
    [(HqqConfig(8, quant_zero=False), "float16", 45), (mixed_hqq(), "bfloat16", 20)],
    ids=["8-bit", "mixed"],
)
def test_hqq_models(width, config, dtype, decibels):
    model, length = llama(width, dtype), 64 if width else 1024
    ids = random_ids(1, length)
    expected = model(ids).realize()
    quantize_(model, config)
    layer = model.model.layers[0].self_attn.v_proj
    output = layer(Tensor.randn(1, length, layer.weight.shape[1], dtype=dtype) / 10)
    assert output.realize().shape[-1] == layer.weight.dequantize().shape[0]
    assert output.dtype.name == dtype and compute_error(expected, model(ids)) > decibels
    parts = parts_of(model.model.layers[1].mlp.up_proj.weight)
    assert parts["scales"].device == ("CPU" if dtype == "bfloat16" else model.device)


def textbook_gptq(weight, x, size, block, act_order):
    weight, hessian = weight.astype(np.float64), x.T.astype(np.float64) @ x
    order = np.argsort(-np.diag(hessian)) if act_order else np.arange(len(hessian))
    weight, hessian = weight[:, order], hessian[order][:, order]
    hessian += 0.01 * np.diag(hessian).mean() * np.eye(len(hessian))
    upper, result = np.linalg.cholesky(np.linalg.inv(hessian)).T, np.zeros_like(weight)
    for k in range(len(hessian)):
        if k % block == 0:
            settled = weight.copy()
        if k % size == 0:
            low = np.minimum(settled[:, k : k + size].min(1), 0)
            scale = (np.maximum(settled[:, k : k + size].max(1), 0) - low) / 15
            zero = np.round(-low / scale)
        result[:, k] = (np.clip(np.round(weight[:, k] / scale) + zero, 0, 15) - zero) * scale
        weight[:, k:] -= np.outer((weight[:, k] - result[:, k]) / upper[k, k], upper[k, k:])
    return result[:, np.argsort(order)]


def correlated(rows, inputs, seed=1):
    return normal(rows, inputs, seed=seed) @ (
        normal(inputs, inputs, seed=2) / np.arange(1, inputs + 1, dtype=np.float32)[:, None]
    )


@pytest.mark.parametrize("act_order", [False, True])
def test_gptq_matches_the_textbook(act_order):
    weight, x = normal(24, 152), correlated(400, 152)  # the last block and group are short
    layer, plain = linear(weight), {"clip": False, "fit_float": False, "act_order": act_order}
    quantize_(layer, GPTQConfig(4, 32, 64, calibration=[x[:200], x[200:]], **plain))
    expected = textbook_gptq(weight, x, 32, 64, act_order)
    assert np.mean(np.abs(values(layer.weight) - expected) < 1e-4) > 0.95
    assert layer.weight.dtype.act_order == act_order


@interpreted
@pytest.mark.parametrize(
    "outputs, inputs, size, block, scale",
    [(1, 21, 8, 8, 1e-15), (5, 1, 1, 1, 1), (5, 13, 13, 13, 1e15), (3, 33, 16, 32, 1)],
)
def test_gptq_at_odd_sizes_and_any_magnitude(outputs, inputs, size, block, scale):
    weight, x = normal(outputs, inputs), correlated(8, inputs) * scale  # fewer tokens than inputs
    quantize_(layer := linear(weight), GPTQConfig(4, size, block, clip=False, calibration=x))
    expected = textbook_gptq(weight, x, size, block, True)
    np.testing.assert_allclose(values(layer.weight), expected, atol=1e-3)


class Chain:
    def __init__(self):
        Tensor.manual_seed(0)
        self.layers = [nn.Linear(96, 96) for _ in range(3)]

    def __call__(self, x, gain=1.0):
        for layer in self.layers:
            x = layer(x).relu() * gain
        return x


@interpreted
def test_each_refinement_of_gptq_helps():
    x, decibels = Tensor(correlated(1024, 96)), []
    expected = Chain()(x).realize()
    configs = [{"clip": False, "fit_float": False}, {"fit_float": False}, {}]
    for config in ["rtn3:g32", *(GPTQConfig(3, 32, 64, calibration=x, **each) for each in configs)]:
        quantize_(model := Chain(), config)
        decibels.append(compute_error(expected, model(x)))
    assert decibels == sorted(set(decibels))


@interpreted
@pytest.mark.parametrize("size", [64, None])
def test_gptq_with_four_tokens_and_a_dead_feature(size):
    weight, x = normal(8, 256), normal(4, 256, seed=1)
    x[:, 7] = 0
    quantize_(layer := linear(weight), GPTQConfig(group_size=size, damping=0, calibration=x))
    assert np.abs(values(layer.weight) - weight).max() < 2
    assert_close(layer(Tensor(x)), x @ weight.T, 0.03)


@interpreted
def test_gptq_names_the_layer_with_an_infinite_input_and_changes_nothing():
    model, recorder, threads = Chain(), MultiTensorInputRecorder(), threading.active_count()
    recorder(Tensor(normal(8, 96)), gain=float("inf"))
    with pytest.raises(ValueError, match=r"layers\.1: its calibration inputs hold NaN or inf"):
        quantize_(model, GPTQConfig(calibration=recorder))
    assert all(type(each) is nn.Linear and each.weight.dtype in dtypes.all for each in model.layers)
    assert threading.active_count() == threads and not Tensor.no_grad
    with pytest.raises(ValueError, match="needs calibration"):
        quantize_(model, GPTQConfig())


@interpreted
def test_gptq_on_a_model_that_writes_to_its_input():
    class Residual(Chain):
        def __call__(self, x, in_place):
            x = x if in_place else x.clone()
            for layer in self.layers:
                x += layer(x)
            return x

    x, models = Tensor(normal(8, 96)), [Residual(), Residual()]
    for model, in_place in zip(models, (False, True), strict=True):
        quantize_(model, GPTQConfig(calibration={"x": x, "in_place": in_place}))
    np.testing.assert_array_equal(x.numpy(), normal(8, 96))
    np.testing.assert_array_equal(*(values(model.layers[2].weight) for model in models))


@interpreted
@pytest.mark.parametrize(
    "between",
    [
        lambda h: h + Tensor.randn(*h.shape) / 4,
        lambda h: (h + 5)[(h[:, 0] * 1e4).sin().topk(128)[1]],  # any error picks other tokens
    ],
    ids=["noise", "routing"],
)
def test_gptq_does_not_fit_to_float_outputs_that_are_of_something_else(between):
    class Model:
        def __init__(self):
            self.first, self.second = linear(normal(64, 64) / 8), linear(normal(32, 64, seed=1))

        def __call__(self, x):
            return self.second(between(self.first(x)))

    decibels, x = [], Tensor(normal(50, 64, seed=2))
    for fit_float in (False, True):
        expected = (model := Model()).second(x).realize()
        inputs = [Tensor(normal(512, 64, seed=seed)) for seed in range(3, 11)]
        quantize_(model, GPTQConfig(8, fit_float=fit_float, calibration=inputs))
        decibels.append(compute_error(expected, model.second(x)))
    assert decibels[1] > 35 and decibels[1] > decibels[0] - 3


@interpreted
def test_gptq_is_not_led_by_one_token_that_half_sets_off_a_massive_activation():
    exact = normal(4096, 24)
    exact[::128, 0] = 3000
    x = exact + 0.1 * normal(4096, 24, seed=1)
    exact[5, 0], x[5, 0] = 400, 500
    both = [(Tensor(x), Tensor(exact))]
    _, drift = statistics(both, Tensor(normal(4, 24)), lambda rows: rows)
    others = np.delete(exact - x, 5, 0).T @ np.delete(x, 5, 0)
    assert np.abs(drift.numpy() - others)[0, 1:].max() < 0.15 * 100 * np.abs(x[5, 1:]).max()
    np.testing.assert_allclose(drift.numpy()[1:, 1:], others[1:, 1:], atol=1.5)


def test_gptq_refuses_calibration_that_is_text_or_empty():
    for calibration, message in [("text.txt", "not text"), ([normal(0, 96)], "all empty")]:
        with pytest.raises(ValueError, match=message):
            quantize_(Chain(), GPTQConfig(calibration=calibration))


@interpreted
def test_gptq_says_which_layers_calibration_missed():
    model = Chain()
    model.spare = nn.Linear(32, 32)
    with pytest.warns(UserWarning, match="never called spare"):
        quantize_(model, GPTQConfig(calibration=normal(8, 96)))
    assert all(layer.weight.dtype not in dtypes.all for layer in layers_of(model).values())


@interpreted
@pytest.mark.parametrize("width", WIDTHS)
def test_gptq_is_above_30_decibels_and_above_rounding(width):
    model, recorder = llama(width, "bfloat16"), MultiTensorInputRecorder()
    batches = random_ids(*((4, 2, 8) if width else (10, 2, 50)), vocab_size=model.config.vocab_size)
    rounded, expected = copy.deepcopy(model), model(batches[0]).realize()
    quantize_(rounded, Int4WeightOnlyConfig())
    for batch in batches:
        recorder(Tensor(batch))
    assert Int4WeightOnlyGPTQQuantizer().quantize(model, *recorder.get_recorded_inputs()) is model
    decibels = compute_error(model(batches[0]), expected)
    assert decibels > max(30, compute_error(rounded(batches[0]), expected))


@interpreted
def test_multi_tensor():
    first, second = Tensor([1.0, 2.0]), Tensor([3.0, 4.0])
    several = MultiTensor(first).add_tensors([second])
    assert several.count == 2 and several.values[1] is second and several.shape == (2,)
    several.pad_to_length(3)
    several += 1
    assert [each.tolist() for each in several.values] == [[2, 3], [4, 5], [4, 5]]
    product = (MultiTensor([Tensor(1.0), Tensor(2.0)]) * several).sum()
    assert [each.item() for each in product.values] == [5, 18, 18]
    assert MultiTensor(each for each in (first, second)).count == 2
    with pytest.raises(TypeError, match="no truth value"):
        bool(several == several + 1)
    assert [each.item() for each in (Tensor([1.0, 1.0]) @ several).values] == [5, 9, 9]
    assert several.unpad().values == [first] and first.tolist() == [2, 3]


@interpreted
@pytest.mark.parametrize(
    "name, sizes",
    [
        ("Linear", (4, 3)),
        ("Embedding", (5, 3)),
        ("Conv2d", (4, 2, 3)),
        ("ConvTranspose2d", (4, 2, 3)),
        ("LayerNorm", (4,)),
        ("LayerNorm2d", (4,)),
        ("RMSNorm", (4,)),
        ("GroupNorm", (2, 4)),
        ("BatchNorm", (4,)),
        ("LSTMCell", (4, 3)),
    ],
)
def test_every_layer_runs_on_each_member(name, sizes):
    layer = getattr(nn, name)(*sizes)
    members = [Tensor.randint(batch, 4, 4, 4, high=5).float() for batch in (1, 2)]
    results, expected = layer(MultiTensor(members)), [layer(each) for each in members]
    if name == "LSTMCell":
        results, expected = results[0], [hidden for hidden, _ in expected]
    assert [each.tolist() for each in results.values] == [each.tolist() for each in expected]
    with pytest.raises(TypeError, match=f"{name}: the input must be a Tensor, not a numpy.ndarray"):
        layer(members[0].numpy())


@interpreted
def test_input_recorder():
    recorder, x = MultiTensorInputRecorder(), Tensor([0.0])
    for _ in range(2):
        recorder([1], x.assign(x + 1), (1, "dog", x), dtypes.float32)
    inputs = recorder.get_recorded_inputs()
    assert inputs[0] == [1] and inputs[2][:2] == (1, "dog") and inputs[3] is dtypes.float32
    assert [each.item() for each in inputs[1].values] == [1, 2] and inputs[2][2].count == 2
    for call, message in [
        (([1], x, (1, "cat", x), dtypes.float32), "'dog' and 'cat'"),
        (([1], x.half(), (1, "dog", x), dtypes.float32), "dtype"),
        (([1], x), "nested"),
    ]:
        with pytest.raises(ValueError, match=message):
            recorder(*call)
    array = np.zeros(2)
    arrays = MultiTensorInputRecorder()(x, array)(x, array)
    array += 1
    with pytest.raises(ValueError, match="may differ only in tensors"):
        arrays(x, array)
    keywords = MultiTensorInputRecorder()(x, mask=x, n=1)(x, n=1, mask=x)
    assert keywords.get_recorded_args_and_kwargs()[1]["mask"].count == 2
    with pytest.raises(ValueError, match="get_recorded_args_and_kwargs"):
        keywords.get_recorded_inputs()
