"""Reductions and running totals. Half types are computed in float32 throughout."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Self

from minigrad.dtype import DType, DTypeLike, dtypes, least_upper_float, sum_acc_dtype
from minigrad.ir import composite
from minigrad.ir.gradient import settled
from minigrad.ir.node import Node, positions
from minigrad.ir.ops import Op
from minigrad.ir.shape import capacity
from minigrad.tensor import formulas
from minigrad.tensor.arithmetic import is_nan, truth
from minigrad.tensor.checks import Axes, OperandError, dtype_or, to_axes, to_axis
from minigrad.tensor.functions import wide_float
from minigrad.tensor.indexing import reverse_order
from minigrad.tensor.joining import padded
from minigrad.tensor.operands import Operand, Topic


def total_dtype(dtype: DType) -> DType:
    """Of a sum: small integers and bools grow to 32 bits."""
    return dtype if dtype.is_float else sum_acc_dtype(dtype)


def is_largest(x: Node, axes: tuple[int, ...]) -> Node:
    """Where `x`, which must be settled, has its maximum or is NaN."""
    best = x.equals(x.reduce(Op.MAX, axes))
    return best | is_nan(x) if x.dtype.is_float else best


def _count(x: Node, axes: tuple[int, ...]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _finite_or_zero(x: Node) -> Node:
    return (x.apply(Op.ABS) < math.inf).where(x, 0).mark(Op.DETACH)


def _log_add_exp(x: Node, y: Node) -> Node:
    # Equal infinities have no difference, and must not give NaN in either pass.
    gap = x.equals(y) & ~(x.apply(Op.ABS) < math.inf)
    gap = gap.where(0, x) - gap.where(0, y)
    return x.apply(Op.MAX, y) + formulas.log1p(formulas.exp(-gap.apply(Op.ABS)))


class Reductions(Topic):
    gather: Callable[..., Self]
    isclose: Callable[..., Self]

    def _reduced(
        self,
        operation: str,
        axis: Axes,
        keepdim: bool,
        reduction: Callable[[Node, tuple[int, ...]], Node],
    ) -> Self:
        x = self.node
        axes = to_axes(operation, axis, len(x.shape))
        result = reduction(x, axes)
        if not keepdim:
            result = result.reshape([size for i, size in enumerate(x.shape) if i not in axes])
        return self._computed(result)

    def sum(self, axis: Axes = None, keepdim: bool = False, dtype: DTypeLike | None = None) -> Self:
        total = dtype_or(dtype, total_dtype(self.dtype))
        op = Op.MAX if total is dtypes.bool else Op.ADD
        return self._reduced("sum", axis, keepdim, lambda x, axes: x.cast(total).reduce(op, axes))

    def prod(
        self, axis: Axes = None, keepdim: bool = False, dtype: DTypeLike | None = None
    ) -> Self:
        total = dtype_or(dtype, self.dtype)
        if total is dtypes.bool:
            return self.all(axis, keepdim)
        return self._reduced("prod", axis, keepdim, lambda x, a: x.cast(total).reduce(Op.MUL, a))

    def max(self, axis: Axes = None, keepdim: bool = False) -> Self:
        """NaN wins. Equal maxima share the gradient."""
        return self._reduced("max", axis, keepdim, lambda x, axes: x.reduce(Op.MAX, axes))

    def min(self, axis: Axes = None, keepdim: bool = False) -> Self:
        def least(x: Node, axes: tuple[int, ...]) -> Node:
            return reverse_order(reverse_order(x).reduce(Op.MAX, axes))

        return self._reduced("min", axis, keepdim, least)

    def any(self, axis: Axes = None, keepdim: bool = False) -> Self:
        return self._reduced("any", axis, keepdim, lambda x, axes: truth(x).reduce(Op.MAX, axes))

    def all(self, axis: Axes = None, keepdim: bool = False) -> Self:
        return self._reduced("all", axis, keepdim, lambda x, a: ~(~truth(x)).reduce(Op.MAX, a))

    def allclose(
        self, other: Operand, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False
    ) -> Self:
        """A tensor of one bool."""
        return self.isclose(other, rtol, atol, equal_nan).all()

    def _statistic(
        self,
        operation: str,
        axis: Axes,
        keepdim: bool,
        formula: Callable[[Node, tuple[int, ...]], Node],
    ) -> Self:
        dtype = self.dtype if self.dtype.is_float else dtypes.float32
        return self._reduced(
            operation,
            axis,
            keepdim,
            lambda x, axes: formula(x.cast(dtype).widen(), axes).cast(dtype),
        )

    def mean(self, axis: Axes = None, keepdim: bool = False) -> Self:
        return self._statistic(
            "mean", axis, keepdim, lambda x, axes: x.sum(*axes) / _count(x, axes)
        )

    def var(self, axis: Axes = None, keepdim: bool = False, correction: float = 1) -> Self:
        return self._statistic("var", axis, keepdim, lambda x, axes: _variance(x, axes, correction))

    def std(self, axis: Axes = None, keepdim: bool = False, correction: float = 1) -> Self:
        def deviation(x: Node, axes: tuple[int, ...]) -> Node:
            variance = _variance(x, axes, correction)
            flat = variance.equals(0)  # where the root's slope is infinite, and the gradient is 0
            return flat.where(0, formulas.sqrt(flat.where(1, variance)))

        return self._statistic("std", axis, keepdim, deviation)

    def var_mean(
        self, axis: Axes = None, keepdim: bool = False, correction: float = 1
    ) -> tuple[Self, Self]:
        return self.var(axis, keepdim, correction), self.mean(axis, keepdim)

    def std_mean(
        self, axis: Axes = None, keepdim: bool = False, correction: float = 1
    ) -> tuple[Self, Self]:
        return self.std(axis, keepdim, correction), self.mean(axis, keepdim)

    def logsumexp(self, axis: Axes = None, keepdim: bool = False) -> Self:
        def total(x: Node, axes: tuple[int, ...]) -> Node:
            x, dtype = wide_float(x)
            shift = _finite_or_zero(x.reduce(Op.MAX, axes))
            return (formulas.log(formulas.exp(x - shift).sum(*axes)) + shift).cast(dtype)

        return self._reduced("logsumexp", axis, keepdim, total)

    def logaddexp(self, other: Operand) -> Self:
        x, y, dtype = self._pair("logaddexp", other, floating=True)
        return self._computed(_log_add_exp(x.widen(), y.widen()).cast(dtype))

    def normalize(self, p: float = 2.0, dim: Axes = 1, eps: float = 1e-12) -> Self:
        """Divides by the p-norm along `dim`, or by `eps` where that is larger."""
        (x, dtype), axes = wide_float(self.node), to_axes("normalize", dim, self.ndim)
        return self._computed((x / _norm(x, axes, p).apply(Op.MAX, eps)).cast(dtype))

    def _exponents(self, dtype: DTypeLike | None) -> Node:
        return self.node.cast(least_upper_float(dtype_or(dtype, self.dtype)))

    def softmax(self, axis: Axes = -1, dtype: DTypeLike | None = None) -> Self:
        axes = to_axes("softmax", axis, self.ndim)
        return self._computed(composite.softmax(self._exponents(dtype), axes))

    def softmin(self, axis: Axes = -1, dtype: DTypeLike | None = None) -> Self:
        axes = to_axes("softmin", axis, self.ndim)
        return self._computed(composite.softmax(-self._exponents(dtype), axes))

    def log_softmax(self, axis: Axes = -1, dtype: DTypeLike | None = None) -> Self:
        axes = to_axes("log_softmax", axis, self.ndim)
        return self._computed(composite.log_softmax(self._exponents(dtype), axes))

    def _arg(self, operation: str, axis: int | None, keepdim: bool) -> Self:
        def place(x: Node, axes: tuple[int, ...]) -> Node:
            if not _count(x, axes):
                raise OperandError(f"{operation}: {self!r} has no elements to choose from")
            shape = [1 if i in axes else size for i, size in enumerate(x.shape)]
            if len(axes) != 1:
                x, axes = x.reshape((x.size,)), (0,)
            x, size = settled(x), x.shape[axes[0]]
            best = is_largest(x if operation == "argmax" else reverse_order(x), axes)
            countdown = size - positions(x.shape, axes[0], x.device)
            return (size - best.where(countdown, 0).reduce(Op.MAX, axes)).reshape(shape)

        chosen = None if axis is None else to_axis(operation, axis, self.ndim)
        return self._reduced(operation, chosen, keepdim, place)

    def argmax(self, axis: int | None = None, keepdim: bool = False) -> Self:
        """The index of the first maximum; with no axis, in the flattened tensor."""
        return self._arg("argmax", axis, keepdim)

    def argmin(self, axis: int | None = None, keepdim: bool = False) -> Self:
        return self._arg("argmin", axis, keepdim)

    def _running(self, operation: str, op: Op, axis: int, dtype: DType) -> Self:
        axis, x = to_axis(operation, axis, self.ndim), self.node.cast(dtype)
        if capacity(x.size) and x.shape and capacity(x.shape[axis]) > 1:
            x = (x.cast(dtypes.uint8) if dtype is dtypes.bool else x).scan(op, axis).cast(dtype)
        return self._computed(x)

    def cumsum(self, axis: int = 0) -> Self:
        return self._running("cumsum", Op.ADD, axis, total_dtype(self.dtype))

    def cumprod(self, axis: int = 0) -> Self:
        return self._running("cumprod", Op.MUL, axis, self.dtype)

    def cummax(self, axis: int = 0) -> Self:
        return self._running("cummax", Op.MAX, axis, self.dtype)

    def cummin(self, axis: int = 0) -> tuple[Self, Self]:
        """The least value so far, and where it first was. Unlike `cummax`, which gives values."""
        axis = to_axis("cummin", axis, self.ndim)
        if not self.ndim:
            return self._computed(self.node), self._computed(self._constant(0, dtypes.int32))
        reverse = self._computed(reverse_order(self.node.mark(Op.DETACH)))
        best = settled(reverse.cummax(axis).node)
        before = padded(best, [(1, -1) if i == axis else (0, 0) for i in range(self.ndim)])
        place = positions(self.shape, axis, self.device).expand(self.shape)
        places = self._computed((best.equals(before) | is_nan(before)).where(0, place)).cummax(axis)
        return self.gather(axis, places), places

    def logcumsumexp(self, axis: int = 0) -> Self:
        """No one shift suits every prefix, so runs of doubling length are merged in log space."""
        axis, (x, dtype) = to_axis("logcumsumexp", axis, self.ndim), wide_float(self.node)
        reach = 1
        while x.shape and reach < x.shape[axis]:
            widths = [(reach, -reach) if i == axis else (0, 0) for i in range(self.ndim)]
            x = _log_add_exp(x, padded(x, widths, -math.inf))
            x = x.mark(Op.CONTIGUOUS).mark(Op.CONTIGUOUS_BACKWARD)
            reach *= 2
        return self._computed(x.cast(dtype))


def _norm(x: Node, axes: tuple[int, ...], p: float) -> Node:
    size = x.apply(Op.ABS)
    if p == 0:
        return truth(x).cast(x.dtype).sum(*axes)
    if math.isinf(p):
        return size.reduce(Op.MAX, axes) if p > 0 else -(-size).reduce(Op.MAX, axes)
    if p == 1:
        return size.sum(*axes)
    total = (x * x if p == 2 else size.apply(Op.POW, p)).sum(*axes)
    inner = total.equals(0).where(1, total)  # at 0 the root's slope is infinite
    return total.equals(0).where(0, formulas.sqrt(inner) if p == 2 else inner.apply(Op.POW, 1 / p))


def _variance(x: Node, axes: tuple[int, ...], correction: float) -> Node:
    count = _count(x, axes)
    deviation = x - x.sum(*axes) / count
    return (deviation * deviation).sum(*axes) / (count - correction if count >= correction else 0)
