"""Device memory that lives as long as its Python object."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad.helpers import GlobalCounters
from minigrad.runtime.backend import Backend
from minigrad.runtime.leases import finalizer, lease

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class Buffer:
    """`nbytes` bytes on one device. They are allocated when the address is first asked for."""

    __slots__ = ("backend", "nbytes", "_address", "_load", "__weakref__")
    peak = 0  # the highest that `GlobalCounters.mem_used` has been since the profiler lowered this

    def __init__(self, backend: Backend, nbytes: int) -> None:
        self._address: int | None = None
        self._load: Callable[[], np.ndarray] | None = None
        if nbytes < 0:
            raise ValueError(f"Buffer: the size must not be negative, got {nbytes}")
        self.backend, self.nbytes = backend, int(nbytes)

    @classmethod
    def from_host(cls, backend: Backend, array: np.ndarray) -> Buffer:
        """A buffer with the values that `array` has now, in row-major order."""
        buffer = cls(backend, array.nbytes)
        buffer._allocate(array)
        return buffer

    @classmethod
    def deferred(cls, backend: Backend, nbytes: int, load: Callable[[], np.ndarray]) -> Buffer:
        """A buffer that `load` fills on first use. If that fails, the next use tries again."""
        buffer = cls(backend, nbytes)
        buffer._load = load
        return buffer

    @property
    def address(self) -> int:
        if self._address is not None:
            return self._address
        load = self._load
        return self._allocate(None if load is None else load())

    @property
    def is_allocated(self) -> bool:
        return self._address is not None

    def read(
        self, dtype: DTypeLike, shape: Sequence[int], queue_more: Callable[[], object] | None = None
    ) -> np.ndarray:
        """A fresh array copied from the start of the buffer. See `Backend.read_ahead`."""
        if (wanted := math.prod(shape) * np.dtype(dtype).itemsize) > self.nbytes:
            raise ValueError(
                f"Buffer.read: {np.dtype(dtype)} of shape {tuple(shape)} takes {wanted} bytes, "
                f"but the buffer has {self.nbytes}"
            )
        array = np.empty(shape, dtype)
        if wanted and queue_more:
            self.backend.read_ahead(self.address, array, queue_more)
        elif wanted:
            self.backend.read(self.address, array)
        return array

    def _allocate(self, contents: np.ndarray | None) -> int:
        if contents is not None:
            if contents.nbytes != self.nbytes:
                raise ValueError(
                    f"Buffer: expected {self.nbytes} bytes, but loaded {contents.nbytes} "
                    f"({contents.dtype} of shape {contents.shape})"
                )
            native = contents.dtype if contents.dtype.isnative else contents.dtype.newbyteorder()
            contents = np.ascontiguousarray(contents, native)
        address = self.backend.allocate(self.nbytes)
        try:
            if contents is not None and self.nbytes:
                self.backend.write(address, contents)
            if self._address is None:  # another thread may have been quicker
                self._address, self._load = address, None
                lease(self, self.backend, address, self.nbytes)
                Buffer.peak = max(Buffer.peak, GlobalCounters.mem_used)
            return self._address
        finally:
            if self._address != address:
                self.backend.release(address, self.nbytes)

    def __reduce__(self) -> Any:
        """Copies and pickles carry the bytes: two owners of one address would release it twice."""
        return _restore, (self.backend.name, self.read(np.uint8, (self.nbytes,)))

    def __repr__(self) -> str:
        return f"<Buffer of {self.nbytes} bytes on {self.backend.name}>"


class BorrowedBuffer(Buffer):
    """Another library's memory, which `owner` keeps alive."""

    __slots__ = ("_owner",)

    def __init__(self, backend: Backend, address: int, nbytes: int, owner: Any) -> None:
        super().__init__(backend, nbytes)
        self._address, self._owner = address, owner

    @finalizer
    def __del__(self) -> None:
        try:
            self.backend.synchronize()  # the owner knows nothing of our queued work
        except Exception:  # after a fault or at exit the driver refuses, and nothing is lost
            pass


def _restore(device: str, contents: np.ndarray) -> Buffer:
    return Buffer.from_host(Backend.named(device), contents)
