"""Attention's forward pass on Hopper. A block holds queries, and loops over keys.

A warpgroup works out one step's weights while the tensor cores mix the values of the step before,
and the two warpgroups take turns at the tensor cores.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from minigrad.codegen.extents import is_loaded
from minigrad.codegen.hopper.attention import (
    KEY,
    QUERY,
    ROW_ROOM,
    VALUE,
    WARPS,
    Attention,
    matrices,
)
from minigrad.codegen.hopper.operands import descriptor, slice_offset
from minigrad.codegen.hopper.printer import LINE, LOG2_E, kind_of
from minigrad.codegen.program import Program, Target
from minigrad.helpers import ceil_div, round_up
from minigrad.ir.attention import EMPTY_SUM, STATISTICS, kernel_of
from minigrad.ir.index import TRUE, ZERO, variable
from minigrad.schedule.kernel import Kernel


@dataclass(frozen=True)
class Forward:
    step: int  # keys


def configurations(kernel: Kernel, target: Target) -> list[Forward]:
    results = [node for node in kernel.outputs if node.arg.part not in STATISTICS]
    if kernel_of(kernel.stages[0]) != "output" or not all(node.dtype.is_half for node in results):
        return []
    if not (found := matrices(kernel, target, QUERY, KEY, VALUE)):
        return []
    widest = max(each.features for each in found)
    return [Forward(64), *[Forward(128 if widest <= 128 else 96)] * (widest <= 192)]


class _Forward(Attention):
    def __init__(self, kernel: Kernel, forward: Forward, target: Target) -> None:
        super().__init__(kernel, False, forward.step, target)
        query, key, value = matrices(kernel, target, QUERY, KEY, VALUE)
        strips = ceil_div(max(self.depth, self.width), 64)
        self.stages = 3 if strips * self.step <= 128 else 2
        self.held_stream = self.stream("queries", [query], self.height, 1 + (strips <= 2), True)
        self.streams = [
            self.stream("keys", [key], self.step, self.stages, bool(self.holes.staged)),
            self.stream("values", [value], self.step, self.stages, False),
        ]
        self.out.reserve("row_room", WARPS * ROW_ROOM, 16)
        self.padded = round_up(self.width, 16)

    def score(self) -> None:
        out, queries, keys = self.out, self.held_stream, self.streams[0]
        self.receive(keys, "start")
        a, b = (slice_offset("i", each.operands[0].strip_bytes, False) for each in (queries, keys))
        product = out.multiply(self.step, self.dtype, (False, False), registers=False)
        out.line(
            "meet(1 + group, 256);",
            "pin(scores), begin_products();",
            f"EACH(i, {ceil_div(self.depth, 16)})",
            f"    {product}(scores, own_queries + {a}, tile_at({keys.tile()}) + {b}, i);",
            "commit_products();",
        )

    def mix(self) -> None:
        out, values = self.out, self.streams[1]
        # What lies past a position given at run time may be stale, and 0 times NaN is NaN.
        stale = any(map(is_loaded, self.holes.any_row.highs))
        self.receive(values, f"(start - {self.step})", "end" * stale)
        strip = values.operands[0].strip_bytes
        tile = f"{descriptor(values.tile(), strip, True)} + {slice_offset('i', strip, True)}"
        product = out.multiply(self.padded, self.dtype, (False, True), registers=True)
        out.line(
            "pin(result), pin(weights), begin_products();",
            f"EACH(i, {self.step // 16}) {product}(result, weights + 4 * i, {tile}, 1);",
            "commit_products();",
        )

    def weigh(self) -> None:
        """From `scores` to their exponentials, less the largest so far."""
        out, holes, count = self.out, self.holes, self.step // 2
        out.line("pin(scores);", self.streams[0].release())
        self.next_columns()
        self.cap()
        holes.mask(None if self.folded else self.arg.scale)
        factor = out.real(self.arg.scale * LOG2_E if self.folded else 1)
        change = out.real(1 if self.folded else LOG2_E)
        with out.block("EACH(r, 2)"):
            out.line(
                "f32 most = scores[2 * r];",
                f"EACH(i, {count // 2}) most = fmaxf(most, scores[i / 2 * 4 + 2 * r + i % 2]);",
                "EACH(i, 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, 1 << i));",
                f"most = fmaxf(most * {factor}, largest[r]);",
                f"fade[r] = two_to((largest[r] - most) * {change});",
                "largest[r] = most, total[r] *= fade[r];",
            )
        with out.block(f"EACH(i, {count})"):
            exponent = f"(scores[i] * {factor} - largest[i / 2 % 2]) * {change}"
            out.line(f"total[i / 2 % 2] += scores[i] = two_to({exponent});")
        if holes.any_row.keep is not TRUE:
            for _, row, at in holes.each_score([row.keep for row in holes.rows]):
                out.line(f"if (!{out(row.keep)}) scores[{at}] = 0;")

    def consume(self) -> None:
        out, count = self.out, self.padded // 2
        floor = out.real(-1e37 if self.folded else float(np.finfo(np.float32).min))
        rounding = f"round_sums<{kind_of(self.dtype)}>(weights, scores);"
        out.line("if (group) pass(1, 256);")
        with self.each_tile():
            out.line(
                f"u64 own_queries = tile_at(queries.stage() + group * {64 * LINE});",
                f"f32 scores[{self.step // 2}], result[{count}] = {{}};",
                f"f32 largest[2] = {{{floor}, {floor}}}, total[2] = {{}}, fade[2];",
                f"u32 weights[{self.step // 4}];",
            )
            with out.block(""):
                self.score()
                out.line("pass(2 - group, 256);", "finish_products<0>();")
                self.weigh()
                out.line(rounding)
            with out.block(f"#pragma unroll 1\nwhile ((start += {self.step}) < end)"):
                self.score()
                self.mix()
                out.line("pass(2 - group, 256);", "finish_products<1>();")
                self.weigh()
                out.line("finish_products<0>();", "pin(result), pin(weights), values.release();")
                out.line(rounding)
                with out.block("if (__any_sync(~0u, fade[0] != 1 || fade[1] != 1))"):
                    out.line(f"EACH(i, {count}) result[i] *= fade[i / 2 % 2];")
            out.line(self.held_stream.release())
            self.mix()
            self.store_statistics()
            out.line("finish_products<0>();", "pin(result), pin(weights), values.release();")
            out.line(f"EACH(i, {count}) result[i] *= total[i / 2 % 2];")
            self.store("output", "result", f"row_room + warp * {ROW_ROOM}")

    def store_statistics(self) -> None:
        """Leaves in `total` what the result is to be multiplied by."""
        out = self.out
        for number in range(2):
            total, row = f"total[{number}]", variable(f"row{number}", max(self.held, 2))
            out.line(
                f"EACH(i, 2) {total} += __shfl_xor_sync(~0u, {total}, 1 << i);",
                f"f32 floored{number} = {total} == 0 ? {out.real(EMPTY_SUM)} : {total};",
            )
            largest = f"largest[{number}] * {out.real(1 / LOG2_E if self.folded else 1)}"
            for part, value in zip(STATISTICS, (largest, f"log2f(floored{number})"), strict=True):
                if part in self.results:
                    live = f"!quad && own_top + threadIdx.x % 32 / 4 + {8 * number} < {self.held}"
                    element = f"out{self.results[part][0]}[{out(self.index(part, row, ZERO))}]"
                    out.line(f"if ({live}) {element} = {value};")
            divisor = f"floored{number}" if self.arg.empty == "zero" else total
            out.line(f"{total} = __fdividef({out.real(self.arg.keep_scale)}, {divisor});")


def render(kernel: Kernel, forward: Forward, name: str, target: Target, copies: int) -> Program:
    writer = _Forward(kernel, forward, target)
    return writer.write(name, writer.stages + 1)
