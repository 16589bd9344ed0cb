"""Writes other vocabularies as a tokenizer.json or a sentencepiece model.

The files' formats are stable where the libraries' classes for building tokenizers are not.
"""

from __future__ import annotations

import base64
import json
import struct
from collections.abc import Mapping, Sequence
from typing import Any

LLAMA_3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# 256 special tokens follow the tiktoken file's own; those not named here are reserved.
_LLAMA_3_SPECIAL = {
    0: "begin_of_text",
    1: "end_of_text",
    4: "finetune_right_pad_id",
    6: "start_header_id",
    7: "end_header_id",
    8: "eom_id",
    9: "eot_id",
    10: "python_tag",
}
_BERT_SPECIAL = {f"{role}_token": f"[{role.upper()}]" for role in "pad unk cls sep mask".split()}
# The kinds of piece, as sentencepiece and GGUF both number them.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def _tokenizer_json(
    model: dict[str, Any],
    added: Mapping[str, bool],
    start: Sequence[str],
    end: Sequence[str],
    **stages: Any,
) -> str:
    """`added` says of each token that is matched whole whether it is special."""
    new = [token for token in added if token not in model["vocab"]]
    ids = model["vocab"] | {token: len(model["vocab"]) + place for place, token in enumerate(new)}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    before, after = ([{"SpecialToken": {"id": t, "type_id": 0}} for t in x] for x in (start, end))
    first, second = ({"Sequence": {"id": name, "type_id": i}} for i, name in enumerate("AB"))
    frame = {
        "type": "TemplateProcessing",
        "single": [*before, first, *after],
        "pair": [*before, first, *after, second, *after],
        "special_tokens": {t: {"id": t, "ids": [ids[t]], "tokens": [t]} for t in (*start, *end)},
    }
    tokens = [{"id": ids[t], "content": t, "special": added[t], **plain} for t in added]
    parts = {"added_tokens": tokens, **stages, "post_processor": frame, "model": model}
    return json.dumps({"version": "1.0", **parts}, ensure_ascii=False)


def byte_level_bpe(
    vocabulary: dict[str, int],
    merges: Sequence[Sequence[str]],
    split: str,
    added: Mapping[str, bool],
    start: Sequence[str],
    whole_words: bool,
) -> str:
    """GPT-2's kind of tokenizer. With `whole_words`, a word in the vocabulary is never split."""
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": whole_words}
    words = {"type": "Split", "pattern": {"Regex": split}, "behavior": "Isolated", "invert": False}
    switches = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
    as_bytes = {"type": "ByteLevel", **switches}
    both = {"type": "Sequence", "pretokenizers": [words, as_bytes]}
    return _tokenizer_json(model, added, start, (), pre_tokenizer=both, decoder=as_bytes)


def from_tiktoken(contents: bytes) -> str:
    """Llama 3's tokenizer.model as a tokenizer.json."""
    # Byte-level vocabularies spell the unprintable bytes with the characters from 256 on.
    hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    spelling = {byte: 256 + place for place, byte in enumerate(hidden)}
    ranks = {
        base64.b64decode(token, validate=True).decode("latin-1").translate(spelling): int(rank)
        for token, rank in (line.split() for line in contents.splitlines() if line)
    }
    single = "".join(map(chr, range(256))).translate(spelling)
    if sorted(ranks.values()) != list(range(len(ranks))) or not ranks.keys() >= set(single):
        raise ValueError("some ranks or bytes are missing")
    # tiktoken joins whichever neighbours make the token of lowest rank.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    reserved = (f"reserved_special_token_{number}" for number in range(256))
    special = [f"<|{_LLAMA_3_SPECIAL.get(i) or next(reserved)}|>" for i in range(256)]
    added = dict.fromkeys(special, True)
    return byte_level_bpe(ranks, merges, LLAMA_3_SPLIT, added, special[:1], whole_words=True)


def from_word_pieces(text: str, settings: Mapping[str, Any], names: Mapping[str, str]) -> str:
    """BERT's vocab.txt as a tokenizer.json."""
    words = text.removesuffix("\n").split("\n")
    vocabulary, names = {word: i for i, word in enumerate(words)}, _BERT_SPECIAL | dict(names)
    for role in ("unk_token", "cls_token", "sep_token"):
        if names[role] not in vocabulary:
            raise ValueError(f"it lacks {names[role]}")
    cleaning = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
        "strip_accents": settings.get("strip_accents"),
        "lowercase": settings.get("do_lower_case", not any(w[:1].isupper() for w in words)),
    }
    model = {
        "type": "WordPiece",
        "vocab": vocabulary,
        "unk_token": names["unk_token"],
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    return _tokenizer_json(
        model,
        {name: True for name in names.values() if name in vocabulary},
        [names["cls_token"]],
        [names["sep_token"]],
        normalizer=cleaning,
        pre_tokenizer={"type": "BertPreTokenizer"},
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
    )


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


WITHOUT_PREFIX_SPACE = _field(3, _field(3, False))  # overrides a model that it is appended to


def sentencepiece_model(
    tokens: Sequence[str], scores: Sequence[float], kinds: Sequence[int], prefix_space: bool
) -> bytes:
    """Llama 2's kind of tokenizer.model."""
    pieces = [
        _field(1, _field(1, token) + _field(2, float(score)) + _field(3, kind))
        for token, score, kind in zip(tokens, scores, kinds, strict=True)
    ]
    merging = _field(3, 2) + _field(35, BYTE in kinds)  # by pairs, and falling back on bytes
    spaces = _field(3, prefix_space) + _field(4, False)
    return b"".join([*pieces, _field(2, merging), _field(3, _field(1, "identity") + spaces)])
