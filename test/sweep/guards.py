"""Guard bytes on both sides of each buffer, and NaN in those that are fresh."""

import numpy as np

GUARD, _POISON_BYTES, _LOGGED = 4096, 32 << 20, 512


class Guards:
    """Takes over a backend's allocations. The device itself keeps the guards of those released,
    so that nothing waits for it until `check`."""

    def __init__(self, backend):
        self.backend, self.inner = backend, (backend.allocate, backend.release)
        self.poison, self.log = map(backend.allocate, (_POISON_BYTES, 2 * GUARD * _LOGGED))
        backend.write(self.poison, np.full(_POISON_BYTES, 0xFF, np.uint8))
        self.live, self.released, self.logged, self.broken = {}, [], [], []
        backend.allocate, backend.release = self.allocate, self.release

    def allocate(self, nbytes):
        self._collect()
        total = nbytes + 2 * GUARD
        start = self.inner[0](total)
        for at in range(0, total, _POISON_BYTES):
            self.backend.copy(start + at, self.poison, min(_POISON_BYTES, total - at))
        self.live[start + GUARD] = nbytes
        return start + GUARD

    def release(self, address, nbytes):
        if address in self.live:  # finalizers call this, so the work is left for later
            self.released.append(address)
        else:
            self.inner[1](address, nbytes)

    def _collect(self):
        while self.released:
            address = self.released.pop()
            self._keep(address)
            self.inner[1](address - GUARD, self.live.pop(address) + 2 * GUARD)

    def _keep(self, address):
        if len(self.logged) == _LOGGED:
            self._read()
        place, nbytes = self.log + 2 * GUARD * len(self.logged), self.live[address]
        self.backend.copy(place, address - GUARD, GUARD)
        self.backend.copy(place + GUARD, address + nbytes, GUARD)
        self.logged.append(nbytes)

    def _read(self):
        found = np.empty((len(self.logged), 2, GUARD), np.uint8)
        self.backend.read(self.log, found)
        for place, side in np.argwhere((found != 0xFF).any(2)):
            where = "after" if side else "before"
            self.broken.append(f"a write {where} a buffer of {self.logged[place]} bytes")
        self.logged = []

    def check(self):
        self._collect()
        for address in list(self.live):
            self._keep(address)
        self._read()
        broken, self.broken = self.broken, []
        assert not broken, broken[0]
