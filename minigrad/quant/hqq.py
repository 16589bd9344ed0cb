"""Half-quadratic quantization (Badri and Shaji, 2023): zeros fitted without calibration data."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

from minigrad.dtype import dtypes
from minigrad.formats.packed_array import from_codes
from minigrad.helpers import ceil_div, dedup
from minigrad.quant.layers import (
    Config,
    Layer,
    check_choice,
    check_count,
    check_switches,
    is_named,
    tag_of,
)
from minigrad.quant.rounding import Format, Grid, Groups
from minigrad.tensor import Tensor

_ROUNDS, _NORM, _BETA = 20, 0.7, 10.0
_META_GROUP = 128


def _layer_settings(
    nbits: float = 4,
    group_size: int | None = 64,
    quant_zero: bool = True,
    quant_scale: bool = False,
    offload_meta: bool = False,
    view_as_float: bool = False,
    axis: int = 0,
) -> dict[str, Any]:
    check_choice("nbits", nbits, (8, 6, 5, 4, 3, 2, 1.58, 1))
    check_choice("axis", axis, (0, 1))
    check_switches(quant_zero=quant_zero, quant_scale=quant_scale, offload_meta=offload_meta)
    if group_size is not None:
        check_count("group_size", group_size)
        if group_size % 8:
            raise ValueError(f"HQQ's group_size must be a multiple of 8, not {group_size}")
    grouped = {"nbits": 8, "channel_wise": True, "group_size": _META_GROUP, "optimize": False}
    whole = {**grouped, "channel_wise": False, "group_size": None}
    scale = grouped if (quant_zero if offload_meta else quant_scale) else None
    zero = (dict(grouped) if offload_meta else whole) if quant_zero else None
    weight = {"nbits": nbits, "channel_wise": True, "group_size": group_size, "optimize": True}
    weight |= {"round_zero": nbits == 4, "axis": axis, "view_as_float": view_as_float}
    return {
        "weight_quant_params": weight,
        "scale_quant_params": scale,
        "zero_quant_params": zero,
        "offload_meta": offload_meta,
    }


class HqqConfig(Config):
    """As in transformers 4.41. `dynamic_config` gives settings by tag; other layers stay float.

    A tag is a layer's path without `model`, `layers` and numbers. `view_as_float` has no effect.
    """

    def __init__(
        self,
        nbits: float = 4,
        group_size: int | None = 64,
        quant_zero: bool = True,
        quant_scale: bool = False,
        offload_meta: bool = False,
        view_as_float: bool = False,
        axis: int = 0,
        dynamic_config: Mapping[str, Mapping[str, Any]] | None = None,
        skip_modules: Sequence[str] | None = None,
        embeddings: bool = False,
    ) -> None:
        super().__init__(skip_modules=skip_modules, embeddings=embeddings)
        self.dynamic = dynamic_config is not None
        self.quant_config = _layer_settings(
            nbits, group_size, quant_zero, quant_scale, offload_meta, view_as_float, axis
        )
        if dynamic_config is not None:
            try:
                self.quant_config = {t: _layer_settings(**s) for t, s in dynamic_config.items()}
            except (TypeError, ValueError, AttributeError) as error:
                reason = str(error).removeprefix("_layer_settings() ")
                raise ValueError(f"HqqConfig: dynamic_config: {reason}") from None

    def __repr__(self) -> str:
        return f"HqqConfig({self.quant_config}, skip_modules={self.skip_modules})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HqqConfig) and vars(self) == vars(other)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.quant_config)

    def select(self, layers: dict[str, Layer]) -> dict[str, Layer]:
        chosen = super().select(layers)
        if not self.dynamic:
            return chosen
        tags = dedup(map(tag_of, layers))
        for tag in self.quant_config.keys() - tags:
            known = ", ".join(tags)
            raise ValueError(
                f"dynamic_config names {tag!r}, which is not in the model; it has {known}"
            )
        # A layer that is listed by its tag outranks the default, but not a list of layers to skip.
        skipped = () if self.skip_modules == ["lm_head"] else self.skip_modules or ()
        return {
            name: layer
            for name, layer in layers.items()
            if tag_of(name) in self.quant_config and not any(is_named(name, s) for s in skipped)
        }

    def row_group(self, name: str) -> int | None:
        settings = self.quant_config[tag_of(name)] if self.dynamic else self.quant_config
        own = settings["weight_quant_params"]
        return own["group_size"] if own["axis"] else None

    def quantize(self, weight: Tensor, name: str = "") -> Tensor:
        settings = self.quant_config.get(tag_of(name)) if self.dynamic else self.quant_config
        if settings is None:
            raise ValueError(f"dynamic_config has no settings for {tag_of(name)!r}")
        own = settings["weight_quant_params"]
        bits, top, axis = math.ceil(own["nbits"]), round(2 ** own["nbits"] - 1), own["axis"]
        groups = Groups(weight.shape, own["group_size"], axis, cross_rows=True)
        coded = bool(settings["scale_quant_params"])
        scale, zero = _solve(groups.split(weight.detach()), axis, top, own["round_zero"], coded)

        # Codes are chosen for the scales and zeros that will be stored, not for the exact ones.
        form, offset = Format(bits, "float", weight.dtype), -zero * scale
        if coding := settings["scale_quant_params"]:
            scale, tables = _coded("scales", scale, coding["group_size"])
            scale = scale.maximum(1e-30)
        else:
            scale = form.grid(scale.zeros_like(), scale * form.top).scale
            tables = {"scales": scale.cast(weight.dtype)}
        if coding := settings["zero_quant_params"]:
            zero, more = _coded("zeros", zero, coding["group_size"])
        else:
            more = {"offsets": offset.cast(weight.dtype)}
            zero = -more["offsets"].float() / scale
        tables |= more
        codes = weight.detach().float() / groups.spread(scale) + groups.spread(zero.contiguous())
        codes = codes.round().clamp(0, top).cast(dtypes.uint8).contiguous()
        if settings["offload_meta"]:
            tables = {key: table.to("CPU") for key, table in tables.items()}
        return from_codes(groups.dtype(bits, "float", weight.dtype), codes, tables)


def _solve(
    groups: Tensor, axis: int, top: int, round_zero: bool, coded: bool
) -> tuple[Tensor, Tensor]:
    """Each group's scale and zero. `coded` scales will share their 8 bits with their neighbours."""
    low, high = (each(axis, keepdim=True).float() for each in (groups.min, groups.max))
    # The usual scale of 1 for a constant group would leave no precision for those neighbours.
    constant = top / high.abs().maximum(low.abs()) if coded else 1.0
    inverse = (high - low <= 1e-4).where(constant, top / (high - low)).minimum(2e4)
    zero = (-low * inverse).round() if round_zero else -low * inverse
    Tensor.realize(inverse, zero)

    def improved(zero: Tensor) -> tuple[Tensor, Tensor]:
        weights = groups.float()
        codes = (weights * inverse + zero).round().clamp(0, top)
        miss = weights - (codes - zero) / inverse
        size = miss.abs()
        outlier = miss.sign() * (size - ((_NORM - 1) * size.log()).exp() / _BETA).relu()
        better = (codes - (weights - outlier) * inverse).mean(axis, keepdim=True)
        return better, size.sum(axis).sum()

    least = math.inf
    for _ in range(_ROUNDS):
        zero, total = improved(zero)
        error = total.realize(zero).item()
        if not error < least:
            break
        least = error
    return 1 / inverse, zero


def _coded(name: str, table: Tensor, run: int | None) -> tuple[Tensor, dict[str, Tensor]]:
    """A table as 8-bit codes between each run's extremes: its new values, and its parts."""
    size = table.numel()
    groups = Groups((1, size), ceil_div(size, ceil_div(size, run or size)))
    form, flat = Format(8, "float", dtypes.float32), table.reshape(1, size)
    grid = form.fit(groups.split(flat), 1)
    each = Grid(*map(groups.spread, grid))
    codes = form.codes(flat, each).cast(dtypes.uint8).contiguous()
    parts = {name: codes, f"{name}_step": grid.scale, f"{name}_base": grid.shift}
    return form.values(codes.float(), each).contiguous(), parts
