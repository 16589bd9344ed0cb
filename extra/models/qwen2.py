"""Qwen2: Llama with biases on queries, keys and values, and perhaps a window in later layers."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..loading.registry import register
from .attention import Attention
from .llama import LlamaConfig

# What its config.json means when it is silent. The constructor keeps Llama's defaults.
_SILENT = {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768}


@dataclasses.dataclass(kw_only=True)
class QwenConfig(LlamaConfig):
    """All Qwens have a switch for the window, and say from which layer on it applies."""

    gguf_pairs = False

    @classmethod
    def read(cls, settings: dict[str, Any]) -> Any:
        window = (
            settings.get("sliding_window", 4096) if settings.get("use_sliding_window") else None
        )
        config = super().read(settings | {"sliding_window": window})
        if window and "layer_types" not in cls.unused:
            if not isinstance(full := settings.get("max_window_layers", 28), int):
                raise ValueError(f"max_window_layers must be a whole number, not {full!r}")
            config.slide_where(lambda layer: layer >= full)
        return config

    def to_dict(self) -> dict[str, Any]:
        switches = {"use_sliding_window": bool(self.sliding_window), "max_window_layers": 0}
        return super().to_dict() | switches


@register
@dataclasses.dataclass(kw_only=True)
class Qwen2Config(QwenConfig):
    model_type: str = "qwen2"

    title = "Qwen2"
    unused = {"attention_bias", "mlp_bias"}
    gguf_name = "qwen2"

    def make_attention(self, layer: int) -> Attention:
        return Attention(self, layer, bias=True)

    @classmethod
    def read(cls, settings: dict[str, Any]) -> Any:
        return super().read(_SILENT | settings)
