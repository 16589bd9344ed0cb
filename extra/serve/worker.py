"""The engine's thread. The event loop sends it requests, and hears which of them have news."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import queue
import time
from collections.abc import Callable, Iterator, Sequence

from minigrad.distributed.job import job

from ..generation import Engine, Request

_IDLE_SECONDS = 0.1
# The event loop takes the interpreter from the engine, so it is given no more than this many
# pieces a second to send. Beyond that, each piece holds several tokens.
_PIECES = 1000
# A number with a request adds it, and without one cancels it.
Order = tuple[int, Request | None]


class Listener:
    """One response. If it is not `eager`, it hears only of requests that have ended."""

    def __init__(self, eager: bool) -> None:
        self.eager, self.news = eager, asyncio.Event()
        self.first_token: float | None = None  # its time


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.engine, self._numbers = engine, itertools.count()
        self._orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
        self._listeners: dict[Request, Listener] = {}  # the event loop's
        self._behind: dict[Listener, None] = {}  # they have news, the oldest first
        self._loop: asyncio.AbstractEventLoop | None = None

    @contextlib.contextmanager
    def running(
        self, requests: Sequence[Request], listener: Listener
    ) -> Iterator[Callable[[Request], None]]:
        """Adds the requests, and cancels them at the end. It gives a way to cancel one earlier."""
        self._loop, numbers = asyncio.get_running_loop(), dict[Request, int]()

        def cancel(request: Request) -> None:
            if self._listeners.pop(request, None):
                self._orders.put((numbers[request], None))

        for request in requests:
            self._listeners[request], numbers[request] = listener, next(self._numbers)
            self._orders.put((numbers[request], request))
        try:
            yield cancel
        finally:
            self._behind.pop(listener, None)
            for request in requests:
                cancel(request)

    def _tell(self, news: list[Request], now: float, seconds: float) -> None:
        """Listeners take turns, so that the loop's work after a step is a small part of a step."""
        for request in news:
            if listener := self._listeners.get(request):
                if request.finish or (listener.eager and not listener.first_token):
                    listener.news.set()
                elif listener.eager:
                    self._behind[listener] = None
                listener.first_token = listener.first_token or now
        for listener in list(self._behind)[: math.ceil(seconds * _PIECES)]:
            del self._behind[listener]
            listener.news.set()

    def _next_orders(self, wanted: Callable[[], bool]) -> list[Order] | None:
        """None is the order to stop. Every rank gets those of the first, so all take one course."""
        group, orders = self.engine.model.group, list[Order]()
        if leads := not (group and group.rank):
            with contextlib.suppress(queue.Empty):
                while True:
                    orders.append(self._orders.get(not (orders or self.engine.busy), _IDLE_SECONDS))
        given = orders if leads and wanted() else None
        return job().share(given) if group else given

    def work(self, wanted: Callable[[], bool]) -> None:
        engine, known = self.engine, dict[int, Request]()
        while (orders := self._next_orders(wanted)) is not None:
            for number, request in orders:
                if request:
                    known[number] = engine.add(request)
                else:
                    engine.cancel(known.pop(number))
            start, news, now = time.monotonic(), engine.step(), time.monotonic()
            if news and self._loop:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(self._tell, news, now, now - start)
