"""Chooses the next token on the device."""

from __future__ import annotations

import math
import numbers
from typing import NamedTuple

import numpy as np

from minigrad import Tensor, dtypes
from minigrad.helpers import ceil_div
from minigrad.ir import random

_DIGIT_BITS = 4  # each round of the search for a threshold settles this many bits of it
_COLDEST = 1e-6  # below this temperature, sampling is greedy in all but name


def check_sampling(
    temperature: float, top_k: int | None, top_p: float | None, seed: int | None
) -> None:
    if not isinstance(temperature, numbers.Real) or not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be 0 or more, not {temperature!r}")
    if top_k is not None and (not isinstance(top_k, numbers.Integral) or top_k < 0):
        raise ValueError(f"top_k must be a whole number, 0 or more, not {top_k!r}")
    if top_p is not None and (not isinstance(top_p, numbers.Real) or not 0 < top_p <= 1):
        raise ValueError(f"top_p must be above 0 and at most 1, not {top_p!r}")
    if seed is not None and not isinstance(seed, numbers.Integral):
        raise ValueError(f"seed must be a whole number, not {seed!r}")


class Sampler(NamedTuple):
    """The settings are tensors, so that new values need no new kernels. None turns one off."""

    temperature: Tensor | None = None
    key: Tensor | None = None
    top_k: Tensor | None = None
    top_p: Tensor | None = None

    @staticmethod
    def create(
        device: str, temperature: float, top_k: int | None, top_p: float | None, seed: int | None
    ) -> Sampler:
        check_sampling(temperature, top_k, top_p, seed)
        if temperature < _COLDEST or top_k == 1:
            return Sampler()
        if seed is None:
            seed = Tensor.randint(1, high=dtypes.int32.max, device=device).item()
        return Sampler(
            Tensor(np.float32(min(float(temperature), 1e30)), device),
            Tensor(np.int64(random.mix(int(seed), 1) >> 2), device),
            Tensor(np.float32(min(top_k, 1 << 24)), device) if top_k else None,
            Tensor(np.float32(max(top_p, 1e-30)), device) if top_p and top_p < 1 else None,
        )

    def __call__(self, logits: Tensor, step: Tensor) -> Tensor:
        """An int32 token [batch, 1] for each row of `logits`. Each `step` draws afresh."""
        if self.temperature is None or self.key is None:
            return logits.argmax(-1, keepdim=True)
        scores = (logits.float() - logits.max(-1, keepdim=True).float()) / self.temperature
        if self.top_k is not None:
            kept = _largest(logits, Tensor.ones_like(scores), self.top_k)
            scores = kept.where(scores, -math.inf)
        if self.top_p is not None:
            weights = scores.exp().contiguous()
            kept = _largest(logits, weights, self.top_p * weights.sum(-1, keepdim=True))
            scores = kept.where(scores, -math.inf)
        # The largest of the scores plus Gumbel noise is a draw from their softmax.
        key = self.key + step.cast(dtypes.int64)
        uniform = Tensor._computed(random.uniform(key.node, scores.shape, dtypes.float32))
        return (scores - (-uniform.maximum(2.0**-25).log()).log()).argmax(-1, keepdim=True)


def _largest(logits: Tensor, weights: Tensor, goal: Tensor) -> Tensor:
    """Marks the fewest largest logits, with their ties, whose weights add up to `goal`.

    The threshold is found a digit at a time, which takes a few passes where a sort takes many.
    """
    bits = logits.float().bitcast(dtypes.uint32)
    ranks = (bits >> 31 == 0).where(bits | (1 << 31), ~bits)  # ordered as the floats are
    digits = Tensor.arange(1 << _DIGIT_BITS, dtype=dtypes.uint32, device=logits.device)
    trials = (digits << (32 - _DIGIT_BITS)).expand(logits.shape[0], -1)
    significant_bits = min(9 + dtypes.finfo(logits.dtype)[1], 32)
    for _ in range(ceil_div(significant_bits, _DIGIT_BITS)):
        trials = trials.contiguous()  # it carries the step too, so every round is the same kernels
        above = ranks.unsqueeze(1) >= trials.unsqueeze(2)
        totals = above.where(weights.unsqueeze(1), 0).sum(-1).contiguous()
        threshold = (totals >= goal).where(trials, trials[:, :1]).max(-1, keepdim=True)
        trials = threshold + digits * ((trials[:, 1:2] - trials[:, :1]) >> _DIGIT_BITS)
    return ranks >= threshold
