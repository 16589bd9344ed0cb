"""Bytes kept on disk between runs."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path

from minigrad.helpers import atomic_write, cache_folder

_HEADER = b"minigrad cache 1\n"


class DiskCache:
    """One file for each key, in a subfolder of the cache.

    The key must say everything that the value depends on. A cache is only ever a shortcut: an
    entry that is damaged or unreadable is a miss, and one that cannot be written is dropped.
    """

    def __init__(self, section: str) -> None:
        self.section = section

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        value = entry[len(_HEADER) + hashlib.sha256().digest_size :]
        return value if entry.startswith(_seal(path, value)) else None

    def put(self, key: str, value: bytes) -> None:
        path = self._path(key)
        with contextlib.suppress(OSError):
            # Entries are run as code, so they are private to the user.
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_write(path) as file:
                file.write(_seal(path, value) + value)

    def _path(self, key: str) -> Path:
        digest = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
        return cache_folder() / self.section / digest


def _seal(path: Path, value: bytes) -> bytes:
    """The checksum covers the name too, so an entry under another key's name is a miss."""
    return _HEADER + hashlib.sha256(path.name.encode() + value).digest()
