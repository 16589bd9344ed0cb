"""A GPU dot's tiles, and a model of how long each would take.

A large dot has a block on each multiprocessor that takes tile after tile. A short one, as in
decoding or a brief prompt, mostly waits for memory. It has a block for each tile, with all the
loads in flight that shared memory can hold.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from minigrad.dtype import DType
from minigrad.helpers import ALLOW_TF32, ceil_div, next_power_of_two
from minigrad.ir.packed import RUN
from minigrad.schedule.target import Target

Shape = tuple[int, int, int, int]  # batch, M, N and K


class Tile(NamedTuple):
    kind: Literal["large", "short", "packed"]
    rows: int
    columns: int
    depth: int  # of one step along K, for two-byte operands
    warps: int
    stages: int  # at the most
    resident: int = 0  # up to so many blocks for each multiprocessor, they are spread evenly

    def blocks(self, shape: Shape) -> int:
        return shape[0] * ceil_div(shape[1], self.rows) * ceil_div(shape[2], self.columns)


LARGE_TILES = (
    Tile("large", 128, 256, 64, 8, 3),
    Tile("large", 128, 128, 64, 8, 4),
    Tile("large", 64, 128, 64, 4, 4),
    Tile("large", 128, 64, 64, 4, 4),
    Tile("large", 64, 64, 64, 4, 5),
    Tile("large", 32, 64, 128, 4, 5),
    Tile("large", 16, 64, 128, 4, 5),
    Tile("large", 16, 32, 256, 2, 5),
    Tile("large", 64, 16, 128, 4, 5),
)
# Each has as many stages as fit beside its other blocks, of which three stages allow `resident`.
SHORT_TILES = (
    Tile("short", 16, 32, 256, 1, 6, 4),
    Tile("short", 32, 32, 128, 2, 6, 4),
    Tile("short", 32, 64, 128, 4, 6, 4),
    Tile("short", 64, 32, 128, 4, 6, 3),
    Tile("short", 64, 64, 128, 4, 6, 2),
    Tile("short", 128, 64, 64, 4, 6, 3),
    Tile("short", 128, 128, 64, 4, 6, 2),
    Tile("short", 128, 256, 64, 8, 4, 1),
)
PACKED_TILES = tuple(Tile("packed", rows, 64, 128, 4, 3, 2) for rows in (16, 32, 64, 128))
_MOST_SHORT_ROWS, _MOST_THIN_ROWS = 512, 32
_SPLITS = (1, 2, 3, 4, 6, 8, 16, 32)

# Rough figures for one multiprocessor of an H100, in nanoseconds. Only their ratios matter.
_OPERATIONS = 5400
_CACHED_BYTES = 72
_STREAMED_BYTES = 28
_TILE_START = 1200
_LAUNCH = 1500
# The same, fitted to short dots.
_SHORT_CACHED_BYTES, _SHORT_STREAMED_BYTES, _SHORT_SUMMED_BYTES, _SHORT_LAUNCH = 43, 23, 5, 900


class Dot(NamedTuple):
    """What decides a dot's kernel."""

    shape: Shape
    dtype: DType  # of the operands
    packed: bool  # whether it unpacks its right operand

    def split(self, parts: int) -> Dot:
        batch, rows, columns, depth = self.shape
        return self._replace(shape=(batch * parts, rows, columns, depth // parts))


def one_pass(dtype: DType) -> bool:
    """Otherwise float32 operands are split in two, in registers, and multiplied three times."""
    return dtype.itemsize == 2 or bool(ALLOW_TF32)


def can_be_thin(dot: Dot, target: Target) -> bool:
    """Whether it can go from memory to the tensor cores through registers alone."""
    return dot.packed and dot.dtype.is_half and not dot.shape[3] % RUN and target.capability >= 80


def is_thin(dot: Dot, target: Target) -> bool:
    return dot.shape[1] <= _MOST_THIN_ROWS and can_be_thin(dot, target)


def valid_tiles(dot: Dot, target: Target) -> list[Tile]:
    if dot.packed:
        return [tile for tile in PACKED_TILES if tile.rows * dot.dtype.itemsize <= 256]
    hopper = target.capability >= 90
    widest = 64 if not one_pass(dot.dtype) else 256 if hopper else 128
    short = SHORT_TILES if hopper and dot.dtype.itemsize == 2 else ()
    return [tile for tile in (*LARGE_TILES, *short) if tile.columns <= widest]


def _arithmetic(tile: Tile) -> float:
    """For each element of K."""
    return 2 * tile.rows * tile.columns / _OPERATIONS * (2 if tile.rows < 64 else 1)


def _time(tile: Tile, dot: Dot, target: Target) -> float:
    (batch, rows, columns, depth), itemsize = dot.shape, dot.dtype.itemsize
    waves = ceil_div(tile.blocks(dot.shape), target.processors)
    finish = tile.rows * tile.columns * itemsize / _CACHED_BYTES
    if tile.kind == "short":
        step = max(_arithmetic(tile), (tile.rows + tile.columns) * 2 / _SHORT_CACHED_BYTES)
        streaming = batch * columns * depth * 2 / (_SHORT_STREAMED_BYTES * target.processors)
        # The two overlap, but not perfectly.
        return ((waves * (step * depth + finish)) ** 4 + streaming**4) ** 0.25
    loaded = (min(tile.rows, rows) + min(tile.columns, columns)) * itemsize
    streamed = min(tile.columns, columns) * itemsize if rows <= tile.rows else 0
    step = max(_arithmetic(tile) * itemsize / 2, loaded / _CACHED_BYTES, streamed / _STREAMED_BYTES)
    return waves * (step * depth + finish) + _TILE_START


def _is_short(shape: Shape, target: Target) -> bool:
    few = shape[1] <= 64 or LARGE_TILES[0].blocks(shape) <= target.processors
    return few and shape[1] <= _MOST_SHORT_ROWS


def fastest_tile(dot: Dot, target: Target, short: bool | None = None) -> Tile:
    tiles, tallest = valid_tiles(dot, target), max(next_power_of_two(dot.shape[1]), 16)
    if dot.packed:  # each tile of rows unpacks the matrix again
        return max(tile for tile in tiles if tile.rows <= tallest)
    fitting = [t for t in tiles if t.kind == "short" and min(tallest, 64) <= t.rows <= tallest]
    if not (fitting and (_is_short(dot.shape, target) if short is None else short)):
        fitting = [tile for tile in tiles if tile.kind == "large"]
    return min(fitting, key=lambda tile: _time(tile, dot, target))


def _fastest_split(dot: Dot, options: list[int], target: Target) -> int:
    (batch, rows, columns, depth), whole = dot.shape, fastest_tile(dot, target)
    if is_thin(dot, target):
        return 1
    if dot.packed:
        most = min(whole.resident * target.processors // whole.blocks(dot.shape), 8)
        return max([n for n in (2, 4, 8) if n <= most and not depth % (n * whole.depth)], default=1)

    def cost(splits: int) -> float:
        parts, short = dot.split(splits), whole.kind == "short"
        partial_bytes = 2 * 4 * batch * splits * rows * columns / target.processors
        if short:
            summing = _SHORT_LAUNCH + partial_bytes / _SHORT_SUMMED_BYTES
        else:
            summing = _LAUNCH + partial_bytes / _STREAMED_BYTES
        return _time(fastest_tile(parts, target, short), parts, target) + summing * (splits > 1)

    return min([n for n in options if n == 1 or depth // n >= 256], key=cost)


def choose_splits(dot: Dot, target: Target) -> int:
    """Into how many parts to cut K, so that a dot with few tiles still fills the GPU."""
    options = [n for n in _SPLITS if n == 1 or dot.shape[3] % (8 * n) == 0]
    return target.choose("split K", options, _fastest_split(dot, options, target))
