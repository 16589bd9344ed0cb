"""Updates that are scaled by the gradient's running size: Adam, AdamW and LAMB."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minigrad.dtype import dtypes
from minigrad.nn.optim.base import (
    Optimizer,
    allocate,
    check_setting,
    scalar_for,
    stored_zeros,
    zero_state,
)
from minigrad.tensor import Tensor


class LAMB(Optimizer):
    """AdamW whose rate for each parameter is scaled by |weight| / |update|, unless `adam`."""

    shardable = True

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        adam: bool = False,
        **hints: Any,
    ) -> None:
        check_setting("b1", b1, below=1)
        check_setting("b2", b2, below=1)
        check_setting("eps", eps)
        check_setting("weight_decay", weight_decay)
        super().__init__(params, lr, **hints)
        self.b1, self.b2, self.eps, self.wd, self.adam = b1, b2, eps, weight_decay, adam
        # b1 and b2 to the power of each parameter's steps. In float32, 1 - 0.999 would keep only
        # four digits.
        ones = np.ones((2, len(self.params + self.buffers)))
        self.decay_powers = Tensor(ones, self.device, dtypes.float64, requires_grad=False)
        self.m = [zero_state(param) for param in self.params]
        self.v = [zero_state(param) for param in self.params]

    @property
    def b1_t(self) -> Tensor:
        return self.decay_powers[0]

    @property
    def b2_t(self) -> Tensor:
        return self.decay_powers[1]

    def count_tables(self) -> list[Tensor]:
        return [self.decay_powers]

    def add_state(self, params: list[Tensor]) -> None:
        self.m += map(stored_zeros, params)
        self.v += map(stored_zeros, params)

    def _count_step(self, places: list[int]) -> Tensor:
        """Advances these parameters' counts. Gives the two bias corrections of each."""
        powers = self.decay_powers
        stepped = Tensor(np.isin(np.arange(powers.shape[1]), places), self.device)
        advanced = powers * Tensor([[self.b1], [self.b2]], self.device, dtypes.float64)
        powers.assign(stepped.where(advanced, powers))
        return (1 / (1 - advanced)).cast(self.lr.dtype).contiguous()

    def schedule_step_with_grads(self, grads: Sequence[Tensor | None]) -> list[Tensor]:
        updates = self._with_gradients(grads)
        allocate(self.params + self.m + self.v)
        corrections = self._count_step([place for place, _ in updates])
        for place, grad in updates:
            param, mean, square = self.params[place], self.m[place], self.v[place]
            weight, grad = (each.detach().cast(mean.dtype) for each in (param, grad))
            # Read from memory, so that parameters of one shape still share a kernel and a launch.
            index, table = (
                Tensor([place], param.device, dtypes.uint32),
                corrections.to(param.device),
            )
            rate, first, second = (
                scalar_for(each, param).cast(mean.dtype)
                for each in (self.lr, table[0][index], table[1][index])
            )
            mean.assign(self.b1 * mean + (1 - self.b1) * grad)
            square.assign(self.b2 * square + (1 - self.b2) * (grad * grad))
            update = mean * first / ((square * second).sqrt() + self.eps)
            if self.wd:
                update = update + self.wd * weight
            if not self.adam:
                size, length = self._norms(weight, update)
                rate = rate * ((size > 0) & (length > 0)).where(size / length, 1.0)
            param.assign((weight - rate * update).cast(param.dtype))
        return [self.decay_powers, *self.m, *self.v]


class AdamW(LAMB):
    """Adam with weight decay that is applied apart from the gradient."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        **hints: Any,
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, weight_decay, adam=True, **hints)


class Adam(AdamW):
    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        **hints: Any,
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, weight_decay=0.0, **hints)
