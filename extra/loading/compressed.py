"""Checkpoints of compressed-tensors and of transformers' FP8, which store scaled codes alike."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from minigrad import Tensor, dtypes
from minigrad.dtype import from_numpy
from minigrad.formats import bit_streams
from minigrad.formats.lazy_array import CheckpointError, LazyArray
from minigrad.formats.packed_array import PackedArray, covering, pack_parts
from minigrad.helpers import ceil_div
from minigrad.ir.packed import FP4_LEVELS, PLANES, QuantizedDType, quantized_dtype
from minigrad.quant.formats import expect_shape, stored_order
from minigrad.quant.layers import check_choice, check_count

Parts = dict[str, LazyArray]
Settings = Mapping[str, Any]
# What a layer may have besides its weight and its bias.
PARTS = (
    *("weight_packed", "weight_shape", "weight_scale", "weight_zero_point", "weight_g_idx"),
    *("weight_global_scale", "input_scale", "input_zero_point"),
)
FP8_PARTS = ("weight_scale_inv", "activation_scale")
_FORMATS = ("pack-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_FORMATS_OF_FP4 = ("mxfp4-pack-quantized", "nvfp4-pack-quantized")


def _kind(arguments: Settings) -> str:
    return f"{arguments.get('type', 'int')}{arguments.get('num_bits', 8)}"


def _inputs(scheme: Settings) -> str:
    """What the scheme does to a layer's input, in the words of `QuantizedDType`."""
    if not (given := scheme.get("input_activations")):
        return "float"
    if (weights := _kind(scheme["weights"]), _kind(given)) != ("float8", "float8"):
        raise ValueError(
            f"input_activations in {_kind(given)} are not supported with {weights} weights, "
            "only float8 with float8"
        )
    check_choice("input_activations' symmetric", given.get("symmetric", True), (True,))
    strategy, dynamic = given.get("strategy") or "tensor", given.get("dynamic", False)
    known = ("token", "group", "tensor") if dynamic else ("tensor",)
    check_choice("input_activations' strategy", strategy, known)
    if strategy == "group" and given.get("group_size") != _block(scheme["weights"])[1]:
        raise ValueError("input_activations' groups must be as long as the weights'")
    return strategy if dynamic else "static"


def _block(arguments: Settings) -> tuple[int | None, int | None]:
    """The rows and the columns that share a scale. None is all of them."""
    size = arguments.get("group_size")
    strategy = arguments.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")
    check_choice("strategy", strategy, ("tensor", "channel", "group", "tensor_group", "block"))
    if strategy in ("tensor", "channel"):
        return (None if strategy == "tensor" else 1), None
    rows, columns = arguments["block_structure"] if strategy == "block" else (1, size)
    check_count("a block's height", rows)
    check_count("group_size", columns)
    return rows, columns


def checked(given: dict[str, Any]) -> dict[str, Any]:
    for name in ("kv_cache_scheme", "transform_config"):
        if given.get(name):
            raise ValueError(f"compressed-tensors' {name} is not supported")
    sparsity = (given.get("sparsity_config") or {}).get("format", "dense")
    check_choice("sparsity_config's format", sparsity, ("dense",))
    if not (groups := given.get("config_groups")):
        raise ValueError("compressed-tensors needs config_groups")
    for scheme in groups.values():
        check_choice(
            "format", scheme.get("format") or given.get("format"), _FORMATS + _FORMATS_OF_FP4
        )
        if scheme.get("output_activations") or not scheme.get("weights"):
            raise ValueError("output_activations, and groups without weights, are not supported")
        known = (*(f"int{bits}" for bits in PLANES), "float8", "float4")
        check_choice("the weights' type", _kind(scheme["weights"]), known)
        _block(scheme["weights"])
        _inputs(scheme)
    return given


def checked_fp8(given: dict[str, Any]) -> dict[str, Any]:
    check_choice("fmt", given.get("fmt", "e4m3"), ("e4m3",))
    _fp8_block(given)
    return given


def _fp8_block(settings: Settings) -> tuple[int | None, int | None]:
    sizes = settings.get("weight_block_size", (128, 128))
    return _block({"strategy": "block" if sizes else "tensor", "block_structure": sizes})


def _scheme(settings: Settings, module: str) -> Settings:
    """A layer's own name outranks a pattern, and a pattern outranks its class."""

    def rank(target: str) -> int | None:
        if target.startswith("re:"):
            return 1 if re.match(target[3:], module) else None
        return {module: 0, "Embedding" if "embed" in module else "Linear": 2}.get(target)

    found = [
        (rank(target), target, name)
        for name, scheme in settings["config_groups"].items()
        for target in scheme["targets"]
        if rank(target) is not None
    ]
    if not found or any(rank(each) is not None for each in settings.get("ignore") or ()):
        raise ValueError("the config says that it is not quantized")
    return settings["config_groups"][min(found)[2]]


def _number(parts: Parts, name: str) -> np.ndarray:
    value = parts.pop(name).read().astype(np.float32).reshape(-1)
    if value.shape != (1,) or not 0 < value[0] < np.inf:
        raise ValueError(f"its {name} must be one positive number, not {value[:4]}")
    return value


def _matrix(parts: Parts, name: str, *types: str) -> LazyArray:
    array = parts.pop(name)
    if len(array.shape) != 2 or not all(array.shape) or array.dtype.name not in types:
        raise ValueError(f"its {name} is {array.dtype}{list(array.shape)}, not a {types[0]} matrix")
    return array


def _scales(
    name: str, array: LazyArray, shape: tuple[int, ...], height: int, size: int
) -> Callable[[range, range, str], dict[str, Tensor]]:
    """Reads the scales of some rows and groups. In the file, one serves `height` rows."""
    grid = ceil_div(shape[0], height), ceil_div(shape[1], size)
    if grid != (1, 1) or array.shape not in ((), (1,)):
        expect_shape(name, array, grid, f"blocks of {height}x{size} in {shape[0]}x{shape[1]}")
    powers = array.dtype == np.uint8
    if not powers and "float" not in array.dtype.name:
        raise ValueError(f"its {name} is {array.dtype}, not floats or exponents")

    def read(rows: range, groups: range, device: str) -> dict[str, Tensor]:
        own = array.read().reshape(grid)[np.array(rows) // height, groups.start : groups.stop]
        if (own == 255 if powers else ~np.isfinite(own.astype(np.float32))).any():
            raise CheckpointError(f"its {name} holds NaN or infinity")
        return {"exponents" if powers else "scales": Tensor(own, device, from_numpy(own.dtype))}

    return read


def _dtype(bits: int, size: int, **changes: Any) -> QuantizedDType:
    return quantized_dtype(bits, size, "row", "symmetric", False, dtypes.float32).changed(**changes)


def _fp8(parts: Parts, name: str, block: tuple[int | None, int | None], inputs: str) -> PackedArray:
    codes = _matrix(parts, "weight", dtypes.fp8e4m3.name)
    height, size = (min(n or whole, whole) for n, whole in zip(block, codes.shape, strict=True))
    scales = _scales(name, parts.pop(name), codes.shape, height, size)
    fixed = {"input_scale": _number(parts, "input_scale")} if inputs == "static" else {}

    def window(rows: range, columns: range, device: str) -> dict[str, Tensor]:
        tables = scales(rows, covering(columns, size), device)
        tables |= {key: Tensor(value, device) for key, value in fixed.items()}
        return pack_parts(
            8, codes.run(0, rows).run(1, columns).tensor(dtypes.fp8e4m3, device), tables
        )

    return PackedArray.of(_dtype(8, size, code="fp8", inputs=inputs), codes.shape, window)


def _fp4(parts: Parts, arguments: Settings) -> PackedArray:
    pairs = _matrix(parts, "weight_packed", "uint8")
    shape, size = (pairs.shape[0], 2 * pairs.shape[1]), _block(arguments)[1] or 2 * pairs.shape[1]
    scales = _scales("weight_scale", parts.pop("weight_scale"), shape, 1, size)
    nested = arguments.get("strategy") == "tensor_group"
    step = 1 / _number(parts, "weight_global_scale") if nested else None

    def window(rows: range, columns: range, device: str) -> dict[str, Tensor]:
        tables = scales(rows, covering(columns, size), device)
        tables["levels"] = Tensor(FP4_LEVELS, device, dtypes.float32)
        if step is not None:
            tables["scales_step"] = Tensor(step, device)
        data = pairs.run(0, rows).run(1, covering(columns, 2)).tensor(device=device)
        codes, first = Tensor.stack(data & 15, data >> 4, dim=2).flatten(1), columns.start % 2
        return pack_parts(4, codes[:, first : first + len(columns)], tables)

    return PackedArray.of(_dtype(4, size, code="table"), shape, window)


def _integers(parts: Parts, arguments: Settings) -> PackedArray:
    words, bits = _matrix(parts, "weight_packed", "int32"), arguments.get("num_bits", 8)
    outputs, inputs = shape = tuple(parts.pop("weight_shape").read().tolist())
    why = f"{inputs} inputs and {outputs} outputs at {bits} bits"
    expect_shape("weight_packed", words, (outputs, ceil_div(inputs * bits, 32)), why)
    height, size = (
        min(n or whole, whole) for n, whole in zip(_block(arguments), shape, strict=True)
    )
    scales = _scales("weight_scale", parts.pop("weight_scale"), shape, height, size)
    count, zeros, order = ceil_div(inputs, size), None, None
    if not arguments.get("symmetric", True):
        zeros = _matrix(parts, "weight_zero_point", "int32")
        expect_shape("weight_zero_point", zeros, (ceil_div(outputs * bits, 32), count), why)
    if arguments.get("actorder") in (True, "group", "dynamic") or "weight_g_idx" in parts:
        expect_shape("weight_g_idx", groups := parts.pop("weight_g_idx"), (inputs,), why)
        if -1 not in (places := groups.read()):
            size, order = stored_order(places, count)

    def window(rows: range, columns: range, device: str) -> dict[str, Tensor]:
        kept = covering(columns, size) if order is None else range(count)
        tables, picked = scales(rows, kept, device), None
        if zeros is not None:
            tables["zeros"] = bit_streams.read(zeros.run(1, kept), 0, bits, rows, device).T
        if order is not None:
            tables["order"] = Tensor(order, device)
            picked = tables["order"].maximum(0)
        codes = bit_streams.read(words.run(0, rows), 1, bits, columns, device, picked)
        return pack_parts(bits, codes, tables)

    zero = "symmetric" if zeros is None else "integer"
    return PackedArray.of(_dtype(bits, size, zero=zero, act_order=order is not None), shape, window)


def layer(module: str, settings: Settings, parts: Parts) -> PackedArray:
    """Takes the parts that it uses out of `parts`."""
    scheme = _scheme(settings, module)
    arguments = scheme["weights"]
    if _kind(arguments) == "float8":
        array = _fp8(parts, "weight_scale", _block(arguments), _inputs(scheme))
    else:
        array = (_fp4 if _kind(arguments) == "float4" else _integers)(parts, arguments)
    for name in ("weight_zero_point", "input_zero_point"):  # early writers kept symmetric ones
        if name in parts and not parts[name].read().astype(np.float32).any():
            del parts[name]
    return array


def fp8_layer(module: str, settings: Settings, parts: Parts) -> PackedArray:
    """Its inputs stay floats, as in transformers wherever that has no FP8 kernel."""
    parts.pop("activation_scale", None)
    return _fp8(parts, "weight_scale_inv", _fp8_block(settings), "float")
