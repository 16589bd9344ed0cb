"""`generate` and `stream`: a batch of prompts that start together and go in lockstep."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence, Set
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minigrad import Tensor
from minigrad.dtype import DType
from minigrad.helpers import round_up

from ..text_files import decode_json
from ..token_ids import host_ids
from .batch import Batch
from .cache import KVCache
from .decoder import Decoder, describe, geometry_for, layer_windows
from .engine import seed_for
from .request import NOT_FINITE, Request, new_token_count
from .sampling import Sampling, key_of
from .scheduler import Scheduler

if TYPE_CHECKING:
    from minigrad.distributed import Group

_UNCAPTURED_STEPS = 2  # a decoder's first; they may compile, so no token should wait for them
_SLIDING_PAGE = 64
# Kept beside the models, so that they go with them and are no part of a copy or a state dict.
_idle: weakref.WeakKeyDictionary[Generative, Decoder] = weakref.WeakKeyDictionary()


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

    def carried_files(self) -> dict[str, bytes]:
        """The files that came with the model, by name."""
        return {}

    @abstractmethod
    def cache_devices(self) -> list[str]:
        """Where each layer keeps its keys and values."""

    @abstractmethod
    def cache_windows(self) -> list[int | None]:
        """How many of the latest keys each layer sees; None is all of them."""

    @abstractmethod
    def cache_heads(self) -> tuple[int, int]:
        """How many heads of keys a layer has on this rank, and their size."""

    @abstractmethod
    def logits_dtype(self) -> DType: ...

    @abstractmethod
    def next_logits(self, ids: Tensor, caches: list[KVCache], batch: Batch) -> Tensor:
        """Adds `ids` to the caches, and gives the logits [outputs, vocabulary] that are wanted."""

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
        sampling: Sampling | None = None,
        **settings: Any,
    ) -> Any:
        """The prompts and their new tokens, or with `output_scores` a `GenerationOutput`.

        Shorter prompts are padded on the left, and rows that end early on the right.
        `teacher_outputs` [batch, prompt + new] dictates the new tokens as far as it reaches.
        `settings` are further fields of `Sampling`, and those that are given change `sampling`.
        """
        settings |= {"top_k": top_k, "top_p": top_p, "seed": seed}
        sampling = _sampling(self, sampling, temperature, settings)
        job = Job(self, input_ids, attention_mask, max_new_tokens, eos_token_id, teacher_outputs)
        steps = job.steps(sampling, graph, scores=output_scores)
        filled = [[job.filler if each is None else each for each in step] for step in steps]
        new = np.array(filled, np.int32).reshape(-1, len(job.prompts)).T
        sequences = Tensor(np.hstack([job.prompts, new]), self.device)
        if not output_scores:
            return sequences
        return GenerationOutput(sequences, [job.scores(step) for step in range(new.shape[1])])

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
        sampling: Sampling | None = None,
        **settings: Any,
    ) -> Iterator[list[int | None]]:
        """Each row's next token as soon as it is chosen; None once the row's end token has come."""
        settings |= {"top_k": top_k, "top_p": top_p, "seed": seed}
        sampling = _sampling(self, sampling, temperature, settings)
        job = Job(self, input_ids, attention_mask, max_new_tokens, eos_token_id, None)
        return job.steps(sampling, graph, streamed=True)

    def default_sampling(self) -> Sampling:
        """What the model's generation_config.json asks for. Without one, it is greedy."""
        name = "generation_config.json"
        settings = decode_json(self.carried_files().get(name, b"{}"), name)
        try:
            return Sampling.from_generation_config(settings)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    def release_cache(self) -> None:
        """Frees the caches and captured steps that are kept for the next call."""
        _idle.pop(self, None)


def _sampling(
    model: Generative, base: Sampling | None, temperature: float, settings: dict[str, Any]
) -> Sampling:
    if base is None or temperature != 0:  # which is the default
        base = dataclasses.replace(base or Sampling(), temperature=temperature)
    sampling = base.changed(temperature=base.temperature, **settings)
    if sampling.logprobs is not None:
        raise ValueError("logprobs come from an Engine; `generate` has output_scores")
    sampling.check_ids(model.config.vocab_size)
    return sampling


def _capacity(model: Generative, batch: int, positions: int) -> int:
    """Few sizes, so that kernels are reused, but close enough that little memory is wasted."""
    needed = round_up(positions, 256 if batch <= 2 else 64)
    latest = _idle[model].geometry if model in _idle else None
    if not latest or latest.seats != batch or batch > 2 or latest.capacity > 2 * needed:
        return needed
    if latest.capacity >= needed:
        return latest.capacity
    # A text that has outgrown its cache, as a chat does, will go on growing.
    context = round_up(model.config.context, 256)
    return max(needed, min(2 * latest.capacity, context))


@contextlib.contextmanager
def _borrowed(model: Generative, batch: int, positions: int) -> Iterator[Decoder]:
    """A decoder for one caller alone: the model's latest, if it still fits."""
    capacity = _capacity(model, batch, positions)
    # No row leaves or shares anything, so unless a window frees pages, each has a single one.
    page = _SLIDING_PAGE if any(layer_windows(model, capacity)) else capacity
    geometry = geometry_for(model, batch, capacity, page, batch * capacity, lockstep=True)
    decoder = _idle.pop(model, None)
    if not decoder or (decoder.geometry, decoder.made_for) != (geometry, describe(model)):
        del decoder  # before its successor allocates
        decoder = Decoder(model, geometry)
    with contextlib.suppress(GeneratorExit):  # a stream that is dropped leaves the decoder sound
        yield decoder
    _idle[model] = decoder


class Job:
    """One call's prompts, checked."""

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
        self.forced = self.prompts[:, :0]
        if teacher is not None:
            teacher = np.atleast_2d(host_ids("teacher_outputs", teacher, config.vocab_size))
            if teacher.shape[:-1] != (batch,) or teacher.shape[1] < length:
                raise ValueError(
                    f"teacher_outputs is {teacher.shape}; it must hold the prompts, which are "
                    f"{self.prompts.shape}, and then the new tokens"
                )
            self.forced = teacher[:, length:]
            count = teacher.shape[1] - length if count is None else count
        self.longest = length - int(self.padding.min())
        self.count = new_token_count(count, self.longest, config.context)
        self.requests: list[Request] = []

    def _request(self, row: int, sampling: Sampling, seed: int, scores: bool) -> Request:
        """It has no end tokens: a row that has ended goes on, as its scores are still wanted."""
        padding = int(self.padding[row])
        key = key_of(seed, row, self.model.config.vocab_size) + padding  # noise goes by the column
        request = Request(self.prompts[row, padding:].tolist(), self.count, sampling, key)
        request.forced = self.forced[row, : self.count].tolist()
        request.padding, request.scores = padding - int(self.padding.min()), [] if scores else None
        return request

    def steps(
        self, sampling: Sampling, graph: bool, streamed: bool = False, scores: bool = False
    ) -> Iterator[list[int | None]]:
        """Each row's next token, or None once its end token has come."""
        if not self.count:
            return
        seed, rows = seed_for(self.model, sampling), range(len(self.prompts))
        with _borrowed(self.model, len(rows), self.longest + self.count - 1) as decoder:
            scheduler, decoder.graph = Scheduler(self.model, decoder), graph
            self.requests = [scheduler.add(self._request(n, sampling, seed, scores)) for n in rows]
            running = [True] * len(rows)
            for done in range(self.count):
                # Reading costs the device a little, so it thins out: 1 step in 32 may be wasted.
                # The last step is left to run while the host takes in the others.
                steps = 1 + done // 32 if self.stops else max(self.count - done - 1, 1)
                steps = 1 if streamed or not done else steps
                tokens: list[int | None] = []
                for request, on in zip(self.requests, running, strict=True):
                    place = request.prompt_length + done
                    while len(request.tokens) <= place and not request.finish:
                        scheduler.step(steps, ahead=decoder.decoded >= _UNCAPTURED_STEPS)
                    if on and len(request.tokens) <= place:
                        raise FloatingPointError(NOT_FINITE)
                    tokens.append(request.tokens[place] if on else None)
                running = [each is not None and each not in self.stops for each in tokens]
                yield tokens
                if not any(running):
                    return

    def scores(self, step: int) -> Tensor:
        """The logits [batch, vocabulary] behind a new token. After an overflow, the last ones."""
        rows = [each.scores[: step + 1][-1] for each in self.requests if each.scores]
        if all(logits is rows[0][0] and row == n for n, (logits, row) in enumerate(rows)):
            return rows[0][0]
        return Tensor.stack(*(logits[row] for logits, row in rows)).realize()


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
