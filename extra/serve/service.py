"""What the server needs of a model."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import prometheus_client

from ..tokenizer import Tokenizer
from .output import Output
from .protocol import Body, Refusal, too_long

_CHARACTERS = 8  # few texts have more for each token


class Service(ABC):
    """`endpoints` has, by path, the kind of body and the coroutine that answers it."""

    endpoints: Mapping[str, tuple[type[Body], Callable[[Any, Output], Any]]]
    leads = True  # among ranks, only the first listens

    def __init__(self, name: str, tokenizer: Tokenizer, capacity: int) -> None:
        self.name, self.tokenizer, self.capacity, self._taken = name, tokenizer, capacity, 0
        self.metrics = prometheus_client.CollectorRegistry()
        tokenizer.split_special_tokens = True

    @abstractmethod
    def warm_up(self) -> None: ...

    @abstractmethod
    def work(self, wanted: Callable[[], bool]) -> None:
        """Runs the model on this thread, for as long as it is `wanted`."""

    @contextlib.contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Holds so many places, among those that run or wait."""
        if count > self.capacity:
            raise Refusal(400, f"that is {count} sequences, and the server holds {self.capacity}")
        if self._taken + count > self.capacity:
            raise Refusal(503, "the server's queue is full; try again later", code="queue_full")
        self._taken += count
        try:
            yield
        finally:
            self._taken -= count

    def refuse_far_too_long(self, text: str, context: int, param: str) -> None:
        """Going by its start, as it would take seconds to tokenize megabytes."""
        enough = _CHARACTERS * context
        while len(text) > enough:
            if len(self.tokenizer.encode(text[:enough])) > context:
                raise too_long(f"{param} has more tokens than the context of {context}", param)
            enough *= 3
