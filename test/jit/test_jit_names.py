"""TinyJit and the names that lead to its state: swaps, additions and what a call leaves."""

import types

import numpy as np
import pytest
from support.jitted import same_jitted

from minigrad import Tensor, TinyJit, nn
from minigrad.jit.state import State
from minigrad.quant import add_lora

pytestmark = pytest.mark.filterwarnings("ignore:TinyJit cannot replay")


def test_swaps_are_seen_while_the_old_tensors_live():
    def program(jit):
        first, second, scale = nn.Linear(2, 2), nn.Linear(2, 2), Tensor([2.0])
        model = types.SimpleNamespace(both=(first, second), active=[first])
        kept = [scale, first.weight]
        step = jit(lambda x: model.active[0](x) * scale)
        for turn in range(16):
            if turn == 4:
                first.weight = Tensor.randn(2, 2)
            if turn == 8:
                model.active[0] = second
            if turn == 12:
                scale = Tensor([3.0])
            yield step(Tensor.ones(2))
        yield from kept

    same_jitted(lambda jit: list(program(jit)))


def test_a_capture_applies_again_once_a_swap_is_undone():
    weights, runs = [Tensor([1]), Tensor([2])], []
    model = types.SimpleNamespace()
    step = TinyJit(lambda: runs.append(0) or model.weight * 1)
    for model.weight in weights * 4:
        assert step().item() == model.weight.item()
    assert len(runs) == 3


def test_a_function_that_moves_tensors_between_names():
    def program(jit):
        state, history = types.SimpleNamespace(old=Tensor([1]), new=Tensor([1])), []

        @jit
        def advance():
            state.old, state.new = state.new, state.old.assign(state.old + state.new)

        record = jit(lambda x: history.append(x * 1))
        for _ in range(6):
            advance(), record(state.new)
        return history

    assert same_jitted(program) == [2, 3, 5, 8, 13, 21]


def test_replays_leave_tensors_where_the_function_does():
    state, runs = types.SimpleNamespace(), []

    @TinyJit
    def step(x):
        runs.append(0)
        state.given, state.column, state.doubled = x, x[:, None], x * 2

    for i in range(8):
        values = [i] * (1 + i % 2)
        step(Tensor(values))
        assert state.given.tolist() == state.column.T[0].tolist() == values
        assert state.doubled.tolist() == [2 * value for value in values]
    assert len(runs) == 4


def test_a_cache_that_is_dropped_and_made_again():
    def program(jit):
        model = types.SimpleNamespace()

        @jit
        def step(x):
            if model.cache is None:
                model.cache = Tensor.zeros(1).contiguous()
            return model.cache.assign(model.cache + x) * 1

        for length in (1, 4, 1, 3):
            model.cache = None
            yield from (step(Tensor([1.0])) for _ in range(length))

    assert same_jitted(lambda jit: list(program(jit))) == [1, 1, 2, 3, 4, 1, 1, 2, 3]


def test_names_that_the_function_does_not_use_may_change(monkeypatch):
    model, runs = types.SimpleNamespace(scale=Tensor([2]), shift=Tensor([1])), []
    model.requests = [types.SimpleNamespace(owner=model) for _ in range(6)]
    step = TinyJit(lambda x: runs.append(0) or x * model.scale + model.shift)
    for i in range(6):
        monkeypatch.setitem(globals(), "scale", (model.scale, model.shift)[i % 2])
        model.requests.pop()
        assert step(Tensor([i])).item() == 2 * i + 1
    assert len(runs) == 2


class Doubling(nn.Linear):
    def __call__(self, x):
        return super().__call__(x) * 2


@pytest.mark.parametrize(
    "addition",
    [
        lambda model: model.layers.append(nn.Linear(2, 2)),
        lambda model: model.layers.append(model.layers[0]),
        lambda model: model.adapters.update(first=nn.Linear(2, 2)),
        lambda model: setattr(model.layers[0], "bias", Tensor.ones(2)),
        lambda model: setattr(model.layers[0], "__class__", Doubling),
        lambda model: add_lora(model)[1].assign(1.0),
    ],
)
def test_additions_to_a_model_are_seen_and_then_replayed(addition):
    model, runs = types.SimpleNamespace(layers=[nn.Linear(2, 2, False)], adapters={}, log=[]), []
    step = TinyJit(
        lambda x: runs.append(0) or x.sequential([*model.layers, *model.adapters.values()])
    )
    x = Tensor([[1.0, 2.0]])
    before = [step(x).numpy() for _ in range(3)][-1]
    addition(model)
    assert not np.allclose(expected := step.fxn(x).numpy(), before)
    for i in range(8):
        np.testing.assert_allclose(step(x).numpy(), expected, rtol=1e-5)
        model.log.append(i)
    assert len(runs) == 4


@pytest.mark.parametrize(
    "note",
    [
        lambda run, i: run.totals.update({f"loss/{i}": 0.5}),
        lambda run, i: run.history.append({"loss": 0.5, "total": run.totals["all"]}),
        lambda run, i: run.history.append((i, run)),
        lambda run, i: setattr(run, "epoch", i),
    ],
)
def test_records_kept_beside_state_cost_no_capture(note):
    run, runs = types.SimpleNamespace(totals={"all": Tensor([0])}, history=[], epoch=None), []

    @TinyJit
    def step(x):
        runs.append(0)
        run.epoch = None
        run.totals["all"].assign(run.totals["all"] + x)

    for i in range(10):
        step(Tensor([i]))
        note(run, i)
    assert (len(runs), run.totals["all"].item()) == (2, 45)


def test_a_proxy_with_nothing_behind_it_is_within_reach():
    class Proxy:
        @property
        def __dict__(self):
            raise RuntimeError("there is no request")

    proxy = Proxy()
    step = TinyJit(lambda x: proxy and x + 1)
    assert [step(Tensor([i])).item() for i in range(3)] == [1, 2, 3]


@pytest.mark.filterwarnings("ignore:TinyJit cannot replay")
@pytest.mark.parametrize("earlier", [[], [0.0] * 20, [None] * 20_000], ids=len)
def test_a_history_of_any_length_is_kept_and_seldom_captured(earlier, monkeypatch):
    history, attempts = list(earlier), []
    monkeypatch.setattr("minigrad.jit.State", lambda *args: attempts.append(0) or State(*args))
    step = TinyJit(lambda x: history.append(x * 2))
    for i in range(40):
        step(Tensor([i]))
    assert [x.item() for x in history[len(earlier) :]] == list(range(0, 80, 2))
    assert len(attempts) == 6
