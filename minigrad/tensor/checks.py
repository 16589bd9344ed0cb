"""Reading and checking the arguments of operations."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any, SupportsIndex

from minigrad.dtype import DType, DTypeLike, to_dtype
from minigrad.engine.cell import Handle
from minigrad.ir.node import Node, Shape, broadcast_shape
from minigrad.ir.shape import as_size, is_one, same_shape

Axes = int | Sequence[int] | None
Sizes = Any  # integers or Variables, passed one by one or as one sequence


class OperandError(ValueError, RuntimeError, AssertionError):
    """An operation was given shapes, dtypes or options that do not fit.

    tinygrad and PyTorch raise one or another of the three bases, so code may catch any of them.
    """


def describe(*operands: Any) -> str:
    return " and ".join(f"{each.dtype.name}{list(each.shape)}" for each in operands)


def check_tensors(operation: str, *values: Any) -> None:
    for value in values:
        if not isinstance(value, Handle):
            several = isinstance(value, list | tuple) and any(isinstance(x, Handle) for x in value)
            hint = "; pass its tensors one by one, with *" if several else ""
            raise TypeError(f"{operation}: expected a Tensor, not a {type(value).__name__}{hint}")


def unpack(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Lets `f(2, 3)` be written `f((2, 3))`."""
    if len(arguments) == 1 and isinstance(arguments[0], tuple | list | range):
        return tuple(arguments[0])
    return tuple(arguments)


def integers(operation: str, values: Sequence[SupportsIndex]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise OperandError(f"{operation}: expected whole numbers, got {values!r}") from None


def to_sizes(operation: str, values: Sequence[Sizes]) -> Shape:
    """Like `integers`, but a length that is given at run time stays so."""
    try:
        return tuple(map(as_size, values))
    except TypeError:
        raise OperandError(f"{operation}: expected whole numbers, got {values!r}") from None


def to_shape(operation: str, sizes: Sequence[Sizes]) -> Shape:
    shape = to_sizes(operation, unpack(sizes))
    if any(size < 0 for size in shape):
        raise OperandError(f"{operation}: the shape {shape} has a negative size")
    return shape


def per_axis(operation: str, name: str, value: Sizes, count: int, least: int) -> tuple[int, ...]:
    """An option that is one integer for all of `count` axes, or one for each."""
    values = integers(operation, value if isinstance(value, tuple | list) else [value] * count)
    if len(values) != count or any(each < least for each in values):
        raise OperandError(
            f"{operation}: {name}={value!r} should be one integer or {count}, each at least {least}"
        )
    return values


def to_axis(operation: str, axis: int, rank: int) -> int:
    """`axis` counted from the front. A scalar counts as having one axis."""
    rank = rank or 1
    if not hasattr(axis, "__index__"):
        raise TypeError(f"{operation}: an axis is a whole number, not {axis!r}")
    if not -rank <= axis < rank:
        raise IndexError(f"{operation}: axis {axis} is out of range [{-rank}, {rank - 1}]")
    return operator.index(axis) % rank


def to_axes(operation: str, axes: Axes, rank: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(rank))
    listed = axes if isinstance(axes, tuple | list | range) else (axes,)
    found = tuple([to_axis(operation, axis, rank) for axis in listed])  # type: ignore[arg-type]
    if len(set(found)) < len(found):
        raise OperandError(f"{operation}: an axis appears twice in {axes}")
    return found if rank else ()


def dtype_or(dtype: DTypeLike | None, default: DType) -> DType:
    return default if dtype is None else to_dtype(dtype)


def one_of(operation: str, name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise OperandError(f"{operation}: {name}={value!r} is not one of {listed}")


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(is_one(n) or n == to or n == 1 for n, to in sizes)


def common_shape(operation: str, *nodes: Node) -> Shape:
    shape = broadcast_shape(*[node.shape for node in nodes])
    for node in nodes:
        if not same_shape(node.shape, shape) and not broadcasts_to(node.shape, shape):
            raise OperandError(f"{operation}: cannot broadcast {describe(*nodes)} together")
    return shape


def broadcast_to(operation: str, node: Node, shape: Shape) -> Node:
    if not broadcasts_to(node.shape, shape):
        raise OperandError(f"{operation}: cannot broadcast {describe(node)} to {list(shape)}")
    return node.expand(shape)
