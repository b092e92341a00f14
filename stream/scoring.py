"""`deepgbm score`: an agent that shares a topic with others, and predicts with the promoted model."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from aiokafka import AIOKafkaConsumer
from aiokafka.errors import CommitFailedError, IllegalStateError
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ..model.errors import DeepGBMError
from ..model.store.directory import VersionStore
from ..online.serving import Follower
from ..online.session import Session
from .agent import Agent
from .delivery import Delivery, Offsets
from .kafka import positions
from .kafka.cluster import Cluster, Partition
from .kafka.publisher import Publisher
from .kafka.reader import Batch, GroupReader
from .monitoring.metrics import by_label, version_metrics
from .settings import KafkaSettings, ScoreSettings

log = logging.getLogger(__name__)
_COMMIT_SECONDS = 1.0
_DELTA_POLL_SECONDS = 0.2


class ScoringAgent(Agent):
    def __init__(self, store: VersionStore, kafka: KafkaSettings, settings: ScoreSettings) -> None:
        self._settings, self._follower = settings, Follower(store)
        served = self._follower.current
        super().__init__(kafka, settings, settings.group or f"deepgbm-{served.header.model_id}-scorer")
        self.app.consumer_options |= {"session_timeout_ms": 10_000, "heartbeat_interval_ms": 1000}
        self._session = Session(served.model, served.header.version, served.memory)
        self._offsets: dict[Partition, int] = {}
        self._committing: asyncio.Task[None] | None = None
        self._committed = time.monotonic()
        self._complaints: dict[str, str] = {}  # the latest warning on each subject, so that it is not repeated

    async def begin(self) -> GroupReader:
        await asyncio.to_thread(self._session.warm_up)
        publisher = Publisher(self.kafka, self.outputs)
        await publisher.start()
        self._delivery = Delivery(publisher, self._settings, self.traffic, {}, self._commit_own)
        self.spawn(self._follow())
        self.monitor.add(self)
        with Cluster(self.kafka) as cluster:
            first = positions.first_offsets(cluster, self.inputs, self._settings.start)
        log.info("scoring %r in the group %r", self._settings.events, self.group)
        return GroupReader(list(self.inputs), first, self._settings.accept_gap)

    async def handle(self, batch: Batch) -> None:
        if batch.records:
            served = self._follower.current
            self._session.use(served.model, served.header.version, served.memory)
            await self._delivery.publish(self._session.take(batch.records, time.time()), batch.offsets)
        self._offsets |= batch.offsets
        if time.monotonic() - self._committed >= _COMMIT_SECONDS and not (
            self._committing and not self._committing.done()
        ):
            self._committing, self._committed = self.spawn(self._settle()), time.monotonic()

    async def _settle(self) -> None:
        offsets, self._offsets = self._offsets, {}
        await self._delivery.settle(offsets)

    async def _commit_own(self, offsets: Offsets) -> None:
        async def commit(consumer: AIOKafkaConsumer) -> None:
            if own := {partition: offsets[partition] for partition in consumer.assignment() if partition in offsets}:
                await consumer.commit(own)

        with suppress(CommitFailedError, IllegalStateError):  # a rebalance: the next owner repeats some work
            await self.app.with_consumer(commit)

    async def finish(self) -> None:
        if self._committing:
            await self._committing
        await self._settle()
        await self.app.with_consumer(AIOKafkaConsumer.stop)  # leaving the group spares the others its timeout

    async def _follow(self) -> None:
        follower, period, refreshed = self._follower, self._settings.reload_seconds, time.monotonic()
        while True:
            await asyncio.sleep(min(period, _DELTA_POLL_SECONDS) if follower.expects_deltas else period)
            if time.monotonic() - refreshed >= period:
                refreshed = time.monotonic()
                await self._look("versions", follower.refresh)
            if follower.expects_deltas:
                await self._look("deltas", lambda: follower.follow(time.monotonic()))

    async def _look(self, subject: str, look: Callable[[], None]) -> None:
        try:
            await asyncio.to_thread(look)
            self._complaints.pop(subject, None)
        except DeepGBMError as error:
            if str(error) != self._complaints.get(subject):
                log.warning("%s; going on with version %d", error, self._follower.current.header.version)
            self._complaints[subject] = str(error)

    def collect(self) -> Iterator[Metric]:
        yield by_label(
            CounterMetricFamily, "deepgbm_events", "Records taken in, by outcome.", "outcome", self._session.outcomes
        )
        yield from version_metrics(self._follower.current.header)
        refused = len(self._follower.refused)
        yield CounterMetricFamily("deepgbm_refused_versions", "Versions that were damaged or too new to load.", refused)
        yield GaugeMetricFamily("deepgbm_live", "1 while it follows a learner's deltas.", self._follower.live)
