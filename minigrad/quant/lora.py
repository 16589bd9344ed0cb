"""Low-rank adapters (Hu et al., 2021): what is trained when the weights themselves are frozen."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from minigrad.dtype import dtypes
from minigrad.nn import Linear
from minigrad.nn.state import get_parameters, get_state_dict
from minigrad.quant.layers import HEAD, check_count, is_named, layers_of, require_named
from minigrad.tensor import Tensor


class LoraLinear(Linear):
    """A linear layer plus `x @ lora_a.T @ lora_b.T * lora_scale`. The adapters are float32."""

    lora_a: Tensor
    lora_b: Tensor
    lora_scale: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        update = x @ self.lora_a.cast(x.dtype).T @ (self.lora_b * self.lora_scale).cast(x.dtype).T
        return super().__call__(x) + update


def add_lora(
    model: Any, rank: int = 8, alpha: float | None = None, targets: Sequence[str] | None = None
) -> list[Tensor]:
    """Freezes the model, gives its linear layers adapters, and returns the tensors to train.

    `targets` names the layers; by default they are all but `lm_head`. Stacks of experts get none.
    `alpha` is twice the rank unless given. The model's outputs do not change until the adapters are
    trained.
    """
    check_count("rank", rank)
    if alpha is not None and not (isinstance(alpha, Real) and math.isfinite(alpha)):
        raise ValueError(f"add_lora: alpha must be a finite number, not {alpha!r}")
    layers = {
        name: each
        for name, each in layers_of(model).items()
        if isinstance(each, Linear) and not hasattr(each, "routed")
    }
    targets = [targets] if isinstance(targets, str) else targets
    require_named("targets", targets or (), layers)
    chosen = {
        id(layer): (name, layer)
        for name, layer in layers.items()
        if (
            not is_named(name, HEAD) if targets is None else any(is_named(name, t) for t in targets)
        )
    }
    if not chosen:
        raise ValueError("add_lora: there is no linear layer to adapt")
    for name, layer in chosen.values():
        if type(layer) is not Linear:
            raise ValueError(f"add_lora: {name} is a {type(layer).__name__}, not a plain Linear")
    earlier = [each for each in layers.values() if isinstance(each, LoraLinear)]
    adapters = {id(tensor) for each in earlier for tensor in (each.lora_a, each.lora_b)}
    for tensor in get_parameters(model):
        if id(tensor) not in adapters:
            tensor.requires_grad = False
    trained = []
    for _, layer in chosen.values():
        layer.__class__ = LoraLinear  # in place, wherever the model refers to it
        assert isinstance(layer, LoraLinear)
        (outputs, inputs), bound = layer.weight.shape, 1 / math.sqrt(layer.weight.shape[1])
        kind: dict[str, Any] = {"dtype": dtypes.float32, "device": layer.weight.device}
        layer.lora_a = Tensor.uniform(rank, inputs, low=-bound, high=bound, **kind).contiguous()
        layer.lora_b = Tensor.zeros(outputs, rank, **kind).contiguous()
        layer.lora_scale = Tensor(
            [2.0 if alpha is None else alpha / rank], requires_grad=False, **kind
        )
        layer.lora_a._peers = layer.lora_b._peers = layer.weight._peers
        trained += [layer.lora_a.requires_grad_(), layer.lora_b.requires_grad_()]
    return trained


def lora_state_dict(model: Any) -> dict[str, Tensor]:
    """The adapters alone, for `safe_save`. `load_state_dict(..., strict=False)` puts them back."""
    state = get_state_dict(model)
    return {name: each for name, each in state.items() if name.split(".")[-1].startswith("lora_")}
