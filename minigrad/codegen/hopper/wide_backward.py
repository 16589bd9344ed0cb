"""Attention's backward pass on Hopper, for heads so wide that one gradient fills a warpgroup.

The two have the same keys. The first works out the weights and the values' gradient, and the second
the slopes and the keys'. Each then makes half of the queries' gradient. No other shared memory is
left, so that takes the place of the step's operands, and is added before the next are fetched.
"""

from __future__ import annotations

from dataclasses import dataclass

from minigrad.codegen.hopper.attention import ROW_ROOM, Stream
from minigrad.codegen.hopper.gradients import NARROW, STEP, Gradients, operands
from minigrad.codegen.hopper.printer import GROUP, LINE, kind_of
from minigrad.codegen.program import Program, Target
from minigrad.ir.index import TRUE
from minigrad.schedule.kernel import Kernel

_STAGES, _WARP_GAINS = 2, 16 * STEP * 4
_GAINS_READY, _SLOPES_READY, _SLOPES_USED = (f"({number}, {2 * GROUP});" for number in (1, 2, 3))
_GAINS = f"((Pack<f32, 4> *)(gain_room + warp % 4 * {_WARP_GAINS}))[32 * i + threadIdx.x % 32]"


@dataclass(frozen=True)
class WideBackward:
    pass


def configurations(kernel: Kernel, target: Target) -> list[WideBackward]:
    return [WideBackward()] * any(each.features > NARROW for each in operands(kernel, target))


class _Backward(Gradients):
    height = 64

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        query, key, value, gradient = operands(kernel, target)
        roomy = [each._replace(features=2 * NARROW) for each in (query, gradient)]
        self.held_stream = self.stream("held", [key, value], self.height, 1, True)
        self.streams = [self.stream("stream", roomy, STEP, _STAGES, True)]
        self.out.reserve("gain_room", 4 * _WARP_GAINS)
        self.out.reserve("slope_room", 4 * ROW_ROOM)
        self.dropout = self.holes.any_row.keep is not TRUE
        if self.adds:
            self.sums = self.query_sums((STEP, self.depth), "owner")
            self.out.reserve("owed", 8 * _STAGES, 8, "Pack<i32, 2>")  # each stage's batch and start
            self.out.openings.append(f"EACH(i, {_STAGES}) owed[i].at[0] = -1;")

    def make_weights(self) -> None:
        """A gain turns a weight's centred gradient into its score's. It is negated if dropped."""
        out = self.out
        self.cap()
        capped = bool(self.arg.squeeze)
        out.line("f32 gains[32];", *["EACH(i, 32) gains[i] = 1 - scores[i] * scores[i];"] * capped)
        self.exponentiate()
        out.line(f"EACH(i, 32) gains[i] {'*' * capped}= scores[i];")
        if self.dropout:
            for _, row, at in self.holes.each_score([row.keep for row in self.holes.rows]):
                out.line(f"if (!{out(row.keep)}) gains[{at}] *= -1, scores[{at}] = 0;")
        four = ", ".join(f"gains[4 * i + {j}]" for j in range(4))
        out.line(f"EACH(i, 8) {_GAINS} = {{{{{four}}}}};", f"pass{_GAINS_READY}")
        out.line(f"round_sums<{kind_of(self.dtype)}>(weights, scores);")

    def make_slopes(self) -> None:
        out, row_sum = self.out, self.holes.wanted[2]
        out.line(f"meet{_GAINS_READY}", "Pack<f32, 4> gains[8];")
        out.line(f"EACH(i, 8) gains[i] = {_GAINS};")
        for _, _, at in self.holes.each_score([row_sum]):
            gain, own = f"gains[j].at[({at}) % 4]", f"spread[{at}]"
            kept = f"({gain} > 0 ? {own} : 0)" if self.dropout else own
            out.line(f"{own} = fabsf({gain}) * ({kept} - {out(row_sum)});")
        out.line(f"round_sums<{kind_of(self.dtype)}>(slopes, spread);")
        self.store_slopes("slope_room")
        out.line("publish();")

    def stage_query_gradient(self, place: int, width: int) -> None:
        """Over the operand that this warpgroup was the last to use."""
        out, first = self.out, f"{self.streams[0].tile(place)} + warp % 4 * {16 * LINE}"
        out.line(f"f32 share[{width // 2}];", "pin(share), begin_products();")
        self.multiply_slopes("share", "slope_room", str(2 * place), width)
        out.line(
            "finish_products<0>(), pin(share);",
            f"meet(4 + group, {GROUP});",
            f"stage_boxes<{STEP * LINE}>({first}, share, {out.real(self.arg.slope_scale)});",
            "publish();",
        )

    def consume_for(self, place: int) -> None:
        """The work of the warpgroup that keeps the gradient of what is held at that place."""
        out, (sums, left) = self.out, (("spread", "slopes"), ("scores", "weights"))[place]
        width = min(self.kept[0] - NARROW * place, NARROW) * self.adds
        with self.each_tile():
            out.line(f"f32 kept[{self.kept[place] // 2}] = {{}};")
            with self.each_step():
                self.receive(self.streams[0], "start")
                out.line(f"f32 {sums}[32];", f"u32 {left}[16];", f"pin({sums}), begin_products();")
                self.multiply_held(sums, 1 - place)
                out.line(f"finish_products<0>(), pin({sums});")
                self.next_columns()
                (self.make_weights if place else self.make_slopes)()
                out.line(f"pin(kept), pin({left}), begin_products();")
                self.accumulate("kept", left, place)
                out.line("commit_products();", f"meet{_SLOPES_READY}")
                out.line(f"finish_products<0>(), pin(kept), pin({left});")
                if width > 0:
                    self.stage_query_gradient(place, width)
                out.line(self.streams[0].release())
            out.line(self.held_stream.release(), f"meet{_SLOPES_USED}")
            room, each = (("slope_room", ROW_ROOM), ("gain_room", _WARP_GAINS))[place]
            self.store_gradient("kept", place, f"{room} + warp % 4 * {each}")

    def consume(self) -> None:
        with self.out.block("if (group)"):
            self.consume_for(0)
        with self.out.block("else"):
            self.consume_for(1)

    def add_owed(self, then: str) -> None:
        out = self.out
        with out.block("if (!own)"):
            out.define("owner", "int owner = owed[stream.slot].at[0];")
            with out.block("if (owner >= 0)"):
                self.sums.add("stream.stage()", "owed[stream.slot].at[1]", "0")
            out.line(then)

    def claim(self, stream: Stream) -> None:
        super().claim(stream)
        if self.adds:
            self.add_owed("finish_boxes<false>(), owed[stream.slot] = {{batch, start}};")

    def feed(self) -> None:
        super().feed()
        if self.adds:
            with self.out.block(f"for (int i = 0; i < {_STAGES}; i++, stream.advance())"):
                self.out.line("stream.claim();")
                self.add_owed("finish_boxes<true>();")


def render(kernel: Kernel, wide: WideBackward, name: str, target: Target, copies: int) -> Program:
    return _Backward(kernel, target).write(name, _STAGES)
