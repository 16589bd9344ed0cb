"""Gemma 3's text model: Gemma 2 with normalized queries and keys, and its own RoPE in windows."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from minigrad.formats.lazy_array import LazyArray

from ..loading.gguf import GgufModel
from ..loading.registry import register
from .attention import Attention
from .checks import require_positive
from .decoder_config import FULL, SLIDING
from .gemma2 import Gemma2Config
from .rope import Rope, checked_scaling


@register
@dataclasses.dataclass(kw_only=True)
class Gemma3Config(Gemma2Config):
    model_type: str = "gemma3_text"
    vocab_size: int = 262208
    max_position_embeddings: int = 131072
    rope_theta: float = 1e6
    rope_local_base_freq: float = 10000.0
    rope_local_scaling: dict[str, Any] | None = None
    sliding_window_pattern: int = 6
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None

    title = "Gemma3"
    unused = {"mlp_bias", "attn_logit_softcapping"}
    gguf_name = "gemma3"
    layers_of_27b = 62

    def __post_init__(self) -> None:
        super().__post_init__()
        local = self.rope_local_scaling or {}
        if not isinstance(local, Mapping) or local.get("partial_rotary_factor") not in (None, 1):
            raise ValueError(f"the RoPE settings {local!r} of sliding layers are not supported")
        self.rope_local_base_freq = local.get("rope_theta", self.rope_local_base_freq)
        require_positive("rope_local_base_freq", self.rope_local_base_freq, whole=False)
        self.rope_local_scaling = checked_scaling(
            local, self.head_dim, self.max_position_embeddings
        )

    def ropes(self) -> dict[str, Rope]:
        scaling, context = self.rope_local_scaling or {}, self.max_position_embeddings
        local = Rope(self.head_dim, self.rope_local_base_freq, scaling, context)
        return super().ropes() | {"local": local}

    def make_attention(self, layer: int) -> Attention:
        rope, scale = "local" if self.window(layer) else "default", self.query_pre_attn_scalar**-0.5
        return Attention(self, layer, norm=self.make_norm, rope=rope, scale=scale)

    @classmethod
    def classes(cls) -> tuple[str, ...]:
        return "Gemma3ForCausalLM", "Gemma3TextModel"

    @classmethod
    def read(cls, settings: dict[str, Any]) -> Any:
        both = settings.pop("rope_parameters", None) or {}
        if not isinstance(both, Mapping) or both.keys() - {FULL, SLIDING}:
            raise ValueError(f"rope_parameters must have {FULL} and {SLIDING}, not {both!r}")
        full, older = both.get(FULL) or {}, settings.get("rope_scaling") or {}
        if isinstance(full, Mapping) and isinstance(older, Mapping):
            settings["rope_scaling"] = {**full, **older}
        settings.pop("original_max_position_embeddings", None)
        return super().read(settings | {"rope_local_scaling": both.get(SLIDING)})

    def to_dict(self) -> dict[str, Any]:
        settings, plain = super().to_dict(), {"rope_type": "default"}
        full, local = (
            settings.pop(name) or plain for name in ("rope_scaling", "rope_local_scaling")
        )
        settings["rope_parameters"] = {
            FULL: full | {"rope_theta": self.rope_theta},
            SLIDING: local | {"rope_theta": self.rope_local_base_freq},
        }
        return settings

    def import_weights(self, weights: dict[str, LazyArray]) -> dict[str, LazyArray]:
        """Of a checkpoint that also sees images, the language model."""
        images = ("vision_tower.", "multi_modal_projector.")
        return super().import_weights(
            {
                name.replace("language_model.", "", 1): array
                for name, array in weights.items()
                if not name.removeprefix("model.").startswith(images)
            }
        )

    @classmethod
    def gguf_settings(cls, file: GgufModel, usual: Mapping[str, Any]) -> dict[str, Any]:
        local = file.get("rope.freq_base_swa", cls.rope_local_base_freq)
        return super().gguf_settings(file, usual) | {"rope_local_base_freq": local}


@register
@dataclasses.dataclass(kw_only=True)
class Gemma3WithImagesConfig(Gemma3Config):
    """The larger Gemma 3s nest their text model's settings."""

    model_type: str = "gemma3"

    @classmethod
    def classes(cls) -> tuple[str, ...]:
        return "Gemma3ForConditionalGeneration", "Gemma3Model"

    @classmethod
    def read(cls, settings: dict[str, Any]) -> Any:
        if not isinstance(text := settings.get("text_config") or {}, Mapping):
            raise ValueError(f"text_config must be an object, not {text!r}")
        outer = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings")
        given = {name: settings[name] for name in outer if settings.get(name) is not None}
        return Gemma3Config.read({**text, **given})
