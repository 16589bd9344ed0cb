"""Phi-3 and Phi-4: Llama with fused projections, and RoPE that may turn only part of a head."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from minigrad import Tensor

from ..loading.gguf import GgufModel
from ..loading.registry import register
from .attention import Attention, KVCache, Positions
from .checks import require_share
from .layers import fused_linear, gated, linear, normalize
from .llama import DecoderLayer, LlamaConfig
from .rope import ORIGINAL


class Phi3Attention(Attention):
    def add_projections(self, config: Any, widths: list[int], bias: bool) -> None:
        self.qkv_proj = fused_linear(config, config.hidden_size, widths, bias)

    def project(self, x: Tensor) -> Any:
        return self.qkv_proj(x).split(self.qkv_proj.sections, dim=-1)


class Phi3MLP:
    def __init__(self, config: LlamaConfig) -> None:
        self.gate_up_proj = fused_linear(config, config.hidden_size, [config.intermediate_size] * 2)
        self.down_proj = linear(config, config.intermediate_size, config.hidden_size, bias=False)
        self.activation = config.hidden_act

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, dim=-1)
        return self.down_proj(gated(self.activation, gate, up))


class Phi3Layer(DecoderLayer):
    def __init__(self, config: Phi3Config, layer: int) -> None:
        super().__init__(config, layer)
        self.dropout = config.resid_pdrop

    def __call__(
        self, hidden: Tensor, positions: Positions, cache: KVCache | None = None
    ) -> Tensor:
        attended = self.self_attn(normalize(self.input_layernorm, hidden), positions, cache)
        hidden = hidden + attended.dropout(self.dropout)
        return hidden + self.mlp(normalize(self.post_attention_layernorm, hidden)).dropout(
            self.dropout
        )


@register
@dataclasses.dataclass(kw_only=True)
class Phi3Config(LlamaConfig):
    model_type: str = "phi3"
    vocab_size: int = 32064
    hidden_size: int = 3072
    intermediate_size: int = 8192
    max_position_embeddings: int = 4096
    rms_norm_eps: float = 1e-5
    partial_rotary_factor: float = 1.0
    resid_pdrop: float = 0.0

    title = "Phi3"
    unused = {"attention_bias", "mlp_bias", "layer_types"}
    gguf_name = "phi3"
    gguf_pairs = False
    gguf_modules = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_share("resid_pdrop", self.resid_pdrop)

    def make_attention(self, layer: int) -> Attention:
        return Phi3Attention(self, layer)

    def make_mlp(self, layer: int) -> Phi3MLP:
        return Phi3MLP(self)

    def make_layer(self, layer: int) -> DecoderLayer:
        return Phi3Layer(self, layer)

    @classmethod
    def read(cls, settings: dict[str, Any]) -> Any:
        rope = settings.get("rope_scaling") or settings.get("rope_parameters")
        if isinstance(rope, Mapping) and rope.get("rope_type", rope.get("type")) in ("su", "yarn"):
            settings["rope_scaling"] = {**rope, "rope_type": "longrope"}  # its earlier names
        return super().read({ORIGINAL: 4096} | settings)

    def to_dict(self) -> dict[str, Any]:
        original = (self.rope_scaling or {}).get(ORIGINAL, self.max_position_embeddings)
        return super().to_dict() | {ORIGINAL: original}

    @classmethod
    def gguf_settings(cls, file: GgufModel, usual: Mapping[str, Any]) -> dict[str, Any]:
        turning = file.get("rope.dimension_count", size := usual["head_dim"])
        # Half a unit more, where the quotient would round down on its way back.
        share = turning / size if int(turning / size * size) == turning else (turning + 0.5) / size
        settings: dict[str, Any] = {"partial_rotary_factor": share}
        if long := file.take("rope_factors_long.weight"):
            settings["rope_scaling"] = {
                "rope_type": "longrope",
                "long_factor": long,
                "short_factor": file.take("rope_factors_short.weight"),
                "attention_factor": file.get("rope.scaling.attn_factor", None),
                ORIGINAL: file.get("rope.scaling.original_context_length"),
            }
        return settings
