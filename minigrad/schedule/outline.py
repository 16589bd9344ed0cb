"""A graph's structure without its data: what is scheduled, and the key under which it is cached."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from minigrad.ir.node import Node, needed_sources
from minigrad.ir.ops import MARKERS, SCHEDULED_MARKERS, Op, Scalar
from minigrad.ir.symbol import Symbol


class Outline(NamedTuple):
    """Slots are numbered: buffers read, then variables, then the outputs that need new buffers."""

    # (op, dtype, shape, places of the sources, arg, device, label), sources first.
    entries: tuple[tuple[Any, ...], ...]
    # The place of each output, and that of the buffer which it overwrites, if it does.
    outputs: tuple[tuple[int, int | None], ...]


def node_of(entry: tuple[Any, ...], earlier: Sequence[Node]) -> Node:
    """A fresh node for an entry, given those of the entries before it."""
    op, dtype, shape, sources, arg, device, label = entry
    arg = float.fromhex(arg) if op is Op.CONSTANT and dtype.is_float else arg
    node = Node(op, dtype, shape, tuple([earlier[place] for place in sources]), arg, device)
    node.label = label
    return node


class StaleValueError(RuntimeError):
    pass


def check_present(node: Node) -> None:
    if node.op is Op.BUFFER and node.buffer is None:
        raise StaleValueError(
            f"backward needs the value that a {node.dtype.name} tensor of shape {node.shape} "
            "had before it was overwritten by an assign, an optimizer step or a TinyJit replay"
        )


def outline(
    order: Sequence[Node], outputs: Sequence[tuple[Node, Node | None]]
) -> tuple[Outline, list[Node], list[Node]]:
    """The outline of `order`, a toposort, with its stored nodes and its variables."""
    entries: list[tuple[Any, ...]] = []
    places: dict[Node, int] = {}
    buffers: list[Node] = []
    variables: list[Node] = []
    known_variables: dict[Any, int] = {}
    # Kernels run in the order that the program wrote them, which frees memory as it intended.
    for node in sorted(order, key=lambda node: -1 if node.buffer is not None else node.serial):
        op, arg = node.op, node.arg
        if node.buffer is not None:
            op, arg = Op.BUFFER, len(buffers)
            buffers.append(node)
        elif op is Op.BUFFER:
            check_present(node)
        elif op in MARKERS and op not in SCHEDULED_MARKERS:
            places[node] = places[node.sources[0]]
            continue
        elif op is Op.VARIABLE:
            origin = arg.origin.key if isinstance(arg.origin, Symbol) else id(arg.origin)
            identity = (origin, arg, node.dtype, node.device)
            if identity in known_variables:
                places[node] = known_variables[identity]
                continue
            known_variables[identity] = len(entries)
            arg = (len(variables), Scalar(arg.low, arg.high))
            variables.append(node)
        elif op is Op.CONSTANT and node.dtype.is_float:
            arg = arg.hex()  # -0.0 must differ from 0.0, and NaN must equal NaN
        places[node] = len(entries)
        sources = tuple([places[source] for source in needed_sources(node)])
        entries.append((op, node.dtype, node.shape, sources, arg, node.device, node.label))
    wanted = tuple((places[node], None if home is None else places[home]) for node, home in outputs)
    return Outline(tuple(entries), wanted), buffers, variables
