"""A decoder in GGUF files, seen as a Hugging Face checkpoint."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np

from minigrad.formats.gguf_file import Entry, read_gguf
from minigrad.formats.lazy_array import CheckpointError, LazyArray
from minigrad.helpers import dedup

from .arrays import as_matrix, separate_pairs
from .registry import ARCHITECTURES, require_known
from .weights import gguf_parts

MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    **{f"attn_{letter}": f"self_attn.{letter}_proj" for letter in "qkv"},
    **{f"attn_{letter}_norm": f"self_attn.{letter}_norm" for letter in "qk"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{word}": f"mlp.{word}_proj" for word in ("gate", "up", "down")},
    **{f"ffn_{word}_exps": f"mlp.experts.{word}_proj" for word in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)(\.\d+)?\.(weight|bias)")
# Keys that only describe. Any other one that nothing has read is refused.
_REMARKS = ("vocab_size", "tensor_data_layout", "pooling_type", "rope.scaling.finetuned")
YARN = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}
_REQUIRED: Any = object()
# Tokens that end a text or a turn, whichever of them a file declares.
END_TOKENS = frozenset(
    "<|endoftext|> <|end_of_text|> <|eot_id|> <|eom_id|> <|im_end|> <|end|> <end_of_turn>".split()
)


class GgufModel:
    """The metadata and tensors of all of a model's parts. It notes which settings are read."""

    def __init__(self, metadata: dict[str, Any], entries: dict[str, Entry]) -> None:
        self.metadata, self.entries, self._read = metadata, entries, set(_REMARKS)

    @classmethod
    def open(cls, file: Path) -> GgufModel:
        self = cls(*read_gguf(file))
        names, count = gguf_parts(file.name), self.metadata.get("split.count") or 1
        if count != len(names):
            raise CheckpointError(
                f"{file} is one of {count} parts, which must be named NAME-00001-of-0000N.gguf"
            )
        for part in map(file.with_name, names[1:]):
            if not part.is_file():
                raise FileNotFoundError(f"{part}, a part of the model, is missing")
            entries = read_gguf(part)[1]
            if twice := entries.keys() & self.entries.keys():
                raise CheckpointError(f"{part} has {min(twice)}, as an earlier part does")
            self.entries |= entries
        return self

    @property
    def architecture(self) -> str:
        return self.metadata["general.architecture"]

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """A setting, by its key without the architecture's name."""
        self._read.add(key)
        key = f"{self.architecture}.{key}"
        return self.metadata[key] if default is _REQUIRED else self.metadata.get(key, default)

    def take(self, name: str) -> list[float] | None:
        """Removes a tensor that is really a setting."""
        entry = self.entries.pop(name, None)
        return entry.array().read().astype(np.float64).tolist() if entry else None

    def refuse_unread(self) -> None:
        for key, value in self.metadata.items():
            own = key.removeprefix(f"{self.architecture}.")
            if own != key and own not in self._read and value:
                raise ValueError(f"the setting {key} is not supported")


def _rope_scaling(file: GgufModel) -> dict[str, Any] | None:
    factor = file.get("rope.scaling.factor", file.get("rope.scale_linear", 0))
    kind = file.get("rope.scaling.type", "linear" if factor else "none")
    original = file.get("rope.scaling.original_context_length", None)
    if kind == "none":
        return None
    scaling = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
    if kind == "yarn":
        scaling |= {name: file.get(f"rope.scaling.{key}", None) for name, key in YARN.items()}
        scaling["attention_factor"] = file.get("rope.scaling.yarn_attn_factor", None)
    return scaling


def end_tokens(metadata: dict[str, Any]) -> list[int]:
    """As in llama.cpp: those that are declared, and those that the vocabulary spells as ends."""
    ends = [metadata.get(f"tokenizer.ggml.{each}_token_id") for each in ("eos", "eot", "eom")]
    tokens = metadata.get("tokenizer.ggml.tokens", ())
    ends += [place for place, token in enumerate(tokens) if token in END_TOKENS]
    return dedup(each for each in ends if each is not None)


def read_config(file: GgufModel) -> Any:
    readers = [each for each in ARCHITECTURES.values() if vars(each).get("gguf_name")]
    require_known("architecture", file.architecture, dedup(each.gguf_name for each in readers))
    readers = [each for each in readers if each.gguf_name == file.architecture]
    mixture = bool(file.get("expert_count", 0))
    kind = next((each for each in readers if hasattr(each, "experts") == mixture), None)
    if kind is None:
        raise ValueError(
            f"{file.architecture} is not supported with{'out' * (not mixture)} experts"
        )
    width, heads = file.get("embedding_length"), file.get("attention.head_count")
    settings = dict(
        vocab_size=file.entries["token_embd.weight"].shape[0],
        hidden_size=width,
        intermediate_size=file.get("feed_forward_length"),
        num_hidden_layers=file.get("block_count"),
        num_attention_heads=heads,
        num_key_value_heads=file.get("attention.head_count_kv", 0),
        head_dim=file.get("attention.key_length", 0) or width // heads,
        max_position_embeddings=file.get("context_length"),
        rms_norm_eps=file.get("attention.layer_norm_rms_epsilon"),
        rope_theta=file.get("rope.freq_base", kind.rope_theta),
        rope_scaling=_rope_scaling(file),
        sliding_window=file.get("attention.sliding_window", 0) or None,
        tie_word_embeddings="output.weight" not in file.entries,
        attention_bias=all(
            f"blk.0.attn_{n}.bias" in file.entries for n in ("q", "k", "v", "output")
        ),
        mlp_bias=all(f"blk.0.ffn_{n}.bias" in file.entries for n in ("gate", "up", "down")),
        bos_token_id=file.metadata.get("tokenizer.ggml.bos_token_id"),
        eos_token_id=end_tokens(file.metadata) or None,
    )
    if (layers := settings["num_hidden_layers"]) > len(file.entries):
        raise ValueError(f"its {len(file.entries)} tensors are too few for {layers} layers")
    config = kind(**settings | kind.gguf_settings(file, settings))
    implied = {
        "rope.dimension_count": config.ropes()["default"].size,
        "attention.value_length": config.head_dim,
        "attention.causal": True,
    }
    for key, value in implied.items():
        if file.get(key, value) != value:
            raise ValueError(f"{key} {file.get(key)!r} is not supported here, only {value}")
    file.refuse_unread()
    divisors = file.take("rope_freqs.weight")
    return config if divisors is None else _divided(config, divisors)


def _divided(config: Any, divisors: list[float]) -> Any:
    divided = dataclasses.replace(config, rope_divisors=divisors)
    # They are nearly always Llama 3's scaling, under which name other programs can read them too.
    llama3 = {"rope_type": "llama3", "factor": max(divisors), "low_freq_factor": 1.0}
    llama3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    named = dataclasses.replace(config, rope_scaling=llama3)
    alike = np.allclose(named.rope_frequencies(), divided.rope_frequencies(), 1e-6, 0)
    return named if alike else divided


def read_gguf_model(path: Path) -> tuple[Any, dict[str, LazyArray]]:
    """The config, and the weights under Hugging Face's names."""
    file = GgufModel.open(path)
    try:
        config = read_config(file)
    except KeyError as error:
        raise CheckpointError(f"{path} has no {error}") from None
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
        raise CheckpointError(f"{path}: {error}") from None
    weights, modules = {}, MODULES | config.gguf_modules
    for name, entry in file.entries.items():
        match = _NAME.fullmatch(name)
        if match and match[2] in modules:
            paired = config.gguf_pairs and match[2] in ("attn_q", "attn_k")
            if paired and entry.shape and entry.raw.shape[0] % config.head_dim == 0:
                entry = entry._replace(raw=separate_pairs(entry.raw, config.head_dim))
            layer, module = f"model.layers.{match[1]}." if match[1] else "", modules[match[2]]
            if match[3]:  # early files have a tensor for each expert
                module = module.replace("mlp.", f"mlp.experts{match[3]}.")
            name = f"{layer}{module}.{match[4]}"
        # The loader refuses any other by name.
        weights[name] = config.gguf_weight(name, as_matrix(entry.array()))
    return config, weights
