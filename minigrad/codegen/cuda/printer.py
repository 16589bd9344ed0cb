"""CUDA C: wide loads, and the frame around a kernel's body."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from minigrad.codegen.c_printer import CPrinter, c_type, with_prelude
from minigrad.codegen.program import Program, Target
from minigrad.codegen.work import Result, Scattered, parameter_names
from minigrad.dtype import DType, dtypes
from minigrad.ir.index import TRUE, Expr, alignment, stride_of, variable
from minigrad.ir.node import toposort
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel

_ATOMIC_ADD = (dtypes.float32, dtypes.float64, dtypes.int32, dtypes.uint32)


def _and_or(expr: Expr) -> tuple[Expr, ...] | None:
    """`x & constant | y` is one instruction, for which the compiler may take two."""
    if expr.op is not Op.OR or expr.dtype is not dtypes.uint32 or expr.sources[0].op is not Op.AND:
        return None
    operands = (*expr.sources[0].sources, expr.sources[1])
    return operands if operands[1].op is Op.CONSTANT else None


class CUDAPrinter(CPrinter):
    """A thread takes `width` neighbouring elements at a time, numbered by the variable `lane`."""

    headers: tuple[str, ...] = ("cuda/base.h", "common.h", "math.h", "sort.h", "cuda/mma.h")
    few_warps = False  # so that branches are costly
    together = 0  # blocks that must fit on a multiprocessor, which limits their registers

    def __init__(self, kernel: Kernel, width: int = 1) -> None:
        super().__init__(parameter_names(kernel))
        self.kernel, self.width, self.lane = kernel, width, variable("lane", width)
        self.early_reads: set[int] = set()  # the parameters that are read before the wait
        self.seats = 0  # if not 0, so many blocks learn their work, and their copy, from a seat

    def pack(self, dtype: DType) -> str:
        return f"Pack<{c_type(dtype)}, {self.width}>"

    @contextlib.contextmanager
    def lanes(self) -> Iterator[None]:
        with self.block(f"#pragma unroll\nfor (int lane = 0; lane < {self.width}; lane++)", "lane"):
            yield

    def pack_start(self, index: Expr, mask: Expr, dtype: DType) -> Expr | None:
        """The index of lane 0, if one aligned access can serve all the lanes."""
        if self.width == 1 or "lane" in mask.names or stride_of(index, self.lane) != 1:
            return None
        start = index - self.lane
        return None if alignment(start) % min(self.width, 16 // dtype.itemsize) else start

    def load_start(self, load: Expr) -> tuple[Expr, Expr] | None:
        """Where a load's pack starts, and the mask for all of it, if it can be one access."""
        index, mask = load.sources
        # A pack that is certainly inside its buffer can be read whole, and masked afterwards.
        if (
            "lane" in mask.names
            and 0 <= index.low
            and index.high < self.kernel.parameters[load.arg].size
        ):
            mask = TRUE
        start = self.pack_start(index, mask, load.dtype)
        return None if start is None else (start, mask)

    def formula(self, expr: Expr) -> str:
        if expr.op is Op.IOTA:  # this and GATHER come from codegen/unpacking.py
            return f"threadIdx.x % {expr.arg}"
        if expr.op is Op.GATHER:
            return f"__shfl_sync(~0u, {', '.join(map(self, expr.sources))})"
        if expr.op is Op.DIV and expr.dtype is dtypes.float32 and self.few_warps:
            return f"div_f32({', '.join(map(self, expr.sources))})"
        if operands := _and_or(expr):
            return f"and_or({', '.join(map(self, operands))})"
        return super().formula(expr)

    def operands(self, expr: Expr) -> tuple[Expr, ...]:
        if operands := _and_or(expr):
            return operands
        return () if expr.op is Op.LOAD and self.load_start(expr) else expr.sources

    def fetch_pack(self, load: Expr, start: Expr, mask: Expr) -> str:
        scope, key = self.scope_for(start.names | mask.names), ("pack", load.arg, start, mask)
        if key not in scope.values:
            name, pack = self.fresh("pack"), self.pack(load.dtype)
            fetch = f"*(const {pack} *)({self.parameters[load.arg]} + {self(start)})"
            guard = "" if mask is TRUE else f"{{}}; if ({self(mask)}) {name} = "
            scope.lines.append(f"{pack} {name} = {guard}{fetch};")
            scope.values[key] = name
        return scope.values[key]

    def fetch_packs(self, values: list[Expr]) -> None:
        """Issues every wide load that can be issued, so that all are in flight before any use."""
        known = self.scopes[-1].names | {"lane"}
        for expr in toposort(values):
            if expr.op is Op.LOAD and expr.names <= known and (packed := self.load_start(expr)):
                self.fetch_pack(expr, *packed)

    def load(self, expr: Expr) -> str:
        if not (packed := self.load_start(expr)):
            return super().load(expr)
        element = f"{self.fetch_pack(expr, *packed)}.at[lane]"
        return (
            element if packed[1] is expr.sources[1] else f"{self(expr.sources[1])} ? {element} : 0"
        )

    def shuffle(self, totals: list[Result], threads: int) -> None:
        if threads == 1:
            return
        with self.block(f"#pragma unroll\nfor (int gap = {threads // 2}; gap; gap /= 2)"):
            for stage, _, name in totals:
                value = name if stage.dtype.itemsize >= 4 else f"(int){name}"
                other = f"{c_type(stage.dtype)} {name}_other"
                self.line(f"{other} = __shfl_xor_sync(~0u, {value}, gap);")
                total = self.combined(stage.arg[0], stage.dtype, name, f"{name}_other")
                self.line(f"{name} = {total};")

    def scatter(self, scatter: Scattered, condition: str) -> None:
        dtype, op = scatter.stage.dtype, scatter.stage.arg
        element, value = f"{scatter.name} + {self(scatter.place)}", self(scatter.value)
        if op is None:
            write = f"*({element}) = {value}"
        elif op is Op.ADD and dtype in _ATOMIC_ADD:
            write = f"atomicAdd({element}, {value})"
        else:
            kind, word = c_type(dtype), "u64" if dtype.itemsize == 8 else "u32"
            combine = (
                f"[=]({kind} old) {{ return ({kind})({self.combined(op, dtype, 'old', value)}); }}"
            )
            write = f"atomically<{word}>({element}, {combine})"
        self.line(f"if ({condition} && {self(scatter.inside)}) {write};")

    def frame(self, name: str, bounds: str, arguments: str) -> str:
        """What comes before the kernel's body."""
        return f'extern "C" __global__ void __launch_bounds__({bounds}) {name}({arguments})'

    def _types(self) -> list[str]:
        nodes, written = self.kernel.parameters, len(self.kernel.outputs)
        return [f"{'const ' * (i >= written)}{c_type(n.dtype)} *" for i, n in enumerate(nodes)]

    def own_pointers(self, copy: str, copies: int) -> list[str]:
        """Lines that take them from the table. It has all copies' outputs, then their inputs."""
        written, lines = len(self.kernel.outputs), []
        read = len(self.parameters) - written
        for i, (kind, name) in enumerate(zip(self._types(), self.parameters, strict=True)):
            step, first = (written, i) if i < written else (read, (copies - 1) * written + i)
            lines.append(f"{kind}{name} = ({kind})table.at[{step} * {copy} + {first}];")
        return lines

    def program(
        self, name: str, blocks: int, threads: int, copies: int, target: Target, resident: int = 0
    ) -> Program:
        """`copies` of the kernel share the launch.

        No pointer is `__restrict__`: that would let loads move ahead of `wait_for_previous`.
        """
        nodes, written = self.kernel.parameters, len(self.kernel.outputs)
        declared = [kind + each for kind, each in zip(self._types(), self.parameters, strict=True)]
        header, arguments = "", ", ".join(declared + ["u64 *seats"] * bool(self.seats))
        if copies > 1:
            header = f"struct Table {{ void *at[{copies * len(nodes) + bool(self.seats)}]; }};\n"
            arguments = "const __grid_constant__ Table table"
            if not self.seats:
                self.scopes[0].lines[:0] = self.own_pointers("blockIdx.y", copies)
        fitting = resident or self.together
        signature = self.frame(name, f"{threads}" + f", {fitting}" * bool(fitting), arguments)
        code = f"{header}{signature} {{\n{self.text()}}}\n"
        kinds = [node.dtype for node in nodes]
        places = [*range(written)] * copies + [*range(written, len(nodes))] * copies
        return Program(
            name,
            "cuda",
            with_prelude(code, *self.headers),
            (*kinds[:written] * copies, *kinds[written:] * copies),
            (self.seats, 1, 1) if self.seats else (blocks, copies, 1),
            threads,
            dependent_launch=target.capability >= 90,
            early_reads=tuple(i for i, place in enumerate(places) if place in self.early_reads),
            resident=1 if self.seats else resident,
            seated=bool(self.seats),
        )
