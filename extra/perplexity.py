"""How well a language model predicts a text."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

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


def window_losses(
    model: Callable[[Tensor], Tensor], windows: Iterable[Any], device: str, progress: bool = False
) -> list[float]:
    """Each window's mean cross-entropy, in nats, over all of its tokens but the first.

    Windows may differ in length, as whole documents do.
    """
    from tqdm import tqdm

    @TinyJit
    def loss(ids: Tensor) -> Tensor:
        logits = model(ids)[:, :-1].float()
        return logits.sparse_categorical_crossentropy(ids[:, 1:].to(logits.device))

    with ModeBlock(no_grad=True):
        rows = tqdm(windows, unit="window", leave=False, disable=None if progress else True)
        return [loss(Tensor(_checked(window)[None], device)).item() for window in rows]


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
