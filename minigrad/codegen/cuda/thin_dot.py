"""A few rows times a large matrix, on a GPU's tensor cores.

The work is to stream the matrix, so it goes from memory to the tensor cores through registers
alone. A thread takes 32 weights from each of its rows, and unpacks them if need be: the order in
which a product's terms are added is free, so long as both operands agree. A block's warps divide
K between them.
"""

from __future__ import annotations

from dataclasses import dataclass

from minigrad.codegen import edges
from minigrad.codegen.cuda.halves import pair, weight_pair
from minigrad.codegen.cuda.loads import Stream, fetch
from minigrad.codegen.cuda.printer import CUDAPrinter
from minigrad.codegen.extents import live_batches
from minigrad.codegen.program import Program, Target
from minigrad.codegen.work import Work
from minigrad.dtype import dtypes
from minigrad.helpers import ceil_div, flatten
from minigrad.ir.index import Expr, placeholder, variable
from minigrad.ir.ops import Op
from minigrad.ir.packed import RUN
from minigrad.ir.scalar import convert
from minigrad.schedule.dots import are_direct
from minigrad.schedule.kernel import Kernel
from minigrad.schedule.packed import dot_of
from minigrad.schedule.tiles import can_be_thin

_PACKED_WIDTH, _PLAIN_WIDTH = 32, 16  # the rows of the matrix that a block takes
_PIECE = 8  # of a plain matrix, a row's four threads take so many weights in turn
_Runs = list[list[Expr]]  # one from each of a thread's rows


@dataclass(frozen=True)
class Strip:
    rows: int  # of the other operand, that a block takes


def configurations(kernel: Kernel, target: Target) -> list[Strip]:
    dot = kernel.stages_of(Op.MATMUL)[0]
    valid = can_be_thin(dot_of(dot)._replace(direct=are_direct(dot.sources)))
    return [Strip(rows) for rows in (8, 16, 24, 32) if valid]


def _unpacking_warps(rows: int, blocks: int) -> int:
    """The most for each of a multiprocessor's `blocks`. They should all fit in its registers, as
    one that waits for room pays the latency of memory again."""
    fitting = (24 if rows == 8 else 16) // blocks
    return min(fitting if fitting >= 4 else 8, 16 if rows <= 16 else 8)  # 48 KiB hold their sums


def _multiply(out: CUDAPrinter, weights: _Runs, inputs: _Runs, brain: bool) -> None:
    fetch(out, flatten(weights + inputs))
    call = f"multiply_add<{str(brain).lower()}>"
    for k in range(0, RUN, 4):
        for i in range(len(weights) // 2):
            rows = weights[2 * i : 2 * i + 2]
            parts = [weight_pair(out, *row[at : at + 2]) for at in (k, k + 2) for row in rows]
            names = [out.fresh("a") for _ in parts]
            out.line(*(f"u32 {own} = {part};" for own, part in zip(names, parts, strict=True)))
            for j, row in enumerate(inputs):
                others = [f"inside ? {pair(out, *row[at : at + 2])} : 0" for at in (k, k + 2)]
                out.line(f"{call}(sums[{i}][{j}], {', '.join(names + others)});")


def render(kernel: Kernel, strip: Strip, name: str, target: Target, copies: int) -> Program:
    (dot,) = kernel.stages_of(Op.MATMUL)
    (batches, rows, columns), depth = dot.shape, dot.sources[0].shape[2]
    tall, packed = strip.rows, dot_of(dot).packed
    wide, piece = (_PACKED_WIDTH, RUN) if packed else (_PLAIN_WIDTH, _PIECE)
    down, across, runs = ceil_div(rows, tall), ceil_div(columns, wide), depth // RUN
    blocks = batches * down * across
    # Many warps, which each hold one turn's weights, keep more loads in flight than few with two.
    lean, most = not packed and tall == 8, 16 if tall == 8 else 8
    if packed:
        most = _unpacking_warps(tall, ceil_div(blocks * copies, target.processors))
    warps = ceil_div(runs, 4 * ceil_div(runs, 4 * most))
    out, lowering = CUDAPrinter(kernel), kernel.lowering()
    batch, run = variable("batch", batches), variable("run", runs)
    lowest = run * RUN if piece == RUN else run // 4 * (4 * RUN) + run % 4 * piece
    places = [lowest + i // piece * 4 * piece + i % piece for i in range(RUN)]

    out.line(
        "let_next_start();",
        "int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;",
    )
    out.define("batch", f"int batch = blockIdx.x / {down * across};")
    out.line(
        f"int top = blockIdx.x % {down} * {tall}, left = blockIdx.x / {down} % {across} * {wide};"
    )

    def runs_of(side: int, stem: str, start: str, count: int) -> _Runs:
        """A run from each of this thread's rows. Past an edge the last row is repeated."""
        limit, found = dot.shape[1 + side], []
        for place in range(count // 8):
            wanted = edges.steps(start, limit, count) + 8 * place + edges.steps("g", 8)
            own = f"{stem}{place}"
            out.define(own, f"int {own} = {edges.clamped(wanted, limit)};")
            at = (batch, variable(own, limit))
            found.append([lowering.value(dot.sources[side], (*at, k)) for k in places])
        return found

    inputs, weights = runs_of(0, "row", "top", tall), runs_of(1, "column", "left", wide)
    stream = Stream(out, flatten(weights), "run", reader="load_once")
    first = edges.clamped(edges.steps("warp", warps) * 4 + edges.steps("t", 4), runs)
    stream.start(first)
    out.line("wait_for_previous();", f"f32 sums[{wide // 16}][{tall // 8}][4] = {{}};")
    if needed := live_batches(kernel):
        out.line(f"if (batch >= {out(needed)}) return;")
    stream.resume(first)
    loop = f"for (int first = 4 * warp; first < {runs}; first += {4 * warps})"
    with out.block(f"#pragma unroll 1\n{loop}"):
        following, limit = f"first + {4 * warps} + t", runs if runs > 4 * warps else 0
        with out.block(""):
            stream.advance(following, 0 if lean else limit)
            wanted = edges.steps("first", runs, 4) + edges.steps("t", 4)
            out.line(f"bool inside = {edges.inside((wanted, runs))};")
            out.define("run", f"int run = {edges.clamped(wanted, runs)};")
            _multiply(out, weights, inputs, dot.sources[0].dtype is dtypes.bfloat16)
        stream.request(following, limit if lean else 0)

    out.line(f"__shared__ f32 parts[{warps}][{tall}][{wide + 4}];")  # padded, to spread the banks
    with out.block(f"#pragma unroll\nfor (int i = 0; i < {wide * tall // 32}; i++)"):
        out.line(f"int a = i / {tall // 2}, b = i / 4 % {tall // 8};")
        out.line(
            "parts[warp][8 * b + 2 * t + i % 2][16 * a + g + i / 2 % 2 * 8] = sums[a][b][i % 4];"
        )
    out.line("__syncthreads();")
    with out.block(f"for (int i = threadIdx.x; i < {tall * wide}; i += {32 * warps})"):
        out.line(f"if (top + i / {wide} >= {rows} || left + i % {wide} >= {columns}) continue;")
        out.define("row", f"int row = top + i / {wide};")
        out.define("column", f"int column = left + i % {wide};")
        out.define("product", "f32 product = 0;")
        out.line(f"for (int w = 0; w < {warps}; w++) product += parts[w][i / {wide}][i % {wide}];")
        product = convert(placeholder("product", dtypes.float32), dot.dtype)
        work = Work(
            kernel,
            batch * rows + variable("row", rows),
            variable("column", columns),
            columns,
            product,
        )
        values = [out(store.value) for store in work.stores]
        for store, value in zip(work.stores, values, strict=True):
            out.line(f"{store.name}[{out(work.index)}] = {value};")
    resident = 2 if lean else int(blocks * copies <= target.processors)
    return out.program(name, blocks, 32 * warps, copies, target, resident)
