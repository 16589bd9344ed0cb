"""Rewrites a graph bottom-up, merging equal nodes, and the rules that hold on every device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from minigrad.dtype import dtypes
from minigrad.ir import attention
from minigrad.ir.label import labelled
from minigrad.ir.node import (
    Node,
    broadcast_shape,
    constant,
    identity_of,
    through_views,
    toposort,
    under_views,
)
from minigrad.ir.ops import ELEMENTWISE, VIEWS, Op
from minigrad.ir.scalar import fold

# Gets a node whose sources are final, and the node that it was before. Gives a better one or None.
Rule = Callable[[Node, Node], Node | None]


def in_order(roots: Sequence[Node]) -> list[Node]:
    """Everything that `roots` depend on, in the order that the program wrote it."""
    return sorted(toposort(roots), key=lambda node: node.serial)


def rewrite(roots: Sequence[Node], rule: Rule | None = None) -> list[Node]:
    """The graph made afresh, in the same order, until neither `simplify` nor `rule` applies."""
    final: dict[Node, Node] = {}
    interned: dict[Any, Node] = {}
    waiting: dict[Node, tuple[Any, Node]] = {}
    for original in in_order(roots):
        stack = [original]
        while stack:
            node = stack[-1]
            if node in waiting:
                key, replacement = waiting.pop(node)
                final[node] = interned[key] = final[replacement]
            if node in final:
                stack.pop()
                continue
            if pending := [source for source in node.sources if source not in final]:
                stack += reversed(pending)
                continue
            sources = tuple([final[source] for source in node.sources])
            arg = node.arg.hex() if isinstance(node.arg, float) else node.arg
            key = (node.op, node.dtype, node.shape, sources, arg, node.device)
            if key in interned:
                final[node] = interned[key]
                continue
            fresh = node.replace(*sources)
            fresh.label = original.label
            better = simplify(fresh) or (rule and rule(fresh, original))
            if better:
                waiting[node] = key, better
                stack.append(better)
            else:
                final[node] = final[fresh] = interned[key] = fresh
    return [final[root] for root in roots]


def rebuild(
    roots: Sequence[Node], build: Callable[[Node], Node], done: dict[Node, Node]
) -> list[Node]:
    """Fills `done` with what `build` makes of each node, in order and under that node's label."""
    for node in in_order(roots):
        with labelled(node.label):
            done[node] = build(node)
    return [done[root] for root in roots]


def without_reshapes(node: Node) -> Node:
    while node.op is Op.RESHAPE:
        node = node.sources[0]
    return node


def is_widening(node: Node) -> bool:
    """Whether `node` is a cast that changes no value."""
    if node.op is not Op.CAST:
        return False
    source = node.sources[0].dtype
    return source.is_float and node.dtype.is_float and source.itemsize < node.dtype.itemsize


def _unexpanded(node: Node) -> Node:
    if node.op is Op.CONSTANT:
        return constant(node.arg, node.dtype, node.device, (1,) * len(node.shape))
    return node.sources[0] if node.op is Op.EXPAND else node


def _empty(node: Node) -> Node | None:
    """No kernel sees a size of zero."""
    if node.op in (Op.BUFFER, Op.CONSTANT, Op.CALL):
        return None
    if 0 in node.shape:
        return node.like(0)
    if not any(0 in source.shape for source in node.sources):
        return None
    if node.op is Op.ATTENTION:
        return attention.plain(node)
    if node.op is Op.SCATTER:
        return node.sources[0]
    return node.like(identity_of(node.arg[0], node.dtype) if node.op is Op.REDUCE else 0)


def _view(node: Node) -> Node | None:
    op, source = node.op, node.sources[0]
    if source.op is Op.CONSTANT and op not in (Op.PAD, Op.EXTENT):
        return node.like(source.arg)
    if op is Op.PERMUTE:
        moved = [axis for axis in node.arg if source.shape[axis] > 1]
        if moved == sorted(moved):
            return source.reshape(node.shape)
        if source.op is op:
            return source.sources[0].permute([source.arg[axis] for axis in node.arg])
    if source.op is op and op in (Op.RESHAPE, Op.EXPAND):
        inner = source.sources[0]
        return inner.reshape(node.shape) if op is Op.RESHAPE else inner.expand(node.shape)
    return None


def _elementwise(node: Node) -> Node | None:
    op, sources = node.op, node.sources
    if op is not Op.BITCAST and all(source.op is Op.CONSTANT for source in sources):
        return node.like(fold(op, node.dtype, *((each.arg, each.dtype) for each in sources)))
    if op is Op.CAST and is_widening(sources[0]):
        return sources[0].sources[0].cast(node.dtype)
    if op is Op.WHERE and sources[0].op is Op.CONSTANT:
        return sources[1 if sources[0].arg else 2]
    for kept, other in (sources, sources[::-1]) if op in (Op.MUL, Op.ADD) else ():
        # Adding a float zero is not the identity: it changes the sign of -0.0.
        if other.op is Op.CONSTANT and other.arg == int(op is Op.MUL):
            if op is Op.MUL or not node.dtype.is_float:
                return kept
    if all(source.op in (Op.EXPAND, Op.CONSTANT) for source in sources):
        small = [_unexpanded(source) for source in sources]
        shape = broadcast_shape(*(each.shape for each in small))
        if shape != node.shape:
            operands = tuple(each.expand(shape) for each in small)
            return Node(op, node.dtype, shape, operands).expand(node.shape)
    return None


def _narrowed(node: Node) -> Node:
    """The half-precision node that `node` is a float32 copy of, if there is one."""
    views, inner = under_views(node)
    if not is_widening(inner) or inner.dtype is not dtypes.float32:
        return node
    inner = inner.sources[0]
    inner = inner.cast(dtypes.bfloat16) if inner.dtype.is_fp8 else inner  # FP8 dots sum coarsely
    return through_views(views, inner)


def _dot(node: Node) -> Node | None:
    left, right = map(_narrowed, node.sources)
    if left.dtype is right.dtype is not node.sources[0].dtype:
        return left.dot(right, node.arg, node.dtype)
    return None


def lift_dot(node: Node, _: Node) -> Node | None:
    """A sum over a broadcast product is a dot."""
    if node.op is not Op.REDUCE:
        return None
    (op, axes), source = node.arg, node.sources[0]
    product = source.sources[0] if is_widening(source) else source
    if op is not Op.ADD or product.op is not Op.MUL or not product.dtype.is_float:
        return None
    left, right = map(_unexpanded, product.sources)
    if any(left.shape[axis] != right.shape[axis] or left.shape[axis] == 1 for axis in axes):
        return None
    # Each operand must be reused by the other, or this is no more than a sum.
    spread = math.prod(broadcast_shape(left.shape, right.shape))
    if spread < 4 * max(left.size, right.size):
        return None
    return left.dot(right, axes, node.dtype).expand(node.shape)


def simplify(node: Node) -> Node | None:
    if empty := _empty(node):
        return empty
    op = node.op
    if op in VIEWS:
        return _view(node)
    if op in ELEMENTWISE:
        return _elementwise(node)
    if op is Op.CONTIGUOUS:
        always_stored = (
            Op.BUFFER,
            Op.CONTIGUOUS,
            Op.ATTENTION,
            Op.SCAN,
            Op.SORT,
            Op.SCATTER,
            Op.COPY,
            Op.CALL,
        )
        return node.sources[0] if without_reshapes(node.sources[0]).op in always_stored else None
    return _dot(node) if op is Op.DOT else None
