"""Reads text and JSON as people save them: in any Unicode encoding, with any line ends."""

from __future__ import annotations

import codecs
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def encoding_of(data: bytes) -> str:
    """Whether text that starts with these bytes is UTF-8, UTF-16 or UTF-32."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, the wide encodings give themselves away by where their zero bytes fall.
    head = data[:4096]
    for encoding, top, next_to_top in (("utf-32-le", 3, 2), ("utf-32-be", 0, 1)):
        if not any(head[top::4]) and head[next_to_top::4].count(0) > len(head) // 8:
            return encoding
    blanks, excess = head.count(b" ") + head.count(b"\n"), head[::2].count(0) - head[1::2].count(0)
    # Latin letters have a zero each. In other scripts only the blanks do, so a few are enough.
    if len(data) % 2 == 0 and abs(excess) > min(len(head) // 16, blanks // 2 or len(head)):
        return "utf-16-be" if excess > 0 else "utf-16-le"
    return "utf-8"


def decode_text(data: bytes, name: str) -> str:
    """The text of the file `name`, with any line ends made `\\n`."""
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ValueError(
            f"{name} is not Unicode text (on line {line}, byte {error.start} is "
            f"{error.object[error.start]:#04x}); save it as UTF-8"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode_json(data: bytes, name: str) -> dict[str, Any]:
    """The object in the JSON file `name`."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{name} holds a {type(value).__name__}, not a JSON object")
    return value


def parse_lines(name: str, lines: Iterable[str], parse: Callable[[str], T]) -> dict[int, T]:
    """Those that are not blank, by their numbers. An error names the file and the line."""
    found = {}
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                found[number] = parse(line)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name}, line {number}: {error}") from None
    return found


def read_text(path: str | os.PathLike[str]) -> str:
    return decode_text(Path(path).read_bytes(), os.fspath(path))


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    return decode_json(Path(path).read_bytes(), os.fspath(path))
