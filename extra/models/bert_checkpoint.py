"""BERT's configuration, and its weights as Hugging Face stores them."""

from __future__ import annotations

import dataclasses
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from extra.checkpoint import read_weights
from extra.hub import Source, read_json, resolve
from minigrad import Tensor, dtypes
from minigrad.distributed.placement import DeviceMap, Limits, place_weights, weight_bytes
from minigrad.dtype import DTypeLike, to_dtype
from minigrad.helpers import atomic_write
from minigrad.nn.lazy_array import CheckpointError, LazyArray
from minigrad.nn.state import get_state_dict, safe_save

ACTIVATIONS = {
    "gelu": lambda x: x.gelu(approximate="none"),
    "gelu_new": lambda x: x.gelu(),
    "gelu_pytorch_tanh": lambda x: x.gelu(),
    "relu": lambda x: x.relu(),
    "silu": lambda x: x.silu(),
    "swish": lambda x: x.silu(),
}
# Settings for which any other value would be a different model.
_FIXED = {
    "model_type": "bert",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
}
_NO_EFFECT = ("id2label", "label2id", "problem_type", "pad_token_id", "use_cache")
_ENCODER = ("embeddings.", "encoder.")
_WORDS, _DECODER = "embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "vocab.txt"),
    *("special_tokens_map.json", "added_tokens.json"),
)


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
                if type(value) not in (int, float) or not 0 <= value <= 1:  # type: ignore[operator]
                    raise ValueError(f"BERT: {name} must be a number in [0, 1], got {value!r}")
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


def _check_names(settings: Mapping[str, Any]) -> None:
    """A whole config.json may hold anything, but a lone unknown keyword is a mistake."""
    names = [field.name for field in dataclasses.fields(BertConfig) if field.name != "others"]
    for name in settings.keys() - {*names, *_FIXED, *_NO_EFFECT}:
        if "model_type" not in settings and "architectures" not in settings:
            raise TypeError(f"BERT: unknown setting {name!r}; the settings are {', '.join(names)}")


def _standard_names(arrays: Mapping[str, LazyArray], tied: bool) -> dict[str, LazyArray]:
    """Without the `bert.` prefix, old spellings, buffers and second names of tied weights."""
    found = {}
    for name, array in arrays.items():
        for old, new in (("Norm.gamma", "Norm.weight"), ("Norm.beta", "Norm.bias")):
            name = name.replace(old, new)
        if not name.endswith(("embeddings.position_ids", "embeddings.token_type_ids")):
            found[name.removeprefix("bert.")] = array
    if (bias := found.pop("cls.predictions.decoder.bias", None)) is not None:
        if not tied or "cls.predictions.bias" not in found:
            found["cls.predictions.bias"] = bias
    if tied and _DECODER in found:
        found.setdefault(_WORDS, found.pop(_DECODER))
    return found


class PretrainedBert:
    """What the four BERT classes share: construction from settings, loading and saving."""

    architecture: ClassVar[str]  # the class that transformers loads the saved model as
    _origin: str | None = None  # the folder that it was loaded from

    def __init__(self, config: BertConfig | None = None, **settings: Any) -> None:
        if config is not None and not isinstance(config, BertConfig):
            raise TypeError(f"{type(self).__name__}: give settings by keyword, not as {config!r}")
        _check_names(settings)
        base = config.to_dict() if config else {}
        if "id2label" in settings:
            base.pop("num_labels", None)
        self.config = BertConfig.from_dict({**base, **settings})
        self._build(self.config)

    def _build(self, config: BertConfig) -> None:
        raise NotImplementedError

    def _adapt(self, stored: Mapping[str, LazyArray]) -> None:
        """Drops optional parts that the checkpoint does not have."""

    def _weights(self) -> dict[str, Tensor]:
        """Each tensor once, under the first of its names."""
        names = {id(t): (name, t) for name, t in reversed(get_state_dict(self).items())}
        return dict(sorted(names.values(), key=lambda item: item[0]))

    @classmethod
    def from_pretrained(
        cls,
        source: Source,
        *,
        dtype: DTypeLike | None = None,
        device: str | None = None,
        quant: Any = None,
        device_map: DeviceMap = None,
        max_memory: Limits = None,
        **settings: Any,
    ) -> Self:
        """Loads a Hugging Face name, a folder or a weights file. `settings` override config.json.

        A head that the checkpoint lacks starts at random, with a warning that names its weights.
        """
        wanted = dtypes.default_float if dtype is None else to_dtype(dtype)
        if wanted not in dtypes.floats:
            raise TypeError(f"from_pretrained: dtype must be a float type, got {wanted}")
        path = resolve(source)
        folder = path if path.is_dir() else path.parent
        if not (folder / "config.json").is_file():
            raise FileNotFoundError(f"{folder} has no config.json to describe the model")
        # Where a file is silent, Hugging Face means BERT-base.
        base = dict(hidden_size=768, intermediate_size=3072)
        base.update(num_attention_heads=12, num_hidden_layers=12)
        config = BertConfig.from_dict({**base, **read_json(folder / "config.json")})
        arrays = read_weights(path)
        if config.num_hidden_layers > len(arrays):  # building a billion layers would never end
            raise CheckpointError(f"{path} has only {len(arrays)} tensors: too few for its layers")
        model = cls(config, **settings)
        model._origin = str(folder.absolute())
        stored = _standard_names(arrays, model.config.tie_word_embeddings)
        model._adapt(stored)
        places = place_weights(
            model, device_map, max_memory, device, lambda: weight_bytes(model, {}, wanted, quant)
        )
        model._load(stored, path, wanted, places, "num_hidden_layers" in settings)
        if quant is not None:
            from minigrad.quant import quantize_

            quantize_(model, quant)
        return model

    def _load(
        self,
        stored: dict[str, LazyArray],
        path: Path,
        dtype: Any,
        places: Mapping[str, str],
        shortened: bool,
    ) -> None:
        weights = self._weights()
        fresh = []
        for name, tensor in weights.items():
            key, place = name.removeprefix("bert."), places[name]
            if (array := stored.pop(key, None)) is None:
                if key.startswith(_ENCODER):
                    raise CheckpointError(f"{path} lacks the weight {name}")
                fresh.append(name)
                tensor.replace(Tensor(tensor, place, dtype))
            elif array.shape != tensor.shape or np.dtype(array.dtype).kind in "biu":
                raise CheckpointError(
                    f"{path} has {name} as {array.dtype}{list(array.shape)}, but the "
                    f"configuration calls for floats of shape {list(tensor.shape)}"
                )
            else:
                tensor.replace(array.tensor(dtype, place))
        for name in stored:
            if name.startswith(_ENCODER) and not shortened:
                raise CheckpointError(f"{path} has {name}, which its configuration does not use")
        if fresh:
            warnings.warn(
                f"{path} lacks {', '.join(fresh)}: they start untrained, so train them before use",
                stacklevel=3,
            )

    def save_pretrained(self, folder: Source) -> None:
        """Writes a folder that this class and transformers load, with the source's tokenizer."""
        target, weights = Path(folder).expanduser(), self._weights()
        weights = {
            name: tensor if tensor.dtype in dtypes.all else tensor.dequantize(dtypes.float32)
            for name, tensor in weights.items()
        }
        settings = {**self.config.to_dict(), "architectures": [self.architecture]}
        settings.pop("torch_dtype", None)
        settings["dtype"] = next(t for name, t in weights.items() if _WORDS in name).dtype.name
        if _DECODER in weights:  # transformers unties the bias along with the weight
            weights["cls.predictions.decoder.bias"] = weights["cls.predictions.bias"]
        files = {"config.json": json.dumps(settings, indent=2, sort_keys=True).encode() + b"\n"}
        for name in _TOKENIZER_FILES if self._origin else ():
            if (original := Path(self._origin or "", name)).is_file():
                files[name] = original.read_bytes()
        target.mkdir(parents=True, exist_ok=True)
        safe_save(weights, target / "model.safetensors", {"format": "pt"})
        for name, contents in files.items():
            with atomic_write(target / name) as file:
                file.write(contents)
