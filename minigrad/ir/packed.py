"""Quantized dtypes: how a matrix is packed, and the ordinary nodes that unpack it.

A matrix [N, K] is stored as these parts, of which only `codes` always exists:

codes, high_codes  uint32 [N, words]. Rows are padded to runs of 32 weights. 3, 5 and 6 bits are
                   two planes of 1, 2 or 4 bits, so that no code straddles a word. A word has its
                   even codes in the low half and its odd codes in the high half, lowest first.
                   FP8 codes are simply an e4m3 matrix.
scales, exponents  a table, with an entry for each group. An exponent e is the scale 2 ** (e - 127)
block_scales       in memory only, for FP8: the scales of every 128th row, which the next 127 share
levels             float32 [16], if the codes index it: a weight is levels[code] * scale
zeros, offsets     tables too: a weight is (code - zero) * scale, or code * scale + offset. With
                   neither, the zero is the middle code.
T_step, T_base     for a table T that is itself coded: entry * step + base, for each run of entries
order              int32, with act-order: the input that each stored column belongs to, or -1
input_scale        float32 [1], if the dtype's `inputs` are `static`
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.dtype import DType, dtypes
from minigrad.helpers import ceil_div, round_up
from minigrad.ir import fp8
from minigrad.ir.node import Node, Shape, all_positions, iota, positions, through_views, under_views
from minigrad.ir.ops import Op

RUN = 32
PLANES = {1: (1,), 2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}
PLANE_NAMES = ("codes", "high_codes")
# row: runs within a row, the last perhaps short. flat: runs that go on into the next row.
# strided: element f of the flattened matrix is in group f mod the number of groups.
GROUPINGS = ("row", "flat", "strided")
ZEROS = ("symmetric", "integer", "float")
CODES = {"integer": tuple(PLANES), "table": (4,), "fp8": (8,)}  # with the bits that each can have
# What a product does with its other operand. All but the first round it to FP8, with a scale for
# each of its rows, for each group of a row, for all of it, or that is stored with the weight.
INPUTS = ("float", "token", "group", "tensor", "static")
SHARED_PARTS = ("order", "levels", "input_scale")  # which serve every row
LEVELS, BLOCK_ROWS = 16, 128
FP4_LEVELS = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedDType(DType):
    """To arithmetic, a tensor of this type is one of `compute`. Made by `quantized_dtype`."""

    bits: int
    group_size: int
    grouping: str
    zero: str
    act_order: bool
    compute: DType
    code: str = "integer"
    inputs: str = "float"

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> Any:
        return functools.partial(quantized_dtype, **self.settings(), compute=self.compute), ()

    @property
    def unpacked(self) -> DType:
        return self.compute

    @functools.cached_property
    def numpy(self) -> np.dtype:
        return self.compute.numpy

    def settings(self) -> dict[str, Any]:
        """Those that release 0.1 lacks are given only if they matter, so that it reads the rest."""
        names = ["bits", "group_size", "grouping", "zero", "act_order"]
        names += ["code"] * (self.code != "integer") + ["inputs"] * (self.inputs != "float")
        return {name: getattr(self, name) for name in names}

    def changed(self, **changes: Any) -> QuantizedDType:
        return quantized_dtype(**{**self.settings(), "compute": self.compute, **changes})

    def group_count(self, rows: int, columns: int) -> int:
        if self.grouping == "row":
            return rows * ceil_div(columns, self.group_size)
        return ceil_div(rows * columns, self.group_size)


def check_bits(bits: Any) -> None:
    if type(bits) is not int or bits not in PLANES:
        raise ValueError(f"{bits!r} bits are not supported, only {', '.join(map(str, PLANES))}")


_known: dict[tuple[Any, ...], QuantizedDType] = {}


def quantized_dtype(
    bits: int,
    group_size: int,
    grouping: str,
    zero: str,
    act_order: bool,
    compute: DType,
    code: str = "integer",
    inputs: str = "float",
) -> QuantizedDType:
    check_bits(bits)
    if type(group_size) is not int or group_size < 1:
        raise ValueError(f"the group size must be a positive whole number, not {group_size!r}")
    choices = ("grouping", grouping, GROUPINGS), ("zero", zero, ZEROS), ("inputs", inputs, INPUTS)
    for what, value, known in (*choices, ("code", code, tuple(CODES))):
        if value not in known:
            raise ValueError(f"the {what} {value!r} is not supported, only {', '.join(known)}")
    if compute not in dtypes.floats:
        raise ValueError(f"a quantized weight computes in a float type, not {compute!r}")
    if bits not in CODES[code] or (code != "integer" and (zero != "symmetric" or act_order)):
        raise ValueError(f"{code} codes have {CODES[code][0]} bits, no zero and no act-order")
    if inputs != "float" and code != "fp8":
        raise ValueError(f"only FP8 weights round their inputs, not {code} ones")
    words = [f"q{bits}", f"g{group_size}", grouping * (grouping != "row")]
    words += [zero if code == "integer" else code, inputs * (inputs != "float")]
    name = "_".join(filter(None, [*words, "actorder" * bool(act_order), compute.name]))
    key = (bits, group_size, grouping, zero, bool(act_order), compute, code, inputs)
    return _known.setdefault(key, QuantizedDType(name, compute.itemsize, "f", *key))


def _shifts(bits: int, device: str) -> Node:
    """Where each of a word's codes begins."""
    pairs = iota(16 // bits, device).reshape((16 // bits, 1))
    return (pairs * bits + iota(2, device) * 16).reshape((32 // bits,)).cast(dtypes.uint32)


def pack(codes: Node, bits: int) -> dict[str, Node]:
    """The planes of a matrix of whole numbers below 2 ** bits, or of FP8 values."""
    if codes.dtype.is_fp8:
        return {"codes": codes}
    rows, columns = codes.shape
    codes = codes.cast(dtypes.uint32).pad_axis(1, 0, -columns % RUN)
    planes = {}
    for name, width in zip(PLANE_NAMES, PLANES[bits], strict=False):
        shape = (rows, codes.shape[1] * width // 32)
        fields = (codes & (1 << width) - 1).reshape((*shape, 32 // width))
        planes[name] = (fields << _shifts(width, codes.device)).sum(2).reshape(shape)
        codes = codes >> width
    return planes


def unpack_codes(parts: Mapping[str, Node], bits: int, columns: int) -> Node:
    """The inverse of `pack`."""
    if parts["codes"].dtype.is_fp8:
        return parts["codes"]
    fields = []
    for name, width in zip(PLANE_NAMES, PLANES[bits], strict=False):
        words = parts[name]
        rows, count = words.shape
        field = (words.reshape((rows, count, 1)) >> _shifts(width, words.device)) & (1 << width) - 1
        fields.append(field.reshape((rows, count * 32 // width)).slice_axis(1, range(columns)))
    return fields[0] if len(fields) == 1 else fields[0] | (fields[1] << PLANES[bits][0])


def _repeated(values: Node, times: int, length: int) -> Node:
    """Each entry along the last axis `times` over, up to `length` in all."""
    *outer, count = values.shape
    spread = values.reshape((*outer, count, 1)).expand((*outer, count, times))
    return spread.reshape((*outer, count * times)).slice_axis(len(outer), range(length))


def table(parts: Mapping[str, Node], name: str) -> Node:
    """A table's entries, flat and in float32. They may be kept on another device than the codes."""

    def flat(part: Node) -> Node:
        return part.to(parts["codes"].device).reshape((part.size,)).cast(dtypes.float32)

    if name == "scales" and (exponents := parts.get("exponents")):
        bits = exponents.cast(dtypes.uint32) << 23
        return flat(bits.apply(Op.MAX, 1 << 22).bitcast(dtypes.float32))  # 2 ** -127 is subnormal
    if name == "scales" and (blocks := parts.get("block_scales")):
        rows = parts["codes"].shape[0]
        by_group = flat(blocks).reshape(blocks.shape).swap()
        return _repeated(by_group, BLOCK_ROWS, rows).swap().reshape((rows * blocks.shape[1],))
    values = flat(parts[name])
    for suffix, op in (("_step", Op.MUL), ("_base", Op.ADD)):
        if part := parts.get(name + suffix):
            run = ceil_div(values.size, part.size)
            values = values.apply(op, _repeated(flat(part), run, values.size))
    return values


def spread(values: Node, shape: Shape, grouping: str, size: int) -> Node:
    """For each weight, its group's entry of a table."""
    rows, columns = shape
    if grouping == "row":
        return _repeated(values.reshape((rows, values.size // rows)), size, columns)
    if grouping == "flat":
        return _repeated(values.reshape((values.size,)), size, rows * columns).reshape(shape)
    return values.reshape((1, values.size)).expand((size, values.size)).reshape(shape)


def unpack(dtype: QuantizedDType, shape: Shape, parts: Mapping[str, Node]) -> Node:
    """The matrix, in `dtype.compute`."""
    order = parts.get("order")
    stored = (shape[0], order.size if order else shape[1])

    def entries(name: str) -> Node:
        return spread(table(parts, name), stored, dtype.grouping, dtype.group_size)

    codes = unpack_codes(parts, dtype.bits, stored[1])
    codes = parts["levels"].gather([codes]) if "levels" in parts else codes.cast(dtypes.float32)
    if dtype.code != "integer":
        value = codes * entries("scales")
    elif "offsets" in parts:
        value = codes * entries("scales") + entries("offsets")
    else:
        zeros = entries("zeros") if "zeros" in parts else 1 << dtype.bits - 1
        value = (codes - zeros) * entries("scales")
    value = _marked(value, dtype.compute, order, shape)
    if dtype.inputs == "float":
        return value
    sources = (value, parts["input_scale"]) if dtype.inputs == "static" else (value,)
    return Node(Op.ROUNDS_INPUT, value.dtype, shape, sources, (dtype.inputs, dtype.group_size))


def _marked(value: Node, dtype: DType, order: Node | None, shape: Shape) -> Node:
    value = value.cast(dtype).mark(Op.UNPACKED)
    if order is None:
        return value
    places = iota(shape[1], value.device).like(0).scatter([order], iota(order.size, value.device))
    gathered = value.gather([positions(shape, 0, value.device), places])
    return Node(Op.REORDERED, dtype, shape, (gathered, value, order))


def check_parts(dtype: QuantizedDType, shape: Shape, parts: Mapping[str, Any]) -> None:
    """Refuses parts, each with a `shape` and a NumPy `dtype`, that do not make such a matrix."""
    if len(shape) != 2 or not all(type(size) is int and size > 0 for size in shape):
        raise ValueError(f"its shape {shape} is not that of a matrix")
    rows, columns = shape
    expected: dict[str, tuple[Shape, str]] = {}  # a shape, and the kinds of number allowed
    if dtype.act_order:
        columns = max(columns, *parts["order"].shape[:1]) if "order" in parts else columns
        expected["order"] = ((columns,), "int32")
    for name, width in zip(PLANE_NAMES, PLANES[dtype.bits], strict=False):
        expected[name] = ((rows, round_up(columns, RUN) * width // 32), "uint32")
    if dtype.code == "fp8":
        expected["codes"] = (shape, dtypes.fp8e4m3.name)
    if dtype.code == "table":
        expected["levels"] = ((LEVELS,), "float32")
    if dtype.inputs == "static":
        expected["input_scale"] = ((1,), "float32")
    if dtype.grouping != "row" and rows * columns % dtype.group_size:
        raise ValueError(f"groups of {dtype.group_size} do not divide its shape {shape}")
    groups, tables = dtype.group_count(rows, columns), ["scales"]
    if "exponents" in parts:
        expected["exponents"], tables = ((groups,), "uint8"), []
    if dtype.zero != "symmetric":
        tables.append("offsets" if "offsets" in parts else "zeros")
    for name in tables:
        expected[name] = ((groups,), "")
        for coded in {f"{name}_step", f"{name}_base"} & parts.keys():
            expected[coded] = ((max((1, *parts[coded].shape)),), "")
    for name in sorted(expected.keys() ^ parts.keys()):
        raise ValueError(f"{dtype} {'needs' if name in expected else 'has no place for'} {name}")
    for name, (wanted, kind) in expected.items():
        part = parts[name]
        if part.shape != wanted or kind not in ("", part.dtype.name):
            found = f"{part.dtype.name}{list(part.shape)}"
            raise ValueError(f"its {name} are {found}, but {dtype} needs {kind}{list(wanted)}")


def unrounded(marker: Node) -> Node:
    """The float32 value that an UNPACKED node is made from."""
    value = marker.sources[0]
    return value.sources[0] if value.op is Op.CAST else value


def retyped(node: Node, dtype: DType) -> Node | None:
    """A quantized matrix, or a view of one, unpacked straight into `dtype`. Otherwise None."""
    views, inner = under_views(node)
    if inner.op is Op.ROUNDS_INPUT:
        node = through_views(views, inner := inner.sources[0])
    if inner.op not in (Op.UNPACKED, Op.REORDERED):
        return None
    if dtype is node.dtype or dtype not in dtypes.floats:
        return node
    marker, order = inner.sources[1:] if inner.op is Op.REORDERED else (inner, None)
    return through_views(views, _marked(unrounded(marker), dtype, order, inner.shape))


def as_input(x: Node, axis: int, weight: Node) -> Node:
    """`x` as `weight` has it in a product that sums along `axis`."""
    marker = under_views(weight)[1]
    if marker.op is not Op.ROUNDS_INPUT or x.dtype not in dtypes.floats or not x.size:
        return x
    (inputs, size), axis = marker.arg, axis % len(x.shape)
    if inputs == "static":
        return fp8.rounded(x, marker.sources[1].reshape(()))
    if inputs == "tensor":
        return fp8.rounded(x, fp8.scales_for(x, range(len(x.shape))))
    return fp8.rounded_runs(x, axis, size if inputs == "group" else x.shape[axis])


def operands(left: Node, right: Node) -> tuple[Node, Node]:
    """Those of a matrix product, arranged to suit one that is quantized.

    It takes the other's float type. Act-order permutes the other in its stead, and FP8 rounds it.
    """
    left, right = as_input(left, -1, right), as_input(right, max(len(right.shape) - 2, 0), left)
    if weight := retyped(right, left.dtype):
        if weight.op is Op.PERMUTE and weight.sources[0].op is Op.REORDERED:
            _, stored, order = weight.sources[0].sources
            return _picked(left, order, len(left.shape) - 1), stored.swap()
        return left, weight
    if weight := retyped(left, right.dtype):
        if weight.op is Op.REORDERED:
            _, stored, order = weight.sources
            return stored, _picked(right, order, max(len(right.shape) - 2, 0))
        return weight, right
    return left, right


def _picked(x: Node, order: Node, axis: int) -> Node:
    indices = all_positions(x.shape, x.device)
    indices[axis] = order.reshape((order.size, *[1] * (len(x.shape) - 1 - axis)))
    return x.gather(indices).mark(Op.CONTIGUOUS)
