"""The dot skeleton on a GPU's tensor cores.

On Hopper, an operand that is a plain strided matrix is fetched by the copy engine through a
descriptor; any other is loaded through its hole. A block stays on its multiprocessor and takes tile
after tile, so the next tile's loads overlap this one's epilogue.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from minigrad.codegen import edges
from minigrad.codegen.extents import limit_on, live_count, live_depth
from minigrad.codegen.program import Program, Target
from minigrad.codegen.triton.printer import TritonPrinter, precision
from minigrad.codegen.triton.unpack import unpacked_tile
from minigrad.codegen.work import Work
from minigrad.dtype import dtypes
from minigrad.helpers import ceil_div, next_power_of_two
from minigrad.ir.index import TRUE, ZERO, Expr, placeholder, stride_of, variable
from minigrad.ir.node import toposort
from minigrad.ir.ops import Op
from minigrad.ir.scalar import conjuncts, convert
from minigrad.schedule.kernel import Kernel
from minigrad.schedule.packed import dot_of
from minigrad.schedule.tiles import Dot, Tile, one_pass, valid_tiles

_GROUP = 8  # rows of tiles that are worked through together, so that they share the L2 cache
# With few rows, the start of each weight row is requested while the previous kernel finishes.
_AHEAD, _LINE = 8, 64


@dataclass(frozen=True)
class Tiling:
    tile: Tile
    persistent: bool  # whether a block takes tile after tile


def configurations(kernel: Kernel, target: Target) -> list[Tiling]:
    dot = dot_of(kernel.stages_of(Op.MATMUL)[0])
    tiles = valid_tiles(dot, target)
    lasting = [tile for tile in tiles if tile.kind == "large" and tile.rows >= 64]
    lasting = lasting if target.capability >= 90 and one_pass(dot.dtype) else []
    return [Tiling(tile, False) for tile in tiles] + [Tiling(tile, True) for tile in lasting]


class Matrix(NamedTuple):
    """A tensor descriptor over (batch, outer, inner), or over the last two."""

    name: str
    batched: bool
    transposed: bool

    def place(self, first: str, second: str) -> str:
        starts = (second, first) if self.transposed else (first, second)
        return f"[{'batch, ' * self.batched}{', '.join(starts)}]"


def _pieces(tile: Tile) -> int:
    """The epilogue takes the tile in so many, to save registers."""
    return max(tile.columns // 64, 1)


def _fitted(tile: Tile, dot: Dot, target: Target) -> Tile:
    """With the depth, the stages and the limit on blocks that it has in this launch."""
    itemsize, sides = dot.dtype.itemsize, tile.rows + tile.columns
    depth = max(min(tile.depth * 2 // itemsize, next_power_of_two(dot.shape[3])), 16)
    blocks = ceil_div(tile.blocks(dot.shape), target.processors)
    if tile.kind == "short":  # below 64 rows one stage is in registers
        room = target.shared_bytes // min(blocks, tile.resident) - 1500
        stages = room // (sides * tile.depth * itemsize) + (tile.rows < 64)
    else:  # a block that goes on to another tile cannot lend its stages to the epilogue
        room = target.shared_bytes - 1024 - 4 * tile.rows * tile.columns // _pieces(tile)
        stages = room // (sides * depth * itemsize)
    resident = blocks if blocks <= tile.resident else 0
    return tile._replace(depth=depth, stages=max(min(stages, tile.stages), 2), resident=resident)


def _flipped(tile: str) -> str:
    return tile.removesuffix(".T") if tile.endswith(".T") else f"{tile}.T"


class _Dot:
    def __init__(self, kernel: Kernel, tiling: Tiling, target: Target, copies: int) -> None:
        self.kernel, self.target, self.out = kernel, target, TritonPrinter(kernel, target)
        (self.dot,) = kernel.stages_of(Op.MATMUL)
        self.shape, launch = dot_of(self.dot).shape, dot_of(self.dot, copies)
        self.tile = tile = _fitted(tiling.tile, launch, target)
        self.persistent = tiling.persistent
        one_wave = launch.dtype.itemsize == 2 and tile.blocks(launch.shape) <= target.processors
        # Whether it starts while the previous kernel finishes.
        self.brief = tile.kind != "large" or one_wave or self.shape[1] < 128
        self.top = edges.steps("top", self.shape[1], tile.rows)
        self.left = edges.steps("left", self.shape[2], tile.columns)
        self.batch = variable("batch", self.shape[0])
        # If they are given at run time: the tiles down each matrix, and where K ends.
        self.down = live_count(kernel, self.shape[2] * tile.rows)
        self.end: Expr | None = None

    def describe(
        self, name: str, value: Expr, axes: tuple[Expr, Expr], block: tuple[int, int]
    ) -> Matrix | None:
        """A descriptor for what `value` loads, if the copy engine can address it."""
        if self.target.capability < 90 or value.op is not Op.LOAD:
            return None
        index, everything = value.sources[0], (self.batch, *axes)
        extents: list[Any] = [axis.high + 1 for axis in everything]
        clipped = None
        for test in conjuncts(value.sources[1]):  # the engine itself pads the far edges with zeros
            k = axes[name == "a"]
            if self.end and limit_on(test, k) is self.end:
                clipped = everything.index(k)
                continue
            if test.op is not Op.LT:
                return None
            axis, limit = test.sources
            if axis not in axes or limit.op is not Op.CONSTANT:
                return None
            place = everything.index(axis)
            extents[place] = min(extents[place], limit.arg)
        if clipped:  # with none at all the loop does not run, but the descriptor must be valid
            extents[clipped] = f"tl.minimum(tl.maximum(end, 1), {extents[clipped]})"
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
        shape, apart, box = (f"[{', '.join(map(str, each))}]" for each in zip(*sizes, strict=True))
        base = self.out.parameters[value.arg] + f" + {offset.arg}" * bool(offset.arg)
        self.out.line(f"{name} = tl.make_tensor_descriptor({base}, {shape}, {apart}, {box})")
        return Matrix(name, steps[0] != 0, transposed)

    def locate(self, tile: str) -> None:
        """From a tile's number to its batch, top and left."""
        size = self.tile
        down, across = ceil_div(self.shape[1], size.rows), ceil_div(self.shape[2], size.columns)
        if self.down:
            band = f"{tile} % (down * {across}) // {_GROUP * across} * {_GROUP}"
            self.out.define("batch", f"batch = {tile} // (down * {across})")
            self.out.line(
                f"height = tl.minimum(down - {band}, {_GROUP})",
                f"within = {tile} % (down * {across}) % {_GROUP * across}",
                f"top = ({band} + within % height) * {size.rows}",
                f"left = within // height * {size.columns}",
            )
            return
        group = next(n for n in range(min(_GROUP, down), 0, -1) if down % n == 0)
        self.out.define("batch", f"batch = {tile} // {down * across}")
        band = f"{tile} % {down * across} // {group * across}"
        self.out.line(f"top = ({band} * {group} + {tile} % {group}) * {size.rows}")
        self.out.line(f"left = {tile} // {group} % {across} * {size.columns}")

    def read_extents(self) -> int | str:
        """Returns how many tiles there are. A block that has none of them ends here."""
        out, (batches, _, columns, depth) = self.out, self.shape
        tiles: int | str = self.tile.blocks(self.shape)
        out.wait_for_previous(self.brief)
        if self.down:
            out.line(f"down = tl.cast({out(self.down)}, tl.int32)")
            tiles = f"down * {batches * ceil_div(columns, self.tile.columns)}"
            with out.block(f"if tl.program_id(0) >= {tiles}"):
                out.line("return")
        if self.end:
            if self.end.names:
                self.locate("tl.program_id(0)")
            out.line(f"end = tl.cast(tl.minimum({out(self.end)}, {depth}), tl.int32)")
        return tiles

    def write(self, name: str, copies: int) -> Program:
        out, tile, persistent, brief = self.out, self.tile, self.persistent, self.brief
        _, rows, columns, depth = self.shape
        lowering = self.kernel.lowering()
        # A lone row needs its variable too, for the mask that leaves out the rest of the tile.
        row, column = variable("row", max(rows, 2)), variable("column", columns)
        left_k, right_k = variable("left_k", depth), variable("right_k", depth)
        left = lowering.value(self.dot.sources[0], (self.batch, row, left_k))

        def right_at(k: Expr) -> Expr:
            return lowering.value(self.dot.sources[1], (self.batch, column, k))

        right = right_at(right_k)
        packed = tile.kind == "packed"
        self.end = live_depth((left, left_k), (right, right_k))
        varies = self.down or self.end
        needed = self.read_extents() if varies else tile.blocks(self.shape)
        persistent = persistent and not (self.end and self.end.names)  # each has its own end
        # The copy engine makes up rows past the edge several times slower than it fetches them.
        ragged = rows == 1 or (brief and not (persistent or packed) and rows % tile.rows)
        a = None if ragged else self.describe("a", left, (row, left_k), (tile.rows, tile.depth))
        b = self.describe("b", right, (right_k, column), (tile.depth, tile.columns))
        if (
            rows < 128
            and not varies
            and b
            and b.transposed
            and right.sources[1] is TRUE
            and depth >= _AHEAD * _LINE
        ):
            self.locate("tl.program_id(0)")
            out.tile("column", self.left, tile.columns, 1, columns)
            out.tile("line", ZERO, _AHEAD, 0, _AHEAD)
            out.prefetch(right_at(variable("line", _AHEAD) * _LINE))
        if not varies:
            out.wait_for_previous(brief)

        tiles = tile.blocks(self.shape)
        room = max(self.target.processors // copies, 1)
        blocks = min(tiles, room) if persistent and a and b else tiles
        with contextlib.ExitStack() as stack:
            out.line("tile = tl.program_id(0)")
            if blocks < tiles:
                # The epilogue counts tiles for itself, which frees the loads to run a tile ahead.
                out.line(f"finished = tile - {blocks}")
                loop = f"for tile in tl.range(tl.program_id(0), {needed}, {blocks}, flatten=True)"
                stack.enter_context(out.block(loop))
            self.locate("tile")
            if not a:
                out.tile("row", self.top, tile.rows, 0, rows)
            if not b:
                out.tile("column", self.left, tile.columns, 1, columns)
            # Only the left operand can go from registers straight to the tensor cores.
            shape = (tile.columns, tile.rows) if packed else (tile.rows, tile.columns)
            out.line(f"sums = tl.zeros({shape}, tl.float32)")
            with out.block(f"for k in range(0, {'end' if self.end else depth}, {tile.depth})"):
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
                out.tile("row", self.top, tile.rows, 0, rows)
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
        step, depth = self.tile.depth, self.shape[3]
        self.out.tile(k, edges.steps("k", depth, step), step, starts.index("k"), depth)
        return self.out.operand(value, shape, k)

    def epilogue(self, row: Expr) -> None:
        out, tile = self.out, self.tile
        _, rows, columns, _ = self.shape
        pieces, width = ["sums"], tile.columns
        while len(pieces) < _pieces(tile):
            width //= 2
            for piece in pieces:
                halves = f"{piece}.reshape({tile.rows}, 2, {width}).permute(0, 2, 1).split()"
                out.line(f"{piece}0, {piece}1 = {halves}")
            pieces = [piece + half for piece in pieces for half in "01"]
        out.whole.update(pieces)
        works = []
        for place, piece in enumerate(pieces):
            column = variable(f"column{place}", columns)
            out.tile(f"column{place}", self.left + place * width, width, 1, columns)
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


def render(kernel: Kernel, tiling: Tiling, name: str, target: Target, copies: int) -> Program:
    return _Dot(kernel, tiling, target, copies).write(name, copies)
