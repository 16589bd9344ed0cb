"""C for the CPU: the frame around a kernel's body, and what is done at each element."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from minigrad.codegen import edges
from minigrad.codegen.c_printer import CPrinter, c_type, with_prelude
from minigrad.codegen.program import ALIGNMENT, Program, Target
from minigrad.codegen.work import Result, Scattered, Work, parameter_names
from minigrad.dtype import DType, dtypes
from minigrad.helpers import round_up
from minigrad.ir.index import Expr
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel

SIMD = "#pragma omp simd\n"
_MOST_TOTALS = 64  # separate running totals, which vectorize without reordering any one sum


class CPUPrinter(CPrinter):
    def __init__(self, kernel: Kernel, target: Target | None = None) -> None:
        """With a `target`, the kernel may use the vectors of cpu/lanes.h."""
        super().__init__(parameter_names(kernel))
        self.kernel, self.scratch_bytes = kernel, 0
        self.lanes = target.vector_bytes // 4 if target else 0

    def local_type(self, expr: Expr) -> str:
        # A compiler vectorizes a load only if it can tell that the index does not wrap.
        return "i64" if expr.op in (Op.LINEAR, Op.DIGIT) else super().local_type(expr)

    def formula(self, expr: Expr) -> str:
        if expr.op is Op.CAST and (half := expr.sources[0]).op is Op.CAST:
            if half.dtype is dtypes.float16 and half.sources[0].dtype is expr.dtype:
                return f"as_f16({self(half.sources[0])})"
        return super().formula(expr)

    def scratch(self, name: str, dtype: DType, size: int, first: str = "0") -> int:
        """Adds a parameter: an array in the thread's own memory, indexed from `first`."""
        kind = c_type(dtype)
        self.line(f"{kind} *{name} = ({kind} *)(scratch + {self.scratch_bytes}) - {first};")
        self.scratch_bytes += round_up(size * dtype.itemsize, ALIGNMENT)
        self.parameters.append(name)
        return len(self.parameters) - 1

    @contextlib.contextmanager
    def loop(
        self, name: str, first: object, end: object, step: int = 1, simd: bool = False
    ) -> Iterator[None]:
        header = f"for (i64 {name} = {first}; {name} < {end}; {name} += {step})"
        with self.block(SIMD * simd + header, name):
            yield

    def unrolled(self, name: str, count: int) -> contextlib.AbstractContextManager[None]:
        header = f"#pragma GCC unroll 32\nfor (i64 {name} = 0; {name} < {count}; {name}++)"
        return self.block(header, name)

    def pieces(self, count: int) -> contextlib.AbstractContextManager[None]:
        return self.loop("piece", 0, count) if count > 1 else contextlib.nullcontext()

    def reduce_row(self, totals: Sequence[Result], columns: int, pieces: int = 1) -> None:
        """One pass over the variables `piece` and `column`, after which each total has its name."""
        count = min(_MOST_TOTALS, 1 << columns.bit_length() - 1)

        def combine(total: Result, value: str) -> None:
            own, stage = f"{total.name}_of[part]", total.stage
            self.line(f"{own} = {self.combined(stage.arg[0], stage.dtype, own, value)};")

        for stage, _, name in totals:
            start = self.identity(stage.arg[0], stage.dtype)
            self.line(f"{c_type(stage.dtype)} {name}_of[{count}];")
            self.line(f"for (int part = 0; part < {count}; part++) {name}_of[part] = {start};")
        with self.pieces(pieces), self.loop("at", 0, columns, count):
            last = f"(at + {count} > {columns} ? {columns % count} : {count})"
            self.line(f"i64 count = {last if edges.has_rest(columns, count) else count};")
            with self.loop("part", 0, "count", simd=True):
                self.define("column", "i64 column = at + part;")
                for total in totals:
                    combine(total, self(total.value))
        while count := count // 2:
            with self.loop("part", 0, count, simd=count > 2):
                for total in totals:
                    combine(total, f"{total.name}_of[part + {count}]")
        for stage, _, name in totals:
            self.define(name, f"{c_type(stage.dtype)} {name} = {name}_of[0];")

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

    def program(self, name: str, items: int, helpers: str = "") -> Program:
        nodes = self.kernel.parameters
        pointers = "".join(
            f"    {c_type(node.dtype)} *{self.parameters[place]} = arguments[{place}];\n"
            for place, node in enumerate(nodes)
        )
        signature = f"void {name}(void **arguments, long begin, long end, char *scratch)"
        code = f"{helpers}{signature} {{\n{pointers}{self.text()}}}\n"
        headers = [
            "cpu/base.h",
            "common.h",
            "math.h",
            "cpu/math.h",
            "sort.h",
            *["cpu/lanes.h", "cpu/softmax.h"] * bool(self.lanes),
        ]
        source = _lane_macros(self.lanes) + with_prelude(code, *headers)
        kinds = tuple(node.dtype for node in nodes)
        return Program(name, "c", source, kinds, (items, 1, 1), scratch_bytes=self.scratch_bytes)


def _lane_macros(lanes: int) -> str:
    pairs = [f"{lane}, {lane + lanes}" for lane in range(lanes)]
    macros = {
        "LANES": lanes,
        "FIRST_HALVES": ", ".join(pairs[: lanes // 2]),
        "SECOND_HALVES": ", ".join(pairs[lanes // 2 :]),
    }
    return "".join(f"#define {name} {value}\n" for name, value in macros.items() if lanes)
