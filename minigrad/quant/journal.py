"""Keeps the finished steps of a long run, so that one that was killed can go on."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from minigrad.dtype import from_numpy
from minigrad.formats.safetensors_file import read_safetensors, safe_save
from minigrad.quant.layers import Layer, working_copy
from minigrad.quant.recorder import Call, leaves_of
from minigrad.tensor import Tensor

_VERSION = 2
_ROWS = 8  # of each weight, which are enough to tell two models apart


class Journal:
    """A step's file is named by a hash of all that it depends on. With no folder, none is kept."""

    def __init__(self, folder: Path | None, key: str) -> None:
        self.folder, self.key = folder, key

    @staticmethod
    def of(
        folder: str | os.PathLike[str] | None, layers: Mapping[str, Layer], calls: list[Call]
    ) -> Journal:
        if folder is None:
            return Journal(None, "")
        weights = (working_copy(layer.weight) for layer in layers.values())
        digest = hashlib.sha256(repr((_VERSION, list(layers))).encode())
        for weight in weights:
            digest.update(weight._read()[:: max(len(weight) // _ROWS, 1)].tobytes())
        for leaf in leaves_of(calls):
            digest.update(
                leaf._read().tobytes() if isinstance(leaf, Tensor) else repr(leaf).encode()
            )
        return Journal(Path(folder), digest.hexdigest())

    def section(self, *settings: Any) -> Journal:
        """For steps that also depend on these."""
        return Journal(self.folder, hashlib.sha256(repr((self.key, settings)).encode()).hexdigest())

    def _file(self, step: str) -> Path | None:
        return self.folder and self.folder / f"{self.section(step).key[:32]}.safetensors"

    def load(self, step: str, device: str) -> dict[str, Tensor]:
        """Nothing, if the step was not saved."""
        arrays = read_safetensors(file) if (file := self._file(step)) and file.is_file() else {}
        return {
            name: array.tensor(getattr(array, "compute", from_numpy(array.dtype)), device).realize()
            for name, array in arrays.items()
        }

    def save(self, step: str, tensors: Mapping[str, Any]) -> None:
        if file := self._file(step):
            file.parent.mkdir(parents=True, exist_ok=True)
            safe_save(tensors, file)
