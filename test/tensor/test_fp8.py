"""The 8-bit floats, against PyTorch."""

import numpy as np
import pytest
import safetensors.torch
import torch

from minigrad import Tensor, dtypes
from minigrad.nn.state import safe_load, safe_save

kinds = pytest.mark.parametrize("dtype", dtypes.fp8s, ids=lambda dtype: dtype.name)


@pytest.fixture(params=["NUMPY", "CPU", "GPU"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "GPU" else request.param


def every_value(dtype):
    return torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype.name)).float().numpy()


def hard_values(dtype):
    """Every value, every tie, their neighbours, and what lies beyond the largest."""
    exact = np.unique(every_value(dtype))
    exact = exact[np.isfinite(exact)]
    marks = np.float32([*exact, *(exact[1:] + exact[:-1]) / 2, 464, 61440, -61440, 1e30, 1e-30])
    around = [np.nextafter(marks, np.float32(towards)) for towards in (-np.inf, np.inf)]
    return np.concatenate([marks, *around, np.float32([np.inf, -np.inf, np.nan, -0.0])])


def rounded(values, dtype):
    values = torch.tensor(values).clamp(dtype.min, dtype.max)  # older releases do not saturate
    return values.to(getattr(torch, dtype.name)).float().numpy()


@kinds
def test_casts(device, dtype):
    codes = Tensor(np.arange(256, dtype=np.uint8), device)
    np.testing.assert_array_equal(codes.bitcast(dtype).float().numpy(), every_value(dtype))
    values = hard_values(dtype)
    np.testing.assert_array_equal(
        Tensor(values, device).cast(dtype).numpy(), rounded(values, dtype)
    )
    np.testing.assert_array_equal(Tensor(values, device, dtype).numpy(), rounded(values, dtype))


@kinds
def test_casts_in_a_triton_kernel(gpu, dtype):
    values = hard_values(dtype)[:, None]
    ones = Tensor(np.ones((len(values), 64), np.float32), gpu) @ Tensor(
        np.eye(64, 16, dtype="f"), gpu
    )
    narrow = (ones * Tensor(values, gpu)).cast(dtype)
    wide = ones * Tensor(values, gpu, dtype).float()
    del ones
    for result in (narrow.realize(wide), wide):
        np.testing.assert_array_equal(result.numpy()[:, :1], rounded(values, dtype))


@kinds
def test_every_code_in_a_matrix_vector_product(dtype):
    matrix = np.zeros((256, 256), np.uint8)
    np.fill_diagonal(matrix, np.arange(256))
    product = Tensor(matrix).bitcast(dtype).realize().float() @ Tensor(np.ones(256, np.float32))
    np.testing.assert_array_equal(product.numpy(), every_value(dtype))


def test_operations_compute_in_float32_and_round_once(device):
    dtype, random = dtypes.fp8e4m3, np.random.default_rng(0)
    a, b = (rounded(random.standard_normal((40, 48), np.float32) * 8, dtype) for _ in range(2))
    x, y = Tensor(a, device, dtype), Tensor(b, device, dtype)
    for found, wanted in [(x * y, a * b), (x.sum(1), a.sum(1)), (x.max(0), a.max(0))]:
        assert found.dtype is dtype
        np.testing.assert_array_equal(found.numpy(), rounded(wanted, dtype))
    cut = 2**-11 * np.abs(a @ b.T).max() if device.startswith("CUDA") else 1e-3  # Hopper's sums
    np.testing.assert_allclose(x.matmul(y.T, dtype="float32").numpy(), a @ b.T, 1e-6, cut)
    assert (x @ y.T).dtype is x[None].scaled_dot_product_attention(y, y).dtype is dtype


def test_promotion():
    x = Tensor([1.0], dtype="fp8e4m3")
    others = {"int32": x.dtype, "fp8e5m2": dtypes.half, "bfloat16": dtypes.bfloat16}
    assert {name: (x + x.cast(name)).dtype for name in others} == others


def test_our_own_files_keep_the_type(tmp_path):
    safe_save({"x": Tensor([1.5, -448], dtype="fp8e4m3")}, path := tmp_path / "file")
    assert safetensors.torch.load_file(path)["x"].dtype is torch.float8_e4m3fn
    x = safe_load(path)["x"]
    assert (x.dtype, x.tolist()) == (dtypes.fp8e4m3, [1.5, -448])
