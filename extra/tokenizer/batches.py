"""Truncation and padding: from the library's encodings to the rows that a model takes."""

from __future__ import annotations

from collections import Counter
from typing import Any

TRUNCATIONS = ("longest_first", "only_first", "only_second", "do_not_truncate")
PADDINGS = ("longest", "max_length", "do_not_pad")
# For each column, the library's name for it and what it holds at padding.
_COLUMNS: dict[str, tuple[str, Any]] = {
    "input_ids": ("ids", None),
    "token_type_ids": ("type_ids", 0),
    "attention_mask": ("attention_mask", 0),
    "special_tokens_mask": ("special_tokens_mask", 1),
    "offset_mapping": ("offsets", (0, 0)),
    "word_ids": ("word_ids", None),
    "sequence_ids": ("sequence_ids", None),
}
Row = dict[str, list[Any]]


class Batch(dict[str, Any]):
    """A model's inputs by name, as in `model(**batch)`. They are attributes too."""

    rows: list[Row]

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the batch has no {name}")
        return self[name]

    def word_ids(self, row: int = 0) -> list[int | None]:
        """For each token, the word that it is part of."""
        return self.rows[row]["word_ids"]

    def sequence_ids(self, row: int = 0) -> list[int | None]:
        """For each token, whether it is from the first text of a pair or the second."""
        return self.rows[row]["sequence_ids"]


def row_of(encoding: Any) -> Row:
    return {name: getattr(encoding, attribute) for name, (attribute, _) in _COLUMNS.items()}


def _kept(first: int, second: int, room: int, strategy: str) -> tuple[int, int]:
    """How many tokens of each text stay."""
    if strategy == "longest_first":
        shorter = min(first, second, room // 2)
        return (room - shorter, shorter) if first > second else (shorter, room - shorter)
    kept = (room - second, second) if strategy == "only_first" else (first, room - first)
    if kept[strategy == "only_second"] < 1:
        raise ValueError(f"truncation {strategy!r} cannot fit {first} + {second} tokens in {room}")
    return kept


def truncated(row: Row, limit: int, strategy: str, side: str) -> Row:
    owners = row["sequence_ids"]
    if len(owners) <= limit:
        return row
    counts = Counter(owners)
    if limit < counts[None]:
        raise ValueError(f"max_length {limit} has no room for the {counts[None]} special tokens")
    dropped: set[int] = set()
    for text, kept in enumerate(_kept(counts[0], counts[1], limit - counts[None], strategy)):
        places = [place for place, owner in enumerate(owners) if owner == text]
        dropped.update(places[kept:] if side == "right" else places[: len(places) - kept])
    places = [place for place in range(len(owners)) if place not in dropped]
    return {name: [column[place] for place in places] for name, column in row.items()}


def padded(row: Row, length: int, token: int, side: str) -> Row:
    result = {}
    for name, column in row.items():
        filler = [token if name == "input_ids" else _COLUMNS[name][1]] * (length - len(column))
        result[name] = column + filler if side == "right" else filler + column
    return result
