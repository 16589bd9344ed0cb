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
from minigrad.ir.node import Shape, resized
from minigrad.tensor import Tensor

Fetch = Callable[[int, int], np.ndarray]  # from a start and a count to those bytes


class CheckpointError(ValueError):
    """A weights file, or its configuration, that is damaged or does not fit the model."""


class _Descriptor:
    def __init__(self, number: int) -> None:
        self.number = number
        weakref.finalize(self, os.close, number).atexit = False  # exit handlers may read


# One for each file however often it is opened, since a process may have only about 1,000.
_descriptors: weakref.WeakValueDictionary[Any, _Descriptor] = weakref.WeakValueDictionary()


class OpenFile:
    """A file as it was when opened, even if it is renamed, replaced or deleted later."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        opened = _Descriptor(os.open(path, os.O_RDONLY | os.O_NONBLOCK))  # a pipe must not block
        status = os.fstat(opened.number)
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{self.path} is not a regular file")
        identity = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
        self._descriptor = _descriptors.setdefault(identity, opened)
        self.size, self._modified = status.st_size, status.st_mtime_ns

    def bytes(self, start: int, count: int) -> np.ndarray:
        """A read-only mapping, whose pages are given back when the last view of it goes."""
        status = os.fstat(self._descriptor.number)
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
            self._descriptor.number, lead + count, access=mmap.ACCESS_READ, offset=start - lead
        )
        return np.frombuffer(pages, np.uint8, count, lead)

    def array(self, start: int, dtype: np.dtype, shape: tuple[int, ...]) -> LazyArray:
        """The row-major array that begins at byte `start`."""
        return stored_array(self.bytes, start, dtype, shape)


@dataclass(frozen=True)
class LazyArray:
    """A dtype and a shape, and the function that fetches the elements, perhaps read-only.

    `cut`, if there is one, makes what `run` returns out of less than the whole.
    """

    dtype: np.dtype
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    cut: Callable[[int, range], LazyArray] | None = None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.read(), dtype, copy=copy)

    def __getitem__(self, index: Any) -> LazyArray:
        shape = np.broadcast_to(False, self.shape)[index].shape
        return LazyArray(self.dtype, shape, lambda: np.asarray(self.read()[index]))

    def run(self, axis: int, kept: range) -> LazyArray:
        """Some neighbouring rows or columns, which are all that will be read from the disk."""
        if kept.step != 1 or not 0 <= kept.start < kept.stop <= self.shape[axis]:
            raise IndexError(f"run: {kept} is not a run along axis {axis} of shape {self.shape}")
        if len(kept) == self.shape[axis]:
            return self
        if self.cut:
            return self.cut(axis, kept)
        return self[(slice(None),) * axis + (slice(kept.start, kept.stop),)]

    def tensor(self, dtype: DType | None = None, device: str | None = None) -> Tensor:
        """A tensor that reads and converts the elements on first use. float8 becomes bfloat16."""
        if dtype is None:
            dtype = dtypes.bfloat16 if "float8" in self.dtype.name else from_numpy(self.dtype)

        def load() -> np.ndarray:
            array = self.read()
            if array.dtype == np.bool_:  # kernels rely on a true byte being exactly 1
                array = np.asarray(array.view(np.uint8) != 0)
            with np.errstate(over="ignore"):
                return dtype.round(array)

        return Tensor._deferred(load, dtype, self.shape, device)


def _view(fetch: Fetch, start: int, dtype: np.dtype, shape: Shape, steps: Shape) -> np.ndarray:
    if not all(shape):
        return np.empty(shape, dtype)
    last = sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
    return np.ndarray(shape, dtype, fetch(start, last + dtype.itemsize), strides=steps)


def stored_array(
    fetch: Fetch, start: int, dtype: np.dtype, shape: Shape, steps: Shape | None = None
) -> LazyArray:
    """The array that begins at byte `start`, with `steps` in bytes. By default it is row-major."""
    steps = steps or tuple(math.prod(shape[n + 1 :]) * dtype.itemsize for n in range(len(shape)))

    def cut(axis: int, kept: range) -> LazyArray:
        first = start + kept.start * steps[axis]
        return stored_array(fetch, first, dtype, resized(shape, axis, len(kept)), steps)

    return LazyArray(dtype, shape, lambda: _view(fetch, start, dtype, shape, steps), cut)
