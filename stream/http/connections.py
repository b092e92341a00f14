"""Bounds the server's connections in number, and in the time that it waits for a caller.

A connection is waiting while the server has no request of it in hand: before its headers have come, and after an
answer. Only a waiting one is ever closed here.
"""

import asyncio
import resource
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, cast

from aiohttp import web
from aiohttp.typedefs import Handler

HEADER_SECONDS = 10  # for the caller to send a request's headers
READ_SECONDS = 30  # for the caller to take an answer
IDLE_SECONDS = 75  # above the 60 s after which most proxies close a connection themselves


class _Wait(NamedTuple):
    since: int  # both by `Connections._now`
    until: int


class Connections:
    def __init__(self, most: int) -> None:
        """Allow up to `most` connections. It raises the limit on open files, and leaves half for other uses."""
        _, allowed = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # macOS refuses "unlimited"
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, allowed))
        self._most = min(most, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)  # the outbox needs files too
        self._open: set[asyncio.Transport] = set()
        # Those with no request in hand, the longest waiting first.
        self._waiting: dict[asyncio.Transport, _Wait] = {}
        self._now = 0  # seconds in which the event loop turned, so that a pause of the server is no caller's fault

    def opened(self, transport: asyncio.Transport) -> None:
        """Note a new connection.

        At the limit the longest waiting makes way, so stalled callers cannot shut out others.
        """
        self._open.add(transport)
        self._waiting[transport] = _Wait(self._now, self._now + HEADER_SECONDS)
        if len(self._open) > self._most:
            self.abort(next(iter(self._waiting)))

    def received(self, transport: asyncio.Transport) -> None:
        """Bytes have come, so an idle connection now has only the time for headers. Further bytes gain it no more."""
        if wait := self._waiting.get(transport):
            self._waiting[transport] = _Wait(wait.since, min(wait.until, self._now + HEADER_SECONDS))

    def closed(self, transport: asyncio.Transport) -> None:
        self._open.discard(transport)
        self._waiting.pop(transport, None)

    def abort(self, transport: asyncio.Transport) -> None:
        self.closed(transport)
        transport.abort()  # `close` would wait for the caller to read

    @web.middleware
    async def track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """The middleware that keeps a connection from counting as waiting while its request is handled."""
        transport = request.transport
        if not transport:
            return await handler(request)
        self._waiting.pop(transport, None)
        try:
            return await handler(request)
        finally:
            if transport in self._open:
                self._waiting[transport] = _Wait(self._now, self._now + IDLE_SECONDS)

    async def time_out(self) -> None:
        """Each second, close the connections that have waited too long, or whose callers do not read their answers."""
        while True:
            await asyncio.sleep(1)
            self._now += 1
            for transport, wait in list(self._waiting.items()):
                answer_unread = self._now > wait.since + READ_SECONDS and transport.get_write_buffer_size()
                if self._now > wait.until or answer_unread:
                    self.abort(transport)

    def protocol(self, inner: Callable[[], asyncio.Protocol]) -> Callable[[], asyncio.Protocol]:
        """A factory for `create_server`, around aiohttp's."""
        return lambda: _Tracked(inner(), self)


class _Tracked(asyncio.Protocol):
    """Passes everything on to aiohttp's protocol, and tells `Connections` of it."""

    _transport: asyncio.Transport

    def __init__(self, inner: asyncio.Protocol, connections: Connections) -> None:
        self._inner = inner
        self._connections = connections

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
