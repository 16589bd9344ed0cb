"""Copies in another arrangement: joined, repeated, reversed, padded or masked."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

from minigrad.dtype import ConstType, dtypes, least_upper_dtype
from minigrad.ir import composite
from minigrad.ir.node import Node, concatenate, constant, positions, resized
from minigrad.ir.ops import Op
from minigrad.ir.shape import Run, capacity
from minigrad.ir.symbol import Symbol
from minigrad.tensor.checks import (
    OperandError,
    Sizes,
    check_tensors,
    integers,
    to_axes,
    to_axis,
    to_shape,
    to_sizes,
    unpack,
)
from minigrad.tensor.movement import inserted, sliced, to_run
from minigrad.tensor.operands import Topic

Widths = Sequence[tuple[int, int]]


def pairs_from_last(flat: Sequence[int]) -> list[tuple[int, int]]:
    """PyTorch's (left, right, top, bottom, ...) as one pair an axis, in the axes' order."""
    return list(zip(flat[::2], flat[1::2], strict=True))[::-1]


def _cropped(x: Node, widths: Widths) -> Node:
    """Without what the negative widths remove."""
    cuts = [[-width if width < 0 else 0 for width in pair] for pair in widths]
    return x.slice(
        [to_run(first, n - last) for (first, last), n in zip(cuts, x.shape, strict=True)]
    )


def padded(x: Node, widths: Widths, value: ConstType = 0) -> Node:
    """A negative width crops."""
    added = [(max(before, 0), max(after, 0)) for before, after in widths]
    result = x.pad(added)
    if value != 0 and result is not x:
        result = constant(True, dtypes.bool, x.device, x.shape).pad(added).where(result, value)
    return _cropped(result, widths)


def _extended(x: Node, axis: int, before: int, after: int, mode: str) -> Node:
    size = x.shape[axis]
    if max(before, after) > {"reflect": size - 1, "circular": size}.get(mode, size and 2**63):
        raise OperandError(f"pad: an axis of {size} is too short to {mode} by {(before, after)}")
    if mode == "replicate":
        head, tail = (
            x.slice_axis(axis, Run(edge, 1)).expand(resized(x.shape, axis, width))
            for edge, width in ((0, before), (size - 1, after))
        )
    else:
        sides = {
            "reflect": ((before, 0, -1), (size - 2, size - 2 - after, -1)),
            "circular": ((size - before, size, 1), (0, after, 1)),
        }
        head, tail = (x.slice_axis(axis, to_run(*side)) for side in sides[mode])
    return concatenate([head, x, tail], axis)


def flipped(x: Node, axes: Sequence[int]) -> Node:
    sizes = enumerate(x.shape)
    return x.slice([sliced(slice(None, None, -1 if axis in axes else 1), n) for axis, n in sizes])


def _cat(pieces: Sequence[Node], axis: int) -> Node:
    return composite.composite("cat", concatenate(pieces, axis), pieces, axis)


@composite.gradient_of("cat")
def _cat_gradient(gradient: Node, output: Node, *pieces_and_axis: Any) -> list[Node]:
    *pieces, axis = pieces_and_axis
    ends = itertools.accumulate((piece.shape[axis] for piece in pieces), initial=0)
    return [gradient.slice_axis(axis, to_run(*each)) for each in itertools.pairwise(ends)]


class Joining(Topic):
    flatten: Callable[..., Self]

    def _joined(self, operation: str, others: Sequence[Self], axis: int | None) -> list[Node]:
        """The operands in one dtype. Their shapes must agree, except on `axis`."""
        nodes = [self.node, *(self._operand(operation, other) for other in others)]
        shape = self.shape
        for node, other in zip(nodes[1:], others, strict=True):
            fits = len(node.shape) == len(shape)
            if fits:
                fits = shape == (
                    node.shape if axis is None else resized(node.shape, axis, shape[axis])
                )
            if not fits:
                raise OperandError(f"{operation}: the shapes of {self!r} and {other!r} do not fit")
        dtype = least_upper_dtype(*(node.dtype for node in nodes))
        return [node.cast(dtype) for node in nodes]

    def cat(self, *args: Self, dim: int = 0) -> Self:
        check_tensors("cat", self)
        axis, _ = self._length("cat", dim)
        return self._computed(_cat(self._joined("cat", args, axis), axis))

    def stack(self, *args: Self, dim: int = 0) -> Self:
        if isinstance(self, list | tuple) and self and not args:  # Tensor.stack([x, y])
            return Joining.stack(*self, dim=dim)
        check_tensors("stack", self)
        axis = to_axis("stack", dim, self.ndim + 1)
        shape = inserted(self.shape, axis)
        pieces = [node.reshape(shape) for node in self._joined("stack", args, None)]
        return self._computed(_cat(pieces, axis))

    def repeat(self, repeats: Sizes, *args: Sizes) -> Self:
        """Tiles the whole tensor, so many times along each axis."""
        counts = to_shape("repeat", (repeats, *args))
        if len(counts) < self.ndim:
            raise OperandError(f"repeat: {counts} has fewer entries than {self!r} has axes")
        pairs = list(zip(counts, (1,) * (len(counts) - self.ndim) + self.shape, strict=True))
        x = self.node.reshape([n for _, size in pairs for n in (1, size)])
        x = x.expand([n for pair in pairs for n in pair])
        return self._computed(x.reshape([count * size for count, size in pairs]))

    def repeat_interleave(self, repeats: int, dim: int | None = None) -> Self:
        """Repeats each element in turn."""
        source = self.flatten() if dim is None else self
        (axis, size), shape = source._length("repeat_interleave", dim or 0), source.shape
        (count,) = to_shape("repeat_interleave", [repeats])
        x = source.node.reshape(inserted(shape, axis + 1)).expand(inserted(shape, axis + 1, count))
        return self._computed(x.reshape(resized(shape, axis, size * count)))

    def flip(self, axis: Sizes, *args: int) -> Self:
        return self._computed(flipped(self.node, to_axes("flip", unpack((axis, *args)), self.ndim)))

    def roll(self, shifts: Sizes, dims: Sizes = None) -> Self:
        """Moves elements along axes, wrapping round. With no axes, as if flattened."""
        x = self.node.reshape((self.numel(),)) if dims is None else self.node
        steps, axes = integers("roll", unpack([shifts])), unpack([0 if dims is None else dims])
        if len(steps) != len(axes) or not x.shape:
            raise OperandError(f"roll: shifts {shifts} and axes {dims} do not fit {self!r}")
        for step, dim in zip(steps, axes, strict=True):
            axis = to_axis("roll", dim, len(x.shape))
            size = x.shape[axis]
            if cut := size and -step % size:
                x = concatenate(
                    [x.slice_axis(axis, r) for r in (range(cut, size), range(cut))], axis
                )
        return self._computed(x.reshape(self.shape))

    def pad(self, padding: Sequence[Sizes], mode: str = "constant", value: ConstType = 0.0) -> Self:
        """`padding` is a (before, after) pair or None for each axis, or flat and from the last axis
        backwards: (left, right, top, bottom, ...). Negative widths crop."""
        modes = ("constant", "reflect", "replicate", "circular")
        if mode not in modes:
            raise NotImplementedError(f"pad: mode={mode!r} is not one of {modes}")
        widths: list[Sizes]
        if any(each is None or isinstance(each, Sequence) for each in padding):
            widths = [(0, 0) if each is None else to_sizes("pad", each) for each in padding]
        elif len(padding) % 2:
            raise OperandError(f"pad: {padding} has an odd number of widths")
        else:
            widths = pairs_from_last(to_sizes("pad", padding))
            widths = [(0, 0)] * (self.ndim - len(widths)) + widths
        if len(widths) != self.ndim or any(
            len(width) != 2 or size + sum(width) < 0
            for width, size in zip(widths, self.shape, strict=True)
        ):
            raise OperandError(f"pad: {padding} does not fit {self!r}")
        x = self.node
        if mode == "constant":
            if not x.dtype.is_float and not float(value).is_integer():
                x = x.cast(dtypes.default_float)
            return self._computed(padded(x, widths, value))
        if mode == "circular":  # it wraps what cropping leaves
            x = _cropped(x, widths)
            if any(
                min(pair) < 0 and max(pair) > n for pair, n in zip(widths, x.shape, strict=True)
            ):
                raise NotImplementedError(f"pad: {padding} wraps more of {self!r} than it leaves")
            widths = [(max(before, 0), max(after, 0)) for before, after in widths]
        for axis, (before, after) in enumerate(widths):
            if before > 0 or after > 0:
                x = _extended(x, axis, max(before, 0), max(after, 0), mode)
        return self._computed(_cropped(x, widths))

    def pad_to(self, shape: Sizes, *args: Sizes, value: ConstType = 0) -> Self:
        """Pads the end of each axis; None leaves it as it is."""
        given = unpack((shape, *args))
        extra = [0 if n is None else n - own for n, own in zip(given, self.shape, strict=False)]
        if len(given) != self.ndim or any(width < 0 for width in extra):
            raise OperandError(f"pad_to: cannot pad {self!r} to {given}")
        return self.pad([(0, width) for width in extra], value=value)

    def _triangle(self, operation: str, diagonal: int) -> Self:
        if self.ndim < 2:
            raise OperandError(f"{operation}: {self!r} needs at least two axes")
        x = self.node
        row, column = (positions(x.shape[-2:], axis, x.device) for axis in (0, 1))
        dtype = least_upper_dtype(row.dtype, column.dtype)
        row, column = row.cast(dtype), column.cast(dtype)
        if isinstance(diagonal, Symbol) or not isinstance(diagonal, int):
            row = row + self._number(operation, diagonal, dtype).cast(dtype)
        elif diagonal:
            row = row + max(-capacity(x.shape[-2]), min(diagonal, capacity(x.shape[-1])))
        kept = row.apply(Op.LE, column) if operation == "triu" else column.apply(Op.LE, row)
        return self._computed(kept.where(x, 0))

    def triu(self, diagonal: int = 0) -> Self:
        """Zeroes what is below the diagonal of the last two axes. It may be a Variable."""
        return self._triangle("triu", diagonal)

    def tril(self, diagonal: int = 0) -> Self:
        """Zeroes what is above the diagonal of the last two axes. It may be a Variable."""
        return self._triangle("tril", diagonal)
