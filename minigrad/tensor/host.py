"""Python and NumPy data on its way into a Tensor."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from minigrad.dtype import DType, dtypes, from_numpy
from minigrad.ir.interpreter import cast
from minigrad.tensor import dlpack


def to_array(data: Any, dtype: DType | None) -> np.ndarray:
    """`data` as a contiguous array of `dtype`, or of the dtype that it gets by default."""
    if isinstance(data, os.PathLike):
        data = Path(data).read_bytes()
    if isinstance(data, bytes | bytearray | memoryview):
        return np.frombuffer(data, (dtype or dtypes.uint8).numpy)
    if hasattr(data, "__array__"):  # NumPy's arrays and scalars, and those of other libraries
        array = _foreign(data)
        dtype = dtype or from_numpy(array.dtype)
    elif data is None or isinstance(data, list | tuple | range):
        array = _from_lists([] if data is None else data)
        if dtype is None:
            dtype = {"b": dtypes.bool, "i": dtypes.default_int, "u": dtypes.default_int}.get(
                array.dtype.kind, dtypes.default_float
            )
            if dtype.is_int and array.size and not _fits(array, dtype):
                dtype = dtypes.int64 if _fits(array, dtypes.int64) else dtypes.uint64
    else:
        raise TypeError(f"Tensor: cannot make a tensor from a {type(data).__name__}")
    if array.dtype != dtype.numpy:
        with np.errstate(all="ignore"):
            array = array.astype(from_numpy(array.dtype).numpy, copy=False)
            array = array.astype(np.float16) if dtype is dtypes.float16 else cast(array, dtype)
    return np.asarray(array, order="C")


def _foreign(data: Any) -> np.ndarray:
    try:
        return np.asarray(data)
    except TypeError:  # PyTorch refuses the dtypes that NumPy lacks
        if not hasattr(data, "__dlpack__") or data.__dlpack_device__()[0] != dlpack.HOST:
            raise
    memory = dlpack.from_capsule(data.__dlpack__())
    return memory.as_array(np.dtype(f"u{memory.dtype.itemsize}")).view(memory.dtype.numpy)


def _fits(array: np.ndarray, dtype: DType) -> bool:
    return dtype.min <= int(array.min()) and int(array.max()) <= dtype.max


def _from_lists(data: Any) -> np.ndarray:
    first = data
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if hasattr(first, "realize"):
        raise TypeError("Tensor: the list holds tensors; join them with Tensor.stack")
    try:
        array = np.array(data)
    except ValueError as error:
        raise ValueError(f"Tensor: the nested lists have unequal lengths ({error})") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"Tensor: the list holds {array.dtype} items, not numbers of at most 64 bits"
        )
    return array
