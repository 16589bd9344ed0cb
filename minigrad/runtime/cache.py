"""Bytes kept on disk between runs."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from minigrad.helpers import atomic_write, cache_folder

_HEADER = b"minigrad cache 1\n"
_MOST_BYTES = 1 << 30  # in each section


class DiskCache:
    """One file for each key, in a subfolder of the cache.

    The key must say everything that the value depends on. A cache is only ever a shortcut: an
    entry that is damaged or unreadable is a miss, and one that cannot be written is dropped.
    """

    def __init__(self, section: str, most_bytes: int = _MOST_BYTES) -> None:
        self.section, self.most_bytes = section, most_bytes

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        value = entry[len(_HEADER) + hashlib.sha256().digest_size :]
        if not entry.startswith(_seal(path, value)):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # so that it is among the last to be pruned
        return value

    def put(self, key: str, value: bytes) -> None:
        path = self._path(key)
        with contextlib.suppress(OSError):
            # Entries are run as code, so they are private to the user.
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_write(path, disposable=True) as file:  # pruning takes the leftovers
                file.write(_seal(path, value) + value)
            # Names are random, so whoever writes, this is about once in an eighth of the limit.
            if int(path.name[:8], 16) / 16**8 < 8 * len(value) / self.most_bytes:
                self._prune(path.parent)

    def _prune(self, folder: Path) -> None:
        """Keeps the entries used most recently, up to the limit."""
        entries = []
        for path in folder.iterdir():
            with contextlib.suppress(OSError):  # another process may be pruning too
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        kept = 0
        for _, size, path in sorted(entries, reverse=True):
            if (kept := kept + size) > self.most_bytes:
                path.unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        digest = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
        return cache_folder() / self.section / digest


def _seal(path: Path, value: bytes) -> bytes:
    """The checksum covers the name too, so an entry under another key's name is a miss."""
    return _HEADER + hashlib.sha256(path.name.encode() + value).digest()
