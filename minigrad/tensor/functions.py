"""Elementwise functions of one tensor, activations among them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Self

from minigrad.dtype import DType, dtypes, least_upper_float
from minigrad.ir import composite
from minigrad.ir.node import Node
from minigrad.ir.ops import Op
from minigrad.tensor import formulas
from minigrad.tensor.arithmetic import is_nan
from minigrad.tensor.checks import OperandError, one_of
from minigrad.tensor.operands import Topic


def wide_float(x: Node) -> tuple[Node, DType]:
    """`x` as float32 or float64, and the dtype that a float function of it has."""
    dtype = least_upper_float(x.dtype)
    return x.cast(dtypes.float32 if dtype.is_narrow else dtype), dtype


def _between(x: Node, low: float, high: float) -> Node:
    """Clamps, with no gradient at the bounds."""
    return x.apply(Op.LE, low).where(low, x.like(high).apply(Op.LE, x).where(high, x))


class Functions(Topic):
    mul: Callable[..., Self]
    clamp: Callable[..., Self]
    where: Callable[..., Self]
    __gt__: Callable[..., Self]

    def _formula(self, formula: formulas.Formula, *settings: object) -> Self:
        """Half types are widened even for one op, since its gradient takes several."""
        x, dtype = wide_float(self.node)
        return self._computed(formula(x, *settings).cast(dtype))

    def _rounded(self, op: Op) -> Self:
        return self._computed(self.node.apply(op) if self.dtype.is_float else self.node)

    def trunc(self) -> Self:
        return self._rounded(Op.TRUNC)

    def floor(self) -> Self:
        return self._rounded(Op.FLOOR)

    def ceil(self) -> Self:
        return self._computed(-(-self.node).apply(Op.FLOOR) if self.dtype.is_float else self.node)

    def round(self) -> Self:
        """Ties go to the even neighbour."""
        return self._rounded(Op.ROUND)

    def sign(self) -> Self:
        x = self.node
        # Truncating gives a gradient of zero, and keeps NaN.
        zero = x.apply(Op.TRUNC) if x.dtype.is_float else x
        return self._computed((x > 0).where(1, (x < 0).where(-1, zero)))

    def isnan(self) -> Self:
        return self._computed(is_nan(self.node))

    def isinf(self, detect_positive: bool = True, detect_negative: bool = True) -> Self:
        x = self.node
        found = self._constant(False, dtypes.bool).expand(x.shape)
        for wanted, infinity in ((detect_positive, math.inf), (detect_negative, -math.inf)):
            if wanted and x.dtype.is_float:
                found = found | x.equals(infinity)
        return self._computed(found)

    def isfinite(self) -> Self:
        return self._computed(wide_float(self.node)[0].apply(Op.ABS) < math.inf)

    def square(self) -> Self:
        return self.mul(self)

    def reciprocal(self) -> Self:
        return self._formula(lambda x: 1 / x)

    def sqrt(self) -> Self:
        return self._formula(Node.apply, Op.SQRT)

    def rsqrt(self) -> Self:
        return self._formula(formulas.rsqrt)

    def exp(self) -> Self:
        return self._formula(Node.apply, Op.EXP)

    def exp2(self) -> Self:
        return self._formula(Node.apply, Op.EXP2)

    def log(self) -> Self:
        return self._formula(Node.apply, Op.LOG)

    def log2(self) -> Self:
        return self._formula(formulas.log2)

    def log10(self) -> Self:
        return self._formula(formulas.log10)

    def sin(self) -> Self:
        return self._formula(Node.apply, Op.SIN)

    def cos(self) -> Self:
        return self._formula(Node.apply, Op.COS)

    def tan(self) -> Self:
        return self._formula(lambda x: x.apply(Op.SIN) / x.apply(Op.COS))

    def asin(self) -> Self:
        return self._formula(formulas.asin)

    def acos(self) -> Self:
        return self._formula(formulas.acos)

    def atan(self) -> Self:
        return self._formula(formulas.atan)

    def sinh(self) -> Self:
        return self._formula(formulas.sinh)

    def cosh(self) -> Self:
        return self._formula(formulas.cosh)

    def tanh(self) -> Self:
        return self._formula(Node.apply, Op.TANH)

    def asinh(self) -> Self:
        return self._formula(formulas.asinh)

    def acosh(self) -> Self:
        return self._formula(formulas.acosh)

    def atanh(self) -> Self:
        return self._formula(formulas.atanh)

    def erf(self) -> Self:
        return self._formula(Node.apply, Op.ERF)

    def relu(self) -> Self:
        x = self.node
        return self._computed(x.apply(Op.LE, 0).where(0, x))

    def relu6(self) -> Self:
        return self.hardtanh(0, 6)

    def leaky_relu(self, neg_slope: float = 0.01) -> Self:
        return (self > 0).where(self, self.mul(neg_slope))

    def hardtanh(self, min_val: float = -1, max_val: float = 1) -> Self:
        if not self.dtype.is_float:
            return self.clamp(min_val, max_val)
        return self._computed(_between(self.node, min_val, max_val))

    def hardsigmoid(self, alpha: float = 1 / 6, beta: float = 0.5) -> Self:
        return self._formula(lambda x: _between(x * alpha + beta, 0, 1))

    def hardswish(self) -> Self:
        return self._formula(lambda x: x * _between(x + 3, 0, 6) / 6)

    def sigmoid(self) -> Self:
        return self._formula(composite.sigmoid)

    def logsigmoid(self) -> Self:
        return self._formula(lambda x: -formulas.softplus(-x))

    def silu(self) -> Self:
        return self._formula(lambda x: x * composite.sigmoid(x))

    swish = silu

    def gelu(self, approximate: str = "tanh") -> Self:
        """The tanh form, or with `approximate="none"` the erf form."""
        one_of("gelu", "approximate", approximate, ("tanh", "none"))
        if approximate == "tanh":
            return self._formula(formulas.tanh_gelu)
        return self._computed(composite.gelu(self.node.cast(least_upper_float(self.dtype))))

    def quick_gelu(self) -> Self:
        return self._formula(lambda x: x * composite.sigmoid(x * 1.702))

    def elu(self, alpha: float = 1.0) -> Self:
        return self._formula(formulas.elu, alpha, 1.0)

    def celu(self, alpha: float = 1.0) -> Self:
        if alpha == 0:
            raise OperandError("celu: alpha cannot be 0")
        return self._formula(formulas.elu, alpha, 1 / alpha)

    def selu(self, alpha: float = 1.67326, gamma: float = 1.0507) -> Self:
        return self._formula(lambda x: formulas.elu(x, alpha, 1.0) * gamma)

    def softplus(self, beta: float = 1) -> Self:
        return self._formula(lambda x: formulas.softplus(x * beta) / beta)

    def mish(self) -> Self:
        return self._formula(lambda x: x * formulas.softplus(x).apply(Op.TANH))

    def softsign(self) -> Self:
        return self._formula(lambda x: x / (x.apply(Op.ABS) + 1))
