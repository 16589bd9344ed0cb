"""Python values that a jitted function reads: arguments, settings, closures, globals, counters."""

import argparse
import array
import collections
import dataclasses
import gc
import random
import types
import warnings
import weakref
from functools import partial
from operator import call

import numpy as np
import pytest
import torch
from support.jitted import counted, same_jitted

from minigrad import Context, GlobalCounters, Tensor, TinyJit, nn

SCALE = 1.0


@pytest.fixture(autouse=True)
def interpreted():
    """Each new number is a new kernel, which is not what is tested here."""
    with Context(DEV="NUMPY"), warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


@dataclasses.dataclass
class Record:
    field: object


class Plain:
    def __init__(self, field):
        self.field = field


class Slotted:
    __slots__ = ("field",)
    __init__ = Plain.__init__


def put(holder, value):
    holder.field = value


def put_item(holder, value):
    holder.field[0] = value


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize(
    "make, change, read",
    [
        (lambda: argparse.Namespace(field=0.0), put, lambda x: x.field),
        (lambda: argparse.Namespace(field=0.0), put, lambda x: sum(vars(x).values())),
        (lambda: Plain(0.0), put, lambda x: x.field),
        (lambda: Slotted(0.0), put, lambda x: x.field),
        (lambda: Record(np.zeros(1)), put_item, lambda x: x.field[0]),
        (lambda: Record(np.zeros(100_000)), put_item, lambda x: x.field[0]),
        (lambda: Record([0.0] * 20), put_item, lambda x: x.field[0]),
        (lambda: Record([0.0] * 2000), put_item, lambda x: x.field[0]),
        (lambda: Record((0.0,)), lambda x, value: put(x, (value,)), lambda x: x.field[0]),
        (
            lambda: Record({0: Plain(0)}),
            lambda x, v: put(x.field[0], v),
            lambda x: x.field[0].field,
        ),
        (lambda: Record(torch.zeros(1)), put_item, lambda x: x.field.item()),
        (lambda: torch.zeros(1), torch.Tensor.fill_, torch.Tensor.item),
        (lambda: array.array("f", [0]), lambda x, v: x.__setitem__(0, v), lambda x: x[0]),
        (lambda: collections.deque([0.0], 1), collections.deque.append, lambda x: x[0]),
    ],
)
def test_arguments_count_by_value_all_the_way_down(make, change, read, repeats):
    warnings.filterwarnings("ignore", "TinyJit cannot replay .*it is given data")
    step, argument = TinyJit(lambda x, given: x * float(read(given))), make()
    for value in range(6):
        change(argument, float(value))
        assert [step(Tensor([1.0]), argument).item() for _ in range(repeats)] == [value] * repeats


def test_an_unchanged_bag_of_settings_replays():
    step, runs = counted(lambda x, given: x * given.field.scale)
    given = Record(argparse.Namespace(scale=2, table=np.ones(3), sizes=(1, 2), name="run"))
    assert [step(Tensor([i]), given).item() for i in range(5)] == [0, 2, 4, 6, 8]
    assert len(runs) == 2


def test_a_generator_or_a_record_that_the_function_advances():
    def step(x, random, record):
        record.field += 1
        return x * float(random.random())

    def program(jit):
        function, random, record = jit(step), np.random.default_rng(0), Record(0)
        results = [function(Tensor([1.0]), random, record) for _ in range(6)]
        return [*results, Tensor(record.field)]

    assert same_jitted(program)[-1] == 6


class Items(dict):
    __getattr__ = dict.__getitem__


class Mirror(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


@pytest.mark.parametrize("kind", [Items, Mirror])
def test_a_dict_subclass_keeps_its_class(kind):
    step, runs = counted(lambda batch: kind(y=batch.x * batch.scale))
    results = [step(kind(x=Tensor([i]), scale=2)) for i in range(5)]
    assert [each.y.item() for each in results] == [0, 2, 4, 6, 8] and len(runs) == 2


@pytest.mark.parametrize("named", [False, True], ids=["searched", "named"])
@pytest.mark.parametrize(
    "change",
    [
        lambda run: setattr(run.optimizer, "momentum", 0.1),
        lambda run: setattr(run.optimizer, "nesterov", True),
        lambda run: setattr(run.optimizer, "wd", 0.5),
        lambda run: setattr(run.trainer, "max_grad_norm", 0.01),
        lambda run: setattr(run.trainer, "max_grad_norm", None),
        lambda run: setattr(run.layers[1], "eps", 10.0),
        lambda run: setattr(run.layers[0], "weight", Tensor.randn(3, 3)),
    ],
)
def test_settings_of_our_objects_take_effect(change, named):
    def program(jit, change=change):
        run = types.SimpleNamespace(layers=[nn.Linear(3, 3), nn.LayerNorm(3)])
        run.optimizer = nn.optim.SGD(nn.state.get_parameters(run), 0.1, momentum=0.9)
        run.trainer = nn.training.Trainer(run.optimizer, max_grad_norm=0.5)

        def step(x):
            return run.trainer.step((x.sequential(run.layers) - x).square().sum())

        step = jit(step, state=run) if named and jit is TinyJit else jit(step)
        losses = [step(Tensor.randn(4, 3)) for _ in range(4)]
        change(run)
        losses += [step(Tensor.randn(4, 3)) for _ in range(4)]
        assert jit is not TinyJit or step.captures[0].replays >= 2
        return losses

    unchanged = same_jitted(lambda jit: program(jit, lambda run: None))
    assert not np.allclose(same_jitted(program), unchanged)


def scaled(x):
    return x * SCALE


class Layer:
    table, factor = None, 1.0

    def __call__(self, x):
        return x * self.table * self.factor


def test_a_changed_closure_default_global_or_class_attribute(monkeypatch):
    layer, enclosed, settings = Layer(), 1.0, argparse.Namespace(scale=1.0, more={"scale": 1.0})
    monkeypatch.setattr(Layer, "table", first := Tensor([1.0]))

    def function(x, default=1.0, *, keyword=1.0):
        x = x * Tensor([settings.scale]) * settings.more["scale"]
        return layer(scaled(x)) * enclosed * default * keyword

    def enclose():
        nonlocal enclosed
        enclosed = 2.0

    step = TinyJit(function)
    changes = [
        enclose,
        lambda: setattr(function, "__defaults__", (2.0,)),
        lambda: function.__kwdefaults__.update(keyword=2.0),
        lambda: monkeypatch.setitem(globals(), "SCALE", 2.0),
        lambda: monkeypatch.setattr(Layer, "table", first * 2),
        lambda: monkeypatch.setattr(Layer, "factor", 2.0),
        lambda: setattr(layer, "factor", 4.0),
        lambda: setattr(settings, "scale", 2.0),
        lambda: settings.more.update(scale=2.0),
        lambda: monkeypatch.setitem(globals(), "scaled", lambda x: x * 4),
    ]
    for count, change in enumerate([*changes, lambda: None]):
        assert [step(Tensor([1.0])).item() for _ in range(3)] == [2**count] * 3
        assert step.captures[0].replays
        change()


def test_a_number_that_keeps_changing_is_right_and_named_once():
    step = TinyJit(lambda x: x * rate)
    with pytest.warns(RuntimeWarning, match="rate changed") as caught:
        for rate in range(40):
            assert step(Tensor([1])).item() == rate
    assert len(caught) == 1 and len(step.captures) <= 2


@pytest.mark.parametrize("use", [lambda x, t: x * t, lambda x, t: x * Tensor([t])])
def test_a_number_that_the_function_advances_and_uses(use):
    clock = Plain(0)

    @TinyJit
    def step(x):
        clock.field += 1
        return use(x, clock.field)

    with pytest.warns(RuntimeWarning, match="it changes clock.field"):
        assert [step(Tensor([1])).item() for _ in range(20)] == list(range(1, 21))


def test_a_loader_or_a_generator_that_the_function_draws_from():
    def program(jit):
        loader, random = iter(np.arange(6.0)), np.random.default_rng(0)
        steps = jit(lambda: Tensor([next(loader)]) * 2), jit(lambda: Tensor(random.random(2)) * 2)
        return [step() for step in steps for _ in range(6)]

    same_jitted(program)


@pytest.mark.parametrize(
    "wrap, unwrap",
    [
        (Plain, lambda x: x.field),
        (lambda x: lambda: x, call),
        (lambda x: partial(lambda y: y, x), call),
    ],
)
@pytest.mark.parametrize("value", [lambda x: x.shape[0], lambda x: x.sum()])
def test_a_size_or_a_tensor_that_is_returned_in_an_object_or_a_function(wrap, unwrap, value):
    step, sizes = TinyJit(lambda x: wrap(value(x))), [3, 5, 7, 6, 5, 5, 5]
    results = [step(Tensor.full((n,), 1.0) * (turn + 1)) for turn, n in enumerate(sizes)]
    wanted = [value(np.full(n, turn + 1)) for turn, n in enumerate(sizes)]
    assert [(Tensor(0.0) + unwrap(each)).item() for each in results] == wanted


@pytest.mark.parametrize(
    "coin",
    [
        lambda: random.random(),
        lambda: np.random.rand(),
        lambda draw=random.random: draw(),
        lambda draw=np.random.rand: draw(),
        lambda module=np.random: module.rand(),
        lambda own=random.Random(): own.uniform(0, 1),  # noqa: B008
        lambda own=np.random.default_rng(): own.uniform(),  # noqa: B008
    ],
)
def test_a_function_that_draws_on_the_host_is_not_replayed(coin):
    step, runs = counted(lambda x: -x if coin() > 2 else x + 1)  # as when two tosses agree
    with pytest.warns(RuntimeWarning, match="it draws from"):
        assert [step(Tensor([i])).item() for i in range(20)] == list(range(1, 21))
    assert len(runs) == 20


def test_draws_between_calls_cost_no_capture():
    own = np.random.default_rng(0)
    step, runs = counted(lambda x: x + 1 if own else x * np.random.rand() * random.random())
    for _ in range(5):
        step(Tensor([own.random(), np.random.rand(), random.random()]))
    assert len(runs) == 2


def test_a_data_set_within_reach_is_not_compared():
    batches = [np.full(4096, i, np.float32) for i in range(200)]
    step = TinyJit(lambda i: Tensor(batches[i]).max())
    assert [step(7).item() for _ in range(3)] == [7] * 3
    assert step.captures[0].replays and step.captures[0].guard.source.count("value_key") < 10


def test_counters_that_no_kernel_uses_cost_no_capture():
    model, calls = Plain(Tensor([2])), 0
    model.steps = 0

    @TinyJit
    def step(x):
        nonlocal calls
        calls += 1
        return x * model.field

    for i in range(40):
        assert step(Tensor([i] * (1 + i % 2))).tolist()[0] == 2 * i
        model.steps += 1
    assert calls <= 4


def test_a_training_step_that_counts_its_calls_is_captured_at_once():
    layer, calls = nn.Linear(2, 2), 0
    trainer = nn.training.Trainer(nn.optim.Adam(nn.state.get_parameters(layer)), dtype="float16")

    @TinyJit
    @Tensor.train()
    def step(x):
        nonlocal calls
        calls += 1
        return trainer.step(layer(x).dropout(0.1).mean())

    for _ in range(6):
        step(Tensor.randn(2, 2).half())
    assert calls == 2


def test_a_counter_that_the_function_looks_at_is_given_up_with_a_warning():
    step, runs = counted(lambda x: x + (turn < 0))
    with pytest.warns(RuntimeWarning, match="stops checking turn") as caught:
        for turn in range(40):
            assert step(Tensor([turn])).item() == turn
    assert len(caught) == 1 and caught[0].filename == __file__ and len(runs) == 4


def test_a_counter_that_the_function_advances_and_tests_is_named_once():
    clock, notes = Plain(0), {"calls": 0}

    @TinyJit
    def step(x):
        clock.field += 1
        notes["calls"] += 1
        return -x if clock.field % 4 == 0 else x + 1

    with pytest.warns(RuntimeWarning, match="does not advance clock.field") as caught:
        for _ in range(8):
            step(Tensor([1]))
    assert len(caught) == 1 and caught[0].filename == __file__


@pytest.mark.parametrize("sizes", [[1] * 3, [4] * 5 + [3], [2, 3, 5, 1, 9, 4, 7, 12, 6]])
def test_a_threshold_on_a_slow_counter_is_met(sizes):
    step = TinyJit(lambda x: x.max() * (2 if epoch >= 5 else 1))
    for epoch in range(7):
        assert [step(Tensor.ones(n)).item() for n in sizes] == [1 + (epoch >= 5)] * len(sizes)


def test_a_counter_is_given_up_once_for_all_shapes():
    step, runs = counted(lambda x: x.sum() + (turn < 0))
    with pytest.warns(RuntimeWarning, match="stops checking turn") as caught:
        for turn in range(40):
            assert step(Tensor.ones(1 + turn % 2)).item() == 1 + turn % 2
    assert len(caught) == 1 and len(runs) <= 8


def test_named_state_skips_the_search():
    class Untouchable:
        @property
        def __dict__(self):
            looks.append(0)

    looks, near, layer, scale = [], Untouchable(), nn.Linear(1, 1, bias=False), 1
    step = TinyJit(lambda x: near and layer(x) * scale, state=[layer])
    kept = []
    for scale in (1, 2, 3):
        kept.append(layer.weight)
        layer.weight = Tensor([[float(scale)]])
        assert [step(Tensor([1.0])).item() for _ in range(3)] == [scale**2] * 3
    assert step.captures[0].replays and not looks
    with pytest.raises(TypeError, match="state must hold"):
        TinyJit(abs, state="layer")


def test_a_capture_keeps_no_model_alive():
    step = TinyJit(lambda model, x: model(x))
    model = nn.Linear(2, 2)
    model.itself = model
    for _ in range(3):
        step(model, Tensor.ones(2))
    references = [weakref.ref(model), weakref.ref(model.weight)]
    del model
    gc.collect()
    assert [each() for each in references] == [None, None]


@pytest.mark.parametrize("key", ["it's", "a\nb", "{0}", "class", "é"])
def test_any_text_can_be_a_key_or_an_attribute(key):
    holder = types.SimpleNamespace(**{key: {key: Tensor([1])}})
    step, kept = TinyJit(lambda: vars(holder)[key][key] * 1), []
    for value in (2, 3):
        kept.append(vars(holder)[key][key])
        vars(holder)[key][key] = Tensor([value])
        assert [step().item() for _ in range(3)] == [value] * 3 and step.captures[0].replays


def test_naming_an_intermediate_changes_no_kernel():
    def unnamed(x):
        optimizer.zero_grad()
        loss = second((first(x) * 2).tanh() + 1).square().mean().backward()
        optimizer.step()
        return loss

    def named(x):
        optimizer.zero_grad()
        hidden = first(x)
        doubled = hidden * 2
        shifted = doubled.tanh() + 1
        logits = second(shifted)
        squares, _unused = logits.square(), logits.exp()
        loss = squares.mean().backward()
        optimizer.step()
        return loss

    seen = []
    for function in (unnamed, named):
        Tensor.manual_seed(0)
        first, second = nn.Linear(4, 8), nn.Linear(8, 2)
        optimizer = nn.optim.SGD(nn.state.get_parameters([first, second]), 0.1)
        step, x = TinyJit(Tensor.train()(function)), Tensor.randn(3, 4).realize()
        losses = [step(x).item() for _ in range(4)]
        GlobalCounters.reset()
        step(x)
        kernels = sorted(each.name for each in step.captures[0].replay.steps)
        seen.append((kernels, GlobalCounters.global_mem, losses))
    assert seen[0] == seen[1]


def test_a_named_tensor_that_later_work_reads_is_kept():
    def program(jit):
        weight = Tensor([1.0, 2.0])

        @jit
        def step(x):
            old = (x * weight).exp()
            weight.assign(weight + 1).realize()
            return old * weight

        return [step(Tensor([0.1 * i, 0.2])) for i in range(5)]

    same_jitted(program)


@pytest.mark.parametrize("shape", [(2, 4), (2, 5, 4)])
@pytest.mark.parametrize("use", [lambda y: y.argmax(-1), lambda y: y.T.max(0), Tensor.softmax])
def test_logits_can_be_used_after_the_step(shape, use):
    def program(jit):
        layer = nn.Linear(4, 3, bias=False)
        optimizer = nn.optim.SGD([layer.weight], 1.0)

        @jit
        def step(x):
            optimizer.zero_grad()
            logits = layer(x)
            logits.square().mean().backward()
            optimizer.step()
            return use(logits)

        for _ in range(4):
            x = Tensor.randn(*shape)
            expected = use(Tensor(x.numpy() @ layer.weight.numpy().T)).numpy()
            yield (found := step(x))
            np.testing.assert_allclose(found.numpy(), expected, rtol=1e-4)

    same_jitted(lambda jit: list(program(jit)))
