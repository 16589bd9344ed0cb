"""The dot skeleton on the CPU.

A work item is a tile of the result. Both operands are packed through their holes, a slab of K at a
time, so the innermost loop reads plain floats whatever the views and dtypes were. The right
operand's slab stays in the second-level cache while strips of the left one pass through the first.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from minigrad.codegen import edges
from minigrad.codegen.c_printer import c_type
from minigrad.codegen.cpu.lanes import ROWS, Lanes, spread_row, turns
from minigrad.codegen.cpu.multiply import Packed, multiply, tallest
from minigrad.codegen.cpu.printer import CPUPrinter
from minigrad.codegen.extents import live_batches, live_depth, live_rows
from minigrad.codegen.program import Program, Target
from minigrad.codegen.work import Work
from minigrad.dtype import dtypes
from minigrad.helpers import ceil_div, round_up
from minigrad.ir.index import Expr, placeholder, stride_of, variable
from minigrad.ir.node import accumulator, toposort
from minigrad.ir.ops import Op
from minigrad.ir.scalar import convert
from minigrad.schedule.kernel import Kernel

_TALLEST, _DEEPEST = 1024, 384
_BAND = 32  # a tile's height is a multiple of this, and so of every strip's
_LEFT, _RIGHT = 0, 1


@dataclass(frozen=True)
class Streamed:
    """For few rows. The right operand is not worth packing, so the lanes lie along K."""

    height: int


class _Tiles(NamedTuple):
    panel: int  # the columns whose sums are in registers
    tall: int
    wide: int
    slab: int


def _even_part(size: int, most: int, multiple: int) -> int:
    return round_up(ceil_div(size, ceil_div(size, most)), multiple)


def _tiles(shape: tuple[int, ...], depth: int, panel: int, itemsize: int, target: Target) -> _Tiles:
    """The largest that fit the caches and leave every thread about as many."""
    batches, rows, columns = shape
    widest = 384 if target.vector_bytes == 64 else 192  # such processors have a larger cache
    tall, wide = _even_part(rows, _TALLEST, _BAND), _even_part(columns, widest, panel)

    def is_balanced() -> bool:
        items = batches * ceil_div(rows, tall) * ceil_div(columns, wide)
        return items >= 0.9 * round_up(items, target.processors)

    while not is_balanced() and max(tall, wide) > 64:
        if tall >= wide and tall > _BAND:
            tall = _even_part(rows, tall - _BAND, _BAND)
        else:
            wide = _even_part(columns, wide - panel, panel)
    slab = _even_part(depth, _DEEPEST * 4 // itemsize, 16)
    return _Tiles(panel, tall, wide, slab)


class _Dot:
    def __init__(self, kernel: Kernel, target: Target, vectors: int = 1) -> None:
        self.kernel, self.lowering, self.target = kernel, kernel.lowering(), target
        (self.dot,) = kernel.stages_of(Op.MATMUL)
        left = self.dot.sources[_LEFT]
        self.depth, self.dtype = left.shape[2], accumulator(left.dtype)
        panel = vectors * target.vector_bytes // self.dtype.itemsize
        self.tiling = _tiles(self.dot.shape, self.depth, panel, self.dtype.itemsize, target)
        self.out = CPUPrinter(kernel, target)
        self.lanes = Lanes(self.out)
        self.batch, self.k = variable("batch", self.dot.shape[0]), variable("k", self.depth)
        self.pitch = self.tiling.slab + 16  # so that rows do not compete for a set of the cache

    def size(self, side: int, along_k: bool = False) -> int:
        return self.depth if along_k else self.dot.shape[1 + side]

    def value(self, side: int, along_k: bool, position: Expr | None = None) -> Expr:
        """An operand at the variables `line` and `k`, with `position` in place of one of them."""
        at = [variable("line", self.size(side)), self.k]
        at[along_k] = position or at[along_k]
        return convert(self.lowering.value(self.dot.sources[side], (self.batch, *at)), self.dtype)

    def vector(self, side: int, along_k: bool) -> Expr | None:
        """The operand's vector number `step` in that direction, if it can be loaded as one."""
        steps = self.size(side, along_k) // self.lanes.count
        if not steps or self.dtype is not dtypes.float32:
            return None
        position = variable("step", steps) * self.lanes.count + self.lanes.lane
        value = self.value(side, along_k, position)
        return value if self.lanes.loads_directly(value) else None

    def steady_run(self, side: int, along_k: bool) -> tuple[int, Expr]:
        """The longest run in which loads move steadily, as along a row of a convolution's image.

        Also the operand, at element `inner` of run `outer`.
        """
        size, value = self.size(side, along_k), self.value(side, along_k)
        digits = [each.arg for each in toposort([value]) if each.op is Op.DIGIT]
        lengths = {size, 1, *(n for low, count in digits for n in (low, low * (count or 1)))}
        for length in sorted((each for each in lengths if size % each == 0), reverse=True):
            inner = variable("inner", length)
            value = self.value(side, along_k, variable("outer", size // length) * length + inner)
            loads = (each for each in toposort([value]) if each.op is Op.LOAD)
            if all(stride_of(load.sources[0], inner) in range(-2, 3) for load in loads):
                break
        return length, value

    def runs_along_k(self, side: int) -> bool:
        """Whether that is the better direction to read an operand in."""
        if self.vector(side, True) or self.vector(side, False):
            return bool(self.vector(side, True))
        return self.steady_run(side, True)[0] >= self.steady_run(side, False)[0]

    def fill(self, side: int, along_k: bool, first: str, end: str, element: str) -> None:
        """Packs a run along `k` or `line`. `element` is where each goes, in terms of that name."""
        out, count, name = self.out, self.lanes.count, "k" if along_k else "line"
        if vector := self.vector(side, along_k):
            with out.loop("step", f"{first} / {count}", f"{end} / {count}"):
                out.line(f"i64 {name} = step * {count};")
                out.line(f"*(Floats *)&{element} = {self.lanes(vector)};")
            if edges.has_rest(self.size(side, along_k), count):
                with out.loop(name, f"{end} / {count} * {count}", end):
                    out.line(f"{element} = {out(self.value(side, along_k))};")
            return
        length, value = self.steady_run(side, along_k)
        with out.loop("outer", f"{first} / {length}", f"({end} + {length - 1}) / {length}"):
            out.line(f"i64 base = outer * {length}, low = {first} > base ? {first} - base : 0;")
            out.line(f"i64 high = {end} - base < {length} ? {end} - base : {length};")
            with out.loop("inner", "low", "high", simd=length >= 8):
                out.line(f"i64 {name} = base + inner;", f"{element} = {out(value)};")

    def fill_lines(self, side: int, first: str, end: str, count: int) -> None:
        """Packs lines into `a`. Past an edge the last is repeated, and its products are unused."""
        with self.out.loop("r", 0, count):
            self.out.define("line", f"i64 line = {first} + r < {end} ? {first} + r : {end} - 1;")
            self.fill(side, True, "start", "stop", f"a[r * {self.pitch} + k - start]")

    def fill_across(self, side: int, first: str, end: str, array: str, width: int) -> None:
        """Packs lines into panels of `width`, in each of which K is the outer axis."""
        out, size, nbytes = self.out, width * self.tiling.slab, width * self.dtype.itemsize

        def place(offset: str) -> str:
            return (
                f"{array}[{offset} / {width} * {size} + (k - start) * {width} + {offset} % {width}]"
            )

        with out.loop("k", "start", "stop"):
            direct = self.vector(side, False) is not None
            if edges.has_rest(self.size(side), width):  # stale bits could be subnormal, and slow
                last = f"({end} - {first} - 1) / {width} * {width}"
                padded = place(last) if direct else f"staged[{last}]"
                out.line(f"__builtin_memset(&{padded}, 0, {nbytes});")
            if direct:
                return self.fill(side, False, first, end, place(f"(u64)(line - {first})"))
            self.fill(side, False, first, end, f"staged[line - {first}]")
            with out.loop("n", 0, f"{end} - {first}", width):
                out.line(f"__builtin_memcpy(&{place('n')}, staged + n, {nbytes});")

    def pack_right(self) -> None:
        out, count, (panel, _, _, slab) = self.out, self.lanes.count, self.tiling
        if self.dtype is not dtypes.float32 or not self.runs_along_k(_RIGHT):
            return self.fill_across(_RIGHT, "left", "right", "b", panel)
        with out.loop("j", 0, f"(right - left + {panel - 1}) / {panel} * {panel}", count):
            self.fill_lines(_RIGHT, "left + j", "right", count)
            with out.loop("k", 0, "stop - start", count):
                to = f"b + j / {panel} * {panel * slab} + k * {panel} + j % {panel}"
                out.line(f"transpose({to}, {panel}, a + k, {self.pitch}, {count});")

    @contextlib.contextmanager
    def tiles(self, strip: int) -> Iterator[None]:
        out, (_, rows, columns), (_, tall, wide, _) = self.out, self.dot.shape, self.tiling
        across, down = ceil_div(columns, wide), ceil_div(rows, tall)
        with out.loop("item", "begin", "end"):
            out.define("batch", f"i64 batch = item / {across * down};")
            out.line(
                f"i64 top = item / {across} % {down} * {tall}, left = item % {across} * {wide};",
                edges.stop("bottom", "top", tall, rows),
                edges.stop("right", "left", wide, columns),
            )
            if batches := live_batches(self.kernel):
                out.line(f"if (batch >= {out(batches)}) continue;")
            if strips := live_rows(self.kernel, strip):
                end = out(strips * strip)
                out.line(f"if (top >= {end}) continue;", f"if (bottom > {end}) bottom = {end};")
            yield

    def last_k(self) -> int | str:
        """Where the sums end: after whole vectors, and one at least, so that zeros are stored."""
        limit = live_depth(*((self.value(side, True), self.k) for side in (_LEFT, _RIGHT)))
        if limit is None:
            return self.depth
        end, count = self.out(limit), self.lanes.count
        self.out.line(
            f"i64 depth = {end} < 1 ? {count} : ({end} + {count - 1}) / {count} * {count};",
            f"if (depth > {self.depth}) depth = {self.depth};",
        )
        return "depth"

    def prefetch(self, strip: int, by_columns: bool) -> None:
        """Asks for a panel's share of the next strip, and for what its epilogue will touch."""
        out, count, (panel, _, wide, slab) = self.out, self.lanes.count, self.tiling
        vector, steps = self.vector(_LEFT, not by_columns), slab // count
        share = ceil_div(strip * steps, wide // panel)
        for name, start, _ in self.lanes.streams([vector] if vector else []):
            if any(each.op is Op.LOAD for each in toposort([start])):
                continue  # past an edge, working out the address would itself be out of bounds
            with out.loop("n", f"j / {panel} * {share}", f"(j / {panel} + 1) * {share}"):
                if by_columns:
                    out.define("k", "i64 k = start + n;")
                    out.define("step", f"i64 step = i / {count} + 1;")
                else:
                    out.define("line", f"i64 line = i + {strip} + n / {steps};")
                    out.define("step", f"i64 step = start / {count} + n % {steps};")
                out.line(f"__builtin_prefetch({name} + {out(start)}, 0, 2);")
        (_, rows, columns), kernel = self.dot.shape, self.kernel
        with out.block(f"if (stop == {self.depth})"), out.loop("row", "i", "below"):
            for name, node in zip(out.parameters, kernel.parameters, strict=False):
                if node.size == kernel.size and (node in kernel.outputs or node in kernel.in_step):
                    first = f"{name} + (batch * {rows} + row) * {columns} + left + j"
                    for offset in range(0, panel, 64 // node.dtype.itemsize):
                        out.line(f"__builtin_prefetch({first} + {offset}, 0, 2);")

    def write_packed(self, packed: Packed) -> str:
        """Returns the helper that it calls."""
        out, height, (panel, tall, wide, slab) = self.out, packed.height, self.tiling
        # A left operand that is stored by columns is packed that way, a vector of rows at a time.
        by_columns = not self.runs_along_k(_LEFT)
        depth, strip = self.depth, max(self.lanes.count * by_columns, height)
        # With a single slab, each strip of the result is finished as soon as it is begun.
        kept, origin = (tall, "top") if depth > slab else (strip, "i")
        out.scratch("a", self.dtype, max(strip, self.lanes.count) * self.pitch)
        out.scratch("b", self.dtype, wide * slab)
        out.scratch("c", self.dtype, kept * wide)
        out.scratch("staged", self.dtype, max(wide, strip))
        kinds = {operand.dtype for operand in self.dot.sources}
        pairs = self.target.bfloat16_pairs and kinds == {dtypes.bfloat16}
        steps = "(stop - start + 1) / 2" if pairs else "stop - start"
        with self.tiles(strip), out.loop("start", 0, end := self.last_k(), slab):
            out.line(edges.stop("stop", "start", slab, depth))
            if end != depth:
                out.line(f"if (stop > {end}) stop = {end};")
            self.pack_right()
            if pairs:
                with out.loop("j", 0, "right - left", panel):
                    out.line(f"pair_up(b + j * {slab}, stop - start, {panel});")
            with out.loop("i", "top", "bottom", strip):
                out.line(f"i64 below = i + {strip} < bottom ? i + {strip} : bottom;")
                if by_columns:
                    self.fill_across(_LEFT, "i", "below", "a", strip)
                else:
                    self.fill_lines(_LEFT, "i", "below", strip)
                if pairs:
                    width = strip if by_columns else 1
                    with out.loop("r", 0, strip, width):
                        out.line(f"pair_up(a + r * {self.pitch}, stop - start, {width});")
                with out.loop("j", 0, "right - left", panel):
                    self.prefetch(strip, by_columns)
                    with out.loop("r", 0, strip, height):
                        sums = f"c + (i + r - {origin}) * {wide} + j"
                        operands = f"a + r, b + j * {slab}"
                        out.line(f"multiply({operands}, {sums}, {steps}, !start);")
                with out.block(f"if (stop == {end})"):
                    self.finish("i", "below", f"c[(row - {origin}) * {wide} + column - left]")
        strides = (1, strip) if by_columns else (self.pitch, 1)
        return multiply("multiply", packed, self.dtype, strides, wide, self.target, pairs)

    def write_streamed(self, vector: Expr, height: int) -> None:
        out, count, wide, depth = self.out, self.lanes.count, self.tiling.wide, self.depth
        rows, self.pitch = round_up(self.size(_LEFT), height), round_up(depth, 16) + 16
        out.scratch("a", self.dtype, rows * self.pitch)
        out.scratch("c", self.dtype, rows * wide)
        line = f"i64 line = {spread_row('left', 'right', self.size(_RIGHT))};"
        with self.tiles(_BAND):
            out.line(f"i64 start = 0, stop = {depth};")
            self.fill_lines(_LEFT, "top", "bottom", rows)
            with out.loop("turn", 0, turns("left", "right")), out.loop("i", 0, rows, height):
                out.line(f"Floats sums[{height}][{ROWS}];")
                with out.unrolled("n", height * ROWS):
                    out.line(f"sums[n / {ROWS}][n % {ROWS}] = (Floats){{0}};")
                with out.loop("step", 0, depth // count), out.unrolled("r", ROWS):
                    out.define("line", line)
                    self.lanes.prefetch([vector], variable("line", self.size(_RIGHT)))
                    right = self.lanes(vector)
                    with out.unrolled("n", height):
                        left = f"((Floats *)(a + (i + n) * {self.pitch}))[step]"
                        out.line(f"sums[n][r] += {left} * {right};")
                with out.unrolled("n", height):
                    out.line(f"f32 totals[{ROWS}];", "sum_each(totals, sums[n]);")
                    with out.unrolled("r", ROWS):
                        out.define("line", line)
                        out.line(f"c[(i + n) * {wide} + line - left] = totals[r];")
            if edges.has_rest(depth, count):
                with out.loop("line", "left", "right"), out.loop("k", depth - depth % count, depth):
                    product = f"a[n * {self.pitch} + k] * {out(self.value(_RIGHT, True))}"
                    with out.loop("n", 0, rows):
                        out.line(f"c[n * {wide} + line - left] += {product};")
            self.finish("top", "bottom", f"c[row * {wide} + column - left]")

    def finish(self, top: str, bottom: str, element: str) -> None:
        out, (_, rows, columns) = self.out, self.dot.shape
        row, column = variable("row", rows), variable("column", columns)
        product = convert(placeholder("product", self.dtype), self.dot.dtype)
        work = Work(self.kernel, self.batch * rows + row, column, columns, product)
        with out.loop("row", top, bottom), out.loop("column", "left", "right", simd=True):
            out.define("product", f"{c_type(self.dtype)} product = {element};")
            out.finish(work, row, column)


def configurations(kernel: Kernel, target: Target) -> list[Packed | Streamed]:
    """Those whose sums fit in the registers."""
    roomy, dot = target.vector_bytes == 64, _Dot(kernel, target)
    heights = [height for height in (1, 2, 4, 8) if height <= tallest(target)]
    streams = dot.size(_LEFT) <= _BAND and dot.vector(_RIGHT, True) is not None
    return [
        *(Packed(height, vectors) for height in heights for vectors in (1, 2, 3)),
        *(Streamed(height) for height in range(1, 7 if roomy else 4) if streams),
    ]


def render(
    kernel: Kernel, form: Packed | Streamed, name: str, target: Target, copies: int
) -> Program:
    dot, helpers = _Dot(kernel, target, form.vectors if isinstance(form, Packed) else 1), ""
    if isinstance(form, Packed):
        helpers = dot.write_packed(form)
    elif vector := dot.vector(_RIGHT, True):
        dot.write_streamed(vector, form.height)
    batches, rows, columns = dot.dot.shape
    items = batches * ceil_div(rows, dot.tiling.tall) * ceil_div(columns, dot.tiling.wide)
    return dot.out.program(name, items, helpers)
