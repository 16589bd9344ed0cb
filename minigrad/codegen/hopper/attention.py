"""What attention's two passes have in common on Hopper.

A block's two warpgroups hold 64 rows each, and loop over the other operand's. One warp feeds them:
it takes the next tile from a counter that all blocks share, finds which columns the mask leaves
open, and has the copy engine fetch them.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from minigrad.codegen.extents import live_count, read_variables
from minigrad.codegen.hopper.holes import Holes, Lowered
from minigrad.codegen.hopper.operands import Boxes, Matrix, matrix_of
from minigrad.codegen.hopper.printer import GROUP, HopperPrinter, kind_of
from minigrad.codegen.program import Program, Target
from minigrad.helpers import ceil_div
from minigrad.ir.index import ZERO, Expr, flatten, stride_of, unflatten, variable
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel

QUERY, KEY, VALUE, ALLOWED, BIAS, KEEP, GRADIENT, LARGEST, LOG2_SUM, ROW_SUM = range(10)
WARPS, ROW_ROOM = 8, 16 * 144  # for the second, see store_rows
_CACHED_BYTES = 16 << 20  # heads are worked through together while what they loop over is this much


class Operand(NamedTuple):
    matrix: Matrix
    features: int


def matrices(kernel: Kernel, target: Target, *places: int) -> list[Operand]:
    """Those operands, or none unless all can be fetched and results can be stored in packs."""
    sources, lowering, found = kernel.stages[0].sources, kernel.lowering(), list[Operand]()
    if target.capability != 90 or not sources[QUERY].dtype.is_half:
        return []
    for place in places:
        *batch, lines, features = sources[place].shape
        if features % 8:
            return []
        axes = variable("line", max(lines, 2)), variable("feature", features)
        at = (*unflatten(variable("batch", math.prod(batch)), batch), *axes)
        matrix = matrix_of(lowering.value(sources[place], at), axes, (lines, features))
        if not matrix or matrix.transposed:
            return []
        found.append(Operand(matrix, features))
    return found


class Stream(NamedTuple):
    """A channel, each of whose stages has a tile of some operands."""

    name: str
    operands: list[Boxes]
    loaded: bool  # whether each stage also guards memory that threads store and load themselves

    def release(self) -> str:
        return f"{self.name}.release{'_loaded' * self.loaded}();"

    def tile(self, place: int = 0) -> str:
        return f"{self.name}.stage() + {sum(each.nbytes for each in self.operands[:place])}"


class Attention:
    height = 128  # of a block's tile; with 64, its warpgroups hold the same rows
    held_stream: Stream
    streams: list[Stream]

    def __init__(self, kernel: Kernel, by_key: bool, step: int, target: Target) -> None:
        self.out, self.lowering = HopperPrinter(kernel, 1, 1), kernel.lowering()
        self.target, self.by_key, self.step = target, by_key, step
        self.lowering.by_key = by_key
        self.sources, self.arg = kernel.stages[0].sources, kernel.stages[0].arg
        self.results = {node.arg.part: (i, node) for i, node in enumerate(kernel.outputs)}
        *batch, queries, keys = self.sources[ALLOWED].shape
        self.batches, self.dtype = math.prod(batch), self.sources[QUERY].dtype
        self.batch = unflatten(variable("batch", self.batches), batch)
        self.held, self.looped = (keys, queries) if by_key else (queries, keys)
        self.depth, self.width = (self.sources[place].shape[-1] for place in (QUERY, VALUE))
        self.down = ceil_div(self.held, self.height)
        self.tiles = self.batches * self.down
        self.blocks = min(self.tiles, target.processors)
        # Without a bias, scaling and the change to base two fold into one multiply-add.
        bias = Holes(
            self.out, self.lower, lambda _: [], (self.held, self.looped), step
        ).any_row.bias
        self.folded = bias.op is Op.CONSTANT and bias.arg == 0 and self.arg.scale > 0
        self.holes = Holes(self.out, self.lower, self.by_column, (self.held, self.looped), step)

    def at(self, place: int, first: Expr, second: Expr) -> Expr:
        return self.lowering.value(self.sources[place], (*self.batch, first, second))

    def lower(self, row: Expr, column: Expr) -> Lowered:
        pair = (column, row) if self.by_key else (row, column)
        return self.at(ALLOWED, *pair), self.at(BIAS, *pair), self.at(KEEP, *pair)

    def by_column(self, column: Expr) -> list[Expr]:
        """Other values that are wanted for each column."""
        return []

    def stream(
        self, name: str, operands: list[Operand], lines: int, stages: int, loaded: bool
    ) -> Stream:
        boxes = [Boxes(self.out, each, (lines, n)) for each, n in operands]
        lanes = 32 if loaded else 1
        self.out.channel(name, stages, sum(each.nbytes for each in boxes), WARPS * lanes, lanes)
        return Stream(name, boxes, loaded)

    def index(self, part: str, row: Expr, feature: Expr, batch: str = "batch") -> Expr:
        outer = unflatten(variable(batch, self.batches), self.sources[ALLOWED].shape[:-2])
        node, place = self.results[part][1], (*outer, row, feature)
        return flatten([place[axis] for axis in node.arg.order], node.shape)

    def store(self, part: str, sums: str, room: str) -> None:
        """A warp's rows of a result."""
        if part not in self.results:
            return
        out, (place, node), row = self.out, self.results[part], variable("row", self.height)
        stride = stride_of(self.index(part, row, ZERO), row)
        first = f"out{place} + {out(self.index(part, ZERO, ZERO))} + (i64)own_top * {stride}"
        store = f"store_rows<{kind_of(self.dtype)}, {node.shape[-1]}>"
        out.line(f"{store}({first}, {stride}, {self.held} - own_top, {room}, {sums});")

    def cap(self) -> None:
        if self.arg.squeeze:
            squeezed = f"scores[i] * {self.out.real(self.arg.squeeze)}"
            self.out.line(f"EACH(i, {self.step // 2}) scores[i] = quick_tanh({squeezed});")

    def locate(self) -> None:
        """From `tile` to its batch and top. Under a causal mask, the longest come first."""
        line_bytes = (self.depth + self.width) * (4 if self.by_key else 2)
        heads = min(max(_CACHED_BYTES // (self.looped * line_bytes), 1), self.batches)
        heads, out = ceil_div(self.batches, ceil_div(self.batches, heads)), self.out
        out.line(
            f"u32 before = tile / {heads * self.down} * {heads}, at = tile % {heads * self.down};",
            f"u32 together = min({self.batches} - before, {heads}u);",
        )
        out.define("batch", "int batch = before + at % together;")
        block = "at / together" if self.by_key else f"{self.down - 1} - at / together"
        out.line(f"int top = ({block}) * {self.height};")

    def claim(self, stream: Stream) -> None:
        self.out.line(f"{stream.name}.claim();")

    def _fill(self, stream: Stream, first: str) -> None:
        out, arrival = self.out, f"{stream.name}.arrival()"
        with out.block("if (!own)"):
            out.line(
                f"arrive_expecting({arrival}, {sum(each.nbytes for each in stream.operands)});"
            )
            for place, boxes in enumerate(stream.operands):
                boxes.fetch(stream.tile(place), first, "0", arrival)
        out.line(*[f"if (own) arrive({arrival});"] * stream.loaded)
        out.line(f"{stream.name}.advance();", "__syncwarp();")

    def feed(self) -> None:
        out, held, (first, *others) = self.out, self.held_stream.name, self.streams
        out.line("int own = threadIdx.x % 32;", "u32 tile = blockIdx.x, next = 0;")
        with out.block(
            f"#pragma unroll 1\nfor (; tile < {self.tiles}; tile = __shfl_sync(~0u, next, 0))"
        ):
            out.line("if (!own) next = atomicAdd(&next_tile, 1);")
            self.locate()
            needed, adds = live_count(out.kernel), "query" in self.results
            if needed and not adds:
                out.line(f"if (top >= {out(needed)}) continue;")
            self.holes.bound_loop(self.height)
            if needed and adds:
                out.line(f"if (top >= {out(needed)} && !end) continue;")
            out.line(
                f"{held}.claim();", f"if (!own) jobs[{held}.slot] = {{{{batch, top, first, end}}}};"
            )
            self._fill(self.held_stream, "top")
            loop = f"for (int start = first; start == first || start < end; start += {self.step})"
            with out.block(f"#pragma unroll 1\n{loop}"):
                with self.holes.staging():
                    self.claim(first)
                    self.next_columns()
                self._fill(first, "start")
                for stream in others:
                    self.claim(stream)
                    self._fill(stream, "start")
        out.line(f"{held}.claim();")
        with out.block("if (!own)"):
            out.line(f"jobs[{held}.slot].at[0] = -1;")
            last = self.tiles + self.blocks - 1
            out.line(f"if (next == {last}) next_tile = {self.blocks};  // for the next launch")
        out.line(f"arrive({held}.arrival());")

    def next_columns(self) -> None:
        self.out.line(
            f"char *columns = column_room + column_ring.slot * {self.holes.nbytes};",
            "column_ring.advance();",
        )

    def receive(self, stream: Stream, first: str, limit: str = "") -> None:
        self.out.line(f"{stream.name}.receive();")
        for place, boxes in enumerate(stream.operands):
            boxes.clear_rest(stream.tile(place), first, "0", limit)

    @contextlib.contextmanager
    def each_tile(self) -> Iterator[None]:
        out, held = self.out, self.held_stream.name
        with out.block("#pragma unroll 1\nfor (;;)"):
            out.line(f"{held}.receive();", f"Pack<i32, 4> job = jobs[{held}.slot];")
            out.define(
                "batch",
                "int batch = job.at[0], top = job.at[1], start = job.at[2], end = job.at[3];",
            )
            out.line(
                "if (batch < 0) break;", f"int own_top = top + 16 * (warp % {self.height // 16});"
            )
            for place, boxes in enumerate(self.held_stream.operands):
                boxes.clear_rest(self.held_stream.tile(place), "top", "0")
            for number, row in enumerate(self.holes.rows):
                self.holes.span(
                    row, str(number), f"own_top + (int)threadIdx.x % 32 / 4 + {8 * number}"
                )
            yield

    def serve(self) -> None:
        with self.out.block(f"if (warp == {WARPS})"):
            self.feed()

    def consume(self) -> None:
        raise NotImplementedError

    def write(self, name: str, column_stages: int) -> Program:
        out = self.out
        out.reserve("column_room", column_stages * self.holes.nbytes, 16)
        out.reserve("jobs", 32, 16, "Pack<i32, 4>")
        out.globals += f"__device__ u32 next_tile = {self.blocks};\n"
        out.open_channels()
        read_variables(out, out.kernel)
        out.line("let_next_start();", "wait_for_previous();", f"Ring<{column_stages}> column_ring;")
        out.line("int group = warp / 4, quad = threadIdx.x % 4;")
        out.roles(WARPS, self.consume, self.serve, lend=True)
        return out.launch(name, self.blocks, 3 * GROUP, self.target)
