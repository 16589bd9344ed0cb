"""The dot skeleton on the CPU.

A work item is a tile of the result. Both operands are packed through their holes, a slab of K at a
time, so the innermost loop reads plain floats whatever the views and dtypes were.
"""

from __future__ import annotations

from minigrad.codegen.c_printer import c_type
from minigrad.codegen.cpu_printer import CPUPrinter
from minigrad.codegen.program import Program, Target
from minigrad.codegen.work import Work
from minigrad.helpers import ceil_div, round_up
from minigrad.ir.index import placeholder, variable
from minigrad.ir.node import accumulator
from minigrad.ir.ops import Op
from minigrad.ir.scalar import convert
from minigrad.schedule.forms import CHUNK_ROWS
from minigrad.schedule.kernel import Kernel

_TILE = 256

_MULTIPLY = """typedef {T} Vector __attribute__((vector_size({vector_bytes})));
static void multiply(const {T} *a, const Vector *b, {T} *c, i64 depth, int first) {{
    Vector sums[{height}][2] = {{0}};
    for (i64 k = 0; k < depth; k++)
#pragma GCC unroll {height}
        for (int i = 0; i < {height}; i++) {{
            sums[i][0] += a[i * {slab} + k] * b[2 * k];
            sums[i][1] += a[i * {slab} + k] * b[2 * k + 1];
        }}
#pragma GCC unroll {height}
    for (int i = 0; i < {height}; i++) {{
        Vector *row = (Vector *)(c + i * {wide});
        row[0] = first ? sums[i][0] : row[0] + sums[i][0];
        row[1] = first ? sums[i][1] : row[1] + sums[i][1];
    }}
}}
"""


def render_dot(kernel: Kernel, name: str, target: Target, copies: int) -> Program:
    (dot,) = kernel.stages_of(Op.MATMUL)
    (batches, rows, columns), depth = dot.shape, dot.sources[0].shape[2]
    dtype = accumulator(dot.sources[0].dtype)
    kind, panel = c_type(dtype), 2 * target.vector_bytes // dtype.itemsize
    height = 8 if target.vector_bytes == 64 else 4
    tall = round_up(ceil_div(rows, ceil_div(rows, _TILE)), CHUNK_ROWS)
    wide = round_up(ceil_div(columns, ceil_div(columns, _TILE)), panel)
    slab, across, down = min(depth, _TILE), ceil_div(columns, wide), ceil_div(rows, tall)
    batch, row, column, k = map(variable, ("batch", "row", "column", "k"), (*dot.shape, depth))
    lowering, out = kernel.lowering(), CPUPrinter(kernel)
    left = convert(lowering.value(dot.sources[0], (batch, row, k)), dtype)
    right = convert(lowering.value(dot.sources[1], (batch, column, k)), dtype)
    product = convert(placeholder("product", dtype), dot.dtype)

    out.line(f"{kind} *b = ({kind} *)scratch, *c = b + {wide * slab}, *a = c + {tall * wide};")
    with out.block("for (i64 item = begin; item < end; item++)"):
        out.define("batch", f"i64 batch = item / {across * down};")
        out.line(
            f"i64 top = item / {across} % {down} * {tall}, left = item % {across} * {wide};",
            f"i64 tall = {rows} - top < {tall} ? {rows} - top : {tall};",
            f"i64 wide = {columns} - left < {wide} ? {columns} - left : {wide};",
        )
        with out.block(f"for (i64 start = 0; start < {depth}; start += {slab})"):
            out.line(f"i64 deep = {depth} - start < {slab} ? {depth} - start : {slab};")
            # Past an edge the last row or column is repeated, and its products are not used.
            with out.block(f"for (i64 j = 0; j < (wide + {panel - 1}) / {panel} * {panel}; j++)"):
                out.define("column", "i64 column = left + (j < wide ? j : wide - 1);")
                with out.block("for (i64 k = start; k < start + deep; k++)", "k"):
                    place = f"j / {panel} * {panel * slab} + (k - start) * {panel} + j % {panel}"
                    out.line(f"b[{place}] = {out(right)};")
            with out.block(f"for (i64 i = 0; i < tall; i += {height})"):
                with out.block(f"for (i64 r = 0; r < {height}; r++)"):
                    out.define("row", "i64 row = top + (i + r < tall ? i + r : tall - 1);")
                    with out.block(
                        "#pragma omp simd\nfor (i64 k = start; k < start + deep; k++)", "k"
                    ):
                        out.line(f"a[r * {slab} + k - start] = {out(left)};")
                with out.block(f"for (i64 j = 0; j < wide; j += {panel})"):
                    out.line(
                        f"multiply(a, (Vector *)(b + j * {slab}), c + i * {wide} + j, deep, !start);"
                    )
        with out.block("for (i64 row = top; row < top + tall; row++)", "row"):
            loop = "#pragma omp simd\nfor (i64 column = left; column < left + wide; column++)"
            with out.block(loop, "column"):
                out.define("product", f"{kind} product = c[(row - top) * {wide} + column - left];")
                out.finish(Work(kernel, batch * rows + row, column, columns, product), row, column)
    helpers = _MULTIPLY.format(
        T=kind, vector_bytes=target.vector_bytes, height=height, slab=slab, wide=wide
    )
    scratch = (wide * slab + tall * wide + height * slab) * dtype.itemsize
    return out.program(name, batches * across * down, scratch, helpers)
