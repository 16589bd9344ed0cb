"""Sums of FP8 products, and their scales.

The tensor cores keep only 14 bits of such a sum. So they start afresh after each span of K, and its
sums are added to the tile's in float32. Scales that change along K are applied then, at every step.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager

from minigrad.codegen.cuda.loads import Stream
from minigrad.codegen.hopper.printer import LINE, HopperPrinter
from minigrad.helpers import ceil_div
from minigrad.ir.index import ZERO, Expr, variable
from minigrad.ir.node import Node, under_views
from minigrad.schedule.fp8 import STEP, changes_within, codes_and_scales
from minigrad.schedule.packed import dot_of
from minigrad.schedule.tiles import HopperTile

_SPAN, _WIDEST_PIECE = 512, 192
_LANE = "(int)threadIdx.x % 32"
Loop = Callable[..., AbstractContextManager[None]]
Receive = Callable[[], list[str]]


def taken_apart(dot: Node) -> tuple[list[Node], list[Node]]:
    """The codes of each of a MATMUL's operands, and their scales."""
    found = [each for source in dot.sources if (each := codes_and_scales(source))]
    return [codes for codes, _ in found], [scales for _, scales in found]


def is_grouped(dot: Node) -> bool:
    """Whether scales change along K."""
    return any(under_views(source)[1].arg[1] for source in dot.sources)


def _run(scales: Node, width: int) -> int:
    """How many of a tile's columns share a scale. Tiles start at multiples of their width, or end
    at the edge."""
    lines = scales.shape[1]
    if not changes_within(scales, 1, lines):
        return width
    run = math.gcd(width, lines, STEP)
    return 1 if run < 16 or changes_within(scales, 1, run) else run


def has_room(dot: Node, tile: HopperTile) -> bool:
    """Scales that change with every column and every step take registers from the sums."""
    if not dot_of(dot).dtype.is_fp8 or not is_grouped(dot) or tile.width <= 128:
        return True
    return _run(taken_apart(dot)[1][not tile.swapped], tile.width) >= 64


class Scaled:
    """`starts` names the tile's first line of each operand."""

    def __init__(
        self, out: HopperPrinter, dot: Node, tile: HopperTile, starts: tuple[str, str]
    ) -> None:
        self.out, self.width, order = out, tile.width, -1 if tile.swapped else 1
        codes, scales = taken_apart(dot)
        self.dtypes = codes[::order][0].dtype, codes[::order][1].dtype
        self.scales, self.starts = scales[::order], starts[::order]
        self.grouped, self.depth = is_grouped(dot), dot.sources[0].shape[2]
        # Sums are held twice, so the widest tile is multiplied a half at a time.
        self.piece = tile.width if tile.width <= _WIDEST_PIECE else tile.width // 2
        self.kept = 88 if tile.width + self.piece <= 352 else 72  # see `HopperPrinter.roles`
        # So many lanes hold the scales of a line: each that of one step in a span.
        self.steps = _SPAN // STEP if self.grouped else 1
        self.run = _run(self.scales[1], tile.width)
        self.served = self.run if self.run > 1 else 32 // self.steps  # columns, by one register

    def _scale(self, side: int, place: str) -> Expr:
        out, (batches, lines, _) = self.out, self.scales[side].shape
        name = out.fresh("scaled_line")
        out.define(name, f"int {name} = min({self.starts[side]} + {place}, {lines - 1});")
        k = variable("step", ceil_div(self.depth, STEP)) * STEP if self.grouped else ZERO
        at = variable("batch", batches), variable(name, lines), k
        return out.kernel.lowering().value(self.scales[side], at)

    def _own_scales(self) -> list[Expr]:
        """Those of a thread's two rows, then one for each `run` of columns. If every column has its
        own, a warp shares them out."""
        down = [self._scale(0, f"16 * warp + {_LANE} / 4 + {row}") for row in (0, 8)]
        own = f" + {_LANE} / {self.steps}" * (self.run == 1)
        return down + [self._scale(1, f"{at}{own}") for at in range(0, self.width, self.served)]

    def _hold(self, scales: list[Expr]) -> None:
        for name, values in (("row_scales", scales[:2]), ("column_scales", scales[2:])):
            self.out.line(f"f32 {name}[] = {{{', '.join(map(self.out, values))}}};")

    def _take_step(self) -> None:
        """Gets the scales of step `turn` from the lanes that hold them."""
        counts = {"row": 2} | ({"column": self.width // self.run} if self.run > 1 else {})
        for name, count in counts.items():
            taken = f"__shfl_sync(~0u, {name}_scales[i], {_LANE} / 4 * 4 + turn)"
            self.out.line(f"f32 {name}_now[{count}];", f"EACH(i, {count}) {name}_now[i] = {taken};")

    def _each_sum(self, first: int, count: int, statement: str) -> None:
        """For so many columns. `statement` has the place `at` of a sum, and its `scale`."""
        out, held = self.out, "now" if self.grouped else "scales"
        own = f"column_{held}[column / {self.served}]"
        if self.run == 1:
            holder = f"(column % {self.served} + {_LANE} % 4 * 2) * {self.steps}"
            holder += " + turn" * self.grouped
            own = f"__shfl_sync(~0u, column_scales[column / {self.served}], {holder})"
        with out.block(f"EACH(i, {count // 4})"):
            out.line(f"int column = {first} + i / 2 * 8 + i % 2;", f"f32 own = {own};")
            with out.block("EACH(row, 2)"):
                out.line("int at = column / 8 * 4 + 2 * row + i % 2;")
                out.line(f"f32 scale = row_{held}[row] * own;", statement)

    def _products(self, operands: list[str], first: int, add: str) -> None:
        out, (left, right) = self.out, operands
        product = out.multiply(self.piece, self.dtypes[0], (False, False), False, self.dtypes[1])
        out.line(
            "begin_products();",
            f"EACH(i, 4) {product}(part, {left}, {right} + {first * LINE // 16}, {add});",
            "commit_products();",
        )

    def _whole_step(self, operands: list[str]) -> None:
        """One warpgroup adds up its part while the other has the tensor cores."""
        out = self.out
        for first in range(0, self.width, self.piece):
            self._products(operands, first, "i")
            out.line("finish_products<0>();", "pin(part);")
            out.line(*["ring.release();"] * (first + self.piece == self.width))
            if self.grouped:
                self._each_sum(first, self.piece, f"sums[at] += part[at - {first // 2}] * scale;")
            else:
                out.line(f"EACH(i, {self.piece // 2}) sums[{first // 2} + i] += part[i];")
            out.line("pin(sums);")

    def _by_groups(self, along_k: Loop, receive: Receive) -> None:
        """A span's scales are loaded during the span before."""
        out, scales = self.out, self._own_scales()
        ahead, last = Stream(out, scales, "step"), ceil_div(self.depth, STEP) - 1

        def own_step(k: str) -> str:
            return f"min(({k}) / {STEP} + {_LANE} % {self.steps}, {last})"

        ahead.start(own_step("0"), early=False)
        with along_k(_SPAN, "first_k"):
            ahead.advance(own_step(f"first_k + {_SPAN}"), last + 1)
            out.define("step", f"int step = {own_step('first_k')};")
            self._hold(scales)
            with along_k(STEP, "k", "first_k", _SPAN):
                out.line(f"int turn = (k - first_k) / {STEP};")
                self._take_step()
                self._whole_step(receive())

    def _by_spans(self, along_k: Loop, receive: Receive) -> None:
        out = self.out
        with along_k(_SPAN, "first_k"):
            out.line("pin(part);")
            with along_k(STEP, "k", "first_k", _SPAN):
                self._products(receive(), 0, "i || k > first_k")
                out.line("finish_products<1>();", "if (k > first_k) ring.release(used);")
                out.line("used = ring.slot, ring.advance();")
            out.line("finish_products<0>();", "pin(part);", "ring.release(used);")
            out.line(f"EACH(i, {self.width // 2}) sums[i] += part[i];")

    def multiply(self, along_k: Loop, receive: Receive) -> None:
        """Makes a tile's `sums`."""
        self.out.line(f"f32 part[{self.piece // 2}] = {{}};")
        if self.grouped:
            self._by_groups(along_k, receive)
            return
        self._hold(self._own_scales())
        if self.piece < self.width:
            with along_k(STEP):
                self._whole_step(receive())
        else:
            self._by_spans(along_k, receive)
        self._each_sum(0, self.width, "sums[at] *= scale;")
