"""The safetensors format: a u64 header length, a JSON header, then the tensors' bytes."""

from __future__ import annotations

import json
import math
import os
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from minigrad.dtype import DType, dtypes, from_numpy, numpy_dtype
from minigrad.formats.lazy_array import CheckpointError, LazyArray, OpenFile
from minigrad.formats.packed_array import METADATA_KEY, put_together, take_apart
from minigrad.helpers import atomic_write, round_up
from minigrad.tensor import Tensor

FilePath = str | os.PathLike[str]

MAX_HEADER_BYTES = 100_000_000
MAX_RANK = 32
MAX_ELEMENTS = 1 << 56  # of the non-empty axes, so that NumPy can describe any empty tensor
# In the metadata of a file that was saved from FP8 tensors. Without it they load as bfloat16.
FP8_KEY = "minigrad.fp8"

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_brief = reprlib.repr


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise ValueError(f"the header has {key[:200]!r} twice")
        entries[key] = value
    return entries


def _are_counts(values: Any) -> bool:
    return isinstance(values, list) and all(type(n) is int and n >= 0 for n in values)


def _span(name: str, entry: Any) -> tuple[int, int]:
    """Checks one tensor's entry, and gives where its bytes begin and end."""
    if not isinstance(entry, dict):
        raise ValueError(f"the entry of {name!r} is {_brief(entry)}, not an object")
    dtype, shape, offsets = (entry.get(key) for key in ("dtype", "shape", "data_offsets"))
    if not isinstance(dtype, str) or dtype not in _DTYPES:
        raise ValueError(f"{name!r} has dtype {_brief(dtype)}; the dtypes are {', '.join(_DTYPES)}")
    if not isinstance(shape, list) or not _are_counts(shape) or len(shape) > MAX_RANK:
        raise ValueError(f"{name!r} has shape {_brief(shape)}, not up to {MAX_RANK} sizes")
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ValueError(f"{name!r} has the impossibly large shape {_brief(shape)}")
    if not isinstance(offsets, list) or not _are_counts(offsets) or len(offsets) != 2:
        raise ValueError(f"{name!r} has data_offsets {_brief(offsets)}, not a begin and an end")
    needed = math.prod(shape) * numpy_dtype(_DTYPES[dtype]).itemsize
    if offsets[1] - offsets[0] != needed:
        raise ValueError(f"{name!r} is {dtype}{shape}, {needed} bytes, but spans {_brief(offsets)}")
    return offsets[0], offsets[1]


def _parse(file: OpenFile) -> tuple[int, dict[str, Any]]:
    opening = file.bytes(0, min(file.size, 32)).tobytes()
    if opening.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer; fetch the weights with `git lfs pull`")
    length = int.from_bytes(opening[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise ValueError(f"its header claims {length} bytes, and the limit is {MAX_HEADER_BYTES}")
    if 8 + length > file.size:
        raise ValueError(f"it is cut short: {file.size} bytes, and the header needs {8 + length}")
    text = file.bytes(8, length).tobytes().decode("utf-8")
    if not text.startswith("{"):
        raise ValueError("its header is not a JSON object")
    header = json.loads(text, object_pairs_hook=_without_duplicates)
    metadata = header.get("__metadata__") or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise ValueError(f"__metadata__ must map strings to strings, and is {_brief(metadata)}")
    spans = [(_span(k[:200], entry), k[:200]) for k, entry in header.items() if k != "__metadata__"]
    position, available = 0, file.size - 8 - length
    for (begin, end), name in sorted(spans):
        if begin != position:
            problem = "leaves a gap after" if begin > position else "overlaps"
            raise ValueError(f"{name!r} {problem} the tensor before it")
        position = end
    if position != available:
        problem = "it is cut short" if position > available else "it has bytes left over"
        raise ValueError(f"{problem}: the tensors take {position} bytes, and it has {available}")
    return 8 + length, header


def _read_header(file: OpenFile) -> tuple[int, dict[str, Any]]:
    try:
        return _parse(file)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{file.path} is not a valid safetensors file: {error}") from None


def read_safetensors(path: FilePath) -> dict[str, LazyArray]:
    """Checks the whole header, and reads no tensor yet."""
    file = OpenFile(path)
    start, header = _read_header(file)

    def array(name: str, shape: tuple[int, ...]) -> LazyArray:
        entry = header[name]
        return file.array(
            start + entry["data_offsets"][0], numpy_dtype(_DTYPES[entry["dtype"]]), shape
        )

    arrays = {n: array(n, tuple(e["shape"])) for n, e in header.items() if n != "__metadata__"}
    quantized = (header.get("__metadata__") or {}).get(METADATA_KEY)
    return arrays if quantized is None else put_together(arrays, quantized, file.path, array)


def safe_load(fn: FilePath) -> dict[str, Tensor]:
    """The file's tensors. Each is read from the disk when it is first used."""
    keeps = FP8_KEY in (_read_header(OpenFile(fn))[1].get("__metadata__") or {})
    return {
        name: array.tensor(from_numpy(array.dtype) if keeps and array.dtype.itemsize == 1 else None)
        for name, array in read_safetensors(fn).items()
    }


def safe_load_metadata(fn: FilePath) -> tuple[Tensor, int, dict[str, Any]]:
    """The file's bytes (not yet read), the place where the data starts, and the header."""
    file = OpenFile(fn)
    return file.array(0, dtypes.uint8.numpy, (file.size,)).tensor(), *_read_header(file)


def safe_save(
    tensors: Mapping[str, Tensor | np.ndarray | LazyArray],
    fn: FilePath,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes one tensor at a time; `fn` changes only once the new file is whole.

    The format's metadata holds only strings, so any other value is stored as its JSON text.
    """
    if not isinstance(tensors, Mapping):
        kind = type(tensors).__name__
        raise TypeError(f"safe_save: got a {kind}; pass a dict, such as get_state_dict(model)")
    header: dict[str, Any] = {}
    if any(isinstance(each, Tensor) and each.dtype.is_fp8 for each in tensors.values()):
        metadata = {**(metadata or {}), FP8_KEY: "1"}
    tensors, quantized = take_apart(tensors)
    if metadata := {**(metadata or {}), **quantized}:
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in metadata.items()}
        header["__metadata__"] = texts
    kinds = {}
    for name, tensor in tensors.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise ValueError(f"safe_save: {name!r} cannot name a tensor")
        if not isinstance(tensor, Tensor | np.ndarray | LazyArray):
            raise TypeError(f"safe_save: {name!r} is a {type(tensor).__name__}, not a Tensor")
        dtype: Any = tensor.dtype
        kinds[name] = dtype.numpy if isinstance(dtype, DType) else dtype
        if kinds[name].name not in _NAMES or not kinds[name].isnative:
            raise TypeError(f"safe_save: safetensors cannot hold {name!r}, which is {dtype}")
        header[name] = {"dtype": _NAMES[kinds[name].name], "shape": list(tensor.shape)}
    # Wide types go first, so that every tensor is aligned.
    order, position = sorted(tensors, key=lambda name: -kinds[name].itemsize), 0
    for name in order:
        end = position + math.prod(tensors[name].shape) * kinds[name].itemsize
        header[name]["data_offsets"], position = [position, end], end
    text = json.dumps(header, separators=(",", ":")).encode()
    text = text.ljust(round_up(len(text), 8))
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"safe_save: the header has {len(text)} bytes, over {MAX_HEADER_BYTES}")
    with atomic_write(fn) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in order:
            tensor = tensors[name]
            array = tensor._read() if isinstance(tensor, Tensor) else tensor
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
