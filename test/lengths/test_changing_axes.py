"""TinyJit finds the axes that change, and gives what the plain function would."""

import copy
import json
import math
import pickle

import numpy as np
import pytest
import torch
from support.extents import normal

from minigrad import Context, Tensor, TinyJit, Variable, nn
from minigrad.jit import axes


@pytest.fixture(autouse=True)
def on_numpy():
    with Context(DEV="NUMPY"):
        yield


def python_calls(function, shapes, **options):
    """Each of `shapes` is that of the one argument, or a list of them."""
    calls = []
    jitted = TinyJit(lambda *given: calls.append(0) or function(*given), **options)
    for seed, each in enumerate(shapes):
        arrays = [normal(*shape, seed=seed) for shape in (each if type(each) is list else [each])]
        wanted, found = function(*map(Tensor, arrays)), jitted(*map(Tensor, arrays))
        assert found.shape == wanted.shape and {*map(type, found.shape)} <= {int}
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), rtol=1e-4, atol=1e-5)
    return len(calls)


def pooled(x):
    batch, length, width = x.shape
    return (x.reshape(batch * length, width).tanh().reshape(batch, length, -1)).mean(1)


def test_the_second_length_is_captured_for_all_that_fit():
    assert python_calls(pooled, [(4, n, 6) for n in (9, 20, 2, 77, 9, 128)]) == 2


def test_capacity_doubles():
    assert python_calls(pooled, [(n, 3, 6) for n in (3, 5, 8, 2, 9, 16, 4, 17, 30)]) == 4


def test_a_short_last_batch_takes_no_more_room_than_the_others():
    step = TinyJit(pooled)
    for batch in (48, 48, 48, 48, 7, 48, 13):
        step(Tensor(normal(batch, 3, 6)))
    exact, general = sorted(step.captures, key=lambda each: bool(each.scalars))
    assert (exact.replays, general.replays, exact.scalars) == (3, 1, [])
    assert general.signature[-1][1].ranges == ((2, 48),)


def test_batch_and_length_together():
    shapes = [(8, n, 6) for n in (5, 9, 7, 12)] + [(3, 11, 6), (8, 4, 6), (5, 30, 6), (1, 6, 6)]
    assert python_calls(pooled, shapes + [(1, 9, 6)]) == 4


def test_a_last_batch_of_the_usual_length_serves_other_lengths_too():
    shapes = [(8, n, 6) for n in (16, 16, 16, 9)] + [(3, 16, 6), (8, 11, 6), (3, 12, 6)]
    assert python_calls(pooled, shapes) == 4


def test_sizes_0_and_1_keep_their_own_kernels():
    shapes = [(n, 4) for n in (5, 1, 1, 1, 0, 0, 0, 7, 3, 1)]
    assert python_calls(lambda x: x.squeeze().sum(0), shapes) == 6


def test_axes_that_were_equal_may_part():
    shapes = [[(n, 4), (m, 4)] for n, m in ((5, 5), (7, 7), (3, 3), (4, 6), (8, 3), (6, 6))]
    assert python_calls(lambda x, y: x @ y.T, shapes) == 3


def test_lengths_that_differ_by_a_constant():
    shapes = [[(2, n), (2, n - 1)] for n in (5, 9, 17, 4, 128)]
    assert python_calls(lambda x, y: (x[:, 1:] * y).flatten().softmax(), shapes) == 2


def test_lengths_that_must_agree_and_do_not_are_an_error_at_that_line():
    step = TinyJit(lambda x, y: x + y)
    for n in (3, 5, 4):
        step(Tensor.ones(n), Tensor.ones(n))
    with pytest.raises(ValueError, match=r"add: cannot broadcast float32\[4\] and float32\[6\]"):
        step(Tensor.ones(4), Tensor.ones(6))
    assert step(Tensor.ones(4), Tensor.ones(1)).tolist() == [2] * 4


def test_a_branch_on_the_length_gets_a_capture_for_each_side():
    def branch(x):
        return x * 2 if x.shape[1] > 8 else x[:, 1:] if x.shape[1] % 2 else -x

    assert python_calls(branch, [(2, n) for n in (3, 9, 20, 5, 7, 4, 8, 11, 6, 3)]) == 4


@pytest.mark.parametrize(
    "use",
    [
        lambda n: isinstance(n, int) + isinstance(n + 1, int | float) + isinstance(n, Variable),
        lambda n: math.sqrt(n) + float(n) + n / 2 + 2**-n + round(n) + n.bit_length(),
        lambda n: len(f"{n} {n:4} {n!r} {(n,)}" + "x" * n) + len([0] * n) + sum(range(n)),
        lambda n: float(np.sqrt(n) + np.ones(n).sum() + (np.arange(3) * n).sum() + np.prod((n, 2))),
        lambda n: {5: 1}.get(n, 0) + max(n, 6) + min(n, 6) + abs(6 - n) + (n in (4, 9)),
        lambda n: copy.deepcopy(n) + pickle.loads(pickle.dumps(n)) + divmod(n, 4)[1] + (n & 3),
        lambda n: Tensor([n, n + 1]).sum() + Tensor(n) + Tensor.full((), n) + 20 // n + 7 % n,
    ],
)
def test_python_sees_an_ordinary_integer(use):
    python_calls(lambda x: x * use(x.shape[1]), [(2, n) for n in (3, 5, 4, 5, 9, 12, 5, 4)])


def test_a_length_that_is_always_needed_gives_exact_captures():
    shapes = [(n, 2) for n in (3, 5, 3, 5, 3, 5, 3, 5)]
    assert python_calls(lambda x: sum(row for row in x), shapes) <= 5


def test_the_line_that_needs_the_number_is_named():
    step = TinyJit(lambda x: x * len(x))
    with pytest.warns(RuntimeWarning, match=r"test_changing_axes.py:\d+ needs a size as a number"):
        for n in range(2, 20):
            step(Tensor.ones(n))


def test_dynamic_false_hands_out_only_integers():
    def function(x):
        return x * len(json.dumps(x.shape))

    assert python_calls(function, [(n,) for n in (3, 15, 3, 15, 3, 15)], dynamic=False) == 4
    with pytest.raises(TypeError, match="use int.size., or dynamic=False"):
        python_calls(function, [(3,), (4,)])


def test_numbers_worked_out_from_a_length_are_returned_afresh():
    step = TinyJit(lambda x: {"sum": x.sum(), "tokens": x.numel(), "shape": x.shape})
    for n in (3, 5, 4, 8):
        result = step(Tensor.ones(2, n))
        assert json.dumps([result["tokens"], result["shape"]]) == json.dumps([2 * n, (2, n)])
    assert step.captures[0].replays == 2


def test_reading_a_value_stays_allowed_while_shapes_are_new():
    assert python_calls(lambda x: x * x.sum().item(), [(n,) for n in (3, 4, 5, 6)]) == 4


def test_arguments_that_are_written_or_are_views():
    def double(x, y):
        x.assign(x * 2)
        return x + y

    step, views = TinyJit(double), TinyJit(lambda x: x.sum(1))
    data = Tensor(np.arange(40, dtype="f").reshape(4, 10))
    for n in (3, 5, 4, 5, 5, 7):
        x = Tensor(np.ones(n, "f"))
        assert step(x, x).tolist() == [4] * n and x.tolist() == [2] * n
        assert views(data[:, 1:n]).tolist() == data.numpy()[:, 1:n].sum(1).tolist()
    assert views.captures[0].replays == 4


def test_the_warning_for_an_assigned_argument_that_keeps_changing():
    step = TinyJit(lambda x: x.assign(x + 1))
    with pytest.warns(RuntimeWarning, match="one that is assigned keeps its exact shape"):
        for n in range(2, 20):
            step(Tensor(np.zeros(n, "f"), "NUMPY"))


def test_an_argument_is_written_only_at_some_lengths():
    step = TinyJit(lambda x: x.assign(x + 1) if x.shape[0] > 4 else x)
    for n in (3, 4, 6, 7, 6, 6, 2):
        step(x := Tensor(np.zeros(n, "f")))
        assert x.tolist() == [n > 4] * n


def test_gradients_of_arguments_and_tensors_left_behind():
    left = {}

    @TinyJit
    def step(x):
        x.square().sum().backward()

    @TinyJit
    def leave(x):
        left["twice"] = x * 2

    for n in (3, 5, 4, 5, 5, 8, 3):
        step(x := Tensor(normal(2, n), requires_grad=True))
        leave(x.detach())
        assert left["twice"].shape == x.grad.shape == (2, n)
        assert left["twice"].tolist() == x.grad.tolist() == (normal(2, n) * 2).tolist()
    assert step.captures[0].replays == 5


def test_a_cache_that_grows_by_concatenation():
    step, cache = TinyJit(lambda cache, new: cache.cat(new, dim=1)), Tensor.zeros(2, 0, 3)
    for at in range(40):
        cache = step(cache, Tensor.full((2, 1, 3), float(at)))
    assert cache.numpy()[1, :, 2].tolist() == list(range(40))
    assert step.captures[0].replays == 36


def test_a_variable_in_an_argument_states_its_range():
    step, data, length = TinyJit(lambda x: x.sum(0)), normal(50, 3), Variable("n", 0, 50)
    for n in (3, 4, 50, 0, 1, 17):
        part = Tensor(data)[: length.bind(n)]
        assert json.dumps(part.shape) == f"[{n}, 3]"
        np.testing.assert_allclose(step(part).numpy(), data[:n].sum(0), atol=1e-5)
    assert [each.replays for each in step.captures] == [4]
    with pytest.raises(ValueError, match=r"51 is outside \[0, 50\]"):
        length.bind(51)


def test_a_huge_stated_range_is_narrowed():
    step = TinyJit(lambda n: Tensor.ones(n, n).contiguous().sum())
    for n in (5, 6, 7, 20):
        assert step(Variable("n", 1, 10**9).bind(n)).item() == n * n


def test_a_shape_that_stays_earns_exact_kernels(monkeypatch):
    monkeypatch.setattr(axes, "_REPEATS", 3)
    step = TinyJit(pooled)
    for n in (5, *[7] * 8):
        step(Tensor(normal(2, n, 6)))
    assert not step.captures[0].scalars and step.captures[0].replays == 2


@pytest.mark.parametrize("check", ["CHECK_NAN", "CHECK_KERNELS"])
def test_checks_do_not_take_the_unused_part_for_a_fault(check):
    with Context(**{check: 1}):
        python_calls(pooled, [(2, n, 6) for n in (3, 5, 4, 5)])


def test_training_matches_pytorch_at_each_shape():
    def loss_of(x, layer, norm):
        return (norm(layer(x).transpose(1, 2)).tanh() - x.transpose(1, 2)).square().mean()

    peers, layers = (
        (torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)),
        (nn.Linear(4, 4), nn.BatchNorm(4)),
    )
    layers[0].weight, layers[0].bias = (Tensor(p.detach().numpy()) for p in peers[0].parameters())
    theirs = torch.optim.SGD([p for peer in peers for p in peer.parameters()], 0.1, 0.9)
    ours = nn.optim.SGD(nn.state.get_parameters(layers), 0.1, 0.9)

    @TinyJit
    @Tensor.train()
    def step(x):
        ours.zero_grad()
        loss = loss_of(x, *layers).backward()
        ours.step()
        return loss

    for shape in ((3, 5), (3, 9), (3, 2), (3, 30), (2, 7), (3, 6), (2, 11)):
        theirs.zero_grad()
        wanted = loss_of(torch.tensor(x := normal(*shape, 4)), *peers)
        wanted.backward()
        theirs.step()
        assert step(Tensor(x)).item() == pytest.approx(wanted.item(), 1e-4)
        np.testing.assert_allclose(layers[0].weight.grad.numpy(), peers[0].weight.grad, atol=1e-5)
    np.testing.assert_allclose(layers[1].running_var.numpy(), peers[1].running_var, 1e-4)
    assert len(step.captures) == 2
