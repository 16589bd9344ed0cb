"""The settings that all encoders have, under Hugging Face's names."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

from minigrad.formats.lazy_array import LazyArray

from ..loading.registry import ModelConfig
from .activations import ACTIVATIONS

# Settings for which any other value would be a different model.
_FIXED = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
}
_OTHERS = (
    "bos_token_id",
    "eos_token_id",
    "id2label",
    "label2id",
    "problem_type",
    "pad_token_id",
    "use_cache",
)


@dataclasses.dataclass(frozen=True)
class EncoderConfig(ModelConfig):
    hidden_size: int = 1024
    intermediate_size: int = 4096
    max_position_embeddings: int = 512
    num_attention_heads: int = 16
    num_hidden_layers: int = 24
    type_vocab_size: int = 2
    vocab_size: int = 30522
    attention_probs_dropout_prob: float = 0.1
    hidden_dropout_prob: float = 0.1
    classifier_dropout: float | None = None
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    initializer_range: float = 0.02
    tie_word_embeddings: bool = True
    num_labels: int = 2
    # The rest of config.json, such as label names, which is kept for saving.
    others: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    model_type: str = "bert"

    family = "encoder"
    prefix: ClassVar[str]  # the encoder's attribute in a model with a head
    word_head: ClassVar[str]  # the path of the module that holds `decoder` and `bias`
    spellings: ClassVar[Mapping[str, str]] = {}  # for fields, the names in its config.json
    # What a checkpoint means when it is silent.
    silent: ClassVar[Mapping[str, Any]] = dict(
        hidden_size=768,
        intermediate_size=3072,
        num_attention_heads=12,
        num_hidden_layers=12,
        pad_token_id=0,
    )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type == "int" and (type(value) is not int or value < 1):
                raise ValueError(f"BERT: {name} must be a positive integer, got {value!r}")
            if "float" in str(field.type) and (value is not None or field.type == "float"):
                most = 1 if "dropout" in name else math.inf
                if type(value) not in (int, float) or not 0 <= value <= most:  # type: ignore[operator]
                    raise ValueError(f"BERT: {name} must be a number in [0, {most}], got {value!r}")
        if not isinstance(tied := self.tie_word_embeddings, bool):
            raise ValueError(f"BERT: tie_word_embeddings must be true or false, got {tied!r}")
        if (pad := self.others.get("pad_token_id")) is not None and type(pad) is not int:
            raise ValueError(f"BERT: pad_token_id must be an integer, got {pad!r}")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"BERT: hidden_size {self.hidden_size} does not divide into "
                f"{self.num_attention_heads} attention heads"
            )
        if not isinstance(self.hidden_act, str) or self.hidden_act not in ACTIVATIONS:
            known = ", ".join(ACTIVATIONS)
            raise ValueError(f"BERT: hidden_act {self.hidden_act!r} is not one of {known}")

    @property
    def pad_token_id(self) -> int | None:
        return self.others.get("pad_token_id")

    @property
    def context(self) -> int:
        """The most tokens that the model reads at once."""
        return self.max_position_embeddings

    @property
    def labels(self) -> list[str]:
        """The names of a classifier's outputs."""
        names = {str(n): name for n, name in (self.others.get("id2label") or {}).items()}
        names = names if len(names) == self.num_labels else {}
        return [names.get(str(n), f"LABEL_{n}") for n in range(self.num_labels)]

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Any:
        """From the contents of a config.json, of any registered encoder."""
        kind = cls.of_type(settings.get("model_type") or cls.model_type)
        for name, only in _FIXED.items():
            if settings.get(name, only) not in (only, None):
                raise ValueError(f"BERT: {name} {settings[name]!r} is not supported, only {only!r}")
        given = {name: value for name, value in settings.items() if name != "model_type"}
        for name, spelling in kind.spellings.items():
            if spelling in given:
                given.setdefault(name, given.pop(spelling))
        names = {field.name for field in dataclasses.fields(kind)} - {"others"}
        known = {name: value for name, value in given.items() if name in names}
        if isinstance(given.get("id2label"), dict):
            known.setdefault("num_labels", len(given["id2label"]))
        return kind(**known, others={k: v for k, v in given.items() if k not in names})

    @classmethod
    def from_checkpoint(cls, settings: Mapping[str, Any]) -> Any:
        kind = cls.of_type(settings.get("model_type") or cls.model_type)
        return kind.from_dict({**kind.silent, **settings})

    def to_dict(self) -> dict[str, Any]:
        settings = dataclasses.asdict(self)
        others = settings.pop("others")
        if len(others.get("id2label") or ()) != self.num_labels:
            others = {k: v for k, v in others.items() if k not in ("id2label", "label2id")}
        return others | {self.spellings.get(name, name): value for name, value in settings.items()}

    def changed(self, settings: Mapping[str, Any]) -> Any:
        """A copy with these settings. A whole config.json may hold anything, but a lone unknown
        keyword is a mistake."""
        kind = self.of_type(settings.get("model_type") or self.model_type)
        names = [field.name for field in dataclasses.fields(kind) if field.name != "others"]
        whole = "model_type" in settings or "architectures" in settings
        unknown = settings.keys() - {*names, *kind.spellings.values(), *_FIXED, *_OTHERS}
        if unknown and not whole:
            name = min(unknown)
            raise TypeError(f"BERT: unknown setting {name!r}; the settings are {', '.join(names)}")
        base = self.to_dict() if kind is type(self) else {}
        if "id2label" in settings:
            base.pop("num_labels", None)
        return kind.from_dict({**base, **settings})

    def import_weights(self, weights: dict[str, LazyArray]) -> dict[str, LazyArray]:
        """Without the encoder's prefix, old spellings and buffers."""
        found = {}
        for name, array in weights.items():
            for old, new in (("Norm.gamma", "Norm.weight"), ("Norm.beta", "Norm.bias")):
                name = name.replace(old, new)
            if not name.endswith(("embeddings.position_ids", "embeddings.token_type_ids")):
                found[name.removeprefix(f"{self.prefix}.")] = array
        if (bias := found.pop(f"{self.word_head}.decoder.bias", None)) is not None:
            found[f"{self.word_head}.bias"] = bias  # where they differ, transformers adds this one
        if self.tie_word_embeddings and (decoder := found.get(f"{self.word_head}.decoder.weight")):
            found.setdefault("embeddings.word_embeddings.weight", decoder)
        return found

    def export_weights(self, weights: dict[str, Any]) -> dict[str, Any]:
        if f"{self.word_head}.decoder.weight" not in weights:
            return weights
        # transformers unties the bias along with the weight.
        return {**weights, f"{self.word_head}.decoder.bias": weights[f"{self.word_head}.bias"]}
