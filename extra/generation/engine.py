"""Generation for requests that come and go, with memory sized to the device."""

from __future__ import annotations

import collections
from collections.abc import Collection
from typing import Any

import numpy as np

from minigrad import Device, Tensor, dtypes

from ..token_ids import host_ids
from .decoder import Decoder, Generative, geometry_for, load_weights, on_gpu
from .request import Request, new_token_count
from .sampling import Sampling, key_of
from .scheduler import Scheduler
from .speculation import ModelDrafter, PromptDrafter

MOST_DRAFTED = 7
# The defaults on a CPU, and on a GPU.
_REQUESTS, _CONTEXT, _PAGE = (16, 256), (8192, 32768), (16, 64)
_CPU_CACHE_BYTES, _GPU_SHARE, _GPU_WORKSPACE = 1 << 30, 0.9, 2 << 30


def _require_count(name: str, value: Any, least: int, most: int) -> None:
    if value is not None and not (hasattr(value, "__index__") and least <= value <= most):
        raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}")


def most_requests(model: Generative) -> int:
    """That run at once, by default."""
    return _REQUESTS[on_gpu(model)]


def _agreed(model: Generative, number: int) -> int:
    """The least that any rank has, since all must take the same steps."""
    if not model.group:
        return number
    return min(model.group.all_gather(Tensor(np.array([number], np.int64), model.device)).tolist())


def seed_for(model: Generative, sampling: Sampling) -> int:
    """Without a seed of its own, it follows `Tensor.manual_seed`. Ranks take that of the first."""
    if not sampling.is_random:
        return 0
    seed = sampling.seed
    if seed is None:
        seed = Tensor.randint(1, high=dtypes.int32.max, device=model.device).item()
    if model.group:
        own = Tensor(np.array([int(seed) % 2**64], np.uint64).view(np.int64), model.device)
        return model.group.broadcast(own).item()
    return seed


def _affordable_tokens(*models: Generative) -> tuple[int, bool]:
    """How many positions the caches have memory for, and whether that is a hard limit."""
    costs: collections.Counter[str] = collections.Counter()
    for model in models:
        load_weights(model)
        heads, size = model.cache_heads()
        for device in model.cache_devices():
            costs[device] += 2 * heads * size * model.dtype.itemsize

    def room(device: str) -> int:
        if not device.startswith("CUDA"):
            return _CPU_CACHE_BYTES
        free = Device[device].memory_info()[0]  # type: ignore[attr-defined]
        return max(int(free * _GPU_SHARE) - _GPU_WORKSPACE, free // 2)

    tokens, device = min((room(device) // cost, device) for device, cost in costs.items())
    return tokens, device.startswith("CUDA")


class Engine(Scheduler):
    """Runs up to `max_requests` at once, of up to `context` tokens each and `cache_tokens` in all.

    `draft` is "prompt", to guess from the text's own n-grams, or a smaller model with the same
    tokenizer. The model must not change: the engine keeps its steps and its prefixes' keys.
    """

    def __init__(
        self,
        model: Generative,
        *,
        max_requests: int | None = None,
        context: int | None = None,
        cache_tokens: int | None = None,
        draft: Any = None,
        draft_tokens: int = 4,
        page_size: int | None = None,
    ) -> None:
        _require_count("max_requests", max_requests, 1, 1024)
        _require_count("context", context, 2, model.config.context)
        _require_count("cache_tokens", cache_tokens, context or 2, 1 << 30)
        _require_count("draft_tokens", draft_tokens, 1, MOST_DRAFTED)
        _require_count("page_size", page_size, 1, 1 << 16)
        if not (draft in (None, "prompt") or hasattr(draft, "next_logits")):
            raise ValueError(f"draft must be 'prompt' or a model, not {draft!r:.60}")
        helper, gpu = None if draft in (None, "prompt") else draft, on_gpu(model)
        longest = context or min(model.config.context, _CONTEXT[gpu], cache_tokens or 1 << 30)
        if not cache_tokens:
            cache_tokens, firm = _affordable_tokens(model, *filter(None, [helper]))
            cache_tokens = _agreed(model, cache_tokens)
            if firm and cache_tokens < (context or 2):
                raise MemoryError(f"the GPU has room to cache {cache_tokens} tokens, not {longest}")
            longest = min(longest, cache_tokens) if firm else longest
        self.context, seats = longest, max_requests or most_requests(model)
        geometry = geometry_for(model, seats, longest, page_size or _PAGE[gpu], cache_tokens)
        decoder = Decoder(model, geometry, draft_tokens if draft else 0)
        drafter: Any = PromptDrafter() if draft else None
        if helper:
            rows, own = decoder.checking[-1].rows, min(longest, helper.config.context)
            tokens = max(min(rows * own, cache_tokens), own)
            drafter = ModelDrafter(
                Engine(helper, max_requests=rows, context=own, cache_tokens=tokens, page_size=16)
            )
        super().__init__(model, decoder, reuse=True, drafter=drafter)

    def warm_up(self) -> None:
        """Compiles and captures every step, so that no request has to wait for that."""
        self.decoder.warm_up(self.model)
        if isinstance(self.drafter, ModelDrafter):
            self.drafter.engine.warm_up()

    def request(
        self,
        prompt: Any,
        max_new_tokens: int | None = None,
        sampling: Sampling | None = None,
        end_tokens: Collection[int] | None = None,
        key: int | None = None,
    ) -> Request:
        """A checked request that is not yet added. With a `key`, the device is not touched."""
        config, sampling = self.model.config, sampling or Sampling()
        ids = host_ids("the prompt", prompt, config.vocab_size)
        if ids.ndim != 1 or not ids.size:
            raise ValueError("the prompt is empty" if not ids.size else "expected one prompt")
        sampling.check_ids(config.vocab_size)
        count = new_token_count(max_new_tokens, len(ids), self.context)
        key = key_of(seed_for(self.model, sampling), 0, 0) if key is None else key
        ends = config.end_tokens if end_tokens is None else end_tokens
        return Request(ids.tolist(), count, sampling, key, ends)

    def submit(
        self,
        prompt: Any,
        max_new_tokens: int | None = None,
        sampling: Sampling | None = None,
        end_tokens: Collection[int] | None = None,
    ) -> Request:
        """Adds a prompt of ids. Each `step` then adds to the request's `reply`."""
        return self.add(self.request(prompt, max_new_tokens, sampling, end_tokens))
