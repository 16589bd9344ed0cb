"""Low-rank adapters (Hu et al., 2021): what is trained when the weights themselves are frozen."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from minigrad.dtype import dtypes
from minigrad.nn import Embedding, Linear
from minigrad.nn.state import get_parameters, get_state_dict
from minigrad.quant.layers import HEAD, Layer, check_count, is_named, layers_of, require_named
from minigrad.quant.requantize import add_to_quantized
from minigrad.tensor import Tensor


class Adapted:
    """A layer whose weight counts as `weight + change()`. The adapter's tensors are float32."""

    weight: Tensor
    lora_a: Tensor  # [rank, inputs]
    lora_b: Tensor  # [outputs, rank]
    lora_scale: Tensor
    lora_dropout = 0.0  # on the adapter's input
    lora_saves_weight = False  # the adapter's file brought `weight` too

    def change(self) -> Tensor:
        return (self.lora_b.float() * self.lora_scale) @ self.lora_a.float()

    def merged_change(self) -> Tensor:
        return self.change()

    def _widen(self, low: Tensor) -> Tensor:
        return low @ (self.lora_b * self.lora_scale).cast(low.dtype).T


class LoraLinear(Adapted, Linear):
    """With a `lora_magnitude` it is DoRA (Liu et al., 2024): each row is scaled to that length."""

    lora_bias: Tensor | None = None
    lora_magnitude: Tensor | None = None

    def _stretch(self, magnitude: Tensor) -> Tensor:
        rows = (self.weight.float() + self.change()).detach()
        return magnitude / rows.square().sum(1).sqrt()

    def __call__(self, x: Tensor) -> Tensor:
        dropped = x.dropout(self.lora_dropout) if self.lora_dropout else x
        update = self._widen(dropped @ self.lora_a.cast(x.dtype).T)
        if self.lora_bias is not None:
            update = update + (self.lora_bias * self.lora_scale).cast(x.dtype)
        if self.lora_magnitude is not None:
            stretch = self._stretch(self.lora_magnitude)
            update = ((stretch - 1) * (dropped @ self.weight.T) + stretch * update).cast(x.dtype)
        return super().__call__(x) + update

    def merged_change(self) -> Tensor:
        if self.lora_magnitude is None:
            return self.change()
        stretch = self._stretch(self.lora_magnitude).unsqueeze(1)
        return (stretch - 1) * self.weight.float() + stretch * self.change()


class LoraEmbedding(Adapted, Embedding):
    def change(self) -> Tensor:
        return super().change().T

    def __call__(self, idx: Tensor) -> Tensor:
        rows, table = super().__call__(idx), Embedding.__new__(Embedding)
        table.weight = self.lora_a.T
        return rows + self._widen(table(idx).cast(rows.dtype))


def adapters_of(model: Any) -> dict[str, Any]:
    """The layers that have one, by their paths."""
    return {name: each for name, each in layers_of(model).items() if isinstance(each, Adapted)}


def adaptable(model: Any) -> dict[str, Layer]:
    """A stack of experts is not: each of its inputs meets only a part of the weight."""
    return {name: each for name, each in layers_of(model).items() if not hasattr(each, "routed")}


def sizes_of(layer: Layer) -> tuple[int, int]:
    """Its inputs and outputs."""
    rows, columns = layer.weight.shape
    return (rows, columns) if isinstance(layer, Embedding) else (columns, rows)


def freeze_base(model: Any) -> None:
    """Freezes all but the adapters that are there already."""
    adapters = set(map(id, lora_state_dict(model).values()))
    for tensor in get_parameters(model):
        if id(tensor) not in adapters:
            tensor.requires_grad = False


def attach(layer: Any, parts: dict[str, Tensor], scale: float, dropout: float) -> list[Tensor]:
    """Gives a layer an adapter with these attributes, and returns its tensors to train."""
    # In place, wherever the model refers to it.
    layer.__class__ = LoraEmbedding if isinstance(layer, Embedding) else LoraLinear
    scales = Tensor([scale], layer.weight.device, dtypes.float32, requires_grad=False)
    for name, value in (parts | {"lora_scale": scales}).items():
        old = getattr(layer, name, None)
        if old is not None and old.shape == value.shape:
            old.assign(value.cast(old.dtype))  # an optimizer may hold it
        else:
            setattr(layer, name, value)
    layer.lora_dropout = float(dropout)
    trained = [getattr(layer, name).requires_grad_() for name in parts]
    for tensor in trained:
        tensor._peers = layer.weight._peers
    return trained


def _start(layer: Layer, rank: int) -> dict[str, Tensor]:
    """One factor is zero. For an embedding it is the first, so that unseen ids stay as they are."""
    inputs, outputs = sizes_of(layer)
    kind: dict[str, Any] = {"dtype": dtypes.float32, "device": layer.weight.device}
    if isinstance(layer, Embedding):
        a, b = Tensor.zeros(rank, inputs, **kind), Tensor.randn(outputs, rank, **kind)
    else:
        bound = 1 / math.sqrt(inputs)
        a = Tensor.uniform(rank, inputs, low=-bound, high=bound, **kind)
        b = Tensor.zeros(outputs, rank, **kind)
    return {"lora_a": a.contiguous(), "lora_b": b.contiguous()}


def add_lora(
    model: Any,
    rank: int = 8,
    alpha: float | None = None,
    targets: Sequence[str] | None = None,
    dropout: float = 0.0,
) -> list[Tensor]:
    """Freezes the model, gives its linear layers adapters, and returns the tensors to train.

    `targets` names the layers; by default they are all but `lm_head`. An embedding gets one only if
    a target ends in its own name, and stacks of experts get none. `alpha` is twice the rank unless
    given. The model's outputs do not change until the adapters are trained.
    """
    check_count("rank", rank)
    if alpha is not None and not (isinstance(alpha, Real) and math.isfinite(alpha)):
        raise ValueError(f"add_lora: alpha must be a finite number, not {alpha!r}")
    if not (isinstance(dropout, Real) and 0 <= dropout < 1):
        raise ValueError(f"add_lora: dropout must be in [0, 1), not {dropout!r}")
    targets = [targets] if isinstance(targets, str) else targets
    layers = {
        name: each
        for name, each in adaptable(model).items()
        if isinstance(each, Linear) or any(f".{name}".endswith(f".{t}") for t in targets or ())
    }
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
        if type(layer) not in (Linear, Embedding):
            raise ValueError(f"add_lora: {name} is a {type(layer).__name__}, not a plain Linear")
    freeze_base(model)
    scale = 2.0 if alpha is None else alpha / rank
    return [
        tensor
        for _, layer in chosen.values()
        for tensor in attach(layer, _start(layer, rank), scale, dropout)
    ]


def lora_state_dict(model: Any) -> dict[str, Tensor]:
    """The adapters' tensors alone."""
    state = get_state_dict(model)
    return {name: each for name, each in state.items() if name.split(".")[-1].startswith("lora_")}


def _merge(layer: Any, dequantize: bool) -> None:
    old, change = layer.weight, layer.merged_change().detach()
    if old.dtype in dtypes.floats or dequantize:
        weight = (old.detach().float() + change).cast(old.dtype.unpacked)
    else:
        weight = add_to_quantized(old, change)
    weight.realize()
    if (extra := getattr(layer, "lora_bias", None)) is not None:
        bias = extra * layer.lora_scale + (0 if layer.bias is None else layer.bias)
        layer.bias = bias.detach().cast(old.dtype.unpacked).realize()
    # A new tensor, since a layer that is tied to this one must keep the old.
    layer.weight, weight._peers = weight, old._peers
    layer.__class__ = Embedding if isinstance(layer, Embedding) else Linear
    for name in [name for name in vars(layer) if name.startswith("lora_")]:
        delattr(layer, name)


def merge_lora(model: Any, dequantize: bool = False) -> None:
    """Adds each adapter into its layer's weight and removes it. The model can be trained again.

    A quantized weight keeps its bits, by stochastic rounding. With `dequantize` it becomes float.
    """
    layers = {id(layer): layer for layer in adapters_of(model).values()}
    if not layers:
        raise ValueError("merge_lora: the model has no adapters")
    for layer in layers.values():
        _merge(layer, dequantize)
    for name, tensor in get_state_dict(model).items():  # but not a norm's running statistics
        if name.endswith(("weight", "bias")) and tensor.dtype in dtypes.floats:
            tensor.requires_grad = tensor.requires_grad or None
