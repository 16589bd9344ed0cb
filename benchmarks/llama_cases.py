"""The models and cases on which the Llama benchmark and its peer must agree."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import workloads

from extra.loading.checkpoint import open_checkpoint
from extra.models.experts import MixtureConfig
from extra.models.llama import LlamaConfig
from minigrad import getenv
from minigrad.helpers import SettingError

_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size"),
)
SIZES = {
    "TINY": (64, 192, 2, 4, 2, 512),
    "135M": (576, 1536, 30, 9, 3, 49152),
    "1B": (2048, 8192, 16, 32, 8, 128256),
    "7B": (4096, 11008, 32, 32, 32, 32000),
    "8B": (4096, 14336, 32, 32, 8, 128256),
    "13B": (5120, 13824, 40, 40, 40, 32000),
    "QWEN3-8B": (4096, 12288, 36, 32, 8, 151936),
    "QWEN3-30B-A3B": (2048, 6144, 48, 32, 4, 151936),
}
# Where they are no Llama. The mixture's own sizes are its config's defaults.
_ARCHITECTURES = {
    "QWEN3-8B": {"model_type": "qwen3"},
    "QWEN3-30B-A3B": {"model_type": "qwen3_moe", "head_dim": 128, "norm_topk_prob": True},
}


class Case(NamedTuple):
    """`steps` tokens are decoded in each row, and `position` is the middle of them."""

    batch: int
    position: int
    steps: int

    @property
    def prompt(self) -> int:
        return max(self.position - self.steps // 2, 1)

    def __str__(self) -> str:
        return f"decode, batch {self.batch}, position {self.position}"


def model_name() -> str:
    return getenv("MODEL", "7B")


def config() -> LlamaConfig:
    if model_name().upper() not in SIZES:
        return open_checkpoint(model_name()).config
    return sized(model_name().upper())


def sized(size: str) -> LlamaConfig:
    sizes: dict[str, Any] = dict(zip(_FIELDS, SIZES[size], strict=True))
    sizes |= _ARCHITECTURES.get(size, {})
    whole = LlamaConfig(**sizes, max_position_embeddings=1 << 17)
    layers = workloads.count("LAYERS", whole.num_hidden_layers)
    return dataclasses.replace(whole, num_hidden_layers=layers)


def _numbers(name: str, default: str, least: int = 1) -> list[int]:
    words = getenv(name, default).split(",")
    if not all(word.strip().isdecimal() and int(word) >= least for word in words):
        raise SettingError(f"{name}={','.join(words)}: expected whole numbers of at least {least}")
    return [int(word) for word in words]


def _chosen() -> bool:
    return bool(getenv("BS", "") or getenv("SEQ_LEN", ""))


def cases() -> list[Case]:
    """BS and SEQ_LEN are lists that pair up; a single number goes with all of the other list."""
    batches = _numbers("BS", "1" if _chosen() else "1,16,1")
    positions = _numbers("SEQ_LEN", "125" if _chosen() else "125,125,2000")
    count = max(len(batches), len(positions))
    if {len(batches), len(positions)} - {1, count}:
        raise SettingError(f"BS has {len(batches)} numbers and SEQ_LEN has {len(positions)}")
    steps = workloads.count("TOKENS", 50)
    return [
        Case(batches[i % len(batches)], positions[i % len(positions)], steps) for i in range(count)
    ]


def prefill_lengths() -> list[int]:
    return [length for length in _numbers("PREFILL", "0" if _chosen() else "2048", 0) if length]


def peer_is_quantized(on_gpu: bool, dtype: str) -> bool:
    """PyTorch has a kernel for this one format, and none for experts. Otherwise the peer keeps its
    floats."""
    quantized = getenv("QUANT", "").lower() == "int4" and not isinstance(config(), MixtureConfig)
    if quantized and on_gpu and dtype != "bfloat16":
        raise SettingError(f"DEFAULT_FLOAT: on a GPU the int4 peer takes bfloat16, not {dtype}")
    return quantized


def repeats() -> int:
    return workloads.count("CNT", 3)
