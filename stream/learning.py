"""`deepgbm run`: the agent that predicts, publishes, learns and writes versions."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Mapping

from ..model.errors import DamagedVersionError, DeepGBMError, MissingVersionError, StorageError
from ..model.model import Model
from ..model.store.directory import VersionStore
from ..model.store.lease import Lease
from ..model.store.requests import Request
from ..model.store.version import Version
from ..online import claim as custody
from ..online.learning_session import LearningOptions, LearningSession
from .agent import Agent
from .delivery import Delivery, ExactDelivery
from .kafka import positions
from .kafka.cluster import Cluster, Partition, TopicShape
from .kafka.publisher import Publisher
from .kafka.reader import BATCH_RECORDS, Batch, OrderedReader
from .monitoring.learner_metrics import LearnerMetrics
from .settings import KafkaSettings, RunSettings

log = logging.getLogger(__name__)
_COMMIT_SECONDS = 1.0
_STANDBY_SECONDS = 0.25


class LearningAgent(Agent):
    def __init__(
        self, store: VersionStore, kafka: KafkaSettings, settings: RunSettings, options: LearningOptions
    ) -> None:
        self._store, self._settings, self._options = store, settings, options
        latest = store.latest()
        self._take_up(latest)  # a bad setting is refused now, and not when a standby takes over
        self._identity = f"deepgbm-{latest.header.model_id}-learner"
        super().__init__(kafka, settings, settings.group or self._identity)
        self._writing: asyncio.Task[None] | None = None
        self._versioned = self._committed = time.monotonic()
        self._records_since_version = 0

    async def begin(self) -> OrderedReader:
        store, settings = self._store, self._settings
        await asyncio.to_thread(self._session.warm_up)
        # 1. Claim the model by writing its next version.
        self._custody = await self._claim()
        self._custody.start(self.fail_from_thread)
        # 2. Fence off the last writer's transactions, and see that no newer writer was fenced off instead.
        publisher = Publisher(self.kafka, self.outputs, self._identity if settings.exactly_once else None)
        await publisher.start()
        await asyncio.to_thread(store.check_claim)
        # 3. Only now do the group's offsets say for good what has been published.
        published = await asyncio.to_thread(self._published)
        if settings.exactly_once:
            self._delivery = ExactDelivery(
                publisher, settings, self.traffic, published, lambda offsets: publisher.add_offsets(offsets, self.group)
            )
        else:
            self._delivery = Delivery(publisher, settings, self.traffic, published, self.commit)
        self.monitor.add(LearnerMetrics(lambda: self._session, self._custody, store))
        log.info("learning from %r as the group %r", settings.events, self.group)
        if not settings.labels and (waiting := self._session.progress.waiting):
            log.warning("%s events wait for labels, and go on waiting until --labels is given", f"{waiting:,}")
        limit, joining = min(BATCH_RECORDS, settings.version_every_events), self._options.join
        self._reader = OrderedReader(self._offsets(), limit, joining.lateness, self._session.newest_waiting)
        return self._reader

    async def handle(self, batch: Batch) -> None:
        """The way of an event."""
        session, settings, saved, now = self._session, self._settings, self._custody.saved, time.monotonic()
        if batch.records:
            session.version = session.progress.pinned or saved.version
            await self._delivery.publish(session.take(batch.records, time.time()), batch.offsets)
        if settings.labels:
            session.advance(batch.watermark)
            # Events then wait for the labels that would make room.
            self._reader.waits_for_stalled = session.join_is_full
        session.tick(now)
        self._note_offsets(batch.offsets)
        self._records_since_version += len(batch.records)

        if (request := self._custody.request) and request.name != session.progress.last_request:
            await self._carry_out(request)
        elif self._records_since_version >= settings.version_every_events:
            await self._checkpoint("events")
        elif now - self._versioned >= settings.version_every_seconds and session.progress != saved.progress:
            await self._checkpoint("time")
        elif now - self._committed >= _COMMIT_SECONDS and not (self._writing and not self._writing.done()):
            await self._checkpoint(None)

    async def finish(self) -> None:
        self._session.flush()
        await self._written()
        await self._delivery.settle(self._offsets())
        if self._session.progress != self._custody.saved.progress:
            await asyncio.to_thread(self._custody.write, self._snapshot("shutdown"))
        self._custody.release()

    def note_growth(self, shapes: dict[str, TopicShape]) -> None:
        self._reader.wanted = frozenset(positions.partitions_of(shapes))

    async def _checkpoint(self, reason: str | None) -> None:
        """Start to record what has been published and, given a reason, what has been learned."""
        await self._written()
        self._start_commit(self._snapshot(reason) if reason else None)

    def _start_commit(self, version: Version | None) -> None:
        self._committed = time.monotonic()
        self._writing = self.spawn(self._commit(self._delivery.settle(self._offsets()), version))

    async def _commit(self, settled: Awaitable[None], version: Version | None) -> None:
        """The order is what keeps the promises: a crash between the steps only repeats work."""
        # 1. The broker has every prediction and dead letter, and the group's offsets say so.
        await settled
        # 2. Only now may a version say that these events are done.
        if version:
            try:
                await asyncio.to_thread(self._custody.write, version)
            except StorageError as error:
                log.error("%s; going on, and trying again with the next version", error)

    async def _written(self) -> None:
        if self._writing:
            await asyncio.shield(self._writing)
        if self.failed:  # answers may be unacknowledged, so no later version may pass over them
            raise DeepGBMError("stopping after an earlier error")

    def _snapshot(self, reason: str) -> Version:
        self._versioned, self._records_since_version = time.monotonic(), 0
        return self._session.save(self._custody.saved, self._custody.saved.version + 1, reason)

    async def _carry_out(self, request: Request) -> None:
        """It takes effect once its version is written, so that a crash cannot undo it."""
        await self._written()
        current, before = self._snapshot("request"), self._session
        await self._delivery.settle(self._offsets())
        try:
            version = await asyncio.to_thread(custody.answer, self._store, request, current)
            try:
                self._take_up(version)
            except DeepGBMError as error:
                self._take_up(version := custody.refusal(request, current, error))
            if request.action not in ("rollback", "bootstrap"):  # the same model, so its recent scores still hold
                self._session.keep_scores_of(before)
            await asyncio.to_thread(self._custody.write, version)
        except StorageError as error:
            log.error("%s; the request to %s waits", error, request.action)
            self._session, self._custody.request = before, None

    def _take_up(self, version: Version) -> None:
        pinned = None
        if number := version.header.progress.pinned:
            try:
                pinned = Model.of(self._store.read(number)).for_serving()
            except (DamagedVersionError, MissingVersionError) as error:
                raise DeepGBMError(f"{error}, and it is pinned; `deepgbm unpin` goes on without it") from None
        self._session = LearningSession(version, self._options, pinned)

    async def _claim(self) -> custody.Custody:
        lease = Lease(self._store, self._settings.lease_seconds)
        while not (claimed := await asyncio.to_thread(custody.claim, self._store, lease, self._starting_version)):
            if not self.monitor.standby:
                log.info("another learner is writing %s; waiting as a standby", self._store.directory)
            self.monitor.standby = True
            await asyncio.sleep(_STANDBY_SECONDS)
        self.monitor.standby = False
        log.info("version %d (start): this learner writes the model", claimed.header.version)
        return custody.Custody(self._store, lease, claimed.header, self._settings.keep_versions)

    def _starting_version(self, latest: Version, number: int) -> Version:
        """It holds the offsets to start from, so that a crash cannot move --start."""
        self._take_up(latest)
        progress, settings = self._session.progress, self._settings
        with Cluster(self.kafka) as cluster:
            self.inputs = cluster.require(settings.input_topics)
            offsets = positions.place(progress, cluster, self.inputs, settings, self.group)
        progress.offsets = {topic: saved for topic, saved in progress.offsets.items() if topic not in self.inputs}
        self._note_offsets(offsets)
        progress.topic_ids |= {topic: shape.id for topic, shape in self.inputs.items() if shape.id}
        return self._session.save(latest.header, number, "start")

    def _published(self) -> dict[Partition, int]:
        offsets = self._offsets()
        with Cluster(self.kafka) as cluster:
            published = cluster.committed(self.group, offsets)
        if again := sum(max(0, mark - offsets[partition]) for partition, mark in published.items()):
            log.info(
                "the next %s offsets were published before: learning them without publishing. "
                "A copy of a model needs a --group of its own",
                f"{again:,}",
            )
        return published

    def _offsets(self) -> dict[Partition, int]:
        saved = self._session.progress.offsets
        return {(topic, index): offset for topic in self.inputs for index, offset in saved[topic].items()}

    def _note_offsets(self, offsets: Mapping[Partition, int]) -> None:
        for (topic, index), offset in offsets.items():
            self._session.progress.offsets.setdefault(topic, {})[index] = offset
