"""A Variable as a length, as in a decoder that reads the filled part of its cache."""

import warnings

import numpy as np
import pytest
import torch

from minigrad import Context, Tensor, TinyJit, Variable

CAPACITY = 12


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def repeated(x):
    batch, length, heads, size = x.shape
    return x.repeat((1, 1, 1, 2)).reshape(batch, length, 2 * heads, size)


def expanded(x):
    batch, length, heads, size = x.shape
    return (
        x[:, :, :, None].expand(batch, length, heads, 2, size).reshape(batch, -1, 2 * heads, size)
    )


def by_hand(query, keys, values, mask=None):
    scores = query @ keys.transpose(-2, -1) / query.shape[-1] ** 0.5
    return (scores if mask is None else scores.masked_fill(mask == 0, -np.inf)).softmax() @ values


def built_in(query, keys, values, mask=None):
    return query.scaled_dot_product_attention(keys, values, None if mask is None else mask == 1)


def additive(query, keys, values, mask):
    return query.scaled_dot_product_attention(keys, values, attn_mask=(mask - 1) * 1e9)


def check_decoder(device, attend, share, size, masked, capacity=CAPACITY):
    cache = Tensor(np.full((2, 1, capacity, 2, size), np.nan, np.float32), device)
    seen, calls = normal(2, 1, 8, 2, size), []
    pattern = np.float32(np.arange(capacity + 4) % 3 < 2).reshape(1, -1)
    mask = Tensor(pattern, device)

    @TinyJit
    def step(query, new, position):
        calls.append(None)
        cache[:, :, position : position + 1] = new
        keys = cache[0].shrink((None, (0, position + 1), None, None)) if position > 0 else new[0]
        keys, values = (share(x).transpose(1, 2) for x in (keys, cache[1, :, : position + 1]))
        return attend(query, keys, values, *[mask[:, : position + 1]] * masked)

    for at in range(8):
        query = normal(1, 4, 1, size, seed=at + 1)
        new, position = seen[:, :, at : at + 1], Variable("at", 0, capacity - 1).bind(at)
        found = step(Tensor(query, device), Tensor(new, device), position)
        keys, values = torch.tensor(seen[:, :, : at + 1]).repeat_interleave(2, 3).transpose(2, 3)
        allowed = torch.tensor(pattern[:, : at + 1] == 1) if masked else None
        expected = torch.nn.functional.scaled_dot_product_attention(
            torch.tensor(query), keys, values, allowed
        )
        np.testing.assert_allclose(found.numpy(), expected, atol=2e-6)
    assert len(calls) == 2


@pytest.mark.parametrize(
    "attend, share, size, masked",
    [
        (built_in, repeated, 16, False),
        (built_in, expanded, 6, True),  # a head that the CPU's skeleton does not take
        (additive, lambda x: x.repeat_interleave(2, 2), 16, True),
        (additive, repeated, 6, True),
        (by_hand, repeated, 16, False),
        (by_hand, expanded, 6, True),
    ],
)
def test_a_decoder_is_captured_once_and_never_reads_past_the_position(attend, share, size, masked):
    check_decoder(None, attend, share, size, masked)


@pytest.mark.parametrize("attend, capacity", [(built_in, 12), (additive, 512), (by_hand, 12)])
def test_a_decoder_on_a_gpu(gpu, attend, capacity):
    check_decoder(gpu, attend, repeated, 16, attend is additive, capacity)


@Context(DEV="NUMPY")
def test_writes_gradients_and_leftovers_follow_the_length():
    data, weight, left = Tensor.zeros(8).contiguous(), Tensor.ones(1, 2, requires_grad=True), {}
    table = Tensor(np.float32([[1, 2]] * 6 + [[np.nan] * 2] * 2))

    @TinyJit
    def write(n):
        data[:n] += 1

    @TinyJit
    def slope(n):
        return ((weight @ table[:n].T) @ table[:n]).sum().gradient(weight)[0]

    @TinyJit
    def leave(n):
        left["part"] = table[:n]

    with warnings.catch_warnings(action="error"):
        for length in (1, 2, 3, 4, 6):
            write(n := Variable("n", 0, 8).bind(length))
            leave(n)
            assert slope(n).tolist() == [[3 * length, 6 * length]]
            assert left["part"].shape == (length, 2)
    assert data.tolist() == [5, 4, 3, 2, 1, 1, 0, 0]


@Context(DEV="NUMPY")
def test_mistakes_are_still_refused():
    x, n = Tensor.ones(8, 2), Variable("n", 0, 8).bind(3)
    for mistake in (
        lambda n: x[:n] + x,
        lambda n: x[:n].reshape(8, 2),
        lambda n: x[:n].T @ x,
        lambda n: x.shrink(((0, n), (0, 3))),
        lambda n: x.shrink(((0, n + 6), None)),
    ):
        with pytest.raises(ValueError, match="add|reshape|matmul|shrink"):
            TinyJit(mistake)(n)


@pytest.mark.parametrize("test", ["lt", "le", "gt", "ge", "eq", "ne"])
@Context(DEV="NUMPY")
def test_a_comparison_ties_a_capture_only_to_its_answer(test):
    calls = []

    @TinyJit
    def branch(n):
        calls.append(None)
        return Tensor([10]) + n if getattr(n, f"__{test}__")(4) else Tensor([20]) + n

    for value in [*range(10), *range(9, -1, -1)]:
        expected = (10 if getattr(value, f"__{test}__")(4) else 20) + value
        assert branch(Variable("n", 0, 9).bind(value)).item() == expected
    assert len(calls) == (4 if test in ("eq", "ne") else 3)


def test_code_outside_any_module_reads_a_shape():
    step = TinyJit(eval("lambda x, n: x[:n] * x[:n].shape[0]", {}))
    assert step(Tensor([1, 2, 3]), Variable("n", 1, 3).bind(2)).tolist() == [2, 4]
