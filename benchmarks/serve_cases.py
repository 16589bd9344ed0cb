"""The requests on which the serving benchmark and its peer must agree."""

from __future__ import annotations

import os

import numpy as np
import workloads

from minigrad import getenv
from minigrad.helpers import SettingError

os.environ.setdefault("MODEL", "8B")
Requests = list[tuple[list[int], int]]  # each prompt, and the length of its reply


def _scaled(lengths: np.ndarray) -> list[int]:
    if not 0 < (scale := getenv("SCALE", 1.0)) <= 16:
        raise SettingError(f"SCALE={scale}: must be above 0 and at most 16")
    return np.maximum(lengths * scale, 2).astype(int).tolist()


def requests(work: str, vocabulary: int, seed: int = 0) -> Requests:
    """The `seed` changes the tokens, so that none are cached, and not the lengths."""
    if work == "long":
        lengths = np.tile([[32], [2048]], workloads.count("REQUESTS", 128))
    else:
        lengths = np.random.default_rng(0).integers(
            100, 1025, (2, workloads.count("REQUESTS", 256))
        )
    random, (prompts, replies) = np.random.default_rng([seed, len(work)]), map(_scaled, lengths)
    pairs = zip(prompts, replies, strict=True)
    return [(random.integers(3, vocabulary, asked).tolist(), made) for asked, made in pairs]
