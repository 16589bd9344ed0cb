"""The stream of random keys. Each random tensor takes one, which kernels read from memory."""

from __future__ import annotations

import operator
import os
import threading
from typing import NamedTuple

from minigrad.dtype import dtypes
from minigrad.ir.node import Node
from minigrad.ir.ops import Op, Scalar
from minigrad.ir.random import mix


class Draw(NamedTuple):
    """A place in the stream of random keys."""

    seeding: int  # how many times the stream has been seeded
    seed: int
    position: int

    @property
    def key(self) -> int:
        key = mix(mix(self.seed, 1), self.position + 1)
        return key - (key >> 63 << 64)


class _Stream:
    def __init__(self) -> None:
        self.next, self._seeded = Draw(0, 0, 0), False
        self.start_process()

    def start_process(self) -> None:
        """A stream that nobody has seeded differs in every process, forked ones too."""
        self._lock = threading.Lock()
        if not self._seeded:
            self.next = self.next._replace(seed=int.from_bytes(os.urandom(8), "little"))

    def seed(self, seed: int, position: int = 0) -> None:
        self.resume(seed, position)
        self._seeded = True

    def resume(self, seed: int, position: int) -> None:
        """Goes on from a place that a checkpoint or another rank gave, not the user."""
        self.next = Draw(self.next.seeding + 1, operator.index(seed), position)

    def advance(self, count: int) -> Draw:
        with self._lock:
            first = self.next
            self.next = Draw(first.seeding, first.seed, first.position + count)
        return first

    def repeat(self, first: Draw, last: Draw) -> Draw:
        """Moves as it once did from `first` to `last`, which may have included seeding it."""
        start = self.advance(last.position - first.position)
        if last.seeding != first.seeding:
            self.seed(last.seed, last.position)
        return start

    def draw(self, device: str) -> Node:
        """The key for one random tensor."""
        draw, int64 = self.advance(1), dtypes.int64
        return Node(
            Op.VARIABLE, int64, (), (), Scalar(int64.min, int64.max, draw.key, draw), device
        )


random_stream = _Stream()
os.register_at_fork(after_in_child=random_stream.start_process)
