"""The work on which the fine-tuning benchmark and its peer must agree."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import llama_cases
import numpy as np
import workloads

from extra.models.llama import LlamaConfig
from minigrad import getenv
from minigrad.helpers import SettingError

RANK, RATE = 16, 1e-4


class Work(NamedTuple):
    size: str
    batch: int
    length: int
    adapters: bool = True  # on int4 weights, or for the peer on bfloat16 ones
    checkpointing: bool = False

    def config(self) -> LlamaConfig:
        size = getenv("MODEL", self.size).upper()
        if size not in llama_cases.SIZES:
            raise SettingError(f"MODEL={size}: the sizes are {', '.join(llama_cases.SIZES)}")
        whole = llama_cases.sized(size)
        return dataclasses.replace(whole, tie_word_embeddings=size in ("135M", "1B"))

    def ids(self, seed: int) -> list[np.ndarray]:
        shape: Any = workloads.count("BS", self.batch), workloads.count("SEQ_LEN", self.length)
        return [np.random.default_rng(seed).integers(0, self.config().vocab_size, shape, np.int32)]


WORKS = {
    "full": Work("1B", 2, 2048, adapters=False),
    "lora": Work("7B", 1, 2048),
    "checkpointed": Work("7B", 1, 2048, checkpointing=True),
    "long": Work("8B", 1, 16384, checkpointing=True),
}
COMPARED = ("full", "lora")
