"""Meta's params.json and consolidated.NN.pth shards, seen as a Hugging Face checkpoint."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from minigrad.formats.lazy_array import CheckpointError, LazyArray
from minigrad.helpers import round_up

from ..text_files import read_json
from .arrays import concatenate, separate_pairs
from .registry import ARCHITECTURES
from .weights import read_weights

# Hugging Face's name, and the axis along which Meta shards it (None: each shard has all of it).
_MODULES = {
    "tok_embeddings": ("model.embed_tokens", 1),
    "norm": ("model.norm", None),
    "output": ("lm_head", 0),
    "attention.wq": ("self_attn.q_proj", 0),
    "attention.wk": ("self_attn.k_proj", 0),
    "attention.wv": ("self_attn.v_proj", 0),
    "attention.wo": ("self_attn.o_proj", 1),
    "feed_forward.w1": ("mlp.gate_proj", 0),
    "feed_forward.w2": ("mlp.down_proj", 1),
    "feed_forward.w3": ("mlp.up_proj", 0),
    "attention_norm": ("input_layernorm", None),
    "ffn_norm": ("post_attention_layernorm", None),
}
_NAME = re.compile(r"(layers\.\d+\.)?(.*)\.weight")
_LLAMA_2_VOCABULARIES, _LLAMA_3_VOCABULARY = (32000, 32016), 128256


def _join(name: str, parts: Sequence[LazyArray], axis: int | None) -> LazyArray:
    try:
        return parts[0] if axis is None else concatenate(parts, axis)
    except ValueError as error:
        raise CheckpointError(f"the shards of {name}: {error}") from None


def merge_shards(shards: Sequence[Mapping[str, LazyArray]], config: Any) -> dict[str, LazyArray]:
    """The whole model's weights under Hugging Face's names. Nothing is read yet."""
    weights = {}
    for name in dict.fromkeys(name for shard in shards for name in shard):
        for number, shard in enumerate(shards):
            if name not in shard:
                raise CheckpointError(f"shard {number} has no {name}")
        parts, match = [shard[name] for shard in shards], _NAME.fullmatch(name)
        if match and match[2] in _MODULES:
            module, axis = _MODULES[match[2]]
            if match[2] == "tok_embeddings" and parts[0].shape[1:] == (config.hidden_size,):
                axis = 0  # as Llama 3 has it
            array = _join(name, parts, axis)
            if module.endswith(("q_proj", "k_proj")):
                array = separate_pairs(array, config.head_dim)
            weights[f"{'model.' + match[1] if match[1] else ''}{module}.weight"] = array
        elif not name.endswith("rope.freqs"):
            weights[name] = parts[0]  # the loader refuses it by name
    return weights


def config_from_params(params: Mapping[str, Any], vocab_size: int) -> Any:
    """`vocab_size` stands in for a -1. What params.json leaves out is as in Meta's releases."""
    given = {name: value for name, value in params.items() if value is not None}
    dim, layers = given["dim"], given["n_layers"]
    if given.get("vocab_size", -1) != -1:
        vocab_size = given["vocab_size"]
    width = int(float(given.get("ffn_dim_multiplier", 1)) * (8 * int(dim) // 3))
    config = ARCHITECTURES["llama"](
        vocab_size=vocab_size,
        hidden_size=dim,
        intermediate_size=given.get("hidden_dim") or round_up(width, given.get("multiple_of", 256)),
        num_hidden_layers=layers,
        num_attention_heads=given["n_heads"],
        num_key_value_heads=given.get("n_kv_heads", 0),
        head_dim=given.get("head_dim", 0),
        rms_norm_eps=given.get("norm_eps", 1e-5),
        rope_theta=given.get("rope_theta", 10000.0),
        sliding_window=given.get("sliding_window"),
    )
    context = 16384 if config.rope_theta >= 1e6 else 4096  # Code Llama; Llama 2
    if vocab_size in _LLAMA_2_VOCABULARIES:
        config.bos_token_id, config.eos_token_id = 1, 2
        context = 2048 if config.rms_norm_eps == 1e-6 else context  # Llama 1
    if vocab_size == _LLAMA_3_VOCABULARY:
        config.bos_token_id, config.eos_token_id, context = 128000, [128001, 128008, 128009], 8192
    if given.get("use_scaled_rope"):
        small = (dim, layers) in ((2048, 16), (3072, 28))  # Llama 3.2 1B and 3B
        context = 131072
        config.rope_scaling = {
            "rope_type": "llama3",
            "factor": given.get("rope_scaling_factor", 32.0 if small else 8.0),
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        }
    config.max_position_embeddings = given.get("max_seq_len", context)
    return dataclasses.replace(config)  # which checks the settings again


def read_meta(folder: Path) -> tuple[Any, dict[str, LazyArray]]:
    files = sorted(folder.glob("consolidated.[0-9][0-9].pth"))
    for number in range(max(len(files), 1)):
        if (expected := folder / f"consolidated.{number:02}.pth") not in files:
            raise FileNotFoundError(f"the shard {expected} is missing")
    params, shards = read_json(folder / "params.json"), [read_weights(file) for file in files]
    try:
        embeddings = [shard["tok_embeddings.weight"].shape for shard in shards]
        split_rows = embeddings[0][1:] == (params["dim"],)
        rows = sum(shape[0] for shape in embeddings) if split_rows else embeddings[0][0]
        config = config_from_params(params, rows)
    except KeyError as error:
        raise CheckpointError(f"the checkpoint in {folder} has no {error}") from None
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
        raise CheckpointError(f"{folder / 'params.json'}: {error}") from None
    weights = merge_shards(shards, config)
    # Nothing lists the shards, so a missing last one only shows as too few rows.
    queries = weights.get("model.layers.0.self_attn.q_proj.weight")
    needed = config.num_attention_heads * config.head_dim
    if queries is not None and queries.shape < (needed,):
        raise CheckpointError(
            f"the shard {folder / f'consolidated.{len(files):02}.pth'} seems to be missing: "
            f"attention.wq has shape {queries.shape}, and params.json implies {needed} rows"
        )
    return config, weights
