"""A dot's prologue for a quantized operand.

Index arithmetic over a whole tile would load each word once for every code in it. Instead the tile
is made a word at a time: one small tile for each place in a word, which are then interleaved.
"""

from __future__ import annotations

from collections.abc import Callable

from minigrad.codegen import edges
from minigrad.codegen.triton.printer import TritonPrinter, triton_type
from minigrad.codegen.unpacking import cheaper_weight, is_weight
from minigrad.ir.index import ZERO, Expr, variable


def unpacked_tile(
    out: TritonPrinter, value_at: Callable[[Expr], Expr], depth: int, deep: int, wide: int
) -> str | None:
    """The right operand's tile at `k`, given its element at any depth. None if it is not packed."""
    if edges.has_rest(depth, deep):  # it has no mask for K
        return None
    for run in (run for run in (4, 8, 16, 32) if run < deep):
        start = variable("step", depth // deep) * deep + variable("word", deep // run) * run
        if is_weight(value_at(start)) and is_weight(value_at(start + run - 1)):
            break
    else:
        return None
    out.define("step", f"step = k // {deep}")
    out.tile("word", ZERO, deep // run, 1, deep // run)
    out.axes["column"] = 0  # it is made transposed, as it is stored
    values = [cheaper_weight(value_at(start + i)) for i in range(run)]
    dtype = values[0].dtype
    tiles = [out.filled(v.sources[0] if dtype.is_half else v, (wide, deep // run)) for v in values]
    out.axes["column"] = 1
    while len(tiles) > 1:  # each join adds a last axis, so the farthest apart are joined first
        half = len(tiles) // 2
        tiles = [f"tl.join({a}, {b})" for a, b in zip(tiles[:half], tiles[half:], strict=True)]
    # Triton 3.6 fails on a reshape that goes straight into a dot, so something comes between.
    whole = f"{tiles[0]}.reshape({wide}, {deep})"
    return f"tl.cast({whole}, {triton_type(dtype)}).T" if dtype.is_half else f"({whole} + 0.0).T"
