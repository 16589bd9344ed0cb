"""Arrays that stay in their file until they are needed."""

from __future__ import annotations

import math
import mmap
import os
import stat
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.dtype import DType, dtypes, from_numpy
from minigrad.tensor import Tensor


class CheckpointError(ValueError):
    """A weights file, or its configuration, that is damaged or does not fit the model."""


class OpenFile:
    """A file as it was when opened, even if it is renamed, replaced or deleted later."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe must not block
        weakref.finalize(self, os.close, self._descriptor).atexit = False  # exit handlers may read
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{self.path} is not a regular file")
        self.size, self._modified = status.st_size, status.st_mtime_ns

    def bytes(self, start: int, count: int) -> np.ndarray:
        """A read-only mapping, whose pages are given back when the last view of it goes."""
        status = os.fstat(self._descriptor)
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            raise CheckpointError(f"{self.path} was changed after it was opened; load it again")
        if start < 0 or count < 0 or start + count > self.size:
            raise CheckpointError(
                f"{self.path} is cut short: it has {self.size} bytes, not {start + count}"
            )
        if not count:
            return np.empty(0, np.uint8)
        lead = start % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(
            self._descriptor, lead + count, access=mmap.ACCESS_READ, offset=start - lead
        )
        return np.frombuffer(pages, np.uint8, count, lead)

    def array(self, start: int, dtype: np.dtype, shape: tuple[int, ...]) -> LazyArray:
        """The row-major array that begins at byte `start`."""
        count = math.prod(shape) * dtype.itemsize
        return LazyArray(dtype, shape, lambda: self.bytes(start, count).view(dtype).reshape(shape))


@dataclass(frozen=True)
class LazyArray:
    """A dtype and a shape, and the function that fetches the elements, perhaps read-only."""

    dtype: np.dtype
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.read(), dtype, copy=copy)

    def __getitem__(self, index: Any) -> LazyArray:
        """A part, which is all that will be read from the disk."""
        shape = np.broadcast_to(False, self.shape)[index].shape
        return LazyArray(self.dtype, shape, lambda: np.asarray(self.read()[index]))

    def tensor(self, dtype: DType | None = None, device: str | None = None) -> Tensor:
        """A tensor that reads and converts the elements on first use. float8 becomes bfloat16."""
        if dtype is None:
            dtype = dtypes.bfloat16 if "float8" in self.dtype.name else from_numpy(self.dtype)
        wanted = dtype.numpy

        def load() -> np.ndarray:
            array = self.read()
            if array.dtype == np.bool_:  # kernels rely on a true byte being exactly 1
                array = np.asarray(array.view(np.uint8) != 0)
            with np.errstate(over="ignore"):
                return array.astype(wanted, copy=False)

        return Tensor._deferred(load, dtype, self.shape, device)
