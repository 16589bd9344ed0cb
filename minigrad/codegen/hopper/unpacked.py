"""A quantized operand of the dot, which goes from memory to the tensor cores through registers.

Each thread unpacks just the weights that the tensor cores take from it, while they multiply the
ones before. The scheduler has reordered K so that those are a run of the matrix's own.
"""

from __future__ import annotations

from collections.abc import Callable

from minigrad.codegen.cuda import loads
from minigrad.codegen.cuda.halves import weight_pair
from minigrad.codegen.hopper.printer import HopperPrinter
from minigrad.dtype import dtypes
from minigrad.helpers import flatten
from minigrad.ir.index import Expr, variable
from minigrad.ir.node import toposort
from minigrad.ir.ops import Op

_AHEAD = 1024  # elements of K that are asked of the L2 cache before they are loaded


class Unpacked:
    """`value_at` gives a weight by its line and its place along K."""

    def __init__(
        self,
        out: HopperPrinter,
        value_at: Callable[[Expr, Expr], Expr],
        sizes: tuple[int, int],
        span: int,
    ) -> None:
        self.out, self.lines, self.turns = out, sizes[0], sizes[1] // span
        self.ahead = min(_AHEAD // span, self.turns)
        start = variable("turn", self.turns) * span + variable("quad", 4) * 2
        lines = [variable(f"line{number}", self.lines) for number in range(2)]
        self.pairs = [
            [value_at(line, start + k), value_at(line, start + k + 1)]
            for k in range(0, span, 8)
            for line in lines
        ]
        self.values = flatten(self.pairs)
        self.stream = loads.Stream(out, self.values, "turn", room=32)

    def _locate(self, first_line: str) -> None:
        out = self.out
        out.define("quad", "int quad = threadIdx.x % 4;")
        for number in range(2):
            line = f"{first_line} + 16 * warp + (int)threadIdx.x % 32 / 4 + {8 * number}"
            out.define(f"line{number}", f"int line{number} = min({line}, {self.lines - 1});")

    def prefetch_start(self, first_line: str) -> None:
        """Reads nothing, so it may come before the wait for the previous kernel."""
        self._locate(first_line)
        with self.out.block(f"for (int turn = 0; turn < {self.ahead}; turn++)", "turn"):
            loads.prefetch(self.out, self.values)

    def start(self, first_line: str) -> None:
        self._locate(first_line)
        self.stream.start("0", early=False)

    def _prefetch(self) -> None:
        found = (each for each in toposort(self.values) if each.op is Op.LOAD)
        loads.prefetch(self.out, [e for e in found if e.dtype is dtypes.uint32 or e.dtype.is_fp8])

    def advance(self, turn: str) -> None:
        out = self.out
        with out.block(f"if ({turn} + {self.ahead} < {self.turns})"):
            out.define("turn", f"int turn = {turn} + {self.ahead};")
            self._prefetch()
        self.stream.advance(f"{turn} + 1", self.turns if self.turns > 1 else 0)
        out.define("turn", f"int turn = {turn};")
        loads.fetch(out, self.values)

    def unpack(self, registers: str, step: int) -> None:
        """The 16 registers of one of this turn's steps."""
        for place, (low, high) in enumerate(self.pairs[16 * step : 16 * step + 16]):
            self.out.line(f"{registers}[{place}] = {weight_pair(self.out, low, high)};")
