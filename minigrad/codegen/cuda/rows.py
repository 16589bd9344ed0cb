"""The rows skeleton on a GPU: elementwise work, reductions along rows, and sums down columns.

A block is a grid of threads, `across` a row and `down` several rows. Each thread takes `steps`
packs of `width` elements from its row. When that covers the row, it stays in registers from one
reduction to the next; otherwise each reduction loops over it again.

Threads past an edge repeat the last row or pack and discard what they compute, so that every load
is in bounds and every thread reaches every barrier.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from minigrad.codegen import edges
from minigrad.codegen.c_printer import c_type
from minigrad.codegen.cuda.printer import CUDAPrinter
from minigrad.codegen.extents import read_variables, unneeded
from minigrad.codegen.program import Program, Target
from minigrad.codegen.work import Result, Work
from minigrad.dtype import dtypes
from minigrad.helpers import ceil_div
from minigrad.ir.index import TRUE, Expr, stride_of, variable
from minigrad.ir.node import toposort
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel

_WARP = 32
MOST_STEPS = 8
_HEAVY_BYTES = range(193, 385)  # of a thread's loads: a good part of 128 registers


@dataclass(frozen=True)
class Block:
    across: int
    down: int
    steps: int = 1  # a reduction takes more, up to MOST_STEPS, if that covers its row


_MAPS = [*(Block(across, 1) for across in (32, 64, 128, 256)), Block(256, 1, 4), Block(8, 32)]
_BLOCKS = [
    Block(threads // down, down)
    for threads in (32, 64, 128, 256)
    for down in (1, 2, 4, 8, 16, 32, 64)
    if down <= threads
]
_REDUCING_BLOCKS = [Block(1, 128), Block(256, 2), Block(512, 1), Block(1024, 1)]


def _transposing_length(kernel: Kernel) -> int | None:
    """The row length of elementwise work that reads a large input down its columns."""
    columns = (kernel.stages[-1].shape or (1,))[-1]
    if columns < _WARP or kernel.size < _WARP * columns or kernel.stages_of(Op.SCATTER):
        return None
    column = variable("column", columns)
    work = Work(kernel, variable("row", kernel.size // columns), column, columns)
    for load in (expr for expr in toposort(work.last_pass()) if expr.op is Op.LOAD):
        if "row" in load.names and abs(stride_of(load.sources[0], column) or 0) >= _WARP:
            return columns
    return None


def extents(kernel: Kernel) -> tuple[int, int, int]:
    """The rows, the packs in each, and their width."""
    columns = kernel.columns or _transposing_length(kernel) or kernel.size
    # The type that moves the most bytes gets the 16-byte accesses.
    moved: Counter[int] = Counter()
    for node in kernel.parameters:
        moved[node.dtype.itemsize] += min(node.size, kernel.size) * node.dtype.itemsize
    width = min(16 // max(moved, key=moved.__getitem__), 8, columns & -columns)
    return kernel.size // columns, columns // width, width


def configurations(kernel: Kernel, target: Target) -> list[Block]:
    if not kernel.stages_of(Op.REDUCE):
        return _BLOCKS if kernel.stages_of(Op.CHUNK) else _MAPS
    if not kernel.stages_of(Op.CHUNK):
        return _BLOCKS + _REDUCING_BLOCKS
    packs = extents(kernel)[1]  # column sums need the row in registers, and so many of those
    return [
        block for block in _BLOCKS + _REDUCING_BLOCKS[:-1] if block.across * MOST_STEPS >= packs
    ]


class _Rows:
    def __init__(self, kernel: Kernel, block: Block) -> None:
        self.rows, self.packs, width = extents(kernel)
        self.columns, self.across, self.down = self.packs * width, block.across, block.down
        covering = min(ceil_div(self.packs, block.across), MOST_STEPS)
        self.steps = covering if kernel.stages_of(Op.REDUCE) else block.steps
        self.out, self.row = CUDAPrinter(kernel, width), variable("row", self.rows)
        places = [variable(f"place{step}", self.packs) for step in range(self.steps)]
        self.works = [
            Work(kernel, self.row, place * width + self.out.lane, self.columns) for place in places
        ]
        self.work, self.span = self.works[0], self.across * self.steps
        self.loops = bool(self.work.reductions) and self.span < self.packs
        self.tiles = 1 if self.work.reductions else ceil_div(self.packs, self.span)
        self.run = self.work.chunks[0].stage.arg[1] if self.work.chunks else self.down
        self.integer = "i32" if kernel.size < 1 << 30 else "i64"
        self.blocks = ceil_div(self.rows, self.run) * self.tiles
        # With so much in registers, two blocks must still fit, or memory idles while one computes.
        sizes = (node.dtype.itemsize for node in kernel.inputs if node.size >= kernel.size)
        heavy = sum(sizes) * width * self.steps in _HEAVY_BYTES and block == Block(256, 1)
        if heavy and not (self.loops or self.work.chunks):
            self.out.few_warps, self.out.together = True, 2

    def define_places(self) -> None:
        first = edges.steps("left", self.packs, self.span) + edges.steps("x", self.across)
        for step in range(self.steps):
            wanted, name = first + step * self.across, f"place{step}"
            self.out.line(f"bool inside{step} = {edges.inside((wanted, self.packs))};")
            self.out.define(name, f"{self.integer} {name} = {edges.clamped(wanted, self.packs)};")

    @contextlib.contextmanager
    def pass_over_row(self) -> Iterator[None]:
        if not self.loops:
            yield
            return
        loop = f"for ({self.integer} left = 0; left < {self.packs}; left += {self.span})"
        with self.out.block(loop):
            self.define_places()
            yield

    def prefetch(self, values: list[Expr]) -> None:
        """Asks for the next turn's rows now, so that they arrive while this turn's are reduced."""
        out, down = self.out, self.down
        with out.block(f"if ((turn + 1) * {down} < {self.run} && row + {down} < {self.rows})"):
            for load in (expr for expr in toposort(values) if expr.op is Op.LOAD):
                start = out.pack_start(load.sources[0], load.sources[1], load.dtype)
                stride = stride_of(start, self.row) if start and load.sources[1] is TRUE else 0
                if start and stride and start.names <= out.scopes[-1].names:
                    ahead = out(start + stride * down)
                    out.line(f"prefetch({out.parameters[load.arg]} + {ahead});")

    def reduce(self, phase: list[int]) -> None:
        out, totals = self.out, [self.work.reductions[place] for place in phase]
        for stage, _, name in totals:
            out.line(f"{c_type(stage.dtype)} {name} = {out.identity(stage.arg[0], stage.dtype)};")
        with self.pass_over_row():
            self.out.fetch_packs(
                [work.reductions[place].value for work in self.works for place in phase]
            )
            for step, work in enumerate(self.works):
                with out.lanes():
                    for stage, value, name in (work.reductions[place] for place in phase):
                        total = out.combined(stage.arg[0], stage.dtype, name, out(value))
                        out.line(f"if (inside{step}) {name} = {total};")
        self.share(totals)
        out.scopes[-1].names.update(total.name for total in totals)

    def share(self, totals: list[Result]) -> None:
        """Leaves every thread of a row with the reduction over all of them."""
        out, warps = self.out, self.across // _WARP
        out.shuffle(totals, min(self.across, _WARP))
        if warps <= 1:
            return
        # A turn may start while slower warps still read the last, so turns alternate buffers.
        slots = "[turn & 1][y]"
        for stage, _, name in totals:
            out.line(f"__shared__ {c_type(stage.dtype)} {name}_of[2][{self.down}][{warps}];")
            out.line(f"if (x % {_WARP} == 0) {name}_of{slots}[x / {_WARP}] = {name};")
        out.line("__syncthreads();")
        out.line(*(f"{name} = {name}_of{slots}[x % {warps}];" for _, _, name in totals))
        out.shuffle(totals, warps)

    def finish(self, step: int, work: Work) -> None:
        out, condition = self.out, f"live && inside{step}"
        packed = [(store, work.index - out.lane, TRUE) for store in work.stores]
        single = []
        for scatter in work.scatters:
            start = out.pack_start(scatter.place, scatter.inside, scatter.stage.dtype)
            adds = scatter.stage.arg is Op.ADD and scatter.stage.dtype is dtypes.float32
            if start is None or (scatter.stage.arg and not (adds and out.width >= 4)):
                single.append(scatter)
            else:
                packed.append((Result(*scatter[:3]), start, scatter.inside))
        out.line(*(f"{out.pack(each.stage.dtype)} {each.name}_{step};" for each, _, _ in packed))
        with out.lanes():
            for (_, value, name), _, _ in packed:
                out.line(f"{name}_{step}.at[lane] = {out(value)};")
            for stage, value, name in work.chunks:
                element = f"{name}_sum[{step}].at[lane]"
                total = out.combined(stage.arg[0], stage.dtype, element, out(value))
                out.line(f"if (live) {element} = {total};")
            for scatter in single:
                out.scatter(scatter, condition)
        for (stage, _, name), start, inside in packed:
            target = f"*({out.pack(stage.dtype)} *)({name} + {out(start)})"
            also = "" if inside is TRUE else f" && {out(inside)}"
            write = f"{target} = {name}_{step}"
            if stage.op is Op.SCATTER and stage.arg:
                write = f"add_atomically({name} + {out(start)}, {name}_{step})"
            out.line(f"if ({condition}{also}) {write};")

    def one_row(self) -> None:
        out, turn = self.out, edges.steps("turn", ceil_div(self.run, self.down))
        offset = turn * self.down + edges.steps("y", self.down)
        row = edges.steps("first_row", self.rows, self.run) + offset
        out.line(f"bool live = {edges.inside((offset, self.run), (row, self.rows))};")
        out.define("row", f"{self.integer} row = live ? {edges.text(row)} : {self.rows - 1};")
        everything = [each.value for work in self.works for each in work.reductions]
        everything += [value for work in self.works for value in work.last_pass()]
        self.out.fetch_packs(everything)
        if self.work.reductions and self.run > self.down:
            self.prefetch(everything)
        for phase in self.work.phases():
            self.reduce(phase)
        if self.work.last_pass():
            with self.pass_over_row():
                self.out.fetch_packs([value for work in self.works for value in work.last_pass()])
                for step, work in enumerate(self.works):
                    self.finish(step, work)
        for value in self.work.per_row():
            out(value)
        if self.work.per_row() and out.kernel.aliases:
            out.line("__syncthreads();")  # the row's other threads may yet read the old value
        for _, value, name in self.work.row_stores:
            out.line(f"if (live && x == 0) {name}[{out(self.row)}] = {out(value)};")
        for scatter in self.work.row_scatters:
            out.scatter(scatter, "live && x == 0")

    def store_chunks(self) -> None:
        """Combines the threads that went down the rows, halving their number each time."""
        out, width, across, down = self.out, self.out.width, self.across, self.down
        size = max(each.stage.dtype.itemsize for each in self.work.chunks) * width
        out.line(f"__shared__ Pack<u64, {ceil_div(size, 16) * 2}> exchange[{across * down}];")
        for stage, _, name in self.work.chunks:
            pack = out.pack(stage.dtype)
            for step in range(self.steps):
                own, slot = f"{name}_sum[{step}]", f"*({pack} *)(exchange + threadIdx.x"
                with out.block(f"for (int half = {down // 2}; half; half /= 2)"):
                    out.line(f"if (y >= half && y < 2 * half) {slot}) = {own};", "__syncthreads();")
                    with out.block("if (y < half)"):
                        out.line(f"{pack} other = {slot} + half * {across});")
                        with out.lanes():
                            pair = (f"{own}.at[lane]", "other.at[lane]")
                            total = out.combined(stage.arg[0], stage.dtype, *pair)
                            out.line(f"{pair[0]} = {total};")
                place = f"(first_row / {self.run}) * {self.columns} + place{step} * {width}"
                out.line(f"if (y == 0 && inside{step}) *({pack} *)({name} + {place}) = {own};")
                out.line("__syncthreads();")

    def write(self) -> None:
        out, integer = self.out, self.integer
        read_variables(out, out.kernel)
        out.line("let_next_start();", "wait_for_previous();")
        out.line(f"int x = threadIdx.x % {self.across}, y = threadIdx.x / {self.across};")
        # Backwards: what a dot wrote last is still in the L2 cache, and the next starts at the top.
        # But blocks past a run-time length should not hold up those that have work.
        block = "blockIdx.x" if out.kernel.live else f"({self.blocks - 1}u - blockIdx.x)"
        out.line(f"{integer} first_row = ({integer})({block} / {self.tiles}) * {self.run};")
        if self.tiles > 1:
            out.line(f"{integer} left = ({integer})({block} % {self.tiles}) * {self.span};")
        turns: int | str = ceil_div(self.run, self.down)
        first = f"first_row * {self.columns}" + f" + left * {out.width}" * (self.tiles > 1)
        in_one_row = self.rows == 1 and self.tiles > 1
        span = self.span * out.width if in_one_row else self.run * self.columns
        if skipped := unneeded(out, out.kernel, first, span):
            if self.work.chunks:
                turns = f"({skipped} ? 0 : {turns})"
            else:
                out.line(f"if ({skipped}) return;")
        if not self.loops:
            self.define_places()
        for stage, _, name in self.work.chunks:
            start = out.identity(stage.arg[0], stage.dtype)
            out.line(f"{out.pack(stage.dtype)} {name}_sum[{self.steps}];")
            with out.lanes():
                out.line(*(f"{name}_sum[{i}].at[lane] = {start};" for i in range(self.steps)))
        unroll = 1 if self.work.reductions else 4
        with out.block(f"#pragma unroll {unroll}\nfor (int turn = 0; turn < {turns}; turn++)"):
            self.one_row()
        if self.work.chunks:
            self.store_chunks()


def render(kernel: Kernel, block: Block, name: str, target: Target, copies: int) -> Program:
    rows = _Rows(kernel, block)
    rows.write()
    return rows.out.program(name, rows.blocks, block.across * block.down, copies, target)
