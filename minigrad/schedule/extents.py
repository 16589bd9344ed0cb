"""Finds the part of each kernel's loop that lies past a run-time length, and so may be skipped.

It follows from the graph alone: an EXTENT does not need its source's elements past the length, and
a node need not compute what none of its readers needs. Skipping is optional for a skeleton.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from minigrad.ir.node import Node
from minigrad.ir.ops import ELEMENTWISE, MARKERS, Op
from minigrad.schedule.kernel import Kernel, Live


class _Limit(NamedTuple):
    """Element `i` is not needed if `i // stride % capacity` is at least the value of `extent`."""

    extent: Node
    stride: int
    capacity: int


def _is_limit(node: Node) -> bool:
    """Whether it is an EXTENT that is the same for every batch."""
    return node.op is Op.EXTENT and not node.sources[1].shape


def _own_limit(node: Node) -> _Limit:
    axis = node.arg.axis
    return _Limit(node.sources[1], math.prod(node.shape[axis + 1 :]), node.shape[axis])


def _source_axis(node: Node, place: int, axis: int) -> int | None:
    """The axis of a source that is read only at the node's own position along `axis`."""
    op, source = node.op, node.sources[place]
    if op is Op.PERMUTE:
        return node.arg[axis]
    if op is Op.MATMUL:
        return {0: 0, 1 + place % 2: 1}.get(axis)
    kept = op in (Op.EXPAND, Op.PAD, Op.REDUCE) or op is Op.SLICE and node.arg[axis] == (0, 1)
    return axis if kept and source.shape[axis] == node.shape[axis] else None


def _passed_on(node: Node, place: int, limit: _Limit) -> _Limit | None:
    op = node.op
    if op in ELEMENTWISE or op in MARKERS or op in (Op.RESHAPE, Op.COPY):
        return limit
    if op is Op.GATHER or op is Op.EXTENT:
        return limit if (place > 0) == (op is Op.GATHER) else None
    for axis, size in enumerate(node.shape):
        stride = math.prod(node.shape[axis + 1 :])
        if limit.stride % stride == 0 and stride * size % (limit.stride * limit.capacity) == 0:
            if (found := _source_axis(node, place, axis)) is not None:
                inner = math.prod(node.sources[place].shape[found + 1 :])
                return limit._replace(stride=limit.stride // stride * inner)
    return None


def _stated(node: Node, zeros: bool) -> set[_Limit]:
    """Past these `node` is all zeros, or else may be anything."""
    found = set()
    while node.op is Op.RESHAPE or _is_limit(node):
        if node.op is Op.EXTENT:
            if node.arg.zeros == zeros:
                found.add(_own_limit(node))
            elif node.arg.zeros:
                break
        node = node.sources[0]
    return found


def _limits(order: Sequence[Node], outputs: Sequence[Node]) -> dict[Node, set[_Limit]]:
    limits = {
        node: _stated(node.sources[0], zeros=False) if node.op is Op.IDENTITY else set()
        for node in outputs
    }
    for node in reversed(order):
        for place, source in enumerate(node.sources):
            passed = {new for old in limits[node] if (new := _passed_on(node, place, old))}
            if _is_limit(node) and place == 0:
                passed.add(_own_limit(node))
            limits[source] = limits.get(source, passed) & passed
    return limits


def _live(kernel: Kernel, stage: Node, limits: set[_Limit]) -> set[Live]:
    """What a stage needs of its kernel's loop, given the limits on its results."""
    if stage.op is Op.SCATTER:
        return set()
    if stage.op is Op.ATTENTION:
        axis = stage.arg.order.index(len(stage.shape) - 2)
        rows = math.prod(stage.shape[axis + 1 :]), stage.shape[axis]
        return {Live(limit.extent, 1, limit.capacity) for limit in limits if limit[1:] == rows}
    scale = kernel.size // stage.size
    if stage.op is Op.CHUNK:  # its results are all needed, but zeros add nothing to them
        limits, scale = _stated(stage.sources[0], zeros=True), 1
        limits = limits if stage.arg[0] is Op.ADD else set()
    return {Live(extent, step * scale, step * scale * count) for extent, step, count in limits}


def limit_kernels(
    kernels: Sequence[Kernel], order: Sequence[Node], outputs: Sequence[Node]
) -> None:
    """Sets `live` on the kernels that can stop early. `order` is the graph, sources first."""
    if not any(node.op is Op.EXTENT for node in order):
        return
    limits = _limits(order, outputs)
    for kernel in kernels:
        if kernel.skeleton not in ("rows", "matmul", "attention"):
            continue
        stages = kernel.stages
        if kernel.skeleton == "attention" and len(stages) > 1:
            # The queries' gradient is summed over the rows held. The mask says which add nothing.
            stages = [stage for stage in stages if stage.arg.part != "query"]
        shared = set.intersection(*(_live(kernel, stage, limits[stage]) for stage in stages))
        for dot in kernel.stages_of(Op.MATMUL):
            matrix = math.prod(dot.shape[1:])
            batches = {live for live in shared if live.period == dot.size}
            batches = {live for live in batches if live.stride % matrix == 0}
            shared = {live for live in shared if live.period == matrix} or batches
        if shared:
            kernel.live = max(shared, key=lambda live: (live.period, live.extent.serial))
            if kernel.live.extent not in kernel.inputs:
                kernel.inputs.append(kernel.live.extent)
                kernel.body.insert(0, kernel.live.extent)
