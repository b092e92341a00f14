"""The half of a distributed learner that waits for the lease, and then merges all contributions into the model."""

import asyncio
import logging
import time
from contextlib import suppress

import msgspec

from ...learner.monitoring.status import LearnerNote
from ...model.errors import StorageError
from ...online.distributed.contribution import Contribution
from ...online.distributed.reducer import Reducer
from ...store import contributions
from ...store.pace import Beat
from ..kafka import positions
from ..kafka.cluster import TopicShape
from ..kafka.publisher import Publisher
from ..writing import EXPIRY_STEPS, WritingAgent

log = logging.getLogger(__name__)
_LOOK_SECONDS, _RECEIPT_SECONDS = 0.1, 0.5
_BYTES_AT_ONCE = 2**25


class ReducingAgent(WritingAgent):
    _reducer: Reducer | None = None

    def _hear(self, receipt: bytes) -> None:
        """The learner's other half gets each receipt that this one has written."""

    async def reduce(self, ended: asyncio.Event) -> None:
        """Once `ended` is set, it merges what has come, writes a version and returns."""
        await self._claim()
        if self._settings.exactly_once:  # a single learner may have left a transaction open
            await (earlier := Publisher(self.kafka, {}, self.health, self._transactions)).start()
            await earlier.abandon()
        self._reducer = reducer = Reducer()
        # A learner hands in only what it has published, so a version has nothing to wait for.
        self._begin_writing(lambda: asyncio.sleep(0), reducer.described)
        log.info("this learner is the reducer")
        answered, beat = 0.0, Beat(self._store.pace)
        while True:
            last, taken, records = ended.is_set(), [], 0
            with suppress(StorageError), self._looking_at_store():
                taken = await asyncio.to_thread(contributions.take, self._store, _BYTES_AT_ONCE)
            for run, data in taken:
                records += self._merge(reducer, run, data)
                await asyncio.sleep(0)
            session, now = self._session, time.monotonic()
            if self._settings.labels:
                session.advance(reducer.watermark(positions.partitions_of(self.inputs)), EXPIRY_STEPS + 8 * len(taken))
            session.tick(now)
            await self._after_records(records, now)
            if records or last or (beat.due and now - answered >= _RECEIPT_SECONDS):
                answered, receipt = now, msgspec.msgpack.encode(reducer.receipt(self._session, beat.announce()))
                with suppress(StorageError), self._looking_at_store():
                    await asyncio.to_thread(contributions.write_receipt, self._store, receipt)
                    self._hear(receipt)
            if last:
                return await self._end_writing()
            await (asyncio.sleep(0) if records else self._store.pace.sleep(_LOOK_SECONDS))

    def _merge(self, reducer: Reducer, run: str, data: bytes) -> int:
        try:
            contribution = Contribution.from_bytes(data)
        except ValueError as error:
            log.warning("a contribution is damaged, so its learner will read those events again: %s", error)
            reducer.refuse(run)
            return 0
        return reducer.merge(self._session, contribution)

    def note_growth(self, shapes: dict[str, TopicShape]) -> None:
        self.inputs = shapes  # the group gives out the new partitions by itself

    def _lags(self) -> tuple[dict[str, int], list[LearnerNote]]:
        learners = self._reducer.learners if self._reducer else []
        return {topic: sum(own.lag.get(topic, 0) for own in learners) for topic in self.inputs}, learners
