"""When a learner's work is recorded, and in which order."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from ..model.errors import DeepGBMError, DiskFullError, StorageError
from ..model.store.version import Capture
from ..online.claim import Claim
from ..online.learning_session import LearningSession
from ..online.recorder import Recorder
from .monitoring.health import Health
from .settings import RunSettings

log = logging.getLogger(__name__)
_COMMIT_SECONDS = 1.0
_RETRY_SECONDS = 5.0
_WRITING = "a version is not yet written"
_KEPT_ON_A_FULL_DISK = 2


class Checkpointer:
    """One checkpoint runs at a time, beside the agent. The agent's own share is to capture what has changed."""

    def __init__(
        self,
        session: LearningSession,
        recorder: Recorder,
        claim: Claim,
        settings: RunSettings,
        health: Health,
        settle: Callable[[], Awaitable[None]],
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
    ) -> None:
        """`settle()` is done once all that was published before the call is safe with the broker."""
        self._claim, self._settings, self._settle, self._spawn = claim, settings, settle, spawn
        self._health, self.failed_writes = health, 0
        self._running: asyncio.Task[None] | None = None
        self._broken = self._deltas_fail = False
        self.go_on_with(session, recorder)

    def go_on_with(self, session: LearningSession, recorder: Recorder) -> None:
        """`recorder` has just written the first version of `session`."""
        self._session, self._recorder, self._records = session, recorder, 0
        self._health.note("store", None, _WRITING)
        self._failure: StorageError | None = None  # of the last version
        self._versioned = self._committed = time.monotonic()
        self._delta_due = self._versioned if self._settings.delta_seconds else math.inf

    async def after_batch(self, records: int, now: float) -> None:
        """Start what is due: a version, a delta for scorers, or only a commit of what has been published."""
        self._records += records
        busy = self._running is not None and not self._running.done()
        if reason := self._version_due(now):
            await self.start(reason, now)
        elif not busy and (self._offers_delta(now) or now - self._committed >= _COMMIT_SECONDS):
            await self.start(None, now)

    def _offers_delta(self, now: float) -> bool:
        """One that the guard holds back stays due, and goes as soon as it may."""
        return now >= self._delta_due and self._session.promotable

    def _version_due(self, now: float) -> str | None:
        if self._records >= self._settings.version_every_events:
            return "events"
        if self._failure and now - self._versioned >= _RETRY_SECONDS:
            return "time"
        old = now - self._versioned >= self._settings.version_every_seconds
        return "time" if old and self._session.progress != self._claim.saved.progress else None

    async def start(self, reason: str | None, now: float) -> None:
        """Start to record what has been published and, given a reason, what has been learned."""
        await self.wait()
        session, saved, capture = self._session, self._claim.saved, None
        if self._offers_delta(now):
            session.hurry()
        if delta := self._offers_delta(now):  # the guard may object to what was just learned
            self._delta_due = now + self._settings.delta_seconds
        if reason:
            capture, self._versioned, self._records = session.capture(saved, self._claim.next_number, reason), now, 0
            self._failure = None
        self._committed = now
        offer = self._offer(capture, delta)
        self._running = self._spawn(self._unless_broken(self._commit(offer, self._settle(), capture)))

    async def _commit(
        self, offer: Callable[[], None] | None, settled: Awaitable[None], capture: Capture | None
    ) -> None:
        """The order is what keeps the promises: a crash between any two steps only repeats work."""
        # 1. Scorers get their delta first. It is no part of a version, so it promises nothing.
        if offer:
            with self._health.attempt("store", "a delta is not yet written"):
                await asyncio.to_thread(offer)
        # 2. The broker has every prediction and dead letter, and the group's offsets say so.
        await settled
        if not capture:
            return
        try:
            with self._health.attempt("store", _WRITING):
                # 3. The segments are written. They are orphans until a manifest names them.
                written = await asyncio.to_thread(self._recorder.write_segments, capture.header)
                # 4. The manifest makes the version exist, and says that these events are done.
                await asyncio.to_thread(self._recorder.write_manifest, capture.header, written)
        except StorageError as error:
            self.failed_writes, self._failure = self.failed_writes + 1, error
            if isinstance(error, DiskFullError):
                with suppress(StorageError):
                    await asyncio.to_thread(self._claim.prune, _KEPT_ON_A_FULL_DISK)
            return log.error("%s; going on, and trying again with the next version", error)
        self._claim.note_written(capture.header)
        self._session.note_written(capture, written.logs)
        # 5. Only now may older files go. If that fails, the next version prunes again.
        with suppress(StorageError):
            await asyncio.to_thread(self._claim.prune)
            await asyncio.to_thread(self._recorder.prune_deltas, capture.header.reason == "shutdown")

    def _offer(self, capture: Capture | None, delta: bool) -> Callable[[], None] | None:
        """The work, for another thread, of noting the session's changes and passing them on to scorers."""
        if not (capture or delta):
            return None
        recorder, described = self._recorder, self._session.describe_model() if delta else None
        model = {} if capture else self._session.capture_model()

        def offer() -> None:
            recorder.note_version(capture) if capture else recorder.note_model(model)
            try:
                if described:
                    recorder.write_delta(*described)
                    self._deltas_fail = False
            except StorageError as error:
                if not self._deltas_fail:
                    log.warning("%s; scorers go back to the promoted version meanwhile", error)
                self._deltas_fail = True

        return offer

    async def _unless_broken(self, checkpoint: Awaitable[None]) -> None:
        self._broken = True
        await checkpoint
        self._broken = False

    async def wait(self) -> None:
        """Until the running checkpoint has ended."""
        if self._running:
            await asyncio.shield(self._running)
        if self._broken:  # answers may be unacknowledged, so no later version may pass over them
            raise DeepGBMError("stopping after an earlier error")

    async def finish(self) -> None:
        """Record everything, for a clean stop."""
        await self.wait()
        changed = self._session.progress != self._claim.saved.progress
        for _ in range(2):  # the first failure may have made room
            await self.start("shutdown" if changed else None, time.monotonic())
            await self.wait()
            if not (changed and self._failure):
                return
        raise StorageError(str(self._failure))
