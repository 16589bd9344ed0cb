"""Windows that slide over several axes, for convolution and pooling."""

from __future__ import annotations

from typing import NamedTuple

from minigrad.helpers import ceil_div
from minigrad.ir.node import Node, Shape
from minigrad.runtime.devices import Device
from minigrad.tensor.checks import OperandError, Sizes, describe, integers, per_axis
from minigrad.tensor.joining import padded, pairs_from_last


class Sweep(NamedTuple):
    """How a window moves along one axis."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def rounded_up(self, length: int) -> Sweep:
        """With padding for a last, partial window, unless that would start in the padding."""
        steps = ceil_div(length + self.before + self.after - self.span, self.stride)
        if steps * self.stride >= length + self.before:
            steps -= 1
        return self._replace(after=steps * self.stride + self.span - length - self.before)


def to_sweeps(
    name: str, kernel: Shape, stride: Sizes, dilation: Sizes, padding: Sizes
) -> list[Sweep]:
    """`padding` is one width, one for each axis, or two for each from the last axis backwards."""
    count = len(kernel)
    widths = integers(name, padding if isinstance(padding, tuple | list) else [padding] * count)
    if not count or len(widths) not in (count, 2 * count):
        raise OperandError(f"{name}: padding={padding!r} does not fit a window of {kernel}")
    columns = (
        per_axis(name, "kernel_size", kernel, count, 1),
        per_axis(name, "stride", kernel if stride is None else stride, count, 1),
        per_axis(name, "dilation", dilation, count, 1),
        [(width, width) for width in widths] if len(widths) == count else pairs_from_last(widths),
    )
    return [Sweep(size, step, gap, *pads) for size, step, gap, pads in zip(*columns, strict=True)]


def on_gpu(x: Node) -> bool:
    return Device[x.device].target.kind == "cuda"


def check_fit(name: str, x: Node, sweeps: list[Sweep]) -> None:
    lead = len(x.shape) - len(sweeps)
    if lead < 0 or any(
        length + sweep.before + sweep.after < sweep.span
        for length, sweep in zip(x.shape[lead:], sweeps, strict=True)
    ):
        spans = [sweep.span for sweep in sweeps]
        raise OperandError(f"{name}: a window spanning {spans} does not fit in {describe(x)}")


def windows_of(x: Node, sweeps: list[Sweep], fill: float = 0, kept: int = 0) -> Node:
    """[..., *lengths, *kept axes] as [..., *windows along each, *kept, *places within a window]."""
    lead = len(x.shape) - len(sweeps) - kept
    widths = [(sweep.before, sweep.after) for sweep in sweeps]
    x = padded(x, [(0, 0)] * lead + widths + [(0, 0)] * kept, fill)
    for axis, sweep in enumerate(sweeps, lead):
        x = x.window(axis, sweep.size, sweep.stride, sweep.dilation)
    return x
