"""A GPU dot's tiles, and a model of how long each would take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from minigrad.dtype import DType
from minigrad.helpers import ALLOW_TF32, ceil_div, next_power_of_two, round_up
from minigrad.ir.packed import RUN
from minigrad.schedule.target import Target

Shape = tuple[int, int, int, int]  # batch, M, N and K


class Dot(NamedTuple):
    """What decides a dot's kernel."""

    shape: Shape
    dtype: DType  # of the operands
    packed: bool = False  # whether it unpacks its right operand
    transposed: tuple[bool, bool] = (False, False)  # for each, whether K is its outer axis
    direct: bool = False  # whether its one right operand is plain, in aligned lines along K

    def split(self, parts: int) -> Dot:
        """With K in parts of whole steps. Zeros fill up the last."""
        batch, rows, columns, depth = self.shape
        depth = round_up(ceil_div(depth, parts), 1 if self.packed else 64)
        return self._replace(shape=(batch * parts, rows, columns, depth))


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int

    def blocks(self, shape: Shape) -> int:
        return shape[0] * ceil_div(shape[1], self.rows) * ceil_div(shape[2], self.columns)


@dataclass(frozen=True)
class TritonTile(Tile):
    depth: int  # of one step along K, for two-byte operands
    warps: int
    stages: int  # at the most


@dataclass(frozen=True)
class HopperTile(Tile):
    """The tensor cores take 64 lines of one operand for each warpgroup, and any multiple of 16 of
    the other. The first is the left operand, unless the tile is `swapped`."""

    swapped: bool = False

    @property
    def groups(self) -> int:
        return (self.columns if self.swapped else self.rows) // 64

    @property
    def width(self) -> int:
        return self.rows if self.swapped else self.columns


_TRITON_TILES = (
    TritonTile(128, 128, 64, 8, 4),
    TritonTile(64, 128, 64, 4, 4),
    TritonTile(128, 64, 64, 4, 4),
    TritonTile(64, 64, 64, 4, 5),
    TritonTile(32, 64, 128, 4, 5),
    TritonTile(16, 64, 128, 4, 5),
    TritonTile(16, 32, 256, 4, 5),
    TritonTile(64, 16, 128, 4, 5),
)
_PACKED_TILES = tuple(TritonTile(rows, 64, 128, 4, 3) for rows in (16, 32, 64, 128))
_WIDTHS = {64: (16, 32, 48, 64, 96, 128, 192), 128: (16, 32, 64, *range(96, 257, 16))}
_HOPPER_TILES = (
    *(HopperTile(side, width) for side, own in _WIDTHS.items() for width in own if width >= 32),
    *(HopperTile(width, side, True) for side, own in _WIDTHS.items() for width in own),
)
_MOST_PLAIN_ROWS, _LEAST_PLAIN_SIDE = 8, 2048
_MOST_THIN_ROWS, _SPLITS = 16, (*range(1, 13), 14, 16, 22, 32)

# For one multiprocessor of an H100, in nanoseconds. Only their ratios matter.
_OPERATIONS = 6900
_CACHED_BYTES, _STREAMED_BYTES, _STORED_BYTES = 105, 20, 26
_SHORTEST_STEP, _UNPACKING_STEP = 150, 150  # along 64 elements of K
_NEXT_TILE, _LAUNCH = 400, 1600
_MOST_KEPT_BYTES = 96 << 10  # of a finished tile, beside three stages for the next
_LINE, _STRADDLING, _SPLIT_FLOATS = 128, 1.6, 4


def one_pass(dtype: DType) -> bool:
    """Otherwise float32 operands are split in two, in registers, and multiplied three times."""
    return dtype.itemsize <= 2 or bool(ALLOW_TF32)


def can_be_thin(dot: Dot) -> bool:
    """Whether it can go from memory to the tensor cores through registers alone."""
    unit = RUN if dot.packed else 4 * RUN
    return (dot.packed or dot.direct) and dot.dtype.is_half and not dot.shape[3] % unit


def is_thin(dot: Dot, target: Target) -> bool:
    (batch, rows, columns, depth), hopper = dot.shape, bool(hopper_tiles(dot, target))
    most = _MOST_THIN_ROWS if hopper else 2 * _MOST_THIN_ROWS
    if not dot.packed:  # small blocks start and end sooner than a ring of tiles
        most = _MOST_PLAIN_ROWS * (hopper and min(batch * columns, depth) >= _LEAST_PLAIN_SIDE)
    return rows <= most and can_be_thin(dot)


def unpacking_span(dot: Dot) -> int:
    """On Hopper, so much of K is unpacked at a time, a quarter of it by each of four threads."""
    return 64 if dot.shape[3] % 128 else 128


def triton_tiles(dot: Dot) -> list[TritonTile]:
    if dot.packed:
        return [tile for tile in _PACKED_TILES if tile.rows * dot.dtype.itemsize <= 256]
    return [tile for tile in _TRITON_TILES if tile.columns <= 64 or one_pass(dot.dtype)]


def hopper_tiles(dot: Dot, target: Target) -> list[HopperTile]:
    if target.capability != 90 or not one_pass(dot.dtype):
        return []
    if not dot.dtype.is_half and (dot.packed or any(dot.transposed)):
        return []
    if dot.packed:  # only the first operand can go from registers to the tensor cores
        return [tile for tile in _HOPPER_TILES if tile.swapped and not dot.shape[3] % 64]
    if dot.dtype.is_fp8:  # its sums are held twice
        return [tile for tile in _HOPPER_TILES if tile.width <= 192 or tile.width == 256]
    return list(_HOPPER_TILES)


def time_of(tile: Tile, dot: Dot, target: Target) -> float:
    (batch, rows, columns, depth), itemsize = dot.shape, dot.dtype.itemsize
    lines = min(tile.rows, rows) + min(tile.columns, columns) / (4 if dot.packed else 1)
    if isinstance(tile, HopperTile) and dot.transposed[not tile.swapped] and tile.width % 64:
        lines += round_up(tile.width, 64) * _STRADDLING - tile.width  # it comes in strips of 64
    area = tile.rows * tile.columns * (2 if isinstance(tile, TritonTile) and tile.rows < 64 else 1)
    if depth * itemsize % _LINE and not all(dot.transposed):  # each fetch straddles two lines
        lines *= _STRADDLING
    step = _softly(64 * area * itemsize / _OPERATIONS, 64 * lines * itemsize / _CACHED_BYTES)
    waves: float = ceil_div(tile.blocks(dot.shape), target.processors)
    if not one_pass(dot.dtype):  # it takes two blocks to keep a multiprocessor busy
        step, waves = step * _SPLIT_FLOATS, max(waves, 1.75)
    elif isinstance(tile, HopperTile) and not dot.packed:
        # Its result is turned round; or it leaves room for only three stages, and short ones.
        step *= 1 + 0.02 * tile.swapped + 0.05 * (waves > 1 and 208 < tile.width < 256)
    if dot.packed and isinstance(tile, HopperTile):  # narrow blocks share a multiprocessor
        step = max(_softly(step, _UNPACKING_STEP * tile.groups), _SHORTEST_STEP * 1.5 / waves)
    else:
        step = max(step, _SHORTEST_STEP * itemsize / 2)
    if tile.rows < min(rows, 32):  # so many blocks ask for the same lines at once
        step *= 1.2
    last = tile.rows * tile.columns * itemsize / _STORED_BYTES
    if tile.rows * tile.columns * itemsize > _MOST_KEPT_BYTES:  # each block starts and ends alone
        last *= 1.5 * waves - 0.5
    working = waves * (ceil_div(depth, 64) * step + _NEXT_TILE) + last
    # Blocks that ask for a line while it is on its way from memory get it more slowly.
    shared = 0.25 if dot.packed else 0.85 + 0.15 * min(ceil_div(rows, tile.rows), 4)
    moved = batch * ((rows + columns * shared) * depth + rows * columns)
    return _softly(working, moved * itemsize / (_STREAMED_BYTES * target.processors))


def _softly(one: float, other: float) -> float:
    """The time of two things that overlap, but not perfectly."""
    return (one**4 + other**4) ** 0.25


def fastest_tile(tiles: Sequence[Tile], dots: list[Dot], target: Target) -> Tile:
    """For any of `dots`, which are the sizes that one kernel may have at run time."""
    if dots[0].packed and isinstance(tiles[0], TritonTile):  # each tile of rows unpacks again
        tallest = max(next_power_of_two(dots[-1].shape[1]), 16)
        return max((tile for tile in tiles if tile.rows <= tallest), key=lambda tile: tile.rows)
    return min(tiles, key=lambda tile: sum(time_of(tile, dot, target) for dot in dots))


def choose_splits(dot: Dot, target: Target) -> int:
    """Into how many parts to cut K, so that a dot with few tiles still fills the GPU."""
    batch, rows, columns, depth = dot.shape
    if dot.packed or dot.dtype.is_fp8:  # their scales and words cannot be padded
        options = [n for n in _SPLITS if n == 1 or depth % (128 * n) == 0]
    else:
        options = [n for n in _SPLITS if n == 1 or (n - 1) * dot.split(n).shape[3] < depth]

    def cost(splits: int) -> float:
        parts = dot.split(splits)
        tiles = hopper_tiles(parts, target) or triton_tiles(parts)
        partial_bytes = 2 * 4 * batch * splits * rows * columns / target.processors
        summing = (_LAUNCH + partial_bytes / _STREAMED_BYTES) * (splits > 1)
        return time_of(fastest_tile(tiles, [parts], target), parts, target) + summing

    worth = [n for n in options if n == 1 or depth // n >= 256 and not is_thin(dot, target)]
    return target.choose("split K", options, min(worth, key=cost))
