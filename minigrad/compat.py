"""Utilities that tinygrad's programs import and minigrad does not use. `helpers` gives them out."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

__all__ = ["OSX", "WIN", "Profiling", "get_child", "partition"]
__all__ += ["profile_marker", "temp", "unwrap"]

T = TypeVar("T")

OSX, WIN = sys.platform == "darwin", False


def function(
    fxn: Any = None,
    *,
    precompile: bool = False,
    precompile_backward: bool = False,
    allow_implicit: bool = False,
    grad_fxn: None = None,
) -> Any:
    """A decorator that leaves its function as it is: equal work already shares its kernels."""
    if grad_fxn is not None:
        raise NotImplementedError("function: grad_fxn takes tinygrad's UOps; see CustomKernel")
    if fxn is not None and not callable(fxn):
        raise TypeError(f"function: expected a function, got {fxn!r}")
    return function if fxn is None else fxn


def get_child(obj: Any, key: str) -> Any:
    """What a path such as `layers.0.weight` leads to."""
    for name in key.split("."):
        if isinstance(obj, Mapping) and (name in obj or not name.isdecimal()):
            obj = obj[name]
        else:
            obj = obj[int(name)] if name.isdecimal() else getattr(obj, name)
    return obj


def partition(items: Iterable[T], fxn: Callable[[T], bool]) -> tuple[list[T], list[T]]:
    """The items that pass a test, and those that fail it."""
    tested = [(item, fxn(item)) for item in items]
    return [x for x, passed in tested if passed], [x for x, passed in tested if not passed]


def unwrap(value: T | None) -> T:
    if value is None:
        raise AssertionError("unwrap: the value is None")
    return value


def temp(name: str) -> str:
    """A path in the system's temporary folder."""
    import tempfile

    return os.path.join(tempfile.gettempdir(), name)


def profile_marker(name: str, color: str = "") -> None:
    """Does nothing: it marks a moment for tinygrad's viewer."""


@contextlib.contextmanager
def Profiling(
    enabled: bool = True, sort: str = "cumtime", frac: float = 0.2, fn: Any = None, ts: float = 1
) -> Iterator[None]:
    """Prints the costliest `frac` of a block's Python functions, and saves them all in the file
    `fn`. Times are divided by `ts`. For kernels, see `Profile`."""
    import cProfile
    import pstats
    import time

    if not enabled:
        yield
        return
    with cProfile.Profile(lambda: time.perf_counter() / ts) as profile:
        yield
    if fn:
        profile.dump_stats(fn)
    pstats.Stats(profile).strip_dirs().sort_stats(sort).print_stats(float(frac))
