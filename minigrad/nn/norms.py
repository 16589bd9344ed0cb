"""Normalization layers. Each works in at least float32, and rounds once at the end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from minigrad.dtype import dtypes, least_upper_dtype, least_upper_float
from minigrad.engine.realize import store_soon
from minigrad.ir.composite import normalize
from minigrad.ir.node import Node, Shape
from minigrad.ir.ops import Op
from minigrad.nn.layers import as_sizes, layer_call
from minigrad.tensor import Tensor


def _floats(x: Tensor) -> Node:
    return x.node.cast(least_upper_float(x.dtype))


def _affine(
    name: str, x: Tensor, normal: Node, weight: Tensor | None, bias: Tensor | None, shape: Shape
) -> Tensor:
    """`normal * weight + bias`, the two seen as `shape`, in the dtype that they give with `x`."""
    terms = [(op, term) for op, term in ((Op.MUL, weight), (Op.ADD, bias)) if term is not None]
    dtype = least_upper_dtype(least_upper_float(x.dtype), *(term.dtype for _, term in terms))
    result = normal.reshape(x.shape).cast(least_upper_dtype(dtype, dtypes.float32))
    for op, term in terms:
        x._same_device(name, term)
        if term.numel() != math.prod(shape):
            raise ValueError(f"{name}: the parameter {term!r} does not fit the input {x!r}")
        result = result.apply(op, term.node.cast(result.dtype).reshape(shape))
    return Tensor._computed(result.cast(dtype))


def _per_channel(name: str, x: Tensor, channels: int) -> Shape:
    """The shape in which one value for each channel broadcasts against `x`."""
    if x.ndim < 2 or x.shape[1] != channels:
        raise ValueError(f"{name}: expected [batch, {channels}, ...], got {x!r}")
    return (channels,) + (1,) * (x.ndim - 2)


def _normalize_last(name: str, x: Tensor, shape: Shape, eps: float, center: bool) -> Node:
    first = x.ndim - len(shape)
    if first < 0 or x.shape[first:] != shape:
        raise ValueError(f"{name}: the last axes of {x!r} must be {list(shape)}")
    return normalize(_floats(x), tuple(range(first, x.ndim)), eps, center)


class LayerNorm:
    """Gives the last axes, which have `normalized_shape`, zero mean and unit variance."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
    ) -> None:
        self.normalized_shape = as_sizes(normalized_shape, 1)
        self.axis = tuple(range(-1, -1 - len(self.normalized_shape), -1))
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = Tensor.ones(*self.normalized_shape) if elementwise_affine else None
        self.bias = Tensor.zeros(*self.normalized_shape) if elementwise_affine else None

    @layer_call
    def __call__(self, x: Tensor) -> Tensor:
        normal = _normalize_last("LayerNorm", x, self.normalized_shape, self.eps, center=True)
        return _affine("LayerNorm", x, normal, self.weight, self.bias, self.normalized_shape)


class LayerNorm2d(LayerNorm):
    """LayerNorm over the channels of [batch, channels, height, width]."""

    @layer_call
    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class RMSNorm:
    """Divides the last axis by its root mean square."""

    def __init__(self, dim: int, eps: float = 1e-6, elementwise_affine: bool = True) -> None:
        self.eps = eps
        self.weight: Any = Tensor.ones(dim) if elementwise_affine else None

    @layer_call
    def __call__(self, x: Tensor) -> Tensor:
        shape = x.shape[-1:] if self.weight is None else self.weight.shape
        normal = _normalize_last("RMSNorm", x, shape, self.eps, center=False)
        return _affine("RMSNorm", x, normal, self.weight, None, shape)


class GroupNorm:
    """Normalizes each sample's groups of channels."""

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(
                f"{type(self).__name__}: {num_channels} channels do not make {num_groups} groups"
            )
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight = Tensor.ones(num_channels) if affine else None
        self.bias = Tensor.zeros(num_channels) if affine else None

    @layer_call
    def __call__(self, x: Tensor) -> Tensor:
        name = type(self).__name__
        shape = _per_channel(name, x, self.num_channels)
        # Channels stay apart from pixels, so that a GPU can keep them last in memory.
        groups = (x.shape[0], self.num_groups, x.shape[1] // self.num_groups, *x.shape[2:])
        axes = tuple(range(2, len(groups)))
        normal = normalize(_floats(x).reshape(groups), axes, self.eps, center=True)
        return _affine(name, x, normal, self.weight, self.bias, shape)


class InstanceNorm(GroupNorm):
    """Normalizes each channel of each sample."""

    def __init__(self, num_features: int, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__(num_features, num_features, eps, affine)
        self.num_features = num_features


class BatchNorm:
    """Normalizes each channel over the batch in training, and otherwise by running statistics."""

    def __init__(
        self,
        sz: int,
        eps: float = 1e-5,
        affine: bool = True,
        track_running_stats: bool = True,
        momentum: float = 0.1,
    ) -> None:
        self.num_features, self.eps, self.momentum = sz, eps, momentum
        self.track_running_stats = track_running_stats
        self.weight = Tensor.ones(sz) if affine else None
        self.bias = Tensor.zeros(sz) if affine else None
        self.num_batches_tracked = Tensor.zeros(1, dtype=dtypes.int64, requires_grad=False)
        if track_running_stats:
            wide = least_upper_dtype(dtypes.default_float, dtypes.float32)
            self.running_mean = Tensor.zeros(sz, dtype=wide, requires_grad=False)
            self.running_var = Tensor.ones(sz, dtype=wide, requires_grad=False)

    def calc_stats(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of each channel by which `x` would be normalized."""
        _per_channel("BatchNorm", x, self.num_features)
        if self.track_running_stats and not Tensor.training:
            return self.running_mean, self.running_var
        variance, mean = x.var_mean((0, *range(2, x.ndim)), correction=0)
        return mean, variance

    def _track(self, values: Node, axes: tuple[int, ...]) -> None:
        count = values.size // self.num_features
        if count < 2:
            raise ValueError(
                f"BatchNorm: training needs more than one value a channel, got {list(values.shape)}"
            )
        mean = values.sum(*axes) / count
        centered = values - mean
        variance = (centered * centered).sum(*axes) / (count - 1)
        for running, batch in ((self.running_mean, mean), (self.running_var, variance)):
            old = running.node.cast(batch.dtype)
            new = old + (batch.reshape(old.shape) - old) * self.momentum
            running._write(new.cast(running.dtype).mark(Op.DETACH))
        self.num_batches_tracked.assign(self.num_batches_tracked + 1)
        kept = (self.running_mean, self.running_var, self.num_batches_tracked)
        store_soon(tensor._cell for tensor in kept)

    @layer_call
    def __call__(self, x: Tensor) -> Tensor:
        shape, values = _per_channel("BatchNorm", x, self.num_features), _floats(x)
        axes = (0, *range(2, x.ndim))
        if self.track_running_stats:
            x._same_device("BatchNorm", self.running_mean, self.running_var)
        if self.track_running_stats and not Tensor.training:
            wide = values.widen()
            mean, variance = (
                each.node.cast(wide.dtype).reshape(shape)
                for each in (self.running_mean, self.running_var)
            )
            normal = (wide - mean) * (1 / (variance + self.eps).apply(Op.SQRT))
        else:
            normal = normalize(values, axes, self.eps, center=True)
            if self.track_running_stats:
                self._track(values.widen(), axes)
        return _affine("BatchNorm", x, normal, self.weight, self.bias, shape)


BatchNorm2d = BatchNorm3d = BatchNorm
