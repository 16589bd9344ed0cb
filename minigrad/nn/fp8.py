"""Chooses the layers that train with FP8 products."""

from __future__ import annotations

from typing import Any

from minigrad.dtype import dtypes
from minigrad.nn.layers import Linear
from minigrad.nn.state import get_state_dict

_SIDE = 16  # the tensor cores take FP8 rows in runs of so many bytes
_DECIDING = ("lm_head", "decoder", "vocab_projector", "gate")  # word heads, and routers


def use_fp8(model: Any) -> None:
    """The head and routers decide too much to be rounded, and odd sizes would gain no speed."""
    kind: Any = Linear
    layers: Any = get_state_dict(model, tensor_type=kind) if model is not None else {}
    chosen = [
        layer
        for name, layer in layers.items()
        if name.split(".")[-1] not in _DECIDING
        and layer.weight.dtype in dtypes.floats
        and not any(size % _SIDE for size in layer.weight.shape)
    ]
    if not chosen:
        raise ValueError(
            f"Trainer: fp8 needs a model= with float linear layers whose sizes divide by {_SIDE}"
        )
    for layer in chosen:
        layer.fp8 = True
