"""Bounds the server's connections in number, and in the time that it waits for a caller."""

import asyncio
import resource
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler

HEADER_SECONDS = 10
READ_SECONDS = 30  # for the caller to take an answer
IDLE_SECONDS = 75  # above the 60 s after which most proxies close a connection themselves


class Connections:
    def __init__(self, most: int) -> None:
        _, allowed = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # macOS refuses "unlimited"
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, allowed))
        self._most = min(most, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)  # the outbox needs files too
        self._open: set[asyncio.Transport] = set()
        # Those with no request in hand, the longest waiting first: since when, and until when.
        self._waiting: dict[asyncio.Transport, tuple[int, int]] = {}
        self._now = 0  # seconds in which the event loop turned, so that a pause of the server is no caller's fault

    def opened(self, transport: asyncio.Transport) -> None:
        """At the limit the longest waiting makes way, so that stalled callers cannot shut out the others."""
        self._open.add(transport)
        self._waiting[transport] = self._now, self._now + HEADER_SECONDS
        if len(self._open) > self._most:
            self.abort(next(iter(self._waiting)))

    def received(self, transport: asyncio.Transport) -> None:
        if times := self._waiting.get(transport):
            self._waiting[transport] = times[0], min(times[1], self._now + HEADER_SECONDS)

    def closed(self, transport: asyncio.Transport) -> None:
        self._open.discard(transport)
        self._waiting.pop(transport, None)

    def abort(self, transport: asyncio.Transport) -> None:
        self.closed(transport)
        transport.abort()  # `close` would wait for the caller to read

    @web.middleware
    async def track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not (transport := request.transport):
            return await handler(request)
        self._waiting.pop(transport, None)
        try:
            return await handler(request)
        finally:
            if transport in self._open:
                self._waiting[transport] = self._now, self._now + IDLE_SECONDS

    async def time_out(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._now += 1
            for transport, (since, until) in list(self._waiting.items()):
                if self._now > until or (self._now > since + READ_SECONDS and transport.get_write_buffer_size()):
                    self.abort(transport)

    def protocol(self, inner: Callable[[], asyncio.Protocol]) -> Callable[[], asyncio.Protocol]:
        """A factory for `create_server`, around aiohttp's."""
        return lambda: _Tracked(inner(), self)


class _Tracked(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, inner: asyncio.Protocol, connections: Connections) -> None:
        self._inner, self._connections = inner, connections

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._inner.connection_made(transport)
        self._connections.opened(self._transport)

    def data_received(self, data: bytes) -> None:
        self._connections.received(self._transport)
        self._inner.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.closed(self._transport)
        self._inner.connection_lost(exc)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()
