"""A model of how long a GPU dot takes, and the choices that rest on it.

Its figures are an H100's, in nanoseconds and for one multiprocessor. Only their ratios matter.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from minigrad.helpers import ceil_div, next_power_of_two, round_up
from minigrad.schedule.target import Target
from minigrad.schedule.tiles import (
    GPC,
    Dot,
    HopperTile,
    Tile,
    TritonTile,
    hopper_tiles,
    is_thin,
    one_pass,
    triton_tiles,
    wants_seats,
)

_SPLITS = (*range(1, 13), 14, 16, 22, 32)
_LINE, _STRADDLING = 128, 1.6
_OPERATIONS = 6900
_CACHED_BYTES, _STREAMED_BYTES, _STORED_BYTES = 105, 20, 26
_SHORTEST_STEP, _UNPACKING_STEP = 150, 150  # along 64 elements of K
_NEXT_TILE, _LAUNCH, _SPLIT_FLOATS = 400, 1600, 4
# For each line of a step: into a multiprocessor, and out of the L2 cache into its GPC.
_LINE_TO_BLOCK, _LINE_TO_GPC = 0.84, 0.12


def _softly(*times: float, power: int = 4) -> float:
    """The time of things that overlap, but not perfectly."""
    return sum(each**power for each in times) ** (1 / power)


def _gpc_lines(tile: Tile, dot: Dot, target: Target, drift: float) -> float:
    """How many lines a GPC fetches in a step, if its blocks have drifted so far out of step."""
    (_, rows, columns, _), tall, wide = dot.shape, tile.rows, tile.columns
    blocks = GPC * min(tile.blocks(dot.shape) / target.processors, 1)
    apart = blocks * (min(tall, rows) + min(wide, columns))
    together = 0.23 * apart
    if wants_seats(tile, dot, target):  # they form a patch that is about square
        down, across = ceil_div(rows, tall), ceil_div(columns, wide)
        height = min(max(math.sqrt(blocks * wide / tall), blocks / across), down)
        together = 1.15 * (height * tall + blocks / height * wide)
    return together + drift * max(apart - together, 0)


def _fetching_time(tile: HopperTile, dot: Dot, target: Target) -> float:
    """For Hopper's dot, when both operands pass through shared memory."""
    (batch, rows, columns, depth), itemsize = dot.shape, dot.dtype.itemsize
    share, steps = tile.blocks(dot.shape) / target.processors, ceil_div(depth * itemsize, _LINE)
    waves, area = math.ceil(share), tile.rows * tile.columns
    finished = area * (4 if dot.wide else max(itemsize, 2))
    stages = (target.shared_bytes - finished * (waves > 1)) // ((tile.rows + tile.columns) * _LINE)

    # Blocks that ask for a line while it is on its way from memory get it more slowly.
    waiting = 1 + 0.06 * min(ceil_div(rows, tile.rows) - 1, 2) * (not dot.transposed[1])
    moved = batch * ((rows + waiting * columns) * depth + rows * columns) * itemsize
    streaming = moved / (21.4 * target.processors) / (1 + 2 * dot.copied)  # windows overlap
    if rows <= 32 and batch * columns <= 128 * target.processors:
        # Among a step's other kernels, a small dot streams sooner in wide tiles that fill the GPU.
        streaming *= 1.04 - 0.04 * share / waves * min(tile.columns / max(tile.rows, 64), 1)

    # Its result is turned round; it has fewer registers; its ring is three short stages.
    slower = 0.005 * tile.swapped + 0.015 * (tile.groups == 3 and waves > 1)
    products = area * _LINE / 6400 * (1 + slower + 0.045 * (stages <= 3 and tile.width < 256))
    # Blocks drift from one tile to the next, and as they wait for memory.
    starved = min(streaming / (waves * steps * products), 1) * min(steps / 128, 1)
    shared = _gpc_lines(tile, dot, target, 0.066 * min(waves - 1, 4) + 0.7 * starved)
    own: float = (min(tile.rows, rows) + min(tile.columns, columns)) * (1 + dot.copied)
    if dot.transposed[not tile.swapped] and tile.width % 64:  # in whole strips, at odd places
        own += round_up(tile.width, 64) * (3 if tile.width % 32 else 2.4) - tile.width
    elif depth * itemsize % _LINE and not all(dot.transposed):  # each fetch straddles two lines
        own, shared = own * _STRADDLING, shared * _STRADDLING
    step = _softly(products, own * _LINE_TO_BLOCK, shared * _LINE_TO_GPC, 125, power=6)
    step *= 1 + 0.1 * (tile.rows < min(rows, 64))  # so many blocks want the same lines at once

    # A wave that is not full runs faster, on the power that the others leave.
    working = (0.79 * waves + 0.21 * share) * (steps * step + 200)
    # With no room for a finished tile beside the next, each block starts and ends alone.
    working += finished / 45 * (1 if stages >= 3 else waves)
    return _softly(working, streaming, power=6)


def _loading_time(tile: Tile, dot: Dot, target: Target) -> float:
    """For Triton's dot, and for Hopper's when it unpacks."""
    (batch, rows, columns, depth), itemsize = dot.shape, dot.dtype.itemsize
    lines = min(tile.rows, rows) + min(tile.columns, columns) / (4 if dot.packed else 1)
    area = tile.rows * tile.columns * (2 if isinstance(tile, TritonTile) and tile.rows < 64 else 1)
    if depth * itemsize % _LINE and not all(dot.transposed):
        lines *= _STRADDLING
    step = _softly(64 * area * itemsize / _OPERATIONS, 64 * lines * itemsize / _CACHED_BYTES)
    waves: float = ceil_div(tile.blocks(dot.shape), target.processors)
    if not one_pass(dot.dtype):  # it takes two blocks to keep a multiprocessor busy
        step, waves = step * _SPLIT_FLOATS, max(waves, 1.75)
    if isinstance(tile, HopperTile):  # narrow blocks share a multiprocessor
        step = max(_softly(step, _UNPACKING_STEP * tile.groups), _SHORTEST_STEP * 1.5 / waves)
    else:
        step = max(step, _SHORTEST_STEP * itemsize / 2)
    if tile.rows < min(rows, 32):
        step *= 1.2
    last = tile.rows * tile.columns * itemsize / _STORED_BYTES
    working = waves * (ceil_div(depth, 64) * step + _NEXT_TILE) + last
    shared = 0.25 if dot.packed else 0.85 + 0.15 * min(ceil_div(rows, tile.rows), 4)
    moved = batch * ((rows + columns * shared) * depth + rows * columns)
    return _softly(working, moved * itemsize / (_STREAMED_BYTES * target.processors))


def time_of(tile: Tile, dot: Dot, target: Target) -> float:
    if isinstance(tile, HopperTile) and not dot.packed:
        return _fetching_time(tile, dot, target)
    return _loading_time(tile, dot, target)


def fastest_tile(tiles: Sequence[Tile], dots: list[Dot], target: Target) -> Tile:
    """For any of `dots`, which are the sizes that one kernel may have at run time."""
    if dots[0].packed and isinstance(tiles[0], TritonTile):  # each tile of rows unpacks again
        tallest = max(next_power_of_two(dots[-1].shape[1]), 16)
        return max((tile for tile in tiles if tile.rows <= tallest), key=lambda tile: tile.rows)
    return min(tiles, key=lambda tile: sum(time_of(tile, dot, target) for dot in dots))


@functools.lru_cache(1024)  # a model's layers repeat their shapes
def _fastest_split(dot: Dot, options: tuple[int, ...], target: Target, one_pass: bool) -> int:
    """`one_pass` follows a setting, so it must be part of the key."""

    def cost(splits: int) -> float:
        parts = dot.split(splits)
        tile = fastest_tile(hopper_tiles(parts, target) or triton_tiles(parts), [parts], target)
        passing = 8 * math.prod(parts.shape[:3]) / target.processors / _STREAMED_BYTES
        fetches = isinstance(tile, HopperTile) and not dot.packed
        summing = 360 + 0.9 * passing if fetches else _LAUNCH + passing
        return time_of(tile, parts, target) + summing * (splits > 1)

    worth = [n for n in options if n == 1 or dot.shape[3] // n >= 256 and not is_thin(dot, target)]
    return min(worth, key=cost)


def choose_splits(dot: Dot, target: Target) -> int:
    """Into how many parts to cut K, so that a dot with few tiles still fills the GPU."""
    depth = dot.shape[3]
    if dot.packed or dot.dtype.is_fp8:  # their words and scales cannot be padded
        options = tuple(n for n in _SPLITS if n == 1 or depth % (128 * n) == 0)
    else:
        options = tuple(n for n in _SPLITS if n == 1 or (n - 1) * dot.split(n).shape[3] < depth)
    fastest = _fastest_split(dot, options, target, one_pass(dot.dtype))
    return target.choose("split K", options, fastest)
