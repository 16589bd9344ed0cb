"""Calibration inputs: several tensors that stand in one place, and the recorder that makes them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np

from minigrad.tensor import Tensor
from minigrad.walk import map_leaves

Call = tuple[tuple[Any, ...], dict[str, Any]]


def leaves_of(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, tree)
    return leaves


def copied(call: Call) -> Call:
    def copy(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return Tensor(leaf)
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(copy, call)


def split_calls(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Call]:
    """The arguments once for each member of their MultiTensors. Shorter ones repeat their last."""
    counts = [leaf.count for leaf in leaves_of((args, kwargs)) if isinstance(leaf, MultiTensor)]

    def call(place: int) -> Call:
        def member(leaf: Any) -> Any:
            several = isinstance(leaf, MultiTensor)
            return leaf.values[min(place, leaf.count - 1)] if several else leaf

        return map_leaves(member, (args, kwargs))

    return [call(place) for place in range(max(counts, default=1))]


def _differ(first: Any, other: Any) -> bool:
    if isinstance(first, np.ndarray) or isinstance(other, np.ndarray):
        return not np.array_equal(first, other)
    return first != other


def _merge(trees: list[Any], what: str) -> Any:
    """One tree from several alike, with a MultiTensor wherever they have tensors."""
    shapes = [map_leaves(lambda _: None, tree) for tree in trees]
    if any(shape != shapes[0] for shape in shapes):
        raise ValueError(f"{what} differ in how they are nested")
    merged: list[Any] = []
    # Dicts are walked in the first tree's order, whatever order the others were written in.
    for first, *others in zip(*(leaves_of(_ordered(t, trees[0])) for t in trees), strict=True):
        for other in others:
            if isinstance(first, Tensor) and isinstance(other, Tensor):
                if first.dtype is not other.dtype:
                    raise ValueError(f"{what} differ in dtype: {first!r} and {other!r}")
            elif isinstance(first, Tensor) or isinstance(other, Tensor) or _differ(first, other):
                raise ValueError(
                    f"{what} may differ only in tensors, not in {first!r} and {other!r}"
                )
        merged.append(MultiTensor([first, *others]) if isinstance(first, Tensor) else first)
    remaining = iter(merged)
    return map_leaves(lambda _: next(remaining), trees[0])


def _ordered(tree: Any, like: Any) -> Any:
    if isinstance(tree, dict):
        return [_ordered(tree[key], like[key]) for key in like]
    return list(map(_ordered, tree, like)) if isinstance(tree, list | tuple) else tree


class MultiTensor:
    """Tensors that take turns in one place. Operators and Tensor's methods run on each."""

    def __init__(self, tensors: Tensor | Iterable[Tensor]) -> None:
        self.values: list[Tensor] = []
        if not self.add_tensors(tensors).values:
            raise ValueError("MultiTensor: it needs at least one tensor")

    @property
    def count(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return f"<MultiTensor of {self.count}, the first {self.values[0]!r}>"

    def __bool__(self) -> bool:
        return self._each(bool)

    def add_tensors(self, tensors: Tensor | MultiTensor | Iterable[Tensor]) -> Self:
        tensors = tensors.values if isinstance(tensors, MultiTensor) else tensors
        several = isinstance(tensors, list | tuple | Iterator)
        added: list[Any] = list(tensors) if several else [tensors]
        for each in added:
            if not isinstance(each, Tensor):
                raise TypeError(f"MultiTensor: expected tensors, not a {type(each).__name__}")
        self.values += added
        return self

    def pad_to_length(self, length: int) -> Self:
        """Appends copies of the last member."""
        return self.add_tensors([self.values[-1].clone() for _ in range(length - self.count)])

    def unpad(self, count: int = 1) -> Self:
        if count < 1:
            raise ValueError(f"unpad: at least one member must stay, not {count}")
        del self.values[count:]
        return self

    def _each(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        results = [function(*a, **k) for a, k in split_calls((self, *args), kwargs)]
        return _merge(results, "the members' results")

    def _write(self, function: Callable[..., Any], *args: Any) -> Self:
        self.pad_to_length(len(split_calls((self, *args), {})))._each(function, *args)
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "values":
            raise AttributeError(f"MultiTensor has no attribute {name!r}")
        if not callable(getattr(self.values[0], name)):
            return self._each(operator.attrgetter(name))
        run = self._write if name == "assign" else self._each
        return lambda *args, **kwargs: run(getattr(Tensor, name), *args, **kwargs)


def _forward(name: str, writes: bool) -> None:
    def method(self: MultiTensor, *args: Any) -> Any:
        return (self._write if writes else self._each)(getattr(Tensor, name), *args)

    if hasattr(Tensor, name):
        setattr(MultiTensor, name, method)


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():
    for _prefix in ("", "r", "i"):
        _forward(f"__{_prefix}{_name}__", writes=_prefix == "i")
for _name in "neg abs invert lt le gt ge eq ne getitem setitem".split():
    _forward(f"__{_name}__", writes=_name == "setitem")


class MultiTensorInputRecorder:
    """Called as the model would be, once for each calibration input."""

    def __init__(self) -> None:
        self.calls: list[Call] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Self:
        # Copies, since a caller may fill the same tensors again for the next call.
        call = copied((args, kwargs))
        _merge([*self.calls[:1], call], "MultiTensorInputRecorder: the calls")
        self.calls.append(call)
        return self

    def get_recorded_args_and_kwargs(self) -> Call:
        if not self.calls:
            raise ValueError("MultiTensorInputRecorder: no call has been recorded")
        return _merge(self.calls, "MultiTensorInputRecorder: the calls")

    def get_recorded_inputs(self) -> tuple[Any, ...]:
        args, kwargs = self.get_recorded_args_and_kwargs()
        if kwargs:
            raise ValueError(
                f"get_recorded_inputs: the calls had keywords ({', '.join(kwargs)}); "
                "use get_recorded_args_and_kwargs"
            )
        return args
