"""The matrix-vector skeleton on a GPU.

A block's threads divide the vector between them and keep it in registers. The block then takes a
few pairs of rows in turn. Each turn's rows are loaded during the turn before, and the first's while
the previous kernel finishes. The warps meet after the last turn, and each pair's epilogue then has
a thread.

Everything is written out element by element, so that work on the vector alone leaves the loop over
rows, and the shifts that unpack a quantized matrix are constants.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from minigrad.codegen import edges
from minigrad.codegen.c_printer import c_type
from minigrad.codegen.cuda.loads import Stream, fetch, prefetch
from minigrad.codegen.cuda.printer import CUDAPrinter
from minigrad.codegen.program import Program, Target
from minigrad.codegen.unpacking import cheaper_terms
from minigrad.codegen.work import Result, Scattered, expressions, parameter_names
from minigrad.helpers import ceil_div, flatten, next_power_of_two, round_up
from minigrad.ir.index import TRUE, ZERO, Expr, placeholder, variable
from minigrad.ir.node import Node, toposort
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel
from minigrad.schedule.vectors import paired_rows, row_period

Terms = list[list[Expr]]  # what one thread adds up for one row, at each step
_WARP = 32
_REGISTERS = 65536  # in a multiprocessor
_WORKING_REGISTERS = 16  # about what a thread needs besides its vector and two turns of rows
_MOST_SUMS = 4096  # that a block's warps leave in shared memory


@dataclass(frozen=True)
class Share:
    """A block's share of the rows."""

    pairs: int  # of rows, in each turn
    turns: int | None  # at the most; None is as many as let every block be resident at once


class _Total(NamedTuple):
    stage: Node
    name: str
    pairs: list[Terms]


def _values(totals: list[_Total]) -> list[Expr]:
    return flatten(flatten(flatten(total.pairs for total in totals)))


def _hoisted(totals: list[_Total]) -> int:
    """How many values are computed before the loop over rows, and used in it."""
    inner = [each for each in toposort(_values(totals)) if "bundle" in each.names]
    used = {source for each in inner for source in each.sources}
    return sum(bool(each.names) and "bundle" not in each.names for each in used)


def element_bytes(kernel: Kernel) -> float:
    """For each weight of the matrix, or of the stack that its rows are taken from."""
    taken = [node for node in kernel.body if node.op is Op.TAKE and node.size == kernel.size]
    weights = max((node.sources[0].size for node in taken), default=kernel.size)
    return max(node.nbytes for node in kernel.inputs) / weights


def extents(kernel: Kernel) -> tuple[int, int, int, int]:
    """The groups of rows (pairs, or single ones), the neighbouring columns that a thread takes at
    each step, the threads, and the steps."""
    columns = kernel.columns or 1
    rows, filling = kernel.size // columns, int(16 / max(element_bytes(kernel), 0.25))
    width = min(next_power_of_two(max(filling, 1)), 32, columns & -columns)
    packs = columns // width
    steps = max(min(16 // width, packs // _WARP), ceil_div(packs, 768), 1)
    threads = round_up(ceil_div(packs, steps), _WARP)
    return rows if rows % 2 else rows // 2, width, threads, steps


def configurations(kernel: Kernel, target: Target) -> list[Share]:
    doubled = [Share(2, None)] * (extents(kernel)[0] % 2 == 0)
    return [Share(1, 1), Share(1, 2), Share(1, None), *doubled]


class _Vector:
    def __init__(self, kernel: Kernel, share: Share, target: Target) -> None:
        self.kernel, self.out, self.lowering = kernel, CUDAPrinter(kernel), kernel.lowering()
        self.columns, self.pairs = kernel.columns or 1, share.pairs
        rows = kernel.size // self.columns
        self.distance = kernel.pair_distance or 1
        self.rows = (variable("band", rows),) if rows % 2 else paired_rows(rows, self.distance)
        groups, width, self.threads, _ = extents(kernel)
        self.bundles, self.packs = groups // self.pairs, self.columns // width
        # A block keeps to bundles that share their scales, so that it applies those only once.
        period = math.lcm(self.distance, shared := row_period(kernel))
        self.period = 1 if shared == 1 or share.turns or self.bundles % (2 * period) else period
        self.warps = self.threads // _WARP
        steps = range(ceil_div(self.packs, self.threads))
        places = [variable(f"place{step}", self.packs) for step in steps]
        self.steps = [[at * width + i for i in range(width)] for at in places]
        self.early = self.lower_prologue()
        self.totals, self.stores, self.scatters = self.lower_stages()
        self.sums = next_power_of_two(len(self.totals) * self.pairs)  # in a turn, padded
        hoisted = _hoisted(self.totals)
        room = self.spare_registers(hoisted * ceil_div(self.totals[0].stage.dtype.itemsize, 4))
        self.stream = Stream(self.out, _values(self.totals), "bundle", room, "load_streamed")
        held = hoisted + 2 * self.stream.words
        if share.turns:
            self.turns, self.resident = share.turns if self.spare_registers(held) >= 0 else 1, 0
        else:
            self.turns, self.resident = self.resident_turns(held, target)
        self.blocks = round_up(ceil_div(self.bundles, self.turns), self.period)

    def spare_registers(self, held: int) -> int:
        """How many more a thread can have, with its block alone on a multiprocessor."""
        return min(_REGISTERS // round_up(self.threads, 4 * _WARP), 255) - _WORKING_REGISTERS - held

    def resident_turns(self, held: int, target: Target) -> tuple[int, int]:
        """A block's turns, and `Program.resident`. A thread has `held` registers of data."""
        threads, sums = self.threads, self.sums
        room = _REGISTERS // (threads * min(_WORKING_REGISTERS + held, 256))
        resident = max(min(room, (512 if threads <= 256 else 768) // threads), 1)
        blocks = max(resident * target.processors // self.period, 1) * self.period
        turns = ceil_div(self.bundles, blocks)
        most = max(min(threads // self.pairs, _MOST_SUMS // (sums * self.warps)), 1)
        return ceil_div(turns, ceil_div(turns, most)), resident

    def terms(self, stage: Node, row: Expr) -> Terms:
        source, start = stage.sources[0], row * self.columns
        steps = ([self.lowering.at(source, start + c) for c in step] for step in self.steps)
        return [cheaper_terms(step, "bundle") for step in steps]

    def row_of(self, pair: int, side: int) -> Expr:
        """A turn's pairs are evenly spaced through the matrix, as rows are that share scales."""
        group = variable("bundle", self.bundles // self.period) * self.period
        group += variable("phase", self.period) + pair * self.bundles
        first = group // self.distance * (len(self.rows) * self.distance) + group % self.distance
        return first + side * self.distance

    def lower_prologue(self) -> list[_Total]:
        totals = []
        for stage in self.kernel.prologue:
            if stage.op is Op.REDUCE:
                totals.append(_Total(stage, self.out.fresh("total"), [self.terms(stage, ZERO)]))
                self.lowering.computed[stage] = placeholder(totals[-1].name, stage.dtype)
        return totals

    def lower_stages(self) -> tuple[list[_Total], list[Scattered], list[Scattered]]:
        """The products, the stores and the scatters."""
        kernel, lowering = self.kernel, self.lowering
        totals, stores, scatters = [], [], []
        names = dict(zip(kernel.outputs, parameter_names(kernel), strict=False))
        for stage in kernel.stages:
            for side, row in enumerate(self.rows):
                if stage.op is Op.SCATTER:
                    value, place, inside = lowering.scattered(stage, row)
                    scatters.append(Scattered(stage, value, names[stage], place, inside))
                    continue
                if stage.op is Op.REDUCE:
                    rows = [self.row_of(pair, side) for pair in range(self.pairs)]
                    pairs = [self.terms(stage, each) for each in rows]
                    totals.append(_Total(stage, self.out.fresh("total"), pairs))
                    value = placeholder(totals[-1].name, stage.dtype)
                else:
                    value = lowering.at(stage, row)
                lowering.computed_at[stage, row] = value
                if stage in names:
                    stores.append(Scattered(stage, value, names[stage], row, TRUE))
        return totals, stores, scatters

    def define_places(self) -> None:
        """This thread's columns, and the pair of rows whose epilogue is left to it."""
        out, threads, pairs = self.out, self.threads, self.pairs
        for step in range(len(self.steps)):
            wanted = edges.steps("x", threads) + step * threads
            out.line(f"bool inside{step} = {edges.inside((wanted, self.packs))};")
            out.define(f"place{step}", f"int place{step} = {edges.clamped(wanted, self.packs)};")
        out.line(
            f"int own = blockIdx.x + x / {pairs} * {self.blocks};",
            f"bool finishes = x < {self.turns * pairs} && own < {self.bundles};",
            f"int group = finishes ? own + x % {pairs} * {self.bundles} : 0;",
        )

    def own_part(self, stage: Node, steps: Terms) -> str:
        """Reduces this thread's terms, and names the result."""
        out, name = self.out, self.out.fresh("part")
        op, dtype, kind = stage.arg[0], stage.dtype, c_type(stage.dtype)
        out.line(f"{kind} {name} = {out.identity(op, dtype)};")
        for step, values in enumerate(steps):
            texts, part = [out(value) for value in values], f"{name}_{step}"
            out.line(f"{kind} {part} = {texts[0]};")
            out.line(*(f"{part} = {out.combined(op, dtype, part, t)};" for t in texts[1:]))
            out.line(f"if (inside{step}) {name} = {out.combined(op, dtype, name, part)};")
        return name

    def gather(self, total: _Total, of_warp: str) -> None:
        """`of_warp` is the part of warp `i`."""
        out, (stage, name, _) = self.out, total
        op, kind = stage.arg[0], c_type(stage.dtype)
        out.define(name, f"{kind} {name} = {out.identity(op, stage.dtype)};")
        combined = out.combined(op, stage.dtype, name, of_warp)
        out.line(f"for (int i = 0; i < {self.warps}; i++) {name} = {combined};")

    def reduce_vector(self, total: _Total) -> None:
        out, (stage, name, (steps,)) = self.out, total
        out.shuffle([Result(stage, ZERO, part := self.own_part(stage, steps))], _WARP)
        out.line(
            f"__shared__ {c_type(stage.dtype)} {name}_of[{self.warps}];",
            f"if (x % {_WARP} == 0) {name}_of[x / {_WARP}] = {part};",
            "__syncthreads();",
        )
        self.gather(total, f"{name}_of[i]")

    def take_turns(self, first: str, step: int, bundles: int) -> None:
        """Leaves each warp's part of each product in `sums`."""
        out, totals = self.out, self.totals
        kind = c_type(max((each.stage.dtype for each in totals), key=lambda own: own.itemsize))
        out.line(f"__shared__ {kind} sums[{self.warps}][{self.turns}][{self.sums}];")
        # Two needless exits keep a turn's arithmetic between the next loads and the wait for them.
        # Otherwise the assembler saves registers by doing the one after the other.
        fenced = self.turns > 1 and self.resident > 0
        more = f"at < {bundles}" if self.turns > 1 else "turn < 1"
        loop = f"for (int turn = 0, at = {first}; {more}; turn++, at += {step})"
        with out.block(f"#pragma unroll 1\n{loop}"):
            fence = "if (at < 0) break;" * fenced
            self.stream.advance(f"at + {step}", bundles if self.turns > 1 else 0, fence)
            out.define("bundle", "int bundle = at;")
            fetch(out, _values(totals))
            parts = [self.own_part(each.stage, steps) for each in totals for steps in each.pairs]
            out.line(
                f"{kind} parts[{self.sums}] = {{{', '.join(parts)}}};",
                f"add_over_warp(parts, sums[x / {_WARP}][turn]);",
                *[f"if (turn == {self.turns - 1}) break;"] * fenced,
            )

    def write(self) -> None:
        out, early, totals, stream = self.out, self.early, self.totals, self.stream
        products, epilogue = _values(totals), expressions(self.stores + self.scatters)

        out.line("let_next_start();", "int x = threadIdx.x;")
        self.define_places()
        out.define("phase", f"int phase = blockIdx.x % {self.period};")
        stream.start(first := f"blockIdx.x / {self.period}")
        bundles, step = self.bundles // self.period, self.blocks // self.period
        with out.block("if (blockIdx.x == 0)"):
            prefetch(out, products + _values(early))  # such as a norm's gain
        out.line("wait_for_previous();")
        stream.resume(first)
        out.define("band", f"int band = group / {self.distance};")
        out.define("offset", f"int offset = group % {self.distance};")
        fetch(out, products + _values(early) + epilogue)
        for total in early:
            self.reduce_vector(total)
        self.take_turns(first, step, bundles)
        out.line("__syncthreads();")
        with out.block("if (finishes)"):
            for place, total in enumerate(totals):
                own = f"{place * self.pairs} + x % {self.pairs}"
                self.gather(total, f"sums[i][x / {self.pairs}][{own}]")
            for value in epilogue:  # all are computed first, as one may replace an input
                out(value)
            for _, value, name, row, _ in self.stores:
                out.line(f"{name}[{out(row)}] = {out(value)};")
            for scatter in self.scatters:
                out.scatter(scatter, "true")


def render(kernel: Kernel, share: Share, name: str, target: Target, copies: int) -> Program:
    writer = _Vector(kernel, share, target)
    writer.write()
    return writer.out.program(name, writer.blocks, writer.threads, copies, target, writer.resident)
