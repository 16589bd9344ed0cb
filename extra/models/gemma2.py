"""Gemma 2: norms on both sides of each block, a window in every other layer, and capped scores."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from minigrad import Tensor, nn
from minigrad.formats.lazy_array import LazyArray

from ..loading.gguf import GgufModel
from ..loading.registry import register
from .attention import Attention, KVCache, Positions
from .checks import require_positive
from .layers import normalize, soft_cap, widened
from .llama import DecoderLayer, LlamaConfig


class GemmaNorm(nn.RMSNorm):
    """Its weight is what is added to a gain of 1."""

    def __init__(self, size: int, eps: float) -> None:
        self.eps, self.weight = eps, Tensor.zeros(size)

    def __call__(self, x: Tensor) -> Tensor:
        wide = widened(x)
        normal = wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return (normal * (1 + widened(self.weight))).cast(x.dtype)


class GemmaLayer(DecoderLayer):
    def __init__(self, config: LlamaConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.pre_feedforward_layernorm = config.make_norm(config.hidden_size)
        self.post_feedforward_layernorm = config.make_norm(config.hidden_size)

    def __call__(
        self, hidden: Tensor, positions: Positions, cache: KVCache | None = None
    ) -> Tensor:
        attended = self.self_attn(normalize(self.input_layernorm, hidden), positions, cache)
        hidden = hidden + self.post_attention_layernorm(attended)
        fed = self.mlp(normalize(self.pre_feedforward_layernorm, hidden))
        return hidden + self.post_feedforward_layernorm(fed)


@register
@dataclasses.dataclass(kw_only=True)
class Gemma2Config(LlamaConfig):
    model_type: str = "gemma2"
    vocab_size: int = 256000
    hidden_size: int = 2304
    intermediate_size: int = 9216
    num_hidden_layers: int = 26
    num_attention_heads: int = 8
    num_key_value_heads: int = 4
    head_dim: int = 256
    max_position_embeddings: int = 8192
    hidden_act: str = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    sliding_window: int | None = 4096
    sliding_window_pattern: int = 2  # every so many layers see everything
    query_pre_attn_scalar: float = 256
    attn_logit_softcapping: float | None = 50.0
    final_logit_softcapping: float | None = 30.0
    pad_token_id: int | None = 0

    title = "Gemma2"
    unused = {"mlp_bias", "sliding_window_pattern"}
    gguf_name, gguf_pairs, gguf_dtype = "gemma2", False, "bfloat16"  # it overflows float16
    gguf_modules = {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
    layers_of_27b = 46

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("query_pre_attn_scalar", self.query_pre_attn_scalar, whole=False)
        require_positive("sliding_window_pattern", self.sliding_window_pattern)
        for name in ("attn_logit_softcapping", "final_logit_softcapping"):
            if getattr(self, name) is not None:
                require_positive(name, getattr(self, name), whole=False)
        self.slide_where(lambda layer: (layer + 1) % self.sliding_window_pattern)

    def make_norm(self, size: int) -> nn.RMSNorm:
        return GemmaNorm(size, self.rms_norm_eps)

    def make_attention(self, layer: int) -> Attention:
        scale = self.query_pre_attn_scalar**-0.5
        return Attention(self, layer, scale=scale, softcap=self.attn_logit_softcapping)

    def make_layer(self, layer: int) -> DecoderLayer:
        return GemmaLayer(self, layer)

    def adjust_embeddings(self, embedded: Tensor) -> Tensor:
        # The factor is rounded to the model's type first, as it was in training.
        return embedded * float(embedded.dtype.numpy.type(self.hidden_size**0.5))

    def adjust_logits(self, logits: Tensor) -> Tensor:
        limit = self.final_logit_softcapping
        return logits if limit is None else soft_cap(widened(logits), limit).cast(logits.dtype)

    @classmethod
    def read(cls, settings: dict[str, Any]) -> Any:
        settings["hidden_act"] = settings.get("hidden_activation") or cls.hidden_act
        return super().read(settings)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"hidden_activation": self.hidden_act}

    @classmethod
    def gguf_settings(cls, file: GgufModel, usual: Mapping[str, Any]) -> dict[str, Any]:
        # Files do not state the scale. llama.cpp too tells the one exception by its depth.
        largest = usual["num_hidden_layers"] == cls.layers_of_27b
        scalar = (
            usual["hidden_size"] // usual["num_attention_heads"] if largest else usual["head_dim"]
        )
        caps = ("attn_logit_softcapping", "final_logit_softcapping")
        return {name: file.get(name, getattr(cls, name)) or None for name in caps} | {
            "query_pre_attn_scalar": scalar,
            "sliding_window_pattern": file.get(
                "attention.sliding_window_pattern", cls.sliding_window_pattern
            ),
        }

    def gguf_weight(self, name: str, array: LazyArray) -> LazyArray:
        if not name.endswith("norm.weight"):
            return array
        return LazyArray(np.dtype(np.float32), array.shape, lambda: array.read().astype("f4") - 1)
