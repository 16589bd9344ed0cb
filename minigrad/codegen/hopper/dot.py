"""The dot skeleton on Hopper.

Feeding warps fill a ring of stages. One or two warpgroups multiply them, and leave each finished
tile in shared memory. Helping warps take it from there through the epilogue while the next tile is
multiplied. A block's last tile, and every tile if registers are short, is left to its makers.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator

from minigrad.codegen.extents import live_batches, live_depth, live_rows, read_variables
from minigrad.codegen.hopper.copied import Copies, Runs, runs_of
from minigrad.codegen.hopper.epilogue import write_epilogue
from minigrad.codegen.hopper.operands import Boxes, Matrix, descriptor, matrix_of, slice_offset
from minigrad.codegen.hopper.order import order_of
from minigrad.codegen.hopper.printer import GROUP, LINE, HopperPrinter, kind_of
from minigrad.codegen.hopper.scaled import Scaled, has_room, taken_apart
from minigrad.codegen.hopper.unpacked import Unpacked
from minigrad.codegen.program import Program, Target
from minigrad.helpers import ceil_div, round_up
from minigrad.ir.index import Expr, number, variable
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel
from minigrad.schedule.packed import dot_of
from minigrad.schedule.tiles import Dot, HopperTile, hopper_tiles, unpacking_span, wants_seats

_BARRIER_BYTES, _MOST_STAGES = 512, 16
_FEW_ROWS = 128
_STARTS = ("first_row", "first_column")


def _value(kernel: Kernel, side: int, line: Expr, k: Expr) -> Expr:
    (dot,) = kernel.stages_of(Op.MATMUL)
    source = (taken_apart(dot)[0] if dot_of(dot).dtype.is_fp8 else dot.sources)[side]
    return kernel.lowering().value(source, (variable("batch", source.shape[0]), line, k))


def _axes(kernel: Kernel, side: int) -> tuple[Expr, Expr]:
    _, lines, depth = kernel.stages_of(Op.MATMUL)[0].sources[side].shape
    return variable("line", max(lines, 2)), variable("k", depth)


def _operands(kernel: Kernel) -> list[Matrix | Runs | None]:
    """How each that passes through shared memory lies in memory, if it can be fetched at all."""
    (dot,), found = kernel.stages_of(Op.MATMUL), []
    for side, source in enumerate(dot.sources[: len(dot.sources) - dot_of(dot).packed]):
        value_at, axes = functools.partial(_value, kernel, side), _axes(kernel, side)
        sizes = source.shape[1], source.shape[2]
        matrix = matrix_of(value_at(*axes), axes, sizes)
        if matrix and sizes[1] * matrix.dtype.itemsize % LINE == 0:  # no step crosses the end of K
            others = [each for each in matrix.limits[1] if each is not number(sizes[1])]
            matrix = matrix._replace(limits=(matrix.limits[0], others))
        found.append(matrix or runs_of(value_at, sizes, dot_of(dot).dtype.itemsize))
    return found


def as_fetched(dot: Dot, kernel: Kernel) -> Dot | None:
    """With how its operands lie, if this skeleton can fetch them."""
    operands = _operands(kernel)
    copied = not all(isinstance(each, Matrix) for each in operands)
    if not all(operands) or operands[2:] and copied:
        return None
    left, right = (any(each and each.transposed for each in operands[side::2]) for side in (0, 1))
    return dot._replace(transposed=(left, right), copied=copied)


def configurations(kernel: Kernel, target: Target) -> list[HopperTile]:
    dot = dot_of(kernel.stages_of(Op.MATMUL)[0])
    fetched = hopper_tiles(dot, target) and as_fetched(dot, kernel)
    tiles = hopper_tiles(fetched, target) if fetched else []
    return [tile for tile in tiles if has_room(kernel.stages_of(Op.MATMUL)[0], tile)]


class _Dot:
    def __init__(self, kernel: Kernel, tile: HopperTile, target: Target, copies: int) -> None:
        self.kernel, self.tile, (self.dot,) = kernel, tile, kernel.stages_of(Op.MATMUL)
        sizes = dot_of(self.dot)
        (batches, rows, columns, _), self.dtype = sizes.shape, sizes.dtype
        self.warps = 4 * tile.groups
        # Neighbours' stores must touch, or each fills only half of its sectors.
        pack = 8 if any(node.dtype.itemsize < 4 for node in kernel.outputs) else 4
        self.out = out = HopperPrinter(kernel, min(columns & -columns, pack), copies)
        self.step, self.sides = LINE // self.dtype.itemsize, (tile.rows, tile.columns)
        feeds: list[Boxes | Copies] = []
        for side, operand in zip(itertools.cycle((0, 1)), _operands(kernel)):
            # The copy engine makes up lines past an edge several times slower than it fetches them,
            # so few lines are followed by whatever is next in shared memory. Their sums go unused.
            shape = min(self.sides[side], sizes.shape[1 + side]), self.step
            if isinstance(operand, Matrix):
                feeds.append(Boxes(out, operand, shape))
            elif operand:
                feeds.append(Copies(out, operand, shape))
        self.terms = [feeds[place : place + 2] for place in range(0, len(feeds), 2)]
        self.take_term(0)
        self.unpacked, self.span = None, unpacking_span(sizes) if sizes.packed else self.step
        if sizes.packed:
            weight_at = functools.partial(_value, kernel, 1)
            self.unpacked = Unpacked(out, weight_at, (columns, self.depth), self.span)
        self.scaled = Scaled(out, self.dot, tile, _STARTS) if self.dtype.is_fp8 else None
        self.copied = any(isinstance(feed, Copies) for feed in self.feeds)
        self.down = ceil_div(rows, tile.rows)
        self.across = ceil_div(columns, tile.columns)
        self.tiles = batches * self.down * self.across
        self.share_memory(target, copies)
        self.order = order_of(tile, sizes, copies, out.seats)

    def take_term(self, term: int) -> None:
        """The code that follows is for this pair of operands."""
        kernel, own = self.kernel, (2 * term, 2 * term + 1)
        self.term, self.feeds = term, self.terms[term]
        self.depth = self.dot.sources[own[0]].shape[2]
        self.end = live_depth(
            *((_value(kernel, s, *_axes(kernel, s)), _axes(kernel, s)[1]) for s in own)
        )

    def each_step(self) -> Iterator[None]:
        """Writes the loop along K of each term."""
        for term in range(len(self.terms)):
            self.take_term(term)
            with self.along_k(self.step):
                yield
        self.take_term(0)

    def share_memory(self, target: Target, copies: int) -> None:
        """Decides on the blocks, the warps' roles and the stages."""
        out, tile = self.out, self.tile
        self.pitch = (tile.columns + 8) * self.dot.dtype.itemsize  # padded, to spread the banks
        finished = tile.rows * self.pitch
        stage = max(sum(feed.nbytes for feed in feeds) for feeds in self.terms)
        overrun = max(
            round_up(self.sides[side], 64 if feed.transposed else 8) * LINE - feed.nbytes
            for feeds in self.terms
            for side, feed in enumerate(feeds)
        )
        room = target.shared_bytes - _BARRIER_BYTES - max(overrun, 0)
        self.blocks = max(target.processors // copies, 1)
        # Narrow blocks that unpack share a multiprocessor, so that more loads are in flight.
        shares = self.unpacked and tile.width <= 64
        self.persistent = self.blocks < self.tiles and room - finished >= 3 * stage and not shares
        one_each = self.persistent or self.tiles <= self.blocks  # block, on each multiprocessor
        if one_each and copies <= target.processors and not self.unpacked:
            wanted = wants_seats(tile, dot_of(self.dot, copies), target)
            out.seats = target.processors * target.choose("seats", [False, True], wanted)
        self.blocks = self.blocks if self.persistent or out.seats else self.tiles
        # Unpacking beside many sums takes the registers that a feeding warpgroup can spare.
        self.lends = (
            bool(self.unpacked) and tile.groups == 2 and tile.width > 128 and not self.copied
        )
        self.feeders = 4 if self.copied or self.lends else 1
        self.helpers = 4 * (tile.width <= 160) if self.copied else 3
        self.helpers *= self.persistent and not self.unpacked
        if self.scaled and tile.groups == 2 and tile.width > 128 - 16 * self.scaled.grouped:
            self.lends, self.helpers = True, self.helpers * (not self.copied)
            self.feeders = 4 - self.helpers
        room = room // 4 if shares else room - finished * self.persistent
        steps = ceil_div(dot_of(self.dot).shape[3], self.step) * ceil_div(self.tiles, self.blocks)
        self.stages = max(min(room // stage, _MOST_STAGES, steps), 2)
        ring = self.stages * stage + max(overrun, 0)
        fillers = 1 + GROUP * self.copied
        if self.persistent:
            out.channel("ring", self.stages, stage, self.warps, fillers, ring)
            out.reserve("finished", finished)
        else:  # a block's only tile takes the place of its stages
            out.channel("ring", self.stages, stage, self.warps, fillers, max(ring, finished))
            out.line("char *finished = ring_room;")
        if self.helpers:
            out.barrier("ready", 32 * self.warps)
            out.barrier("taken", 32 * self.helpers)

    def locate(self, serial: str) -> None:
        """From a tile's number to its batch, top and left. One that would cross an edge is moved
        back from it, which spares the copy engine making up lines."""
        out = self.out
        out.define("batch", f"int batch = {serial} / (down * {self.across});")
        self.order.locate(out, f"{serial} % (down * {self.across})", self.tile, self.across)
        for side, own in enumerate(("top", "left")):
            feeds = [feed for feeds in self.terms for feed in feeds[side:][:1]]
            last = self.dot.shape[1 + side] - self.sides[side]
            moves = feeds and last > 0 and all(isinstance(each, Boxes) for each in feeds)
            # A box starts at a multiple of 16 bytes.
            moves = moves and not (last % 8 and any(each.transposed for each in feeds))
            out.line(f"int {_STARTS[side]} = {f'min({own}, {last})' if moves else own};")

    @contextlib.contextmanager
    def each_tile(self, spare: int = 0) -> Iterator[None]:
        more = f"tile + {spare * self.blocks} < tiles"
        first = f"first_tile(seat, {self.blocks}, tiles)" if self.out.seats else "blockIdx.x"
        loop = f"for (u32 tile = {first}; {more}; tile += {self.blocks})"
        with self.out.block(f"#pragma unroll 1\n{loop}"):
            self.locate("tile")
            yield

    def along_k(
        self, step: int, k: str = "k", first: str = "0", span: int = 0
    ) -> contextlib.AbstractContextManager[None]:
        """There is one turn at least, whose stage `multiply` gives back at its end."""
        more = f"{k} < {self.depth}" + f" && {k} < {first} + {span}" * bool(span)
        if self.end and not self.unpacked:
            more = f"!{k} || {more} && {k} < {self.out(self.end)}"
        return self.out.block(f"#pragma unroll 1\nfor (int {k} = {first}; {more}; {k} += {step})")

    def in_stage(self, side: int) -> str:
        return f"ring.stage() + {self.feeds[0].nbytes * side}"

    def feed(self) -> None:
        with self.each_tile():
            for _ in self.each_step():
                self.feed_stage()
        self.out.line("let_next_start();")

    def streams(self, right: Matrix) -> bool:
        """Whether it looks like weights that few rows read once. With a transposed left operand it
        would be activations, which the next kernels may want."""
        wanted = self.dot.sources[2 * self.term + 1].size  # a split's padding included
        shared = 2 * self.kernel.parameters[right.parameter].size <= wanted  # between batches
        few = self.down == 1 and self.dot.shape[1] <= _FEW_ROWS
        return few and not (shared or self.feeds[0].transposed)

    def feed_stage(self) -> None:
        out, sides = self.out, list(enumerate(self.feeds))
        boxes = [(side, feed) for side, feed in sides if isinstance(feed, Boxes)]
        out.line("ring.claim();")
        with out.block(f"if (threadIdx.x == {32 * self.warps})" * self.copied):
            out.line(f"arrive_expecting(ring.arrival(), {sum(b.fetched for _, b in boxes)});")
            for side, each in boxes:
                streamed = side == 1 and self.streams(each.matrix)
                each.fetch(self.in_stage(side), _STARTS[side], "k", "ring.arrival()", streamed)
        for side, feed in sides:
            if isinstance(feed, Copies):
                feed.fetch(self.in_stage(side), _STARTS[side], "k")
        out.line(*["arrive_after_copies(ring.arrival());"] * self.copied, "ring.advance();")

    def receive(self, offset: int) -> list[str]:
        """Waits for the step `offset` past `k`. Gives the operands of its product number `i`."""
        out, operands = self.out, []
        out.line("ring.receive();", *["publish();"] * self.copied)
        for side, feed in enumerate(self.feeds):
            at, place = self.in_stage(side), side ^ self.tile.swapped
            if isinstance(feed, Boxes):
                feed.clear_rest(at, _STARTS[side], f"(k + {offset})")
            at += f" + warp / 4 * {64 * LINE}" * (place == 0)
            whole = descriptor(at, feed.strip_bytes, feed.transposed)
            operands.append(f"{whole} + {slice_offset('i', feed.strip_bytes, feed.transposed)}")
        return operands[:: -1 if self.tile.swapped else 1]

    def multiply_stage(self, offset: int, registers: str = "") -> None:
        """The step `offset` past `k`. Its first operand may be in `registers`."""
        out, tile = self.out, self.tile
        operands = [f"{registers} + 4 * i"] * bool(registers) + self.receive(offset)
        flips = [feed.transposed for feed in self.feeds] + [False]
        first, second = flips[tile.swapped], flips[not tile.swapped]
        product = out.multiply(tile.width, self.dtype, (first, second), bool(registers))
        count = min(ceil_div(4 * self.depth, self.step), 4)  # fewer for an adapter's term
        out.line(
            "begin_products();",
            f"EACH(i, {count}) {product}(sums, {', '.join(operands)}, 1);",
            "commit_products();",
            f"finish_products<{int(self.span > self.step or not registers)}>();",
            f"if (k + {offset + self.term}) ring.release(used);",
            "used = ring.slot, ring.advance();",
        )

    def multiply(self) -> None:
        out, count = self.out, self.span // self.step
        out.line(f"f32 sums[{self.tile.width // 2}] = {{}};", "u32 used = 0;", "pin(sums);")
        if self.scaled:
            self.scaled.multiply(self.along_k, lambda: self.receive(0))
            return
        if not self.unpacked:
            for _ in self.each_step():
                self.multiply_stage(0)
        else:
            self.unpacked.start("left")
            out.line(f"u32 weights[{count}][16] = {{}};")
            with self.along_k(self.span):
                self.unpacked.advance(f"k / {self.span}")
                for step in range(count):
                    self.unpacked.unpack(f"weights[{step}]", step)
                    out.line(f"pin(weights[{step}]);")
                    self.multiply_stage(step * self.step, f"weights[{step}]")
                    out.line(f"pin(weights[{(step + 1) % count}]);")
        out.line("finish_products<0>();", "pin(sums);", "ring.release(used);")

    def consume(self) -> None:
        out, tile, dtype, threads = self.out, self.tile, self.dot.dtype, 32 * self.warps
        corner = f"warp * {16 * (dtype.itemsize if tile.swapped else self.pitch)}"
        stage = f"stage_halves<{kind_of(dtype)}, " if dtype.is_half else "stage_floats<"
        stage += f"{tile.width}, {int(tile.swapped)}>(finished + {corner}, {self.pitch}, sums);"
        with self.each_tile():
            self.multiply()
            out.line(
                "await(taken, parity ^= 1);" if self.helpers else f"meet(1, {threads});", stage
            )
            if self.helpers:
                with out.block(f"if (tile + {self.blocks} < tiles)"):
                    out.line("arrive(ready);", "continue;")
            out.line(f"meet(1, {threads});")
            write_epilogue(out, tile, self.pitch, "threadIdx.x", threads)

    def help(self) -> None:
        out, thread = self.out, f"threadIdx.x - {32 * (self.warps + self.feeders)}"
        with self.each_tile(spare=1):
            out.line("await(ready, parity);", "parity ^= 1;")
            write_epilogue(out, self.tile, self.pitch, thread, 32 * self.helpers)
            out.line("arrive(taken);")

    def serve(self) -> None:
        out, warps = self.out, self.warps
        feeding = f"warp < {warps + 4}" if self.copied else f"threadIdx.x == {32 * warps}"
        with out.block(f"if ({feeding})"):
            self.feed()
        if self.helpers:
            with out.block(f"if (warp >= {warps + self.feeders})"):
                self.help()

    def prefetch_weights(self) -> None:
        """Quantized ones are asked for early. Plain ones would hold up the kernel before."""
        if self.unpacked and self.dot.shape[1] <= 2 * _FEW_ROWS:
            with self.out.block(f"if (warp < {self.warps})"):
                self.locate("blockIdx.x")
                self.unpacked.prefetch_start("left")

    def write(self, name: str, target: Target) -> Program:
        out, warps = self.out, self.warps
        out.line(f"u32 parity = 0, down = {self.down};")
        out.open_channels()
        read_variables(out, self.kernel)
        self.prefetch_weights()
        out.line("wait_for_previous();")
        if strips := live_rows(self.kernel, self.tile.rows):
            out.line(f"down = {out(strips)};")
        batches = live_batches(self.kernel) or number(self.dot.shape[0])
        out.line(f"u32 tiles = down * {out(batches * self.across)};")
        out.roles(
            warps, self.consume, self.serve, self.lends, self.scaled.kept if self.scaled else 40
        )
        return out.launch(name, self.blocks, 32 * (warps + self.feeders + self.helpers), target)


def render(kernel: Kernel, tile: HopperTile, name: str, target: Target, copies: int) -> Program:
    return _Dot(kernel, tile, target, copies).write(name, target)
