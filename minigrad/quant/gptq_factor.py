"""The Cholesky factor that GPTQ needs: H = R Rᵀ, with R upper triangular.

It is found a block of columns at a time, from the last, on the model's device. Only the small
diagonal blocks go to LAPACK, which would take seconds over a whole matrix.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from minigrad.helpers import round_up
from minigrad.ir.symbol import Variable
from minigrad.jit import TinyJit
from minigrad.tensor import Tensor


class Factor(NamedTuple):
    """What the layers that share an input share. Columns are in the order of work, and padded."""

    order: Tensor  # the input of each column; past the last input, one that is out of range
    upper: Tensor  # R, with rounding errors in place of the zeros under its diagonal
    inverses: Tensor  # of R's diagonal blocks, one under another
    alive: Tensor  # false for an input that was always zero
    places: Tensor  # the column of each input


class Factoring:
    """Serves matrices with one number of inputs. Its steps are captured once for them all."""

    def __init__(self, inputs: int, block: int) -> None:
        self.inputs, self.block, self.width = inputs, block, round_up(inputs, block)
        start = Variable("start", 0, self.width - block)
        self.starts = [start.bind(at) for at in range(0, self.width, block)]

    def _remainder(self, rows: Tensor, upper: Tensor, start: Variable) -> Tensor:
        """A block of columns, less what the finished ones after it account for."""
        here, device = slice(start, start + self.block), rows.device
        later = Tensor.arange(self.width, device=device) >= Tensor(start + self.block, device)
        return rows[:, here] - rows @ later.where(upper[here], 0).T

    @TinyJit
    def _corner(self, upper: Tensor, start: Variable) -> Tensor:
        """The diagonal block that is to be factored next."""
        return self._remainder(upper[start : start + self.block], upper, start)

    @TinyJit
    def _substitute(self, solved: Tensor, factor: Factor, start: Variable) -> None:
        """One block of Z in Z Rᵀ = G. `solved` holds G up to this block, and Z after it."""
        here = slice(start, start + self.block)
        solved[:, here] = self._remainder(solved, factor.upper, start) @ factor.inverses[here].T

    def divide(self, matrix: Tensor, factor: Factor) -> Tensor:
        """Multiplies by the inverse of Rᵀ, in place."""
        for start in reversed(self.starts):
            self._substitute(matrix, factor, start)
        return matrix

    @TinyJit
    def _substitute_forwards(self, solved: Tensor, factor: Factor, start: Variable) -> None:
        """One block of Z in Z R = G. `solved` holds Z up to this block, and G from it on."""
        here, device = slice(start, start + self.block), solved.device
        earlier = Tensor.arange(self.width, device=device).reshape(-1, 1) < Tensor(start, device)
        rest = solved[:, here] - solved @ earlier.where(factor.upper[:, here], 0)
        solved[:, here] = rest @ factor.inverses[here]

    def finish_dividing(self, matrix: Tensor, factor: Factor) -> Tensor:
        """Multiplies by the inverse of R, in place. After `divide`, that makes the inverse of H."""
        for start in self.starts:
            self._substitute_forwards(matrix, factor, start)
        return matrix

    def _inverse_factor(self, corner: np.ndarray) -> np.ndarray:
        if not np.isfinite(corner).all():
            raise np.linalg.LinAlgError
        # Flipped, since LAPACK's factor is lower triangular.
        return np.triu(np.linalg.inv(np.linalg.cholesky(corner[::-1, ::-1])[::-1, ::-1]))

    def _complete(self, factor: Factor) -> None:
        """Turns the H in `factor.upper` into R, which is the Z of Z Rᵀ = H."""
        for start in reversed(self.starts):
            corner = self._corner(factor.upper, start).numpy().astype(np.float64)
            inverse = self._inverse_factor(corner)
            place = factor.inverses[start : start + self.block]
            place.assign(Tensor(inverse.astype(np.float32), place.device))
            self._substitute(factor.upper, factor, start)

    def __call__(
        self, hessian: Tensor, damping: float, act_order: bool, shrinkage: float = 0
    ) -> Factor:
        """The diagonal grows by `damping` times its mean, and by `shrinkage` times itself."""
        device, padding = hessian.device, (0, self.width - self.inputs)
        every = Tensor.arange(self.inputs, device=device)
        diagonal = hessian[every, every].numpy().astype(np.float64)
        if not np.isfinite(diagonal).all():
            raise ValueError(
                "its calibration inputs hold NaN or infinity, or are too large to square"
            )
        ranks = np.argsort(-diagonal, kind="stable") if act_order else np.arange(self.inputs)
        order = Tensor(np.pad(ranks, padding, constant_values=self.inputs), device, "int32")
        columns = Tensor(np.argsort(ranks), device, "int32")
        own, mean = np.pad(diagonal[ranks], padding), diagonal.mean() or 1.0
        places = Tensor.arange(self.width, device=device)
        for extra in (0, 0.01, 0.1, 1):  # rounding can leave a singular matrix slightly indefinite
            damped = np.where(own > 0, own * (1 + shrinkage), mean) + (damping + extra) * mean
            matrix = (places.reshape(-1, 1) == places).where(
                Tensor(damped, device, hessian.dtype), hessian[order.reshape(-1, 1), order]
            )
            inverses = matrix[:, : self.block].zeros_like().contiguous()
            factor = Factor(order, matrix.contiguous(), inverses, Tensor(own > 0, device), columns)
            try:
                self._complete(factor)
                return factor
            except np.linalg.LinAlgError:
                continue
        raise ValueError("the covariance of its calibration inputs cannot be factored")


class RehearsedFactoring(Factoring):
    """Has the same kernels. Later blocks have those of the second, and no values are looked at."""

    def __init__(self, inputs: int, block: int) -> None:
        super().__init__(inputs, block)
        del self.starts[2:]

    def _inverse_factor(self, corner: np.ndarray) -> np.ndarray:
        return np.zeros_like(corner)
