"""Qwen3, whose heads normalize their queries and keys, and its mixture of experts."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..loading.gguf import GgufModel
from ..loading.registry import register
from .attention import Attention
from .checks import require_positive, require_switch
from .experts import Mixture, MixtureConfig
from .layers import MLP
from .qwen2 import QwenConfig


@register
@dataclasses.dataclass(kw_only=True)
class Qwen3Config(QwenConfig):
    model_type: str = "qwen3"
    vocab_size: int = 151936
    intermediate_size: int = 22016
    head_dim: int = 128
    max_position_embeddings: int = 32768

    title = "Qwen3"
    unused = {"mlp_bias"}
    gguf_name = "qwen3"

    def make_attention(self, layer: int) -> Attention:
        return Attention(self, layer, norm=self.make_norm)


@register
@dataclasses.dataclass(kw_only=True)
class Qwen3MoeConfig(Qwen3Config, MixtureConfig):
    model_type: str = "qwen3_moe"
    hidden_size: int = 2048
    intermediate_size: int = 6144
    num_hidden_layers: int = 24
    num_key_value_heads: int = 4
    head_dim: int = 0
    num_experts: int = 128
    num_experts_per_tok: int = 8
    moe_intermediate_size: int = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1  # every so many layers have experts,
    mlp_only_layers: list[int] | None = None  # except these

    title = "Qwen3Moe"
    unused = {"mlp_bias", "layer_types"}
    gguf_name = "qwen3moe"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("moe_intermediate_size", self.moe_intermediate_size)
        require_positive("decoder_sparse_step", self.decoder_sparse_step)
        require_switch("norm_topk_prob", self.norm_topk_prob)
        self.mlp_only_layers = self.mlp_only_layers or []
        if not isinstance(self.mlp_only_layers, list):
            raise ValueError(f"mlp_only_layers must be a list, not {self.mlp_only_layers!r}")

    @property
    def experts(self) -> int:
        return self.num_experts

    def make_mlp(self, layer: int) -> MLP | Mixture:
        if layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step:
            return MLP(self)
        return Mixture(self, self.moe_intermediate_size, self.norm_topk_prob)

    @classmethod
    def read(cls, settings: dict[str, Any]) -> Any:
        if "num_local_experts" in settings:
            settings.setdefault("num_experts", settings["num_local_experts"])
        return super().read(settings)

    @classmethod
    def gguf_settings(cls, file: GgufModel, usual: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "num_experts": file.get("expert_count"),
            "num_experts_per_tok": file.get("expert_used_count"),
            "moe_intermediate_size": file.get("expert_feed_forward_length"),
            "norm_topk_prob": file.get("expert_weights_norm", True),
        }
