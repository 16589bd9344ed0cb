"""Files and folders that appear whole or not at all.

Work goes to a hidden `.NAME.RANDOM.partial` that its writer keeps locked. The system unlocks it
when the writer is killed, so the next writer of NAME can tell that it is a leftover.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def remove_leftovers(folder: Path, name: str) -> None:
    """Removes what killed writers of `name` left in `folder`."""
    pattern = re.compile(rf"\.{re.escape(name[:64])}\.[0-9a-f]{{12}}\.partial")
    for entry in filter(pattern.fullmatch, _entries(folder)):
        with contextlib.suppress(OSError):  # its writer is alive, or it is not ours to remove
            descriptor = os.open(folder / entry, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                _remove(folder / entry)
            finally:
                os.close(descriptor)


def _entries(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _create(path: Path, is_folder: bool, mode: int) -> int:
    if not is_folder:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o666)
    path.mkdir(mode | 0o700, parents=True)
    return os.open(path, os.O_RDONLY)


@contextlib.contextmanager
def partial(target: Path, folder: Path, is_folder: bool = False) -> Iterator[tuple[Path, int]]:
    """A new file or folder in `folder`, with the permissions of `target`, and its descriptor.

    It is removed at the end, unless it has been renamed.
    """
    old = target.stat() if target.exists() else None
    while True:
        path = folder / f".{target.name[:64]}.{os.urandom(6).hex()}.partial"
        try:
            descriptor = _create(path, is_folder, stat.S_IMODE(old.st_mode) if old else 0o777)
        except OSError as error:
            raise type(error)(error.errno, error.strerror, os.fspath(target)) from None
        with contextlib.suppress(OSError):  # where there are no locks, nothing is removed either
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if path.exists():  # until it was locked, it looked like a leftover
            break
        os.close(descriptor)
    try:
        if old:
            with contextlib.suppress(OSError):
                os.fchown(descriptor, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
            with contextlib.suppress(OSError):  # some file systems have no modes
                os.fchmod(descriptor, stat.S_IMODE(old.st_mode) | 0o700 * is_folder)
        yield path, descriptor
    finally:
        _remove(path)
        os.close(descriptor)


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str], disposable: bool = False) -> Iterator[IO[bytes]]:
    """A binary file that takes the place of `path` only once it is whole.

    The folder is first searched for leftovers, and the file is on the disk before it is renamed.
    Neither is done for one that is `disposable`, such as a cache's entry with a checksum.
    """
    target = Path(os.path.realpath(path))
    if not disposable:
        remove_leftovers(target.parent, target.name)
    with partial(target, target.parent) as (hidden, descriptor):
        with open(descriptor, "wb", closefd=False) as file:
            yield file
        if not disposable:
            os.fsync(descriptor)
        os.replace(hidden, target)
