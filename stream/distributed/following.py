"""The half of a distributed learner that keeps up with the trainer, while it is not that itself."""

import asyncio
import logging
import time
from contextlib import suppress

from ...model.errors import DeepGBMError, StorageError
from ...model.model import Model
from ...online.distributed.live_model import LiveModel
from ...online.distributed.messages import TrainerNote
from ...online.distributed.session import JoinerSession, SharedSession
from ...online.resume import open_session
from ...store import requests
from ...store.version import Version
from ..related.needs import require_topics
from .training import TrainingAgent

log = logging.getLogger(__name__)
_LOOK_SECONDS = 0.05  # between looks at what the trainer has said
_STANDBY_SECONDS = 0.25  # between looks for a version that is shared
_PATIENCE_SECONDS = 5.0  # for such a version, after which it says that it waits


class FollowingAgent(TrainingAgent):
    _active: SharedSession  # the session that predicts: the trainer's, or a joiner's
    _live: LiveModel
    _requests_heard = 0  # the most that any other learner's model has had
    _is_void = False  # the session has taken in a round that was not committed

    async def _first_session(self) -> SharedSession:
        """Wait until the model is shared, by this learner or by another."""
        began = time.monotonic()
        while not self._has_claimed:
            sharing = await self._until_the_store_answers(self._latest_sharing)
            if sharing and self._goes_on_with(sharing):
                self.monitor.standby = False
                return await self._until_the_store_answers(lambda: self._joiner_session(None))
            if not self.monitor.standby and time.monotonic() - began > _PATIENCE_SECONDS:
                log.info("a learner with other flags may be writing the model; waiting as a standby")
                self.monitor.standby = True
            await self._store.pace.sleep(_STANDBY_SECONDS)
        self.monitor.standby = False
        return self._trainer

    def _joiner_session(self, earlier: SharedSession | None) -> JoinerSession:
        """A session from the latest version. It blocks."""
        latest = self._store.latest()
        sharing = latest.header.progress.sharing
        if not (sharing and self._goes_on_with(sharing)):
            raise DeepGBMError(f"a learner with other flags has taken {self._store.directory} over")
        require_topics(latest.header.origin.schema, self._settings.related_topics)
        return open_session(self._store, Version(latest.header, latest.arrays), self._options, earlier, JoinerSession)

    @property
    def _is_outdated(self) -> bool:
        """Whether a joiner must start again from a version: after a request, a rollback, or a round that failed."""
        session = self._active
        trainer = self._peers.trainer
        if session.trains:
            return False
        has_rolled_back = trainer is not None and trainer.rollbacks > session.progress.rollbacks
        return self._is_void or has_rolled_back or self._requests_heard > session.sharing.requests

    async def _newer_session(self) -> JoinerSession | None:
        """A session in place of an outdated one. None while the store has no version for it, or does not answer."""

        def load() -> JoinerSession | None:
            is_answer_due = bool(requests.waiting(self._store))
            sharing = self._latest_sharing()
            if is_answer_due and sharing and sharing.requests < self._requests_heard:
                return None
            return self._joiner_session(self._active)

        with suppress(StorageError), self._looking_at_store():
            if session := await asyncio.to_thread(load):
                # The directory may be a backup, which will never have what was heard of.
                session.sharing.requests = max(session.sharing.requests, self._requests_heard)
                self._peers.trainer = None
                self._live = LiveModel(self._store)
                self._is_void = False
                return session
        await asyncio.sleep(_STANDBY_SECONDS)
        return None

    async def _follow_trainer(self) -> None:
        """Do as the trainer's reports say, until this learner is the trainer."""
        stand_in: tuple[int, Model] | None = None
        complaint = ""
        while isinstance(session := self._active, JoinerSession):
            note = self._peers.trainer
            try:
                if note:
                    session.sharing.sample_share = note.sample_share
                    session.progress.join.only_class = note.only_class
                    await self._follow_model(session, note)
                    stand_in = await self._follow_guard(session, note, stand_in)
            except DeepGBMError as error:
                if str(error) != complaint:
                    log.warning("%s; going on with the model at hand", error)
                complaint = str(error)
                await asyncio.sleep(1)
            await asyncio.sleep(_LOOK_SECONDS)

    async def _follow_model(self, session: JoinerSession, note: TrainerNote) -> None:
        live = self._live
        if not live.is_at(note.delta_writer, note.delta_step):
            with self._looking_at_store():
                model = await asyncio.to_thread(live.at, note.delta_writer, note.delta_step)
            if not model:  # the note is of an earlier trainer
                return await asyncio.sleep(_STANDBY_SECONDS)
            if model.schema != session.schema:  # the session is about to be replaced
                return
            session.joiner.follow(model)
        session.version = note.version

    async def _follow_guard(
        self, session: JoinerSession, note: TrainerNote, loaded: tuple[int, Model] | None
    ) -> tuple[int, Model] | None:
        """Publish the promoted version's predictions while the guard prefers its last good state. Returns that."""
        if session.progress.pinned:
            return None
        if note.stand_in and not (loaded and loaded[0] == note.stand_in and loaded[1].schema == session.schema):
            loaded = note.stand_in, await asyncio.to_thread(self._live.of_version, note.stand_in, session.schema)
        session.joiner.publish_from(loaded[1] if note.stand_in and loaded else None)
        return loaded
