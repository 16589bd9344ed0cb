"""The one walker of Python objects: for state dicts, layers' names and TinyJit's state."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

Members = Iterable[tuple[Any, Any]]
SEQUENCES = (list, tuple, deque)
# Wrappers, and the only attributes of theirs that are members.
WRAPPERS: dict[type, tuple[str, ...]] = {}


class Attribute(str):
    """A member's key that is an attribute's name, and not an index or a dict's key."""


def attributes(item: Any) -> Members:
    """Those that `item` stores itself, in its `__dict__` or its slots. No property is run."""
    found: dict[Any, Any] = {}
    with contextlib.suppress(Exception):  # it has none, or is a proxy with nothing behind it
        found.update(vars(item))
    for base in type(item).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(item)
    return [(Attribute(name), value) for name, value in found.items()]


def members(item: Any) -> Members:
    """The key and the value of each of `item`'s items and attributes."""
    kind = type(item)
    if issubclass(kind, str | int | float | types.ModuleType):
        return ()
    if names := next(filter(None, map(WRAPPERS.get, kind.__mro__)), getattr(kind, "_fields", ())):
        if issubclass(kind, (tuple, *WRAPPERS)):
            return [(Attribute(name), getattr(item, name)) for name in names]
    if issubclass(kind, type):  # a class can serve as a namespace of layers
        return [(name, value) for name, value in attributes(item) if not name.startswith("__")]
    if issubclass(kind, dict):
        return itertools.chain(item.items(), attributes(item))
    if issubclass(kind, SEQUENCES):
        return itertools.chain(enumerate(item), attributes(item))
    return attributes(item)


class Member(NamedTuple):
    value: Any
    keys: tuple[Any, ...]  # those that lead to it from the root
    holder: Member | None
    repeated: bool  # the walk has entered it before, and does not again

    @property
    def path(self) -> str:
        """As in `layers.0.weight`. What a decorator has wrapped keeps its name."""
        return ".".join(str(key) for key in self.keys if key != "__wrapped__")

    def holders(self) -> Iterator[Member]:
        """Nearest first."""
        holder = self.holder
        while holder is not None:
            yield holder
            holder = holder.holder


def walk(
    root: Any,
    leaf: Callable[[Any], bool] = lambda value: False,
    every_path: bool = False,
    members: Callable[[Any], Members] = members,
    most: int = sys.maxsize,
) -> Iterator[Member]:
    """`root` and all that it holds, up to `most` members, without entering a `leaf`.

    The nearest come first, and each object is entered once. With `every_path` they come in the
    order of definition, depth first, and an object is entered by each path that is not a cycle.
    """
    pending: deque[tuple[Any, tuple[Any, ...], Member | None]] = deque([(root, (), None)])
    entered: dict[int, Any] = {}
    while pending:
        value, keys, holder = pending.popleft()
        repeated = id(value) in entered
        if repeated and every_path and holder:
            repeated = any(each.value is value for each in (holder, *holder.holders()))
        yield (member := Member(value, keys, holder, repeated))
        if most and not repeated and not leaf(value):
            entered[id(value)] = value
            held = itertools.islice(members(value), most)
            inside = [(each, (*keys, key), member) for key, each in held]
            most -= len(inside)
            pending.extendleft(inside[::-1]) if every_path else pending.extend(inside)


def _package(value: Any) -> str:
    """That of a module, a class or a function."""
    if issubclass(type(value), types.ModuleType):
        return vars(value).get("__name__", "").partition(".")[0]
    named = issubclass(type(value), type | types.FunctionType)
    return str(value.__module__).partition(".")[0] if named else ""


@functools.cache
def _is_users_module(name: str) -> bool:
    scope = getattr(sys.modules.get(name), "__dict__", {})
    if (package := name.partition(".")[0]) == "minigrad" or package in sys.stdlib_module_names:
        return name.startswith("minigrad.extra")
    # A virtual environment may also see the system's packages, and the user's own.
    installed = re.search(r"/(site|dist)-packages/", str(scope.get("__file__")))
    return not installed or "minigrad" in map(_package, list(scope.values()))


def is_users(code: type | types.ModuleType | dict[str, Any]) -> bool:
    """Whether a class, a module or a module's globals belong to the program and not to a library.
    An installed module belongs to it if it imports minigrad."""
    if isinstance(code, type):
        return _is_users_module(str(code.__module__))
    return _is_users_module(str((code if isinstance(code, dict) else vars(code)).get("__name__")))


def is_sequence(tree: Any) -> bool:
    """Whether it is a list or a tuple that can be built again from its items."""
    return type(tree) in (list, tuple) or (isinstance(tree, tuple) and hasattr(tree, "_fields"))


def map_leaves(
    function: Callable[[Any], Any], tree: Any, records: bool = False, whole: Container[int] = ()
) -> Any:
    """A copy of nested lists, tuples and dicts, with `function` applied to everything else.

    With `records`, dataclasses and namespaces are entered too. Objects whose ids are in `whole`
    are not.
    """
    kind = type(tree)
    if id(tree) in whole:
        return function(tree)
    if is_sequence(tree):
        items = [map_leaves(function, item, records, whole) for item in tree]
        return kind(*items) if hasattr(tree, "_fields") else kind(items)
    if isinstance(tree, dict):
        result = copy.copy(tree)
        if getattr(tree, "__dict__", None) is tree:  # the usual way to make items attributes
            result.__dict__ = result
        for key, item in tree.items():
            result[key] = map_leaves(function, item, records, whole)
        return result
    if records and (kind is types.SimpleNamespace or hasattr(kind, "__dataclass_fields__")):
        result = copy.copy(tree)
        for name, field in attributes(tree):
            object.__setattr__(result, str(name), map_leaves(function, field, records, whole))
        return result
    return function(tree)
