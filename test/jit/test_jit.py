"""TinyJit's arguments, results and cache."""

import collections
import copy
import dataclasses
import gc
import pickle
import warnings
import weakref

import numpy as np
import pytest
from minigrad.engine.jit import JitError
from support.jitted import counted

from minigrad import Context, GlobalCounters, Tensor, TinyJit, Variable, nn


def test_python_runs_twice_then_replays():
    double, runs = counted(lambda x: x * 2)
    assert [double(Tensor([i])).item() for i in range(6)] == [0, 2, 4, 6, 8, 10]
    assert len(runs) == 2
    double.reset()
    assert double(Tensor([7])).item() == 14 and len(runs) == 3
    with Context(JIT=0):
        assert [double(Tensor([i])).item() for i in range(3)] == [0, 2, 4] and len(runs) == 6


def test_containers_in_arguments_and_results():
    Pair = collections.namedtuple("Pair", "left right")
    function, runs = counted(
        lambda rows, *, named: {
            "sum": rows[0][0] + named["pair"].left,
            "rest": (None, [rows[1] * 2]),
        }
    )
    for i in range(5):
        result = function([(Tensor([i]),), Tensor([-i])], named={"pair": Pair(Tensor([10]), 3)})
        assert (result["sum"].item(), result["rest"][1][0].item()) == (i + 10, -2 * i)
    assert len(runs) == 2


def test_a_dataclass_result_is_fresh():
    Output = dataclasses.make_dataclass("Output", ["logits"], frozen=True)
    function = TinyJit(lambda x: Output(x + 1))
    results = [function(Tensor([i])) for i in range(5)]
    assert [each.logits.item() for each in results] == [1, 2, 3, 4, 5]


def test_keys_on_shape_and_dtype():
    function, runs = counted(lambda x: x.sum() * 2)
    for _ in range(4):
        for size, dtype in ((2, "int32"), (3, "int32"), (2, "float32")):
            result = function(Tensor([1] * size, dtype=dtype))
            assert (result.item(), result.dtype.name) == (2 * size, dtype)
    assert len(runs) == 4  # one capture serves both sizes


@pytest.mark.parametrize("values", [(1, 1.0, True), (0.0, -0.0), ((1,), [1]), ("1", 1, None)])
def test_keys_on_python_values_and_their_types(values):
    function = TinyJit(lambda x, value: (x + 1, repr(value)))
    for value in [value for value in values for _ in range(3)]:
        assert function(Tensor([0]), value)[1] == repr(value)


def test_keys_on_the_contents_of_arrays_and_settings():
    settings = dataclasses.make_dataclass("Settings", ["scale"])(1)
    array = np.zeros(1, np.int32)
    function = TinyJit(lambda x, array, settings: (x + Tensor(array)) * settings.scale)
    for array[0], settings.scale in [(0, 1)] * 3 + [(5, 1), (0, 3)]:
        assert function(Tensor([1]), array, settings).item() == (1 + array[0]) * settings.scale


def test_keys_on_aliasing():
    @TinyJit
    def function(x, y):
        x += 1
        return y * 1

    for _ in range(4):
        x, base = Tensor([0]), Tensor([0, 0])
        assert function(Tensor([0]), Tensor([0])).item() == 0
        assert function(x, x).item() == 1
        assert function(base[:1], base[:1]).item() == 1
        assert function(base[:1], base[1:]).item() == 0
        assert base.tolist() == [2, 0]


def test_an_argument_that_is_also_state():
    state = Tensor([0])

    @TinyJit
    def function(x):
        state.assign(state + 1)
        return x * 1

    assert [function(state).item() for _ in range(4)] == [1, 2, 3, 4]
    assert [function(Tensor([9])).item() for _ in range(4)] == [9] * 4
    assert function(state).item() == 9


def test_slices_share_one_capture():
    data = Tensor.arange(12).reshape(6, 2).realize()
    function, runs = counted(lambda x: x.sum())
    assert [function(data[i]).item() for i in range(6)] == [1, 5, 9, 13, 17, 21]
    assert len(runs) == 2


def test_keys_on_training_mode():
    function = TinyJit(lambda x: x.dropout(0.5).min())
    for training in [False] * 3 + [True] * 3 + [False]:
        with Tensor.train(training):
            assert function(Tensor([1.0] * 64)).item() == (not training)


class Scaler:
    def __init__(self, scale):
        self.scale = Tensor([scale])

    @TinyJit
    def __call__(self, x):
        return x * self.scale


def test_each_instance_has_its_own_captures():
    first, second = Scaler(2), Scaler(3)
    for _ in range(4):
        assert (first(Tensor([1])).item(), second(Tensor([1])).item()) == (2, 3)
    twin = copy.deepcopy(first)
    twin.scale.assign(Tensor([7]))
    assert [each(Tensor([1])).item() for each in (twin, first) * 3] == [7, 2] * 3
    reference = weakref.ref(first)
    del first
    gc.collect()
    assert reference() is None


def test_the_cache_is_bounded():
    function, runs = counted(lambda x, tag: x + 1)
    x, used = Tensor([1.0]), []
    for tag in range(200):
        assert [function(x, tag).item() for _ in range(3)] == [2, 2, 2]
        used.append(GlobalCounters.mem_used)
    assert len(runs) == 400 and len(function.captures) <= 32 and used[-1] <= used[99]


def test_warns_once_about_the_argument_that_keeps_changing():
    function = TinyJit(lambda x, step: x + 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(100):
            function(Tensor([1]), step=step)
    assert len(caught) == 1 and "'step'" in str(caught[0].message)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "body",
    [
        lambda x, box: x + 0,
        lambda x, box: x[::-1],
        lambda x, box: (x + 0).realize(),
        lambda x, box: box.__setitem__("last", x * 1) or box["last"],
        lambda x, box: box["state"].assign(x)[:1].expand(2)[1:],
        lambda x, box: Tensor([0]).assign(x),
    ],
)
def test_outputs_are_never_overwritten(body):
    box = {"state": Tensor([0])}
    function = TinyJit(lambda x: body(x, box))
    kept = [function(Tensor([i])) for i in range(6)]
    assert [each.item() for each in kept] == list(range(6))
    assert "last" not in box or box["last"].item() == 5


def test_writing_to_an_output_changes_no_later_one():
    function = TinyJit(lambda: Tensor([1, 2]))
    for _ in range(5):
        result = function()
        assert result.tolist() == [1, 2]
        result.assign(result * 5).realize()


def test_an_output_can_be_the_next_argument():
    function, x = TinyJit(lambda x: x.flip(0) + Tensor([1, 0])), Tensor([0, 0])
    for _ in range(7):
        x = function(x)
    assert x.tolist() == [4, 3]


@pytest.mark.parametrize("read", [Tensor.item, Tensor.numpy, Tensor.tolist, Tensor.data])
def test_a_host_read_raises_at_capture(read):
    function = TinyJit(lambda x: read(x + 1))
    function(Tensor([1]))
    with pytest.raises(JitError, match="return the tensor"):
        function(Tensor([1]))
    assert (Tensor([1]) + 1).item() == 2


def test_replacing_an_argument_raises():
    with pytest.raises(JitError, match="use assign"):
        TinyJit(lambda x: x.replace(x + 1))(Tensor([1]))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_call", [0, 1])
def test_an_exception_leaves_the_function_usable(error, failing_call):
    total, calls = Tensor([0]), []

    @TinyJit
    def add(x):
        total.assign(total + x).realize()
        calls.append(0)
        if len(calls) == failing_call + 1:
            raise error
        return total * 1

    for call in range(6):
        try:
            assert add(Tensor([1])).item() == call + 1
        except error:
            assert call == failing_call
    assert total.item() == 6 and len(calls) == 3


def test_jitted_functions_nest():
    inner = TinyJit(lambda x: x + 1)
    outer = TinyJit(lambda x: inner(inner(x)) * 2)
    for i in range(5):
        assert (outer(Tensor([i])).item(), inner(Tensor([i])).item()) == (2 * i + 4, i + 1)


def test_one_capture_serves_every_position():
    cache, position = Tensor.zeros(8, dtype="int32").contiguous(), Variable("position", 0, 7)

    def write(x, at):
        cache[at : at + 1] = x + at
        return (Tensor.arange(8) <= at).where(cache, 0).sum()

    function, runs = counted(write)
    totals = [function(Tensor([10]), position.bind(i)).item() for i in (0, 1, 2, 7, 3)]
    assert totals == [10, 21, 33, 50, 46] and len(runs) == 2


def test_a_slice_that_reaches_past_the_end_is_captured_anew():
    data, start = Tensor.arange(6).realize(), Variable("start", -6, 9)
    function = TinyJit(lambda at: data[at : at + 3] * 1)
    for at in (0, 1, 2, 3, 4, 5, 5, 4, -2, -5, 9, 0):
        assert function(start.bind(at)).tolist() == list(range(6))[at : at + 3]


def test_python_that_looks_at_a_variable_is_captured_for_each_value():
    function = TinyJit(lambda x, n: (x + 1 if n > 2 else x - 1, n + 1))
    for n in (0, 0, 0, 1, 5, 5, 5, 0):
        result, following = function(Tensor([0]), Variable("n", 0, 9).bind(n))
        assert (result.item(), int(following)) == (1 if n > 2 else -1, n + 1)


def test_counters_advance_on_replay():
    function, x = TinyJit(lambda x: (x @ x).relu()), Tensor(np.ones((32, 32), np.float32))
    counts = []
    for _ in range(4):
        GlobalCounters.reset()
        function(x)
        counts.append(
            (GlobalCounters.kernel_count, GlobalCounters.global_ops, GlobalCounters.global_mem)
        )
    assert len(set(counts)) == 1 and counts[0][0] == 1
    assert 2 * 32**3 <= counts[0][1] < 2.2 * 32**3 and counts[0][2] == 2 * x.nbytes()


def test_changes_to_lists_and_dicts_reach_the_caller():
    def step(state, x):
        state["total"] = state["total"] + x
        state["recent"][:] = state["recent"][1], x
        state["seen"] = state.pop("new", False)
        return state

    step, runs = counted(step)
    recent = [Tensor([-2]), Tensor([-1])]
    state = {"total": Tensor([0]), "recent": recent, "new": True}
    for i in range(6):
        x = Tensor([i])
        assert step(state, x) is state and state["recent"] is recent and recent[1] is x
        assert (state["total"].item(), recent[0].item()) == (i * (i + 1) // 2, i - 1)
    assert list(state) == ["total", "recent", "seen"] and len(runs) == 4


class Box:
    def __init__(self, item):
        self.item = item

    def __iter__(self):
        return iter([self.item])


@pytest.mark.parametrize(
    "wrap, cause", [(Box, "inside an object"), (lambda x: iter([x]), "returns an iterator")]
)
def test_results_that_a_replay_could_not_make_afresh(wrap, cause):
    step = TinyJit(lambda x: wrap(x * 2))
    with pytest.warns(RuntimeWarning, match=cause):
        kept = [step(Tensor([i])) for i in range(17)]
    assert [x.item() for each in kept for x in each] == list(range(0, 34, 2))


def test_an_iterator_that_is_passed_in_advances():
    step, items = TinyJit(lambda items: next(items) * 2), iter([Tensor([i]) for i in range(17)])
    with pytest.warns(RuntimeWarning, match="given an iterator"):
        assert [step(items).item() for _ in range(17)] == list(range(0, 34, 2))


@pytest.mark.parametrize("carried", [True, False])
def test_state_that_would_carry_a_gradient_between_calls(carried, recwarn):
    weight, state, total = Tensor([1.0], requires_grad=True), Tensor([0.0]), Tensor(0.0)

    @TinyJit
    def step():
        weight.grad = None
        loss = (weight + state * 2).sum().backward()
        state.assign(weight * 3 if carried else (weight * 3).detach())
        total.assign(total + loss)  # it has a history too, but no loss reads it
        return weight.grad * 1

    assert [step().item() for _ in range(4)] == [1] * 4
    assert ["has a history" in str(each.message) for each in recwarn] == [True] * carried


@TinyJit
def doubled(x):
    return x * 2


def test_pickling_drops_the_captures():
    layer, x = nn.Linear(2, 2), Tensor.ones(2)
    layer.fast = TinyJit(fxn=layer.__call__)
    expected = [layer.fast(x).tolist() for _ in range(3)][-1]
    copied, same = pickle.loads(pickle.dumps((layer, doubled)))
    assert copied.fast.fxn.__self__ is copied and copied.fast(x).tolist() == expected
    assert same is doubled


def test_a_changed_dict_keeps_its_other_entries():
    def step(state):
        state["total"] = state["total"] * state["settings"].factor + state["position"]

    step, runs = counted(step)
    settings = dataclasses.make_dataclass("Settings", ["factor"])(2)
    state, expected = {"settings": settings, "total": Tensor([0])}, 0
    for i in range(6):
        state["position"] = position = Variable("position", 0, 9).bind(i)
        step(state)
        expected = 2 * expected + i
        assert state["settings"] is settings and state["position"] is position
        assert state["total"].item() == expected
    assert len(runs) == 2


def test_a_list_that_is_passed_twice_cannot_be_changed():
    items = [Tensor([1])]
    assert TinyJit(lambda one, other: one[0] + other[0])(items, items).item() == 2
    with pytest.raises(JitError, match="passed twice"):
        TinyJit(lambda one, other: one.append(other[0]))(items, items)
    assert len(items) == 1
