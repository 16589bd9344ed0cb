"""Which pages of the cache each sequence holds, and which prefixes idle pages still have."""

from __future__ import annotations

import hashlib
from array import array

import numpy as np

from minigrad.helpers import ceil_div

from .batch import Geometry


def _digest(before: bytes, tokens: array[int]) -> bytes:
    """Names a prefix. Requests choose the tokens, so it must resist collisions."""
    return hashlib.blake2b(before + tokens.tobytes(), digest_size=20).digest()


class Pool:
    """The pages of the layers that have one window."""

    def __init__(self, count: int, window: int | None, page: int) -> None:
        self.window, self.page = window, page
        # Page 0 stays zeros, and stands in for those that a window has left behind.
        self.free = list(reversed(range(bool(window), count)))
        self.size, self.users = len(self.free), [0] * count
        self.idle: dict[int, None] = {}  # they hold a prefix; the least recently used first
        self.by_digest: dict[bytes, int] = {}
        self.digests: dict[int, list[bytes]] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def first_seen(self, position: int) -> int:
        """The first of a sequence's pages that a query at `position` sees."""
        return max(position + 1 - self.window, 0) // self.page if self.window else 0

    def take(self) -> int:
        if not self.free:
            self.forget(next(iter(self.idle)))
        return self.hold(self.free.pop())

    def hold(self, page: int) -> int:
        self.users[page] += 1
        self.idle.pop(page, None)
        return page

    def drop(self, page: int) -> None:
        self.users[page] -= 1
        if not self.users[page] and page in self.digests:
            self.idle[page] = None
        elif not self.users[page]:
            self.free.append(page)

    def remember(self, page: int, digest: bytes) -> None:
        if digest not in self.by_digest:
            self.by_digest[digest] = page
            self.digests.setdefault(page, []).append(digest)

    def forget(self, page: int) -> None:
        for digest in self.digests.pop(page, ()):
            del self.by_digest[digest]
        if page in self.idle:
            del self.idle[page]
            self.free.append(page)


class Pages:
    """The page tables of all seats. With `reuse`, a prefix that is still cached is shared."""

    def __init__(self, geometry: Geometry, reuse: bool) -> None:
        self.page, self.chunk, self.reuse = geometry.page, geometry.chunk, reuse
        sizes = zip(geometry.pages, geometry.windows, strict=True)
        self.pools = [Pool(count, window, self.page) for count, window in sizes]
        shape = len(self.pools), geometry.seats, geometry.capacity // self.page
        self.tables = np.zeros(shape, np.int32)
        # A seat holds the pages from its first in each pool to its end.
        self._first = [[0] * geometry.seats for _ in self.pools]
        self._end = [0] * geometry.seats
        self._digests = [[b""] for _ in range(geometry.seats)]  # of what precedes each page

    @property
    def usage(self) -> float:
        """The share of the fullest pool that sequences hold."""
        return max(1 - pool.available / pool.size for pool in self.pools)

    def _cached(self, tokens: array[int]) -> list[bytes]:
        """The digests of the longest run of whole pages after which reading can go on."""
        digests, best, missing = [b""], 0, [-1] * len(self.pools)
        for number in range((len(tokens) - 1) // self.page):
            end = (number + 1) * self.page
            digests.append(_digest(digests[-1], tokens[end - self.page : end]))
            for group, pool in enumerate(self.pools):
                missing[group] = missing[group] if digests[-1] in pool.by_digest else number
            pairs = zip(self.pools, missing, strict=True)
            best = number + 1 if all(n < pool.first_seen(end) for pool, n in pairs) else best
        return digests[: best + 1]

    def open(self, seat: int, tokens: array[int], reuse: bool, spare: int) -> int | None:
        """Gives a seat the cached prefix of `tokens`, and returns its length.

        It is None, and nothing is held, unless there is room for the rest and `spare` more pages.
        """
        digests = self._cached(tokens) if self.reuse and reuse else [b""]
        whole = self._end[seat] = len(digests) - 1
        self._digests[seat], fits = digests, True
        for pool, table, first in zip(self.pools, self.tables, self._first, strict=True):
            first[seat] = pool.first_seen(whole * self.page)
            for number in range(first[seat], whole):
                table[seat, number] = pool.hold(pool.by_digest[digests[number + 1]])
            wanted = ceil_div(len(tokens), self.page) - whole
            if pool.window:
                held = whole - first[seat]
                wanted = min(wanted, ceil_div(pool.window + self.chunk, self.page) + 1 - held)
            fits = fits and wanted + spare <= pool.available
        if not fits:
            self.close(seat, tokens[:0])
            return None
        return whole * self.page + (self._take_over(seat, tokens) if self.reuse and reuse else 0)

    def _take_over(self, seat: int, tokens: array[int]) -> int:
        """Goes on in the page where an earlier sequence ended, as a chat's next turn does."""
        number = self._end[seat]
        rest = tokens[number * self.page : -1][: self.page - 1]
        for count in range(len(rest), 0, -1):
            digest = _digest(self._digests[seat][-1], rest[:count])
            if all(pool.by_digest.get(digest) in pool.idle for pool in self.pools):
                for pool, table in zip(self.pools, self.tables, strict=True):
                    table[seat, number] = page = pool.hold(pool.by_digest[digest])
                    pool.forget(page)
                self._end[seat] += 1
                return count
        return 0

    def grow(self, seat: int, start: int, end: int) -> bool:
        """Makes room for the positions from `start` to `end`, if there is any."""
        for group, pool in enumerate(self.pools):
            first = self._first[group]
            while pool.window and first[seat] < pool.first_seen(start):
                pool.drop(int(self.tables[group, seat, first[seat]]))
                self.tables[group, seat, first[seat]] = 0
                first[seat] += 1
        if end <= self._end[seat] * self.page:
            return True
        new = range(self._end[seat], ceil_div(end, self.page))
        if any(pool.available < len(new) for pool in self.pools):
            return False
        for pool, table in zip(self.pools, self.tables, strict=True):
            table[seat, new.start : new.stop] = [pool.take() for _ in new]
        self._end[seat] = new.stop
        return True

    def _remember(self, seat: int, number: int, digest: bytes) -> None:
        for pool, table, first in zip(self.pools, self.tables, self._first, strict=True):
            if number >= first[seat]:
                pool.remember(int(table[seat, number]), digest)

    def publish(self, seat: int, tokens: array[int], read: int) -> None:
        """Lets others share the whole pages among the first `read` positions."""
        digests = self._digests[seat]
        while self.reuse and (end := len(digests) * self.page) <= min(read, len(tokens)):
            digests.append(_digest(digests[-1], tokens[end - self.page : end]))
            self._remember(seat, len(digests) - 2, digests[-1])

    def close(self, seat: int, tokens: array[int], spoiled: bool = False) -> None:
        """Gives back a seat's pages, which have the keys of `tokens` unless they are `spoiled`."""
        if self.reuse and tokens and not spoiled:
            self.publish(seat, tokens, len(tokens))
            number = (len(tokens) - 1) // self.page
            rest = tokens[number * self.page :][: self.page - 1]
            for count in range(1, len(rest) + 1):
                self._remember(seat, number, _digest(self._digests[seat][number], rest[:count]))
        for pool, table, first in zip(self.pools, self.tables, self._first, strict=True):
            # The last first, so that a prefix outlives what follows it.
            for page in reversed(table[seat, first[seat] : self._end[seat]].tolist()):
                if spoiled:
                    pool.forget(page)
                pool.drop(page)
            table[seat], first[seat] = 0, 0
        self._end[seat], self._digests[seat] = 0, [b""]
