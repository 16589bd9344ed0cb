"""Finds a model's files, on the disk or on the Hugging Face Hub."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..text_files import read_json

Source = str | os.PathLike[str]
Check = Callable[[dict[str, Any]], object]

# Configuration and tokenizers: small, so all of them are fetched.
_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
# Only the first kind that a repository has is fetched, since the others repeat it.
_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:/(.+))?")


def resolve(source: Source, *, weights: bool = True, check: Check | None = None) -> Path:
    """The local folder or file that `source` names, downloading it if need be.

    `source` is a path, a Hub name (`owner/model`), or a file or folder inside one
    (`owner/model/file.gguf`). Without `weights`, only configuration and tokenizers are fetched.
    `check` sees config.json before any weights are fetched, and may raise to spare the download.
    """
    text = os.fspath(source)
    path = Path(text).expanduser()
    if text and path.exists():
        return path
    match = _NAME.fullmatch(text) if isinstance(source, str) else None
    if not match or ".." in path.parts or match[1].endswith(_WEIGHT_FILES):
        raise FileNotFoundError(f"there is no file or folder {text!r}")
    return _download(text, match[1], match[2] or "", weights, check)


def _wanted(names: Sequence[str], inside: str, weights: bool) -> list[str]:
    beside = [name for name in names if Path(name).parent == Path(inside)]
    if inside in names:
        beside = [name for name in names if Path(name).parent == Path(inside).parent]
    small = [name for name in beside if name.endswith(_SMALL_FILES)]
    if inside in names:
        return [inside, *small]
    for suffix in _WEIGHT_FILES if weights else ():
        if found := [name for name in beside if name.endswith(suffix)]:
            if suffix == ".gguf" and len(found) > 1:
                raise ValueError(f"add the file that you want to the name: {', '.join(found)}")
            # Some repositories hold the same weights twice, once in their trainer's own layout.
            standard = [n for n in found if Path(n).name.startswith(("model", "pytorch_model"))]
            return small + (standard or found)
    return small


def _download(text: str, repository: str, inside: str, weights: bool, check: Check | None) -> Path:
    import huggingface_hub as hub

    def failure(error: Exception) -> FileNotFoundError:
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        return FileNotFoundError(
            f"{text!r} is not a local path, and could not be fetched from the Hugging Face Hub "
            f"(a private or gated model needs HF_TOKEN): {reason}"
        )

    # The client's kinds of error differ between its releases, so all are caught.
    try:
        # With no patterns to match, a cache that lacks files we never fetch still counts.
        cached = Path(hub.snapshot_download(repository, local_files_only=True, allow_patterns=[]))
    except Exception:
        cached = None
    try:
        listing = hub.model_info(repository, timeout=10)
    except Exception as error:
        if cached and (cached / inside).exists():
            return cached / inside  # offline, so the copy from an earlier run will have to do
        raise failure(error) from error
    names = _wanted([file.rfilename for file in listing.siblings or ()], inside, weights)
    if not names:
        raise FileNotFoundError(f"the Hugging Face Hub has no model files at {text!r}")
    if cached and cached.name == listing.sha and all((cached / name).exists() for name in names):
        return cached / inside

    def fetch(wanted: Sequence[str]) -> Path:
        patterns = [re.sub(r"([*?\[])", r"[\1]", name) for name in wanted]
        try:
            return Path(hub.snapshot_download(repository, allow_patterns=patterns))
        except Exception as error:
            raise failure(error) from error

    config = next((name for name in names if Path(name).name == "config.json"), None)
    if check and config and not any(name.endswith(".gguf") for name in names):  # it has its own
        try:
            check(read_json(fetch([config]) / config))
        except ValueError as error:
            raise ValueError(f"{text}: {error}") from None
    return fetch(names) / inside
