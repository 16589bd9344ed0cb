"""Loops as people write them: they must neither keep compiling nor keep growing."""

import gc
import math

import numpy as np
import pytest

from minigrad import GlobalCounters, Tensor, TinyJit, dtypes, nn
from minigrad.engine import cell, history, plan, varying
from minigrad.engine.realize import run_schedule


@pytest.fixture
def plans(monkeypatch):
    """The plans that are made from here on."""
    monkeypatch.setattr(varying, "_EXACT_VERSIONS", 1)
    monkeypatch.setattr(varying, "_families", plan.RecentCache(10**6))
    monkeypatch.setattr(plan, "_plans", plan.RecentCache(10**6))
    return plan._plans.entries


def test_changing_offsets_and_numbers_stop_compiling(plans):
    data = np.arange(240, dtype="f").reshape(3, 80)
    x, sums = Tensor(data), Tensor(np.zeros(20, "f"))
    for i in range(20):
        sums[i] = (x[1:, 4 * i : 4 * i + 4] * (i / 4)).sum()
        sums.realize()
    assert sums.tolist() == [data[1:, 4 * i : 4 * i + 4].sum() * i / 4 for i in range(20)]
    assert len(plans) == 2


@pytest.mark.parametrize("name", ["uint8", "int32", "uint64", "float16", "bfloat16", "float64"])
def test_numbers_passed_at_run_time_keep_their_bits(plans, name):
    dtype = getattr(dtypes, name)
    for value in (1, dtype.min, dtype.max, *((-0.0, 0.1) if dtype.is_float else (7,))):
        found = Tensor.full((2,), value, dtype=dtype).data()
        assert found.tobytes() == np.full(2, value, dtype.numpy).tobytes()
    if dtype.is_float:  # a GPU's conversions choose a NaN's bits for themselves
        assert np.isnan(Tensor.full((2,), math.nan, dtype=dtype).numpy()).all()
    assert len(plans) == 2


def test_a_capture_keeps_its_numbers_compiled_in(plans):
    scaled = TinyJit(lambda x, factor: x * factor)
    for factor in (2, 3, 4, 4, 4):
        assert scaled(Tensor([5]), factor).item() == 5 * factor
    assert not scaled.captures[0].scalars


@pytest.mark.parametrize("carried", [lambda y: y.detach(), lambda y: y[:, :].T.T.detach()])
def test_a_detached_state_frees_its_history(carried):
    layer, state, levels = nn.Linear(4, 4), Tensor.ones(2, 4), []
    optimizer = nn.optim.SGD(nn.state.get_parameters(layer))
    with Tensor.train():
        for _ in range(3):
            for _ in range(5):
                optimizer.zero_grad()
                output = layer(state).tanh()
                output.sum().backward()
                optimizer.step()
                state = carried(output)
            gc.collect()
            levels.append(GlobalCounters.mem_used)
    assert levels[2] <= levels[1]


def written(y):
    base = Tensor.zeros(2)
    base[:] = y
    return base


@pytest.mark.parametrize(
    "keep", [lambda y: y, lambda y: y + 0, lambda y: y[::1, None], written, Tensor.zeros(2).replace]
)
def test_a_history_that_is_still_wanted_survives_a_detach(keep):
    weight = Tensor([1.0, 2.0], requires_grad=True)
    y = (weight * 3).realize()
    kept, views = keep(y).realize(), [y.detach()]
    views.append(kept.detach())
    del y
    for i in range(3):
        (Tensor([i]) + 1).realize()
    kept.sum().backward()
    assert weight.grad.tolist() == [3, 3]


@pytest.mark.parametrize("jit", [TinyJit, lambda step: step])
def test_a_scaled_and_tied_parameter_with_a_changing_rate(jit):
    weight = Tensor([[2.0, 4.0]], requires_grad=True) * 0.5
    tied = weight.T
    optimizer, expected = nn.optim.SGD([weight, tied]), np.array([[1.0, 2.0]])

    @jit
    @Tensor.train()
    def step():
        optimizer.zero_grad()
        (weight @ tied).sum().backward()
        optimizer.step()

    for rate in (0.1, 0.2, 0.05, 0.3):
        optimizer.lr = rate
        step()
        expected *= 1 - 2 * rate
    np.testing.assert_allclose(weight.numpy(), expected, rtol=1e-6)


def test_a_moving_slice_of_a_computed_value_and_its_gradient(plans):
    weight = Tensor(np.arange(12, dtype="f"), requires_grad=True)
    for i in range(10):
        (slope,) = weight.square()[i : i + 2].square().sum().gradient(weight)
        assert slope.tolist() == [4 * j**3 * (i <= j < i + 2) for j in range(12)]
    assert len(plans) == 2


def test_statistics_that_no_optimizer_holds_do_not_pile_up():
    norm, weight, levels = nn.BatchNorm(1), Tensor([1.0]), []
    optimizer = nn.optim.SGD([weight])
    with Tensor.train():
        for _ in range(6):
            optimizer.zero_grad()
            (norm(Tensor([[1.0], [3.0]])) * weight).sum().backward()
            optimizer.step()
            gc.collect()
            levels.append(GlobalCounters.mem_used)
    assert levels[-1] <= levels[2]
    assert norm.running_mean.item() == pytest.approx(2 * (1 - 0.9**6))


@pytest.mark.parametrize("view", [lambda y: y, lambda y: y.T])
def test_a_history_survives_under_a_second_name(view):
    weight = Tensor([[2.0]], requires_grad=True)
    y = view(weight * weight)
    kept, frozen = Tensor([[0.0]]).replace(y), y.detach()
    del y
    (frozen + 1).realize()
    (kept + weight).sum().backward()
    assert weight.grad.item() == 5


def test_detaching_along_a_live_history_costs_a_constant_each_step(monkeypatch):
    visits, holder = [], cell.holder
    for module in (cell, history):
        monkeypatch.setattr(module, "holder", lambda node: visits.append(0) or holder(node))
    weight, state, steps = Tensor([0.5], requires_grad=True), Tensor([2.0]), 300
    for _ in range(steps):
        state = (state * weight + 1).realize()
        assert state.detach().item() == 2
    assert 0 < len(visits) < 30 * steps
    assert state.sum().gradient(weight)[0].item() == pytest.approx(4)


def test_statistics_stored_by_a_schedule_are_still_captured():
    norm, scale, x = nn.BatchNorm(1), Tensor([1.0]), Tensor([[1.0], [3.0]])
    step = TinyJit(lambda x: norm(x).sum() * scale)
    with Tensor.train():
        step(x), norm(x)
        run_schedule(norm.running_mean.schedule(norm.running_var, norm.num_batches_tracked))
        scale.assign(scale + 1)
        for _ in range(4):
            step(x)
    assert norm.num_batches_tracked.item() == 6
    assert norm.running_mean.item() == pytest.approx(2 * (1 - 0.9**6))
