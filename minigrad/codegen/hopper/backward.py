"""Attention's backward pass on Hopper, for heads of up to 128 features.

Each warpgroup has its own keys. The queries' gradient needs the slopes of both, so it is made a
step late, when neither has to wait for the other.
"""

from __future__ import annotations

from dataclasses import dataclass

from minigrad.codegen.hopper.attention import WARPS
from minigrad.codegen.hopper.gradients import NARROW, STEP, Gradients, operands
from minigrad.codegen.hopper.holes import Row
from minigrad.codegen.hopper.printer import LINE, kind_of
from minigrad.codegen.program import Program, Target
from minigrad.schedule.kernel import Kernel

_SLOPE_BYTES, _WARP_ROOM = 128 * LINE, 16 * 64 * 4
_ROOM = f"warp_room + warp * {_WARP_ROOM}"


@dataclass(frozen=True)
class Backward:
    pass


def configurations(kernel: Kernel, target: Target) -> list[Backward]:
    found = operands(kernel, target)
    return [Backward()] if found and all(each.features <= NARROW for each in found) else []


class _Backward(Gradients):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        query, key, value, gradient = operands(kernel, target)
        one_strip = max(self.kept) <= 64
        self.stages = 3 if one_strip else 2
        self.held_stream = self.stream("held", [key, value], self.height, 1 + one_strip, True)
        self.streams = [self.stream("stream", [query, gradient], STEP, self.stages, True)]
        self.out.reserve("warp_room", WARPS * _WARP_ROOM)
        if self.adds:
            self.sums = self.query_sums((16, 64))
            self.out.reserve("slope_room", 3 * _SLOPE_BYTES)
            self.out.barrier("slopes_ready", WARPS)

    def weigh(self) -> None:
        """From `scores` and `spread` to `weights` and `slopes`, less their constant factors."""
        out, holes, row_sum = self.out, self.holes, self.holes.wanted[2]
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
        self.exponentiate()
        out.line("finish_products<0>();", "pin(spread);")
        for _, row, at in holes.each_score([row_sum, *keeps]):
            spread = f"spread[{at}]" if self.arg.squeeze else centred(row, at)
            out.line(f"spread[{at}] = scores[{at}] * {spread};")
            out.line(f"if (!{out(row.keep)}) scores[{at}] = 0;")
        rounding = f"round_sums<{kind_of(self.dtype)}>"
        out.line(f"{rounding}(weights, scores), {rounding}(slopes, spread);")

    def share_slopes(self) -> None:
        self.out.line("if (start > job.at[2]) await(slopes_ready, steps - 1 & 1);")
        self.store_slopes(f"slope_room + steps % 3 * {_SLOPE_BYTES}")
        self.out.line(
            "publish(), __syncwarp();", "if (threadIdx.x % 32 == 0) arrive(slopes_ready);"
        )

    def add_query_gradient(self, last: bool) -> None:
        """Comes after each step, and once more after the `last`. The warpgroups take a strip each
        or, if there is but one, turns."""
        out, sums, scale = self.out, self.sums, self.out.real(self.arg.slope_scale)
        strip, turn = ("group", "true") if self.depth > 64 else ("0", "steps % 2 == group")
        emptied = "if (threadIdx.x % 32 == 0) finish_boxes<false>();"
        out.line(*["await(slopes_ready, steps - 1 & 1);"] * last)
        with out.block(f"if ({'start > job.at[2] && ' * (not last)}{turn})"):
            out.line("f32 share[32];", "pin(share), begin_products();")
            slopes = f"slope_room + (steps - 1) % 3 * {_SLOPE_BYTES}"
            self.multiply_slopes("share", slopes, strip, 64)
            out.line(
                emptied,
                "__syncwarp(), finish_products<0>(), pin(share);",
                f"stage_boxes<{sums.strip_bytes}>({_ROOM}, share, {scale});",
                "publish(), __syncwarp();",
            )
            with out.block("if (threadIdx.x % 32 == 0)"):
                sums.add(_ROOM, f"start - {STEP} + warp % 4 * 16", f"{strip} * 64")
        out.line(*[emptied, "__syncwarp();"] * last)

    def consume(self) -> None:
        out, counts = self.out, [each // 2 for each in self.kept]
        out.line("u32 steps = 0;")
        with self.each_tile():
            out.line(f"f32 for_keys[{counts[0]}] = {{}}, for_values[{counts[1]}] = {{}};")
            with self.each_step(", steps++"):
                self.receive(self.streams[0], "start")
                out.line("f32 scores[32], spread[32];", "u32 weights[16], slopes[16];")
                out.line("pin(scores), pin(spread), begin_products();")
                self.multiply_held("scores", 0, "64 * group")
                self.multiply_held("spread", 1, "64 * group")
                self.weigh()
                if self.adds:
                    self.share_slopes()
                pins = "pin(for_keys), pin(for_values), pin(weights), pin(slopes)"
                out.line(f"{pins}, begin_products();")
                self.accumulate("for_values", "weights", 1)
                self.accumulate("for_keys", "slopes", 0)
                out.line("commit_products();", "finish_products<0>();", f"{pins};")
                out.line(self.streams[0].release())
                if self.adds:
                    self.add_query_gradient(last=False)
            if self.adds:
                self.add_query_gradient(last=True)
            out.line(self.held_stream.release())
            self.store_gradient("for_keys", 0, _ROOM)
            self.store_gradient("for_values", 1, _ROOM)
        out.line(*["if (threadIdx.x % 32 == 0) finish_boxes<true>();"] * self.adds)


def render(kernel: Kernel, backward: Backward, name: str, target: Target, copies: int) -> Program:
    writer = _Backward(kernel, target)
    return writer.write(name, writer.stages)
