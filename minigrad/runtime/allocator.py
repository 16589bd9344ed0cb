"""A caching allocator, since asking a driver or the system for memory is slow."""

from __future__ import annotations

import gc
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

from minigrad.codegen.program import ALIGNMENT
from minigrad.helpers import getenv, round_up
from minigrad.runtime.leases import end_expired

LARGEST_SMALL = 1 << 20  # blocks up to this size share slabs
SLAB_BYTES = 8 << 20

# Held across a fork, so that a child never sees a half-made change.
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def size_class(nbytes: int) -> int:
    """The size of the block that holds `nbytes`: at most 1/8 more if small, 1/64 if large."""
    step = (1 << nbytes.bit_length()) >> (4 if nbytes <= LARGEST_SMALL else 7)
    return round_up(nbytes or 1, max(step, ALIGNMENT))


def format_bytes(nbytes: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >> shift:
            return f"{nbytes / (1 << shift):,.2f} {unit}"
    return f"{nbytes} bytes"


@dataclass(eq=False, slots=True)
class _Segment:
    """One piece of the device's memory: a large block, or a slab of small ones."""

    address: int
    nbytes: int
    carved: int = 0
    live_blocks: int = 0


class Allocator:
    """Keeps released blocks for the next request of their size class.

    A device runs its work in order, so a block can be handed out again at once. `reserve` gets a
    segment from the device or raises MemoryError; `free` returns one when the device is done with
    it. Segments that hold no live block are returned, oldest first, once they exceed `idle_limit`.
    With `MEMORY_POOL=0` each buffer is a segment of its exact size, for memory checkers.
    """

    def __init__(
        self,
        device: str,
        reserve: Callable[[int], int],
        free: Callable[[int], None],
        memory_info: Callable[[], tuple[int, int]],
        idle_limit: int,
    ) -> None:
        self.device, self._reserve, self._free = device, reserve, free
        self._memory_info = memory_info
        self.pooled = bool(getenv("MEMORY_POOL", 1))
        self.idle_limit = idle_limit if self.pooled else 0
        self.reserved_bytes = self.idle_bytes = 0
        self._live: dict[int, tuple[int, _Segment]] = {}  # by address: the size and the home
        self._cached: defaultdict[int, dict[int, _Segment]] = defaultdict(dict)  # by size, address
        self._idle: dict[_Segment, None] = {}  # oldest first
        self._slab: _Segment | None = None
        # A finalizer can interrupt any line of this class, so `release` only adds to this queue.
        self._released: deque[int] = deque()

    def allocate(self, nbytes: int) -> int:
        try:
            return self._take(nbytes)
        except MemoryError:
            gc.collect()
            self.trim()
        try:
            return self._take(nbytes)
        except MemoryError:
            free, total = map(format_bytes, self._memory_info())
            raise MemoryError(
                f"{self.device} is out of memory: cannot allocate {format_bytes(nbytes)}; minigrad "
                f"holds {format_bytes(self.reserved_bytes)}, and {free} of {total} is free"
            ) from None

    def release(self, address: int) -> None:
        self._released.append(address)

    def trim(self) -> None:
        """Returns every idle segment to the device."""
        end_expired()
        with _lock:
            self._shrink(0)

    def enforce_limit(self) -> None:
        """Applies `idle_limit` now, not at the next miss. Never waits, so finalizers may call."""
        if _lock.acquire(blocking=False):
            try:
                self._shrink(self.idle_limit)
            finally:
                _lock.release()

    def _take(self, nbytes: int) -> int:
        size = size_class(nbytes) if self.pooled else nbytes or 1
        end_expired()
        with _lock:
            self._collect_released()
            if self.pooled and (blocks := self._cached.get(size)):
                address, segment = blocks.popitem()
            else:
                self._shrink(self.idle_limit)
                segment = self._segment_with_room(size)
                address = segment.address + segment.carved
                segment.carved += size
            if segment in self._idle:
                del self._idle[segment]
                self.idle_bytes -= segment.nbytes
            segment.live_blocks += 1
            self._live[address] = size, segment
            return address

    def _segment_with_room(self, size: int) -> _Segment:
        if size > LARGEST_SMALL or not self.pooled:
            return self._new_segment(size)
        if self._slab is None or self._slab.carved + size > SLAB_BYTES:
            self._slab = self._new_segment(SLAB_BYTES)
        return self._slab

    def _new_segment(self, nbytes: int) -> _Segment:
        if nbytes >> 62:  # beyond what a size_t argument can say
            raise MemoryError
        segment = _Segment(self._reserve(nbytes), nbytes)
        self.reserved_bytes += nbytes
        return segment

    def _collect_released(self) -> None:
        while self._released:
            address = self._released.popleft()
            size, segment = self._live.pop(address)
            self._cached[size][address] = segment
            segment.live_blocks -= 1
            if not segment.live_blocks:
                self._idle[segment] = None
                self.idle_bytes += segment.nbytes

    def _shrink(self, limit: int) -> None:
        self._collect_released()
        doomed = set()
        while self.idle_bytes > limit:
            segment = next(iter(self._idle))
            del self._idle[segment]
            self.idle_bytes -= segment.nbytes
            self.reserved_bytes -= segment.nbytes
            doomed.add(segment)
        if not doomed:
            return
        if self._slab in doomed:
            self._slab = None
        cached, self._cached = self._cached, defaultdict(dict)
        for size, blocks in cached.items():
            if kept := {address: home for address, home in blocks.items() if home not in doomed}:
                self._cached[size] = kept
        for segment in doomed:
            self._free(segment.address)
