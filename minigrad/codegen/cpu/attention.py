"""Attention for a few queries on the CPU, as in decoding. A work item is one query of one head.

It reads only the keys that the mask's linear conditions leave open, so its time follows the
position and not the cache's capacity. Scores stay in the thread's own memory.
"""

from __future__ import annotations

import math

import numpy as np

from minigrad.codegen.cpu.lanes import ROWS, Lanes
from minigrad.codegen.cpu.printer import CPUPrinter
from minigrad.codegen.extents import limit_on
from minigrad.codegen.program import Program, Target
from minigrad.dtype import dtypes
from minigrad.ir import scalar
from minigrad.ir.attention import EMPTY_SUM
from minigrad.ir.index import Expr, flatten, literal, placeholder, stride_of, unflatten, variable
from minigrad.ir.node import Node
from minigrad.schedule.kernel import Kernel

_KEYS = "for (i64 key = first; key < stop; key++)"


def _open_keys(out: CPUPrinter, allowed: Expr, key: Expr, keys: int) -> None:
    out.line(f"i64 first = 0, stop = {keys};")
    for excess in scalar.linear_limits(allowed):
        slope = stride_of(excess, key) or 0
        if slope < 0:
            bound = out((excess - key * slope) // -slope + 1)
            out.line(f"if ({bound} > first) first = {bound};")
        elif slope > 0:
            bound = out((key * slope - excess - 1) // slope + 1)
            out.line(f"if ({bound} < stop) stop = {bound};")


def configurations(kernel: Kernel, target: Target) -> list[None]:
    return [None]


def render(kernel: Kernel, _: None, name: str, target: Target, copies: int) -> Program:
    (queries, keys, values, *holes), arg = kernel.stages[0].sources, kernel.stages[0].arg
    (*outer, length), out, lowering = holes[0].shape, CPUPrinter(kernel, target), kernel.lowering()
    lanes, items, key = Lanes(out), math.prod(outer), variable("key", length)
    *batch, query = unflatten(variable("item", items), outer)
    allowed, bias, keep = (lowering.value(hole, (*batch, query, key)) for hole in holes)
    allowed, bias = scalar.without_hidden(allowed, bias)
    tests = scalar.conjuncts(allowed)
    lowering.granted.update(test for test in tests if limit_on(test, key))  # see `_open_keys`
    depth, width = queries.shape[-1] // lanes.count, values.shape[-1] // lanes.count

    def number(value: float) -> str:
        return out(literal(dtypes.float32.hold(value), dtypes.float32))

    def vector(node: Node, line: Expr, steps: int) -> str:
        feature = variable("step", steps) * lanes.count + lanes.lane
        return lanes(scalar.convert(lowering.value(node, (*batch, line, feature)), dtypes.float32))

    out.scratch("scores", dtypes.float32, length + ROWS)
    with out.loop("item", "begin", "end"):
        _open_keys(out, allowed, key, length)
        out.line(f"Floats query[{depth}], mixed[{width}] = {{{{0}}}};")
        with out.unrolled("step", depth):
            out.line(f"query[step] = {vector(queries, query, depth)};")
        with out.loop("at", "first", "stop", ROWS):
            out.line(f"Floats sums[{ROWS}] = {{{{0}}}};")
            with out.loop("step", 0, depth), out.unrolled("r", ROWS):
                out.define("key", "i64 key = at + r < stop ? at + r : stop - 1;")
                out.line(f"sums[r] += query[step] * {vector(keys, key, depth)};")
            out.line("sum_each(scores + at, sums);")
        out.line(f"f32 largest = {number(float(np.finfo(np.float32).min))}, total = 0;")
        # A NaN may be missed here, but it reaches the total.
        with out.block("#pragma omp simd reduction(max: largest)\n" + _KEYS, "key"):
            score = (
                f"tanh_f32(scores[key] * {number(arg.squeeze)})" if arg.squeeze else "scores[key]"
            )
            score += f" * {number(arg.scale)} + {out(bias)}"
            out.line(f"scores[key] = {out(allowed)} ? {score} : {number(-math.inf)};")
            out.line("largest = scores[key] > largest ? scores[key] : largest;")
        with out.block("#pragma omp simd reduction(+: total)\n" + _KEYS, "key"):
            out.line("f32 weight = exp_f32(scores[key] - largest);", "total += weight;")
            out.line(f"scores[key] = {out(keep)} ? weight : 0;")
        with out.loop("key", "first", "stop"), out.unrolled("step", width):
            out.line(f"mixed[step] += scores[key] * {vector(values, key, width)};")
        total = f"max_f32(total, {number(EMPTY_SUM)})" if arg.empty == "zero" else "total"
        out.line(f"f32 factor = {number(arg.keep_scale)} / {total};")
        at = (*batch, query, variable("feature", values.shape[-1]))
        with out.loop("feature", 0, values.shape[-1], simd=True):
            out.define("result", "f32 result = ((f32 *)mixed)[feature] * factor;")
            for place, node in enumerate(kernel.outputs):
                index = flatten([at[axis] for axis in node.arg.order], node.shape)
                result = scalar.convert(placeholder("result", dtypes.float32), node.dtype)
                out.line(f"out{place}[{out(index)}] = {out(result)};")
    return out.program(name, items)
