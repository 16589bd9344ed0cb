"""Ways to make a tensor. One made from a few numbers takes no memory until it is used."""

from __future__ import annotations

import math
import operator
from typing import Any, Self

from minigrad.dtype import ConstType, DTypeLike, dtypes
from minigrad.helpers import ceil_div, fetch
from minigrad.ir.node import constant, from_symbol, iota, positions, stored
from minigrad.ir.shape import as_size, capacity
from minigrad.ir.symbol import Symbol
from minigrad.runtime.buffer import Buffer
from minigrad.runtime.devices import Device
from minigrad.tensor.checks import OperandError, Sizes, dtype_or, to_shape
from minigrad.tensor.operands import Topic, plain_number


class Creation(Topic):
    @classmethod
    def full(
        cls,
        shape: Sizes,
        fill_value: ConstType | Symbol,
        device: str | None = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
        buffer: bool = True,
    ) -> Self:
        """The compiler decides whether to store it, whatever `buffer` is."""
        shape, device = to_shape("full", [shape]), Device.canonicalize(device)
        value = plain_number(fill_value)
        if isinstance(value, Symbol):
            node = from_symbol(value, device)
            node = node.cast(dtype_or(dtype, node.dtype)).expand(shape)
        elif isinstance(value, int | float):
            node = constant(value, dtype_or(dtype, dtypes.from_py(value)), device, shape)
        else:
            raise TypeError(f"full: the value must be a number, not {value!r}")
        return cls._computed(node, requires_grad)

    @classmethod
    def zeros(cls, *shape: Sizes, **options: Any) -> Self:
        return cls.full(to_shape("zeros", shape), 0.0, **options)

    @classmethod
    def ones(cls, *shape: Sizes, **options: Any) -> Self:
        return cls.full(to_shape("ones", shape), 1.0, **options)

    @classmethod
    def empty(cls, *shape: Sizes, **options: Any) -> Self:
        """Zeros: no tensor ever shows stale memory."""
        return cls.full(to_shape("empty", shape), 0.0, **options)

    @classmethod
    def from_blob(
        cls,
        ptr: int,
        shape: Sizes,
        device: str | None = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
    ) -> Self:
        """A copy of the contiguous elements at an address on `device`."""
        shape, device = tuple(map(int, to_shape("from_blob", [shape]))), Device.canonicalize(device)
        dtype, backend = dtype_or(dtype, dtypes.default_float), Device[device]
        buffer = Buffer(backend, math.prod(shape) * dtype.itemsize)
        if math.prod(shape):
            if operator.index(ptr) <= 0:
                raise OperandError(f"from_blob: {ptr} is not an address")
            backend.copy(buffer.address, ptr, math.prod(shape) * dtype.itemsize)
            backend.synchronize()  # the owner may free the memory as soon as this returns
        return cls._computed(stored(buffer, dtype, shape, device), requires_grad)

    @classmethod
    def from_url(cls, url: str, gunzip: bool = False, **options: Any) -> Self:
        """The bytes of a file, downloaded once."""
        return cls(fetch(url, gunzip=gunzip).read_bytes(), **options)

    def full_like(
        self, fill_value: ConstType, dtype: DTypeLike | None = None, **options: Any
    ) -> Self:
        return self.full(self.shape, fill_value, **self._like({"dtype": dtype, **options}))

    const_like = full_like

    def empty_like(self, dtype: DTypeLike | None = None, **options: Any) -> Self:
        return self.full_like(0, dtype, **options)

    def zeros_like(self, **options: Any) -> Self:
        return self.full_like(0, **options)

    def ones_like(self, **options: Any) -> Self:
        return self.full_like(1, **options)

    @classmethod
    def arange(
        cls,
        start: Any,
        stop: Any = None,
        step: Any = 1,
        dtype: DTypeLike | None = None,
        *,
        device: str | None = None,
        requires_grad: bool | None = None,
    ) -> Self:
        """From `start` up to, but not including, `stop`. Either may be a Variable."""
        start, stop = (0, start) if stop is None else (start, stop)
        start, stop, step = map(plain_number, (start, stop, step))
        span = stop - start
        if step == 0 or not (isinstance(span, Symbol) or math.isfinite(span)):
            raise OperandError(f"arange: cannot count from {start} to {stop} in steps of {step}")
        device = Device.canonicalize(device)
        if isinstance(span, float) or isinstance(step, float):
            default, exact = dtypes.default_float, dtypes.float64
            count = math.ceil(span / step)
        else:
            step = operator.index(step)
            count = as_size(ceil_div(span, step) if step > 0 else ceil_div(-span, -step))
            low, high = (start.vmin, start.vmax) if isinstance(start, Symbol) else (start, start)
            reach = max(capacity(count) - 1, 0) * step
            fits = dtypes.int32.min <= low + min(reach, 0) and high + max(reach, 0) < 2**31
            default = exact = dtypes.int32 if fits else dtypes.int64
        node = iota(count if count >= 0 else 0, device).cast(exact)
        if step != 1:
            node = node * step
        if isinstance(start, Symbol):
            node = node + from_symbol(start, device).cast(exact)
        elif start != 0:
            node = node + start
        return cls._computed(node.cast(dtype_or(dtype, default)), requires_grad)

    @classmethod
    def linspace(
        cls,
        start: float,
        stop: float,
        steps: int,
        dtype: DTypeLike | None = None,
        *,
        device: str | None = None,
        requires_grad: bool | None = None,
    ) -> Self:
        """`steps` evenly spaced values, with both ends exact."""
        (steps,), dtype = to_shape("linspace", [steps]), dtype_or(dtype, dtypes.default_float)
        if dtype is dtypes.bool:
            raise OperandError("linspace: the dtype cannot be bool")
        place = iota(steps, Device.canonicalize(device)).cast(dtypes.float64)
        step = (stop - start) / max(steps - 1, 1)
        node = (place < steps / 2).where(place * step + start, (place - (steps - 1)) * step + stop)
        return cls._computed(node.cast(dtype), requires_grad)

    @classmethod
    def eye(
        cls,
        n: int,
        m: int | None = None,
        dtype: DTypeLike | None = None,
        *,
        device: str | None = None,
        requires_grad: bool | None = None,
    ) -> Self:
        shape, device = to_shape("eye", (n, n if m is None else m)), Device.canonicalize(device)
        diagonal = positions(shape, 0, device).equals(positions(shape, 1, device))
        return cls._computed(diagonal.cast(dtype_or(dtype, dtypes.default_float)), requires_grad)
