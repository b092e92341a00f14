"""The server's life: it listens, follows the model, and finishes what is in flight when it is told to stop."""

import asyncio
import gc
import ipaddress
import logging
import signal
from contextlib import suppress
from typing import TYPE_CHECKING

from aiohttp import web

from ...model.errors import DeepGBMError
from ..following import Following
from ..monitoring.health import Health
from ..monitoring.monitor import Monitor
from ..settings import KafkaSettings
from .connections import Connections
from .handler import Handler
from .middleware import Middleware
from .routes import Routes
from .settings import ServeSettings

if TYPE_CHECKING:
    from ..related.copies import RelatedCopies

log = logging.getLogger(__name__)
ROLE = "server"
# The limit on connections. It is above --max-requests, since callers' pools keep idle ones open.
_CONNECTIONS_PER_REQUEST = 4
_FEWEST_CONNECTIONS = 1024


class Server:
    def __init__(
        self,
        following: Following,
        settings: ServeSettings,
        kafka: KafkaSettings | None,
        related: "RelatedCopies | None" = None,
    ) -> None:
        self._related = related
        self._following = following
        self._settings = settings
        self._health = Health(settings.stall_seconds)
        self._stopping = asyncio.Event()
        self._outbox = None
        # Neither Kafka nor the model directory is needed for an answer, so their faults must not turn callers away.
        self._monitor = Monitor(
            ROLE, self._health, self._obstacle, stalls_stop_work=False, model_name=settings.model_name
        )
        if kafka and settings.events:
            from .outbox import Outbox  # a server without --events loads no Kafka client

            self._outbox = Outbox(kafka, settings.events, settings, following.directory, self._health)
            self._monitor.add(self._outbox)
            if not following.current.model.schema.id:
                log.warning("the model was bootstrapped without --id, so late labels cannot join these events")
        self._handler = Handler(following, self._outbox, related)
        self._middleware = Middleware(settings)
        self._connections = Connections(max(_FEWEST_CONNECTIONS, _CONNECTIONS_PER_REQUEST * settings.max_requests))
        self._monitor.add(following)
        self._monitor.add(self._middleware)
        if related:
            self._monitor.add(related.topics)

    def _obstacle(self) -> str | None:
        return "stopping" if self._stopping.is_set() else None

    async def run(self) -> None:
        """Serve until a signal has been dealt with, or until one of the server's tasks fails."""
        settings = self._settings
        self._following.session().warm_up()
        if self._related:
            await self._related.read_backlog()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        runner, listener = await self._listen()
        work = [self._following.follow(self._health, settings.reload_seconds), self._monitor.beat()]
        work += [self._finish_when_told(runner, listener), self._connections.time_out()]
        if self._outbox:
            work += [self._outbox.publish(), self._outbox.adopt_left_files()]
        if self._related:
            work.append(self._related.follow())
        gc.freeze()  # a collection would walk every module's objects again and again
        ended, _ = await asyncio.wait(map(asyncio.create_task, work), return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()

    async def _listen(self) -> tuple[web.AppRunner, asyncio.Server]:
        """Start to take requests. Returns aiohttp's runner and the listening server, which a stop must close."""
        settings = self._settings
        middlewares = [self._connections.track, self._middleware.admit]
        app = web.Application(middlewares=middlewares, client_max_size=int(settings.max_body_megabytes * 2**20))
        app.add_routes(Routes(self._handler, self._following, self._monitor).table())
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        assert runner.server
        protocol = self._connections.protocol(runner.server)
        loop = asyncio.get_running_loop()
        try:
            listener = await loop.create_server(protocol, settings.host, settings.port, backlog=1024)
        except OSError as error:
            raise DeepGBMError(f"cannot listen on {settings.host}:{settings.port}: {error.strerror}") from None
        if settings.metrics_port not in (None, settings.port):
            self._monitor.serve(settings.metrics_host, settings.metrics_port or 0)
        hosts = [ipaddress.ip_address(socket.getsockname()[0]) for socket in listener.sockets]
        if not settings.token and not all(host.is_loopback for host in hosts):
            log.warning("anyone who reaches %s may call the model; --token would ask them for one", settings.host)
        log.info("serving version %d on %s:%d", self._following.current.header.version, settings.host, settings.port)
        return runner, listener

    async def _finish_when_told(self, runner: web.AppRunner, listener: asyncio.Server) -> None:
        """After a signal: stop listening, answer the requests in hand and publish the outbox, in --stop-seconds."""
        await self._stopping.wait()
        self._middleware.closing = True
        outbox = self._outbox
        listener.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.stop_seconds):
                while self._middleware.in_hand:  # aiohttp's own shutdown would no longer read their bodies
                    await asyncio.sleep(0.005)
                await runner.cleanup()
                last_work = [self._following.keep_threshold()]
                if outbox:
                    last_work.append(outbox.drain())
                await asyncio.gather(*last_work)
        if outbox and outbox.held:
            log.warning("%d answered events stay in %s, for the next server to publish", outbox.held, outbox.path)
        if self._middleware.in_hand:
            raise DeepGBMError(f"stopped after --stop-seconds, with {self._middleware.in_hand:,} requests unanswered")
