"""Calibration text that a model writes itself."""

from __future__ import annotations

import numpy as np

from minigrad.helpers import ceil_div

from .models.llama import LlamaForCausalLM

_LENGTH, _ROWS = 128, 64  # of one passage, and how many are written at once


def written_windows(model: LlamaForCausalLM, count: int, seq_len: int) -> np.ndarray:
    """`count` windows of passages, each sampled from a random first token.

    They range over all that the model knows, so quantizing does not fit only one kind of text.
    """
    config, length = model.config, min(seq_len, _LENGTH)
    passages = ceil_div(count * seq_len, length)
    rows = min(passages, _ROWS)
    starts = np.random.default_rng(0).integers(
        0, config.vocab_size, (ceil_div(passages, rows), rows, 1)
    )
    written = [
        model.generate(first, length - 1, 1.0, seed=seed, eos_token_id=[]).numpy()
        for seed, first in enumerate(starts)
    ]
    model.release_cache()
    windows = np.ravel(written)[: count * seq_len].reshape(count, seq_len)
    if config.bos_token_id is not None:  # as most real inputs start
        windows[::2, 0] = config.bos_token_id
    return windows
