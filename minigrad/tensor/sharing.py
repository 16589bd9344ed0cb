"""Memory shared with other libraries: DLPack, NumPy and the CUDA array interface."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from minigrad.dtype import dtypes, from_numpy, index_dtype
from minigrad.engine.cell import Cell, PackedCell, active, lock
from minigrad.engine.realize import realize, release
from minigrad.ir.node import Node, constant, positions, stored
from minigrad.ir.ops import Op
from minigrad.runtime.buffer import BorrowedBuffer, Buffer
from minigrad.runtime.devices import Device
from minigrad.tensor import dlpack, views
from minigrad.tensor.dlpack import Memory, dense_strides
from minigrad.tensor.operands import Topic

_DEFAULT_STREAM, _NO_STREAM = 1, -1
_GPU_ALIGNMENT = 16  # the widest load; the CPU's kernels take any element's address


def _driver(device: str) -> Any:
    return getattr(Device[device], "driver", None)


def _order(device: str, theirs: int, first: str) -> None:
    """Orders our stream and another library's. `first` is "ours" or "theirs"."""
    if driver := _driver(device):
        with driver.current() as ours:
            pair = (ours, theirs) if first == "ours" else (theirs, ours)
        if ours != theirs:
            driver.order(*pair)


@dataclasses.dataclass
class _Loan:
    """Holds a buffer for another library, whose queued work may outlast its last reference."""

    buffer: Buffer

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # on the host, at exit, or after a fault
            self.buffer.backend.driver.synchronize_context()  # type: ignore[attr-defined]


def _strided(base: Node, view: Node) -> tuple[int, tuple[int, ...]] | None:
    """The view's first element and its strides, if they describe it and none is negative."""
    # NumPy knows which reshapes keep strides. Nothing is read through this array.
    origin = 1 << 12
    array = Memory(origin, base.shape, dense_strides(base.shape), dtypes.uint8, "", None)
    seen = array.as_array(np.dtype(np.uint8))
    for link in views.chain(base, view):
        if link.op is Op.SLICE and all(step > 0 for _, step in link.arg):
            runs = zip(link.arg, link.shape, strict=True)
            seen = seen[tuple(slice(start, start + n * step, step) for (start, step), n in runs)]
        elif link.op is Op.PERMUTE:
            seen = seen.transpose(link.arg)
        elif link.op is Op.EXPAND:
            seen = np.broadcast_to(seen, link.shape)
        elif link.op is Op.RESHAPE:
            try:
                seen = seen.reshape(link.shape, copy=False)
            except ValueError:
                return None
        elif link.op is not Op.DETACH:
            return None
    return seen.ctypes.data - origin, seen.strides


class Sharing(Topic):
    contiguous: Callable[..., Self]
    detach: Callable[..., Self]

    def _lend(self, copy: bool | None) -> Memory:
        """This tensor's own memory, or that of a copy where it has no strides or `copy` is set."""
        if active.recording:
            active.recording.before_host_read()
        with lock:
            if self._cell.tenants and not copy:
                self._cell.vacate()  # a loan could not be moved before the next replay
            node, cell = self.node, self._cell
            plain = not copy and not isinstance(cell, PackedCell) and node.size
            if plain and (found := _strided(cell.node, node)):
                release([cell])  # the borrower may write, and lazy readers keep the old value
            elif copy is False and node.size:
                raise BufferError(f"{self!r} cannot be shared without a copy")
            else:
                cell, found = Cell(node.mark(Op.DETACH)), (0, dense_strides(node.shape))
                realize([cell])
            address = cell.node.buffer.address + found[0] * node.dtype.itemsize
        owner = _Loan(cell.node.buffer)
        return Memory(address, node.shape, found[1], node.dtype, node.device, owner)

    @classmethod
    def _borrow(cls, memory: Memory, copy: bool | None = None) -> Self:
        address, shape, strides, dtype = memory[:4]
        device, size = Device.canonicalize(memory.device), dtype.itemsize
        if not math.prod(shape):
            return cls._computed(constant(0, dtype, device, shape))
        if address <= 0 or address % size:
            raise ValueError(f"cannot share {dtype.name} elements at the address {address:#x}")
        if copy is False and not memory.writable:
            raise BufferError("cannot share memory that is read-only; allow a copy")
        reaches = [(count - 1) * stride for count, stride in zip(shape, strides, strict=True)]
        first = -sum(reach for reach in reaches if reach < 0)
        if device.startswith("CUDA"):
            first += (address - first * size) % _GPU_ALIGNMENT // size
        length = first + sum(reach for reach in reaches if reach > 0) + 1
        buffer = BorrowedBuffer(Device[device], address - first * size, length * size, memory.owner)
        result = cls._over_strides(buffer, memory._replace(device=device), first, length)
        return result.contiguous().realize() if copy or not memory.writable else result

    @classmethod
    def _over_strides(cls, buffer: Buffer, memory: Memory, first: int, length: int) -> Self:
        _, shape, strides, dtype, device = memory[:5]
        order = sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1) * -strides[axis])
        if all(shape[a] == 1 or strides[a] == d for a, d in enumerate(dense_strides(shape))):
            order = sorted(order)
        dense = tuple(shape[axis] for axis in order)
        steps = zip(order, dense_strides(dense), strict=True)
        unbroken = all(shape[axis] == 1 or strides[axis] == step for axis, step in steps)
        base = cls._computed(
            stored(buffer, dtype, dense if unbroken and not first else (length,), device)
        )
        if unbroken:
            node = base.node.slice([range(first, length)]).reshape(dense) if first else base.node
            return base._viewed(node.permute([order.index(axis) for axis in range(len(shape))]))
        kind = index_dtype(length)
        index = constant(first, kind, device, shape)
        for axis in (axis for axis, count in enumerate(shape) if count > 1):
            index = index + positions(shape, axis, device).cast(kind) * strides[axis]
        return base._viewed(base.node.gather([index]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Shares the host's memory. A type that NumPy lacks is copied to float32."""
        if self.device.startswith("CUDA") or not self.dtype.in_numpy or copy:
            if copy is False:
                raise ValueError(f"{self!r} cannot become an array without a copy")
            return np.asarray(self.numpy(), dtype)
        try:
            return np.asarray(self._lend(copy).as_array(self.dtype.numpy), dtype, copy=copy)
        except BufferError as error:
            raise ValueError(str(error)) from None

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_pair(self.device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        source = self
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if copy is False or dl_device[0] not in (dlpack.HOST, dlpack.CUDA):
                raise BufferError(f"cannot share {self!r} with the DLPack device {dl_device}")
            name = f"CUDA:{dl_device[1]}" if dl_device[0] == dlpack.CUDA else "CPU"
            source, copy = self._computed(self.node.to(Device.canonicalize(name))), None
        memory = source._lend(copy)
        if stream != _NO_STREAM:
            _order(memory.device, stream or _DEFAULT_STREAM, first="ours")
        return dlpack.to_capsule(memory, max_version)

    @classmethod
    def from_dlpack(cls, x: Any, *, copy: bool | None = None) -> Self:
        """A tensor over the memory of an array from NumPy, PyTorch, JAX, CuPy or the like."""
        if isinstance(x, cls):
            return x.detach().contiguous() if copy else x.detach()
        if type(x).__name__ == "PyCapsule":
            memory = dlpack.from_capsule(x)
            _order(memory.device, _DEFAULT_STREAM, first="theirs")
            return cls._borrow(memory, copy)
        if not hasattr(x, "__dlpack__"):
            raise TypeError(f"from_dlpack: a {type(x).__name__} has no __dlpack__")
        (kind, number), options = x.__dlpack_device__(), {}
        if kind in (dlpack.CUDA, dlpack.MANAGED) and (driver := _driver(f"CUDA:{number}")):
            with driver.current() as stream:
                options["stream"] = stream
        try:
            capsule = x.__dlpack__(max_version=(1, 0), **options)
        except TypeError:  # it is older than version 1
            capsule = x.__dlpack__(**options)
        return cls._borrow(dlpack.from_capsule(capsule), copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """The values are ready when this returns, since some consumers ignore its stream."""
        if not self.device.startswith("CUDA"):
            raise AttributeError(f"{self!r} is not on a GPU, so has no __cuda_array_interface__")
        if not self.dtype.in_numpy:
            raise TypeError(
                f"the CUDA array interface has no {self.dtype.unpacked.name}; use DLPack"
            )
        memory = self._lend(copy=False)
        Device[self.device].synchronize()
        self._loan = memory.owner  # the consumer holds this tensor
        strides = tuple(stride * memory.dtype.itemsize for stride in memory.strides)
        return {
            "version": 3,
            "data": (memory.address if self.numel() else 0, False),
            "shape": memory.shape,
            "strides": None if memory.strides == dense_strides(memory.shape) else strides,
            "typestr": memory.dtype.numpy.str,
            "stream": None,
        }

    @classmethod
    def from_cuda_array(cls, x: Any, *, copy: bool | None = None) -> Self:
        """A tensor over the memory of an object with `__cuda_array_interface__`."""
        from minigrad.runtime.cuda.driver import ordinal_of

        if (about := getattr(x, "__cuda_array_interface__", None)) is None:
            raise TypeError(f"from_cuda_array: a {type(x).__name__} has no CUDA array interface")
        (address, read_only), shape = about["data"], tuple(map(int, about["shape"]))
        kind, strides = np.dtype(about["typestr"]), about.get("strides") or ()
        if about.get("mask") is not None or not kind.isnative:
            raise ValueError("from_cuda_array: masked and byte-swapped arrays are not supported")
        if any(stride % kind.itemsize for stride in strides):
            raise ValueError(
                f"from_cuda_array: the strides {strides} are not whole {kind} elements"
            )
        steps = tuple(int(stride) // kind.itemsize for stride in strides) or dense_strides(shape)
        device = f"CUDA:{ordinal_of(int(address)) if math.prod(shape) else 0}"
        _order(device, about.get("stream") or _DEFAULT_STREAM, first="theirs")
        memory = Memory(int(address), shape, steps, from_numpy(kind), device, x, not read_only)
        return cls._borrow(memory, copy)
