"""Sees a layer that is added to a captured function's state, which breaks none of its routes."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Container
from operator import call
from typing import Any

from minigrad.engine.cell import Handle
from minigrad.engine.routes import Getter, ways_on

_CONTAINERS = (dict, list, tuple, deque)
_DEEPEST = 4  # an addition that nests further is taken for a layer

Measure = Callable[[Any], Any]


def _is_vacant(get: Getter, key: Any, item: Any) -> bool:
    child = get(item, key)
    return child is None or type(child) in _CONTAINERS and not child


def _measures(item: Any) -> list[Measure]:
    """What a new layer changes: a length, a class, or a place that is None or empty."""
    measures: list[Any] = [each.__len__ for each in _CONTAINERS if issubclass(type(item), each)]
    if type(item) not in _CONTAINERS:
        measures.append(type)
    for get, key in ways_on(item):
        with contextlib.suppress(Exception):  # as in a survey
            if _is_vacant(get, key, item):
                measures.append(functools.partial(_is_vacant, get, key))
    return measures


def _is_record(item: Any, known: Container[int], depth: int = 0) -> bool:
    """Whether it is like an entry in a log: no layer, and no holder of a new layer or tensor."""
    if depth and id(item) in known:
        return True
    if callable(item) or issubclass(type(item), Handle) or depth > _DEEPEST:
        return False
    return all(_is_record(get(item, key), known, depth + 1) for get, key in ways_on(item))


def _additions(measure: Measure, item: Any, old: Any, new: Any) -> list[Any] | None:
    """What has come to `item`, or None if it has changed in another way."""
    if isinstance(measure, functools.partial):
        get, key = measure.args
        child = get(item, key)
        if type(child) not in _CONTAINERS:
            return [child]
        item, old = child, 0
    elif measure is type or new < old:
        return None
    return list(dict.values(item) if isinstance(item, dict) else item)[old:]


class Layout:
    """That of the objects along some routes, as `Routes.follow` finds them."""

    def __init__(self, found: list[Any]) -> None:
        places = {id(each): place for place, each in enumerate(found)}.values()
        holders = [place for place in places if not issubclass(type(found[place]), Handle)]
        pairs = [(place, measure) for place in holders for measure in _measures(found[place])]
        self.places, self.measures = [place for place, _ in pairs], [each for _, each in pairs]
        self.values = self._measure(found)

    def _measure(self, found: list[Any]) -> list[Any]:
        return list(map(call, self.measures, map(found.__getitem__, self.places)))

    def holds(self, found: list[Any]) -> bool:
        """Whether nothing but records has been added."""
        try:
            if (values := self._measure(found)) == self.values:
                return True
            known = set(map(id, found))
            for place, measure, old, new in zip(
                self.places, self.measures, self.values, values, strict=True
            ):
                added = [] if old == new else _additions(measure, found[place], old, new)
                if added is None or not all(_is_record(each, known) for each in added):
                    return False
        except Exception:  # something that was there has gone
            return False
        self.values = values
        return True
