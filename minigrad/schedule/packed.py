"""Where a product unpacks a quantized matrix. That depends on how many rows it multiplies.

vector      in the loop of a matrix-vector kernel, once for each row
fused       in a dot's prologue, once for each tile of rows
dequantize  in a kernel of its own, into memory that the dot then reads
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from minigrad.dtype import DType, dtypes
from minigrad.helpers import QUANT_KERNEL, SettingError
from minigrad.ir.index import number
from minigrad.ir.lower import Lowering
from minigrad.ir.node import Node, accumulator, through_views, toposort, under_views
from minigrad.ir.ops import ELEMENTWISE, VIEWS, Op
from minigrad.ir.packed import LEVELS, RUN, unrounded
from minigrad.schedule.target import Target
from minigrad.schedule.tiles import Dot, hopper_tiles

KERNELS = ("vector", "fused", "dequantize")
# An UNPACKED node's arg becomes one of the first two, or (the last, which of its uses this is).
VECTOR, FUSED, DEQUANTIZE = KERNELS
SCALED = "scaled"  # or (this, whether its scales change along K): see schedule/fp8.py
# Each tile of rows unpacks the matrix again. That slows Triton's dot much, and Hopper's a little.
_MOST_TRITON_ROWS, _MOST_HOPPER_ROWS = 256, 2047


def _shares_loads(weight: Node, axis: int) -> bool:
    """Whether neighbours along an axis have their words and scales in common."""
    plain = ELEMENTWISE | VIEWS | {Op.UNPACKED, Op.CONSTANT, Op.IOTA}

    def below(node: Node) -> Sequence[Node]:
        looks_up = node.op is Op.GATHER and node.sources[0].shape == (LEVELS,)
        return node.sources if node.op in plain or looks_up else ()

    ends = [node for node in toposort([weight], below) if node.op not in plain and not below(node)]
    lowering = Lowering({node: place for place, node in enumerate(ends)})
    for step in range(min(8, weight.shape[axis])):
        lowering.value(weight, [number(step * (each == axis)) for each in range(len(weight.shape))])
    # Each weight has an FP8 code of its own, and its own place in a table of levels.
    shared = [
        node for node, _ in lowering.loads if node.shape != (LEVELS,) and not node.dtype.is_fp8
    ]
    return len(shared) <= len(set(shared)) + 1


def _kernel(weight: Node, other: Node, axes: Sequence[int], target: Target) -> str:
    if forced := str(QUANT_KERNEL.value).lower():
        if forced not in KERNELS:
            raise SettingError(f"QUANT_KERNEL={forced}: expected one of {', '.join(KERNELS)}")
        return forced
    if other.size == math.prod(other.shape[axis] for axis in axes):
        return VECTOR
    if target.kind == "cpu":  # its dot copies the operands in any case
        return FUSED
    rows = math.prod(n for n, own in zip(other.shape, weight.shape, strict=True) if own == 1)
    depth = math.prod(weight.shape[axis] for axis in axes)
    hopper = hopper_tiles(Dot((1, rows, 1, depth), weight.dtype, packed=True), target)
    most = _MOST_HOPPER_ROWS if hopper else _MOST_TRITON_ROWS * 2 // weight.dtype.itemsize
    few = target.kind == "cuda" and rows <= most and weight.shape[axes[-1]] % RUN == 0
    return FUSED if few and _shares_loads(weight, axes[-1]) else DEQUANTIZE


def _widened(vector: Node) -> Node:
    """One that is FP8 codes times a scale was in float32 to begin with."""
    views, inner = under_views(vector)
    if inner.op is Op.CAST and (product := inner.sources[0]).op is Op.MUL:
        codes = product.sources[0]
        if (
            codes.op is Op.CAST
            and codes.sources[0].dtype.is_fp8
            and product.dtype is dtypes.float32
        ):
            return through_views(views, product)
    return vector.cast(accumulator(vector.dtype))


def place_unpacking(dot: Node, target: Target, uses: Counter[Node]) -> Node | None:
    """The same DOT with that choice made, if it has such an operand and none was made yet."""
    for place, source in enumerate(dot.sources):
        views, marker = under_views(source)
        if marker.op is not Op.UNPACKED or marker.arg is not None or not dot.arg:
            continue
        other = dot.sources[1 - place]
        value, arg = marker.sources[0], _kernel(source, other, dot.arg, target)
        arg = target.choose("unpacking", KERNELS, arg)
        if arg == VECTOR and value.dtype.is_half:  # rounding each weight would only cost time
            value, other = unrounded(marker), _widened(other)
        # Each product gets a copy of its own: one kept from a forward pass for the backward pass
        # would put the whole model in memory, unpacked.
        uses[marker] += arg == DEQUANTIZE
        chosen = (arg, uses[marker]) if arg == DEQUANTIZE else arg
        weight = through_views(views, Node(Op.UNPACKED, value.dtype, value.shape, (value,), chosen))
        operands = (weight, other) if place == 0 else (other, weight)
        return Node(Op.DOT, dot.dtype, dot.shape, operands, dot.arg)
    return None


def unpacking_of(operand: Node) -> str | None:
    """The choice that was made for a dot's operand, if it is quantized."""
    marker = under_views(operand)[1]
    if marker.op is not Op.UNPACKED:
        return None
    return marker.arg[0] if isinstance(marker.arg, tuple) else marker.arg


def multiplied_as(operand: Node) -> DType:
    """The type that decides a dot's tiles. Either FP8 type would do."""
    return dtypes.fp8e4m3 if unpacking_of(operand) == SCALED else operand.dtype


def dot_of(matmul: Node, copies: int = 1) -> Dot:
    """For so many copies of a MATMUL, which share a launch."""
    (batch, rows, columns), (left, right, *_) = matmul.shape, matmul.sources
    shape = batch * copies, rows, columns, sum(each.shape[2] for each in matmul.sources[::2])
    return Dot(
        shape, multiplied_as(left), unpacking_of(right) == FUSED, wide=matmul.dtype.itemsize > 2
    )
