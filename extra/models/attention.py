"""Attention for every architecture: where tokens stand, and what they see."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from minigrad import Tensor, dtypes

from ..generation.batch import Batch
from ..generation.cache import KVCache
from .decoder_config import DecoderConfig
from .layers import linear
from .packing import together


def split_heads(x: Tensor, size: int) -> Tensor:
    """From [batch, length, heads * size] to [batch, heads, length, size]."""
    return x.reshape(*x.shape[:2], -1, size).transpose(1, 2)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float = 0.0,
    scale: float | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Takes [batch, heads, length, size], and gives the heads joined: [batch, length, width].

    Keys and values may have fewer heads.
    """
    batch, _, length, _ = query.shape
    mixed = query.scaled_dot_product_attention(
        key, value, mask, dropout, scale=scale, enable_gqa=True, softcap=softcap
    )
    return mixed.transpose(1, 2).reshape(batch, length, -1)


class Positions:
    """Where `length` tokens stand in their sequences. It is made once, for all layers.

    `padding` [batch] counts the filler at the start of each row, and `real` [batch, keys] says
    which keys can be seen. `ids` [batch, length] gives each token's position outright, and a 0 in
    it starts another sequence. In generation, a `batch` says all of that.
    """

    def __init__(
        self,
        config: DecoderConfig,
        length: int,
        device: str,
        padding: Tensor | None = None,
        real: Tensor | None = None,
        ids: Tensor | None = None,
        batch: Batch | None = None,
    ) -> None:
        self.length, self.device, self.batch = length, device, batch
        self.config, self.padding, self.real = config, padding, real
        self._elsewhere: dict[str, Positions] = {}
        self.ids, self._together = ids, None if ids is None else together(ids, causal=True)
        places, reach = self._queries().unsqueeze(0), Tensor(length, device, dtypes.int32)
        if batch is not None:
            places, reach = batch.by_token(batch["position"]), batch.by_token(batch["reach"])
            reach = reach[:, None, :, None, None]
        elif ids is not None:
            places, reach = ids, ids.max() + 1
        elif padding is not None:
            places = places - padding.reshape(-1, 1)
        self._turns: dict[str, list[Tensor]] = {}  # by RoPE's name, the cosines and the sines
        for name, rope in config.ropes().items():
            frequencies = (
                rope.frequencies_at(reach) if rope.varies else Tensor(rope.frequencies(), device)
            )
            angles, amplitude = places[:, None, :, None, None].float() * frequencies, rope.amplitude
            turns = (angles.cos(), angles.sin())
            self._turns[name] = [
                (t if amplitude == 1 else t * amplitude).contiguous() for t in turns
            ]

    def on(self, device: str) -> Positions:
        """The same for layers that `device_map` put elsewhere."""
        if device != self.device and device not in self._elsewhere:
            given = (self.padding, self.real, self.ids, self.batch)
            moved: list[Any] = [None if each is None else each.to(device) for each in given]
            self._elsewhere[device] = Positions(self.config, self.length, device, *moved)
        return self._elsewhere.get(device, self)

    def _queries(self) -> Tensor:
        return Tensor.arange(self.length, dtype=dtypes.int32, device=self.device)

    def rotate(self, x: Tensor, rope: str = "default") -> Tensor:
        """RoPE on [batch, heads, length, size]: element i turns with element i + size / 2."""
        cos, sin = self._turns[rope]
        if (size := 2 * cos.shape[-1]) < x.shape[-1]:
            return self.rotate(x[..., :size], rope).cat(x[..., size:], dim=-1)
        halves = x.reshape(*x.shape[:-1], 2, -1)
        sign = Tensor.arange(-1, 2, 2, dtype=dtypes.int32, device=self.device).reshape(2, 1)
        turned = halves * cos + halves.flip(-2) * (sin * sign)
        return turned.reshape(x.shape).cast(x.dtype)

    def allowed(self, key_count: int, window: int | None) -> Tensor:
        """Which keys each query sees. It stays lazy, so that kernels can skip what it hides."""
        queries = self._queries().reshape(-1, 1)
        keys = Tensor.arange(key_count, dtype=dtypes.int32, device=self.device)
        allowed = keys <= queries
        if window is not None and window < key_count:
            allowed = allowed & (keys > queries - window)
        if self._together is not None:
            allowed = allowed & self._together
        if self.real is not None:
            return allowed & self.real.reshape(-1, 1, 1, key_count)
        return allowed


class Attention:
    """A decoder's attention block.

    `bias` is for queries, keys and values, and by default the config's. `norm(size)` makes a norm
    for each head's queries, and one for its keys. `rope` is one of `config.ropes()`, or None.
    """

    def __init__(
        self,
        config: DecoderConfig,
        layer: int,
        *,
        bias: bool | None = None,
        norm: Callable[[int], Any] | None = None,
        rope: str | None = "default",
        scale: float | None = None,
        softcap: float | None = None,
    ) -> None:
        self.head_dim, self.window = config.head_dim, config.window(layer)
        self.rope, self.scale, self.softcap = rope, scale, softcap
        self.dropout = config.attention_dropout
        width = config.num_attention_heads * config.head_dim
        shared_width = config.num_key_value_heads * config.head_dim
        self.add_projections(
            config,
            [width, shared_width, shared_width],
            config.attention_bias if bias is None else bias,
        )
        self.o_proj = linear(
            config, width, config.hidden_size, bias is None and config.attention_bias
        )
        self.q_norm, self.k_norm = (norm(config.head_dim) if norm else None for _ in range(2))

    def add_projections(self, config: DecoderConfig, widths: list[int], bias: bool) -> None:
        self.q_proj, self.k_proj, self.v_proj = (
            linear(config, config.hidden_size, width, bias) for width in widths
        )

    def project(self, x: Tensor) -> Iterator[Tensor]:
        """Queries, keys and values, each [batch, length, width]."""
        return (layer(x) for layer in (self.q_proj, self.k_proj, self.v_proj))

    def __call__(self, x: Tensor, positions: Positions, cache: KVCache | None = None) -> Tensor:
        # RoPE's gradient would be stored by heads, which is not how the projections read it.
        projected = (each.contiguous_backward() for each in self.project(x))
        query, key, value = (split_heads(each, self.head_dim) for each in projected)
        if self.q_norm and self.k_norm:
            query, key = self.q_norm(query), self.k_norm(key)
        if self.rope:
            query, key = positions.rotate(query, self.rope), positions.rotate(key, self.rope)
        mix = functools.partial(
            attend, dropout=self.dropout, scale=self.scale, softcap=self.softcap
        )
        if cache is not None and positions.batch is not None:
            return self.o_proj(cache.attend(query, key, value, positions.batch, mix))
        return self.o_proj(mix(query, key, value, positions.allowed(key.shape[2], self.window)))
