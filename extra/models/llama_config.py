"""The settings of a Llama, Mistral or Qwen2 model, under Hugging Face's names."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .activations import ACTIVATIONS

ARCHITECTURES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2"}
_ROPE_SETTINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
# What a config.json means when it is silent, where that differs from Llama.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    "qwen2": {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
    },
}


def _require_positive(name: str, value: Any, whole: bool = True) -> None:
    kinds = (int, np.integer) if whole else (int, float, np.number)
    limit = 2**31 if whole else 1e38
    if isinstance(value, bool) or not isinstance(value, kinds) or not 0 < value < limit:
        expected = "whole number" if whole else "number"
        raise ValueError(f"{name} must be a positive {expected}, not {value!r}")


def _require_known(what: str, value: Any, known: Any) -> None:
    if not isinstance(value, str) or value not in known:
        raise ValueError(f"the {what} {value!r} is not supported, only {', '.join(known)}")


@dataclasses.dataclass(kw_only=True)
class LlamaConfig:
    """The defaults are Llama-7B's."""

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int = 0  # 0 or None: one for each attention head
    head_dim: int = 0  # 0 or None: hidden_size / num_attention_heads
    max_position_embeddings: int = 2048
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_divisors: list[float] | None = None  # of each frequency, as a GGUF file may have them
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    model_type: str = "llama"  # "qwen2" has biases on the queries, keys and values
    sliding_window: int | None = None
    layer_types: list[str] | None = None  # None: every layer uses the window, if there is one
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    residual_in_fp32: bool = False

    def __post_init__(self) -> None:
        _require_known("architecture", self.model_type, ARCHITECTURES)
        _require_known("activation", self.hidden_act, ACTIVATIONS)
        for name in (
            "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
            "max_position_embeddings"
        ).split():
            _require_positive(name, getattr(self, name))
        heads = self.num_attention_heads
        if not self.head_dim and self.hidden_size % heads:
            raise ValueError(f"hidden_size {self.hidden_size} does not divide into {heads} heads")
        self.head_dim = self.head_dim or self.hidden_size // heads
        self.num_key_value_heads = self.num_key_value_heads or heads
        _require_positive("head_dim", self.head_dim)
        _require_positive("num_key_value_heads", self.num_key_value_heads)
        _require_positive("rms_norm_eps", self.rms_norm_eps, whole=False)
        if heads % self.num_key_value_heads:
            raise ValueError(
                f"num_key_value_heads {self.num_key_value_heads} does not divide {heads} heads"
            )
        if self.head_dim % 2:
            raise ValueError(f"RoPE turns pairs, so head_dim must be even, not {self.head_dim}")
        for name in ("tie_word_embeddings", "attention_bias", "mlp_bias", "residual_in_fp32"):
            if getattr(self, name) not in (True, False, None):
                raise ValueError(f"{name} must be true or false, not {getattr(self, name)!r}")
        if not all(isinstance(token, int | np.integer) for token in self.end_tokens):
            raise ValueError(f"eos_token_id must be an id or a list, not {self.eos_token_id!r}")
        self._check_windows()
        self._check_rope()

    def _check_windows(self) -> None:
        if self.sliding_window is not None:
            _require_positive("sliding_window", self.sliding_window)
        if self.layer_types is not None:
            kinds, layers = self.layer_types, self.num_hidden_layers
            if not isinstance(kinds, list) or len(kinds) < layers:
                raise ValueError(f"layer_types must be a list with a kind for {layers} layers")
            for kind in kinds:
                _require_known("layer type", kind, ("full_attention", "sliding_attention"))

    def _check_rope(self) -> None:
        if (divisors := self.rope_divisors) is not None:
            if not isinstance(divisors, list) or len(divisors) != self.head_dim // 2:
                raise ValueError(
                    f"RoPE has {self.head_dim // 2} frequencies, and needs a divisor for each"
                )
            for divisor in divisors:
                _require_positive("a divisor of RoPE's frequencies", divisor, whole=False)
        scaling = self.rope_scaling or {}
        if not isinstance(scaling, Mapping):
            raise ValueError(f"rope_scaling must be an object, not {scaling!r}")
        self.rope_theta = scaling.get("rope_theta", self.rope_theta)
        _require_positive("rope_theta", self.rope_theta, whole=False)
        if scaling.get("partial_rotary_factor") not in (None, 1):
            raise ValueError("a partial_rotary_factor other than 1 is not supported")
        unnamed = (
            "unnamed" if scaling.keys() - {"rope_theta", "partial_rotary_factor"} else "default"
        )
        kind = scaling.get("rope_type", scaling.get("type", unnamed))
        scaling = {"original_max_position_embeddings": self.max_position_embeddings, **scaling}
        _require_known("RoPE kind", kind, _ROPE_SETTINGS)
        settings = {name: scaling.get(name) for name in _ROPE_SETTINGS[kind]}
        for name, value in settings.items():
            _require_positive(f"the {name} of {kind} RoPE", value, whole=False)
        if kind == "llama3" and scaling["high_freq_factor"] <= scaling["low_freq_factor"]:
            raise ValueError("llama3 RoPE needs a high_freq_factor above its low_freq_factor")
        self.rope_scaling = {"rope_type": kind, **settings} if settings else None

    @property
    def end_tokens(self) -> list[int]:
        ids = self.eos_token_id
        return [] if ids is None else list(ids) if isinstance(ids, list | tuple) else [ids]

    def window(self, layer: int) -> int | None:
        """How many of the latest keys a query of this layer sees; None is all of them."""
        slides = self.layer_types is None or self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if slides else None

    def rope_frequencies(self) -> np.ndarray:
        """Radians per position for each pair, rounded to float32 where training rounded them."""
        exponents = np.arange(0, self.head_dim, 2, dtype=np.float32) / self.head_dim
        frequencies = 1 / (self.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
        frequencies /= np.array(self.rope_divisors or 1, np.float32)
        if (scaling := self.rope_scaling) is None:
            return frequencies
        kept: Any = 0  # how much of a frequency escapes the scaling
        if scaling["rope_type"] == "llama3":
            turns = scaling["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            kept = np.clip((turns - low) / (high - low), 0, 1)
        return (frequencies * (kept + (1 - kept) / scaling["factor"])).astype(np.float32)

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> LlamaConfig:
        """Reads the contents of a config.json, old or new."""
        kind = _model_type(settings)
        given = {**_DEFAULTS.get(kind, {}), **settings, "model_type": kind}
        rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
        if not isinstance(rope, Mapping):
            raise ValueError(f"the RoPE settings must be an object, not {rope!r}")
        given["rope_scaling"] = rope = dict(rope)
        if given.get("partial_rotary_factor") not in (None, 1):
            rope["partial_rotary_factor"] = given["partial_rotary_factor"]
        if given.get(name := "original_max_position_embeddings") and "factor" in rope:
            rope[name] = given[name]  # as in transformers, the outer one wins
        if given.get("is_causal") is False:
            raise ValueError("attention in both directions (is_causal false) is not supported")
        if kind != "llama":  # only Llama has these switches
            given["attention_bias"] = given["mlp_bias"] = False
        if kind == "llama" or (kind == "qwen2" and not given.get("use_sliding_window")):
            given["sliding_window"] = None
        if given["sliding_window"] is None:
            given["layer_types"] = None
        names = {field.name for field in dataclasses.fields(cls)}
        config = cls(**{name: value for name, value in given.items() if name in names})
        if kind == "qwen2" and config.sliding_window and config.layer_types is None:
            layers, full = config.num_hidden_layers, given.get("max_window_layers", 28)
            if not isinstance(full, int) or layers > 1 << 16:
                raise ValueError(f"max_window_layers {full!r} does not suit {layers} layers")
            kinds = ("full_attention", "sliding_attention")
            config.layer_types = [kinds[layer >= full] for layer in range(layers)]
        return config

    def to_dict(self) -> dict[str, Any]:
        """The contents of a config.json that transformers reads."""
        settings = dataclasses.asdict(self)
        if self.model_type == "llama" and self.sliding_window:
            settings["model_type"] = "mistral"  # transformers' Llama would ignore the window
        settings["architectures"] = [f"{ARCHITECTURES[settings['model_type']]}ForCausalLM"]
        if self.model_type == "qwen2":
            settings |= {"use_sliding_window": bool(self.sliding_window), "max_window_layers": 0}
        for name in ("layer_types", "rope_divisors"):
            if settings[name] is None:
                del settings[name]
        return settings


def _model_type(settings: Mapping[str, Any]) -> str:
    kinds = {
        f"{name}{head}".lower(): kind
        for kind, name in ARCHITECTURES.items()
        for head in ("ForCausalLM", "Model")
    }
    kind, classes = settings.get("model_type"), settings.get("architectures") or []
    for name in classes if isinstance(classes, list) else [classes]:
        kind = kind or kinds.get(str(name).lower())
        if str(name).lower() not in kinds:
            known = ", ".join(f"{each}ForCausalLM" for each in ARCHITECTURES.values())
            named = f"{name!r} (model_type {kind!r})"
            raise ValueError(f"the architecture {named} is not supported, only {known}")
    _require_known("architecture", kind or "llama", ARCHITECTURES)
    return kind or "llama"
