"""An operand of the dot that is no strided matrix, but lies in memory in runs of 16 bytes, as the
windows of a convolution do. A warpgroup copies those runs through the operand's hole."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from minigrad.codegen.hopper.operands import as_stored
from minigrad.codegen.hopper.printer import GROUP, LINE, HopperPrinter
from minigrad.helpers import ceil_div
from minigrad.ir.index import Expr, alignment, stride_of, variable
from minigrad.ir.ops import Op

_AT_ONCE = GROUP * 16 // LINE  # lines


class Runs(NamedTuple):
    value_at: Callable[[Expr, Expr], Expr]
    sizes: tuple[int, int]
    length: int  # elements
    transposed: bool  # whether they lie along the first axis

    def first(self, line: str, run: str) -> Expr | None:
        """The load of a run's first element, given the names of its line and of its place there."""
        lines, along = as_stored(self.sizes, self.transposed)
        if along % self.length:
            return None
        lane, start = (
            variable("lane", self.length),
            variable(run, along // self.length) * self.length,
        )
        any_one, first = (
            self.value_at(*as_stored((variable(line, lines), at), self.transposed))
            for at in (start + lane, start)
        )
        if any_one.op is not Op.LOAD or "lane" in any_one.sources[1].names:
            return None
        index = any_one.sources[0]
        whole = stride_of(index, lane) == 1 and alignment(index - lane) % self.length == 0
        return first if whole else None


def runs_of(
    value_at: Callable[[Expr, Expr], Expr], sizes: tuple[int, int], itemsize: int
) -> Runs | None:
    options = (Runs(value_at, sizes, 16 // itemsize, transposed) for transposed in (False, True))
    return next((runs for runs in options if runs.first("line", "run")), None)


class Copies:
    """Fills tiles of a `shape`, which are laid out as those of `Boxes` are."""

    def __init__(self, out: HopperPrinter, runs: Runs, shape: tuple[int, int]) -> None:
        self.out, self.runs, self.transposed = out, runs, runs.transposed
        self.lines, along = as_stored(shape, runs.transposed)
        self.lines = ceil_div(self.lines, _AT_ONCE) * _AT_ONCE
        self.strips, self.strip_bytes = ceil_div(along, 8 * runs.length), self.lines * LINE
        self.nbytes = self.strips * self.strip_bytes

    def fetch(self, to: str, first: str, second: str) -> None:
        """What lies past an edge is made zero."""
        out, runs = self.out, self.runs
        line, along = as_stored((first, second), self.transposed)
        lines, length = as_stored(runs.sizes, self.transposed)
        with out.block(f"EACH(j, {self.lines // _AT_ONCE})"):
            out.line(f"int own_line = {_AT_ONCE} * j + threadIdx.x % {GROUP} / 8;")
            out.define("line", f"int line = min({line} + own_line, {lines - 1});")
            with out.block(f"EACH(i, {self.strips})"):
                out.line(f"int own_run = {along} / {runs.length} + 8 * i + threadIdx.x % 8;")
                out.define("run", f"int run = min(own_run, {length // runs.length - 1});")
                load = runs.first("line", "run")
                assert load is not None
                index, mask = map(out, load.sources)
                place = f"{to} + i * {self.strip_bytes} + swizzled(own_line, threadIdx.x % 8 * 16)"
                base = out.parameters[load.arg]
                out.line(
                    f"bool inside = run == own_run && line == {line} + own_line && {mask};",
                    f"copy_run({place}, {base} + (inside ? {index} : 0), inside);",
                )
