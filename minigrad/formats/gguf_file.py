"""The GGUF format of llama.cpp, versions 2 and 3. Quantized tensors stay packed."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minigrad.dtype import dtypes
from minigrad.formats.lazy_array import CheckpointError, Fetch, LazyArray, OpenFile, stored_array
from minigrad.formats.packed_array import PackedArray, covering, pack_parts
from minigrad.helpers import round_up
from minigrad.ir.packed import quantized_dtype
from minigrad.tensor import Tensor

_NUMBERS = dict(zip((*range(8), 10, 11, 12), map(np.dtype, "BbHhIif?Qqd"), strict=True))
_STRING, _ARRAY = 8, 9
_PLAIN = {0: dtypes.float32, 1: dtypes.float16, 28: dtypes.float64, 30: dtypes.bfloat16}
_PLAIN |= {24: dtypes.int8, 25: dtypes.int16, 26: dtypes.int32, 27: dtypes.int64}
_UNSUPPORTED = dict(zip((9, 10, 11, 15), "Q8_1 Q2_K Q3_K Q8_K".split(), strict=True))
_UNSUPPORTED |= dict(
    enumerate("IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS".split(), 16)
)
_UNSUPPORTED |= {29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4"}


Table = Callable[[Tensor], Tensor]  # from [blocks, bytes] to [blocks, entries]


class Field(NamedTuple):
    """Some bits of each of a block's codes, from byte `start` on.

    The lowest bits of `run` bytes serve that many codes, then the next bits of the same bytes do.
    """

    start: int
    bits: int
    run: int

    def read(self, blocks: Tensor, weights: int) -> Tensor:
        data = blocks[:, self.start : self.start + weights * self.bits // 8]
        shifts = Tensor.arange(0, 8, self.bits, dtype=dtypes.uint8, device=blocks.device)
        return data.reshape(-1, 1, self.run) >> shifts.reshape(-1, 1) & (1 << self.bits) - 1


class Block(NamedTuple):
    name: str
    nbytes: int
    weights: int
    group_size: int
    fields: tuple[Field, ...]  # the lowest bits first
    tables: dict[str, Table]

    @property
    def halves(self) -> slice:
        """The bytes that are float16 numbers."""
        if not self.fields[0].start:  # Q6_K begins with its codes
            return slice(-2, None)
        return slice(4 if "offsets" in self.tables else 2)


def _half(at: int) -> Table:
    return lambda blocks: blocks[:, at : at + 2].bitcast(dtypes.float16)


def _six_bits(at: int, nibble: int) -> Table:
    """A K-quant's eight scales or minimums. The last four borrow the first four's top bits."""

    def read(blocks: Tensor) -> Tensor:
        first, last = blocks[:, at : at + 4], blocks[:, 12:16] >> 4 * nibble & 15
        return (first & 63).cat(last | first >> 6 << 4, dim=1)

    return read


def _block_types() -> dict[int, Block]:
    scaled = {"scales": _half(0)}
    shifted = {**scaled, "offsets": _half(2)}
    nested = {"scales": _six_bits(4, 0), "scales_step": _half(0)}
    nested |= {"offsets": _six_bits(8, 1), "offsets_step": lambda blocks: -_half(2)(blocks)}
    signed = {"scales": lambda blocks: blocks[:, 192:208].bitcast(dtypes.int8)}
    signed |= {"scales_step": _half(208)}
    return {
        2: Block("Q4_0", 18, 32, 32, (Field(2, 4, 16),), scaled),
        3: Block("Q4_1", 20, 32, 32, (Field(4, 4, 16),), shifted),
        6: Block("Q5_0", 22, 32, 32, (Field(6, 4, 16), Field(2, 1, 1)), scaled),
        7: Block("Q5_1", 24, 32, 32, (Field(8, 4, 16), Field(4, 1, 1)), shifted),
        8: Block("Q8_0", 34, 32, 32, (Field(2, 8, 32),), scaled),
        12: Block("Q4_K", 144, 256, 32, (Field(16, 4, 32),), nested),
        13: Block("Q5_K", 176, 256, 32, (Field(48, 4, 32), Field(16, 1, 32)), nested),
        14: Block("Q6_K", 210, 256, 16, (Field(0, 4, 64), Field(128, 2, 32)), signed),
    }


BLOCKS = _block_types()


def _checked(block: Block, data: LazyArray) -> LazyArray:
    """Refuses blocks whose scales are not numbers, which would spread to every result."""
    halves = data.read().reshape(data.shape[0], -1, block.nbytes)[..., block.halves]
    if not np.isfinite(np.ascontiguousarray(halves).view(np.float16)).all():
        raise CheckpointError(f"a {block.name} block's scale is NaN or infinite")
    return data


def from_blocks(block: Block, raw: LazyArray) -> PackedArray:
    """The matrix whose rows of blocks are the rows of bytes `raw`. The device takes them apart."""
    shape = (raw.shape[0], raw.shape[1] // block.nbytes * block.weights)
    bits = sum(field.bits for field in block.fields)
    zero = "float" if "offsets" in block.tables else "symmetric"

    def window(rows: range, columns: range, device: str) -> dict[str, Tensor]:
        kept, first = covering(columns, block.weights), columns.start % block.weights
        data = raw.run(0, rows).run(1, range(kept.start * block.nbytes, kept.stop * block.nbytes))
        blocks = _checked(block, data).tensor(device=device).reshape(-1, block.nbytes)
        codes, *high = (
            field.read(blocks, block.weights).reshape(len(rows), -1) for field in block.fields
        )
        codes = codes | high[0] << block.fields[0].bits if high else codes
        codes = codes ^ 128 if bits == 8 else codes  # these alone are stored signed

        def table(entries: Tensor) -> Tensor:
            span, every = block.weights // entries.shape[1], entries.reshape(len(rows), -1)
            if len(columns) == len(kept) * block.weights:
                return every
            # Where a cut goes through a block, its step is repeated for each of its pieces.
            piece = max(math.gcd(span, first, len(columns)), min(block.group_size, len(columns)))
            places = np.arange(first, first + len(columns), piece, dtype=np.int32) // span
            return every[:, Tensor(places, device)]

        tables = {name: table(read(blocks)) for name, read in block.tables.items()}
        return pack_parts(bits, codes[:, first : first + len(columns)], tables)

    kind = quantized_dtype(bits, block.group_size, "row", zero, False, dtypes.float32)
    return PackedArray.of(kind, shape, window)


class Entry(NamedTuple):
    """A tensor. With a `block`, `raw` is its bytes, in a row for each of its rows."""

    shape: tuple[int, ...]
    raw: LazyArray
    block: Block | None

    def array(self) -> LazyArray:
        return from_blocks(self.block, self.raw) if self.block else self.raw


_DEEPEST = 8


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
    alignment = metadata.get("general.alignment", 32)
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
