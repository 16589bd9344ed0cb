"""What every topic shares: turning arguments into nodes of one device and dtype."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from minigrad.dtype import DType, DTypeLike, dtypes, least_upper_dtype, least_upper_float, to_dtype
from minigrad.ir.node import Node, constant, from_symbol
from minigrad.ir.shape import same_shape
from minigrad.ir.symbol import Symbol
from minigrad.tensor.checks import common_shape, to_axis
from minigrad.tensor.core import TensorCore

Operand = Any  # a Tensor, a number, a Variable, or an array or list of numbers
OPERAND_TYPES = (TensorCore, int, float, Symbol, np.generic, np.ndarray, list, tuple)


def plain_number(value: Any) -> Any:
    """Python's own number in place of NumPy's."""
    return value.item() if isinstance(value, np.generic) else value


def _scalar_dtype(value: float, beside: DType) -> DType:
    if beside.is_float or (beside.is_int and isinstance(value, int)):
        return beside
    return dtypes.from_py(value)


class Topic(TensorCore):
    """The base of each topic. A topic declares the methods that it calls of the others."""

    def cast(self, dtype: DTypeLike) -> Self:
        dtype = to_dtype(dtype)
        return self if dtype is self.dtype else self._computed(self.node.cast(dtype))

    def _like(self, options: dict[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in options.items() if value is not None}
        return {"dtype": self.dtype, "device": self.device, **given}

    def _length(self, operation: str, dim: int) -> tuple[int, int]:
        """An axis that must exist, and its size."""
        if not self.ndim:
            raise IndexError(f"{operation}: {self!r} has no axes")
        axis = to_axis(operation, dim, self.ndim)
        return axis, self.shape[axis]

    def _operand(self, operation: str, value: Operand) -> Node:
        """A node on this tensor's device."""
        if not isinstance(value, TensorCore):
            if not isinstance(value, OPERAND_TYPES):
                raise TypeError(f"{operation}: expected a Tensor or a number, not {value!r}")
            value = type(self)(value, self.device)
        node = value.node
        if node.device != self.device:
            self._same_device(operation, value)
        return node

    def _number(self, operation: str, value: Operand, beside: DType) -> Node:
        """Like `_operand`, but a number takes the dtype `beside` it, if that is of its kind."""
        value = plain_number(value)
        if isinstance(value, Symbol):
            node = from_symbol(value, self.device)
            return node if beside is dtypes.bool else node.cast(beside)
        if isinstance(value, int | float):
            return constant(value, _scalar_dtype(value, beside), self.device)
        return self._operand(operation, value)

    def _pair(
        self, operation: str, other: Operand, floating: bool = False, exact: bool = True
    ) -> tuple[Node, Node, DType]:
        """Both operands in one shape and the dtype to compute in, then the result's dtype.

        The two dtypes differ where the result's could not hold an operand.
        """
        x, other = self.node, plain_number(other)
        if isinstance(other, int | float) and not isinstance(other, Symbol):
            dtype = _scalar_dtype(other, x.dtype)
            dtype = least_upper_float(dtype) if floating else dtype
            work = dtype
            if dtype.is_narrow:
                if x.dtype.is_int or (exact and dtype.hold(other) != other):
                    work = dtypes.float32
            elif dtype.is_int and not dtype.min <= other <= dtype.max and dtype.itemsize < 8:
                work = dtypes.int64
            return x.cast(work), constant(other, work, x.device, x.shape), dtype
        y = self._operand(operation, other)
        dtype = x.dtype if x.dtype is y.dtype else least_upper_dtype(x.dtype, y.dtype)
        work = dtype = least_upper_float(dtype) if floating else dtype
        if isinstance(other, Symbol) and x.dtype.is_int and not floating:
            dtype = x.dtype
            work = dtype if work.is_float and exact else work  # uint64 has no wider integer
        if dtype.is_narrow and any(z.dtype.is_int and z.dtype.itemsize > 1 for z in (x, y)):
            work = dtypes.float32
        if same_shape(x.shape, y.shape):
            return x.cast(work), y.cast(work), dtype
        shape = common_shape(operation, x, y)
        return x.cast(work).expand(shape), y.cast(work).expand(shape), dtype
