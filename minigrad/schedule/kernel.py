"""A kernel: stages that share one loop nest, and the memory that they read and write."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minigrad.helpers import ceil_div
from minigrad.ir.attention import BASE
from minigrad.ir.lower import Lowering
from minigrad.ir.node import Node, toposort, under_views
from minigrad.ir.ops import ELEMENTWISE, Op
from minigrad.schedule.stages import LEAVES


def read_sources(node: Node) -> Sequence[Node]:
    """A base is already in the memory that is written."""
    if node.op is Op.ATTENTION:
        return node.sources[:BASE]
    return node.sources[1:] if node.op is Op.SCATTER else node.sources


def loop_size(stage: Node) -> int:
    """How many elements a stage's loop visits."""
    if stage.op in (Op.REDUCE, Op.CHUNK, Op.SCATTER):
        return read_sources(stage)[0].size
    return stage.size


def usual_depth(dot: Node) -> int:
    """A MATMUL's K. Batches that each have an extent of their own share it between them."""
    total = 0
    for left in dot.sources[::2]:
        shared = any(v.op is Op.EXTENT and v.sources[1].shape for v in under_views(left)[0])
        total += ceil_div(left.shape[2], left.shape[0] if shared else 1)
    return total


def body_of(members: Sequence[Node], stages: Collection[Node]) -> tuple[list[Node], list[Node]]:
    """The nodes that computing `members` takes, sources first, and those that are loaded."""
    own = set(members)

    def is_loaded(node: Node) -> bool:
        return node.op in LEAVES or (node in stages and node not in own)

    body = toposort(members, lambda node: () if is_loaded(node) else read_sources(node))
    return body, [node for node in body if is_loaded(node)]


def structure_of(body: Sequence[Node], inputs: Collection[Node]) -> tuple[Any, ...]:
    """Equal for work that differs only in the memory it is given, as a model's layers do."""
    places = {node: place for place, node in enumerate(body)}
    entries: list[Any] = []
    for node in body:
        if node in inputs:
            entries.append((node.dtype, node.shape, node.op is Op.VARIABLE and node.arg[1]))
        else:
            arg = node.arg.hex() if isinstance(node.arg, float) else node.arg
            sources = tuple([places[source] for source in read_sources(node)])
            entries.append((node.op, node.dtype, node.shape, sources, arg))
    return tuple(entries)


class Live(NamedTuple):
    """Of each `period` elements of a loop, only the first `extent * stride` are needed.

    A dot's period is one matrix, or else its stride is whole ones. Attention's period is the rows
    that its blocks hold.
    """

    extent: Node  # an integer among the kernel's inputs
    stride: int
    period: int


@dataclass(eq=False)
class Kernel:
    """Its loop covers `size` elements in rows of `columns`, if any stage cares where rows end.

    A stage of fewer elements than that has one for each row.
    """

    stages: list[Node]  # sources first
    outputs: list[Node]
    inputs: list[Node]
    body: list[Node]
    size: int
    columns: int | None = None
    position: float = 0  # where the program wrote its first stage
    # Inputs read only at the element being written, and so safe to overwrite as the loop goes.
    in_step: set[Node] = field(default_factory=set)
    # For a matrix-vector product: the stages that make its vector, and how far apart the two rows
    # are that a block takes together.
    prologue: list[Node] = field(default_factory=list)
    pair_distance: int | None = None
    # An input, and the output that goes into its memory.
    aliases: dict[Node, Node] = field(default_factory=dict)
    live: Live | None = None
    reasons: dict[Node, str] = field(default_factory=dict)  # why each output is stored, if asked

    @property
    def device(self) -> str:
        return self.stages[0].device

    def stages_of(self, *ops: Op) -> list[Node]:
        return [stage for stage in self.stages if stage.op in ops]

    @property
    def skeleton(self) -> str:
        special = self.stages_of(Op.MATMUL, Op.ATTENTION, Op.SCAN, Op.SORT, Op.COPY, Op.CALL)
        return special[0].op.name.lower() if special else "vector" if self.pair_distance else "rows"

    @property
    def parameters(self) -> list[Node]:
        return self.outputs + self.inputs

    def lowering(self) -> Lowering:
        return Lowering(
            {node: self.parameters.index(self.aliases.get(node, node)) for node in self.inputs}
        )

    def structure(self) -> tuple[Any, ...]:
        places = {node: place for place, node in enumerate(self.body)}
        groups = (
            self.prologue,
            self.stages,
            self.outputs,
            self.aliases.keys(),
            self.aliases.values(),
        )
        roles = tuple(tuple([places[node] for node in group]) for group in groups)
        live = self.live and (places[self.live.extent], *self.live[1:])
        sizes = (self.size, self.columns, self.pair_distance, live)
        return structure_of(self.body, set(self.inputs)), roles, sizes

    def operations(self) -> int:
        total = 0
        for node in set(self.body).difference(self.inputs):
            if node.op is Op.MATMUL:
                total += 2 * node.size * usual_depth(node)
            elif node.op is Op.ATTENTION:
                # The products that the result needs, not those that a kernel repeats to get them.
                depth, width = node.sources[0].shape[-1], node.sources[2].shape[-1]
                depths = {
                    "output": depth + width,
                    "query": depth + width,
                    "key": depth,
                    "value": width,
                }
                total += 2 * node.sources[3].size * depths.get(node.arg.part, 0)
            elif node.op in (Op.REDUCE, Op.CHUNK, Op.SCAN) or (node.op is Op.SCATTER and node.arg):
                total += loop_size(node)
            elif node.op in ELEMENTWISE and node.op not in (Op.CAST, Op.BITCAST):
                total += min(node.size, self.size) * node.dtype.is_float
        return total

    def nbytes(self) -> int:
        """Each element read or written counts once."""
        written = sum(min(n.size, loop_size(n)) * n.dtype.itemsize for n in self.outputs)
        wanted, share = dict.fromkeys(self.body, 0), dict.fromkeys(self.body, 1.0)
        for node in reversed(self.body):
            tiled = node.op in (Op.MATMUL, Op.ATTENTION)
            for source in read_sources(node) if node not in self.inputs else ():
                more = loop_size(node) if node in self.stages else wanted[node]
                more = source.size if tiled else more
                taken = node.op is Op.TAKE and source is node.sources[0]
                share[source] = share[node] * (min(node.size / source.size, 1) if taken else 1)
                wanted[source] = min(int(source.size * share[source]), wanted[source] + more)
        return written + sum(wanted[node] * node.dtype.itemsize for node in self.inputs)
