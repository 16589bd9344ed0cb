"""The matrix-vector skeleton on a GPU.

A block's threads divide the vector between them and keep it in registers. The block then takes a
few pairs of rows in turn. All of a turn's loads are issued before any is used. Packed rows are
requested a turn ahead, the first of them even before the previous kernel has finished.

Everything is written out element by element, so that work on the vector alone leaves the loop over
rows, and the shifts that unpack a quantized matrix are constants.
"""

from __future__ import annotations

from typing import NamedTuple

from minigrad.codegen.c_printer import c_type
from minigrad.codegen.cuda_loads import fetch, prefetch
from minigrad.codegen.cuda_printer import CUDAPrinter
from minigrad.codegen.program import Program, Target
from minigrad.codegen.unpacking import cheaper_terms
from minigrad.codegen.work import Result, Scattered, expressions, parameter_names
from minigrad.helpers import ceil_div, flatten, next_power_of_two, round_up
from minigrad.ir.index import TRUE, ZERO, Expr, placeholder, variable
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel
from minigrad.schedule.vectors import paired_rows

Terms = list[list[Expr]]  # what one thread adds up for one row, at each step
_WARP = 32
_PACKED_PAIRS, _PACKED_THREADS = 2, 1056  # in a turn, and for each multiprocessor


class Layout(NamedTuple):
    width: int  # neighbouring columns that a thread takes at each step
    steps: int
    threads: int
    turns: int
    prefetch: bool = False  # whether the cache is asked for each turn's rows a turn ahead
    pairs: int = 1  # of rows, in each turn


def choose_layout(kernel: Kernel, groups: int, columns: int, target: Target) -> Layout:
    densest = max(node.nbytes for node in kernel.inputs) / kernel.size  # bytes for each element
    width = min(next_power_of_two(max(int(16 / max(densest, 0.25)), 1)), 32, columns & -columns)
    packs = columns // width
    steps = max(min(16 // width, packs // _WARP), ceil_div(packs, 768), 1)
    threads = round_up(ceil_div(packs, steps), _WARP)
    if densest <= 1:
        # Packed rows are short, so it takes several to keep memory busy and to repay the vector.
        matrices = len(kernel.stages_of(Op.REDUCE))
        pairs = min(max(_PACKED_PAIRS // (matrices * steps), 1), groups)
        pairs = min(1 << pairs.bit_length() - 1, groups & -groups)
        blocks = max(_PACKED_THREADS // threads, 1) * target.processors
        return Layout(width, steps, threads, ceil_div(groups // pairs, blocks), True, pairs)
    turns = 2 if groups >= 8 * target.processors else 1
    return Layout(width, steps, threads, turns)


class _Vector:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.out, self.lowering = kernel, CUDAPrinter(kernel), kernel.lowering()
        self.columns = kernel.columns or 1
        rows = kernel.size // self.columns
        self.distance = kernel.pair_distance or 1
        self.rows = (variable("band", rows),) if rows % 2 else paired_rows(rows, self.distance)
        self.groups = rows // len(self.rows)
        self.layout = layout = choose_layout(kernel, self.groups, self.columns, target)
        self.bundles = self.groups // layout.pairs
        self.blocks = ceil_div(self.bundles, layout.turns)
        places = [variable(f"place{i}", self.columns // layout.width) for i in range(layout.steps)]
        self.steps = [[at * layout.width + i for i in range(layout.width)] for at in places]

    def terms(self, stage: Result, row: Expr) -> Terms:
        source = stage.stage.sources[0]
        start = row * self.columns
        return [cheaper_terms([self.lowering.at(source, start + c) for c in s]) for s in self.steps]

    def rows_of(self, pair: int) -> list[Expr]:
        """Those of one of a turn's pairs. Its epilogue is left to the thread of that number.

        The pairs are evenly spaced through the matrix, as rows are that share their scales.
        """
        group = variable("bundle", self.bundles) + pair * self.bundles
        first = group // self.distance * (len(self.rows) * self.distance) + group % self.distance
        return [first + place * self.distance for place in range(len(self.rows))]

    def reduce(self, totals: list[Result], terms: list[list[Terms]], turn: str) -> None:
        """Reduces each pair's terms within each warp, and publishes the results for `gather`."""
        out, warps, partials = self.out, self.layout.threads // _WARP, []
        for total, pairs in zip(totals, terms, strict=True):
            op, dtype, kind = total.stage.arg[0], total.stage.dtype, c_type(total.stage.dtype)
            out.line(f"__shared__ {kind} {total.name}_of[2][{len(pairs)}][{warps}];")
            for pair, steps in enumerate(pairs):
                name = f"{total.name}_{pair}"
                partials.append((total._replace(name=name), f"{total.name}_of[{turn} & 1][{pair}]"))
                out.line(f"{kind} {name} = {out.identity(op, dtype)};")
                for step, values in enumerate(steps):
                    texts, part = [out(value) for value in values], f"{name}_{step}"
                    out.line(f"{kind} {part} = {texts[0]};")
                    out.line(*(f"{part} = {out.combined(op, dtype, part, t)};" for t in texts[1:]))
                    out.line(f"if (inside{step}) {name} = {out.combined(op, dtype, name, part)};")
        out.shuffle([partial for partial, _ in partials], _WARP)
        with out.block(f"if (x % {_WARP} == 0)"):
            out.line(*(f"{slots}[x / {_WARP}] = {partial.name};" for partial, slots in partials))
        out.line("__syncthreads();")

    def gather(self, totals: list[Result], turn: str, pair: str) -> None:
        out, warps = self.out, self.layout.threads // _WARP
        for stage, _, name in totals:
            slots = f"{name}_of[{turn} & 1][{pair}]"
            total = out.combined(stage.arg[0], stage.dtype, name, f"{slots}[i]")
            out.define(name, f"{c_type(stage.dtype)} {name} = {slots}[0];")
            out.line(f"for (int i = 1; i < {warps}; i++) {name} = {total};")

    def write(self) -> None:
        kernel, out, lowering, layout = self.kernel, self.out, self.lowering, self.layout
        early: list[tuple[Result, Terms]] = []
        for stage in kernel.prologue:
            if stage.op is Op.REDUCE:
                total = Result(stage, ZERO, out.fresh("total"))
                early.append((total, self.terms(total, ZERO)))
                lowering.computed[stage] = placeholder(total.name, stage.dtype)

        totals, terms, stores, scatters = [], [], [], []
        names = dict(zip(kernel.outputs, parameter_names(kernel), strict=False))
        for stage in kernel.stages:
            for side, row in enumerate(self.rows):
                if stage.op is Op.SCATTER:
                    value, place, inside = lowering.scattered(stage, row)
                    scatters.append(Scattered(stage, value, names[stage], place, inside))
                    continue
                if stage.op is Op.REDUCE:
                    totals.append(Result(stage, ZERO, out.fresh("total")))
                    rows = [self.rows_of(pair)[side] for pair in range(layout.pairs)]
                    terms.append([self.terms(totals[-1], each) for each in rows])
                    value = placeholder(totals[-1].name, stage.dtype)
                else:
                    value = lowering.at(stage, row)
                lowering.computed_at[stage, row] = value
                if stage in names:
                    stores.append(Scattered(stage, value, names[stage], row, TRUE))
        products = flatten(flatten(flatten(terms)))
        epilogue = expressions(stores + scatters)

        out.line("let_next_start();", "int x = threadIdx.x;")
        packs = self.columns // layout.width
        for step in range(layout.steps):
            wanted = f"x + {step * layout.threads}"
            whole = (step + 1) * layout.threads <= packs
            out.line(f"bool inside{step} = {'true' if whole else f'{wanted} < {packs}'};")
            out.define(f"place{step}", f"int place{step} = inside{step} ? {wanted} : {packs - 1};")

        def ask_for(bundle: str) -> None:
            with out.block(f"if (int bundle = {bundle}; bundle < {self.bundles})", "bundle"):
                prefetch(out, products, "bundle")

        if layout.prefetch:
            ask_for("blockIdx.x")
        out.line("wait_for_previous();")
        fetch(out, products + [v for _, steps in early for values in steps for v in values])
        for total, steps in early:
            self.reduce([total], [[steps]], "0")
            self.gather([total], "0", "0")
        loop = f"at = blockIdx.x; at < {self.bundles}; turn++, at += {self.blocks}"
        with out.block(f"#pragma unroll 1\nfor (int turn = 0, {loop})"):
            if layout.prefetch and layout.turns > 1:
                ask_for(f"at + {self.blocks}")
            out.define("bundle", "int bundle = at;")
            out.line(f"int group = bundle + x % {layout.pairs} * {self.bundles};")
            out.define("band", f"int band = group / {self.distance};")
            out.define("offset", f"int offset = group % {self.distance};")
            fetch(out, products + epilogue)
            self.reduce(totals, terms, "turn")
            with out.block(f"if (x < {layout.pairs})"):
                self.gather(totals, "turn", "x")
                for value in epilogue:  # all are computed first, as one may replace an input
                    out(value)
                for _, value, name, row, _ in stores:
                    out.line(f"{name}[{out(row)}] = {out(value)};")
                for scatter in scatters:
                    out.scatter(scatter, "true")


def render_vector(kernel: Kernel, name: str, target: Target, copies: int) -> Program:
    writer = _Vector(kernel, target)
    writer.write()
    return writer.out.program(name, writer.blocks, writer.layout.threads, copies, target)
