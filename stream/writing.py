"""What an agent does that writes the model: it claims it, carries out requests, and tells `status` how it goes.

The session holds the model and the progress in memory. The fence holds the right to write, and finds operators'
requests in the directory. A request's subject is the version, model or change of columns that it is about. A request is
answered by a new session, whose first version says that it was carried out or refused.

A version is a numbered, saved state of the learner, and writing the next one claims the model. The lease is a file by
which a standby, a learner that waits to take over, sees that the writer lives. The store is the model directory.
"""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime
from typing import ClassVar, TypeVar

import msgspec
from msgspec.structs import replace

from ..learner.monitoring.status import LearnerNote, Note
from ..learner.stage import Role
from ..model.durations import spelled
from ..model.erasure import Erasure
from ..model.errors import DamagedVersionError, DeepGBMError, DiskFullError, MissingVersionError, StorageError
from ..online.learning_session import LearningOptions, LearningSession
from ..online.records.answers import Answers
from ..online.requests import Subject, answer_with, read_subject, refusal
from ..online.resume import open_session, resume
from ..store.directory import VersionStore
from ..store.lease import Lease
from ..store.migrations.obsolete_files import delete_obsolete_files
from ..store.models import model_of
from ..store.requests import Request
from ..store.version import Header, IncrementalVersion, Logs, Sharing, Version
from ..store.writer import VersionWriter
from .agent import Agent
from .checkpointer import Checkpointer
from .kafka import positions
from .kafka.cluster import Cluster, Partition
from .kafka.reader import Batch, Joining, OrderedReader
from .monitoring.learner_metrics import LearnerMetrics
from .related.needs import require_topics
from .settings import KafkaSettings, RunSettings

log = logging.getLogger(__name__)
T = TypeVar("T")
_STANDBY_SECONDS = 0.25  # between a standby's looks: shorter takes over sooner, and asks the store more often
_IDLE_STEPS_WHEN_QUIET = 4  # in each tick. More catch up sooner after a burst, and hold up the next event for longer
_TURNS_TO_SEND = 5  # of the event loop, which aiokafka takes from a queued batch to the socket
_NOTE_SECONDS = 0.25  # between notes for `deepgbm status`: shorter is fresher, and costs more CPU
EXPIRY_STEPS = 2  # at a time, so that a burst of ending waits does not hold up the predictions


class WritingAgent(Agent):
    role = "learner"
    session_class: ClassVar[type[LearningSession]] = LearningSession

    def __init__(
        self, store: VersionStore, kafka: KafkaSettings, settings: RunSettings, options: LearningOptions
    ) -> None:
        self._store = store
        self._settings = settings
        self._free_bytes: Callable[[], int] = store.folder.free_bytes
        self._options = dataclasses.replace(options, free_bytes=lambda: self._free_bytes())
        self._ended_sharing: Sharing | None = None  # by several learners, if the claim has ended one
        self._subject: tuple[Request, Subject] | None = None
        self._reading_subject: asyncio.Task[None] | None = None
        latest = store.latest()
        # A bad setting is refused now, and not when a standby takes over.
        self._session = open_session(store, Version(latest.header, latest.arrays), options)
        require_topics(self._session.schema, settings.related_topics)
        self._identity = f"deepgbm-{latest.header.model_id}-learner"
        chooses = bool(self._session.schema.candidates and settings.publish)
        group = settings.group or self._identity
        super().__init__(store.directory, kafka, settings, group, options.inputs.formats, chooses, options.lateness)
        self._transactions = self._identity if self.group == self._identity else f"{self._identity}-{self.group}"

    async def _warm_up(self) -> None:
        """Compile the loops, and register the predictions' schema now, so that no transaction waits for that."""
        session = self._session
        settings = self._settings
        await asyncio.to_thread(session.warm_up)
        if settings.predictions:
            has_quantiles = bool(session.quantiles)
            await self.schemas.writer(settings.predictions_format, settings.predictions, session.schema, has_quantiles)

    async def _claim(self) -> None:
        """Claim the model by writing its next version. It waits for as long as another learner holds the model."""
        self._writer = await self._wait_to_claim()
        self._fence = self._writer.fence
        await asyncio.to_thread(self._fence.start, self.fail_from_thread, self._looking_at_store)
        self._free_bytes = lambda: self._fence.free_bytes  # events must not wait for the store's answer
        with suppress(StorageError):
            await asyncio.to_thread(delete_obsolete_files, self._store)
        if self._ended_sharing:
            from .distributed.handover import empty_topics

            await asyncio.to_thread(empty_topics, self.kafka, self._ended_sharing)

    async def _check_claim(self) -> None:
        """Raise if another learner has taken the model over."""
        await self._until_the_store_answers(self._store.check_claim)

    def _begin_writing(self, settle: Callable[[], Awaitable[None]]) -> None:
        """Start the checkpointer, the metrics and the notes for `status`. `settle` is the checkpointer's."""
        settings = self._settings
        self._checkpointer = Checkpointer(self._session, self._writer, settings, self.health, settle, self.spawn)
        self.monitor.add(LearnerMetrics(lambda: self._session, self._fence, self._checkpointer, self._store))
        self.spawn(self._tell_status())
        if settings.labels:
            log.info("an event waits up to %s for its label", spelled(self._session.label_wait))
        elif waiting := self._session.progress.waiting:
            log.warning("%s events wait for labels, and go on waiting until --labels is given", f"{waiting:,}")

    async def _answers(self, session: LearningSession, batch: Batch) -> Answers:
        """Have `session` take a batch, each event after the related records from before it."""
        if self.related:
            return await self.related.answer(session, batch)
        return session.take(batch.records, time.time())

    async def _let_predictions_go(self) -> None:
        """Let the producer send what is queued, so that it does not wait for the learning."""
        for _ in range(_TURNS_TO_SEND):
            await asyncio.sleep(0)

    async def _open_related(self, session: LearningSession) -> None:
        """Read the related topics into `session`, if that is a new one, from where its progress says."""
        if self.related and self.related.session is not session:
            await asyncio.to_thread(self.related.open, session, session.progress, self._settings.accept_gap, self.group)

    def _with_related_dead_letters(self, session: LearningSession, answers: Answers) -> Answers:
        """`answers`, and the related records that were rejected so far. Of several learners the trainer has those."""
        rejected = self.related.collect_rejected() if self.related else []
        if not rejected or session.role is Role.JOINER:
            return answers
        session.note_others((reason for _, reason in rejected), unknown_keys=())
        return dataclasses.replace(answers, rejected=answers.rejected + rejected)

    async def _after_records(self, records: int, now: float) -> None:
        """Attend to a request, and start what is due to be recorded. The session has the records and their offsets."""
        if records or self._fence.request:
            self._store.pace.note_work()
        request = self._fence.request
        if request and request.name != self._session.progress.last_request:
            await self._attend_to(request, now)
        self._checkpointer.after_batch(records, now)

    def _use_idle_time(self, is_quiet: bool) -> None:
        """Replay for a moment, as no record waits. That is longer on a topic that `is_quiet`, with none for a while."""
        for _ in range(_IDLE_STEPS_WHEN_QUIET if is_quiet else 1):
            if not self._session.use_idle_time():
                break

    async def _end_writing(self) -> None:
        """Learn what is pending, write the last version, and give up the lease."""
        self._session.flush()
        await self._checkpointer.finish()
        await asyncio.to_thread(self._fence.release)

    def _lags(self) -> tuple[dict[str, int], list[LearnerNote]]:
        """The offsets that are not yet handled, and the notes of the learners if there are several."""
        return self.traffic.lag, []

    def _latest_sharing(self) -> Sharing | None:
        """Where several learners stand, if the latest version that can be read is theirs."""
        for number in reversed(self._store.numbers()):
            with suppress(DamagedVersionError, MissingVersionError):
                return self._store.header(number).progress.sharing
        return None

    def _goes_on_with(self, sharing: Sharing) -> bool:
        """Whether this learner is one of those that share the model so."""
        return False

    def _group_to_outwait(self, sharing: Sharing | None) -> str | None:
        """A consumer group whose members must be gone before this learner may claim the model."""
        return sharing.group if sharing and not self._goes_on_with(sharing) else None

    def _may_claim(self) -> bool:
        """False while other learners share the model, even if their trainer has just died."""
        group = self._group_to_outwait(self._latest_sharing())
        if group is None:
            return True
        with Cluster(self.kafka) as cluster:
            return not cluster.has_members(group)

    async def _ask_cluster(self, question: Callable[[Cluster], T]) -> T:
        def ask() -> T:
            with Cluster(self.kafka) as cluster:
                return question(cluster)

        return await asyncio.to_thread(ask)

    def _stand_by(self, waiting: bool) -> None:
        """A hook for subclasses: `waiting` says whether another learner still holds the model."""

    async def _tell_status(self) -> None:
        """Keep the lease's note for `deepgbm status` fresh. A new change or kind of dead letter goes out at once."""
        told_troubles = None
        learned = self._session.progress.outcomes["learned"]
        learned_at = None
        while True:
            progress = self._session.progress
            now = datetime.now(UTC)
            if progress.outcomes["learned"] != learned:
                learned = progress.outcomes["learned"]
                learned_at = now
            lag, learners = self._lags()
            note = Note(
                time=now,
                lease_seconds=self._settings.lease_seconds,
                progress=progress,
                promotable=self._session.promotable,
                lag=lag,
                stalls=list(self.health.stalls().values()),
                learned_at=learned_at,
                label_topic=self._settings.labels,
                learners=learners,
                related=self.related.notes() if self.related else [],
            )
            troubles = [*progress.changes, *progress.dead_letters]
            self._fence.tell(msgspec.json.encode(note), urgent=troubles != told_troubles)
            told_troubles = troubles
            await asyncio.sleep(_NOTE_SECONDS)

    def _looking_at_store(self) -> AbstractContextManager[None]:
        """A block around a request to the store, by which `health` learns of one that fails or hangs."""
        return self.health.attempt("store", f"{self._store.directory} does not answer")

    async def _until_the_store_answers(self, work: Callable[[], T]) -> T:
        """Run `work` on a thread, trying again after the store's errors for up to --broker-timeout.

        The store has answered before, so it is worth waiting for as a broker is. A full disk stays full, and raises at
        once.
        """
        deadline = time.monotonic() + self.kafka.broker_timeout
        while True:
            try:
                with self._looking_at_store():
                    return await asyncio.to_thread(work)
            except StorageError as error:
                if isinstance(error, DiskFullError) or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(1)

    async def _attend_to(self, request: Request, now: float) -> None:
        """Take a request one step on: start to read its subject, or carry it out once that is read.

        Its file stays until a version answers it, so after a crash it is carried out again.
        """
        if self._subject and self._subject[0] == request:
            if self._checkpointer.takes_request:
                subject = self._subject[1]
                self._subject = None
                self._session, first = await asyncio.to_thread(self._answer, request, subject)
                self._checkpointer.go_on_with(self._session, first, now)
        elif not self._reading_subject or self._reading_subject.done():
            self._reading_subject = self.spawn(self._read_subject(request))

    async def _read_subject(self, request: Request) -> None:
        """Read what a request is about, beside the agent. If the store fails, the fence finds the request again."""
        try:
            self._subject = request, await asyncio.to_thread(read_subject, self._store, request)
        except StorageError as error:
            log.error("%s; the request to %s waits", error, request.action)
            self._fence.request = None

    def _answer(self, request: Request, subject: Subject) -> tuple[LearningSession, IncrementalVersion]:
        """Carry out or refuse a request. Returns the session that goes on, and its first version, which the writer has
        noted.

        It asks nothing of the store, since events wait for it.
        """
        saved = self._fence.saved
        earlier = self._session

        def opened(version: Version) -> LearningSession:
            require_topics(version.header.origin.schema, self._settings.related_topics)
            pinned = earlier.answering if version.header.progress.pinned else None
            if version.header.reason == "pin" and isinstance(subject, Version):
                pinned = model_of(subject).for_serving()
            if pinned and isinstance(subject, Erasure):
                pinned = pinned.copy()
                pinned.forget(subject)
                pinned = pinned.for_serving()
            return self.session_class(version, self._options, pinned, earlier)

        if request.action == "replace":
            earlier.flush()  # the challenger may have learned the open mini-batch already
        current = earlier.save(saved, self._fence.next_number, "request")
        try:
            version = answer_with(subject, request, current)
            session = opened(version)
        except DeepGBMError as error:
            version = refusal(request, current, error)
            session = opened(version)
        session.version = session.progress.pinned or saved.version  # answers name only versions that exist
        first = session.save_changes(saved, version.header.version, "request")
        header = replace(version.header, progress=first.header.progress)
        self._writer.start_anew(IncrementalVersion(header, first.arrays, first.logs))
        return session, IncrementalVersion(header, {}, first.logs)

    async def _wait_to_claim(self) -> VersionWriter:
        """Stand by until the lease is free and this learner has written the next version."""
        store = self._store
        settings = self._settings
        lease = Lease(store, settings.lease_seconds)

        def claim() -> tuple[VersionWriter, IncrementalVersion, Logs] | None:
            if not (lease.is_free() and self._may_claim()):  # so that a standby's look is one request
                return None
            return VersionWriter.claim(
                store, lease, self._prepare_start, settings.delta_seconds, settings.keep_versions
            )

        # A first failure is more likely a missing right, which waiting does not mend.
        start = await asyncio.to_thread(claim)
        while not start:
            self._stand_by(True)
            await asyncio.sleep(max(_STANDBY_SECONDS, lease.seconds_to_rest()))
            start = await self._until_the_store_answers(claim)
        self._stand_by(False)
        store.pace.note_work()
        writer, first, logs = start
        self._session.note_written(first, logs)
        log.info("version %d (start): this learner writes the model", first.header.version)
        return writer

    def _prepare_start(self, number: int) -> tuple[Header, IncrementalVersion]:
        """Resume the session from the store. Returns the header that it goes on from, and the version `number`.

        That version holds the offsets to start from, so that a crash cannot move --start.
        """
        settings = self._settings
        parent, self._session = resume(self._store, self._options, settings.accept_gap, self.session_class)
        require_topics(self._session.schema, settings.related_topics)
        with Cluster(self.kafka) as cluster:
            self.inputs = cluster.require(settings.input_topics)
            sharing = parent.progress.sharing
            self._ended_sharing = None if sharing and self._goes_on_with(sharing) else sharing
            if self._ended_sharing:
                self._session = self._taken_back(parent)
            if not self._session.progress.sharing:  # else the learners' later reports say where the partitions stand
                self._place_inputs(cluster)
        return parent, self._session.save_changes(parent, number, "start")

    def _taken_back(self, shared: Header) -> LearningSession:
        """A session from a version of several learners, with all that they have sent and their waiting events."""
        from ..online.distributed.session import SharedSession  # a single learner otherwise loads none of their code
        from .distributed.handover import take_back

        session = open_session(self._store, self._store.read(shared.version), self._options, kind=SharedSession)
        asyncio.run(take_back(session, self.kafka, self._settings.accept_gap))
        version = session.save(shared, shared.version, shared.reason)
        return open_session(self._store, version, self._options, kind=self.session_class)

    def _place_inputs(self, cluster: Cluster) -> None:
        """Put in the session's progress where each partition is to be read from."""
        progress = self._session.progress
        settings = self._settings
        offsets = positions.place(progress, cluster, self.inputs, settings.start, settings.accept_gap, self.group)
        progress.offsets = {topic: saved for topic, saved in progress.offsets.items() if topic not in self.inputs}
        self._note_offsets(offsets)
        progress.topic_ids |= {topic: shape.id for topic, shape in self.inputs.items() if shape.id}

    def _reader_from(
        self, session: LearningSession, offsets: Mapping[Partition, int], limit: int, newest: float
    ) -> OrderedReader:
        """A reader of up to `limit` records a batch. `newest` is the time of the last event that began to wait."""
        settings = self._settings
        joining = Joining(settings.events, session.grace) if settings.labels else None
        return OrderedReader(offsets, limit, self._options.lateness, newest, settings.accept_gap, joining)

    def _offsets(self) -> dict[Partition, int]:
        """The session's next offset in each partition of the inputs."""
        saved = self._session.progress.offsets
        return {(topic, index): offset for topic in self.inputs for index, offset in saved[topic].items()}

    def _note_offsets(self, offsets: Mapping[Partition, int]) -> None:
        """Put the next offset of each of these partitions in the session's progress."""
        for (topic, index), offset in offsets.items():
            self._session.progress.offsets.setdefault(topic, {})[index] = offset
