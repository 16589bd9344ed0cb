"""A response on its way out: one JSON value, or a stream of events."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json
from starlette.types import Send

from .protocol import Refusal

_ADVICE = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}


class Output:
    """Nothing is sent before there is something to say, so an early error has its own status."""

    def __init__(self, send: Send) -> None:
        self._send, self.status = send, 0

    async def _write(
        self, status: int, headers: list[tuple[bytes, bytes]], body: bytes, last: bool
    ) -> None:
        if not self.status:
            self.status = status
            await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    async def json(self, value: Any, status: int = 200) -> None:
        body = to_json(value)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self._write(status, headers + _ADVICE.get(status, []), body, True)

    async def events(self, values: Sequence[Any], last: bool = False) -> None:
        lines = [*map(to_json, values), *[b"[DONE]"] * last]
        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await self._write(200, headers, b"".join(b"data: %s\n\n" % each for each in lines), last)

    async def refuse(self, refusal: Refusal) -> None:
        if self.status:
            await self.events([refusal.body], last=True)
        else:
            await self.json(refusal.body, refusal.status)
