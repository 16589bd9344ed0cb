"""Scans and sorts of lines that are cut into runs, against NumPy."""

import numpy as np
import pytest

from minigrad import Tensor, TinyJit, Variable

random = np.random.default_rng(0)


@pytest.fixture(params=["CPU", "GPU"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "GPU" else "CPU"


@pytest.mark.parametrize("shape", [(1, 9001, 1), (2, 4200, 3), (1, 33_000, 16)])
def test_sums_are_exact_across_runs(device, shape):
    x = random.integers(-100, 100, shape).astype(np.int32)
    np.testing.assert_array_equal(Tensor(x, device=device).cumsum(1).numpy(), x.cumsum(1))


def test_a_float_sum_does_not_drift_or_fall(device):
    x = (random.random(20_000) * (random.random(20_000) < 0.5)).astype(np.float32)
    found = Tensor(x, device=device).cumsum().numpy()
    np.testing.assert_allclose(found, x.cumsum(dtype=np.float64), 2**-23)
    assert (np.diff(found) >= 0).all()


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_maximum_is_carried(device, dtype):
    x = (random.standard_normal(6400) * 10 - 60).astype(dtype)
    x[4500] = np.nan if dtype == "float32" else 1
    found = Tensor(x, device=device).cummax().numpy()
    np.testing.assert_array_equal(found, np.maximum.accumulate(x))


@pytest.mark.parametrize("size", [4353, 18_000])
def test_merging_is_stable_and_puts_nan_last(device, size):
    rising = np.arange(size)
    x = np.stack([random.integers(0, 50, size), rising, -rising, rising * 0]).astype(np.float32)
    x[0, ::97] = np.nan
    values, indices = Tensor(x, device=device).sort()
    np.testing.assert_array_equal(indices.realize(values).numpy(), x.argsort(kind="stable"))
    np.testing.assert_array_equal(values.numpy(), np.sort(x))


def test_a_sort_whose_length_is_known_at_run_time():
    x = random.standard_normal((2, 6000)).astype(np.float32)
    sort = TinyJit(lambda x, length: x[:, :length].sort()[0].realize())
    for length in (5000, 5001, 5999, 4400):
        found = sort(Tensor(x), Variable("length", 1, 6000).bind(length))
        np.testing.assert_array_equal(found.numpy(), np.sort(x[:, :length]))
