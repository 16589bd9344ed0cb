"""Attention as one node: how it is built, recognised, differentiated and spelled in plain ops.

Its sources are query [..., S, D], key [..., T, D] and value [..., T, E], then three lazy
[..., S, T] nodes that kernels compute in place: `allowed`, a `bias` to add to the scaled scores,
and the weights that dropout `keep`s. A gradient also has the output's gradient, each row's two
statistics, and each row's sum of output times gradient. The scheduler may give the queries'
gradient one more: zeros, for the kernel of the keys' gradient to add it to.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from minigrad.dtype import dtypes
from minigrad.ir.node import Node, accumulator, broadcast_shape, constant, toposort, under_views
from minigrad.ir.ops import Attention, Extent, Op
from minigrad.ir.shape import is_one, same_shape

# A row's log-sum-exp, in two parts: added up, a mask of -1e30 on every key would swallow the sum.
STATISTICS = ("largest", "log2_sum")
EMPTY_SUM = 2.0**-100  # stands for the sum of a row with no key allowed; any other's is at least 1
BASE = 10  # the place of those zeros


def kernel_of(node: Node) -> str:
    """Parts for which this is the same, "output", "query" or "key", are computed together."""
    if node.arg.part == "value" or node.sources[BASE:]:
        return "key"
    return "output" if node.arg.part in STATISTICS else node.arg.part


def is_gathered(operand: Node) -> bool:
    """Whether keys or values are found through an index, as in a cache of pages."""
    return under_views(operand)[1].op is Op.GATHER


def attention(
    query: Node,
    key: Node,
    value: Node,
    scale: float,
    allowed: Node | None = None,
    bias: Node | None = None,
    keep: Node | None = None,
    keep_scale: float = 1.0,
    empty: str = "zero",
    squeeze: float = 0.0,
) -> Node:
    wide, device = accumulator(query.dtype), query.device
    everything = constant(True, dtypes.bool, device)
    bias = constant(0, wide, device) if bias is None else bias.cast(wide)
    holes = (allowed or everything, bias, keep or everything)
    batch = broadcast_shape(*(node.shape[:-2] for node in (query, key, value, *holes)))
    scores = (*batch, query.shape[-2], key.shape[-2])
    sources = (
        *(node.expand(batch + node.shape[-2:]) for node in (query, key, value)),
        *(node.expand(scores) for node in holes),
    )
    arg = Attention("output", scale, keep_scale, empty, squeeze)
    return Node(Op.ATTENTION, query.dtype, (*scores[:-1], value.shape[-1]), sources, arg)


def statistics(sources: tuple[Node, ...], arg: Attention) -> list[Node]:
    bias = sources[4]
    shape = (*bias.shape[:-1], 1)
    parts = (arg._replace(part=part) for part in STATISTICS)
    return [Node(Op.ATTENTION, bias.dtype, shape, sources, part) for part in parts]


def gradients(node: Node, gradient: Node) -> list[Node | None]:
    wide, inputs = accumulator(node.dtype), node.sources
    row_sum = (node.cast(wide) * gradient.cast(wide)).sum(-1)
    sources = (*inputs, gradient, *statistics(inputs, node.arg), row_sum)
    parts = [
        Node(Op.ATTENTION, source.dtype, source.shape, sources, node.arg._replace(part=part))
        for source, part in zip(inputs, ("query", "key", "value"), strict=False)
    ]
    if is_one(inputs[1].shape[-2]):  # the scores have no effect, which a rounded output would hide
        zeros = [constant(0, each.dtype, node.device).expand(each.shape) for each in inputs]
        return [*zeros[:2], parts[2], None, zeros[4], None]
    # The bias's gradient is as large as the scores, so a fused kernel would save nothing.
    return [*parts, None, _plain_backward(sources, node.arg)[1], None]


def _products(sources: tuple[Node, ...], arg: Attention) -> Node:
    products = sources[0].matmul(sources[1].swap(), sources[4].dtype)
    return (products * arg.squeeze).apply(Op.TANH) if arg.squeeze else products


def _scores(sources: tuple[Node, ...], arg: Attention) -> Node:
    return sources[3].where(_products(sources, arg) * arg.scale + sources[4], -math.inf)


def _plain_backward(sources: tuple[Node, ...], arg: Attention) -> tuple[Node, Node]:
    """The weights after dropout, and the gradient of the scores."""
    _, _, value, allowed, bias, keep, gradient, largest, log2_sum, row_sum = sources[:BASE]
    weights = ((_scores(sources, arg) - largest) * math.log2(math.e) - log2_sum).apply(Op.EXP2)
    spread = keep.where(gradient.matmul(value.swap(), bias.dtype) * arg.keep_scale, 0)
    return keep.where(weights * arg.keep_scale, 0), allowed.where(weights * (spread - row_sum), 0)


def plain(node: Node) -> Node:
    """The same value without ATTENTION, for devices and shapes that have no fused kernel."""
    result = _plain(node).cast(node.dtype)
    return result.permute(node.arg.order) if node.arg.order else result


def _rows_in_use(x: Node) -> Node | None:
    """The run-time length after which the rows of `x` are zeros."""
    axis = len(x.shape) - 2
    while x.op in (Op.PERMUTE, Op.EXTENT):
        if x.op is Op.PERMUTE:
            axis = x.arg[axis]
        elif x.arg == Extent(axis, zeros=True):
            return x.sources[1]
        x = x.sources[0]
    return None


def _for_queries(x: Node, node: Node) -> Node:
    """`x` has a row for each query. One that is zeros, with a gradient of zeros, adds nothing."""
    rows = _rows_in_use(node.sources[0])
    if rows is None or rows is not _rows_in_use(node.sources[6]):
        return x
    return Node(Op.EXTENT, x.dtype, x.shape, (x, rows), Extent(len(x.shape) - 2, zeros=True))


def _plain(node: Node) -> Node:
    arg, (query, key, value, allowed, bias, keep) = node.arg, node.sources[:6]
    if arg.part == "output" or arg.part in STATISTICS:
        scores = _scores(node.sources, arg)
        largest = scores.reduce(Op.MAX, [-1]).apply(Op.MAX, float(np.finfo(bias.dtype.numpy).min))
        weights = (scores - largest).apply(Op.EXP)
        total = weights.sum(-1)
        floored = total.apply(Op.MAX, EMPTY_SUM)
        if arg.part in STATISTICS:
            return largest if arg.part == "largest" else floored.apply(Op.LOG) * math.log2(math.e)
        weights = weights * (arg.keep_scale / (floored if arg.empty == "zero" else total))
        if is_gathered(value) or any(each.op is Op.VARIABLE for each in toposort([allowed])):
            # What lies past a position given at run time may be stale, and 0 times NaN is NaN.
            value = allowed.reduce(Op.MAX, [-2]).swap().where(value, 0)
        return keep.where(weights, 0).cast(value.dtype).matmul(value, node.dtype)
    weights, scores = _plain_backward(node.sources, arg)
    if arg.part == "value":
        return _for_queries(weights.cast(value.dtype), node).swap().matmul(node.sources[6])
    if arg.squeeze:
        capped = allowed.where(_products(node.sources, arg), 0)
        scores = scores * (capped * capped - 1) * -arg.squeeze
    scores = _for_queries((scores * arg.scale).cast(query.dtype), node)
    return scores.matmul(key, node.dtype) if arg.part == "query" else scores.swap().matmul(query)


class _Trail(NamedTuple):
    """What lies between a softmax and `node`, on the way down to a product of queries and keys."""

    node: Node
    passed: tuple[int, ...]
    scale: float = 1.0
    biases: tuple[tuple[Node, float], ...] = ()
    conditions: tuple[tuple[Node, bool], ...] = ()
    squeeze: float = 0.0  # the scale below a tanh, once one has been passed

    def scaled(self, inner: Node, factor: float) -> _Trail:
        if self.squeeze:
            return self._replace(node=inner, squeeze=self.squeeze * factor)
        return self._replace(node=inner, scale=self.scale * factor)


_LONGEST_TRAIL = 20


def _number(node: Node) -> float | None:
    """The constant that `node` is, unless its gradient is wanted."""
    while node.dtype.is_float and not node.tracked:
        if node.op not in (Op.EXPAND, Op.RESHAPE, Op.IDENTITY, Op.CAST):
            return node.arg if node.op is Op.CONSTANT else None
        node = node.sources[0]
    return None


def _steps(trail: _Trail) -> list[_Trail]:
    node = trail.node
    if node.buffer is not None or not node.dtype.is_float or len(trail.passed) > _LONGEST_TRAIL:
        return []
    trail = trail._replace(passed=(*trail.passed, node.serial))
    if node.op in (Op.CAST, Op.IDENTITY):
        return [trail._replace(node=node.sources[0])]
    if node.op is Op.TANH and not trail.squeeze:
        return [trail._replace(node=node.sources[0], squeeze=1.0)]
    if node.op not in (Op.MUL, Op.DIV) + (Op.ADD, Op.SUB, Op.WHERE) * (not trail.squeeze):
        return []
    left, right = node.sources[-2:]
    steps = []
    for inner, other in ((left, right), (right, left)):
        number, first = _number(other), inner is left
        if node.op is Op.WHERE and number == -math.inf:
            conditions = (*trail.conditions, (node.sources[0], first))
            steps.append(trail._replace(node=inner, conditions=conditions))
        elif node.op is Op.ADD or (node.op is Op.SUB and first):
            factor = trail.scale if node.op is Op.ADD else -trail.scale
            steps.append(trail._replace(node=inner, biases=(*trail.biases, (other, factor))))
        elif number is not None and 0 < number < math.inf:
            if node.op is Op.MUL:
                steps.append(trail.scaled(inner, number))
            elif node.op is Op.DIV and first:
                steps.append(trail.scaled(inner, 1 / number))
    return steps


def _matmul_operands(node: Node) -> tuple[Node, Node] | None:
    if node.op is not Op.RESHAPE:
        return None
    dot = node.sources[0]
    dot = dot.sources[1] if dot.op is Op.SHORTCUT else dot  # as written, with keys from a stack
    if dot.op is not Op.DOT:
        return None
    left, right = dot.sources
    if dot.arg != (len(node.shape) - 1,) or not same_shape(
        dot.shape[:-2] + dot.shape[-1:], node.shape
    ):
        return None
    if len(node.shape) < 2 or not (is_one(left.shape[-1]) and is_one(right.shape[-3])):
        return None
    return left.reshape(left.shape[:-1]), right.reshape(right.shape[:-3] + right.shape[-2:]).swap()


def recognise(weights: Node, value: Node, product: Node) -> Node:
    """`product`, which is `weights` times `value`, as attention if that is what it spells."""
    passed: list[int] = []
    keep, keep_scale = None, 1.0
    while weights.buffer is None and weights.dtype.is_float:
        passed.append(weights.serial)
        name = weights.arg[0] if weights.op is Op.COMPOSITE else None
        if weights.op in (Op.CAST, Op.IDENTITY):
            weights = weights.sources[0]
        elif name == "dropout" and keep is None:
            keep, keep_scale, weights = weights.sources[2], weights.arg[1], weights.sources[1]
        elif name == "softmax" and weights.arg[1] == (len(weights.shape) - 1,):
            trails = [_Trail(weights.sources[1], tuple(passed))]
            while trails:
                trail = trails.pop()
                operands = _matmul_operands(trail.node)
                if operands and operands[0].dtype is value.dtype is product.dtype:
                    fused = _fuse(trail, *operands, value, keep, keep_scale)
                    bypassed = (*trail.passed, trail.node.serial)
                    return Node(Op.SHORTCUT, fused.dtype, fused.shape, (fused, product), bypassed)
                trails += reversed(_steps(trail))
            break
        else:
            break
    return product


def _fuse(
    trail: _Trail, query: Node, key: Node, value: Node, keep: Node | None, keep_scale: float
) -> Node:
    allowed = bias = None
    for condition, wanted in trail.conditions:
        condition = condition if wanted else ~condition
        allowed = condition if allowed is None else allowed & condition
    for term, factor in trail.biases:
        term = term.cast(accumulator(query.dtype)) * factor
        bias = term if bias is None else bias + term
    holes = allowed, bias, keep, keep_scale
    return attention(query, key, value, trail.scale, *holes, "nan", trail.squeeze)
