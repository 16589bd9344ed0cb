"""Sums of FP8 products, and their scales.

The tensor cores keep only 14 bits of such a sum. So they start afresh after each span of K, and its
sums are added to the tile's in float32.
"""

from __future__ import annotations

from minigrad.codegen.hopper.printer import HopperPrinter
from minigrad.helpers import ceil_div
from minigrad.ir.index import ZERO, Expr, variable
from minigrad.ir.node import Node
from minigrad.ir.packed import under_views
from minigrad.schedule.fp8 import STEP, codes_and_scales
from minigrad.schedule.packed import dot_of
from minigrad.schedule.tiles import HopperTile

_SPAN = 512


def taken_apart(dot: Node) -> tuple[list[Node], list[Node]]:
    """The codes of each of a MATMUL's operands, and their scales."""
    found = [each for source in dot.sources if (each := codes_and_scales(source))]
    return [codes for codes, _ in found], [scales for _, scales in found]


def is_grouped(dot: Node) -> bool:
    """Whether scales change along K."""
    return any(under_views(source)[1].arg[1] for source in dot.sources)


def widest(dot: Node) -> int:
    """Of tiles. Scales that change take registers from the sums."""
    return 160 if dot_of(dot).dtype.is_fp8 and is_grouped(dot) else 256


class Scaled:
    """`starts` names the tile's first line of each operand."""

    def __init__(
        self, out: HopperPrinter, dot: Node, tile: HopperTile, starts: tuple[str, str]
    ) -> None:
        self.out, self.width, order = out, tile.width, -1 if tile.swapped else 1
        codes, scales = taken_apart(dot)
        self.dtypes = codes[::order][0].dtype, codes[::order][1].dtype
        self.scales, self.starts = scales[::order], starts[::order]
        self.grouped = is_grouped(dot)
        self.span, self.uniform = STEP if self.grouped else _SPAN, False

    def _scale(self, side: int, place: str) -> Expr:
        out, (batches, lines, depth) = self.out, self.scales[side].shape
        name = out.fresh("scaled_line")
        out.define(name, f"int {name} = min({self.starts[side]} + {place}, {lines - 1});")
        k = variable("span", ceil_div(depth, STEP)) * STEP if self.grouped else ZERO
        at = variable("batch", batches), variable(name, lines), k
        return out.kernel.lowering().value(self.scales[side], at)

    def fetch(self) -> None:
        """A thread gets the scales of its two rows, and a warp shares out those of the columns."""
        out, lane = self.out, "(int)threadIdx.x % 32"
        down = [self._scale(0, f"16 * warp + {lane} / 4 + {row}") for row in (0, 8)]
        across = [self._scale(1, f"{lane} + {first}") for first in range(0, self.width, 32)]
        self.uniform = not any(name.startswith("scaled_line") for name in across[0].names)
        for name, values in (("row_scales", down), ("column_scales", across)):
            out.line(f"f32 {name}[] = {{{', '.join(map(out, values))}}};")

    def _each_sum(self, statement: str) -> None:
        """`statement` has the place `at` of a sum, and its `scale`."""
        out = self.out
        own = "__shfl_sync(~0u, column_scales[i / 8], i / 2 % 4 * 8 + threadIdx.x % 4 * 2 + i % 2)"
        with out.block(f"EACH(i, {self.width // 4})"):
            out.line(f"f32 own = {'column_scales[0]' if self.uniform else own};")
            with out.block("EACH(row, 2)"):
                out.line("int at = i / 2 * 4 + 2 * row + i % 2;")
                out.line("f32 scale = row_scales[row] * own;", statement)

    def add_span(self) -> None:
        if self.grouped:
            self._each_sum("sums[at] += part[at] * scale;")
        else:
            self.out.line(f"EACH(i, {self.width // 2}) sums[i] += part[i];")

    def finish(self) -> None:
        if not self.grouped:
            self._each_sum("sums[at] *= scale;")
