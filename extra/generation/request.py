"""One sequence on its way through the engine."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from minigrad import Tensor

from .sampling import Sampling

DEFAULT_NEW_TOKENS = 256
NOT_FINITE = "the model's logits are not finite: its weights are damaged, or overflow its dtype"


class LogProbability(NamedTuple):
    """Of a chosen token, by the model's own logits."""

    value: float
    likeliest: list[tuple[int, float]]


def new_token_count(wanted: Any, length: int, context: int) -> int:
    """How many tokens to make. The last is never read back, so it needs no position."""
    if length > context:
        raise ValueError(f"the prompt has {length} tokens; the model's context is {context}")
    room = int(context - length + 1)
    if wanted is None:
        return min(DEFAULT_NEW_TOKENS, room)
    if not hasattr(wanted, "__index__") or wanted < 0:
        raise ValueError(f"max_new_tokens must be a whole number, 0 or more, not {wanted!r}")
    if wanted > room:
        raise ValueError(
            f"the prompt's {length} tokens and {wanted} new ones exceed the model's context of "
            f"{context}; there is room for {room}"
        )
    return int(wanted)


class Request:
    """`finish` becomes "stop" at an end token, "length", "cancelled" or "overflow"."""

    def __init__(
        self,
        prompt: Sequence[int],
        count: int,
        sampling: Sampling,
        key: int,
        end_tokens: Collection[int] = (),
    ) -> None:
        self.tokens, self.prompt_length = array("i", prompt), len(prompt)
        self.limit, self.end_tokens = len(prompt) + count, frozenset(end_tokens)
        self.sampling, self.features, self.key = sampling, sampling.features, key
        self.finish: str | None = None if count else "length"
        self.logprobs: list[LogProbability] = []
        self.cached: int | None = None  # tokens of the prompt that did not have to be read

        # What only `model.generate` sets.
        self.forced: Sequence[int] = ()  # the first of the new tokens
        self.scores: list[tuple[Tensor, int]] | None = None  # each step's logits, and its row there
        self.padding = 0  # by which the longest row of its batch is longer

        # The engine's own.
        self.seat = -1
        self.read = 0  # positions whose keys are cached, once the queued steps have run
        self.pending = 0  # tokens that those steps choose
        self.read_afresh_at = len(prompt)  # the length at which RoPE's frequencies last jumped
        self.alone = False  # it has overflowed, and its second try shares nothing
        self.misses = self.drafts_from = 0  # useless drafts less useful ones; when the next is due

    @property
    def reply(self) -> list[int]:
        """The new tokens so far, with the end token if one has come."""
        return self.tokens[self.prompt_length :].tolist()

    @property
    def length(self) -> int:
        """On the device."""
        return len(self.tokens) + self.pending
