"""Attention's mask, bias and dropout, for scores that lie in the tensor cores' registers.

A thread has two of a tile's rows, and pairs of its columns. What depends on the row alone is worked
out once for a tile. What depends on the column alone is worked out by the warp that feeds the
block, and read from shared memory. Conditions that are linear in the column become a span for each
row: they bound the loop, and are tested only in the steps that they cut.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from minigrad.codegen import edges
from minigrad.codegen.c_printer import c_type
from minigrad.codegen.hopper.printer import HopperPrinter
from minigrad.ir import scalar
from minigrad.ir.index import TRUE, Expr, stride_of, variable
from minigrad.ir.node import toposort
from minigrad.ir.ops import Op

Lowered = tuple[Expr, Expr, Expr]  # whether a score is allowed, its bias, and whether it is kept


class Row(NamedTuple):
    lows: list[Expr]  # bounds on the columns that are allowed
    highs: list[Expr]
    live: Expr  # otherwise no column is
    open: Expr  # what the mask says of a column, whatever the row
    allowed: Expr  # the rest of it
    bias: Expr
    keep: Expr


def _split(lowered: Lowered, row: Expr, column: Expr) -> Row:
    allowed, bias = scalar.without_hidden(*lowered[:2])
    lows, highs, tests = [], [], [TRUE] * 3
    for test in scalar.conjuncts(allowed):
        excess = next(iter(scalar.linear_limits(test)), None)
        if excess and (slope := stride_of(excess, column)):
            rest = excess - column * slope
            if slope < 0:
                lows.append(rest // -slope + 1)
            else:
                highs.append((rest * -1 - 1) // slope + 1)
        else:
            place = 0 if column.arg not in test.names else 2 if row.arg in test.names else 1
            tests[place] = scalar.both(tests[place], test)
    return Row(lows, highs, tests[0], tests[1], tests[2], bias, lowered[2])


class Holes:
    """`lower` gives them at a row and a column. `wanted` gives other values for each column."""

    def __init__(
        self,
        out: HopperPrinter,
        lower: Callable[[Expr, Expr], Lowered],
        wanted: Callable[[Expr], list[Expr]],
        extents: tuple[int, int],
        step: int,
    ) -> None:
        self.out, (self.held, self.looped), self.step = out, extents, step
        self.column = column = variable("column", max(self.looped, 2))
        names = [variable(name, max(self.held, 2)) for name in ("row0", "row1", "row")]
        *self.rows, self.any_row = (_split(lower(row, column), row, column) for row in names)
        # A loop that starts where its columns do takes half a step less, on average.
        self.start_unit = 8 if self.any_row.lows else step
        self.wanted, self.open = wanted(column), self.any_row.open
        roots = [self.open, *self.wanted, *(each for row in self.rows for each in row[-3:])]

        def by_column(expr: Expr) -> bool:
            return "column" in expr.names and expr.names.isdisjoint(("row0", "row1"))

        found = toposort(roots, lambda expr: () if by_column(expr) else expr.sources)
        cheap = (Op.VARIABLE, Op.LINEAR)
        staged = [
            each
            for each in found
            if by_column(each)
            and (
                each.op not in cheap
                or each in roots
                or not all(s.op is Op.VARIABLE for s in each.sources)
            )
        ]
        self.staged, self.nbytes = {}, 16  # after a flag: whether every column is open
        for expr in staged:
            self.staged[expr] = self.nbytes
            self.nbytes += step * expr.dtype.itemsize

    def span(self, row: Row, suffix: str, position: str) -> None:
        """Defines `row`, `low` and `high` with that suffix. A row past the edge has no columns."""
        out = self.out
        out.define(f"row{suffix}", f"int row{suffix} = min({position}, {self.held - 1});")
        low, high = "0LL", f"{self.looped}LL"
        for bound in row.lows:
            low = f"max({low}, (i64){out(bound)})"
        for bound in row.highs:
            high = f"min({high}, (i64){out(bound)})"
        live = f"{position} < {self.held} && {out(row.live)}"
        out.line(
            f"int low{suffix} = min({low}, {self.looped}LL);",
            f"int high{suffix} = {live} ? max({high}, 0LL) : 0;",
        )

    def bound_loop(self, rows: int) -> None:
        """A warp finds the `first` and the `end` of the columns that any of a tile's rows has."""
        out = self.out
        out.line(f"int first = {self.looped - 1}, end = 0;")
        with out.block(f"EACH(i, {rows // 32})"):
            self.span(self.any_row, "", "top + 32 * i + (int)threadIdx.x % 32")
            out.line("if (low < high) first = min(first, low), end = max(end, high);")
        with out.block("EACH(i, 5)"):
            out.line(
                "first = min(first, __shfl_xor_sync(~0u, first, 1 << i));",
                "end = max(end, __shfl_xor_sync(~0u, end, 1 << i));",
            )
        out.line(f"first = first / {self.start_unit} * {self.start_unit};")

    def _define_column(self, offset: Expr) -> None:
        column = edges.steps("start", self.looped, self.start_unit) + offset
        self.out.define("column", f"int column = {edges.clamped(column, self.looped)};")

    def _array(self, expr: Expr, count: int = 1) -> str:
        return f"((Pack<{c_type(expr.dtype)}, {count}> *)(columns + {self.staged[expr]}))"

    @contextlib.contextmanager
    def staging(self) -> Iterator[None]:
        """A warp works out a step's columns, and after the block stores them at `columns`."""
        out, count = self.out, self.step // 32
        names = {expr: out.fresh("staged") for expr in self.staged}
        size = count & -count  # of a pack, which is a power of two
        packs = count // size
        out.line(*(f"Pack<{c_type(e.dtype)}, {size}> {n}[{packs}];" for e, n in names.items()))
        out.line("bool all_open = true;")
        with out.block(f"EACH(i, {count})"):
            self._define_column(edges.steps("own", 32) * count + edges.steps("i", count))
            for expr, name in names.items():
                out.line(f"{name}[i / {size}].at[i % {size}] = {out(expr)};")
            out.line(f"all_open &= {out(self.open)};")
        yield
        for expr, name in names.items():
            out.line(f"EACH(i, {packs}) {self._array(expr, size)}[own * {packs} + i] = {name}[i];")
        if self.open is not TRUE:
            out.line("all_open = __all_sync(~0u, all_open);", "if (!own) *columns = all_open;")

    def each_score(self, needed: Sequence[Expr]) -> Iterator[tuple[int, Row, str]]:
        """Loops over a thread's scores, giving a row's number and holes, and a score's index."""
        out = self.out
        used = [expr for expr in toposort(needed) if expr in self.staged]
        with out.block(f"EACH(j, {self.step // 8})"):
            pairs = {expr: out.fresh("pair") for expr in used}
            for expr, name in pairs.items():
                out.line(f"auto {name} = {self._array(expr, 2)}[4 * j + quad];")
            with out.block("EACH(e, 2)"):
                place = edges.steps("j", self.step // 8) * 8 + edges.steps("quad", 4) * 2
                self._define_column(place + edges.steps("e", 2))
                out.scopes[-1].values |= {expr: f"{name}.at[e]" for expr, name in pairs.items()}
                for number, row in enumerate(self.rows):
                    yield number, row, f"4 * j + {2 * number} + e"

    def mask(self, scale: float | None) -> None:
        """Applies the mask to `scores`, after their `scale` and the bias if that is given."""
        out, hidden = self.out, "f32_from_bits(0xff800000u)"
        if scale is not None or self.any_row.allowed is not TRUE:
            for _, row, at in self.each_score([e for r in self.rows for e in (r.allowed, r.bias)]):
                score = f"scores[{at}]"
                score += "" if scale is None else f" * {out.real(scale)} + {out(row.bias)}"
                out.line(f"scores[{at}] = {out(row.allowed)} ? {score} : {hidden};")
        cut = [f"start + {self.step} > min(high0, high1)"]
        cut += ["start < max(low0, low1)"] * bool(self.any_row.lows)
        cut += ["!*columns"] * (self.open is not TRUE)
        with out.block(f"if ({' || '.join(cut)})"):
            for number, _, at in self.each_score([self.open]):
                tests = [f"8 * j + e < high{number} - start - 2 * quad", out(self.open)]
                tests += [f"8 * j + e >= low{number} - start - 2 * quad"] * bool(self.any_row.lows)
                out.line(f"if (!({' && '.join(tests)})) scores[{at}] = {hidden};")
