"""Writes a decoder and its tokenizer as one GGUF file, which llama.cpp runs."""

from __future__ import annotations

import collections
import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np

from minigrad import Tensor, dtypes
from minigrad.dtype import DType
from minigrad.formats.gguf_blocks import block_for, to_blocks
from minigrad.formats.gguf_file import Entry, write_gguf
from minigrad.formats.lazy_array import LazyArray
from minigrad.ir.packed import QuantizedDType
from minigrad.quant import lora_state_dict

from ..loading.checkpoint import named_weights
from ..loading.gguf import MODULES, YARN, GgufModel, read_config
from ..loading.hub import Source
from ..models.rope import ORIGINAL
from ..tokenizer import Tokenizer
from .gguf_tokenizer import tokenizer_metadata

_NAME = re.compile(r"(?:model\.layers\.(\d+)\.)?(.+)\.(weight|bias)")
_FILE_TYPES = {"Q4_0": 2, "Q4_1": 3, "Q8_0": 7, "Q5_0": 8, "Q5_1": 9, "Q4_K": 14, "Q5_K": 16}
# GGUF's keys for the fields that only some architectures have.
_OPTIONAL = {
    "sliding_window": "attention.sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope_local_base_freq": "rope.freq_base_swa",
    "experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
# Fields that change no logit, or whose effect `_behaviour` compares.
_NOT_COMPARED = re.compile(
    r"model_type|.*_token_id|initializer_range|.*drop.*|.*router_.*|residual_in_fp32|rope_.*"
    r"|partial_rotary_factor|sliding_window.*|layer_types|tie_word_embeddings|.*_bias"
    r"|no_rope_layer_interval|max_position_embeddings"
)


def _held(values: Any) -> Entry:
    array = np.asarray(values, np.float32)
    return Entry(array.shape, LazyArray(array.dtype, array.shape, lambda: array), None)


def _rope(config: Any) -> tuple[dict[str, Any], dict[str, Entry]]:
    rope = config.ropes()["default"]
    settings, scaling = {"freq_base": float(rope.theta), "dimension_count": rope.size}, rope.scaling
    if rope.kind in ("linear", "yarn"):
        settings |= {"scaling.type": rope.kind, "scaling.factor": float(scaling["factor"])}
    if rope.kind in ("yarn", "longrope"):
        settings["scaling.original_context_length"] = int(scaling[ORIGINAL])
    if rope.kind == "yarn":
        settings |= {f"scaling.{k}": float(scaling[n]) for n, k in YARN.items() if scaling.get(n)}
    tensors = {}
    if rope.kind == "longrope":
        settings["scaling.attn_factor"] = float(rope.amplitude)
        tensors = {f"rope_factors_{w}.weight": scaling[f"{w}_factor"] for w in ("long", "short")}
    elif rope.kind == "llama3" or rope.divisors:
        plain = dataclasses.replace(rope, scaling={}, divisors=None)
        tensors["rope_freqs.weight"] = plain.frequencies() / rope.frequencies()
    keyed = {f"rope.{key}": value for key, value in settings.items()}
    return keyed, {name: _held(values) for name, values in tensors.items()}


def _settings(config: Any) -> tuple[dict[str, Any], dict[str, Entry]]:
    """The architecture's metadata, and the tensors that are really settings."""
    settings, tensors = _rope(config)
    settings |= {
        "vocab_size": config.vocab_size,
        "block_count": config.num_hidden_layers,
        "context_length": config.context,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    }
    for field, key in _OPTIONAL.items():
        if value := getattr(config, field, None):
            settings[key] = float(value) if field.endswith(("capping", "freq")) else value
    metadata = {f"{config.gguf_name}.{key}": value for key, value in settings.items()}
    return {"general.architecture": config.gguf_name, **metadata}, tensors


def _behaviour(config: Any) -> dict[str, Any]:
    fields = dataclasses.asdict(config).items()
    found = {name: value for name, value in fields if not _NOT_COMPARED.fullmatch(name)}
    windows = [config.window(layer) for layer in range(config.num_hidden_layers)]
    found["sliding window"] = [min(each or config.context, config.context) for each in windows]
    for name, rope in config.ropes().items():
        turns = [*rope.frequencies(), *rope.frequencies(long=True), rope.amplitude, rope.varies]
        found[f"RoPE ({name})"] = np.array(turns, np.float32)
    return found


def _differs(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, np.ndarray) and np.shape(theirs) == ours.shape:
        return not np.allclose(ours, theirs, 1e-5, 0)
    return not np.array_equal(ours, theirs)


def _gguf_name(config: Any, name: str) -> str:
    modules = {module: own for own, module in (MODULES | config.gguf_modules).items()}
    if not (match := _NAME.fullmatch(name)) or match[2] not in modules:
        raise ValueError(f"GGUF has no name for {name}")
    return f"blk.{match[1]}." * bool(match[1]) + f"{modules[match[2]]}.{match[3]}"


def _entry(config: Any, name: str, weight: Tensor, floats: DType) -> Entry:
    """Nothing is computed until it is written."""
    block, shape, stored = None, weight.shape, weight.shape
    if isinstance(weight.dtype, QuantizedDType):
        block = block_for(weight)
        kind, stored = np.dtype(np.uint8), (shape[0], shape[1] // block.weights * block.nbytes)
    else:  # llama.cpp wants vectors and routers in float32
        wide = weight.ndim == 1 or name.endswith("mlp.gate.weight")
        kind = (dtypes.float32 if wide else floats).numpy
    # What the reader adds to a norm's values, the writer must take away.
    added = config.gguf_weight(name, _held([0]).raw).read()[0]

    def read() -> np.ndarray:
        try:
            data = to_blocks(block, weight) if block else weight._read().astype(kind)
        except ValueError as error:
            raise ValueError(f"cannot export {name}: {error}") from None
        if config.gguf_pairs and re.search(r"\.[qk]_proj\.", name):
            data = data.reshape(-1, 2, config.head_dim // 2, *stored[1:]).swapaxes(1, 2)
        return (data - added if added else data).reshape(stored)

    if ".experts." in name:
        shape = (config.experts, shape[0] // config.experts, *shape[1:])
    return Entry(shape, LazyArray(kind, stored, read), block)


def contents(
    model: Any, tokenizer: Tokenizer, floats: DType
) -> tuple[dict[str, Any], dict[str, Entry]]:
    """The file's metadata and tensors. What it could not hold is refused, and no weight is read."""
    config = model.config
    if config.family != "decoder" or not config.gguf_name:
        raise ValueError(f"the architecture {config.model_type} has no form in GGUF")
    if lora_state_dict(model):
        raise ValueError("a GGUF file has no place for LoRA adapters; call merge_lora first")
    if model.group and model.group.size > 1:
        raise ValueError("this rank holds only a shard of the model")
    metadata, entries = _settings(config)
    for (name, *_), weight in named_weights(model):
        try:
            entries[_gguf_name(config, name)] = _entry(config, name, weight, floats)
        except ValueError as error:
            raise ValueError(f"cannot export {name}: {error}") from None
    # Each architecture fixes some settings in GGUF, as the reader knows.
    theirs = _behaviour(read_config(GgufModel(metadata, dict(entries))))
    for name, value in _behaviour(config).items():
        if _differs(value, theirs.get(name)):
            raise ValueError(f"GGUF's {config.gguf_name} cannot hold this model's {name}")
    metadata |= tokenizer_metadata(tokenizer, config.vocab_size)
    others = set(config.end_tokens) - {tokenizer.eos_token_id}
    for role, token in zip(("eot", "eom"), sorted(others), strict=False):
        metadata[f"tokenizer.ggml.{role}_token_id"] = int(token)
    types = collections.Counter(each.block.name for each in entries.values() if each.block)
    if types:
        metadata["general.file_type"] = _FILE_TYPES[types.most_common(1)[0][0]]
        metadata["general.quantization_version"] = 2
    return metadata, entries


def save_gguf(model: Any, tokenizer: Tokenizer, file: Source, floats: DType | None = None) -> None:
    """Float matrices are stored as `floats`, by default the model's own type."""
    write_gguf(Path(file).expanduser(), *contents(model, tokenizer, floats or model.dtype))
