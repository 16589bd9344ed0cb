"""Picks a GPU dot's tile from a small table, by a model of how long each would take.

A large dot has a block on each multiprocessor that takes tile after tile. A short one, as in
decoding or a brief prompt, mostly waits for memory. It has a block for each tile, with all the
loads in flight that shared memory can hold.
"""

from __future__ import annotations

from typing import NamedTuple

from minigrad.helpers import ALLOW_TF32, ceil_div, next_power_of_two
from minigrad.schedule.target import Target

Shape = tuple[int, int, int, int]  # batch, M, N and K


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int  # of one step along K, for two-byte operands
    warps: int
    stages: int
    resident: int = 0  # the most blocks for each multiprocessor, if there is a limit

    def blocks(self, shape: Shape) -> int:
        return shape[0] * ceil_div(shape[1], self.rows) * ceil_div(shape[2], self.columns)


TILES = (
    Tile(128, 256, 64, 8, 3),
    Tile(128, 128, 64, 8, 4),
    Tile(64, 128, 64, 4, 4),
    Tile(128, 64, 64, 4, 4),
    Tile(64, 64, 64, 4, 5),
    Tile(32, 64, 128, 4, 5),
    Tile(16, 64, 128, 4, 5),
    Tile(16, 32, 256, 2, 5),
    Tile(64, 16, 128, 4, 5),
)
# Each has as many stages as fit beside its other blocks, of which three stages allow `resident`.
SHORT_TILES = (
    Tile(16, 32, 256, 1, 6, 4),
    Tile(32, 32, 128, 2, 6, 4),
    Tile(32, 64, 128, 4, 6, 4),
    Tile(64, 32, 128, 4, 6, 3),
    Tile(64, 64, 128, 4, 6, 2),
    Tile(128, 64, 64, 4, 6, 3),
    Tile(128, 128, 64, 4, 6, 2),
    Tile(128, 256, 64, 8, 4, 1),
)
_MOST_SHORT_ROWS = 512

# Rough figures for one multiprocessor of an H100, in nanoseconds. Only their ratios matter.
_OPERATIONS = 5400
_CACHED_BYTES = 72
_STREAMED_BYTES = 28
_TILE_START = 1200
_LAUNCH = 1500
# The same, fitted to short dots.
_SHORT_CACHED_BYTES, _SHORT_STREAMED_BYTES, _SHORT_SUMMED_BYTES, _SHORT_LAUNCH = 43, 23, 5, 900


def _arithmetic(tile: Tile) -> float:
    """For each element of K."""
    return 2 * tile.rows * tile.columns / _OPERATIONS * (2 if tile.rows < 64 else 1)


def _time(tile: Tile, shape: Shape, itemsize: int, target: Target) -> float:
    _, rows, columns, depth = shape
    loaded = (min(tile.rows, rows) + min(tile.columns, columns)) * itemsize
    streamed = min(tile.columns, columns) * itemsize if rows <= tile.rows else 0
    step = max(_arithmetic(tile) * itemsize / 2, loaded / _CACHED_BYTES, streamed / _STREAMED_BYTES)
    finish = tile.rows * tile.columns * itemsize / _CACHED_BYTES
    return ceil_div(tile.blocks(shape), target.processors) * (step * depth + finish) + _TILE_START


def _short_time(tile: Tile, shape: Shape, target: Target) -> float:
    batch, _, columns, depth = shape
    step = max(_arithmetic(tile), (tile.rows + tile.columns) * 2 / _SHORT_CACHED_BYTES)
    finish = tile.rows * tile.columns * 2 / _CACHED_BYTES
    working = ceil_div(tile.blocks(shape), target.processors) * (step * depth + finish)
    streaming = batch * columns * depth * 2 / (_SHORT_STREAMED_BYTES * target.processors)
    return (working**4 + streaming**4) ** 0.25  # the two overlap, but not perfectly


def one_pass(itemsize: int) -> bool:
    """Otherwise float32 operands are split in two, in registers, and multiplied three times."""
    return itemsize == 2 or bool(ALLOW_TF32)


def is_short(shape: Shape, itemsize: int, target: Target) -> bool:
    few = shape[1] <= 64 or TILES[0].blocks(shape) <= target.processors
    return few and shape[1] <= _MOST_SHORT_ROWS and itemsize == 2 and target.capability >= 90


def _short_tile(shape: Shape, target: Target) -> Tile:
    tallest = max(next_power_of_two(shape[1]), 16)
    options = [tile for tile in SHORT_TILES if min(tallest, 64) <= tile.rows <= tallest]
    tile = min(options, key=lambda tile: _short_time(tile, shape, target))
    blocks = ceil_div(tile.blocks(shape), target.processors)
    room = target.shared_bytes // min(blocks, tile.resident) - 1500
    # Below 64 rows one stage is in registers.
    stages = room // ((tile.rows + tile.columns) * tile.depth * 2) + (tile.rows < 64)
    resident = blocks if blocks <= tile.resident else 0
    return tile._replace(stages=min(stages, tile.stages), resident=resident)


def choose_tile(shape: Shape, itemsize: int, target: Target) -> Tile:
    if is_short(shape, itemsize, target):
        return _short_tile(shape, target)
    widest = 64 if not one_pass(itemsize) else 256 if target.capability >= 90 else 128
    options = [tile for tile in TILES if tile.columns <= widest]
    return min(options, key=lambda tile: _time(tile, shape, itemsize, target))


def choose_splits(shape: Shape, itemsize: int, target: Target) -> int:
    """Into how many parts to cut K, so that a dot with few tiles still fills the GPU."""
    (batch, rows, columns, depth), short = shape, is_short(shape, itemsize, target)

    def cost(splits: int) -> float:
        parts = (batch * splits, rows, columns, depth // splits)
        partial_bytes = 2 * 4 * batch * splits * rows * columns / target.processors
        if short:
            product = _short_time(_short_tile(parts, target), parts, target)
            summing = _SHORT_LAUNCH + partial_bytes / _SHORT_SUMMED_BYTES
        else:
            product = _time(choose_tile(parts, itemsize, target), parts, itemsize, target)
            summing = _LAUNCH + partial_bytes / _STREAMED_BYTES
        return product + (summing if splits > 1 else 0)

    options = [n for n in (2, 3, 4, 6, 8, 16, 32) if depth % (8 * n) == 0 and depth // n >= 256]
    return min([1, *options], key=cost)
