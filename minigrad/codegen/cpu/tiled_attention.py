"""Attention and its gradients on the CPU. The scores exist only a tile at a time.

A work item holds some rows and loops over columns. The rows are queries, except in the kernel of
the keys' and values' gradients, so each result has one writer. Each lane has a row of its own: what
is held is transposed once, what is looped over is only widened, and no sum crosses a vector.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

from minigrad.codegen import edges
from minigrad.codegen.cpu.attention import LOWEST, number, open_range
from minigrad.codegen.cpu.lanes import Lanes
from minigrad.codegen.cpu.multiply import Packed, multiply, tallest
from minigrad.codegen.cpu.printer import CPUPrinter
from minigrad.codegen.extents import live_count
from minigrad.codegen.program import Program, Target
from minigrad.dtype import dtypes
from minigrad.helpers import ceil_div, round_up
from minigrad.ir import scalar
from minigrad.ir.attention import EMPTY_SUM, kernel_of
from minigrad.ir.index import TRUE, ZERO, Expr, flatten, placeholder, unflatten, variable
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel

_QUERY, _KEY, _VALUE, _ALLOWED, _BIAS, _KEEP, _GRADIENT, _LARGEST, _LOG2_SUM, _ROW_SUM = range(10)
_NAMES = {_QUERY: "queries", _KEY: "keys", _VALUE: "values", _GRADIENT: "gradient"}
_MOST_PANELS = 8  # that share the work of widening a tile
_TILE_BYTES = 12 << 10  # of one panel's scores, which stay in the first-level cache
_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Panel:
    vectors: int  # of rows, which are multiplied together


def held_rows(kernel: Kernel) -> int:
    first = kernel.stages[0]
    return first.sources[_ALLOWED].shape[-1 if kernel_of(first) == "key" else -2]


class _Attention:
    def __init__(self, kernel: Kernel, form: Panel, target: Target) -> None:
        self.kernel, self.target, self.lowering = kernel, target, kernel.lowering()
        self.out = CPUPrinter(kernel, target)
        self.lanes, self.block = Lanes(self.out), Packed(tallest(target), form.vectors)
        self.sources, self.arg = kernel.stages[0].sources, kernel.stages[0].arg
        self.results = {node.arg.part: (f"out{i}", node) for i, node in enumerate(kernel.outputs)}
        self.by_key = self.lowering.by_key = kernel_of(kernel.stages[0]) == "key"
        *batch, queries, keys = self.sources[_ALLOWED].shape
        self.held, self.looped = (keys, queries) if self.by_key else (queries, keys)
        self.batches = math.prod(batch)
        self.batch = unflatten(variable("batch", self.batches), batch)
        self.row, self.column = variable("row", self.held), variable("column", self.looped)
        self.query, key = (self.column, self.row) if self.by_key else (self.row, self.column)
        allowed, bias, self.keep = (self.at(p, self.query, key) for p in (_ALLOWED, _BIAS, _KEEP))
        self.allowed, self.bias = scalar.without_hidden(allowed, bias)

        self.panel = form.vectors * self.lanes.count
        self.used = min(self.panel, self.held)  # of a panel's lanes
        panels = ceil_div(self.held, self.panel)
        items = max(ceil_div(panels, _MOST_PANELS), ceil_div(4 * target.processors, self.batches))
        self.panels = ceil_div(panels, items)
        self.down = ceil_div(panels, self.panels)
        self.step = _TILE_BYTES // (4 * self.panel)
        widest = max(self.features(_QUERY), self.features(_VALUE))
        self.pitch = round_up(widest, 32) + 16  # so that rows do not compete for a set of the cache

    def at(self, place: int, first: Expr, second: Expr) -> Expr:
        return self.lowering.value(self.sources[place], (*self.batch, first, second))

    def features(self, place: int) -> int:
        return self.sources[place].shape[-1]

    def padded(self, place: int) -> int:
        return round_up(self.features(place), self.lanes.count)

    def array(self, name: str, rows: int, fill: float | None = None) -> None:
        """So many floats for each row that is held, a panel after another."""
        self.out.scratch(name, dtypes.float32, size := self.panels * rows * self.panel)
        if fill is not None:
            with self.out.loop("n", 0, size, simd=True):
                self.out.line(f"{name}[n] = {number(self.out, fill)};")

    def own(self, name: str, rows: int) -> str:
        """The current panel's part of an `array`."""
        return f"({name} + panel * {rows * self.panel})"

    @contextlib.contextmanager
    def each_panel(self) -> Iterator[None]:
        """A panel that would pass the edge moves up, to `base`, and repeats some rows."""
        with self.out.loop("panel", 0, "panels"):
            last = self.held - self.used
            self.out.line(f"i64 own = top + panel * {self.panel};")
            self.out.line(f"i64 base = own < {last} ? own : {last};")
            yield

    @contextlib.contextmanager
    def each_row(self, simd: bool = False) -> Iterator[None]:
        with self.out.loop("r", 0, self.used, simd=simd):
            self.out.define("row", "i64 row = base + r;")
            yield

    def widen(self, place: int, line: Expr, to: str) -> None:
        """Queries are scaled here, on either side, so that all kernels get the same scores."""
        out, count, size = self.out, self.lanes.count, self.features(place)
        scale = f" * {number(out, self.arg.squeeze or self.arg.scale)}" if place == _QUERY else ""

        def value(feature: Expr) -> Expr:
            return scalar.convert(self.at(place, line, feature), dtypes.float32)

        if steps := size // count:
            with out.loop("step", 0, steps):
                vector = self.lanes(value(variable("step", steps) * count + self.lanes.lane))
                out.line(f"((Floats *)({to}))[step] = {vector}{scale};")
        if edges.has_rest(size, count):
            out.line(f"((Floats *)({to}))[{steps}] = (Floats){{0}};")
            with out.loop("feature", steps * count, size):
                out.line(f"({to})[feature] = {out(value(variable('feature', size)))}{scale};")

    def hold(self, place: int) -> None:
        out, count, name, rows = self.out, self.lanes.count, _NAMES[place], self.padded(place)
        self.array(name, rows)
        with self.each_panel():
            if self.used < self.panel:
                out.line(f"__builtin_memset(staged, 0, {4 * self.panel * self.pitch});")
            with self.each_row():
                self.widen(place, self.row, f"staged + r * {self.pitch}")
            with out.loop("r", 0, self.panel, count), out.loop("k", 0, rows, count):
                to = f"{self.own(name, rows)} + k * {self.panel} + r"
                out.line(
                    f"transpose({to}, {self.panel}, staged + r * {self.pitch} + k, "
                    f"{self.pitch}, {count});"
                )

    def find_ranges(self) -> None:
        """The columns that each row sees, and those that any, and all, of a panel's rows see."""
        out = self.out
        for name in ("firsts", "stops"):
            out.scratch(name, dtypes.int32, self.panels * self.panel)
        out.line(f"struct {{ i64 low, high, common_low, common_high; }} ranges[{self.panels}];")
        out.line(f"i64 lowest = {self.looped}, highest = 0;")
        with self.each_panel():
            out.line(f"i64 low = {self.looped}, high = 0, common_low = 0, common_high = low;")
            with self.each_row():
                self.allowed = open_range(out, self.lowering, self.allowed, self.column)
                out.line(
                    f"{self.own('firsts', 1)}[r] = first, {self.own('stops', 1)}[r] = stop;",
                    "if (first < stop && first < low) low = first;",
                    "if (first < stop && stop > high) high = stop;",
                    "if (first > common_low) common_low = first;",
                    "if (stop < common_high) common_high = stop;",
                )
            out.line(
                "ranges[panel] = (__typeof__(*ranges)){low, high, common_low, common_high};",
                "if (low < lowest) lowest = low;",
                "if (high > highest) highest = high;",
            )

    @contextlib.contextmanager
    def items(self, *held: int) -> Iterator[None]:
        out, tall = self.out, self.panels * self.panel
        out.scratch("staged", dtypes.float32, self.panel * self.pitch)
        with out.loop("item", "begin", "end"):
            out.define("batch", f"i64 batch = item / {self.down};")
            # Under a causal mask the last queries have the most keys, so they start first.
            place = f"item % {self.down}"
            out.line(
                f"i64 top = ({place if self.by_key else f'{self.down - 1} - {place}'}) * {tall};"
            )
            out.line(edges.stop("bottom", "top", tall, self.held))
            if live := live_count(self.kernel):
                out.line(f"if (bottom > {out(live)}) bottom = {out(live)};")
                out.line("if (top >= bottom) continue;")
            out.line(f"i64 panels = (bottom - top + {self.panel - 1}) / {self.panel};")
            self.find_ranges()
            for each in held:
                self.hold(each)
            yield

    @contextlib.contextmanager
    def tiles(self, *looped: int) -> Iterator[None]:
        """Each panel meets the columns `from` to `to`. Others may be stale, and stay unread."""
        out, spare = self.out, self.block.height
        for place in looped:
            out.scratch(_NAMES[place], dtypes.float32, (self.step + spare) * self.pitch)
        with out.loop("start", "lowest", "highest", self.step):
            out.line(f"i64 stop = start + {self.step} < highest ? start + {self.step} : highest;")
            for place in looped:
                name = _NAMES[place]
                with out.loop("column", "start", "stop"):
                    self.widen(place, self.column, f"{name} + (column - start) * {self.pitch}")
                rest = f"{name} + (stop - start) * {self.pitch}"  # stale bits could be slow
                out.line(f"__builtin_memset({rest}, 0, {4 * spare * self.pitch});")
            with self.each_panel():
                out.line(
                    "i64 from = ranges[panel].low > start ? ranges[panel].low : start;",
                    "i64 to = ranges[panel].high < stop ? ranges[panel].high : stop;",
                    "if (from >= to) continue;",
                )
                yield

    def lines(self, place: int) -> str:
        return f"{_NAMES[place]} + (from - start) * {self.pitch}"

    def compare(self, tile: str, held: int, looped: int) -> None:
        """Makes a tile of the products of each column's vector with each row's."""
        out, height = self.out, self.block.height
        out.scratch(tile, dtypes.float32, (self.step + height) * self.panel)
        with out.loop("n", 0, "to - from", height):
            a, b = (
                f"{self.lines(looped)} + n * {self.pitch}",
                self.own(_NAMES[held], self.padded(held)),
            )
            out.line(f"compare({a}, {b}, {tile} + n * {self.panel}, {self.features(held)}, 1);")

    def mix(self, sums: str, tile: str, looped: int) -> None:
        """Adds the columns' vectors to each row's sums, weighted by a tile."""
        with self.out.loop("n", 0, self.features(looped), self.block.height):
            to = f"{self.own(sums, self.padded(looped))} + n * {self.panel}"
            self.out.line(f"mix({self.lines(looped)} + n, {tile}, {to}, to - from, 0);")

    @contextlib.contextmanager
    def each_score(self) -> Iterator[None]:
        with self.out.loop("column", "from", "to"), self.each_row(simd=True):
            self.out.line(f"i64 n = (column - from) * {self.panel} + r;")
            yield

    def finish_scores(self) -> None:
        """In a backward pass, the slope of a soft cap is left in `bends`."""
        out, hidden = self.out, number(self.out, -math.inf)
        if self.arg.squeeze:
            if backward := self.by_key or "query" in self.results:
                out.scratch("bends", dtypes.float32, self.step * self.panel)
            with self.each_score():
                out.line("f32 capped = tanh_f32(scores[n]);")
                out.line(*["bends[n] = 1 - capped * capped;"] * backward)
                out.line(f"scores[n] = capped * {number(out, self.arg.scale)};")
        if self.allowed is not TRUE or self.bias.op is not Op.CONSTANT or self.bias.arg:
            with self.each_score():
                score = f"scores[n] + {out(self.bias)}"
                out.line(f"scores[n] = choose({out(self.allowed)}, {score}, {hidden});")
        with out.block("if (from < ranges[panel].common_low || to > ranges[panel].common_high)"):
            with self.each_score():
                first, stop = (f"{self.own(name, 1)}[r]" for name in ("firsts", "stops"))
                seen = f"((i32)column >= {first}) & ((i32)column < {stop})"
                out.line(f"scores[n] = choose({seen}, scores[n], {hidden});")

    def put(self, part: str, feature: Expr, value: str) -> None:
        name, node = self.results[part]
        place = (*self.batch, self.row, feature)
        index = flatten([place[axis] for axis in node.arg.order], node.shape)
        self.out.define(result := f"{part}_result", f"f32 {result} = {value};")
        rounded = scalar.convert(placeholder(result, dtypes.float32), node.dtype)
        self.out.line(f"{name}[{self.out(index)}] = {self.out(rounded)};")

    def store(self, part: str, sums: str, place: int, factor: str) -> None:
        if part not in self.results:
            return
        out, count, rows, size = (
            self.out,
            self.lanes.count,
            self.padded(place),
            self.features(place),
        )
        with self.each_panel():
            with out.loop("r", 0, self.panel, count), out.loop("k", 0, rows, count):
                source = f"{self.own(sums, rows)} + k * {self.panel} + r"
                out.line(
                    f"transpose(staged + r * {self.pitch} + k, {self.pitch}, {source}, "
                    f"{self.panel}, {count});"
                )
            with self.each_row(), out.block("if (row >= own)"):
                out.line(f"f32 factor = {factor};")
                with out.loop("feature", 0, size, simd=True):
                    value = f"staged[r * {self.pitch} + feature] * factor"
                    self.put(part, variable("feature", size), value)

    def forward(self) -> None:
        out, width = self.out, self.padded(_VALUE)
        largest, total, mixed = (
            self.own("largest", 1),
            self.own("total", 1),
            self.own("mixed", width),
        )
        with self.items(_QUERY):
            self.array("largest", 1, LOWEST)
            self.array("total", 1, 0)
            self.array("mixed", width, 0)
            with self.tiles(_KEY, _VALUE):
                self.compare("scores", _QUERY, _KEY)
                self.finish_scores()
                sums = ", ".join(f"(Floats *){each}" for each in (largest, total, mixed))
                out.line(
                    f"weigh((Floats *)scores, to - from, {sums}, {width}, {self.block.vectors});"
                )
                if self.keep is not TRUE:
                    with self.each_score():
                        out.line(f"scores[n] = choose({out(self.keep)}, scores[n], 0);")
                self.mix("mixed", "scores", _VALUE)
            floored = f"max_f32({total}[r], {number(out, EMPTY_SUM)})"
            divisor = floored if self.arg.empty == "zero" else f"{total}[r]"
            self.store("output", "mixed", _VALUE, f"{number(out, self.arg.keep_scale)} / {divisor}")
            log2_sum = f"log_f32({floored}) * {number(out, _LOG2_E)}"
            for part, value in (("largest", f"{largest}[r]"), ("log2_sum", log2_sum)):
                if part in self.results:
                    with self.each_panel(), self.each_row(), out.block("if (row >= own)"):
                        self.put(part, ZERO, value)

    def find_slopes(self, held: tuple[int, int], looped: tuple[int, int]) -> None:
        """Tiles of the weights that are kept, in `scores`, and of the scores' gradient, in
        `slopes`. Both lack dropout's scale."""
        out = self.out
        self.compare("scores", held[0], looped[0])
        self.compare("slopes", held[1], looped[1])
        self.finish_scores()
        with self.each_score():
            largest, log2_sum, row_sum = (
                out(self.at(place, self.query, ZERO)) for place in (_LARGEST, _LOG2_SUM, _ROW_SUM)
            )
            keep, mean = out(self.keep), f"{row_sum} * {number(out, 1 / self.arg.keep_scale)}"
            bend = " * bends[n]" if self.arg.squeeze else ""
            exponent = f"(scores[n] - {largest}) * {number(out, _LOG2_E)} - {log2_sum}"
            out.line(
                f"f32 weight = exp2_f32({exponent});",
                f"f32 slope = weight * (choose({keep}, slopes[n], 0) - {mean}){bend};",
                f"slopes[n] = choose(scores[n] == {number(out, -math.inf)}, 0, slope);",
                f"scores[n] = choose({keep}, weight, 0);",
            )

    def query_gradient(self) -> None:
        held, looped = (_QUERY, _GRADIENT), (_KEY, _VALUE)
        with self.items(*held):
            self.array("for_queries", self.padded(_KEY), 0)
            with self.tiles(*looped):
                self.find_slopes(held, looped)
                self.mix("for_queries", "slopes", _KEY)
            self.store("query", "for_queries", _KEY, number(self.out, self.arg.slope_scale))

    def key_gradient(self) -> None:
        held, looped = (_KEY, _VALUE), (_QUERY, _GRADIENT)
        parts = (("key", "slopes", _QUERY), ("value", "scores", _GRADIENT))
        wanted = [each for each in parts if each[0] in self.results]
        with self.items(*held):
            for part, _, place in wanted:
                self.array(f"for_{part}", self.padded(place), 0)
            with self.tiles(*looped):
                self.find_slopes(held, looped)
                for part, tile, place in wanted:
                    self.mix(f"for_{part}", tile, place)
            for part, _, place in wanted:
                outer = self.arg.scale if part == "key" and self.arg.squeeze else 1
                factor = number(self.out, outer * self.arg.keep_scale)  # `widen` had the rest
                self.store(part, f"for_{part}", place, factor)

    def helpers(self) -> str:
        return "".join(
            multiply(name, self.block, dtypes.float32, strides, self.panel, self.target)
            for name, strides in (("compare", (self.pitch, 1)), ("mix", (1, self.pitch)))
        )


def configurations(kernel: Kernel, target: Target) -> list[Panel]:
    return [Panel(vectors) for vectors in (1, 2, 3)]


def render(kernel: Kernel, form: Panel, name: str, target: Target, copies: int) -> Program:
    writer = _Attention(kernel, form, target)
    {"output": writer.forward, "query": writer.query_gradient, "key": writer.key_gradient}[
        kernel_of(kernel.stages[0])
    ]()
    return writer.out.program(name, writer.batches * writer.down, writer.helpers())
