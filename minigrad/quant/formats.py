"""The tensors of GPTQ and AWQ checkpoints, to and from quantized weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from minigrad.dtype import DTypeLike, dtypes, from_numpy
from minigrad.formats import bit_streams
from minigrad.formats.lazy_array import CheckpointError, LazyArray
from minigrad.formats.packed_array import (
    PackedArray,
    codes_of,
    covering,
    pack_parts,
    parts_of,
    table_of,
)
from minigrad.helpers import ceil_div
from minigrad.ir.packed import QuantizedDType, quantized_dtype
from minigrad.quant.layers import check_choice, check_count
from minigrad.tensor import Tensor

GPTQ_BITS = (2, 3, 4, 8)
# gptqmodel is v1 as GPTQModel writes it: one subtraction for a whole word of zeros.
GPTQ_FORMATS = ("gptq", "gptq_v2", "gptqmodel")
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's columns is


def _held(value: Any) -> LazyArray:
    """A tensor's or an array's present elements as a lazy array."""
    array = value._read() if isinstance(value, Tensor) else np.array(value)
    return LazyArray(array.dtype, array.shape, lambda: array)


def _check_rank(name: str, array: LazyArray, rank: int, words: bool = False) -> None:
    fits = array.dtype.name in ("int32", "uint32") if words else True
    if len(array.shape) != rank or not all(array.shape) or not fits:
        wanted = f"{'an int32' if words else 'a'} {'matrix' if rank == 2 else 'vector'}"
        raise ValueError(f"{name} must be {wanted}, and is {array.dtype}{list(array.shape)}")


def _scales(name: str, scales: LazyArray, groups: range, outputs: range, device: str) -> Tensor:
    array = scales.run(0, groups).run(1, outputs).read()
    if "float" not in array.dtype.name or not np.isfinite(array.astype(np.float32)).all():
        raise CheckpointError(f"{name} must be finite floats, and these {array.dtype} ones are not")
    return Tensor(array, device).T


def expect_shape(name: str, array: LazyArray, shape: tuple[int, ...], why: str) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but {why} need {shape}")


def _tensor(array: PackedArray, qweight: Any, scales: LazyArray, dtype: Any, device: Any) -> Tensor:
    beside = qweight.device if isinstance(qweight, Tensor) else None
    saved = from_numpy(scales.dtype) if "float" in scales.dtype.name else None
    return array.tensor(dtype or saved, device or beside)


def stored_order(groups: np.ndarray, count: int) -> tuple[int, np.ndarray | None]:
    """The group size and, unless the inputs are grouped as they stand, their order by group."""
    if groups.dtype.kind not in "iu" or groups.min() < 0 or groups.max() >= count:
        raise ValueError(f"g_idx must be whole numbers below the {count} groups of the scales")
    sizes = np.bincount(groups := groups.astype(np.int64), minlength=count)
    size = int(sizes.max())
    if sizes[-1] and np.array_equal(groups, np.arange(len(groups)) // size):
        return size, None
    inputs = np.argsort(groups, kind="stable")
    within = np.arange(len(groups)) - (np.cumsum(sizes) - sizes)[groups[inputs]]
    # Groups that have fewer members than others are filled out with columns that no input has.
    order = np.full((count - 1) * size + max(sizes[-1], 1), -1, np.int32)
    order[groups[inputs] * size + within] = inputs
    return size, order


def _check_version(name: str, qzeros: LazyArray, bits: int, outputs: range, form: str) -> None:
    """Refuses the other version's symmetric zeros, which would move every weight by a step."""
    other, less = ("gptq", 1) if form == "gptq_v2" else ("gptq_v2", 0)
    wrong = bit_streams.write(np.full((1, 32), (1 << bits - 1) - less, np.uint8), bits)[0]
    words = covering(range(outputs.start * bits, outputs.stop * bits), 32)
    if (qzeros.run(1, words).read().view(np.int32) == wrong[np.array(words) % bits]).all():
        raise CheckpointError(
            f"{name} are the symmetric zeros of checkpoint_format {other!r}, unlike its config"
        )


def gptq_array(
    qweight: LazyArray,
    qzeros: LazyArray,
    scales: LazyArray,
    g_idx: LazyArray | None = None,
    *,
    bits: int,
    group_size: int | None,
    checkpoint_format: str,
    symmetric: bool = False,
    prefix: str = "",
) -> PackedArray:
    """Checks a GPTQ layer, of which it reads only `g_idx`. `prefix` names it in later errors."""
    check_choice("bits", bits, GPTQ_BITS)
    check_choice("checkpoint_format", checkpoint_format, GPTQ_FORMATS)
    if group_size not in (None, -1):
        check_count("group_size", group_size)
    _check_rank("scales", scales, 2)
    _check_rank("qweight", qweight, 2, True)
    _check_rank("qzeros", qzeros, 2, True)
    count, outputs = scales.shape
    if g_idx is None:
        inputs = qweight.shape[0] * 32 // bits
        size = inputs if group_size == -1 else group_size or ceil_div(inputs, count)
        if group_size is None and inputs % count:
            raise ValueError(
                f"{count} groups do not divide {inputs} inputs; give g_idx or group_size"
            )
        groups = np.arange(inputs) // size
    else:
        _check_rank("g_idx", g_idx, 1)
        groups = g_idx.read()
    inputs = len(groups)
    why = f"{inputs} inputs and {outputs} outputs at {bits} bits"
    expect_shape("qweight", qweight, (ceil_div(inputs * bits, 32), outputs), why)
    expect_shape("qzeros", qzeros, (count, ceil_div(outputs * bits, 32)), f"{count} groups, {why}")
    if group_size is not None:
        wanted = 1 if group_size == -1 else ceil_div(inputs, group_size)
        expect_shape("scales", scales, (wanted, outputs), f"groups of {group_size}, {why}")
    size, order = stored_order(groups, count)
    whole_words = checkpoint_format == "gptqmodel" and bits != 3
    added = 0xFFFFFFFF // ((1 << bits) - 1) * whole_words

    def window(rows: range, columns: range, device: str) -> dict[str, Tensor]:
        kept = covering(columns, size) if order is None else range(count)
        if symmetric:
            _check_version(f"{prefix}qzeros", qzeros.run(0, kept), bits, rows, checkpoint_format)
        points = bit_streams.read(qzeros.run(0, kept), 1, bits, rows, device, added=added)
        if checkpoint_format != "gptq_v2" and not whole_words:
            points = (points + 1) & (1 << bits) - 1
        tables = {"scales": _scales(f"{prefix}scales", scales, kept, rows, device)}
        tables["zeros"], places = points.T, None
        if order is not None:
            tables["order"] = Tensor(order, device)
            places = tables["order"].maximum(0)
        codes = bit_streams.read(qweight.run(1, rows), 0, bits, columns, device, places)
        return pack_parts(bits, codes, tables)

    kind = quantized_dtype(bits, size, "row", "integer", order is not None, dtypes.float32)
    return PackedArray.of(kind, (outputs, inputs), window)


def from_gptq(
    qweight: Any,
    qzeros: Any,
    scales: Any,
    g_idx: Any = None,
    bits: int = 4,
    *,
    group_size: int | None = None,
    checkpoint_format: str = "gptq",
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """The weight [outputs, inputs] that a GPTQ layer's tensors or arrays hold.

    `group_size` is needed only without `g_idx`, when the last group is short.
    """
    scales = _held(scales)
    array = gptq_array(
        _held(qweight),
        _held(qzeros),
        scales,
        None if g_idx is None else _held(g_idx),
        bits=bits,
        group_size=group_size,
        checkpoint_format=checkpoint_format,
    )
    return _tensor(array, qweight, scales, dtype, device)


def awq_array(
    qweight: LazyArray, qzeros: LazyArray | None, scales: LazyArray, prefix: str = ""
) -> PackedArray:
    """Checks an AWQ layer, and reads none of it. `prefix` names it in later errors."""
    _check_rank("scales", scales, 2)
    _check_rank("qweight", qweight, 2, True)
    (count, outputs), inputs = scales.shape, qweight.shape[0]
    if inputs % count or outputs % 8:
        raise ValueError(f"scales of shape {scales.shape} do not fit a qweight of {qweight.shape}")
    expect_shape("qweight", qweight, (inputs, outputs // 8), f"{outputs} outputs")
    if qzeros is not None:
        _check_rank("qzeros", qzeros, 2, True)
        expect_shape(
            "qzeros", qzeros, (count, outputs // 8), f"{count} groups and {outputs} outputs"
        )

    def window(rows: range, columns: range, device: str) -> dict[str, Tensor]:
        own = np.array(rows, np.int32)
        places = own // 8 * 8 + np.array(_AWQ_NIBBLES, np.int32)[own % 8]
        spanned = range(rows.start // 8 * 8, rows.stop)
        picks = Tensor(places - spanned.start, device)

        def values(stream: LazyArray) -> Tensor:
            return bit_streams.read(stream, 1, 4, spanned, device, picks).T

        kept = covering(columns, inputs // count)
        tables = {"scales": _scales(f"{prefix}scales", scales, kept, rows, device)}
        if qzeros is not None:
            tables["zeros"] = values(qzeros.run(0, kept))
        return pack_parts(4, values(qweight.run(0, columns)), tables)

    zero = "symmetric" if qzeros is None else "integer"
    kind = quantized_dtype(4, inputs // count, "row", zero, False, dtypes.float32)
    return PackedArray.of(kind, (outputs, inputs), window)


def from_awq(
    qweight: Any,
    qzeros: Any,
    scales: Any,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """The weight [outputs, inputs] that a 4-bit AWQ GEMM layer holds. No zeros: symmetric."""
    scales = _held(scales)
    array = awq_array(_held(qweight), None if qzeros is None else _held(qzeros), scales)
    return _tensor(array, qweight, scales, dtype, device)


def check_gptq_dtype(dtype: QuantizedDType) -> None:
    plain = dtype.grouping == "row" and dtype.zero != "float" and dtype.code == "integer"
    if dtype.bits not in GPTQ_BITS or not plain:
        raise ValueError(
            "the GPTQ format has 2, 3, 4 or 8 bits, groups along rows and integer zeros, "
            f"not {dtype}"
        )


def gptq_zeros(weight: Tensor) -> np.ndarray:
    """A weight's zeros [outputs, groups]. One that the GPTQ format cannot hold is refused."""
    dtype, parts = weight.dtype, parts_of(weight)
    assert isinstance(dtype, QuantizedDType)
    check_gptq_dtype(dtype)
    if "zeros" in parts:
        return parts["zeros"].numpy().reshape(weight.shape[0], -1)
    groups = parts["scales"].numel() // weight.shape[0]
    return np.full((weight.shape[0], groups), 1 << dtype.bits - 1, np.uint8)


def to_gptq(weight: Tensor, checkpoint_format: str = "gptq_v2") -> dict[str, np.ndarray]:
    """`qweight`, `qzeros`, `scales` (rounded to float16) and `g_idx`, as `from_gptq` takes them."""
    check_choice("checkpoint_format", checkpoint_format, GPTQ_FORMATS[:2])
    zeros, dtype, inputs = gptq_zeros(weight), weight.dtype, weight.shape[1]
    assert isinstance(dtype, QuantizedDType)
    if checkpoint_format == "gptq":
        if not zeros.all():
            raise ValueError("the format 'gptq' cannot hold a zero point of 0; write 'gptq_v2'")
        zeros = zeros - 1
    order = parts_of(weight)["order"].numpy() if dtype.act_order else np.arange(inputs)
    places = np.flatnonzero(order >= 0)[np.argsort(order[order >= 0])]
    codes, scales = codes_of(weight), table_of(weight, "scales")
    with np.errstate(over="ignore"):
        scales = scales.astype(np.float16)
    if not np.isfinite(scales).all():
        raise ValueError("the GPTQ format's scales are float16, and these are too large for it")
    return {
        "qweight": np.ascontiguousarray(bit_streams.write(codes[:, places], dtype.bits).T),
        "qzeros": np.ascontiguousarray(bit_streams.write(zeros.T, dtype.bits)),
        "scales": np.ascontiguousarray(scales.T),
        "g_idx": (places // dtype.group_size).astype(np.int32),
    }
