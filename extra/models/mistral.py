"""Mistral: Llama with a sliding window."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..loading.registry import register
from .llama import LlamaConfig

# What its config.json means when it is silent. The constructor keeps Llama's defaults.
_SILENT = {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


@register
@dataclasses.dataclass(kw_only=True)
class MistralConfig(LlamaConfig):
    model_type: str = "mistral"

    title = "Mistral"
    unused = {"attention_bias", "mlp_bias"}

    @classmethod
    def read(cls, settings: dict[str, Any]) -> Any:
        return super().read(_SILENT | settings)
