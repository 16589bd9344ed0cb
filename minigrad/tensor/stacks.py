"""Recognises a product with matrices that are picked from a stack, such as `x @ W[ids]`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from minigrad.dtype import dtypes
from minigrad.ir import indexed, packed
from minigrad.ir.index import flatten, variable
from minigrad.ir.lower import Lowering
from minigrad.ir.node import Node, inverse, resized, under_views
from minigrad.ir.ops import Op
from minigrad.ir.shape import Shape, identical, is_one, same_shape

_PASSED = (Op.RESHAPE, Op.PERMUTE, Op.CAST, Op.DETACH, Op.IDENTITY)


class _Picked(NamedTuple):
    """`stack[ids]`. On each of its axes, one of `ids` and a matrix of `stack` has a size of 1."""

    stack: Node
    ids: Node

    def through(self, step: Node) -> _Picked | None:
        """The result of `step`, in the same form."""
        stack, ids = self
        if step.op is Op.PERMUTE:
            order = [0, *(axis + 1 for axis in step.arg)]
            return _Picked(stack.permute(order), ids.permute(step.arg))
        if step.op is Op.CAST:
            if not (step.dtype.is_float and stack.dtype.is_float):
                return None
            return _Picked((packed.retyped(stack, step.dtype) or stack).cast(step.dtype), ids)
        if step.op is not Op.RESHAPE:
            return _Picked(stack.mark(step.op) if step.op is Op.DETACH else stack, ids)
        # Axes may be merged and split, so long as those of the ids stay apart from the others.
        pairs = zip(ids.shape, step.sources[0].shape, strict=True)
        long = [(is_one(own), size) for own, size in pairs if not is_one(size)]
        sizes, matrix, chosen = iter(step.shape), [], []
        for in_matrix, run in itertools.groupby(long, lambda pair: pair[0]):
            wanted, reached = math.prod(size for _, size in run), 1
            while not identical(reached, wanted):
                if (size := next(sizes, None)) is None:
                    return None
                reached *= size
                matrix.append(size if in_matrix else 1)
                chosen.append(1 if in_matrix else size)
        units = [1] * len(list(sizes))
        return _Picked(
            stack.reshape([stack.shape[0], *matrix, *units]), ids.reshape([*chosen, *units])
        )


def _unexpanded(index: Node) -> Node:
    return index.sources[0] if index.op is Op.EXPAND else index


def _counted_axis(index: Node, size: int) -> int | None:
    """The axis along which `index` counts up to `size`, if it does no more than that."""
    inner = small = _unexpanded(index)
    while inner.op is Op.RESHAPE:
        inner = inner.sources[0]
    if inner.op is not Op.IOTA or not identical(inner.size, size):
        return None
    ones = (1,) * len(small.shape)
    along = (a for a in range(len(ones)) if same_shape(small.shape, resized(ones, a, size)))
    return next(along, None)


def _of_gather(gather: Node) -> _Picked | None:
    """If one axis of the table is indexed, and the others are kept whole."""
    table, *index = gather.sources
    long = [axis for axis, size in enumerate(table.shape) if not is_one(size)]
    kept = {axis: _counted_axis(index[axis], table.shape[axis]) for axis in long}
    places = [place for place in kept.values() if place is not None]
    units = [axis for axis in range(len(index)) if axis not in long]
    if len(places) != len(long) - 1 or places != sorted(set(places)):
        return None
    if any(_counted_axis(index[axis], 1) is None for axis in units):
        return None
    (chosen,) = (axis for axis in long if kept[axis] is None)
    ids = _unexpanded(index[chosen])
    if not all(is_one(ids.shape[place]) for place in places):
        return None
    ids = ids.expand([1 if axis in places else size for axis, size in enumerate(gather.shape)])
    stack = table.permute([chosen, *(axis for axis in range(len(index)) if axis != chosen)])
    matrix = [size if axis in places else 1 for axis, size in enumerate(gather.shape)]
    return _Picked(stack.reshape([table.shape[chosen], *matrix]), ids)


def _picked(operand: Node) -> tuple[_Picked | None, list[Node]]:
    """Also the nodes that lie between, the gather last."""
    steps = [operand]
    while steps[-1].op in _PASSED and steps[-1].buffer is None:
        steps.append(steps[-1].sources[0])
    if steps[-1].op is not Op.GATHER or steps[-1].buffer is not None:
        return None, steps
    found = _of_gather(steps[-1])
    for step in reversed(steps[:-1]):
        found = found and found.through(step)
    return found, steps


def _merged(x: Node, *groups: Sequence[int]) -> Node:
    """With an axis for each group of axes. Those in no group have a size of 1."""
    used = [axis for group in groups for axis in group]
    order = [*(axis for axis in range(len(x.shape)) if axis not in used), *used]
    return x.permute(order).reshape([math.prod(x.shape[a] for a in group) for group in groups])


def _in_stored_order(x: Node, stack: Node) -> tuple[Node, Node]:
    """With act-order, the inputs are permuted in place of the weights."""
    matrix = under_views(stack)[1]
    if matrix.op is not Op.REORDERED or stack.shape[2] != matrix.shape[1]:
        return x, stack
    lowering = Lowering({matrix: 0})
    at = [variable(f"axis{axis}", size) for axis, size in enumerate(stack.shape)]
    lowering.value(stack, at)
    if list(lowering.loads) != [(matrix, flatten(at, stack.shape))] or stack.size != matrix.size:
        return x, stack
    x, stored = packed.operands(x, matrix.swap())
    return x, stored.sources[0].reshape((*stack.shape[:2], x.shape[2]))


def _indexed(dot: Node, x: Node, picked: _Picked) -> Node | None:
    (stack, ids), summed = picked, list(dot.arg)
    matrix: Shape = stack.shape[1:]
    choices = [axis for axis, size in enumerate(ids.shape) if not is_one(size)]
    columns = [a for a, size in enumerate(matrix) if not is_one(size) and a not in summed]
    rows = [axis for axis in range(len(matrix)) if axis not in (*choices, *columns, *summed)]
    if not columns or not all(is_one(x.shape[axis]) for axis in columns):
        return None
    if set(choices) & set(summed) or all(is_one(matrix[axis]) for axis in summed):
        return None
    if not all(is_one(x.shape[axis]) for axis in choices):
        x = x.expand([ids.shape[a] if a in choices else size for a, size in enumerate(x.shape)])
    if ids.dtype is not dtypes.int32:
        ids = ((ids > -1) & (ids < stack.shape[0])).where(ids, -1).cast(dtypes.int32)
    stack = _merged(stack, [0], *([axis + 1 for axis in group] for group in (columns, summed)))
    operands = _in_stored_order(_merged(x, choices, rows, summed), stack)
    product = indexed.gather_dot(*operands, _merged(ids, choices), dot.dtype)
    order = [*choices, *rows, *columns, *summed]
    return product.reshape([dot.shape[axis] for axis in order]).permute(inverse(order))


def recognise(dot: Node) -> Node:
    """`dot`, with a way round the gather if one of its operands is matrices from a stack."""
    for x, operand in (dot.sources, dot.sources[::-1]) if dot.dtype.is_float else ():
        picked, steps = _picked(operand)
        if picked and (fast := _indexed(dot, x, picked)):
            bypassed = tuple(step.serial for step in steps)
            return Node(Op.SHORTCUT, dot.dtype, dot.shape, (fast, dot), bypassed)
    return dot
