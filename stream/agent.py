"""The Faust agent: hands each batch to a service, and stops for a signal or for the first error.

A learner and a scorer are its subclasses. What it waits for is noted in `health`, where a wait that lasts is a stall; a
note of None ends the wait. Inputs are the topics that it reads, and outputs those that it writes.
"""

import asyncio
import contextlib
import gc
import logging
import signal
from collections.abc import AsyncIterable, Coroutine, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError, ProducerFenced
from aiokafka.structs import OffsetAndMetadata
from msgspec.structs import replace

from ..model.errors import DeepGBMError
from ..online.records.codecs import codec_named
from ..online.records.codecs.formats import Formats
from ..store.version import Header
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

if TYPE_CHECKING:
    from .related.topics import RelatedTopics

log = logging.getLogger(__name__)
_FETCH_BYTES = 8 * 1024 * 1024  # at most in one fetch: more takes fewer requests, and more memory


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
        lateness: float,
    ) -> None:
        """Check the topics, and set Faust up.

        An agent that `chooses` writes the chosen candidates to the topic of events. Records may be out of order by
        `lateness` seconds.
        """
        self.kafka = kafka
        self.group = group
        self._stop_seconds = settings.stop_seconds
        self._publication = Publication.of(directory, settings.predictions)
        self.health = Health(settings.stall_seconds)
        self.schemas = Schemas(formats, self.health)
        if codec_named(settings.predictions_format).schema_type and not formats.registry:
            raise DeepGBMError(f"--predictions-format {settings.predictions_format} needs --schema-registry")
        self._prepare_topics(settings, chooses)
        self.inner_topics: dict[str, TopicShape] = {}  # between several learners
        self._watch: Watch | None = None
        self._reading = False
        self._open_transactions: Mapping[Partition, int] = {}
        self.traffic = Traffic(bool(settings.metrics_port))
        self.monitor = Monitor(self.role, self.health, self._obstacle, model_name=settings.model_name)
        self.monitor.add(self.traffic)
        self.related: RelatedTopics | None = None
        if settings.related:
            from .related import topics  # a model without related sources loads none of their code

            self.related = topics.RelatedTopics(
                kafka, settings.related_topics, formats, lateness, settings.stall_seconds
            )
        if settings.metrics_port:
            self.monitor.serve(settings.metrics_host, settings.metrics_port)
        self._loop = asyncio.get_running_loop()
        self._outcome: asyncio.Future[None] = self._loop.create_future()
        self._stopping = asyncio.Event()
        self._handling = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._set_up_faust(settings.events)

    def _prepare_topics(self, settings: ServiceSettings, chooses: bool) -> None:
        """Require the inputs, create the outputs that are missing, and read what each topic that is written takes."""
        with Cluster(self.kafka) as cluster:
            self.inputs = cluster.require(settings.input_topics)
            cluster.require(settings.related_topics.values())
            events = self.inputs[settings.events]
            self._outputs = {topic: cluster.ensure(topic, events) for topic in settings.output_topics}
            self.rules = {topic: cluster.rules(topic) for topic in settings.output_topics}
            self.rules[settings.events] = cluster.rules(settings.events) if chooses else TopicRules()
        if settings.predictions:
            predictions = self._outputs[settings.predictions]
            if predictions.partitions != events.partitions:
                about = "%r has %d partitions and %r has %d, so the two cannot be joined partition by partition"
                log.warning(about, settings.predictions, predictions.partitions, settings.events, events.partitions)

    def _set_up_faust(self, topic: str) -> None:
        """Make the app, whose one agent is `_consume`. Its consumer never commits or resets offsets by itself."""
        self.app = BatchApp(
            self.group,
            broker=[f"kafka://{address}" for address in self.kafka.broker.split(",")],
            loop=self._loop,
            web_enabled=False,
            topic_allow_declare=False,
            topic_disable_leader=True,
            stream_buffer_maxsize=2,  # counts batches
            stream_wait_empty=False,
            stream_recovery_delay=0,
        )
        self.app.on_read_error = self._fail_unless_stopping
        self.app.consumer_options = self.kafka.client_options() | {
            "group_id": self.group,
            "enable_auto_commit": False,
            "auto_offset_reset": "none",
            "isolation_level": "read_committed",
            "fetch_max_wait_ms": 50,
            "fetch_max_bytes": _FETCH_BYTES,
            "metadata_max_age_ms": 5000,
        }
        source = self.app.topic(topic, schema=BatchSchema(key_serializer="raw"), acks=False)
        self.app.agent(source, name="deepgbm")(self._consume)

    async def begin(self) -> Reader:
        """Get ready. The consumer has not started yet."""
        raise NotImplementedError

    async def handle(self, batch: Batch) -> None:
        """Predict one fetch's records, and do whatever else this kind of agent does with them."""
        raise NotImplementedError

    async def finish(self) -> None:
        """Leave in good order, after a signal. It is not called after an error, nor before the first batch."""

    def follow_related(self, related: "RelatedTopics", header: Header, offsets: Iterable[int]) -> None:
        """Take related records between the batches too. The events go on from that version, and from `offsets`."""
        related.set_clock(header, has_events=any(offsets))
        self.monitor.add(related)
        self.spawn(related.follow(self._handling, self._stopping.is_set))

    def note_growth(self, shapes: dict[str, TopicShape]) -> None:
        """An input topic has more partitions. It is called from another thread."""

    def check_group(self, learned: Mapping[Partition, float]) -> None:
        """Refuse a consumer group that belongs to another copy of the model.

        `learned` is where this one's version ends.
        """
        with Cluster(self.kafka) as cluster:
            check_group(cluster, self.group, self._publication, learned)

    def as_commits(
        self, offsets: Mapping[Partition, int], transactional_id: str = ""
    ) -> dict[TopicPartition, OffsetAndMetadata]:
        """Offsets as aiokafka commits them, each with metadata that says whose predictions they stand for."""
        metadata = replace(self._publication, transactional_id=transactional_id).metadata
        return {TopicPartition(*partition): OffsetAndMetadata(at, metadata) for partition, at in offsets.items()}

    async def commit(self, offsets: Mapping[Partition, int]) -> None:
        """Commit the group's offsets, outside any transaction."""

        async def commit(consumer: AIOKafkaConsumer) -> None:
            await consumer.commit(self.as_commits(offsets))

        self.health.note("commit", f"the offsets of the group {self.group!r} are not yet committed")
        try:
            await self.app.with_consumer(commit)
        finally:
            self.health.note("commit", None)

    def _obstacle(self) -> str | None:
        """Why the agent is not ready, or None if it is."""
        if not (self._reading and self._watch):
            return "waiting as a standby" if self.monitor.standby else "starting"
        return None if self._watch.reachable else "Kafka cannot be reached"

    async def _consume(self, batches: AsyncIterable[Batch]) -> None:
        """Faust's loop over the batches. Each is handled under a lock, which a stop takes before it finishes."""
        async for batch in batches:
            self._reading = True
            self.traffic.note_lag(batch)
            if self.related:
                self.related.note_lag(batch)
            self.health.note("fetch", None, "reader")
            self._note_silent(batch.silent)
            self._note_transactions(batch.open_transactions)
            await self._guarded(self.schemas.fetch_for(batch.records))  # a stop need not wait for this
            async with self._handling:
                if not (self._stopping.is_set() or self._outcome.done()):
                    with self.health.attempt("agent", "a batch of events is not yet handled"):
                        # Faust would restart the agent after an error, and the batch would be lost.
                        await self._guarded(self.handle(batch))
            self.app.note_handled(batch)
            self.health.note("fetch", "the consumer gives nothing, not even an empty batch", "reader")

    def _note_silent(self, silent: Sequence[Partition]) -> None:
        """Tell `health` of the partitions whose fetches are not answered, or that there are none."""
        names = ", ".join("{}[{}]".format(*partition) for partition in silent[:8])
        self.health.note("fetch", f"the brokers answer no fetch of {names}" if silent else None)

    def _note_transactions(self, open_now: Mapping[Partition, int]) -> None:
        """Tell `health` which producers' transactions have begun and ended. `open_now` has their first offsets.

        Each has its own clock, so a producer that commits in time is no stall, though it always has one open.
        """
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
        """Await `work`. An error in it stops the agent, and is not raised here."""
        try:
            await work
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        """Stop the agent with `error`, unless it has already stopped. Kafka's errors are put in a user's words."""
        if isinstance(error, ProducerFenced):
            error = DeepGBMError("another learner has taken over this model's transactions, or one has timed out")
        elif isinstance(error, KafkaError):
            error = DeepGBMError(f"Kafka at {self.kafka.broker} refused a request: {error}")
        if not self._outcome.done():
            self._outcome.set_exception(error)

    def _fail_unless_stopping(self, error: Exception) -> None:
        if not self._stopping.is_set():
            self.fail(error)

    def fail_from_thread(self, error: Exception) -> None:
        """Stop the agent with `error`, from a thread other than the event loop's."""
        self._loop.call_soon_threadsafe(self.fail, error)

    async def run(self) -> None:
        """Return after a signal and a clean finish, or raise the first error."""
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, self._stopping.set)
        self.spawn(self._start())
        self.spawn(self._finish_when_told())
        self.spawn(self.monitor.beat(self._give_up_if_stuck))
        await self._outcome

    def _give_up_if_stuck(self) -> None:
        """Raise if a publish or a commit has waited for --broker-timeout. The error names the deepest cause."""
        lasting = self.health.stalls(self.kafka.broker_timeout)
        stuck = lasting.get("publish") or lasting.get("commit")
        if stuck:
            deepest_cause = next(iter(self.health.stalls().values()), stuck)
            raise BrokerError(f"gave up after --broker-timeout: {deepest_cause}")

    async def _start(self) -> None:
        """Get ready, and then run Faust. It ends only by an error."""
        self.app.reader = await self.begin()
        self._watch = Watch(
            self.kafka,
            self.health,
            self.inputs | self.inner_topics,
            self._outputs,
            self.note_growth,
            self.fail_from_thread,
        )
        self._watch.start()
        self.health.note("fetch", "the consumer has not started", "reader")
        gc.freeze()  # a collection would walk every module's objects again and again
        await self.app.start()
        await self.app.wait_until_stopped()
        raise DeepGBMError(f"Faust stopped: {self.app.crash_reason}")

    async def _finish_when_told(self) -> None:
        """After a signal, let the batch in hand end and call `finish`, all within --stop-seconds."""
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
            self._outcome.set_result(None)
