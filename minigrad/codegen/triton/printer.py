"""Expressions in Triton. Variables are tiles of indices, and broadcasting does the rest."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np

from minigrad.codegen import edges
from minigrad.codegen.printer import Printer, sum_text
from minigrad.codegen.program import Program, Target
from minigrad.codegen.triton.fp8 import spelled_out
from minigrad.codegen.work import parameter_names
from minigrad.dtype import DType, dtypes
from minigrad.helpers import ALLOW_TF32
from minigrad.ir.index import TRUE, Expr
from minigrad.ir.interpreter import saturation_type
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel

_FORMATS = {
    **{Op.ADD: "{} + {}", Op.SUB: "{} - {}", Op.MUL: "{} * {}", Op.ABS: "tl.abs({})"},
    **{Op.AND: "{} & {}", Op.OR: "{} | {}", Op.XOR: "{} ^ {}", Op.NOT: "~{}"},
    **{Op.LT: "{} < {}", Op.LE: "{} <= {}", Op.EQ: "{} == {}", Op.WHERE: "tl.where({}, {}, {})"},
    **{Op.MAX: "tl.maximum({}, {})", Op.MIN: "tl.minimum({}, {})", Op.NEG: "-{}"},
}
_FLOAT_FORMATS = {
    **{Op.NEG: "{} * -1.0", Op.DIV: "{} / {}", Op.EXP2: "tl.exp2({})", Op.FLOOR: "tl.floor({})"},
    **{Op.ROUND: "libdevice.rint({})", Op.MOD: "libdevice.fmod({}, {})"},
    **{Op.SQRT: "libdevice.sqrt_rn({})", Op.POW: "libdevice.pow({}, {})"},
    Op.MAX: "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    Op.MIN: "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    **{
        op: f"libdevice.{op.name.lower()}({{}})"
        for op in (Op.TRUNC, Op.EXP, Op.LOG, Op.SIN, Op.COS, Op.TANH, Op.ERF)
    },
}
# Left to itself, a cast whose result is used again goes one at a time, at an eighth of the rate.
_TO_BFLOAT16 = (
    'tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [{}], '
    "tl.bfloat16, True, 2)"
)
_HEADER = """import triton
import triton.language as tl
from triton.language.extra import cuda, libdevice


@triton.jit
"""


def triton_type(dtype: DType) -> str:
    if dtype.is_fp8:  # its bits
        return "tl.uint8"
    return "tl.int1" if dtype is dtypes.bool else f"tl.{dtype.name}"


def _number(expr: Expr) -> str:
    if expr.dtype.is_fp8:
        return hex(np.array(expr.arg, expr.dtype.numpy).view(np.uint8))
    special = expr.dtype.is_float and not math.isfinite(expr.arg)
    return f'float("{expr.arg}")' if special else repr(expr.arg)


def precision(dtype: DType) -> str:
    """`tl.dot`'s argument. Left to itself, it would cut float32 to ten bits."""
    if dtype is not dtypes.float32:
        return ""
    return ', input_precision="tf32"' if ALLOW_TF32 else ', input_precision="tf32x3"'


class TritonPrinter(Printer):
    opening, closing = ":", None

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(parameter_names(kernel))
        self.kernel, self.target, self.early_start = kernel, target, False
        self.early_reads: tuple[int, ...] = ()  # the parameters that are read before the wait
        self.axes: dict[str, int] = {}  # along which axis of a tile each variable runs
        self.whole: set[str] = set()  # variables that are a whole tile
        self.limits: dict[str, int | str] = {}  # for those whose tile may cross an edge

    def let_next_start(self, brief: bool) -> None:
        """Only a `brief` kernel gains by starting early; one that fills the tensor cores loses."""
        self.early_start = brief and self.target.capability >= 90
        if self.early_start:
            self.line("cuda.gdc_launch_dependents()")

    def wait_for_previous(self, early_reads: Collection[int] = ()) -> None:
        if self.early_start:
            self.early_reads = tuple(early_reads)
            self.line("cuda.gdc_wait()")

    def tile(self, name: str, start: Expr, size: int, axis: int, limit: int | str) -> None:
        """Defines `name` as `size` indices from `start`, along one axis of a two-axis tile."""
        offset = "" if start.high == 0 else f" + {edges.text(start)}"
        self.define(name, f"{name} = tl.arange(0, {size}){offset}")
        self.axes[name] = axis
        if edges.may_pass(start + size - 1, limit):
            self.limits[name] = limit

    def _spread(self, names: Collection[str]) -> str:
        """What varies along one axis only is kept as a vector, which Triton loads far better."""
        axes = {self.axes[name] for name in names if name in self.axes}
        if len(axes) != 1 or not self.whole.isdisjoint(names):
            return ""
        return "[None, :]" if axes.pop() else "[:, None]"

    def __call__(self, expr: Expr) -> str:
        return super().__call__(expr) + self._spread(expr.names)

    def mask(self, names: Collection[str], flat: bool = False) -> str:
        """The test that none of the variables `names` is past its edge."""
        limits = [(name, limit) for name, limit in self.limits.items() if name in names]
        return " & ".join(f"({n}{'' if flat else self._spread([n])} < {end})" for n, end in limits)

    def filled(self, expr: Expr, shape: tuple[int, int]) -> str:
        """The value as a whole tile, even where it does not vary."""
        if expr.op is Op.CONSTANT:
            return f"tl.full({shape}, {_number(expr)}, {triton_type(expr.dtype)})"
        return f"tl.broadcast_to({self(expr)}, {shape})"

    def operand(self, expr: Expr, shape: tuple[int, int], *summed: str) -> str:
        """A whole tile that is zero past the edges of the variables `summed`."""
        test = self.mask(summed)
        loaded = expr.sources[0] if expr.op is Op.CAST else expr
        if not test or (loaded.op is Op.LOAD and loaded.names.issuperset(summed)):
            return self.filled(expr, shape)
        zero = f"tl.full((), 0, {triton_type(expr.dtype)})"
        return f"tl.where({test}, {self.filled(expr, shape)}, {zero})"

    def store(self, name: str, index: Expr, value: str, verb: str = "store") -> None:
        mask = self.mask(index.names)
        self.line(f"tl.{verb}({name} + {self(index)}, {value}{f', mask={mask}' * bool(mask)})")

    def literal(self, expr: Expr) -> str:
        value, dtype, text = expr.arg, expr.dtype, _number(expr)
        # Triton takes a bare number for an int32 or, if it is a normal one, a float32.
        if dtype is dtypes.int32 or (dtype is dtypes.float32 and 1e-37 < abs(value) < 1e38):
            return f"({text})" if value < 0 else text
        return f"tl.full((), {text}, {triton_type(dtype)})"

    def statement(self, name: str, expr: Expr) -> str:
        return f"{name} = {self._formula(spelled_out(expr) or expr)}"

    def _formula(self, expr: Expr) -> str:
        op, flat = expr.op, bool(self._spread(expr.names))
        values = [Printer.__call__(self, each) if flat else self(each) for each in expr.sources]
        kind, own = expr.sources[-1].dtype, triton_type(expr.dtype)
        if op is Op.LOAD:
            index, mask = expr.sources
            tests = [self.mask(expr.names, flat)] + [values[1]] * (mask is not TRUE)
            pointer, test = (
                f"{self.parameters[expr.arg]} + {values[0]}",
                " & ".join(filter(None, tests)),
            )
            if mask.names - index.names:
                pointer += f" + 0 * tl.cast({values[1]}, tl.int32)"
            return f"tl.load({pointer}, mask={test}, other=0)" if test else f"tl.load({pointer})"
        if op is Op.LINEAR or op is Op.DIGIT:
            for place, atom in enumerate(expr.sources):
                if atom.dtype is not expr.dtype:
                    values[place] = f"tl.cast({values[place]}, {own})"
            if op is Op.LINEAR:
                return sum_text(values, expr)
            divisor, modulus = expr.arg
            return values[0] + f" // {divisor}" * (divisor > 1) + f" % {modulus}" * bool(modulus)
        if op is Op.CAST and kind.is_float and expr.dtype.is_int:
            limit, x = saturation_type(expr.dtype), values[0]
            whole = f"tl.cast(tl.where({x} == {x}, {x}, 0.0), {triton_type(limit)})"
            for test, edge in (
                (f">= {float(limit.max + 1)}", limit.max),
                (f"<= {limit.min}.0", limit.min),
            ):
                whole = f"tl.where({x} {test}, tl.full((), {edge}, {triton_type(limit)}), {whole})"
            return f"tl.cast({whole}, {own})"
        if op is Op.CAST and expr.dtype is dtypes.bfloat16 and expr.names & self.whole:
            return _TO_BFLOAT16.format(*values)
        if op is Op.CAST or op is Op.BITCAST:
            return f"tl.cast({values[0]}, {own}{', bitcast=True' * (op is Op.BITCAST)})"
        if kind.is_float and op in _FLOAT_FORMATS:
            return _FLOAT_FORMATS[op].format(*values)
        if op in _FORMATS:
            return _FORMATS[op].format(*values)
        return f"tl.cast({self._partial(op, expr.sources[1], *values)}, {own})"

    @staticmethod
    def _partial(op: Op, right: Expr, x: str, y: str) -> str:
        """Integer division and shifts, which are undefined for some right operands."""
        bits, signed = 8 * right.dtype.itemsize, right.dtype.kind == "i"
        if op is Op.SHL or op is Op.SHR:
            symbol = "<<" if op is Op.SHL else ">>"
            if right.low >= 0 and right.high < bits:
                return f"{x} {symbol} {y}"
            emptied = f"{x} >> {bits - 1}" if op is Op.SHR and signed else "0"
            return (
                f"tl.where(({y} >= 0) & ({y} < {bits}), {x} {symbol} ({y} & {bits - 1}), {emptied})"
            )
        symbol = "//" if op is Op.DIV else "%"
        if right.low > 0:
            return f"{x} {symbol} {y}"
        special = f"({y} == 0)" + f" | ({y} == -1)" * signed
        result = f"{x} * {y}" if op is Op.DIV else "0"
        return f"tl.where({special}, {result}, {x} {symbol} tl.where({special}, 1, {y}))"

    def program(
        self, name: str, blocks: int, warps: int, stages: int, copies: int, resident: int
    ) -> Program:
        """`copies` of the kernel share the launch. Their outputs come first, then their inputs."""
        written, arguments, choices = len(self.kernel.outputs), [], ""
        pairs = list(zip(self.parameters, self.kernel.parameters, strict=True))
        for group in (pairs[:written], pairs[written:]):
            for copy in range(copies):
                for own, node in group:
                    arguments.append((f"{own}_{copy}" if copy else own, node.dtype))
                    if copy:
                        choices += (
                            f"    if tl.program_id(1) == {copy}:\n        {own} = {own}_{copy}\n"
                        )
        names, kinds = zip(*arguments, strict=True)
        source = f"{_HEADER}def {name}({', '.join(names)}):\n{choices}{self.text()}"
        launch = (blocks, copies, 1), 32 * warps, stages, 0, self.early_start, self.early_reads
        return Program(name, "triton", source, kinds, *launch, resident=resident)
