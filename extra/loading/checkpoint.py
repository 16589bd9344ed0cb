"""From files to a model's weights, and back, for every architecture.

Whatever its format, a checkpoint is a config and lazy arrays under the model's own names.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from minigrad import Device, Tensor, nn
from minigrad.dtype import DType, dtypes
from minigrad.formats.lazy_array import CheckpointError, LazyArray
from minigrad.formats.packed_array import PackedArray
from minigrad.helpers import atomic_write, dedup
from minigrad.nn.state import get_state_dict, safe_save
from minigrad.quant import lora_state_dict

from ..text_files import read_json
from . import save_compressed, save_gptq
from .gguf import read_gguf_model
from .hub import Source, resolve
from .meta import read_meta
from .outlines import outlines_of
from .quantized import OWN_SETTINGS, base_name, join_layers, read_settings
from .registry import ARCHITECTURES, ModelConfig, require_known
from .weights import find_gguf, read_weights

_FLOATS = {dtype.name: dtype for dtype in dtypes.floats}
EXPORTS: dict[str, Any] = {"gptq": save_gptq, "compressed-tensors": save_compressed}
_WRAPPER = "_orig_mod."  # which torch.compile puts before the names of a module's weights


@dataclass
class Checkpoint:
    config: Any
    weights: dict[str, LazyArray]
    folder: Path
    settings: dict[str, Any]  # all of config.json, where there is one

    def default_dtype(self, device: str | None) -> DType:
        """A GPU runs a model in the precision that it was saved in, and a CPU in float32."""
        if not Device.canonicalize(device).startswith("CUDA"):
            return dtypes.default_float
        return self.saved_dtype()

    def saved_dtype(self) -> DType:
        norm = self.weights.get("model.norm.weight")
        name = self.settings.get("dtype") or self.settings.get("torch_dtype")
        return _FLOATS.get(str(name or (norm and norm.dtype.name)), dtypes.default_float)


def fetch_model(source: Source, family: type[ModelConfig], revision: str | None = None) -> Path:
    """`resolve`, which downloads no weights for a model that would be refused."""

    def check(folder: Path) -> None:
        settings = read_json(folder / "config.json")
        family.from_checkpoint(settings)
        read_settings(folder, settings)

    return resolve(source, check=check, revision=revision)


def open_checkpoint(source: Source, family: type[ModelConfig] | None = None) -> Checkpoint:
    """Reads the config and the weights' headers from a Hugging Face name, a folder or a file.

    `family` is any config class of the family that is wanted: by default, the decoders.
    """
    family = family or ARCHITECTURES["llama"]
    path = fetch_model(source, family)
    folder = path if path.is_dir() else path.parent
    asks_for_meta = path.name.startswith(("consolidated.", "params.json"))
    described = (folder / "config.json").is_file()
    settings: dict[str, Any] = {}
    if gguf := find_gguf(path):
        config, weights = read_gguf_model(gguf)
        settings["dtype"] = config.gguf_dtype
    elif (folder / "params.json").is_file() and (asks_for_meta or not described):
        config, weights = read_meta(folder)
    elif described:
        config, settings = _read_config(folder, family)
        packing = read_settings(folder, settings)
        stored = read_weights(folder if path.name == "config.json" else path, base_name(packing))
        weights = join_layers({n.replace(_WRAPPER, ""): a for n, a in stored.items()}, packing)
    else:
        raise FileNotFoundError(f"{folder} has no config.json or params.json")
    family.of_type(config.model_type)
    if config.num_hidden_layers > len(weights):  # before so many layers are built
        raise CheckpointError(
            f"{folder} has {len(weights)} tensors, too few for {config.num_hidden_layers} layers"
        )
    return Checkpoint(config, config.import_weights(weights), folder, settings)


def _read_config(folder: Path, family: type[ModelConfig]) -> tuple[Any, dict[str, Any]]:
    settings = read_json(file := folder / "config.json")
    try:
        config = family.from_checkpoint(settings)
        if config.family == "decoder" and (file := folder / "generation_config.json").is_file():
            more = replace(config, eos_token_id=read_json(file).get("eos_token_id")).end_tokens
            if set(more) - set(config.end_tokens):
                config.eos_token_id = dedup(config.end_tokens + more)
    except ValueError as error:
        raise CheckpointError(f"{file}: {str(error).removeprefix(f'{file} ')}") from None
    return config, settings


def named_weights(model: Any) -> list[tuple[list[str], Tensor]]:
    """Each tensor once, with all of its names: a tied weight has several."""
    found: dict[int, tuple[list[str], Tensor]] = {}
    for name, tensor in get_state_dict(model).items():
        found.setdefault(id(tensor), ([], tensor))[0].append(name)
    return list(found.values())


def settle_ties(model: Any, weights: dict[str, LazyArray]) -> bool:
    """Leaves each tied weight's array under its first name. False if its copies differ."""
    for names, _ in named_weights(model):
        copies = [weights[name] for name in names if name in weights]
        if not all(each is copies[0] or np.array_equal(copies[0], each) for each in copies):
            return False
        for name in names[1:]:
            if name in weights:
                weights.setdefault(names[0], weights.pop(name))
    return True


def load_weights(
    model: Any, weights: Mapping[str, LazyArray], optional: Callable[[str], bool] = lambda _: False
) -> list[str]:
    """Gives every weight its array, to be read and converted when it is first used.

    An array without a weight is an error. So is a weight without an array, unless it is
    `optional`: those keep their values, and their names are returned.
    """
    left, fresh = dict(weights), []
    for path, layer in get_state_dict(model, tensor_type=nn.Linear).items():
        # Some exporters give every layer a bias, whatever the config says.
        if layer.bias is None and (bias := f"{path}.bias") in left:
            if not left[bias].read().any():
                del left[bias]
                continue
            weight = layer.weight
            layer.bias = Tensor.zeros(weight.shape[0], dtype=weight.dtype, device=weight.device)
            layer.bias._peers = weight._peers
    for (name, *_), tensor in named_weights(model):
        if name in left:
            _fill(tensor, name, left.pop(name))
        elif optional(name):
            fresh.append(name)
        else:
            raise CheckpointError(f"the checkpoint has no {name}")
    if left:
        more = f" and {len(left) - 1} more tensors" if len(left) > 1 else ""
        raise CheckpointError(
            f"the checkpoint has {next(iter(left))}{more}, for which its config has no place"
        )
    return sorted(fresh)


def _fill(tensor: Tensor, name: str, array: LazyArray) -> None:
    if array.shape != tensor.shape:
        raise CheckpointError(
            f"{name} has shape {array.shape} in the checkpoint; its config implies {tensor.shape}"
        )
    if "float" not in array.dtype.name:
        raise CheckpointError(f"{name} is {array.dtype} in the checkpoint, not a float type")
    try:
        tensor.replace(array.tensor(tensor.dtype, tensor.device))
        if isinstance(array, PackedArray):  # now, so that only one is ever held in both layouts
            tensor.realize()
    except ValueError as error:
        raise CheckpointError(f"cannot load {name}: {error}") from None


def _unpacked(weight: Tensor, dtype: DType) -> LazyArray:
    """Lazily, so that only one is in memory at a time."""
    return LazyArray(dtype.numpy, weight.shape, lambda: weight.dequantize(dtype)._read())


def save_checkpoint(
    model: Any, folder: Path, form: str = "minigrad", source: Checkpoint | None = None
) -> None:
    """`form` is that of quantized weights. The others are copied from `source`, if it is given."""
    require_known("format", form, ("minigrad", *EXPORTS, "float"))
    if lora_state_dict(model):
        raise ValueError(
            "save_pretrained: a checkpoint has no place for LoRA adapters; call merge_lora first, "
            "or write them alone with save_adapter"
        )
    weights: dict[str, Any] = {names[0]: tensor for names, tensor in named_weights(model)}
    settings, files = model.stored_settings(), model.carried_files()
    dtype = source.saved_dtype() if source else model.dtype
    settings["dtype"] = settings["torch_dtype"] = dtype.name
    settings.pop("quantization_config", None)
    floats = [name for name, weight in weights.items() if weight.dtype in dtypes.floats]
    if source:
        settle_ties(model, source.weights)
        weights |= {name: source.weights[name] for name in floats}
    if form in EXPORTS:
        packing = settings["quantization_config"] = EXPORTS[form].settings_for(outlines_of(model))
        for name in [name for name in weights if name not in floats]:
            try:
                parts = EXPORTS[form].tensors_for(weights.pop(name), packing)
            except ValueError as error:
                raise ValueError(f"cannot export {name}: {error}") from None
            weights |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
        if form == "gptq":
            files["quantize_config.json"] = _json(packing)
    elif form == "float":
        weights |= {name: _unpacked(weights[name], dtype) for name in weights.keys() - floats}
    elif len(floats) < len(weights):
        settings["quantization_config"] = OWN_SETTINGS
    weights, files["config.json"] = model.config.export_weights(weights), _json(settings)
    folder.mkdir(parents=True, exist_ok=True)
    safe_save(weights, folder / "model.safetensors", {"format": "pt"})
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        with atomic_write(folder / name) as file:
            file.write(contents)
    if form != "gptq":
        (folder / "quantize_config.json").unlink(missing_ok=True)  # it would outrank config.json


def _json(settings: Mapping[str, Any]) -> bytes:
    return json.dumps(settings, indent=2, default=lambda number: number.item()).encode() + b"\n"
