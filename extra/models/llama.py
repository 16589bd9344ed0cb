"""Llama (Touvron et al., 2023), from which every other decoder says how it differs.

Attribute paths are Hugging Face's.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from typing import Any, Self

from minigrad import Tensor, checkpoint, dtypes, nn
from minigrad.distributed import Group
from minigrad.distributed.placement import DeviceMap, Limits
from minigrad.distributed.sharding import Shard, Whole
from minigrad.dtype import DType, DTypeLike, to_dtype
from minigrad.quant import load_adapter, quantize_

from ..generation import Generative
from ..generation.batch import Batch
from ..loading.adapters import AdapterSource, locate
from ..loading.checkpoint import load_weights, open_checkpoint
from ..loading.hub import Source
from ..loading.registry import register
from ..text_files import decode_json
from ..token_ids import IGNORED, device_ids
from .attention import Attention, KVCache, Positions
from .decoder_config import DecoderConfig
from .layers import MLP, embedding, frozen_at, linear, normalize, widened
from .packing import checked_positions
from .parallel import for_shards, shard_model
from .pretrained import Pretrained, building, home_device

__all__ = ["LlamaConfig", "LlamaForCausalLM"]


@register
@dataclasses.dataclass(kw_only=True)
class LlamaConfig(DecoderConfig):
    """The defaults are Llama-7B's. Its methods make the parts of the model."""

    model_type: str = "llama"

    title = "Llama"
    gguf_name = "llama"
    gguf_pairs = True

    def make_norm(self, size: int) -> nn.RMSNorm:
        return nn.RMSNorm(size, self.rms_norm_eps)

    def make_attention(self, layer: int) -> Any:
        return Attention(self, layer)

    def make_mlp(self, layer: int) -> Any:
        return MLP(self)

    def make_layer(self, layer: int) -> Any:
        return DecoderLayer(self, layer)

    def adjust_embeddings(self, embedded: Tensor) -> Tensor:
        return embedded

    def adjust_logits(self, logits: Tensor) -> Tensor:
        return logits

    def training_loss(
        self, cross_entropy: Callable[[], Tensor], real: Tensor | None, ranks: int
    ) -> Tensor:
        """Runs the model, and adds any loss of its own over the `real` tokens."""
        return cross_entropy()

    @classmethod
    def read(cls, settings: dict[str, Any]) -> Any:
        if cls.model_type == "llama":
            settings.pop("sliding_window", None)
        return super().read(settings)

    def to_dict(self) -> dict[str, Any]:
        settings = super().to_dict()
        if self.model_type == "llama" and self.sliding_window:  # which transformers would ignore
            settings |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
        return settings


class DecoderLayer:
    def __init__(self, config: LlamaConfig, layer: int) -> None:
        self.input_layernorm = config.make_norm(config.hidden_size)
        self.self_attn = config.make_attention(layer)
        self.post_attention_layernorm = config.make_norm(config.hidden_size)
        self.mlp = config.make_mlp(layer)

    @property
    def device(self) -> str:
        return self.input_layernorm.weight.device

    def __call__(
        self, hidden: Tensor, positions: Positions, cache: KVCache | None = None
    ) -> Tensor:
        hidden = hidden + self.self_attn(normalize(self.input_layernorm, hidden), positions, cache)
        return hidden + self.mlp(normalize(self.post_attention_layernorm, hidden))


class LlamaModel:
    shard = Whole()  # of the vocabulary
    gradient_checkpointing = False

    def __init__(self, config: LlamaConfig) -> None:
        self.config = config
        self.embed_tokens = embedding(config, config.vocab_size)
        self.layers = [config.make_layer(i) for i in range(config.num_hidden_layers)]
        self.norm = config.make_norm(config.hidden_size)

    def __call__(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        *,
        position_ids: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        """The last hidden states. Each input is [batch, length]; the mask is 0 at padding.

        A row may hold several sequences, each with `position_ids` that start at 0. In place of the
        ids, `inputs_embeds` [batch, length, hidden size] may give what `embed` would.
        """
        start = self._start(input_ids, attention_mask, position_ids, inputs_embeds)
        return normalize(self.norm, self.residual(*start))

    def _start(
        self, input_ids: Any, attention_mask: Any, position_ids: Any, inputs_embeds: Tensor | None
    ) -> tuple[Tensor, Positions]:
        config, device = self.config, self.embed_tokens.weight.device
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("give one of input_ids and inputs_embeds")
        if inputs_embeds is None:
            ids = device_ids("input_ids", input_ids, config.vocab_size, device)
            if ids.ndim != 2 or not ids.numel():
                raise ValueError(f"input_ids must be [batch, length] and not empty, but is {ids!r}")
            hidden = self.embed(ids)
        else:
            hidden = self._given(inputs_embeds).to(device)
            ids = hidden[..., 0]  # only its shape counts
        length, context = ids.shape[1], config.context
        if position_ids is not None:
            position_ids = checked_positions(position_ids, ids, context)
        elif length > context:
            raise ValueError(f"the input has {length} tokens; the model's context is {context}")
        padding = real = None
        if attention_mask is not None:
            real = device_ids("attention_mask", attention_mask, 2, device) != 0
            if real.shape != ids.shape:
                raise ValueError(f"attention_mask is {real.shape}, but input_ids is {ids.shape}")
            padding = real.cast(dtypes.int32).argmax(1)
        positions = Positions(config, length, device, padding=padding, real=real, ids=position_ids)
        return hidden, positions

    def _given(self, embedded: Any) -> Tensor:
        embedded = embedded if isinstance(embedded, Tensor) else Tensor(embedded)
        if embedded.shape[2:] != (self.config.hidden_size,) or not embedded.numel():
            size = self.config.hidden_size
            raise ValueError(f"inputs_embeds must be [batch, length, {size}], not {embedded!r}")
        return embedded.cast(self.norm.weight.dtype)

    def embed(self, ids: Tensor) -> Tensor:
        """What the first layer reads for these ids."""
        rows = self.shard.look_up(self.embed_tokens, ids)
        rows = frozen_at(self.config.pad_token_id, ids, rows).cast(self.norm.weight.dtype)
        return self.config.adjust_embeddings(rows)

    def residual(
        self,
        hidden: Tensor,
        positions: Positions,
        caches: list[KVCache] | None = None,
        inputs: list[Tensor] | None = None,
    ) -> Tensor:
        """The residual stream after the last layer. `inputs` receives what each layer reads."""
        hidden = widened(hidden) if self.config.residual_in_fp32 else hidden
        for number, layer in enumerate(self.layers):
            if inputs is not None:
                inputs.append(hidden)
            device = getattr(layer, "device", hidden.device)  # a layer may have been wrapped
            call = checkpoint(layer) if self.gradient_checkpointing and not caches else layer
            hidden = call(
                hidden.to(device), positions.on(device), caches[number] if caches else None
            )
        return hidden


class LlamaForCausalLM(Pretrained, Generative):
    """`LlamaForCausalLM(config)` has random weights, which take no memory until they are used."""

    config: LlamaConfig

    def __init__(
        self, config: LlamaConfig, *, dtype: DTypeLike | None = None, device: str | None = None
    ) -> None:
        if not isinstance(config, LlamaConfig):
            raise TypeError(
                f"LlamaForCausalLM: expected minigrad's LlamaConfig, not {type(config)}; "
                "LlamaConfig.from_dict reads the contents of a config.json"
            )
        if config.model_type != type(config).model_type:  # it was set later, and chooses the class
            config = dataclasses.replace(config)
        with building(_float_type(dtype or dtypes.default_float), device):
            self._build(config)

    def _build(self, config: LlamaConfig) -> None:
        self.config, self.model = config, LlamaModel(config)
        self.lm_head = linear(config, config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    @classmethod
    def from_pretrained(
        cls,
        source: Source,
        *,
        revision: str | None = None,
        dtype: DTypeLike | None = None,
        device: str | None = None,
        quant: Any = None,
        device_map: DeviceMap = None,
        max_memory: Limits = None,
        group: Group | None = None,
        adapter: AdapterSource = None,
    ) -> Self:
        """Loads a Hugging Face name, a folder or a file. Weights are read when first used.

        With `quant`, a config for `quantize_`, they are read and quantized now, one at a time.
        `device_map` spreads layers over devices, and with `group` this rank loads only its shard.
        `adapter` is peft's, by default the one in the model's folder. With False there is none.
        """
        if group and (device_map is not None or max_memory is not None):
            raise ValueError(
                "a shard lives on its rank's device: give group or device_map, not both"
            )
        device = home_device(device, device_map)
        found = locate(source, LlamaConfig, revision, adapter)
        if found.adapter and group and group.size > 1:
            raise ValueError(
                f"a shard cannot take the adapter {found.adapter}: call merge_lora in one process, "
                "and save that model"
            )
        stored = open_checkpoint(found.model, LlamaConfig)
        wanted = _float_type(dtype or stored.default_dtype(device))
        model, arrays = cls._prepare(
            stored, stored.config, cls, wanted, device, quant, device_map, max_memory
        )
        load_weights(model, shard_model(model, arrays, Shard(group), quant) if group else arrays)
        if quant is not None:
            quantize_(model, for_shards(quant, group) if group else quant)
        if found.adapter:
            load_adapter(model, found.adapter)
        model.name_or_path, model.revision = found.name, found.revision
        return model

    def save_pretrained(self, folder: Source, *, format: str = "minigrad") -> None:
        if self.group and self.group.size > 1:
            raise ValueError("save_pretrained: this rank holds only a shard of the model")
        super().save_pretrained(folder, format=format)

    def stored_settings(self) -> dict[str, Any]:
        tied = self.lm_head.weight is self.model.embed_tokens.weight
        return {**self.config.to_dict(), "tie_word_embeddings": tied}

    def carried_files(self) -> dict[str, bytes]:
        files = self._from_origin(("generation_config.json",))
        for name, contents in files.items():
            settings = decode_json(contents, name)
            theirs = LlamaConfig(eos_token_id=settings.get("eos_token_id")).end_tokens
            if set(theirs) - set(self.config.end_tokens):  # they were taken out after loading
                settings["eos_token_id"] = [int(token) for token in self.config.end_tokens]
                files[name] = json.dumps(settings, indent=2).encode()
        return files

    def gradient_checkpointing_enable(self) -> None:
        """From now on a backward pass keeps each layer's input, and computes the rest again."""
        self.model.gradient_checkpointing = True

    def gradient_checkpointing_disable(self) -> None:
        self.model.gradient_checkpointing = False

    @property
    def dtype(self) -> DType:
        return self.model.norm.weight.dtype

    @property
    def device(self) -> str:
        return self.model.embed_tokens.weight.device

    @property
    def group(self) -> Group | None:
        return self.model.shard.group

    def __call__(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        *,
        position_ids: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        """Logits [batch, length, vocabulary]."""
        others: dict[str, Any] = {"position_ids": position_ids, "inputs_embeds": inputs_embeds}
        return self._logits(self.model(input_ids, attention_mask, **others))

    def hidden_states(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        *,
        position_ids: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> list[Tensor]:
        """The input of each layer, and then that of `lm_head`, as transformers lists them."""
        states: list[Tensor] = []
        start = self.model._start(input_ids, attention_mask, position_ids, inputs_embeds)
        last = self.model.residual(*start, inputs=states)
        return [*states, normalize(self.model.norm, last)]

    def loss(
        self,
        input_ids: Any = None,
        labels: Any = None,
        *,
        attention_mask: Any = None,
        position_ids: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        """The mean cross-entropy of each label, given the tokens before it, in float32.

        `labels` are by default the ids. Left out are those of -100, the padding, and the first of
        each sequence.
        """
        if labels is None and input_ids is None:
            raise ValueError("loss: inputs_embeds need labels")
        words, device, real = self.config.vocab_size, self.device, None
        given = device_ids(
            "labels", input_ids if labels is None else labels, words, device, IGNORED
        )
        if attention_mask is not None:
            real = device_ids("attention_mask", attention_mask, 2, device) != 0

        def cross_entropy() -> Tensor:
            logits = self(
                input_ids, attention_mask, position_ids=position_ids, inputs_embeds=inputs_embeds
            )
            if given.shape != logits.shape[:2]:
                raise ValueError(f"labels is {given.shape}, but the input is {logits.shape[:2]}")
            following = given[:, 1:].cast(dtypes.int32)
            if real is not None:
                following = (real[:, :-1] & real[:, 1:]).where(following, IGNORED)
            if position_ids is not None:
                places = checked_positions(position_ids, given, self.config.context)
                following = (places[:, 1:] > 0).where(following, IGNORED)
            following = following.pad((None, (0, 1)), value=IGNORED)
            return widened(logits).sparse_categorical_crossentropy(following, IGNORED)

        return self.config.training_loss(cross_entropy, real, self.group.size if self.group else 1)

    def _logits(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(self.lm_head.weight.device)
        logits = self.model.shard.project(self.lm_head, hidden, self.config.vocab_size)
        return self.config.adjust_logits(logits).to(self.device)

    def cache_devices(self) -> list[str]:
        return [layer.device for layer in self.model.layers]

    def cache_windows(self) -> list[int | None]:
        blocks = (getattr(layer, "self_attn", None) for layer in self.model.layers)  # or wrapped
        return [getattr(each, "window", self.config.window(n)) for n, each in enumerate(blocks)]

    def cache_heads(self) -> tuple[int, int]:
        ranks = self.group.size if self.group else 1
        return self.config.num_key_value_heads // ranks, self.config.head_dim

    def logits_dtype(self) -> DType:
        logits = Tensor.zeros(1, 1, self.config.vocab_size, dtype=self.dtype, device=self.device)
        return self.config.adjust_logits(logits).dtype

    def next_logits(self, ids: Tensor, caches: list[KVCache], batch: Batch) -> Tensor:
        positions = Positions(self.config, ids.shape[1], self.device, batch=batch)
        hidden = self.model.residual(self.model.embed(ids), positions, caches)
        return self._logits(normalize(self.model.norm, batch.wanted(hidden)))[:, 0]


def _float_type(dtype: DTypeLike) -> DType:
    if (dtype := to_dtype(dtype)) not in dtypes.floats:
        raise ValueError(f"a model's dtype must be a float type, not {dtype.name}")
    return dtype
