"""TinyJit and what outlives a call: closures, pending assigns, gradients and random streams."""

import types

import numpy as np
import pytest

from minigrad import Context, GlobalCounters, Tensor, TinyJit, Variable, nn
from minigrad.engine import lead, routes
from minigrad.engine.jit import JitError
from minigrad.quant import add_lora

pytestmark = pytest.mark.filterwarnings("ignore:TinyJit cannot replay")


def same_jitted(program):
    """Runs `program(jit)` with and without TinyJit, and returns what both gave."""
    results = []
    for jit in (lambda function: function, TinyJit):
        Tensor.manual_seed(0)
        with Tensor.train():
            results.append([each.numpy() for each in program(jit)])
    for plain, jitted in zip(*results, strict=True):
        np.testing.assert_allclose(jitted, plain, rtol=1e-5, atol=1e-6)
    return results[0]


def test_assigns_left_pending_inside_and_outside_are_flushed():
    def program(jit):
        count, scale = Tensor([0]), Tensor([1])
        step = jit(lambda: count.assign(count + scale) is None)
        for i in range(6):
            step()
            scale.assign(Tensor([i]))
            count[0] += 100
        return [count]

    assert same_jitted(program) == [611]


def test_lazy_readers_keep_their_values_across_replays():
    def program(jit):
        state, argument = Tensor([0, 0]), Tensor([0, 0])
        view = state[1:]
        step = jit(lambda x: (state.assign(state + 1), x.assign(x + state)) is None)
        for _ in range(6):
            yield from (state * 1, view + 0, (argument * 2)[0])
            step(argument)

    assert same_jitted(lambda jit: list(program(jit)))[-3].tolist() == [5, 5]


@pytest.mark.parametrize(
    "change",
    [
        lambda model, new: model.weight.assign(new),
        lambda model, new: model.weight.replace(new),
        lambda model, new: model.weight.replace(new.cast("float64")),
        lambda model, new: setattr(model, "weight", new),
        lambda model, new: nn.state.load_state_dict(model, {"weight": new}, verbose=False),
        lambda model, new: nn.state.load_state_dict(model, {"weight": new.half()}, verbose=False),
    ],
)
def test_a_closure_tensor_given_a_new_value(change):
    model = types.SimpleNamespace(weight=Tensor([1.0]))
    step = TinyJit(lambda x: x * model.weight)
    for value in (1.0, 2.0, 3.0):
        assert [step(Tensor([2.0])).item() for _ in range(4)] == [2 * value] * 4
        change(model, Tensor([value + 1]))


@pytest.mark.parametrize("update", ["rebind", "replace"])
def test_state_that_the_function_does_not_write_in_place(update):
    def program(jit):
        model = types.SimpleNamespace(total=Tensor([0]))

        @jit
        def step(x):
            total = model.total + x
            model.total = total if update == "rebind" else model.total.replace(total)
            return total

        return [step(Tensor([i])) for i in range(6)] + [model.total]

    assert same_jitted(program)[-1] == 15


@pytest.mark.parametrize("period", [1, 3])
def test_gradients_accumulate_across_calls(period):
    def program(jit):
        layer = nn.Linear(3, 2)
        optimizer = nn.optim.SGD(nn.state.get_parameters(layer), 0.1, momentum=0.5)
        accumulate = jit(lambda x: layer(x).square().mean().backward())
        update = jit(lambda: (optimizer.step(), optimizer.zero_grad()))
        for step in range(8 * period):
            yield accumulate(Tensor.randn(4, 3).realize())
            yield layer.bias.grad.clone()
            if step % period == period - 1:
                update()
                assert layer.bias.grad is None
        yield layer.weight

    same_jitted(lambda jit: list(program(jit)))


def test_accumulation_settles_into_replays():
    weight, runs = Tensor([1.0], requires_grad=True), []
    optimizer = nn.optim.SGD([weight], 1.0)
    accumulate = TinyJit(lambda x: (runs.append(0), (weight * x).sum().backward())[1])
    update = TinyJit(lambda: (runs.append(0), optimizer.step(), optimizer.zero_grad()))
    with Tensor.train():
        for step in range(12):
            if step == 4:
                runs.clear()
            accumulate(Tensor([1.0])), accumulate(Tensor([2.0])), update()
    assert weight.item() == 1 - 12 * 3 and not runs


def test_gradients_of_arguments():
    def program(jit):
        shared = Tensor([2.0], requires_grad=True)
        step = jit(lambda x: (x * x * shared).sum().backward())
        for i in range(5):
            x = Tensor([float(i)], requires_grad=True)
            step(x)
            yield x.grad
        for _ in range(5):
            step(x), step(shared)
        yield from (x.grad, shared.grad)

    assert same_jitted(lambda jit: list(program(jit)))[-2:] == [6 * 16, 30 + 5 * (16 + 12)]


def test_an_argument_whose_gradient_is_cleared_is_replayed():
    x, runs = Tensor([1.0], requires_grad=True), []

    @TinyJit
    def step(x):
        runs.append(0)
        x.grad = None
        x.square().sum().backward()

    for value in range(5):
        step(x.assign(Tensor([float(value)])))
        assert x.grad.item() == 2 * value
    assert len(runs) == 2


def test_a_call_does_not_cut_its_argument_from_an_earlier_graph():
    weight = Tensor([1.0], requires_grad=True)
    loss = (weight * 3).sum()
    TinyJit(lambda x: x + 1)(weight)
    loss.backward()
    assert weight.grad.item() == 3


def test_a_gradient_may_not_leave_the_function():
    weight = Tensor([1.0, 2.0], requires_grad=True)
    outside = weight * 2
    for call in (
        lambda: TinyJit(lambda x: x.sum().backward())(outside),
        lambda: TinyJit(lambda x: x.sum().backward())(weight[:1]),
        lambda: TinyJit(lambda: outside.sum().backward())(),
    ):
        with pytest.raises(JitError, match="detach"):
            call()
    step = TinyJit(lambda x: (x.detach() * weight).sum().backward())
    assert [step(outside).item() for _ in range(4)] == [10] * 4 and weight.grad.tolist() == [8, 16]


def test_a_tied_view_and_a_frozen_parameter():
    def program(jit):
        first, second = Tensor.randn(2, 2), Tensor.randn(2, 2)
        optimizer, tied = nn.optim.SGD([first, second], 0.1), first.T

        @jit
        def step(x):
            optimizer.zero_grad()
            loss = (x @ tied @ second).square().mean().backward()
            optimizer.step()
            return loss

        for i in range(9):
            second.requires_grad = not 4 <= i < 8
            yield from (step(Tensor.ones(1, 2)), first.clone(), second.clone())

    results = same_jitted(lambda jit: list(program(jit)))
    assert not np.array_equal(results[-2], results[-5])


def test_random_streams_match():
    def program(jit):
        draw = jit(lambda x: (x + Tensor.randn(5)).dropout(0.5) + Tensor.randint(5))
        for i in range(8):
            if i == 5:
                Tensor.manual_seed(0)
            yield from (draw(Tensor.zeros(5)), Tensor.rand(2))

    results = same_jitted(lambda jit: list(program(jit)))
    assert len({each.tobytes() for each in results}) == 10


def test_a_function_that_seeds_the_stream():
    def program(jit):
        draw = jit(lambda: (Tensor.rand(2), Tensor.manual_seed(7), Tensor.rand(2))[::2])
        return [each for _ in range(5) for each in (*draw(), Tensor.rand(2))]

    same_jitted(program)


def test_a_lazy_random_parameter_is_drawn_once():
    weight = Tensor.randn(4)
    step = TinyJit(lambda: weight * 1)
    assert len({step().numpy().tobytes() for _ in range(4)}) == 1


def test_kernels_started_before_the_checks_change_nothing(gpu, monkeypatch):
    monkeypatch.setattr(lead, "_SHORTEST", 0)
    started, start = [], lead.Lead.start
    monkeypatch.setattr(
        lead.Lead, "start", lambda *given: started.append(start(*given)) or started[-1]
    )

    def program(jit):
        weight, total = Tensor([1.0, 2.0, 3.0, 4.0]), Tensor.zeros(4)
        step = jit(lambda x: total.assign(total + (x[0] * weight).contiguous().flip(0)) * 1)
        surprises = [
            lambda x: weight.assign(weight + 1) is None or x,
            lambda x: weight.replace(Tensor([5.0, 6.0, 7.0, 8.0])) is None or x,
            lambda x: x.assign(x * 2),
            lambda x: x[::-1],
            lambda x: x.int().realize(),
            lambda x: x + weight,
            lambda x: total,
        ]
        for surprise in surprises:
            yield from (step([Tensor.rand(4).realize()]) for _ in range(4))
            yield step([surprise(Tensor([4.0, 1.0, 2.0, 3.0]))])

    with Context(DEV=gpu):
        same_jitted(lambda jit: list(program(jit)))
    assert sum(each is not None for each in started) > 7


@pytest.mark.parametrize(
    "keep",
    [
        lambda g: g,
        Tensor.detach,
        lambda g: g[None][0],
        np.asarray,
        lambda g: Tensor([0.0]).replace(g),
    ],
)
def test_a_gradient_that_the_caller_keeps_is_not_overwritten(keep):
    weight = Tensor([1.0], requires_grad=True)

    @TinyJit
    def step(x):
        weight.grad = None
        (weight * x).sum().backward()

    kept = [step(Tensor([float(i)])) or keep(weight.grad) for i in range(5)]
    assert [each.item() for each in kept] == [0, 1, 2, 3, 4]
    del kept
    step(Tensor([0.0]))
    keep(weight.grad)
    GlobalCounters.reset()
    step(Tensor([5.0]))
    assert (GlobalCounters.kernel_count, weight.grad.item()) == (1, 5)  # nothing was copied


def test_a_gradient_that_the_function_stores_stays_current():
    weight, box = Tensor([1.0], requires_grad=True), {}

    @TinyJit
    def step(x):
        weight.grad = None
        (weight * x).sum().backward()
        box["gradient"] = weight.grad

    assert [step(Tensor([float(i)])) or box["gradient"].item() for i in range(5)] == [0, 1, 2, 3, 4]


def test_a_record_whose_tensor_is_swapped():
    step, batch = TinyJit(lambda batch: batch.x + 1), types.SimpleNamespace()
    for batch.x in [Tensor([0]), Tensor([1])] + [Tensor([2])] * 4 + [Tensor([3])]:
        assert step(batch).item() == batch.x.item() + 1


def test_a_view_that_only_later_calls_write():
    base, calls = Tensor([0, 0]), []

    @TinyJit
    def step(view):
        if calls:
            view += 1
        calls.append(0)

    for _ in range(6):
        step(base[:1])
    assert base.tolist() == [5, 0]


def test_kernels_started_early_draw_the_numbers_of_a_plain_call(gpu, monkeypatch):
    monkeypatch.setattr(lead, "_SHORTEST", 0)

    def step(x):
        with Tensor.train():
            return (x.dropout(0.5).contiguous().T * 2).contiguous().sum(0)

    def run(function):
        results = []
        for turn in range(7):
            if turn in (0, 5):
                Tensor.manual_seed(turn)
            x = Tensor.rand(8, 8, device=gpu)
            results.append(function(x if turn == 4 else x.realize()).tolist())
        return results

    jitted = TinyJit(step)
    assert run(jitted) == run(step)
    assert jitted._entries[0].capture.lead.first_keyed == 0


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


def test_a_variable_serves_in_any_arithmetic():
    def formula(p):
        return (p + 1) ** -0.5 + 0.9**p + abs(p - 2) + (p & 1) + (1 << p) + divmod(p, 3)[1]

    step = TinyJit(lambda x, p: x * formula(p) + int(f"{p:d}1"))
    for value in [*range(4)] * 3:
        result = step(Tensor([1.0]), Variable("p", 0, 7).bind(value)).item()
        assert result == pytest.approx(formula(value) + 10 * value + 1)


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
    monkeypatch.setattr(
        "minigrad.engine.jit.Routes", lambda *args: attempts.append(0) or routes.Routes(*args)
    )
    step = TinyJit(lambda x: history.append(x * 2))
    for i in range(40):
        step(Tensor([i]))
    assert [x.item() for x in history[len(earlier) :]] == list(range(0, 80, 2))
    assert len(attempts) == 4
