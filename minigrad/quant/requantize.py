"""Adds a small change to a quantized weight.

Weights lie on their grid, so rounding to the nearest value would undo any change of less than half
a step, which is all that an adapter usually makes. So the change is magnified until the rounded
weight has moved along it by its full length. That is the least error under this constraint.
"""

from __future__ import annotations

from typing import Any

from minigrad.quant.floats import FP8Config, MXFP4Config, NF4Config
from minigrad.quant.rounding import RoundingConfig
from minigrad.tensor import Tensor

_MOST_GAIN, _HALVINGS, _CLOSE_ENOUGH = 1024.0, 10, 0.02


def _config_like(weight: Tensor) -> Any:
    kind: Any = weight.dtype
    if kind.code == "fp8":
        inputs = kind.inputs if kind.inputs in ("float", "group") else "token"
        return FP8Config(kind.group_size, inputs)
    if kind.code == "table":
        cell: Any = weight._cell
        return MXFP4Config() if "exponents" in cell.parts else NF4Config(kind.group_size)
    return RoundingConfig(kind.bits, kind.group_size, kind.zero, int(kind.grouping != "strided"))


def add_to_quantized(weight: Tensor, change: Tensor) -> Tensor:
    """`weight + change`, with the bits and the size of groups that `weight` has."""
    config, old, change = _config_like(weight), weight.float().realize(), change.realize()
    if not (length := change.square().sum().item()):
        return weight

    def rounded(gain: float) -> tuple[Tensor, float]:
        """With the share of the change that it holds."""
        moved = old + Tensor([gain], old.device, old.dtype) * change
        new = config.quantize(moved.cast(weight.dtype.unpacked).realize()).realize()
        return new, ((new.float() - old) * change).sum().item() / length

    low, high = 1.0, _MOST_GAIN
    new, share = rounded(low)
    if share > 1 - _CLOSE_ENOUGH:
        return new
    for _ in range(_HALVINGS):
        new, share = rounded(gain := (low * high) ** 0.5)
        if abs(share - 1) < _CLOSE_ENOUGH:
            break
        low, high = (gain, high) if share < 1 else (low, gain)
    return new
