"""Takes a dot's finished tile from shared memory through its epilogue, in whole rows.

A thread keeps to its columns, and takes a few rows at once so that their loads are in flight
together. The next few are asked of the L2 cache meanwhile.
"""

from __future__ import annotations

from minigrad.codegen.c_printer import c_type
from minigrad.codegen.cuda.loads import is_direct
from minigrad.codegen.hopper.printer import HopperPrinter
from minigrad.codegen.work import Work
from minigrad.helpers import ceil_div
from minigrad.ir.index import Expr, placeholder, variable
from minigrad.ir.node import toposort
from minigrad.ir.ops import Op
from minigrad.schedule.tiles import HopperTile

_ROWS_AT_ONCE, _HELD_BYTES = 4, 384  # of a thread's loads; more would not fit in registers


def write_epilogue(
    out: HopperPrinter, tile: HopperTile, pitch: int, thread: str, threads: int
) -> None:
    """The tile at `finished` starts at `first_row` and `first_column`, but only its part from `top`
    and `left` on is its own."""
    (dot,), width = out.kernel.stages_of(Op.MATMUL), out.width
    (batches, rows, columns), pack = dot.shape, out.pack(dot.dtype)
    across = min(tile.columns // width, threads)
    down = threads // across
    column = variable("place", columns // width) * width + out.lane
    batch = variable("batch", batches)

    def work_on(row: str, step: int) -> Work:
        product = placeholder(f"product{step}", dot.dtype)
        return Work(out.kernel, batch * rows + variable(row, rows), column, columns, product)

    loaded = width * sum(load.dtype.itemsize for load in _row_loads(work_on("row", 0), "row"))
    held = _HELD_BYTES // (1 if tile.groups <= 2 else 2)
    most = min(max(held // max(loaded, 1), 1), _ROWS_AT_ONCE)
    steps = range(min(most, ceil_div(min(tile.rows, rows), down)))
    works = [work_on(f"row{step}", step) for step in steps]
    out.line(
        f"int thread = {thread}, bottom = min({tile.rows}, {rows} - first_row);",
        f"int right = min({tile.columns}, {columns} - first_column) * (thread < {across * down});",
    )
    first = f"(left - first_column) / {width} + thread % {across}"
    with out.block(f"#pragma unroll 1\nfor (int x = {first}; x * {width} < right; x += {across})"):
        out.define("place", f"int place = first_column / {width} + x;")
        first = f"top - first_row + thread / {across}"
        loop = f"for (int y = {first}; y < bottom; y += {down * len(steps)})"
        with out.block(f"#pragma unroll 1\n{loop}"):
            for step in steps:
                out.line(f"int y{step} = min(y + {step * down}, bottom - 1);")
                out.define(f"row{step}", f"int row{step} = first_row + y{step};")
                out.line(f"{pack} sums{step} = (({pack} *)(finished + y{step} * {pitch}))[x];")
            _fetch(out, [value for work in works for value in work.last_pass()])
            for step in steps if min(tile.rows, rows) > down * len(steps) else ():
                later = f"min(y + {(step + len(steps)) * down}, bottom - 1)"
                out.define(f"later{step}", f"int later{step} = first_row + {later};")
                _prefetch(out, work_on(f"later{step}", step), f"later{step}")
            for step, work in zip(steps, works, strict=True):
                _store(out, work, step, c_type(dot.dtype), f"y + {step * down} < bottom")


def _fetch(out: HopperPrinter, values: list[Expr]) -> None:
    """No load may pass a store, so all rows' loads come before the first."""
    out.fetch_packs(values)
    for load in toposort(values):
        if load.op is Op.LOAD and load.names <= out.scopes[-1].names:
            out(load)


def _row_loads(work: Work, row: str) -> list[Expr]:
    found = toposort(work.last_pass())
    return [each for each in found if each.op is Op.LOAD and {row, "place"} <= each.names]


def _prefetch(out: HopperPrinter, work: Work, row: str) -> None:
    for load in _row_loads(work, row):
        if is_direct(load) and (packed := out.load_start(load)):
            out.line(f"prefetch({out.parameters[load.arg]} + {out(packed[0])});")


def _store(out: HopperPrinter, work: Work, step: int, kind: str, condition: str) -> None:
    out.line(*(f"{out.pack(stage.dtype)} {name}_{step};" for stage, _, name in work.stores))
    with out.lanes():
        out.define(f"product{step}", f"{kind} product{step} = sums{step}.at[lane];")
        for _, value, name in work.stores:
            out.line(f"{name}_{step}.at[lane] = {out(value)};")
    for stage, _, name in work.stores:
        to = f"*({out.pack(stage.dtype)} *)({name} + {out(work.index - out.lane)})"
        out.line(f"if ({condition}) {to} = {name}_{step};")
