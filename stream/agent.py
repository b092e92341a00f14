"""The Faust agent: hands each batch to a service, and stops for a signal or for the first error."""

import asyncio
import contextlib
import gc
import logging
import signal
from collections.abc import AsyncIterable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError, ProducerFenced
from aiokafka.structs import OffsetAndMetadata

from ..model.errors import DeepGBMError
from ..online.records.codecs import codec_named
from ..online.records.codecs.formats import Formats
from .groups import Publication, check_group
from .kafka.cluster import BrokerError, Cluster, Partition, TopicRules, TopicShape
from .kafka.faust_hooks import BatchApp, BatchSchema, Reader
from .kafka.reader import Batch
from .kafka.watch import Watch
from .monitoring.health import Health
from .monitoring.metrics import Traffic
from .monitoring.monitor import Monitor
from .schemas import Schemas
from .settings import KafkaSettings, ServiceSettings

log = logging.getLogger(__name__)
_FETCH_BYTES = 8 * 1024 * 1024


class Agent:
    """Subclasses say how to begin, what to do with a batch, and how to finish."""

    role: ClassVar[str]

    def __init__(
        self,
        directory: str | Path,
        kafka: KafkaSettings,
        settings: ServiceSettings,
        group: str,
        formats: Formats,
        chooses: bool,
    ) -> None:
        """One that `chooses` writes the chosen candidates to the topic of events."""
        self.kafka, self.group, self._stop_seconds = kafka, group, settings.stop_seconds
        self._publication = Publication.of(directory, settings.predictions)
        self.health = Health(settings.stall_seconds)
        self.schemas = Schemas(formats, self.health)
        if codec_named(name := settings.predictions_format).schema_type and not formats.registry:
            raise DeepGBMError(f"--predictions-format {name} needs --schema-registry")
        with Cluster(kafka) as cluster:
            self.inputs = cluster.require(settings.input_topics)
            events = self.inputs[settings.events]
            self._outputs = {topic: cluster.ensure(topic, events) for topic in settings.output_topics}
            self.rules = {topic: cluster.rules(topic) for topic in settings.output_topics}
            self.rules[settings.events] = cluster.rules(settings.events) if chooses else TopicRules()
        if settings.predictions and (count := self._outputs[settings.predictions].partitions) != events.partitions:
            about = "%r has %d partitions and %r has %d, so the two cannot be joined partition by partition"
            log.warning(about, settings.predictions, count, settings.events, events.partitions)
        self._watch: Watch | None = None
        self._reading = False
        self._open_transactions: Mapping[Partition, int] = {}
        self.traffic, self.monitor = (
            Traffic(bool(settings.metrics_port)),
            Monitor(self.role, self.health, self._obstacle),
        )
        self.monitor.add(self.traffic)
        if settings.metrics_port:
            self.monitor.serve(settings.metrics_host, settings.metrics_port)
        self._loop = asyncio.get_running_loop()
        self._failure: asyncio.Future[None] = self._loop.create_future()
        self._stopping = asyncio.Event()
        self._handling = asyncio.Lock()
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
        self.app.on_read_error = lambda error: None if self._stopping.is_set() else self.fail(error)
        self.app.consumer_options = kafka.client_options() | {
            "group_id": group,
            "enable_auto_commit": False,
            "auto_offset_reset": "none",
            "isolation_level": "read_committed",
            "fetch_max_wait_ms": 50,
            "fetch_max_bytes": _FETCH_BYTES,
            "metadata_max_age_ms": 5000,
        }
        source = self.app.topic(settings.events, schema=BatchSchema(key_serializer="raw"), acks=False)
        self.app.agent(source, name="deepgbm")(self._consume)

    async def begin(self) -> Reader:
        """Get ready. The consumer has not started yet."""
        raise NotImplementedError

    async def handle(self, batch: Batch) -> None:
        raise NotImplementedError

    async def finish(self) -> None:
        """Leave in good order, after a signal. It is not called after an error, nor before the first batch."""

    def note_growth(self, shapes: dict[str, TopicShape]) -> None:
        """An input topic has more partitions. It is called from another thread."""

    def check_group(self, learned: Mapping[Partition, float]) -> None:
        with Cluster(self.kafka) as cluster:
            check_group(cluster, self.group, self._publication, learned)

    def as_commits(self, offsets: Mapping[Partition, int]) -> dict[TopicPartition, OffsetAndMetadata]:
        metadata = self._publication.metadata
        return {TopicPartition(*partition): OffsetAndMetadata(at, metadata) for partition, at in offsets.items()}

    async def commit(self, offsets: Mapping[Partition, int]) -> None:
        async def commit(consumer: AIOKafkaConsumer) -> None:
            await consumer.commit(self.as_commits(offsets))

        self.health.note("commit", f"the offsets of the group {self.group!r} are not yet committed")
        try:
            await self.app.with_consumer(commit)
        finally:
            self.health.note("commit", None)

    def _obstacle(self) -> str | None:
        if not (self._reading and self._watch):
            return "waiting as a standby" if self.monitor.standby else "starting"
        return None if self._watch.reachable else "Kafka cannot be reached"

    async def _consume(self, batches: AsyncIterable[Batch]) -> None:
        async for batch in batches:
            self._reading = True
            self.traffic.note_lag(batch)
            self.health.note("fetch", None, "reader")
            self._note_silent(batch.silent)
            self._note_transactions(batch.open_transactions)
            await self._guarded(self.schemas.fetch_for(batch.records))  # a stop need not wait for this
            async with self._handling:
                if not (self._stopping.is_set() or self._failure.done()):
                    with self.health.attempt("agent", "a batch of events is not yet handled"):
                        # Faust would restart the agent after an error, and the batch would be lost.
                        await self._guarded(self.handle(batch))
            self.health.note("fetch", "the consumer gives nothing, not even an empty batch", "reader")

    def _note_silent(self, silent: Sequence[Partition]) -> None:
        names = ", ".join("{}[{}]".format(*partition) for partition in silent[:8])
        self.health.note("fetch", f"the brokers answer no fetch of {names}" if silent else None)

    def _note_transactions(self, open_now: Mapping[Partition, int]) -> None:
        """Each has its own clock, so a producer that commits in time is no stall, though it always has one open."""
        for ended in self._open_transactions.items() - open_now.items():
            self.health.note("transaction", None, ended)
        for (topic, index), offset in open_now.items() - self._open_transactions.items():
            text = f"a producer's open transaction holds back {topic}[{index}] from offset {offset}"
            self.health.note("transaction", text, ((topic, index), offset))
        self._open_transactions = open_now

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
        if isinstance(error, ProducerFenced):
            error = DeepGBMError("another learner has taken over this model's transactions, or one has timed out")
        elif isinstance(error, KafkaError):
            error = DeepGBMError(f"Kafka at {self.kafka.broker} refused a request: {error}")
        if not self._failure.done():
            self._failure.set_exception(error)

    def fail_from_thread(self, error: Exception) -> None:
        self._loop.call_soon_threadsafe(self.fail, error)

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, self._stopping.set)
        self.spawn(self._start())
        self.spawn(self._finish_when_told())
        self.spawn(self.monitor.beat(self._give_up_if_stuck))
        await self._failure

    def _give_up_if_stuck(self) -> None:
        lasting = self.health.stalls(self.kafka.broker_timeout)
        if stuck := lasting.get("publish") or lasting.get("commit"):
            raise BrokerError(f"gave up after --broker-timeout: {next(iter(self.health.stalls().values()), stuck)}")

    async def _start(self) -> None:
        self.app.reader = await self.begin()
        self._watch = Watch(
            self.kafka, self.health, self.inputs, self._outputs, self.note_growth, self.fail_from_thread
        )
        self._watch.start()
        self.health.note("fetch", "the consumer has not started", "reader")
        gc.freeze()  # a collection would walk every module's objects again and again
        await self.app.start()
        await self.app.wait_until_stopped()
        raise DeepGBMError(f"Faust stopped: {self.app.crash_reason}")

    async def _finish_when_told(self) -> None:
        await self._stopping.wait()
        try:
            async with asyncio.timeout(self._stop_seconds), self._handling:
                if self._reading:
                    await self.finish()
        except TimeoutError:
            cause = next(iter(self.health.stalls(0).values()), "the last version was not yet written")
            raise DeepGBMError(
                f"stopped without finishing after --stop-seconds ({cause}); the next run repeats the unfinished work"
            ) from None
        with contextlib.suppress(asyncio.InvalidStateError):
            self._failure.set_result(None)
