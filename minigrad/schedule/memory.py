"""Packs temporaries into one arena, reusing the space of those that are no longer needed."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from minigrad.helpers import round_up

# Below this size nothing is gained by reuse, and the holes would only lengthen every search.
_NEVER_REUSED = 1 << 12
_WORTH_SAVING, _MOST_SORTED = 32 << 20, 10_000  # bytes and slots: `_largest_first` is quadratic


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
    places, needed = _in_order(uses, sizes, last_use)
    if needed > _WORTH_SAVING and len(last_use) <= _MOST_SORTED:
        other = _largest_first(uses, sizes, last_use)
        places, needed = other if other[1] + _WORTH_SAVING < needed else (places, needed)
    return offsets | {slot: total + place for slot, place in places.items()}, total + needed


def _largest_first(
    uses: Sequence[Sequence[int]], sizes: Mapping[int, int], last_use: Mapping[int, int]
) -> tuple[dict[int, int], int]:
    """Each takes the lowest place that is free for all its life. Late, large slots then need no
    room of their own, as they do where earlier ones have cut the free space into pieces."""
    first_use = {slot: step for step in reversed(range(len(uses))) for slot in uses[step]}
    slots = sorted(last_use, key=lambda slot: (-sizes[slot], first_use[slot] - last_use[slot]))
    first, last, size = (np.array([x[s] for s in slots], int) for x in (first_use, last_use, sizes))
    start = np.zeros_like(size)
    for i in range(len(slots)):
        (rivals,) = ((first[:i] <= last[i]) & (last[:i] >= first[i])).nonzero()
        rivals = rivals[start[rivals].argsort()]
        free_from = np.maximum.accumulate(np.append(0, start[rivals] + size[rivals]))
        start[i] = free_from[np.append(start[rivals] - free_from[:-1] >= size[i], True).argmax()]
    return dict(zip(slots, start.tolist(), strict=True)), int((start + size).max())


def _in_order(
    uses: Sequence[Sequence[int]], sizes: Mapping[int, int], last_use: Mapping[int, int]
) -> tuple[dict[int, int], int]:
    """Each takes the smallest hole that it fits when it is first used."""
    offsets: dict[int, int] = {}
    total = 0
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
