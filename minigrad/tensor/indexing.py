"""Reading and writing by index. No index, however wrong, reaches outside its tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from minigrad.dtype import ConstType, dtypes
from minigrad.ir.node import Node, Shape, all_positions, constant, iota, positions
from minigrad.ir.ops import Op
from minigrad.ir.shape import Run, capacity
from minigrad.ir.symbol import Symbol
from minigrad.tensor import views
from minigrad.tensor.checks import (
    OperandError,
    broadcast_to,
    check_tensors,
    common_shape,
    one_of,
    to_axis,
    to_shape,
)
from minigrad.tensor.core import TensorCore
from minigrad.tensor.movement import inserted, sliced
from minigrad.tensor.operands import Operand, Topic

_WHOLE = (int, np.integer)


def as_index(operation: str, index: Node) -> Node:
    """Integers of any dtype as int32 or int64."""
    if not index.dtype.is_int:
        hint = "; for a mask, use where or masked_select" if index.dtype is dtypes.bool else ""
        raise IndexError(f"{operation}: indices must be integers, not {index.dtype.name}{hint}")
    narrow = index.dtype.itemsize < 4 or index.dtype is dtypes.int32
    return index.cast(dtypes.int32 if narrow else dtypes.int64)


def _wrapped(operation: str, index: Node, size: int) -> Node:
    """Negative indices count from the end."""
    signed, index = index.dtype.kind == "i", as_index(operation, index)
    index = index.cast(dtypes.int64) if capacity(size) > dtypes.int32.max else index
    return (index < 0).where(index + size, index) if signed else index


def _last_wins(index: Sequence[Node], sizes: Shape) -> Node:
    """The first of `index`, put out of range wherever a later entry names the same place."""
    shape, device = common_shape("scatter", *index), index[0].device
    if capacity(math.prod(shape)) <= 1:
        return index[0]
    turn = iota(math.prod(shape), device).reshape(shape)
    latest = constant(-1, turn.dtype, device, sizes).scatter(index, turn, Op.MAX)
    return latest.gather(index).equals(turn).where(index[0], -1)


def _spread(x: Node, chosen: dict[int, Node]) -> list[Node]:
    """An index for every axis of `x`, given those of some axes, which broadcast together.

    Their common shape takes the place of those axes if they are neighbours, or else comes first.
    """
    block, axes = common_shape("index", *chosen.values()), list(chosen)
    place = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    others = [axis for axis in range(len(x.shape)) if axis not in chosen]
    sizes = [x.shape[axis] for axis in others]
    shape = (*sizes[:place], *block, *sizes[place:])
    index = {
        axis: node.reshape((*node.shape, *[1] * (len(others) - place)))
        for axis, node in chosen.items()
    }
    for i, axis in enumerate(others):
        index[axis] = positions(shape, i if i < place else i + len(block), x.device)
    return [index[axis] for axis in range(len(x.shape))]


def _same_view(base: Node, first: Node, second: Node) -> bool:
    one, other = ([(n.op, n.shape, n.arg) for n in views.chain(base, v)] for v in (first, second))
    return one == other and all(op is not Op.GATHER for op, _, _ in one)


def _scatter_product(base: Node, axis: int, index: Node, values: Node) -> Node:
    """The IR scatters no products, so each place looks through the indices along its axis."""
    shape, count = inserted(index.shape, axis), base.shape[axis]
    hit = index.reshape(shape).equals(
        positions(inserted(index.shape, axis, count), axis, base.device)
    )
    factors = hit.where(values.reshape(shape), 1).reduce(Op.MUL, [axis + 1])
    factors = factors.reshape(factors.shape[: axis + 1] + factors.shape[axis + 2 :])
    widths = [(0, whole - part) for whole, part in zip(base.shape, factors.shape, strict=True)]
    return (
        constant(True, dtypes.bool, base.device, factors.shape)
        .pad(widths)
        .where(base * factors.pad(widths), base)
    )


def reverse_order(x: Node) -> Node:
    """Makes the least the greatest, without overflow. It is its own inverse."""
    return -x if x.dtype.is_float else ~x


class Indexing(Topic):
    div: Callable[..., Self]

    def _entries(self, indices: Any) -> list[Any]:
        """One entry for each axis, and None for each new one."""
        if isinstance(indices, list) and not all(isinstance(each, _WHOLE) for each in indices):
            indices = tuple(indices)
        entries = list(indices) if isinstance(indices, tuple) else [indices]
        ellipses = [place for place, entry in enumerate(entries) if entry is ...]
        if len(ellipses) > 1:
            raise IndexError("index: an index can only have a single ellipsis")
        used = sum(entry is not None for entry in entries) - len(ellipses)
        if used > self.ndim:
            raise IndexError(f"index: too many indices ({used}) for {self!r}")
        place = ellipses[0] if ellipses else len(entries)
        entries[place : place + 1] = [slice(None)] * (self.ndim - used)
        return entries

    def _position(self, index: int, axis: int) -> int:
        size = self.shape[axis]
        if not -size <= index < size:
            raise IndexError(f"index: {index} is out of bounds for axis {axis} of {self!r}")
        return index if index >= 0 else index + size

    def _index_array(self, entry: Any, axis: int) -> Node:
        if not isinstance(entry, TensorCore):
            array = np.asarray(entry)
            if not array.size:
                array = array.astype(np.int32)
            elif array.dtype.kind in "iu":
                self._position(int(array.min()), axis)
                self._position(int(array.max()), axis)
            entry = type(self)(array, self.device)
        return _wrapped("index", entry.node.to(self.device), self.shape[axis])

    def _parse(self, indices: Any) -> tuple[Node, dict[int, Node]]:
        """The view that the basic indices select, and the index arrays for its axes."""
        node = self.node
        parts: list[Run] = []
        shape: list[int] = []
        chosen: dict[int, Node] = {}
        for entry in self._entries(indices):
            if entry is None:
                shape.append(1)
                continue
            axis = len(parts)
            size = node.shape[axis]
            if isinstance(entry, slice):
                parts.append(sliced(entry, size))
                shape.append(parts[-1].length)
            elif isinstance(entry, int | np.integer | Symbol) and not isinstance(entry, bool):
                position: Any = entry if isinstance(entry, Symbol) else operator.index(entry)
                parts.append(Run(self._position(position, axis), 1))
            elif isinstance(entry, TensorCore | list | tuple | range | np.ndarray):
                chosen[len(shape)] = self._index_array(entry, axis)
                parts.append(Run(0, size))
                shape.append(size)
            else:
                raise IndexError(f"index: cannot index {self!r} with {entry!r}")
        try:
            if len(chosen) > 1:
                common_shape("index", *chosen.values())
        except OperandError as error:
            raise IndexError(str(error)) from None
        return node.slice(parts).reshape(shape), chosen

    def __getitem__(self, indices: Any) -> Self:
        """Integers, slices, None and `...` give a view; tensors and lists give a copy."""
        node, chosen = self._parse(indices)
        return self._computed(node.gather(_spread(node, chosen))) if chosen else self._viewed(node)

    def __setitem__(self, indices: Any, value: Operand) -> None:
        """Where an index repeats, the last value wins."""
        node, chosen = self._parse(indices)
        target = self._viewed(node)
        if isinstance(value, np.ndarray | list | tuple):
            value = type(self)(value, self.device, self.dtype)
        values = self._number("setitem", value, self.dtype)
        aliased = isinstance(value, TensorCore) and value._cell is self._cell
        if aliased and not chosen and _same_view(self._cell.node, node, values):
            return  # `t[i] += x` has already written through the view
        if chosen:
            first = next(iter(chosen))
            sizes = tuple(node.shape[axis] for axis in chosen)
            index = _spread(node, {**chosen, first: _last_wins(list(chosen.values()), sizes)})
        shape = common_shape("setitem", *index) if chosen else node.shape
        while len(values.shape) > len(shape) and values.shape[0] == 1:
            values = values.reshape(values.shape[1:])
        values = broadcast_to("setitem", values.cast(self.dtype), shape)
        target._write(node.scatter(index, values) if chosen else values, indexed=True)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"len: {self!r} has no axes")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def _along(self, operation: str, dim: int, index: Self) -> tuple[Node, int, list[Node]]:
        """This tensor with at least one axis, the axis, and an index for each of its axes."""
        check_tensors(operation, index)
        axis = to_axis(operation, dim, self.ndim)
        sizes = enumerate(zip(index.shape, self.shape, strict=False))
        if index.ndim != self.ndim or any(n > own for i, (n, own) in sizes if i != axis):
            raise OperandError(
                f"{operation}: the index {index!r} must have the rank of {self!r}, and be no "
                f"larger except on axis {dim}"
            )
        x, places = self.node.reshape(self.shape or (1,)), index.node.reshape(index.shape or (1,))
        spread = all_positions(places.shape, x.device)
        spread[axis] = _wrapped(operation, places.to(x.device), x.shape[axis])
        return x, axis, spread

    def gather(self, dim: int, index: Self) -> Self:
        """For `dim=0`, `result[i, j]` is `self[index[i, j], j]`."""
        x, _, spread = self._along("gather", dim, index)
        return self._computed(x.gather(spread).reshape(index.shape))

    def _scattered(self, operation: str, index: Self, src: Operand) -> Node:
        """The part of `src` that `index` places."""
        shape = index.shape or (1,)
        if not isinstance(src, TensorCore):
            return self._number(operation, src, self.dtype).cast(self.dtype).expand(shape)
        values = self._operand(operation, src)
        if src.dtype.unpacked is not self.dtype.unpacked:
            raise OperandError(f"{operation}: the source {src!r} has another dtype than {self!r}")
        if src.ndim != index.ndim or any(map(operator.lt, src.shape, index.shape)):
            raise OperandError(
                f"{operation}: the source {src!r} does not cover the index {index!r}"
            )
        return values.reshape(src.shape or (1,)).slice([Run(0, size) for size in shape])

    def scatter(self, dim: int, index: Self, src: Operand, reduce: str | None = None) -> Self:
        """A copy in which, for `dim=0`, `[index[i, j], j]` is `src[i, j]`. The last write wins."""
        if reduce is not None:
            if reduce not in ("add", "multiply") or isinstance(src, TensorCore):
                raise TypeError(
                    f"scatter: reduce={reduce!r} must be 'add' or 'multiply', with a number as "
                    "the source; for a tensor, use scatter_reduce"
                )
            return self.scatter_reduce(dim, index, src, "sum" if reduce == "add" else "prod")
        x, _, spread = self._along("scatter", dim, index)
        values = self._scattered("scatter", index, src)
        spread[0] = _last_wins(spread, x.shape)
        return self._computed(x.scatter(spread, values).reshape(self.shape))

    def scatter_reduce(
        self, dim: int, index: Self, src: Operand, reduce: str, include_self: bool = True
    ) -> Self:
        """Like `scatter`, but the values that meet in one place are combined."""
        one_of("scatter_reduce", "reduce", reduce, ("sum", "prod", "mean", "amax", "amin"))
        x, axis, spread = self._along("scatter_reduce", dim, index)
        x, values = x.widen(), self._scattered("scatter_reduce", index, src).widen()
        if x.dtype is dtypes.bool:
            x, values = x.cast(dtypes.int32), values.cast(dtypes.int32)
        one = self._constant(1, dtypes.int32)
        count = constant(int(include_self), one.dtype, x.device, x.shape).scatter(
            spread, one, Op.ADD
        )
        if not include_self:
            neutral = {"prod": 1, "amax": x.dtype.min, "amin": x.dtype.max}.get(reduce, 0)
            x = (count > 0).where(neutral, x)
        if reduce == "prod":
            result = _scatter_product(x, axis, spread[axis], values)
        elif reduce == "amin":
            result = reverse_order(reverse_order(x).scatter(spread, reverse_order(values), Op.MAX))
        else:
            result = x.scatter(spread, values, Op.MAX if reduce == "amax" else Op.ADD)
        total = self._computed(result.reshape(self.shape))
        if reduce == "mean":
            total = total.div(self._computed(count.apply(Op.MAX, 1).reshape(self.shape)))
            return total.cast(self.dtype) if self.dtype.is_float else total
        return total.cast(self.dtype)

    def _places(self, operation: str, keep: Node, size: int | None) -> tuple[Node, int]:
        """Where each true element of a vector goes once they are packed, and the room for them."""
        running = self._computed(keep.cast(iota(keep.size, keep.device).dtype).scan(Op.ADD, 0))
        if size is None:
            size = running.realize()[-1].item() if keep.size else 0
        return keep.where(running.node - 1, -1), to_shape(operation, [size])[0]

    def masked_select(self, mask: Self, size: int | None = None, fill_value: ConstType = 0) -> Self:
        """The elements where `mask` is true, cut or filled to `size`. Without that, their count is
        read on the host, which TinyJit cannot do."""
        check_tensors("masked_select", mask)
        if mask.dtype is not dtypes.bool:
            raise OperandError(f"masked_select: the mask must hold bools, but is {mask!r}")
        keep = self._operand("masked_select", mask)
        shape = common_shape("masked_select", self.node, keep)
        x, keep = (node.expand(shape).reshape((math.prod(shape),)) for node in (self.node, keep))
        places, size = self._places("masked_select", keep, size)
        return self._computed(constant(fill_value, x.dtype, x.device, (size,)).scatter([places], x))

    def nonzero(self, size: int | None = None, fill_value: int = 0) -> Self:
        """A row of indices for each element that is not zero. `size` is as in `masked_select`."""
        shape, count = self.shape, self.numel()
        places, size = self._places("nonzero", self.node.cast(dtypes.bool).reshape((count,)), size)
        flat = constant(-1, places.dtype, self.device, (size,))
        flat = flat.scatter([places], iota(count, self.device)).reshape((size, 1))
        result = constant(fill_value, flat.dtype, self.device, (size, len(shape)))
        column = positions(result.shape, 1, self.device)
        for axis in range(len(shape)) if count else ():
            index = (flat / math.prod(shape[axis + 1 :])).apply(Op.MOD, shape[axis])
            result = (column.equals(axis) & (flat > -1)).where(index, result)
        return self._computed(result)
