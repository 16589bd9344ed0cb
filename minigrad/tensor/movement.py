"""Views: other shapes and parts of the same elements. Writes to a view reach its base."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, Self

from minigrad.helpers import ceil_div
from minigrad.ir.node import Shape
from minigrad.ir.shape import Run, as_run, as_size, identical
from minigrad.ir.symbol import Symbol
from minigrad.tensor.checks import (
    OperandError,
    Sizes,
    broadcast_to,
    check_tensors,
    integers,
    one_of,
    to_axis,
    to_shape,
    to_sizes,
    unpack,
)
from minigrad.tensor.operands import Topic


def to_run(start: Any, stop: Any, step: int = 1) -> Run:
    """`range(start, stop, step)`. A Variable stays symbolic wherever one kernel can serve it."""
    span = (stop - start) if step > 0 else (start - stop)
    length = as_size(0 if span < 0 else span if step == 1 else ceil_div(span, abs(step)))
    if identical(length, 0):  # an empty range may start anywhere, even before the axis
        return Run(0, length)
    moves = isinstance(start, Symbol) and not isinstance(span, Symbol)
    return Run(start if moves else as_size(start), length, step)


def sliced(entry: slice, size: int) -> Run:
    """What Python's `entry` takes of an axis."""
    if not any(isinstance(each, Symbol) for each in (entry.start, entry.stop, size)):
        return as_run(range(size)[entry] or range(0))
    if (step := 1 if entry.step is None else operator.index(entry.step)) == 0:
        raise ValueError("slice step cannot be zero")
    first, last = (0, size) if step > 0 else (-1, size - 1)

    def clipped(bound: Any, default: int) -> int:
        if bound is None:
            return default
        bound = bound if isinstance(bound, Symbol) else operator.index(bound)
        bound = bound if bound >= 0 else bound + size
        return first if bound < first else last if bound > last else bound

    start, stop = (first, last) if step > 0 else (last, first)
    return to_run(clipped(entry.start, start), clipped(entry.stop, stop), step)


def _filled(sizes: Shape, total: int) -> Shape:
    """With whatever is left of `total` in place of a single -1."""
    unknown = [size == -1 for size in sizes]
    if sum(unknown) != 1:
        return sizes
    known = -math.prod(sizes)
    rest = as_size(total // known) if known > 0 else -1
    return tuple([rest if wanted else size for size, wanted in zip(sizes, unknown, strict=True)])


def inserted(shape: Shape, axis: int, size: int = 1) -> Shape:
    return (*shape[:axis], size, *shape[axis:])


class Movement(Topic):
    def reshape(self, shape: Sizes, *args: Sizes) -> Self:
        """-1 stands for whatever size is left, and None for the axis's present size."""
        node, given = self.node, unpack((shape, *args))
        kept = [node.shape[i] if n is None and i < self.ndim else n for i, n in enumerate(given)]
        sizes = _filled(to_sizes("reshape", kept), node.size)
        if math.prod(sizes) != node.size or any(size < 0 for size in sizes):
            raise OperandError(f"reshape: cannot give {self!r} the shape {given}")
        return self._viewed(node.reshape(sizes))

    view = reshape

    def expand(self, shape: Sizes, *args: Sizes) -> Self:
        """Repeats axes of size 1 without copying. -1 or None keeps an axis as it is."""
        given = unpack((shape, *args))
        pairs = itertools.zip_longest(reversed(self.shape), reversed(given), fillvalue=1)
        sizes = [own if size is None or size == -1 else size for own, size in pairs][::-1]
        return self._viewed(broadcast_to("expand", self.node, to_shape("expand", sizes)))

    def permute(self, order: Sizes, *args: int) -> Self:
        given, rank = unpack((order, *args)), self.ndim
        axes = [to_axis("permute", axis, rank) for axis in given]
        if sorted(axes) != list(range(rank)):
            raise OperandError(f"permute: {given} is not an order of the axes of {self!r}")
        return self._viewed(self.node.permute(axes))

    def transpose(self, dim0: int = 1, dim1: int = 0) -> Self:
        first, second = to_axis("transpose", dim0, self.ndim), to_axis("transpose", dim1, self.ndim)
        return self if first == second else self._viewed(self.node.swap(first, second))

    @property
    def T(self) -> Self:
        return self.transpose() if self.ndim > 1 else self

    def squeeze(self, dim: int | None = None) -> Self:
        axis = None if dim is None else to_axis("squeeze", dim, self.ndim)
        shape = [n for i, n in enumerate(self.shape) if axis not in (None, i) or n != 1]
        return self._viewed(self.node.reshape(shape))

    def unsqueeze(self, dim: int) -> Self:
        axis = to_axis("unsqueeze", dim, self.ndim + 1)
        return self._viewed(self.node.reshape(inserted(self.shape, axis)))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        shape = self.shape
        first, last = (to_axis("flatten", axis, len(shape)) for axis in (start_dim, end_dim))
        if first > last:
            raise OperandError(f"flatten: axis {start_dim} of {self!r} comes after axis {end_dim}")
        merged = math.prod(shape[first : last + 1])
        return self._viewed(self.node.reshape((*shape[:first], merged, *shape[last + 1 :])))

    def unflatten(self, dim: int, sizes: Sequence[Sizes]) -> Self:
        axis, shape = to_axis("unflatten", dim, self.ndim), self.shape
        parts = _filled(to_sizes("unflatten", sizes), shape[axis] if shape else 0)
        if not shape or math.prod(parts) != shape[axis] or any(size < 0 for size in parts):
            raise OperandError(f"unflatten: cannot split axis {dim} of {self!r} into {sizes}")
        return self._viewed(self.node.reshape((*shape[:axis], *parts, *shape[axis + 1 :])))

    def shrink(self, arg: Sequence[tuple[Sizes, Sizes] | None]) -> Self:
        """Keeps `(start, stop)` of each axis; None keeps all of it."""
        if len(arg) != self.ndim:
            raise OperandError(f"shrink: {arg} does not have one entry for each axis of {self!r}")
        runs = []
        for bounds, size in zip(arg, self.shape, strict=True):
            start, stop = (
                each if isinstance(each, Symbol) else integers("shrink", [each])[0]
                for each in ((0, size) if bounds is None else bounds)
            )
            if not 0 <= start <= stop <= size:
                raise OperandError(f"shrink: {arg} reaches outside {self!r}")
            runs.append(to_run(start, stop))
        return self._viewed(self.node.slice(runs))

    def shrink_to(self, shape: Sizes, *args: Sizes) -> Self:
        """Keeps the start of each axis; None keeps all of it."""
        return self.shrink([None if n is None else (0, n) for n in unpack((shape, *args))])

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> tuple[Self, ...]:
        """Pieces of the given sizes, or of one size with a shorter last piece."""
        axis, length = self._length("split", dim)
        if isinstance(sizes, Sequence):
            lengths = to_shape("split", sizes)
        else:
            (each,) = to_shape("split", [sizes])
            starts = range(0, max(length, 1), max(each, 1))
            lengths = tuple(min(each, length - start) for start in starts)
        if sum(lengths) != length:
            raise OperandError(f"split: pieces of {sizes} do not make up axis {dim} of {self!r}")
        node, ends = self.node, itertools.accumulate(lengths, initial=0)
        return tuple(
            self._viewed(node.slice_axis(axis, to_run(start, stop)))
            for start, stop in itertools.pairwise(ends)
        )

    def chunk(self, chunks: int, dim: int = 0) -> list[Self]:
        """At most `chunks` pieces of equal size, but for the last."""
        _, length = self._length("chunk", dim)
        if operator.index(chunks) <= 0:
            raise OperandError(f"chunk: cannot cut {self!r} into {chunks} pieces")
        return list(self.split(ceil_div(length, chunks) if length else [0] * chunks, dim))

    def unfold(self, dim: int, size: int, step: int) -> Self:
        """Windows of `size` elements, `step` apart. The place within a window is the last axis."""
        axis, length = self._length("unfold", dim)
        size, step = integers("unfold", (size, step))
        if not 0 <= size <= length or step <= 0:
            raise OperandError(f"unfold: axis {dim} of {self!r} has no windows of {size} by {step}")
        if not size:
            shape = (*self.shape[:axis], length // step + 1, *self.shape[axis + 1 :], 0)
            return self._viewed(self.node.slice_axis(axis, range(0)).reshape(shape))
        return self._viewed(self.node.window(axis, size, step, 1))

    def meshgrid(self, *args: Self, indexing: str = "ij") -> tuple[Self, ...]:
        check_tensors("meshgrid", self, *args)
        one_of("meshgrid", "indexing", indexing, ("ij", "xy"))
        tensors, axes = (self, *args), list(range(len(args) + 1))
        if indexing == "xy":
            axes[:2] = axes[1::-1]
        shape = [tensors[axis].numel() for axis in axes]
        return tuple(
            tensor.reshape([size if i == axis else 1 for i, size in enumerate(shape)]).expand(shape)
            for tensor, axis in zip(tensors, axes, strict=True)
        )
