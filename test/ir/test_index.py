"""The index algebra against Python's integers."""

import itertools
import math
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minigrad.ir import scalar
from minigrad.ir.index import alignment, flatten, number, stride_of, unflatten, variable
from minigrad.ir.ops import Op

SIZES = {"x": 4, "y": 6, "z": 7}
POINTS = [dict(zip(SIZES, p, strict=True)) for p in itertools.product(*map(range, SIZES.values()))]
FACTORS = st.sampled_from([1, 2, 3, 4, 6, 7, 8, 12, 24, 28, 42, 2**31])
TREES = st.recursive(
    st.sampled_from(list(SIZES)) | st.integers(-30, 30),
    lambda trees: (
        st.tuples(st.sampled_from([operator.add, operator.add, operator.sub]), trees, trees)
        | st.tuples(
            st.sampled_from([operator.mul, operator.floordiv, operator.mod]), trees, FACTORS
        )
    ),
    max_leaves=10,
)
quick = settings(max_examples=300, deadline=None, derandomize=True, database=None)


def built(tree, names, constant):
    if not isinstance(tree, tuple):
        return names[tree] if isinstance(tree, str) else constant(tree)
    operation, left, right = tree
    if operation in (operator.add, operator.sub):
        right = built(right, names, constant)
    return operation(built(left, names, constant), right)


def symbolic(tree):
    return built(tree, {name: variable(name, size) for name, size in SIZES.items()}, number)


def value(expr, point):
    """As a kernel computes it, in which a quotient is only right for a dividend from zero up."""
    operands = [value(source, point) for source in expr.sources]
    if expr.op is Op.LINEAR:
        result = sum(map(operator.mul, operands, expr.arg[0])) + expr.arg[1]
    elif expr.op is Op.DIGIT:
        assert operands[0] >= 0
        result = operands[0] // expr.arg[0] % (expr.arg[1] or operands[0] + 1)
    elif expr.op in (Op.LT, Op.AND, Op.CAST):
        result = {Op.LT: operator.lt, Op.AND: operator.and_, Op.CAST: int}[expr.op](*operands)
    else:
        result = point[expr.arg] if expr.op is Op.VARIABLE else expr.arg
    assert expr.low <= result <= expr.high
    assert abs(result) >= 2**63 or expr.dtype.min <= result <= expr.dtype.max
    return result


@quick
@given(TREES)
def test_arithmetic_bounds_alignment_and_strides(tree):
    index = symbolic(tree)
    step, stride = alignment(index), stride_of(index, variable("y", SIZES["y"]))
    for point in POINTS:
        wanted = built(tree, point, int)
        assert value(index, point) == wanted
        assert wanted % step == 0 if step else wanted == 0
        assert stride is None or wanted - built(tree, {**point, "y": 0}, int) == stride * point["y"]


@quick
@given(TREES, st.integers(1, 50))
def test_range_checks(tree, size):
    if scalar.is_index(index := symbolic(tree)):
        inside = scalar.in_range(index, size)
        outside = scalar.apply(Op.NOT, scalar.negative(index))
        for point in POINTS:
            wanted = built(tree, point, int)
            assert (value(inside, point), value(outside, point)) == (
                0 <= wanted < size,
                wanted >= 0,
            )


@quick
@given(st.lists(st.integers(1, 9), max_size=5))
def test_splitting_and_joining_cancel(shape):
    index = variable("x", math.prod(shape))
    assert flatten(unflatten(index, shape), shape) is index
    axes = tuple(variable(f"axis{axis}", size) for axis, size in enumerate(shape))
    assert unflatten(flatten(axes, shape), shape) == axes


@pytest.mark.parametrize("parts", [2, 7, 14, 32])
def test_they_cancel_for_an_index_that_is_itself_a_sum(parts):
    shape = 64, 56, 56
    length = math.prod(shape) // parts
    index = variable("part", parts) * length + variable("k", length)
    assert flatten(unflatten(index, shape), shape) is index
