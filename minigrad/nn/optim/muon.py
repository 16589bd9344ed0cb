"""Muon, which orthogonalizes each matrix's update."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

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


class Muon(Optimizer):
    """Momentum whose singular values are brought near 1 (Jordan et al., 2024), as in PyTorch.

    It is meant for a network's hidden matrices. Any other tensor counts as a matrix of its first
    axis by the rest. The rate is scaled by sqrt(rows / columns) if that is above 1, or with
    `adjust_lr_fn="match_rms_adamw"` so that AdamW's rates suit it.
    """

    shardable = True

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        momentum: float = 0.95,
        weight_decay: float = 0.1,
        ns_steps: int = 5,
        ns_coefficients: Sequence[float] = (3.4445, -4.775, 2.0315),
        nesterov: bool = True,
        eps: float = 1e-7,
        adjust_lr_fn: str | None = None,
        **hints: Any,
    ) -> None:
        check_setting("momentum", momentum, below=1)
        check_setting("weight_decay", weight_decay)
        check_setting("ns_steps", ns_steps, below=100)
        check_setting("eps", eps)
        if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
            raise ValueError(
                f"Muon: adjust_lr_fn is original or match_rms_adamw, not {adjust_lr_fn!r}"
            )
        super().__init__(params, lr, **hints)
        self.momentum, self.wd, self.nesterov, self.eps = momentum, weight_decay, nesterov, eps
        self.ns_steps, self.ns_coefficients = ns_steps, tuple(ns_coefficients)
        self.adjust_lr_fn = adjust_lr_fn
        self.b = [zero_state(param) for param in self.params]

    def add_state(self, params: list[Tensor]) -> None:
        self.b += map(stored_zeros, params)

    def _orthogonal(self, update: Tensor) -> Tensor:
        if not update.numel():
            return update
        rows, columns = (matrix := update.reshape(*update.shape[:1] or (1,), -1)).shape
        if matrix.dtype is dtypes.float32 and matrix.device.startswith("CUDA"):
            matrix = matrix.cast(dtypes.bfloat16)  # the iteration is rougher than this rounding
        matrix = matrix.newton_schulz(self.ns_steps, self.ns_coefficients, self.eps)
        matched = self.adjust_lr_fn == "match_rms_adamw"
        scale = 0.2 * max(rows, columns) ** 0.5 if matched else max(1, rows / columns) ** 0.5
        return matrix.cast(update.dtype).reshape(update.shape) * scale

    def schedule_step_with_grads(self, grads: Sequence[Tensor | None]) -> list[Tensor]:
        updates = self._with_gradients(grads)
        allocate(self.params + self.b)
        for place, grad in updates:
            param, mean = self.params[place], self.b[place]
            weight, grad = (each.detach().cast(mean.dtype) for each in (param, grad))
            mean.assign(self.momentum * mean + (1 - self.momentum) * grad)
            update = self.momentum * mean + (1 - self.momentum) * grad if self.nesterov else mean
            (whole,) = self._slices.joined([update], self._shapes[place : place + 1])
            update = self._slices.own(self._orthogonal(whole)) + self.wd * weight
            rate = scalar_for(self.lr, param).cast(mean.dtype)
            param.assign((weight - rate * update).cast(param.dtype))
        return list(self.b)
