"""Cross-entropy of a large product's result, a chunk of the classes at a time.

The logits are never all in memory. Each chunk is rebuilt from slices of the product's weights, once
for the running log-sum-exp and once for the gradient, which costs one more product.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from minigrad.helpers import ceil_div, round_up
from minigrad.ir import composite
from minigrad.ir.gradient import differentiate
from minigrad.ir.node import Node, accumulator, constant, positions, resized
from minigrad.ir.ops import ELEMENTWISE, VIEWS, Op
from minigrad.ir.recompute import after, signal
from minigrad.ir.shape import capacity, identical, is_one
from minigrad.ir.symbol import Symbol

# By kind of device, the most logits that are not worth the second product.
MOST_LOGITS = {"CUDA": 1 << 26, "CPU": 1 << 23}
_MOST_CHUNKS = 8  # each has kernels of its own
_DEEPEST = 48  # nodes between the logits and the weights
_SAME_PLACE = ELEMENTWISE | {Op.IDENTITY, Op.DETACH, Op.COPY}


class _Chunk:
    """Some classes of `logits`, as `value`. The slice is moved down to the nodes in `inputs`.

    Those have stand-ins, so that one's gradient leaves out what reaches it through another.
    """

    def __init__(
        self,
        logits: Node,
        axis: int,
        classes: range,
        ends: Collection[Node] | None = None,
        flag: Node | None = None,
    ) -> None:
        """With `flag`, the products wait for it, and so are not those of the forward pass."""
        self.size, self.ends, self.flag = capacity(logits.size), ends, flag
        self.inputs: dict[Node, Node] = {}
        self.shared: set[Node] = set()  # the inputs that every chunk reads in full
        self.passed: set[Node] = set()
        self.known: dict[tuple[Node, int, range, bool], Node] = {}
        self.value = self._cut(logits, axis, classes, 0, False)

    def _input(self, node: Node, detached: bool) -> Node:
        if detached:
            return node
        if node not in self.inputs:
            self.inputs[node] = node.mark(Op.IDENTITY)
        return self.inputs[node]

    def _whole(self, node: Node, detached: bool) -> Node:
        self.shared.add(node)
        return self._input(node, detached)

    def _cut(self, node: Node, axis: int, kept: range, depth: int, detached: bool) -> Node:
        if (key := (node, axis, kept, detached)) not in self.known:
            end = node.buffer is not None if self.ends is None else node in self.ends
            # Smaller values, such as weights, are computed once and then sliced.
            small = capacity(node.size) < self.size and node.op not in VIEWS
            moved = None if end or small or depth > _DEEPEST else self._moved(*key, depth + 1)
            self.known[key] = moved or self._input(node, detached).slice_axis(axis, kept)
            self.passed.update([node] if moved else [])
        return self.known[key]

    def _moved(self, node: Node, axis: int, kept: range, detached: bool, depth: int) -> Node | None:
        op, arg, detached = node.op, node.arg, detached or node.op is Op.DETACH
        inner: int | None = axis
        if op is Op.PERMUTE:
            inner = arg[axis]
        elif op is Op.RESHAPE:
            inner = _axis_before_reshape(node, axis)
        elif op is Op.SLICE and arg[axis][1] == 1:
            kept = range(kept.start + arg[axis][0], kept.stop + arg[axis][0])
            arg = (*arg[:axis], (0, 1), *arg[axis + 1 :])
        elif op not in _SAME_PLACE and op not in (Op.EXPAND, Op.DOT):
            inner = None
        if inner is None or any(isinstance(s.shape[inner], Symbol) for s in node.sources):
            return None
        sources = []
        for source in node.sources:
            if not is_one(source.shape[inner]):
                sources.append(self._cut(source, inner, kept, depth, detached))
            elif op is Op.DOT and self.flag:
                sources.append(after(self._whole(source, detached), self.flag))
            else:
                sources.append(self._whole(source, detached))
        shape = resized(node.shape, axis, len(kept))
        return Node(op, node.dtype, shape, tuple(sources), arg, node.device)

    def is_target(self, target: Node, axis: int, classes: range) -> Node:
        places = positions(self.value.shape, axis, target.device).cast(target.dtype)
        return (places + classes.start).equals(target)


def _axis_before_reshape(node: Node, axis: int) -> int | None:
    old, inner = node.sources[0].shape, math.prod(node.shape[axis + 1 :])
    for place, size in enumerate(old):
        if identical(size, node.shape[axis]) and identical(math.prod(old[place + 1 :]), inner):
            return place
    return None


def _ranges(logits: Node, axis: int) -> list[range]:
    classes, most = logits.shape[axis], MOST_LOGITS.get(logits.device.partition(":")[0], math.inf)
    if isinstance(classes, Symbol) or capacity(logits.size) <= most:
        return []
    count = min(ceil_div(capacity(logits.size), int(most)), _MOST_CHUNKS)
    width = round_up(ceil_div(classes, count), 256)  # whole tiles
    return [range(classes)[start : start + width] for start in range(0, classes, width)]


def chunked(written: Node, logits: Node, target: Node, axis: int, smoothing: float) -> Node:
    """`written`, which is each target's cross-entropy, in chunks if that is possible and needed."""
    ranges = _ranges(logits, axis)
    if len(ranges) < 2:
        return written
    wide = accumulator(logits.dtype)
    total = picked = constant(0, wide, logits.device, target.shape)
    largest = total.like(float(np.finfo(wide.numpy).min))  # so hidden classes add 0, and not NaN
    for classes in ranges:
        chunk = _Chunk(logits, axis, classes)
        if not any(node.op is Op.DOT for node in chunk.passed):
            return written
        x = chunk.value.cast(wide)
        hit = chunk.is_target(target, axis, classes).where(x, 0).sum(axis)
        if smoothing:
            hit = hit * (1 - smoothing) + x.sum(axis) * (smoothing / logits.shape[axis])
        top = x.reduce(Op.MAX, [axis]).apply(Op.MAX, largest)
        total = total * (largest - top).apply(Op.EXP) + (x - top).apply(Op.EXP).sum(axis)
        # Stored, or one kernel would take several chunks.
        largest, total, picked = (each.mark(Op.CONTIGUOUS) for each in (top, total, picked + hit))
    total = total.apply(Op.LOG)
    inputs = [logits, target, largest, total, *chunk.inputs]
    loss = composite.composite("chunked", largest - picked + total, inputs, axis, smoothing)
    bypassed = tuple(node.serial for node in chunk.passed)
    return Node(Op.SHORTCUT, loss.dtype, loss.shape, (loss, written), bypassed)


@composite.gradient_of("chunked")
def _gradient(gradient: Node, output: Node, *rest: Any) -> list[Node | None]:
    logits, target, largest, total, *inputs, axis, smoothing = rest
    flag, sums = None, dict[Node, Node]()
    for classes in reversed(_ranges(logits, axis)):
        chunk = _Chunk(logits, axis, classes, inputs, flag)
        flag = flag or signal(total)  # the last chunk is still in memory
        chance = (chunk.value.cast(total.dtype) - largest - total).apply(Op.EXP)
        chance = chance - smoothing / logits.shape[axis] if smoothing else chance
        slope = chunk.is_target(target, axis, classes).where(chance - (1 - smoothing), chance)
        seed = (gradient * slope).cast(logits.dtype)
        found = differentiate(chunk.value, seed, list(chunk.inputs.values()))
        for node, stand_in in chunk.inputs.items():
            if (term := found.get(stand_in)) is None:
                continue
            term = term.widen() if node in chunk.shared else term
            sums[node] = sums[node] + term if node in sums else term
            if node in chunk.shared and classes.start:  # so that the terms are not all kept
                sums[node] = sums[node].mark(Op.CONTIGUOUS)
    return [None] * 4 + [sums[x].cast(x.dtype) if x in sums else None for x in inputs]
