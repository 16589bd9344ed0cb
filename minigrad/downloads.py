"""The work behind `fetch`. A file or a folder appears whole or not at all."""

from __future__ import annotations

import gzip
import hashlib
import http.client
import shutil
import tarfile
import tempfile
import urllib.request
from collections.abc import Mapping
from pathlib import Path

from minigrad.atomic import atomic_write


def file_name(url: str, headers: Mapping[str, str]) -> str:
    lines = [url, *(f"{key}: {value}" for key, value in sorted(headers.items()))]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def is_whole(path: Path, sha256: str | None) -> bool:
    if not sha256 or not path.is_file():
        return path.is_file()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == sha256.lower()


def download(
    url: str, target: Path, headers: Mapping[str, str], gunzip: bool, sha256: str | None
) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    request, digest = urllib.request.Request(url), hashlib.sha256()
    for key, value in headers.items():
        # A redirect may lead to another host, which must not see a password.
        private = key.lower() in ("authorization", "cookie")
        (request.add_unredirected_header if private else request.add_header)(key, value)
    try:
        with urllib.request.urlopen(request, timeout=30) as reply, atomic_write(target) as file:
            stream = gzip.GzipFile(fileobj=reply) if gunzip else reply
            while block := stream.read(1 << 20):
                digest.update(block)
                file.write(block)
            if getattr(reply, "length", None):
                raise EOFError(f"the last {reply.length} bytes never came")
            if sha256 and digest.hexdigest() != sha256.lower():
                raise OSError(f"its SHA-256 is {digest.hexdigest()}, not {sha256}")
    except (OSError, EOFError, http.client.HTTPException) as error:
        raise OSError(f"fetch: cannot get {url}: {error}") from error


def extracted(path: Path, again: bool) -> Path:
    """A folder beside the archive, with its files. None may lead outside it."""
    folder = path.with_name(f"{path.name}.extract")
    if folder.is_dir() and not again:
        return folder
    with tempfile.TemporaryDirectory(dir=path.parent) as room:
        (fresh := Path(room, "files")).mkdir()
        try:
            with tarfile.open(path) as archive:
                archive.extractall(fresh, filter="data")
        except (tarfile.TarError, EOFError) as error:
            raise OSError(f"fetch: cannot extract {path}: {error}") from error
        shutil.rmtree(folder, ignore_errors=True)
        fresh.rename(folder)
    return folder
