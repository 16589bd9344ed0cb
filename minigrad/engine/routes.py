"""The attributes, items, closures and globals through which a jitted function finds its tensors.

A replay runs no Python, so it must check that those names still lead where they did.
"""

from __future__ import annotations

import dis
import functools
import re
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from operator import call, getitem, is_
from typing import Any, NamedTuple

from minigrad.engine.cell import Cell, Handle

_MOST_LOOKS = 100_000  # so that a data set within reach costs a capture little time
# A longer list or dict is data. Only its last entry is looked at, to see if a call adds a tensor.
_LONGEST = 1000
_SHORT = 16  # a longer list than this is data too, if it starts with a number or a word
_OPAQUE = (int, float, str, bytes, type(None), type, types.ModuleType)
# Objects of which only these attributes are followed.
ATTRIBUTES: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
}

Getter = Callable[[Any, Any], Any]


def _enclosed(function: Any, place: int) -> Any:
    return function.__closure__[place].cell_contents


def _global(function: Any, name: str) -> Any:
    return function.__globals__[name]


@functools.lru_cache(4096)
def _global_names(code: types.CodeType) -> list[str]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return list(dict.fromkeys(names + [name for each in inner for name in _global_names(each)]))


def ways_on(item: Any) -> list[tuple[Getter, Any]]:
    """None of these runs the user's code, as `isinstance` or a property could."""
    kind = type(item)
    if kind is types.FunctionType:
        if re.match(r"minigrad\.(?!extra\.)", str(item.__module__)):
            return []
        ways: list[Any] = [(_enclosed, place) for place in range(len(item.__closure__ or ()))]
        return ways + [(_global, name) for name in _global_names(item.__code__)]
    if names := next(filter(None, map(ATTRIBUTES.get, kind.__mro__)), None):
        return [(getattr, name) for name in names]
    ways = [(object.__getattribute__, "__dict__")] if kind.__dictoffset__ else []
    if issubclass(kind, dict):
        keys = list(dict.keys(item))
        keys = keys[-1:] if len(keys) > _LONGEST else keys
        return ways + [(dict.get, key) for key in keys if isinstance(key, str | int | tuple)]
    if base := next((each for each in (list, tuple, deque) if issubclass(kind, each)), None):
        count, get = base.__len__(item), getitem if kind is base else base.__getitem__  # type: ignore
        data = count > _LONGEST or count > _SHORT and type(get(item, 0)) in (int, float, str)
        return ways + [(get, place) for place in range(count - 1 if data else 0, count)]
    slotted = (vars(each) for each in kind.__mro__ if "__slots__" in vars(each))
    members = (member for each in slotted for member in each.items())
    slots = [name for name, member in members if type(member) is types.MemberDescriptorType]
    return ways + [(object.__getattribute__, name) for name in slots]


class _Link(NamedTuple):
    parent: int  # the link that leads to the object that this one leaves
    get: Getter
    key: Any
    first: int  # the first link that leads to the same object
    path: int  # a hash of the keys from the root


class Survey:
    """The links from `root`, nearest first, and the tensors that they reach. It holds no object."""

    def __init__(self, root: Any) -> None:
        self.links = [_Link(0, getitem, None, 0, 0)]
        self.tensors: dict[int, weakref.ref[Handle]] = {}
        objects, firsts, looks = [root], {id(root): 0}, 0
        for parent, item in enumerate(objects):
            if issubclass(type(item), Handle):
                self.tensors[parent] = weakref.ref(item)
            elif self.links[parent].first == parent and looks < _MOST_LOOKS:
                for get, key in ways_on(item):
                    looks += 1
                    try:
                        child = get(item, key)
                    except Exception:  # it is absent, or a proxy's `__dict__` has nothing behind it
                        continue
                    if not issubclass(type(child), _OPAQUE):
                        first = firsts.setdefault(id(child), len(objects))
                        path = hash((self.links[parent].path, key))
                        self.links.append(_Link(parent, get, key, first, path))
                        objects.append(child)

    def leads_back(self, place: int) -> bool:
        """Whether a link returns to an object on its own way, as from an item to its owner."""
        link = self.links[place]
        while place > link.first:
            place = self.links[place].parent
        return place == link.first

    def where(self, wanted: Callable[[Handle], bool]) -> dict[int, Handle]:
        """The live tensors that are wanted, by link."""
        found = ((place, reference()) for place, reference in self.tensors.items())
        return {place: each for place, each in found if each is not None and wanted(each)}

    def paths(self, places: Any) -> set[int]:
        return {self.links[place].path for place in places}


class Routes:
    """The part of a survey that leads to some of its tensors."""

    def __init__(self, survey: Survey, tensors: dict[int, Handle]) -> None:
        links, others = survey.links, defaultdict(list)
        for place, link in enumerate(links):
            if link.first != place and place not in survey.tensors and not survey.leads_back(place):
                others[link.first].append(place)
        needed, stack = {0}, list(tensors)
        while stack:
            if (place := stack.pop()) not in needed:
                needed.add(place)
                stack += [links[place].parent, *others[place]]
        number = {place: i for i, place in enumerate(sorted(needed))}
        steps = [links[place] for place in number if place]
        self.parents = [number[step.parent] for step in steps]
        self.getters, self.keys = [step.get for step in steps], [step.key for step in steps]
        self.joins = [(number[p], number[other]) for p in number for other in others[p]]
        self.ends = [number[place] for place in tensors]
        self.tensors = [weakref.ref(tensor) for tensor in tensors.values()]

    def follow(self, root: Any) -> list[Any] | None:
        """What each step leads to now, unless one is missing or two that met no longer do."""
        found = [root]
        try:
            # Every replay does this, so the loop is left to `map`, which sees `found` grow.
            found.extend(map(call, self.getters, map(found.__getitem__, self.parents), self.keys))
        except Exception:
            return None
        return None if any(found[one] is not found[other] for one, other in self.joins) else found

    def reach(self, root: Any) -> list[Any] | None:
        """What `follow` finds, if the routes end at the tensors that they did."""
        if (found := self.follow(root)) is None:
            return None
        same = all(map(is_, map(found.__getitem__, self.ends), map(call, self.tensors)))
        return found if same else None


class Leftovers(Routes):
    """Tensors that a call made and left under a name. Its replays put them there again."""

    def __init__(self, survey: Survey, tensors: dict[int, Handle], inputs: Sequence[Cell]) -> None:
        super().__init__(survey, tensors)
        arguments = {cell: place for place, cell in enumerate(inputs)}
        self.left = [(t, t._generation, arguments.get(t._cell)) for t in tensors.values()]

    def hold(self, root: Any) -> bool:
        if (found := self.follow(root)) is None:
            return False
        for end, (tensor, generation, argument) in zip(self.ends, self.left, strict=True):
            writable = isinstance(found[self.parents[end - 1]], list | dict)
            in_place = found[end] is tensor and argument is None
            if not (in_place or writable and isinstance(found[end], Handle)):
                return False
            if tensor._generation != generation:
                return False
        return True

    def restore(self, root: Any, inputs: Sequence[Cell]) -> None:
        found: Any = self.follow(root)
        for end, (tensor, _, argument) in zip(self.ends, self.left, strict=True):
            if argument is not None:
                tensor = tensor._over(inputs[argument], tensor._view)
            if found[end] is not tensor:
                found[self.parents[end - 1]][self.keys[end - 1]] = tensor
