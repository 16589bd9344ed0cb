"""TinyJit and what outlives a call: closures, pending assigns, gradients and random streams."""

import types

import numpy as np
import pytest
from support.jitted import same_jitted

from minigrad import Context, GlobalCounters, Tensor, TinyJit, Variable, nn
from minigrad.jit import JitError

pytestmark = pytest.mark.filterwarnings("ignore:TinyJit cannot replay")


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


def test_state_is_checked_once_for_each_version():
    model = types.SimpleNamespace(scale=2, weight=Tensor([1]).realize())
    step = TinyJit(lambda x: x * model.scale * model.weight)
    step.version = object()
    assert [step(Tensor([1])).item() for _ in range(3)] == [2, 2, 2]
    model.scale = 3
    model.weight.assign(Tensor([5]))
    assert step(Tensor([1])).item() == 10
    step.version = object()
    assert [step(Tensor([1])).item() for _ in range(3)] == [15, 15, 15]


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


def test_a_gpu_graph_meets_every_kind_of_argument(gpu):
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


def test_a_gpu_graph_draws_the_numbers_of_a_plain_call(gpu):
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

    assert run(TinyJit(step)) == run(step)


def test_a_variable_serves_in_any_arithmetic():
    def formula(p):
        return (p + 1) ** -0.5 + 0.9**p + abs(p - 2) + (p & 1) + (1 << p) + divmod(p, 3)[1]

    step = TinyJit(lambda x, p: x * formula(p) + int(f"{p:d}1"))
    for value in [*range(4)] * 3:
        result = step(Tensor([1.0]), Variable("p", 0, 7).bind(value)).item()
        assert result == pytest.approx(formula(value) + 10 * value + 1)
