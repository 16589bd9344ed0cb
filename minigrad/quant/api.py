"""`quantize_`, and configs written as short text."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from minigrad.quant.floats import FP8Config, MXFP4Config, NF4Config
from minigrad.quant.hqq import HqqConfig
from minigrad.quant.layers import Config, Report, chosen_layers
from minigrad.quant.rounding import Int4WeightOnlyConfig, Int8WeightOnlyConfig, RoundingConfig

_FLOATS = {"fp8": FP8Config, "nf4": NF4Config, "mxfp4": MXFP4Config}
_SPEC = re.compile(
    r"(?:(int|rtn|hqq)[-:_]?(\d[\d.]*)?|(fp8|nf4|mxfp4))"
    r"(?:[-:_,]?g?(\d+))?((?:[:,]\w+=[\w.+]*)*)"
)
_WORDS = {"true": True, "false": False, "none": None}


def _value(text: str) -> Any:
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text) if "." in text else int(text)
    return _WORDS.get(text.lower(), text)


def to_config(config: Config | str) -> Config:
    """A config as it is, or the one that text such as `int4`, `hqq3:g32` or `rtn5:axis=0` means."""
    if isinstance(config, Config):
        return config
    if not isinstance(config, str):
        raise TypeError(f"expected a quantization config or text such as 'int4', not {config!r}")
    if not (match := _SPEC.fullmatch(config.strip()) or _SPEC.fullmatch(config.lower())):
        raise ValueError(
            f"cannot read the quantization {config!r}; write int4, int8, fp8, nf4, mxfp4, rtn or "
            "hqq, then any bits, group size and settings, as in hqq3:g32:axis=1. GPTQ needs "
            "`minigrad quantize`"
        )
    method, bits, floats, group_size, more = match.groups()
    settings: dict[str, Any] = {
        key: text.split("+") if key == "skip_modules" and text else _value(text)
        for key, text in re.findall(r"(\w+)=([\w.+]*)", more)
    }
    if group_size:
        settings["group_size"] = int(group_size)
    named: dict[Any, Any] = {"4": Int4WeightOnlyConfig, "8": Int8WeightOnlyConfig}
    try:
        if floats:
            return _FLOATS[floats](**settings)
        if method == "hqq":
            return HqqConfig(_value(bits or "4"), **settings)
        if method == "int" and bits in named:
            return named[bits](**settings)
        return RoundingConfig(_value(bits or "4"), **settings)
    except TypeError as error:
        reason = str(error).partition("() ")[2] or error
        raise ValueError(f"cannot read the quantization {config!r}: {reason}") from None


def quantize_(
    model: Any,
    config: Config | str,
    filter_fn: Callable[[Any, str], bool] | None = None,
    *,
    report: Report | None = None,
) -> None:
    """Quantizes a model's weights in place. If there is an error, nothing has been changed.

    `filter_fn(layer, name)` picks among all linear layers and embeddings, in the config's stead.
    """
    layers = chosen_layers(model, config := to_config(config), filter_fn)
    results = config.run(model, layers, report or (lambda *_: None))
    for name, layer in layers.items():
        layer.weight.grad = None
        layer.weight.replace(results[name])
