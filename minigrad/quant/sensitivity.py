"""How much a model's predictions suffer from errors in each layer, and where bits are best spent.

To second order, a small error e in a layer's output adds E[(g·e)²] / 2 to the KL divergence, where
g is the gradient for a token that is drawn from the model's own prediction.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from minigrad.ir.packed import PLANES
from minigrad.jit import TinyJit
from minigrad.nn import Linear
from minigrad.quant.layers import working_copy
from minigrad.quant.lockstep import intercepting
from minigrad.quant.recorder import Call
from minigrad.quant.rounding import Groups
from minigrad.tensor import Tensor

_BANDS = 32


def _bands(length: int) -> np.ndarray:
    """Positions 0, 1, 2 to 3, 4 to 7 and so on. Attention leans most on the first few."""
    return np.frexp(np.arange(length))[1]


def logits_of(model: Any, call: Call) -> Tensor:
    logits = model(*call[0], **call[1])
    if not isinstance(logits, Tensor) or not logits.dtype.is_float or logits.ndim < 2:
        raise ValueError(f"the tuned method needs a model that gives logits, not {logits!r:.60}")
    return logits.float()


def _squares(model: Any, parts: Mapping[str, Any], call: Call) -> dict[str, Tensor]:
    """Sums of squares for one call: of gradients by position and by output, and of inputs."""
    names = {id(part): name for name, part in parts.items()}
    seen: dict[str, tuple[Tensor, Tensor]] = {}

    def probed(part: Any, own: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Any:
        y = own(x, *args, **kwargs)
        y = y if y.requires_grad else y + y.zeros_like().requires_grad_()
        seen.setdefault(names[id(part)], (x, y))
        return y

    with intercepting(parts.values(), probed):
        logits = logits_of(model, call)
    # This has the covariance of a drawn token's gradient, without its rare huge values.
    chances = logits.detach().softmax(-1)
    noise = (chances.sqrt() * (chances.rand_like() < 0.5).where(1, -1)).contiguous()
    seed = noise - chances * noise.sum(-1, keepdim=True)
    slopes = logits.gradient(*(y for _, y in seen.values()), gradient=seed, materialize_grads=True)
    sums: dict[str, Tensor] = {}
    shared: dict[Any, dict[str, Tensor]] = {}
    for (name, (x, _)), slope in zip(seen.items(), slopes, strict=True):
        squares, x = slope.detach().float().square(), x.detach().float()
        sums[f"{name}:outputs"] = squares.flatten(0, -2).sum(0)
        rows, by_row = x.flatten(0, -2), squares.sum(-1, keepdim=True)
        if linear := isinstance(part := parts[name], Linear):
            # GPTQ cancels the error along the mean input, so only the spread around it counts.
            shares = (
                by_row.flatten(0, -2) if by_row.shape[:-1] == x.shape[:-1] else rows[:, :1] * 0 + 1
            )
            shares = shares / (shares.sum() + 1e-30)
            sums[f"{name}:inputs"] = (shares * (rows - (shares * rows).sum(0)).square()).sum(0)
        if squares.ndim == 3 and not hasattr(part, "routed"):
            # Layers with one input share a Hessian, so each adds what its own errors would cost.
            own = by_row.sum((0, 2)) * (
                part.weight.detach().float().square().mean() if linear else 1
            )
            shared.setdefault(seen[name][0].node if linear else name, {})[name] = own
    for group in shared.values():
        total = Tensor.stack(*group.values()).sum(0)
        sums |= {f"{name}:positions": total for name in group}
    return sums


class Sensitivity:
    """For linear layers and blocks, by their names."""

    def __init__(self, sums: dict[str, np.ndarray]) -> None:
        self.sums = sums

    @staticmethod
    def measure(model: Any, parts: Mapping[str, Any], calls: Iterable[Call]) -> Sensitivity:
        step = TinyJit(lambda call: _squares(model, parts, call), state=[])
        sums: dict[str, np.ndarray] = {}
        for call in calls:
            found = step(call)
            Tensor.realize(*found.values())
            for key, tensor in found.items():
                if not np.isfinite(value := tensor.numpy().astype(np.float64)).all():
                    name = key.rpartition(":")[0]
                    raise ValueError(f"the inputs or gradients of {name} hold NaN or infinity")
                if key.endswith(":positions"):
                    bands = _bands(len(value))
                    value = np.stack([np.bincount(bands, each, _BANDS) for each in (value, None)])
                sums[key] = sums.get(key, 0) + value
        return Sensitivity(sums)

    def by_position(self, name: str, x: Tensor) -> np.ndarray:
        """What an error costs in each row of `x` [batch, length, width]; 1 on average."""
        sums = self.sums.get(f"{name}:positions")
        if sums is None or x.ndim != 3 or not sums[0].any():
            return np.ones((1, 1), np.float32)
        totals, counts = sums[:, sums[1] > 0]
        costs = totals / counts / (totals.sum() / counts.sum())
        return costs[np.minimum(_bands(x.shape[1]), len(costs) - 1), None].astype(np.float32)

    def by_output(self, name: str) -> np.ndarray:
        """The same for each feature of an output."""
        sums = self.sums[f"{name}:outputs"]
        return (sums / (sums.mean() or 1)).astype(np.float32)

    def rounding_cost(self, name: str, weight: Tensor, group_size: int | None) -> float:
        """The harm of rounding, times the square of the number of steps in each group's range."""
        if f"{name}:inputs" not in self.sums:
            return 0.0
        groups, outputs = Groups(weight.shape, group_size), self.sums[f"{name}:outputs"]
        split = groups.split(working_copy(weight).detach()).float()
        widths = (split.max(1) - split.min(1)).numpy().reshape(len(weight), -1).astype(np.float64)
        inputs = np.add.reduceat(
            self.sums[f"{name}:inputs"], range(0, weight.shape[1], groups.size)
        )
        experts = len(weight) // len(outputs)  # each of which sees its share of the tokens
        return float(np.tile(outputs / experts, experts) @ widths**2 @ inputs)


def spend_bits(mean: float, costs: Mapping[str, float], sizes: Mapping[str, int]) -> dict[str, int]:
    """Each layer's bits, at most `mean` for a weight on average. `costs` are `rounding_cost`s.

    No layer gets less than the whole number below: the estimate is too hopeful for very few bits.
    """
    ladder = [bits for bits in PLANES if bits > mean][:2]
    least = max(bits for bits in PLANES if bits <= mean)
    following = dict(zip([least, *ladder], ladder, strict=False))
    chosen, left = dict.fromkeys(sizes, least), math.floor((mean - least) * sum(sizes.values()))

    def offer(name: str) -> tuple[float, int, str]:
        now, then = chosen[name], following[chosen[name]]
        price, gain = (then - now) * sizes[name], (2**now - 1) ** -2 - (2**then - 1) ** -2
        return -costs[name] * gain / price, price, name

    offers = sorted(map(offer, sizes)) if following else []
    while offers:
        _, price, name = heapq.heappop(offers)
        if price <= left:
            chosen[name], left = following[chosen[name]], left - price
            if chosen[name] in following:
                heapq.heappush(offers, offer(name))
    return chosen
