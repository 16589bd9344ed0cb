"""Generation as the host sees it: prompts in, tokens out, and when to stop."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence, Set
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minigrad import Tensor, Variable

from ..token_ids import host_ids
from . import decoder
from .decoder import UNKNOWN
from .sampling import Sampler

if TYPE_CHECKING:
    from minigrad.distributed import Group


DEFAULT_NEW_TOKENS = 256
_UNCAPTURED_STEPS = 2  # after the prompt's; they may compile, so no token should wait for them


class GenerationOutput(NamedTuple):
    sequences: Tensor  # int32 [batch, prompt + new]
    scores: list[Tensor]  # for each new token, the float32 logits [batch, vocabulary] behind it


class Generative(ABC):
    """Gives `generate` and `stream` to a model that can decode from a cache."""

    config: Any  # a decoder's

    @property
    @abstractmethod
    def device(self) -> str: ...

    @property
    def group(self) -> Group | None:
        """The ranks that share the model."""
        return None

    def _sampler(self, *settings: Any) -> Sampler:
        sampler = Sampler.create(self.device, *settings)
        if self.group and sampler.key is not None:  # every rank must draw the same token
            return sampler._replace(key=self.group.broadcast(sampler.key).realize())
        return sampler

    @abstractmethod
    def new_caches(self, batch: int, capacity: int) -> list[Any]:
        """For each layer, a tuple of zeroed tensors with room for `capacity` positions."""

    @abstractmethod
    def next_logits(
        self,
        ids: Tensor,
        caches: list[Any],
        start: Any,
        last: Any,
        padding: Tensor | None = None,
        reach: Any = None,
    ) -> Tensor:
        """Adds `ids` to the caches at `start`, and gives the logits that follow `ids[:, last]`.

        `reach` is the length of the whole text so far, for a model whose RoPE depends on that.
        """

    def generate(
        self,
        input_ids: Any,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        eos_token_id: int | Sequence[int] | None = None,
        attention_mask: Any = None,
        output_scores: bool = False,
        teacher_outputs: Any = None,
        graph: bool = True,
    ) -> Any:
        """The prompts and their new tokens, or with `output_scores` a `GenerationOutput`.

        Shorter prompts are padded on the left, and rows that end early on the right.
        `teacher_outputs` [batch, prompt + new] dictates the new tokens as far as it reaches.
        """
        sampler = self._sampler(temperature, top_k, top_p, seed)
        job = Job(self, input_ids, attention_mask, max_new_tokens, eos_token_id, teacher_outputs)
        scores, next_look = [], 1
        for score in job.steps(sampler, output_scores, graph):
            scores.append(score)
            # A look leaves the device idle, so they thin out: at most 1 step in 32 is wasted.
            if job.stops and len(scores) == next_look:
                next_look += 1 + next_look // 32
                if job.read()[1][:, -1].all():
                    break
        new, ended = job.read()
        count = min(new.shape[1], 1 + int((~ended.all(0)).sum()))
        new[:, 1:][ended[:, :-1]] = job.filler
        sequences = Tensor(np.concatenate([job.prompts, new[:, :count]], axis=1), self.device)
        kept = [score for score in scores[:count] if score is not None]
        return GenerationOutput(sequences, kept) if output_scores else sequences

    def stream(
        self,
        input_ids: Any,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        eos_token_id: int | Sequence[int] | None = None,
        attention_mask: Any = None,
        graph: bool = True,
    ) -> Iterator[list[int | None]]:
        """Each row's next token as soon as it is chosen; None once the row's end token has come."""
        sampler = self._sampler(temperature, top_k, top_p, seed)
        job = Job(self, input_ids, attention_mask, max_new_tokens, eos_token_id, None)
        return job.stream(sampler, graph)

    def release_cache(self) -> None:
        """Frees the caches and captured steps that are kept for the next call."""
        decoder.release(self)


class Job:
    """One call's prompts, checked, and its table of tokens on the device."""

    def __init__(
        self, model: Generative, ids: Any, mask: Any, count: Any, stops: Any, teacher: Any
    ) -> None:
        self.model, config = model, model.config
        if stops is None:
            stops = config.end_tokens if teacher is None else []
        stops = sorted(stops) if isinstance(stops, Set) else stops
        self.stops = host_ids("eos_token_id", stops, 2**31).reshape(-1).tolist()
        fillers = (config.pad_token_id, *self.stops, 0)
        self.filler = next(t for t in fillers if isinstance(t, int) and 0 <= t < config.vocab_size)
        self.prompts, self.padding = _prompts(ids, mask, config.vocab_size, self.filler)
        batch, length = self.prompts.shape
        known = self.prompts
        if teacher is not None:
            teacher = np.atleast_2d(host_ids("teacher_outputs", teacher, config.vocab_size))
            if teacher.shape[:-1] != (batch,) or teacher.shape[1] < length:
                raise ValueError(
                    f"teacher_outputs is {teacher.shape}; it must hold the prompts, which are "
                    f"{self.prompts.shape}, and then the new tokens"
                )
            known = np.concatenate([known, teacher[:, length:]], axis=1)
            count = teacher.shape[1] - length if count is None else count
        self.count = _count(count, length - self.padding.min(), config.context)
        self.capacity = decoder.capacity_for(model, batch, length + max(self.count - 1, 0))
        table = np.full((batch, self.capacity + 1), UNKNOWN, np.int32)
        table[:, : min(known.shape[1], length + self.count)] = known[:, : length + self.count]
        self.tokens, self.done = Tensor(table, model.device), 0

    def steps(self, sampler: Sampler, scores: bool, graph: bool) -> Iterator[Tensor | None]:
        """Queues the work for one more token each time, without waiting for it."""
        if not self.count:
            return
        batch, length = self.prompts.shape
        padding = Tensor(self.padding, self.model.device) if self.padding.any() else None
        varying = [rope for rope in self.model.config.ropes().values() if rope.varies]
        with decoder.borrow(self.model, batch, self.capacity) as device:
            while self.done < self.count:
                known = length + self.done
                longest = known - int(self.padding.min())
                reach = Variable("reach", 1, self.capacity).bind(longest) if varying else None
                afresh = not self.done or any(rope.switches_at(longest) for rope in varying)
                for chunk in device.chunks(known) if afresh else [(known - 1, 1)]:
                    logits = device.step(
                        self.model, self.tokens, padding, sampler, chunk, scores, graph, reach
                    )
                self.done += 1
                yield logits

    def read(self, queue_more: Callable[[], object] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The new tokens so far, and for each whether its row has ended with or before it."""
        length, done = self.prompts.shape[1], self.done
        new = self.tokens._read(queue_more)[:, length : length + done]
        ended = np.logical_or.accumulate(np.isin(new, self.stops), axis=1)
        if (new[~ended] == UNKNOWN).any():
            raise FloatingPointError(
                "the model's logits are not finite: its weights are damaged, or overflow its dtype"
            )
        return new, ended

    def stream(self, sampler: Sampler, graph: bool) -> Iterator[list[int | None]]:
        steps, running = self.steps(sampler, False, graph), [True] * len(self.prompts)
        for number in range(self.count):
            if self.done == number:
                next(steps)
            # A GPU starts on the next tokens before it is known that they are wanted.
            ahead = number >= _UNCAPTURED_STEPS
            new, ended = self.read((lambda: next(steps, None)) if ahead else None)
            tokens = [int(t) if on else None for t, on in zip(new[:, -1], running, strict=True)]
            running = (~ended[:, -1]).tolist()
            yield tokens
            if not any(running):
                return


def _prompts(ids: Any, mask: Any, vocab_size: int, filler: int) -> tuple[np.ndarray, np.ndarray]:
    """The prompts as one array, and the length of each row's padding."""
    if isinstance(ids, list | tuple) and ids and all(hasattr(row, "__len__") for row in ids):
        rows = [host_ids("input_ids", row, vocab_size) for row in ids]
    else:
        rows = list(np.atleast_2d(host_ids("input_ids", ids, vocab_size)))
    if any(row.ndim != 1 for row in rows):
        raise ValueError("input_ids must be one prompt or a batch of them, [batch, length]")
    length = max(map(len, rows), default=0)
    padding = np.array([length - len(row) for row in rows], np.int32)
    prompts = np.full((len(rows), length), filler, np.int32)
    for prompt, row, start in zip(prompts, rows, padding, strict=True):
        prompt[start:] = row
    if mask is not None:
        mask = np.atleast_2d(host_ids("attention_mask", mask, 2))
        if mask.shape != prompts.shape or padding.any():
            raise ValueError(f"attention_mask is {mask.shape}, which is not the shape of input_ids")
        if (np.diff(mask) < 0).any():
            raise ValueError("attention_mask has a 0 after a 1; pad prompts on the left")
        padding = (1 - mask).sum(1, dtype=np.int32)
    if not rows or padding.max() == length:
        raise ValueError("the prompt is empty" if len(rows) < 2 else "one of the prompts is empty")
    return prompts, padding


def _count(wanted: Any, length: int, context: int) -> int:
    """How many tokens to make. The last is never read back, so it needs no position."""
    if length > context:
        raise ValueError(f"the prompt has {length} tokens; the model's context is {context}")
    room = int(context - length + 1)
    if wanted is None:
        return min(DEFAULT_NEW_TOKENS, room)
    if not isinstance(wanted, int | np.integer) or wanted < 0:
        raise ValueError(f"max_new_tokens must be a whole number, 0 or more, not {wanted!r}")
    if wanted > room:
        raise ValueError(
            f"the prompt's {length} tokens and {wanted} new ones exceed the model's context of "
            f"{context}; there is room for {room}"
        )
    return int(wanted)
