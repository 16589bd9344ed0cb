"""A view is a chain of nodes over a cell's node: following it, and writing back through it."""

from __future__ import annotations

import math

import numpy as np

from minigrad.ir.extents import fix_sizes, has_extents
from minigrad.ir.interpreter import evaluate
from minigrad.ir.node import Node, inverse, iota, through_views, toposort
from minigrad.ir.ops import Op

_SMALL_BYTES = 1 << 20


def chain(base: Node, view: Node) -> list[Node]:
    """The nodes after `base`, up to `view`."""
    links = []
    while view is not base:
        links.append(view)
        view = view.sources[0]
    return links[::-1]


def is_small(base: Node, view: Node) -> bool:
    nodes = [base, *chain(base, view)]
    return not has_extents(nodes) and all(node.nbytes <= _SMALL_BYTES for node in nodes)


def reapply(base: Node, view: Node, new_base: Node) -> Node:
    """The same view of another node of `base`'s shape."""
    return through_views(chain(base, view)[::-1], new_base)


def _on_host(node: Node) -> np.ndarray:
    nodes = toposort([node])
    fix_sizes(nodes)
    return evaluate([node])[0]


def write_through(base: Node, view: Node, value: Node) -> Node:
    """`base` with `value` in the places that `view` shows."""
    links = chain(base, view)
    if all(link.op in (Op.RESHAPE, Op.PERMUTE, Op.DETACH) for link in links):
        for link in reversed(links):
            if link.op is Op.PERMUTE:
                value = value.permute(inverse(link.arg))
            value = value.reshape(link.sources[0].shape)
        return value
    places = reapply(base, view, iota(base.size, base.device).reshape(base.shape))
    may_repeat = any(link.op in (Op.EXPAND, Op.WINDOW) for link in links)
    if may_repeat and np.unique(_on_host(places)).size < view.size:
        raise ValueError(
            f"assign: several elements of this {view.shape} view share memory, as it was expanded "
            "or unfolded; write into a .contiguous() copy"
        )
    return base.reshape((base.size,)).scatter([places], value).reshape(base.shape)


def contiguous_start(base: Node, view: Node) -> int | None:
    """Where `view` begins, if it is one unbroken run of `base`'s elements."""
    start, links = 0, chain(base, view)
    if has_extents([base, *links]):
        return None
    for link in links:
        if link.op is Op.SLICE:
            whole = link.sources[0].shape
            first = next((axis for axis, size in enumerate(link.shape) if size > 1), len(whole))
            steps = [step for (_, step), n in zip(link.arg, link.shape, strict=True) if n > 1]
            if link.shape[first + 1 :] != whole[first + 1 :] or set(steps) - {1} or not link.size:
                return None
            start += sum(at * math.prod(whole[i + 1 :]) for i, (at, _) in enumerate(link.arg))
        elif link.op not in (Op.RESHAPE, Op.DETACH):
            return None
    return start
