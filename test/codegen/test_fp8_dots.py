"""Products of FP8 operands: on Hopper's tensor cores, and in training."""

import dataclasses

import numpy as np
import pytest
from support.emulator import A100, H100, Emulator, targeting, unfilled
from support.quant import normal, uncompiled, values  # noqa: F401

from minigrad import Context, Device, Tensor, TinyJit, dtypes, nn
from minigrad.formats.packed_array import from_codes
from minigrad.nn.training import Trainer
from minigrad.quant import compute_error
from minigrad.quant.api import to_config
from minigrad.schedule.tiles import HopperTile


def error(found, expected):
    expected = expected.astype(np.float64)
    return np.linalg.norm(found.numpy() - expected) / np.linalg.norm(expected)


def sources(*tensors):
    return [step.program.source for step in Tensor.schedule(*tensors) if step.program]


def on_tensor_cores(*tensors):
    return sum("k32.f32.e" in source for source in sources(*tensors))


@pytest.mark.parametrize("positive, most", [(False, 1e-3), (True, 1e-2)])
def test_the_error_of_long_sums(gpu, positive, most):
    """Each term is cut towards zero, so terms of one sign are the worst case."""
    left, right = (normal(16, 16384, seed=seed) for seed in (0, 1))
    x, y = (Tensor(abs(each) if positive else each, gpu, "fp8e4m3") for each in (left, right))
    target = dataclasses.replace(Device[gpu].target, processors=1)
    with targeting(gpu, target):  # so that K is not split
        found = x.matmul(y.T, dtype="float32").realize()
    expected = x.numpy().astype(np.float64) @ y.numpy().T
    print(f"relative error {error(found, expected):.2e}")
    assert error(found, expected) < most
    assert error(x.float() @ y.float().T, expected) < 1e-4


@pytest.mark.parametrize("kinds", [("fp8e5m2", "fp8e4m3"), ("fp8e4m3", "fp8e5m2")])
def test_either_type_in_any_layout(gpu, kinds):
    x, y = Tensor(normal(2, 48, 70), gpu, kinds[0]), Tensor(normal(49, 40, seed=1), gpu, kinds[1])
    found = x.transpose(1, 2).matmul(y[1:], dtype="bfloat16")
    assert on_tensor_cores(found) == (Device[gpu].target.capability == 90)
    assert error(found, x.numpy().swapaxes(1, 2) @ y.numpy()[1:]) < 4e-3


@pytest.mark.parametrize(
    "spec, depth, fast",
    [
        ("fp8", 272, True),
        ("fp8:g128:inputs=group", 384, True),
        ("fp8:g32:inputs=group", 128, False),
        ("fp8:inputs=float", 128, False),
        ("fp8", 72, False),
    ],
)
@pytest.mark.parametrize("target", [H100, A100], ids=["sm_90", "sm_80"])
def test_quantized_weights(gpu, spec, depth, fast, target):
    if not isinstance(Device[gpu], Emulator) and Device[gpu].target.capability != target.capability:
        pytest.skip("another GPU's kernels")
    with Context(DEV="NUMPY"):
        weight = to_config(spec).quantize(Tensor(normal(40, depth), dtype="half")).realize()
        x = Tensor(normal(3, 7, depth, seed=1) * np.logspace(-2, 2, 7)[:, None], dtype="half")
        expected = (x @ weight.T).numpy()
    with targeting(gpu, target):
        found = x.to(gpu).realize() @ weight.to(gpu).realize().T
        assert on_tensor_cores(found) == (fast and target is H100)
        assert error(found, expected) < 2e-3


def test_reading_a_weight_leaves_it_packed(gpu):
    with Context(DEV="NUMPY"):
        weight = to_config("fp8").quantize(Tensor(normal(40, 64))).realize()
    weight = weight.to(gpu).realize()
    weight.dequantize().realize()
    found = Tensor(normal(7, 64), gpu) @ weight.T
    assert on_tensor_cores(found) == (Device[gpu].target.capability == 90)


@pytest.mark.parametrize("outputs, width", [(384, 256), (320, 192), (200, 128)])
def test_a_file_s_blocks_keep_one_scale(gpu, outputs, width, tmp_path):
    """That allows wide tiles. The last is moved back from the edge, and its block may be short."""
    with Context(DEV="NUMPY"):
        kind = to_config("fp8:g128:inputs=group").quantize(Tensor.ones(1, 256).half()).dtype
        scales = (np.abs(normal(3, 2)) + 0.1).repeat(128, 0)[:outputs]
        codes = Tensor(normal(outputs, 256, seed=1), dtype="fp8e4m3")
        weight, x = from_codes(kind, codes, {"scales": Tensor(scales)}), Tensor(normal(9, 256))
        expected = (x.half() @ weight.T).numpy()
        nn.state.safe_save({"weight": weight}, first := tmp_path / "first")

    def tile(decision, options, preferred):
        if not isinstance(preferred, HopperTile):
            return preferred
        assert HopperTile(128, width) in options
        return HopperTile(128, width)

    with Context(DEV=gpu), targeting(gpu, dataclasses.replace(Device[gpu].target, chooser=tile)):
        loaded = nn.state.safe_load(first)["weight"].to(gpu).realize()
        assert loaded.nbytes() == outputs * 256 + scales[::128].nbytes
        assert error(x.to(gpu).half() @ loaded.T, expected) < 2e-3
        nn.state.safe_save({"weight": loaded}, second := tmp_path / "second")
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize("outputs, depth", [(1000, 256), (17, 72)])
def test_one_row(gpu, outputs, depth):
    with Context(DEV="NUMPY"):
        weight = to_config("fp8").quantize(Tensor(normal(outputs, depth), dtype="half")).realize()
        x = Tensor(normal(1, depth, seed=1), dtype="half")
        expected = (x @ weight.T).numpy()
    with targeting(gpu, dataclasses.replace(Device[gpu].target, processors=2)):  # several turns
        found = x.to(gpu).realize() @ weight.to(gpu).realize().T
        assert error(found, expected) < 2e-3


def test_a_norm_rounds_its_own_output(gpu):
    if not isinstance(Device[gpu], Emulator):
        pytest.skip("the same on any machine")
    with Context(DEV=gpu):
        with Context(DEV="NUMPY"):
            weight = to_config("fp8").quantize(Tensor.ones(256, 512, dtype="half")).realize()
        norm, weight = nn.RMSNorm(512), weight.to(gpu).realize()
        norm.weight = unfilled(512, dtype="half")
        steps = (norm(unfilled(300, 512, dtype="half")) @ weight.T).schedule()
    assert [step.name.split("_")[0] for step in steps] == ["rows", "dot"]


def product_and_gradients(device, fp8, rows=48):
    layer, x = nn.Linear(32, 64), Tensor(normal(2, rows, 32, seed=1), device, requires_grad=True)
    layer.weight, layer.fp8 = Tensor(normal(64, 32), device, requires_grad=True), fp8
    layer.bias, sizes = None, np.logspace(-9, -6, rows, dtype="f")[:, None]
    with Tensor.train():
        y = layer(x)
    seed = Tensor(normal(2, rows, 64, seed=2) * sizes, device)
    return [y, *y.gradient(x, layer.weight, gradient=seed)]


def test_a_training_layer_s_three_products(gpu):
    exact, rounded = (product_and_gradients("NUMPY", fp8) for fp8 in (False, True))
    found = product_and_gradients(gpu, True)
    assert on_tensor_cores(*found) == 3 * (Device[gpu].target.capability == 90)
    for own, same, wide in zip(found, rounded, exact, strict=True):
        assert error(own, same.numpy()) < 2e-3
        assert 20 < compute_error(wide, same) < 35


def test_lengths_that_change(gpu):
    layer = nn.Linear(32, 48, bias=False)
    layer.weight, layer.fp8 = Tensor(normal(48, 32), gpu, requires_grad=True).realize(), True

    @Tensor.train()
    def slope(x):
        return layer(x).square().sum().gradient(layer.weight)[0].realize()

    jitted = TinyJit(slope)
    for length in (40, 40, 37, 45, 33):
        x = normal(2, length, 32, seed=length)
        found = jitted(Tensor(x, gpu))
    with Context(DEV="NUMPY"):
        layer.weight = Tensor(normal(48, 32), requires_grad=True)
        assert error(found, slope(Tensor(x)).numpy()) < 1e-2


@pytest.mark.usefixtures("uncompiled")
def test_trainer_s_option():
    def losses(fp8):
        Tensor.manual_seed(0)
        model = {"first": nn.Linear(16, 32), "odd": nn.Linear(32, 7), "lm_head": nn.Linear(16, 16)}
        optimizer = nn.optim.AdamW(nn.state.get_parameters(model), 0.01)
        trainer, x = Trainer(optimizer, model=model, fp8=fp8), Tensor(normal(64, 16))
        assert [layer.fp8 for layer in model.values()] == [fp8, False, False]
        with Tensor.train():
            return [
                trainer.step((model["odd"](model["first"](x).relu()) - x[:, :7]).square().mean())
                for _ in range(12)
            ]

    exact, rounded = (Tensor.stack(*losses(fp8)).numpy() for fp8 in (False, True))
    assert exact[-1] < 0.6 * exact[0] and 0 < np.abs(rounded / exact - 1).max() < 0.02
    with pytest.raises(ValueError, match="fp8 needs a model="):
        Trainer(nn.optim.SGD([Tensor.ones(2, dtype=dtypes.float32)]), fp8=True)
