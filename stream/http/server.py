"""The server's life: it listens, follows the model, and finishes what is in flight when it is told to stop."""

import asyncio
import gc
import ipaddress
import logging
import signal

from aiohttp import web

from ...model.errors import DeepGBMError
from ..following import Following
from ..monitoring.health import Health
from ..monitoring.monitor import Monitor
from ..settings import KafkaSettings
from .desk import Desk
from .gate import Gate
from .routes import Routes
from .settings import ServeSettings

log = logging.getLogger(__name__)
ROLE = "server"


class Server:
    def __init__(self, following: Following, settings: ServeSettings, kafka: KafkaSettings | None) -> None:
        self._following, self._settings = following, settings
        self._health, self._stopping, self._outbox = Health(settings.stall_seconds), asyncio.Event(), None
        # Neither Kafka nor the model directory is needed for an answer, so their faults must not turn callers away.
        self._monitor = Monitor(ROLE, self._health, self._obstacle, stalls_stop_work=False)
        if kafka and settings.events:
            from .outbox import Outbox  # a server without --events loads no Kafka client

            self._outbox = Outbox(kafka, settings.events, settings.outbox_megabytes, self._health)
            self._monitor.add(self._outbox)
            if not following.current.model.schema.id:
                log.warning("the model was bootstrapped without --id, so late labels cannot join these events")
        self._desk, self._gate = Desk(following, self._outbox), Gate(settings)
        self._monitor.add(following)
        self._monitor.add(self._gate)

    def _obstacle(self) -> str | None:
        return "stopping" if self._stopping.is_set() else None

    async def run(self) -> None:
        settings = self._settings
        self._following.session().warm_up()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        runner = await self._listen()
        work = [self._following.follow(self._health, settings.reload_seconds), self._monitor.beat()]
        work += [self._finish_when_told(runner), *([self._outbox.run()] if self._outbox else [])]
        gc.freeze()  # a collection would walk every module's objects again and again
        ended, _ = await asyncio.wait(map(asyncio.create_task, work), return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()

    async def _listen(self) -> web.AppRunner:
        settings = self._settings
        app = web.Application(middlewares=[self._gate.admit], client_max_size=int(settings.max_body_megabytes * 2**20))
        app.add_routes(Routes(self._desk, self._following, self._monitor).table())
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, settings.host, settings.port, backlog=1024).start()
        except OSError as error:
            raise DeepGBMError(f"cannot listen on {settings.host}:{settings.port}: {error.strerror}") from None
        if settings.metrics_port not in (None, settings.port):
            self._monitor.serve(settings.metrics_host, settings.metrics_port or 0)
        if not settings.token and not all(ipaddress.ip_address(host).is_loopback for host, *_ in runner.addresses):
            log.warning("anyone who reaches %s may call the model; --token would ask them for one", settings.host)
        log.info("serving version %d on %s:%d", self._following.current.header.version, settings.host, settings.port)
        return runner

    async def _finish_when_told(self, runner: web.AppRunner) -> None:
        await self._stopping.wait()
        self._gate.closing = True
        try:
            async with asyncio.timeout(self._settings.stop_seconds):
                for site in list(runner.sites):
                    await site.stop()
                while self._gate.in_hand:  # aiohttp's own shutdown would no longer read their bodies
                    await asyncio.sleep(0.005)
                await runner.cleanup()
                await self._following.keep_threshold()
                if self._outbox:
                    await self._outbox.emptied()
        except TimeoutError:
            held = self._outbox.held if self._outbox else 0
            raise DeepGBMError(
                f"stopped after --stop-seconds, with {self._gate.in_hand:,} requests unanswered "
                f"and {held:,} answered events not published"
            ) from None
