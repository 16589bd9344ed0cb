"""A Trainer's checkpoint: a safetensors file whose metadata says what its tensors belong to.

Version 2 files what belongs to a parameter under that parameter's key: its name in the model, or
without a model its place in the list that the optimizer was given. Version 1 has only the paths
of the tensors in the trainer. Sharded state is stored whole, so any number of ranks can load it.
"""

from __future__ import annotations

import functools
import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from minigrad.formats.lazy_array import CheckpointError, LazyArray
from minigrad.formats.safetensors_file import FilePath, safe_load, safe_load_metadata, safe_save
from minigrad.ir.node import Shape
from minigrad.nn.optim import LAMB, Optimizer
from minigrad.nn.state import get_state_dict, load_state_dict, upgraded
from minigrad.tensor import Tensor

VERSION = 2
_METADATA = "minigrad.trainer"
_SAMPLE_BYTES = 256


@dataclass(frozen=True)
class Description:
    """One optimizer. The lists follow the order in which it was given its tensors."""

    kind: str
    named: bool
    keys: list[str]
    fingerprints: list[int]  # of the initial values, which can give away a change of order


def _fingerprint(tensor: Tensor) -> int:
    home = tensor._cell.home
    if home is None or not tensor.requires_grad:  # a frozen one may still be on the disk
        return 0
    return zlib.crc32(home.buffer.read(np.uint8, [min(home.nbytes, _SAMPLE_BYTES)]).tobytes())


def describe(optimizers: Sequence[Optimizer], model: Any) -> list[Description]:
    # A tied weight goes by the least of its names, which does not depend on their order.
    names = {id(t): name for name, t in sorted(get_state_dict(model).items(), reverse=True)}
    if model is not None and not any(id(t) in names for each in optimizers for t in each.params):
        raise ValueError("Trainer: the model holds none of the optimizer's parameters")
    descriptions = []
    for number, optimizer in enumerate(optimizers):
        tensors = optimizer.as_given()
        keys = [names.get(id(t), f"#{number}.{place}") for place, t in enumerate(tensors)]
        kind = type(optimizer).__name__
        kind = "AdamW" if type(optimizer) is LAMB and optimizer.adam else kind
        fingerprints = list(map(_fingerprint, tensors))
        descriptions.append(Description(kind, model is not None, keys, fingerprints))
    return descriptions


def _by_path(trainer: Any) -> dict[str, Tensor]:
    """Each tensor once, under the first of its paths."""
    first = {id(t): (path, t) for path, t in reversed(get_state_dict(trainer).items())}
    return dict(first.values())


def _keys(optimizer: Optimizer, description: Description) -> list[str]:
    """Those of `params`, then of `buffers`."""
    keys = dict(zip(map(id, optimizer.as_given()), description.keys, strict=True))
    return [keys[id(tensor)] for tensor in optimizer.params + optimizer.buffers]


def _by_key(trainer: Any, descriptions: list[Description]) -> dict[str, Tensor]:
    names: dict[int, str] = {}
    masters = dict(zip(map(id, trainer.params), trainer.masters, strict=True))
    for optimizer, description in zip(
        trainer.optimizer.leaf_optimizers(), descriptions, strict=True
    ):
        lists = {
            "weight": optimizer.params + optimizer.buffers,
            "master": [masters[id(param)] for param in optimizer.params],
            **optimizer.state_lists(),
        }
        for role, tensors in lists.items():
            for key, tensor in zip(_keys(optimizer, description), tensors, strict=False):
                names.setdefault(id(tensor), f"{role}:{key}")
    return {names.get(id(tensor), path): tensor for path, tensor in _by_path(trainer).items()}


def _whole_shapes(trainer: Any) -> dict[int, Shape]:
    """Of the tensors, by id, of which this rank has only a slice."""
    if not trainer.shards_state:
        return {}
    pairs = list(zip(trainer.masters, trainer.params, strict=True))
    for optimizer in trainer.optimizer.leaf_optimizers():
        for state in optimizer.state_lists().values():
            pairs += zip(state, optimizer.params, strict=True)
    return {id(tensor): param.shape for tensor, param in pairs if tensor is not param}


def _write(trainer: Any, state: dict[str, Any], path: FilePath, metadata: dict[str, str]) -> None:
    """Rank 0 writes. It asks the others for one sliced tensor at a time, so none holds them all."""
    group, shapes = trainer.group, _whole_shapes(trainer)
    sliced = [(name, tensor) for name, tensor in state.items() if id(tensor) in shapes]

    def exchange(number: int) -> Any:
        """The whole of the tensor that rank 0 names, or None if that is -1."""
        if (number := group.broadcast(Tensor([number], trainer.steps.device)).item()) < 0:
            return None
        tensor = sliced[number][1]
        return trainer._slices.joined([tensor], [shapes[id(tensor)]])[0].numpy()

    if group and group.rank:
        while sliced and exchange(-1) is not None:
            pass
        return
    for number, (name, tensor) in enumerate(sliced):
        read = functools.partial(exchange, number)
        state[name] = LazyArray(tensor.dtype.numpy, shapes[id(tensor)], read)
    try:
        safe_save(state, path, metadata)
    finally:
        if sliced:
            exchange(-1)


def save(trainer: Any, path: FilePath, random: Sequence[int], notes: Any) -> None:
    pairs = zip(trainer.optimizer.leaf_optimizers(), trainer._descriptions, strict=True)
    optimizers = [
        {**asdict(description), "trained": _keys(optimizer, description)[: len(optimizer.params)]}
        for optimizer, description in pairs
    ]
    about = {"version": VERSION, "random": random, "notes": notes, "optimizers": optimizers}
    _write(trainer, _by_key(trainer, trainer._descriptions), path, {_METADATA: json.dumps(about)})


def _read_metadata(path: FilePath) -> dict[str, Any]:
    metadata = safe_load_metadata(path)[2].get("__metadata__") or {}
    try:
        about = json.loads(metadata[_METADATA])
    except (KeyError, ValueError, RecursionError):
        about = None
    match about:
        case {"version": int(version)} if version > VERSION:
            raise CheckpointError(f"{path} has version {version}, which needs a newer minigrad")
        case {"version": 1, "random": [int(), int()], "notes": _}:
            return about
        case {"version": 2, "random": [int(), int()], "notes": _, "optimizers": list(entries)}:
            if all(map(_is_description, entries)):
                return about
    raise CheckpointError(f"{path} was not written by Trainer.save")


def _is_description(entry: Any) -> bool:
    match entry:
        case {"kind": str(), "named": bool(), "keys": [*keys], "trained": [*trained]}:
            marks = entry.get("fingerprints")
            return (
                all(isinstance(key, str) for key in keys + trained)
                and len(set(trained) & set(keys)) == len(trained)
                and isinstance(marks, list)
                and all(isinstance(mark, int) for mark in marks)
            )
    return False


def _matched(here: Description, there: dict[str, Any]) -> Description:
    """`here`, with the file's key for each of its tensors."""
    if here.kind != there["kind"]:
        raise ValueError(f"the optimizer is {there['kind']} there and {here.kind} here")
    if here.named and there["named"]:
        for key in sorted(set(here.keys) ^ set(there["keys"])):
            raise ValueError(f"{key} is only {'here' if key in here.keys else 'there'}")
        return here
    if len(here.keys) != len(there["keys"]):
        raise ValueError(f"it has {len(there['keys'])} tensors there and {len(here.keys)} here")
    ours, theirs = here.fingerprints, there["fingerprints"]
    moved = [(a, b) for a, b in zip(ours, theirs, strict=False) if a and b and a != b]
    if moved and sorted(a for a, _ in moved) == sorted(b for _, b in moved):
        raise ValueError("the parameters are in another order; Trainer(model=...) goes by name")
    return Description(here.kind, here.named, there["keys"], ours)


def _check_same(trainer: Any, saved: dict[str, Tensor], state: dict[str, Tensor]) -> None:
    shapes = _whole_shapes(trainer)

    def text(tensor: Tensor) -> str:
        return f"{tensor.dtype.name}{list(shapes.get(id(tensor), tensor.shape))}"

    for name in sorted(saved.keys() | state.keys()):
        there, here = (text(each[name]) if name in each else "absent" for each in (saved, state))
        if there != here:
            raise ValueError(f"{name} is {there} there and {here} here")


def _match_by_key(trainer: Any, saved: dict[str, Tensor], entries: list[Any]) -> dict[str, Tensor]:
    """The trainer's tensors under the file's names. Puts the step counts in the trainer's order."""
    optimizers = trainer.optimizer.leaf_optimizers()
    if len(optimizers) != len(entries):
        raise ValueError(f"it has {len(entries)} optimizers there and {len(optimizers)} here")
    descriptions = list(map(_matched, trainer._descriptions, entries))
    for optimizer, description, entry in zip(optimizers, descriptions, entries, strict=True):
        keys, trained = _keys(optimizer, description), set(entry["trained"])
        for key in sorted(set(keys[: len(optimizer.params)]) - trained):
            raise ValueError(f"{key} is frozen there; load before you unfreeze it")
        frozen = zip(keys[len(optimizer.params) :], optimizer.buffers, strict=True)
        optimizer.adopt_unfrozen([tensor for key, tensor in frozen if key in trained])
    trainer.follow_optimizer()
    state = _by_key(trainer, descriptions)
    _check_same(trainer, saved, state)
    names = {id(tensor): name for name, tensor in state.items()}
    for optimizer, description, entry in zip(optimizers, descriptions, entries, strict=True):
        places = {key: place for place, key in enumerate(entry["trained"])}
        order = [places.get(key, own) for own, key in enumerate(_keys(optimizer, description))]
        if order != sorted(order):
            for path, tensor in get_state_dict(optimizer).items():
                if "." in path and ":" not in names.get(id(tensor), ":"):
                    raise ValueError(f"the order has changed, and {path} is of no known parameter")
        for name in (names[id(counter)] for counter in optimizer.count_tables()):
            columns = saved[name].numpy()[..., order]
            saved[name] = Tensor(columns, state[name].device, state[name].dtype)
    return state


def load(trainer: Any, path: FilePath) -> tuple[list[int], Any]:
    """Returns the place in the random stream, and the notes."""
    about, saved = _read_metadata(path), safe_load(path)
    try:
        if about["version"] == 1:
            state = _by_path(trainer)
            saved = upgraded(saved, state)
            _check_same(trainer, saved, state)
        else:
            state = _match_by_key(trainer, saved, about["optimizers"])
    except ValueError as error:
        raise CheckpointError(
            f"{path} is from another model, optimizer or dtype: {error}"
        ) from None
    shapes = _whole_shapes(trainer)
    for name in (name for name, tensor in state.items() if id(tensor) in shapes):
        saved[name] = trainer._slices.own(saved[name])
    load_state_dict(state, saved, verbose=False, consume=True)
    return about["random"], about["notes"]
