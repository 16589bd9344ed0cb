"""Adds a change to a quantized weight.

Weights lie on their grid, so rounding to the nearest value would undo any change of less than half
a step, which is all that an adapter usually makes. Stochastic rounding keeps it on average.
"""

from __future__ import annotations

from typing import Any

from minigrad.dtype import dtypes
from minigrad.formats.packed_array import from_codes, parts_of
from minigrad.ir import packed
from minigrad.quant.floats import FP8Config, MXFP4Config, NF4Config
from minigrad.quant.layers import Config
from minigrad.quant.rounding import RoundingConfig
from minigrad.tensor import Tensor

_LARGEST_FP8 = 448.0
_ENOUGH = 0.9  # of the change


def _dithered(x: Tensor) -> Tensor:
    """One of the two nearest whole numbers, with the mean `x`."""
    return x.floor() + (x.rand_like() < x - x.floor()).float()


def _table_codes(wanted: Tensor, levels: Tensor) -> Tensor:
    """The levels are in any order, and FP4 has zero twice."""
    ranked = sorted({level: code for code, level in enumerate(levels.tolist())}.items())
    rising, codes = (Tensor(list(each), wanted.device) for each in zip(*ranked, strict=True))
    gaps = (rising[1:] - rising[:-1]).float()
    place = ((wanted.unsqueeze(-1) - rising[:-1].float()) / gaps).clamp(0, 1).sum(-1)
    return codes[_dithered(place).cast(dtypes.int32)].cast(dtypes.uint8)


def _on_its_grid(weight: Tensor, change: Tensor) -> Tensor:
    """Only the codes change."""
    kind: Any = weight.dtype
    parts = parts_of(weight)
    nodes = {name: part.node for name, part in parts.items()}
    if "order" in parts:
        change = change[:, parts["order"].to(change.device)]
    codes = Tensor._computed(packed.unpack_codes(nodes, kind.bits, change.shape[1]))
    table = packed.table(nodes, "scales")
    scales = Tensor._computed(packed.spread(table, change.shape, kind.grouping, kind.group_size))
    moves = (scales != 0).where(change / scales, 0.0)
    if kind.code == "table":
        codes = _table_codes(parts["levels"][codes.cast(dtypes.int32)] + moves, parts["levels"])
    elif kind.code == "fp8":
        wanted = (codes.float() + moves).clamp(-_LARGEST_FP8, _LARGEST_FP8)
        power = (wanted.bitcast(dtypes.int32) & 0x7F800000).bitcast(dtypes.float32)
        step = power.maximum(2.0**-6) / 8  # e4m3 has three bits after the point
        codes = (_dithered(wanted / step) * step).cast(codes.dtype)
    else:
        codes = (codes.float() + _dithered(moves)).clamp(0, 2**kind.bits - 1).cast(dtypes.uint8)
    tables = {name: part for name, part in parts.items() if name not in packed.PLANE_NAMES}
    return from_codes(kind, codes.contiguous(), tables)


def _config_like(weight: Tensor) -> Config:
    kind: Any = weight.dtype
    if kind.code == "fp8":
        inputs = kind.inputs if kind.inputs in ("float", "group") else "token"
        return FP8Config(kind.group_size, inputs)
    if kind.code == "table":
        return MXFP4Config() if "exponents" in parts_of(weight) else NF4Config(kind.group_size)
    return RoundingConfig(kind.bits, kind.group_size, kind.zero, int(kind.grouping != "strided"))


def add_to_quantized(weight: Tensor, change: Tensor) -> Tensor:
    """`weight + change`. A large change outgrows the grids, and new ones are fitted to it."""
    old, change = weight.dequantize(dtypes.float32), change.realize()
    kept = _on_its_grid(weight, change).realize()
    refitted = _config_like(weight).quantize((old + change).cast(weight.dtype.unpacked)).realize()
    moves = [each.dequantize(dtypes.float32) - old for each in (kept, refitted)]
    errors = [(move - change).square().sum().item() for move in moves]
    survives = (moves[1] * change).sum().item() > _ENOUGH * change.square().sum().item()
    return refitted if survives and errors[1] < errors[0] else kept
