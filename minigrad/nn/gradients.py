"""Between the backward pass and the optimizer: sums over ranks, clipping and loss scaling."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from minigrad.dtype import dtypes, least_upper_dtype
from minigrad.engine.findings import findings
from minigrad.nn.slices import Ranks, Slices
from minigrad.tensor import Tensor


class Reached(NamedTuple):
    absent: list[int]  # the parameters whose gradient on this rank is only a stand-in of zeros
    anywhere: Tensor  # for each parameter, whether any rank had a real one


def widen(x: Tensor) -> Tensor:
    return x.cast(least_upper_dtype(x.dtype, dtypes.float32))


def sum_over_ranks(
    group: Ranks,
    params: list[Tensor],
    grads: dict[int, Tensor],
    loss: Tensor,
    count: int,
    sliced: bool,
) -> tuple[Tensor, Tensor, Reached]:
    """Turns `grads`, this rank's by place in `params`, into sums for every parameter, or with
    `sliced` into this rank's slices of them.

    `loss` is the mean of `count` losses. Returns those two for all ranks together, and which
    parameters had a gradient. Ranks that differ in these must still exchange the same things, and
    a replayed step cannot ask the others first.
    """
    places = range(len(params))
    absent = [place for place in places if place not in grads]
    tally = Tensor([*(place in grads for place in places), count], loss.device, dtypes.float32)
    grads.update((place, params[place].detach().zeros_like()) for place in absent)
    # Last first, as the backward pass finishes them.
    terms = [widen(grads.pop(place)) for place in reversed(places)]
    if sliced:
        sums = Slices(group).summed(terms)
        loss, tally = group.all_reduce_many([loss * count, tally])
    else:
        *sums, loss, tally = group.all_reduce_many([*terms, loss * count, tally])
    grads.update(enumerate(reversed(sums)))
    return loss / tally[-1], tally[-1], Reached(absent, tally[:-1] > 0)


def weighted(
    losses: Sequence[Tensor], weights: Sequence[Tensor | float], group: Ranks | None
) -> list[Tensor]:
    """The losses, scaled so that their plain mean over all ranks is their mean by `weights`."""
    if len(weights) != len(losses):
        raise ValueError(f"Trainer: step got {len(losses)} losses and {len(weights)} weights")
    for weight in weights:
        if not (weight.numel() == 1 if isinstance(weight, Tensor) else 0 <= weight < math.inf):
            raise ValueError(f"Trainer: a weight must be one number of 0 or more, not {weight!r}")
    device = losses[0].device
    sizes = [Tensor(weight, device, dtypes.float32).reshape(()) for weight in weights]
    totals = Tensor.stack(functools.reduce(operator.add, sizes), sizes[0].full_like(len(sizes)))
    totals = group.all_reduce(totals) if group else totals.contiguous()
    shares = [(size > 0).where(size * totals[1] / totals[0], 0.0) for size in sizes]
    # A mean over no tokens is NaN, which a factor of zero would not remove.
    return [
        (share > 0).to(loss.device).where(widen(loss).reshape(()) * share.to(loss.device), 0.0)
        for loss, share in zip(losses, shares, strict=True)
    ]


def _total(squares: list[Tensor], device: str) -> Tensor:
    # In small stored groups, as one kernel can take only so many arguments.
    while len(squares) > 1:
        groups = (squares[start : start + 32] for start in range(0, len(squares), 32))
        squares = [functools.reduce(operator.add, group).contiguous() for group in groups]
    return squares[0] if squares else Tensor(0.0, device, dtypes.float32)


def total_norm(pairs: Iterable[tuple[Tensor, Tensor]], device: str) -> Tensor:
    """The joint norm of parameters' gradients. A shard's counts with every other rank's."""
    squares = [(param._peers, widen(grad).square().sum().to(device)) for param, grad in pairs]
    whole = [square for peers, square in squares if not peers]
    if shards := [(peers, square) for peers, square in squares if peers]:
        whole.append(shards[0][0].all_reduce(_total([square for _, square in shards], device)))
    return _total(whole, device).sqrt()


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    return (max_norm / (norm + 1e-6)).minimum(1.0)


def check_max_norm(max_norm: float) -> None:
    if not max_norm > 0:
        raise ValueError(f"the largest gradient norm must be above 0, got {max_norm}")


def clip_grad_norm_(params: Iterable[Tensor], max_norm: float) -> Tensor:
    """Scales the gradients down to a joint norm of `max_norm`. Returns the norm that they had."""
    check_max_norm(max_norm)
    grads = {id(param): (param, param.grad) for param in params}
    found = [(param, grad) for param, grad in grads.values() if grad is not None]
    if not found:
        raise RuntimeError("clip_grad_norm_: no parameter has a gradient; call backward first")
    norm = total_norm(found, found[0][1].device)
    factor = clip_factor(norm, max_norm).contiguous()
    for param, grad in found:
        param.grad = (widen(grad) * factor.to(grad.device)).cast(grad.dtype)
    return norm


class LossScale:
    """The factor on the loss that keeps small float16 gradients from vanishing.

    It halves when a gradient overflows, and doubles after `growth_interval` steps without that.
    """

    def __init__(
        self, initial: float = 2.0**16, growth_interval: int = 2000, device: str | None = None
    ) -> None:
        if not 0 < initial < math.inf or growth_interval < 1:
            raise ValueError(f"LossScale: {initial} and {growth_interval} must both be positive")
        self.growth_interval = growth_interval
        self.value = Tensor([initial], device, dtypes.float32, requires_grad=False)
        self.good_steps = Tensor([0], device, dtypes.int32)

    def update(self, finite: Tensor) -> None:
        findings.loss_scales.add(self)
        finite = finite.to(self.value.device)
        count = finite.where(self.good_steps + 1, 0)
        due = count >= self.growth_interval
        changed = self.value * finite.where(due.where(2.0, 1.0), 0.5).float()
        self.value.assign(changed.clip(2.0**-24, 2.0**64))  # 0 or infinity could never recover
        self.good_steps.assign(due.where(0, count))
