"""Loads and saves BERT's weights as Hugging Face stores them."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from minigrad import Tensor, dtypes
from minigrad.distributed.placement import DeviceMap, Limits, place_weights, weight_bytes
from minigrad.dtype import DTypeLike, to_dtype
from minigrad.formats.lazy_array import CheckpointError, LazyArray
from minigrad.helpers import atomic_write
from minigrad.nn.state import get_state_dict, safe_save

from ..loading.hub import Source, resolve
from ..loading.weights import check_loadable, read_weights
from ..text_files import read_json
from ..tokenizer import TOKENIZER_FILES
from .bert_config import BertConfig, check_names

_ENCODER = ("embeddings.", "encoder.")
_WORDS, _DECODER = "embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"


def _stored_config(settings: Mapping[str, Any]) -> BertConfig:
    """Where a config.json is silent, Hugging Face means BERT-base."""
    base = dict(hidden_size=768, intermediate_size=3072)
    base.update(num_attention_heads=12, num_hidden_layers=12, pad_token_id=0)
    return BertConfig.from_dict({**base, **settings})


def _standard_names(arrays: Mapping[str, LazyArray]) -> dict[str, LazyArray]:
    """Without the `bert.` prefix, old spellings and buffers."""
    found = {}
    for name, array in arrays.items():
        for old, new in (("Norm.gamma", "Norm.weight"), ("Norm.beta", "Norm.bias")):
            name = name.replace(old, new)
        if not name.endswith(("embeddings.position_ids", "embeddings.token_type_ids")):
            found[name.removeprefix("bert.")] = array
    return found


def _drop_second_names(stored: dict[str, LazyArray], tied: bool) -> bool:
    """Leaves a tied weight under one name, and says whether the decoder really is tied."""
    if (bias := stored.pop("cls.predictions.decoder.bias", None)) is not None:
        stored["cls.predictions.bias"] = bias  # where they differ, transformers adds this one
    if tied and _DECODER in stored:
        decoder = stored[_DECODER]
        words = stored.setdefault(_WORDS, decoder)
        # As in transformers, a decoder that was trained apart outranks the flag.
        if tied := words is decoder or np.array_equal(words, decoder):
            del stored[_DECODER]
    return tied


class PretrainedBert:
    """What the four BERT classes share: construction from settings, loading and saving."""

    architecture: ClassVar[str]  # the class that transformers loads the saved model as
    _origin: str | None = None  # the folder that it was loaded from

    def __init__(self, config: BertConfig | None = None, **settings: Any) -> None:
        if config is not None and not isinstance(config, BertConfig):
            raise TypeError(f"{type(self).__name__}: give settings by keyword, not as {config!r}")
        check_names(settings)
        base = config.to_dict() if config else {}
        if "id2label" in settings:
            base.pop("num_labels", None)
        self.config = BertConfig.from_dict({**base, **settings})
        self._build(self.config)

    def _build(self, config: BertConfig) -> None:
        raise NotImplementedError

    def _adapt(self, stored: Mapping[str, LazyArray]) -> None:
        """Fits the model to a checkpoint before its weights are loaded."""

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
        path = resolve(source, check=_stored_config)
        folder = path if path.is_dir() else path.parent
        if not (folder / "config.json").is_file():
            raise FileNotFoundError(f"{folder} has no config.json to describe the model")
        config = _stored_config(read_json(folder / "config.json"))
        stored = _standard_names(read_weights(path))
        if config.num_hidden_layers > len(stored):  # building a billion layers would never end
            raise CheckpointError(f"{path} has only {len(stored)} tensors: too few for its layers")
        tied = settings.get("tie_word_embeddings", config.tie_word_embeddings)
        model = cls(config, **{**settings, "tie_word_embeddings": _drop_second_names(stored, tied)})
        model._origin = str(folder.absolute())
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
        check_loadable(
            self,
            lambda fresh: fresh._build(self.config),
            lambda name: not name.removeprefix("bert.").startswith(_ENCODER),
        )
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
        for name in TOKENIZER_FILES if self._origin else ():
            if (original := Path(self._origin or "", name)).is_file():
                files[name] = original.read_bytes()
        target.mkdir(parents=True, exist_ok=True)
        safe_save(weights, target / "model.safetensors", {"format": "pt"})
        for name, contents in files.items():
            with atomic_write(target / name) as file:
                file.write(contents)
