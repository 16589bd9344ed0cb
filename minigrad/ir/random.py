"""Random numbers as pure functions of a key and a position.

So they fuse like any arithmetic, and a backward pass recomputes a mask instead of storing it.
"""

from __future__ import annotations

import math

from minigrad.dtype import DType, dtypes
from minigrad.ir.node import Node, Shape, iota, positions

# The increment and the mixing rounds of SplitMix64 (Steele, Lea and Flood, 2014).
_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_WORD = (1 << 64) - 1


def advanced(key: int, count: int) -> int:
    """The key whose numbers are those of `key` after the first `count`."""
    return (key + count * _GOLDEN) & _WORD


def mix(state: int, position: int) -> int:
    """On the host, what `bits` gives at `position`."""
    state = advanced(state, position)
    for shift, multiplier in _ROUNDS:
        state = ((state ^ state >> shift) * multiplier) & _WORD
    return state ^ state >> 31


def bits(key: Node, shape: Shape) -> Node:
    """64 random bits for each element. Several keys broadcast against `shape`."""
    state = iota(math.prod(shape), key.device).cast(dtypes.uint64) * _GOLDEN
    state = (state.reshape(shape) if key.shape else state) + key.bitcast(dtypes.uint64)
    for shift, multiplier in _ROUNDS:
        state = (state ^ state >> shift) * multiplier
    state = state ^ state >> 31
    return state if key.shape else state.reshape(shape)


def uniform(key: Node, shape: Shape, dtype: DType) -> Node:
    """Multiples of the dtype's precision in [0, 1), so none rounds up to 1."""
    digits = dtypes.finfo(dtype)[1] + 1
    whole = (bits(key, shape) >> (64 - digits)).cast(dtypes.int64 if digits > 31 else dtypes.int32)
    wide = dtypes.float64 if dtype is dtypes.float64 else dtypes.float32
    return (whole.cast(wide) * 2.0**-digits).cast(dtype)


def keep_mask(key: Node, shape: Shape, drop: float) -> Node:
    """True with probability `1 - drop`.

    Attention draws one of these for every score, so the work for each element is a multiply-shift
    hash of three instructions, whose key is a full-strength hash of the row.
    """
    if not shape:
        return keep_mask(key, (1,), drop).reshape(())
    row = (bits(key, (*shape[:-1], 1)) >> 32).cast(dtypes.uint32) | 1
    # A quadratic that permutes the integers. With a plain multiple, some rows would be periodic.
    column = positions(shape, -1, key.device).cast(dtypes.uint32)
    column = (column * 0x85EBCA6A + (_GOLDEN >> 32)) * column
    return ~((row ^ column) * row < min(round(drop * 2**32), 2**32 - 1))
