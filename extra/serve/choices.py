"""One reply of a response, in the forms of the two endpoints: piece by piece, and whole."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from ..generation import Reply
from ..generation.request import NOT_FINITE, LogProbability
from ..tokenizer import Tokenizer
from .protocol import Refusal
from .tools import CallReader

_LEAST = -9999.0  # JSON has no infinity


class Choice(ABC):
    kind: str  # the response's "object"
    chunk_kind: str
    prefix: str  # of its id

    def __init__(self, reply: Reply, tokenizer: Tokenizer) -> None:
        self.reply, self.tokenizer, self._reported = reply, tokenizer, 0

    def _read(self) -> str:
        text = self.reply.read()
        if self.reply.finish == "overflow":
            raise Refusal(422, NOT_FINITE, code="logits_not_finite")
        return text

    def _new_logprobs(self) -> list[tuple[int, LogProbability]]:
        """An end token is no part of the text, and has none."""
        request, new = self.reply.request, range(self._reported, self.reply.count)
        self._reported = new.stop
        pairs = [(request.tokens[request.prompt_length + n], request.logprobs[n]) for n in new]
        return [pair for pair in pairs if pair[0] not in request.end_tokens]

    def _spelling(self, token: int) -> str:
        return self.tokenizer.token_bytes(token).decode(errors="backslashreplace")

    @abstractmethod
    def advance(self) -> None:
        """Takes in the request's new tokens."""

    @abstractmethod
    def pieces(self) -> list[dict[str, Any]]:
        """What a stream has not yet been told of them."""

    @abstractmethod
    def whole(self) -> dict[str, Any]:
        """Instead of those, once the reply has ended."""


class TextChoice(Choice):
    kind = chunk_kind = "text_completion"
    prefix = "cmpl"

    def __init__(self, reply: Reply, tokenizer: Tokenizer, echo: str) -> None:
        super().__init__(reply, tokenizer)
        self._unsent, self._offset = echo, 0

    def advance(self) -> None:
        self._unsent += self._read()

    def pieces(self) -> list[dict[str, Any]]:
        return [self.whole()] if self._unsent or self.reply.finish else []

    def whole(self) -> dict[str, Any]:
        text, self._unsent = self._unsent, ""
        logprobs = None if self.reply.request.sampling.logprobs is None else self._logprobs()
        return {"text": text, "logprobs": logprobs, "finish_reason": self.reply.finish}

    def _logprobs(self) -> dict[str, list[Any]]:
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        found: dict[str, list[Any]] = {name: [] for name in names}
        for token, (value, likeliest) in self._new_logprobs():
            top = {self._spelling(n): max(x, _LEAST) for n, x in [*likeliest, (token, value)]}
            own = self._spelling(token), max(value, _LEAST), top, self._offset
            for name, entry in zip(names, own, strict=True):
                found[name].append(entry)
            # A character counts with its first byte.
            self._offset += sum(byte >> 6 != 2 for byte in self.tokenizer.token_bytes(token))
        return found


class ChatChoice(Choice):
    kind, chunk_kind, prefix = "chat.completion", "chat.completion.chunk", "chatcmpl"

    def __init__(
        self, reply: Reply, tokenizer: Tokenizer, reader: CallReader | None, most_calls: int | None
    ) -> None:
        super().__init__(reply, tokenizer)
        self._reader, self._most_calls, self._opened = reader, most_calls, False
        self._unsent, self._calls = "", list[dict[str, Any]]()

    def advance(self) -> None:
        text = self._read()
        self._unsent += self._reader.add(text) if self._reader else text
        if self._reader and self.reply.finish:
            rest, calls = self._reader.finish()
            self._unsent, self._calls = self._unsent + rest, calls[: self._most_calls]

    def _finish_reason(self) -> str | None:
        return "tool_calls" if self._calls and self.reply.finish == "stop" else self.reply.finish

    def pieces(self) -> list[dict[str, Any]]:
        pieces: list[dict[str, Any]] = []

        def add(delta: Any, logprobs: Any = None, reason: str | None = None) -> None:
            pieces.append({"delta": delta, "logprobs": logprobs, "finish_reason": reason})

        if not self._opened:
            add({"role": "assistant", "content": ""})
        if self._unsent:
            add({"content": self._unsent}, self._logprobs())
        for index, call in enumerate(self._calls):
            add({"tool_calls": [{"index": index, **call}]})
        if self.reply.finish:
            add({}, self._logprobs(), self._finish_reason())
        self._opened, self._unsent = True, ""
        return pieces

    def whole(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": self._unsent}
        if self._calls:
            message |= {"content": self._unsent or None, "tool_calls": self._calls}
        reason = self._finish_reason()
        return {"message": message, "logprobs": self._logprobs(), "finish_reason": reason}

    def _logprobs(self) -> dict[str, Any] | None:
        if self.reply.request.sampling.logprobs is None:
            return None

        def entry(token: int, value: float) -> dict[str, Any]:
            spelled = {"token": self._spelling(token), "logprob": max(value, _LEAST)}
            return spelled | {"bytes": list(self.tokenizer.token_bytes(token))}

        content = [
            entry(token, value) | {"top_logprobs": [entry(*each) for each in likeliest]}
            for token, (value, likeliest) in self._new_logprobs()
        ]
        return {"content": content}
