"""Tool calls in a model's text.

Models write them as JSON with a name and arguments: either between tags, or as the whole reply.
"""

from __future__ import annotations

import json
import os
import re
import secrets
from collections.abc import Collection
from typing import Any

from ..generation.text import unsettled
from ..tokenizer import Tokenizer

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_BETWEEN = re.compile(rf"(?:\s|;|{_OPEN}|{_CLOSE})*")


def new_call(name: str, arguments: str) -> dict[str, Any]:
    function = {"name": name, "arguments": arguments}
    # Mistral's templates insist on nine letters or digits.
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}


def opening(
    tokenizer: Tokenizer, messages: list[Any], name: str | None, **options: Any
) -> str | None:
    """How the template begins a call after `messages`, up to its name or else its arguments."""
    mark = secrets.token_hex(8)
    call: Any = new_call(name or mark, "")
    call["function"]["arguments"] = {mark: 0}
    called = [*messages, {"role": "assistant", "content": "", "tool_calls": [call]}]
    options["tokenize"] = False
    asked = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)
    text = tokenizer.apply_chat_template(called, **options)
    text, found, _ = text[len(os.path.commonprefix([asked, text])) :].partition(mark)
    # A tokenizer joins the brace of the arguments to what stands on either side of it.
    return (text.rstrip('{" ') if name else text) if found else None


def _calls(text: str, names: Collection[str]) -> list[dict[str, Any]]:
    """None, unless the text is nothing but calls of known tools."""
    found, place, decoder = [], 0, json.JSONDecoder()
    try:
        while (place := _BETWEEN.match(text, place).end()) < len(text):  # type: ignore[union-attr]
            value, place = decoder.raw_decode(text, place)
            for call in value if isinstance(value, list) else [value]:
                arguments = call.get("arguments", call.get("parameters", {}))
                if call["name"] not in names or not isinstance(arguments, dict):
                    return []
                found.append(new_call(call["name"], json.dumps(arguments, allow_nan=False)))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []
    return found


class CallReader:
    """Passes text on, but holds back what may turn out to be calls. `held` is the reply's start."""

    def __init__(self, names: Collection[str], held: str = "") -> None:
        self._names, self._held, self._begun = names, held, False

    def add(self, piece: str) -> str:
        self._held = held = self._held + piece
        if not self._begun and held.lstrip()[:1] in ("{", "["):
            return ""
        end = held.find(_OPEN) if _OPEN in held else unsettled(held, [_OPEN])
        shown = held[:end].rstrip()  # blanks before a call belong to it
        self._held, self._begun = held[len(shown) :], self._begun or bool(shown)
        return shown

    def finish(self) -> tuple[str, list[dict[str, Any]]]:
        """What was held back: text, or else calls."""
        calls = _calls(self._held, self._names)
        return "" if calls else self._held, calls
