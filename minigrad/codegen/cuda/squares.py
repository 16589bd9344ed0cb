"""Elementwise work that reads an input down its columns, as a transpose does.

A thread takes a small square of elements. It loads that in packs along either side and stores it in
packs along its rows, so the square is turned round in registers.
"""

from __future__ import annotations

from dataclasses import dataclass

from minigrad.codegen import edges
from minigrad.codegen.cuda.loads import fetch, packs_under
from minigrad.codegen.cuda.printer import CUDAPrinter
from minigrad.codegen.cuda.rows import extents
from minigrad.codegen.extents import read_variables, unneeded
from minigrad.codegen.program import Program, Target
from minigrad.codegen.work import Work
from minigrad.helpers import ceil_div, flatten
from minigrad.ir.index import TRUE, Expr, variable
from minigrad.schedule.kernel import Kernel

_MOST_NODES = 48  # each is written out for every element of the square
_MOST_HELD_BYTES = 384  # of a thread's loads


@dataclass(frozen=True)
class Squares:
    """A block's threads."""

    across: int
    down: int


SQUARES = Squares(16, 16)


def _works(kernel: Kernel) -> list[list[Work]]:
    rows, packs, side = extents(kernel)
    top, left = variable("top", rows // side) * side, variable("left", packs) * side
    return [
        [Work(kernel, top + y, left + x, packs * side) for x in range(side)] for y in range(side)
    ]


def _values(works: list[list[Work]]) -> list[Expr]:
    return flatten(work.last_pass() for work in flatten(works))


def configurations(kernel: Kernel, target: Target) -> list[Squares]:
    rows, _, side = extents(kernel)
    if kernel.columns or rows == 1 or side < 4 or rows % side or len(kernel.body) > _MOST_NODES:
        return []
    packs = packs_under(_values(_works(kernel)))
    narrow = sum(len(pack) < 4 for pack in packs) > 2 * side  # more than a column and a row
    masked = any(pack[0].sources[1] is not TRUE for pack in packs)
    held = sum(len(pack) * pack[0].dtype.itemsize for pack in packs)
    return [] if narrow or masked or held > _MOST_HELD_BYTES else [SQUARES]


def render(kernel: Kernel, block: Squares, name: str, target: Target, copies: int) -> Program:
    (rows, packs, side), works = extents(kernel), _works(kernel)
    out, tiles, strips = CUDAPrinter(kernel, side), ceil_div(packs, block.across), rows // side
    integer = "i32" if kernel.size < 1 << 30 else "i64"
    read_variables(out, kernel)
    out.line(
        "let_next_start();",
        "wait_for_previous();",
        f"int x = threadIdx.x % {block.across}, y = threadIdx.x / {block.across};",
        f"{integer} first_top = ({integer})(blockIdx.x / {tiles}) * {block.down};",
        f"{integer} first_left = ({integer})(blockIdx.x % {tiles}) * {block.across};",
    )
    strip = side * packs * side
    if skipped := unneeded(out, kernel, f"first_top * {strip}", block.down * strip):
        out.line(f"if ({skipped}) return;")
    top = edges.steps("first_top", strips, block.down) + edges.steps("y", block.down)
    left = edges.steps("first_left", packs, block.across) + edges.steps("x", block.across)
    out.line(f"if (!({edges.inside((top, strips), (left, packs))})) return;")
    out.define("top", f"{integer} top = {edges.text(top)};")
    out.define("left", f"{integer} left = {edges.text(left)};")
    fetch(out, _values(works))
    for row in works:
        for place, (stage, _, to) in enumerate(row[0].stores):
            pack, values = out.pack(stage.dtype), (out(work.stores[place].value) for work in row)
            out.line(f"*({pack} *)({to} + {out(row[0].index)}) = {{{{{', '.join(values)}}}}};")
    blocks = ceil_div(strips, block.down) * tiles
    return out.program(name, blocks, block.across * block.down, copies, target)
