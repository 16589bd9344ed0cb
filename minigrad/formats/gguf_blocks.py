"""GGUF's quantized types: where a block keeps its codes and its scales."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from minigrad.dtype import dtypes
from minigrad.formats.lazy_array import CheckpointError, LazyArray
from minigrad.formats.packed_array import (
    PackedArray,
    codes_of,
    covering,
    pack_parts,
    parts_of,
    table_of,
)
from minigrad.ir.packed import FP4_LEVELS, PLANE_NAMES, QuantizedDType, quantized_dtype
from minigrad.tensor import Tensor

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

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

    def write(self, blocks: np.ndarray, codes: np.ndarray) -> None:
        """Stores the lowest bits of `codes` [blocks, weights]."""
        shifts = np.arange(0, 8, self.bits, dtype=np.uint8)[:, None]
        fields = (codes & (1 << self.bits) - 1).reshape(-1, len(shifts), self.run) << shifts
        data = np.bitwise_or.reduce(fields, 1).reshape(len(blocks), -1)
        blocks[:, self.start : self.start + data.shape[1]] = data


class Block(NamedTuple):
    name: str
    nbytes: int
    weights: int
    group_size: int
    fields: tuple[Field, ...]  # the lowest bits first
    tables: dict[str, Table]
    halves: tuple[int, ...]  # where its float16 numbers begin
    levels: tuple[float, ...] = ()

    @property
    def dtype(self) -> QuantizedDType:
        bits = sum(field.bits for field in self.fields)
        zero = "float" if "offsets" in self.tables else "symmetric"
        code = "table" if self.levels else "integer"
        return quantized_dtype(bits, self.group_size, "row", zero, False, dtypes.float32, code)


def _joined(fields: tuple[Field, ...], blocks: Tensor, count: int) -> Tensor:
    """`count` numbers from each block, whose bits lie in one field or two."""
    low, *high = (field.read(blocks, count).reshape(-1, count) for field in fields)
    return low | high[0] << fields[0].bits if high else low


def _half(at: int) -> Table:
    return lambda blocks: blocks[:, at : at + 2].bitcast(dtypes.float16)


def _six_bits(at: int, nibble: int) -> Table:
    """A K-quant's eight scales or minimums. The last four borrow the first four's top bits."""

    def read(blocks: Tensor) -> Tensor:
        first, last = blocks[:, at : at + 4], blocks[:, 12:16] >> 4 * nibble & 15
        return (first & 63).cat(last | first >> 6 << 4, dim=1)

    return read


def _nested(scales: Table, minimums: Table, at: int) -> dict[str, Table]:
    """Both are in steps of a float16: the one `at` that byte, and the next."""
    tables = {"scales": scales, "scales_step": _half(at), "offsets": minimums}
    return tables | {"offsets_step": lambda blocks: -_half(at + 2)(blocks)}


def _signed(count: int, at: int, *fields: Field) -> dict[str, Table]:
    """Scales of six bits, around 32."""
    return {
        "scales": lambda blocks: _joined(fields, blocks, count).cast(dtypes.int8) - 32,
        "scales_step": _half(at),
    }


def _block_types() -> dict[int, Block]:
    scaled = {"scales": _half(0)}
    shifted = {**scaled, "offsets": _half(2)}
    two = _nested(lambda blocks: blocks[:, :16] & 15, lambda blocks: blocks[:, :16] >> 4, 80)
    three = _signed(16, 108, Field(96, 4, 8), Field(104, 2, 4))
    four = _nested(_six_bits(4, 0), _six_bits(8, 1), 0)
    six = {"scales": lambda blocks: blocks[:, 192:208].bitcast(dtypes.int8)}
    six |= {"scales_step": _half(208)}
    small = _signed(8, 0, Field(4, 4, 1), Field(2, 2, 1))
    powers = {"exponents": lambda blocks: blocks[:, :1]}
    return {
        2: Block("Q4_0", 18, 32, 32, (Field(2, 4, 16),), scaled, (0,)),
        3: Block("Q4_1", 20, 32, 32, (Field(4, 4, 16),), shifted, (0, 2)),
        6: Block("Q5_0", 22, 32, 32, (Field(6, 4, 16), Field(2, 1, 1)), scaled, (0,)),
        7: Block("Q5_1", 24, 32, 32, (Field(8, 4, 16), Field(4, 1, 1)), shifted, (0, 2)),
        8: Block("Q8_0", 34, 32, 32, (Field(2, 8, 32),), scaled, (0,)),
        10: Block("Q2_K", 84, 256, 16, (Field(16, 2, 32),), two, (80, 82)),
        11: Block("Q3_K", 110, 256, 16, (Field(32, 2, 32), Field(0, 1, 32)), three, (108,)),
        12: Block("Q4_K", 144, 256, 32, (Field(16, 4, 32),), four, (0, 2)),
        13: Block("Q5_K", 176, 256, 32, (Field(48, 4, 32), Field(16, 1, 32)), four, (0, 2)),
        14: Block("Q6_K", 210, 256, 16, (Field(0, 4, 64), Field(128, 2, 32)), six, (208,)),
        20: Block("IQ4_NL", 18, 32, 32, (Field(2, 4, 16),), scaled, (0,), _IQ4_LEVELS),
        23: Block("IQ4_XS", 136, 256, 32, (Field(8, 4, 16),), small, (0,), _IQ4_LEVELS),
        39: Block("MXFP4", 17, 32, 32, (Field(1, 4, 16),), powers, (), FP4_LEVELS),
    }


BLOCKS = _block_types()
WRITTEN = {
    block.name: block
    for block in BLOCKS.values()
    if block.name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K")
}


def _checked(block: Block, data: LazyArray) -> LazyArray:
    """Refuses blocks whose scales are not numbers, which would spread to every result."""
    blocks = data.read().reshape(data.shape[0], -1, block.nbytes)
    if block.halves:
        invalid = blocks[..., [at + 1 for at in block.halves]] & 0x7C == 0x7C
    else:
        invalid = blocks[..., 0] == 0xFF
    if invalid.any():
        raise CheckpointError(f"a {block.name} block's scale is NaN or infinite")
    return data


def from_blocks(block: Block, raw: LazyArray) -> PackedArray:
    """The matrix whose rows of blocks are the rows of bytes `raw`. The device takes them apart."""
    shape = (raw.shape[0], raw.shape[1] // block.nbytes * block.weights)
    bits = block.dtype.bits

    def window(rows: range, columns: range, device: str) -> dict[str, Tensor]:
        kept, first = covering(columns, block.weights), columns.start % block.weights
        data = raw.run(0, rows).run(1, range(kept.start * block.nbytes, kept.stop * block.nbytes))
        blocks = _checked(block, data).tensor(device=device).reshape(-1, block.nbytes)
        codes = _joined(block.fields, blocks, block.weights).reshape(len(rows), -1)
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
        if block.levels:
            tables["levels"] = Tensor(block.levels, device, dtypes.float32)
        return pack_parts(bits, codes[:, first : first + len(columns)], tables)

    return PackedArray.of(block.dtype, shape, window)


def block_for(weight: Tensor) -> Block:
    """The type that holds a quantized weight, if its scales and offsets are rounded to float16."""
    kind, parts, inputs = weight.dtype, parts_of(weight), weight.shape[1]
    assert isinstance(kind, QuantizedDType)
    steps = {parts[key].numel() * 256 for key in parts if key in ("scales_step", "offsets_step")}
    nested = steps == {weight.numel()} and len(parts.keys() - PLANE_NAMES) == 4
    suffix = "K" if nested else "0" if kind.zero == "symmetric" else "1"
    block = WRITTEN.get(f"Q{kind.bits}_{suffix}")
    plain = kind.code == "integer" and kind.grouping == "row" and not kind.act_order
    if not block or not plain or kind.group_size % block.group_size:
        raise ValueError(
            f"none of the GGUF types that are written ({', '.join(WRITTEN)}) holds {kind}"
        )
    if inputs % block.weights:
        raise ValueError(f"its {inputs} inputs are not whole {block.name} blocks")
    return block


def _six_bit_bytes(scales: np.ndarray, minimums: np.ndarray) -> np.ndarray:
    """The inverse of `_six_bits`."""
    firsts = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, minimums)]
    return np.hstack([*firsts, scales[:, 4:] & 15 | minimums[:, 4:] << 4])


def to_blocks(block: Block, weight: Tensor) -> np.ndarray:
    """A row of bytes for each row of a weight whose `block_for` is this."""
    kind, parts, codes = weight.dtype, parts_of(weight), codes_of(weight)
    assert isinstance(kind, QuantizedDType)
    codes = codes.reshape(-1, block.weights) ^ np.uint8(128 * (kind.bits == 8))
    blocks = np.zeros((len(codes), block.nbytes), np.uint8)
    for field in block.fields:
        field.write(blocks, codes)
        codes = codes >> field.bits
    if "scales_step" in block.tables:
        whole = (parts[name].numpy().reshape(-1, 8) for name in ("scales", "offsets"))
        blocks[:, 4:16] = _six_bit_bytes(*whole)
        halves = [parts["scales_step"].numpy(), -parts["offsets_step"].numpy()]
    else:
        halves = [table_of(weight, "scales")]
        if "offsets" in parts:
            halves.append(table_of(weight, "offsets"))
        elif "zeros" in parts:
            halves.append(-table_of(weight, "zeros") * halves[0])
        groups = np.arange(0, weight.shape[1], block.weights) // kind.group_size
        halves = [each[:, groups] for each in halves]
    for at, values in zip(block.halves, halves, strict=True):
        if not (np.abs(values) <= np.finfo(np.float16).max).all():
            raise ValueError("GGUF's scales are float16, and these are too large for it")
        blocks[:, at : at + 2] = values.astype(np.float16).reshape(-1, 1).view(np.uint8)
    return blocks.reshape(weight.shape[0], -1)
