"""The steps of an unrolled loop share kernels."""

import numpy as np
import pytest
import torch
from support.extents import normal

from minigrad import Context, Tensor, TinyJit, nn


def unrolled(cell, x, stack):
    state, outputs = None, []
    for step in range(x.shape[1]):
        state = cell(x[:, step], state)
        outputs.append(state[0])
    return stack(outputs)


def distinct_kernels(steps):
    cell, x = nn.LSTMCell(16, 32), Tensor(normal(8, steps, 16))
    weights = [weight.realize() for weight in nn.state.get_parameters(cell)]
    loss = unrolled(cell, x, lambda outputs: outputs[-1]).sum()
    schedule = loss.schedule(*loss.gradient(*weights))
    loss.item()
    return len({step.kernels[0].structure() for step in schedule if step.kernels})


@Context(DEV="NUMPY")
def test_the_count_does_not_grow_with_the_steps(monkeypatch):
    monkeypatch.setattr("minigrad.engine.plan._STORED_FROM", 10**9)  # such plans have no kernels
    assert 0 < distinct_kernels(25) == distinct_kernels(60) < 30


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-5), ("float16", 2e-2)])
@Context(DEV="NUMPY")
def test_an_lstm_and_its_gradients_match_pytorch(dtype, tolerance):
    peer, cell = torch.nn.LSTMCell(4, 6), nn.LSTMCell(4, 6)
    names = [name for name, _ in peer.named_parameters()]
    for name in names:
        setattr(cell, name, Tensor(getattr(peer, name).detach().numpy(), dtype=dtype))

    @TinyJit
    def gradients(x):
        outputs = unrolled(cell, x, lambda each: Tensor.stack(*each, dim=1))
        return outputs.float().square().sum().gradient(x, *(getattr(cell, n) for n in names))

    for seed in range(3):
        x = torch.tensor(normal(3, 21, 4, seed=seed), requires_grad=True)
        loss = unrolled(peer, x, lambda each: torch.stack(each, 1)).square().sum()
        wanted = torch.autograd.grad(loss, [x, *peer.parameters()])
        for one, other in zip(
            gradients(Tensor(x.detach().numpy(), dtype=dtype)), wanted, strict=True
        ):
            np.testing.assert_allclose(
                one.numpy(), other, atol=tolerance * other.abs().max().item()
            )


@Context(DEV="NUMPY")
def test_writes_and_overlapping_slices():
    data = normal(3, 40)
    x, result = Tensor(data), Tensor.zeros(3, 30)
    for step in range(30):
        result[:, step] = x[:, step : step + 5].sum(1) * step
    expected = np.stack([data[:, t : t + 5].sum(1) * t for t in range(30)], 1)
    total = sum(x[:, step : step + 5].square().sum() for step in range(30))
    covered = sum((np.arange(40) >= t) & (np.arange(40) < t + 5) for t in range(30))
    np.testing.assert_allclose(total.gradient(x)[0].numpy(), 2 * data * covered, rtol=1e-5)
    np.testing.assert_allclose(result.numpy(), expected, rtol=1e-4, atol=1e-5)
