"""Numbers and slice offsets that keep changing in an otherwise equal graph become variables.

Without this, a loop over `data[i : i + 32]` or `x * rate` would compile on every turn. The
offsets that change from step to step within one graph (see `loops.py`) become variables too.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from minigrad.dtype import DType, dtypes, index_dtype
from minigrad.engine.loops import long_sums, repeated_slices
from minigrad.engine.plan import RecentCache
from minigrad.ir.node import Node, needed_sources, positions, toposort
from minigrad.ir.ops import VIEWS, Op, Scalar
from minigrad.schedule.outline import Outline, node_of, outline

Outlined = tuple[Outline, list[Node], list[Node]]  # with its stored nodes and its variables
_EXACT_VERSIONS = 6  # a few versions of a graph are each worth the fastest kernels
_SMALL = 1 << 22  # so many elements are computed in less time than a kernel takes to compile


@dataclass
class _Family:
    """Graphs that differ only in their numbers."""

    numbers: list[Any]  # those of the first, by entry
    versions: int = 0
    changing: set[int] = field(default_factory=set)


_families: RecentCache[_Family] = RecentCache(400_000)  # nodes


def _changing(structure: Outline) -> set[int]:
    """The entries that should no longer be compiled in."""
    fixed, numbers = [], []
    cheap: list[bool] = []
    for entry in structure.entries:
        op, dtype, shape, sources, arg = entry[:5]
        # To be read at any offset, a value may have to be computed whole.
        whole = op in (Op.BUFFER, Op.IOTA, Op.CONTIGUOUS) or math.prod(shape) <= _SMALL
        cheap.append(cheap[sources[0]] if op in VIEWS else whole)
        free = cheap[-1] if op in (Op.SLICE, Op.PAD) else op is Op.CONSTANT and dtype.kind != "b"
        numbers.append(arg if free else None)
        fixed.append((*entry[:4], *entry[5:]) if free else entry)
    key = hash((tuple(fixed), structure.outputs)), len(fixed)
    family = _families.get(key, lambda: _Family(numbers), len(fixed) + 100)
    family.versions += 1
    pairs = enumerate(zip(numbers, family.numbers, strict=True))
    family.changing.update(place for place, (now, first) in pairs if now != first)
    return family.changing if family.versions > _EXACT_VERSIONS else set()


def _variable(value: int, low: int, high: int, dtype: DType, device: str) -> Node:
    return Node(Op.VARIABLE, dtype, (), (), Scalar(low, high, value, object()), device)


def _number(node: Node) -> Node:
    wide = node.dtype.itemsize == 8
    carrier, value = dtypes.int64 if wide else dtypes.int32, node.arg
    if node.dtype.is_float:
        value = int.from_bytes(struct.pack("<d" if wide else "<f", value), "little")
    result = _variable(int(carrier.hold(value)), carrier.min, carrier.max, carrier, node.device)
    if node.dtype.is_float:
        result = result.bitcast(dtypes.float64 if wide else dtypes.float32)
    return result.cast(node.dtype).expand(node.shape)


def _places(part: Node, whole: Node, starts: Sequence[int]) -> list[Node]:
    """For each axis, the index in `whole` of the elements of `part`."""
    index = []
    for axis, (start, length, size) in enumerate(zip(starts, whole.shape, part.shape, strict=True)):
        place = positions(part.shape, axis, part.device)
        if length != size:
            dtype = index_dtype(max(length, size))
            low, high = sorted((0, length - size))
            place = place.cast(dtype) + _variable(start, low, high, dtype, part.device)
        index.append(place)
    return index


def _shifted(node: Node) -> Node:
    """A slice or a pad as a gather, which reads zeros outside its table."""
    source = node.sources[0]
    runs = node.arg if node.op is Op.SLICE else [(-before, 1) for before in node.arg]
    if not node.size or not source.size or any(step != 1 for _, step in runs):
        return node
    return source.gather(_places(node, source, [start for start, _ in runs]))


def with_variables(graph: Outlined, numbers: bool) -> Outlined | None:
    """Is told of each graph with no plan. Gives one with fewer kernels to compile, once that pays.

    Without `numbers`, it does not try to serve graphs that have other numbers.
    """
    structure, stored, variables = graph
    changing = repeated_slices(structure) | (_changing(structure) if numbers else set())
    sums = long_sums(structure)
    if not changing and not sums:
        return None
    nodes: list[Node] = []
    pads: dict[Node, Node] = {}  # as they were, by what they have become
    for place, entry in enumerate(structure.entries):
        op, _, _, _, arg, _, label = entry
        if op in (Op.BUFFER, Op.VARIABLE):
            nodes.append(stored[arg] if op is Op.BUFFER else variables[arg[0]])
            continue
        node = plain = node_of(entry, nodes)
        if place in changing:
            node = _number(node) if op is Op.CONSTANT else _shifted(node)
            pads |= {node: plain} if op is Op.PAD else {}
        elif place in sums and (pad := pads.get(node.sources[1])) and not node.dtype.is_narrow:
            # The gradient of a slice is added in place, or the whole sum would be quadratic.
            index = _places(pad.sources[0], pad, pad.arg)
            node = node.sources[0].scatter(index, pad.sources[0], Op.ADD)
        elif sums.get(place):
            node = node.mark(Op.CONTIGUOUS)
        node.label = label
        nodes.append(node)
    outputs = [(nodes[at], None if home is None else nodes[home]) for at, home in structure.outputs]
    roots = [node for pair in outputs for node in pair if node is not None]
    return outline(toposort(roots, needed_sources), outputs)
