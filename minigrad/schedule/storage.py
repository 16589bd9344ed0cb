"""Decides which results go into memory that already holds something: assigns and scatters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from minigrad.ir.attention import BASE
from minigrad.ir.node import Node
from minigrad.ir.ops import ELEMENTWISE, VIEWS, Op
from minigrad.ir.simplify import in_order, without_reshapes

_SEARCH_LIMIT = 256


@dataclass
class Storage:
    outputs: list[Node]  # all different, and none of them a view or a buffer
    victims: dict[Node, Node]  # the node whose memory each of these overwrites


def _reads_directly(nodes: Sequence[Node], wanted: Node) -> bool:
    stack = list(nodes)
    seen: set[Node] = set()
    while stack and len(seen) < _SEARCH_LIMIT:
        node = stack.pop()
        if node is wanted:
            return True
        if node not in seen and (
            node.op in ELEMENTWISE or node.op in VIEWS or node.op is Op.GATHER
        ):
            seen.add(node)
            stack += node.sources
    return False


def _edit(node: Node, place: int, marker: Op) -> Node:
    """Puts a marker on one source. The graph is the scheduler's own, so nobody sees it change."""
    marked = node.sources[place].mark(marker)
    marked.serial, marked.label = node.serial - 0.5, node.label  # type: ignore[assignment]
    node.sources = (*node.sources[:place], marked, *node.sources[place + 1 :])
    return marked


def assign_storage(roots: Sequence[Node], homes: Sequence[Node | None]) -> Storage:
    """A scatter always works in place. Where its base must survive, it gets a copy to work on."""
    outputs: dict[Node, Node | None] = {}
    for root, home in zip(roots, homes, strict=True):
        node = without_reshapes(root)
        if node in outputs or node.op in VIEWS or not node.sources or node.op is Op.GATHER:
            node = root.mark(Op.IDENTITY)
            node.serial, node.label = root.serial + 0.25, root.label  # type: ignore[assignment]
        outputs[node] = home

    victims: dict[Node, Node] = {}
    taken: set[Node] = set(outputs)
    order = in_order(list(outputs))
    for node in (node for node in order if node.op is Op.ATTENTION and node.sources[BASE:]):
        victims[node] = _edit(node, BASE, Op.IDENTITY)
    scatters = [node for node in reversed(order) if node.op is Op.SCATTER]
    for last, home in [*outputs.items(), *((node, None) for node in scatters)]:
        node = last
        while node.op is Op.SCATTER and node not in victims:
            base = without_reshapes(node.sources[0])
            if base is home or (base.op is Op.SCATTER and base not in taken):
                # Copying the few values is cheaper than a snapshot of all that they were read from.
                if _reads_directly(node.sources[1:2], base):
                    _edit(node, 1, Op.CONTIGUOUS)
            else:
                base = _edit(node, 0, Op.IDENTITY)
            taken.add(base)
            victims[node], node = base, base
        if home is not None and node is not home:
            victims[node] = home
    return Storage(list(outputs), victims)
