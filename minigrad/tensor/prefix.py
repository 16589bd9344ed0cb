"""A slice whose length is a Variable, as when a jitted decoder reads the filled part of a cache.

It is kept as the longest slice that it could be, with a mask where it is summed, so that one
capture serves every length. Only what attention needs knows of that. Any other use turns it into
the ordinary slice, which ties the capture to the present length.
"""

from __future__ import annotations

import functools
import math
import re
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from minigrad.dtype import dtypes
from minigrad.engine.cell import Handle, active
from minigrad.engine.scalars import Symbol
from minigrad.tensor.checks import OperandError, to_axis, unpack


class Padded(NamedTuple):
    whole: Any  # a Tensor. Past `length` it may hold anything, even NaN
    axis: int  # counted from the end, so that broadcasting leaves it alone
    length: Symbol

    @property
    def capacity(self) -> int:
        return self.whole.shape[self.axis]

    def first(self, count: int) -> Any:
        return self.whole[(..., slice(count), *[slice(None)] * (-self.axis - 1))]

    def inside(self) -> Any:
        places = Handle.public.arange(self.capacity, dtype=dtypes.int32, device=self.whole.device)
        return (places < self.length).reshape(-1, *[1] * (-self.axis - 1))


def _is_always(size: Any, length: Symbol) -> bool:
    """Whether the two are equal for every value of the Variables."""
    difference = size - length if isinstance(size, Symbol) else None
    return isinstance(difference, int) and not difference


class _Unsuited(Exception):
    """The operation needs the length as a number."""


def _require(condition: Any) -> None:
    if not condition:
        raise _Unsuited


def _padded(value: Any) -> Padded | None:
    return object.__getattribute__(value, "_padded") if issubclass(type(value), Prefix) else None


def _alike(*operands: Any) -> tuple[list[Any], list[int], Symbol]:
    """The operands, padded to one capacity; each prefix's axis, or else 0; and their length."""
    found = list(map(_padded, operands))
    least = min(filter(None, found), key=lambda each: each.capacity)
    _require(all(_is_always(each.length, least.length) for each in found if each))
    pairs = zip(found, operands, strict=True)
    wholes = [each.first(least.capacity) if each else plain for each, plain in pairs]
    # A gradient would multiply the padding by zero.
    _require(not any(each.node.tracked for each in wholes if isinstance(each, Handle.public)))
    return wholes, [each.axis if each else 0 for each in found], least.length


def _elementwise(name: str, *operands: Any, **options: Any) -> Any:
    _require(not any(isinstance(each, Handle) for each in options.values()))
    (first, *rest), axes, length = _alike(*operands)
    axis = min(axes)
    for each, own in zip((first, *rest), axes, strict=True):
        _require(not isinstance(each, list | tuple))
        shape = getattr(each, "shape", ())
        _require(own == axis or not own and (len(shape) < -axis or shape[axis] == 1))
    result = getattr(first, name)(*rest, **options)
    _require(result is not NotImplemented)
    return Padded(result, axis, length)


def _permute(name: str, x: Any, *args: Any, **options: Any) -> Any:
    """Applies the same order to a stand-in, in which only the prefix's axis is long."""
    (whole,), (axis,), length = _alike(x)
    marked = whole.empty([1 + (each == axis) for each in range(-whole.ndim, 0)])
    moved, result = (getattr(each, name)(*args, **options) for each in (marked, whole))
    return Padded(result, moved.shape.index(2) - result.ndim, length)


def _reshape(name: str, x: Any, shape: Any, *args: Any) -> Any:
    (whole,), (old,), length = _alike(x)
    sizes = list(unpack((shape, *args)))
    named = [at for at, size in enumerate(sizes) if _is_always(size, length)]
    named = named or [at for at, size in enumerate(sizes) if type(size) is int and size == -1]
    _require(len(named) == 1 and not any(size is None for size in sizes))
    axis = named[0] - len(sizes)
    sizes[axis] = whole.shape[old]
    result = whole.reshape(sizes)
    _require(math.prod(result.shape[:axis]) == math.prod(whole.shape[:old]))
    return Padded(result, axis, length)


def _expand(name: str, x: Any, shape: Any, *args: Any) -> Any:
    (whole,), (axis,), length = _alike(x)
    sizes = list(unpack((shape, *args)))
    _require(_is_always(size := sizes[axis], length) or type(size) is int and size == -1)
    sizes[axis] = -1
    return Padded(whole.expand(sizes), axis, length)


def _repeat(name: str, x: Any, *args: Any, **options: Any) -> Any:
    """Along other axes only."""
    (whole,), (axis,), length = _alike(x)
    result = getattr(whole, name)(*args, **options)
    _require(result.ndim >= whole.ndim > 1 and result.shape[axis] == whole.shape[axis])
    return Padded(result, axis, length)


def _is_basic(entries: list[Any]) -> bool:
    return all(each is None or isinstance(each, int | slice | Symbol) for each in entries)


def _axis_of(entries: list[Any], place: int) -> int:
    return -sum(each is None or isinstance(each, slice) for each in entries[place:])


def _index(name: str, x: Any, indices: Any) -> Any:
    """Along other axes only."""
    (whole,), (axis,), length = _alike(x)
    entries = whole._entries(indices)
    place = [at for at, entry in enumerate(entries) if entry is not None][axis]
    _require(_is_basic(entries) and entries[place] == slice(None))
    return Padded(whole._select(indices), _axis_of(entries, place), length)


def _softmax(name: str, x: Any, axis: Any = -1, dtype: Any = None) -> Any:
    (whole,), (own,), length = _alike(x)
    _require(isinstance(axis, int) and to_axis(name, axis, whole.ndim) - whole.ndim == own)
    _require(whole.dtype.is_float)
    padded = Padded(whole, own, length)
    return padded._replace(whole=padded.inside().where(whole, -math.inf).softmax(axis, dtype))


def _product(name: str, left: Any, right: Any, reverse: bool, dtype: Any) -> Any:
    _require(isinstance(right, Handle.public) and min(left.ndim, right.ndim) > 1)
    wholes, axes, length = _alike(*((right, left) if reverse else (left, right)))
    if axes == [0, -1]:
        return Padded(wholes[0].dot(wholes[1], dtype), -1, length)
    _require(axes == [-1, -2])
    first, second = (
        Padded(each, axis, length).inside().where(each, each.zeros_like())
        for each, axis in zip(wholes, (-1, -2), strict=True)
    )
    return first.dot(second, dtype)


def _attention(
    name: str,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any,
    dropout_p: float,
    is_causal: bool,
    *rest: Any,
) -> Any:
    (*given, mask), axes, length = _alike(query, key, value, attn_mask)
    _require(axes == [0, -2, -2, 0 if attn_mask is None else -1])
    _require(not is_causal and not (dropout_p and query.training))
    # Attention reads no value that a Variable's mask hides from every query.
    visible = Padded(given[1], -2, length).inside().flatten().node
    return query._attend(*given[1:], mask, dropout_p, is_causal, *rest, visible)


_ARITHMETIC = ("add", "sub", "mul", "truediv")
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("cast", "float", "half", "contiguous", "detach", "realize"), _elementwise),
    **dict.fromkeys(("add", "sub", "mul", "div", "where", "masked_fill"), _elementwise),
    **dict.fromkeys((f"__{side}{op}__" for op in _ARITHMETIC for side in ("", "r")), _elementwise),
    **dict.fromkeys(("__eq__", "__ne__", "__invert__"), _elementwise),
    **dict.fromkeys(("permute", "transpose", "unsqueeze"), _permute),
    **dict.fromkeys(("reshape", "view"), _reshape),
    **dict.fromkeys(("repeat", "repeat_interleave"), _repeat),
    "expand": _expand,
    "__getitem__": _index,
    "softmax": _softmax,
}
# A prefix may be any operand of these, so the plain methods ask for them.
_PRODUCTS: dict[str, Callable[..., Any]] = {
    "matmul": _product,
    "scaled_dot_product_attention": _attention,
}


def with_prefixes(name: str, *args: Any, **options: Any) -> Any:
    """The result of a Tensor's method, if it has prefixes among its operands and can keep them."""
    if not active.recording or not any(map(_padded, (*args, *options.values()))):
        return None
    try:
        result = (_RULES.get(name) or _PRODUCTS[name])(name, *args, **options)
    except (_Unsuited, OperandError, IndexError, TypeError):  # the plain method words any error
        return None
    return as_tensor(result) if isinstance(result, Padded) else result


class Prefix:
    """Mixed into a Tensor that has no cell yet. Whatever asks for one gives it one."""

    _padded: Padded

    def __new__(cls, *args: Any, **options: Any) -> Any:
        return cls.__bases__[1](*args, **options)  # for `type(x)(data)`

    def __getattribute__(self, name: str) -> Any:
        padded = object.__getattribute__(self, "_padded")
        if name in ("dtype", "device", "ndim", "requires_grad"):
            return getattr(padded.whole, name)
        # Nodes have numbers for shapes, so only the user's code is given the Variable.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if name == "shape" and not re.match(r"minigrad\.(?!extra\.)", caller):
            shape = list(padded.whole.shape)
            shape[padded.axis] = padded.length
            return tuple(shape)
        if name not in _RULES and name not in ("__class__", "T", "dot", "matmul"):
            _settle(self)
        return object.__getattribute__(self, name)


def _settle(tensor: Any) -> None:
    state = object.__getattribute__(tensor, "__dict__")
    padded = state["_padded"]
    plain = padded.first(padded.length.val)
    object.__setattr__(tensor, "__class__", type(plain))
    del state["_padded"]
    tensor._start(plain._cell, plain._view)
    tensor._requires_grad, tensor._is_leaf = plain._requires_grad, plain._is_leaf


@functools.cache
def _prefix_type(plain: Any) -> Any:
    def method(name: str) -> Any:
        def call(self: Any, *args: Any, **options: Any) -> Any:
            result = with_prefixes(name, self, *args, **options)
            return getattr(plain, name)(self, *args, **options) if result is None else result

        return call

    members = {name: method(name) for name in _RULES} | {"__hash__": plain.__hash__}
    return type(plain.__name__, (Prefix, plain), members)


def as_tensor(padded: Padded) -> Any:
    plain: Any = type(padded.whole)
    tensor = object.__new__(_prefix_type(plain))
    tensor._padded = padded
    # If it outlives the call, TinyJit asks for its cell, as a replay could not change its length.
    active.recording.handles.append(weakref.ref(tensor))
    return tensor


def longest(x: Any, start: Any, stop: Any, size: int) -> int | None:
    """The most that `start:stop` can take of an axis of `x`, if that slice can be a prefix."""
    if not (active.recording and isinstance(stop, Symbol) and type(start) is int and start >= 0):
        return None
    capacity = min(size, stop.vmax) - start
    narrow = max(-stop.vmin, stop.vmax) < 1 << 30  # so that kernels see the mask as a loop's bound
    suits = capacity > 1 and narrow and not x.node.tracked and (stop - start).within(1, capacity)
    return capacity if suits else None


def indexed(x: Any, entries: list[Any]) -> Any:
    """What the index `entries` selects of `x`, if that is a prefix."""
    places = [at for at, entry in enumerate(entries) if entry is not None]
    for place, size in zip(places, x.shape, strict=True) if _is_basic(entries) else ():
        if isinstance(entry := entries[place], slice) and entry.step is None:
            start = 0 if entry.start is None else entry.start
            if capacity := longest(x, start, entry.stop, size):
                entries[place] = slice(start, start + capacity)
                whole = x._select(tuple(entries))
                return as_tensor(Padded(whole, _axis_of(entries, place), entry.stop - start))
    return None
