"""What attention's backward kernels share on Hopper. A block holds keys and values, and loops over
queries.

The keys' and values' gradients stay in registers. The copy engine adds each step's share of the
queries' gradient to memory, in whatever order the blocks come.
"""

from __future__ import annotations

import contextlib

from minigrad.codegen.hopper.attention import (
    GRADIENT,
    KEY,
    LARGEST,
    LOG2_SUM,
    QUERY,
    ROW_SUM,
    VALUE,
    Attention,
    Operand,
    matrices,
)
from minigrad.codegen.hopper.operands import Boxes, descriptor, matrix_of, slice_offset
from minigrad.codegen.hopper.printer import LINE, LOG2_E
from minigrad.codegen.program import Target
from minigrad.dtype import dtypes
from minigrad.helpers import round_up
from minigrad.ir import scalar
from minigrad.ir.attention import kernel_of
from minigrad.ir.index import TRUE, ZERO, Expr, literal, variable
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel

STEP = 64
NARROW = 128  # features: up to so many, two gradients fit in a warpgroup's registers


def operands(kernel: Kernel, target: Target) -> list[Operand]:
    """Queries, keys, values and the result's gradient, if this kernel can be written here."""
    by_key = kernel_of(kernel.stages[0]) == "key"
    return matrices(kernel, target, QUERY, KEY, VALUE, GRADIENT) if by_key else []


class Gradients(Attention):
    """A subclass says how the warpgroups divide the work. Place 0 of a stream's stage has keys or
    queries, and place 1 has values or the result's gradient."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, True, STEP, target)
        self.adds = "query" in self.results
        self.kept = round_up(self.depth, 16), round_up(self.width, 16)  # features at each place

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

    def query_sums(self, shape: tuple[int, int], batch: str = "batch") -> Boxes:
        axes = variable("line", max(self.looped, 2)), variable("feature", self.depth)
        place, index = self.results["query"][0], self.index("query", *axes, batch)
        load = scalar.load(place, dtypes.float32, index, TRUE)
        matrix = matrix_of(load, axes, (self.looped, self.depth))
        assert matrix is not None
        return Boxes(self.out, matrix, shape)

    def each_step(self, also: str = "") -> contextlib.AbstractContextManager[None]:
        loop = f"for (; start == job.at[2] || start < end; start += {STEP}{also})"
        return self.out.block(f"#pragma unroll 1\n{loop}")

    def multiply_held(self, sums: str, place: int, first_key: str = "0") -> None:
        held, stream = self.held_stream, self.streams[0]
        a, b = (slice_offset("i", s.operands[place].strip_bytes, False) for s in (held, stream))
        a, b = (
            f"tile_at({held.tile(place)} + {first_key} * {LINE}) + {a}",
            f"tile_at({stream.tile(place)}) + {b}",
        )
        product = self.out.multiply(STEP, self.dtype, (False, False), registers=False)
        self.out.line(
            f"EACH(i, {self.kept[place] // 16}) {product}({sums}, {a}, {b}, i);",
            "commit_products();",
        )

    def exponentiate(self) -> None:
        """From capped `scores` to their share of the softmax."""
        out, holes, (largest, log2_sum, _) = self.out, self.holes, self.holes.wanted
        holes.mask(None if self.folded else self.arg.scale)
        factor = out.real(LOG2_E * (self.arg.scale if self.folded else 1))
        for _, _, at in holes.each_score([largest, log2_sum]):
            score = f"scores[{at}]" if self.folded else f"(scores[{at}] - {out(largest)})"
            out.line(f"scores[{at}] = two_to({score} * {factor} - {out(log2_sum)});")

    def accumulate(self, sums: str, left: str, place: int) -> None:
        stream = self.streams[0]
        strip = stream.operands[place].strip_bytes
        tile = f"{descriptor(stream.tile(place), strip, True)} + {slice_offset('i', strip, True)}"
        product = self.out.multiply(self.kept[place], self.dtype, (False, True), registers=True)
        self.out.line(f"EACH(i, {STEP // 16}) {product}({sums}, {left} + 4 * i, {tile}, 1);")

    def store_slopes(self, tile: str) -> None:
        line = f"16 * (warp % {self.height // 16}) + threadIdx.x % 16"
        place = f"swizzled({line}, 32 * i + threadIdx.x % 32 / 16 * 16)"
        self.out.line(f"EACH(i, 4) store_matrices<false>({tile} + {place}, slopes + 4 * i);")

    def multiply_slopes(self, share: str, tile: str, strip: str, width: int) -> None:
        """Features of the queries' gradient from that `strip` on, given the slopes in `tile`."""
        out, strip_bytes = self.out, self.held_stream.operands[0].strip_bytes
        product = out.multiply(width, self.dtype, (True, True), registers=False)
        a, b = (
            f"{descriptor(at, strip_bytes, True)} + {slice_offset('i', 0, True)}"
            for at in (tile, f"held.stage() + {strip} * {strip_bytes}")
        )
        out.line(
            f"EACH(i, {self.height // 16}) {product}({share}, {a}, {b}, i);", "commit_products();"
        )

    def store_gradient(self, sums: str, place: int, room: str) -> None:
        part, scale = (("key", self.arg.slope_scale), ("value", self.arg.keep_scale))[place]
        self.out.line(f"EACH(i, {self.kept[place] // 2}) {sums}[i] *= {self.out.real(scale)};")
        self.store(part, sums, room)
