"""The scan skeleton: a thread, or on a GPU some lanes of a warp, walk each run of a line."""

from __future__ import annotations

from dataclasses import dataclass

from minigrad.codegen import edges
from minigrad.codegen.c_printer import c_type
from minigrad.codegen.cpu.printer import CPUPrinter
from minigrad.codegen.cuda.printer import CUDAPrinter
from minigrad.codegen.program import Program, Target
from minigrad.helpers import ceil_div
from minigrad.ir.index import Expr, flatten, placeholder, unflatten, variable
from minigrad.ir.node import Node, toposort
from minigrad.ir.ops import Op
from minigrad.ir.scalar import convert
from minigrad.schedule.kernel import Kernel
from minigrad.schedule.lines import running_type

_THREADS = 64
_IN_FLIGHT = 16  # elements that a thread loads before it uses any


@dataclass(frozen=True)
class Team:
    lanes: int  # that share a run


def configurations(kernel: Kernel, target: Target) -> list[Team]:
    return [Team(lanes) for lanes in ((1, 4, 32) if target.kind == "cuda" else (1,))]


def pack_width(scan: Node) -> int:
    _, length, inner = scan.shape
    return min(max(16 // scan.dtype.itemsize, 1), 8, length & -length) if inner == 1 else 1


def _on_cpu(kernel: Kernel, name: str) -> Program:
    (scan,), out = kernel.stages, CPUPrinter(kernel)
    op, length, dtype = scan.arg[0], scan.shape[1], running_type(scan)
    outer, inner = unflatten(variable("line", scan.size // length), scan.shape[::2])
    place = (outer, variable("step", length), inner)
    with out.block("for (i64 line = begin; line < end; line++)", "line"):
        out.line(f"{c_type(dtype)} total = {out.identity(op, dtype)};")
        with out.block(f"for (i64 step = 0; step < {length}; step++)", "step"):
            value = out(kernel.lowering().value(scan.sources[0], place))
            out.define("total", f"total = {out.combined(op, dtype, 'total', value)};")
            result = out(convert(placeholder("total", dtype), scan.dtype))
            out.line(f"out0[{out(flatten(place, scan.shape))}] = {result};")
    return out.program(name, scan.size // length)


class _OnGPU:
    """Each lane scans a pack, then the team scans the packs' totals.

    Lanes past an edge repeat the last line or pack and store nothing, so all reach each shuffle.
    """

    def __init__(self, kernel: Kernel, team: Team) -> None:
        (self.scan,), self.lanes = kernel.stages, team.lanes
        self.op, self.dtype = self.scan.arg[0], running_type(self.scan)
        self.out, self.lowering = CUDAPrinter(kernel, pack_width(self.scan)), kernel.lowering()
        outer, length, inner = self.scan.shape
        self.packs, self.run = length // self.out.width, self.scan.arg[2] // self.out.width
        runs = ceil_div(self.packs, self.run)
        self.teams = outer * runs * inner
        self.outer, self.number, self.inner = unflatten(
            variable("team", self.teams), (outer, runs, inner)
        )
        self.steps = min(max(_IN_FLIGHT // self.out.width, 4), ceil_div(self.run, self.lanes))

    def combined(self, left: str, right: str) -> str:
        return self.out.combined(self.op, self.dtype, left, right)

    def shuffled(self, kind: str, value: str, lane: object) -> str:
        word = value if self.dtype.itemsize >= 4 else f"(int){value}"
        return f"{kind}(~0u, {word}, {lane}, {self.lanes})"

    def place(self, step: int) -> tuple[Expr, Expr, Expr]:
        along = variable(f"place{step}", self.packs) * self.out.width + self.out.lane
        return self.outer, along, self.inner

    def start(self) -> None:
        out, own, carries = self.out, c_type(self.dtype), self.scan.sources[1:]
        out.line(f"{own} total = {out.identity(self.op, self.dtype)};")
        if carries:
            carry = carries[0].pad_axis(1, 1, 0)
            value = out(self.lowering.value(carry, (self.outer, self.number, self.inner)))
            out.line(f"if ({out(self.number)}) total = {value};")

    def share(self) -> None:
        """From `own`, each lane's total, to `before`, that of all before it in the line."""
        out, kind = self.out, c_type(self.dtype)
        out.line(f"{kind} before = total;")
        if self.lanes > 1:
            with out.block(f"#pragma unroll\nfor (int gap = 1; gap < {self.lanes}; gap *= 2)"):
                out.line(f"{kind} other = {self.shuffled('__shfl_up_sync', 'own', 'gap')};")
                out.line(f"if (x >= gap) own = {self.combined('other', 'own')};")
            out.line(f"{kind} other = {self.shuffled('__shfl_up_sync', 'own', 1)};")
            out.line(f"if (x) before = {self.combined('total', 'other')};")
            out.line(f"own = {self.shuffled('__shfl_sync', 'own', self.lanes - 1)};")
        out.line(f"total = {self.combined('total', 'own')};")

    def one_pack(self, step: int, value: Expr) -> None:
        out, kind, pack = self.out, c_type(self.dtype), self.out.pack(self.scan.dtype)
        out.line(f"{kind} own = {out.identity(self.op, self.dtype)}, partial[{out.width}];")
        with out.lanes():
            term = out(value) if out.width > 1 else f"term{step}"
            out.line(f"partial[lane] = own = {self.combined('own', term)};")
        self.share()
        out.line(f"{pack} results;")
        with out.lanes():
            out.define("result", f"{kind} result = {self.combined('before', 'partial[lane]')};")
            stored = convert(placeholder("result", self.dtype), self.scan.dtype)
            out.line(f"results.at[lane] = {out(stored)};")
        start = out(flatten(self.place(step), self.scan.shape) - out.lane)
        out.line(f"if (live && inside{step}) *({pack} *)(out0 + {start}) = results;")

    def turn(self) -> None:
        out, span = self.out, self.lanes * self.steps
        values = []
        for step in range(self.steps):
            offset = edges.steps("left", self.run, span) + edges.steps("x", self.lanes)
            offset += step * self.lanes
            wanted, name = edges.steps("first", self.packs, self.run) + offset, f"place{step}"
            inside = edges.inside((offset, self.run), (wanted, self.packs))
            out.line(f"bool inside{step} = {inside};")
            out.define(name, f"{self.integer} {name} = {edges.clamped(wanted, self.packs)};")
            values.append(self.lowering.value(self.scan.sources[0], self.place(step)))
        for step, value in enumerate(values):  # all loads go before the first store
            if out.width == 1:
                out.line(f"{c_type(self.dtype)} term{step} = {out(value)};")
            for load in (expr for expr in toposort([value]) if expr.op is Op.LOAD):
                if packed := out.load_start(load):
                    out.fetch_pack(load, *packed)
        for step, value in enumerate(values):
            with out.block(""):
                self.one_pack(step, value)

    @property
    def integer(self) -> str:
        return "i32" if self.scan.size < 1 << 30 else "i64"

    def write(self, name: str, target: Target, copies: int) -> Program:
        out, integer, teams = self.out, self.integer, _THREADS // self.lanes
        wanted = edges.steps("first_team", self.teams, teams) + edges.steps("y", teams)
        out.line("let_next_start();", "wait_for_previous();")
        out.line(f"int x = threadIdx.x % {self.lanes}, y = threadIdx.x / {self.lanes};")
        out.line(f"{integer} first_team = ({integer})blockIdx.x * {teams};")
        out.line(f"bool live = {edges.inside((wanted, self.teams))};")
        out.define("team", f"{integer} team = {edges.clamped(wanted, self.teams)};")
        out.line(f"{integer} first = {out(self.number * self.run)};")
        self.start()
        span = self.lanes * self.steps
        loop = f"for ({integer} left = 0; left < {self.run}; left += {span})"
        with out.block(f"#pragma unroll 1\n{loop}"):
            self.turn()
        return out.program(name, ceil_div(self.teams, teams), _THREADS, copies, target)


def render(kernel: Kernel, team: Team, name: str, target: Target, copies: int) -> Program:
    if target.kind == "cpu":
        return _on_cpu(kernel, name)
    return _OnGPU(kernel, team).write(name, target, copies)
