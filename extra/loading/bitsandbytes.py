"""bitsandbytes' 4-bit checkpoints."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from minigrad import Tensor, dtypes
from minigrad.formats.lazy_array import CheckpointError, LazyArray
from minigrad.formats.packed_array import PackedArray, covering, pack_parts
from minigrad.helpers import ceil_div
from minigrad.ir.packed import LEVELS, quantized_dtype
from minigrad.quant.formats import expect_shape
from minigrad.quant.layers import check_choice, check_count

_TYPES = ("nf4", "fp4")
_STATES = tuple(f"weight.quant_state.bitsandbytes__{kind}" for kind in _TYPES)
_NESTED = ("weight.nested_absmax", "weight.nested_quant_map")
PARTS = ("weight.absmax", "weight.quant_map", *_NESTED, *_STATES)


def checked(given: dict[str, Any]) -> dict[str, Any]:
    if not (given.get("load_in_4bit") or given.get("_load_in_4bit")):
        raise ValueError("bitsandbytes is supported only with load_in_4bit, not in 8 bits")
    check_choice("bnb_4bit_quant_type", given.get("bnb_4bit_quant_type", "fp4"), _TYPES)
    return given


def layer(module: str, settings: Mapping[str, Any], parts: dict[str, LazyArray]) -> PackedArray:
    """Takes the parts that it uses out of `parts`."""
    kind = _TYPES.index(settings.get("bnb_4bit_quant_type", "fp4"))
    state = json.loads(parts.pop(_STATES[kind]).read().tobytes())
    (outputs, inputs), block = state["shape"], state["blocksize"]
    for name, value in (("its outputs", outputs), ("its inputs", inputs), ("blocksize", block)):
        check_count(name, value)
    pairs, largest, levels = (parts.pop(key) for key in ("weight", *PARTS[:2]))
    blocks, why = ceil_div(outputs * inputs, block), f"{outputs}x{inputs} in blocks of {block}"
    length = ceil_div(outputs * inputs, 2 * pairs.dtype.itemsize)  # any type may hold the bytes
    expect_shape("weight", pairs, (length, 1), why)
    expect_shape("absmax", largest, (blocks,), why)
    expect_shape("quant_map", levels, (LEVELS,), "4 bits")
    if nested := largest.dtype == np.uint8:
        steps, coded = (parts.pop(key) for key in _NESTED)
        check_count("nested_blocksize", run := state["nested_blocksize"])
        expect_shape("nested_absmax", steps, (ceil_div(blocks, run),), why)
        expect_shape("nested_quant_map", coded, (256,), "8 bits")
        offset = np.float32(state["nested_offset"])
    size = math.gcd(block, inputs)  # a block that crosses rows gives its scale to each piece

    def scales(rows: range, groups: range) -> np.ndarray:
        places = np.add.outer(np.array(rows) * inputs, np.array(groups) * size) // block
        found = largest.read()[places]
        found = coded.read()[found] * steps.read()[places // run] + offset if nested else found
        return found.astype(np.float32)

    def window(rows: range, columns: range, device: str) -> dict[str, Tensor]:
        tables = {"scales": scales(rows, covering(columns, size))}
        tables["levels"] = levels.read().astype(np.float32)
        if not all(np.isfinite(each).all() for each in tables.values()):
            raise CheckpointError("its absmax or quant_map holds NaN or infinity")
        first, count = rows.start * inputs, len(rows) * inputs
        held = covering(range(first, first + count), 2)
        data = Tensor(pairs.read().reshape(-1).view(np.uint8)[held.start : held.stop], device)
        codes = Tensor.stack(data >> 4, data & 15, dim=1).flatten()[first % 2 : first % 2 + count]
        codes = codes.reshape(-1, inputs)[:, columns.start : columns.stop]
        return pack_parts(4, codes, {name: Tensor(each, device) for name, each in tables.items()})

    dtype = quantized_dtype(4, size, "row", "symmetric", False, dtypes.float32, "table")
    return PackedArray.of(dtype, (outputs, inputs), window)
