"""Guesses at the next few tokens, which one step of the model then checks.

The check samples each position as plain decoding would, with the same noise, and keeps the guesses
for as long as they equal its own choices. So a draft changes the time and never the reply.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from minigrad import Tensor

from .cache import counting, look_up
from .request import Request

_NGRAMS = (8, 3)  # tokens that must match, the more trustworthy first
_LONGEST_WAIT, _MOST_CREDIT = 256, 6  # in tokens, and in misses


class PromptDrafter:
    """What followed the latest tokens when they last came up in the same text."""

    runs_ahead = True  # the device can go on drafting by itself, with `continuation`

    def is_hopeful(self, request: Request) -> bool:
        """Whether a draft is worth a step. A long match is, however many drafts have missed."""
        return bool(self._look_up(request, 1, _NGRAMS if is_due(request) else _NGRAMS[:1]))

    def draft(self, requests: Sequence[Request], counts: Sequence[int]) -> list[list[int]]:
        return list(map(self._look_up, requests, counts))

    def _look_up(self, request: Request, count: int, ngrams: Sequence[int] = _NGRAMS) -> list[int]:
        text, size = request.tokens.tobytes(), request.tokens.itemsize
        for length in ngrams:
            end, wanted = len(text) - size, text[-length * size :]
            while (found := text.rfind(wanted, 0, end)) > 0 and found % size:
                end = found + len(wanted) - 1
            if found >= 0:
                following = request.tokens[found // size + length :][:count].tolist()
                return (following * count)[:count]  # a loop that reaches the end goes round again
        return []


def continuation(
    tokens: Tensor, last: Tensor, position: Tensor, capacity: int, count: int
) -> Tensor:
    """The draft from the longest match, for a text whose token at `position` is `tokens[last]`."""
    back = counting(_NGRAMS[0], tokens)
    further = counting(capacity, tokens, 1) + 1 + back
    same = (look_up(tokens, last - further) == look_up(tokens, last - back)) & (further <= position)
    distance = same.where(_NGRAMS[0], back).min(1).argmax() + 1
    return look_up(tokens, last - distance + 1 + counting(count, tokens) % distance)


class ModelDrafter:
    """The replies of a smaller model. Its engine's cached prefixes spare it all but new tokens."""

    runs_ahead = False

    def __init__(self, engine: Any) -> None:
        self.engine = engine

    def is_hopeful(self, request: Request) -> bool:
        return is_due(request)

    def draft(self, requests: Sequence[Request], counts: Sequence[int]) -> list[list[int]]:
        engine, guesses = self.engine, []
        for request, count in zip(requests, counts, strict=True):
            count = max(min(count, engine.context + 1 - len(request.tokens)), 0)
            sampling = dataclasses.replace(request.sampling, logprobs=None)
            guess = Request(request.tokens, count, sampling, request.key, request.end_tokens)
            guess.prompt_length = request.prompt_length  # penalties tell it from the reply
            guesses.append(engine.add(guess))
        while engine.busy:
            engine.step()
        pairs = zip(guesses, requests, strict=True)
        return [guess.tokens[len(request.tokens) :].tolist() for guess, request in pairs]


def judge(request: Request, accepted: int) -> None:
    """Drafts that keep missing come ever more rarely, so that they cost next to nothing."""
    request.misses = max(request.misses + 1 - 2 * accepted, -_MOST_CREDIT)
    wait = min(4**request.misses, _LONGEST_WAIT) if request.misses > 1 and not accepted else 0
    request.drafts_from = len(request.tokens) + wait


def is_due(request: Request) -> bool:
    return request.drafts_from <= request.length
