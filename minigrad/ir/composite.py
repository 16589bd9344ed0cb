"""Functions made of plain ops whose gradients are better written by hand.

The chain rule over their parts would overflow, or cost more reductions. A rule simply rebuilds what
it needs of the forward pass: the scheduler merges equal work.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from minigrad.ir.node import Node
from minigrad.ir.ops import Op

Rule = Callable[..., Sequence[Node | None]]
GRADIENTS: dict[str, Rule] = {}


def composite(name: str, result: Node, inputs: Sequence[Node], *settings: Any) -> Node:
    """`result`, differentiated by `GRADIENTS[name](gradient, output, *inputs, *settings)`."""
    return Node(Op.COMPOSITE, result.dtype, result.shape, (result, *inputs), (name, *settings))


def gradient_of(name: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        GRADIENTS[name] = rule
        return rule

    return register


def _shifted(x: Node, axes: tuple[int, ...]) -> Node:
    return x.widen() - x.widen().reduce(Op.MAX, axes)


def softmax(x: Node, axes: tuple[int, ...]) -> Node:
    weights = _shifted(x, axes).apply(Op.EXP)
    return composite("softmax", (weights * (1 / weights.sum(*axes))).cast(x.dtype), [x], axes)


@gradient_of("softmax")
def _softmax(gradient: Node, output: Node, x: Node, axes: tuple[int, ...]) -> list[Node]:
    gradient, output = gradient.widen(), output.widen()
    return [(output * (gradient - (gradient * output).sum(*axes))).cast(x.dtype)]


def _log_softmax_wide(x: Node, axes: tuple[int, ...]) -> Node:
    shifted = _shifted(x, axes)
    return shifted - shifted.apply(Op.EXP).sum(*axes).apply(Op.LOG)


def log_softmax(x: Node, axes: tuple[int, ...]) -> Node:
    return composite("log_softmax", _log_softmax_wide(x, axes).cast(x.dtype), [x], axes)


@gradient_of("log_softmax")
def _log_softmax(gradient: Node, output: Node, x: Node, axes: tuple[int, ...]) -> list[Node]:
    weights, gradient = _log_softmax_wide(x, axes).apply(Op.EXP), gradient.widen()
    return [(gradient - weights * gradient.sum(*axes)).cast(x.dtype)]


def _mean(x: Node, axes: tuple[int, ...]) -> Node:
    return x.sum(*axes) / math.prod(x.shape[axis] for axis in axes)


def _normalized(x: Node, axes: tuple[int, ...], eps: float, center: bool) -> tuple[Node, Node]:
    centered = x.widen() - _mean(x.widen(), axes) if center else x.widen()
    scale = 1 / (_mean(centered * centered, axes) + eps).apply(Op.SQRT)
    return centered * scale, scale


def normalize(x: Node, axes: tuple[int, ...], eps: float, center: bool) -> Node:
    """Layer norm, or without `center` RMS norm. Half inputs give float32, for a later scaling."""
    return composite("normalize", _normalized(x, axes, eps, center)[0], [x], axes, eps, center)


@gradient_of("normalize")
def _normalize(
    gradient: Node, output: Node, x: Node, axes: tuple[int, ...], eps: float, center: bool
) -> list[Node]:
    normal, scale = _normalized(x, axes, eps, center)
    result = gradient - normal * _mean(gradient * normal, axes)
    if center:
        result = result - _mean(gradient, axes)
    return [(result * scale).cast(x.dtype)]


def _logistic(x: Node) -> Node:
    return 1 / ((-x).apply(Op.EXP) + 1)


def sigmoid(x: Node) -> Node:
    return composite("sigmoid", _logistic(x.widen()).cast(x.dtype), [x])


@gradient_of("sigmoid")
def _sigmoid(gradient: Node, output: Node, x: Node) -> list[Node]:
    value = _logistic(x.widen())
    return [(gradient.widen() * value * (1 - value)).cast(x.dtype)]


# A minimax fit to log2 of the normal distribution's tail beyond t, highest power first. It keeps
# falling for large t, and GELU's error stays under a fifth of a float16 rounding step.
_TAIL = (-0.000328241325, 0.00591996747, -0.0486401753, -0.463358323, -1.1497588, -1.0)


def _normal_distribution(x: Node) -> Node:
    """The probability that a standard normal variable is below `x`, in at least float32."""
    wide = x.widen()
    if not x.dtype.is_narrow:
        return (wide * math.sqrt(0.5)).apply(Op.ERF) * 0.5 + 0.5
    # A float32 erf would double the cost of a dot's epilogue, for digits that are rounded away.
    distance = wide.apply(Op.ABS)
    exponent = distance * _TAIL[0] + _TAIL[1]
    for coefficient in _TAIL[2:]:
        exponent = exponent * distance + coefficient
    tail = exponent.apply(Op.EXP2)
    return (wide < 0).where(tail, 1 - tail)


def gelu(x: Node) -> Node:
    """The erf form."""
    return composite("gelu", (x.widen() * _normal_distribution(x)).cast(x.dtype), [x])


@gradient_of("gelu")
def _gelu(gradient: Node, output: Node, x: Node) -> list[Node]:
    wide = x.widen()
    exponent = wide * wide * (-0.5 * math.log2(math.e)) - math.log2(math.sqrt(2 * math.pi))
    slope = wide * exponent.apply(Op.EXP2) + _normal_distribution(x)
    return [(gradient.widen() * slope).cast(x.dtype)]


def _dropped(x: Node, keep: Node, scale: float) -> Node:
    return keep.where(x.widen() * scale, 0).cast(x.dtype)


def dropout(x: Node, keep: Node, scale: float) -> Node:
    return composite("dropout", _dropped(x, keep, scale), [x, keep], scale)


@gradient_of("dropout")
def _dropout(gradient: Node, output: Node, x: Node, keep: Node, scale: float) -> list[Node | None]:
    return [_dropped(gradient, keep, scale), None]
