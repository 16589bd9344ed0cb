"""From files to a model's weights, and back.

Whatever its format, a checkpoint is a config and lazy arrays under Hugging Face's names.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad import Device, Tensor, nn
from minigrad.dtype import DType, dtypes
from minigrad.formats.lazy_array import CheckpointError, LazyArray
from minigrad.helpers import atomic_write, dedup
from minigrad.nn.state import get_state_dict, safe_save
from minigrad.quant import lora_state_dict

from ..models.llama_config import LlamaConfig
from ..text_files import read_json
from .gguf import read_llama_gguf
from .hub import Source, resolve
from .meta import read_meta
from .quantized import (
    OWN_SETTINGS,
    base_name,
    export_gptq,
    join_layers,
    read_settings,
)
from .weights import find_gguf, read_weights

if TYPE_CHECKING:
    from ..models.llama import LlamaForCausalLM

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_FLOATS = {dtype.name: dtype for dtype in dtypes.floats}


@dataclass
class Checkpoint:
    config: LlamaConfig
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


def open_checkpoint(source: Source) -> Checkpoint:
    """Reads the config and the weights' headers from a Hugging Face name, a folder or a file."""
    path = resolve(source)
    folder = path if path.is_dir() else path.parent
    if gguf := find_gguf(path):
        return Checkpoint(*read_llama_gguf(gguf), folder, {"dtype": "float16"})
    asks_for_meta = path.name.startswith(("consolidated.", "params.json"))
    if (folder / "params.json").is_file():
        if asks_for_meta or not (folder / "config.json").is_file():
            return Checkpoint(*read_meta(folder), folder, {})
    config, settings = _read_config(folder)
    packing = read_settings(folder, settings)
    stored = read_weights(folder if path.name == "config.json" else path, base_name(packing))
    weights = {
        f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.")) else name: array
        for name, array in join_layers(stored, packing).items()
        if not name.endswith("rotary_emb.inv_freq")
    }
    if config.num_hidden_layers > len(weights):  # before so many layers are built
        raise CheckpointError(
            f"{folder} has {len(weights)} tensors, too few for {config.num_hidden_layers} layers"
        )
    if config.tie_word_embeddings and HEAD in weights:
        head = weights[HEAD]
        embedding = weights.setdefault(EMBEDDING, head)
        # As in transformers, a head that was trained apart outranks the flag.
        config.tie_word_embeddings = embedding is head or np.array_equal(embedding, head)
    return Checkpoint(config, weights, folder, settings)


def _read_config(folder: Path) -> tuple[LlamaConfig, dict[str, Any]]:
    file = folder / "config.json"
    if not file.is_file():
        raise FileNotFoundError(f"{folder} has no config.json or params.json")
    settings = read_json(file)
    try:
        config = LlamaConfig.from_dict(settings)
        if (file := folder / "generation_config.json").is_file():
            more = LlamaConfig(eos_token_id=read_json(file).get("eos_token_id")).end_tokens
            if set(more) - set(config.end_tokens):
                config.eos_token_id = dedup(config.end_tokens + more)
    except ValueError as error:
        raise CheckpointError(f"{file}: {str(error).removeprefix(f'{file} ')}") from None
    return config, settings


def weighted_modules(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each module that has a weight, with its dotted name, in the order in which they run."""
    if hasattr(module, "weight"):
        yield path, module
        return
    children = enumerate(module) if isinstance(module, list) else vars(module).items()
    for name, child in children:
        if isinstance(child, list) or hasattr(child, "__dict__"):
            yield from weighted_modules(child, f"{path}.{name}" if path else str(name))


def load_weights(model: LlamaForCausalLM, weights: Mapping[str, LazyArray]) -> None:
    """Gives every weight its array, to be read and converted when it is first used.

    A weight without an array, or an array without a weight, is an error.
    """
    left = dict(weights)
    for path, module in weighted_modules(model):
        if path == "lm_head" and module.weight is model.model.embed_tokens.weight:
            left.pop(HEAD, None)
        else:
            _fill(module.weight, f"{path}.weight", left)
        bias = f"{path}.bias"
        if isinstance(module, nn.Linear) and module.bias is None and bias in left:
            # Some exporters give every layer a bias, whatever the config says.
            if not left[bias].read().any():
                del left[bias]
                continue
            weight = module.weight
            module.bias = Tensor.zeros(weight.shape[0], dtype=weight.dtype, device=weight.device)
            module.bias._peers = weight._peers
        if getattr(module, "bias", None) is not None:
            _fill(module.bias, bias, left)
    if left:
        more = f" and {len(left) - 1} more tensors" if len(left) > 1 else ""
        raise CheckpointError(
            f"the checkpoint has {next(iter(left))}{more}, for which its config has no place"
        )


def _fill(tensor: Tensor, name: str, left: dict[str, LazyArray]) -> None:
    if name not in left:
        raise CheckpointError(f"the checkpoint has no {name}")
    array = left.pop(name)
    if array.shape != tensor.shape:
        raise CheckpointError(
            f"{name} has shape {array.shape} in the checkpoint; its config implies {tensor.shape}"
        )
    if "float" not in array.dtype.name:
        raise CheckpointError(f"{name} is {array.dtype} in the checkpoint, not a float type")
    # A packed weight is repacked now, so that only one is ever in memory in both layouts.
    tensor.replace(array.tensor(tensor.dtype, tensor.device)).realize()


def _unpacked(weight: Tensor, dtype: DType) -> LazyArray:
    """Lazily, so that only one is in memory at a time."""
    return LazyArray(dtype.numpy, weight.shape, lambda: weight.dequantize(dtype)._read())


def save_checkpoint(
    model: LlamaForCausalLM, folder: Path, form: str = "minigrad", source: Checkpoint | None = None
) -> None:
    """`form` is that of quantized weights. The others are copied from `source`, if it is given."""
    if form not in ("minigrad", "gptq", "float"):
        raise ValueError(f"the format {form!r} is not supported, only minigrad, gptq, float")
    if lora_state_dict(model):
        raise ValueError(
            "save_pretrained: a checkpoint has no place for LoRA adapters; save the model before "
            "add_lora, and the adapters with safe_save(lora_state_dict(model), file)"
        )
    weights, settings = get_state_dict(model), model.config.to_dict()
    settings["tie_word_embeddings"] = weights[HEAD] is weights[EMBEDDING]
    if settings["tie_word_embeddings"]:
        del weights[HEAD]
    dtype = source.saved_dtype() if source else model.dtype
    settings["dtype"] = settings["torch_dtype"] = dtype.name
    floats = [name for name, weight in weights.items() if weight.dtype in dtypes.floats]
    if source:
        weights |= {name: source.weights[name] for name in floats}
    if form == "gptq":
        weights, settings["quantization_config"] = export_gptq(weights)
    elif form == "float":
        weights |= {name: _unpacked(weights[name], dtype) for name in weights.keys() - floats}
    elif len(floats) < len(weights):
        settings["quantization_config"] = OWN_SETTINGS
    text = json.dumps(settings, indent=2, default=lambda number: number.item())
    folder.mkdir(parents=True, exist_ok=True)
    safe_save(weights, folder / "model.safetensors", {"format": "pt"})
    with atomic_write(folder / "config.json") as file:
        file.write(f"{text}\n".encode())
    if form == "gptq":
        with atomic_write(folder / "quantize_config.json") as file:
            file.write(json.dumps(settings["quantization_config"], indent=2).encode())
    else:
        (folder / "quantize_config.json").unlink(missing_ok=True)  # it would outrank config.json
