"""Elementwise functions that the IR lacks, spelled in its ops.

Each takes float32 or float64. They keep their digits near zero and do not overflow early, and a
slope is given by hand wherever the chain rule over the parts would give NaN or lose precision.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from minigrad.ir import composite
from minigrad.ir.node import Node
from minigrad.ir.ops import Op

Formula = Callable[..., Node]
_LARGE = 1e9  # beyond this, x * x + 1 is x * x even in float64


def with_slope(slope: Formula) -> Callable[[Formula], Formula]:
    """Gives a formula its derivative, which takes the same arguments."""

    def register(formula: Formula) -> Formula:
        @composite.gradient_of(formula.__name__)
        def rule(gradient: Node, output: Node, x: Node, *settings: float) -> list[Node]:
            return [gradient * slope(x, *settings)]

        @functools.wraps(formula)
        def build(x: Node, *settings: float) -> Node:
            return composite.composite(formula.__name__, formula(x, *settings), [x], *settings)

        return build

    return register


def exp(x: Node) -> Node:
    return x.apply(Op.EXP)


def log(x: Node) -> Node:
    return x.apply(Op.LOG)


def sqrt(x: Node) -> Node:
    return x.apply(Op.SQRT)


def _odd(x: Node, positive_half: Node) -> Node:
    return (x < 0).where(-positive_half, positive_half)


@with_slope(lambda x: 1 / (x + 1))
def log1p(x: Node) -> Node:
    # The ratio undoes the rounding of the sum.
    total = x + 1
    return total.equals(1).where(x, log(total) * (x < 1).where(x / (total - 1), 1))


@with_slope(lambda x: 1 / (x * math.log(2)))
def log2(x: Node) -> Node:
    """Exact at powers of two, where a floor or a ceiling often follows."""
    estimate = log(x) * (1 / math.log(2))
    whole = estimate.apply(Op.ROUND)
    return whole.apply(Op.EXP2).equals(x).where(whole, estimate)


@with_slope(lambda x: 1 / (x * math.log(10)))
def log10(x: Node) -> Node:
    """Exact at powers of ten, as `log2` is at those of two."""
    estimate = log(x) * (1 / math.log(10))
    whole = estimate.apply(Op.ROUND)
    return x.like(10).apply(Op.POW, whole).equals(x).where(whole, estimate)


@with_slope(lambda x: -0.5 / (x * sqrt(x)))
def rsqrt(x: Node) -> Node:
    return 1 / sqrt(x)


def _angle(opposite: Node, adjacent: Node) -> Node:
    """Of a right triangle with these sides."""
    ratio = opposite.apply(Op.MIN, adjacent) / opposite.apply(Op.MAX, adjacent)
    guess = ratio / (ratio * ratio * 0.28 + 1)  # within 0.005
    sine, cosine = guess.apply(Op.SIN), guess.apply(Op.COS)
    miss = (ratio * cosine - sine) / (ratio * sine + cosine)  # the tangent of the guess's error
    square = miss * miss
    angle = guess + miss * ((square * (1 / 5) - 1 / 3) * square + 1)
    return (opposite > adjacent).where(math.pi / 2 - angle, angle)


def _other_side(x: Node) -> Node:
    return sqrt((1 - x) * (x + 1))


@with_slope(lambda x: 1 / _other_side(x))
def asin(x: Node) -> Node:
    return _odd(x, _angle(x.apply(Op.ABS), _other_side(x)))


@with_slope(lambda x: -1 / _other_side(x))
def acos(x: Node) -> Node:
    angle = _angle(_other_side(x), x.apply(Op.ABS))
    return (x < 0).where(math.pi - angle, angle)


@with_slope(lambda x: 1 / (x * x + 1))
def atan(x: Node) -> Node:
    return _odd(x, _angle(x.apply(Op.ABS), x.like(1)))


@with_slope(lambda x: sinh(x))
def cosh(x: Node) -> Node:
    root = exp(x.apply(Op.ABS) * 0.5)
    return root * (root * 0.5) + 0.5 / (root * root)


@with_slope(cosh)
def sinh(x: Node) -> Node:
    return x.apply(Op.TANH) * cosh(x)


@with_slope(lambda x: 1 / sqrt(x * x + 1))
def asinh(x: Node) -> Node:
    size, square = x.apply(Op.ABS), x * x
    near = log1p(size + square / (sqrt(square + 1) + 1))
    return _odd(x, (size > _LARGE).where(log(size) + math.log(2), near))


@with_slope(lambda x: 1 / sqrt((x - 1) * (x + 1)))
def acosh(x: Node) -> Node:
    near = log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))
    return (x > _LARGE).where(log(x) + math.log(2), near)


@with_slope(lambda x: 1 / ((1 - x) * (x + 1)))
def atanh(x: Node) -> Node:
    return (log1p(x) - log1p(-x)) * 0.5


@with_slope(composite.sigmoid)
def softplus(x: Node) -> Node:
    return x.apply(Op.MAX, 0) + log1p(exp(-x.apply(Op.ABS)))


@with_slope(
    lambda x, depth, rate: (x > 0).where(1, exp(x.apply(Op.MIN, 0) * rate) * (depth * rate))
)
def elu(x: Node, depth: float, rate: float) -> Node:
    """`x`, or below zero `depth * (exp(rate * x) - 1)`."""
    return (x > 0).where(x, (x * (rate / 2)).apply(Op.TANH) * (exp(x * rate) + 1) * depth)


_GELU_LINEAR = math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715


def _gelu_gate(x: Node) -> Node:
    return (x * (x * x * _GELU_CUBIC + _GELU_LINEAR)).apply(Op.TANH) * 0.5 + 0.5


def _gelu_slope(x: Node) -> Node:
    gate = _gelu_gate(x)
    # The gate is flat long before the limit, which keeps infinity from meeting zero.
    steepness = (x * x).apply(Op.MIN, 1e4) * (6 * _GELU_CUBIC) + 2 * _GELU_LINEAR
    return gate + gate * (1 - gate) * x * steepness


@with_slope(_gelu_slope)
def tanh_gelu(x: Node) -> Node:
    return x * _gelu_gate(x)
