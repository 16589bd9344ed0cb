"""Finds a model's files, on the disk or on the Hugging Face Hub, and reads users' text."""

from __future__ import annotations

import codecs
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Source = str | os.PathLike[str]

# Configuration and tokenizers: small, so all of them are fetched.
_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
# Only the first kind that a repository has is fetched, since the others repeat it.
_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:/(.+))?")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def resolve(source: Source, *, weights: bool = True) -> Path:
    """The local folder or file that `source` names, downloading it if need be.

    `source` is a path, a Hub name (`owner/model`), or a file or folder inside one
    (`owner/model/file.gguf`). Without `weights`, only configuration and tokenizers are fetched.
    """
    text = os.fspath(source)
    path = Path(text).expanduser()
    if text and path.exists():
        return path
    match = _NAME.fullmatch(text) if isinstance(source, str) else None
    if not match or ".." in path.parts or match[1].endswith(_WEIGHT_FILES):
        raise FileNotFoundError(f"there is no file or folder {text!r}")
    return _download(text, match[1], match[2] or "", weights)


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


def _download(text: str, repository: str, inside: str, weights: bool) -> Path:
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
    patterns = [re.sub(r"([*?\[])", r"[\1]", name) for name in names]
    try:
        return Path(hub.snapshot_download(repository, allow_patterns=patterns)) / inside
    except Exception as error:
        raise failure(error) from error


def encoding_of(data: bytes) -> str:
    """Whether text that starts with these bytes is UTF-8, UTF-16 or UTF-32."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and len(data) % 2 == 0:
        # UTF-16 without a mark gives itself away by the zero bytes of spaces and Latin letters.
        even, odd = data[:4096:2].count(0), data[1:4096:2].count(0)
        if abs(even - odd) > min(len(data), 4096) // 16:
            encoding = "utf-16-be" if even > odd else "utf-16-le"
    return encoding


def read_text(path: Source) -> str:
    """A file's text, saved as UTF-8, UTF-16 or UTF-32, with any line ends made `\\n`."""
    data = Path(path).read_bytes()
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{os.fspath(path)} is not Unicode text (byte {error.start} is "
            f"{error.object[error.start]:#04x}); save it as UTF-8"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Source) -> dict[str, Any]:
    """The object in a JSON file, however `read_text` finds it saved."""
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{os.fspath(path)} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{os.fspath(path)} holds a {type(value).__name__}, not a JSON object")
    return value
