"""Generated code against the interpreter where C and PTX differ from the IR, or are undefined."""

import itertools
import math

import numpy as np
import pytest

from minigrad import Context, Tensor, Variable, dtypes
from minigrad.ir.interpreter import evaluate
from minigrad.ir.ops import ELEMENTWISE, FLOAT_ONLY, Op

FLOATS = [0.0, -0.0, 1, -1, 0.5, -2.5, 3, 255.5, -129, 65504, 2**31, -(2**63), 2**64, 1e-7]
FLOATS += [math.inf, -math.inf, math.nan]
BITWISE = {Op.NOT, Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR}
UNARY = {op for op in ELEMENTWISE if op < Op.ADD}


def edges(dtype):
    if dtype.is_float:
        return FLOATS
    values = [0, 1, -1, 2, -3, 7, 8, 31, 32, 63, 64, 100, dtype.min, dtype.max, dtype.max - 1]
    return list(dict.fromkeys(map(dtype.hold, values)))


def operands(dtype):
    pairs = zip(*itertools.product(edges(dtype), repeat=2), strict=True)
    with np.errstate(over="ignore"):
        return [Tensor(np.array(each, dtype.numpy)).node for each in pairs]


def expressions(dtype):
    x, y = operands(dtype)
    ops = ELEMENTWISE - {Op.CAST, Op.BITCAST, Op.WHERE, Op.AFTER, Op.EITHER}
    ops -= BITWISE if dtype.is_float else FLOAT_ONLY
    if dtype is dtypes.bool:
        ops = {Op.NOT, Op.AND, Op.OR, Op.XOR, Op.LT, Op.LE, Op.EQ, Op.MAX, Op.MIN}
    found = {op.name: x.apply(op, *[y] * (op not in UNARY)) for op in sorted(ops)}
    return found | {f"cast to {other}": x.cast(other) for other in dtypes.all if other is not dtype}


def compare(name, found, wanted, dtype):
    if not dtype.is_float:
        return np.testing.assert_array_equal(found, wanted, name)
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    tiny, steps = 6e-8 if dtype is dtypes.float16 else 1.2e-38, 0 if dtype.is_fp8 else 4
    np.testing.assert_allclose(
        found, wanted, steps * 2.0 ** -dtypes.finfo(dtype)[1], tiny, err_msg=name
    )


QUICK = (dtypes.int8, dtypes.int32, dtypes.uint64, dtypes.float16, dtypes.float32)


@pytest.mark.parametrize("on_gpu", [False, True], ids=["cpu", "gpu"])
@pytest.mark.parametrize(
    "dtype",
    [pytest.param(d, id=d.name, marks=[pytest.mark.slow] * (d not in QUICK)) for d in dtypes.all],
)
def test_every_operation_in_c(request, dtype, on_gpu):
    with Context(DEV=request.getfixturevalue("gpu") if on_gpu else "CPU"):
        nodes = expressions(dtype)
    wanted = evaluate(list(nodes.values()))
    results = [Tensor._computed(node) for node in nodes.values()]
    Tensor.realize(*results)
    for name, result, expected in zip(nodes, results, wanted, strict=True):
        compare(name, result.numpy(), expected, result.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", dtypes.all, ids=str)
def test_every_operation_in_triton(gpu, dtype):
    """Each is chosen by a dot's sign, which puts it in that dot's epilogue."""
    with Context(DEV=gpu):
        for name, node in expressions(dtype).items():
            left, right = (Tensor(np.ones((rows, 64), np.float32)) for rows in (node.size, 32))
            value = Tensor._computed(node.reshape((node.size, 1)))
            result = (left @ right.T > 0).where(value, False)
            del value
            (wanted,) = evaluate([result.node])
            compare(name, result.numpy(), wanted, result.dtype)


def test_division_and_roots_round_exactly_in_a_half_dots_epilogue(gpu):
    """Hopper's kernels have their own."""
    shape, rare = (128, 128), np.float32([*FLOATS, 1e-45, -1e-40, 1.2e-38, 3e38, -1e38])
    bits = np.random.default_rng(0).integers(0, 2**32, (129, 128), np.uint32)
    x, y = bits[1:].view(np.float32), bits[0].view(np.float32)
    x[: len(rare)], y[: len(rare)] = rare[:, None], rare
    with Context(DEV=gpu):
        ones = Tensor(np.ones(shape, np.float16))
        quotient = ((ones @ ones.T > 0).where(Tensor(x), 0) / Tensor(y)).realize()
        root = (ones @ ones.T > 0).where(Tensor(x), 0).sqrt().realize()
    with np.errstate(all="ignore"):
        wanted, usual = x / y, (abs(x) > 2.0**-100) & (abs(x / y) > 2.0**-126)
        np.testing.assert_array_equal(root.numpy(), np.sqrt(x))
    np.testing.assert_array_equal(quotient.numpy()[usual], wanted[usual])
    np.testing.assert_allclose(quotient.numpy(), wanted, 2.0**-23, 2.0**-149)
    assert (np.signbit(quotient.numpy()) == np.signbit(wanted))[~np.isnan(wanted)].all()


def test_the_sigmoid_of_every_half_in_a_dots_epilogue(gpu):
    """Hopper's kernels have a quicker one for narrow results."""
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    with Context(DEV=gpu):
        ones = Tensor(np.ones((256, 16), np.float16))
        found = (ones @ ones.T > 0).where(Tensor(x), 0).sigmoid().numpy()
    with np.errstate(all="ignore"):
        wanted = (1 / (1 + np.exp(-x.astype(np.float64)))).astype(np.float16)
    np.testing.assert_allclose(found, wanted, 2.0**-10, 2.0**-24)
    assert np.mean((found != wanted) & ~np.isnan(x)) < 0.001


def test_a_variable_beside_uint64_stays_an_integer():
    x, one = Tensor([2**63 + 2], dtype="uint64"), Variable("one", -1, 1).bind(1)
    assert ((x + one).item(), (x ^ one).item()) == (2**63 + 3, 2**63 + 3)


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_scattering_narrow_integers_stays_inside_the_buffer(gpu, dtype):
    base, values = Tensor([1], gpu, dtype), Tensor([2, 3], gpu, dtype)
    assert base.scatter_reduce(0, Tensor([0, 0], gpu), values, "sum").item() == 6
