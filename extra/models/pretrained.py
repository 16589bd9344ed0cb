"""What every whole model does alike: being loaded from a checkpoint, and saved as one."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from minigrad import Context, Device
from minigrad.distributed.placement import (
    DeviceMap,
    Limits,
    device_named,
    place_weights,
    weight_bytes,
)
from minigrad.dtype import DType
from minigrad.engine.randomness import random_stream
from minigrad.formats.lazy_array import LazyArray
from minigrad.nn.state import get_state_dict
from minigrad.quant.adapter_files import ADAPTER_CONFIG

from ..loading.checkpoint import Checkpoint, save_checkpoint, settle_ties
from ..loading.hub import Source

# The settings that layers copy from the config when they are built.
_COPIED = (".activation", ".eps", ".window", ".rope", ".scale", ".softcap", ".top_k", ".normalize")


def building(dtype: DType, device: str | None) -> Context:
    """Inside it, new weights have this type and are on this device."""
    return Context(DEFAULT_FLOAT=dtype, DEV=Device.canonicalize(device), CPU=0, CUDA=0)


def home_device(device: str | None, device_map: DeviceMap) -> str | None:
    """Where the weights go that `device_map` does not name."""
    whole = device_map.get("") if isinstance(device_map, Mapping) else device_map
    return device if whole in (None, "auto") else device_named(whole)


def _outline(model: Any) -> dict[str, Any]:
    shapes = {name: list(tensor.shape) for name, tensor in get_state_dict(model).items()}
    values = get_state_dict(model, tensor_type=(float, int, str, type(None)))
    return shapes | {name: value for name, value in values.items() if name.endswith(_COPIED)}


class Pretrained:
    config: Any
    _origin: str | None = None  # the folder that it was loaded from
    name_or_path: str | None = None  # with `revision`, what an adapter names as its base model
    revision: str | None = None

    def _build(self, config: Any) -> None:
        """Gives the model the layers of `config`, with new weights."""
        raise NotImplementedError

    def _arrays(self, checkpoint: Checkpoint) -> dict[str, LazyArray]:
        """The checkpoint's arrays that are meant for this model."""
        return dict(checkpoint.weights)

    def _optional(self, name: str) -> bool:
        """Whether a checkpoint loads both with and without this weight."""
        return False

    def stored_settings(self) -> dict[str, Any]:
        """The contents of its config.json."""
        return self.config.to_dict()

    def carried_files(self) -> dict[str, bytes]:
        """The files from its origin that are saved with it, by name."""
        return {}

    def _from_origin(self, names: tuple[str, ...]) -> dict[str, bytes]:
        paths = {name: Path(self._origin, name) for name in names} if self._origin else {}
        return {name: path.read_bytes() for name, path in paths.items() if path.is_file()}

    @classmethod
    def _prepare(
        cls,
        checkpoint: Checkpoint,
        config: Any,
        build: Callable[[Any], Self],
        dtype: DType,
        device: str | None,
        quant: Any,
        device_map: DeviceMap,
        max_memory: Limits,
    ) -> tuple[Self, dict[str, LazyArray]]:
        """The model, with its weights on their devices, and the arrays to load them from."""
        with building(dtype, device):
            model = build(config)
            if not settle_ties(model, arrays := model._arrays(checkpoint)):
                # As in transformers, a head that was trained apart outranks the flag.
                model = build(dataclasses.replace(config, tie_word_embeddings=False))
                arrays = model._arrays(checkpoint)
        model._origin = str(checkpoint.folder.absolute())
        places = place_weights(
            model, device_map, max_memory, device, lambda: weight_bytes(model, arrays, dtype, quant)
        )
        for name, weight in get_state_dict(model).items():
            weight.to_(places[name])
        return model, arrays

    def save_pretrained(self, folder: Source, *, format: str = "minigrad") -> None:
        """Writes config.json and model.safetensors, which transformers can load too.

        For quantized weights that holds only with `format="compressed-tensors"` or `"gptq"`, or
        `"float"` to unpack them.
        """
        fresh, draw = copy.copy(self), random_stream.next
        fresh._build(self.config)
        random_stream.next = draw  # saving must not change the course of training
        own, rebuilt = _outline(self), _outline(fresh)
        for name in own | rebuilt:
            here, there = own.get(name, "absent"), rebuilt.get(name, "absent")
            # Any layer loads with a bias, and adapters are refused in their own words.
            added = there == "absent" and (name.endswith(".bias") or ".lora_" in name)
            if (
                here != there
                and not added
                and not ("absent" in (here, there) and self._optional(name))
            ):
                raise ValueError(
                    f"save_pretrained: {name} is {here} in the model and {there} by its config, so "
                    "the folder would not give this model; make them agree, or use "
                    "nn.state.safe_save"
                )
        save_checkpoint(self, target := Path(folder).expanduser(), format)
        if (target / ADAPTER_CONFIG).is_file():
            warnings.warn(f"the adapter in {folder} will be applied on loading", stacklevel=3)
