"""From a data file to examples: ids, and which of them the model learns to predict."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..text_files import JSON_LINES_SUFFIXES, parse_lines, read_text
from ..token_ids import IGNORED, host_ids
from ..tokenizer import Tokenizer

_FORMS = 'an object with "text" or "messages"'
_PLACEHOLDER = "\ue000"  # of private use, so a real turn neither starts nor ends with it


class Record(NamedTuple):
    line: int | None  # None for the whole of a plain text
    text: str = ""
    messages: Sequence[dict[str, Any]] = ()
    tools: Any = None


class Example(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray  # the ids, or IGNORED; the first always is


class Examples(NamedTuple):
    kept: list[Example]
    cut: list[int]  # the lines that were too long
    dropped: list[int]  # those of which nothing to learn was left


def _message(message: Any, number: int) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f'message {number} is not an object with a "role"')
    match content := message.get("content"):
        case [*parts] if all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in parts):
            content = "".join(part["text"] for part in parts)
        case None if message.get("tool_calls"):
            content = ""
    if not isinstance(content, str):
        raise ValueError(f'the "content" of message {number} is not text')
    if message.get("weight") not in (None, 0, 1):
        raise ValueError(f'the "weight" of message {number} is neither 0 nor 1')
    # Tables that were saved as JSON Lines have a null for each key that a row lacks.
    return {key: value for key, value in message.items() if value is not None} | {
        "content": content
    }


def _is_learnt(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _record(line: str) -> Record:
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON at column {error.colno} ({error.msg})") from None
    match value:
        case {"messages": [*given]}:
            messages = [_message(each, place) for place, each in enumerate(given, 1)]
            if not any(map(_is_learnt, messages)):
                raise ValueError("the conversation has no assistant turn to learn from")
            return Record(None, messages=messages, tools=value.get("tools"))
        case {"text": str(text)} if value.get("messages") is None:
            return Record(None, text)
    raise ValueError(f"expected {_FORMS}, not {line.strip():.60}")


def read_records(path: str | os.PathLike[str]) -> list[Record]:
    """The file is JSON Lines if its name says so, or if it starts as an object does."""
    text, suffix = read_text(path), Path(path).suffix.lower()
    records = [Record(None, text)]
    if suffix in JSON_LINES_SUFFIXES or re.match(r'\s*\{\s*"', text):
        # `splitlines` would cut at U+2028. Files that were joined with cat have marks inside.
        lines = (line.removeprefix("\ufeff") for line in text.split("\n"))
        found = parse_lines(os.fspath(path), lines, _record)
        records = [record._replace(line=number) for number, record in found.items()]
    if not (records := [each for each in records if each.messages or each.text.strip()]):
        raise ValueError(f"{path} has nothing to train on")
    return records


def _in_common(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def chat_example(
    tokenizer: Tokenizer, messages: Sequence[dict[str, Any]], tools: Any = None
) -> Example:
    """The labels are the assistant's turns, each with the special token that ends it.

    A turn is what changes when it is replaced. Comparing with the conversation so far would fail
    for templates that write the last turn, or the system prompt, in another way.
    """

    def encode(turns: Sequence[dict[str, Any]]) -> np.ndarray:
        return np.array(tokenizer.apply_chat_template(turns, tools, return_dict=False), np.int32)

    ids, special = encode(messages), {*tokenizer.special_ids.values(), *tokenizer.stop_ids}
    labels = np.full_like(ids, IGNORED)
    for place in (place for place, each in enumerate(messages) if _is_learnt(each)):
        stand_in = {"role": "assistant", "content": _PLACEHOLDER}
        other = encode([*messages[:place], stand_in, *messages[place + 1 :]])
        start = _in_common(ids, other)
        if start == len(ids) == len(other):
            raise ValueError(f"the chat template leaves out message {place + 1}")
        end = len(ids) - _in_common(ids[start:][::-1], other[start:][::-1])
        while end < len(ids) and not tokenizer.decode(ids[end : end + 1]).strip():
            if ids[(end := end + 1) - 1] in special:
                break
        labels[start:end] = ids[start:end]
    return Example(ids, labels)


def _text_ids(tokenizer: Tokenizer, text: str) -> np.ndarray:
    ids, end = tokenizer.encode(text), tokenizer.eos_token_id
    return np.array(ids if end is None or ids[-1:] == [end] else [*ids, end], np.int32)


def _pieces(tokenizer: Tokenizer, record: Record, length: int) -> list[Example]:
    if record.messages:
        return [chat_example(tokenizer, record.messages, record.tools)]
    ids = _text_ids(tokenizer, record.text)
    if record.line is not None:
        return [Example(ids, ids)]
    # Each window starts as the whole does. Otherwise they overlap, so that no label is lost.
    start = ids[:1] if ids[0] == tokenizer.bos_token_id else ids[:0]
    places = range(len(start), len(ids) - 1 + len(start), length - 1)
    windows = (np.concatenate([start, ids[at:][:length]])[:length] for at in places)
    return [Example(window, window) for window in windows]


def to_examples(
    name: str, records: Iterable[Record], tokenizer: Tokenizer, length: int, vocabulary: int
) -> Examples:
    """A plain text is divided into windows of `length` tokens. Other examples are cut off there."""
    found = Examples([], [], [])
    for record in records:
        try:
            pieces = _pieces(tokenizer, record, length)
            for piece in pieces:
                host_ids("the tokenized text", piece.ids, vocabulary)
        except (ValueError, TypeError) as error:
            place = "" if record.line is None else f", line {record.line}"
            raise ValueError(f"{name}{place}: {error}") from None
        for ids, labels in pieces:
            labels = np.concatenate([[IGNORED], labels[1:length]], dtype=np.int32)
            if len(ids) > length:
                found.cut.append(record.line or 0)
            if (labels != IGNORED).any():
                found.kept.append(Example(ids[:length], labels))
            else:
                found.dropped.append(record.line or 0)
    if not found.kept:
        raise ValueError(f"{name} has nothing to learn in the first {length} tokens of any example")
    return found
