"""/v1/embeddings."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
from prometheus_client import Counter

from ..sentences import Embedder
from .output import Output
from .protocol import Embedding, Refusal, too_long
from .service import Service

_BATCH, _IDLE_SECONDS = 16, 0.1


class Embeddings(Service):
    """Serves an encoder. Requests take turns, a batch at a time."""

    def __init__(self, name: str, embedder: Embedder, max_queue: int = 1024) -> None:
        super().__init__(name, embedder.tokenizer, 1 + max_queue)
        self.embedder, self.endpoints = embedder, {"/v1/embeddings": (Embedding, self._embed)}
        self._batches: queue.SimpleQueue[tuple[list[str], Future[Any]]] = queue.SimpleQueue()
        self._tokens = Counter("minigrad_prompt_tokens", "Tokens in inputs", registry=self.metrics)

    def warm_up(self) -> None:
        """The largest shape comes first, so that its capture serves the smaller ones."""
        longest = self.embedder.max_length
        for rows in (_BATCH, 1):
            for step in range(4):
                self.embedder.encode(["a " * (longest - 8 * step)] * max(rows - step, 1))

    def work(self, wanted: Callable[[], bool]) -> None:
        while wanted():
            with contextlib.suppress(queue.Empty):
                texts, result = self._batches.get(timeout=_IDLE_SECONDS)
                if result.set_running_or_notify_cancel():
                    result.set_result(self.embedder.encode(texts, batch_size=_BATCH))

    def _lengths(self, texts: list[str]) -> list[int]:
        embedder, lengths = self.embedder, []
        for number, text in enumerate(embedder.inputs(texts)):
            self.refuse_far_too_long(text, limit := embedder.max_length, "input")
            lengths.append(length := len(self.tokenizer.encode(text)))
            if length > limit:
                message = f"input {number} has {length} tokens; the model's context is {limit}"
                raise too_long(message, "input")
        return lengths

    async def _embed(self, body: Embedding, output: Output) -> None:
        texts, size = (
            [body.input] if isinstance(body.input, str) else body.input,
            self.embedder.size,
        )
        if body.dimensions not in (None, size):
            raise Refusal(400, f"dimensions: this model's vectors have {size}", "dimensions")
        if not all(texts):
            raise Refusal(400, "an input is empty", "input")
        vectors = np.zeros((len(texts), size), "<f4")
        with self.places(1):
            lengths = await asyncio.to_thread(self._lengths, texts)
            for rows in np.split(np.argsort(lengths), range(_BATCH, len(texts), _BATCH)):
                result: Future[Any] = Future()
                self._batches.put(([texts[row] for row in rows], result))
                vectors[rows] = await asyncio.wrap_future(result)
        if not np.isfinite(vectors).all():
            raise Refusal(422, "the model's output is not finite", code="output_not_finite")
        self._tokens.inc(tokens := sum(lengths))
        packed = body.encoding_format == "base64"
        values = [
            base64.b64encode(row.data).decode() if packed else row.tolist() for row in vectors
        ]
        data = [{"object": "embedding", "index": n, "embedding": x} for n, x in enumerate(values)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        await output.json({"object": "list", "data": data, "model": self.name, "usage": usage})
