"""A sum of dots on a GPU becomes one MATMUL with several terms, which share their accumulators.

An adapter's product then costs the large one a further step along K, and the gradient of an input
that several layers read is stored once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from minigrad.ir.node import Node
from minigrad.ir.ops import Op
from minigrad.ir.simplify import in_order
from minigrad.schedule.dots import is_strided
from minigrad.schedule.packed import dot_of
from minigrad.schedule.target import Target

_MOST_TERMS = 8
_REACH = 24  # dots in the program: a term's operands stay in memory until the last term is reached


def _can_join(dot: Node) -> bool:
    return (
        dot_of(dot).dtype.is_half and not dot_of(dot).packed and all(map(is_strided, dot.sources))
    )


def _leave_out(node: Node, dots: Sequence[Node], inside: set[Node]) -> Node | None:
    """What remains of a sum. The graph is the scheduler's own, so it is changed in place."""
    if node not in inside:
        return None if node in dots else node
    rest = [kept for source in node.sources if (kept := _leave_out(source, dots, inside))]
    node.op, node.sources = node.op if len(rest) == 2 else Op.RESHAPE, tuple(rest)
    return node if rest else None


def join_dots(roots: Sequence[Node], target_of: Callable[[str], Target]) -> None:
    order = in_order(roots)
    dots = (n for n in order if n.op is Op.MATMUL and target_of(n.device).kind == "cuda")
    if len(places := {dot: place for place, dot in enumerate(dots)}) < 2:
        return
    uses = Counter([*roots, *(source for node in order for source in node.sources)])
    # For each sum, the dots that nothing else needs, and the additions and reshapes above them.
    sums: dict[Node, tuple[list[Node], set[Node]]] = {}
    for node in order:
        if node in places:
            sums[node] = [node], set()
        elif node.op in (Op.ADD, Op.RESHAPE):
            if parts := [sums.pop(s) for s in node.sources if s in sums and uses[s] == 1]:
                terms = [dot for own, _ in parts for dot in own]
                if len(inside := {node}.union(*(above for _, above in parts))) <= 8 * _MOST_TERMS:
                    sums[node] = terms, inside
    for top, (terms, inside) in sums.items():
        if len(terms) < 2 or not (
            terms := sorted(filter(_can_join, terms), key=places.__getitem__)
        ):
            continue
        *earlier, last = terms[-_MOST_TERMS:]
        joining = [
            dot
            for dot in earlier
            if (dot.shape, dot.sources[0].dtype) == (last.shape, last.sources[0].dtype)
            and places[last] - places[dot] <= _REACH
        ]
        _leave_out(top, joining, inside)
        deepest_first = sorted([*joining, last], key=lambda dot: -dot.sources[0].shape[2])
        last.sources = tuple(source for dot in deepest_first for source in dot.sources)
