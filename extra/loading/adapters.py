"""Finds a model and the adapter that goes with it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Literal, NamedTuple

from minigrad.quant.adapter_files import ADAPTER_CONFIG, read_adapter_config

from .checkpoint import fetch_model
from .hub import Source, resolve
from .registry import ModelConfig
from .weights import find_gguf

AdapterSource = Source | Literal[False] | None


class Located(NamedTuple):
    model: Path
    adapter: Path | None
    name: str  # by which another program would find the model, with `revision`
    revision: str | None


def _has_model(path: Path) -> bool:
    described = any((path / name).is_file() for name in ("config.json", "params.json"))
    return described or not path.is_dir() or find_gguf(path) is not None


def locate(
    source: Source,
    family: type[ModelConfig],
    revision: str | None = None,
    adapter: AdapterSource = None,
) -> Located:
    """An adapter in the model's folder counts unless `adapter` names another, or is False.

    A folder with nothing but an adapter stands for the base model that it names.
    """
    path = fetch_model(source, family, revision)
    folder = path if path.is_dir() else path.parent
    own = folder if (folder / ADAPTER_CONFIG).is_file() else None
    if own and not _has_model(path):
        config = read_adapter_config(own)
        if not config.get("base_model_name_or_path"):
            raise ValueError(
                f"{source} is an adapter that names no base model; load that model, and give this "
                "as its adapter"
            )
        source = config["base_model_name_or_path"]
        revision = None if os.path.exists(source) else config.get("revision")
        try:
            path = fetch_model(source, family, revision)
        except FileNotFoundError as error:
            raise FileNotFoundError(f"the base model of the adapter {own}: {error}") from None
    local = Path(source).expanduser()
    name = str(local.absolute()) if local.exists() else os.fspath(source)
    if adapter is None or adapter is False:
        return Located(path, own if adapter is None else None, name, revision)
    return Located(path, resolve(adapter), name, revision)
