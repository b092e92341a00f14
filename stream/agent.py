"""The Faust agent: hands each batch to a service, and stops for a signal or for the first error."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import AsyncIterable, Coroutine, Sequence
from typing import Any

from aiokafka.errors import KafkaError

from ..model.errors import DeepGBMError
from .faust_hooks import BatchApp, BatchSchema, Reader
from .reader import Batch
from .settings import KafkaSettings

log = logging.getLogger(__name__)
_FINISH_SECONDS = 8.0
_FETCH_BYTES = 8 * 1024 * 1024


class Agent:
    """Subclasses say what to do with a batch, and how to finish."""

    def __init__(self, kafka: KafkaSettings, group: str, topics: Sequence[str], reader: Reader) -> None:
        self.kafka = kafka
        self._loop = asyncio.get_running_loop()
        self._failure: asyncio.Future[None] = self._loop.create_future()
        self._stopping = asyncio.Event()
        self._handling = asyncio.Lock()
        self.reading = False
        self._tasks: set[asyncio.Task[None]] = set()
        self.app = BatchApp(
            group,
            broker=[f"kafka://{address}" for address in kafka.broker.split(",")],
            loop=self._loop,
            web_enabled=False,
            topic_allow_declare=False,
            topic_disable_leader=True,
            stream_buffer_maxsize=2,  # counts batches
            stream_wait_empty=False,
            stream_recovery_delay=0,
        )
        self.app.reader, self.app.on_read_error = reader, self.fail
        self.app.consumer_options = kafka.client_options() | {
            "group_id": group,
            "enable_auto_commit": False,
            "auto_offset_reset": "none",
            "isolation_level": "read_committed",
            "fetch_max_wait_ms": 50,
            "fetch_max_bytes": _FETCH_BYTES,
            "metadata_max_age_ms": 5000,
        }
        source = self.app.topic(*topics, schema=BatchSchema(key_serializer="raw"), acks=False)
        self.app.agent(source, name="deepgbm")(self._consume)

    async def begin(self) -> None:
        """Get ready. The consumer has not started yet."""

    async def handle(self, batch: Batch) -> None:
        raise NotImplementedError

    async def finish(self) -> None:
        """Leave in good order, after a signal. It is not called after an error."""

    async def _consume(self, batches: AsyncIterable[Batch]) -> None:
        async for batch in batches:
            self.reading = True
            async with self._handling:
                if not (self._stopping.is_set() or self._failure.done()):
                    # Faust would restart the agent after an error, and the batch would be lost.
                    await self._guarded(self.handle(batch))

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` beside the agent. An error in it stops the agent."""
        task = asyncio.create_task(self._guarded(work))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _guarded(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        if isinstance(error, KafkaError):
            error = DeepGBMError(f"Kafka at {self.kafka.broker} refused a request: {error}")
        if not self._failure.done():
            self._failure.set_exception(error)

    def fail_from_thread(self, error: Exception) -> None:
        self._loop.call_soon_threadsafe(self.fail, error)

    @property
    def failed(self) -> bool:
        return self._failure.done()

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, self._stopping.set)
        self.spawn(self._start())
        self.spawn(self._finish_when_told())
        await self._failure

    async def _start(self) -> None:
        await self.begin()
        await self.app.start()
        await self.app.wait_until_stopped()
        raise DeepGBMError(f"Faust stopped: {self.app.crash_reason}")

    async def _finish_when_told(self) -> None:
        await self._stopping.wait()
        try:
            async with asyncio.timeout(_FINISH_SECONDS), self._handling:
                await self.finish()
        except TimeoutError:
            raise DeepGBMError(
                f"stopped without finishing, as Kafka at {self.kafka.broker} or the model directory did not "
                "answer; the next run repeats the unfinished work"
            ) from None
        with contextlib.suppress(asyncio.InvalidStateError):
            self._failure.set_result(None)
