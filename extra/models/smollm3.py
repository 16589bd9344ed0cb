"""SmolLM3: Llama in which every fourth layer has no RoPE."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..loading.registry import register
from .attention import Attention
from .checks import require_positive
from .llama import LlamaConfig


@register
@dataclasses.dataclass(kw_only=True)
class SmolLM3Config(LlamaConfig):
    model_type: str = "smollm3"
    vocab_size: int = 128256
    hidden_size: int = 2048
    num_hidden_layers: int = 36
    num_attention_heads: int = 16
    num_key_value_heads: int = 4
    max_position_embeddings: int = 32768
    rope_theta: float = 2e6
    tie_word_embeddings: bool = True
    no_rope_layers: list[int] | None = None  # despite its name, 1 for a layer with RoPE
    no_rope_layer_interval: int = 4

    title = "SmolLM3"
    gguf_name = "smollm3"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("no_rope_layer_interval", every := self.no_rope_layer_interval)
        turns = self.no_rope_layers or self.for_each_layer(lambda n: int((n + 1) % every > 0))
        if not isinstance(turns, list) or len(turns) < self.num_hidden_layers:
            raise ValueError(f"no_rope_layers must be a list for {self.num_hidden_layers} layers")
        self.no_rope_layers = turns
        self.slide_where(lambda layer: not turns[layer])

    def make_attention(self, layer: int) -> Attention:
        assert self.no_rope_layers
        return Attention(self, layer, rope="default" if self.no_rope_layers[layer] else None)

    @classmethod
    def read(cls, settings: dict[str, Any]) -> Any:
        if not settings.get("use_sliding_window") and not settings.get("layer_types"):
            settings["sliding_window"] = None
        return super().read(settings)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"use_sliding_window": bool(self.sliding_window)}
