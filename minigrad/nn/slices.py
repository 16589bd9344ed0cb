"""Optimizer state that is spread over ranks (ZeRO: Rajbhandari et al., 2020).

A tensor is flattened and padded with zeros to a multiple of the ranks. Each rank owns one slice.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from minigrad.ir.node import Shape
from minigrad.tensor import Tensor


class Ranks(Protocol):
    """What a `Trainer` needs of a `minigrad.distributed.Group`."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def broadcast(self, tensor: Tensor) -> Tensor: ...
    def all_reduce(self, tensor: Tensor) -> Tensor: ...
    def all_gather(self, tensor: Tensor) -> Tensor: ...
    def all_reduce_many(self, tensors: list[Tensor]) -> list[Tensor]: ...
    def reduce_scatter_many(self, tensors: list[Tensor]) -> list[Tensor]: ...
    def all_gather_many(self, tensors: list[Tensor]) -> list[Tensor]: ...
    def barrier(self) -> None: ...


class Unsliced:
    """One process holds all of each tensor."""

    def own(self, whole: Tensor) -> Tensor:
        return whole

    def joined(self, slices: Sequence[Tensor], shapes: Sequence[Shape]) -> list[Tensor]:
        return list(slices)

    def total(self, x: Tensor) -> Tensor:
        """The sum over all slices of a figure for each."""
        return x


@dataclass(frozen=True)
class Slices(Unsliced):
    group: Ranks

    def _padded(self, whole: Tensor) -> Tensor:
        return whole.detach().reshape(whole.numel()).pad(((0, -whole.numel() % self.group.size),))

    def own(self, whole: Tensor) -> Tensor:
        flat = self._padded(whole)
        length = flat.numel() // self.group.size
        return flat[self.group.rank * length : (self.group.rank + 1) * length]

    def joined(self, slices: Sequence[Tensor], shapes: Sequence[Shape]) -> list[Tensor]:
        pairs = zip(self.group.all_gather_many(list(slices)), shapes, strict=True)
        return [flat[: math.prod(shape)].reshape(shape) for flat, shape in pairs]

    def total(self, x: Tensor) -> Tensor:
        return self.group.all_reduce(x)

    def summed(self, wholes: Sequence[Tensor]) -> list[Tensor]:
        """This rank's slice of each one's sum over the ranks."""
        return self.group.reduce_scatter_many([self._padded(whole) for whole in wholes])
