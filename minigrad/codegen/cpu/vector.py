"""The matrix-vector skeleton on the CPU.

Each thread makes the vector for itself, in float32. A work item is a run of rows: their sums go to
the thread's own memory, where each later stage can read any of them, and is kept in its turn.

A lane takes all the codes of one word of a quantized matrix, so every shift is a constant and a
scale is applied once to their sum. The vector is dealt out to the lanes in the same order.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from minigrad.codegen import edges
from minigrad.codegen.cpu.fields import Fields, products_in
from minigrad.codegen.cpu.lanes import ROWS, Lanes, spread_row, turns
from minigrad.codegen.cpu.printer import CPUPrinter
from minigrad.codegen.program import Program, Target
from minigrad.codegen.work import Result, Scattered
from minigrad.dtype import dtypes
from minigrad.helpers import ceil_div, round_up
from minigrad.ir import scalar
from minigrad.ir.index import TRUE, Expr, placeholder, variable
from minigrad.ir.lower import Lowering
from minigrad.ir.node import Node, toposort
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel

_ITEM_SIZE = 1 << 19  # elements
_SMALLEST_SHARE = 1 << 15  # less work than this is done before another thread could start
_LONGEST_RUN = 1024


class _Span(NamedTuple):
    """Columns that are taken in `steps` of so many `vectors`, a lane having `depth` neighbours."""

    start: int
    steps: int
    vectors: int
    depth: int


def _factors(value: Expr) -> list[Expr]:
    return [f for each in value.sources for f in _factors(each)] if value.op is Op.MUL else [value]


class _Vector:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.out = kernel, CPUPrinter(kernel, target)
        self.lanes, self.columns = Lanes(self.out), kernel.columns or 1
        self.rows = kernel.size // self.columns
        self.row, self.column = variable("row", self.rows), variable("column", self.columns)
        self.stored = dict(kernel.lowering().parameters)  # grows as scratch is filled
        self.totals: dict[Node, Expr] = {}
        self.fields: dict[tuple[Node, _Span], Fields] = {}
        self.dealt: list[tuple[int, Node]] = []

        words = [node.size for node in kernel.inputs if node.dtype is dtypes.uint32]
        depth = min(2 ** round(math.log2(max(kernel.size / max(words), 1))), 32) if words else 1
        self.spans, self.covered, vectors = [], 0, max(depth, 2)
        while vectors:
            if steps := (self.columns - self.covered) // (vectors * self.lanes.count):
                self.spans.append(_Span(self.covered, steps, vectors, min(depth, vectors)))
                self.covered += steps * vectors * self.lanes.count
            vectors //= 2

    def lowering(self) -> Lowering:
        lowering = Lowering(dict(self.stored))
        lowering.computed.update(self.totals)
        return lowering

    def places(self, span: _Span) -> list[tuple[Expr, Expr]]:
        """For each vector of a step: where it is once dealt, and its lanes' columns."""
        count, depth = self.lanes.count, span.depth
        first = variable("step", span.steps) * (span.vectors * count) + span.start
        return [
            (
                first + i * count,
                first + self.lanes.lane * depth + (i - i % depth) * count + i % depth,
            )
            for i in range(span.vectors)
        ]

    def make_vectors(self) -> None:
        out, kernel, count = self.out, self.kernel, self.lanes.count
        for stage in (stage for stage in kernel.prologue if stage.op is Op.REDUCE):
            value, name = self.lowering().at(stage.sources[0], self.column), out.fresh("total")
            out.reduce_row([Result(stage, value, name)], self.columns)
            self.totals[stage] = placeholder(name, stage.dtype)

        def below(node: Node) -> tuple[Node, ...]:
            return () if node in self.stored or node.size <= self.columns else node.sources

        for node in toposort([stage.sources[0] for stage in kernel.stages_of(Op.REDUCE)], below):
            if node.size != self.columns or not node.dtype.is_float:
                continue
            value, name = self.lowering().at(node, self.column), out.fresh("vector")
            self.stored[node] = place = out.scratch(name, node.dtype, self.columns)
            self.dealt.append((place, node))
            out.scratch(f"{name}_wide", dtypes.float32, self.columns)
            out.scratch(f"{name}_dealt", dtypes.float32, self.columns)
            with out.loop("column", 0, self.columns, simd=True):
                out.line(f"{name}[column] = {out(value)};")
                out.line(f"{name}_wide[column] = {out(scalar.convert(value, dtypes.float32))};")
            for start, steps, vectors, depth in self.spans:
                with out.loop("at", start, start + steps * vectors * count, depth * count):
                    arrays = f"{name}_dealt + at, {count}, {name}_wide + at, {count}"
                    out.line(f"transpose({arrays}, {depth});")

    def add_step(self, terms: list[Expr]) -> None:
        """Adds to a row's sum. A factor that all the terms share is applied once."""
        factors = list(map(_factors, terms))
        shared = [f for f in factors[0] if all(own.count(f) == 1 < len(own) for own in factors)]
        shared = shared if all(len(own) > len(shared) for own in factors) else []
        multiply = functools.partial(scalar.apply, Op.MUL)
        rests = [functools.reduce(multiply, (f for f in own if f not in shared)) for own in factors]
        products = list(map(self.lanes, rests))
        if shared:
            halves = [" + ".join(products[i::2]) for i in range(min(len(products), 2))]
            products = [f"(({') + ('.join(halves)})) * {' * '.join(map(self.lanes, shared))}"]
        self.out.line(*(f"sums[r] += {product};" for product in products))

    def terms(self, stage: Node, span: _Span) -> list[Expr]:
        """A step's part of a row's sum."""
        lowering, first = self.lowering(), self.row * self.columns
        return [lowering.at(stage.sources[0], first + columns) for _, columns in self.places(span)]

    def read_dealt(self, span: _Span) -> None:
        for dealt, columns in self.places(span):
            for place, node in self.dealt:
                text = f"(*(Floats *)({self.out.parameters[place]}_dealt + {self.out(dealt)}))"
                self.lanes.assume(scalar.load(place, node.dtype, columns, TRUE), text)

    def prepare_fields(self) -> None:
        for stage, span in itertools.product(self.kernel.stages_of(Op.REDUCE), self.spans):
            if products := products_in(self.terms(stage, span)):
                fields = self.fields[stage, span] = Fields(self.lanes, products, span.steps)
                with self.out.loop("step", 0, span.steps):
                    self.read_dealt(span)
                    fields.prepare()

    def add_rows(self, stage: Node, name: str) -> None:
        out = self.out

        @contextlib.contextmanager
        def each_row() -> Iterator[None]:
            with out.unrolled("r", ROWS):
                out.define("row", f"i64 row = {spread_row('top', 'bottom', self.rows)};")
                yield

        with out.loop("turn", 0, turns("top", "bottom")):
            out.line(f"Floats sums[{ROWS}] = {{{{0}}}};", f"f32 totals[{ROWS}];")
            for span in self.spans:
                with out.loop("step", 0, span.steps):
                    if fields := self.fields.get((stage, span)):
                        fields.add(each_row, self.row)
                        continue
                    with each_row():
                        self.read_dealt(span)
                        self.lanes.prefetch(terms := self.terms(stage, span), self.row)
                        self.add_step(terms)
            out.line("sum_each(totals, sums);")
            with each_row():
                out.line(f"{name}[row] = totals[r];")
        if self.covered < self.columns:
            term = self.lowering().at(stage.sources[0], self.row * self.columns + self.column)
            with out.loop("row", "top", "bottom"), out.loop("column", self.covered, self.columns):
                out.line(f"{name}[row] += {out(term)};")

    def rows_in_item(self, target: Target) -> int:
        kernel = self.kernel
        # Scatters that combine may hit one element twice, so they get a single thread.
        if any(stage.arg for stage in kernel.stages_of(Op.SCATTER)):
            return round_up(self.rows, ROWS)
        size = kernel.size * len(kernel.stages_of(Op.REDUCE))
        threads = min(target.processors, ceil_div(size, _SMALLEST_SHARE))
        items = round_up(max(ceil_div(size, _ITEM_SIZE), self.rows // _LONGEST_RUN), threads)
        return round_up(ceil_div(self.rows, items), math.lcm(2 * (kernel.pair_distance or 1), 16))

    def write(self, run: int) -> None:
        out, kernel = self.out, self.kernel
        self.make_vectors()
        self.prepare_fields()
        with out.loop("item", "begin", "end"):
            out.line(f"i64 top = item * {run};")
            out.line(edges.stop("bottom", "top", run, self.rows))
            for stage in (stage for stage in kernel.stages if stage.op is not Op.SCATTER):
                place = out.scratch(name := out.fresh("stage"), stage.dtype, run, "top")
                if stage.op is Op.REDUCE:
                    self.add_rows(stage, name)
                else:
                    with out.loop("row", "top", "bottom", simd=True):
                        out.line(f"{name}[row] = {out(self.lowering().at(stage, self.row))};")
                self.stored[stage] = place
            # Results are stored last, as one may replace an input.
            names = dict(zip(kernel.outputs, out.parameters, strict=False))
            for stage in kernel.stages_of(Op.SCATTER):
                value, index, inside = self.lowering().scattered(stage, self.row)
                with out.loop("row", "top", "bottom"):
                    out.scatter([Scattered(stage, value, names[stage], index, inside)])
            for stage in (stage for stage in kernel.outputs if stage.op is not Op.SCATTER):
                arrays = f"{names[stage]} + top, {out.parameters[self.stored[stage]]} + top"
                out.line(f"__builtin_memcpy({arrays}, (bottom - top) * {stage.dtype.itemsize});")


def configurations(kernel: Kernel, target: Target) -> list[None]:
    return [None]


def render(kernel: Kernel, _: None, name: str, target: Target, copies: int) -> Program:
    writer = _Vector(kernel, target)
    writer.write(run := writer.rows_in_item(target))
    return writer.out.program(name, ceil_div(writer.rows, run))
