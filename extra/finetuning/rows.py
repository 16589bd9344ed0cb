"""Examples laid out in rows of one length, and the rows of each step."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

import numpy as np

from minigrad.helpers import ceil_div, round_up

from ..token_ids import IGNORED
from .examples import Example

Row = Sequence[Example]
_ALIGNMENT = 64  # tokens


def pack_rows(examples: Sequence[Example], length: int) -> list[list[Example]]:
    """Longest first, each goes whole into the fullest row that has room for it."""
    rows: list[list[Example]] = []
    rooms: list[tuple[int, int]] = []  # the free tokens of a row and its number, in order
    for example in sorted(examples, key=lambda each: -len(each.ids)):
        place = bisect.bisect_left(rooms, (len(example.ids), 0))
        free, number = rooms.pop(place) if place < len(rooms) else (length, len(rows))
        rows += [[]] * (number == len(rows))
        rows[number].append(example)
        if free > len(example.ids):
            bisect.insort(rooms, (free - len(example.ids), number))
    return rows


def token_count(rows: Sequence[Row]) -> int:
    return sum(len(example.ids) for row in rows for example in row)


class Batches:
    """The rows of a step depend only on the seed and the step, whatever the number of ranks."""

    def __init__(
        self, examples: Sequence[Example], length: int, size: int, packing: bool, seed: int
    ) -> None:
        self.rows: Sequence[Row] = (
            pack_rows(examples, length) if packing else [[each] for each in examples]
        )
        longest = max((token_count([row]) for row in self.rows), default=0)
        self.width = min(round_up(longest, _ALIGNMENT), length)
        self.size, self.seed = min(size, len(self.rows)) or 1, seed
        self.per_epoch = ceil_div(len(self.rows), self.size)
        self._epoch, self._order = -1, np.arange(0)

    def at(self, step: int) -> list[Row]:
        """The last batch of an epoch may be smaller."""
        epoch, place = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            random = np.random.default_rng([self.seed, epoch])
            self._epoch, self._order = epoch, random.permutation(len(self.rows))
        return [self.rows[number] for number in self._order[place * self.size :][: self.size]]

    def arrays(self, rows: Sequence[Row], count: int) -> np.ndarray:
        """Ids, labels and position ids: [3, count, width]. Each padding token stands alone."""
        table = np.zeros((3, count, self.width), np.int32)
        table[1] = IGNORED
        for number, row in enumerate(rows):
            joined = np.hstack([[*example, np.arange(len(example.ids))] for example in row])
            table[:, number, : joined.shape[1]] = joined
        return table
