"""Convolution and its transpose, as dots over windows that are never stored.

A CPU vectorizes along rows of pixels, so it takes the axes as the user has them. A GPU's dots load
runs of channels, so there the channels come last, and each result is only a view in the user's
order. `schedule/channels.py` then keeps the work between two convolutions in that order too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from minigrad.dtype import DType, DTypeLike, least_upper_dtype
from minigrad.helpers import ceil_div
from minigrad.ir import composite
from minigrad.ir.gradient import overlap_sum
from minigrad.ir.node import Node, Shape, accumulator, inverse
from minigrad.ir.ops import Op
from minigrad.ir.shape import Run
from minigrad.ir.symbol import Symbol
from minigrad.tensor.joining import flipped, padded
from minigrad.tensor.products import factors
from minigrad.tensor.windows import Sweep, on_gpu, windows_of

_MANY_PIXELS = 1024
_MOST_WASTE = 8  # of memory or of work, as a factor, in a CPU's transposed convolution


def convolve(x: Node, weight: Node, sweeps: list[Sweep], dtype: DTypeLike | None) -> Node:
    """`weight` is [groups, outputs in a group, inputs in a group, *kernel]."""
    (x, weight), result, wanted = factors((x, weight), dtype)
    if not _wants_channels_last(x, weight):
        return _by_rows(x, weight, sweeps, result).cast(wanted)
    product = _by_channels(_moved(x, 1, -1), _moved(weight, 2, -1), sweeps, result)
    return _moved(product, -1, 1).cast(wanted)


def convolve_transposed(x: Node, weight: Node, sweeps: list[Sweep]) -> Node:
    """`weight` is [groups, inputs in a group, outputs in a group, *kernel]."""
    (x, weight), result, wanted = factors((x, weight), None)
    if _wants_channels_last(x, weight):
        pairs = zip(x.shape[2:], sweeps, strict=True)
        lengths = tuple((n - 1) * s.stride + s.span - s.before - s.after for n, s in pairs)
        product = _by_phases(_moved(x, 1, -1), _moved(weight, 2, -1), sweeps, lengths, result)
        return _moved(product, -1, 1).cast(wanted)
    # Stamps take `overlap` times the result's memory, and zeros `stride` times the work.
    stride = math.prod(sweep.stride for sweep in sweeps)
    overlap = math.prod(weight.shape[3:]) / stride
    if stride > _MOST_WASTE or (stride > 1 and overlap <= _MOST_WASTE):
        return _stamped(x, weight, sweeps, result).cast(wanted)
    for axis, sweep in enumerate(sweeps, 2):
        x = x.spaced(axis, sweep.stride)
    sweeps = [
        s._replace(stride=1, before=s.span - 1 - s.before, after=s.span - 1 - s.after)
        for s in sweeps
    ]
    weight = flipped(weight.swap(1, 2), range(3, len(weight.shape)))
    return _by_rows(x, weight, sweeps, result).cast(wanted)


def _wants_channels_last(x: Node, weight: Node) -> bool:
    return on_gpu(x) and weight.size > 0 and x.size > 0


def _by_rows(x: Node, weight: Node, sweeps: list[Sweep], dtype: DType) -> Node:
    (groups, outputs, inputs, *kernel), rank = weight.shape, len(sweeps)
    x = windows_of(x.reshape((x.shape[0], groups, 1, inputs, *x.shape[2:])), sweeps)
    weight = weight.reshape((1, groups, outputs, inputs, *[1] * rank, *kernel))
    product = x.dot(weight, [3, *range(-rank, 0)], dtype)
    return product.reshape((x.shape[0], groups * outputs, *x.shape[4:-rank]))


def _stamped(x: Node, weight: Node, sweeps: list[Sweep], dtype: DType) -> Node:
    """Each position of `x` times the whole kernel, added up where the strides put it."""
    (batch, _, *lengths), (groups, inputs, outputs, *kernel) = x.shape, weight.shape
    x = x.reshape((batch, groups, inputs, 1, *lengths, *[1] * len(kernel)))
    weight = weight.reshape((1, groups, inputs, outputs, *[1] * len(lengths), *kernel))
    total = x.dot(weight, [2], dtype).reshape((batch, groups * outputs, *lengths, *kernel))
    for axis, sweep in reversed(list(enumerate(sweeps, 2))):
        length = (total.shape[axis] - 1) * sweep.stride + sweep.span
        total = overlap_sum(total, (length, axis, sweep.stride, sweep.dilation))
    return padded(total, [(0, 0)] * 2 + [(-s.before, -s.after) for s in sweeps])


# Below, images are [batch, *lengths, channels] and weights [groups, outputs, *kernel, inputs].


def _moved(x: Node, axis: int, to: int) -> Node:
    order = list(range(len(x.shape)))
    moved = order.pop(axis)
    order.insert(to % len(x.shape), moved)
    return x.permute(order)


def _channels_last(x: Node, operand: bool) -> Node:
    return Node(Op.CHANNELS_LAST, x.dtype, x.shape, (x,), operand)


def _spare_channels(x: Node, groups: int, last: Sweep) -> int:
    """How many channels of zeros let a window be loaded 16 bytes at a time."""
    channels, pack = x.shape[-1], max(16 // x.dtype.itemsize, 1)
    along_row = (last.size, last.stride, last.before, x.shape[-2])
    # With one or two, the zeros would cost more than narrow loads do.
    if groups > 1 or channels < 3 or not channels % pack or not x.dtype.is_float:
        return 0
    whole = last.dilation == 1 and not any(n * channels % pack for n in along_row)
    return 0 if whole else -channels % pack


def _patches(x: Node, groups: int, sweeps: Sequence[Sweep]) -> Node:
    """[batch, *windows along each axis, groups, *kernel, inputs and any spare channels]."""
    x = x.pad_axis(len(x.shape) - 1, 0, _spare_channels(x, groups, sweeps[-1]))
    x = _channels_last(x, operand=True).reshape((*x.shape[:-1], groups, x.shape[-1] // groups))
    return _moved(windows_of(x, list(sweeps), kept=2), len(x.shape) - 1, -1)


def _depthwise_dot(left: Node, right: Node, groups: int, axes: range, dtype: DType) -> Node:
    """Plain sums, in which neighbouring threads take neighbouring places along `groups`."""
    wide = accumulator(left.dtype)
    left, right = (_moved(each, groups, -1).cast(wide) for each in (left, right))
    total = (left * right).sum(*(axis - (axis > groups) for axis in axes))
    return _moved(total.cast(dtype), -1, groups)


def _by_channels(x: Node, weight: Node, sweeps: Sequence[Sweep], dtype: DType) -> Node:
    (groups, outputs, *kernel, inputs), rank = weight.shape, len(sweeps)
    patches = _patches(x, groups, sweeps)
    places, depth = patches.shape[: rank + 1], patches.shape[rank + 2 :]
    filters = weight.pad_axis(rank + 2, 0, depth[-1] - inputs)
    if depthwise := groups > 1 == outputs == inputs:
        filters = _moved(_moved(filters, 0, -1).mark(Op.CONTIGUOUS), -1, 0)
    elif math.prod(kernel) > 1:
        filters = _channels_last(filters, operand=True)
    filters = filters.reshape((*[1] * len(places), groups, outputs, *depth))
    patches, axes = patches.reshape((*places, groups, 1, *depth)), range(rank + 3, 2 * rank + 4)
    if depthwise:
        product = _depthwise_dot(patches, filters, rank + 1, axes, dtype)
    else:
        product = patches.dot(filters, axes, dtype)
    result = _channels_last(product.reshape((*places, groups * outputs)), operand=False)
    return composite.composite("convolution", result, [x, weight], *sweeps)


def _divisible(x: Node) -> Node:
    """[*pixels, groups, rows, columns] with zeros after the pixels, if that lets a dot split them
    among its blocks."""
    pixels = math.prod(x.shape[:-3])
    if isinstance(pixels, Symbol) or pixels < _MANY_PIXELS:
        return x
    unit = min(1 << (pixels // 32).bit_length() - 1, 256)
    return x.reshape((pixels, *x.shape[-3:])).pad_axis(0, 0, -pixels % unit) if pixels % unit else x


@composite.gradient_of("convolution")
def _convolution(gradient: Node, output: Node, x: Node, weight: Node, *sweeps: Sweep) -> list[Node]:
    dtype, (groups, outputs, *_, inputs) = least_upper_dtype(output.dtype, x.dtype), weight.shape
    gradient, places = gradient.cast(dtype), gradient.shape[:-1]
    towards_x = _by_phases(gradient, weight.cast(dtype), sweeps, x.shape[1:-1], x.dtype)
    patches = _patches(x.cast(dtype), groups, sweeps)
    depth = patches.shape[len(places) + 1 :]
    # As one axis, a window stays in its order however the result is permuted.
    patches = patches.reshape((*places, groups, 1, math.prod(depth)))
    slopes = _channels_last(gradient, operand=True).reshape((*places, groups, outputs, 1))
    if groups > 1 == outputs == inputs:
        total = _depthwise_dot(slopes, patches, len(places), range(len(places)), weight.dtype)
    else:
        slopes, patches = _divisible(slopes), _divisible(patches)
        total = slopes.dot(patches, range(len(slopes.shape) - 3), weight.dtype)
    total = total.reshape((groups, outputs, *depth))
    return [towards_x, total.slice_axis(len(depth) + 1, Run(0, inputs))]


def _by_phases(
    x: Node, weight: Node, sweeps: Sequence[Sweep], lengths: Shape, dtype: DType
) -> Node:
    """The transpose of `_by_channels` on an image of `lengths`, itself a convolution.

    Outputs that lie a stride apart, a phase, meet the same taps of the kernel. So a convolution of
    stride 1 gives each phase as further channels, and a view interleaves them.
    """
    (groups, outputs, *_, inputs), rank = weight.shape, len(sweeps)
    inner, split, kept = [], [groups, outputs], []
    for axis, (sweep, length) in enumerate(zip(sweeps, lengths, strict=True), 1):
        size, stride, dilation, before, _ = sweep
        if groups > 1 and inputs == 1:  # zeros cost less than turning sums into dots
            x, stride = x.spaced(axis, stride), 1
        if stride > 1:
            weight, size, dilation = weight.spaced(axis + 1, dilation), sweep.span, 1
        taps, phases = ceil_div(size, stride), min(size, stride)
        spare = taps * phases - size
        # Where the kernel has room to start in phase 0, the last window is not mostly padding.
        shift = -before % stride if -before % stride <= spare else 0
        weight = weight.pad_axis(axis + 1, shift, spare - shift)
        first, start = divmod(before + shift, stride)
        after = first + ceil_div(start + length, stride) - x.shape[axis]
        inner.append(Sweep(taps, 1, dilation, (taps - 1) * dilation - first, after))
        split += [taps, phases]
        kept.append((stride, Run(start, length)))
    tap_axes, phase_axes = range(2, 2 * rank + 2, 2), range(3, 2 * rank + 2, 2)
    weight = flipped(weight.reshape((*split, inputs)), tap_axes)
    weight = weight.permute([0, *phase_axes, 2 * rank + 2, *tap_axes, 1])
    weight = weight.reshape((groups, math.prod(split[3::2]) * inputs, *split[2::2], outputs))
    if math.prod(split[3::2]) > 1:  # even with one tap, it is no longer a strided matrix
        weight = _channels_last(weight, operand=True)
    product = _by_channels(x, weight, inner, dtype)

    batch, *counts, _ = product.shape
    product = product.reshape((batch, *counts, groups, *split[3::2], inputs))
    order = [0, *range(1, 2 * rank, 2), 2 * rank + 1, *range(2, 2 * rank + 1, 2), 2 * rank + 2]
    product = product.permute(inverse(order))
    for axis, (stride, _) in enumerate(kept, 1):
        product = product.pad_axis(2 * axis, 0, stride - product.shape[2 * axis])
    whole = [count * stride for count, (stride, _) in zip(counts, kept, strict=True)]
    product = product.reshape((batch, *whole, groups * inputs))
    product = product.slice([Run(0, batch), *(run for _, run in kept), Run(0, groups * inputs)])
    return _channels_last(product, operand=False)
