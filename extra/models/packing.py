"""Packed sequences: several in one row, with no padding. `position_ids` restarts at each."""

from __future__ import annotations

from typing import Any

import numpy as np

from minigrad import Tensor, dtypes
from minigrad.ir.ops import Op

from ..token_ids import device_ids


def pack(attention_mask: Any, *arrays: Any) -> list[np.ndarray]:
    """The real tokens of each padded [batch, length] array as one row, then their `position_ids`.

    The mask is 0 at padding. Arrays may have more axes after the length.
    """
    real = np.asarray(attention_mask) != 0
    given = [np.asarray(array) for array in arrays]
    if real.ndim != 2 or any(array.shape[:2] != real.shape for array in given):
        shapes = ", ".join(str(array.shape) for array in given)
        raise ValueError(f"pack: the mask is {real.shape}, and the arrays are {shapes}")
    if not real.any(1).all():
        raise ValueError(f"pack: row {real.any(1).argmin()} of the mask has no real token")
    positions = (real.cumsum(1) - 1).astype(np.int32)
    return [array[real][None] for array in (*given, positions)]


def first_tokens(position_ids: Any) -> np.ndarray:
    """Where each sequence starts, counted along the rows one after another."""
    return np.flatnonzero(np.asarray(position_ids) == 0).astype(np.int32)


def checked_positions(position_ids: Any, input_ids: Tensor, limit: int) -> Tensor:
    positions = device_ids("position_ids", position_ids, limit, input_ids.device)
    if positions.shape != input_ids.shape and positions.shape != (1, input_ids.shape[1]):
        raise ValueError(f"position_ids is {positions.shape}, but input_ids is {input_ids.shape}")
    return positions.cast(dtypes.int32)


def together(position_ids: Tensor, causal: bool = False) -> Tensor:
    """Whether a query and a key are in one sequence: [batch, 1, length, length], and lazy.

    With `causal`, keys after the query are hidden too.
    """
    places = Tensor.arange(position_ids.shape[1], dtype=dtypes.int32, device=position_ids.device)
    starts = (position_ids == 0).where(places, 0).cummax(1).contiguous()
    following = (places + 1).expand(starts.shape)
    ends = starts.zeros_like().scatter_reduce(1, starts, following, "amax").gather(1, starts)
    ends, queries, keys = ends.contiguous(), places[:, None], places
    # A kernel takes the form whose bounds belong to the rows that it holds, and skips other tiles.
    by_query, by_key = keys >= starts[:, None, :, None], queries < ends[:, None, None, :]
    by_query = by_query & (keys <= queries if causal else keys < ends[:, None, :, None])
    by_key = by_key & (keys <= queries if causal else queries >= starts[:, None, None, :])
    return Tensor._computed(by_query.node.apply(Op.EITHER, by_key.node))
