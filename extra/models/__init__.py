"""One file for each architecture, and the layers that they share."""

from ..loading.registry import register
from . import (  # noqa: F401 (each registers its architectures)
    bert,
    distilbert,
    gemma2,
    gemma3,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    roberta,
    smollm3,
)

__all__ = ["register"]
