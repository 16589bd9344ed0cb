"""Finds a model's files, on the disk or on the Hugging Face Hub."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from minigrad.quant.adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS

from .weights import NOT_WEIGHTS, gguf_parts

Source = str | os.PathLike[str]
Check = Callable[[Path], object]

# Configuration and tokenizers: small, so all of them are fetched.
_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
# Only the first kind that a repository has is fetched, since the others repeat it.
_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
# How sentence-transformers makes one vector of a text's hidden states.
POOLING_FILES = (
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:/(.+))?")


def resolve(
    source: Source, *, weights: bool = True, check: Check | None = None, revision: str | None = None
) -> Path:
    """The local folder or file that `source` names, downloading it if need be.

    `source` is a path, a Hub name (`owner/model`), or a file or folder inside one
    (`owner/model/file.gguf`). Without `weights`, only configuration and tokenizers are fetched.
    `check` sees the folder of a config.json before any weights are fetched, and may raise to spare
    the download. `revision` is a branch, a tag or a commit on the Hub.
    """
    text = os.fspath(source)
    path = Path(text).expanduser()
    if text and path.exists():
        if revision is not None:
            raise ValueError(f"revision {revision!r} is for the Hub, but {text!r} is a local path")
        return path
    match = _NAME.fullmatch(text) if isinstance(source, str) else None
    if not match or ".." in path.parts or match[1].endswith(_WEIGHT_FILES):
        raise FileNotFoundError(f"there is no file or folder {text!r}")
    return _download(text, match[1], match[2] or "", weights, check, revision)


def _weights_among(names: Sequence[str]) -> list[str]:
    names = [name for name in names if not Path(name).name.startswith(NOT_WEIGHTS)]
    for suffix in _WEIGHT_FILES:
        if found := [name for name in names if name.endswith(suffix)]:
            # Some repositories hold the same weights twice, once in their trainer's own layout.
            standard = [n for n in found if Path(n).name.startswith(("model", "pytorch_model"))]
            return found if suffix == ".gguf" else standard or found
    return []


def _wanted(names: Sequence[str], inside: str, weights: bool) -> tuple[list[str], list[str]]:
    """Of a repository's files, the small ones and the large ones to fetch."""
    folder = Path(inside).parent if inside in names else Path(inside)
    beside = [name for name in names if Path(name).parent == folder]
    small = [name for name in beside if name.endswith(_SMALL_FILES)]
    within = (folder / "1_Pooling", folder / "additional_chat_templates")
    small += [name for name in names if Path(name).parent in within]
    large = gguf_parts(inside) if inside in names else _weights_among(beside)
    gguf = bool(large) and large[0].endswith(".gguf")
    if not weights and inside not in names:
        has_tokenizer = any(Path(name).name.startswith(("tokenizer.", "vocab.")) for name in small)
        large = large if gguf and not has_tokenizer else []
    if gguf and len(models := sorted({gguf_parts(name)[0] for name in large})) > 1:
        raise ValueError(f"add the file that you want to the name: {', '.join(models)}")
    adapter = [name for name in beside if Path(name).name in ADAPTER_WEIGHTS]
    if weights and (folder / ADAPTER_CONFIG).as_posix() in names:
        large = [*large, *sorted(adapter)[-1:]]  # safetensors, if there are both
    return small, large if weights else large[:1]


def _cached(repository: str, revision: str | None) -> tuple[Path | None, list[str]]:
    """The folder that huggingface_hub would use offline, and the files in it."""
    import huggingface_hub as hub

    try:
        # With no patterns to match, a cache that lacks files we never fetch still counts.
        offline = {"local_files_only": True, "allow_patterns": []}
        folder = Path(hub.snapshot_download(repository, revision=revision, **offline))
    except Exception:
        return None, []
    return folder, [
        each.relative_to(folder).as_posix() for each in folder.rglob("*") if each.is_file()
    ]


def _download(
    text: str,
    repository: str,
    inside: str,
    weights: bool,
    check: Check | None,
    revision: str | None,
) -> Path:
    import huggingface_hub as hub

    cached, held = _cached(repository, revision)

    def fetch(names: Sequence[str], revision: str | None) -> Path:
        patterns = [re.sub(r"([*?\[])", r"[\1]", name) for name in names]
        return Path(hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))

    def instead(error: Exception, warn: bool) -> Path:
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        small, large = _wanted(held, inside, weights)
        if cached and (large or (small and not weights)):
            if warn:
                warnings.warn(
                    f"{text} could not be updated, so the cached copy is used: {reason}",
                    stacklevel=5,
                )
            return cached / inside
        raise FileNotFoundError(
            f"{text!r} is not a local path, and could not be fetched from the Hugging Face Hub "
            f"(a private or gated model needs HF_TOKEN): {reason}"
        ) from error

    # The client's kinds of error differ between its releases, so all are caught.
    try:
        listing = hub.model_info(repository, revision=revision, timeout=10)
    except Exception as error:
        return instead(error, warn=False)
    small, large = _wanted([file.rfilename for file in listing.siblings or ()], inside, weights)
    if not small and not large:
        raise FileNotFoundError(f"the Hugging Face Hub has no model files at {text!r}")
    if cached and cached.name == listing.sha and set(held) >= {*small, *large}:
        return cached / inside
    config = next((name for name in small if Path(name).name == "config.json"), None)
    if check and config and not any(name.endswith(".gguf") for name in large):  # it has its own
        try:
            folder = fetch([name for name in small if name.endswith("config.json")], listing.sha)
        except Exception as error:
            return instead(error, warn=True)
        try:
            check((folder / config).parent)
        except ValueError as error:
            raise ValueError(f"{text}: {error}") from None
    try:
        # Asking by commit leaves the cache's branch where it is. It moves only once the new files
        # are all there, and never from a commit with weights to one without.
        folder = fetch([*small, *large], listing.sha)
        if weights or not _weights_among(held):
            folder = fetch([*small, *large], revision)
    except Exception as error:
        return instead(error, warn=True)
    return folder / inside
