"""Tensor parallelism (Shoeybi et al., 2019): each rank holds a slice of every large matrix.

A block's first matrices are cut by outputs and its last by inputs, so one sum finishes the block.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from minigrad.distributed.group import Group, differentiable
from minigrad.dtype import dtypes
from minigrad.helpers import ceil_div
from minigrad.ir import packed
from minigrad.ir.packed import PLANE_NAMES, PLANES, RUN, QuantizedDType, quantized_dtype
from minigrad.nn import Embedding, Linear
from minigrad.nn.packed_array import parts_of
from minigrad.tensor import Tensor


class Whole:
    """The places where ranks would meet, in a model that one process holds."""

    group: Group | None = None

    def enter(self, x: Tensor) -> Tensor:
        """`x`, which every rank has, on its way into layers that are cut by outputs."""
        return x

    def leave(self, layer: Linear, x: Tensor) -> Tensor:
        """Applies a block's last layer to this rank's share of its inputs."""
        return layer(x)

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
        return Tensor._computed(differentiable(x.node, x.node, self.group._sum))

    def _total(self, x: Tensor) -> Tensor:
        total = self.group._collective("all_reduce", x.node)
        return Tensor._computed(differentiable(total, x.node, lambda gradient: gradient))

    def _joined(self, x: Tensor, count: int) -> Tensor:
        axis, each = x.ndim - 1, ceil_div(count, self.group.size)
        part = x.node.pad_axis(axis, 0, each - x.shape[axis])
        whole = differentiable(
            self.group._joined(part, axis), part, lambda gradient: self.group._own(gradient, axis)
        )
        return Tensor._computed(whole.slice_axis(axis, range(count)))

    def leave(self, layer: Linear, x: Tensor) -> Tensor:
        if layer.weight.shape[1] == x.shape[-1]:
            return self._total(layer(x))
        # Act-order mixes all ranks' inputs in each group, so such a layer is cut by outputs.
        outputs = layer.weight.shape[0] * self.group.size
        return self._joined(layer(self.group.all_gather(x, -1)), outputs)

    def look_up(self, table: Embedding, ids: Tensor) -> Tensor:
        """An id that another rank holds is out of range here, which gives zeros."""
        return self._total(table(ids.cast(dtypes.int32) - self.share(table.vocab_sz).start))

    def project(self, layer: Linear, x: Tensor, outputs: int) -> Tensor:
        return self._joined(layer(self.enter(x)), outputs)


def check_groups(size: int, columns: int, ranks: int) -> None:
    """Refuses groups along a row that would straddle two ranks."""
    if size < columns and columns // ranks % size:
        raise ValueError(
            f"the group size {size} does not divide the {columns // ranks} inputs that each of "
            f"{ranks} ranks gets"
        )


def _part(part: Tensor, rows: int, index: tuple[slice, slice]) -> Tensor:
    """A block of `part` as a matrix. Of a part that is still in its file, only that is read."""
    shape = np.broadcast_to(False, (rows, part.numel() // rows))[index].shape
    if (buffer := part.node.buffer) is not None and (load := buffer._load):
        return Tensor._deferred(
            lambda: load().reshape(rows, -1)[index], part.dtype, shape, part.device
        )
    return Tensor(part._read().reshape(rows, -1)[index], part.device)


def _codes(parts: dict[str, Tensor], bits: int, rows: range, columns: range) -> dict[str, Tensor]:
    first, last, planes = columns.start // RUN, ceil_div(columns.stop, RUN), {}
    for name, width in zip(PLANE_NAMES, PLANES[bits], strict=False):
        index = slice(rows.start, rows.stop), slice(first * width, last * width)
        planes[name] = _part(parts[name], parts[name].shape[0], index)
    if skipped := columns.start % RUN:  # the cut goes through a word
        nodes = {name: plane.node for name, plane in planes.items()}
        codes = packed.unpack_codes(nodes, bits, skipped + len(columns))
        codes = codes.slice_axis(1, range(skipped, skipped + len(columns)))
        planes = {name: Tensor._computed(node) for name, node in packed.pack(codes, bits).items()}
    return planes


def cut_packed(weight: Tensor, axis: int, kept: range, ranks: int) -> Tensor:
    """A run of a quantized matrix's rows or columns, with exactly the values that they had."""
    dtype, parts, (height, width) = weight.dtype, parts_of(weight), weight.shape
    assert isinstance(dtype, QuantizedDType) and not (axis and dtype.act_order)
    stored, size = parts["order"].numel() if dtype.act_order else width, dtype.group_size
    rows, columns = (range(height), kept) if axis else (kept, range(stored))
    everything, span = slice(None), slice(kept.start, kept.stop)
    start, stop = kept.start * width, kept.stop * width  # of a run of rows, flattened
    # A table is cut as a matrix of `count` rows.
    if dtype.grouping == "row" and axis:
        check_groups(size, width, ranks)
        count, index = height, (everything, slice(kept.start // size, ceil_div(kept.stop, size)))
        size = min(size, len(kept))
    elif dtype.grouping == "row":
        count, index = height, (span, everything)
    elif dtype.grouping == "strided" and axis and not height % size:
        count, index = height // size, (everything, span)
    elif dtype.grouping == "strided" and not axis and len(kept) * size % height == 0:
        count, index, size = 1, (everything, everything), len(kept) * size // height
    elif dtype.grouping == "flat" and not axis and not (start % size or stop % size):
        count, index = 1, (everything, slice(start // size, stop // size))
    else:
        raise ValueError(f"its {dtype.grouping} groups of size {size} do not divide into {ranks}")

    result = _codes(parts, dtype.bits, rows, columns)
    nodes = {name: part.node for name, part in parts.items()}
    for name in sorted(parts.keys() & {"scales", "zeros", "offsets"}):
        table = parts[name]
        if parts.keys() & {f"{name}_step", f"{name}_base"}:  # its runs do not follow the cut
            table = Tensor._computed(packed.table(nodes, name)).to(table.device)
        result[name] = _part(table, count, index).flatten()
    if dtype.act_order:
        result["order"] = parts["order"]
    settings = {**dtype.settings(), "group_size": size, "compute": dtype.compute}
    shape = (height, len(kept)) if axis else (len(kept), width)
    return Tensor._packed(quantized_dtype(**settings), shape, result)
