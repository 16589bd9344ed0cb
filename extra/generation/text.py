"""Replies as text: stop strings, and many prompts in one call."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from .engine import Engine, seed_for
from .request import NOT_FINITE, Request
from .sampling import Sampling, key_of

if TYPE_CHECKING:
    from ..tokenizer import Tokenizer

_CONTEXT = 16  # tokens of a prompt that are enough to decode what follows


def stop_strings(stop: str | Iterable[str] | None) -> list[str]:
    stops = [stop] if isinstance(stop, str) else list(stop or ())
    if not all(isinstance(each, str) and each for each in stops):
        raise ValueError(f"stop must be texts that are not empty, not {stop!r:.60}")
    return stops


def unsettled(text: str, marks: Sequence[str]) -> int:
    """Where the end of `text` begins that more text could make into one of `marks`."""
    places = range(max(len(text) - max(map(len, marks), default=0), 0), len(text))
    return next((n for n in places if any(each.startswith(text[n:]) for each in marks)), len(text))


class Reply:
    """A request's text, which ends before the first stop string.

    It `continues` the prompt, or answers it. Another thread may be running the request.
    """

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        stop: str | Iterable[str] | None = None,
        continues: bool = False,
    ) -> None:
        self.request, self.stops = request, stop_strings(stop)
        self.text, self.count = "", 0  # so far, and the tokens behind that
        self.finish: str | None = None  # the request's, or "stop" at a stop string
        before = request.tokens[: request.prompt_length][-_CONTEXT:] if continues else ()
        self._stream, self._held = tokenizer.text_stream(before), ""

    @property
    def tokens(self) -> list[int]:
        return self.request.reply[: self.count]

    def read(self) -> str:
        """The text that is new. What may begin a stop string is held back until that is settled."""
        if self.finish:
            return ""
        request, finish = self.request, self.request.finish  # before the tokens, which come first
        for token in request.tokens[request.prompt_length + self.count :]:
            self.count += 1
            if token not in request.end_tokens and self._extend(self._stream.add(token)):
                break
        else:
            if finish and not self._extend(self._stream.finish()):
                self.finish = finish
        end = len(self._held) if self.finish else unsettled(self._held, self.stops)
        new, self._held = self._held[:end], self._held[end:]
        self.text += new
        return new

    def _extend(self, piece: str) -> bool:
        """Whether that completes a stop string."""
        start, self._held = len(self._held), self._held + piece
        found = [self._held.find(stop, max(start + 1 - len(stop), 0)) for stop in self.stops]
        if found := [place for place in found if place >= 0]:
            self._held, self.finish = self._held[: min(found)], "stop"
        return bool(found)


def end_tokens(engine: Engine, tokenizer: Tokenizer) -> list[int]:
    return engine.model.config.end_tokens + tokenizer.stop_ids


def run(engine: Engine, replies: Sequence[Reply]) -> Generator[tuple[Reply, str], None, None]:
    """Adds their requests, and gives each piece of text. Leaving early cancels the rest."""
    waiting = {engine.add(reply.request): reply for reply in replies}
    try:
        news = [request for request in waiting if request.finish]
        while waiting:
            for reply in filter(None, map(waiting.get, news)):
                piece = reply.read()
                if reply.finish:
                    engine.cancel(waiting.pop(reply.request).request)
                yield reply, piece
            news = engine.step() if waiting else []
    finally:
        for request in waiting:
            engine.cancel(request)


def prepare(
    engine: Engine,
    tokenizer: Tokenizer,
    prompts: Sequence[tuple[Sequence[int], bool]],
    max_new_tokens: int | None,
    sampling: Sampling,
    stops: Sequence[str],
) -> list[Reply]:
    """For each prompt's ids, and whether the reply continues them. None runs yet."""
    seed, ends, replies = seed_for(engine.model, sampling), end_tokens(engine, tokenizer), []
    for row, (ids, continues) in enumerate(prompts):
        key = key_of(seed, row, engine.model.config.vocab_size)
        try:
            request = engine.request(ids, max_new_tokens, sampling, ends, key)
        except ValueError as error:
            raise ValueError(f"prompt {row + 1}: " * (len(prompts) > 1) + str(error)) from None
        replies.append(Reply(request, tokenizer, stops, continues))
    return replies


def _encoded(tokenizer: Tokenizer, prompt: Any) -> tuple[Sequence[int], bool]:
    if isinstance(prompt, str):
        return tokenizer.encode(prompt), True
    if isinstance(prompt, list | tuple) and prompt and hasattr(prompt[0], "keys"):
        return tokenizer.encode_chat(prompt), False
    return prompt, True


def complete(
    engine: Engine,
    tokenizer: Tokenizer,
    prompts: Iterable[Any],
    max_new_tokens: int | None = None,
    sampling: Sampling | None = None,
    stop: str | Iterable[str] | None = None,
) -> list[Reply]:
    """A reply to each prompt: a text or ids to continue, or a list of messages to answer."""
    if isinstance(prompts, str):
        raise TypeError("complete: expected a list of prompts, not one text")
    settings = max_new_tokens, sampling or Sampling(), stop_strings(stop)
    replies = prepare(engine, tokenizer, [_encoded(tokenizer, x) for x in prompts], *settings)
    for reply, _ in run(engine, replies):
        if reply.finish == "overflow":
            raise FloatingPointError(NOT_FINITE)
    return replies
