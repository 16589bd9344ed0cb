"""Checkpointing (Chen et al., 2016): a backward pass computes a region of the graph again.

Gradient rules are given copies of the region's nodes. The copies read its inputs through AFTER, or
the scheduler would merge them with the originals. They read the same random keys.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from minigrad.dtype import dtypes
from minigrad.ir.node import Node, constant, through_views, toposort, under_views
from minigrad.ir.ops import Op
from minigrad.ir.shape import Run, capacity
from minigrad.ir.symbol import Symbol


@dataclass(eq=False)
class Region:
    arguments: frozenset[int]  # serials
    keeps_results: bool  # if not, the products that read them compute them again too


def mark_region(region: Region, results: Iterable[Node], first: int) -> None:
    """What led to `results`, from the serial `first` on. It takes over any regions inside it."""
    for node in toposort(results, lambda node: node.sources if node.serial >= first else ()):
        if node.serial >= first:
            node.region = region


def signal(*nodes: Node) -> Node:
    """For AFTER: one stored element that cannot be computed before these are."""
    flag = constant(False, dtypes.bool, nodes[0].device)
    for node in nodes:
        if capacity(node.size):
            corner = node.slice([Run(0, 1)] * len(node.shape)).reshape(())
            flag = flag ^ corner.equals(0).to(flag.device)
    return flag.mark(Op.CONTIGUOUS)


def is_signal(node: Node) -> bool:
    return node.op is Op.CONTIGUOUS and node.dtype is dtypes.bool and not node.shape


def after(node: Node, flag: Node) -> Node:
    return node.apply(Op.AFTER, flag.to(node.device))


class _Copies:
    """Those of one region. They wait for `flag`."""

    def __init__(self, region: Region, flag: Node) -> None:
        self.region, self.flag = region, flag
        self.copies: dict[Node, Node] = {}

    def _repeats(self, node: Node) -> bool:
        """A call may be a collective, which runs once."""
        inside = node.region is self.region and node.buffer is None
        return inside and bool(node.sources) and node.op is not Op.CALL

    def _delays(self, node: Node) -> bool:
        """Whether an input is an activation. Weights and masks are read as they are: a dot would
        copy the former, and attention could not see through the latter."""
        if node.op is Op.VARIABLE:
            return not isinstance(node.arg.origin, Symbol)
        computed = node.tracked and node.op is not Op.DETACH
        computed = computed and any(source.tracked for source in node.sources)
        return computed or node.serial in self.region.arguments

    def _missing(self, node: Node) -> Sequence[Node]:
        return node.sources if node not in self.copies and self._repeats(node) else ()

    def copy(self, node: Node) -> Node:
        if not self._repeats(node):
            return node
        # In the program's order, which is the order of the kernels.
        for each in sorted(toposort([node], self._missing), key=lambda each: each.serial):
            if each in self.copies:
                continue
            if self._repeats(each):
                self.copies[each] = each.replace(*[self.copies[s] for s in each.sources])
                self.copies[each].label = each.label and each.label._replace(phase="backward")
            else:
                self.copies[each] = after(each, self.flag) if self._delays(each) else each
        return self.copies[node]


class Recomputation:
    """What one backward pass computes again."""

    def __init__(self) -> None:
        self.regions: dict[Region, _Copies] = {}

    def _copy(self, node: Node, *awaited: Node) -> Node:
        if node.region not in self.regions:
            self.regions[node.region] = _Copies(node.region, signal(*awaited))
        return self.regions[node.region].copy(node)

    def _operand(self, source: Node, gradient: Node) -> Node:
        views, inner = under_views(source)
        if not inner.region or inner.region.keeps_results:
            return source
        return through_views(views, self._copy(inner, gradient))

    def for_rule(self, node: Node, gradient: Node) -> Node:
        """The node that a gradient rule should read in place of `node`."""
        if node.region and node.region.keeps_results:
            return self._copy(node, gradient, node)  # the gradient alone may be a constant
        if node.region:
            return self._copy(node, gradient)
        if node.op is Op.DOT:
            return node.replace(*[self._operand(source, gradient) for source in node.sources])
        return node
