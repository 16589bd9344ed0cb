"""Small layers that the architectures share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minigrad import Tensor, checkpoint, dtypes, nn
from minigrad.dtype import least_upper_dtype

from .activations import ACTIVATIONS


def linear(config: Any, inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    """A layer that starts as the config's `initializer_range` says."""
    layer = nn.Linear(inputs, outputs, bias=False)
    layer.weight = Tensor.normal(outputs, inputs, std=config.initializer_range)
    layer.bias = Tensor.zeros(outputs) if bias else None
    return layer


def embedding(config: Any, rows: int) -> nn.Embedding:
    layer = nn.Embedding(rows, config.hidden_size)
    layer.weight = Tensor.normal(rows, config.hidden_size, std=config.initializer_range)
    return layer


def first_rows(table: nn.Embedding, count: int) -> Tensor:
    """`table` at the ids below `count`. A slice is cheaper, but would pass by an adapter."""
    if type(table) is nn.Embedding:
        return table.weight[:count]
    return table(Tensor.arange(count, device=table.weight.device))


def frozen_at(padding: int | None, ids: Tensor, rows: Tensor) -> Tensor:
    """`rows` that were looked up by `ids`. As in transformers, the padding's get no gradient."""
    if padding is None or not rows.requires_grad:
        return rows
    return (ids == padding).unsqueeze(-1).where(rows.detach(), rows)


def apply_there(layer: Any, x: Tensor) -> Tensor:
    """Applies a layer that `device_map` may have put elsewhere."""
    return layer(x.to(layer.weight.device))


def widened(x: Tensor) -> Tensor:
    return x.cast(least_upper_dtype(x.dtype, dtypes.float32))


def soft_cap(x: Tensor, limit: float) -> Tensor:
    return (x / limit).tanh() * limit


def _not_kept(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For cheap work, which a backward pass does again on arguments that it has anyway."""
    return checkpoint(function, keep_results=False)


@_not_kept
def normalize(norm: nn.RMSNorm, hidden: Tensor) -> Tensor:
    """The residual stream may be wider than the weights; what leaves a norm is not."""
    return apply_there(norm, hidden).cast(norm.weight.dtype)


@_not_kept
def gated(activation: str, gate: Tensor, up: Tensor) -> Tensor:
    return ACTIVATIONS[activation](gate) * up


def fused_linear(config: Any, inputs: int, sections: list[int], bias: bool = False) -> Any:
    """Several layers on one input, in one matrix. Sharding cuts each of its `sections` apart."""
    layer: Any = linear(config, inputs, sum(sections), bias)
    layer.sections = sections
    return layer


class MLP:
    """The gated feed-forward block (Shazeer, 2020)."""

    def __init__(self, config: Any) -> None:
        size, width, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.gate_proj = linear(config, size, width, bias)
        self.up_proj = linear(config, size, width, bias)
        self.down_proj = linear(config, width, size, bias)
        self.activation = config.hidden_act

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(gated(self.activation, self.gate_proj(x), self.up_proj(x)))
