"""Quantized tensors and their parts, in memory and in files."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.dtype import DType, dtypes, to_dtype
from minigrad.engine.cell import PackedCell
from minigrad.ir import packed
from minigrad.ir.node import Shape
from minigrad.ir.packed import QuantizedDType, quantized_dtype
from minigrad.nn.lazy_array import CheckpointError, LazyArray
from minigrad.runtime.devices import Device
from minigrad.tensor import Tensor

# The entry of a safetensors file's metadata that describes its quantized tensors.
METADATA_KEY, VERSION = "minigrad.quantized", 1


def from_codes(
    dtype: QuantizedDType, codes: Tensor, tables: Mapping[str, Tensor], inputs: int = 0
) -> Tensor:
    """A quantized tensor from whole numbers, which with `order` may be wider than `inputs`."""
    planes = packed.pack(codes.node, dtype.bits)
    parts = {name: Tensor._computed(plane) for name, plane in planes.items()}
    parts |= {name: table if table.ndim == 1 else table.flatten() for name, table in tables.items()}
    return Tensor._packed(dtype, (codes.shape[0], inputs or codes.shape[1]), parts)


def parts_of(tensor: Tensor) -> dict[str, Tensor]:
    cell = tensor._cell
    if not isinstance(cell, PackedCell) or tensor._view:
        raise TypeError(f"expected a whole quantized tensor, not a view or a float: {tensor!r}")
    return {name: Tensor._over(part) for name, part in cell.parts.items()}


@dataclass(frozen=True)
class PackedArray(LazyArray):
    """A quantized matrix in a file. As an array it is float32; as a tensor it stays packed."""

    build: Callable[[DType, str], Tensor]
    compute: DType | None = None  # the type that it was saved with

    @staticmethod
    def of(
        shape: Shape, build: Callable[[DType, str], Tensor], compute: DType | None = None
    ) -> PackedArray:
        def read() -> np.ndarray:
            return build(dtypes.float32, Device.DEFAULT).numpy()

        return PackedArray(dtypes.float32.numpy, shape, read, build, compute)

    def tensor(self, dtype: DType | None = None, device: str | None = None) -> Tensor:
        dtype = to_dtype(dtype or self.compute or dtypes.default_float)
        return self.build(dtype, Device.canonicalize(device))


def take_apart(tensors: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Each quantized tensor as its parts, `name.codes` and so on, and metadata to join them by."""
    plain, described = {}, {}
    for name, tensor in tensors.items():
        tensor = tensor.tensor() if isinstance(tensor, PackedArray) else tensor
        dtype = getattr(tensor, "dtype", None)
        if not isinstance(dtype, QuantizedDType) or tensor._view:
            plain[name] = tensor
            continue
        parts = {f"{name}.{key}": part for key, part in parts_of(tensor).items()}
        if taken := parts.keys() & tensors.keys():
            raise ValueError(f"safe_save: {taken.pop()!r} is also the name of a part of {name!r}")
        plain |= parts
        described[name] = {
            "shape": tensor.shape,
            **dtype.settings(),
            "compute": dtype.compute.name,
            "parts": {
                key: "device" if part.device == tensor.device else "host"
                for key, part in parts_of(tensor).items()
            },
        }
    text = json.dumps({"version": VERSION, "tensors": described}, separators=(",", ":"))
    return plain, {METADATA_KEY: text} if described else {}


def put_together(arrays: dict[str, LazyArray], text: str, path: str) -> dict[str, LazyArray]:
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
            arrays[name] = _stored(dict(entry), parts)
    except KeyError as error:
        raise CheckpointError(f"{where} lacks {error}") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{where} cannot be read: {error}") from None
    return arrays


def _stored(entry: dict[str, Any], parts: dict[str, LazyArray]) -> PackedArray:
    shape, places = tuple(entry.pop("shape")), dict(entry.pop("parts"))
    saved = quantized_dtype(**{**entry, "compute": to_dtype(entry["compute"])})
    packed.check_parts(saved, shape, parts)

    def build(dtype: DType, device: str) -> Tensor:
        tensors = {
            key: part.tensor(device="CPU" if places[key] == "host" else device)
            for key, part in parts.items()
        }
        return Tensor._packed(saved.changed(compute=dtype), shape, tensors)

    return PackedArray.of(shape, build, saved.compute)
