"""When a learner's work is recorded, and in which order.

There are three kinds of record. A commit moves the consumer group's offsets, once the broker has the predictions before
them. A version saves the learner's whole state with its offsets. A delta offers the model's latest changes to scorers
between versions. An operator's request, such as a rollback, is answered by a version too.

A scorer is a process that only predicts. The session is the learner's state in memory, and the fence holds its right to
write and knows the last saved version. The writer first notes changes, which takes them into its own copy, and then
writes them. Logs hold the events that wait for labels. `now` is from a monotonic clock.
"""

import asyncio
import functools
import logging
import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from ..model.changes import Coarse
from ..model.errors import DeepGBMError, DiskFullError, StorageError
from ..online.learning_session import LearningSession
from ..store.log_files import spilled
from ..store.version import Header, IncrementalVersion, Logs
from ..store.writer import VersionWriter
from .monitoring.health import Health
from .settings import RunSettings

log = logging.getLogger(__name__)
_COMMIT_SECONDS = 1.0  # between commits: about this much of the predictions is repeated after a crash
_RETRY_SECONDS = 5.0  # after a version that failed: sooner ends the fault sooner, and loads a failing store
_DELTAS_KEPT_SECONDS = 30.0  # at least: a scorer that loads a large model must find those that followed it
_SPILL_RECORDS = 100_000  # between spills: fewer hold less memory, and make more temporary files
_KEPT_ON_A_FULL_DISK = 2  # versions: the latest, and one to fall back on if that is damaged
_IDLE_VERSION_SECONDS = 3600.0  # with several learners, whose reports move an offset even while nothing happens
Described = tuple[dict[str, Any], Coarse, bool]  # for a delta: as `VersionWriter.write_delta` takes them


def _do_nothing() -> None:
    pass


def _running(task: asyncio.Task[None] | None) -> bool:
    return task is not None and not task.done()


class Checkpointer:
    """Runs commits, deltas and versions beside the agent, one of each at a time.

    The agent never waits for them: what falls due meanwhile starts later, and covers more. The agent's own share is to
    capture what has changed.
    """

    def __init__(
        self,
        session: LearningSession,
        writer: VersionWriter,
        settings: RunSettings,
        health: Health,
        settle: Callable[[], Awaitable[None]],
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
    ) -> None:
        """`settle()` is done once all that was published since its last call is safe with the broker."""
        self._session = session
        self._writer = writer
        self._fence = writer.fence
        self._settings = settings
        self._health = health
        self._settle = settle
        self._spawn = spawn
        self.failed_writes = 0
        self._write_error: StorageError | None = None  # of the last version
        self._fatal_error: Exception | None = None
        self._deltas_fail = False
        self._committing: asyncio.Task[None] | None = None
        self._offering: asyncio.Task[None] | None = None
        self._writing: asyncio.Task[None] | None = None
        self._spilling: asyncio.Task[None] | None = None
        self._held_logs: Logs = {}  # those of the version that is on its way
        self._answer: IncrementalVersion | None = None  # to an operator's request, until it is written
        self._unsaved_records = self._unspilled_records = 0
        self._last_version_time = self._last_commit_time = self._last_delta_pruning = time.monotonic()
        self._next_delta_time = self._last_version_time if settings.delta_seconds else math.inf

    @property
    def takes_request(self) -> bool:
        """Whether an operator's request may be carried out now: nothing is being written, and no answer waits."""
        return self._idle and not self._answer

    @property
    def _idle(self) -> bool:
        """Whether no delta, version or spill to temporary files is on its way. A commit may be."""
        return not any(map(_running, (self._offering, self._writing, self._spilling)))

    def is_ready(self, now: float) -> bool:
        """Whether a version may be started now: nothing is being written, and none has just failed."""
        return self._idle and not (self._write_error and now - self._last_version_time < _RETRY_SECONDS)

    def go_on_with(self, session: LearningSession, answer: IncrementalVersion, now: float) -> None:
        """Switch to the `session` that a request has made, and start to write `answer`, its first version.

        The writer has noted that version. No other is written before it.
        """
        self._session = session
        self._answer = answer
        self.start(answer.header.reason, now)

    def after_batch(self, records: int, now: float) -> None:
        """Start what is due: a version, a delta for scorers, or a commit of what has been published."""
        self._unsaved_records += records
        self._unspilled_records += records
        reason = self._version_due(now) if self._idle else None
        if reason:
            self.start(reason, now)
            return
        if not _running(self._offering):
            described = self._delta_if_due(now)
            if described:
                note = functools.partial(self._writer.note_model, self._session.model_changes())
                self._offering = self._beside(self._offer(note, described))
        if not _running(self._committing) and now - self._last_commit_time >= _COMMIT_SECONDS:
            self._commit(now)
        version_is_late = self._write_error or _running(self._writing)
        if version_is_late and self._unspilled_records >= _SPILL_RECORDS and not _running(self._spilling):
            logs = self._session.waiting_logs()
            self._spilling = self._beside(self._spill(logs, self._held_logs))
            self._unspilled_records = 0

    def _version_due(self, now: float) -> str | None:
        """The reason for writing a version now, or None if there is none."""
        age = now - self._last_version_time
        if self._write_error and age >= _RETRY_SECONDS:
            return "time"
        if self._unsaved_records >= self._settings.version_every_events:
            return "events"
        if age < self._settings.version_every_seconds:
            return None
        progress = self._session.progress
        saved = self._fence.saved.progress
        if age < _IDLE_VERSION_SECONDS:
            saved = replace(saved, sharing=progress.sharing)
        return "time" if progress != saved else None

    def _delta_if_due(self, now: float) -> Described | None:
        """The model's description for a delta, if one is due. One that the guard holds back stays due."""
        session = self._session
        if self._answer or now < self._next_delta_time or not session.offers_deltas:
            return None
        session.hurry()
        if not session.offers_deltas:  # the guard objects to what was just learned
            return None
        self._next_delta_time = now + self._settings.delta_seconds
        return *session.describe_model(), session.promotable

    def start(self, reason: str, now: float) -> None:
        """Start a version. No version or delta may be on its way."""
        self._raise_if_failed()
        described = self._delta_if_due(now)
        committing = self._commit(now)  # first, as one of several learners ends a round with it
        number = self._fence.next_number
        if self._answer:
            version = _renumbered(self._answer, number)
            note = _do_nothing  # the writer has noted it
        else:
            version = self._session.save_changes(self._fence.saved, number, reason)
            note = functools.partial(self._writer.note_version, version)
        self._last_version_time = now
        self._unsaved_records = 0
        self._held_logs = version.logs
        if not self._write_error:
            self._unspilled_records = 0
        self._offering = self._beside(self._offer(note, described, self._writer.pack_version))
        self._writing = self._beside(self._write(self._offering, committing, version.header, version.logs))

    def _commit(self, now: float) -> asyncio.Task[None]:
        """Start to commit what has been published so far. Its task ends after that of the commit before it."""

        async def commit(earlier: asyncio.Task[None] | None, settled: Awaitable[None]) -> None:
            await self._after(earlier)
            await settled

        self._committing = self._beside(commit(self._committing, self._settle()))
        self._last_commit_time = now
        return self._committing

    async def _write(self, noted: asyncio.Task[None], settled: asyncio.Task[None], header: Header, logs: Logs) -> None:
        """Write the version `header`, after its changes are `noted` and its predictions are `settled`.

        The order is what keeps the promises: a crash between any two steps only repeats work.
        """
        # 1. Scorers get their delta first. It is no part of a version, so it promises nothing.
        await self._after(noted)
        # 2. The broker has every prediction and dead letter, and the group's offsets say so.
        await self._after(settled)
        try:
            with self._health.attempt("store", "a version is not yet written"):
                # 3. The segments are written. They are orphans until a manifest names them.
                written = await asyncio.to_thread(self._writer.write_segments, header)
                # 4. The manifest makes the version exist, and says that these events are done.
                await asyncio.to_thread(self._writer.write_manifest, header, written)
        except StorageError as error:
            self.failed_writes += 1
            self._write_error = error
            self._held_logs = logs if self._answer else {}
            if isinstance(error, DiskFullError):
                with suppress(StorageError):
                    await asyncio.to_thread(self._fence.prune, _KEPT_ON_A_FULL_DISK)
                    await asyncio.to_thread(self._writer.prune_deltas, all_of_them=True)
            log.error("%s; going on, and trying again with the next version", error)
            return
        self._write_error = None
        self._answer = None
        self._held_logs = {}
        self._fence.note_written(header)
        self._session.note_written(IncrementalVersion(header, {}, logs), written.logs)
        # 5. Only now may older files go. If that fails, the next version prunes again.
        with suppress(StorageError):
            await asyncio.to_thread(self._fence.prune)
            last = header.reason == "shutdown"
            if last or self._last_version_time - self._last_delta_pruning >= _DELTAS_KEPT_SECONDS:
                self._last_delta_pruning = self._last_version_time
                await asyncio.to_thread(self._writer.prune_deltas, all_of_them=last)

    async def _offer(
        self, note: Callable[[], None], described: Described | None, then: Callable[[], None] = _do_nothing
    ) -> None:
        """On a thread: `note` the session's changes, write a delta if one is `described`, and call `then`."""

        def offer() -> None:
            note()
            try:
                if described:
                    self._writer.write_delta(*described)
                    self._deltas_fail = False
            except StorageError as error:
                if not self._deltas_fail:
                    log.warning("%s; scorers go back to the promoted version meanwhile", error)
                self._deltas_fail = True
            then()

        with self._health.attempt("store", "a delta is not yet written"):
            await asyncio.to_thread(offer)

    async def _spill(self, logs: Logs, held: Logs) -> None:
        """Move waiting events to temporary files while no version takes them out of memory.

        The chunks of `held` stay, since a version that is on its way reads them.
        """
        spared = {chunk for saved_log in held.values() for chunk in saved_log.chunks}
        try:
            for chunk, words, serials in await asyncio.to_thread(spilled, logs, spared):
                chunk.words = words
                chunk.serials = serials
        except DeepGBMError as error:
            log.warning("%s; they stay in memory", error)

    def _beside(self, work: Awaitable[None]) -> asyncio.Task[None]:
        """Run `work` beside the agent. If it fails, no later step of any kind may go on."""

        async def watched() -> None:
            try:
                await work
            except Exception as error:
                self._fatal_error = self._fatal_error or error
                raise

        return self._spawn(watched())

    async def _after(self, task: asyncio.Task[None] | None) -> None:
        """Wait for `task`, without passing a cancellation on to it. Then raise if any work has failed."""
        if task:
            await asyncio.shield(task)
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        """Raise the first error of any work that ran beside the agent."""
        if self._fatal_error:  # answers may be unacknowledged, so no later version may pass over them
            raise self._fatal_error

    async def wait(self) -> None:
        """Wait until all that is on its way has ended, and raise if any of it has failed."""
        for task in (self._writing, self._offering, self._committing, self._spilling):
            await self._after(task)

    async def finish(self) -> None:
        """Record everything, for a clean stop."""
        await self.wait()
        await self._after(self._commit(time.monotonic()))
        earlier_failures = self.failed_writes
        while self._answer or self._session.progress != self._fence.saved.progress:
            if self.failed_writes == earlier_failures + 2:  # the first failure may have made room
                raise StorageError(str(self._write_error))
            is_last = not self._answer  # an answer keeps its own state, so another version must follow it
            self.start("shutdown", time.monotonic())
            await self.wait()
            if is_last and not self._write_error:
                return


def _renumbered(answer: IncrementalVersion, number: int) -> IncrementalVersion:
    """The same version under `number`, since a write whose fate is unknown uses up its number."""
    header = answer.header
    naming_itself = [
        name for name in ("version", "snapshot", "last_promoted") if getattr(header, name) == header.version
    ]
    header = replace(header, **dict.fromkeys(naming_itself, number))
    return IncrementalVersion(header, answer.arrays, answer.logs)
