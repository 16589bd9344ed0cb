"""FP8 weights, and 4-bit ones whose codes index a table."""

import pickle

import gguf
import numpy as np
import pytest
import torch
from support.llama import assert_close
from support.quant import normal, on_the_host, uncompiled, values  # noqa: F401

from minigrad import Context, Tensor
from minigrad.nn.state import safe_load, safe_save
from minigrad.quant.api import to_config
from minigrad.quant.floats import NF4_LEVELS

interpreted = pytest.mark.usefixtures("uncompiled")


def quantized(spec, weight):
    return to_config(spec).quantize(Tensor(weight)).realize()


def as_fp8(matrix, size):
    """With a scale for each run of `size` in a row."""
    runs = []
    for run in torch.tensor(matrix).split(size, 1):
        scale = run.abs().amax(1, keepdim=True) / 448
        runs.append((run / scale).to(torch.float8_e4m3fn).float() * scale)
    return torch.cat(runs, 1).numpy()


@interpreted
def test_nf4_takes_the_nearest_level():
    weight = normal(8, 128)
    groups, levels = weight.reshape(-1, 64, 1), np.float32(NF4_LEVELS)
    largest = np.abs(groups).max(1, keepdims=True)
    expected = levels[np.abs(groups / largest - levels).argmin(2)] * largest[..., 0]
    np.testing.assert_allclose(values(quantized("nf4", weight)), expected.reshape(8, 128), 1e-6)


@interpreted
def test_mxfp4_is_the_gguf_package_s():
    weight, kind = (
        normal(8, 96) * np.logspace(-20, 20, 8, dtype="f")[:, None],
        gguf.GGMLQuantizationType.MXFP4,
    )
    result = quantized("mxfp4", weight)
    np.testing.assert_array_equal(
        values(result), gguf.dequantize(gguf.quantize(weight, kind), kind)
    )
    assert result.nbytes() == 8 * 3 * 17 + 64


@interpreted
@pytest.mark.parametrize("spec", ["nf4", "mxfp4", "fp8"])
def test_zeros_stay_zeros(spec):
    weight = quantized(spec, np.zeros((4, 70), np.float32))
    assert not (Tensor.zeros(3, 70) @ weight.T).numpy().any() and not values(weight).any()


@pytest.mark.usefixtures("on_the_host")
@pytest.mark.parametrize(
    "spec, size, input_size",
    [("fp8", 80, 80), ("fp8:g32:inputs=group", 32, 32), ("fp8:g32:inputs=float", 32, 0)],
)
def test_fp8_products_round_their_inputs(spec, size, input_size):
    original, x = normal(24, 80), normal(5, 80, seed=1)
    weight, expected = quantized(spec, original), as_fp8(original, size)
    np.testing.assert_allclose(values(weight), expected, 1e-6)
    product = (as_fp8(x, input_size) if input_size else x) @ expected.T
    leaf = Tensor(x, requires_grad=True)
    assert_close(leaf @ weight.T, product, 1e-5)
    assert_close(weight @ leaf.T, product.T, 1e-5)
    assert_close(weight @ leaf[0], product[0], 1e-5)
    assert_close((leaf @ weight.T).sum().gradient(leaf)[0], np.ones((5, 24)) @ expected, 1e-5)
    np.testing.assert_allclose(weight[Tensor([3, 1])].numpy(), expected[[3, 1]], 1e-6)


@pytest.mark.parametrize("spec", ["nf4", "mxfp4", "fp8:g32:inputs=float"])
@pytest.mark.parametrize("rows", [1, 9])
def test_the_cpu_s_kernels(spec, rows):
    with Context(DEV="NUMPY"):
        weight = quantized(spec, normal(70, 1120))
    x = normal(rows, 1120, seed=1)
    assert_close(Tensor(x, "CPU") @ weight.to("CPU").T, x @ values(weight).T, 1e-5)


@interpreted
@pytest.mark.parametrize("spec", ["nf4", "mxfp4", "fp8"])
def test_copies_and_files_stay_packed(spec, tmp_path):
    weight = quantized(spec, normal(8, 70))
    safe_save({"w": weight}, tmp_path / "file")
    for copy in (safe_load(tmp_path / "file")["w"], pickle.loads(pickle.dumps(weight))):
        assert (copy.dtype, copy.nbytes()) == (weight.dtype, weight.nbytes())
        np.testing.assert_array_equal(values(copy), values(weight))


@pytest.mark.parametrize("spec", ["fp8:inputs=row", "mxfp4:g64", "nf4:g0", "nf4:axis=0"])
def test_bad_settings(spec):
    with pytest.raises(ValueError, match="inputs|group_size|axis"):
        to_config(spec)
