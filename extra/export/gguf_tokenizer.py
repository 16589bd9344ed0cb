"""A tokenizer as a GGUF file's metadata."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from ..tokenizer import Tokenizer
from ..tokenizer.gguf import ROLES, SPLITS, WHOLE_WORDS, tokenizer_files
from ..tokenizer.vocabularies import (
    BYTE,
    CONTROL,
    NORMAL,
    SPACE,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    byte_level,
)

# Any two of llama.cpp's rules that differ cut this text differently.
_PROBE = "It's 12345 o'CLOCK, HE'LL say: camelCaseWords (x+=`y`)/\n\n"
_PROBE += "  a  1 ...\r\n\tnaïve 東京 नमस्ते  end"


def _words(engine: Any) -> list[str]:
    return [word for word, _ in engine.pre_tokenizer.pre_tokenize_str(_PROBE)]


def _rule(engine: Any, whole_words: bool) -> str:
    """llama.cpp's name for the way that the tokenizer cuts text into words."""
    words = _words(engine)
    fitting = [name for name, rule in SPLITS.items() if _words(byte_level({}, [], rule)) == words]
    if not fitting:
        raise ValueError("it cuts text into words by a rule that has no name in GGUF")
    return min(fitting, key=lambda name: (name in WHOLE_WORDS) != whole_words)


def _vocabulary(tokenizer: Tokenizer, size: int) -> dict[str, Any]:
    engine = tokenizer._engine
    described = json.loads(engine.to_str())
    if (model := described["model"])["type"] != "BPE":
        raise ValueError(f"its model is {model['type']}, and only BPE is written")
    spelled = {number: token for token, number in engine.get_vocab().items() if number < size}
    # The embeddings often have more rows than there are tokens.
    tokens = [spelled.get(number, f"[PAD{number}]") for number in range(size)]
    kinds = np.where([number in spelled for number in range(size)], NORMAL, UNUSED).astype(np.int32)
    for added in described["added_tokens"]:
        if added["id"] < size:
            kinds[added["id"]] = CONTROL if added["special"] else USER_DEFINED
    merges = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
    given: dict[str, Any] = {"tokens": tokens, "token_type": kinds}
    if "ByteLevel" in json.dumps(described["pre_tokenizer"]):
        rule = _rule(engine, model["ignore_merges"])
        return given | {"model": "gpt2", "pre": rule, "merges": [" ".join(m) for m in merges]}
    kinds[[bool(re.fullmatch("<0x[0-9A-F]{2}>", token)) for token in tokens]] = BYTE
    if (unknown := engine.token_to_id(model["unk_token"] or "")) is not None:
        kinds[unknown] = UNKNOWN
    # llama.cpp joins the neighbours that make the token with the best score.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    scores = -np.array([ranks.get(token, len(merges)) for token in tokens], np.float32)
    spaced = engine.encode("a", add_special_tokens=False).tokens[0].startswith(SPACE)
    return given | {
        "model": "llama",
        "pre": "default",
        "scores": scores,
        "add_space_prefix": spaced,
    }


def tokenizer_metadata(tokenizer: Tokenizer, size: int) -> dict[str, Any]:
    """For a model with `size` embeddings. A tokenizer that would give other ids is refused."""
    try:
        given = _vocabulary(tokenizer, size)
        for role, key in ROLES.items():
            if (number := getattr(tokenizer, f"{role}_token_id")) is not None and number < size:
                given[f"{key}_token_id"] = number
        framed, bare = tokenizer.encode(_PROBE), tokenizer.encode(_PROBE, False)
        given["add_bos_token"], given["add_eos_token"] = (framed[i] != bare[i] for i in (0, -1))
        metadata = {f"tokenizer.ggml.{key}": value for key, value in given.items()}
        if tokenizer.chat_template:
            metadata["tokenizer.chat_template"] = tokenizer.chat_template
        plain = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in metadata.items()}
        origin = Path("the GGUF file")
        if Tokenizer(tokenizer_files(plain, origin), origin).encode(_PROBE) != framed:
            raise ValueError("llama.cpp's rules would give other ids for the same text")
    except ValueError as error:
        raise ValueError(f"GGUF cannot hold this tokenizer: {error}") from None
    return metadata
