"""Rotary position embeddings (Su et al., 2021), and ways of stretching them to a longer text."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad import Tensor

from ..loading.registry import require_known
from .checks import require_positive

ORIGINAL = "original_max_position_embeddings"
# For each kind of scaling, the settings that it needs and those that it may have.
_KINDS = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "dynamic": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", ORIGINAL), ()),
    "yarn": (
        ("factor", ORIGINAL),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
    "longrope": (("short_factor", "long_factor", ORIGINAL), ("factor", "attention_factor")),
}
_GENERAL = {"rope_theta", "partial_rotary_factor"}
_KNOWN = {name for both in _KINDS.values() for names in both for name in names}
_KNOWN |= {"rope_type", "type", "finetuned", *_GENERAL}


def check_divisors(name: str, divisors: Any, size: int) -> None:
    if not isinstance(divisors, list) or len(divisors) != size // 2:
        raise ValueError(f"RoPE has {size // 2} frequencies, and {name} needs a divisor for each")
    for divisor in divisors:
        require_positive(f"each of {name}", divisor, whole=False)


def checked_scaling(given: Mapping[str, Any], size: int, context: int) -> dict[str, Any] | None:
    """The settings of `given` that count for its kind, or None if it does not scale."""
    unnamed = "unnamed" if given.keys() - _GENERAL else "default"
    kind = given.get("rope_type", given.get("type", unnamed))
    require_known("RoPE kind", kind, _KINDS)
    if unknown := given.keys() - _KNOWN:
        raise ValueError(f"the RoPE setting {min(unknown)!r} is not supported")
    given = {**given, ORIGINAL: given.get(ORIGINAL) or context}
    if kind == "yarn" and given.get("factor", 1) is None:
        require_positive(ORIGINAL, given[ORIGINAL], whole=False)
        given["factor"] = context / given[ORIGINAL]
    needed, optional = _KINDS[kind]
    settings = {name: given.get(name) for name in needed}
    settings |= {name: given[name] for name in optional if given.get(name) is not None}
    for name, value in settings.items():
        if name in ("short_factor", "long_factor"):
            check_divisors(name, value, size)
        elif not (value in (0, 1) and name.startswith(("truncate", "mscale", "beta"))):
            require_positive(f"the {name} of {kind} RoPE", value, whole=False)
    if kind == "llama3" and given["high_freq_factor"] <= given["low_freq_factor"]:
        raise ValueError("llama3 RoPE needs a high_freq_factor above its low_freq_factor")
    if kind == "dynamic" and size == 2:
        raise ValueError("dynamic RoPE needs more than one frequency")
    return {"rope_type": kind, **settings} if settings else None


@dataclass
class Rope:
    size: int  # of the part of a head that turns
    theta: float
    scaling: Mapping[str, Any]  # as `checked_scaling` gives it
    trained: int  # the config's max_position_embeddings
    divisors: list[float] | None = None

    @property
    def kind(self) -> str:
        return self.scaling.get("rope_type", "default")

    @property
    def context(self) -> int:
        """These two kinds reach past max_position_embeddings, which their users leave as it was."""
        if self.kind not in ("dynamic", "yarn"):
            return self.trained
        stretched = self.scaling["factor"] * self.scaling.get(ORIGINAL, self.trained)
        return max(self.trained, int(stretched))

    @property
    def varies(self) -> bool:
        """Whether the frequencies depend on the length of the text."""
        return self.kind in ("dynamic", "longrope")

    def switches_at(self, reach: int) -> bool:
        """Whether all frequencies jump at this length, so that cached keys no longer serve."""
        return self.kind == "longrope" and reach - 1 <= self.scaling[ORIGINAL] < reach

    @property
    def amplitude(self) -> float:
        """A factor on queries and keys, which keeps attention as sharp over a longer text."""
        scaling = self.scaling
        if self.kind not in ("yarn", "longrope") or "attention_factor" in scaling:
            return scaling.get("attention_factor", 1.0)
        growth = math.log(max(scaling.get("factor") or self.trained / scaling[ORIGINAL], 1))
        if self.kind == "longrope":
            return math.sqrt(1 + growth / math.log(max(scaling[ORIGINAL], 2)))
        if scaling.get("mscale") and scaling.get("mscale_all_dim"):
            return (10 + scaling["mscale"] * growth) / (10 + scaling["mscale_all_dim"] * growth)
        return 1 + growth / 10

    def frequencies(self, long: bool = False) -> np.ndarray:
        """Radians per position for each pair, rounded to float32 where training rounded them."""
        exponents = np.arange(0, self.size, 2, dtype=np.float32) / self.size
        frequencies = 1 / (self.theta ** exponents.astype(np.float64)).astype(np.float32)
        frequencies /= np.array(self.divisors or 1, np.float32)
        scaling = self.scaling
        if self.kind in ("default", "dynamic"):
            return frequencies
        if self.kind == "longrope":
            return frequencies / np.float32(scaling["long_factor" if long else "short_factor"])
        kept: Any = 0  # how much of a frequency escapes the scaling
        if self.kind == "llama3":
            turns = scaling[ORIGINAL] * frequencies / (2 * math.pi)
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            kept = np.clip((turns - low) / (high - low), 0, 1)
        elif self.kind == "yarn":
            first, last = self._yarn_pairs()
            kept = 1 - np.clip((np.arange(self.size // 2) - first) / (last - first or 1e-3), 0, 1)
        return (frequencies * (kept + (1 - kept) / scaling["factor"])).astype(np.float32)

    def _yarn_pairs(self) -> tuple[float, float]:
        """The pairs that turn beta_fast and beta_slow times in the original context."""
        scaling = self.scaling
        first, last = (
            self.size / 2 * math.log(scaling[ORIGINAL] / (2 * math.pi * turns), self.theta)
            for turns in (scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1)
        )
        if scaling.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        return max(first, 0), min(last, self.size - 1)

    def frequencies_at(self, reach: Tensor) -> Tensor:
        """Those for a text of `reach` tokens."""
        usual = Tensor(self.frequencies(), reach.device)
        if self.kind == "longrope":
            long = Tensor(self.frequencies(long=True), reach.device)
            return (reach > self.scaling[ORIGINAL]).where(long, usual)
        excess = (reach - self.trained).maximum(0).float() / self.trained
        powers = np.arange(0, self.size, 2, dtype=np.float32) / (2 - self.size)
        return usual * (1 + self.scaling["factor"] * excess) ** Tensor(powers, reach.device)
