"""A GGUF file, seen as a Hugging Face checkpoint."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from minigrad.formats.gguf_file import Entry, read_gguf
from minigrad.formats.lazy_array import CheckpointError, LazyArray
from minigrad.helpers import dedup

from ..models.llama_config import LlamaConfig
from .meta import separate_pairs

_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    **{f"attn_{letter}": f"self_attn.{letter}_proj" for letter in "qkv"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{word}": f"mlp.{word}_proj" for word in ("gate", "up", "down")},
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")


def _config(metadata: Mapping[str, Any], entries: Mapping[str, Entry]) -> LlamaConfig:
    kind = metadata["general.architecture"]
    if kind not in ("llama", "qwen2"):
        raise ValueError(f"the architecture {kind!r} is not supported, only llama, qwen2")
    if metadata.get("split.count", 1) > 1:
        raise ValueError("it is one part of a split model; join them with llama-gguf-split --merge")

    def get(key: str, *default: Any) -> Any:
        return metadata.get(f"{kind}.{key}", *default) if default else metadata[f"{kind}.{key}"]

    if get("expert_count", 0):
        raise ValueError("a mixture of experts is not supported")
    factor = get("rope.scaling.factor", get("rope.scale_linear", 0))
    scaling = get("rope.scaling.type", "linear" if factor else "none")
    ends = [metadata.get(f"tokenizer.ggml.{each}_token_id") for each in ("eos", "eot", "eom")]
    config = LlamaConfig(
        model_type=kind,
        vocab_size=entries["token_embd.weight"].shape[0],
        hidden_size=get("embedding_length"),
        intermediate_size=get("feed_forward_length"),
        num_hidden_layers=get("block_count"),
        num_attention_heads=get("attention.head_count"),
        num_key_value_heads=get("attention.head_count_kv", 0),
        head_dim=get("attention.key_length", 0),
        max_position_embeddings=get("context_length"),
        rms_norm_eps=get("attention.layer_norm_rms_epsilon"),
        rope_theta=get("rope.freq_base", 10000.0),
        rope_scaling=None if scaling == "none" else {"rope_type": scaling, "factor": factor},
        sliding_window=get("attention.sliding_window", 0) or None,
        tie_word_embeddings="output.weight" not in entries,
        bos_token_id=metadata.get("tokenizer.ggml.bos_token_id"),
        eos_token_id=dedup(each for each in ends if each is not None) or None,
    )
    if get("rope.dimension_count", config.head_dim) != config.head_dim:
        raise ValueError(f"RoPE on only part of a head of {config.head_dim} is not supported")
    if config.num_hidden_layers > len(entries):
        raise ValueError(
            f"its {len(entries)} tensors are too few for {config.num_hidden_layers} layers"
        )
    if "rope_freqs.weight" not in entries:
        return config
    divisors = entries["rope_freqs.weight"].array().read().astype(np.float64).tolist()
    divided = dataclasses.replace(config, rope_divisors=divisors)
    # They are nearly always Llama 3's scaling, under which name other programs can read them too.
    llama3 = {"rope_type": "llama3", "factor": max(divisors), "low_freq_factor": 1.0}
    llama3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    named = dataclasses.replace(config, rope_scaling=llama3)
    return (
        named
        if np.allclose(named.rope_frequencies(), divided.rope_frequencies(), 1e-6, 0)
        else divided
    )


def read_llama_gguf(file: Path) -> tuple[LlamaConfig, dict[str, LazyArray]]:
    metadata, entries = read_gguf(file)
    try:
        config = _config(metadata, entries)
    except KeyError as error:
        raise CheckpointError(f"{file} has no {error}") from None
    except (ValueError, TypeError, IndexError) as error:
        raise CheckpointError(f"{file}: {error}") from None
    weights = {}
    for name, entry in entries.items():
        match = _NAME.fullmatch(name)
        if match and match[2] in _MODULES:
            paired = config.model_type == "llama" and match[2] in ("attn_q", "attn_k")
            if paired and entry.shape and entry.raw.shape[0] % config.head_dim == 0:
                entry = entry._replace(raw=separate_pairs(entry.raw, config.head_dim))
            layer = f"model.layers.{match[1]}." if match[1] else ""
            weights[f"{layer}{_MODULES[match[2]]}.{match[3]}"] = entry.array()
        elif name != "rope_freqs.weight":
            weights[name] = entry.array()  # the loader refuses it by name
    return config, weights
