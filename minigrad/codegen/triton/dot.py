"""The dot skeleton on a GPU's tensor cores.

On Hopper, an operand that is a plain strided matrix is fetched by the copy engine through a
descriptor; any other is loaded through its hole. A block stays on its multiprocessor and takes tile
after tile, so the next tile's loads overlap this one's epilogue.
"""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from minigrad.codegen.program import Program, Target
from minigrad.codegen.triton.printer import TritonPrinter, precision
from minigrad.codegen.triton.unpack import unpacked_tile
from minigrad.codegen.work import Work
from minigrad.dtype import dtypes
from minigrad.helpers import ceil_div, next_power_of_two
from minigrad.ir.index import TRUE, Expr, placeholder, stride_of, variable
from minigrad.ir.node import toposort
from minigrad.ir.ops import Op
from minigrad.ir.scalar import conjuncts, convert
from minigrad.schedule.kernel import Kernel
from minigrad.schedule.packed import FUSED, fused_tile, unpacking_of
from minigrad.schedule.tiles import Shape, Tile, choose_tile, is_short, one_pass

_GROUP = 8  # rows of tiles that are worked through together, so that they share the L2 cache
# With few rows, the start of each weight row is requested while the previous kernel finishes.
_AHEAD, _LINE = 8, 64


class Style(NamedTuple):
    tile: Tile
    persistent: bool
    parts: int  # the epilogue takes the tile in this many pieces, to save registers
    brief: bool  # whether it starts while the previous kernel finishes


class Matrix(NamedTuple):
    """A tensor descriptor over (batch, outer, inner), or over the last two."""

    name: str
    batched: bool
    transposed: bool

    def place(self, first: str, second: str) -> str:
        starts = (second, first) if self.transposed else (first, second)
        return f"[{'batch, ' * self.batched}{', '.join(starts)}]"


def choose_style(kernel: Kernel, shape: Shape, copies: int, target: Target) -> Style:
    left, right = kernel.stages_of(Op.MATMUL)[0].sources
    itemsize, whole = left.dtype.itemsize, (shape[0] * copies, *shape[1:])
    packed, short = unpacking_of(right) == FUSED, is_short(whole, itemsize, target)
    tile = (fused_tile if packed else choose_tile)(whole, itemsize, target)
    depth = max(min(tile.depth * 2 // itemsize, next_power_of_two(shape[3])), 16)
    parts = max(tile.columns // 64, 1)
    persistent = target.capability >= 90 and one_pass(itemsize) and tile.rows >= 64 and not short
    # A block that goes on to another tile cannot lend its stages to the epilogue.
    room = target.shared_bytes - 1024 - (0 if short else 4 * tile.rows * tile.columns // parts)
    stages = min(tile.stages, room // ((tile.rows + tile.columns) * depth * itemsize))
    one_wave = itemsize == 2 and tile.blocks(whole) <= target.processors
    brief = short or packed or one_wave or shape[1] < 128
    return Style(tile._replace(depth=depth, stages=max(stages, 2)), persistent, parts, brief)


def _flipped(tile: str) -> str:
    return tile.removesuffix(".T") if tile.endswith(".T") else f"{tile}.T"


class _Dot:
    def __init__(self, kernel: Kernel, target: Target, copies: int) -> None:
        self.kernel, self.target, self.out = kernel, target, TritonPrinter(kernel, target)
        (self.dot,) = kernel.stages_of(Op.MATMUL)
        batches, rows, columns = self.dot.shape
        self.shape = (batches, rows, columns, self.dot.sources[0].shape[2])
        self.style = choose_style(kernel, self.shape, copies, target)
        self.batch = variable("batch", self.shape[0])

    def describe(
        self, name: str, value: Expr, axes: tuple[Expr, Expr], block: tuple[int, int]
    ) -> Matrix | None:
        """A descriptor for what `value` loads, if the copy engine can address it."""
        if self.target.capability < 90 or value.op is not Op.LOAD:
            return None
        index, everything = value.sources[0], (self.batch, *axes)
        extents = [axis.high + 1 for axis in everything]
        for test in conjuncts(value.sources[1]):  # the engine itself pads the far edges with zeros
            if test.op is not Op.LT:
                return None
            axis, limit = test.sources
            if axis not in axes or limit.op is not Op.CONSTANT:
                return None
            place = everything.index(axis)
            extents[place] = min(extents[place], limit.arg)
        strides = [stride_of(index, axis) for axis in everything]
        if None in strides or 1 not in strides[1:] or min(block) * value.dtype.itemsize < 32:
            return None
        steps = [stride or 0 for stride in strides]
        offset = index - self.batch * steps[0] - axes[0] * steps[1] - axes[1] * steps[2]
        transposed = steps[2] != 1
        order = [0] * (steps[0] != 0) + ([2, 1] if transposed else [1, 2])
        if offset.op is not Op.CONSTANT or min(steps[axis] for axis in order) <= 0:
            return None
        if any(
            n * value.dtype.itemsize % 16 for n in (offset.arg, *(steps[a] for a in order[:-1]))
        ):
            return None
        sizes = ([extents[a], steps[a], (1, *block)[a]] for a in order)
        shape, apart, box = map(list, zip(*sizes, strict=True))
        base = self.out.parameters[value.arg] + f" + {offset.arg}" * bool(offset.arg)
        self.out.line(f"{name} = tl.make_tensor_descriptor({base}, {shape}, {apart}, {box})")
        return Matrix(name, steps[0] != 0, transposed)

    def locate(self, tile: str) -> None:
        """From a tile's number to its batch, top and left."""
        size = self.style.tile
        down, across = ceil_div(self.shape[1], size.rows), ceil_div(self.shape[2], size.columns)
        group = next(n for n in range(min(_GROUP, down), 0, -1) if down % n == 0)
        self.out.define("batch", f"batch = {tile} // {down * across}")
        band = f"{tile} % {down * across} // {group * across}"
        self.out.line(f"top = ({band} * {group} + {tile} % {group}) * {size.rows}")
        self.out.line(f"left = {tile} // {group} % {across} * {size.columns}")

    def write(self, name: str, copies: int) -> Program:
        out, (tile, persistent, _, brief) = self.out, self.style
        _, rows, columns, depth = self.shape
        lowering = self.kernel.lowering()
        # A lone row needs its variable too, for the mask that leaves out the rest of the tile.
        row, column = variable("row", max(rows, 2)), variable("column", columns)
        left_k, right_k = variable("left_k", depth), variable("right_k", depth)
        left = lowering.value(self.dot.sources[0], (self.batch, row, left_k))

        def right_at(k: Expr) -> Expr:
            return lowering.value(self.dot.sources[1], (self.batch, column, k))

        right = right_at(right_k)
        packed = unpacking_of(self.dot.sources[1]) == FUSED
        # The copy engine makes up rows past the edge several times slower than it fetches them.
        ragged = rows == 1 or (brief and not (persistent or packed) and rows % tile.rows)
        a = None if ragged else self.describe("a", left, (row, left_k), (tile.rows, tile.depth))
        b = self.describe("b", right, (right_k, column), (tile.depth, tile.columns))
        if (
            rows < 128
            and b
            and b.transposed
            and right.sources[1] is TRUE
            and depth >= _AHEAD * _LINE
        ):
            self.locate("tl.program_id(0)")
            out.tile("column", "left", tile.columns, 1, columns)
            out.tile("line", "0", _AHEAD, 0, None)
            out.prefetch(right_at(variable("line", _AHEAD) * _LINE))
        out.wait_for_previous(brief)

        tiles = tile.blocks(self.shape)
        room = max(self.target.processors // copies, 1)
        blocks = min(tiles, room) if persistent and a and b else tiles
        with contextlib.ExitStack() as stack:
            out.line("tile = tl.program_id(0)")
            if blocks < tiles:
                # The epilogue counts tiles for itself, which frees the loads to run a tile ahead.
                out.line(f"finished = tile - {blocks}")
                loop = f"for tile in tl.range(tl.program_id(0), {tiles}, {blocks}, flatten=True)"
                stack.enter_context(out.block(loop))
            self.locate("tile")
            if not a:
                out.tile("row", "top", tile.rows, 0, rows)
            if not b:
                out.tile("column", "left", tile.columns, 1, columns)
            # Only the left operand can go from registers straight to the tensor cores.
            shape = (tile.columns, tile.rows) if packed else (tile.rows, tile.columns)
            out.line(f"sums = tl.zeros({shape}, tl.float32)")
            with out.block(f"for k in range(0, {depth}, {tile.depth})"):
                first = self.operand(a, left, ("top", "k"), "left_k", (tile.rows, tile.depth))
                second = unpacked_tile(out, right_at, depth, tile) or self.operand(
                    b, right, ("k", "left"), "right_k", (tile.depth, tile.columns)
                )
                both = f"{_flipped(second)}, {_flipped(first)}" if packed else f"{first}, {second}"
                out.line(f"sums = tl.dot({both}, sums{precision(left.dtype)})")
            if packed:
                out.line("sums = sums.T")
            if blocks < tiles:
                out.line(f"finished += {blocks}")
                self.locate("finished")
            if a:
                out.tile("row", "top", tile.rows, 0, rows)
            self.epilogue(row)
        warps = tile.warps if a and b else max(tile.warps, 4)  # then the threads do the loading
        return out.program(name, blocks, warps, tile.stages, copies, tile.resident)

    def operand(
        self,
        matrix: Matrix | None,
        value: Expr,
        starts: tuple[str, str],
        k: str,
        shape: tuple[int, int],
    ) -> str:
        if matrix:
            block = shape[::-1] if matrix.transposed else shape
            loaded = (
                f"{matrix.name}.load({matrix.place(*starts)})" + f".reshape{block}" * matrix.batched
            )
            return loaded + ".T" * matrix.transposed
        self.out.tile(k, "k", self.style.tile.depth, starts.index("k"), self.shape[3])
        return self.out.operand(value, shape, k)

    def epilogue(self, row: Expr) -> None:
        out, tile = self.out, self.style.tile
        _, rows, columns, _ = self.shape
        pieces, width = ["sums"], tile.columns
        while len(pieces) < self.style.parts:
            width //= 2
            for piece in pieces:
                halves = f"{piece}.reshape({tile.rows}, 2, {width}).permute(0, 2, 1).split()"
                out.line(f"{piece}0, {piece}1 = {halves}")
            pieces = [piece + half for piece in pieces for half in "01"]
        out.whole.update(pieces)
        works = []
        for place, piece in enumerate(pieces):
            column = variable(f"column{place}", columns)
            out.tile(f"column{place}", f"left + {place * width}", width, 1, columns)
            if columns % tile.columns:
                out.limits[f"column{place}"] = columns
            out.scopes[-1].names.add(piece)
            product = convert(placeholder(piece, dtypes.float32), self.dot.dtype)
            work = Work(self.kernel, self.batch * rows + row, column, columns, product)
            works.append(work)
        # One wait for all of the tile's loads, if they are few enough for the registers.
        for expr in toposort([value for work in works for value in work.last_pass()]):
            if expr.op is Op.LOAD and len(self.kernel.inputs) <= 3 and expr.dtype.itemsize <= 2:
                out(expr)
        for work in works:
            for _, value, name in work.stores:
                out.store(name, work.index, out.filled(value, (tile.rows, width)))


def render_dot(kernel: Kernel, name: str, target: Target, copies: int) -> Program:
    return _Dot(kernel, target, copies).write(name, copies)
