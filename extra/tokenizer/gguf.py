"""The tokenizer that a GGUF file's metadata describes, as the files that others come in."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from minigrad.formats.gguf_file import read_gguf

from .vocabularies import (
    CONTROL,
    LLAMA_3_SPLIT,
    NORMAL,
    UNKNOWN,
    USER_DEFINED,
    byte_level_bpe,
    sentencepiece_model,
)

_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?[^\s\p{L}\p{N}]+"
_LLAMA_3_NAMES = ("llama-bpe", "llama3", "llama-v3")
_SPLITS = {
    **dict.fromkeys(_LLAMA_3_NAMES, LLAMA_3_SPLIT),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), LLAMA_3_SPLIT.replace("{1,3}", "")),
    **dict.fromkeys(("gpt-2", "default"), _WORDS + r"| ?\p{N}+|\s+(?!\S)|\s+"),
    # Digits are split off first, so a run of spaces before one stays whole.
    **dict.fromkeys(("smollm", "starcoder"), _WORDS + r"|\p{N}|\s+(?![^\s\p{N}])|\s+"),
}


def _files(given: Mapping[str, Any], template: str | None) -> dict[str, bytes]:
    tokens = given["tokens"]
    kinds = list(given.get("token_type", [NORMAL] * len(tokens)))
    ends = {role: given.get(f"{role}_id") for role in ("bos_token", "eos_token")}
    settings = {role: tokens[place] for role, place in ends.items() if place is not None}
    if given["model"] == "llama":
        add_bos, spaced = given.get("add_bos_token", True), given.get("add_space_prefix", True)
        if UNKNOWN not in kinds:  # sentencepiece insists on one
            kinds[given.get("unknown_token_id", 0)] = UNKNOWN
        model = sentencepiece_model(tokens, given["scores"], kinds, bool(spaced))
        files = {"tokenizer.model": model}
    elif given["model"] == "gpt2":
        if (rule := given.get("pre", "default")) not in _SPLITS:
            raise ValueError(f"the split rule {rule!r} is not supported, only {', '.join(_SPLITS)}")
        add_bos = given.get("add_bos_token", rule in _LLAMA_3_NAMES)
        pairs = zip(tokens, kinds, strict=True)
        text = byte_level_bpe(
            {token: place for place, token in enumerate(tokens)},
            [merge.split(" ", 1) for merge in given["merges"]],
            _SPLITS[rule],
            {token: kind == CONTROL for token, kind in pairs if kind in (CONTROL, USER_DEFINED)},
            [settings["bos_token"]] if add_bos and "bos_token" in settings else [],
            whole_words=rule in _LLAMA_3_NAMES,
        )
        files = {"tokenizer.json": text.encode()}
    else:
        raise ValueError(f"the kind {given['model']!r} is not supported, only llama and gpt2")
    settings |= {"add_bos_token": add_bos, "chat_template": template}
    return {**files, "tokenizer_config.json": json.dumps(settings, indent=2).encode()}


def gguf_tokenizer_files(file: Path) -> dict[str, bytes]:
    """Contents by name; there are none if the file has no tokenizer."""
    metadata, prefix = read_gguf(file)[0], "tokenizer.ggml."
    given = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
    if "tokens" not in given:
        return {}
    try:
        return _files(given, metadata.get("tokenizer.chat_template"))
    except KeyError as error:
        raise ValueError(f"{file} has no {prefix}{error.args[0]}") from None
    except Exception as error:  # any value may be of any type
        raise ValueError(f"cannot read the tokenizer in {file}: {str(error)[:300]}") from None
