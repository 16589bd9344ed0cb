"""Forms on a GPU for adding whole rows into a table, as an embedding's gradient does."""

from __future__ import annotations

from minigrad.dtype import dtypes
from minigrad.ir.node import Node, concatenate, constant, iota
from minigrad.ir.ops import Op
from minigrad.ir.simplify import without_reshapes
from minigrad.schedule.target import Target

_LARGE_TABLE = 1 << 24  # elements


def _adds_rows(node: Node) -> bool:
    if node.arg is not Op.ADD or len(node.shape) != 2 or node.sources[3].op is not Op.EXPAND:
        return False
    along = node.sources[3].sources[0]
    whole = along.size == along.shape[-1] == node.shape[1]
    return whole and without_reshapes(along).op is Op.IOTA


def _column_sums(base: Node, values: Node, rows: Node) -> Node:
    """For many rows and a tiny table, where atomic adds would wait on one another."""
    height, width = base.shape
    chosen = (rows.equals(row).where(values, 0) for row in range(height))
    sums = [each.reshape((values.size // width, width)).sum(0) for each in chosen]
    return base + concatenate(sums, 0)


def _sparse(table: Node, values: Node, ids: Node) -> Node:
    """For few rows and a large table of zeros, which is then never stored. Rows with one id are
    added up in the place of the last of them."""
    (height, width), device = table.shape, table.device
    ids = ids.expand((*values.shape[:-1], 1)).reshape((count := values.size // width, 1))
    numbers = (iota(count, device) + 1).reshape((count, 1))
    last = constant(0, dtypes.int32, device, (height,)).scatter([ids], numbers, Op.MAX)
    columns, sums = iota(width, device), constant(0, table.dtype, device, (count, width))
    sums = sums.scatter([last.gather([ids]) - 1, columns], values.reshape(sums.shape), Op.ADD)
    return sums.gather([last.reshape((height, 1)) - 1, columns])


def scatter_form(node: Node, target: Target) -> Node | None:
    if target.kind != "cuda" or not _adds_rows(node):
        return None
    base, values, rows, _ = node.sources
    if node.shape[0] <= 4 and values.size >= 64 * node.size:
        return _column_sums(base, values, rows)
    empty = base.op is Op.CONSTANT and base.arg == 0
    if empty and node.size >= 8 * values.size and rows.op is Op.EXPAND:
        ids, preferred = rows.sources[0], node.size >= _LARGE_TABLE
        if ids.shape[-1] == 1 and target.choose("sparse rows", (False, True), preferred):
            return _sparse(base, values, ids)
    return None
