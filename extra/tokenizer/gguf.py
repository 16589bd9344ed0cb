"""The tokenizer that a GGUF file's metadata describes, as the files that others come in."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, normalizers

from minigrad.formats.gguf_file import read_gguf

from ..loading.gguf import end_tokens
from ..loading.registry import require_known
from .vocabularies import (
    CONTROL,
    GPT_2_SPLIT,
    LLAMA_3_SPLIT,
    NORMAL,
    QWEN_2_SPLIT,
    UNKNOWN,
    USER_DEFINED,
    byte_level,
    from_pieces,
    numbered,
    split_by_case,
    start_and_end,
)

_LLAMA_3 = ("llama-bpe", "llama3", "llama-v3", "falcon3")
_TEKKEN, _QWEN = ("tekken", "pixtral"), ("qwen2", "deepseek-r1-qwen")
WHOLE_WORDS = (*_LLAMA_3, *_TEKKEN)  # rules that never split a word of the vocabulary
_MARKS, _TRIPLES = r"\p{P}$+<=>^~|", "[0-9][0-9][0-9]"
# llama.cpp knows the case of ASCII letters only.
_CASES = (r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]")
# By llama.cpp's name for a rule, the patterns that cut text into words, one after another.
SPLITS = {
    "default": [f"[{_MARKS}]+", GPT_2_SPLIT, r"\p{N}+", _TRIPLES],
    "falcon": [f"[{_MARKS}`]+", GPT_2_SPLIT, _TRIPLES],
    "deepseek-coder": [
        r"[\r\n]",
        r"\s?\p{L}+",
        r"\s?\p{P}+",
        "[\u0800-\u9fa5\uac00-\ud7ff]+",
        r"\p{N}",
    ],
    "gpt-4o": [split_by_case(*_CASES, r"\p{N}{1,3}", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?")],
    **dict.fromkeys(_TEKKEN, [split_by_case(*_CASES, r"\p{N}")]),
    **dict.fromkeys((*_LLAMA_3, "dbrx", "smaug-bpe"), [LLAMA_3_SPLIT]),
    **dict.fromkeys((*_QWEN, "stablelm2"), [QWEN_2_SPLIT]),
    "qwen35": [QWEN_2_SPLIT.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s", r"[^\s\p{M}")],
    **dict.fromkeys(("gpt-2", "phi-2", "mpt", "olmo"), [GPT_2_SPLIT]),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), [r"\p{N}", GPT_2_SPLIT]),
}
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def _rule(given: Mapping[str, Any]) -> str:
    if rule := given.get("pre"):
        require_known("split rule", rule, SPLITS)
        return rule
    if "<|start_header_id|>" in given["tokens"]:  # the first Llama 3 files came before the key
        return "llama-bpe"
    warnings.warn(
        "the GGUF file has no tokenizer.ggml.pre, so text is cut by llama.cpp's default rule, "
        "which may not be the model's",
        stacklevel=5,
    )
    return "default"


def _files(metadata: dict[str, Any], given: Mapping[str, Any]) -> dict[str, bytes]:
    require_known("kind", given["model"], ("llama", "gpt2"))
    tokens, stops = given["tokens"], end_tokens(metadata)
    kinds = list(given.get("token_type", [NORMAL] * len(tokens)))
    places = {f"{role}_token": given.get(f"{key}_token_id") for role, key in ROLES.items()}
    # Converters write -1, signed or not, for a role that no token has.
    settings: dict[str, Any] = {
        role: tokens[place] for role, place in places.items() if place not in (None, -1, 2**32 - 1)
    }
    if given["model"] == "llama":
        if UNKNOWN not in kinds[: (unknown := given.get("unknown_token_id", 0)) + 1]:
            kinds[unknown] = UNKNOWN
        engine = from_pieces(
            tokens, given["scores"], kinds, bool(given.get("add_space_prefix", True))
        )
        starts, settings["customary_template"] = True, "llama2"
    else:
        starts = (rule := _rule(given)) in WHOLE_WORDS
        merges = [
            (each[: (cut := each.index(" ", 1))], each[cut + 1 :]) for each in given["merges"]
        ]
        engine = byte_level(numbered(tokens), merges, SPLITS[rule], whole_words=starts)
        if rule in _QWEN:
            engine.normalizer = normalizers.NFC()
    # Phi-3's own files say that its added tokens swallow the blanks after them, and GGUF cannot.
    strips = (metadata.get("general.architecture"), given["model"]) == ("phi3", "llama")
    engine.add_tokens(
        [
            AddedToken(
                token,
                special=kind != USER_DEFINED or place in stops,
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for place, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
            if kind in (UNKNOWN, CONTROL, USER_DEFINED) or place in stops
        ]
    )
    start = settings.get("bos_token") if given.get("add_bos_token", starts) else None
    start_and_end(engine, start, settings.get("eos_token") if given.get("add_eos_token") else None)
    templates = {
        key.removeprefix("tokenizer.chat_template").lstrip(".") or "default": template
        for key, template in metadata.items()
        if f"{key}.".startswith("tokenizer.chat_template.")
    }
    settings |= {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "stop_tokens": [tokens[place] for place in stops],
        "chat_template": [{"name": name, "template": each} for name, each in templates.items()]
        or None,
    }
    config = json.dumps(settings, indent=2).encode()
    return {"tokenizer.json": engine.to_str().encode(), "tokenizer_config.json": config}


def gguf_tokenizer_files(file: Path) -> dict[str, bytes]:
    """Contents by name; there are none if the file has no tokenizer."""
    return tokenizer_files(read_gguf(file)[0], file)


def tokenizer_files(metadata: dict[str, Any], file: Path) -> dict[str, bytes]:
    prefix = "tokenizer.ggml."
    given = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
    if "tokens" not in given:
        return {}
    try:
        return _files(metadata, given)
    except KeyError as error:
        raise ValueError(f"{file} has no {prefix}{error.args[0]}") from None
    except Warning:
        raise
    except Exception as error:  # any value may be of any type
        raise ValueError(f"cannot read the tokenizer in {file}: {str(error)[:400]}") from None
