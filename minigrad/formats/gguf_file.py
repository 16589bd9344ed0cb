"""The GGUF format of llama.cpp, versions 2 and 3. Quantized tensors stay packed."""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from minigrad.atomic import atomic_write
from minigrad.dtype import dtypes
from minigrad.formats.gguf_blocks import BLOCKS, Block, from_blocks
from minigrad.formats.lazy_array import CheckpointError, Fetch, LazyArray, OpenFile, stored_array
from minigrad.helpers import round_up
from minigrad.tensor import Tensor

_NUMBERS = dict(zip((*range(8), 10, 11, 12), map(np.dtype, "BbHhIif?Qqd"), strict=True))
_STRING, _ARRAY = 8, 9
_PLAIN = {0: dtypes.float32, 1: dtypes.float16, 28: dtypes.float64, 30: dtypes.bfloat16}
_PLAIN |= {24: dtypes.int8, 25: dtypes.int16, 26: dtypes.int32, 27: dtypes.int64}
_UNSUPPORTED = {9: "Q8_1", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S"}
_UNSUPPORTED |= {21: "IQ3_S", 22: "IQ2_S", 29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 40: "NVFP4"}


class Entry(NamedTuple):
    """A tensor. With a `block`, `raw` is its bytes, in a row for each of its rows."""

    shape: tuple[int, ...]
    raw: LazyArray
    block: Block | None

    def array(self) -> LazyArray:
        return from_blocks(self.block, self.raw) if self.block else self.raw


_DEEPEST, _ALIGNMENT = 8, 32


class _Reader:
    def __init__(self, data: np.ndarray) -> None:
        self.data, self.position = data.data, 0

    def take(self, count: int) -> memoryview:
        if count > len(self.data) - self.position:
            raise ValueError(f"it is cut short: {len(self.data)} bytes end inside its header")
        self.position += count
        return self.data[self.position - count : self.position]

    def integer(self, size: int = 8) -> int:
        return int.from_bytes(self.take(size), "little")

    def string(self) -> str:
        return str(self.take(self.integer()), "utf-8", "replace")

    def values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        if kind in _NUMBERS:
            return np.frombuffer(
                self.take(count * _NUMBERS[kind].itemsize), _NUMBERS[kind]
            ).tolist()
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind == _ARRAY:
            if depth == _DEEPEST:
                raise ValueError(f"its metadata nests arrays more than {_DEEPEST} deep")
            return [self.values(self.integer(4), self.integer(), depth + 1) for _ in range(count)]
        raise ValueError(f"it has a value of the unknown type {kind}")


def _parse(size: int, read: Fetch) -> tuple[dict[str, Any], dict[str, Entry]]:
    reader = _Reader(read(0, size))
    if (magic := bytes(reader.take(min(size, 4)))) != b"GGUF":
        raise ValueError(f"it begins with {magic!r}, not b'GGUF'")
    if (version := reader.integer(4)) not in (2, 3):
        raise ValueError(f"its version is {version}, and only little-endian 2 and 3 are supported")
    tensor_count, metadata = reader.integer(), {}
    for _ in range(reader.integer()):
        if (key := reader.string()) in metadata:
            raise ValueError(f"it has the key {key[:200]!r} twice")
        metadata[key] = reader.values(reader.integer(4), 1)[0]
    described = {}
    for _ in range(tensor_count):
        name, rank = reader.string(), reader.integer(4)
        if name in described or rank > 8:
            raise ValueError(
                f"it has {name[:200]!r} {f'with {rank} axes' if rank > 8 else 'twice'}"
            )
        described[name] = reader.values(10, rank)[::-1], reader.integer(4), reader.integer()
    alignment = metadata.get("general.alignment", _ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise ValueError(f"its general.alignment is {alignment!r}")
    first = round_up(reader.position, alignment)

    def entry(name: str, shape: tuple[int, ...], kind: int, start: int) -> Entry:
        block, stored, dtype = BLOCKS.get(kind), shape, _PLAIN.get(kind, dtypes.uint8).numpy
        if block is None and kind not in _PLAIN:
            known = ", ".join(["F32", "F16", "BF16", *(each.name for each in BLOCKS.values())])
            label = _UNSUPPORTED.get(kind, f"number {kind}")
            raise ValueError(f"{name} has the type {label}, which is not supported, only {known}")
        if block:
            if not shape or not all(shape) or shape[-1] % block.weights:
                raise ValueError(f"{name} has shape {shape}, not whole {block.name} blocks")
            stored = (math.prod(shape[:-1]), shape[-1] // block.weights * block.nbytes)
        count = math.prod(stored) * dtype.itemsize
        if start + count > size:
            raise ValueError(f"it is cut short: {size} bytes, and {name} ends at {start + count}")
        return Entry(shape, stored_array(read, start, dtype, stored), block)

    return metadata, {
        name: entry(name[:200], tuple(shape), kind, first + offset)
        for name, (shape, kind, offset) in described.items()
    }


def read_gguf(source: str | os.PathLike[str] | Tensor) -> tuple[dict[str, Any], dict[str, Entry]]:
    """The metadata and the tensors of a file, or of its bytes. No tensor is read yet."""
    if isinstance(source, Tensor):
        data = source.flatten().bitcast(dtypes.uint8).numpy()
        name, size, read = "the tensor", data.size, lambda start, count: data[start : start + count]
    else:
        file = OpenFile(source)
        name, size, read = file.path, file.size, file.bytes
    try:
        return _parse(size, read)
    except ValueError as error:
        raise CheckpointError(f"cannot read {name} as GGUF: {error}") from None


def gguf_load(tensor: str | os.PathLike[str] | Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A GGUF file's metadata and tensors, given its path or its bytes."""
    metadata, entries = read_gguf(tensor)
    device = tensor.device if isinstance(tensor, Tensor) else None
    tensors = {}
    for name, entry in entries.items():
        try:
            tensors[name] = entry.array().tensor(device=device).reshape(entry.shape)
        except CheckpointError as error:
            raise CheckpointError(f"cannot read {name[:200]} in {tensor}: {error}") from None
    return metadata, tensors


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(data := text.encode())) + data


def _typed(value: Any) -> bytes:
    """Text, a list of texts, an array, or a number of the width that llama.cpp expects."""
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _string(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_string, value))
    array = np.asarray(value, {int: np.uint32, float: np.float32}.get(type(value)))
    kind = next(kind for kind, dtype in _NUMBERS.items() if dtype == array.dtype)
    head = struct.pack("<IIQ", _ARRAY, kind, array.size) if array.ndim else struct.pack("<I", kind)
    return head + array.tobytes()


def write_gguf(
    path: str | os.PathLike[str], metadata: Mapping[str, Any], entries: Mapping[str, Entry]
) -> None:
    """Reads one tensor at a time. `path` changes only once the new file is whole."""
    header = [b"GGUF", struct.pack("<IQQ", 3, len(entries), len(metadata))]
    header += [_string(key) + _typed(value) for key, value in metadata.items()]
    kinds = {block.name: kind for kind, block in BLOCKS.items()}
    kinds |= {dtype.name: kind for kind, dtype in _PLAIN.items()}
    offset = 0
    for name, (shape, raw, block) in entries.items():
        kind = kinds[block.name if block else raw.dtype.name]
        layout = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset)
        header.append(_string(name) + layout)
        offset += round_up(math.prod(raw.shape) * raw.dtype.itemsize, _ALIGNMENT)
    with atomic_write(path) as file:
        file.writelines(header)
        for entry in entries.values():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            file.write(np.ascontiguousarray(entry.raw.read()).reshape(-1).view(np.uint8).data)
        file.write(bytes(-file.tell() % _ALIGNMENT))
