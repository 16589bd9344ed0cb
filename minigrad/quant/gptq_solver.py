"""GPTQ (Frantar et al., 2022) for one matrix.

With H = R Rᵀ and R upper triangular, the error to make small is |(W - Q) R|². The paper's factor
of H⁻¹ is the inverse of R, and only its diagonal blocks are ever needed: what the finished columns
did to a block is (W - Q) R times that block's inverse. So no large matrix is inverted.
"""

from __future__ import annotations

from minigrad.dtype import dtypes
from minigrad.formats.packed_array import from_codes
from minigrad.helpers import ceil_div, round_up
from minigrad.ir.symbol import Variable
from minigrad.jit import TinyJit
from minigrad.quant.gptq_factor import Factor, Factoring
from minigrad.quant.gptq_refit import Refit
from minigrad.quant.rounding import Format, Grid, Groups
from minigrad.tensor import Tensor


def block_size_for(inputs: int, group_size: int | None, wanted: int) -> int:
    """Blocks hold whole groups, unless a group is a whole row."""
    grouped = group_size is not None and group_size < inputs
    return round_up(min(wanted, inputs), group_size if grouped and group_size else 1)


class Solver:
    """Quantizes matrices of one shape. Its steps are captured once, and replayed for them all."""

    def __init__(
        self,
        rows: int,
        factoring: Factoring,
        form: Format,
        group_size: int | None,
        clip: bool,
        static: bool,
    ) -> None:
        """`static` groups are runs of neighbouring inputs, and are fitted before the work."""
        self.factoring, self.block, self.form, self.clip = factoring, factoring.block, form, clip
        self.groups = Groups((rows, factoring.inputs), group_size)
        self.static, self.whole_rows = static, self.groups.size == factoring.inputs
        self.run = 1 if static or self.whole_rows else self.groups.size  # columns that share a grid
        self.refit = Refit(self.groups, form)

    def _columns(self, matrix: Tensor, factor: Factor) -> Tensor:
        """Columns in the order of work. The padding repeats the last, so it widens no range."""
        last = factor.order[matrix.shape[1] - 1]
        return matrix[:, (factor.order < matrix.shape[1]).where(factor.order, last)]

    def _begin(
        self, weight: Tensor, missed: Tensor, pull: Tensor | None, factor: Factor, start: Variable
    ) -> tuple[Tensor, Tensor]:
        """A block's weights as the finished columns left them, and its inverse factor."""
        here = slice(start, start + self.block)
        carried = missed @ factor.upper[:, here]
        inverse = factor.inverses[here].contiguous()
        work = weight[:, here] + (carried if pull is None else carried + pull[:, here]) @ inverse
        return work, inverse

    def _fit(self, work: Tensor, inverse: Tensor, factor: Factor, start: Variable) -> Grid:
        real = factor.order[start : start + self.block] < self.groups.shape[1]
        every = Tensor.arange(self.block, device=work.device)
        importance = real.where(inverse[every, every].square().reciprocal(), 0)
        groups = work.reshape(work.shape[0], -1, self.run)
        groups = real.reshape(-1, self.run).where(groups, groups[:, :, :1])
        grid = self.form.fit(groups, 2, self.clip, importance.reshape(-1, self.run))
        return Grid(*(each[:, :, 0].contiguous() for each in grid))

    def _step(
        self, work: Tensor, inverse: Tensor, grid: Grid, at: Variable, group: Variable
    ) -> None:
        """Spreads one column's error over those after it. The column itself stays as it is."""
        own, column = Grid(*(each[:, group : group + 1] for each in grid)), work[:, at : at + 1]
        error = column - self.form.values(self.form.codes(column, own), own)
        error = (error / inverse[at : at + 1, at : at + 1]).contiguous()
        later = Tensor.arange(self.block, device=work.device) > Tensor(at, work.device)
        work.assign(work - error * later.where(inverse[at : at + 1], 0)).realize()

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

    @TinyJit
    def _quantize_block(
        self,
        weight: Tensor,
        pull: Tensor | None,
        fixed: Grid | None,
        factor: Factor,
        results: list[Tensor],
        start: Variable,
    ) -> None:
        work, inverse = self._begin(weight, results[0], pull, factor, start)
        if fixed:
            grid = Grid(*(each[:, start : start + self.block].contiguous() for each in fixed))
        else:
            grid = self._fit(work, inverse, factor, start)
        Tensor.realize(work, inverse, *grid)
        # Variables, so that every column uses the same two kernels.
        column = Variable("column", 0, self.block - 1)
        group = Variable("group", 0, ceil_div(self.block, self.run) - 1)
        for at in range(self.block - 1):
            self._step(work, inverse, grid, column.bind(at), group.bind(at // self.run))
        self._end(weight, work, grid, results, start)

    def _aim(self, weight: Tensor, pull: Tensor | None, factor: Factor) -> Tensor:
        """The float weights that would do best."""
        if pull is None:
            return weight.float()
        moves = self.factoring.finish_dividing(pull.clone().realize(), factor)
        return (weight.float() + moves[:, factor.places]).contiguous()

    def _fit_static(self, aim: Tensor, factor: Factor) -> Grid:
        costs = factor.upper[factor.places, factor.places].square()
        costs = costs.pad((0, -len(costs) % self.groups.size)).reshape(-1, self.groups.size)
        groups = self.groups.split(aim).reshape(len(aim), -1, self.groups.size)
        grid = self.form.fit(groups, 2, self.clip, costs.contiguous(), thorough=True)
        grid = self.form.storable(Grid(*(each[:, :, 0].contiguous() for each in grid)))
        return Grid(*(each.contiguous() for each in grid))

    def _round(
        self, ordered: Tensor, pull: Tensor | None, grid: Grid | None, factor: Factor
    ) -> list[Tensor]:
        """Each weight's code, scale and shift, in the order of work."""
        fixed = None
        if grid:
            fixed = Grid(*(self._columns(self.groups.spread(e), factor).contiguous() for e in grid))
            Tensor.realize(*grid, *fixed)
        kinds = (dtypes.float32, dtypes.uint8, dtypes.float32, dtypes.float32)
        results = [ordered.zeros_like(dtype=kind).contiguous() for kind in kinds]
        for start in self.factoring.starts:
            self._quantize_block(ordered, pull, fixed, factor, results, start)
        return results[1:]

    def solve(
        self, weight: Tensor, factor: Factor, pull: Tensor | None, act_order: bool, refits: int
    ) -> Tensor:
        """`pull` is Σ (wanted output - the float weight's output) inputᵀ.

        Static groups take `refits` turns of choosing the codes and fitting the grids to them.
        """
        inputs, form, order = weight.shape[1], self.form, {}
        if pull is not None:
            pull = self._columns(pull, factor) * factor.alive
            pull = self.factoring.divide(pull.contiguous(), factor)
        ordered = self._columns(weight.float(), factor).contiguous()
        if self.static:
            aim, root = self._aim(weight, pull, factor), factor.upper[factor.places].contiguous()
            grid, hessian = self._fit_static(aim, factor), (root @ root.T).contiguous()
            for _ in range(max(refits, 1)):
                codes = self._round(ordered, pull, grid, factor)[0][:, factor.places].contiguous()
                grid = self.refit(aim, codes, grid, hessian) if refits else grid
        else:
            whole = form.fit(weight.float(), 1, self.clip) if self.whole_rows else None
            whole = whole and Grid(*(each.contiguous() for each in whole))
            codes, *parts = self._round(ordered, pull, whole, factor)
            grid = whole or Grid(*(each[:, : inputs : self.groups.size] for each in parts))
            codes, order = codes[:, :inputs], {"order": factor.order[:inputs]} if act_order else {}
        dtype = self.groups.dtype(form.bits, form.zero, form.compute, bool(order))
        return from_codes(dtype, codes, form.tables(grid) | order).realize()
