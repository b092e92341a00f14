"""`deepgbm score`: an agent that shares a topic with others, and predicts with the promoted model."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from aiokafka import AIOKafkaConsumer
from aiokafka.errors import CommitFailedError, IllegalStateError
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ..model.errors import DeepGBMError, StorageError
from ..model.store.directory import VersionStore
from ..online.intake import Feed
from ..online.serving import Follower
from ..online.session import Session
from .agent import Agent
from .delivery import Delivery
from .kafka import positions
from .kafka.cluster import Cluster, Partition
from .kafka.publisher import Publisher
from .kafka.reader import Batch, GroupReader
from .monitoring.metrics import by_label, version_metrics
from .settings import KafkaSettings, ScoreSettings

log = logging.getLogger(__name__)
_COMMIT_SECONDS = 1.0
_DELTA_POLL_SECONDS = 0.2


def _damage_in(look: Callable[[], None]) -> DeepGBMError | None:
    """A store that answers is no stall, whatever it holds."""
    try:
        return look()
    except StorageError:
        raise
    except DeepGBMError as error:
        return error


class ScoringAgent(Agent):
    role = "scorer"

    def __init__(
        self, store: VersionStore, kafka: KafkaSettings, settings: ScoreSettings, feed: Feed, shared_group: bool
    ) -> None:
        """`shared_group` says that the group comes from settings which a learner reads too."""
        self._settings, self._follower = settings, Follower(store)
        served = self._follower.current
        self._session = Session(served.model, served.header.version, served.memory, feed)
        self._shared_group = settings.group if shared_group else None
        stem = self._shared_group or f"deepgbm-{served.header.model_id}"
        super().__init__(kafka, settings, (not shared_group and settings.group) or f"{stem}-scorer", feed.formats)
        self.app.consumer_options |= {"session_timeout_ms": 10_000, "heartbeat_interval_ms": 1000}
        self._offsets: dict[Partition, int] = {}
        self._committing: asyncio.Task[None] | None = None
        self._committed = time.monotonic()
        self._complaints: dict[str, str] = {}  # the latest warning on each subject, so that it is not repeated

    async def begin(self) -> GroupReader:
        await asyncio.to_thread(self._session.warm_up)
        publisher = Publisher(self.kafka, self.rules, self.health)
        await publisher.start()
        self._delivery = Delivery(publisher, self._settings, self.traffic, self.schemas, {}, self.commit)
        self.spawn(self._follow())
        self.monitor.add(self)
        first = await asyncio.to_thread(self._first_offsets)
        log.info("scoring %r in the group %r", self._settings.events, self.group)
        return GroupReader(list(self.inputs), first, self._settings.accept_gap)

    def _first_offsets(self) -> dict[Partition, int]:
        with Cluster(self.kafka) as cluster:
            first = positions.first_offsets(cluster, self.inputs, self._settings.start)
            if self._shared_group and cluster.has_had_members(self._shared_group):
                first |= cluster.committed(self._shared_group, first)  # scorers had that name before
        return first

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
        with suppress(CommitFailedError, IllegalStateError):  # a rebalance; each batch brings the offsets again
            await self._delivery.settle(offsets)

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
            await self._look("deltas", lambda: follower.follow(time.monotonic()))

    async def _look(self, subject: str, look: Callable[[], None]) -> None:
        try:
            with self.health.attempt("store", f"the model directory does not give its {subject}"):
                damage = await asyncio.to_thread(_damage_in, look)
            if damage:
                raise damage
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
