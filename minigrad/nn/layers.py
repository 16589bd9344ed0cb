"""Layers with weights to multiply by or to look up. Their random weights stay lazy until used."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from minigrad.dtype import dtypes
from minigrad.ir import fp8
from minigrad.ir.node import positions
from minigrad.ir.ops import Op
from minigrad.tensor import Tensor

Sizes = int | tuple[int, ...]
Method = TypeVar("Method", bound=Callable[..., Any])


def as_sizes(value: int | Sequence[int], count: int) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,) * count


def layer_call(call: Method) -> Method:
    """For a layer's `__call__`: checks the input, and runs a MultiTensor a member at a time."""
    name = call.__code__.co_varnames[1]

    @functools.wraps(call)
    def checked(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        x, rest = (args[0], args[1:]) if args else (kwargs.pop(name, None), ())
        if isinstance(x, Tensor):
            return call(layer, x, *rest, **kwargs)
        if hasattr(type(x), "_each"):
            return x._each(functools.partial(call, layer), *rest, **kwargs)
        kind = f"{type(x).__module__}.{type(x).__name__}".removeprefix("builtins.")
        raise TypeError(f"{type(layer).__name__}: the input must be a Tensor, not a {kind}")

    return cast(Method, checked)


def _uniform(fan_in: int, *shape: int) -> Tensor:
    bound = 1 / math.sqrt(max(fan_in, 1))
    return Tensor.uniform(*shape, low=-bound, high=bound)


class Linear:
    """`x @ weight.T + bias`, with `weight` of shape [out_features, in_features].

    With `fp8` set, the product and its gradients have FP8 operands while `Tensor.training` is on.
    """

    fp8 = False

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.weight = _uniform(in_features, out_features, in_features)
        self.bias = _uniform(in_features, out_features) if bias else None

    @layer_call
    def __call__(self, x: Tensor) -> Tensor:
        plain, weight = x.linear(self.weight.T, self.bias), self.weight
        if not (self.fp8 and Tensor.training and x.dtype is weight.dtype in dtypes.floats):
            return plain
        rows = fp8.linear(x.reshape(-1, weight.shape[1]).node, weight.node)
        product = plain._computed(rows).reshape(plain.shape)
        return product if self.bias is None else product + self.bias


class Embedding:
    """Looks up rows of `weight`. A fractional, negative or too large id gives a row of zeros."""

    def __init__(self, vocab_size: int, embed_size: int) -> None:
        self.vocab_sz, self.embed_sz = vocab_size, embed_size
        self.weight = Tensor.glorot_uniform(vocab_size, embed_size)

    @layer_call
    def __call__(self, idx: Tensor) -> Tensor:
        self.weight._same_device("Embedding", idx)
        table, ids = self.weight.node, idx.node.widen()
        if ids.dtype.is_float:
            usable = ids.equals(ids.apply(Op.FLOOR)) & (ids > -1) & (ids < table.shape[0])
            ids = usable.where(ids, -1).cast(dtypes.int32)
        elif ids.dtype not in (dtypes.int32, dtypes.int64):
            ids = ids.cast(dtypes.int32 if ids.dtype.itemsize < 4 else dtypes.int64)
        columns = positions(table.shape[1:], 0, table.device)
        return Tensor._computed(table.gather([ids.reshape((*ids.shape, 1)), columns]))


class Conv2d:
    """A convolution over as many axes as `kernel_size` has; a single size means two."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{type(self).__name__}: {in_channels} input and {out_channels} output channels "
                f"do not divide into {groups} groups"
            )
        self.kernel_size = as_sizes(kernel_size, 2)
        self.stride, self.dilation, self.groups = stride, dilation, groups
        self.padding = self._same_padding(padding) if isinstance(padding, str) else padding
        fan_in = in_channels * math.prod(self.kernel_size)
        channels = self._weight_channels(in_channels, out_channels)
        self.weight = _uniform(fan_in, *channels, *self.kernel_size)
        self.bias = _uniform(fan_in, out_channels) if bias else None

    def _weight_channels(self, inputs: int, outputs: int) -> tuple[int, int]:
        return outputs, inputs // self.groups

    def _same_padding(self, word: str) -> tuple[int, ...]:
        """Before and after for each axis, the last axis first."""
        name, rank = type(self).__name__, len(self.kernel_size)
        if word.lower() != "same":
            raise ValueError(f"{name}: padding is {word!r}; give numbers or 'same'")
        if set(as_sizes(self.stride, rank)) != {1}:
            raise ValueError(f"{name}: padding='same' needs a stride of 1, not {self.stride}")
        axes = zip(self.kernel_size, as_sizes(self.dilation, rank), strict=True)
        totals = [(size - 1) * spacing for size, spacing in axes]
        return tuple(side for total in totals[::-1] for side in (total // 2, total - total // 2))

    @layer_call
    def __call__(self, x: Tensor) -> Tensor:
        return x.conv2d(
            self.weight, self.bias, self.groups, self.stride, self.dilation, self.padding
        )


class Conv1d(Conv2d):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        size = as_sizes(kernel_size, 1)
        super().__init__(in_channels, out_channels, size, stride, padding, dilation, groups, bias)


class ConvTranspose2d(Conv2d):
    """The transpose of a convolution; `weight` is [in_channels, out_channels / groups, ...]."""

    _axes = 2  # when `kernel_size` is a single number

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        size = as_sizes(kernel_size, self._axes)
        super().__init__(in_channels, out_channels, size, stride, padding, dilation, groups, bias)
        self.output_padding = output_padding

    def _weight_channels(self, inputs: int, outputs: int) -> tuple[int, int]:
        return inputs, outputs // self.groups

    @layer_call
    def __call__(self, x: Tensor) -> Tensor:
        settings = (self.groups, self.stride, self.dilation, self.padding, self.output_padding)
        return x.conv_transpose2d(self.weight, self.bias, *settings)


class ConvTranspose1d(ConvTranspose2d):
    _axes = 1


class LSTMCell:
    """One step of an LSTM. The weights stack the input, forget, cell and output gates."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        self.weight_ih = _uniform(hidden_size, 4 * hidden_size, input_size)
        self.weight_hh = _uniform(hidden_size, 4 * hidden_size, hidden_size)
        self.bias_ih = Tensor.zeros(4 * hidden_size) if bias else None
        self.bias_hh = Tensor.zeros(4 * hidden_size) if bias else None

    @layer_call
    def __call__(self, x: Tensor, hc: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        if hc is None:
            blank = Tensor.zeros(
                *x.shape[:-1], self.weight_hh.shape[1], dtype=x.dtype, device=x.device
            )
            hc = blank, blank
        hidden, memory = hc
        from_input = x.linear(self.weight_ih.T, self.bias_ih)
        gates = from_input + hidden.linear(self.weight_hh.T, self.bias_hh)
        admit, retain, candidate, emit = gates.chunk(4, dim=-1)
        memory = retain.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
        # Stored, so that a long sequence is many equal kernels and not one that keeps growing.
        return (emit.sigmoid() * memory.tanh()).contiguous(), memory.contiguous()
