"""Llama (Touvron et al., 2023), Mistral and Qwen2, with Hugging Face's attribute paths."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from minigrad import Context, Device, Tensor, dtypes, nn
from minigrad.distributed import Group
from minigrad.distributed.placement import (
    DeviceMap,
    Limits,
    device_named,
    place_weights,
    weight_bytes,
)
from minigrad.distributed.sharding import Shard, Whole
from minigrad.dtype import DType, DTypeLike, least_upper_dtype, to_dtype
from minigrad.ir.symbol import Symbol
from minigrad.quant import quantize_

from ..generation import Generative
from ..loading.checkpoint import load_weights, open_checkpoint, save_checkpoint
from ..loading.hub import Source, resolve
from ..loading.weights import check_loadable
from ..token_ids import device_ids
from .activations import ACTIVATIONS
from .llama_config import LlamaConfig
from .llama_parallel import for_shards, shard_model

__all__ = ["LlamaConfig", "LlamaForCausalLM"]


class Cache(NamedTuple):
    """One layer's keys and values, each [batch, key-value heads, capacity, head size]."""

    keys: Tensor
    values: Tensor


class Positions:
    """Where `length` tokens stand in their sequences. It is made once, for all layers.

    `padding` [batch] counts the filler at the start of each row. `real` [batch, keys], if given,
    says which keys can be seen, in its stead.
    """

    def __init__(
        self,
        config: LlamaConfig,
        length: int,
        device: str,
        start: int | Symbol = 0,
        padding: Tensor | None = None,
        real: Tensor | None = None,
    ) -> None:
        self.length, self.device, self.start = length, device, start
        self.config, self.padding, self.real = config, padding, real
        self._elsewhere: dict[str, Positions] = {}
        places = self._queries().reshape(1, 1, length, 1, 1)
        if padding is not None:
            places = places - padding.reshape(-1, 1, 1, 1, 1)
        angles = places.float() * Tensor(config.rope_frequencies(), device)
        self.cos, self.sin = angles.cos().contiguous(), angles.sin().contiguous()

    def on(self, device: str) -> Positions:
        """The same for layers that `device_map` put elsewhere."""
        if device != self.device and device not in self._elsewhere:
            masks = (
                None if each is None else each.to(device) for each in (self.padding, self.real)
            )
            self._elsewhere[device] = Positions(
                self.config, self.length, device, self.start, *masks
            )
        return self._elsewhere.get(device, self)

    def _queries(self) -> Tensor:
        offsets = Tensor.arange(self.length, dtype=dtypes.int32, device=self.device)
        return offsets + Tensor(self.start, self.device, dtypes.int32)

    def rotate(self, x: Tensor) -> Tensor:
        """RoPE on [batch, heads, length, size]: element i turns with element i + size / 2."""
        halves = x.reshape(*x.shape[:-1], 2, -1)
        sign = Tensor.arange(-1, 2, 2, dtype=dtypes.int32, device=self.device).reshape(2, 1)
        turned = halves * self.cos + halves.flip(-2) * (self.sin * sign)
        return turned.reshape(x.shape).cast(x.dtype)

    def allowed(self, key_count: int, window: int | None) -> Tensor:
        """Which keys each query sees. It stays lazy, so that kernels can skip what it hides."""
        queries = self._queries().reshape(-1, 1)
        keys = Tensor.arange(key_count, dtype=dtypes.int32, device=self.device)
        allowed = keys <= queries
        if window is not None and window < key_count:
            allowed = allowed & (keys > queries - window)
        if self.real is not None:
            return allowed & self.real.reshape(-1, 1, 1, key_count)
        if self.padding is not None:
            return allowed & (keys >= self.padding.reshape(-1, 1, 1, 1))
        return allowed


def _normalize(norm: nn.RMSNorm, hidden: Tensor) -> Tensor:
    """The residual stream may be wider than the weights; what leaves a norm is not."""
    return norm(hidden.to(norm.weight.device)).cast(norm.weight.dtype)


class LlamaAttention:
    shard = Whole()

    def __init__(self, config: LlamaConfig, layer: int) -> None:
        self.head_dim, self.window = config.head_dim, config.window(layer)
        width = config.num_attention_heads * config.head_dim
        shared_width = config.num_key_value_heads * config.head_dim
        qwen = config.model_type == "qwen2"
        self.q_proj = nn.Linear(config.hidden_size, width, qwen or config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, shared_width, qwen or config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, shared_width, qwen or config.attention_bias)
        self.o_proj = nn.Linear(width, config.hidden_size, config.attention_bias and not qwen)

    def __call__(self, x: Tensor, positions: Positions, cache: Cache | None = None) -> Tensor:
        (batch, length, _), x = x.shape, self.shard.enter(x)
        query, key, value = (
            project(x).reshape(batch, length, -1, self.head_dim).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = positions.rotate(query), positions.rotate(key)
        if cache is not None:
            new = slice(positions.start, positions.start + length)
            cache.keys[:, :, new], cache.values[:, :, new] = key, value
            key, value = cache
        allowed = positions.allowed(key.shape[2], self.window)
        mixed = query.scaled_dot_product_attention(key, value, attn_mask=allowed, enable_gqa=True)
        return self.shard.leave(self.o_proj, mixed.transpose(1, 2).reshape(batch, length, -1))


class LlamaMLP:
    shard = Whole()

    def __init__(self, config: LlamaConfig) -> None:
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, config.mlp_bias)
        self.activation = config.hidden_act

    def __call__(self, x: Tensor) -> Tensor:
        x, activate = self.shard.enter(x), ACTIVATIONS[self.activation]
        # The gate has no name: GPTQ stops here for every input, and a named tensor would be stored.
        return self.shard.leave(self.down_proj, activate(self.gate_proj(x)) * self.up_proj(x))


class LlamaDecoderLayer:
    def __init__(self, config: LlamaConfig, layer: int) -> None:
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = LlamaAttention(config, layer)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = LlamaMLP(config)

    @property
    def device(self) -> str:
        return self.input_layernorm.weight.device

    def __call__(self, hidden: Tensor, positions: Positions, cache: Cache | None = None) -> Tensor:
        hidden, positions = hidden.to(self.device), positions.on(self.device)
        hidden = hidden + self.self_attn(_normalize(self.input_layernorm, hidden), positions, cache)
        return hidden + self.mlp(_normalize(self.post_attention_layernorm, hidden))


class LlamaModel:
    shard = Whole()

    def __init__(self, config: LlamaConfig) -> None:
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = [LlamaDecoderLayer(config, i) for i in range(config.num_hidden_layers)]
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def __call__(self, input_ids: Any, attention_mask: Any = None) -> Tensor:
        """The last hidden states. Both inputs are [batch, length]; the mask is 0 at padding."""
        config, device = self.config, self.embed_tokens.weight.device
        ids = device_ids("input_ids", input_ids, config.vocab_size, device)
        if ids.ndim != 2 or not ids.numel():
            raise ValueError(f"input_ids must be [batch, length] and not empty, but is {ids!r}")
        length, context = ids.shape[1], config.max_position_embeddings
        if length > context:
            raise ValueError(f"the input has {length} tokens; the model's context is {context}")
        padding = real = None
        if attention_mask is not None:
            real = device_ids("attention_mask", attention_mask, 2, device) != 0
            if real.shape != ids.shape:
                raise ValueError(f"attention_mask is {real.shape}, but input_ids is {ids.shape}")
            padding = real.cast(dtypes.int32).argmax(1)
        positions = Positions(config, length, device, padding=padding, real=real)
        return _normalize(self.norm, self.residual(ids, positions))

    def embed(self, ids: Tensor) -> Tensor:
        """The start of the residual stream."""
        dtype = self.norm.weight.dtype
        wide = least_upper_dtype(dtype, dtypes.float32)
        embedded = self.shard.look_up(self.embed_tokens, ids)
        return embedded.cast(wide if self.config.residual_in_fp32 else dtype)

    def residual(
        self, ids: Tensor, positions: Positions, caches: list[Cache] | None = None
    ) -> Tensor:
        """The residual stream after the last layer."""
        hidden = self.embed(ids)
        for number, layer in enumerate(self.layers):
            hidden = layer(hidden, positions, caches[number] if caches else None)
        return hidden


class LlamaForCausalLM(Generative):
    """`LlamaForCausalLM(config)` has random weights, which take no memory until they are used."""

    def __init__(
        self, config: LlamaConfig, *, dtype: DTypeLike | None = None, device: str | None = None
    ) -> None:
        if not isinstance(config, LlamaConfig):
            raise TypeError(
                f"LlamaForCausalLM: expected minigrad's LlamaConfig, not {type(config)}; "
                "LlamaConfig.from_dict reads the contents of a config.json"
            )
        dtype = to_dtype(dtype or dtypes.default_float)
        if dtype not in dtypes.floats:
            raise ValueError(f"a model's dtype must be a float type, not {dtype.name}")
        self.config = config
        with Context(DEFAULT_FLOAT=dtype, DEV=Device.canonicalize(device), CPU=0, CUDA=0):
            self.model = LlamaModel(config)
            self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    @classmethod
    def from_pretrained(
        cls,
        source: Source,
        *,
        dtype: DTypeLike | None = None,
        device: str | None = None,
        quant: Any = None,
        device_map: DeviceMap = None,
        max_memory: Limits = None,
        group: Group | None = None,
    ) -> Self:
        """Loads a Hugging Face name, a folder or a file. Weights are read when first used.

        With `quant`, a config for `quantize_`, they are read and quantized now, one at a time.
        `device_map` spreads layers over devices, and with `group` this rank loads only its shard.
        """
        if group and (device_map is not None or max_memory is not None):
            raise ValueError(
                "a shard lives on its rank's device: give group or device_map, not both"
            )
        whole = device_map.get("") if isinstance(device_map, Mapping) else device_map
        device = device if whole in (None, "auto") else device_named(whole)
        checkpoint = open_checkpoint(resolve(source, check=LlamaConfig.from_dict))
        dtype = dtype or checkpoint.default_dtype(device)
        model = cls(checkpoint.config, dtype=dtype, device=device)
        arrays = checkpoint.weights
        places = place_weights(
            model,
            device_map,
            max_memory,
            device,
            lambda: weight_bytes(model, arrays, model.dtype, quant),
        )
        for name, weight in nn.state.get_state_dict(model).items():
            weight.to_(places[name])
        load_weights(model, shard_model(model, arrays, Shard(group), quant) if group else arrays)
        if quant is not None:
            quantize_(model, for_shards(quant, group) if group else quant)
        return model

    def save_pretrained(self, folder: Source, *, format: str = "minigrad") -> None:
        """Writes config.json and model.safetensors, which transformers can load too.

        For quantized weights that holds only with `format="gptq"`, or `"float"` to unpack them.
        """
        if self.group and self.group.size > 1:
            raise ValueError("save_pretrained: this rank holds only a shard of the model")
        weights = nn.state.get_state_dict(self)
        check_loadable(
            self,
            lambda fresh: LlamaForCausalLM.__init__(fresh, self.config, device=self.device),
            # Any layer loads with a bias, and adapters are refused in their own words.
            lambda name: name in weights and (name.endswith(".bias") or ".lora_" in name),
        )
        save_checkpoint(self, Path(folder).expanduser(), format)

    @property
    def dtype(self) -> DType:
        return self.model.norm.weight.dtype

    @property
    def device(self) -> str:
        return self.model.embed_tokens.weight.device

    @property
    def group(self) -> Group | None:
        return self.model.shard.group

    def __call__(self, input_ids: Any, attention_mask: Any = None) -> Tensor:
        """Logits [batch, length, vocabulary]."""
        return self._logits(self.model(input_ids, attention_mask))

    def _logits(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(self.lm_head.weight.device)
        return self.model.shard.project(self.lm_head, hidden, self.config.vocab_size).to(
            self.device
        )

    def new_caches(self, batch: int, capacity: int) -> list[Cache]:
        heads = self.config.num_key_value_heads // (self.group.size if self.group else 1)
        shape = (batch, heads, capacity, self.config.head_dim)

        def zeros(device: str) -> Tensor:
            return Tensor.zeros(*shape, dtype=self.dtype, device=device).contiguous()

        return [Cache(zeros(layer.device), zeros(layer.device)) for layer in self.model.layers]

    def next_logits(
        self,
        ids: Tensor,
        caches: list[Cache],
        start: int | Symbol,
        last: int | Symbol,
        padding: Tensor | None = None,
    ) -> Tensor:
        positions = Positions(self.config, ids.shape[1], self.device, start, padding)
        hidden = self.model.residual(ids, positions, caches)[:, last : last + 1]
        return self._logits(_normalize(self.model.norm, hidden))[:, 0]
