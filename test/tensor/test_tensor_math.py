"""Elementwise functions, reductions and sorting, against PyTorch."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.against_torch import check

from minigrad import Context, Tensor, dtypes

inf, nan = math.inf, math.nan
WIDE = [-300.0, -88.0, -20, -3, -1.5, -0.7, -1e-4, 0, 1e-6, 0.3, 0.99, 2.5, 3, 6, 30, 100, 1e15]


def each(*names):
    return lambda x: [getattr(x, name)() for name in names]


def test_functions_over_a_wide_range():
    check([WIDE], each("atan", "asinh", "sinh", "cosh", "tanh", "erf", "sigmoid", "exp", "abs"))
    check([[-1.0, -0.999, -0.5, 0, 1e-5, 0.8, 1, 2]], each("asin", "acos", "atanh"))
    check([[0.0, 1e-3, 1, 1.001, 8, 1e12]], each("acosh", "log", "log2", "sqrt", "rsqrt"))


@pytest.mark.parametrize("dtype, tolerance", [("f", 1e-6), ("d", 1e-14)])
def test_composed_functions_keep_their_digits_near_zero_and_one(dtype, tolerance):
    x = np.array([-0.999, -0.6, -1e-3, 1e-9, 0.2, 0.71, 0.9999], dtype)
    names = ["asin", "acos", "atan", "sinh", "asinh", "atanh"]
    found = each(*names)(Tensor(x))
    Tensor.realize(*found)
    for name, result in zip(names, found, strict=True):
        expected = getattr(np, name.replace("a", "arc", name[0] == "a"))(x.astype("d"))
        np.testing.assert_allclose(result.numpy(), expected, tolerance, err_msg=name)


def test_log2_is_exact_at_powers_of_two():
    assert Tensor([2.0**k for k in range(-40, 40)]).log2().tolist() == list(range(-40, 40))


def test_activations():
    names = "relu relu6 leaky_relu hardtanh hardswish silu elu selu softplus mish softsign".split()
    check([WIDE], each(*names), lambda x: [getattr(F, name)(x) for name in names])
    check(
        [WIDE[:-1]],
        lambda x: (x.gelu(), x.gelu("none"), x.celu(0.5), x.softplus(3), x.hardsigmoid()),
        lambda x: (
            *(F.gelu(x, approximate="tanh"), F.gelu(x)),
            *(F.celu(x, 0.5), F.softplus(x, 3), F.hardsigmoid(x)),
        ),
    )


def test_edge_values():
    edges = [[-inf, -3e10, -2.5, -0.5, -0.0, 0.5, 1.5, 3e10, inf, nan]]
    names = "floor ceil round trunc isnan isinf isfinite relu logical_not".split()
    check(edges, each(*names), gradients=False)
    check(edges, lambda x: (x.clamp(-1, 1), x.maximum(-x), x <= 0, x >= 0, x != x), gradients=False)
    check(edges, lambda x: (x.isclose(x * 1.000001), x.flip(0).copysign(x)), gradients=False)


def test_arithmetic_broadcasts():
    check([(3, 1), (4,)], lambda x, y: ((x - y) * x / y + 2 - y, x.abs() ** y, 2**x, x**3, x % y))
    check([[-1.0, 0, 0.5, 1, 2]], lambda x: (x.clamp(0, 1), x.maximum(1 - x), x.lerp(x * x, 0.25)))


def test_a_constant_exponent_can_have_a_gradient():
    exponent = Tensor(2.0, requires_grad=True)
    (Tensor(3.0) ** exponent).backward()
    assert exponent.grad.item() == pytest.approx(9 * math.log(3))


@pytest.mark.parametrize("kind", [int, float])
def test_division_and_remainder(kind):
    x, y = [kind(n) for n in (-7, -6, 7, 7, 0, 2**24 - 1)], [kind(n) for n in (2, 3, -2, 2, -5, -4)]
    check([x, y], lambda x, y: (x // y, x % y, x / y, x.div(y, rounding_mode="trunc")), None, False)


def test_integers_stay_exact():
    x = Tensor([2**62 + 1, -(2**62) - 1])
    assert (x // 2).tolist() == [2**61, -(2**61) - 1]
    assert (Tensor([11, -1, 2]) ** Tensor([7, -3, -1])).tolist() == [11**7, -1, 0]
    assert (Tensor([1, 200], dtype="uint8") < 300).tolist() == [True, True]
    assert Tensor.full((1,), 2**40).tolist() == [2**40]
    check([[-9, 5, 77]], lambda x: (x << 3, x >> 1, ~x & 12 | x ^ 5, x**2, x.abs(), x.sign()))


def test_result_dtypes():
    half, whole, flag = (Tensor.ones(2, dtype=name) for name in ("half", "int8", "bool"))
    results = {
        dtypes.half: [
            half * 0.1,
            half + whole,
            half.sum(),
            half.var(),
            half.layernorm(),
            half.exp(),
        ],
        dtypes.int8: [
            whole + 1,
            whole // 2,
            whole.max(),
            whole.prod(),
            whole @ whole,
            whole * flag,
        ],
        dtypes.int32: [whole.sum(), flag.cumsum(), flag + 1, half.argmax(), flag.where(1, 0)],
        dtypes.float32: [
            whole / 2,
            whole + 0.5,
            whole.mean(),
            whole.sqrt(),
            half.dot(half, "float"),
        ],
        dtypes.bool: [flag + flag, half > 0, half.any(), -flag],
    }
    for dtype, tensors in results.items():
        assert [tensor.dtype for tensor in tensors] == [dtype] * len(tensors)


def test_half_types_do_not_round_their_operands():
    ones = Tensor.ones(70000, dtype=dtypes.half)
    assert (ones.mean().item(), (ones * 300).var().item()) == (1, 0)
    assert (Tensor([60000], dtype="half") / 100000).item() == np.float16(0.6)
    assert (Tensor([60000], dtype="half") / Tensor([120000])).item() == 0.5
    x = torch.arange(1, 200).bfloat16()
    assert (Tensor.arange(1, 200, dtype="bfloat16") * 1.003).tolist() == (x * 1.003).tolist()
    with Context(DEFAULT_FLOAT="HALF"):
        assert (Tensor([100000]) / 200000).item() == 0.5


def test_bitcast_between_sizes():
    data = np.random.default_rng(0).integers(0, 256, (2, 8), np.uint8)
    words = Tensor(data).bitcast("int32")
    assert words.tolist() == data.view(np.int32).tolist()
    assert words.bitcast("int16").tolist() == data.view(np.int16).tolist()


def test_reductions():
    check([(3, 4, 5)], lambda x: (x.sum((0, 2)), x.mean(), x.prod(1), x.var(-1), x.std(0)))
    check([(3, 5)], lambda x: (x.logsumexp(1), x.softmax(0), x.log_softmax(1), x.argmin(0)))
    ties = [[[1.0, 3, 3], [2, 2, 2]]]
    check(ties, lambda x: (x.max(1), x.min(), x.std(1)), lambda x: (x.amax(1), x.min(), x.std(1)))
    check([[[1.0, nan, nan], [-inf, -inf, -inf]]], lambda x: (x.argmax(1), x.max()), None, False)
    check([[[-inf, -inf], [inf, 0], [1e4, 1e4]]], lambda x: x.logsumexp(1), gradients=False)
    check([[[0, 2], [0, 0]]], lambda x: (x.any(1), x.all(0), x.argmax(), x.min()))
    check([(2, 0)], lambda x: (x.sum(1), x.prod(1), x.mean(1), x.cumsum(1)), gradients=False)


def test_running_totals():
    check([(3, 6)], lambda x: (x.cumsum(1), x.cumprod(0)))
    check([(3, 6)], lambda x: x.cummax(1), lambda x: x.cummax(1).values)
    check([[-200.0, 0, 0, 1, 200]], lambda x: x.logcumsumexp(0), tolerance=1e-4)


def test_sort_is_stable_and_puts_nan_last():
    x = [[2.0, nan, -0.0, inf, 0.0, 2, -inf, -1], [1.0, 1, 1, 0, 0, nan, nan, -5]]
    check([x], lambda x: x.sort(1), lambda x: x.sort(dim=1, stable=True))
    check([x], lambda x: x.sort(0, True), lambda x: x.sort(dim=0, descending=True, stable=True))


@pytest.mark.parametrize("dtype", ["uint32", "int64", "float64", "bool"])
def test_sort_of_other_dtypes(dtype):
    x = np.random.default_rng(0).integers(-3, 3, 20) * (2**40 + 2**30)
    x = x.astype(dtype)
    assert Tensor(x).argsort().tolist() == np.argsort(x, kind="stable").tolist()


def test_long_sort_and_topk():
    x = np.random.default_rng(0).integers(0, 500, (2, 3001)).astype("f")
    order = np.argsort(-x, kind="stable")
    assert Tensor(x).sort(descending=True)[1].tolist() == order.tolist()
    for k in (1, 20):
        values, indices = Tensor(x).topk(k)
        assert indices.realize(values).tolist() == order[:, :k].tolist()
        assert values.tolist() == np.take_along_axis(x, order[:, :k], 1).tolist()
