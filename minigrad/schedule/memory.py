"""Packs temporaries into one arena, reusing the space of those that are no longer needed."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence

from minigrad.helpers import round_up

# Below this size nothing is gained by reuse, and the holes would only lengthen every search.
_NEVER_REUSED = 1 << 12


def pack(
    uses: Sequence[Sequence[int]], sizes: Mapping[int, int], alignment: int
) -> tuple[dict[int, int], int]:
    """The offset of each slot in `sizes`, and the arena's size. `uses` has each step's slots."""
    offsets: dict[int, int] = {}
    total = 0
    for slot, size in sizes.items():
        if size <= _NEVER_REUSED:
            offsets[slot], total = total, total + round_up(size, alignment)
    sizes = {slot: round_up(size, alignment) for slot, size in sizes.items() if slot not in offsets}
    last_use = {slot: step for step, slots in enumerate(uses) for slot in slots if slot in sizes}
    ending = defaultdict(list)
    for slot, step in last_use.items():
        ending[step].append(slot)
    holes: list[tuple[int, int]] = []  # (start, end), in order
    for step, slots in enumerate(uses):
        for slot in slots:
            if slot not in sizes or slot in offsets:
                continue
            size = sizes[slot]
            fitting = [hole for hole in holes if hole[1] - hole[0] >= size]
            if not fitting and holes and holes[-1][1] == total:
                total = holes[-1][0] + size
                holes[-1] = (holes[-1][0], total)
                fitting = holes[-1:]
            if fitting:
                start, end = min(fitting, key=lambda hole: hole[1] - hole[0])
                place = bisect.bisect_left(holes, (start, end))
                holes[place : place + 1] = [(start + size, end)] if start + size < end else []
            else:
                start, total = total, total + size
            offsets[slot] = start
        for slot in ending[step]:
            start, end = offsets[slot], offsets[slot] + sizes[slot]
            first = last = bisect.bisect_left(holes, (start, end))
            if first and holes[first - 1][1] == start:
                first, start = first - 1, holes[first - 1][0]
            if last < len(holes) and holes[last][0] == end:
                last, end = last + 1, holes[last][1]
            holes[first:last] = [(start, end)]
    return offsets, total
