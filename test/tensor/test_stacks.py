"""Products with matrices that are picked from a stack. `test_configurations.py` has the kernels."""

import dataclasses

import numpy as np
import pytest
import torch
from support.emulator import targeting, unfilled
from support.quant import normal

from minigrad import Context, Device, Tensor, TinyJit
from minigrad.engine.realize import Schedule
from minigrad.ir.node import needed_sources, toposort
from minigrad.ir.ops import Op
from minigrad.quant.api import to_config

COUNT, INPUTS, OUTPUTS = 5, 24, 20
IDS = np.random.default_rng(0).integers(-COUNT, COUNT, (6, 3))


@pytest.fixture(params=["copied", "direct", 4, 64])
def form(request):
    def chooser(decision, options, preferred):
        return request.param if decision == "indexed" and request.param in options else preferred

    with Context(DEV="NUMPY"):
        with targeting("NUMPY", dataclasses.replace(Device["NUMPY"].target, chooser=chooser)):
            yield


def ops_of(tensor):
    return {node.op for node in toposort([tensor.node], needed_sources)}


def einsum(formula, *operands):
    return (Tensor if isinstance(operands[0], Tensor) else torch).einsum(formula, *operands)


def wide(x):
    return x.cast("float64") if isinstance(x, Tensor) else x.double()


def two_layers(x, w, ids):
    return ((x @ w[ids]).exp() * x[..., :OUTPUTS] + 1) @ w[ids].transpose(-1, -2)


# The shape of x, and the product. w is [COUNT, INPUTS, OUTPUTS].
SPELLINGS = {
    "a row each": ((6, 3, 1, INPUTS), lambda x, w, ids: x @ w[ids]),
    "rows each": ((6, 3, 4, INPUTS), lambda x, w, ids: x @ w[ids]),
    "shared by a token": ((6, 1, 1, INPUTS), lambda x, w, ids: x @ w[ids]),
    "shared by all": ((2, INPUTS), lambda x, w, ids: x @ w[ids]),
    "a vector": ((INPUTS,), lambda x, w, ids: x @ w[ids]),
    "further batches": ((2, 6, 3, 1, INPUTS), lambda x, w, ids: x @ w[ids]),
    "one id": ((7, INPUTS), lambda x, w, ids: x @ w[ids[0, :1]]),
    "on the left": ((6, 3, OUTPUTS, 1), lambda x, w, ids: w[ids] @ x),
    "transposed": ((6, 1, 2, OUTPUTS), lambda x, w, ids: x @ w[ids].transpose(-1, -2)),
    "another axis": ((3, 1, COUNT), lambda x, w, ids: x @ w[:, ids[0]].transpose(0, 1)),
    "flat matrices": (
        (18, 1, 12),
        lambda x, w, ids: x @ w.reshape(COUNT, -1)[ids].reshape(18, 12, -1),
    ),
    "cast": ((6, 3, 1, INPUTS), lambda x, w, ids: wide(x) @ wide(w[ids])),
    "einsum": ((6, INPUTS), lambda x, w, ids: einsum("ti,tkio->okt", x, w[ids])),
    "two layers": ((6, 3, 1, INPUTS), two_layers),
    "summed": ((6, 1, 1, INPUTS), lambda x, w, ids: (x @ w[ids] * x[..., :1]).sum(1)),
}
# These only look like one.
OTHERS = {
    "an embedding": ((INPUTS, 7), lambda x, w, ids: w[:, :, 0][ids] @ x),
    "summed ids": ((6, 3, INPUTS), lambda x, w, ids: einsum("tki,tkio->to", x, w[ids])),
    "two indices": ((3, 2), lambda x, w, ids: w[ids, ids].transpose(1, 2) @ x),
    "mixed axes": ((30, 2), lambda x, w, ids: w[ids].reshape(2, -1, 30) @ x),
    "heads": ((3, 4, 1, 6), lambda x, w, ids: x @ w.reshape(COUNT, 4, 6, -1)[ids[0]]),
}


def compare(shape, function):
    arrays = normal(*shape) / 4, normal(COUNT, INPUTS, OUTPUTS) / 4
    ours = [Tensor(each, requires_grad=True) for each in arrays]
    theirs = [torch.tensor(each, requires_grad=True) for each in arrays]
    found, expected = function(*ours, Tensor(IDS)), function(*theirs, torch.tensor(IDS))
    recognised, found, expected = Op.GATHER_DOT in ops_of(found), [found], [expected]
    for _ in range(2):  # and second derivatives
        found += sum(each.sin().sum() for each in found[-2:]).gradient(*ours)
        loss = sum(each.sin().sum() for each in expected[-2:])
        expected += torch.autograd.grad(loss, theirs, create_graph=True)
    Tensor.realize(*found)
    for one, other in zip(found, expected, strict=True):
        bound = 1e-4 * other.abs().max().item()
        np.testing.assert_allclose(one.numpy(), other.detach().numpy(), 0, bound)
    return recognised


@pytest.mark.parametrize("name", SPELLINGS)
def test_values_and_gradients(form, name):
    assert compare(*SPELLINGS[name])


@pytest.mark.parametrize("name", OTHERS)
def test_other_gathers_are_left_as_written(name):
    with Context(DEV="NUMPY"):
        assert not compare(*OTHERS[name])


def test_ids_out_of_range_choose_zeros_and_other_rows_do_no_harm(form):
    x, w = normal(6, 1, INPUTS), normal(COUNT, INPUTS, OUTPUTS)
    x[0], w[4] = np.nan, np.nan
    ids, stack = Tensor(np.array([0, 1, COUNT, -COUNT - 1, 1 << 32, 2])), Tensor(w)
    result = Tensor(x) @ stack[ids]
    (gradient,) = result.sum().gradient(stack)
    assert not result.numpy()[2:5].any() and not gradient.numpy()[3:].any()
    np.testing.assert_allclose(result.numpy()[[1, 5]], x[[1, 5]] @ w[[1, 2]], atol=1e-5)
    np.testing.assert_allclose(gradient.numpy()[1:3, :, 0], x[[1, 5], 0])


def test_the_picked_matrices_can_have_a_gradient_or_be_detached(form):
    x, w = Tensor(normal(6, 3, 1, INPUTS)), Tensor(normal(COUNT, INPUTS, OUTPUTS))
    picked = w[Tensor(IDS)]
    (gradient,) = (x @ picked).sum().gradient(picked)
    np.testing.assert_allclose(gradient.numpy()[..., 3], x.numpy()[:, :, 0])
    (gradient,) = (x @ picked.detach()).sum().gradient(w, materialize_grads=True)
    assert not gradient.numpy().any()


def test_attention_on_picked_keys_is_still_attention():
    query, cache, ids = Tensor.empty(3, 8, 16), Tensor.empty(5, 40, 16), Tensor([4, 0, 2])
    weights = (query @ cache[ids].transpose(1, 2)).softmax()
    assert Op.ATTENTION in ops_of(weights @ cache[ids])


@pytest.mark.parametrize("spec", ["rtn4:g32", "rtn3:axis=0"])
@pytest.mark.parametrize("tokens", [1, 6])
def test_a_quantized_stack(form, spec, tokens):
    weight = to_config(spec).quantize(Tensor(normal(COUNT * OUTPUTS, 64))).realize()
    x, ids = Tensor(normal(tokens, 1, 1, 64)), IDS[:tokens]
    result = x @ weight.reshape(COUNT, OUTPUTS, 64)[Tensor(ids)].transpose(2, 3)
    (gradient,) = result.sum().gradient(x)
    picked = weight.dequantize().numpy().reshape(COUNT, OUTPUTS, 64)[ids]
    np.testing.assert_allclose(result.numpy(), x.numpy() @ picked.swapaxes(2, 3), atol=1e-4)
    np.testing.assert_allclose(gradient.numpy()[:, 0, 0], picked.sum((1, 2)), atol=1e-4)


@pytest.mark.parametrize("axis", [0, 2])
def test_one_capture_serves_any_number_of_choices_or_rows(form, axis):
    w = Tensor(normal(COUNT, INPUTS, OUTPUTS) / 4).realize()

    def plain(x, ids):
        return (y := two_layers(x, w, ids)), *y.square().sum().gradient(x, w)

    step = TinyJit(plain)
    for size in (9, 20, 13, 31, 17, 5):
        shape = (size, 2, 1) if axis == 0 else (3, 2, size)
        ids = np.random.default_rng(size).integers(0, COUNT, shape[:2])
        inputs = Tensor(normal(*shape, INPUTS) / 4), Tensor(ids)
        for found, expected in zip(step(*inputs), plain(*inputs), strict=True):
            np.testing.assert_allclose(found.numpy(), expected.numpy(), 1e-4, 1e-4)
    assert len(step.captures) <= 2


def test_unused_blocks_are_no_fault_to_the_checks(form):
    x, w = Tensor(normal(6, 3, 1, INPUTS) / 4), Tensor(normal(COUNT, INPUTS, OUTPUTS) / 4)
    expected = two_layers(x, w, Tensor(IDS)).numpy()
    with Context(CHECK_NAN=1):
        np.testing.assert_array_equal(two_layers(x, w, Tensor(IDS)).numpy(), expected)


@pytest.mark.parametrize("device", ["CPU", "GPU"])
@pytest.mark.parametrize("rows", [2, 200])
def test_no_matrix_is_copied(device, rows, request):
    with Context(DEV=request.getfixturevalue("gpu") if device == "GPU" else device):
        x, w = unfilled(rows, 1, 2048, dtype="half"), unfilled(8, 2048, 2048, dtype="half")
        y = x @ w[unfilled(rows, dtype="int32")]
        schedule = Schedule([each._cell for each in (y, *y.gradient(x, w, gradient=y))])
    assert sum(schedule.plan.arenas.values()) < w.nbytes() / 8
