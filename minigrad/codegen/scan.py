"""The scan skeleton: one thread walks each line. The scheduler keeps a GPU's lines short."""

from __future__ import annotations

from minigrad.codegen.c_printer import CPrinter, c_type
from minigrad.codegen.cpu.printer import CPUPrinter
from minigrad.codegen.cuda.printer import CUDAPrinter
from minigrad.codegen.program import Program, Target
from minigrad.dtype import dtypes
from minigrad.helpers import ceil_div
from minigrad.ir.index import flatten, unflatten, variable
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel

_THREADS = 64


def _walk(out: CPrinter, kernel: Kernel, lines: int) -> None:
    (scan,) = kernel.stages
    op, length = scan.arg[0], scan.shape[1]
    outer, inner = unflatten(variable("line", lines), scan.shape[::2])
    place = (outer, variable("step", length), inner)
    # A long running sum would drift in float32.
    dtype = dtypes.float64 if scan.dtype.is_float and op is Op.ADD else scan.dtype
    out.line(f"{c_type(dtype)} total = {out.identity(op, dtype)};")
    with out.block(f"for (i64 step = 0; step < {length}; step++)", "step"):
        value = out(kernel.lowering().value(scan.sources[0], place))
        out.line(f"total = {out.combined(op, dtype, 'total', value)};")
        out.line(f"out0[{out(flatten(place, scan.shape))}] = total;")


def configurations(kernel: Kernel, target: Target) -> list[None]:
    return [None]


def render(kernel: Kernel, _: None, name: str, target: Target, copies: int) -> Program:
    lines = kernel.size // kernel.stages[0].shape[1]
    if target.kind == "cpu":
        cpu = CPUPrinter(kernel)
        with cpu.block("for (i64 line = begin; line < end; line++)", "line"):
            _walk(cpu, kernel, lines)
        return cpu.program(name, lines)
    cuda = CUDAPrinter(kernel)
    cuda.line("wait_for_previous();", f"i64 line = (i64)blockIdx.x * {_THREADS} + threadIdx.x;")
    with cuda.block(f"if (line < {lines})", "line"):
        _walk(cuda, kernel, lines)
    return cuda.program(name, ceil_div(lines, _THREADS), _THREADS, copies, target)
