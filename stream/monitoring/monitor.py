"""The HTTP routes of an agent: /metrics, /healthz, /readyz and /livez."""

import asyncio
import logging
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, Protocol
from wsgiref.simple_server import WSGIRequestHandler, make_server

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.exposition import ThreadingWSGIServer

from ...model.errors import DeepGBMError
from .health import CAUSES, Health
from .metrics import by_label

log = logging.getLogger(__name__)
PROBES = "/healthz", "/readyz", "/livez"
_WEDGED_SECONDS = 120.0  # without a turn of the event loop, before /livez fails: shorter may restart a busy process
_CONNECTION_SECONDS = 10.0  # a connection's whole life, so that a stalled caller frees its thread
_MOST_CONNECTIONS = 64  # each has a thread


class Source(Protocol):
    def collect(self) -> Iterable[Metric]: ...


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        """A line for every probe would drown the log."""


class _BoundedServer(ThreadingWSGIServer):
    """A connection has a thread, and serves one request. A socket's own timeout would start anew with each byte."""

    request_queue_size = 128

    def __init__(self, address: tuple[str, int], handler: type[WSGIRequestHandler]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self._deadlines: dict[socket.socket, float] = {}  # oldest first
        super().__init__(address, handler)

    def process_request(self, request: Any, client_address: Any) -> None:
        self._deadlines[request] = time.monotonic() + _CONNECTION_SECONDS
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self._deadlines.pop(request, None)
        super().shutdown_request(request)

    def service_actions(self) -> None:
        """Shut the connections that are too old or too many. The oldest make way, so that a probe always gets in.

        The server calls it after each new connection, and twice a second.
        """
        for newer, (connection, deadline) in enumerate(reversed(self._deadlines.copy().items())):
            if newer >= _MOST_CONNECTIONS or time.monotonic() > deadline:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class Monitor:
    def __init__(
        self,
        role: str,
        health: Health,
        obstacle: Callable[[], str | None],
        stalls_stop_work: bool = True,
        model_name: str | None = None,
    ) -> None:
        """`obstacle` says why an agent that has not stalled is not ready, if it is not."""
        self._role = role
        self._model_name = model_name
        self._health = health
        self._obstacle = obstacle
        self._sources: list[Source] = [ProcessCollector(registry=None)]
        self._stalls_stop_work = stalls_stop_work
        self.standby = False
        self.heartbeat = time.monotonic()

    def add(self, source: Source) -> None:
        self._sources.append(source)

    def collect(self) -> Iterator[Metric]:
        for family in self._families():
            if self._model_name:
                named = {"model_name": self._model_name}
                family.samples = [sample._replace(labels=sample.labels | named) for sample in family.samples]
            yield family

    def _families(self) -> Iterator[Metric]:
        stalls = self._health.stalls()
        yield by_label(GaugeMetricFamily, "deepgbm_agent", "Always 1.", "role", {self._role: 1})
        yield GaugeMetricFamily("deepgbm_ready", "1 while events are being handled.", not self.trouble("/readyz"))
        stalled: dict[str, float] = {cause: cause in stalls for cause in CAUSES}
        yield by_label(GaugeMetricFamily, "deepgbm_stalled", "1 while this holds up the work.", "cause", stalled)
        yield GaugeMetricFamily("deepgbm_standby", "1 while another learner writes the model.", self.standby)
        for source in self._sources:
            yield from source.collect()

    def serve(self, host: str, port: int) -> None:
        """Serve the routes from a thread."""
        registry = CollectorRegistry()
        registry.register(self)  # pyright: ignore[reportArgumentType]
        self._metrics = make_wsgi_app(registry)
        try:
            server = make_server(host, port, self._answer, _BoundedServer, _QuietHandler)
        except OSError as error:
            raise DeepGBMError(f"cannot serve metrics on {host}:{port}: {error.strerror}") from None
        threading.Thread(target=server.serve_forever, name="monitor", daemon=True).start()

    def trouble(self, route: str) -> str | None:
        """Why one of `PROBES` fails, if it does."""
        stalls = "\n".join(f"{cause}: {text}" for cause, text in self._health.stalls().items())
        if route == "/readyz":
            return stalls if stalls and self._stalls_stop_work else self._obstacle()
        if route == "/healthz" and stalls:
            return stalls
        if time.monotonic() - self.heartbeat > _WEDGED_SECONDS:
            return "the agent has stalled"
        return None

    async def beat(self, check: Callable[[], None] = lambda: None) -> None:
        """Once a second: show that the event loop turns, log stalls that have begun or ended, and call `check`."""
        stalls = {}
        while True:
            self.heartbeat = time.monotonic()
            told = stalls
            stalls = self._health.stalls()
            for cause in stalls.keys() - told.keys():
                log.warning("stalled (%s): %s", cause, stalls[cause])
            if told and not stalls:
                log.info("no longer stalled")
            check()
            await asyncio.sleep(1)

    def _answer(self, request: dict[str, Any], respond: Callable[..., Any]) -> Iterable[bytes]:
        """The WSGI application."""
        route = request["PATH_INFO"]
        if route == "/metrics":
            return self._metrics(request, respond)
        if route not in PROBES:
            respond("404 Not Found", [("Content-Type", "text/plain")])
            return [b"the routes are /metrics, /healthz, /readyz and /livez\n"]
        trouble = self.trouble(route)
        respond("503 Service Unavailable" if trouble else "200 OK", [("Content-Type", "text/plain")])
        return [f"{trouble or 'ok'}\n".encode(errors="replace")]
