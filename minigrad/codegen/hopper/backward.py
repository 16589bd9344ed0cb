"""Attention's backward pass on Hopper. A block holds keys and values, and loops over queries.

The keys' and values' gradients stay in registers. Each step's share of the queries' gradient is
added to memory, in whatever order the blocks come.
"""

from __future__ import annotations

from dataclasses import dataclass

from minigrad.codegen.hopper.attention import (
    GRADIENT,
    KEY,
    LARGEST,
    LOG2_SUM,
    QUERY,
    ROW_ROOM,
    ROW_SUM,
    VALUE,
    WARPS,
    Attention,
    matrices,
)
from minigrad.codegen.hopper.holes import Row
from minigrad.codegen.hopper.operands import Boxes, descriptor, matrix_of, slice_offset
from minigrad.codegen.hopper.printer import LINE, LOG2_E, kind_of
from minigrad.codegen.program import Program, Target
from minigrad.dtype import dtypes
from minigrad.helpers import ceil_div, round_up
from minigrad.ir import scalar
from minigrad.ir.attention import kernel_of
from minigrad.ir.index import TRUE, ZERO, Expr, literal, stride_of, variable
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel

_STEP, _MOST_FEATURES = 64, 128  # the second, of each gradient in a warpgroup's registers
_SLOPE_BYTES, _WARP_ROOM = 128 * LINE, 16 * 64 * 4


@dataclass(frozen=True)
class Backward:
    wide: bool


def configurations(kernel: Kernel, target: Target) -> list[Backward]:
    found = kernel_of(kernel.stages[0]) == "key" and matrices(
        kernel, target, QUERY, KEY, VALUE, GRADIENT
    )
    return [Backward(any(each.features > _MOST_FEATURES for each in found))] if found else []


class _Backward(Attention):
    """A subclass says how the warpgroups divide the work."""

    stages = 2
    first_key = first_strip = "0"  # of a warpgroup's own
    kept: tuple[int, int]  # features of the keys' and the values' gradients, in its registers

    def by_column(self, column: Expr) -> list[Expr]:
        """What to take from a score, then from it in base two, and from its weight's gradient."""
        largest, log2_sum, row_sum = (
            self.at(p, column, ZERO) for p in (LARGEST, LOG2_SUM, ROW_SUM)
        )

        def times(value: Expr, factor: float) -> Expr:
            return scalar.apply(Op.MUL, value, literal(dtypes.float32.hold(factor), dtypes.float32))

        if self.folded:
            whole = scalar.apply(Op.ADD, times(largest, LOG2_E), log2_sum)
            largest, log2_sum = literal(0.0, dtypes.float32), whole
        return [largest, log2_sum, times(row_sum, 1 / self.arg.keep_scale)]

    def multiply_held(self, sums: str, place: int, features: int) -> None:
        held, stream = self.held_stream, self.streams[0]
        a, b = (slice_offset("i", s.operands[place].strip_bytes, False) for s in (held, stream))
        a, b = (
            f"tile_at({held.tile(place)} + {self.first_key} * {LINE}) + {a}",
            f"tile_at({stream.tile(place)}) + {b}",
        )
        product = self.out.multiply(_STEP, self.dtype, (False, False), registers=False)
        self.out.line(
            f"EACH(i, {ceil_div(features, 16)}) {product}({sums}, {a}, {b}, i);",
            "commit_products();",
        )

    def accumulate(self, sums: str, left: str, place: int) -> None:
        stream = self.streams[0]
        strip = stream.operands[place].strip_bytes
        first = descriptor(f"{stream.tile(place)} + {self.first_strip} * {strip}", strip, True)
        tile = f"{first} + {slice_offset('i', strip, True)}"
        product = self.out.multiply(self.kept[place], self.dtype, (False, True), registers=True)
        self.out.line(f"EACH(i, {_STEP // 16}) {product}({sums}, {left} + 4 * i, {tile}, 1);")

    def weigh(self) -> None:
        """From `scores` and `spread` to `weights` and `slopes`, less their constant factors."""
        out, holes, (largest, log2_sum, row_sum) = self.out, self.holes, self.holes.wanted
        keeps = [row.keep for row in holes.rows]

        def centred(row: Row, at: str) -> str:
            return f"(({out(row.keep)} ? spread[{at}] : 0) - {out(row_sum)})"

        out.line("finish_products<1>();", "pin(scores);")
        self.next_columns()
        self.cap()
        if self.arg.squeeze:  # no registers are left to keep the cap's slope for later
            out.line("finish_products<0>();", "pin(spread);")
            for _, row, at in holes.each_score([row_sum, *keeps]):
                out.line(f"spread[{at}] = (1 - scores[{at}] * scores[{at}]) * {centred(row, at)};")
        holes.mask(None if self.folded else self.arg.scale)
        factor = out.real(LOG2_E * (self.arg.scale if self.folded else 1))
        for _, _, at in holes.each_score([largest, log2_sum]):
            score = f"scores[{at}]" if self.folded else f"(scores[{at}] - {out(largest)})"
            out.line(f"scores[{at}] = two_to({score} * {factor} - {out(log2_sum)});")
        out.line("finish_products<0>();", "pin(spread);")
        for _, row, at in holes.each_score([row_sum, *keeps]):
            spread = f"spread[{at}]" if self.arg.squeeze else centred(row, at)
            out.line(f"spread[{at}] = scores[{at}] * {spread};")
            out.line(f"if (!{out(row.keep)}) scores[{at}] = 0;")
        rounding = f"round_sums<{kind_of(self.dtype)}>"
        out.line(f"{rounding}(weights, scores), {rounding}(slopes, spread);")

    def store_slopes(self, tile: str) -> None:
        line = f"16 * (warp % {self.height // 16}) + threadIdx.x % 16"
        place = f"swizzled({line}, 32 * i + threadIdx.x % 32 / 16 * 16)"
        self.out.line(f"EACH(i, 4) store_matrices<false>({tile} + {place}, slopes + 4 * i);")

    def multiply_slopes(self, share: str, tile: str, strip: str) -> None:
        """A strip of the queries' gradient, from the slopes in `tile`."""
        out, strip_bytes = self.out, self.held_stream.operands[0].strip_bytes
        product = out.multiply(64, self.dtype, (True, True), registers=False)
        a, b = (
            f"{descriptor(at, strip_bytes, True)} + {slice_offset('i', 0, True)}"
            for at in (tile, f"held.stage() + {strip} * {strip_bytes}")
        )
        out.line(
            f"EACH(i, {self.height // 16}) {product}({share}, {a}, {b}, i);", "commit_products();"
        )

    def share_slopes(self) -> None:
        raise NotImplementedError

    def add_query_gradient(self, last: bool) -> None:
        """Comes after each step, and once more after the `last`."""
        raise NotImplementedError

    def store_gradients(self) -> None:
        raise NotImplementedError

    def consume(self) -> None:
        out, adds, counts = self.out, "query" in self.results, [each // 2 for each in self.kept]
        out.line("u32 steps = 0;")
        with self.each_tile():
            out.line(f"f32 for_keys[{counts[0]}] = {{}}, for_values[{counts[1]}] = {{}};")
            loop = f"for (; start == job.at[2] || start < end; start += {_STEP}, steps++)"
            with out.block(f"#pragma unroll 1\n{loop}"):
                self.receive(self.streams[0], "start")
                out.line("f32 scores[32], spread[32];", "u32 weights[16], slopes[16];")
                out.line("pin(scores), pin(spread), begin_products();")
                self.multiply_held("scores", 0, self.depth)
                self.multiply_held("spread", 1, self.width)
                self.weigh()
                if adds:
                    self.share_slopes()
                pins = "pin(for_keys), pin(for_values), pin(weights), pin(slopes)"
                out.line(f"{pins}, begin_products();")
                self.accumulate("for_values", "weights", 1)
                self.accumulate("for_keys", "slopes", 0)
                out.line("commit_products();", "finish_products<0>();", f"{pins};")
                out.line(self.streams[0].release())
                if adds:
                    self.add_query_gradient(last=False)
            if adds:
                self.add_query_gradient(last=True)
            out.line(
                self.held_stream.release(),
                f"EACH(i, {counts[0]}) for_keys[i] *= {out.real(self.arg.slope_scale)};",
                f"EACH(i, {counts[1]}) for_values[i] *= {out.real(self.arg.keep_scale)};",
            )
            self.store_gradients()
        out.line(*["if (threadIdx.x % 32 == 0) finish_boxes<true>();"] * adds)


class _Narrow(_Backward):
    """Each warpgroup has its own keys. The queries' gradient needs the slopes of both, so it is
    made a step late, when neither has to wait for the other. The copy engine adds it."""

    first_key, room = "64 * group", f"warp_room + warp * {_WARP_ROOM}"

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, True, _STEP, target)
        query, key, value, gradient = matrices(kernel, target, QUERY, KEY, VALUE, GRADIENT)
        self.kept = round_up(self.depth, 16), round_up(self.width, 16)
        one_strip = max(self.kept) <= 64
        self.stages = 3 if one_strip else 2
        self.held_stream = self.stream("held", [key, value], self.height, 1 + one_strip, True)
        self.streams = [self.stream("stream", [query, gradient], _STEP, self.stages, True)]
        self.out.reserve("warp_room", WARPS * _WARP_ROOM)
        if "query" in self.results:
            axes = variable("line", max(self.looped, 2)), variable("feature", self.depth)
            place, index = self.results["query"][0], self.index("query", *axes)
            load = scalar.load(place, dtypes.float32, index, TRUE)
            matrix = matrix_of(load, axes, (self.looped, self.depth))
            assert matrix is not None
            self.sums = Boxes(self.out, matrix, (16, 64))
            self.out.reserve("slope_room", 3 * _SLOPE_BYTES)
            self.out.barrier("slopes_ready", WARPS)

    def share_slopes(self) -> None:
        self.out.line("if (start > job.at[2]) await(slopes_ready, steps - 1 & 1);")
        self.store_slopes(f"slope_room + steps % 3 * {_SLOPE_BYTES}")
        self.out.line(
            "publish(), __syncwarp();", "if (threadIdx.x % 32 == 0) arrive(slopes_ready);"
        )

    def add_query_gradient(self, last: bool) -> None:
        """The warpgroups take a strip each or, if there is but one, turns."""
        out, sums = self.out, self.sums
        strip, turn = ("group", "true") if self.depth > 64 else ("0", "steps % 2 == group")
        line = "threadIdx.x % 32 / 4 + i % 2 * 8"
        place = f"i / 8 * {sums.strip_bytes} + swizzled({line}, i / 2 % 4 * 32 + quad * 8)"
        emptied = "if (threadIdx.x % 32 == 0) finish_boxes<false>();"
        out.line(*["await(slopes_ready, steps - 1 & 1);"] * last)
        with out.block(f"if ({'start > job.at[2] && ' * (not last)}{turn})"):
            out.line("f32 share[32];", "pin(share), begin_products();")
            self.multiply_slopes("share", f"slope_room + (steps - 1) % 3 * {_SLOPE_BYTES}", strip)
            out.line(
                emptied,
                "__syncwarp(), finish_products<0>(), pin(share);",
                f"EACH(i, 32) share[i] *= {out.real(self.arg.slope_scale)};",
                f"EACH(i, 16) *(Pack<f32, 2> *)({self.room} + {place}) =",
                "    {{share[2 * i], share[2 * i + 1]}};",
                "publish(), __syncwarp();",
            )
            with out.block("if (threadIdx.x % 32 == 0)"):
                sums.add(self.room, f"start - {_STEP} + warp % 4 * 16", f"{strip} * 64")
        out.line(*[emptied, "__syncwarp();"] * last)

    def store_gradients(self) -> None:
        self.store("key", "for_keys", self.room)
        self.store("value", "for_values", self.room)


class _Wide(_Backward):
    """The warpgroups have the same keys, and half of each gradient's features. Both work out the
    scores, and so never wait for each other. No shared memory is left for the copy engine to add
    the queries' gradient from."""

    height, first_strip, kept = 64, "2 * group", (_MOST_FEATURES, _MOST_FEATURES)
    room, together = f"group_room + group * {4 * ROW_ROOM}", "meet(1 + group, 128);"

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, True, _STEP, target)
        query, key, value, gradient = (
            each._replace(features=2 * _MOST_FEATURES)
            for each in matrices(kernel, target, QUERY, KEY, VALUE, GRADIENT)
        )
        self.held_stream = self.stream("held", [key, value], self.height, 1, True)
        self.streams = [self.stream("stream", [query, gradient], _STEP, self.stages, True)]
        self.out.reserve("group_room", WARPS * ROW_ROOM)

    def share_slopes(self) -> None:
        self.out.line(self.together)
        self.store_slopes(self.room)
        self.out.line("publish();")

    def add_query_gradient(self, last: bool) -> None:
        out, (place, _) = self.out, self.results["query"]
        out.line(self.together)
        if last:
            return
        row = variable("row", max(self.looped, 2))
        stride = stride_of(self.index("query", row, ZERO), row)
        corner = f"out{place} + {out(self.index('query', ZERO, ZERO))}"
        out.line("f32 share[2][32];", "pin(share[0]), pin(share[1]), begin_products();")
        for strip in range(2):
            self.multiply_slopes(f"share[{strip}]", self.room, f"(2 * group + {strip})")
        for strip in range(2):
            out.line(f"finish_products<{1 - strip}>(), pin(share[{strip}]);")
            with out.block("EACH(i, 8)"):
                out.line(
                    "int query = start + warp % 4 * 16 + threadIdx.x % 32 / 4 + i % 2 * 8;",
                    f"int feature = 128 * group + {64 * strip} + i / 2 * 16;",
                    "feature += quad % 2 * 8 + quad / 2 * 4;",
                    f"auto four = trade_pairs(share[{strip}] + i / 2 * 8 + i % 2 * 2);",
                    f"EACH(j, 4) four.at[j] *= {out.real(self.arg.slope_scale)};",
                    f"if (query < {self.looped} && feature < {self.depth})",
                    f"    add_atomically({corner} + (i64)query * {stride} + feature, four);",
                )

    def store_gradients(self) -> None:
        for group in range(2):
            own = range(group * _MOST_FEATURES, (group + 1) * _MOST_FEATURES)
            with self.out.block(f"if (group == {group})"):
                self.store("key", "for_keys", f"group_room + warp * {ROW_ROOM}", own)
                self.store("value", "for_values", f"group_room + warp * {ROW_ROOM}", own)


def render(kernel: Kernel, backward: Backward, name: str, target: Target, copies: int) -> Program:
    writer = (_Wide if backward.wide else _Narrow)(kernel, target)
    return writer.write(name, writer.stages)
