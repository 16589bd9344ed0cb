"""GPTQ (Frantar et al., 2022) for one matrix.

With H = R Rᵀ and R upper triangular, the error to make small is |(W - Q) R|². The paper's factor
of H⁻¹ is the inverse of R, and only its diagonal blocks are ever needed: what the finished columns
did to a block is (W - Q) R times that block's inverse. So no large matrix is inverted.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from minigrad.dtype import dtypes
from minigrad.engine.jit import TinyJit
from minigrad.engine.scalars import Variable
from minigrad.helpers import ceil_div, round_up
from minigrad.nn.packed_array import from_codes
from minigrad.quant.rounding import Format, Grid, Groups
from minigrad.tensor import Tensor


class Factor(NamedTuple):
    """What the layers that share an input share. Columns are in the order of work, and padded."""

    order: Tensor  # the input of each column; past the last input, one that is out of range
    upper: Tensor  # R
    inverses: Tensor  # of R's diagonal blocks, one under another
    alive: Tensor  # false for an input that was always zero


def factorize(hessian: Tensor, block: int, damping: float, act_order: bool) -> Factor:
    inputs, device = hessian.shape[0], hessian.device
    width, every = round_up(inputs, block), Tensor.arange(inputs, device=device)
    diagonal = hessian[every, every].numpy().astype(np.float64)
    if not np.isfinite(diagonal).all():
        raise ValueError("its calibration inputs hold NaN or infinity, or are too large to square")
    order = np.argsort(-diagonal, kind="stable") if act_order else np.arange(inputs)
    alive = diagonal[order] > 0
    # Flipped, since LAPACK's factor is lower triangular.
    flipped = Tensor(order[::-1].astype(np.int32), device)
    mean = diagonal.mean() or 1.0
    matrix = hessian[flipped.reshape(-1, 1), flipped].numpy().astype(np.float64)
    matrix /= mean
    own = np.where(alive, diagonal[order] / mean, 1.0)[::-1]
    for extra in (0, 0.01, 0.1, 1):  # rounding can leave a singular matrix slightly indefinite
        np.fill_diagonal(matrix, own + damping + extra)
        try:
            lower = np.linalg.cholesky(matrix.T)
            break
        except np.linalg.LinAlgError:
            continue
    else:
        raise ValueError("the covariance of its calibration inputs cannot be factored")
    upper = np.eye(width, dtype=np.float32)
    np.multiply(
        lower[::-1, ::-1], math.sqrt(mean), out=upper[:inputs, :inputs], casting="same_kind"
    )
    blocks = [upper[at : at + block, at : at + block] for at in range(0, width, block)]
    inverses = np.triu(np.linalg.inv(np.array(blocks, np.float64))).astype(np.float32)
    padding = (0, width - inputs)
    arrays = (np.pad(order.astype(np.int32), padding, constant_values=inputs), upper)
    arrays += (inverses.reshape(width, block), np.pad(alive, padding))  # type: ignore[assignment]
    return Factor(*(Tensor(array, device) for array in arrays))


def block_size_for(inputs: int, group_size: int | None, wanted: int) -> int:
    """Blocks hold whole groups, unless a group is a whole row."""
    grouped = group_size is not None and group_size < inputs
    return round_up(min(wanted, inputs), group_size if grouped and group_size else 1)


class Solver:
    """Quantizes matrices of one shape. Its steps are captured once, and replayed for them all."""

    def __init__(
        self, shape: tuple[int, ...], form: Format, group_size: int | None, block: int, clip: bool
    ) -> None:
        self.form, self.block, self.clip = form, block, clip
        self.groups = Groups(shape, group_size)
        self.whole_rows = self.groups.size == shape[1]
        self.run = block if self.whole_rows else self.groups.size  # columns that share a grid
        self.width = round_up(shape[1], block)

    def _columns(self, matrix: Tensor, factor: Factor) -> Tensor:
        """Columns in the order of work. The padding repeats the last, so it widens no range."""
        last = factor.order[matrix.shape[1] - 1]
        return matrix[:, (factor.order < matrix.shape[1]).where(factor.order, last)]

    @TinyJit
    def _substitute(self, solved: Tensor, factor: Factor, start: Variable) -> None:
        """One block of Z in Z Rᵀ = G. `solved` holds G up to this block, and Z after it."""
        here = slice(start, start + self.block)
        later = Tensor.arange(self.width, device=solved.device) >= Tensor(
            start + self.block, solved.device
        )
        rest = solved[:, here] - solved @ later.where(factor.upper[here], 0).T
        solved[:, here] = rest @ factor.inverses[here].T

    @TinyJit
    def _begin(
        self, weight: Tensor, missed: Tensor, pull: Tensor | None, factor: Factor, start: Variable
    ) -> tuple[Tensor, Tensor, Grid]:
        """A block's weights as the finished columns left them, its inverse factor and its grids."""
        here = slice(start, start + self.block)
        carried = missed @ factor.upper[:, here]
        inverse = factor.inverses[here].contiguous()
        work = weight[:, here] + (carried if pull is None else carried + pull[:, here]) @ inverse
        real = factor.order[here] < self.groups.shape[1]
        if self.whole_rows:
            return work, inverse, Grid(work[:, :1], work[:, :1])
        every = Tensor.arange(self.block, device=weight.device)
        importance = real.where(inverse[every, every].square().reciprocal(), 0)
        groups = work.reshape(work.shape[0], -1, self.run)
        groups = real.reshape(-1, self.run).where(groups, groups[:, :, :1])
        grid = self.form.fit(groups, 2, self.clip, importance.reshape(-1, self.run))
        return work, inverse, Grid(grid.scale[:, :, 0], grid.shift[:, :, 0])

    @TinyJit
    def _step(
        self, work: Tensor, inverse: Tensor, grid: Grid, at: Variable, group: Variable
    ) -> None:
        """Spreads one column's error over those after it. The column itself stays as it is."""
        own, column = Grid(*(each[:, group : group + 1] for each in grid)), work[:, at : at + 1]
        error = column - self.form.values(self.form.codes(column, own), own)
        error = (error / inverse[at : at + 1, at : at + 1]).contiguous()
        later = Tensor.arange(self.block, device=work.device) > Tensor(at, work.device)
        work.assign(work - error * later.where(inverse[at : at + 1], 0))

    @TinyJit
    def _end(
        self, weight: Tensor, work: Tensor, grid: Grid, results: list[Tensor], start: Variable
    ) -> None:
        missed, codes, *tables = results
        here = slice(start, start + self.block)
        each = Grid(*(part.repeat_interleave(self.run, 1) for part in grid))
        chosen = self.form.codes(work, each)
        missed[:, here] = weight[:, here] - self.form.values(chosen, each)
        codes[:, here] = chosen.cast(dtypes.uint8)
        for table, part in zip(tables, each, strict=True):
            table[:, here] = part

    def solve(
        self, weight: Tensor, factor: Factor, drift: Tensor | None, act_order: bool
    ) -> Tensor:
        """`drift` is Σ (float input - input) inputᵀ, to fit the float model's outputs."""
        (rows, inputs), device, form = weight.shape, weight.device, self.form
        starts = [
            Variable("start", 0, self.width - self.block).bind(at)
            for at in range(0, self.width, self.block)
        ]
        pull = None
        if drift is not None:
            pull = (self._columns(weight.float() @ drift, factor) * factor.alive).contiguous()
            for start in reversed(starts):
                self._substitute(pull, factor, start)
        ordered = self._columns(weight.float(), factor).contiguous()
        if self.whole_rows:
            row_grid = Grid(*(each.contiguous() for each in form.fit(weight.float(), 1, self.clip)))
        kinds = (dtypes.float32, dtypes.uint8, dtypes.float32, dtypes.float32)
        results = [
            Tensor.zeros(rows, self.width, dtype=k, device=device).contiguous() for k in kinds
        ]
        column = Variable("column", 0, self.block - 1)
        group = Variable("group", 0, ceil_div(self.block, self.run) - 1)
        for start in starts:
            work, inverse, grid = self._begin(ordered, results[0], pull, factor, start)
            grid = row_grid if self.whole_rows else grid
            for at in range(min(self.block, inputs - start.val) - 1):
                self._step(work, inverse, grid, column.bind(at), group.bind(at // self.run))
            self._end(ordered, work, grid, results, start)

        tables = form.tables(Grid(*(each[:, : inputs : self.groups.size] for each in results[2:])))
        if act_order:
            tables["order"] = factor.order[:inputs]
        dtype = self.groups.dtype(form.bits, form.zero, form.compute, act_order)
        return from_codes(dtype, results[1][:, :inputs], tables).realize()
