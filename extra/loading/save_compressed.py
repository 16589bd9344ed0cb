"""Writes checkpoints of compressed-tensors, which transformers and vLLM read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from minigrad.formats import bit_streams
from minigrad.formats.packed_array import codes_of, file_parts, table_of
from minigrad.ir.packed import QuantizedDType

from .outlines import Outline, Outlines, quantized_linears

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}


def _scheme(kind: QuantizedDType, outline: Outline) -> dict[str, Any]:
    size, inputs = kind.group_size, outline.shape[1]
    if outline.routed:
        raise ValueError("transformers does not read packed experts from compressed-tensors")
    if kind.grouping != "row" or kind.zero == "float" or kind.act_order or kind.code == "table":
        raise ValueError(
            "compressed-tensors holds FP8, or integer codes with integer zeros, in groups along "
            f"rows and without act-order, not {kind}"
        )
    if inputs % size:
        raise ValueError(f"in compressed-tensors, groups of {size} must divide its {inputs} inputs")
    groups = {"strategy": "group", "group_size": size}
    weights: dict[str, Any] = {"strategy": "channel"} if size == inputs else groups
    if kind.code == "integer":
        numbers = {"num_bits": kind.bits, "type": "int", "symmetric": kind.zero == "symmetric"}
        return {"format": "pack-quantized", "weights": numbers | weights}
    scheme = {"format": "float-quantized", "weights": _FP8 | weights}
    if kind.inputs != "float":
        fixed = kind.inputs == "static"
        shared = groups if kind.inputs == "group" else {"strategy": kind.inputs}
        shared = {"strategy": "tensor"} if fixed else shared
        scheme["input_activations"] = _FP8 | shared | {"dynamic": not fixed}
    return scheme


def settings_for(outlines: Outlines) -> dict[str, Any]:
    """The quantization_config. Layers that it cannot describe are refused."""
    kinds = quantized_linears(outlines, "compressed-tensors")
    groups: dict[str, dict[str, Any]] = {}
    for name, kind in kinds.items():
        try:
            scheme = _scheme(kind, outlines[name])
        except ValueError as error:
            raise ValueError(f"cannot export {name}: {error}") from None
        groups.setdefault(repr(scheme), scheme | {"targets": []})["targets"].append(name)
    first, *others = groups.values()
    if not others:
        first["targets"] = ["Linear"]
    alike = all(each["format"] == first["format"] for each in others)
    return {
        "quant_method": "compressed-tensors",
        "format": first["format"] if alike else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{n}": each for n, each in enumerate(groups.values())},
        "ignore": [name for name, each in outlines.items() if each.linear and name not in kinds],
    }


def tensors_for(weight: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """What stands for a layer's weight."""
    kind, parts = weight.dtype, file_parts(weight)
    tensors: dict[str, Any] = {"weight_scale": table_of(weight, "scales")}
    if "scales" in parts and parts["scales"].dtype.is_float and "scales_step" not in parts:
        tensors["weight_scale"] = tensors["weight_scale"].astype(parts["scales"].dtype.numpy)
    if kind.code == "fp8":
        tensors["weight"] = parts["codes"]._read()
        return tensors | {name: parts[name].numpy() for name in parts.keys() & {"input_scale"}}
    if kind.zero == "integer":
        zeros = bit_streams.write(table_of(weight, "zeros").astype(np.uint8).T, kind.bits)
        tensors["weight_zero_point"] = np.ascontiguousarray(zeros.T)
    tensors["weight_packed"] = bit_streams.write(codes_of(weight), kind.bits)
    return tensors | {"weight_shape": np.array(weight.shape, np.int64)}
