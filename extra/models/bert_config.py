"""The settings of a BERT model, under Hugging Face's names."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from .activations import ACTIVATIONS

# Settings for which any other value would be a different model.
_FIXED = {
    "model_type": "bert",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
}
_OTHERS = ("id2label", "label2id", "problem_type", "pad_token_id", "use_cache")


@dataclasses.dataclass(frozen=True)
class BertConfig:
    """Hugging Face's settings, with BERT-large's values."""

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

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> BertConfig:
        """From the contents of a config.json."""
        for name, only in _FIXED.items():
            if settings.get(name, only) not in (only, None):
                raise ValueError(f"BERT: {name} {settings[name]!r} is not supported, only {only!r}")
        names = {field.name for field in dataclasses.fields(cls)} - {"others"}
        known = {name: value for name, value in settings.items() if name in names}
        if isinstance(settings.get("id2label"), dict):
            known.setdefault("num_labels", len(settings["id2label"]))
        return cls(**known, others={k: v for k, v in settings.items() if k not in names})

    def to_dict(self) -> dict[str, Any]:
        settings = dataclasses.asdict(self)
        others = settings.pop("others")
        if len(others.get("id2label") or ()) != self.num_labels:
            others = {k: v for k, v in others.items() if k not in ("id2label", "label2id")}
        return {**others, **settings, "model_type": "bert"}


def check_names(settings: Mapping[str, Any]) -> None:
    """A whole config.json may hold anything, but a lone unknown keyword is a mistake."""
    names = [field.name for field in dataclasses.fields(BertConfig) if field.name != "others"]
    for name in settings.keys() - {*names, *_FIXED, *_OTHERS}:
        if "model_type" not in settings and "architectures" not in settings:
            raise TypeError(f"BERT: unknown setting {name!r}; the settings are {', '.join(names)}")
