"""`deepgbm run`: the agent that predicts, publishes, learns and writes versions."""

import asyncio
import dataclasses
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from typing import TypeVar

import msgspec
from aiokafka.errors import CommitFailedError
from msgspec.structs import replace

from ..learner.monitoring.status import Note
from ..model.durations import spelled
from ..model.errors import DeepGBMError, DiskFullError, StorageError
from ..online.learning_session import LearningOptions, LearningSession
from ..online.requests import Subject, answer_with, read_subject, refusal
from ..online.resume import open_session, resume
from ..store.directory import VersionStore
from ..store.lease import Lease
from ..store.models import model_of
from ..store.requests import Request
from ..store.version import Header, IncrementalVersion, Version
from ..store.writer import VersionWriter
from .agent import Agent
from .checkpointer import Checkpointer
from .delivery import Delivery, ExactDelivery
from .kafka import positions
from .kafka.cluster import Cluster, Partition, TopicShape
from .kafka.publisher import Publisher
from .kafka.reader import BATCH_RECORDS, Batch, OrderedReader
from .monitoring.learner_metrics import LearnerMetrics
from .settings import KafkaSettings, RunSettings

log = logging.getLogger(__name__)
T = TypeVar("T")
_STANDBY_SECONDS = _NOTE_SECONDS = 0.25
_TURNS_TO_SEND = 5  # of the event loop, which aiokafka takes from a queued batch to the socket
_EXPIRY_STEPS = 2  # for each batch, so that a flood of ending waits does not hold up the predictions


class LearningAgent(Agent):
    role = "learner"
    _parent: Header  # of the version that this run goes on from

    def __init__(
        self, store: VersionStore, kafka: KafkaSettings, settings: RunSettings, options: LearningOptions
    ) -> None:
        self._store, self._settings = store, settings
        self._free_bytes: Callable[[], int] = store.folder.free_bytes
        self._options = dataclasses.replace(options, free_bytes=lambda: self._free_bytes())
        self._subject: tuple[Request, Subject] | None = None
        self._reading_subject: asyncio.Task[None] | None = None
        latest = store.latest()
        # A bad setting is refused now, and not when a standby takes over.
        self._session = open_session(store, Version(latest.header, latest.arrays), options)
        self._identity = f"deepgbm-{latest.header.model_id}-learner"
        chooses = bool(self._session.schema.candidates and settings.publish)
        super().__init__(kafka, settings, settings.group or self._identity, options.inputs.formats, chooses)

    async def begin(self) -> OrderedReader:
        store, settings = self._store, self._settings
        await asyncio.to_thread(self._session.warm_up)
        if settings.predictions:  # now, so that no transaction waits for the registry
            schema, quantiles = self._session.schema, bool(self._session.quantiles)
            await self.schemas.writer(settings.predictions_format, settings.predictions, schema, quantiles)
        # 1. Claim the model by writing its next version.
        self._writer = await self._wait_to_claim()
        self._fence = self._writer.fence
        await asyncio.to_thread(self._fence.start, self.fail_from_thread, self._looking_at_store)
        self._free_bytes = lambda: self._fence.free_bytes  # events must not wait for the store's answer
        # 2. Fence off the last writer's transactions, and see that no newer writer was fenced off instead.
        transactions = self._identity if self.group == self._identity else f"{self._identity}-{self.group}"
        publisher = Publisher(self.kafka, self.rules, self.health, transactions if settings.exactly_once else None)
        await publisher.start()
        await self._until_the_store_answers(store.check_claim)
        # 3. Only now do the group's offsets say for good what has been published.
        published = await asyncio.to_thread(self._published)
        if settings.exactly_once:
            self._delivery = ExactDelivery(
                publisher,
                settings,
                self.traffic,
                self.schemas,
                published,
                lambda offsets: publisher.add_offsets(offsets, self.group),
            )
        else:
            self._delivery = Delivery(publisher, settings, self.traffic, self.schemas, published, self.commit)
        self._checkpointer = Checkpointer(self._session, self._writer, settings, self.health, self._settle, self.spawn)
        self.monitor.add(LearnerMetrics(lambda: self._session, self._fence, self._checkpointer, store))
        self.spawn(self._tell_status())
        log.info("learning from %r as the group %r", settings.events, self.group)
        if settings.labels:
            log.info("an event waits up to %s for its label", spelled(self._session.label_wait))
        if not settings.labels and (waiting := self._session.progress.waiting):
            log.warning("%s events wait for labels, and go on waiting until --labels is given", f"{waiting:,}")
        limit = min(BATCH_RECORDS, settings.version_every_events)
        self._reader = OrderedReader(
            self._offsets(), limit, self._options.lateness, self._session.newest_waiting, settings.accept_gap
        )
        return self._reader

    async def handle(self, batch: Batch) -> None:
        """The way of an event."""
        session, now = self._session, time.monotonic()
        if batch.records:
            await self._delivery.publish(session.take(batch.records, time.time()), batch.offsets)
            for _ in range(_TURNS_TO_SEND):  # so that the predictions do not wait for the learning below
                await asyncio.sleep(0)
        if self._settings.labels:
            session.advance(batch.watermark, _EXPIRY_STEPS)
            # Events then wait for the labels that would make room.
            self._reader.waits_for_stalled = session.join_is_full
        session.tick(now)
        self._note_offsets(batch.offsets)
        if (request := self._fence.request) and request.name != session.progress.last_request:
            await self._attend_to(request, now)
        self._checkpointer.after_batch(len(batch.records), now)

    async def finish(self) -> None:
        self._session.flush()
        await self._checkpointer.finish()
        await asyncio.to_thread(self._fence.release)

    async def _tell_status(self) -> None:
        told, learned, moved = None, self._session.progress.outcomes["learned"], None
        while True:
            progress, now = self._session.progress, datetime.now(UTC)
            if learned != (learned := progress.outcomes["learned"]):
                moved = now
            stalls = list(self.health.stalls().values())
            note = Note(
                now,
                self._settings.lease_seconds,
                progress,
                self._session.promotable,
                self.traffic.lag,
                stalls,
                moved,
                self._settings.labels,
            )
            self._fence.tell(msgspec.json.encode(note), told != (told := [*progress.changes, *progress.dead_letters]))
            await asyncio.sleep(_NOTE_SECONDS)

    def note_growth(self, shapes: dict[str, TopicShape]) -> None:
        self._reader.wanted = frozenset(positions.partitions_of(shapes))

    async def commit(self, offsets: Mapping[Partition, int]) -> None:
        try:
            await super().commit(offsets)
        except CommitFailedError:
            raise DeepGBMError(
                f"others read as the group {self.group!r}; a learner needs a --group of its own"
            ) from None

    def _looking_at_store(self) -> AbstractContextManager[None]:
        return self.health.attempt("store", f"{self._store.directory} does not answer")

    async def _until_the_store_answers(self, work: Callable[[], T]) -> T:
        """It has answered before, so it is worth waiting for as a broker is. A full disk stays full."""
        deadline = time.monotonic() + self.kafka.broker_timeout
        while True:
            try:
                with self._looking_at_store():
                    return await asyncio.to_thread(work)
            except StorageError as error:
                if isinstance(error, DiskFullError) or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(1)

    def _settle(self) -> Awaitable[None]:
        return self._delivery.settle(self._offsets())

    async def _attend_to(self, request: Request, now: float) -> None:
        """Its file stays until a version answers it, so after a crash it is carried out again."""
        if self._subject and self._subject[0] == request:
            if self._checkpointer.takes_request:
                subject, self._subject = self._subject[1], None
                self._session, first = await asyncio.to_thread(self._answer, request, subject)
                self._checkpointer.go_on_with(self._session, first, now)
        elif not self._reading_subject or self._reading_subject.done():
            self._reading_subject = self.spawn(self._read_subject(request))

    async def _read_subject(self, request: Request) -> None:
        try:
            self._subject = request, await asyncio.to_thread(read_subject, self._store, request)
        except StorageError as error:
            log.error("%s; the request to %s waits", error, request.action)
            self._fence.request = None

    def _answer(self, request: Request, subject: Subject) -> tuple[LearningSession, IncrementalVersion]:
        """It asks nothing of the store, since events wait for it."""
        saved, earlier = self._fence.saved, self._session

        def opened(version: Version) -> LearningSession:
            pinned = earlier.answering if version.header.progress.pinned else None
            if version.header.reason == "pin" and isinstance(subject, Version):
                pinned = model_of(subject).for_serving()
            return LearningSession(version, self._options, pinned, earlier)

        current = earlier.save(saved, self._fence.next_number, "request")
        try:
            session = opened(version := answer_with(subject, request, current))
        except DeepGBMError as error:
            session = opened(version := refusal(request, current, error))
        session.version = session.progress.pinned or saved.version  # answers name only versions that exist
        first = session.save_changes(saved, version.header.version, "request")
        header = replace(version.header, progress=first.header.progress)
        self._writer.start_anew(IncrementalVersion(header, first.arrays, first.logs))
        return session, IncrementalVersion(header, {}, first.logs)

    async def _wait_to_claim(self) -> VersionWriter:
        store, settings = self._store, self._settings
        given = (
            Lease(store, settings.lease_seconds),
            self._prepare_start,
            settings.delta_seconds,
            settings.keep_versions,
        )
        claim = functools.partial(VersionWriter.claim, store, *given)
        # A first failure is more likely a missing right, which waiting does not mend.
        while not (
            start := await (self._until_the_store_answers if self.monitor.standby else asyncio.to_thread)(claim)
        ):
            if not self.monitor.standby:
                log.info("another learner is writing %s; waiting as a standby", store.directory)
            self.monitor.standby = True
            await asyncio.sleep(_STANDBY_SECONDS)
        self.monitor.standby = False
        writer, first, logs = start
        self._session.note_written(first, logs)
        log.info("version %d (start): this learner writes the model", first.header.version)
        return writer

    def _prepare_start(self, number: int) -> tuple[Header, IncrementalVersion]:
        """The version holds the offsets to start from, so that a crash cannot move --start."""
        parent, self._session = resume(self._store, self._options, self._settings.accept_gap)
        progress, settings = self._session.progress, self._settings
        with Cluster(self.kafka) as cluster:
            self.inputs = cluster.require(settings.input_topics)
            offsets = positions.place(progress, cluster, self.inputs, settings, self.group)
        progress.offsets = {topic: saved for topic, saved in progress.offsets.items() if topic not in self.inputs}
        self._note_offsets(offsets)
        progress.topic_ids |= {topic: shape.id for topic, shape in self.inputs.items() if shape.id}
        return parent, self._session.save_changes(parent, number, "start")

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
