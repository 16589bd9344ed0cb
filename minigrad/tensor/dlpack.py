"""DLPack's capsules, to and from a plain description of some memory."""

from __future__ import annotations

import ctypes
import math
import weakref
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from minigrad.dtype import DType, dtypes

HOST, CUDA, PINNED, MANAGED = 1, 2, 3, 13
_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}
_OWN_CODES = {dtypes.bfloat16: 4, dtypes.fp8e4m3: 10, dtypes.fp8e5m2: 12}
_READ_ONLY = 1


class Memory(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: DType
    device: str
    owner: Any  # keeps it alive
    writable: bool = True

    def as_array(self, dtype: np.dtype) -> np.ndarray:
        """Only the host's memory can be read through it."""
        interface = {
            "version": 3,
            "data": (self.address, False),
            "shape": self.shape,
            "strides": tuple(stride * dtype.itemsize for stride in self.strides),
            "typestr": dtype.str,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner))


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class _Tensor(ctypes.Structure):
    _fields_: ClassVar[Any] = [
        *[("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32)],
        *[("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)],
        *[("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)],
    ]


_Deleter = ctypes.PYFUNCTYPE(None, c_void_p)


class _Managed(ctypes.Structure):
    _fields_ = [("tensor", _Tensor), ("context", c_void_p), ("deleter", c_void_p)]


class _Versioned(ctypes.Structure):
    _fields_ = [
        *[("major", c_int32), ("minor", c_int32), ("context", c_void_p), ("deleter", c_void_p)],
        *[("flags", c_uint64), ("tensor", _Tensor)],
    ]


_LAYOUTS: dict[bytes, Any] = {b"dltensor": _Managed, b"dltensor_versioned": _Versioned}
_USED = {name: b"used_" + name for name in _LAYOUTS}  # a capsule points at its name, so they stay


def _api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *arguments)((name, ctypes.pythonapi))


def _open(capsule: Any) -> tuple[bytes, Any]:
    if (name := _api("PyCapsule_GetName", c_char_p)(capsule)) not in _LAYOUTS:
        raise ValueError(f"from_dlpack: {capsule!r} is not a DLPack capsule, or was already used")
    address = _api("PyCapsule_GetPointer", c_void_p, c_char_p)(capsule, name)
    return name, _LAYOUTS[name].from_address(address)


def _code(dtype: DType) -> int:
    return _OWN_CODES.get(dtype, _CODES[dtype.kind])


def device_pair(device: str) -> tuple[int, int]:
    kind, _, number = device.partition(":")
    return (CUDA, int(number or 0)) if kind == "CUDA" else (HOST, 0)


def to_capsule(memory: Memory, max_version: tuple[int, int] | None) -> Any:
    """NumPy makes it, since its deleter is native code, which is safe to call at any moment."""
    array = memory.as_array(np.dtype(f"u{memory.dtype.itemsize}"))
    capsule = array.__dlpack__(max_version=max_version) if max_version else array.__dlpack__()
    tensor = _open(capsule)[1].tensor
    tensor.code = _code(memory.dtype)
    tensor.device_type, tensor.device_id = device_pair(memory.device)
    return capsule


def from_capsule(capsule: Any) -> Memory:
    name, managed = _open(capsule)
    if getattr(managed, "major", 1) != 1:
        raise BufferError(f"from_dlpack: version {managed.major} of DLPack is not supported")
    tensor = managed.tensor
    known = {(_code(dtype), 8 * dtype.itemsize, 1): dtype for dtype in dtypes.all}
    if (dtype := known.get((tensor.code, tensor.bits, tensor.lanes))) is None:
        raise TypeError(f"from_dlpack: no dtype has DLPack code {tensor.code}, {tensor.bits} bits")
    if tensor.device_type not in (HOST, PINNED, CUDA, MANAGED):
        raise BufferError(f"from_dlpack: device type {tensor.device_type} is not CPU or CUDA")
    device = "CPU" if tensor.device_type in (HOST, PINNED) else f"CUDA:{tensor.device_id}"
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
    _api("PyCapsule_SetName", ctypes.c_int, c_char_p)(capsule, _USED[name])
    if managed.deleter:
        delete = _Deleter(managed.deleter)
        weakref.finalize(managed, delete, ctypes.addressof(managed)).atexit = False
    writable = not getattr(managed, "flags", 0) & _READ_ONLY
    address = (tensor.data or 0) + tensor.byte_offset
    return Memory(address, shape, strides, dtype, device, managed, writable)
