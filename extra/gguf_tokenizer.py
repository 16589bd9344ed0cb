"""The tokenizer that a GGUF file's metadata describes."""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from extra.tokenizer import LLAMA_3_SPLIT, SentencePieceTokenizer, Tokenizer, byte_level_bpe
from minigrad.nn.gguf_file import read_gguf

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?[^\s\p{L}\p{N}]+"
_LLAMA_3_NAMES = ("llama-bpe", "llama3", "llama-v3")
_SPLITS = {
    **dict.fromkeys(_LLAMA_3_NAMES, LLAMA_3_SPLIT),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), LLAMA_3_SPLIT.replace("{1,3}", "")),
    **dict.fromkeys(("gpt-2", "default"), _WORDS + r"| ?\p{N}+|\s+(?!\S)|\s+"),
    # Digits are split off first, so a run of spaces before one stays whole.
    **dict.fromkeys(("smollm", "starcoder"), _WORDS + r"|\p{N}|\s+(?![^\s\p{N}])|\s+"),
}


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _field(number: int, value: int | float | str | bytes) -> bytes:
    """One field of a protocol buffer, which is how sentencepiece takes a model."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    if isinstance(value, float):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _sentencepiece_model(given: Mapping[str, Any], kinds: list[int]) -> bytes:
    if _UNKNOWN not in kinds:  # sentencepiece insists on one
        kinds = list(kinds)
        kinds[given.get("unknown_token_id", 0)] = _UNKNOWN
    pieces = [
        _field(1, _field(1, token) + _field(2, float(score)) + _field(3, kind))
        for token, score, kind in zip(given["tokens"], given["scores"], kinds, strict=True)
    ]
    merging = _field(3, 2) + _field(35, _BYTE in kinds)  # by pairs, and falling back on bytes
    spaces = _field(3, bool(given.get("add_space_prefix", True))) + _field(4, False)
    return b"".join([*pieces, _field(2, merging), _field(3, _field(1, "identity") + spaces)])


def _build(given: Mapping[str, Any], template: str | None) -> Tokenizer:
    tokens = given["tokens"]
    kinds = given.get("token_type", [_NORMAL] * len(tokens))
    bos, eos = (given.get(f"{each}_token_id") for each in ("bos", "eos"))
    bos, eos = (None if each is None else tokens[each] for each in (bos, eos))
    tokenizer: Tokenizer
    if given["model"] == "llama":
        add_bos, model = given.get("add_bos_token", True), _sentencepiece_model(given, kinds)
        tokenizer, files = SentencePieceTokenizer(model, add_bos), {"tokenizer.model": model}
    elif given["model"] == "gpt2":
        if (rule := given.get("pre", "default")) not in _SPLITS:
            raise ValueError(f"the split rule {rule!r} is not supported, only {', '.join(_SPLITS)}")
        add_bos = given.get("add_bos_token", rule in _LLAMA_3_NAMES)
        by_kind = {
            kind: [t for t, k in zip(tokens, kinds, strict=True) if k == kind]
            for kind in (_CONTROL, _USER_DEFINED)
        }
        tokenizer = byte_level_bpe(
            {token: place for place, token in enumerate(tokens)},
            [tuple(merge.split(" ", 1)) for merge in given["merges"]],
            _SPLITS[rule],
            by_kind[_CONTROL],
            bos if add_bos else None,
            whole_words=rule in _LLAMA_3_NAMES,
        )
        tokenizer._engine.add_tokens(by_kind[_USER_DEFINED])
        files = {"tokenizer.json": tokenizer._engine.to_str().encode()}
    else:
        raise ValueError(f"the kind {given['model']!r} is not supported, only llama and gpt2")
    tokenizer.bos_token, tokenizer.eos_token = (
        bos or tokenizer.bos_token,
        eos or tokenizer.eos_token,
    )
    tokenizer.chat_template = template
    settings = {
        "bos_token": bos,
        "eos_token": eos,
        "add_bos_token": add_bos,
        "chat_template": template,
    }
    tokenizer._files = {**files, "tokenizer_config.json": json.dumps(settings, indent=2).encode()}
    return tokenizer


def read_gguf_tokenizer(file: Path) -> Tokenizer | None:
    """None if the file has no tokenizer."""
    metadata, prefix = read_gguf(file)[0], "tokenizer.ggml."
    given = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
    if "tokens" not in given:
        return None
    try:
        return _build(given, metadata.get("tokenizer.chat_template"))
    except KeyError as error:
        raise ValueError(f"{file} has no {prefix}{error.args[0]}") from None
    except ImportError:
        raise
    except Exception as error:  # the libraries raise plain Exceptions
        raise ValueError(f"cannot read the tokenizer in {file}: {str(error)[:300]}") from None
