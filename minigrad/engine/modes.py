"""`Tensor.training` and `Tensor.no_grad`: a default for the process, and each thread's blocks."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

_NAMES = ("training", "no_grad")


class _Modes(threading.local):
    """The class holds the defaults. A block puts its thread's values in the instance."""

    training = False
    no_grad = False
    isolated = False  # whether what this thread sets is hidden from the others


modes = _Modes()


def set_mode(name: str, value: bool) -> None:
    if name in vars(modes):
        setattr(modes, name, value)
    if not modes.isolated:
        setattr(_Modes, name, value)


class ModeBlock(contextlib.ContextDecorator):
    """Sets modes for a block or a function, which several threads may be inside at once.

    A `shared` block in the main thread also sets the defaults. Any other block isolates its
    thread: it keeps the modes that it started with, whatever the other threads do.
    """

    def __init__(self, shared: bool = False, **values: bool) -> None:
        self.shared, self.values = shared, values
        # By thread, for each entry: what its values were, and what the defaults were.
        self._earlier: dict[int, list[tuple[dict[str, Any], dict[str, bool]]]] = {}

    def __enter__(self) -> None:
        own, values, defaults = vars(modes), self.values, {}
        if modes.isolated:
            pass
        elif self.shared and threading.current_thread() is threading.main_thread():
            defaults = {name: getattr(_Modes, name) for name in values}
        else:
            start = {name: getattr(modes, name) for name in _NAMES}
            if values.get("training"):  # the main thread may be evaluating just now
                start["no_grad"] = False
            values = {**start, **values, "isolated": True}
        earlier = {name: own.get(name) for name in values}
        self._earlier.setdefault(threading.get_ident(), []).append((earlier, defaults))
        own.update(values)
        for name in defaults:
            setattr(_Modes, name, values[name])

    def __exit__(self, *exception: object) -> None:
        own, entries = vars(modes), self._earlier.get(threading.get_ident())
        if not entries:  # a generator that another thread began
            return
        earlier, defaults = entries.pop()
        if not entries:
            del self._earlier[threading.get_ident()]
        for name, value in earlier.items():
            if value is None:
                own.pop(name, None)
            else:
                own[name] = value
        for name, value in defaults.items():
            setattr(_Modes, name, value)


def mode_property(name: str) -> Any:
    return property(
        lambda _: getattr(modes, name),
        lambda _, value: set_mode(name, value),
        lambda _: set_mode(name, False),  # how `mock.patch.object` undoes its change
    )


class HasModes(type):
    """The metaclass that makes the modes readable and assignable as attributes of `Tensor`."""

    training: bool = mode_property("training")
    no_grad: bool = mode_property("no_grad")
