"""A Hugging Face checkpoint, whole or in shards, as lazy arrays by name."""

from __future__ import annotations

import re
from pathlib import Path

from minigrad.formats.lazy_array import CheckpointError, LazyArray
from minigrad.formats.safetensors_file import read_safetensors

from ..text_files import read_json

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
# What trainers leave beside the weights.
NOT_WEIGHTS = ("training_args", "optimizer", "scheduler", "scaler", "rng_state", "adapter_model")
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


def find_weights(folder: Path, base_name: str | None = None) -> Path:
    """The folder's weights file or index of shards: a standard name, or else the only candidate."""
    for stem in (base_name,) * bool(base_name) + ("model", "pytorch_model"):
        for suffix in _SUFFIXES:
            for name in (f"{stem}{suffix}", f"{stem}{suffix}.index.json"):
                if Path(name).name == name and (folder / name).is_file():
                    return folder / name
    files = sorted(path for path in folder.iterdir() if not path.name.startswith(NOT_WEIGHTS))
    for endings in (".index.json", ".safetensors", _SUFFIXES):
        found = [path for path in files if path.name.endswith(endings) and path.name[0] != "."]
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(path.name for path in found)
            raise CheckpointError(f"{folder} has several weights files; name one of: {names}")
    raise FileNotFoundError(f"{folder} has no weights file ({', '.join(_SUFFIXES)})")


def _magic(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(4)


def gguf_parts(name: str) -> list[str]:
    """The names of all the files of a model that llama.cpp has split, given any of them."""
    if not (match := _PART.fullmatch(name)) or not int(match[3]):
        return [name]
    return [f"{match[1]}-{n + 1:05}-of-{match[3]}{match[4]}" for n in range(int(match[3]))]


def find_gguf(path: Path) -> Path | None:
    """The file or its first part, if `path` is one or a folder with no other kind of model."""
    if not path.is_dir():
        # Ollama's store and the Hub's cache name files by their hashes.
        marked = path.is_file() and _magic(path) == b"GGUF"
        named = path.suffix.lower() == ".gguf"
        return path.with_name(gguf_parts(path.name)[0]) if marked or named else None
    files = [each for each in path.iterdir() if not each.name.startswith(NOT_WEIGHTS)]
    if any(each.suffix in _SUFFIXES for each in files):
        return None
    found = sorted({gguf_parts(each.name)[0] for each in files if each.suffix.lower() == ".gguf"})
    if len(found) > 1:
        raise CheckpointError(f"{path} has several GGUF files; name one of: {', '.join(found)}")
    return path / found[0] if found else None


def _read_file(path: Path) -> dict[str, LazyArray]:
    if path.suffix in _SUFFIXES[1:]:
        from minigrad.formats.torch_file import read_torch

        return read_torch(path)
    return read_safetensors(path)


def _read_shards(index: Path) -> dict[str, LazyArray]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise CheckpointError(f"{index} has no weight_map from tensor names to file names")
    shards = {}
    for file in dict.fromkeys(places.values()):
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise CheckpointError(f"{index} names {file!r}, which is outside its folder")
        if not (index.parent / file).is_file():
            raise FileNotFoundError(f"{index} names the shard {file!r}, which is missing")
        shards[file] = _read_file(index.parent / file)
    for name, file in places.items():
        if name not in shards[file]:
            raise CheckpointError(f"{index} places {name!r} in {file}, which does not have it")
    return {name: shards[file][name] for name, file in places.items()}


def read_weights(path: Path, base_name: str | None = None) -> dict[str, LazyArray]:
    """The tensors of a folder, a weights file or an index. Only headers are read."""
    file = find_weights(path, base_name) if path.is_dir() else path
    return _read_shards(file) if file.name.endswith(".index.json") else _read_file(file)
