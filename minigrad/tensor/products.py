"""Matrix products."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Self

from minigrad.dtype import DType, DTypeLike, dtypes, least_upper_dtype
from minigrad.ir import attention, packed
from minigrad.ir.node import Node, accumulator, broadcast_shape
from minigrad.tensor.arithmetic import as_operator, in_place
from minigrad.tensor.checks import OperandError, broadcasts_to, check_tensors, describe, dtype_or
from minigrad.tensor.operands import Operand, Topic
from minigrad.tensor.stacks import recognise


def factors(nodes: Sequence[Node], dtype: DTypeLike | None) -> tuple[list[Node], DType, DType]:
    """The operands of a dot in one dtype, the dtype of the dot, and the one that was asked for."""
    common = least_upper_dtype(*[node.dtype for node in nodes])
    wanted = dtype_or(dtype, common)
    # Half operands stay half even for a float32 result, since that is what tensor cores take.
    if wanted is not accumulator(common):
        common = least_upper_dtype(common, wanted)
    common = dtypes.int32 if common is dtypes.bool else common
    result = wanted if wanted is accumulator(common) else common
    return [node.cast(common) for node in nodes], result, wanted


def with_rank(x: Node, rank: int) -> Node:
    return x.reshape((1,) * (rank - len(x.shape)) + x.shape)


class Products(Topic):
    add: Callable[..., Self]
    mul: Callable[..., Self]

    def _product(self, left: Node, right: Node, dtype: DTypeLike | None) -> Self:
        first, second = left.shape, right.shape
        batch = broadcast_shape(first[:-2], second[:-2])
        if not (
            first
            and second
            and first[-1] == second[-min(len(second), 2)]
            and broadcasts_to(first[:-2], batch)
            and broadcasts_to(second[:-2], batch)
        ):
            raise OperandError(f"matmul: cannot multiply {describe(left, right)}")
        if left.dtype.is_fp8 and right.dtype.is_fp8:  # tensor cores take the two types as they are
            wanted = dtype_or(dtype, least_upper_dtype(left.dtype, right.dtype))
            result = wanted if wanted is dtypes.bfloat16 else dtypes.float32
        else:
            (left, right), result, wanted = factors(packed.operands(left, right), dtype)
        right = right.reshape((*right.shape, 1)) if len(second) == 1 else right
        left, right = with_rank(left, len(batch) + 2), with_rank(right, len(batch) + 2)
        product = left.matmul(right, result)
        product = attention.recognise(left, right, product.replace(recognise(product.sources[0])))
        columns = second[-1:] if len(second) > 1 else ()
        return self._computed(product.reshape((*batch, *first[-2:-1], *columns)).cast(wanted))

    def dot(self, w: Operand, dtype: DTypeLike | None = None) -> Self:
        """The matrix product; leading axes broadcast. `dtype` is that of the result."""
        return self.matmul(w, dtype=dtype)

    def matmul(self, x: Operand, reverse: bool = False, dtype: DTypeLike | None = None) -> Self:
        other = self._operand("matmul", x)
        return self._product(*((other, self.node) if reverse else (self.node, other)), dtype)

    __matmul__, __rmatmul__ = as_operator(matmul), as_operator(matmul, reverse=True)
    __imatmul__ = in_place(matmul)

    def linear(
        self, weight: Self, bias: Self | None = None, dtype: DTypeLike | None = None
    ) -> Self:
        """`self @ weight + bias`, with a weight of one axis as a scale. `dtype` casts all three."""
        check_tensors("linear", weight)
        if dtype is not None:
            bias = None if bias is None else bias.cast(dtype)
            return self.cast(dtype).linear(weight.cast(dtype), bias)
        product = self.mul(weight) if weight.ndim == 1 else self.dot(weight)
        return product if bias is None else product.add(bias)
