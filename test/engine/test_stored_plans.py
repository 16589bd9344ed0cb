"""Large graphs' schedules are kept on disk."""

import numpy as np
import pytest

from minigrad import Device, Tensor
from minigrad.engine import plan, stored_plans


@pytest.fixture
def schedulings(monkeypatch):
    """Counts calls of the scheduler, with every graph counted as large and nothing in memory."""
    if Device.DEFAULT == "NUMPY":
        pytest.skip("the interpreter's steps are not programs")
    calls, entries, schedule = [], {}, plan.schedule
    monkeypatch.setattr(plan, "_STORED_FROM", 0)
    monkeypatch.setattr(plan, "_plans", plan.RecentCache(0))
    monkeypatch.setattr(plan, "schedule", lambda *given: calls.append(1) or schedule(*given))
    monkeypatch.setattr(stored_plans._cache, "get", entries.get)
    monkeypatch.setattr(stored_plans._cache, "put", entries.__setitem__)
    return calls


def step(values, factor):
    plan._plans.entries.clear()
    state = Tensor(values)
    state.assign((state @ state.T).softmax() * factor)
    expected = np.exp(values.astype(np.float64) @ values.T)
    np.testing.assert_allclose(state.numpy(), expected / expected.sum(1)[:, None] * factor, 1e-4)


def test_a_stored_plan_serves_the_same_structure_only(schedulings):
    first, second = np.random.default_rng(0).random((2, 24, 24), np.float32)
    step(first, 2.0)
    step(second, 2.0)
    assert len(schedulings) == 1
    step(second, 3.0)
    assert len(schedulings) == 2


def test_another_compiler_does_not_use_it(schedulings, monkeypatch):
    values = np.eye(24, dtype=np.float32)
    step(values, 2.0)
    monkeypatch.setattr(stored_plans, "_compiler_version", lambda: "edited")
    step(values, 2.0)
    assert len(schedulings) == 2
