"""C for the CPU: the frame around a kernel's body, and what is done at each element."""

from __future__ import annotations

from minigrad.codegen.c_printer import CPrinter, c_type, with_prelude
from minigrad.codegen.program import Program
from minigrad.codegen.work import Scattered, Work, parameter_names
from minigrad.ir.index import Expr
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel


class CPUPrinter(CPrinter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(parameter_names(kernel))
        self.kernel = kernel

    def local_type(self, expr: Expr) -> str:
        # A compiler vectorizes a load only if it can tell that the index does not wrap.
        return "i64" if expr.op in (Op.LINEAR, Op.DIGIT) else super().local_type(expr)

    def finish(self, work: Work, row: Expr, column: Expr) -> None:
        """Stores one element's results. All are computed first, as one may replace an input."""
        for value in work.last_pass():
            self(value)
        for _, value, name in work.stores:
            self.line(f"{name}[{self(work.index)}] = {self(value)};")
        for stage, value, name in work.chunks:
            (op, run), dtype = stage.arg, stage.dtype
            element = f"{name}[{self(row // run * stage.shape[1] + column)}]"
            earlier = f"({self(row % run)} ? {element} : {self.identity(op, dtype)})"
            self.line(f"{element} = {self.combined(op, dtype, earlier, self(value))};")
        self.scatter(work.scatters)

    def scatter(self, scatters: list[Scattered]) -> None:
        for stage, value, name, place, inside in scatters:
            element, new = f"{name}[{self(place)}]", self(value)
            new = self.combined(stage.arg, stage.dtype, element, new) if stage.arg else new
            self.line(f"if ({self(inside)}) {element} = {new};")

    def program(self, name: str, items: int, scratch_bytes: int = 0, helpers: str = "") -> Program:
        nodes = self.kernel.parameters
        pointers = "".join(
            f"    {c_type(node.dtype)} *{each} = arguments[{place}];\n"
            for place, (node, each) in enumerate(zip(nodes, self.parameters, strict=True))
        )
        signature = f"void {name}(void **arguments, long begin, long end, char *scratch)"
        code = f"{helpers}{signature} {{\n{pointers}{self.text()}}}\n"
        source = with_prelude(code, "cpu.h", "common.h", "math.h")
        kinds = tuple(node.dtype for node in nodes)
        return Program(name, "c", source, kinds, (items, 1, 1), scratch_bytes=scratch_bytes)
