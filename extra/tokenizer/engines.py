"""The two libraries that turn text into ids, behind one interface."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

from .vocabularies import WITHOUT_PREFIX_SPACE

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Engine(Protocol):
    vocab_size: int
    special_ids: dict[str, int]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def encode_plain(self, text: str, opens: bool) -> list[int]:
        """Ids in which even a special token's spelling is text. It `opens` the input, or not."""

    def decode(self, ids: list[int]) -> str: ...


def split_at(spellings: Collection[str], text: str) -> list[str]:
    """Ordinary text and `spellings` by turns."""
    names = sorted(filter(None, spellings), key=len, reverse=True)
    return re.split(f"({'|'.join(map(re.escape, names))})", text) if names else [text]


def encode_parts(engine: Engine, parts: Sequence[str]) -> list[int]:
    """The ids of ordinary text and special tokens by turns."""
    ids: list[int] = []
    for place, part in enumerate(parts):
        ids += [engine.special_ids[part]] if place % 2 else engine.encode_plain(part, not place)
    return ids


def _added_tokens(settings: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
    listed = settings.get("added_tokens_decoder") or {}
    return {int(number): listed[number] for number in sorted(listed, key=int)}


class SentencePieceEngine:
    """Runs a tokenizer.model. `names` maps roles, such as `eos_token`, to their spellings."""

    def __init__(self, model: bytes, settings: Mapping[str, Any], names: Mapping[str, str]) -> None:
        from sentencepiece import SentencePieceProcessor

        pieces, bare = SentencePieceProcessor(), SentencePieceProcessor()
        pieces.LoadFromSerializedProto(model)
        bare.LoadFromSerializedProto(model + WITHOUT_PREFIX_SPACE)
        # Meta starts every run of text with a space. Others start only the first so, or none.
        self._first = bare if settings.get("add_prefix_space") is False else pieces
        self._later = bare if settings.get("legacy") is False else self._first

        self._spellings = {i: pieces.IdToPiece(i) for i in range(pieces.GetPieceSize())}
        special = {i for i in self._spellings if pieces.IsControl(i) or pieces.IsUnknown(i)}
        added = _added_tokens(settings)
        self._spellings |= {i: token["content"] for i, token in added.items()}
        special |= {i for i, token in added.items() if token.get("special")}
        named = set(names.values())
        special |= {i for i, spelling in self._spellings.items() if spelling in named}
        self.vocab_size = max(self._spellings) + 1
        self.special_ids = {self._spellings[i]: i for i in sorted(special)}
        self._added_ids = {self._spellings[i]: i for i in added if i not in special}

        own = {"bos_token": pieces.bos_id(), "eos_token": pieces.eos_id()}
        self.names = {role: pieces.IdToPiece(i) for role, i in own.items() if i >= 0} | dict(names)
        self._start = self._ids_of("bos_token") if settings.get("add_bos_token", True) else []
        self._end = self._ids_of("eos_token") if settings.get("add_eos_token") else []

    def _ids_of(self, role: str) -> list[int]:
        return [i for name, i in self.special_ids.items() if name == self.names.get(role)]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids = encode_parts(self, split_at(self.special_ids, text))
        return self._start + ids + self._end if add_special_tokens else ids

    def encode_plain(self, text: str, opens: bool) -> list[int]:
        ids: list[int] = []
        for place, part in enumerate(split_at(self._added_ids, text)):
            pieces = self._first if opens and not place else self._later
            ids += [self._added_ids[part]] if place % 2 else pieces.EncodeAsIds(part)
        return ids

    def decode(self, ids: list[int]) -> str:
        spellings = [self._spellings[i] for i in ids if i in self._spellings]
        return self._first.DecodePieces(spellings) if spellings else ""


class JsonEngine:
    """Runs a tokenizer.json. From release 1.0, `tokenizers` compiles one before using it."""

    def __init__(self, text: str, settings: Mapping[str, Any], names: Mapping[str, str]) -> None:
        from tokenizers import AddedToken, Tokenizer

        description = Tokenizer.from_str(text)
        self._compiles = hasattr(description, "compile")
        self._prepare(description)
        # tokenizer_config.json may add tokens, and make special ones of ordinary ones.
        wanted = {token["content"]: token for token in _added_tokens(settings).values()}
        find = self._engine.token_to_id
        named = [name for name in names.values() if name in wanted or find(name) is not None]
        wanted |= {name: {**wanted.get(name, {}), "special": True} for name in named}
        present = {t.content for t in self._added.values() if t.special or t.content not in named}
        if missing := [name for name in wanted if name not in present]:
            for name in missing:
                flags = {flag: wanted[name][flag] for flag in _FLAGS if flag in wanted[name]}
                description.add_tokens([AddedToken(name, **flags)])
            self._prepare(description)
        self.vocab_size = self._engine.get_vocab_size()
        self.special_ids = {token.content: i for i, token in self._added.items() if token.special}

    def _prepare(self, description: Any) -> None:
        if self._compiles:
            description.truncation = description.padding = None
            self._engine = description.compile()
            self._added = self._engine.added_tokens
        else:
            description.no_truncation()
            description.no_padding()
            self._engine, self._added = description, description.get_added_tokens_decoder()

    def encode(self, text: str, add_special_tokens: bool, **options: bool) -> list[int]:
        try:
            return self._engine.encode(text, add_special_tokens=add_special_tokens, **options).ids
        except Exception as error:  # the library raises plain Exceptions
            raise ValueError(f"encode: the tokenizer cannot take this text: {error}") from None

    def encode_plain(self, text: str, opens: bool) -> list[int]:
        if self._compiles:
            return self.encode(text, False, encode_special_tokens=True)
        self._engine.encode_special_tokens = True
        try:
            return self.encode(text, False)
        finally:
            self._engine.encode_special_tokens = False

    def decode(self, ids: list[int]) -> str:
        return self._engine.decode(ids)
