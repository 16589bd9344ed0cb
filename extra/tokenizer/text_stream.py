"""Text from ids that arrive one at a time."""

from __future__ import annotations

from collections.abc import Callable, Container

_MOST_WAITING = 64  # tokens; a run of invalid bytes would otherwise take quadratic time


class TextStream:
    """A token's text depends on what precedes it, so each is decoded behind some `shown` ones."""

    def __init__(
        self, decode: Callable[[list[int]], str], shown: list[int], hidden: Container[int]
    ) -> None:
        self._decode, self._hidden, self._waiting = decode, hidden, list[int]()
        self._shown, self._before = shown, decode(shown)

    def add(self, token: int) -> str:
        """The characters that it completes."""
        if token in self._hidden:
            return ""
        self._waiting.append(token)
        text = self.finish()
        if (not text or text.endswith("\ufffd")) and len(self._waiting) < _MOST_WAITING:
            return ""
        new, self._waiting = self._waiting, []
        self._shown = new if (alone := self._decode(new)) else (self._shown + new)[-_MOST_WAITING:]
        self._before = alone or self._decode(self._shown)
        return text

    def finish(self) -> str:
        """What is still waiting, though it may end in part of a character."""
        both = self._decode(self._shown + self._waiting)
        if both.startswith(self._before):
            return both[len(self._before) :]
        return self._decode(self._waiting)
