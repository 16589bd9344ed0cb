"""How a request's tokens are chosen: its settings, and the device's work on rows of logits."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from minigrad import Tensor, dtypes
from minigrad.helpers import ceil_div
from minigrad.ir import random
from minigrad.ir.ops import Op

MOST_BIASES, MOST_LOGPROBS = 300, 20
# A request's settings are words of 32 bits: floats, integers, then the biases' ids and values.
_TEMPERATURE, _NOISE, _TOP_K, _TOP_P, _MIN_P, _REPETITION, _FREQUENCY, _PRESENCE = range(8)
_KEY, _PROMPT, _BIASED, _BIASES = 8, 10, 12, 12 + MOST_BIASES
SETTINGS = _BIASES + MOST_BIASES
_DIGIT_BITS = 4  # each round of the search for a threshold settles this many bits of it
_COLDEST = 1e-6  # below this temperature, sampling is greedy in all but name
_GROUP = 128  # the likeliest tokens are sought among the likeliest groups of this many
# Settings of a generation_config.json that we do not have, with the values that turn them off.
_UNSUPPORTED = {
    **{"num_beams": 1, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "penalty_alpha": 0},
    **{"no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": 0, "guidance_scale": 1},
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")),
}
# The numbers that the commands and the server take under Sampling's own names.
USER_SETTINGS = (
    *("temperature", "top_k", "top_p", "min_p", "seed"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)


class Features(NamedTuple):
    """The parts of sampling that cost a pass over the logits. Each mix has its own kernels."""

    adjusts: bool = False
    top_k: bool = False
    top_p: bool = False


def _require(name: str, value: Any, kind: type, test: Callable[[Any], bool], words: str) -> None:
    if value is not None and not (isinstance(value, kind) and test(value)):
        raise ValueError(f"{name} must be {words}, not {value!r:.40}")


@dataclasses.dataclass(frozen=True)
class Sampling:
    """They apply in this order: the bias, the penalties, the temperature, top-k, top-p, min-p."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict)
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each chosen one

    def __post_init__(self) -> None:
        real, whole = numbers.Real, numbers.Integral
        for name, kind, test, words in (
            ("temperature", real, lambda x: 0 <= x < math.inf, "0 or more"),
            ("top_k", whole, lambda x: x >= 0, "a whole number, 0 or more"),
            ("top_p", real, lambda x: 0 < x <= 1, "above 0 and at most 1"),
            ("seed", whole, lambda x: True, "a whole number"),
            ("min_p", real, lambda x: 0 <= x <= 1, "from 0 to 1"),
            ("repetition_penalty", real, lambda x: 0.01 <= x <= 100, "from 0.01 to 100"),
            ("frequency_penalty", real, lambda x: -2 <= x <= 2, "from -2 to 2"),
            ("presence_penalty", real, lambda x: -2 <= x <= 2, "from -2 to 2"),
            ("logprobs", whole, lambda x: 0 <= x <= MOST_LOGPROBS, f"from 0 to {MOST_LOGPROBS}"),
        ):
            value = getattr(self, name)
            if value is None and getattr(Sampling, name) is not None:
                raise ValueError(f"{name} must be {words}, not None")
            _require(name, value, kind, test, words)
        if len(self.logit_bias) > MOST_BIASES:
            raise ValueError(f"logit_bias has {len(self.logit_bias)} ids; {MOST_BIASES} may")
        for token, bias in self.logit_bias.items():
            _require("an id in logit_bias", token, whole, lambda x: x >= 0, "0 or more")
            _require("a logit_bias", bias, real, lambda x: -100 <= x <= 100, "from -100 to 100")

    @classmethod
    def from_generation_config(cls, settings: Mapping[str, Any]) -> Sampling:
        """What transformers does with the contents of a generation_config.json."""
        for name, off in _UNSUPPORTED.items():
            if settings.get(name) not in (None, off, []):
                raise ValueError(f"{name} is not supported")
        names = ["repetition_penalty"]
        if settings.get("do_sample"):
            names += ["temperature", "top_k", "top_p", "min_p"]
            settings = {"temperature": 1.0, "top_k": 50, **settings}
        return cls(**{name: settings[name] for name in names if settings.get(name) is not None})

    def changed(self, **settings: Any) -> Sampling:
        """With those that are not None. A filter alone turns greedy into a temperature of 1."""
        given = {name: value for name, value in settings.items() if value is not None}
        if not self.temperature and given.keys() & {"top_k", "top_p", "min_p"}:
            given.setdefault("temperature", 1.0)
        return dataclasses.replace(self, **given)

    def check_ids(self, vocabulary: int) -> None:
        if (token := max(self.logit_bias, default=0)) >= vocabulary:
            raise ValueError(f"logit_bias holds {token}, not an id in [0, {vocabulary})")

    @property
    def is_random(self) -> bool:
        return self.temperature >= _COLDEST and self.top_k != 1

    @property
    def features(self) -> Features | None:
        """None if the largest logit wins."""
        penalties = self.repetition_penalty - 1, self.frequency_penalty, self.presence_penalty
        adjusts = bool(any(penalties) or self.logit_bias)
        if not self.is_random:
            return Features(adjusts) if adjusts else None
        return Features(adjusts, bool(self.top_k), (self.top_p or 1) < 1)

    def words(self, key: int, prompt_length: int) -> np.ndarray:
        """The settings as the device reads them. Those that are off change nothing there."""
        words = np.zeros(SETTINGS, np.int32)
        floats, biases = words.view(np.float32), len(self.logit_bias)
        floats[_TEMPERATURE] = min(self.temperature, 1e30) if self.is_random else 1
        floats[_NOISE], floats[_TOP_K] = self.is_random, min(self.top_k or 1 << 24, 1 << 24)
        floats[_TOP_P] = max(self.top_p, 1e-30) if self.top_p and self.top_p < 1 else 2
        floats[_MIN_P] = math.log(self.min_p) if self.min_p else -math.inf
        floats[_REPETITION], floats[_FREQUENCY] = self.repetition_penalty, self.frequency_penalty
        floats[_PRESENCE], words[_PROMPT] = self.presence_penalty, prompt_length
        words.view(np.uint32)[_KEY : _KEY + 2] = key & 0xFFFFFFFF, key >> 32 & 0xFFFFFFFF
        words[_BIASED : _BIASED + biases] = list(self.logit_bias)
        words[_BIASED + biases : _BIASES] = -1
        floats[_BIASES : _BIASES + biases] = list(self.logit_bias.values())
        return words


def key_of(seed: int, row: int, vocabulary: int) -> int:
    """The key of the random numbers of one of the sequences that share a seed."""
    return random.advanced(random.mix(int(seed), 1) >> 2, row * vocabulary)


def choose(logits: Tensor, seats: Tensor, place: Tensor, features: Features) -> Tensor:
    """An int32 token [rows, 1] for each row of `logits`, to stand at `place` [rows, 1].

    `seats` has each row's settings and then its tokens. The noise depends only on the key and the
    place, so batching, preemption and speculation do not change a draw.
    """

    def setting(word: int) -> Tensor:
        return seats[:, word : word + 1].bitcast(dtypes.float32)

    if features.adjusts:
        logits = _adjusted(logits.float(), seats, place, setting).contiguous()
    scores = (logits.float() - logits.max(-1, keepdim=True).float()) / setting(_TEMPERATURE)
    if features.top_k:
        kept = _largest(logits, Tensor.ones_like(scores), setting(_TOP_K))
        scores = kept.where(scores, -math.inf)
    if features.top_p:
        weights = scores.exp().contiguous()
        kept = _largest(logits, weights, setting(_TOP_P) * weights.sum(-1, keepdim=True))
        scores = kept.where(scores, -math.inf)
    scores = (scores < setting(_MIN_P)).where(-math.inf, scores)
    # The largest of the scores plus Gumbel noise is a draw from their softmax.
    low, high = (setting(_KEY + n).bitcast(dtypes.uint32).cast(dtypes.uint64) for n in (0, 1))
    key = (high << 32 | low) + place.cast(dtypes.uint64)
    uniform = Tensor._computed(random.uniform(key.node, (1, logits.shape[1]), dtypes.float32))
    noise = -(-uniform.maximum(2.0**-25).log()).log() * setting(_NOISE)
    return (scores + noise).argmax(-1, keepdim=True)


def _adjusted(
    logits: Tensor, seats: Tensor, place: Tensor, setting: Callable[[int], Tensor]
) -> Tensor:
    """The repetition penalty is for every token so far, and the other two for the reply's."""
    rows = Tensor.arange(logits.shape[0], dtype=dtypes.int32, device=logits.device).unsqueeze(1)

    def added(base: Tensor, ids: Tensor, values: Tensor) -> Tensor:
        return Tensor._computed(base.node.scatter([rows.node, ids.node], values.node, Op.ADD))

    biases = seats[:, _BIASES:SETTINGS].bitcast(dtypes.float32)
    logits, tokens = added(logits, seats[:, _BIASED:_BIASES], biases), seats[:, SETTINGS:]
    places = Tensor.arange(tokens.shape[1], dtype=dtypes.int32, device=logits.device)
    # The prompt's tokens add up to less than 1, so one table counts both kinds.
    weights = (places < seats[:, _PROMPT : _PROMPT + 1]).where(0.5 / tokens.shape[1], 1.0).float()
    counts = added(Tensor.zeros_like(logits), (places < place).where(tokens, -1), weights)
    factor = (counts > 0).where(setting(_REPETITION), 1.0)
    logits = (logits > 0).where(logits / factor, logits * factor)
    return logits - counts.floor() * setting(_FREQUENCY) - (counts >= 1) * setting(_PRESENCE)


def log_probabilities(logits: Tensor, chosen: Tensor) -> Tensor:
    """For each row in float32: that of `chosen` [rows, 1], the largest ones, and their ids."""
    (rows, words), scores = logits.shape, logits.float().log_softmax(-1).contiguous()
    count = max(ceil_div(words, _GROUP), MOST_LOGPROBS)
    padded = scores.pad((None, (0, count * _GROUP - words)), value=-math.inf)
    groups = padded.reshape(rows, count, _GROUP).max(2).topk(MOST_LOGPROBS)[1]
    offsets = Tensor.arange(_GROUP, dtype=dtypes.int32, device=logits.device)
    ids = (groups.unsqueeze(2) * _GROUP + offsets).reshape(rows, MOST_LOGPROBS * _GROUP)
    largest, places = padded.gather(1, ids).topk(MOST_LOGPROBS)
    return scores.gather(1, chosen).cat(largest, ids.gather(1, places).float(), dim=1)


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
