"""The rows skeleton on the CPU. A work item is a run of rows, or a part of one long row."""

from __future__ import annotations

import math

from minigrad.codegen.cpu_printer import CPUPrinter
from minigrad.codegen.program import Program, Target
from minigrad.codegen.work import Work
from minigrad.helpers import ceil_div
from minigrad.ir.index import Expr, stride_of, variable
from minigrad.ir.node import toposort
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel

_ITEM_SIZE = 1 << 14  # elements
_NARROW_SPAN = 32  # so few cache lines that they are still there for the next row


def _row_length(kernel: Kernel) -> int:
    """The longest row along which every load moves steadily, so that it vectorizes."""
    shapes = {node.shape for node in kernel.body if node.size == kernel.size}
    lengths = {math.prod(shape[axis:]) for shape in shapes for axis in range(len(shape))}
    for length in sorted((each for each in lengths if each > 1), reverse=True):
        column = variable("column", length)
        work = Work(kernel, variable("row", kernel.size // length), column, length)
        indices = [each for each in toposort(work.last_pass()) if each.op is Op.DIGIT]
        if all(stride_of(index, column) == 0 for index in indices):
            break
    else:
        return kernel.size
    return length


def _transposes(work: Work, row: Expr, column: Expr) -> bool:
    """Whether some load runs down the rows, and takes a new cache line at each column."""
    indices = (each.sources[0] for each in toposort(work.last_pass()) if each.op is Op.LOAD)
    return any(
        (stride_of(i, column) or 0) >= 16 and stride_of(i, row) in (1, None) for i in indices
    )


def render_rows(kernel: Kernel, name: str, target: Target, copies: int) -> Program:
    columns = kernel.columns or _row_length(kernel)
    rows = kernel.size // columns
    row, column = variable("row", rows), variable("column", columns)
    work, out = Work(kernel, row, column, columns), CPUPrinter(kernel)
    run = work.chunks[0].stage.arg[1] if work.chunks else max(_ITEM_SIZE // columns, 1)
    span = columns if work.reductions else min(max(_ITEM_SIZE // run, 256), columns)
    if not (work.reductions or work.chunks or work.per_row()) and _transposes(work, row, column):
        run, span = _ITEM_SIZE // _NARROW_SPAN, _NARROW_SPAN
    # Scatters that combine may hit one element twice, so they get a single thread.
    serial = any(scatter.stage.arg for scatter in work.scatters + work.row_scatters)
    run, span = (rows, columns) if serial else (run, span)
    tiles = ceil_div(columns, span)
    with out.loop("item", "begin", "end"):
        out.line(
            f"i64 top = item / {tiles} * {run}, left = item % {tiles} * {span};",
            f"i64 bottom = top + {run} < {rows} ? top + {run} : {rows};",
            f"i64 right = left + {span} < {columns} ? left + {span} : {columns};",
        )
        with out.loop("row", "top", "bottom"):
            for phase in work.phases():
                out.reduce_row([work.reductions[place] for place in phase], columns)
            for value in work.per_row():
                out(value)
            if work.last_pass():
                with out.loop("column", "left", "right", simd=not serial):
                    out.finish(work, row, column)
            for store in work.row_stores:
                out.line(f"{store.name}[row] = {out(store.value)};")
            out.scatter(work.row_scatters)
    return out.program(name, ceil_div(rows, run) * tiles)
