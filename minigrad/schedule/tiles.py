"""A GPU dot's tiles, and which of them suit its operands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from minigrad.dtype import DType
from minigrad.helpers import ALLOW_TF32, ceil_div, round_up
from minigrad.ir.packed import RUN
from minigrad.schedule.target import Target

GPC = 17  # multiprocessors that share a way to the L2 cache: 16 or 18 on an H100
Shape = tuple[int, int, int, int]  # batch, M, N and K


class Dot(NamedTuple):
    """What decides a dot's kernel."""

    shape: Shape
    dtype: DType  # of the operands
    packed: bool = False  # whether it unpacks its right operand
    transposed: tuple[bool, bool] = (False, False)  # for each, whether K is its outer axis
    direct: bool = False  # whether its one right operand is plain, in aligned lines along K
    copied: bool = False  # whether an operand is no strided matrix, so that threads must copy it
    wide: bool = False  # whether its sums are stored in float32

    def split(self, parts: int) -> Dot:
        """With K in parts of whole steps. Zeros fill up the last."""
        batch, rows, columns, depth = self.shape
        depth = round_up(ceil_div(depth, parts), 1 if self.packed else 64)
        wide = self.wide or parts > 1
        return self._replace(shape=(batch * parts, rows, columns, depth), wide=wide)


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
_WIDTHS = {
    64: (16, 32, 48, 64, 96, 128, 192),
    128: (16, 32, 64, *range(80, 257, 16)),
    192: tuple(range(96, 193, 16)),
}
_HOPPER_TILES = (
    *(HopperTile(side, width) for side, own in _WIDTHS.items() for width in own if width >= 32),
    *(HopperTile(width, side, True) for side, own in _WIDTHS.items() for width in own),
)
_MOST_THIN_ROWS, _MOST_PLAIN_ROWS, _LEAST_PLAIN_SIDE = 16, 8, 2048
_LEAST_SEATED_BYTES = 1024  # along K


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
    plain = dot.dtype.is_half and not (dot.packed or dot.copied)  # others need more registers
    tiles = [tile for tile in _HOPPER_TILES if plain or tile.groups <= 2]
    if dot.packed:  # only the first operand can go from registers to the tensor cores
        return [tile for tile in tiles if tile.swapped and not dot.shape[3] % 64]
    if dot.dtype.is_fp8:  # its sums are held twice
        return [tile for tile in tiles if tile.width <= 192 or tile.width == 256]
    return tiles


def wants_seats(tile: Tile, dot: Dot, target: Target) -> bool:
    """Whether blocks should take the time to find their GPC, and then tiles like its others'."""
    _, rows, columns, depth = dot.shape
    shares = tile.rows < rows and tile.columns < columns and not dot.packed
    busy = 2 * tile.blocks(dot.shape) > target.processors
    return shares and busy and depth * dot.dtype.itemsize >= _LEAST_SEATED_BYTES
