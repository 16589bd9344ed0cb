"""Layers, optimizers, and the saving and loading of their state. A model is a plain object."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from minigrad.nn import optim
from minigrad.nn.layers import (
    Conv1d,
    Conv2d,
    ConvTranspose1d,
    ConvTranspose2d,
    Embedding,
    Linear,
    LSTMCell,
)
from minigrad.nn.norms import (
    BatchNorm,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    LayerNorm2d,
    RMSNorm,
)

if TYPE_CHECKING:
    from minigrad.nn import datasets, state, training

__all__ = [
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "Embedding",
    "Linear",
    "LSTMCell",
    "BatchNorm",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "LayerNorm2d",
    "RMSNorm",
    "datasets",
    "optim",
    "state",
    "training",
]


def __getattr__(name: str) -> ModuleType:
    if name not in ("datasets", "state", "training"):  # the file readers are slow to import
        raise AttributeError(f"module 'minigrad.nn' has no attribute {name!r}")
    return importlib.import_module(f"minigrad.nn.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
