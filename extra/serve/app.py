"""The routes, the checks that every request passes, and the server's life."""

from __future__ import annotations

import asyncio
import collections
import gc
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import prometheus_client
import uvicorn
from prometheus_client.core import CounterMetricFamily, Metric
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from .output import Output
from .protocol import Refusal
from .service import Service

MOST_BYTES = 4 << 20  # in a body
_BODY_SECONDS, _GRACE_SECONDS = 60, 10
_POSTED = ("/v1/completions", "/v1/chat/completions", "/v1/embeddings")
# The engine lets go of the interpreter at each call of the driver, and must soon have it back.
_SWITCH_SECONDS = 5e-5


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes any that is free."""
    if not 0 <= port < 1 << 16:
        raise ValueError(f"a port is from 0 to 65535, not {port}")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


async def _body(request: Request) -> bytes:
    data, stated = bytearray(), request.headers.get("content-length", "0")
    too_large = Refusal(413, f"the body is larger than {MOST_BYTES} bytes", code="body_too_large")
    if int(stated) > MOST_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in request.stream():
                data += part
                if len(data) > MOST_BYTES:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, f"the body took more than {_BODY_SECONDS} seconds") from None
    return bytes(data)


class Server:
    """An ASGI application, which `run` serves. With an `api_key`, all but /health needs it."""

    def __init__(self, service: Service, api_key: str | None = None) -> None:
        self.service, self._key, self._started = service, api_key, int(time.time())
        self.ready = threading.Event()
        self._statuses: collections.Counter[int] = collections.Counter()
        service.metrics.register(self)  # type: ignore[arg-type]
        prometheus_client.ProcessCollector(registry=service.metrics)
        routes = [
            Route("/health", self._health),
            Route("/metrics", self._metrics),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            *(Route(path, _Endpoint(self._post), methods=["POST"]) for path in _POSTED),
        ]
        self._routes = Starlette(routes=routes, exception_handlers={HTTPException: _not_routed})
        self._routes.router.redirect_slashes = False
        config = uvicorn.Config(
            self,
            lifespan="off",
            ws="none",
            log_level="warning",
            server_header=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        self._http = uvicorn.Server(config)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if self._key is not None and scope["path"] != "/health":
            if not (
                scheme.lower() == b"bearer" and secrets.compare_digest(key, self._key.encode())
            ):
                self._statuses[401] += 1
                refusal = Refusal(401, "the API key is wrong or missing", code="invalid_api_key")
                return await Output(send).refuse(refusal)
        await self._routes(scope, receive, send)

    def collect(self) -> Iterator[Metric]:
        meaning = "Responses to POST, and refusals of a key. 499 is for a client that hung up"
        family = CounterMetricFamily("minigrad_responses", meaning, labels=["status"])
        for status, count in sorted(self._statuses.items()):
            family.add_metric([str(status)], count)
        yield family

    async def _health(self, request: Request) -> Response:
        ready = self.ready.is_set()
        return JSONResponse({"status": "ready" if ready else "warming up"}, 200 if ready else 503)

    async def _metrics(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(self.service.metrics)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self.service.name):
            message = f"the model here is {self.service.name!r}, not {name!r:.100}"
            raise Refusal(404, message, "model", "model_not_found")

    async def _models(self, request: Request) -> Response:
        try:
            self._check_model(name := request.path_params.get("name"))
        except Refusal as refusal:
            return JSONResponse(refusal.body, refusal.status)
        model = {"id": self.service.name, "object": "model", "created": self._started}
        model["owned_by"] = "minigrad"
        return JSONResponse(model if name else {"object": "list", "data": [model]})

    async def _post(self, request: Request, output: Output) -> None:
        status = 499
        try:
            data = await _body(request)
            # After the body, all that can come is word that the client has hung up.
            answer = asyncio.ensure_future(self._answer(request.scope["path"], data, output))
            gone = asyncio.ensure_future(request.receive())
            try:
                await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
            finally:
                gone.cancel()
                answer.cancel()
            if answer.done():
                answer.result()
                status = output.status
        except ClientDisconnect:
            pass
        except Refusal as refusal:
            status = refusal.status
            await output.refuse(refusal)
        except asyncio.CancelledError:
            status = 503
            await output.refuse(Refusal(status, "the server is shutting down"))
        except Exception:
            status = 500
            await output.refuse(Refusal(status, "the server failed; its log has the cause"))
            raise
        finally:
            self._statuses[status] += 1

    async def _answer(self, path: str, data: bytes, output: Output) -> None:
        if path not in self.service.endpoints:
            served = " and ".join(self.service.endpoints)
            raise Refusal(404, f"this model answers {served}, not {path}")
        if not self.ready.is_set():
            raise Refusal(503, "the server is warming up; try again later", code="not_ready")
        kind, answer = self.service.endpoints[path]
        body = kind.parse(data)
        self._check_model(body.model)
        try:
            await answer(body, output)
        except ValueError as error:  # the library's own checks
            raise Refusal(400, str(error)) from None

    def stop(self) -> None:
        """Replies under way get a few seconds to end, unless it is called again."""
        self._http.force_exit, self._http.should_exit = self._http.should_exit, True

    def run(
        self, listener: socket.socket | None, on_ready: Callable[[], None] | None = None
    ) -> None:
        """Warms up, and runs the model on this thread until `stop`. Further ranks do not listen."""
        thread = threading.Thread(target=self._http.run, args=([listener],), name="minigrad-http")
        interval = sys.getswitchinterval()
        if self.service.leads:
            thread.start()
        try:
            self.service.warm_up()
            gc.collect()
            gc.freeze()  # a collection would otherwise walk every capture, while the device waits
            sys.setswitchinterval(_SWITCH_SECONDS)
            self.ready.set()
            if on_ready:
                on_ready()
            self.service.work(thread.is_alive)
        finally:
            self._http.should_exit = self._http.force_exit = True
            if thread.is_alive():
                thread.join()
            sys.setswitchinterval(interval)
            gc.unfreeze()


class _Endpoint:
    """Starlette gives a class, unlike a function, the means to send its own response."""

    def __init__(self, handle: Callable[[Request, Output], Any]) -> None:
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._handle(Request(scope, receive), Output(send))


def _not_routed(request: Request, error: Any) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path']!r:.100}"
    return JSONResponse(Refusal(error.status_code, message).body, error.status_code, error.headers)
