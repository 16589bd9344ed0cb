"""The tensors of GPTQ and AWQ checkpoints, to and from quantized weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from minigrad.dtype import DTypeLike, dtypes, to_dtype
from minigrad.helpers import ceil_div
from minigrad.ir import packed
from minigrad.ir.packed import QuantizedDType, quantized_dtype
from minigrad.nn.packed_array import from_codes, parts_of
from minigrad.quant.layers import check_choice
from minigrad.runtime.devices import Device
from minigrad.tensor import Tensor

GPTQ_BITS = (2, 3, 4, 8)
# gptqmodel is v1 as GPTQModel writes it: one subtraction for a whole word of zeros.
GPTQ_FORMATS = ("gptq", "gptq_v2", "gptqmodel")
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's columns is


def _host(name: str, value: Any, rank: int, words: bool = False) -> np.ndarray:
    array = value._read() if isinstance(value, Tensor) else np.asarray(value)
    fits = array.dtype.name in ("int32", "uint32") if words else True
    if array.ndim != rank or not array.size or not fits:
        wanted = f"{'an int32' if words else 'a'} {'matrix' if rank == 2 else 'vector'}"
        raise ValueError(f"{name} must be {wanted}, and is {array.dtype}{list(array.shape)}")
    return array.view(np.uint32) if words else array


def _scales(scales: Any) -> np.ndarray:
    array = _host("scales", scales, 2)
    if "float" not in array.dtype.name or not np.isfinite(array.astype(np.float32)).all():
        raise ValueError(f"scales must be finite floats, and these {array.dtype} ones are not")
    return array


def _expect(name: str, array: np.ndarray, shape: tuple[int, ...], why: str) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but {why} need {shape}")


def _device(device: str | None, beside: Any) -> str:
    return Device.canonicalize(device or (beside.device if isinstance(beside, Tensor) else None))


def _read_stream(words: Tensor, bits: int, places: Tensor) -> Tensor:
    """From the stream of bits along each row of `words`, the values at `places`."""
    word, shift = places * bits // 32, (places * bits % 32).cast(dtypes.uint32)
    values = words[:, word] >> shift
    if 32 % bits:  # a value may go on into the next word
        values = values | words[:, (word + 1).minimum(words.shape[1] - 1)] << 32 - shift
    return (values & (1 << bits) - 1).cast(dtypes.uint8)


def _write_stream(values: np.ndarray, bits: int) -> np.ndarray:
    """Each row as a stream of bits in int32 words."""
    rows, count = values.shape
    runs = np.pad(values, ((0, 0), (0, -count % 32))).reshape(rows, -1, 32)
    words = np.zeros((*runs.shape[:2], bits + 1), np.uint32)
    for place in range(32):
        word, shift = divmod(place * bits, 32)
        words[..., word] |= runs[..., place].astype(np.uint32) << shift
        if shift + bits > 32:
            words[..., word + 1] |= runs[..., place] >> 32 - shift
    return words[..., :bits].reshape(rows, -1)[:, : ceil_div(count * bits, 32)].view(np.int32)


def _stored_order(groups: np.ndarray, count: int) -> tuple[int, np.ndarray | None]:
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
    check_choice("bits", bits, GPTQ_BITS)
    check_choice("checkpoint_format", checkpoint_format, GPTQ_FORMATS)
    device, steps = _device(device, qweight), _scales(scales)
    words, zeros = _host("qweight", qweight, 2, True), _host("qzeros", qzeros, 2, True)
    count, outputs = steps.shape
    if g_idx is None:
        inputs = words.shape[0] * 32 // bits
        size = inputs if group_size == -1 else group_size or ceil_div(inputs, count)
        if group_size is None and inputs % count:
            raise ValueError(
                f"{count} groups do not divide {inputs} inputs; give g_idx or group_size"
            )
        g_idx = np.arange(inputs) // size
    groups = _host("g_idx", g_idx, 1)
    inputs = len(groups)
    why = f"{inputs} inputs and {outputs} outputs at {bits} bits"
    _expect("qweight", words, (ceil_div(inputs * bits, 32), outputs), why)
    _expect("qzeros", zeros, (count, ceil_div(outputs * bits, 32)), f"{count} groups, {why}")
    if group_size is not None:
        wanted = 1 if group_size == -1 else ceil_div(inputs, group_size)
        _expect("scales", steps, (wanted, outputs), f"groups of {group_size}, {why}")
    size, order = _stored_order(groups, count)

    whole_words = checkpoint_format == "gptqmodel" and bits != 3
    zeros = zeros + np.uint32(0xFFFFFFFF // ((1 << bits) - 1)) if whole_words else zeros
    points = _read_stream(Tensor(zeros, device), bits, Tensor.arange(outputs, device=device))
    if checkpoint_format != "gptq_v2" and not whole_words:
        points = (points + 1) & (1 << bits) - 1
    tables = {"scales": Tensor(steps, device).T, "zeros": points.T}
    places = Tensor.arange(inputs, device=device)
    if order is not None:
        tables["order"] = Tensor(order, device)
        places = tables["order"].maximum(0)
    compute = to_dtype(dtype or tables["scales"].dtype)
    kind = quantized_dtype(bits, size, "row", "integer", order is not None, compute)
    return from_codes(kind, _read_stream(Tensor(words, device).T, bits, places), tables, inputs)


def from_awq(
    qweight: Any,
    qzeros: Any,
    scales: Any,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """The weight [outputs, inputs] that a 4-bit AWQ GEMM layer holds. No zeros: symmetric."""
    device, steps = _device(device, qweight), _scales(scales)
    words = _host("qweight", qweight, 2, True)
    (count, outputs), inputs = steps.shape, words.shape[0]
    if inputs % count or outputs % 8:
        raise ValueError(f"scales of shape {steps.shape} do not fit a qweight of {words.shape}")
    _expect("qweight", words, (inputs, outputs // 8), f"{outputs} outputs")
    columns = np.arange(outputs, dtype=np.int32)
    places = Tensor(columns // 8 * 8 + np.array(_AWQ_NIBBLES, np.int32)[columns % 8], device)
    tables = {"scales": Tensor(steps, device).T}
    if qzeros is not None:
        zeros = _host("qzeros", qzeros, 2, True)
        _expect("qzeros", zeros, (count, outputs // 8), f"{count} groups and {outputs} outputs")
        tables["zeros"] = _read_stream(Tensor(zeros, device), 4, places).T
    zero, compute = "symmetric" if qzeros is None else "integer", dtype or tables["scales"].dtype
    kind = quantized_dtype(4, inputs // count, "row", zero, False, to_dtype(compute))
    return from_codes(kind, _read_stream(Tensor(words, device), 4, places).T, tables)


def gptq_zeros(weight: Tensor) -> np.ndarray:
    """A weight's zeros [outputs, groups]. One that the GPTQ format cannot hold is refused."""
    dtype, parts = weight.dtype, parts_of(weight)
    assert isinstance(dtype, QuantizedDType)
    if dtype.bits not in GPTQ_BITS or dtype.grouping != "row" or dtype.zero == "float":
        raise ValueError(
            "the GPTQ format has 2, 3, 4 or 8 bits, groups along rows and integer zeros, "
            f"not {dtype}"
        )
    if "zeros" in parts:
        return parts["zeros"].numpy().reshape(weight.shape[0], -1)
    groups = parts["scales"].numel() // weight.shape[0]
    return np.full((weight.shape[0], groups), 1 << dtype.bits - 1, np.uint8)


def to_gptq(weight: Tensor, checkpoint_format: str = "gptq_v2") -> dict[str, np.ndarray]:
    """`qweight`, `qzeros`, `scales` (rounded to float16) and `g_idx`, as `from_gptq` takes them."""
    check_choice("checkpoint_format", checkpoint_format, GPTQ_FORMATS[:2])
    zeros, dtype, (outputs, inputs) = gptq_zeros(weight), weight.dtype, weight.shape
    assert isinstance(dtype, QuantizedDType)
    if checkpoint_format == "gptq":
        if not zeros.all():
            raise ValueError("the format 'gptq' cannot hold a zero point of 0; write 'gptq_v2'")
        zeros = zeros - 1
    nodes = {name: part.node for name, part in parts_of(weight).items()}
    order = Tensor._computed(nodes["order"]).numpy() if dtype.act_order else np.arange(inputs)
    places = np.flatnonzero(order >= 0)[np.argsort(order[order >= 0])]
    codes = Tensor._computed(packed.unpack_codes(nodes, dtype.bits, len(order)).cast(dtypes.uint8))
    scales = Tensor._computed(packed.table(nodes, "scales")).half().numpy()
    if not np.isfinite(scales).all():
        raise ValueError("the GPTQ format's scales are float16, and these are too large for it")
    return {
        "qweight": np.ascontiguousarray(_write_stream(codes.numpy()[:, places], dtype.bits).T),
        "qzeros": np.ascontiguousarray(_write_stream(zeros.T, dtype.bits)),
        "scales": np.ascontiguousarray(scales.reshape(outputs, -1).T),
        "g_idx": (places // dtype.group_size).astype(np.int32),
    }
