"""What an exporter must know of a model's layers to say whether its format holds them."""

from __future__ import annotations

from typing import Any, NamedTuple

from minigrad.dtype import DType
from minigrad.ir.packed import QuantizedDType
from minigrad.nn import Linear
from minigrad.quant.layers import layers_of


class Outline(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    linear: bool  # or an embedding
    routed: bool  # a stack of experts


Outlines = dict[str, Outline]


def outlines_of(model: Any, planned: dict[int, QuantizedDType] | None = None) -> Outlines:
    """By each layer's name. `planned` has the dtypes that weights, by id, are about to get."""
    return {
        name: Outline(
            (planned or {}).get(id(layer.weight), layer.weight.dtype),
            layer.weight.shape,
            isinstance(layer, Linear),
            hasattr(layer, "routed"),
        )
        for name, layer in layers_of(model).items()
    }


def quantized_linears(outlines: Outlines, form: str) -> dict[str, QuantizedDType]:
    """The dtypes of the quantized layers, for a format that has only linear ones."""
    kinds = {
        n: each.dtype for n, each in outlines.items() if isinstance(each.dtype, QuantizedDType)
    }
    if not kinds:
        raise ValueError(f"the format {form} needs quantized weights, and this model has none")
    for name in kinds:
        if not outlines[name].linear:
            raise ValueError(
                f"cannot export {name}: the format {form} has no quantized embeddings; "
                "a head that shares their weight must stay float too"
            )
    return kinds
