"""The grids that suit a matrix's codes best, by least squares under GPTQ's Hessian."""

from __future__ import annotations

from minigrad.jit import TinyJit
from minigrad.quant.rounding import Format, Grid, Groups
from minigrad.tensor import Tensor

_ITERATIONS = 5  # of conjugate gradients. Groups are only loosely coupled, so more gain nothing.


class Refit:
    """Serves matrices of one shape. Each row is a problem of its own."""

    def __init__(self, groups: Groups, form: Format) -> None:
        self.groups, self.form = groups, form

    def _sums(self, matrix: Tensor) -> Tensor:
        """Over each group, which is along the last axis."""
        padded = matrix.pad((0, -matrix.shape[-1] % self.groups.size))
        return padded.unflatten(-1, (-1, self.groups.size)).sum(-1).contiguous()

    def _spread(self, values: Tensor) -> Tensor:
        return values.repeat_interleave(self.groups.size, -1)[..., : self.groups.shape[1]]

    def _missed(self, aim: Tensor, codes: Tensor, grid: Grid) -> Tensor:
        return (aim - self.form.values(codes, Grid(*map(self._spread, grid)))).contiguous()

    def _least_squares(self, basis: Tensor, slope: Tensor, hessian: Tensor) -> Tensor:
        """How much of each of `basis` [kinds, rows, inputs] to add in each group."""

        def inner(one: Tensor, other: Tensor) -> Tensor:
            return (one * other).sum((0, 2), keepdim=True).contiguous()

        def ratio(one: Tensor, other: Tensor) -> Tensor:
            return (other > 0).where(one / other, 0).contiguous()

        every = Tensor.arange(len(hessian), device=hessian.device)
        diagonal = self._sums(basis.square() * hessian[every, every])
        rest = self._sums(basis * slope)
        direction = ratio(rest, diagonal)
        found, size = rest.zeros_like(), inner(rest, direction)
        for _ in range(_ITERATIONS):
            moved = (basis * self._spread(direction)).sum(0).contiguous()
            image = self._sums(basis * (moved @ hessian).contiguous())
            step = ratio(size, inner(direction, image))
            found, rest = found + step * direction, (rest - step * image).contiguous()
            scaled = ratio(rest, diagonal)
            before, size = size, inner(rest, scaled)
            direction = (scaled + ratio(size, before) * direction).contiguous()
        return found

    @TinyJit
    def __call__(self, aim: Tensor, codes: Tensor, grid: Grid, hessian: Tensor) -> Grid:
        """A row keeps its grids if the new ones, once rounded for storing, are no better."""
        codes, offsets = codes.float(), self.form.zero == "float"
        # A group turns about its mean code, so that its scale and offset hardly interact.
        pivot = self._sums(codes) / self._sums(codes.ones_like()) if offsets else grid.shift
        basis = Tensor.stack(codes - self._spread(pivot), *[codes.ones_like()] * offsets)
        missed = self._missed(aim, codes, grid)
        slope = (missed @ hessian).contiguous()
        change = self._least_squares(basis.contiguous(), slope, hessian)
        shift = grid.shift + change[1] - pivot * change[0] if offsets else grid.shift
        new = self.form.storable(Grid(grid.scale + change[0], shift))
        new = Grid(*(each.contiguous() for each in new))
        left = self._missed(aim, codes, new)
        gain = (missed * slope - left * (left @ hessian)).sum(1, keepdim=True)
        better = (gain > 0) & (new.scale / grid.scale > 0).all(1, keepdim=True)
        return Grid(*(better.where(*both).contiguous() for both in zip(new, grid, strict=True)))
