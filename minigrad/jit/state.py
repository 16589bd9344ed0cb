"""Finds what a function can read besides its arguments, by following the names in its code."""

from __future__ import annotations

import contextlib
import dis
import functools
import io
import keyword
import pickle
import random
import re
import sys
import types
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np

from minigrad.engine.cell import Handle
from minigrad.ir.symbol import Symbol
from minigrad.jit.recording import Recording, Unrepeatable
from minigrad.jit.signature import ATOMS, Call, is_array, value_key
from minigrad.walk import SEQUENCES, WRAPPERS, Attribute, Member, is_users, members, walk

CONTAINERS = (dict, *SEQUENCES)
# What is larger is data, which a replay has no time to look through.
_MOST_MEMBERS, _MOST_ITEMS, _MOST_BYTES = 100_000, 1000, 1 << 16
_MOST_SINGLE_VALUES = 16  # more in one list are compared all at once
_CALLABLES = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}
_CODE = (types.FunctionType, *_CALLABLES)
_PROGRAM = (type, types.ModuleType, types.FunctionType)
_OURS = ("minigrad.nn", "minigrad.quant", "minigrad.helpers")
# Other special methods need no naming.
_NOT_IMPLIED = ("__new__", "__init__", "__post_init__", "__init_subclass__", "__repr__")


class Link(NamedTuple):
    """How to get from an object to one of its members."""

    code: str  # Python, with {0} for the object and {1} for `key`
    key: Any = None
    label: str = ""  # a variable, or else what follows the object's label
    name: str = ""  # it matters only if some code has this name


Path = tuple[Link, ...]
# A size is a member like any other, so that additions are seen.
LENGTH = Link("len({0})", label=".__len__()")
ATTRIBUTES = Link("len({0}.__dict__)", label=".__dict__")


def label_of(member: Member) -> str:
    label = ""
    for link in member.keys:
        label = label + link.label if link.label[:1] in ".[" else link.label
    return label or "the function"


@functools.lru_cache(4096)
def _names(code: types.CodeType) -> tuple[set[str], set[str]]:
    """The globals that `code` reads, and every word that could be an attribute."""
    read = {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    words = {*code.co_names, *(each for each in code.co_consts if type(each) is str)}
    for inner in (_names(each) for each in code.co_consts if type(each) is types.CodeType):
        read, words = read | inner[0], words | inner[1]
    return read, words


@functools.lru_cache(4096)
def _tested(code: types.CodeType) -> set[str]:
    """The words on the lines of `code` that compare or take a remainder."""
    steps = [(x.positions and x.positions.lineno, x) for x in dis.get_instructions(code)]
    lines = {line for line, x in steps if x.opname == "COMPARE_OP" or x.argrepr == "%"}
    words = {x.argval for line, x in steps if line in lines and type(x.argval) is str}
    return words.union(*(_tested(each) for each in code.co_consts if type(each) is types.CodeType))


def _variables(function: Any) -> Iterator[tuple[Link, Any]]:
    code, scope = function.__code__, function.__globals__
    for place, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it is empty
            link = Link("{0}.__closure__[{1}].cell_contents", place, code.co_freevars[place])
            yield link, cell.cell_contents
    if is_users(scope):
        for name in sorted(_names(code)[0] & scope.keys()):
            yield Link("{0}.__globals__[{1}]", name, name), scope[name]
        for place, value in enumerate(defaults := function.__defaults__ or ()):
            name = code.co_varnames[code.co_argcount - len(defaults) + place]
            yield Link("{0}.__defaults__[{1}]", place, name), value
        for name, value in (function.__kwdefaults__ or {}).items():
            yield Link("{0}.__kwdefaults__[{1}]", name, name), value


def _attribute(name: str, needs_naming: bool, raw: bool = False) -> Link:
    spelled = name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and not raw
    code = "{0}." + name if spelled else "vars({0})[{1}]"
    return Link(code, str(name), f".{name}", name if needs_naming else "")


def _is_ours(kind: type) -> bool:
    """Whether minigrad's own code may use any attribute of it: a layer, optimizer or wrapper."""
    homes = (str(base.__module__) for base in kind.__mro__)
    return kind in WRAPPERS or any(x.startswith(_OURS) for x in homes)


def _links(item: Any) -> Iterator[tuple[Link, Any]]:
    """An object's members, and also what leads on through classes, modules and functions."""
    kind = type(item)
    if kind is types.FunctionType:
        yield from _variables(item)
    elif kind in _CALLABLES:
        yield from ((Link("{0}." + name), getattr(item, name)) for name in _CALLABLES[kind])
    elif issubclass(kind, type | types.ModuleType):
        ours = issubclass(kind, type) and _is_ours(item)
        for name, value in list(vars(item).items()) if is_users(item) else ():
            special, bound = name.startswith("__"), hasattr(type(value), "__get__")
            if not special or type(value) in _CODE and name not in _NOT_IMPLIED:
                yield _attribute(name, not special and not ours, raw=bound), value
        for place, base in enumerate(item.__mro__ if issubclass(kind, type) else ()):
            if place and is_users(base):
                yield Link("{0}.__mro__[{1}]", place, base.__name__), base
    else:
        naming = not _is_ours(kind) and not issubclass(kind, tuple)
        held = members(item)
        if issubclass(kind, CONTAINERS):
            yield LENGTH, len(item)
        else:
            with contextlib.suppress(Exception):  # it has no __dict__, or is a proxy for nothing
                yield ATTRIBUTES, len(vars(item))
        if _is_long(item):  # its last item shows whether a call adds tensors
            key = next(reversed(item)) if issubclass(kind, dict) else len(item) - 1
            held = [(key, item[key])]
        for key, value in held:
            index = Link("{0}[{1}]", key, f"[{key!r}]")
            yield _attribute(key, naming) if type(key) is Attribute else index, value
        if kind not in CONTAINERS:
            yield Link("type({0})", None, kind.__name__), kind


def within(item: Any) -> Iterator[Any]:
    """`item` and all that it holds, in closures too."""

    def held(each: Any) -> Any:
        return _links(each) if type(each) in _CODE else members(each)

    return (each.value for each in walk(item, is_tensor, members=held, most=_MOST_MEMBERS))


def _is_long(item: Any) -> bool:
    return issubclass(type(item), CONTAINERS) and len(item) > _MOST_ITEMS


def is_value(item: Any) -> bool:
    """Whether it is compared whole, by `value_key`."""
    kind = type(item)
    if kind in (list, tuple):
        least = _MOST_SINGLE_VALUES if kind is list else 0
        return least <= len(item) <= _MOST_ITEMS and ATOMS.issuperset(map(type, item))
    if kind in (set, bytearray) or issubclass(kind, np.ndarray):
        return item.nbytes <= _MOST_BYTES if hasattr(item, "nbytes") else len(item) <= _MOST_ITEMS
    if kind in ATOMS or issubclass(kind, int | float | str | slice | np.generic | Symbol):
        return True
    if kind.__eq__ is object.__eq__ or kind.__hash__ is None or issubclass(kind, (Handle, tuple)):
        return False
    return kind not in _CODE and not is_array(item) and not is_users(kind)  # a path, a Fraction


def is_tensor(item: Any) -> bool:
    return issubclass(type(item), Handle)  # unlike `isinstance`, this runs none of a proxy's code


def _is_leaf(item: Any) -> bool:
    """The engine's own objects are no state of the program."""
    kind = type(item)
    engine = str(kind.__module__).startswith("minigrad.") and not (is_users(kind) or _is_ours(kind))
    return engine and kind is not Call or is_tensor(item) or is_value(item)


class Survey:
    """Everything within a call's reach at one moment, by path."""

    def __init__(self, call: Call) -> None:
        roots = [
            (Link("{0}.objects[{1}][1]", place, f"argument {name!r}"), value)
            for place, (name, value) in enumerate(call.objects)
        ]
        roots += [(Link("{0}.state", None, "state"), call.state)] * (call.state is not None)
        roots += [(Link("{0}.function"), call.function)]

        def links(item: Any) -> Any:
            if call.state is None or type(item) is not types.FunctionType:
                return roots if item is call else _links(item)
            return (x for x in _links(item) if _is_leaf(x[1]) or type(x[1]) in _CODE)

        self.members = {x.keys: x for x in walk(call, _is_leaf, members=links, most=_MOST_MEMBERS)}
        self.tensors = [each for each in self.members.values() if is_tensor(each.value)]
        # Taken now, since a call may change a list or an array in place.
        held = [(path, each.value) for path, each in self.members.items()]
        self.values = {path: value_key(x) if is_value(x) else id(x) for path, x in held}
        found = (_generator(x) for x in (*_shared_generators(), *(x for _, x in held)))
        self.generators = {id(x): _position(x) for x in found if x is not None}

    def paths_to(self, tensors: Container[int]) -> set[Path]:
        """Those of the tensors with these ids, and of all that holds them."""
        ends = (each.keys for each in self.tensors if id(each.value) in tensors)
        return {path[:length] for path in ends for length in range(len(path) + 1)}


def _shared_generators() -> list[Any]:
    return [random, *filter(None, [sys.modules.get("numpy.random")])]  # NumPy loads it on first use


def _generator(item: Any) -> Any:
    """The random generator that `item` is, or that it is a module or a method of."""
    if item is random or type(item) is types.ModuleType and item.__name__ == "numpy.random":
        item = item.random
    if type(item) in (types.MethodType, types.BuiltinMethodType):
        item = item.__self__
    kind = type(item)
    return (
        item if issubclass(kind, random.Random) or "numpy.random" in str(kind.__module__) else None
    )


def _position(generator: Any) -> bytes | None:
    with contextlib.suppress(Exception):  # SystemRandom has none
        return pickle.dumps(generator)
    return None


def _is_stream(item: Any) -> bool:
    """Whether using it changes it, out of sight."""
    draws = issubclass(type(item), Iterator) or item is not None and _generator(item) is item
    return draws and not issubclass(type(item), io.IOBase)


class State:
    """What a replay must find unchanged, from surveys on either side of the recorded call."""

    def __init__(self, before: Survey, after: Survey, recording: Recording, method: bool) -> None:
        """The `self` of a `method` is state. All other arguments count by value."""
        read = recording.state_tensors()
        made = {id(each.value): each.value for each in after.tensors if recording.made(each.value)}
        self.tensors = read | made
        self.holders, left = after.paths_to(self.tensors), after.paths_to(made)

        # What the call itself changed. No replay will do that, except for leaving its tensors.
        changed = {path for path, now in after.values.items() if before.values.get(path) != now}
        resized = {path[:-1] for path in changed if path[-1] is LENGTH}
        topmost = {path for path in changed if path[:-1] not in changed}
        self.leftovers = topmost & left
        numbers = (after.members[path] for path in topmost & before.values.keys())
        self.counters = {
            label_of(each)
            for each in numbers
            if is_value(each.value) and each.keys[-1] not in (LENGTH, ATTRIBUTES)
        }
        for each in before.tensors:
            if id(each.value) in read and after.values.get(each.keys) != id(each.value):
                raise Unrepeatable(f"it replaces {label_of(each)}, which it reads; use assign")
        for each in (each for each in after.tensors if each.keys in changed):
            old = before.members.get(each.keys)
            if id(each.value) not in made or not (old and is_tensor(old.value)):
                where = f"in new places, such as {label_of(each)}"
                raise Unrepeatable(f"it keeps storing tensors {where}; return them instead")

        # The arguments' data. One without tensors is a bag of settings: all count, named or not.
        given: set[Path] = set()
        for path, each in after.members.items():
            if len(path) == 1 and type(path[0].key) is int:
                given.update([] if method and path[0].label == "argument 0" else [path])
            elif path[:-1] in given and not issubclass(type(each.value), _PROGRAM):
                given.add(path)
        self._settings = {path for path in given if path[:1] not in self.holders}
        if edited := self._settings & changed:
            raise Unrepeatable(f"it changes {label_of(after.members[edited.pop()])}")
        self.names: set[str] = set()
        self.members = list(self._named(after, (changed - left) | (resized - self.holders)))
        self.counters |= {label_of(each) for each in self.members if _is_stream(each.value)}
        # Two calls that toss a coin often do the same, so their traces would not show this.
        sources = [(label_of(x), x.value) for x in self.members if _generator(x.value) is not None]
        sources += [(x.__name__, x) for x in _shared_generators() if "random" in self.names]
        for label, source in sources:
            if before.generators.get(key := id(_generator(source))) != after.generators[key]:
                raise Unrepeatable(f"it draws from {label}; use Tensor.rand, or pass the values")
        self.by_value: set[str] = set()  # labels
        for each in (each for each in self.members if each.keys in given):
            self.by_value.add(label := label_of(each))
            data = (is_array(each.value) or _is_long(each.value)) and not _is_leaf(each.value)
            if _is_stream(each.value) or data and each.keys not in self.holders:
                what = "data" if data else "an iterator"
                raise Unrepeatable(f"it is given {what} in {label}; pass tensors instead")

    def tested_counters(self) -> set[str]:
        """Those that the program's code may branch on, as in `if steps % 4 == 0`."""
        functions = (x.value for x in self.members if type(x.value) is types.FunctionType)
        tested = {w for x in functions if is_users(x.__globals__) for w in _tested(x.__code__)}
        return {x for x in self.counters if tested & {*re.findall(r"[^\W\d]\w*", x)[-1:]}}

    def _named(self, survey: Survey, skipped: Container[Any]) -> Iterator[Member]:
        """The members that the code names or that lead to its tensors, each after its holder.
        A function among them adds its own names."""
        stack = [survey.members[()]]
        inside, unnamed = defaultdict(list), defaultdict[str, list[Member]](list)
        for member in survey.members.values():
            if member.holder and member.keys not in skipped:
                inside[id(member.holder.value)].append(member)
        while stack:
            yield (member := stack.pop())
            if type(member.value) is types.FunctionType:
                for name in sorted(_names(member.value.__code__)[1] - self.names):
                    self.names.add(name)
                    stack += unnamed.pop(name, ())
            for each in inside.pop(id(member.value), ()):
                # A list's length matters only where the list is named.
                name = (member if each.keys[-1] is LENGTH else each).keys[-1].name
                wanted = each.keys in self.holders or each.keys in self._settings
                (stack if wanted or not name or name in self.names else unnamed[name]).append(each)
