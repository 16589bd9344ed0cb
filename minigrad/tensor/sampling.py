"""Random tensors. Each takes its keys from the stream when it is written, and is computed later."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Self

from minigrad.dtype import DType, DTypeLike, dtypes
from minigrad.engine.randomness import random_stream
from minigrad.ir import random
from minigrad.ir.gradient import settled
from minigrad.ir.node import Node, Shape, constant, positions
from minigrad.ir.ops import Op
from minigrad.runtime.devices import Device
from minigrad.tensor import formulas
from minigrad.tensor.checks import OperandError, Sizes, dtype_or, integers, to_shape
from minigrad.tensor.functions import wide_float
from minigrad.tensor.operands import Topic


def _key(device: str | None) -> Node:
    return random_stream.draw(Device.canonicalize(device))


def _unit(shape: Shape, device: str | None, dtype: DType) -> Node:
    """Uniform on [0, 1), precise enough to be rounded to `dtype` after some arithmetic."""
    wide = dtypes.float32 if dtype.is_float and dtype.itemsize <= 4 else dtypes.float64
    return random.uniform(_key(device), shape, wide)


def _fan_in(operation: str, shape: Sizes) -> int:
    return max(math.prod(to_shape(operation, shape)[1:]), 1)


class Sampling(Topic):
    argsort: Callable[..., Self]
    topk: Callable[..., tuple[Self, Self]]

    @staticmethod
    def manual_seed(seed: int = 0) -> None:
        random_stream.seed(seed)

    @classmethod
    def rand(
        cls,
        *shape: Sizes,
        device: str | None = None,
        dtype: DTypeLike | None = None,
        contiguous: bool = True,
        requires_grad: bool | None = None,
    ) -> Self:
        """Uniform on [0, 1). The compiler decides whether to store it, whatever `contiguous` is."""
        sizes, dtype = to_shape("rand", shape), dtype_or(dtype, dtypes.default_float)
        if not dtype.is_float:
            raise OperandError(f"rand: {dtype} is not a float type; use randint")
        return cls._computed(random.uniform(_key(device), sizes, dtype), requires_grad)

    @classmethod
    def uniform(
        cls,
        *shape: Sizes,
        low: float = 0.0,
        high: float = 1.0,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
        device: str | None = None,
    ) -> Self:
        sizes, dtype = to_shape("uniform", shape), dtype_or(dtype, dtypes.default_float)
        node = _unit(sizes, device, dtype) * (high - low) + low
        node = node if dtype.is_float else node.apply(Op.FLOOR)
        return cls._computed(node.cast(dtype), requires_grad)

    @classmethod
    def normal(
        cls,
        *shape: Sizes,
        mean: float = 0.0,
        std: float = 1.0,
        requires_grad: bool | None = None,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> Self:
        sizes, dtype = to_shape("normal", shape), dtype_or(dtype, dtypes.default_float)
        # The Box-Muller transform.
        radius = formulas.sqrt(formulas.log(1 - _unit(sizes, device, dtype)) * -2)
        node = radius * (_unit(sizes, device, dtype) * math.tau).apply(Op.COS)
        return cls._computed((node * std + mean).cast(dtype), requires_grad)

    @classmethod
    def randn(cls, *shape: Sizes, **options: Any) -> Self:
        return cls.normal(to_shape("randn", shape), mean=0.0, std=1.0, **options)

    @classmethod
    def randint(
        cls,
        *shape: Sizes,
        low: int = 0,
        high: int = 10,
        dtype: DTypeLike = dtypes.int32,
        device: str | None = None,
        requires_grad: bool | None = None,
    ) -> Self:
        """Integers from `low` up to, but not including, `high`."""
        sizes, dtype = to_shape("randint", shape), dtype_or(dtype, dtypes.int32)
        if isinstance(low, float) or isinstance(high, float) or not dtype.is_int:
            raise TypeError(f"randint: low={low}, high={high} and {dtype} must all be integers")
        low, high = integers("randint", (low, high))
        if not dtype.min <= low < high <= dtype.max + 1:
            raise OperandError(f"randint: [{low}, {high}) is empty or does not fit {dtype}")
        node = random.bits(_key(device), sizes)
        node = node.apply(Op.MOD, high - low) if high - low < 2**64 else node
        return cls._computed((node + low).cast(dtype), requires_grad)

    def rand_like(self, **options: Any) -> Self:
        return self.rand(self.shape, **self._like(options))

    def randn_like(
        self, dtype: DTypeLike | None = None, requires_grad: bool | None = None, **options: Any
    ) -> Self:
        options.update(dtype=dtype, requires_grad=requires_grad)
        return self.randn(self.shape, **self._like(options))

    @classmethod
    def scaled_uniform(cls, *shape: Sizes, **options: Any) -> Self:
        bound = max(math.prod(to_shape("scaled_uniform", shape)), 1) ** -0.5
        return cls.uniform(*shape, low=-bound, high=bound, **options)

    @classmethod
    def glorot_uniform(cls, *shape: Sizes, **options: Any) -> Self:
        fan_out = sum(to_shape("glorot_uniform", shape)[:1])
        bound = math.sqrt(6 / (fan_out + _fan_in("glorot_uniform", shape)))
        return cls.uniform(*shape, low=-bound, high=bound, **options)

    @classmethod
    def kaiming_uniform(cls, *shape: Sizes, a: float = 0.01, **options: Any) -> Self:
        bound = math.sqrt(6 / ((1 + a * a) * _fan_in("kaiming_uniform", shape)))
        return cls.uniform(*shape, low=-bound, high=bound, **options)

    @classmethod
    def kaiming_normal(cls, *shape: Sizes, a: float = 0.01, **options: Any) -> Self:
        std = math.sqrt(2 / ((1 + a * a) * _fan_in("kaiming_normal", shape)))
        return cls.normal(*shape, std=std, **options)

    @classmethod
    def randperm(
        cls,
        n: int,
        device: str | None = None,
        dtype: DTypeLike = dtypes.int32,
        requires_grad: bool | None = None,
    ) -> Self:
        lots = random.bits(_key(device), to_shape("randperm", [n])).cast(dtypes.int32)
        return cls._computed(cls._computed(lots).argsort().cast(dtype).node, requires_grad)

    def multinomial(self, num_samples: int = 1, replacement: bool = False) -> Self:
        """Indices along the last axis, drawn in proportion to its weights."""
        size = self.shape[-1] if self.ndim in (1, 2) else 0
        if not size or num_samples < 1 or (num_samples > size and not replacement):
            raise OperandError(f"multinomial: cannot draw {num_samples} samples from {self!r}")
        weights, _ = wide_float(self.node.mark(Op.DETACH))
        if not replacement or num_samples == 1:
            # A race: each waits an exponential time at the rate of its weight.
            chance = _unit(self.shape, self.device, weights.dtype).apply(Op.MAX, 2.0**-60)
            return self._computed(weights / -formulas.log(chance)).topk(num_samples)[1]
        batch = self.shape[:-1]
        running = settled(weights.scan(Op.ADD, len(batch)))
        total = running.slice_axis(len(batch), range(size - 1, size))
        point = _unit(shape := (*batch, num_samples), self.device, weights.dtype) * total
        rows = [positions(shape, 0, self.device)] if batch else []
        passed = constant(0, dtypes.int32, self.device, shape)
        for bit in reversed(range((size - 1).bit_length())):  # a binary search
            further = (passed + (1 << bit)).apply(Op.MIN, size - 1)
            passed = running.gather([*rows, further - 1]).apply(Op.LE, point).where(further, passed)
        return self._computed(passed)
