"""Attention's backward pass on Hopper. A block holds keys and values, and loops over queries.

The keys' and values' gradients stay in registers. A step's share of the queries' gradient needs the
slopes of both warpgroups, so it is made a step late, when neither has to wait for the other. The
copy engine adds it to memory, in whatever order the blocks come.
"""

from __future__ import annotations

from dataclasses import dataclass

from minigrad.codegen.hopper.attention import (
    GRADIENT,
    HELD,
    KEY,
    LARGEST,
    LOG2_E,
    LOG2_SUM,
    QUERY,
    ROW_SUM,
    VALUE,
    WARPS,
    Attention,
    matrices,
)
from minigrad.codegen.hopper.operands import Boxes, descriptor, matrix_of, slice_offset
from minigrad.codegen.hopper.printer import LINE, kind_of
from minigrad.codegen.program import Program, Target
from minigrad.dtype import dtypes
from minigrad.helpers import ceil_div, round_up
from minigrad.ir import scalar
from minigrad.ir.attention import kernel_of
from minigrad.ir.index import TRUE, ZERO, Expr, literal, variable
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel

_STEP = 64
_SLOPE_BYTES, _WARP_ROOM = HELD * LINE, 16 * 64 * 4


@dataclass(frozen=True)
class Backward:
    pass


def configurations(kernel: Kernel, target: Target) -> list[Backward]:
    found = kernel_of(kernel.stages[0]) == "key" and matrices(
        kernel, target, QUERY, KEY, VALUE, GRADIENT
    )
    return [Backward()] if found and all(each.features <= 128 for each in found) else []


class _Backward(Attention):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, True, _STEP, target)
        query, key, value, gradient = matrices(kernel, target, QUERY, KEY, VALUE, GRADIENT)
        self.scale = self.arg.scale * self.arg.keep_scale  # of the slopes
        narrow = max(self.depth, self.width) <= 64
        self.stages = 3 if narrow else 2
        self.held_stream = self.stream("held", [key, value], HELD, 2 if narrow else 1)
        self.streams = [self.stream("stream", [query, gradient], _STEP, self.stages)]
        self.out.reserve("warp_room", WARPS * _WARP_ROOM)
        self.sums = None
        if "query" in self.results:
            axes = variable("line", max(self.looped, 2)), variable("feature", self.depth)
            place, index = self.results["query"][0], self.index("query", *axes)
            load = scalar.load(place, dtypes.float32, index, TRUE)
            matrix = matrix_of(load, axes, (self.looped, self.depth))
            assert matrix is not None
            self.sums = Boxes(self.out, matrix, (16, 64))
            self.out.reserve("slope_room", 3 * _SLOPE_BYTES)
            self.out.barrier("slopes_ready", WARPS)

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
            f"tile_at({held.tile(place)} + group * {64 * LINE}) + {a}",
            f"tile_at({stream.tile(place)}) + {b}",
        )
        product = self.out.multiply(_STEP, self.dtype, (False, False), registers=False)
        self.out.line(
            f"EACH(i, {ceil_div(features, 16)}) {product}({sums}, {a}, {b}, i);",
            "commit_products();",
        )

    def accumulate(self, sums: str, left: str, place: int, features: int) -> None:
        stream = self.streams[0]
        strip = stream.operands[place].strip_bytes
        tile = f"{descriptor(stream.tile(place), strip, True)} + {slice_offset('i', strip, True)}"
        product = self.out.multiply(
            round_up(features, 16), self.dtype, (False, True), registers=True
        )
        self.out.line(f"EACH(i, {_STEP // 16}) {product}({sums}, {left} + 4 * i, {tile}, 1);")

    def weigh(self) -> None:
        """From `scores` and `spread` to `weights` and `slopes`, which lack the two scales."""
        out, holes, (largest, log2_sum, row_sum) = self.out, self.holes, self.holes.wanted
        out.line("finish_products<1>();", "pin(scores);")
        self.next_columns()
        holes.mask(None if self.folded else self.arg.scale)
        factor = out.real(LOG2_E * (self.arg.scale if self.folded else 1))
        for _, _, at in holes.each_score([largest, log2_sum]):
            score = f"scores[{at}]" if self.folded else f"(scores[{at}] - {out(largest)})"
            out.line(f"scores[{at}] = two_to({score} * {factor} - {out(log2_sum)});")
        out.line("finish_products<0>();", "pin(spread);")
        for _, row, at in holes.each_score([row_sum, *(row.keep for row in holes.rows)]):
            kept = f"({out(row.keep)} ? spread[{at}] : 0)"
            out.line(f"spread[{at}] = scores[{at}] * ({kept} - {out(row_sum)});")
            out.line(f"if (!{out(row.keep)}) scores[{at}] = 0;")
        rounding = f"round_sums<{kind_of(self.dtype)}>"
        out.line(f"{rounding}(weights, scores), {rounding}(slopes, spread);")

    def share_slopes(self) -> None:
        place = "swizzled(16 * warp + threadIdx.x % 16, 32 * i + threadIdx.x % 32 / 16 * 16)"
        self.out.line(
            "if (start > job.at[2]) await(slopes_ready, steps - 1 & 1);",
            f"char *shared_slopes = slope_room + steps % 3 * {_SLOPE_BYTES};",
            f"EACH(i, 4) store_matrices<false>(shared_slopes + {place}, slopes + 4 * i);",
            "publish(), __syncwarp();",
            "if (threadIdx.x % 32 == 0) arrive(slopes_ready);",
        )

    def add_query_gradient(self, sums: Boxes, condition: str) -> None:
        """Of the step before. The warpgroups take a strip each or, if there is but one, turns."""
        out, keys = self.out, self.held_stream.operands[0]
        strip = "group" if keys.strips == 2 else "0"
        turn = "true" if keys.strips == 2 else "steps % 2 == group"
        product = out.multiply(64, self.dtype, (True, True), registers=False)
        a = descriptor(f"slope_room + (steps - 1) % 3 * {_SLOPE_BYTES}", _SLOPE_BYTES, True)
        b = descriptor(f"held.stage() + {strip} * {keys.strip_bytes}", keys.strip_bytes, True)
        step, factor = slice_offset("i", 0, True), out.real(self.scale)
        line = "threadIdx.x % 32 / 4 + i % 2 * 8"
        place = f"room + i / 8 * {sums.strip_bytes} + swizzled({line}, i / 2 % 4 * 32 + quad * 8)"
        with out.block(f"if ({condition} && {turn})"):
            out.line(
                "f32 share[32];",
                "pin(share), begin_products();",
                f"EACH(i, {HELD // 16}) {product}(share, {a} + {step}, {b} + {step}, i);",
                "commit_products();",
                "if (threadIdx.x % 32 == 0) finish_boxes<false>();",
                "__syncwarp(), finish_products<0>(), pin(share);",
                f"EACH(i, 32) share[i] *= {factor};",
                f"EACH(i, 16) *(Pack<f32, 2> *)({place}) = {{{{share[2 * i], share[2 * i + 1]}}}};",
                "publish(), __syncwarp();",
            )
            with out.block("if (threadIdx.x % 32 == 0)"):
                sums.add("room", f"start - {_STEP} + warp % 4 * 16", f"{strip} * 64")

    def consume(self) -> None:
        out, sums = self.out, self.sums
        counts = [round_up(features, 16) // 2 for features in (self.depth, self.width)]
        out.line(f"char *room = warp_room + warp * {_WARP_ROOM};", "u32 steps = 0;")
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
                if sums:
                    self.share_slopes()
                pins = "pin(for_keys), pin(for_values), pin(weights), pin(slopes)"
                out.line(f"{pins}, begin_products();")
                self.accumulate("for_values", "weights", 1, self.width)
                self.accumulate("for_keys", "slopes", 0, self.depth)
                out.line(
                    "commit_products();", "finish_products<0>();", f"{pins}, stream.release();"
                )
                if sums:
                    self.add_query_gradient(sums, "start > job.at[2]")
            if sums:
                out.line("await(slopes_ready, steps - 1 & 1);")
                self.add_query_gradient(sums, "true")
                out.line("if (threadIdx.x % 32 == 0) finish_boxes<false>();", "__syncwarp();")
            out.line(
                "held.release();",
                f"EACH(i, {counts[0]}) for_keys[i] *= {out.real(self.scale)};",
                f"EACH(i, {counts[1]}) for_values[i] *= {out.real(self.arg.keep_scale)};",
            )
            self.store("key", "for_keys", "room")
            self.store("value", "for_values", "room")
        if sums:
            out.line("if (threadIdx.x % 32 == 0) finish_boxes<true>();")


def render(kernel: Kernel, _: Backward, name: str, target: Target, copies: int) -> Program:
    writer = _Backward(kernel, target)
    return writer.write(name, writer.stages)
