"""Checks on the ids and masks that callers give to whole models."""

from __future__ import annotations

from typing import Any

import numpy as np

from minigrad import Tensor, dtypes
from minigrad.engine.cell import active

IGNORED = -100  # the label of a position that a loss leaves out


def host_ids(name: str, ids: Any, limit: int, also: int | None = None) -> np.ndarray:
    """A Tensor, array or nested list as an int32 array. Each id is in [0, limit), or is `also`."""
    try:
        values = ids.numpy() if isinstance(ids, Tensor) else np.asarray(ids)
    except ValueError:
        raise ValueError(f"{name} has rows of unequal lengths") from None
    if values.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be numbers, not {values.dtype} items; tokenize text first")
    usable = (values >= 0) & (values < limit) & (values == np.floor(values)) | (values == also)
    if not usable.all():
        raise ValueError(f"{name} holds {values[~usable][0]}, not a whole number in [0, {limit})")
    return values.astype(np.int32)


def device_ids(name: str, ids: Any, limit: int, device: str, also: int | None = None) -> Tensor:
    """The same as a Tensor. Inside TinyJit a Tensor cannot be read, so it goes unchecked."""
    if not isinstance(ids, Tensor):
        return Tensor(host_ids(name, ids, limit, also), device)
    if not active.recording:
        host_ids(name, ids, limit, also)
    return (ids if ids.dtype.is_int else ids.cast(dtypes.int32)).to(device)
