"""Makes the steps of an unrolled loop alike, so that they share kernels.

They differ in two ways. Each reads or writes its own slice, whose offset becomes a variable. And
their gradients meet in one long sum, which fusion would cut into pieces of any length.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict

from minigrad.ir.ops import VIEWS, Op
from minigrad.schedule.outline import Outline

_FEW = 16  # so many steps are each worth kernels of their own
_SMALL = 1 << 18  # elements: a dot copies a slice that moves, which costs little more than a launch
_TERMS = 8  # that one kernel adds


def repeated_slices(structure: Outline) -> set[int]:
    """The entries of slices and pads that many others match in all but their offsets."""
    entries, families = structure.entries, defaultdict(list)
    quantized: set[int] = set()  # a dot must see such a view to unpack it
    for place, (op, dtype, shape, sources, *_) in enumerate(entries):
        if op is Op.UNPACKED or op in VIEWS and sources[0] in quantized:
            quantized.add(place)
        elif op is Op.SLICE or op is Op.PAD:
            other = entries[sources[0]][2]
            if min(math.prod(shape), math.prod(other)) <= _SMALL:
                families[op, dtype, shape, other].append(place)
    loops = (each for each in families.values() if len({entries[at][4] for at in each}) > _FEW)
    return {place for loop in loops for place in loop}


def long_sums(structure: Outline) -> dict[int, bool]:
    """The entries that add a term to a long sum of tensors, and whether to store each result.

    Kernels add `_TERMS` at a time and then one at a time, however many there are.
    """
    entries = structure.entries
    uses = Counter(place for entry in entries for place in entry[3])
    uses.update(place for place, _ in structure.outputs)
    sums: dict[int, list[int]] = {}
    for place, (op, dtype, shape, sources, *_) in enumerate(entries):
        if op is Op.ADD and dtype.is_float and math.prod(shape) > 1:
            sums[place] = sums.pop(sources[0], []) if uses[sources[0]] == 1 else []
            sums[place].append(place)
    found = {}
    for steps in (steps for steps in sums.values() if len(steps) >= _FEW):
        singly = (len(steps) - 2) // _TERMS * _TERMS
        for count, place in enumerate(steps, 1):
            found[place] = count < len(steps) and (count % _TERMS == 0 or count > singly)
    return found
