"""Frees the history of a stored value once no gradient can reach it."""

from __future__ import annotations

import weakref

from minigrad.engine.cell import Cell, forget_sources, holder
from minigrad.ir.node import Node
from minigrad.ir.ops import Op

# Cells that `replace` gave to a second tensor. A node knows only one of the tensors that own it.
renamed: weakref.WeakSet[Cell] = weakref.WeakSet()


def _may_be_differentiated(node: Node, known: set[Node]) -> bool:
    """Whether a live tensor could send a gradient through `node`, as one can through those that
    are `known`. If in doubt, it could."""
    seen, stack = {node}, [node]
    while stack:
        each = stack.pop()
        owned = each.cell is not None if each.owner is None else each.owner() is not None
        cell = holder(each)
        if owned or each in known or cell and (each.op is Op.IDENTITY or cell in renamed):
            return True
        for reference in list(each.users or ()):
            user = reference()
            if user is not None and user.tracked and user.op is not Op.DETACH and user not in seen:
                seen.add(user)
                stack.append(user)
    return False


class _Detached:
    """Values with a history that were detached. Once only their detached views are left, that
    history must go: it holds the memory of every earlier step of a loop."""

    def __init__(self) -> None:
        self.nodes: weakref.WeakSet[Node] = weakref.WeakSet()
        self.delay = 0

    def sweep(self) -> None:
        self.delay -= 1
        if self.delay < 0 and self.nodes:
            wanted: set[Node] = set()
            for node in sorted(self.nodes, key=lambda node: -node.serial):
                if node.buffer is None:
                    continue
                if _may_be_differentiated(node, wanted):
                    wanted.add(node)
                else:
                    forget_sources(node)
                    self.nodes.discard(node)
            self.delay = len(self.nodes) // 4  # so that those which stay cost a constant each time


detached = _Detached()
