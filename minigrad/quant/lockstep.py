"""Runs a model on many inputs a layer at a time, knowing nothing of how it is built.

Each input has a thread, which stops whenever it is about to call a watched layer. Only one thread
runs at any moment. They share the model, so what one stores there may be gone after its next stop.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from minigrad.engine.modes import ModeBlock
from minigrad.engine.randomness import Draw, random_stream
from minigrad.nn import Linear
from minigrad.tensor import Tensor

_evaluating = ModeBlock(no_grad=True, training=False)


class _Abandoned(BaseException):
    """Unwinds a model that will not be run to its end."""


class Run(threading.Thread):
    """One call of the model. While it waits, `layer` is about to be applied to `x`."""

    def __init__(
        self,
        call: Callable[[], Any],
        weights: dict[int, Tensor],
        seed: int,
        streams: dict[int, int],
    ) -> None:
        """`weights` are used in place of those of the layers with these ids, without stopping.

        Runs with the same `seed` draw the same random numbers. `sums` has the outputs so far of the
        layers of each of the residual `streams`.
        """
        super().__init__(daemon=True)
        self.call, self.weights, self.streams = call, weights, streams
        self.sums: dict[int, Tensor] = {}
        self._draw = Draw(random_stream.next.seeding, seed, 0)
        self.layer: Linear | None = None
        self.x: Tensor | None = None
        self._error: BaseException | None = None
        self._abandoned = False
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)

    def run(self) -> None:
        try:
            self._wait()
            with _evaluating:
                self.call()
        except BaseException as error:
            self._error = error
        self.layer = self.x = None
        self._stopped.release()

    def _wait(self) -> None:
        self._go.acquire()
        if self._abandoned:
            raise _Abandoned

    def advance(self) -> None:
        """Lets the model go on to the next watched layer that has no weight yet, or to its end."""
        if self.ident is None:
            self.start()
        outside, random_stream.next = random_stream.next, self._draw
        try:
            self._go.release()
            self._stopped.acquire()
        finally:
            self._draw, random_stream.next = random_stream.next, outside
        if self._error:
            raise self._error

    def abandon(self) -> None:
        self._abandoned = True
        self._go.release()
        if self.ident is not None:
            self.join()

    def _weight_for(self, layer: Linear, x: Tensor) -> Tensor:
        if id(layer) not in self.weights and not self._abandoned:
            self.layer, self.x = layer, x.realize(*self.sums.values())
            self._stopped.release()
            self._wait()
        if self._abandoned:
            raise _Abandoned
        return self.weights[id(layer)]

    def apply(self, layer: Linear, x: Tensor, call: Callable[[], Tensor]) -> Tensor:
        with standing_in([(layer, self._weight_for(layer, x))]):
            y = call()
        if (stream := self.streams.get(id(layer))) is not None:
            self.sums[stream] = y.float() + self.sums.get(stream, 0)
        return y


@contextlib.contextmanager
def intercepting(layers: Iterable[Any], handle: Callable[..., Any]) -> Iterator[None]:
    """A call of one of the layers becomes `handle(layer, its own call, *arguments)`."""

    @functools.cache
    def intercepted(kind: Any) -> type:
        def call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            return handle(layer, functools.partial(kind.__call__, layer), *args, **kwargs)

        return type(kind.__name__, (kind,), {"__call__": call})

    kinds: list[tuple[Any, Any]] = [(layer, type(layer)) for layer in layers]
    try:
        for layer, kind in kinds:
            layer.__class__ = intercepted(kind)
        yield
    finally:
        for layer, kind in kinds:
            layer.__class__ = kind


@contextlib.contextmanager
def standing_in(weights: Iterable[tuple[Linear, Tensor]]) -> Iterator[None]:
    """Gives each layer another weight for a while."""
    with contextlib.ExitStack() as stack:
        for layer, weight in weights:
            stack.callback(setattr, layer, "weight", layer.weight)
            layer.weight = weight
        yield


def _stop(layer: Linear, call: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    run, own = threading.current_thread(), functools.partial(call, x, *args, **kwargs)
    return run.apply(layer, x, own) if isinstance(run, Run) else own()


@contextlib.contextmanager
def watching(layers: Iterable[Linear], runs: list[Run]) -> Iterator[None]:
    with _evaluating, intercepting(layers, _stop):
        try:
            yield
        finally:
            for run in reversed(runs):
                run.abandon()
