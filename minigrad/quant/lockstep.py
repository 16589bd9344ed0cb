"""Runs a model on many inputs a layer at a time, knowing nothing of how it is built.

Each input has a thread, which stops whenever it is about to call a watched layer. Only one thread
runs at any moment. They share the model, so what one stores there may be gone after its next stop.
"""

from __future__ import annotations

import contextlib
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

    def __init__(self, call: Callable[[], Any], weights: dict[int, Tensor], seed: int) -> None:
        """`weights` are used in place of those of the layers with these ids, without stopping.

        Runs with the same `seed` draw the same random numbers.
        """
        super().__init__(daemon=True)
        self.call, self.weights = call, weights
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

    def weight_for(self, layer: Linear, x: Tensor) -> Tensor:
        if id(layer) not in self.weights and not self._abandoned:
            self.layer, self.x = layer, x.realize()
            self._stopped.release()
            self._wait()
        if self._abandoned:
            raise _Abandoned
        return self.weights[id(layer)]


def _watched(kind: Any) -> type:
    def call(layer: Linear, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        run, own = threading.current_thread(), layer.weight
        if not isinstance(run, Run):
            return kind.__call__(layer, x, *args, **kwargs)
        layer.weight = run.weight_for(layer, x)
        try:
            return kind.__call__(layer, x, *args, **kwargs)
        finally:
            layer.weight = own

    return type(kind.__name__, (kind,), {"__call__": call})


@contextlib.contextmanager
def watching(layers: Iterable[Linear], runs: list[Run]) -> Iterator[None]:
    kinds = [(layer, type(layer)) for layer in layers]
    with _evaluating:
        try:
            for layer, kind in kinds:
                layer.__class__ = _watched(kind)
            yield
        finally:
            for run in reversed(runs):
                run.abandon()
            for layer, kind in kinds:
                layer.__class__ = kind
