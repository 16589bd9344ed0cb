"""Expressions in C, for the CPU and for CUDA alike."""

from __future__ import annotations

import functools
import math
import re
from pathlib import Path

import numpy as np

from minigrad.codegen.printer import Printer, sum_text
from minigrad.dtype import DType, dtypes
from minigrad.ir import scalar
from minigrad.ir.index import TRUE, Expr, literal, placeholder
from minigrad.ir.interpreter import saturation_type
from minigrad.ir.node import identity_of
from minigrad.ir.ops import FLOAT_ONLY, Op

_INFIX = {
    **{Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.MOD: "%"},
    **{Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.LT: "<", Op.LE: "<=", Op.EQ: "=="},
}
_NAMED = {
    dtypes.bool: "u8",
    dtypes.bfloat16: "bf16",
    dtypes.fp8e4m3: "e4m3",
    dtypes.fp8e5m2: "e5m2",
}


def c_type(dtype: DType) -> str:
    """Narrow floats are their bits, and are converted before any arithmetic."""
    return _NAMED.get(dtype) or f"{dtype.kind}{8 * dtype.itemsize}"


@functools.cache
def _definitions(file: str) -> list[tuple[str | None, str]]:
    """A header's paragraphs, each with the name that it defines if it is needed only on demand."""
    paragraphs = (Path(__file__).parent / file).read_text().strip().split("\n\n")
    matches = [re.search(r"(?<!define )INLINE.*?(\w+)\(", each) for each in paragraphs]
    return [(match and match[1], each) for match, each in zip(matches, paragraphs, strict=True)]


def with_prelude(code: str, *headers: str) -> str:
    """`code` after those parts of the headers that it uses, so that sources stay short."""
    words = set(re.findall(r"\w+", code))
    kept = []
    for name, paragraph in reversed([each for file in headers for each in _definitions(file)]):
        if name is None or name in words:
            kept.append(paragraph)
            # Its own name is dropped, so a later header's definition replaces an earlier one's.
            words = words.union(re.findall(r"\w+", paragraph)) - {name}
    return "\n".join(reversed(kept)) + "\n\n" + code


class CPrinter(Printer):
    opening, closing = " {", "}"

    def local_type(self, expr: Expr) -> str:
        return "int" if expr.dtype is dtypes.bool else c_type(expr.dtype)

    def literal(self, expr: Expr) -> str:
        value, dtype = expr.arg, expr.dtype
        if dtype.is_narrow:
            return hex(np.array(value, dtype.numpy).view(f"u{dtype.itemsize}"))
        if dtype.is_float and not math.isfinite(value):
            bits = hex(np.array(value, np.float32).view(np.uint32))
            return f"({c_type(dtype)})f32_from_bits({bits}u)"
        if dtype.is_float:
            text = f"{np.float32(value)!s}f" if dtype is dtypes.float32 else repr(value)
        elif dtype.itemsize >= 4 and value == dtype.min < 0:
            text = f"{value + 1}{'LL' * (dtype.itemsize == 8)} - 1"
        else:
            text = f"{int(value)}{'U' * (dtype.kind == 'u' and dtype.itemsize >= 4)}"
            text += "LL" * (dtype.itemsize == 8)
        return f"({text})" if text[0] == "-" else text

    def statement(self, name: str, expr: Expr) -> str:
        text = self.load(expr) if expr.op is Op.LOAD else self.formula(expr)
        return f"{self.local_type(expr)} {name} = {text};"

    def load(self, expr: Expr) -> str:
        index, mask = expr.sources
        element = f"{self.parameters[expr.arg]}[{self(index)}]"
        return element if mask is TRUE else f"{self(mask)} ? {element} : 0"

    def formula(self, expr: Expr) -> str:
        op, values = expr.op, [self(source) for source in expr.sources]
        kind = expr.sources[-1].dtype
        if op is Op.LINEAR:
            own = self.local_type(expr)
            casts = ["" if self.local_type(atom) == own else f"({own})" for atom in expr.sources]
            return sum_text([cast + value for cast, value in zip(casts, values, strict=True)], expr)
        if op is Op.DIGIT:
            divisor, modulus = expr.arg
            text = f"(u{self.local_type(expr)[1:]}){values[0]}" + f" / {divisor}" * (divisor > 1)
            return text + f" % {modulus}" * bool(modulus)
        if op is Op.CAST:
            return self._cast(values[0], kind, expr.dtype)
        if op is Op.BITCAST and kind.itemsize > 2:
            name = f"{c_type(kind)}_to_bits" if kind.is_float else f"{c_type(expr.dtype)}_from_bits"
            return f"{name}({values[0]})"
        if op is Op.BITCAST:
            return values[0]
        if op is Op.WHERE:
            return "{} ? {} : {}".format(*values)
        if kind.is_float and (op in FLOAT_ONLY or op in (Op.ABS, Op.MAX, Op.MIN, Op.MOD)):
            return f"{op.name.lower()}_{c_type(kind)}({', '.join(values)})"
        if op is Op.NOT:
            return ("!" if kind is dtypes.bool else "~") + values[0]
        if kind.is_int:
            return self._integer(op, kind, *values)
        return f"-{values[0]}" if op is Op.NEG else f" {_INFIX[op]} ".join(values)

    @staticmethod
    def _cast(value: str, source: DType, dtype: DType) -> str:
        if source.is_narrow or dtype.is_narrow:
            return f"{c_type(source)}_to_{c_type(dtype)}({value})"
        if source.is_float and dtype.is_int:
            return f"saturate_{c_type(saturation_type(dtype))}({value})"
        return f"({c_type(dtype)}){value}"

    @staticmethod
    def _integer(op: Op, dtype: DType, x: str, y: str = "") -> str:
        """C leaves overflow, division by zero and long shifts undefined; the IR does not."""
        bits, signed = 8 * dtype.itemsize, dtype.kind == "i"
        unsigned = "(u64)" if bits == 64 else "(u32)"
        if op in (Op.ADD, Op.SUB, Op.MUL):
            return f"{unsigned}{x} {_INFIX[op]} {unsigned}{y}"
        if op is Op.NEG or op is Op.ABS:
            negated = f"0 - {unsigned}{x}"
            return negated if op is Op.NEG else f"{x} < 0 ? {negated} : {x}" if signed else x
        if op is Op.MAX or op is Op.MIN:
            return f"{x} {'>' if op is Op.MAX else '<'} {y} ? {x} : {y}"
        if op is Op.DIV or op is Op.MOD:
            by_minus_one = f"{y} == -1 ? {f'0 - {unsigned}{x}' if op is Op.DIV else 0} : " * signed
            return f"{y} == 0 ? 0 : {by_minus_one}{x} {_INFIX[op]} {y}"
        if op is Op.SHL or op is Op.SHR:
            wide = f"({'i' if signed else 'u'}{max(bits, 32)})"
            shifted = f"{unsigned}{x} << {y}" if op is Op.SHL else f"{wide}{x} >> {y}"
            emptied = f"{wide}{x} >> {bits - 1}" if op is Op.SHR and signed else "0"
            return f"{unsigned}{y} < {bits} ? {shifted} : {emptied}"
        return f"{x} {_INFIX[op]} {y}"

    def identity(self, op: Op, dtype: DType) -> str:
        return self.literal(literal(identity_of(op, dtype), dtype))

    def combined(self, op: Op, dtype: DType, left: str, right: str) -> str:
        """One step of a reduction, on values that are given as text."""
        return self.formula(scalar.apply(op, placeholder(left, dtype), placeholder(right, dtype)))
