"""Operands that the copy engine can fetch, and their tiles in shared memory."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

from minigrad.codegen.extents import limit_on
from minigrad.codegen.hopper.printer import LINE, HopperPrinter
from minigrad.codegen.program import TensorMap
from minigrad.dtype import DType
from minigrad.helpers import ceil_div, round_up
from minigrad.ir import scalar
from minigrad.ir.index import TRUE, ZERO, Expr, alignment, number, stride_of, terms_of
from minigrad.ir.ops import Op

T = TypeVar("T")


def as_stored(pair: tuple[T, T], transposed: bool) -> tuple[T, T]:
    """What a matrix has for its two axes, with that of its lines first."""
    return (pair[1], pair[0]) if transposed else pair


class Matrix(NamedTuple):
    """Lines that lie evenly apart, from a start that may be any expression of the batch."""

    parameter: int
    dtype: DType
    transposed: bool  # whether its neighbours in memory are on the first axis
    sizes: tuple[int, int]
    stride: int  # along the other axis
    start: Expr
    present: Expr  # otherwise it is all zeros
    limits: tuple[list[Expr], list[Expr]]  # on each axis, run-time places where it turns to zeros
    corner: tuple[Expr, Expr] = (ZERO, ZERO)  # in a larger one, which `sizes` and `start` describe


def matrix_of(value: Expr, axes: tuple[Expr, Expr], sizes: tuple[int, int]) -> Matrix | None:
    """What `value` loads as the variables `axes` vary, if the copy engine can address that."""
    if value.op is not Op.LOAD:
        return None
    (index, mask), ends, present = value.sources, list(sizes), TRUE
    limits: tuple[list[Expr], list[Expr]] = [], []
    for test in scalar.conjuncts(mask):
        places = [place for place, axis in enumerate(axes) if axis.arg in test.names]
        if not places:
            present = scalar.both(present, test)
        elif len(places) > 1 or not (limit := limit_on(test, axes[places[0]])):
            return None
        elif limit.op is Op.CONSTANT and limit.arg > 0:  # the engine pads with zeros by itself
            ends[places[0]] = min(ends[places[0]], limit.arg)
        else:
            limits[places[0]].append(limit)
    first, second = (stride_of(index, axis) or 0 for axis in axes)
    if min(first, second) != 1:
        return None
    start, unit = index - axes[0] * first - axes[1] * second, 16 // value.dtype.itemsize
    if max(first, second) % unit or alignment(start) % unit or start.low < 0:
        return None
    stride, whole = max(first, second), (ends[0], ends[1])
    matrix = Matrix(value.arg, value.dtype, second != 1, whole, stride, start, present, limits)
    return _within_larger(_within_larger(matrix, 0), 1)


def _within_larger(matrix: Matrix, axis: int) -> Matrix:
    """A matrix may start anywhere on an axis of a larger one, and stop where that does: an expert's
    rows, or a part of K. The copy engine is given the larger, so that it reads nothing past it."""

    def on_axis(pair: tuple[T, T], value: T) -> tuple[T, T]:
        return (pair[0], value) if axis else (value, pair[1])

    stride = matrix.stride if axis == matrix.transposed else 1
    for limit in matrix.limits[axis]:
        size, offset = limit.high, number(limit.high) - limit
        start = matrix.start - offset * stride
        aligned = alignment(offset * stride) * matrix.dtype.itemsize % 16 == 0
        cancels = terms_of(start)[0].keys().isdisjoint(terms_of(offset)[0])
        if cancels and aligned and size > 0 <= start.low:
            others = [each for each in matrix.limits[axis] if each is not limit]
            others += [number(matrix.sizes[axis])] * (matrix.sizes[axis] < size)
            return matrix._replace(
                sizes=on_axis(matrix.sizes, size),
                start=start,
                limits=on_axis(matrix.limits, others),
                corner=on_axis(matrix.corner, offset),
            )
    return matrix


class Boxes:
    """Fetches tiles of a matrix, of a `shape` that is given in the order of its axes.

    A tile is kept as strips that are one swizzled line wide.
    """

    def __init__(self, out: HopperPrinter, matrix: Matrix, shape: tuple[int, int]) -> None:
        self.out, self.matrix, self.transposed = out, matrix, matrix.transposed
        (self.lines, along), size = as_stored(shape, self.transposed), matrix.dtype.itemsize
        self.unit, self.wide = alignment(matrix.start) or 16, LINE // size
        self.strips, self.strip_bytes = ceil_div(along, self.wide), round_up(self.lines, 8) * LINE
        self.nbytes, self.fetched = self.strips * self.strip_bytes, self.strips * self.lines * LINE
        self.map = out.tensor_map(
            TensorMap(
                matrix.parameter,
                (*as_stored(matrix.sizes, not self.transposed), matrix.start.high // self.unit + 1),
                (matrix.stride * size, self.unit * size),
                (self.wide, self.lines),
            )
        )

    def _boxes(self, first: str, second: str) -> list[str]:
        out, start, present = self.out, self.matrix.start, self.matrix.present
        first, second = (
            own if offset is ZERO else f"{own} + (int){out(offset)}"
            for own, offset in zip((first, second), self.matrix.corner, strict=True)
        )
        line, along = as_stored((first, second), self.transposed)
        layer = out(start // self.unit)
        layer = layer if present is TRUE else f"{out(present)} ? {layer} : -1"
        return [
            f"{self.map}, {along} + {i * self.wide}, {line}, {layer}" for i in range(self.strips)
        ]

    def fetch(self, to: str, first: str, second: str, barrier: str, streamed: bool = False) -> None:
        call = "stream_box" if streamed else "fetch_box"
        for i, box in enumerate(self._boxes(first, second)):
            self.out.line(f"{call}({to} + {i * self.strip_bytes}, {box}, {barrier});")

    def add(self, source: str, first: str, second: str) -> None:
        for i, box in enumerate(self._boxes(first, second)):
            self.out.line(f"add_box({box}, {source} + {i * self.strip_bytes});")

    def clear_rest(self, tile: str, first: str, second: str, limit: str = "") -> None:
        """A warpgroup zeroes what a tile has past the run-time limits, and past `limit` on the
        first axis. A tensor map cannot, as its sizes are fixed."""
        out, starts, kept = self.out, (first, second), []
        for axis, limits in enumerate(self.matrix.limits):
            text = "1024LL"
            for end in [*map(out, limits), *[limit] * (bool(limit) and not axis)]:
                text = f"min({text}, (i64){end} - {starts[axis]})"
            kept.append(f"(int)max({text}, 0LL)")
        if limit or any(self.matrix.limits):
            lines, along = as_stored((kept[0], kept[1]), self.transposed)
            arguments = f"{tile}, {lines}, {along} * {LINE // self.wide}, warp / 4"
            out.line(f"clear_rest<{self.strip_bytes // LINE}, {self.strips}>({arguments});")


def descriptor(at: str, strip_bytes: int, flipped: bool) -> str:
    """For a tile whose lines run along the summed axis or, if it is `flipped`, across it."""
    return f"tile_at({at}, {strip_bytes})" if flipped else f"tile_at({at})"


def slice_offset(step: str, strip_bytes: int, flipped: bool) -> str:
    """What to add to a descriptor for one product's part of the summed axis."""
    return f"{step} * {LINE}" if flipped else f"{step} / 4 * {strip_bytes // 16} + {step} % 4 * 2"
