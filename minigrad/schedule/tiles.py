"""Picks a GPU dot's tile from a small table, by a model of how long each would take."""

from __future__ import annotations

from typing import NamedTuple

from minigrad.helpers import ALLOW_TF32, ceil_div
from minigrad.schedule.target import Target


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int  # of one step along K, for two-byte operands
    warps: int
    stages: int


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

# Rough figures for one multiprocessor of an H100, in nanoseconds. Only their ratios matter.
_OPERATIONS = 5400
_CACHED_BYTES = 72
_STREAMED_BYTES = 28
_TILE_START = 1200
_LAUNCH = 1500


def _time(tile: Tile, shape: tuple[int, int, int, int], itemsize: int, target: Target) -> float:
    batch, rows, columns, depth = shape
    count = batch * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
    loaded = (min(tile.rows, rows) + min(tile.columns, columns)) * itemsize
    streamed = min(tile.columns, columns) * itemsize if rows <= tile.rows else 0
    arithmetic = 2 * tile.rows * tile.columns / _OPERATIONS * (2 if tile.rows < 64 else 1)
    step = max(arithmetic * itemsize / 2, loaded / _CACHED_BYTES, streamed / _STREAMED_BYTES)
    finish = tile.rows * tile.columns * itemsize / _CACHED_BYTES
    return ceil_div(count, target.processors) * (step * depth + finish) + _TILE_START


def one_pass(itemsize: int) -> bool:
    """Otherwise float32 operands are split in two, in registers, and multiplied three times."""
    return itemsize == 2 or bool(ALLOW_TF32)


def _candidates(itemsize: int, target: Target) -> list[Tile]:
    widest = 64 if not one_pass(itemsize) else 256 if target.capability >= 90 else 128
    return [tile for tile in TILES if tile.columns <= widest]


def choose_tile(shape: tuple[int, int, int, int], itemsize: int, target: Target) -> Tile:
    """`shape` is (batch, M, N, K)."""
    return min(_candidates(itemsize, target), key=lambda t: _time(t, shape, itemsize, target))


def choose_splits(shape: tuple[int, int, int, int], itemsize: int, target: Target) -> int:
    """Into how many parts to cut K, so that a dot with few tiles still fills the GPU."""
    batch, rows, columns, depth = shape

    def cost(splits: int) -> float:
        parts = (batch * splits, rows, columns, depth // splits)
        best = _time(choose_tile(parts, itemsize, target), parts, itemsize, target)
        partial_bytes = 2 * 4 * batch * splits * rows * columns
        summing = _LAUNCH + partial_bytes / (_STREAMED_BYTES * target.processors)
        return best + (summing if splits > 1 else 0)

    options = [n for n in (2, 3, 4, 6, 8, 16, 32) if depth % (8 * n) == 0 and depth // n >= 256]
    return min([1, *options], key=cost)
