"""A fork waits for other threads' work, since the child has no thread that could finish it."""

from __future__ import annotations

import os
import threading
from typing import Any

from minigrad.engine.cell import lock
from minigrad.runtime.devices import Device

# The other thread may in turn be waiting for a lock that another library holds across the fork.
_PATIENCE_SECONDS = 5


def _hold_across_forks(held: Any) -> None:
    fork = threading.local()

    def before() -> None:
        fork.has_lock = False
        fork.has_lock = held.acquire(timeout=_PATIENCE_SECONDS)

    os.register_at_fork(
        before=before,
        after_in_parent=lambda: fork.has_lock and held.release(),
        after_in_child=lambda: held.release() if fork.has_lock else held._at_fork_reinit(),
    )


# The last to be registered is taken first, which is also the order of a thread that realizes.
_hold_across_forks(Device._lock)
_hold_across_forks(lock)
