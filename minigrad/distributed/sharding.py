"""Tensor parallelism (Shoeybi et al., 2019): each rank holds a slice of every large matrix.

A block's first matrices are cut by outputs and its last by inputs, so one sum finishes the block.
"""

from __future__ import annotations

from dataclasses import dataclass

from minigrad.distributed.group import Group, differentiable
from minigrad.dtype import dtypes
from minigrad.helpers import ceil_div
from minigrad.ir.shape import Run, capacity
from minigrad.nn import Embedding, Linear
from minigrad.tensor import Tensor


class Whole:
    """The two ends of a model whose vocabulary one process holds."""

    group: Group | None = None

    def look_up(self, table: Embedding, ids: Tensor) -> Tensor:
        return table(ids)

    def project(self, layer: Linear, x: Tensor, outputs: int) -> Tensor:
        """All `outputs` of a layer that is cut by them."""
        return layer(x)


@dataclass(frozen=True)
class Shard(Whole):
    """Every rank ends with the same loss, and gradients are those of that one loss."""

    group: Group

    def share(self, count: int) -> range:
        """This rank's part. The last may be shorter."""
        each = ceil_div(count, self.group.size)
        return range(count)[self.group.rank * each :][:each]

    def enter(self, x: Tensor) -> Tensor:
        """`x`, which every rank has, on its way into layers that are cut by outputs."""
        return Tensor._computed(differentiable(x.node, x.node, self.group._sum))

    def total(self, x: Tensor) -> Tensor:
        """The sum of the ranks' terms, which finishes a block."""
        # A collective needs its sizes as numbers. These ranks run one program, so they agree on the
        # capacity of a run-time length.
        whole = x.node.pad([(0, capacity(size) - size) for size in x.shape])
        total = self.group._collective("all_reduce", whole).slice([Run(0, n) for n in x.shape])
        return Tensor._computed(differentiable(total, x.node, lambda gradient: gradient))

    def _joined(self, x: Tensor, count: int) -> Tensor:
        axis, each = x.ndim - 1, ceil_div(count, self.group.size)
        part = x.node.pad_axis(axis, 0, each - x.shape[axis])
        whole = differentiable(
            self.group._joined(part, axis), part, lambda gradient: self.group._own(gradient, axis)
        )
        return Tensor._computed(whole.slice_axis(axis, range(count)))

    def look_up(self, table: Embedding, ids: Tensor) -> Tensor:
        """An id that another rank holds is out of range here, which gives zeros."""
        return self.total(table(ids.cast(dtypes.int32) - self.share(table.vocab_sz).start))

    def project(self, layer: Linear, x: Tensor, outputs: int) -> Tensor:
        return self._joined(layer(self.enter(x)), outputs)


def check_groups(size: int, columns: int, ranks: int) -> None:
    """Refuses groups along a row that would straddle two ranks."""
    if size < columns and columns // ranks % size:
        raise ValueError(
            f"the group size {size} does not divide the {columns // ranks} inputs that each of "
            f"{ranks} ranks gets"
        )
