"""The part of generation that runs on the device: a model's caches and its captured steps."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from minigrad import Tensor, TinyJit, Variable, dtypes
from minigrad.engine.modes import ModeBlock
from minigrad.helpers import next_power_of_two, round_up
from minigrad.walk import members as members_of

from .sampling import Sampler

if TYPE_CHECKING:
    from .generate import Generative

UNKNOWN = -1  # in the table of tokens, one that is still to be chosen, or could not be
_SHORTEST_BUCKET, _LONGEST_BUCKET, _TOKENS_AT_ONCE = 16, 2048, 4096


def capacity_for(batch: int, positions: int) -> int:
    """Few sizes, so that kernels are reused, but close enough that little memory is wasted."""
    return round_up(positions, 256 if batch <= 2 else 64)


def _clear(caches: list[Any]) -> None:
    Tensor.realize(*(tensor.assign(0) for cache in caches for tensor in cache))


def _step(
    model: Any,
    caches: list[Any],
    tokens: Tensor,
    padding: Tensor | None,
    sampler: Sampler,
    start: Variable,
    length: int,
    last: Variable | int,
    keep_scores: bool,
) -> Tensor | None:
    """Reads `length` tokens from `start`, and adds the one that follows the `last` real one."""
    logits = model.next_logits(tokens[:, start : start + length], caches, start, last, padding)
    logits, place = logits.contiguous(), start + last + 1
    chosen = sampler(logits, Tensor(place, logits.device, dtypes.int32))
    chosen = logits.max(-1, keepdim=True).isfinite().where(chosen, UNKNOWN)
    given = tokens[:, place : place + 1]  # by the rest of the prompt, or by a teacher
    tokens[:, place : place + 1] = (given == UNKNOWN).where(chosen.to(tokens.device), given)
    scores = [logits.float()] if keep_scores else []
    del logits, chosen, given  # a tensor that is still named would be stored
    tokens.realize(*scores, *(tensor for cache in caches for tensor in cache))
    return scores[0] if keep_scores else None


class Decoder:
    """Serves one batch size and capacity. Nothing in it keeps the model alive."""

    def __init__(self, model: Generative, batch: int, capacity: int, contents: list[Any]) -> None:
        self.batch, self.capacity, self.contents = batch, capacity, contents
        for reference in contents:
            if isinstance(reference, _Weight) and (weight := reference.tensor()) is not None:
                weight.realize()  # singly, so that making one never needs room for two
        caches = model.new_caches(batch, capacity)
        _clear(caches)
        self._plain_step = functools.partial(_step, weakref.proxy(model), caches)
        self._captured_step = TinyJit(self._plain_step)
        self.clear = TinyJit(functools.partial(_clear, caches))

    def chunks(self, length: int) -> Iterator[tuple[int, int, int]]:
        """The start, real length and bucketed length of each step that reads a prompt."""
        longest = _TOKENS_AT_ONCE // next_power_of_two(self.batch)
        longest = min(max(longest, _SHORTEST_BUCKET), _LONGEST_BUCKET)
        for start in range(0, length, longest):
            real = min(longest, length - start)
            bucket = min(max(next_power_of_two(real), _SHORTEST_BUCKET), round_up(real, 256))
            yield start, real, min(bucket, self.capacity - start)

    def step(
        self,
        tokens: Tensor,
        padding: Tensor | None,
        sampler: Sampler,
        chunk: tuple[int, int, int],
        keep_scores: bool,
        graph: bool,
    ) -> Tensor | None:
        """Fills the column of `tokens` [batch, capacity + 1] that follows `chunk`."""
        start, real, length = chunk
        position = Variable("start", 0, self.capacity - length).bind(start)
        last = Variable("last", 0, length - 1).bind(real - 1) if length > 1 else 0
        step = self._captured_step if graph else self._plain_step
        with ModeBlock(no_grad=True):
            return step(tokens, padding, sampler, position, length, last, keep_scores)


class _Weight:
    """Stands for a tensor without keeping it alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = weakref.ref(tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Weight) and self.tensor() is other.tensor()


def _is_ours(item: Any) -> bool:
    """Whether calling `item` runs only this package's code, which reads nothing but attributes."""
    homes = (type(item).__module__, getattr(type(item).__call__, "__module__", "extra."))
    return all(str(home).startswith(("extra.", "minigrad.")) for home in homes)


def _contents(model: Generative) -> list[Any]:
    """All that a captured step takes for granted. It changes if a layer is swapped or edited."""
    found: list[Any] = []
    stack: list[Any] = [model]
    seen = set()
    while stack:
        item = stack.pop()
        if isinstance(item, Tensor):
            found += [_Weight(item), item.dtype, item.device]
        elif isinstance(item, int | float | str | None):
            found.append(item)
        elif id(item) not in seen:
            seen.add(id(item))
            found.append((type(item), id(item)))
            if (item is model or callable(item)) and not _is_ours(item):
                found.append(object())  # it may read anything, so no two calls are alike
            stack.extend(member for _, member in members_of(item))
    return found


# Kept beside the models, so that they go with them and are no part of a copy or a state dict.
_idle: weakref.WeakKeyDictionary[Generative, Decoder] = weakref.WeakKeyDictionary()


def release(model: Generative) -> None:
    _idle.pop(model, None)


@contextlib.contextmanager
def borrow(model: Generative, batch: int, capacity: int) -> Iterator[Decoder]:
    """A decoder with empty caches, for one caller alone: the model's latest, if it still fits."""
    decoder, contents = _idle.pop(model, None), _contents(model)
    if decoder and (decoder.batch, decoder.capacity, decoder.contents) == (
        batch,
        capacity,
        contents,
    ):
        decoder.clear()  # an overflow in an earlier call may have left NaNs
    else:
        del decoder  # before its successor allocates
        decoder = Decoder(model, batch, capacity, contents)
    with contextlib.suppress(GeneratorExit):  # a stream that is dropped leaves the decoder sound
        yield decoder
    _idle[model] = decoder
