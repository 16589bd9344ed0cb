"""Gradient descent with momentum: SGD and LARS."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from minigrad.nn.optim.base import (
    Optimizer,
    allocate,
    check_setting,
    scalar_for,
    state_dtype,
    stored_zeros,
    zero_state,
)
from minigrad.tensor import Tensor


class LARS(Optimizer):
    """SGD whose rate for each parameter is scaled by `tcoef` |weight| / |gradient|.

    With `classic` the rate is applied before the momentum, and otherwise after, as in PyTorch.
    """

    shardable = True

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        momentum: float = 0.9,
        weight_decay: float = 1e-4,
        nesterov: bool = False,
        classic: bool = True,
        tcoef: float = 0.001,
        **hints: Any,
    ) -> None:
        check_setting("momentum", momentum)
        check_setting("weight_decay", weight_decay)
        super().__init__(params, lr, **hints)
        self.momentum, self.wd, self.tcoef = momentum, weight_decay, tcoef
        self.nesterov, self.classic = nesterov, classic
        self.b = [zero_state(param) for param in self.params] if momentum else []

    def add_state(self, params: list[Tensor]) -> None:
        if self.momentum or self.b:
            self.b += map(stored_zeros, (self.params + params)[len(self.b) :])

    def schedule_step_with_grads(self, grads: Sequence[Tensor | None]) -> list[Tensor]:
        updates = self._with_gradients(grads)
        LARS.add_state(self, [])  # momentum may have been switched on
        allocate(self.params + self.b)
        for place, grad in updates:
            param = self.params[place]
            weight, update = (each.detach().cast(state_dtype(param)) for each in (param, grad))
            rate = scalar_for(self.lr, param).cast(weight.dtype)
            if self.tcoef:
                size, slope = self._norms(weight, update)
                trust = self.tcoef * size / (slope + self.wd * size)
                rate = rate * ((size > 0) & (slope > 0)).where(trust, 1.0)
            if self.wd:
                update = update + self.wd * weight
            if self.classic:
                update = update * rate
            if self.momentum:
                velocity = self.b[place].assign(self.momentum * self.b[place] + update)
                update = update + self.momentum * velocity if self.nesterov else velocity
            param.assign((weight - (update if self.classic else update * rate)).cast(param.dtype))
        return list(self.b)


class SGD(LARS):
    """Stochastic gradient descent, with optional momentum."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        classic: bool = False,
        **hints: Any,
    ) -> None:
        super().__init__(params, lr, momentum, weight_decay, nesterov, classic, tcoef=0.0, **hints)
