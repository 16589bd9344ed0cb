"""One rank's shard of a decoder: whole heads, a slice of each MLP, and a slice of the vocabulary.

It is cut from a model that is already built, whose blocks know nothing of ranks. A decoder shards
if each layer has its matrices in `self_attn` and `mlp`, these end in `o_proj` and `down_proj`, and
they count their heads from the shapes.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from minigrad import Tensor, nn
from minigrad.distributed import Group
from minigrad.distributed.sharding import Shard, check_groups
from minigrad.formats.lazy_array import LazyArray
from minigrad.formats.packed_array import PackedArray
from minigrad.helpers import ceil_div
from minigrad.quant import GPTQConfig, RoundingConfig
from minigrad.quant.api import to_config
from minigrad.quant.layers import Config, Layer, chosen_layers, layers_of

from ..loading.arrays import concatenate

_BLOCKS, _BY_INPUTS = ("self_attn", "mlp"), ("o_proj", "down_proj")


def _check(model: Any, ranks: int, quant: Any) -> None:
    config = model.config
    for name in ("num_key_value_heads", "num_attention_heads", "intermediate_size"):
        if (count := getattr(config, name)) % ranks:
            raise ValueError(f"{name} is {count}, which does not divide among {ranks} ranks")
    if ceil_div(config.vocab_size, ranks) * (ranks - 1) >= config.vocab_size:
        raise ValueError(f"vocab_size is {config.vocab_size}, too few for {ranks} ranks")
    if quant is None:
        return
    if isinstance(quant := to_config(quant), GPTQConfig):
        raise ValueError("GPTQ needs the whole model: quantize and save it, then load the shards")
    for name, layer in chosen_layers(model, quant).items():
        if name.endswith(_BY_INPUTS) and (size := quant.row_group(name)):
            try:
                check_groups(size, layer.weight.shape[1], ranks)
            except ValueError as error:
                raise ValueError(f"cannot shard {name}: {error}") from None


@dataclass
class _AcrossRanks(Config):
    """Rounding, where a group that is a whole row gets its range from every rank's part of it."""

    config: RoundingConfig
    group: Group

    def select(self, layers: dict[str, Layer]) -> dict[str, Layer]:
        return self.config.select(layers)

    def quantize(self, weight: Tensor, name: str = "") -> Tensor:
        config, inputs = self.config, weight.shape[1] * self.group.size
        if not name.endswith(_BY_INPUTS) or (config.group_size or inputs) < inputs:
            return config.quantize(weight, name)
        matrix = weight.detach().float()
        ends = self.group.all_gather(Tensor.stack(matrix.min(1), matrix.max(1)).to("CPU"))
        return config.rounded(weight, ends.to(weight.device).T)


def for_shards(quant: Any, group: Group) -> Config:
    """The config with which each rank quantizes its shard."""
    config = to_config(quant)
    if isinstance(config, RoundingConfig) and config.axis and not config.clip:
        return _AcrossRanks(config, group)
    return config


def _axis(path: str, layer: Any, array: LazyArray, ranks: int) -> int:
    """That along which a layer's weight is cut."""
    if not path.endswith(_BY_INPUTS):
        return 0
    if isinstance(array, PackedArray) and array.kind.act_order:
        if hasattr(layer, "sections"):
            raise ValueError("a stack of experts in act-order cannot be cut")
        if array.shape[0] % ranks:
            raise ValueError(f"hidden_size is {array.shape[0]}, which does not divide into {ranks}")
        return 0
    if array.shape[1] % ranks:
        raise ValueError(f"its {array.shape[1]} inputs do not divide among {ranks} ranks")
    if isinstance(array, PackedArray) and array.kind.grouping == "row":
        check_groups(array.kind.group_size, array.shape[1], ranks)
    return 1


def _own_rows(array: LazyArray, sections: list[int], shard: Shard) -> LazyArray:
    """This rank's share of each section."""
    starts = itertools.accumulate(sections, initial=0)
    shares = (shard.share(size) for size in sections)
    runs = (range(at + own.start, at + own.stop) for own, at in zip(shares, starts, strict=False))
    return concatenate([array.run(0, kept) for kept in runs])


def _cut(path: str, layer: Any, arrays: dict[str, LazyArray], shard: Shard) -> None:
    name, bias, weight = f"{path}.weight", f"{path}.bias", layer.weight
    if name not in arrays or arrays[name].shape != weight.shape:
        return  # it is tied, or the loader will say what is wrong
    biased = bias in arrays and arrays[bias].shape == weight.shape[:1]
    kind: dict[str, Any] = {"dtype": weight.dtype, "device": weight.device}
    if _axis(path, layer, arrays[name], shard.group.size):
        arrays[name] = arrays[name].run(1, shard.share(weight.shape[1]))
        if biased and shard.group.rank:  # the ranks' results are added up, so only one has it
            layer.bias = None
            del arrays[bias]
    else:
        sections = getattr(layer, "sections", weight.shape[:1])
        if hasattr(layer, "sections"):
            if any(size % shard.group.size for size in sections):
                raise ValueError(f"its outputs do not divide among {shard.group.size} ranks")
            layer.sections = [size // shard.group.size for size in sections]
        for key in (name, bias) if biased else (name,):
            arrays[key] = _own_rows(arrays[key], sections, shard)
        if biased and layer.bias is not None:
            layer.bias = Tensor.empty(*arrays[bias].shape, **kind)
    weight.replace(Tensor.empty(*arrays[name].shape, **kind), allow_shape_mismatch=True)
    for part in (weight, getattr(layer, "bias", None)):
        if part is not None and shard.group.size > 1:
            part._peers = shard.group


def _finish(layer: nn.Linear, group: Group, x: Tensor) -> Tensor:
    """This rank's term of a block's result."""
    if layer.weight.shape[1] == x.shape[-1]:
        return layer(x)
    # Act-order mixes all ranks' inputs in each group, so such a layer is cut by outputs.
    own = layer(group.all_gather(x, -1))
    before, after = (own.shape[-1] * n for n in (group.rank, group.size - 1 - group.rank))
    return own.pad((*[None] * (own.ndim - 1), (before, after)))


@functools.cache
def _sharded(kind: Any) -> type[Any]:
    """A block's class, changed so that its input is shared out and its results are summed."""

    def call(block: Any, x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        shard, view = block.shard, copy.copy(block)
        for name, part in vars(block).items():
            if isinstance(part, nn.Linear):
                if name in _BY_INPUTS:
                    setattr(view, name, functools.partial(_finish, part, shard.group))
            elif hasattr(part, "weight"):
                # Every rank has all of a head's norm or a router, but only a term of its gradient.
                setattr(view, name, whole := copy.copy(part))
                whole.weight = shard.enter(part.weight)
        return shard.total(kind.__call__(view, shard.enter(x), *arguments, **keywords))

    return type(kind.__name__, (kind,), {"__call__": call})


def shard_model(
    model: Any, weights: Mapping[str, LazyArray], shard: Shard, quant: Any
) -> dict[str, LazyArray]:
    """Gives an unloaded model this rank's shapes, and returns the arrays to load it from."""
    _check(model, shard.group.size, quant)
    arrays, layers = dict(weights), layers_of(model)
    for path, layer in layers.items():
        if path.startswith("model.layers.") and path.split(".")[3] not in _BLOCKS:
            raise ValueError(f"cannot shard {path}, which is outside {' and '.join(_BLOCKS)}")
        try:
            _cut(path, layer, arrays, shard)
        except ValueError as error:
            raise ValueError(f"cannot shard {path}: {error}") from None
    for block in (getattr(layer, name) for layer in model.model.layers for name in _BLOCKS):
        if not any(path.endswith(_BY_INPUTS) for path in layers_of(block)):
            raise ValueError(f"cannot shard {type(block).__name__}: it has no o_proj or down_proj")
        block.__class__, block.shard = _sharded(block.__class__), shard
    model.model.shard = shard
    return arrays
