"""When a learner's work is recorded, and in which order."""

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
from ..model.errors import DiskFullError, StorageError
from ..online.learning_session import LearningSession
from ..store.log_files import spilled
from ..store.version import Header, IncrementalVersion, Logs
from ..store.writer import VersionWriter
from .monitoring.health import Health
from .settings import RunSettings

log = logging.getLogger(__name__)
_COMMIT_SECONDS = 1.0
_RETRY_SECONDS = 5.0
_DELTAS_KEPT_SECONDS = 30.0  # at least: a scorer that loads a large model must find those that followed it
_SPILL_RECORDS = 100_000
_KEPT_ON_A_FULL_DISK = 2
Described = tuple[dict[str, Any], Coarse]
Describe = Callable[[LearningSession], Described]


def _running(task: asyncio.Task[None] | None) -> bool:
    return task is not None and not task.done()


class Checkpointer:
    """Commits, deltas and versions run beside the agent, one of each at a time. The agent never waits for them: what
    falls due meanwhile starts later, and covers more. The agent's own share is to capture what has changed."""

    def __init__(
        self,
        session: LearningSession,
        writer: VersionWriter,
        settings: RunSettings,
        health: Health,
        settle: Callable[[], Awaitable[None]],
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
        describe: Describe = LearningSession.describe_model,
    ) -> None:
        """`settle()` is done once all that was published since its last call is safe with the broker."""
        self._session, self._writer, self._fence, self._settings = session, writer, writer.fence, settings
        self._health, self._settle, self._spawn, self._describe = health, settle, spawn, describe
        self.failed_writes = 0
        self._failure: StorageError | None = None  # of the last version
        self._broken: Exception | None = None
        self._deltas_fail = False
        self._committing: asyncio.Task[None] | None = None
        self._offering: asyncio.Task[None] | None = None
        self._writing: asyncio.Task[None] | None = None
        self._spilling: asyncio.Task[None] | None = None
        self._held: Logs = {}  # those of the version that is on its way
        self._answer: IncrementalVersion | None = None  # to an operator's request, until it is written
        self._records = self._unspilled = 0
        self._versioned = self._committed = self._deltas_pruned = time.monotonic()
        self._delta_due = self._versioned if settings.delta_seconds else math.inf

    @property
    def takes_request(self) -> bool:
        return self._idle and not self._answer

    @property
    def _idle(self) -> bool:
        return not any(map(_running, (self._offering, self._writing, self._spilling)))

    def go_on_with(self, session: LearningSession, answer: IncrementalVersion, now: float) -> None:
        """The writer has noted `answer`, the first version of `session`. No other is written before it."""
        self._session, self._answer = session, answer
        self.start(answer.header.reason, now)

    def after_batch(self, records: int, now: float) -> None:
        """Start what is due: a version, a delta for scorers, or a commit of what has been published."""
        self._records, self._unspilled = self._records + records, self._unspilled + records
        if self._idle and (reason := self._version_due(now)):
            return self.start(reason, now)
        if not _running(self._offering) and (described := self._delta(now)):
            note = functools.partial(self._writer.note_model, self._session.model_changes())
            self._offering = self._beside(self._offer(note, described))
        if not _running(self._committing) and now - self._committed >= _COMMIT_SECONDS:
            self._commit(now)
        overdue = self._failure or _running(self._writing)
        if overdue and self._unspilled >= _SPILL_RECORDS and not _running(self._spilling):
            logs = self._session.waiting_logs()
            self._spilling, self._unspilled = self._beside(self._spill(logs, self._held)), 0

    def _version_due(self, now: float) -> str | None:
        if self._failure and now - self._versioned >= _RETRY_SECONDS:
            return "time"
        if self._records >= self._settings.version_every_events:
            return "events"
        old = now - self._versioned >= self._settings.version_every_seconds
        return "time" if old and self._session.progress != self._fence.saved.progress else None

    def _delta(self, now: float) -> Described | None:
        """If one is due. One that the guard holds back stays due, and goes as soon as it may."""
        session = self._session
        if self._answer or now < self._delta_due or not session.promotable:
            return None
        session.hurry()
        if not session.promotable:  # the guard objects to what was just learned
            return None
        self._delta_due = now + self._settings.delta_seconds
        return self._describe(session)

    def start(self, reason: str, now: float) -> None:
        """Start a version. No version or delta may be on its way."""
        self._check()
        described, number, writer = self._delta(now), self._fence.next_number, self._writer
        if self._answer:
            version, note = _renumbered(self._answer, number), lambda: None
        else:
            version = self._session.save_changes(self._fence.saved, number, reason)
            note = functools.partial(writer.note_version, version)
        self._versioned, self._records, self._held = now, 0, version.logs
        self._unspilled = self._unspilled if self._failure else 0
        self._offering = self._beside(self._offer(note, described, writer.pack_version))
        self._writing = self._beside(self._write(self._offering, self._commit(now), version.header, version.logs))

    def _commit(self, now: float) -> asyncio.Task[None]:
        async def commit(earlier: asyncio.Task[None] | None, settled: Awaitable[None]) -> None:
            await self._after(earlier)
            await settled

        self._committing, self._committed = self._beside(commit(self._committing, self._settle())), now
        return self._committing

    async def _write(self, noted: asyncio.Task[None], settled: asyncio.Task[None], header: Header, logs: Logs) -> None:
        """The order is what keeps the promises: a crash between any two steps only repeats work."""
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
            self.failed_writes, self._failure = self.failed_writes + 1, error
            self._held = logs if self._answer else {}
            if isinstance(error, DiskFullError):
                with suppress(StorageError):
                    await asyncio.to_thread(self._fence.prune, _KEPT_ON_A_FULL_DISK)
                    await asyncio.to_thread(self._writer.prune_deltas, True)
            return log.error("%s; going on, and trying again with the next version", error)
        self._failure, self._answer, self._held = None, None, {}
        self._fence.note_written(header)
        self._session.note_written(IncrementalVersion(header, {}, logs), written.logs)
        # 5. Only now may older files go. If that fails, the next version prunes again.
        with suppress(StorageError):
            await asyncio.to_thread(self._fence.prune)
            if (last := header.reason == "shutdown") or self._versioned - self._deltas_pruned >= _DELTAS_KEPT_SECONDS:
                self._deltas_pruned = self._versioned
                await asyncio.to_thread(self._writer.prune_deltas, last)

    async def _offer(
        self, note: Callable[[], None], described: Described | None, then: Callable[[], None] = lambda: None
    ) -> None:
        """Note the session's changes, and pass them on to scorers."""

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
        """Waiting events leave memory with a version. While none is written, they go to temporary files."""
        spared = {chunk for own in held.values() for chunk in own.chunks}
        try:
            for chunk, words, serials in await asyncio.to_thread(spilled, logs, spared):
                chunk.words, chunk.serials = words, serials
        except OSError as error:
            log.warning("waiting events stay in memory, as TMPDIR does not take them: %s", error)

    def _beside(self, work: Awaitable[None]) -> asyncio.Task[None]:
        async def watched() -> None:
            try:
                await work
            except Exception as error:
                self._broken = self._broken or error
                raise

        return self._spawn(watched())

    async def _after(self, task: asyncio.Task[None] | None) -> None:
        if task:
            await asyncio.shield(task)
        self._check()

    def _check(self) -> None:
        if self._broken:  # answers may be unacknowledged, so no later version may pass over them
            raise self._broken

    async def wait(self) -> None:
        """Until all that is on its way has ended."""
        for task in (self._writing, self._offering, self._committing, self._spilling):
            await self._after(task)

    async def finish(self) -> None:
        """Record everything, for a clean stop."""
        await self.wait()
        await self._after(self._commit(time.monotonic()))
        failed = self.failed_writes
        while self._answer or self._session.progress != self._fence.saved.progress:
            if self.failed_writes == failed + 2:  # the first failure may have made room
                raise StorageError(str(self._failure))
            last = not self._answer
            self.start("shutdown", time.monotonic())
            await self.wait()
            if last and not self._failure:
                return


def _renumbered(answer: IncrementalVersion, number: int) -> IncrementalVersion:
    """A write whose fate is unknown uses up its number."""
    header = answer.header
    own = [name for name in ("version", "snapshot", "last_promoted") if getattr(header, name) == header.version]
    return IncrementalVersion(replace(header, **dict.fromkeys(own, number)), answer.arrays, answer.logs)
