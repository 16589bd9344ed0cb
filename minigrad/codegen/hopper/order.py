"""The order in which a dot's tiles are numbered, so that neighbours want the same lines.

Rows of tiles form bands. A band is crossed a patch of columns at a time, and the next is crossed on
the way back.
"""

from __future__ import annotations

from typing import NamedTuple

from minigrad.codegen.hopper.printer import HopperPrinter
from minigrad.helpers import ceil_div
from minigrad.schedule.tiles import GPC, Dot, Tile

# Rows that are worked through together, so that they share the L2 cache. Half as many do if the
# other operand is small enough to stay there.
_BAND, _STAYING_BYTES = 2048, 8 << 20
_PATCH = 4


class Order(NamedTuple):
    band: int
    patch: int = 1

    def locate(self, out: HopperPrinter, at: str, tile: Tile, across: int) -> None:
        """Defines `top` and `left`, for a matrix that is `down` tiles tall."""
        band, patch = self
        out.line(
            f"u32 at = {at}, band = at / {band * across}, within = at % {band * across};",
            f"u32 tall = min(down - band * {band}, {band}u);",
            f"u32 before = within / (tall * {patch}) * {patch}, inner = within - before * tall;",
            f"u32 broad = {f'min({across} - before, {patch}u)' if patch > 1 else 1};",
            "before += inner % broad;",
            f"int top = (band * {band} + inner / broad) * {tile.rows};",
            f"int left = (band % 2 ? {across - 1} - before : before) * {tile.columns};",
        )


def order_of(tile: Tile, dot: Dot, copies: int, seats: int) -> Order:
    """With `seats`, blocks with neighbouring numbers share a GPC."""
    (_, rows, columns, depth), tiles = dot.shape, copies * tile.blocks(dot.shape)
    down, across = ceil_div(rows, tile.rows), ceil_div(columns, tile.columns)
    if tiles > seats:
        stays = copies * columns * depth * dot.dtype.itemsize <= _STAYING_BYTES
        band = (_BAND >> stays) // tile.rows
        return Order(band, _PATCH if seats and min(down, band) >= 2 * _PATCH else 1)

    def lines(band: int) -> int:
        """That a GPC wants, wherever its share of the tiles starts."""
        places = [
            (row, column)
            for top in range(0, down, band)
            for column in range(across)[:: -1 if top // band % 2 else 1]
            for row in range(top, min(top + band, down))
        ]
        own = ceil_div(GPC * tiles, seats)
        shares = (zip(*places[i : i + own], strict=True) for i in range(0, len(places), 2))
        return max(len({*r}) * tile.rows + len({*c}) * tile.columns for r, c in shares)

    return Order(min(range(min(down, GPC), 0, -1), key=lines))
