"""`device_map`: which device holds each of a model's weights."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, cast

from minigrad.dtype import DType
from minigrad.formats.lazy_array import LazyArray
from minigrad.formats.packed_array import PackedArray
from minigrad.nn.state import get_state_dict
from minigrad.quant.api import to_config
from minigrad.quant.layers import chosen_layers, tag_of
from minigrad.runtime.allocator import format_bytes
from minigrad.runtime.cuda.driver import gpu_count
from minigrad.runtime.devices import Device
from minigrad.tensor import Tensor

DeviceMap = str | int | Mapping[str, str | int] | None
Limits = Mapping[str | int, str | int] | None

_USABLE = 0.9  # of a GPU's free memory; activations and caches need the rest
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?")
_BLOCK = re.compile(r"(.*?\.\d+)\.")


def device_named(device: str | int | None) -> str:
    """As in transformers, a number is a GPU."""
    numbered = isinstance(device, int) or (isinstance(device, str) and device.isdigit())
    return Device.canonicalize(f"CUDA:{device}" if numbered else cast(str | None, device))


def _bytes(size: str | int) -> int:
    if not (match := _SIZE.fullmatch(str(size).strip().upper())):
        raise ValueError(f"max_memory: {size!r} is not a size such as 500MB or 10GiB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " KMGT".index(prefix or " "))


def _holds(module: str, name: str) -> bool:
    return not module or f"{name}.".startswith(f"{module}.")


def _units(names: list[str]) -> dict[str, str]:
    """For each weight, the module that stays in one piece: a numbered layer, or what is beside."""
    blocks = {name: match[1] for name in names if (match := _BLOCK.match(name))}
    outer = {block[:dot] for block in blocks.values() for dot, c in enumerate(block) if c == "."}

    def beside(name: str) -> str:
        ends = [dot for dot, letter in enumerate(f"{name}.") if letter == "."]
        return next(name[:end] for end in ends if name[:end] not in outer)

    return {name: blocks.get(name) or beside(name) for name in names}


def _free_memory(sizes: Mapping[str, int], first: str) -> dict[str, float]:
    """Budgets that fill the GPUs equally, so that each has room for its layers' caches."""
    if not first.startswith("CUDA"):
        return {first: math.inf}
    backends: list[Any] = [Device[first], *(Device[f"CUDA:{n}"] for n in range(gpu_count()))]
    for backend in backends:
        backend.allocator.trim()
    free = {backend.name: _USABLE * backend.memory_info()[0] for backend in backends}
    share = sum(sizes.values()) / max(sum(free.values()), 1)
    return {name: min(room, share * room + max(sizes.values())) for name, room in free.items()}


def _fill(sizes: Mapping[str, int], budgets: Mapping[str, float]) -> dict[str, str]:
    """Units in their order onto devices in theirs, so that a pass crosses each border once."""
    left, places = list(budgets.items()), {}
    for unit, size in sizes.items():
        while left and size > left[0][1]:
            del left[0]
        if not left:
            total = format_bytes(sum(sizes.values()))
            raise MemoryError(f"max_memory leaves no room for {unit}; the weights take {total}")
        places[unit], left[0] = left[0][0], (left[0][0], left[0][1] - size)
    return places


def place_weights(
    model: Any,
    device_map: DeviceMap,
    max_memory: Limits,
    default: str | None,
    sizes: Callable[[], Mapping[str, int]],
) -> dict[str, str]:
    """The device of each weight, by its path. Tied weights follow their first path."""
    weights = get_state_dict(model)
    units = _units(list(weights))
    first = {id(tensor): name for name, tensor in reversed(weights.items())}
    if device_map == "auto" or (device_map is None and max_memory is not None):
        totals = Counter(dict.fromkeys(units.values(), 0))
        for name, size in sizes().items():
            totals[units[name]] += size * (first[id(weights[name])] == name)
        if max_memory is None:
            budgets = _free_memory(totals, Device.canonicalize(default))
        else:
            stated = {device_named(device): _bytes(size) for device, size in max_memory.items()}
            budgets = dict(sorted(stated.items(), key=lambda item: item[0] == "CPU"))
        device_map = _fill(totals, {**budgets, "CPU": budgets.get("CPU", math.inf)})
    elif max_memory is not None:
        raise ValueError('max_memory goes only with device_map="auto"')
    elif not isinstance(device_map, Mapping):
        device_map = {} if device_map is None else {"": device_map}
    for module in device_map:
        if not any(_holds(module, name) for name in weights):
            raise ValueError(f"device_map: {type(model).__name__} has no module {module!r}")

    places, blocks = {}, dict[str, str]()
    for name, tensor in weights.items():
        modules = [module for module in device_map if _holds(module, first[id(tensor)])]
        places[name] = device_named(device_map[max(modules, key=len)] if modules else default)
        if _BLOCK.match(name) and blocks.setdefault(units[name], places[name]) != places[name]:
            raise ValueError(f"device_map: all of {units[name]} must be on one device")
    return places


def weight_bytes(
    model: Any, arrays: Mapping[str, LazyArray], dtype: DType, quant: Any
) -> dict[str, int]:
    """What each weight will take once it is loaded from `arrays`, and quantized by `quant`."""
    sizes = {name: each.numel() * dtype.itemsize for name, each in get_state_dict(model).items()}
    for name, array in arrays.items():
        if isinstance(array, PackedArray) and name in sizes:
            sizes[name] = array.tensor(dtype, "NUMPY").nbytes()
    if quant is not None:
        config, known = to_config(quant), {}
        for name, layer in chosen_layers(model, config).items():
            rows, columns = shape = layer.weight.shape
            if (key := (tag_of(name), shape)) not in known:
                few = math.gcd(rows, 256)  # a few rows tell the size of them all
                sample = Tensor.ones(few, columns, dtype=dtype, device="NUMPY")
                known[key] = config.quantize(sample, name).nbytes() * (rows // few)
            sizes[f"{name}.weight"] = known[key]
    return sizes
