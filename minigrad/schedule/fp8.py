"""Gives Hopper's tensor cores the FP8 codes of a dot's operands, where both are made of such.

Each operand becomes `codes * scales` under a SCALED mark, with its codes in memory along K. So any
skeleton computes it rightly, and Hopper's can take it apart.
"""

from __future__ import annotations

import math

from minigrad.dtype import dtypes
from minigrad.helpers import QUANT_KERNEL, ceil_div
from minigrad.ir.index import variable
from minigrad.ir.lower import Lowering
from minigrad.ir.node import Node, constant, inverse, through_views, under_views
from minigrad.ir.ops import ROUNDED, Op
from minigrad.schedule.dots import strides_of
from minigrad.schedule.packed import SCALED
from minigrad.schedule.target import Target

STEP = 128  # of K. Scales may change only from one step to the next
_ALIGNMENT = 16


def codes_and_scales(operand: Node, marked: bool = False) -> tuple[Node, Node] | None:
    """Both in the operand's shape, if it has a mark or is under one."""
    views, value = under_views(operand)
    found = None
    if marked and value.op is Op.CAST and value.sources[0].dtype.is_fp8:
        found = value.sources[0], constant(1, dtypes.float32, value.device, value.shape)
    elif value.op is Op.UNPACKED or marked and value.op in (Op.CAST, Op.MUL):
        found = codes_and_scales(value.sources[0], True)
    if not found:
        return None
    codes, scales = found[0], value.sources[1] if value.op is Op.MUL else found[1]
    # Past a run-time length, zeros among the codes are enough.
    unmasked = [view for view in views if view.op is not Op.EXTENT]
    return through_views(views, codes), through_views(unmasked, scales)


def changes_within(scales: Node, axis: int, run: int) -> bool:
    """Whether they differ within runs of that length along an axis."""
    views, inner = under_views(scales)
    leaves = [inner, *(each for view in views for each in view.sources[1:])]
    lowering = Lowering({leaf: place for place, leaf in enumerate(leaves)})
    at = [variable(f"axis{each}", size) for each, size in enumerate(scales.shape)]
    at[axis] = variable("run", ceil_div(scales.shape[axis], run)) * run + variable("within", run)
    return inner.op is not Op.CONSTANT and "within" in lowering.value(scales, at).names


def _fetchable(codes: Node) -> Node:
    """In memory, in aligned lines along the last axis."""
    views, inner = under_views(codes)
    codes = through_views(views, inner.mark(Op.CONTIGUOUS))
    *across, along = strides_of(codes)
    cut = any(view.op in (Op.SLICE, Op.PAD, Op.WINDOW) for view in views)
    aligned = along == 1 and all(each is not None and each % _ALIGNMENT == 0 for each in across)
    return codes if aligned and not cut else codes.mark(Op.CONTIGUOUS)


def _scaled(operand: Node, axes: tuple[int, ...]) -> Node | None:
    if not (found := codes_and_scales(operand)):
        return None
    order = [*(axis for axis in range(len(operand.shape)) if axis not in axes), *axes]
    permuted = operand.permute(order).shape
    depth = math.prod(permuted[-len(axes) :])
    codes, scales = (
        each.permute(order).reshape((*permuted[: -len(axes)], depth)) for each in found
    )
    grouped = changes_within(scales, -1, depth)
    if depth % _ALIGNMENT or codes.size == depth or grouped and changes_within(scales, -1, STEP):
        return None
    value = (_fetchable(codes).cast(dtypes.float32) * scales).cast(operand.dtype)
    marked = value.mark(Op.UNPACKED, (SCALED, grouped))
    return marked.reshape(permuted).permute(inverse(order))


def fp8_form(dot: Node, target: Target) -> Node | None:
    """The same DOT on SCALED operands. Failing that, a rounded operand is one like any other."""
    found = [under_views(source) for source in dot.sources]
    marks = [inner.arg if inner.op is Op.UNPACKED else None for _, inner in found]
    if target.capability == 90 and dot.arg and set(marks) <= {None, ROUNDED}:
        left, right = (_scaled(source, dot.arg) for source in dot.sources)
        if left and right and dot.dtype is not dtypes.float64 and not QUANT_KERNEL.value:
            return dot.replace(left, right)
    if ROUNDED not in marks:
        return None
    return dot.replace(
        *(
            through_views(views, inner.sources[0] if mark == ROUNDED else inner)
            for (views, inner), mark in zip(found, marks, strict=True)
        )
    )
