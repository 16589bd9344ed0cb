"""Fused attention on a GPU: the scores exist only a tile at a time, in registers.

There are three kernels. The forward one and that of the queries' gradient hold a tile of queries
and loop over keys; that of the keys' and values' gradients holds keys and loops over queries. So
each result has one writer, unless the scheduler has the last kernel add up all three gradients.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from minigrad.codegen import edges
from minigrad.codegen.extents import is_loaded
from minigrad.codegen.program import Program, Target
from minigrad.codegen.triton.printer import TritonPrinter, precision, triton_type
from minigrad.helpers import ceil_div, next_power_of_two
from minigrad.ir import scalar
from minigrad.ir.attention import EMPTY_SUM, is_gathered, kernel_of
from minigrad.ir.index import TRUE, ZERO, Expr, flatten, stride_of, unflatten, variable
from minigrad.ir.node import toposort
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel
from minigrad.schedule.stages import LEAVES

_LOG2_E = math.log2(math.e)
_QUERY, _KEY, _VALUE, _ALLOWED, _BIAS, _KEEP, _GRADIENT, _LARGEST, _LOG2_SUM, _ROW_SUM = range(10)


@dataclass(frozen=True)
class Blocking:
    held: int  # the rows that a block owns
    step: int  # the rows that it takes in each turn of its loop


DECODING = Blocking(16, 128)
# By kernel, and by the most bytes in one head's vector: the largest blocking, and its stages.
_LARGEST_BLOCKINGS = {
    "output": {128: (64, 64, 2), 256: (64, 64, 3), 512: (64, 32, 2)},
    "query": {128: (64, 64, 3), 256: (64, 32, 2), 512: (32, 32, 1)},
    "key": {128: (64, 32, 3), 256: (64, 32, 2), 512: (32, 32, 1)},
}


def _padded(size: int) -> int:
    return max(next_power_of_two(size), 16)


def _head_bytes(kernel: Kernel, target: Target) -> int:
    """Doubled where there is half the room, or float32 operands are split in two."""
    query, _, value = kernel.stages[0].sources[:3]
    size = _padded(max(query.shape[-1], value.shape[-1])) * query.dtype.itemsize
    doubled = query.dtype.itemsize == 4 or target.shared_bytes < 150_000
    return min(max(size << doubled, 128), 512)


def _largest_blocking(kernel: Kernel, target: Target) -> tuple[int, int, int]:
    family, (query, _, value) = kernel_of(kernel.stages[0]), kernel.stages[0].sources[:3]
    narrow = max(query.shape[-1], value.shape[-1]) <= 64
    if target.capability == 90 and query.dtype.itemsize == 4 and narrow:
        # With one stage, several blocks of a whole warpgroup's rows share a multiprocessor.
        return 64, 32 if family == "key" else 64, 1
    return _LARGEST_BLOCKINGS[family][_head_bytes(kernel, target)]


def extents(kernel: Kernel) -> tuple[int, int, int]:
    """The batch, the rows that blocks hold, and those that they loop over."""
    *batch, queries, keys = kernel.stages[0].sources[_ALLOWED].shape
    held, looped = (keys, queries) if kernel_of(kernel.stages[0]) == "key" else (queries, keys)
    return math.prod(batch), held, looped


def configurations(kernel: Kernel, target: Target) -> list[Blocking]:
    family, size, sides = kernel_of(kernel.stages[0]), _head_bytes(kernel, target), (16, 32, 64)
    tallest, longest, _ = _largest_blocking(kernel, target)
    found = [Blocking(a, b) for a in sides for b in sides if a <= tallest and b <= longest]
    half = kernel.stages[0].sources[_QUERY].dtype.is_half
    return found + [DECODING] * (family == "output" and half and size <= 256)


def _loads(values: list[Expr]) -> list[Expr]:
    return [each for each in toposort(values) if each.op is Op.LOAD]


class _Attention:
    def __init__(self, kernel: Kernel, blocking: Blocking, target: Target) -> None:
        self.out, self.lowering = TritonPrinter(kernel, target), kernel.lowering()
        self.results = {node.arg.part: (f"out{i}", node) for i, node in enumerate(kernel.outputs)}
        self.sources, self.arg = kernel.stages[0].sources, kernel.stages[0].arg
        self.family, self.blocking = kernel_of(kernel.stages[0]), blocking
        self.batches, self.held, self.looped = extents(kernel)
        self.batch = unflatten(variable("batch", self.batches), self.sources[_ALLOWED].shape[:-2])
        self.by_key, self.dtype = self.family == "key", self.sources[_QUERY].dtype
        self.lowering.by_key = self.by_key
        self.blocks = ceil_div(self.held, self.blocking.held)
        # "row" numbers the held rows and "column" the looped ones, across the tile of scores.
        # "line" numbers the looped ones too, but down a tile of vectors.
        self.row = variable("row", max(self.held, 2))
        self.column, self.line = (
            variable(name, max(self.looped, 2)) for name in ("column", "line")
        )
        # Counted from the tile's start, gathered keys take one look-up for each page.
        self.gathered = self.family == "output" and is_gathered(self.sources[_KEY])
        self.first_line = ZERO
        if self.gathered:
            self.line = variable("line", blocking.step)
            self.first_line = variable("turn", ceil_div(self.looped, blocking.step)) * blocking.step
        row = self.row if self.held > 1 else ZERO
        pair = (self.column, row) if self.by_key else (row, self.column)
        self.allowed, self.bias, self.keep = (
            self.at(place, *pair) for place in (_ALLOWED, _BIAS, _KEEP)
        )
        self.allowed, self.bias = scalar.without_hidden(self.allowed, self.bias)
        # Without a bias, scaling and the change to base two fold into one multiply-add.
        self.folded = self.bias.op is Op.CONSTANT and self.bias.arg == 0 and self.arg.scale > 0

    def padded(self, place: int) -> int:
        return _padded(self.sources[place].shape[-1])

    def at(self, place: int, first: Expr, second: Expr) -> Expr:
        return self.lowering.value(self.sources[place], (*self.batch, first, second))

    def feature(self, place: int) -> Expr:
        name = "width" if place in (_VALUE, _GRADIENT) else "depth"
        return variable(name, max(self.sources[place].shape[-1], 2))

    def vectors(self, name: str, place: int, rows: Expr) -> None:
        count = self.blocking.held if rows is self.row else self.blocking.step
        feature, first = self.feature(place), ZERO if rows is self.row else self.first_line
        value = self.at(place, first + rows, feature)
        tile = self.out.operand(value, (count, self.padded(place)), rows.arg, feature.arg)
        self.out.line(f"{name} = {tile}")

    def product(self, left: str, right: str, total: str = "None") -> str:
        return f"tl.dot({left}, {right}, {total}{precision(self.dtype)})"

    def narrowed(self, value: str) -> str:
        return f"tl.cast({value}, {triton_type(self.dtype)})"

    def start(self) -> None:
        out, size = self.out, self.blocking.held
        out.let_next_start(brief=size < 64)
        out.define("batch", f"batch = tl.program_id(0) // {self.blocks}")
        # Under a causal mask the last queries have the most keys, so they start first.
        block = f"tl.program_id(0) % {self.blocks}"
        out.define(
            "top", f"top = ({block if self.by_key else f'{self.blocks - 1} - {block}'}) * {size}"
        )
        out.tile("row", edges.steps("top", self.held, size), size, 0, self.held)
        for place in (_QUERY, _VALUE):
            out.tile(
                self.feature(place).arg, ZERO, self.padded(place), 1, self.sources[place].shape[-1]
            )
        # Bounds and pages that no kernel computes are loaded while the one before finishes.
        key = self.at(_KEY, self.first_line + self.line, self.feature(_KEY))
        pages = [each for each in _loads([key]) if each.names <= {"batch"}]
        early = sorted({each.arg for each in _loads(scalar.linear_limits(self.allowed)) + pages})
        if late := any(out.kernel.parameters[place].op not in LEAVES for place in early):
            out.wait_for_previous()
        self.bounds = self.find_bounds()
        for page in pages:
            out(page)
        if not late:
            out.wait_for_previous(early)

    def find_bounds(self) -> tuple[str, str, int | str]:
        """The loop's start and end, and the end of what may be loaded. They come from the mask's
        conditions that are linear in the looped position, which may hold what each row loads."""
        out, size, step = self.out, self.blocking.held, self.blocking.step
        top = variable("top", self.blocks * size)
        start, end = "0", str(self.looped)
        limit: int | str = self.looped
        for excess in scalar.linear_limits(self.allowed):
            slope, tilt = stride_of(excess, self.column), stride_of(excess, self.row)
            if slope is None or not (slope or tilt is not None and is_loaded(excess)):
                continue
            least = excess - self.column * slope  # of those of the block's rows
            if tilt is not None:
                least += (top - self.row) * tilt + min(tilt, 0) * (size - 1)
            if not slope:  # as for rows past a length given at run time
                end = f"tl.where({out(least)} < 0, {end}, 0)"
            elif slope < 0:
                first = out(least // -slope + 1)
                start = f"tl.maximum({start}, {f'tl.min({first})' if tilt is None else first})"
            else:
                last = out((least * -1 - 1) // slope + 1)
                end = f"tl.minimum({end}, {f'tl.max({last})' if tilt is None else last})"
                # What lies past a position given at run time may be stale, and 0 times NaN is NaN.
                limit = "end" if is_loaded(least) else limit
        if end != str(self.looped):
            out.line(f"end = tl.cast(tl.maximum({end}, 0), tl.int32)")
            end = "end"
        if start != "0":
            start = f"tl.cast(tl.minimum({start}, {self.looped}), tl.int32) // {step} * {step}"
        return start, end, limit

    def dealt(self) -> tuple[int, int, Expr] | None:
        """If the mask opens one run of columns in every few: its length, how many, and which."""
        for test in scalar.conjuncts(self.allowed):
            for digit, which in (test.sources, test.sources[::-1]) if test.op is Op.EQ else ():
                if digit.op is Op.DIGIT and digit.sources[0] is self.column:
                    run, count = digit.arg[0], digit.high + 1
                    known = which.names <= {"batch"} and 0 <= which.low and which.high < count
                    if known and run % self.blocking.step == 0:
                        return run, count, which
        return None

    @contextlib.contextmanager
    def loop(self) -> Iterator[None]:
        """Visits only the tiles that the mask leaves open."""
        out, step, (start, end, limit), place = self.out, self.blocking.step, self.bounds, "first"
        if dealt := self.dealt():
            run, period, offset = dealt[0], dealt[0] * dealt[1], out(dealt[2] * dealt[0])
            start = f"{start} // {period} * {run}"
            rest = f"tl.maximum({end} - {offset}, 0)"
            end = f"{rest} // {period} * {run} + tl.minimum({rest} % {period}, {run})"
            place = f"first // {run} * {period} + {offset} + first % {run}"
        with out.block(f"for first in range({start}, {end}, {step})"):
            out.line(f"start = tl.multiple_of(tl.cast({place}, tl.int32), {step})")
            first = edges.steps("start", self.looped, step)
            out.tile("column", first, step, 1, limit)
            if self.gathered:
                out.define("turn", f"turn = start // {step}")
                first, limit = ZERO, f"{limit} - start"
            out.tile("line", first, step, 0, limit)
            yield

    def scores(self, left: str, right: str) -> None:
        out = self.out
        scaled = "" if self.folded else f" * {self.arg.scale} + {out(self.bias)}"
        products = self.product(left, f"{right}.T")
        if self.arg.squeeze:
            out.line(f"capped = libdevice.tanh({products} * {self.arg.squeeze})")
        out.line(f"scores = {'capped' if self.arg.squeeze else products}{scaled}")
        tests = [out.mask(["column"])] + [out(self.allowed)] * (self.allowed is not TRUE)
        if test := " & ".join(filter(None, tests)):
            out.line(f'scores = tl.where({test}, scores, float("-inf"))')

    def kept(self, value: str) -> str:
        return value if self.keep is TRUE else f"tl.where({self.out(self.keep)}, {value}, 0.0)"

    def store(self, part: str, value: str, feature: Expr) -> None:
        if part in self.results:
            name, node = self.results[part]
            place = (*self.batch, self.row, feature)
            index = flatten([place[axis] for axis in node.arg.order], node.shape)
            self.out.store(name, index, f"tl.cast({value}, {triton_type(node.dtype)})")

    def forward(self) -> None:
        out, size, factor = self.out, self.blocking.held, self.arg.scale * _LOG2_E
        floor = -1e37 if self.folded else float(np.finfo(np.float32).min)
        self.vectors("queries", _QUERY, self.row)
        out.line(f"largest = tl.full(({size},), {floor}, tl.float32)")
        out.line(f"total = tl.zeros(({size},), tl.float32)")
        out.line(f"result = tl.zeros(({size}, {self.padded(_VALUE)}), tl.float32)")
        with self.loop():
            self.vectors("keys", _KEY, self.line)
            self.scores("queries", "keys")
            if self.folded:
                out.line(f"raised = tl.maximum(largest, tl.max(scores, 1) * {factor})")
                out.line(f"weights = tl.exp2(scores * {factor} - raised[:, None])")
                out.line("fade = tl.exp2(largest - raised)")
            else:
                out.line("raised = tl.maximum(largest, tl.max(scores, 1))")
                out.line(f"weights = tl.exp2((scores - raised[:, None]) * {_LOG2_E})")
                out.line(f"fade = tl.exp2((largest - raised) * {_LOG2_E})")
            out.line("total = total * fade + tl.sum(weights, 1)", "largest = raised")
            self.vectors("values", _VALUE, self.line)
            weights = self.narrowed(self.kept("weights"))
            out.line(f"result = {self.product(weights, 'values', 'result * fade[:, None]')}")
        out.line(f"floored = tl.where(total == 0, {EMPTY_SUM}, total)[:, None]")
        total = "floored" if self.arg.empty == "zero" else "total[:, None]"
        self.store("output", f"result * ({self.arg.keep_scale} / {total})", self.feature(_VALUE))
        self.store("largest", f"largest[:, None] * {1 / _LOG2_E if self.folded else 1.0}", ZERO)
        self.store("log2_sum", "tl.log2(floored)", ZERO)

    def score_gradient(self, query: Expr, spread: str) -> None:
        """From `scores` to `weights` and `slopes`, which lack their constant factors."""
        out = self.out
        largest, log2_sum, row_sum = (
            out(self.at(p, query, ZERO)) for p in (_LARGEST, _LOG2_SUM, _ROW_SUM)
        )
        if self.folded:
            exponent = f"scores * {self.arg.scale * _LOG2_E} - ({largest} * {_LOG2_E} + {log2_sum})"
        else:
            exponent = f"(scores - {largest}) * {_LOG2_E} - {log2_sum}"
        out.line(f"weights = tl.exp2({exponent})")
        out.line(
            f"slopes = weights * ({self.kept(spread)} - {row_sum} * {1 / self.arg.keep_scale})"
        )
        if self.arg.squeeze:
            out.line("slopes *= 1.0 - capped * capped")

    def query_gradient(self) -> None:
        out = self.out
        self.vectors("queries", _QUERY, self.row)
        self.vectors("gradient", _GRADIENT, self.row)
        out.line(f"result = tl.zeros(({self.blocking.held}, {self.padded(_QUERY)}), tl.float32)")
        with self.loop():
            self.vectors("keys", _KEY, self.line)
            self.vectors("values", _VALUE, self.line)
            self.scores("queries", "keys")
            self.score_gradient(self.row, self.product("gradient", "values.T"))
            out.line(f"result = {self.product(self.narrowed('slopes'), 'keys', 'result')}")
        self.store("query", f"result * {self.arg.slope_scale}", self.feature(_QUERY))

    def key_gradient(self) -> None:
        out = self.out
        self.vectors("keys", _KEY, self.row)
        self.vectors("values", _VALUE, self.row)
        for name, place in (("for_keys", _KEY), ("for_values", _VALUE)):
            out.line(f"{name} = tl.zeros(({self.blocking.held}, {self.padded(place)}), tl.float32)")
        with self.loop():
            self.vectors("queries", _QUERY, self.line)
            self.vectors("gradient", _GRADIENT, self.line)
            self.scores("keys", "queries")
            self.score_gradient(self.column, self.product("values", "gradient.T"))
            weights = self.narrowed(self.kept("weights"))
            out.line(f"for_values = {self.product(weights, 'gradient', 'for_values')}")
            out.line(f"for_keys = {self.product(self.narrowed('slopes'), 'queries', 'for_keys')}")
            if "query" in self.results:
                self.add_query_gradient()
        self.store("key", f"for_keys * {self.arg.slope_scale}", self.feature(_KEY))
        self.store("value", f"for_values * {self.arg.keep_scale}", self.feature(_VALUE))

    def add_query_gradient(self) -> None:
        out, (name, node) = self.out, self.results["query"]
        place = (*self.batch, self.line, self.feature(_QUERY))
        index = flatten([place[axis] for axis in node.arg.order], node.shape)
        slopes = f"tl.where({test}, slopes, 0.0)" if (test := out.mask(["row"])) else "slopes"
        share = self.product(f"{self.narrowed(slopes)}.T", "keys")
        out.store(name, index, f"{share} * {self.arg.slope_scale}", "atomic_add")


def render(kernel: Kernel, blocking: Blocking, name: str, target: Target, copies: int) -> Program:
    writer = _Attention(kernel, blocking, target)
    writer.start()
    {"output": writer.forward, "query": writer.query_gradient, "key": writer.key_gradient}[
        writer.family
    ]()
    tallest, _, stages = _largest_blocking(kernel, target)
    blocks, stages = writer.batches * writer.blocks, stages if blocking.held == tallest else 2
    if blocking == DECODING and (resident := ceil_div(blocks, target.processors)) <= 2:
        return writer.out.program(name, blocks, 8, 4 - resident, 1, resident)
    return writer.out.program(name, blocks, 4, stages, 1, 0)
