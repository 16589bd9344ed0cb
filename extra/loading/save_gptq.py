"""Writes GPTQ checkpoints."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from minigrad.helpers import ceil_div
from minigrad.quant.formats import check_gptq_dtype, gptq_zeros, to_gptq
from minigrad.quant.layers import HEAD

from .outlines import Outlines, quantized_linears


def settings_for(outlines: Outlines) -> dict[str, Any]:
    """The quantization_config. Layers that it cannot describe are refused."""
    kinds = quantized_linears(outlines, "gptq")
    inputs = {name: outlines[name].shape[1] for name in kinds}
    first = next(iter(kinds.values()))
    size = next((k.group_size for name, k in kinds.items() if k.group_size < inputs[name]), None)
    for name, outline in outlines.items():
        try:
            # transformers takes these layers to be quantized, whatever the tensors are.
            if (name in kinds) != (outline.linear and ".layers." in f".{name}"):
                raise ValueError(
                    "other programs read the format gptq only with all linear layers of the blocks "
                    f"quantized and no others, such as {HEAD}; compressed-tensors can mix them"
                )
            if kind := kinds.get(name):
                check_gptq_dtype(kind)
                wanted = min(size or inputs[name], inputs[name])
                if (kind.bits, kind.group_size) != (first.bits, wanted):
                    raise ValueError(f"one config cannot describe both {first} and {kind}")
        except ValueError as error:
            raise ValueError(f"cannot export {name}: {error}") from None
    symmetric = all(kind.zero == "symmetric" for kind in kinds.values())
    return {
        "quant_method": "gptq",
        "bits": first.bits,
        "group_size": size or -1,
        "desc_act": any(kind.act_order for kind in kinds.values()),
        "sym": symmetric,
        "lm_head": False,
        # Writers of the older version disagree on other zeros, so GPTQModel refuses them.
        "checkpoint_format": "gptq" if symmetric else "gptq_v2",
    }


def tensors_for(weight: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """What stands for a layer's weight."""
    if gptq_zeros(weight).shape[1] != ceil_div(weight.shape[1], weight.dtype.group_size):
        raise ValueError("its groups differ in size, which no group_size describes")
    return to_gptq(weight, settings["checkpoint_format"])
