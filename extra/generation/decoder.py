"""The part of generation that runs on the device: a model's caches and its captured steps."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from minigrad import Tensor, TinyJit, Variable, dtypes
from minigrad.engine.modes import ModeBlock
from minigrad.helpers import next_power_of_two, round_up
from minigrad.ir.symbol import Assumptions
from minigrad.nn.state import get_parameters

from .sampling import Sampler

Generative = Any  # a model with the methods of generate.py's class, which imports this file

UNKNOWN = -1  # in the table of tokens, one that is still to be chosen, or could not be
_TOKENS_AT_ONCE = 4096
# The most tokens of a row that one step reads. A GPU's kernels for few rows are not those for many,
# so there a short prompt does not take the longest step.
_GPU_STEPS, _CPU_STEPS = (32, 128, 512, 2048), (512,)


def capacity_for(model: Generative, batch: int, positions: int) -> int:
    """Few sizes, so that kernels are reused, but close enough that little memory is wasted."""
    needed = round_up(positions, 256 if batch <= 2 else 64)
    latest = _idle.get(model)
    if not latest or latest.batch != batch or batch > 2 or latest.capacity > 2 * needed:
        return needed
    if latest.capacity >= needed:
        return latest.capacity
    # A text that has outgrown its cache, as a chat does, will go on growing.
    context = round_up(model.config.context, 256)
    return max(needed, min(2 * latest.capacity, context))


def _clear(caches: list[Any]) -> None:
    Tensor.realize(*(tensor.assign(0) for cache in caches for tensor in cache))


def _step(
    caches: list[Any],
    model: Any,
    tokens: Tensor,
    padding: Tensor | None,
    sampler: Sampler,
    start: Variable,
    length: Variable | int,
    keep_scores: bool,
    reach: Variable | None,
) -> Tensor | None:
    """Reads `length` tokens from `start`, and adds the one that follows them."""
    ids = tokens[:, start : start + length]
    logits = model.next_logits(ids, caches, start, length - 1, padding, reach)
    logits, place = logits.contiguous(), start + length
    chosen = sampler(logits, Tensor(place, logits.device, dtypes.int32))
    chosen = logits.max(-1, keepdim=True).isfinite().where(chosen, UNKNOWN)
    given = tokens[:, place : place + 1]  # by the rest of the prompt, or by a teacher
    tokens[:, place : place + 1] = (given == UNKNOWN).where(chosen.to(tokens.device), given)
    return logits.float() if keep_scores else None


def _plain_step(caches: list[Any], model: Any, tokens: Tensor, *rest: Any) -> Tensor | None:
    """Runs the kernels that TinyJit would: with a run-time length, and all that is left pending."""
    with Assumptions(each for each in rest if isinstance(each, Variable)):
        scores = _step(caches, model, tokens, *rest)
        tokens.realize(*get_parameters([scores, caches]))
    return scores


def _describe(caches: list[Any]) -> list[Any]:
    return [(tensor.shape, tensor.dtype, tensor.device) for cache in caches for tensor in cache]


class Decoder:
    """Serves one batch size and capacity. Nothing in it keeps the model alive."""

    def __init__(self, batch: int, capacity: int, caches: list[Any]) -> None:
        self.batch, self.capacity, self.caches = batch, capacity, caches
        on_gpu = any(device.startswith("CUDA") for *_, device in _describe(caches))
        longest = min(max(_TOKENS_AT_ONCE // next_power_of_two(batch), 16), capacity)
        self._steps = [min(each, longest) for each in (_GPU_STEPS if on_gpu else _CPU_STEPS)]
        self._exact = (1, self._steps[-1]) if on_gpu else (1,)  # most steps have these lengths
        _clear(caches)
        self.captured_step = TinyJit(functools.partial(_step, caches))
        self.clear = TinyJit(functools.partial(_clear, caches))

    def chunks(self, length: int) -> list[tuple[int, int]]:
        """The start and length of each step that reads a prompt."""
        longest = self._steps[-1]
        return [(start, min(longest, length - start)) for start in range(0, length, longest)]

    def step(
        self,
        model: Generative,
        tokens: Tensor,
        padding: Tensor | None,
        sampler: Sampler,
        chunk: tuple[int, int],
        keep_scores: bool,
        graph: bool,
        reach: Variable | None = None,
    ) -> Tensor | None:
        """Fills the column of `tokens` [batch, capacity + 1] that follows `chunk`."""
        start, count = chunk
        position = Variable("start", 0, self.capacity - 1).bind(start)
        length: Variable | int = count
        if count not in self._exact:
            length = Variable("length", 2, min(n for n in self._steps if n >= count)).bind(count)
        step = self.captured_step if graph else functools.partial(_plain_step, self.caches)
        with ModeBlock(no_grad=True):
            return step(model, tokens, padding, sampler, position, length, keep_scores, reach)


# Kept beside the models, so that they go with them and are no part of a copy or a state dict.
_idle: weakref.WeakKeyDictionary[Generative, Decoder] = weakref.WeakKeyDictionary()


def release(model: Generative) -> None:
    _idle.pop(model, None)


@contextlib.contextmanager
def borrow(model: Generative, batch: int, capacity: int) -> Iterator[Decoder]:
    """A decoder with empty caches, for one caller alone: the model's latest, if it still fits."""
    decoder, caches = _idle.pop(model, None), model.new_caches(batch, capacity)  # still lazy
    if decoder and _describe(decoder.caches) == _describe(caches):
        decoder.clear()  # an overflow in an earlier call may have left NaNs
    else:
        del decoder  # before its successor allocates
        for weight in get_parameters(model):
            weight.realize()  # singly, so that making one never needs room for two
        decoder = Decoder(batch, capacity, caches)
    with contextlib.suppress(GeneratorExit):  # a stream that is dropped leaves the decoder sound
        yield decoder
    _idle[model] = decoder
