"""Attention for a few queries on the CPU, as in decoding. A work item is one query of one head.

It reads only the keys that the mask's linear conditions leave open, so its time follows the
position and not the cache's capacity. Scores stay in the thread's own memory.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from minigrad.codegen.cpu.lanes import ROWS, Lanes
from minigrad.codegen.cpu.printer import CPUPrinter
from minigrad.codegen.program import Program, Target
from minigrad.dtype import dtypes
from minigrad.ir import scalar
from minigrad.ir.attention import EMPTY_SUM
from minigrad.ir.index import (
    TRUE,
    Expr,
    flatten,
    literal,
    placeholder,
    stride_of,
    unflatten,
    variable,
)
from minigrad.ir.lower import Lowering
from minigrad.ir.node import Node
from minigrad.schedule.kernel import Kernel

LOWEST = float(np.finfo(np.float32).min)
_KEYS = "for (i64 key = first; key < stop; key++)"


@dataclass(frozen=True)
class OneQuery:
    pass


def number(out: CPUPrinter, value: float) -> str:
    return out(literal(dtypes.float32.hold(value), dtypes.float32))


def open_range(out: CPUPrinter, lowering: Lowering, allowed: Expr, column: Expr) -> Expr:
    """Defines `first` and `stop`, between which lie the columns that one row may see.

    Returns what is left of the mask for a loop that keeps within them.
    """
    out.line(f"i64 first = 0, stop = {column.high + 1};")
    rest = TRUE
    for test in scalar.conjuncts(allowed):
        limits = scalar.linear_limits(test)
        if column.arg not in test.names:
            out.line(f"if (!{out(test)}) stop = 0;")
        elif limits and (slope := stride_of(limits[0], column)):
            others = limits[0] - column * slope
            if slope < 0:
                bound = out(others // -slope + 1)
                out.line(f"if ({bound} > first) first = {bound};")
            else:
                bound = out((others * -1 - 1) // slope + 1)
                out.line(f"if ({bound} < stop) stop = {bound};")
            lowering.granted.add(test)
        else:
            rest = scalar.both(rest, test)
    out.line("if (first >= stop) first = stop = 0;")
    return rest


def configurations(kernel: Kernel, target: Target) -> list[OneQuery]:
    query, _, value = kernel.stages[0].sources[:3]
    whole_vectors = math.gcd(query.shape[-1], value.shape[-1]) % (target.vector_bytes // 4) == 0
    parts = {stage.arg.part for stage in kernel.stages}
    return [OneQuery()] if whole_vectors and parts == {"output"} else []


def render(kernel: Kernel, _: OneQuery, name: str, target: Target, copies: int) -> Program:
    (queries, keys, values, *holes), arg = kernel.stages[0].sources, kernel.stages[0].arg
    (*outer, length), out, lowering = holes[0].shape, CPUPrinter(kernel, target), kernel.lowering()
    lanes, items, key = Lanes(out), math.prod(outer), variable("key", length)
    *batch, query = unflatten(variable("item", items), outer)
    allowed, bias, keep = (lowering.value(hole, (*batch, query, key)) for hole in holes)
    allowed, bias = scalar.without_hidden(allowed, bias)
    depth, width = queries.shape[-1] // lanes.count, values.shape[-1] // lanes.count

    def vector(node: Node, line: Expr, steps: int) -> str:
        feature = variable("step", steps) * lanes.count + lanes.lane
        return lanes(scalar.convert(lowering.value(node, (*batch, line, feature)), dtypes.float32))

    out.scratch("scores", dtypes.float32, length + ROWS)
    with out.loop("item", "begin", "end"):
        allowed = open_range(out, lowering, allowed, key)
        out.line(f"Floats query[{depth}], mixed[{width}] = {{{{0}}}};")
        with out.unrolled("step", depth):
            out.line(f"query[step] = {vector(queries, query, depth)};")
        with out.loop("at", "first", "stop", ROWS):
            out.line(f"Floats sums[{ROWS}] = {{{{0}}}};")
            with out.loop("step", 0, depth), out.unrolled("r", ROWS):
                out.define("key", "i64 key = at + r < stop ? at + r : stop - 1;")
                out.line(f"sums[r] += query[step] * {vector(keys, key, depth)};")
            out.line("sum_each(scores + at, sums);")
        out.line(f"f32 largest = {number(out, LOWEST)}, total = 0;")
        # A NaN may be missed here, but it reaches the total.
        with out.block("#pragma omp simd reduction(max: largest)\n" + _KEYS, "key"):
            score = "scores[key]"
            if arg.squeeze:
                score = f"tanh_f32({score} * {number(out, arg.squeeze)})"
            score += f" * {number(out, arg.scale)} + {out(bias)}"
            out.line(f"scores[key] = {out(allowed)} ? {score} : {number(out, -math.inf)};")
            out.line("largest = scores[key] > largest ? scores[key] : largest;")
        with out.block("#pragma omp simd reduction(+: total)\n" + _KEYS, "key"):
            out.line("f32 weight = exp_f32(scores[key] - largest);", "total += weight;")
            out.line(f"scores[key] = {out(keep)} ? weight : 0;")
        with out.loop("key", "first", "stop"), out.unrolled("step", width):
            out.line(f"mixed[step] += scores[key] * {vector(values, key, width)};")
        total = f"max_f32(total, {number(out, EMPTY_SUM)})" if arg.empty == "zero" else "total"
        out.line(f"f32 factor = {number(out, arg.keep_scale)} / {total};")
        at = (*batch, query, variable("feature", values.shape[-1]))
        with out.loop("feature", 0, values.shape[-1], simd=True):
            out.define("result", "f32 result = ((f32 *)mixed)[feature] * factor;")
            for place, node in enumerate(kernel.outputs):
                index = flatten([at[axis] for axis in node.arg.order], node.shape)
                result = scalar.convert(placeholder("result", dtypes.float32), node.dtype)
                out.line(f"out{place}[{out(index)}] = {out(result)};")
    return out.program(name, items)
