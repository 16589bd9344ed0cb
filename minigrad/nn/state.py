"""Finds the tensors in a model, and gives them new values."""

from __future__ import annotations

import functools
import io
import tarfile
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any, TypeVar

from minigrad.dtype import dtypes
from minigrad.formats import safetensors_file, torch_file
from minigrad.formats.gguf_file import gguf_load
from minigrad.formats.lazy_array import CheckpointError
from minigrad.formats.safetensors_file import FilePath, safe_save
from minigrad.helpers import DEBUG, Timing
from minigrad.nn.peft_names import own_name
from minigrad.nn.ties import load_tied, tied_views
from minigrad.tensor import Tensor
from minigrad.walk import walk

__all__ = [
    "get_parameters",
    "get_state_dict",
    "gguf_load",
    "load_state_dict",
    "safe_load",
    "safe_load_metadata",
    "safe_save",
    "tar_extract",
    "torch_load",
    "zip_extract",
]

T = TypeVar("T")
_MOST_EXPANSION = 1032  # all that deflating can achieve


def _also_from_bytes(read: Callable[[FilePath], T]) -> Callable[[FilePath | Tensor], T]:
    """Lets a reader take a file's bytes, as `Tensor.from_url` gives them, in place of its path."""

    @functools.wraps(read)
    def reader(fn: FilePath | Tensor) -> T:
        if not isinstance(fn, Tensor):
            return read(fn)
        with tempfile.NamedTemporaryFile() as file:  # the reader keeps it open while it needs it
            file.write(fn.data())
            file.flush()
            return read(file.name)

    return reader


safe_load = _also_from_bytes(safetensors_file.safe_load)
safe_load_metadata = _also_from_bytes(safetensors_file.safe_load_metadata)
torch_load = _also_from_bytes(torch_file.torch_load)


def get_state_dict(obj: Any, prefix: str = "", tensor_type: Any = Tensor) -> dict[str, Any]:
    """Each tensor under `obj`'s attributes, lists and dicts, by its path: `layers.0.weight`."""
    found = walk(obj, lambda value: isinstance(value, (Tensor, tensor_type)), every_path=True)
    wanted = (each for each in found if isinstance(each.value, tensor_type))
    return {f"{prefix}{each.path}".strip("."): each.value for each in wanted}


def get_parameters(obj: Any) -> list[Tensor]:
    """Each tensor under `obj`, once for each path that leads to it."""
    return list(get_state_dict(obj).values())


def _archive(source: FilePath | Tensor) -> tuple[bytes, str | None]:
    """Its bytes, and the device for its files."""
    if isinstance(source, Tensor):
        return bytes(source.data()), source.device
    return Path(source).read_bytes(), None


def zip_extract(source: FilePath | Tensor) -> dict[str, Tensor]:
    """The bytes of each file in an archive, given its path or its bytes."""
    data, device = _archive(source)
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = [each for each in archive.infolist() if not each.is_dir()]
            if (size := sum(each.file_size for each in members)) > _MOST_EXPANSION * len(data):
                raise ValueError(f"its {len(data)} bytes claim to hold {size}")
            return {each.filename: Tensor(archive.read(each), device) for each in members}
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError) as error:
        raise CheckpointError(f"cannot read {source} as a zip archive: {error}") from None


def tar_extract(source: FilePath | Tensor) -> dict[str, Tensor]:
    """The bytes of each regular file in an uncompressed archive, given its path or its bytes."""
    (data, device), files, reached = _archive(source), {}, -1
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
            for member in archive:
                start, end = member.offset_data, member.offset_data + member.size
                plain = member.isreg() and not member.issparse()
                # A negative size would send tarfile round in a circle.
                if not reached < start <= end or plain and end > len(data):
                    raise ValueError(f"{member.name!r} cannot have {member.size} bytes")
                reached = start
                if plain:
                    files[member.name] = Tensor(memoryview(data)[start:end], device)
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
        raise CheckpointError(f"cannot read {source} as a tar archive: {error}") from None
    return files


def _copy(source: Tensor, device: str) -> Tensor:
    """A tensor of its own with `source`'s value. One still on the disk is simply read again."""
    if source.dtype not in dtypes.all and source._view is None:
        return source._copy_on(device)  # a quantized tensor stays packed
    buffer = source.node.buffer
    if buffer is not None and buffer._load is not None and source._view is None:
        return Tensor._deferred(buffer._load, source.dtype, source.shape, device)
    return Tensor(source, device)


def upgraded(saved: Mapping[str, Tensor], targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Release 0.1 and tinygrad keep one count of Adam's steps, which stands for every parameter."""
    result = dict(saved)
    for name in (name for name in targets if name.endswith("decay_powers")):
        old = [name.removesuffix("decay_powers") + each for each in ("b1_t", "b2_t")]
        if name not in saved and all(each in saved for each in old):
            powers = Tensor.stack(*(result.pop(each).reshape(1) for each in old))
            result[name] = powers.cast(targets[name].dtype).expand(targets[name].shape)
    return result


def _listed(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def load_state_dict(
    model: Any,
    state_dict: MutableMapping[str, Tensor],
    strict: bool = True,
    verbose: bool = True,
    consume: bool = False,
    realize: bool = True,
) -> list[Tensor]:
    """Copies `state_dict`'s values, with their dtypes, into `model`. Returns the tensors changed.

    With `strict`, each of the model's tensors must be given, under any one of its paths. `consume`
    removes the entries as they are used. If there is an error, nothing has been changed.
    """
    if not isinstance(state_dict, Mapping):
        kind = type(state_dict).__name__
        raise TypeError(f"load_state_dict: got a {kind}; pass a dict, such as safe_load(path)")
    targets = get_state_dict(model)
    sources = upgraded(state_dict, targets)
    renamed = {own_name(name): name for name in sources if name not in targets}
    sources |= {ours: sources.pop(theirs) for ours, theirs in renamed.items() if ours in targets}
    given = [name for name in targets if name in sources]
    chosen = {id(targets[name]): name for name in given}
    missing = [name for name, target in targets.items() if id(target) not in chosen]
    if missing and strict:
        raise KeyError(f"load_state_dict: the state dict lacks {_listed(missing)}")
    for name in given:
        source, target = sources[name], targets[name]
        if not isinstance(source, Tensor):
            raise TypeError(f"load_state_dict: {name} is a {type(source).__name__}, not a Tensor")
        # PyTorch stores counters such as num_batches_tracked without an axis.
        if source.shape != target.shape and {source.shape, target.shape} != {(), (1,)}:
            raise ValueError(f"load_state_dict: {name} is {target!r}, but was given {source!r}")
    unused = [name for name in sources if name not in targets]
    if lost := [name for name in unused if ".lora_" in f".{name}"]:
        warnings.warn(
            f"load_state_dict: the model has no adapter for {_listed(lost)}, which go unused; "
            "quant.load_adapter adds the adapters that a file needs",
            stacklevel=2,
        )
    if DEBUG >= 1 and unused:
        print(f"load_state_dict: the model has no place for {_listed(unused)}")

    # All values are taken before any is written, as the sources may be the model's own tensors.
    copies = {name: _copy(sources[name], targets[name].device) for name in chosen.values()}
    sources.clear()
    for name in given if consume else ():
        state_dict.pop(renamed.get(name, name), None)
    with Timing(f"loaded {len(chosen)} tensors in ", enabled=verbose):
        bases = tied_views(list(targets.values()))
        for name in sorted(chosen.values(), key=lambda name: id(targets[name]) in bases):
            target, value = targets[name], copies.pop(name)
            if value.shape != target.shape:
                value = Tensor(value.reshape(target.shape), value.device)
            in_use = target._cell.home is not None or target._view is not None
            if id(target) in bases and id(bases[id(target)]) in chosen:
                load_tied(target, bases[id(target)], value)
            elif in_use and target.dtype is value.dtype and value.dtype in dtypes.all:
                target.assign(value)  # in place, so views and captured steps see the new value
            else:
                target.replace(value)
            del value
            if realize:
                target.realize()
    for view in (targets[name] for name in missing):
        if id(view) in bases:
            view._show(bases[id(view)])
    return [targets[name] for name in chosen.values()]
