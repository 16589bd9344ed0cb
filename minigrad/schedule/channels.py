"""Keeps the work around a GPU's convolutions with its channels last in memory.

A convolution marks its result CHANNELS_LAST and permutes it into the user's order. Each operation
that follows is done before that permutation instead of after, until it meets the opposite one at
the next convolution and the two cancel. What cannot be followed just reads the permuted view.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from minigrad.ir.node import Node, inverse, toposort
from minigrad.ir.ops import ELEMENTWISE, VIEWS, Op
from minigrad.ir.simplify import in_order, rewrite, without_reshapes
from minigrad.schedule.columns import ColumnSums
from minigrad.schedule.target import Target


def _order(rank: int, channels: int) -> list[int]:
    return [*range(channels), *range(channels + 1, rank), channels]


def _permuted(x: Node, order: Sequence[int]) -> Node:
    """With the permutation as far in as it goes for nothing."""
    if x.op is Op.PERMUTE:
        return x.sources[0].permute([x.arg[axis] for axis in order])
    if x.op is Op.EXPAND:
        return _permuted(x.sources[0], order).expand([x.shape[axis] for axis in order])
    return x.permute(order)


def _surviving_axis(old: Sequence[int], axis: int, new: Sequence[int]) -> int | None:
    """Where a reshape puts an axis, if it neither splits nor merges it."""
    wanted = math.prod(old[:axis]), old[axis]
    return next((i for i, n in enumerate(new) if (math.prod(new[:i]), n) == wanted), None)


def _counted_axis(index: Node) -> int | None:
    """The axis along which `index` is 0, 1, 2 and so on, if it is no more than that."""
    small = index.sources[0] if index.op is Op.EXPAND else index
    counts = without_reshapes(small).op is Op.IOTA and small.size in small.shape
    return small.shape.index(small.size) if counts and small.size > 1 else None


class _Follower:
    def __init__(self, order: Sequence[Node], target_of: Callable[[str], Target]) -> None:
        self.rebuilt: dict[Node, Node] = {}
        self.channels: dict[Node, int] = {}  # the axis of an original that is stored innermost
        self.sums = ColumnSums(order, target_of)

    def axis_of(self, node: Node) -> int | None:
        """Which axis of `node` its sources' channels become."""
        if node.op is Op.CHANNELS_LAST:
            return len(node.shape) - 1
        if node.op in ELEMENTWISE:
            return next((self.channels[s] for s in node.sources if s in self.channels), None)
        if not node.sources or (axis := self.channels.get(node.sources[0])) is None:
            return None
        if node.op is Op.PERMUTE:
            return node.arg.index(axis)
        if node.op is Op.RESHAPE:
            return _surviving_axis(node.sources[0].shape, axis, node.shape)
        if node.op is Op.GATHER:
            return _counted_axis(node.sources[1 + axis])
        return axis if node.op in VIEWS or node.op in (Op.CONTIGUOUS, Op.REDUCE) else None

    def in_stored_order(self, node: Node, sources: list[Node], axis: int) -> Node:
        op, arg, order = node.op, node.arg, _order(len(node.shape), axis)
        shape = tuple(node.shape[each] for each in order)
        if op in ELEMENTWISE:
            return Node(op, node.dtype, shape, tuple(_permuted(s, order) for s in sources))
        own = _order(len(sources[0].shape), self.channels[node.sources[0]])
        x = _permuted(sources[0], own)
        if op is Op.GATHER:
            return x.gather([_permuted(sources[1 + each], order) for each in own])
        if op is Op.PERMUTE:
            return _permuted(x, [own.index(arg[each]) for each in order])
        if op is Op.REDUCE:
            return self.sums.reduce(node, x, [own.index(each) for each in arg[1]])
        if op is Op.WINDOW:
            return x.window(own.index(arg[0]), node.shape[-1], *arg[1:]).swap()
        if op in (Op.SLICE, Op.PAD):
            arg = tuple(arg[each] for each in order)
        elif op is Op.EXTENT:
            arg = arg._replace(axis=own.index(arg.axis))
        return Node(op, node.dtype, shape, (x, *sources[1:]), arg)

    def rebuild(self, node: Node) -> Node:
        sources, axis = [self.rebuilt[source] for source in node.sources], self.axis_of(node)
        if axis is None:
            on_gpu = self.sums.target_of(node.device).kind == "cuda"
            if node.op is Op.REDUCE and node.sources[0] in self.sums.windows and on_gpu:
                return self.sums.reduce(node, sources[0], node.arg[1])
            return node.replace(*sources)
        if node.op is Op.CHANNELS_LAST:
            self.channels[node], (x,) = axis, sources
            if not node.arg:
                return node.replace(x)
            while without_reshapes(x).op is Op.CHANNELS_LAST:
                x = without_reshapes(x).sources[0].reshape(x.shape)
            return x.mark(Op.CONTIGUOUS) if without_reshapes(x).op in VIEWS else x
        # Once the order makes no difference it is forgotten, so that it does not spread for ever.
        if node.shape[axis] > 1 < math.prod(node.shape[axis + 1 :]):
            self.channels[node] = axis
        stored = self.in_stored_order(node, sources, axis)
        return _permuted_back(stored, axis)


def _permuted_back(stored: Node, axis: int) -> Node:
    order = inverse(_order(len(stored.shape), axis))
    return _permuted(stored, order) if stored.op is Op.PERMUTE else stored.permute(order)


def follow_channels(roots: Sequence[Node], target_of: Callable[[str], Target]) -> Sequence[Node]:
    def concerned(node: Node) -> bool:
        pools = node.op is Op.WINDOW and target_of(node.device).kind == "cuda"
        return pools or node.op is Op.CHANNELS_LAST

    if not any(map(concerned, toposort(roots))):
        return roots
    roots = rewrite(roots)
    order, labeller = in_order(roots), Node.labeller
    follower = _Follower(order, target_of)
    try:
        for node in order:
            if labeller:
                Node.labeller = lambda label=node.label: label  # type: ignore[misc]
            follower.rebuilt[node] = follower.rebuild(node)
            if node.op is Op.CONTIGUOUS and node in follower.channels:  # so it is stored only once
                follower.rebuilt[node.sources[0]] = follower.rebuilt[node]
    finally:
        Node.labeller = labeller
    return [follower.rebuilt[root] for root in roots]
