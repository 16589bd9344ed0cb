"""Dots whose rows choose their matrix from a stack, as the tokens of a mixture of experts do.

GATHER_DOT   (x [R, M, K], stack [E, N, K], ids [R]) gives [R, M, N]: x[r] times stack[ids[r]].
             An x of [1, M, K] serves every choice.
SCATTER_DOT  (a [R, M, N], b [R, M, K], ids [R]) gives [E, N, K]: the products of a[r] and b[r],
             summed over M and added up by id. It is the stack's gradient.

Ids are int32, and one that is out of range chooses zeros. `schedule/indexed.py` has the fast forms.
"""

from __future__ import annotations

from minigrad.dtype import DType, least_upper_dtype
from minigrad.ir.node import Node, accumulator, positions
from minigrad.ir.ops import Op


def gather_dot(x: Node, stack: Node, ids: Node, dtype: DType) -> Node:
    return Node(Op.GATHER_DOT, dtype, (*ids.shape, x.shape[1], stack.shape[1]), (x, stack, ids))


def scatter_dot(a: Node, b: Node, ids: Node, count: int, dtype: DType) -> Node:
    return Node(Op.SCATTER_DOT, dtype, (count, a.shape[2], b.shape[2]), (a, b, ids))


def by_rows(ids: Node, shape: tuple[int, ...]) -> list[Node]:
    """An index for each axis of a table of `shape`, that picks the `ids` on its first."""
    picked = (*ids.shape, *shape[1:])
    others = [positions(picked, axis, ids.device) for axis in range(1, len(shape))]
    return [ids.reshape((*ids.shape, *[1] * len(others))), *others]


def plain(node: Node) -> Node:
    """The same value, with a matrix in memory for each choice."""
    left, right, ids = node.sources
    if node.op is Op.GATHER_DOT:
        return left.matmul(right.gather(by_rows(ids, right.shape)).swap(), node.dtype)
    terms = left.swap().matmul(right, accumulator(left.dtype))
    zeros = node.like(0).cast(terms.dtype)
    return zeros.scatter(by_rows(ids, node.shape), terms, Op.ADD).cast(node.dtype)


def gradients(gradient: Node, node: Node, left: Node, right: Node, ids: Node) -> list[Node]:
    common = least_upper_dtype(node.dtype, left.dtype)
    gradient, first, second = (each.cast(common) for each in (gradient, left, right))
    if node.op is Op.SCATTER_DOT:
        return [
            gather_dot(second, gradient, ids, left.dtype),
            gather_dot(first, gradient.swap(), ids, right.dtype),
        ]
    rows = first.expand((*ids.shape, *left.shape[1:]))
    return [
        gather_dot(gradient, second.swap(), ids, left.dtype).sum_to(left.shape),
        scatter_dot(gradient, rows, ids, right.shape[0], right.dtype),
    ]
