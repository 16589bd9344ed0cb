"""Convolution, pooling and resizing, over any number of trailing axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Self

from minigrad.dtype import DTypeLike, dtypes
from minigrad.ir import composite
from minigrad.ir.gradient import overlap_sum, settled
from minigrad.ir.node import Node, all_positions, constant, iota, positions, resized
from minigrad.ir.ops import Op
from minigrad.tensor.checks import (
    OperandError,
    Sizes,
    check_tensors,
    one_of,
    per_axis,
    to_shape,
)
from minigrad.tensor.convolution import convolve, convolve_transposed
from minigrad.tensor.functions import wide_float
from minigrad.tensor.joining import padded
from minigrad.tensor.operands import Topic
from minigrad.tensor.reductions import is_largest
from minigrad.tensor.windows import Sweep, check_fit, on_gpu, to_sweeps, windows_of


def _resampled(x: Node, axis: int, size: int, mode: str, align_corners: bool, whole: bool) -> Node:
    """`whole` values are rounded as in PyTorch: after each axis, and with 15-bit weights."""
    length, shape = x.shape[axis], resized(x.shape, axis, size)
    index = all_positions(shape, x.device)

    def at(place: Node) -> Node:
        index[axis] = place.cast(dtypes.int32).apply(Op.MIN, length - 1)
        return x.gather(index)

    place = positions(shape, axis, x.device).cast(x.dtype if mode == "linear" else dtypes.float32)
    if align_corners:
        place = place * ((length - 1) / max(size - 1, 1))
    else:
        place = (place if mode == "nearest" else place + 0.5) * (length / max(size, 1))
    if mode != "linear":
        return at(place)
    place = place if align_corners else (place - 0.5).apply(Op.MAX, 0)
    low = place.apply(Op.FLOOR)
    share = ((place - low) * 2**15).apply(Op.ROUND) * 2**-15 if whole else place - low
    mixed = at(low) * (1 - share) + at(low + 1) * share
    return (mixed + 0.5).apply(Op.FLOOR) if whole else mixed


@composite.gradient_of("max_pool")
def _max_pool_gradient(
    gradient: Node, output: Node, x: Node, first: Node, *sweeps: Sweep
) -> list[Node | None]:
    lead = len(x.shape) - len(sweeps)
    axes = [
        (x.shape[axis] + s.before + s.after, axis, s.stride, s.dilation)
        for axis, s in enumerate(sweeps, lead)
    ]
    total = first.where(gradient, 0)
    # A CPU is faster with an axis at a time. A GPU is spared storing what lies between them.
    for together in [axes] if on_gpu(x) else [[each] for each in reversed(axes)]:
        total = overlap_sum(total, *together)
    return [padded(total, [(0, 0)] * lead + [(-s.before, -s.after) for s in sweeps]), None]


class Spatial(Topic):
    reshape: Callable[..., Self]
    zeros: Callable[..., Self]
    flatten: Callable[..., Self]
    scatter: Callable[..., Self]
    __add__: Callable[..., Self]

    def _biased(self, name: str, x: Node, bias: Self | None) -> Self:
        total, outputs = self._computed(x), x.shape[1]
        if bias is None:
            return total
        if bias.numel() not in (1, outputs):
            raise OperandError(f"{name}: the bias {bias!r} does not fit {outputs} outputs")
        return total + bias.reshape(bias.numel(), *[1] * (total.ndim - 2))

    def _filters(self, name: str, weight: Self, groups: int, transposed: bool) -> Node:
        """The weight with its first axis split into groups."""
        node = self._operand(name, weight)
        if not (
            self.ndim == weight.ndim > 2
            and groups > 0
            and node.shape[0] % groups == 0
            and self.shape[1] == (node.shape[0] if transposed else node.shape[1] * groups)
        ):
            raise OperandError(f"{name}: {weight!r} in {groups} groups does not fit {self!r}")
        return node.reshape((groups, node.shape[0] // groups, *node.shape[1:]))

    def conv2d(
        self,
        weight: Self,
        bias: Self | None = None,
        groups: int = 1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """[batch, inputs, *lengths] with a weight of [outputs, inputs / groups, *kernel]."""
        check_tensors("conv2d", weight)
        sweeps = to_sweeps("conv2d", weight.shape[2:], stride, dilation, padding)
        filters = self._filters("conv2d", weight, groups, transposed=False)
        check_fit("conv2d", self.node, sweeps)
        return self._biased("conv2d", convolve(self.node, filters, sweeps, dtype), bias)

    def conv_transpose2d(
        self,
        weight: Self,
        bias: Self | None = None,
        groups: int = 1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
    ) -> Self:
        """The transpose of `conv2d`, with a weight of [inputs, outputs / groups, *kernel]."""
        check_tensors("conv_transpose2d", weight)
        name, x = "conv_transpose2d", self.node
        sweeps = to_sweeps(name, weight.shape[2:], stride, dilation, padding)
        filters = self._filters(name, weight, groups, transposed=True)
        extra = per_axis(name, "output_padding", output_padding, len(sweeps), 0)
        sweeps = [s._replace(after=s.after - more) for s, more in zip(sweeps, extra, strict=True)]
        for length, s in zip(x.shape[2:], sweeps, strict=True):
            if not length or (length - 1) * s.stride + s.span <= s.before + s.after:
                raise OperandError(f"{name}: padding={padding!r} leaves no output for {self!r}")
        return self._biased(name, convolve_transposed(x, filters, sweeps), bias)

    def _pooling(
        self, name: str, kernel_size: Sizes, stride: Sizes, dilation: Sizes, padding: Sizes
    ) -> list[Sweep]:
        kernel = kernel_size if isinstance(kernel_size, tuple | list) else (kernel_size,) * 2
        if len(kernel) > self.ndim:
            raise OperandError(f"{name}: a window of {kernel} has more axes than {self!r}")
        return to_sweeps(name, tuple(kernel), stride, dilation, padding)

    def _rounded_up(self, sweeps: list[Sweep]) -> list[Sweep]:
        return list(map(Sweep.rounded_up, sweeps, self.shape[-len(sweeps) :]))

    def avg_pool2d(
        self,
        kernel_size: Sizes = (2, 2),
        stride: Sizes = None,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Self:
        name, (x, dtype) = "avg_pool2d", wide_float(self.node)
        asked = self._pooling(name, kernel_size, stride, dilation, padding)
        sweeps, rank = self._rounded_up(asked) if ceil_mode else asked, len(asked)
        check_fit(name, x, sweeps)
        total = windows_of(x, sweeps).sum(*range(-rank, 0))
        count: Node | int = math.prod(sweep.size for sweep in sweeps)
        if ceil_mode or not count_include_pad:
            lengths = x.shape[-rank:]
            if count_include_pad:  # but never the padding that ceil_mode adds
                lengths = tuple(n + s.before + s.after for n, s in zip(lengths, asked, strict=True))
                pairs = zip(sweeps, asked, strict=True)
                sweeps = [s._replace(before=0, after=s.after - own.after) for s, own in pairs]
            ones = constant(1, x.dtype, x.device, lengths)
            count = windows_of(ones, sweeps).sum(*range(-rank, 0))
        return self._computed((total / count).reshape(total.shape[:-rank]).cast(dtype))

    def max_pool2d(
        self,
        kernel_size: Sizes = (2, 2),
        stride: Sizes = None,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Self | tuple[Self, Self]:
        """A window's first maximum takes its gradient. Indices count through the pooled axes."""
        name, x = "max_pool2d", self.node
        sweeps = self._pooling(name, kernel_size, stride, dilation, padding)
        sweeps = self._rounded_up(sweeps) if ceil_mode else sweeps
        check_fit(name, x, sweeps)
        rank, lengths = len(sweeps), x.shape[-len(sweeps) :]
        axes, kernel = tuple(range(-rank, 0)), tuple(sweep.size for sweep in sweeps)
        best = is_largest(windows_of(settled(x), sweeps, x.dtype.min), axes)
        best = best & windows_of(constant(True, dtypes.bool, x.device, lengths), sweeps)
        countdown = (math.prod(kernel) - iota(math.prod(kernel), x.device)).reshape(kernel)
        winner = best.where(countdown, 0).reduce(Op.MAX, axes)
        if on_gpu(x) and countdown.size < 256:  # the backward pass keeps this
            countdown, winner = countdown.cast(dtypes.uint8), winner.cast(dtypes.uint8)
        first = countdown.equals(winner.mark(Op.CONTIGUOUS) if on_gpu(x) else winner)
        largest = windows_of(x, sweeps, x.dtype.min).reduce(Op.MAX, axes)
        largest = composite.composite("max_pool", largest, [x, first], *sweeps)
        pooled = self._computed(largest.reshape(largest.shape[:-rank]))
        if not return_indices:
            return pooled
        area = math.prod(lengths)
        remaining = windows_of((area - iota(area, x.device)).reshape(lengths), sweeps)
        remaining = first.where(remaining, 0).reduce(Op.MAX, axes)
        return pooled, self._computed((area - remaining).reshape(pooled.shape))

    def max_unpool2d(
        self,
        indices: Self,
        kernel_size: Sizes = (2, 2),
        stride: Sizes = None,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        output_size: Sizes = None,
    ) -> Self:
        """Zeros, with each element put back where `max_pool2d`'s indices say that it was."""
        check_tensors("max_unpool2d", indices)
        name, batch, counts = "max_unpool2d", self.shape[:2], self.shape[2:]
        if not counts or indices.shape != self.shape:
            raise OperandError(f"{name}: the indices {indices!r} do not fit {self!r}")
        if output_size is None:
            kernel = per_axis(name, "kernel_size", kernel_size, len(counts), 1)
            sweeps = zip(counts, to_sweeps(name, kernel, stride, dilation, padding), strict=True)
            output_size = [(n - 1) * s.stride + s.span - s.before - s.after for n, s in sweeps]
        lengths = to_shape(name, output_size[-len(counts) :])
        blank = self.zeros(*batch, math.prod(lengths), dtype=self.dtype, device=self.device)
        return blank.scatter(2, indices.flatten(2), self.flatten(2)).reshape(*batch, *lengths)

    def interpolate(self, size: Sizes, mode: str = "linear", align_corners: bool = False) -> Self:
        """Resizes the last `len(size)` axes."""
        one_of("interpolate", "mode", mode, ("linear", "nearest", "nearest-exact"))
        sizes, x = to_shape("interpolate", [size]), self.node
        if not 0 < len(sizes) <= self.ndim or 0 in self.shape[-len(sizes) :]:
            raise OperandError(f"interpolate: cannot resize {self!r} to {size}")
        if align_corners and mode != "linear":
            raise OperandError(f"interpolate: align_corners needs mode='linear', not {mode!r}")
        x = wide_float(x)[0] if mode == "linear" else x
        for axis, length in reversed(list(enumerate(sizes, self.ndim - len(sizes)))):
            x = _resampled(x, axis, length, mode, align_corners, not self.dtype.is_float)
        return self._computed(x.cast(self.dtype))
