"""Mixtures of experts: each token goes through a few of many MLPs, which a router picks.

The routing stays on the device and no shape depends on it, so a step can be captured.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, ClassVar

import numpy as np

from minigrad import Tensor, dtypes, nn
from minigrad.formats.lazy_array import CheckpointError, LazyArray

from ..loading.arrays import as_matrix, concatenate
from .activations import ACTIVATIONS
from .checks import require_positive, require_switch
from .layers import widened
from .llama import LlamaConfig

# While a loss wants them, each router's probabilities and choices.
_routings: ContextVar[list[tuple[Tensor, Tensor]] | None] = ContextVar("routings", default=None)
_ONE = re.compile(r"(.*\.experts)\.(\d+)\.(\w+\.\w+)")
_STACK = re.compile(r"(.*\.experts)\.(\w+)\.(\w+)")


class StackedLinear(nn.Linear):
    """A matrix for each expert. `weight` has them one below another, so that it can be packed."""

    routed = True  # tells quantizers and adapters that its rows each meet only part of the weight

    def __init__(self, config: Any, experts: int, inputs: int, outputs: int) -> None:
        self.weight = Tensor.normal(experts * outputs, inputs, std=config.initializer_range)
        self.bias, self.sections = None, [outputs] * experts

    def __call__(self, x: Tensor, ids: Tensor) -> Tensor:  # type: ignore[override]
        """Rows `x` [..., rows, inputs] by the matrices `ids` [...]."""
        experts = len(self.sections)
        stack = self.weight.reshape(experts, -1, self.weight.shape[1])
        result = x @ stack[ids].transpose(-1, -2)
        return result if self.bias is None else result + self.bias.reshape(experts, 1, -1)[ids]


class Experts:
    def __init__(self, config: Any, experts: int, width: int) -> None:
        self.gate_proj = StackedLinear(config, experts, config.hidden_size, width)
        self.up_proj = StackedLinear(config, experts, config.hidden_size, width)
        self.down_proj = StackedLinear(config, experts, width, config.hidden_size)
        self.activation = config.hidden_act

    def __call__(self, x: Tensor, ids: Tensor) -> Tensor:
        """For tokens `x` [tokens, size], the results [tokens, k, size] of the experts `ids`."""
        x, activate = x[:, None, None], ACTIVATIONS[self.activation]
        results = self.down_proj(activate(self.gate_proj(x, ids)) * self.up_proj(x, ids), ids)
        return results.squeeze(2)


def largest(chances: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`chances.topk(count)[1]`, and a mask of those columns. Of equal chances the earlier wins.

    Each is a maximum along the row, so that they share one kernel with the softmax.
    """
    places = Tensor.arange(chances.shape[1], dtype=dtypes.int32, device=chances.device)
    # Floats that are not negative are in the order of their bits. No two keys are equal.
    bits = chances.detach().float().bitcast(dtypes.int32).cast(dtypes.int64)
    keys = (bits << 32) - places
    last = keys.max(1, keepdim=True)
    ranked = (-last).cast(dtypes.int32)
    for rank in range(1, count):
        last = (keys < last).where(keys, dtypes.int64.min).max(1, keepdim=True)
        ranked = (places < rank).where(ranked, (-last).cast(dtypes.int32))
    return ranked.expand(chances.shape).contiguous()[:, :count], keys >= last


class Router:
    """Picks each token's experts. It is no `nn.Linear`, so quantizers and adapters pass it by."""

    def __init__(self, config: Any, experts: int, normalize: bool) -> None:
        self.weight = Tensor.normal(experts, config.hidden_size, std=config.initializer_range)
        self.top_k, self.normalize = config.num_experts_per_tok, bool(normalize)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The experts' shares and their ids, each [tokens, k]."""
        chances = widened(x.linear(self.weight.T)).softmax(-1)
        ids, chosen = largest(chances, self.top_k)
        if (routings := _routings.get()) is not None:
            routings.append((chances, ids))
        if self.normalize:
            chances = chances / chosen.where(chances, 0).sum(-1, keepdim=True)
        return chances.contiguous().gather(1, ids), ids


class Mixture:
    """Stands in a layer's `mlp`. In training, `jitter` is the relative noise on its input."""

    def __init__(self, config: Any, width: int, normalize: bool, jitter: float = 0.0) -> None:
        self.gate = Router(config, config.experts, normalize)
        self.experts, self.jitter = Experts(config, config.experts, width), jitter

    def __call__(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        if self.jitter and Tensor.training:
            tokens = tokens * (1 + self.jitter * (2 * tokens.rand_like() - 1))
        shares, ids = self.gate(tokens)
        mixed = (self.experts(tokens, ids) * shares.unsqueeze(-1)).sum(1)
        return mixed.cast(x.dtype).reshape(x.shape)


@dataclasses.dataclass(kw_only=True)
class MixtureConfig(LlamaConfig):
    """What mixtures share. Files have a tensor for each expert, and the model one for them all."""

    num_experts_per_tok: int = 2
    output_router_logits: bool = False
    router_aux_loss_coef: float = 0.001

    stored_names: ClassVar[Mapping[str, str]] = {}  # for parts of our names, the files' spellings

    @property
    def experts(self) -> int:
        raise NotImplementedError

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("the number of experts", self.experts)
        require_positive("num_experts_per_tok", self.num_experts_per_tok)
        require_switch("output_router_logits", self.output_router_logits)
        if self.router_aux_loss_coef != 0:
            require_positive("router_aux_loss_coef", self.router_aux_loss_coef, whole=False)
        if self.num_experts_per_tok > self.experts:
            raise ValueError(
                f"num_experts_per_tok is {self.num_experts_per_tok}, of {self.experts} experts"
            )

    def training_loss(
        self, cross_entropy: Callable[[], Tensor], real: Tensor | None, ranks: int
    ) -> Tensor:
        """With `output_router_logits`, uneven use of the experts costs too (Fedus et al., 2021)."""
        routings: list[tuple[Tensor, Tensor]] = []
        earlier = _routings.set(routings if self.output_router_logits else None)
        try:
            loss = cross_entropy()
        finally:
            _routings.reset(earlier)
        if not routings:
            return loss
        experts = Tensor.arange(self.experts, dtype=dtypes.int32, device=loss.device)
        chances, ids = (
            Tensor.stack(*(t.to(loss.device) for t in each)) for each in zip(*routings, strict=True)
        )
        counted = (chances[0, :, :1].ones_like() if real is None else real.reshape(-1, 1)).float()
        chosen = (ids.unsqueeze(-1) == experts).any(2)
        use, chance = (
            (each * counted).sum(1).mean(0) / counted.sum() for each in (chosen, chances)
        )
        balance = (use * chance).sum() * self.experts * self.router_aux_loss_coef
        # Every rank has the whole of this term, and their gradients for a router are added up.
        return loss + balance.detach() + (balance - balance.detach()) / ranks

    def import_weights(self, weights: dict[str, LazyArray]) -> dict[str, LazyArray]:
        found: dict[str, LazyArray] = {}
        stacks: dict[str, dict[int, LazyArray]] = {}
        for name, array in super().import_weights(weights).items():
            for own, stored in self.stored_names.items():
                name = name.replace(stored, own)
            if match := _ONE.fullmatch(name):
                stacks.setdefault(f"{match[1]}.{match[3]}", {})[int(match[2])] = array
            elif name.endswith(".experts.gate_up_proj") and len(array.shape) == 3:
                half, prefix = array.shape[1] // 2, name.removesuffix("gate_up_proj")
                found[f"{prefix}gate_proj.weight"] = as_matrix(array[:, :half])
                found[f"{prefix}up_proj.weight"] = as_matrix(array[:, half:])
            elif name.endswith(".experts.down_proj"):
                found[f"{name}.weight"] = as_matrix(array)
            else:
                found[name] = array
        for name, parts in stacks.items():
            try:
                if len(parts) != self.experts or max(parts) != self.experts - 1:
                    last = f"{len(parts)} experts, up to number {max(parts)}"
                    raise ValueError(f"the checkpoint has {last}, and its config {self.experts}")
                found[name] = concatenate([parts[number] for number in sorted(parts)])
            except ValueError as error:
                raise CheckpointError(f"cannot stack {name}: {error}") from None
        return found

    def export_weights(self, weights: dict[str, Any]) -> dict[str, Any]:
        @functools.lru_cache(1)  # a stack's experts are written one after another
        def whole(name: str) -> np.ndarray:
            return (
                weights[name]._read() if isinstance(weights[name], Tensor) else weights[name].read()
            )

        found = {}
        for name, weight in weights.items():
            parts, match = {name: weight}, _STACK.fullmatch(name)
            # In our own format a packed stack stays whole.
            if match and (not isinstance(weight, Tensor) or weight.dtype in dtypes.all):
                split = _split(name, weight, self.experts, functools.partial(whole, name))
                parts = {f"{match[1]}.{n}.{match[2]}.{match[3]}": p for n, p in enumerate(split)}
            for key, part in parts.items():
                for own, stored in self.stored_names.items():
                    key = key.replace(own, stored)
                found[key] = part
        return found


def _split(name: str, stack: Any, experts: int, read: Callable[[], np.ndarray]) -> list[Any]:
    if name.endswith("g_idx"):
        return [stack] * experts
    if isinstance(stack, np.ndarray):  # GPTQ's tensors have the outputs on their second axis
        if stack.shape[1] % experts:
            raise ValueError(f"cannot export {name}: an expert's zeros do not fill whole words")
        return np.split(stack, experts, axis=1)
    dtype = stack.dtype.numpy if isinstance(stack, Tensor) else stack.dtype
    array, rows = LazyArray(dtype, stack.shape, read), stack.shape[0] // experts
    return [array[start : start + rows] for start in range(0, stack.shape[0], rows)]
