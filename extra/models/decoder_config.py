"""The settings that all decoders have, under Hugging Face's names."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Set
from typing import Any, ClassVar

import numpy as np

from minigrad.formats.lazy_array import LazyArray

from ..loading.gguf import GgufModel
from ..loading.registry import ModelConfig, require_known
from .activations import ACTIVATIONS
from .checks import require_positive, require_share, require_switch
from .rope import Rope, check_divisors, checked_scaling

FULL, SLIDING = "full_attention", "sliding_attention"
_MOST_LAYERS = 1 << 16
# Settings that transformers heeds in any architecture, with the values that change nothing.
_NEUTRAL = {"is_causal": True, "use_bidirectional_attention": False, "per_layer_config": {}}


@dataclasses.dataclass(kw_only=True)
class DecoderConfig(ModelConfig):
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
    model_type: str = "llama"
    sliding_window: int | None = None
    layer_types: list[str] | None = None  # None: every layer uses the window, if there is one
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    residual_in_fp32: bool = False
    initializer_range: float = 0.02
    attention_dropout: float = 0.0

    family = "decoder"
    unused: ClassVar[Set[str]] = frozenset()  # fields that this architecture's config.json lacks
    gguf_name: ClassVar[str | None] = None  # its general.architecture; subclasses do not inherit it
    gguf_modules: ClassVar[Mapping[str, str]] = {}  # its own names for GGUF's
    gguf_pairs: ClassVar[bool] = False  # whether GGUF has queries and keys in Meta's order
    gguf_dtype: ClassVar[str] = "float16"

    def __post_init__(self) -> None:
        require_known("activation", self.hidden_act, ACTIVATIONS)
        for name in (
            "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
            "max_position_embeddings"
        ).split():
            require_positive(name, getattr(self, name))
        heads = self.num_attention_heads
        if not self.head_dim and self.hidden_size % heads:
            raise ValueError(f"hidden_size {self.hidden_size} does not divide into {heads} heads")
        self.head_dim = self.head_dim or self.hidden_size // heads
        self.num_key_value_heads = self.num_key_value_heads or heads
        require_positive("head_dim", self.head_dim)
        require_positive("num_key_value_heads", self.num_key_value_heads)
        require_positive("rms_norm_eps", self.rms_norm_eps, whole=False)
        self.attention_dropout = self.attention_dropout or 0.0
        require_share("attention_dropout", self.attention_dropout)
        if self.initializer_range != 0:
            require_positive("initializer_range", self.initializer_range, whole=False)
        if heads % self.num_key_value_heads:
            raise ValueError(
                f"num_key_value_heads {self.num_key_value_heads} does not divide {heads} heads"
            )
        for name in ("tie_word_embeddings", "attention_bias", "mlp_bias", "residual_in_fp32"):
            require_switch(name, getattr(self, name))
        if not all(isinstance(token, int | np.integer) for token in self.end_tokens):
            raise ValueError(f"eos_token_id must be an id or a list, not {self.eos_token_id!r}")
        self._check_windows()
        self._check_rope()

    def _check_windows(self) -> None:
        if self.sliding_window is not None:
            require_positive("sliding_window", self.sliding_window)
        if self.layer_types is not None:
            kinds, layers = self.layer_types, self.num_hidden_layers
            if not isinstance(kinds, list) or len(kinds) < layers:
                raise ValueError(f"layer_types must be a list with a kind for {layers} layers")
            for kind in kinds:
                require_known("layer type", kind, (FULL, SLIDING))

    def _check_rope(self) -> None:
        scaling = self.rope_scaling or {}
        if not isinstance(scaling, Mapping):
            raise ValueError(f"rope_scaling must be an object, not {scaling!r}")
        self.rope_theta = scaling.get("rope_theta", self.rope_theta)
        require_positive("rope_theta", self.rope_theta, whole=False)
        share = scaling.get("partial_rotary_factor")
        if share is not None and hasattr(self, "partial_rotary_factor"):
            self.partial_rotary_factor = share
        elif share not in (None, 1):
            raise ValueError(f"{self.model_type} takes no partial_rotary_factor other than 1")
        require_share("partial_rotary_factor", getattr(self, "partial_rotary_factor", 1))
        if (size := self._rotary_size) % 2 or not size:
            raise ValueError(f"RoPE turns pairs, so its part of head_dim must be even, not {size}")
        if self.rope_divisors is not None:
            check_divisors("rope_divisors", self.rope_divisors, size)
        self.rope_scaling = checked_scaling(scaling, size, self.max_position_embeddings)

    @property
    def _rotary_size(self) -> int:
        return int(self.head_dim * getattr(self, "partial_rotary_factor", 1))

    def for_each_layer(self, value: Callable[[int], Any]) -> list[Any]:
        if self.num_hidden_layers > _MOST_LAYERS:
            raise ValueError(f"num_hidden_layers is {self.num_hidden_layers}, over {_MOST_LAYERS}")
        return [value(layer) for layer in range(self.num_hidden_layers)]

    def slide_where(self, slides: Callable[[int], Any]) -> None:
        """Sets `layer_types` by a rule, if there is a window and they were not given."""
        if self.sliding_window and self.layer_types is None:
            self.layer_types = self.for_each_layer(lambda n: SLIDING if slides(n) else FULL)

    @property
    def end_tokens(self) -> list[int]:
        ids = self.eos_token_id
        return [] if ids is None else list(ids) if isinstance(ids, list | tuple) else [ids]

    @property
    def context(self) -> int:
        """The most tokens that the model reads at once."""
        return self.ropes()["default"].context

    def window(self, layer: int) -> int | None:
        """How many of the latest keys a query of this layer sees; None is all of them."""
        slides = self.layer_types is None or self.layer_types[layer] == SLIDING
        return self.sliding_window if slides else None

    def ropes(self) -> dict[str, Rope]:
        """The rotations that layers use, by name."""
        scaling, context = self.rope_scaling or {}, self.max_position_embeddings
        rope = Rope(self._rotary_size, self.rope_theta, scaling, context, self.rope_divisors)
        return {"default": rope}

    def rope_frequencies(self) -> np.ndarray:
        return self.ropes()["default"].frequencies()

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Any:
        """Reads the contents of a config.json, old or new, of any registered decoder."""
        return cls._architecture(settings).read(dict(settings))

    @classmethod
    def _architecture(cls, settings: Mapping[str, Any]) -> Any:
        known = cls.known()
        classes = {name.lower(): kind for kind, each in known.items() for name in each.classes()}
        kind, named = settings.get("model_type"), settings.get("architectures") or []
        for name in named if isinstance(named, list) else [named]:
            kind = kind or classes.get(str(name).lower())
            if str(name).lower() not in classes:
                supported = ", ".join(each.classes()[0] for each in known.values())
                raise ValueError(
                    f"the architecture {name!r} (model_type {kind!r}) is not supported, "
                    f"only {supported}"
                )
        return cls.of_type(kind or cls.model_type)

    @classmethod
    def classes(cls) -> tuple[str, ...]:
        """The classes of transformers whose checkpoints this reads. It writes the first's."""
        return f"{cls.title}ForCausalLM", f"{cls.title}Model"

    @classmethod
    def read(cls, settings: dict[str, Any]) -> Any:
        """The config for a config.json of this architecture. Subclasses translate its keys."""
        for name, neutral in _NEUTRAL.items():
            if settings.get(name) not in (None, neutral):
                raise ValueError(f"{name} {settings[name]!r:.60} is not supported")
        rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
        if not isinstance(rope, Mapping):
            raise ValueError(f"the RoPE settings must be an object, not {rope!r}")
        rope = dict(rope)
        if (share := settings.pop("partial_rotary_factor", None)) is not None:
            rope.setdefault("partial_rotary_factor", share)
        named = "rope_type" in rope or "type" in rope
        if settings.get(name := "original_max_position_embeddings") and named:
            rope[name] = settings[name]  # as in transformers, the outer one wins
        names = {field.name for field in dataclasses.fields(cls)} - {*cls.unused, "model_type"}
        given = {name: value for name, value in settings.items() if name in names}
        if given.get("sliding_window", cls.sliding_window) is None:
            given["layer_types"] = None
        given["rope_scaling"] = rope
        return cls(**given)

    def to_dict(self) -> dict[str, Any]:
        settings = dataclasses.asdict(self)
        settings["architectures"] = [self.known().get(self.model_type, type(self)).classes()[0]]
        for name in ("layer_types", "rope_divisors"):
            if settings[name] is None:
                del settings[name]
        return settings

    def import_weights(self, weights: dict[str, LazyArray]) -> dict[str, LazyArray]:
        bare = ("embed_tokens.", "layers.", "norm.")  # a model that was saved without its head
        return {
            f"model.{name}" if name.startswith(bare) else name: array
            for name, array in weights.items()
            if not name.endswith("rotary_emb.inv_freq")
        }

    @classmethod
    def gguf_settings(cls, file: GgufModel, usual: Mapping[str, Any]) -> dict[str, Any]:
        """The fields that a GGUF file gives beyond, or instead of, the `usual` ones."""
        return {}

    def gguf_weight(self, name: str, array: LazyArray) -> LazyArray:
        """Undoes what llama.cpp's converter did to a weight's values."""
        return array
