"""Mixtral: Mistral with a mixture of experts in every layer."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..loading.gguf import GgufModel
from ..loading.registry import register
from .checks import require_share
from .experts import Mixture, MixtureConfig


@register
@dataclasses.dataclass(kw_only=True)
class MixtralConfig(MixtureConfig):
    model_type: str = "mixtral"
    intermediate_size: int = 14336
    num_key_value_heads: int = 8
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e6
    num_local_experts: int = 8
    router_jitter_noise: float = 0.0

    title = "Mixtral"
    unused = {"attention_bias", "mlp_bias", "layer_types"}
    gguf_name = "llama"
    stored_names = {
        ".mlp.": ".block_sparse_moe.",
        ".gate_proj.": ".w1.",
        ".down_proj.": ".w2.",
        ".up_proj.": ".w3.",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        require_share("router_jitter_noise", self.router_jitter_noise)

    @property
    def experts(self) -> int:
        return self.num_local_experts

    def make_mlp(self, layer: int) -> Mixture:
        return Mixture(self, self.intermediate_size, True, self.router_jitter_noise)

    @classmethod
    def read(cls, settings: dict[str, Any]) -> Any:
        if "num_experts" in settings:
            settings["num_local_experts"] = settings["num_experts"]
        return super().read(settings)

    @classmethod
    def gguf_settings(cls, file: GgufModel, usual: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "num_local_experts": file.get("expert_count"),
            "num_experts_per_tok": file.get("expert_used_count"),
        }
