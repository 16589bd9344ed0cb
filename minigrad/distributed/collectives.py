"""Collectives as nodes of the graph, carried by MPI or by NCCL."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.distributed import nccl
from minigrad.distributed.job import job
from minigrad.dtype import DType
from minigrad.engine.cell import Cell, lock
from minigrad.engine.realize import promised
from minigrad.ir.node import Node, Shape
from minigrad.ir.ops import External, Op

MOST_BYTES = 1 << 30  # in one call: before version 4 of the standard, MPI counts in 32 bits


def _pieces(rows: np.ndarray, ranks: int = 1) -> list[np.ndarray]:
    """Cuts the last axis, so that a piece from each of `ranks` fits in one call."""
    length = max(MOST_BYTES // rows.itemsize // ranks, 1)
    return [rows[..., start : start + length] for start in range(0, rows.shape[-1], length)]


@dataclass(frozen=True)
class Collective(External):
    name: str  # "all_reduce", "reduce_scatter", "all_gather" or "broadcast"
    dtype: DType
    shape: Shape  # of what each rank gives
    root: int
    in_graph: bool  # NCCL carries it
    ordered = True

    def queued(self) -> None:
        job().started += 1

    def launch(self, backend: Any, output: int, inputs: Sequence[int]) -> None:
        if self.in_graph:
            ranks, count = nccl.communicator(backend.driver), math.prod(self.shape)
            ranks.queue(self.name, inputs[0], output, count, self.dtype, self.root)
            return
        part = np.empty(math.prod(self.shape), self.dtype.numpy)
        backend.read(inputs[0], part)
        backend.write(output, self._exchange(part))

    def _exchange(self, part: np.ndarray) -> np.ndarray:
        ranks = job()
        origin = f" from rank {self.root}" * (self.name == "broadcast")
        ranks.meet(f"{self.name} of {self.dtype.name}{list(self.shape)}{origin}")
        if self.name == "broadcast":
            for piece in _pieces(part.view(np.uint8)):
                ranks.finish(ranks.world.Ibcast(piece, self.root))
            return part
        if self.name == "all_gather":
            whole = np.empty((ranks.size, part.nbytes), np.uint8)
            if whole.nbytes <= MOST_BYTES:
                ranks.finish(ranks.world.Iallgather(part.view(np.uint8), whole))
                return whole
            whole[ranks.rank] = part.view(np.uint8)
            for root, row in enumerate(whole):
                for piece in _pieces(row):
                    ranks.finish(ranks.world.Ibcast(piece, root))
            return whole
        total = part.astype(np.float32) if self.dtype.is_half else part
        if self.name == "reduce_scatter":
            rows = total.reshape(ranks.size, -1)
            total = np.empty_like(rows[0])
            for terms, own in zip(*(_pieces(x, ranks.size) for x in (rows, total)), strict=True):
                terms = np.ascontiguousarray(terms)
                ranks.finish(ranks.world.Ireduce_scatter_block(terms, own, ranks.mpi.SUM))
        else:
            for piece in _pieces(total):
                ranks.finish(ranks.world.Iallreduce(ranks.mpi.IN_PLACE, piece, ranks.mpi.SUM))
        with np.errstate(over="ignore"):
            return total.astype(part.dtype, copy=False)

    def apply(self, x: Node) -> Node:
        """The result, which has no gradient.

        Every rank must run each collective once, and in the order written, whatever it does with
        the result. So the node is promised to the next schedule, which stores it, and it takes the
        one before it as a source.
        """
        shapes = {"all_gather": (job().size, *x.shape), "reduce_scatter": x.shape[1:]}
        shape = shapes.get(self.name, x.shape)
        with lock:
            earlier = [cell.node for cell in promised()[-1:]]
            node = Node(Op.CALL, x.dtype, shape, (x.mark(Op.DETACH), *earlier), self)
            promised().append(Cell(node))
        return node
