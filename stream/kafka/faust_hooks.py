"""Every use of Faust's non-public parts. They make one Faust event of each fetched batch.

Faust's own path costs some 200 µs a record, reads aborted transactions, commits what the agent has not
finished, and seeks to the group's offsets, where a learner must seek to its version's.
"""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from . import faust_import  # noqa: F401  # isort: skip

import faust
from aiokafka import AIOKafkaConsumer
from faust.transport.drivers import aiokafka as driver
from faust.types import TP
from faust.types.tuples import ConsumerMessage

from . import retriable, unpacking
from .reader import Batch

T = TypeVar("T")
_FAUST_LOG = logging.getLogger("faust")  # else a subclass would log as this module
_LONGEST_WAIT_SECONDS = 0.1  # for the agent, which never hears of a batch that Faust drops in a rebalance


class Reader(Protocol):
    """What chooses the partitions and fetches the batches. It runs on Faust's consumer thread."""

    def assign(self, consumer: AIOKafkaConsumer) -> None: ...
    async def poll(self, consumer: AIOKafkaConsumer) -> Batch: ...


class BatchSchema(faust.Schema):
    """Leaves the batch as it is."""

    def loads_value(self, app: Any, message: Any, **_: Any) -> Any:
        return message.value


class BatchApp(faust.App):
    logger = _FAUST_LOG
    reader: Reader
    consumer_options: dict[str, Any]
    on_read_error: Callable[[Exception], None]

    class BootStrategy(faust.App.BootStrategy):  # pyright: ignore[reportIncompatibleVariableOverride]
        enable_kafka_producer = False  # the publisher has its own, which sends whole batches

    def __init__(self, name: str, **settings: Any) -> None:
        super().__init__(name, env={}, **settings)  # else APP_VERSION, WEB_PORT and many more would be its settings
        self.wants_batch = asyncio.Event()
        self.latest_batch: Batch | None = None  # that was read

    def note_handled(self, batch: Batch) -> None:
        if batch is self.latest_batch:
            self.wants_batch.set()

    def _init_fixups(self) -> list[Any]:
        """Faust would set Django up, if a variable names its settings."""
        return []

    def _new_transport(self) -> Any:
        return _Transport(self.conf.broker_consumer, self, loop=self.loop)

    def _create_directories(self) -> None:
        """Faust would leave a folder for its tables, and there are none."""

    async def with_consumer(self, action: Callable[[AIOKafkaConsumer], Awaitable[T]]) -> T:
        """Run `action` on the consumer's thread. Faust's own commit would crash the app on any error."""
        thread = self.consumer._thread  # pyright: ignore[reportAttributeAccessIssue]
        return await thread.call_thread(action, thread._ensure_consumer())


class _Thread(driver.AIOKafkaConsumerThread):
    logger = _FAUST_LOG
    app: BatchApp  # pyright: ignore[reportIncompatibleVariableOverride]

    def _create_worker_consumer(self, transport: Any) -> AIOKafkaConsumer:
        """A consumer with our options in place of Faust's."""
        retriable.install()
        unpacking.install()
        return AIOKafkaConsumer(**self.app.consumer_options)

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Faust's warnings of slow commits are about acknowledgements, which are not used."""


class _Consumer(driver.Consumer):
    logger = _FAUST_LOG
    app: BatchApp  # pyright: ignore[reportIncompatibleVariableOverride]
    _serials = itertools.count()

    def _new_consumer_thread(self) -> _Thread:
        return _Thread(self, loop=self.loop, beacon=self.beacon)

    async def subscribe(self, topics: Iterable[str]) -> None:
        """Let the reader take its partitions, and make Faust start to fetch."""

        async def assign(consumer: AIOKafkaConsumer) -> None:
            self.app.reader.assign(consumer)

        await self.app.with_consumer(assign)
        # Faust starts to fetch only after a rebalance. The reader, not Faust, knows the real partitions.
        self.app.on_rebalance_start()
        self.add_future(self.on_partitions_assigned({TP(topic, 0) for topic in topics}))

    async def seek_to_committed(self) -> Mapping[TP, int]:
        """Seek nowhere: the reader decides where to start."""
        return {}

    def on_buffer_full(self, tp: TP) -> None:
        """A full queue holds the fetcher back by itself. Faust would also pause for a second."""

    async def _wait_for_agent(self) -> None:
        """Only a backlog is read ahead. Small batches would queue up behind each other, and each delay the next."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_WAIT_SECONDS):
                await self.app.wants_batch.wait()

    async def getmany(self, timeout: float) -> AsyncIterator[tuple[TP, Any]]:
        """Poll the reader once, and yield its whole batch as one of Faust's messages.

        An error goes to the app's handler.
        """
        await self._wait_for_agent()
        try:
            batch: Any = await self.app.with_consumer(self.app.reader.poll)
        except Exception as error:
            self.app.on_read_error(error)
            await self.sleep(timeout)
            return
        self.app.latest_batch = batch
        if batch.leaves_no_lag:
            self.app.wants_batch.clear()
        # Any partition that Faust routes to the agent will do. It drops an event whose offset is not new.
        tp = next(iter(self.app.topics._tp_to_callback))  # pyright: ignore[reportAttributeAccessIssue]
        message = ConsumerMessage(
            topic=tp.topic,
            partition=tp.partition,
            offset=next(self._serials),
            timestamp=0.0,
            timestamp_type=0,
            headers=None,
            key=None,
            value=batch,
            checksum=None,
            serialized_key_size=0,
            serialized_value_size=0,
            tp=tp,
        )
        message.generation_id = self.app.consumer_generation_id
        yield tp, message


class _Transport(driver.Transport):
    Consumer = _Consumer
