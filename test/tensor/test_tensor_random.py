"""Random tensors have the right distributions, and follow the seed."""

import math

import numpy as np
import pytest

from minigrad import Tensor

COUNT = 20000


@pytest.fixture(autouse=True)
def seed():
    Tensor.manual_seed(0)


def assert_distribution(samples, cumulative):
    """Kolmogorov and Smirnov's test, at a level of about one in a thousand."""
    expected = cumulative(np.sort(samples.numpy().ravel().astype(np.float64)))
    assert np.abs(expected - np.linspace(0, 1, expected.size)).max() < 2 / math.sqrt(expected.size)


def test_continuous_distributions():
    normal = np.vectorize(lambda x: (1 + math.erf(x / math.sqrt(2))) / 2)
    assert_distribution(Tensor.rand(COUNT), lambda x: x)
    assert_distribution(Tensor.uniform(COUNT, low=-3, high=5), lambda x: (x + 3) / 8)
    assert_distribution(Tensor.randn(COUNT, dtype="half"), normal)
    assert_distribution(Tensor.normal(COUNT, mean=2, std=3), lambda x: normal((x - 2) / 3))
    assert_distribution(Tensor.kaiming_normal(400, 50), lambda x: normal(x * 5))
    assert_distribution(Tensor.glorot_uniform(100, 500), lambda x: x * 5 + 0.5)


def test_the_seed_fixes_values_whatever_order_they_are_computed_in():
    first = [Tensor.rand(8).tolist() for _ in range(2)]
    Tensor.manual_seed(0)
    early, late = Tensor.rand(8), Tensor.rand(8)
    assert [late.tolist(), early.tolist()] == first[::-1] != first


def test_integers():
    counts = np.bincount(Tensor.randint(COUNT, low=-2, high=3).numpy() + 2)
    np.testing.assert_allclose(counts, [COUNT / 5] * 5, rtol=0.06)
    assert Tensor.randint(100, high=2**40, dtype="int64").numpy().max() > 2**39
    order = Tensor.randperm(50).tolist()
    assert sorted(order) == list(range(50)) != order


def test_multinomial():
    weights = Tensor([1.0, 0, 3, 4])
    for draws in (weights.multinomial(COUNT, True), weights.expand(COUNT, 4).multinomial()):
        counts = np.bincount(draws.numpy().ravel())
        np.testing.assert_allclose(counts / COUNT, [1 / 8, 0, 3 / 8, 1 / 2], rtol=0.06)
    assert sorted(weights.multinomial(3).tolist()) == [0, 2, 3]


def test_dropout():
    x = Tensor.ones(100, 200, requires_grad=True)
    assert x.dropout(0.25) is x
    with Tensor.train():
        y, nothing = x.dropout(0.2), x.dropout(1)
    y.sum().backward()
    assert set(y.numpy().ravel()) == {0, 1.25}
    assert y.numpy().mean() == pytest.approx(1, abs=0.015)
    assert x.grad.tolist() == y.tolist()
    assert not nothing.numpy().any()
