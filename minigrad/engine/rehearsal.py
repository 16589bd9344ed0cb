"""Compiles together the kernels that a piece of work would otherwise compile one after another."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from minigrad.engine.cell import active, lock
from minigrad.engine.realize import settle_pending
from minigrad.helpers import Context


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """Inside, work is scheduled and not run, so it may touch only tensors that were made for this.

    Small results read as zeros. The kernels are compiled in the background, in parallel.
    """
    with lock, Context(JIT=0):
        settle_pending()
        active.rehearsing = True
        try:
            yield
        finally:
            active.rehearsing = False
