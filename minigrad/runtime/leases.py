"""Takes memory back from objects that have died, without losing a Ctrl-C.

Python discards an exception that is raised in a finalizer, KeyboardInterrupt included. So when a
buffer dies no Python code runs: its lease is queued, and ended before the next allocation.
"""

from __future__ import annotations

import _thread
import functools
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from minigrad.helpers import GlobalCounters
from minigrad.runtime.backend import Backend


class _Interrupt:
    """Presses Ctrl-C when it is dropped. As a finalizer's result, that is after the finalizer."""

    __del__ = staticmethod(_thread.interrupt_main)


def finalizer(function: Callable[[Any], None]) -> Callable[[Any], Any]:
    """For a finalizer that may take long: a Ctrl-C that lands in it is raised again outside."""

    @functools.wraps(function)
    def guarded(dead: Any) -> _Interrupt | None:
        try:
            function(dead)
        except KeyboardInterrupt:
            return _Interrupt()
        return None

    return guarded


class _Lease(weakref.ref[Any]):
    __slots__ = ("backend", "address", "nbytes", "alarm")
    backend: Backend
    address: int
    nbytes: int
    alarm: Any


_leases: dict[int, _Lease] = {}
_expired: deque[_Lease] = deque()


def lease(owner: object, backend: Backend, address: int, nbytes: int) -> None:
    """The memory goes back to `backend` once `owner` has died."""
    # Callbacks run newest first, so the lease is in the queue before the alarm goes off.
    alarm = weakref.ref(owner, _end_now) if nbytes > backend.eager_release_bytes else None
    held = _Lease(owner, _expired.append)
    held.backend, held.address, held.nbytes, held.alarm = backend, address, nbytes, alarm
    _leases[id(held)] = held
    GlobalCounters.leased_bytes += nbytes


def end_expired() -> None:
    while _expired:
        try:
            held = _expired.popleft()
        except IndexError:  # another thread was quicker
            return
        del _leases[id(held)]
        GlobalCounters.leased_bytes -= held.nbytes
        held.backend.release(held.address, held.nbytes)


_end_now = finalizer(lambda _: end_expired())
GlobalCounters.settle = end_expired
