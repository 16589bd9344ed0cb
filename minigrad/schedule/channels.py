"""Keeps the work around a GPU's convolutions with its channels last in memory.

A convolution marks its result CHANNELS_LAST and permutes it into the user's order. Each operation
that follows is done before that permutation instead of after, until it meets the opposite one at
the next convolution and the two cancel. What cannot be followed just reads the permuted view.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from minigrad.ir.node import Node, Shape, inverse, toposort
from minigrad.ir.ops import ELEMENTWISE, VIEWS, Op
from minigrad.ir.simplify import in_order, rebuild, rewrite, without_reshapes
from minigrad.schedule.columns import ColumnSums
from minigrad.schedule.target import Target

Axes = list[int]


def _order(node: Node, channels: Axes) -> Axes:
    return [axis for axis in range(len(node.shape)) if axis not in channels] + channels


def _permuted(x: Node, order: Sequence[int]) -> Node:
    """With the permutation as far in as it goes for nothing."""
    if x.op is Op.PERMUTE:
        return x.sources[0].permute([x.arg[axis] for axis in order])
    if x.op is Op.EXPAND:
        return _permuted(x.sources[0], order).expand([x.shape[axis] for axis in order])
    return x.permute(order)


def _regrouped(old: Shape, channels: Axes, new: Shape) -> Axes:
    """Where a reshape puts the channels, unless it mixes them with something else."""
    before, size = math.prod(old[: channels[0]]), math.prod(old[axis] for axis in channels)
    found = [i for i, n in enumerate(new) if n > 1 and before <= math.prod(new[:i]) < before * size]
    apart = math.prod(old[: channels[-1] + 1]) != before * size
    whole = found and math.prod(new[: found[0]]) == before
    return found if whole and not apart and math.prod(new[i] for i in found) == size else []


def _counted_axis(index: Node) -> int | None:
    """The axis along which `index` is 0, 1, 2 and so on, if it is no more than that."""
    small = index.sources[0] if index.op is Op.EXPAND else index
    counts = without_reshapes(small).op is Op.IOTA and small.size in small.shape
    return small.shape.index(small.size) if counts and small.size > 1 else None


def _for_a_dot(x: Node) -> Node:
    """A copy, unless it is already in memory in this order, or will be."""
    while without_reshapes(x).op is Op.CHANNELS_LAST:
        x = without_reshapes(x).sources[0].reshape(x.shape)
    return x.mark(Op.CONTIGUOUS) if without_reshapes(x).op in VIEWS else x


class _Follower:
    def __init__(self, order: Sequence[Node], target_of: Callable[[str], Target]) -> None:
        self.rebuilt: dict[Node, Node] = {}
        # The axes of an original that are stored innermost: several, once split into groups.
        self.channels: dict[Node, Axes] = {}
        self.sums = ColumnSums(order, target_of)

    def channels_of(self, node: Node) -> Axes:
        """Which axes of `node` its sources' channels become, if it can follow them."""
        op, sources = node.op, node.sources
        if op in ELEMENTWISE:
            return next((self.channels[each] for each in sources if each in self.channels), [])
        if op is Op.SCATTER and sources[0].op is Op.CONSTANT:  # as in a gather's gradient
            own, counted = self.channels.get(sources[1], []), [*map(_counted_axis, sources[2:])]
            return sorted(map(counted.index, own)) if set(own).issubset(counted) else []
        if not sources or not (own := self.channels.get(sources[0], [])):
            return []
        if op is Op.PERMUTE:
            return sorted(map(node.arg.index, own))
        if op is Op.RESHAPE:
            return _regrouped(sources[0].shape, own, node.shape)
        if op is Op.GATHER:
            found = [axis for each in own if (axis := _counted_axis(sources[1 + each])) is not None]
            return sorted(found) if len(set(found)) == len(own) else []
        return own if op in VIEWS or op in (Op.CONTIGUOUS, Op.REDUCE) else []

    def in_stored_order(self, node: Node, sources: list[Node], channels: Axes) -> Node:
        op, arg, order = node.op, node.arg, _order(node, channels)
        shape = tuple(node.shape[axis] for axis in order)
        if op in ELEMENTWISE:
            return Node(op, node.dtype, shape, tuple(_permuted(each, order) for each in sources))
        followed = node.sources[op is Op.SCATTER]
        own = _order(followed, self.channels[followed])
        if op is Op.SCATTER:
            spread = [sources[1], *(sources[2 + axis] for axis in order)]
            spread = [_permuted(each, own) for each in spread]
            return Node(op, node.dtype, shape, (sources[0].permute(order), *spread), arg)
        x = _permuted(sources[0], own)
        if op is Op.GATHER:
            return x.gather([_permuted(sources[1 + axis], order) for axis in own])
        if op is Op.PERMUTE:
            return _permuted(x, [own.index(arg[axis]) for axis in order])
        if op is Op.REDUCE:
            return self.sums.reduce(node, x, sorted(map(own.index, arg[1])), len(channels))
        if op is Op.WINDOW:
            x = x.window(own.index(arg[0]), node.shape[-1], *arg[1:])
            return x.permute([[*own, len(own)].index(axis) for axis in order])
        if op in (Op.SLICE, Op.PAD):
            arg = tuple(arg[axis] for axis in order)
        elif op is Op.EXTENT:
            arg = arg._replace(axis=own.index(arg.axis))
        return Node(op, node.dtype, shape, (x, *sources[1:]), arg)

    def unfollowed(self, node: Node, sources: list[Node]) -> Node:
        if node.op is Op.REDUCE and node.sources[0] in self.sums.windows:
            if self.sums.target_of(node.device).kind == "cuda":
                return self.sums.reduce(node, sources[0], node.arg[1], 1)
        if node.op is Op.RESHAPE and without_reshapes(sources[0]).op is Op.PERMUTE:
            # A kernel that transposes and does nothing else uses whole cache lines both ways.
            if node.sources[0] in self.channels and node.sources[0] not in self.sums.windows:
                return node.replace(sources[0].mark(Op.CONTIGUOUS))
        return node.replace(*sources)

    def rebuild(self, node: Node) -> Node:
        sources = [self.rebuilt[source] for source in node.sources]
        if node.op is Op.CHANNELS_LAST:
            self.channels[node] = [len(node.shape) - 1]
            return _for_a_dot(sources[0]) if node.arg else node.replace(*sources)
        if not (channels := self.channels_of(node)):
            return self.unfollowed(node, sources)
        order = _order(node, channels)
        # Once the order makes no difference it is forgotten, so that it does not spread for ever.
        if (long := [axis for axis in order if node.shape[axis] > 1]) != sorted(long):
            self.channels[node] = channels
        stored, back = self.in_stored_order(node, sources, channels), inverse(order)
        return _permuted(stored, back) if stored.op is Op.PERMUTE else stored.permute(back)


def follow_channels(roots: Sequence[Node], target_of: Callable[[str], Target]) -> Sequence[Node]:
    def concerned(node: Node) -> bool:
        pools = node.op is Op.WINDOW and target_of(node.device).kind == "cuda"
        return pools or node.op is Op.CHANNELS_LAST

    if not any(map(concerned, toposort(roots))):
        return roots
    roots = rewrite(roots)
    follower = _Follower(in_order(roots), target_of)

    def build(node: Node) -> Node:
        result = follower.rebuild(node)
        if node.op is Op.CONTIGUOUS and node in follower.channels:  # so it is stored only once
            follower.rebuilt[node.sources[0]] = result
        return result

    return rebuild(roots, build, follower.rebuilt)
