"""Quantized tensors and their parts, in memory and in files."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.dtype import DType, dtypes, from_numpy, to_dtype
from minigrad.engine.cell import PackedCell
from minigrad.formats.lazy_array import CheckpointError, LazyArray
from minigrad.helpers import ceil_div
from minigrad.ir import packed
from minigrad.ir.node import Shape
from minigrad.ir.packed import BLOCK_ROWS, PLANE_NAMES, PLANES, RUN, QuantizedDType, quantized_dtype
from minigrad.runtime.devices import Device
from minigrad.tensor import Tensor

# The entry of a safetensors file's metadata that describes its quantized tensors.
METADATA_KEY, VERSION = "minigrad.quantized", 1
# The parts, on a device, of some rows and columns of a quantized matrix. It reads no others.
Window = Callable[[range, range, str], dict[str, Tensor]]
Reshaped = Callable[[str, Shape], LazyArray]  # a file's array, by its name, in another shape


def pack_parts(bits: int, codes: Tensor, tables: Mapping[str, Tensor]) -> dict[str, Tensor]:
    parts = {name: Tensor._computed(plane) for name, plane in packed.pack(codes.node, bits).items()}
    return parts | {
        name: each if each.ndim == 1 else each.flatten() for name, each in tables.items()
    }


def from_codes(dtype: QuantizedDType, codes: Tensor, tables: Mapping[str, Tensor]) -> Tensor:
    """A quantized tensor from a matrix of whole numbers, or of FP8 values."""
    return Tensor._packed(dtype, codes.shape, pack_parts(dtype.bits, codes, tables))


def parts_of(tensor: Tensor) -> dict[str, Tensor]:
    cell = tensor._cell
    if not isinstance(cell, PackedCell) or tensor._view:
        raise TypeError(f"expected a whole quantized tensor, not a view or a float: {tensor!r}")
    return {name: Tensor._over(part) for name, part in cell.parts.items()}


def codes_of(weight: Tensor) -> np.ndarray:
    """A weight's whole-number codes, with the columns in their stored order."""
    nodes = {name: part.node for name, part in parts_of(weight).items()}
    assert isinstance(weight.dtype, QuantizedDType)
    columns = nodes["order"].size if "order" in nodes else weight.shape[1]
    codes = packed.unpack_codes(nodes, weight.dtype.bits, columns)
    return Tensor._computed(codes.cast(dtypes.uint8)).numpy()


def table_of(weight: Tensor, name: str) -> np.ndarray:
    """A table's entries [rows, groups] in float32, for a weight with groups along rows."""
    nodes = {key: part.node for key, part in parts_of(weight).items()}
    return Tensor._computed(packed.table(nodes, name)).numpy().reshape(weight.shape[0], -1)


def covering(kept: range, size: int) -> range:
    """Of the pieces of `size` in a row, those that hold any of `kept`."""
    return range(kept.start // size, ceil_div(kept.stop, size))


def _group_size(kind: QuantizedDType, shape: Shape, rows: range, columns: range) -> int:
    """That of a window. One whose weights could not keep their groups' entries is refused."""
    (height, width), size = shape, kind.group_size
    narrow = len(columns) < width
    if kind.grouping == "row":
        fits = size >= width or not (columns.start % size or columns.stop % width % size)
        size = min(size, len(columns)) if narrow else size
    elif kind.grouping == "flat":
        fits = not (narrow or rows.start * width % size or rows.stop * width % size)
    else:
        fits = not (rows.start * size % height or rows.stop * size % height)
        fits, size = fits and not (narrow and height % size), len(rows) * size // height
    if not fits or (narrow and kind.act_order):
        grouping = "act-order" if narrow and kind.act_order else kind.grouping
        name, kept = ("columns", columns) if narrow else ("rows", rows)
        raise ValueError(
            f"its {grouping} groups of size {kind.group_size} cannot be cut to {name} "
            f"{kept.start} to {kept.stop - 1}"
        )
    return size


@dataclass(frozen=True, kw_only=True)
class PackedArray(LazyArray):
    """A quantized matrix in a file. As an array it is float32; as a tensor it stays packed.

    A `run` of it is packed too, and has exactly the values that it had in the whole.
    """

    kind: QuantizedDType  # but for its compute type
    parts: Callable[[str], dict[str, Tensor]]  # on a device
    compute: DType | None  # the type that it was saved with

    @staticmethod
    def of(
        kind: QuantizedDType, shape: Shape, window: Window, compute: DType | None = None
    ) -> PackedArray:
        return _windowed(kind, shape, window, compute, range(shape[0]), range(shape[1]))

    def tensor(self, dtype: DType | None = None, device: str | None = None) -> Tensor:
        kind = self.kind.changed(compute=to_dtype(dtype or self.compute or dtypes.default_float))
        parts = self.parts(Device.canonicalize(device))
        return Tensor._packed(kind, self.shape, _in_blocks(parts) if kind.code == "fp8" else parts)


def _in_blocks(parts: dict[str, Tensor]) -> dict[str, Tensor]:
    """Scales that whole blocks of rows share are kept once, which makes a dot faster."""
    rows, scales = len(parts["codes"]), parts.get("scales")
    if scales is None or len(scales) == rows or "scales_step" in parts or "scales_base" in parts:
        return parts
    each = scales._read().reshape(rows, -1)
    if not np.array_equal(each[::BLOCK_ROWS].repeat(BLOCK_ROWS, 0)[:rows], each):
        return parts
    rest = {name: part for name, part in parts.items() if name != "scales"}
    return rest | {"block_scales": Tensor(each[::BLOCK_ROWS], scales.device, scales.dtype)}


def file_parts(tensor: Tensor) -> dict[str, Tensor]:
    """Files have scales for every row, so that they can be cut anywhere."""
    parts = parts_of(tensor)
    if (blocks := parts.pop("block_scales", None)) is not None:
        parts["scales"] = blocks.repeat_interleave(BLOCK_ROWS, 0)[: len(tensor)].flatten()
    return parts


def _windowed(
    kind: QuantizedDType,
    shape: Shape,
    window: Window,
    compute: DType | None,
    rows: range,
    columns: range,
) -> PackedArray:
    own = kind.changed(group_size=_group_size(kind, shape, rows, columns), compute=dtypes.float32)
    size, parts = (len(rows), len(columns)), functools.partial(window, rows, columns)

    def read() -> np.ndarray:
        return Tensor._packed(own, size, parts(Device.DEFAULT)).numpy()

    def cut(axis: int, kept: range) -> PackedArray:
        span = slice(kept.start, kept.stop)
        inner = (rows, columns[span]) if axis else (rows[span], columns)
        return _windowed(kind, shape, window, compute, *inner)

    return PackedArray(own.numpy, size, read, cut, kind=own, parts=parts, compute=compute)


def take_apart(tensors: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Each quantized tensor as its parts, `name.codes` and so on, and metadata to join them by."""
    plain, described = {}, {}
    for name, tensor in tensors.items():
        tensor = tensor.tensor() if isinstance(tensor, PackedArray) else tensor
        dtype = getattr(tensor, "dtype", None)
        if not isinstance(dtype, QuantizedDType) or tensor._view:
            plain[name] = tensor
            continue
        own = file_parts(tensor)
        parts = {f"{name}.{key}": part for key, part in own.items()}
        if taken := parts.keys() & tensors.keys():
            raise ValueError(f"safe_save: {taken.pop()!r} is also the name of a part of {name!r}")
        plain |= parts
        described[name] = {
            "shape": tensor.shape,
            **dtype.settings(),
            "compute": dtype.compute.name,
            "parts": {
                key: "device" if part.device == tensor.device else "host"
                for key, part in own.items()
            },
        }
    text = json.dumps({"version": VERSION, "tensors": described}, separators=(",", ":"))
    return plain, {METADATA_KEY: text} if described else {}


def put_together(
    arrays: dict[str, LazyArray], text: str, path: str, reshaped: Reshaped
) -> dict[str, LazyArray]:
    """The inverse of `take_apart`, given the text under `METADATA_KEY`."""
    where = f"the description of {path}'s quantized tensors"
    try:
        described = json.loads(text)
        if described["version"] != VERSION:
            raise ValueError(
                f"its format is version {described['version']!r}, and this minigrad reads {VERSION}"
            )
        for name, entry in described["tensors"].items():
            where = f"the quantized tensor {name} in {path}"
            parts = {key: arrays.pop(f"{name}.{key}") for key in entry["parts"]}
            arrays[name] = _stored(name, dict(entry), parts, reshaped)
    except KeyError as error:
        raise CheckpointError(f"{where} lacks {error}") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{where} cannot be read: {error}") from None
    return arrays


def _planes(
    parts: Mapping[str, LazyArray], bits: int, rows: range, columns: range, device: str
) -> dict[str, Tensor]:
    if "float8" in (codes := parts["codes"]).dtype.name:
        return {"codes": codes.run(0, rows).run(1, columns).tensor(dtypes.fp8e4m3, device)}
    runs, planes = covering(columns, RUN), {}
    for name, width in zip(PLANE_NAMES, PLANES[bits], strict=False):
        words = range(runs.start * width, runs.stop * width)
        planes[name] = parts[name].run(0, rows).run(1, words).tensor(device=device)
    if skipped := columns.start % RUN:  # the codes must move up to the start of a word
        nodes = {name: plane.node for name, plane in planes.items()}
        moved = Tensor._computed(packed.unpack_codes(nodes, bits, skipped + len(columns)))
        return pack_parts(bits, moved[:, skipped:], {})
    return planes


def _entries(
    kind: QuantizedDType, shape: Shape, rows: range, columns: range
) -> tuple[Shape, range, range]:
    """The shape in which a table has a window's entries as a block, and that block."""
    (height, width), size = shape, kind.group_size
    count = kind.group_count(height, width)
    if kind.grouping == "row":
        return (height, count // height), rows, covering(columns, size)
    if kind.grouping == "flat":
        return (1, count), range(1), range(rows.start * width // size, rows.stop * width // size)
    if len(columns) < width:
        return (count // width, width), range(count // width), columns
    return (1, count), range(1), range(count)


def _flat(array: LazyArray) -> LazyArray:
    return LazyArray(array.dtype, (math.prod(array.shape),), lambda: array.read().reshape(-1))


def _steps(steps: LazyArray, grid: Shape, down: range, across: range) -> LazyArray:
    """Each serves a run of a table's entries. A block of the table may need shorter runs."""
    entries = np.add.outer(np.array(down) * grid[1], across).ravel()
    owners = entries // ceil_div(math.prod(grid), steps.shape[0])
    run = np.gcd.reduce([len(owners), *np.flatnonzero(np.diff(owners)) + 1])
    return steps.run(0, range(owners[0], owners[-1] + 1))[owners[::run] - owners[0]]


def _stored(
    name: str, entry: dict[str, Any], parts: dict[str, LazyArray], reshaped: Reshaped
) -> PackedArray:
    shape, places = tuple(entry.pop("shape")), dict(entry.pop("parts"))
    kind = quantized_dtype(**{**entry, "compute": to_dtype(entry["compute"])})
    packed.check_parts(kind, shape, parts)
    stored = (shape[0], *parts["order"].shape) if kind.act_order else shape

    def window(rows: range, columns: range, device: str) -> dict[str, Tensor]:
        columns = range(stored[1]) if kind.act_order else columns
        tensors = _planes(parts, kind.bits, rows, columns, device)
        grid, down, across = _entries(kind, stored, rows, columns)
        for key in [key for key in parts if key not in tensors]:
            if key in packed.SHARED_PARTS or (len(down), len(across)) == grid:
                table = parts[key]
            elif key.endswith(("_step", "_base")):
                table = _steps(parts[key], grid, down, across)
            else:
                table = _flat(reshaped(f"{name}.{key}", grid).run(0, down).run(1, across))
            place = "CPU" if places[key] == "host" else device
            tensors[key] = table.tensor(from_numpy(table.dtype), place)
        return tensors

    return PackedArray.of(kind, shape, window, kind.compute)
