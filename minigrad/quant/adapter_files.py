"""Adapters in peft's files: adapter_config.json beside adapter_model.safetensors."""

from __future__ import annotations

import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from minigrad.atomic import atomic_write
from minigrad.dtype import dtypes
from minigrad.formats.lazy_array import CheckpointError, LazyArray
from minigrad.formats.safetensors_file import FilePath, read_safetensors, safe_save
from minigrad.formats.torch_file import read_torch
from minigrad.nn import Embedding, Linear
from minigrad.nn.peft_names import PEFT_PREFIX, own_name, peft_name
from minigrad.nn.state import get_state_dict
from minigrad.quant.layers import HEAD, Layer
from minigrad.quant.lora import Adapted, adaptable, adapters_of, attach, freeze_base, sizes_of
from minigrad.tensor import Tensor

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# Each setting that we use, and what it can be. Any other is refused if it is switched on.
_USED: dict[str, Any] = {
    "base_model_name_or_path": str,
    "revision": str,
    "r": int,
    "lora_alpha": int | float,
    "lora_dropout": int | float,
    "use_rslora": bool,
    "use_dora": bool,
    "lora_bias": bool,
    "ensure_weight_tying": bool,
    "rank_pattern": dict,
    "alpha_pattern": dict,
    "target_modules": str | list,
    "exclude_modules": str | list,
    "modules_to_save": list,
    "layers_to_transform": int | list,
}
# These say nothing that the tensors do not.
_PASSED_OVER = (
    "peft_type peft_version task_type auto_mapping inference_mode bias fan_in_fan_out eva_config "
    "layers_pattern megatron_core qalora_group_size runtime_config init_lora_weights"
).split()
# The other starts, such as PiSSA's, take a part out of the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """The settings that are used. Those that are null are left out."""
    file = folder / ADAPTER_CONFIG
    try:
        given = json.loads(file.read_bytes())
        if not isinstance(given, dict):
            raise ValueError("it is not a JSON object")
        if given.get("peft_type", "LORA") != "LORA":
            raise ValueError(f"peft_type {given['peft_type']!r} is not supported, only LORA")
        if (start := given.get("init_lora_weights", True)) not in _PLAIN_STARTS:
            raise ValueError(f"init_lora_weights={start!r} changes the base model's weights")
        for name, value in given.items():
            if value and name not in _PASSED_OVER and not isinstance(value, _USED.get(name, ())):
                raise ValueError(f"{name}={value!r:.80} is not supported")
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{file}: {error}") from None
    used = {name: given[name] for name in _USED if isinstance(given.get(name), _USED[name])}
    return {"r": 8, "lora_alpha": 8, "lora_dropout": 0.0, **used}


def _matches(path: str, wanted: str | list[str]) -> bool:
    if isinstance(wanted, str):
        return bool(re.fullmatch(wanted, path))
    return any(f".{path}".endswith(f".{each}") for each in wanted)


def _is_target(path: str, config: Mapping[str, Any]) -> bool:
    """Whether peft would give this layer an adapter."""
    numbers = config.get("layers_to_transform", [])
    numbers = [numbers] if isinstance(numbers, int) else numbers
    block = next((int(word) for word in path.split(".") if word.isdigit()), None)
    return (
        _matches(path, config.get("target_modules", []))
        and not _matches(path, config.get("exclude_modules", []))
        and not any(f".{each}." in f".{path}." for each in config.get("modules_to_save", []))
        and (not numbers or block in numbers)
    )


def _for_layer(path: str, patterns: Mapping[str, Any], default: Any) -> Any:
    fitting = (value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", path))
    return next(fitting, default)


def _checked_scale(
    path: str, layer: Layer, parts: Mapping[str, LazyArray], config: Mapping[str, Any]
) -> float:
    """The factor on a layer's update, if its tensors are those that the config describes."""
    rank = _for_layer(path, config.get("rank_pattern", {}), config["r"])
    alpha = _for_layer(path, config.get("alpha_pattern", {}), config["lora_alpha"])
    if not (isinstance(alpha, int | float) and math.isfinite(alpha)) or not rank:
        raise ValueError(f"{path} has the rank {rank!r} and the alpha {alpha!r}")
    if not isinstance(layer, Adapted) and type(layer) not in (Linear, Embedding):
        raise ValueError(f"{path} is a {type(layer).__name__}, not a plain Linear")
    inputs, outputs = sizes_of(layer)
    shapes: dict[str, Any] = {"lora_a": (rank, inputs), "lora_b": (outputs, rank)}
    for name, setting in (("lora_bias", "lora_bias"), ("lora_magnitude", "use_dora")):
        if isinstance(layer, Linear) and (
            config.get(setting) or getattr(layer, name, None) is not None
        ):
            shapes[name] = (outputs,)
    if "lora_scale" in parts:
        shapes["lora_scale"] = (1,)
    for name in sorted(shapes.keys() | parts.keys()):
        there, here = parts[name].shape if name in parts else "absent", shapes.get(name, "absent")
        if there != here:
            raise ValueError(f"{path}.{name} is {there} in the adapter, and should be {here}")
    if "lora_scale" in parts:
        return float(parts["lora_scale"].read()[0])
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _open(path: Path) -> tuple[dict[str, Any], dict[str, LazyArray]]:
    """The config, and the arrays under peft's names or ours."""
    if not path.exists():
        raise FileNotFoundError(f"there is no adapter at {path}")
    folder = path if path.is_dir() else path.parent
    if path.is_dir() or path.name == ADAPTER_CONFIG:
        path = next(
            (folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()), folder
        )
    if path.is_dir():
        raise FileNotFoundError(f"{folder} has no {' or '.join(ADAPTER_WEIGHTS)}")
    arrays = read_torch(path) if path.suffix == ".bin" else read_safetensors(path)
    if any(name.endswith("lora_scale") for name in arrays):  # `lora_state_dict` needs no config
        ranks = {
            re.escape(name.removesuffix("lora_a").rstrip(".")): array.shape[0]
            for name, array in arrays.items()
            if name.endswith("lora_a") and array.shape
        }
        dora, biased = (any(n.endswith(end) for n in arrays) for end in ("magnitude", "lora_bias"))
        config = {"r": 1, "lora_alpha": 1, "lora_dropout": 0.0, "rank_pattern": ranks}
        return config | {"use_dora": dora, "lora_bias": biased}, arrays
    return read_adapter_config(folder), arrays


def _owner(model: Any, name: str) -> Any:
    """The object that has the tensor of this name as an attribute."""
    for word in name.split(".")[:-1]:
        if isinstance(model, list | tuple):
            model = model[int(word)]
        else:
            model = model[word] if isinstance(model, Mapping) else getattr(model, word)
    return model


def _sorted_out(
    model: Any, config: Mapping[str, Any], arrays: Mapping[str, LazyArray]
) -> tuple[dict[str, dict[str, LazyArray]], dict[str, LazyArray]]:
    """Each adapter's parts by its layer's path, and the weights that are stored whole."""
    layers, state = adaptable(model), get_state_dict(model)
    adapters: dict[str, dict[str, LazyArray]] = defaultdict(dict)
    whole = {}
    for stored, array in arrays.items():
        path, _, part = (name := own_name(stored)).rpartition(".")
        if "float" not in array.dtype.name:
            raise ValueError(f"{name} is {array.dtype}, not a float type")
        if part.startswith("lora_") and path in layers:
            adapters[path][part] = array
        elif name not in state:
            raise ValueError(f"the model has no place for {stored}")
        elif array.shape != (shape := state[name].shape):
            raise ValueError(f"{name} is {array.shape} in the adapter and {shape} in the model")
        else:
            whole[name] = array
    for path, layer in layers.items():
        if path not in adapters and (isinstance(layer, Adapted) or _is_target(path, config)):
            raise ValueError(f"it has nothing for {path}")
    if not adapters:
        raise ValueError("it has no LoRA tensors")
    return adapters, whole


def load_adapter(model: Any, path: FilePath) -> list[Tensor]:
    """Freezes the model, gives it the adapter in a folder or file, and returns what to train.

    It reads peft's files, and a saved `lora_state_dict`. If there is an error, nothing has changed.
    """
    config, arrays = _open(Path(path).expanduser())
    layers, dropout = adaptable(model), config["lora_dropout"]
    try:
        if not 0 <= dropout <= 1:
            raise ValueError(f"lora_dropout is {dropout}")
        adapters, whole = _sorted_out(model, config, arrays)
        scales = {n: _checked_scale(n, layers[n], parts, config) for n, parts in adapters.items()}
    except (ValueError, TypeError, re.error) as error:
        raise CheckpointError(f"the adapter {path} does not fit this model: {error}") from None
    freeze_base(model)
    trained: list[Tensor] = []
    for name, layer in layers.items():
        parts = {
            part: array.tensor(dtypes.float32, layer.weight.device).realize()
            for part, array in sorted(adapters.get(name, {}).items())
            if part != "lora_scale"
        }
        trained += attach(layer, parts, scales[name], dropout) if parts else []
    state = get_state_dict(model)
    sharers = Counter(map(id, state.values()))
    for name, array in whole.items():
        old, owner = state[name], _owner(model, name)
        new = array.tensor(old.dtype.unpacked, old.device).realize()
        if isinstance(owner, Adapted) and old is owner.weight:
            owner.lora_saves_weight = True
            old.replace(new)
        elif sharers[id(old)] > 1 and not config.get("ensure_weight_tying"):
            setattr(owner, name.rpartition(".")[2], new)  # peft trains a copy, which ends the tie
            trained.append(new.requires_grad_())
        elif not old.requires_grad:
            trained.append(old.replace(new).requires_grad_())
    return trained


def _commonest(values: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """With the patterns for the layers that have another."""
    usual = Counter(values.values()).most_common(1)[0][0]
    return usual, {f"^{re.escape(path)}": each for path, each in values.items() if each != usual}


def _describe(model: Any, layers: Mapping[str, Any]) -> dict[str, Any]:
    def alpha(layer: Adapted) -> float:
        value = float(f"{layer.lora_scale.item() * layer.lora_a.shape[0]:.7g}")
        return int(value) if value.is_integer() else value

    config: dict[str, Any] = {"peft_type": "LORA", "inference_mode": True, "bias": "none"}
    config["task_type"] = "CAUSAL_LM" if isinstance(getattr(model, HEAD, None), Linear) else None
    ranks = {path: layer.lora_a.shape[0] for path, layer in layers.items()}
    config["r"], config["rank_pattern"] = _commonest(ranks)
    alphas = {path: alpha(layer) for path, layer in layers.items()}
    config["lora_alpha"], config["alpha_pattern"] = _commonest(alphas)
    config["lora_dropout"] = max(layer.lora_dropout for layer in layers.values())
    for name, setting in (("lora_bias", "lora_bias"), ("lora_magnitude", "use_dora")):
        if any(getattr(layer, name, None) is not None for layer in layers.values()):
            config[setting] = True
    # Servers want short names, but one serves only if every module that has it is adapted.
    words = (name.split(".") for name in get_state_dict(model))
    modules = {".".join(each[:end]) for each in words for end in range(1, len(each))}
    others = {path.rpartition(".")[2] for path in modules - layers.keys()}
    tails = {path: path.rpartition(".")[2] for path in layers}
    config["target_modules"] = sorted({p if tail in others else tail for p, tail in tails.items()})
    return config


def save_adapter(model: Any, folder: FilePath, base_model: str | None = None) -> None:
    """Writes the adapters as peft does, with any other weights that are being trained.

    `base_model` is the name under which others find the model: by default, where it came from.
    """
    layers, state = adapters_of(model), get_state_dict(model)
    if not layers:
        raise ValueError("save_adapter: the model has no adapters; call add_lora first")
    if any(tensor._peers for tensor in state.values()):
        raise ValueError("save_adapter: this rank holds only a shard of the model")
    config, tensors = _describe(model, layers), {}
    paths = {name: name.rpartition(".")[::2] for name in state}
    unfrozen = [name for name, tensor in state.items() if tensor.requires_grad]
    modules = {paths[name][0] for name in unfrozen} - layers.keys()
    for name, (path, part) in paths.items():
        layer, tensor = layers.get(path), state[name]
        if layer and part.startswith("lora_"):
            if part != "lora_scale":
                tensors[peft_name(name, isinstance(layer, Embedding))] = tensor
        elif layer and (tensor.requires_grad or (layer.lora_saves_weight and part == "weight")):
            tensors[f"{PEFT_PREFIX}{path}.base_layer.{part}"] = tensor.dequantize()
        elif path in modules:
            tensors[PEFT_PREFIX + name] = tensor.dequantize()
    config["modules_to_save"] = sorted(modules) or None
    config["base_model_name_or_path"] = base_model or getattr(model, "name_or_path", None)
    config["revision"] = None if base_model else getattr(model, "revision", None)
    target = Path(folder).expanduser()
    os.makedirs(target, exist_ok=True)
    safe_save(tensors, target / ADAPTER_WEIGHTS[0], {"format": "pt"})
    with atomic_write(target / ADAPTER_CONFIG) as file:
        file.write(json.dumps(config, indent=2, sort_keys=True).encode() + b"\n")
