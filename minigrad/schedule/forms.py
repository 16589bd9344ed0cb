"""Rewrites heavy nodes into the few forms that kernel skeletons take, sized for the device.

REDUCE     [rows, columns] along the columns
CHUNK      [rows, columns] along runs of rows
SCAN       [outer, length, inner] along runs of the length, each from a carry if there are several
SORT       [rows, columns] within runs of columns
MATMUL     [B, M, K] by [B, N, K]
ATTENTION  as it is, or plain ops where a device has no kernel for it
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

from minigrad.helpers import ceil_div, round_up
from minigrad.ir.node import Node, toposort, under_views
from minigrad.ir.ops import Op
from minigrad.ir.simplify import lift_dot, rewrite
from minigrad.schedule.attention import attention_form, laid_out
from minigrad.schedule.channels import follow_channels
from minigrad.schedule.columns import padded_for
from minigrad.schedule.dots import LONG_ROW, fold, slices, to_matmul
from minigrad.schedule.fp8 import fp8_form
from minigrad.schedule.indexed import indexed_forms
from minigrad.schedule.lines import rounded_scan, scan_form, sort_form
from minigrad.schedule.order import MOST_BATCH_DOTS
from minigrad.schedule.packed import place_unpacking
from minigrad.schedule.scatters import scatter_form
from minigrad.schedule.target import Target

# Column sums first add runs of this many rows: few enough for one block of a row kernel to take.
CHUNK_ROWS = 32
_LONGEST_CHUNK, _FEW_TERMS = 256, 8


def to_forms(roots: Sequence[Node], target_of: Callable[[str], Target]) -> list[Node]:
    unpacked: Counter[Node] = Counter()

    def expand(node: Node, original: Node) -> Node | None:
        if node.op is Op.DOT:
            target = target_of(node.device)
            return fp8_form(node, target) or place_unpacking(node, target, unpacked)
        if node.op is Op.ATTENTION:
            return attention_form(node, target_of(node.device))
        if node.op is Op.REDUCE and (source := node.sources[0]).op is Op.PERMUTE:
            # Memory order, not the view's, decides between summing rows and summing columns.
            axes = [source.arg[axis] for axis in node.arg[1]]
            return source.sources[0].reduce(node.arg[0], axes).permute(source.arg)
        if node.op is Op.SCATTER:
            return scatter_form(node, target_of(node.device))
        return lift_dot(node, original) or rounded_scan(node)

    roots = rewrite(indexed_forms(follow_channels(roots, target_of), target_of), expand)
    consumers, siblings = defaultdict(list), Counter[Hashable]()
    for node in toposort(roots):
        siblings.update(_shared_operands(node))
        for source in node.sources:
            consumers[source].append(node)
    for root in roots:
        consumers[root] = []  # an output must be stored in its own order

    def shape(node: Node, original: Node) -> Node | None:
        if node.op is Op.DOT:
            order = _wanted_order(original, consumers) if original.op is Op.DOT else None
            copies = max((siblings[each] for each in _shared_operands(original)), default=1)
            copies = copies if 1 <= copies <= MOST_BATCH_DOTS else 1  # more are a loop's steps
            return to_matmul(node, order or range(len(node.shape)), copies, target_of(node.device))
        if node.op is Op.ATTENTION and node.arg.order is None:
            return laid_out(node, _wanted_order(original, consumers), target_of(node.device))
        if node.op is Op.REDUCE:
            return _reduce(node, target_of(node.device))
        if node.op is Op.CHANNELS_LAST:  # it has kept `_wanted_order` from choosing another
            return node.sources[0]
        if node.op is Op.SORT:
            return sort_form(node)
        return scan_form(node, target_of(node.device)) if node.op is Op.SCAN else None

    return rewrite(roots, shape)


def _shared_operands(node: Node) -> set[Hashable]:
    """Like dots that have one of these in common, as Q, K and V do, may share a launch."""
    sources = node.sources if node.op is Op.DOT else ()
    return {(node.shape, source.shape, under_views(source)[1]) for source in sources}


def _wanted_order(node: Node, consumers: dict[Node, list[Node]]) -> list[int]:
    """The order into which the program permutes `node`, so that it can be stored that way."""
    axes = [axis for axis, size in enumerate(node.shape) if size > 1]
    units = [axis for axis, size in enumerate(node.shape) if size == 1]
    while True:
        long = [axis for axis, size in enumerate(node.shape) if size > 1]
        sizes = [node.shape[axis] for axis in long]
        for user in consumers[node]:
            if user.op is Op.PERMUTE:
                axes = [axes[long.index(axis)] for axis in user.arg if axis in long]
                break
            if user.op is Op.RESHAPE and [size for size in user.shape if size > 1] == sizes:
                break
        else:
            return units + axes
        node = user


def _row_length(rows: int, columns: int, target: Target) -> int:
    """How long a row one block or thread should take, so that all of the device has work."""
    longest = 16384 if target.kind == "cuda" else 32768
    if columns <= longest or (rows >= 2 * target.processors and columns <= 8 * longest):
        return columns
    lengths = [*range(4096, 511, -8), *range(4095, 511, -1)]
    return next((length for length in lengths if columns % length == 0), 4096)


def _is_attention(node: Node) -> bool:
    """It is stored whole, so the sum of a group of heads can be left to whatever reads that."""
    base = under_views(node)[1]
    return _is_attention(base.sources[0]) if base.op is Op.CAST else base.op is Op.ATTENTION


def _reduce(node: Node, target: Target) -> Node | None:
    (op, axes), source = node.arg, node.sources[0]
    kept = [axis for axis in range(len(source.shape)) if axis not in axes]
    inner_axes = [axis for axis in kept if axis > axes[-1]]
    width = math.prod(source.shape[axis] for axis in inner_axes)
    length = math.prod(source.shape[axis] for axis in axes)
    if width >= 8:
        outer = node.size // width
        source = source.permute([*kept[: len(kept) - len(inner_axes)], *axes, *inner_axes])
        source = source.reshape((outer, length, width))
        if length <= _FEW_TERMS and _is_attention(node.sources[0]):
            return fold(op, slices(source, 1)).reshape(node.shape)
        run = length if length <= _LONGEST_CHUNK else CHUNK_ROWS
        source = padded_for(source, 1, run, op) if outer > 1 else source
        source = source.reshape((source.size // width, width))
        runs = ceil_div(source.shape[0], run)
        partial = Node(Op.CHUNK, node.dtype, (runs, width), (source,), (op, run))
        return partial.reshape((outer, runs // outer, width)).reduce(op, [1]).reshape(node.shape)
    run = _row_length(node.size, length, target)
    if target.kind == "cuda" and run == length > 2 * LONG_ROW:  # padded rows may load in packs
        run = round_up(length, 8)
    if source.shape == (node.size, run) and axes == (1,):
        return None
    source = padded_for(source.permute([*kept, *axes]).reshape((node.size, length)), 1, run, op)
    partial = source.reshape((source.size // run, run)).reduce(op, [1])
    return (
        partial.reshape((node.size, partial.size // node.size)).reduce(op, [1]).reshape(node.shape)
    )
