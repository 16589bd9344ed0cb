"""Weights whose values are not evenly spaced: FP8, and 4-bit codes that index a table."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from minigrad.dtype import dtypes
from minigrad.formats.packed_array import from_codes
from minigrad.ir import fp8
from minigrad.ir.packed import FP4_LEVELS
from minigrad.quant.layers import Config, check_choice
from minigrad.quant.rounding import Groups, checked_group_size
from minigrad.tensor import Tensor

# Quantiles of the normal distribution (Dettmers et al., 2023).
NF4_LEVELS = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


def _nearest(values: Tensor, levels: Sequence[float]) -> Tensor:
    """The place of each one's nearest among rising `levels`."""
    above = [values > (low + high) / 2 for low, high in itertools.pairwise(levels)]
    return sum((each.cast(dtypes.uint8) for each in above[1:]), above[0].cast(dtypes.uint8))


def _largest(weight: Tensor, groups: Groups) -> Tensor:
    return groups.split(weight.detach()).abs().max(1, keepdim=True).contiguous()


def _levels(levels: Sequence[float], device: str) -> Tensor:
    return Tensor(levels, device, dtypes.float32)


@dataclass
class NF4Config(Config):
    """QLoRA's 4-bit NormalFloat, scaled by each group's largest weight."""

    group_size: int | None = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        self.group_size = checked_group_size(self.group_size)

    def quantize(self, weight: Tensor, name: str = "") -> Tensor:
        groups = Groups(weight.shape, self.group_size)
        scales = _largest(weight, groups)
        shares = weight.detach().float() / groups.spread(scales.float().maximum(1e-37))
        dtype = groups.dtype(4, "symmetric", weight.dtype).changed(code="table")
        tables = {"scales": scales, "levels": _levels(NF4_LEVELS, weight.device)}
        return from_codes(dtype, _nearest(shares, NF4_LEVELS).contiguous(), tables)


@dataclass
class MXFP4Config(Config):
    """The Open Compute Project's MXFP4: 4-bit floats, with a power of two for each 32."""

    group_size = 32

    def quantize(self, weight: Tensor, name: str = "") -> Tensor:
        groups = Groups(weight.shape, self.group_size)
        largest = _largest(weight, groups).float().bitcast(dtypes.int32)
        exponents = ((largest >> 23) - 2).maximum(1)  # the largest level is 1.5 times 2 ** 2
        shares = weight.detach().float() / groups.spread((exponents << 23).bitcast(dtypes.float32))
        codes = _nearest(shares.abs(), FP4_LEVELS[:8]) | (shares < 0).cast(dtypes.uint8) << 3
        dtype = groups.dtype(4, "symmetric", weight.dtype).changed(code="table")
        tables = {"exponents": exponents.cast(dtypes.uint8)}
        tables["levels"] = _levels(FP4_LEVELS, weight.device)
        return from_codes(dtype, codes.contiguous(), tables)


@dataclass
class FP8Config(Config):
    """e4m3 weights, by default with a scale for each output.

    `inputs` says what a product does with its other operand: `token` rounds it to e4m3 with a scale
    for each row, `group` with one for each of the weight's groups, and `float` leaves it alone.
    """

    group_size: int | None = None
    inputs: str = "token"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.group_size = checked_group_size(self.group_size)
        check_choice("inputs", self.inputs, ("token", "group", "float"))

    def quantize(self, weight: Tensor, name: str = "") -> Tensor:
        groups = Groups(weight.shape, self.group_size)
        scales = Tensor._computed(fp8.scales_for(groups.split(weight.detach()).node, [1]))
        scales = scales.contiguous()
        codes = Tensor._computed(fp8.codes_for(weight.detach().node, groups.spread(scales).node))
        dtype = groups.dtype(8, "symmetric", weight.dtype).changed(code="fp8", inputs=self.inputs)
        return from_codes(dtype, codes, {"scales": scales})
