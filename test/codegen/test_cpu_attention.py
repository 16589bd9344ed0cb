"""Attention in tiles on the CPU, against PyTorch in float64."""

import dataclasses
import math

import numpy as np
import pytest

from extra.models.packing import together
from minigrad import Context, Device, Tensor, Variable

torch = pytest.importorskip("torch")
random = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def on_cpu():
    with Context(DEV="CPU"):
        yield


def use_vectors(monkeypatch, size):
    target = dataclasses.replace(Device["CPU"].target, vector_bytes=size, processors=3)
    monkeypatch.setattr(Device["CPU"], "target", target)


def normal(*shape, dtype="float32"):
    return Tensor(random.standard_normal(shape), dtype=dtype).realize()


def check(query, key, value, mask=lambda: None, tolerance=2e-5):
    inputs, seed = (query, key, value), normal(*query.shape[:-1], value.shape[-1], dtype=key.dtype)
    output = query.scaled_dot_product_attention(key, value, mask(), enable_gqa=True)
    found = [output, *output.gradient(*inputs, gradient=seed)]
    Tensor.realize(*found)
    *theirs, seed = (torch.tensor(x.float().numpy()).double() for x in (*inputs, seed))
    theirs, given = [x.requires_grad_() for x in theirs], mask()
    if given is not None:
        given = torch.tensor(given.numpy())
        given = given.double() if given.is_floating_point() else given
    output = torch.nn.functional.scaled_dot_product_attention(*theirs, given, enable_gqa=True)
    for ours, wanted in zip(
        found, [output, *torch.autograd.grad(output, theirs, seed)], strict=True
    ):
        wanted = wanted.detach().numpy()
        np.testing.assert_allclose(ours.float().numpy(), wanted, 0, tolerance * abs(wanted).max())


def window(length, width):
    places = Tensor.arange(length)
    return (places <= places[:, None]) & (places > places[:, None] - width)


def packed(*lengths, causal=False):
    return together(Tensor(np.concatenate([np.arange(n) for n in lengths])[None]), causal)


@pytest.mark.parametrize("size, dtype, tolerance", [(16, "float32", 2e-5), (32, "float16", 3e-3)])
def test_a_window_over_shared_heads_of_odd_sizes(monkeypatch, size, dtype, tolerance):
    use_vectors(monkeypatch, size)
    shapes = (2, 4, 301, 21), (2, 2, 301, 21), (2, 2, 301, 35)
    check(*(normal(*each, dtype=dtype) for each in shapes), lambda: window(301, 140), tolerance)


def test_packed_sequences():
    check(*(normal(1, 2, 433, 16) for _ in range(3)), lambda: packed(1, 200, 7, 225))


@pytest.mark.parametrize("mask", [lambda: window(900, 100), lambda: packed(400, 100, 400)])
def test_hidden_tiles_are_skipped(mask):
    """A tile that was multiplied would spread its NaNs, even with weights of zero."""
    poisoned = random.standard_normal((1, 1, 900, 8))
    poisoned[:, :, :250] = poisoned[:, :, 650:] = np.nan
    inputs = [Tensor(poisoned, dtype="float32") for _ in range(3)]
    output = Tensor.scaled_dot_product_attention(*inputs, mask())
    assert np.isfinite(output.numpy()[0, 0, 448:456]).all()


def test_nothing_as_large_as_the_scores_is_stored():
    inputs = [Tensor.empty(2, 8192, 64) for _ in range(3)]
    output = Tensor.scaled_dot_product_attention(*inputs, is_causal=True)
    steps = output.schedule(*output.sum().gradient(*inputs))
    stored = [node.size for step in steps for kernel in step.kernels for node in kernel.outputs]
    assert max(stored) == output.numel()


def test_a_stored_mask_with_a_bias_and_rows_that_see_nothing():
    seen = random.random((5, 150)) < 0.5
    seen[3] = False
    bias = normal(2, 1, 150)
    inputs = normal(2, 5, 3), normal(2, 150, 3), normal(2, 150, 1)
    check(*inputs, lambda: Tensor(seen).where(bias, -math.inf))


@pytest.mark.parametrize("queries", [2, 67])
def test_a_soft_cap(queries):
    inputs = [normal(2, length, 16) for length in (queries, 150, 150)]
    output = Tensor.scaled_dot_product_attention(*inputs, window(150, 90)[-queries:], softcap=1.5)
    found = [output, *output.square().sum().gradient(*inputs)]
    theirs = [torch.tensor(x.numpy()).double().requires_grad_() for x in inputs]
    scores = (theirs[0] @ theirs[1].mT / 4 / 1.5).tanh() * 1.5
    seen = torch.tensor(window(150, 90)[-queries:].numpy())
    output = scores.where(seen, -math.inf).softmax(-1) @ theirs[2]
    Tensor.realize(*found)
    wanted = [output, *torch.autograd.grad(output.square().sum(), theirs)]
    for ours, each in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours.numpy(), each.detach().numpy(), 0, 2e-6)


def test_large_scores_and_nan():
    query, key, value = (random.standard_normal((1, 50, 8)).astype(np.float32) for _ in range(3))
    query[0, 7, 0] = np.nan
    query, key, value = Tensor(query * 1e9), Tensor(key), Tensor(value)
    output = query.scaled_dot_product_attention(key, value)
    (slope,) = output.sum().gradient(query)
    wanted = value.numpy()[0, (query.numpy()[0] @ key.numpy()[0].T).argmax(1)]
    wanted[7] = np.nan
    np.testing.assert_array_equal(output.numpy()[0], wanted)
    assert np.isfinite(np.delete(slope.numpy(), 7, 1)).all()


@pytest.mark.parametrize("queries", [1, 30])
def test_pages_of_a_cache_are_read_only_up_to_the_position(queries):
    pages, table = random.standard_normal((9, 16, 32)), np.array([[7, 2, 5, 0, 8], [1, 6, 3, 4, 8]])
    pages[8] = pages[0, 9:] = pages[4, 9:] = np.nan
    cache, query = (
        Tensor(pages, dtype="float32")[Tensor(table)].flatten(1, 2),
        normal(2, queries, 32),
    )
    places = Tensor.arange(queries)[:, None] + Variable("at", 0, 79).bind(57 - queries)
    found = query.scaled_dot_product_attention(cache, cache, Tensor.arange(80) <= places)
    keys = pages[table].reshape(2, 80, 32)[:, :57]
    weights = np.exp(query.numpy() @ keys.swapaxes(1, 2) / math.sqrt(32))
    weights *= np.tri(queries, 57, 57 - queries)
    np.testing.assert_allclose(
        found.numpy(), weights / weights.sum(2, keepdims=True) @ keys, 0, 1e-5
    )
