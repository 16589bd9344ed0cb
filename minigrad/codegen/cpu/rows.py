"""The rows skeleton on the CPU. A work item is a run of rows, or a part of one long row."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from minigrad.codegen import edges
from minigrad.codegen.c_printer import c_type
from minigrad.codegen.cpu.printer import CPUPrinter
from minigrad.codegen.extents import unneeded
from minigrad.codegen.program import Program, Target
from minigrad.codegen.work import Work, expressions
from minigrad.helpers import ceil_div
from minigrad.ir import scalar
from minigrad.ir.index import ZERO, Expr, literal, number, stride_of, variable
from minigrad.ir.node import identity_of, toposort
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel

_ITEM_SIZE = 1 << 14  # elements
_NARROW_SPAN = 32  # so few cache lines that they are still there for the next row
_MOST_UNROLLED = 512  # operations in a row that is written out

Needs = Callable[[Expr], list[Expr]]


@dataclass(frozen=True)
class Rows:
    unrolled: bool  # whether each row is written out in full


def _steady_length(kernel: Kernel, size: int, unit: int, needs: Needs) -> int:
    """The length of an inner loop over `size` steps along which the loads move most steadily, so
    that it vectorizes. A step is `unit` elements, and `needs` gives what is computed at one.
    """
    sizes = {math.prod(n.shape[axis:]) for n in kernel.body for axis in range(len(n.shape))}
    lengths = {size, *sizes, *(each // unit for each in sizes if each % unit == 0)}
    best, fewest = size, math.inf
    for length in sorted((n for n in lengths if n > 1 and size % n == 0), reverse=True):
        inner = variable("inner", length)
        exprs = toposort(needs(variable("outer", size // length) * length + inner))
        jumps = sum(each.op is Op.DIGIT and stride_of(each, inner) != 0 for each in exprs)
        if jumps < fewest:
            best, fewest = length, jumps
        if not jumps:
            break
    return best


def _everything(work: Work) -> list[Expr]:
    return [*expressions(work.reductions), *work.last_pass(), *work.per_row()]


def _transposes(work: Work, row: Expr, column: Expr) -> bool:
    """Whether some load runs down the rows, and takes a new cache line at each column."""
    indices = (each.sources[0] for each in toposort(work.last_pass()) if each.op is Op.LOAD)
    return any(
        (stride_of(i, column) or 0) >= 16 and stride_of(i, row) in (1, None) for i in indices
    )


@contextlib.contextmanager
def _each_row(out: CPUPrinter, rows: int, columns: int, run: int, span: int) -> Iterator[None]:
    """An item is `run` rows, and of each the `span` columns from `left` to `right`."""
    tiles = ceil_div(columns, span)
    with out.loop("item", "begin", "end"):
        out.line(
            f"i64 top = item / {tiles} * {run}, left = item % {tiles} * {span};",
            edges.stop("bottom", "top", run, rows),
            edges.stop("right", "left", span, columns),
        )
        kernel, unit = out.kernel, out.kernel.size // (rows * columns)
        covered = (span if rows == 1 else run * columns) * unit
        if skipped := unneeded(out, kernel, f"(top * {columns} + left) * {unit}", covered):
            with out.block(f"if ({skipped})"):
                for name, stage in zip(out.parameters, kernel.outputs, strict=False):
                    if stage.op is Op.CHUNK:
                        with out.loop("column", "left", "right"):
                            out.line(f"{name}[top / {run} * {columns} + column] = 0;")
                out.line("continue;")
        with out.loop("row", "top", "bottom"):
            skipped = unneeded(out, kernel, f"row * {columns * unit}", columns * unit)
            if skipped and run > 1:  # the first row of a run starts its sums
                out.line(f"if (row > top && {skipped}) continue;")
            yield


def _render_short_rows(kernel: Kernel, name: str, short: int) -> Program:
    """Each row is written out in full, and a vector's lanes take neighbouring rows."""

    def works_at(row: Expr) -> list[Work]:
        return [Work(kernel, row, number(column), short) for column in range(short)]

    def needs(row: Expr) -> list[Expr]:
        return [expr for work in works_at(row) for expr in _everything(work)]

    columns = _steady_length(kernel, kernel.size // short, short, needs)
    rows, out = kernel.size // short // columns, CPUPrinter(kernel)
    place = variable("row", rows) * columns + variable("column", columns)
    works, span = works_at(place), min(_ITEM_SIZE // short, columns)
    run = _ITEM_SIZE // short // span
    with _each_row(out, rows, columns, run, span), out.loop("column", "left", "right", simd=True):
        for which, (stage, _, total) in enumerate(works[0].reductions):
            value = literal(identity_of(stage.arg[0], stage.dtype), stage.dtype)
            for work in works:
                value = scalar.apply(stage.arg[0], value, work.reductions[which].value)
            out.define(total, f"{c_type(stage.dtype)} {total} = {out(value)};")
        for value in needs(place):  # all first, as a result may replace an input
            out(value)
        for work in works:
            for _, value, array in work.stores:
                out.line(f"{array}[{out(work.index)}] = {out(value)};")
        for _, value, array in works[0].row_stores:
            out.line(f"{array}[{out(place)}] = {out(value)};")
    return out.program(name, ceil_div(rows, run) * ceil_div(columns, span))


def _render_long_rows(kernel: Kernel, name: str, columns: int) -> Program:
    """Where a row lies in pieces, as a channel of a batch of images does, a loop takes each."""
    rows, out = kernel.size // columns, CPUPrinter(kernel)
    row = variable("row", rows)
    length = _steady_length(
        kernel, columns, 1, lambda column: _everything(Work(kernel, row, column, columns))
    )
    pieces = columns // length
    column = variable("piece", pieces) * length + variable("column", length)
    work = Work(kernel, row, column, columns)
    run = work.chunks[0].stage.arg[1] if work.chunks else max(_ITEM_SIZE // columns, 1)
    run = rows if _is_serial(work) else run
    with _each_row(out, rows, columns, run, columns):
        for phase in work.phases():
            out.reduce_row([work.reductions[place] for place in phase], length, pieces)
        for value in work.per_row():
            out(value)
        if work.last_pass():
            with out.pieces(pieces), out.loop("column", 0, length, simd=not _is_serial(work)):
                out.finish(work, row, column)
        for store in work.row_stores:
            out.line(f"{store.name}[row] = {out(store.value)};")
        out.scatter(work.row_scatters)
    return out.program(name, ceil_div(rows, run))


def _is_serial(work: Work) -> bool:
    """Scatters that combine may hit one element twice, so they get a single thread."""
    return any(scatter.stage.arg for scatter in work.scatters + work.row_scatters)


def _render_elements(kernel: Kernel, name: str) -> Program:
    columns = kernel.columns or _steady_length(
        kernel, kernel.size, 1, lambda place: Work(kernel, ZERO, place, kernel.size).last_pass()
    )
    rows = kernel.size // columns
    row, column = variable("row", rows), variable("column", columns)
    work, out = Work(kernel, row, column, columns), CPUPrinter(kernel)
    run = work.chunks[0].stage.arg[1] if work.chunks else max(_ITEM_SIZE // columns, 1)
    span = min(max(_ITEM_SIZE // run, 256), columns)
    if not work.chunks and _transposes(work, row, column):
        run, span = _ITEM_SIZE // _NARROW_SPAN, _NARROW_SPAN
    run, span = (rows, columns) if _is_serial(work) else (run, span)
    with _each_row(out, rows, columns, run, span):
        with out.loop("column", "left", "right", simd=not _is_serial(work)):
            out.finish(work, row, column)
    return out.program(name, ceil_div(rows, run) * ceil_div(columns, span))


def configurations(kernel: Kernel, target: Target) -> list[Rows]:
    plain = kernel.stages_of(Op.REDUCE) and not kernel.stages_of(Op.CHUNK, Op.SCATTER)
    short = plain and len(kernel.body) * (kernel.columns or 1) <= _MOST_UNROLLED
    return [Rows(unrolled=False)] + [Rows(unrolled=True)] * bool(short)


def render(kernel: Kernel, rows: Rows, name: str, target: Target, copies: int) -> Program:
    if not (kernel.columns and kernel.stages_of(Op.REDUCE)):
        return _render_elements(kernel, name)
    write = _render_short_rows if rows.unrolled else _render_long_rows
    return write(kernel, name, kernel.columns)
