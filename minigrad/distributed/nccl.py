"""Every call into NCCL."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
from ctypes import c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from minigrad.distributed.job import DistributedError, job
from minigrad.dtype import DType

_LIBRARY = "libnccl.so.2"
# In the order of ncclDataType_t.
_TYPES = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16".split()
_BYTES, _SUM = _TYPES.index("uint8"), 0


class _UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


@functools.cache
def library() -> ctypes.CDLL:
    """From NVIDIA's wheel if that is installed, and otherwise the system's."""
    wheels = importlib.util.find_spec("nvidia")
    folders = (wheels and wheels.submodule_search_locations) or ()
    paths = [Path(folder, "nccl", "lib", _LIBRARY) for folder in folders]
    try:
        nccl = ctypes.CDLL(next((str(path) for path in paths if path.is_file()), _LIBRARY))
    except OSError as error:
        advice = 'run `pip install ".[nccl]"`, or install nvidia-nccl-cu12 for CUDA 12'
        raise DistributedError(f"NCCL is not available ({error}); {advice}") from None
    data: list[Any] = [c_void_p, c_void_p, c_size_t, c_int]
    queue = [c_void_p, c_void_p]  # the communicator and the stream
    nccl.ncclAllReduce.argtypes = nccl.ncclBroadcast.argtypes = [*data, c_int, *queue]
    nccl.ncclReduceScatter.argtypes = [*data, c_int, *queue]
    nccl.ncclAllGather.argtypes = [*data, *queue]
    nccl.ncclCommInitRank.argtypes = [c_void_p, c_int, _UniqueId, c_int]
    nccl.ncclGetErrorString.restype = ctypes.c_char_p
    return nccl


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        meaning = library().ncclGetErrorString(status).decode()
        raise DistributedError(f"{name}: {meaning} (NCCL_DEBUG=WARN gives the details)")


class Communicator:
    """All ranks, each with a GPU of its own. It lasts as long as the process, as graphs may."""

    def __init__(self, driver: Any) -> None:
        self.driver, self.handle = driver, c_void_p()
        identity, ranks = _UniqueId(), job()
        if ranks.rank == 0:
            _call("ncclGetUniqueId", ctypes.byref(identity))
        identity = _UniqueId.from_buffer_copy(ranks.world.bcast(bytes(identity)))
        with driver.current():
            _call("ncclCommInitRank", ctypes.byref(self.handle), ranks.size, identity, ranks.rank)

    def queue(
        self, kind: str, source: int, output: int, count: int, dtype: DType, root: int
    ) -> None:
        nbytes = count * dtype.itemsize
        with self.driver.current() as stream:
            if kind == "all_reduce":
                name, data = "ncclAllReduce", [count, _TYPES.index(dtype.name), _SUM]
            elif kind == "reduce_scatter":
                each = count // job().size
                name, data = "ncclReduceScatter", [each, _TYPES.index(dtype.name), _SUM]
            elif kind == "all_gather":
                name, data = "ncclAllGather", [nbytes, _BYTES]
            else:
                name, data = "ncclBroadcast", [nbytes, _BYTES, root]
            _call(name, source, output, *data, self.handle, stream)


communicator = functools.cache(Communicator)
