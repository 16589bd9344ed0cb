"""How well a language model predicts a text."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad import Tensor, TinyJit
from minigrad.engine.modes import ModeBlock


def split_windows(
    ids: Sequence[int], seq_len: int, count: int | None = None, skip: int = 0
) -> np.ndarray:
    """`count` windows (or all) of `seq_len` tokens, without overlap, after the first `skip`."""
    if seq_len < 2:
        raise ValueError(f"a window needs at least 2 tokens, not {seq_len}")
    if count is not None and count < 1:
        raise ValueError(f"at least 1 window is needed, not {count}")
    if skip < 0:
        raise ValueError(f"cannot skip {skip} windows")
    available, needed = len(ids) // seq_len, skip + (count or 1)
    if needed > available:
        raise ValueError(
            f"the text is too short: its {len(ids)} tokens make {available} windows of {seq_len}, "
            f"and {needed} are needed"
        )
    end = available if count is None else needed
    return np.array(ids[skip * seq_len : end * seq_len], np.int32).reshape(-1, seq_len)


def _checked(window: Any) -> np.ndarray:
    if (ids := np.asarray(window)).ndim != 1 or len(ids) < 2:
        raise ValueError(f"a window is a row of at least 2 tokens, but one has shape {ids.shape}")
    return ids


def _measured(
    measure: Callable[[Tensor], Tensor], windows: Iterable[Any], device: str, progress: bool
) -> list[Any]:
    from tqdm import tqdm

    step = TinyJit(measure)
    with ModeBlock(no_grad=True):
        rows = tqdm(windows, unit="window", leave=False, disable=None if progress else True)
        return [step(Tensor(_checked(window)[None], device)).tolist() for window in rows]


def window_losses(
    model: Callable[[Tensor], Tensor], windows: Iterable[Any], device: str, progress: bool = False
) -> list[float]:
    """Each window's mean cross-entropy, in nats, over all of its tokens but the first.

    Windows may differ in length, as whole documents do.
    """

    def loss(ids: Tensor) -> Tensor:
        logits = model(ids)[:, :-1].float()
        return logits.sparse_categorical_crossentropy(ids[:, 1:].to(logits.device))

    return _measured(loss, windows, device, progress)


class Comparison(NamedTuple):
    """For each window, means over its predictions."""

    losses: list[float]
    reference_losses: list[float]
    divergences: list[float]  # KL(reference || model), in nats
    agreements: list[float]  # the share in which the two find the same token likeliest


def compare(
    model: Callable[[Tensor], Tensor],
    reference: Callable[[Tensor], Tensor],
    windows: Iterable[Any],
    device: str,
    progress: bool = False,
) -> Comparison:
    """How far a model's predictions are from those of another with the same vocabulary."""

    def figures(ids: Tensor) -> Tensor:
        ours, theirs = (each(ids)[0, :-1].to(device).float() for each in (model, reference))
        if ours.shape != theirs.shape:
            raise ValueError(
                f"the model predicts {ours.shape[1]} tokens, and the reference {theirs.shape[1]}"
            )
        losses = (each.sparse_categorical_crossentropy(ids[0, 1:]) for each in (ours, theirs))
        wanted = theirs.log_softmax(1)
        divergence = (wanted.exp() * (wanted - ours.log_softmax(1))).sum(1).mean()
        agreement = (ours.argmax(1) == theirs.argmax(1)).float().mean()
        return Tensor.stack(*losses, divergence, agreement)

    return Comparison(
        *np.reshape(_measured(figures, windows, device, progress), (-1, 4)).T.tolist()
    )


def perplexity(losses: Sequence[float]) -> float:
    mean = math.fsum(losses) / len(losses)
    if not math.isfinite(mean):
        raise FloatingPointError(
            f"the loss is {mean}: the model's weights are damaged, or overflow its dtype"
        )
    return math.exp(mean) if mean < 700 else math.inf


def word_perplexity(
    losses: Sequence[float], windows: np.ndarray, decode: Callable[[list[int]], str]
) -> float:
    """The same loss shared among the words predicted, so that tokenizers can be compared."""
    words = sum(len(decode(window[1:].tolist()).split()) for window in windows)
    return perplexity([math.fsum(losses) * (windows.shape[1] - 1) / max(words, 1)])
