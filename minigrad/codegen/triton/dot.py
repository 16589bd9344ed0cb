"""The dot skeleton in Triton: for GPUs other than Hopper, for float32's full precision, and for
operands that Hopper's skeleton cannot fetch. A block has one tile, and loads through the holes."""

from __future__ import annotations

from minigrad.codegen import edges
from minigrad.codegen.extents import live_batches, live_depth, live_rows
from minigrad.codegen.program import Program, Target
from minigrad.codegen.triton.printer import TritonPrinter, precision
from minigrad.codegen.triton.unpack import unpacked_tile
from minigrad.codegen.work import Work
from minigrad.dtype import dtypes
from minigrad.helpers import ceil_div, next_power_of_two
from minigrad.ir.index import Expr, placeholder, variable
from minigrad.ir.node import Node, toposort
from minigrad.ir.ops import Op
from minigrad.ir.scalar import convert
from minigrad.schedule.kernel import Kernel
from minigrad.schedule.packed import dot_of
from minigrad.schedule.tiles import Dot, TritonTile, triton_tiles

_GROUP = 8  # rows of tiles that are worked through together, so that they share the L2 cache
_PIECE = 64  # the epilogue takes a tile so many columns at a time, to save registers


def _sizes(kernel: Kernel) -> Dot:
    """It multiplies scaled FP8 operands as the floats that they stand for."""
    (dot,) = kernel.stages_of(Op.MATMUL)
    return dot_of(dot)._replace(dtype=dot.sources[0].dtype)


def configurations(kernel: Kernel, target: Target) -> list[TritonTile]:
    return triton_tiles(_sizes(kernel))


def _flipped(tile: str) -> str:
    return tile.removesuffix(".T") if tile.endswith(".T") else f"{tile}.T"


class _Dot:
    def __init__(self, kernel: Kernel, tile: TritonTile, target: Target) -> None:
        self.kernel, self.tile, self.out = kernel, tile, TritonPrinter(kernel, target)
        (self.dot,) = kernel.stages_of(Op.MATMUL)
        self.shape, dtype, self.packed, *_ = _sizes(kernel)
        self.step = max(min(tile.depth * 2 // dtype.itemsize, next_power_of_two(self.shape[3])), 16)
        stage_bytes = (tile.rows + tile.columns) * self.step * dtype.itemsize
        self.stages = max(min((target.shared_bytes - 1024) // stage_bytes, tile.stages), 2)
        self.batch = variable("batch", self.shape[0])
        self.left = edges.steps("left", self.shape[2], tile.columns)

    def locate(self) -> None:
        """From the block's number to its batch, top and left."""
        out, tile = self.out, self.tile
        down, across = ceil_div(self.shape[1], tile.rows), ceil_div(self.shape[2], tile.columns)
        group = next(n for n in range(min(_GROUP, down), 0, -1) if down % n == 0)
        out.line("tile = tl.program_id(0)")
        out.define("batch", f"batch = tile // {down * across}")
        band = f"tile % {down * across} // {group * across}"
        out.line(f"top = ({band} * {group} + tile % {group}) * {tile.rows}")
        out.line(f"left = tile // {group} % {across} * {tile.columns}")
        for place, needed in ("batch", live_batches(self.kernel)), ("top", live_rows(self.kernel)):
            if needed:
                with out.block(f"if {place} >= {out(needed)}"):
                    out.line("return")

    def multiply(self, row: Expr) -> None:
        out, tile, (_, rows, columns, _) = self.out, self.tile, self.shape
        out.tile("row", edges.steps("top", rows, tile.rows), tile.rows, 0, rows)
        out.tile("column", self.left, tile.columns, 1, columns)
        # Only the left operand can go from registers straight to the tensor cores.
        shape = (tile.columns, tile.rows) if self.packed else (tile.rows, tile.columns)
        out.line(f"sums = tl.zeros({shape}, tl.float32)")
        for place in range(0, len(self.dot.sources), 2):
            self.add_term(row, *self.dot.sources[place : place + 2])
        if self.packed:
            out.line("sums = sums.T")

    def add_term(self, row: Expr, *operands: Node) -> None:
        out, tile, lowering = self.out, self.tile, self.kernel.lowering()
        column, depth = variable("column", self.shape[2]), operands[0].shape[2]
        left_k, right_k = variable("left_k", depth), variable("right_k", depth)

        def right_at(k: Expr) -> Expr:
            return lowering.value(operands[1], (self.batch, column, k))

        def load(value: Expr, k: str, axis: int, shape: tuple[int, int]) -> str:
            out.tile(k, edges.steps("k", depth, self.step), self.step, axis, depth)
            return out.operand(value, shape, k)

        left, right = lowering.value(operands[0], (self.batch, row, left_k)), right_at(right_k)
        end = str(depth)
        if limit := live_depth((left, left_k), (right, right_k)):
            end = f"tl.cast(tl.minimum({out(limit)}, {depth}), tl.int32)"
        with out.block(f"for k in range(0, {end}, {self.step})"):
            first = load(left, "left_k", 1, (tile.rows, self.step))
            second = unpacked_tile(out, right_at, depth, self.step, tile.columns) or load(
                right, "right_k", 0, (self.step, tile.columns)
            )
            both = f"{_flipped(second)}, {_flipped(first)}" if self.packed else f"{first}, {second}"
            out.line(f"sums = tl.dot({both}, sums{precision(left.dtype)})")

    def epilogue(self, row: Expr) -> None:
        out, tile = self.out, self.tile
        _, rows, columns, _ = self.shape
        pieces, width = ["sums"], tile.columns
        while width > _PIECE:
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


def render(kernel: Kernel, tile: TritonTile, name: str, target: Target, copies: int) -> Program:
    writer = _Dot(kernel, tile, target)
    blocks, rows = tile.blocks(writer.shape), writer.shape[1]
    writer.out.let_next_start(brief=rows < 128 or blocks * copies <= target.processors)
    writer.out.wait_for_previous()
    writer.locate()
    # A lone row needs its variable too, for the mask that leaves out the rest of the tile.
    writer.multiply(row := variable("row", max(rows, 2)))
    writer.epilogue(row)
    return writer.out.program(name, blocks, tile.warps, writer.stages, copies, 0)
