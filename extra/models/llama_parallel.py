"""One rank's shard of a Llama: whole heads, a slice of each MLP, and a slice of the vocabulary."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from minigrad import Tensor
from minigrad.distributed import Group
from minigrad.distributed.sharding import Shard, check_groups
from minigrad.formats.lazy_array import LazyArray
from minigrad.formats.packed_array import PackedArray
from minigrad.helpers import ceil_div
from minigrad.quant import GPTQConfig, RoundingConfig
from minigrad.quant.api import to_config
from minigrad.quant.layers import Config, Layer, chosen_layers

from ..loading.checkpoint import weighted_modules

if TYPE_CHECKING:
    from .llama import LlamaForCausalLM

_BY_INPUTS = ("o_proj", "down_proj")


def _check(model: LlamaForCausalLM, ranks: int, quant: Any) -> None:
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


def _axis(path: str, array: LazyArray, ranks: int) -> int:
    """That along which a layer's weight is cut."""
    if not path.endswith(_BY_INPUTS):
        return 0
    if isinstance(array, PackedArray) and array.kind.act_order:
        if array.shape[0] % ranks:
            raise ValueError(f"hidden_size is {array.shape[0]}, which does not divide into {ranks}")
        return 0
    if isinstance(array, PackedArray) and array.kind.grouping == "row":
        check_groups(array.kind.group_size, array.shape[1], ranks)
    return 1


def shard_model(
    model: LlamaForCausalLM, weights: Mapping[str, LazyArray], shard: Shard, quant: Any
) -> dict[str, LazyArray]:
    """Gives an unloaded model this rank's shapes, and returns the arrays to load it from."""
    _check(model, shard.group.size, quant)
    arrays = dict(weights)
    for path, module in weighted_modules(model):
        name, bias, weight = f"{path}.weight", f"{path}.bias", module.weight
        if weight.ndim != 2 or name not in arrays or arrays[name].shape != weight.shape:
            continue  # it is a norm or tied, or the loader will say what is wrong
        try:
            axis = _axis(path, arrays[name], shard.group.size)
            kept = shard.share(weight.shape[axis])
            arrays[name] = arrays[name].run(axis, kept)
        except ValueError as error:
            raise ValueError(f"cannot shard {path}: {error}") from None
        kind: dict[str, Any] = {"dtype": weight.dtype, "device": weight.device}
        if bias in arrays and arrays[bias].shape == weight.shape[:1]:
            if not axis:
                arrays[bias] = arrays[bias].run(0, kept)
                if module.bias is not None:
                    module.bias = Tensor.empty(*arrays[bias].shape, **kind)
            elif shard.group.rank:  # the ranks' results are added up, so only one has the bias
                module.bias = None
                del arrays[bias]
        weight.replace(Tensor.empty(*arrays[name].shape, **kind), allow_shape_mismatch=True)
        for part in (weight, getattr(module, "bias", None)):
            if part is not None and shard.group.size > 1:
                part._peers = shard.group
    blocks = [block for layer in model.model.layers for block in (layer.self_attn, layer.mlp)]
    for module in (model.model, *blocks):
        module.shard = shard
    return arrays
