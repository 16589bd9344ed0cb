"""Gives an ATTENTION the form that a device's skeleton takes, or else turns it into plain ops."""

from __future__ import annotations

import math
import operator

from minigrad.dtype import dtypes
from minigrad.helpers import ceil_div
from minigrad.ir import attention
from minigrad.ir.node import Node, constant, inverse, positions, resized
from minigrad.ir.ops import Op
from minigrad.ir.simplify import without_reshapes
from minigrad.schedule.dots import fold, slices
from minigrad.schedule.stages import FEW_QUERIES
from minigrad.schedule.target import Target

_WIDEST_HEAD = {"cuda": 256, "cpu": 1024}  # in 16-bit elements
_MOST_KEY_SPLITS, _KEYS_DEALT = 16, 128


def laid_out(node: Node, order: list[int], target: Target) -> Node:
    """The same result, stored with its axes in that order."""
    if order[-1] != len(order) - 1:  # kernels write whole rows
        order = sorted(order)
    shape = tuple(node.shape[axis] for axis in order)
    arg = node.arg._replace(order=tuple(order))
    if arg.part == "query" and _has_one_backward_kernel(node, target):
        zeros = constant(0.0, dtypes.float32, node.device).expand(shape)
        result = Node(Op.ATTENTION, zeros.dtype, shape, (*node.sources, zeros), arg)
        return result.cast(node.dtype).permute(inverse(order))
    return Node(Op.ATTENTION, node.dtype, shape, node.sources, arg).permute(inverse(order))


def _has_one_backward_kernel(node: Node, target: Target) -> bool:
    """That saves two of seven products, but adds to the queries' gradient in memory."""
    query, key, value = node.sources[:3]
    in_packs = all(each.shape[-1] % 8 == 0 for each in (query, value))
    if target.capability != 90 or not (query.dtype.is_half and in_packs):
        return False
    return target.choose("backward kernels", [1, 2], 1 if key.shape[-2] > 128 else 2) == 1


def attention_form(node: Node, target: Target) -> Node | None:
    """None if it suits the device as it is."""
    query, key, value = node.sources[:3]
    widest = max(query.shape[-1], value.shape[-1]) * query.dtype.itemsize // 2
    if query.dtype is dtypes.float64 or widest > _WIDEST_HEAD.get(target.kind, -1):
        return attention.plain(node)
    if target.kind == "cpu":
        return None
    if node.arg.part != "output" or node.arg.order or query.shape[-2] > FEW_QUERIES:
        return None
    return _grouped_heads(node) or _split_keys(node, target)


def _grouped_heads(node: Node) -> Node | None:
    """Heads that share keys, with few queries, become one head that reads the keys once."""
    query, *repeated = node.sources[:3]
    shared = []
    for each in repeated:
        inner = without_reshapes(each)
        if inner.op is not Op.EXPAND or len(inner.shape) < 3 or inner.shape[-2:] != each.shape[-2:]:
            return None
        if inner.sources[0].shape[-3] == inner.shape[-3]:
            return None
        one = inner.sources[0].expand(resized(inner.shape, -3, 1))
        shared.append(one.reshape(inner.shape[:-3] + inner.shape[-2:]))
    if shared[0].shape[:-2] != shared[1].shape[:-2]:
        return None
    *batch, heads = without_reshapes(repeated[0]).shape[:-2]
    rows = (*batch, heads * query.shape[-2])
    if query.shape[-2] > 1 and rows[-1] > FEW_QUERIES:
        return None
    query, *holes = (each.reshape((*rows, each.shape[-1])) for each in (query, *node.sources[3:]))
    shape = (*rows, node.shape[-1])
    return Node(Op.ATTENTION, node.dtype, shape, (query, *shared, *holes), node.arg).reshape(
        node.shape
    )


def _split_keys(node: Node, target: Target) -> Node | None:
    """Few queries make few blocks, so each block takes a part of the keys.

    They are dealt out in short runs, so that the parts are even however full a cache is.
    """
    query, key, value = node.sources[:3]
    (*batch, queries, _), keys = query.shape, key.shape[-2]
    wanted = min(2 * target.processors // math.prod(batch), keys // (2 * _KEYS_DEALT))
    options = range(1, min(_MOST_KEY_SPLITS, ceil_div(keys, _KEYS_DEALT) or 1) + 1)
    splits = target.choose("split keys", list(options), min(max(wanted, 1), options[-1]))
    if splits == 1:
        return None
    rank = len(batch)
    query, key, value, allowed, *holes = (
        each.reshape((*batch, 1, *each.shape[-2:])).expand((*batch, splits, *each.shape[-2:]))
        for each in node.sources
    )
    place, part = (positions(allowed.shape, axis, node.device) for axis in (-1, rank))
    own = (place / _KEYS_DEALT).apply(Op.MOD, splits).equals(part)
    sources = (query, key, value, allowed & own, *holes)
    arg = node.arg._replace(empty="zero", order=tuple(range(rank + 3)))
    shape = (*batch, splits, queries)
    parts = Node(Op.ATTENTION, dtypes.float32, (*shape, value.shape[-1]), sources, arg)
    # Each element works out its row's weights, which costs less than a launch for them.
    statistics = (each.expand(parts.shape) for each in attention.statistics(sources, arg))
    largest, log2_sums = (slices(each, rank) for each in statistics)
    overall = fold(Op.MAX, largest)
    weights = [
        ((each - overall) * math.log2(math.e) + log2_sum).apply(Op.EXP2)
        for each, log2_sum in zip(largest, log2_sums, strict=True)
    ]
    total = fold(Op.ADD, weights)
    result = fold(Op.ADD, list(map(operator.mul, weights, slices(parts, rank)))) / total
    result = result if node.arg.empty == "zero" else (total < 0.5).where(math.nan, result)
    return result.cast(node.dtype).reshape(node.shape)
