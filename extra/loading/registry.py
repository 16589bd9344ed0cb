"""The architectures that can be loaded. Each is a config class, found by its `model_type`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self, TypeVar

from minigrad.formats.lazy_array import LazyArray

ARCHITECTURES: dict[str, type[Any]] = {}
Kind = TypeVar("Kind", bound=type["ModelConfig"])


def register(config: Kind) -> Kind:
    """A class decorator: checkpoints of the config's `model_type` are built by it from now on."""
    if not (isinstance(config, type) and issubclass(config, ModelConfig)):
        raise TypeError(f"register: expected a subclass of LlamaConfig or BertConfig: {config!r}")
    if "__dataclass_fields__" not in vars(config) or "model_type" not in vars(config):
        raise TypeError(f"register: {config.__name__} must be a dataclass with its own model_type")
    ARCHITECTURES[config.model_type] = config
    return config


def require_known(what: str, value: Any, known: Collection[str]) -> None:
    if not isinstance(value, str) or value not in known:
        raise ValueError(f"the {what} {value!r} is not supported, only {', '.join(known)}")


class ModelConfig:
    """An architecture's settings, and how its files spell them and its weights."""

    model_type: str
    num_hidden_layers: int
    tie_word_embeddings: bool
    family: ClassVar[str]  # "decoder" or "encoder"
    title: ClassVar[str]  # how transformers' class names begin

    def __new__(cls, *arguments: Any, **settings: Any) -> Self:
        """`model_type=` chooses the class."""
        if settings.get("model_type", cls.model_type) == cls.model_type:
            return object.__new__(cls)
        chosen = cls.of_type(settings["model_type"])
        # Python goes on to call __init__ only for a subclass.
        return object.__new__(chosen) if issubclass(chosen, cls) else chosen(*arguments, **settings)

    @classmethod
    def known(cls) -> dict[str, type[Any]]:
        """The architectures of this family."""
        return {name: each for name, each in ARCHITECTURES.items() if each.family == cls.family}

    @classmethod
    def of_type(cls, model_type: Any) -> type[Any]:
        require_known(f"{cls.family} architecture", model_type, cls.known())
        return ARCHITECTURES[model_type]

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Any:
        """Reads the contents of a config.json, of any architecture in this family."""
        raise NotImplementedError

    @classmethod
    def from_checkpoint(cls, settings: Mapping[str, Any]) -> Any:
        """The same, with transformers' defaults if they are not the constructor's."""
        return cls.from_dict(settings)

    def to_dict(self) -> dict[str, Any]:
        """The contents of a config.json that transformers reads."""
        raise NotImplementedError

    def import_weights(self, weights: dict[str, LazyArray]) -> dict[str, LazyArray]:
        """A checkpoint's arrays under the model's names."""
        return weights

    def export_weights(self, weights: dict[str, Any]) -> dict[str, Any]:
        """The model's tensors under the names that transformers' files have."""
        return weights
