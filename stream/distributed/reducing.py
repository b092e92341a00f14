"""The half of a distributed learner that waits for the lease, and then merges all contributions into the model.

A contribution is a round of one learner's work, left as a file. The reducer's receipt tells all what it has merged.

The lease is the file that shows which learner writes the model, and that one is the reducer. A run is one learner's
work from one start in the model's offsets. A version is a saved state of the model.
"""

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
_LOOK_SECONDS = 0.1  # between looks for contributions: shorter merges sooner, and asks the store more often
_RECEIPT_SECONDS = 0.5  # between the receipts that only show that the reducer lives
_BYTES_AT_ONCE = 2**25  # of contributions between two receipts: more takes fewer listings, and more memory
_EXPIRY_STEPS_PER_CONTRIBUTION = 8  # more ends waits sooner after a burst, and holds up the next merge


class ReducingAgent(WritingAgent):
    _reducer: Reducer | None = None

    def _hear(self, receipt: bytes) -> None:
        """The learner's other half gets each receipt that this one has written."""

    async def reduce(self, ended: asyncio.Event) -> None:
        """Claim the model, and merge contributions and write receipts until `ended` is set.

        It then merges what has come, writes a version and returns.
        """
        await self._claim()
        if self._settings.exactly_once:  # a single learner may have left a transaction open
            earlier = Publisher(self.kafka, {}, self.health, self._transactions)
            await earlier.start()
            await earlier.abandon()
        self._reducer = reducer = Reducer()
        # A learner hands in only what it has published, so a version has nothing to wait for.
        self._begin_writing(lambda: asyncio.sleep(0), reducer.described)
        log.info("this learner is the reducer")
        last_receipt_time = 0.0
        beat = Beat(self._store.pace)
        while True:
            last = ended.is_set()
            taken = []
            records = 0
            with suppress(StorageError), self._looking_at_store():
                taken = await asyncio.to_thread(contributions.take, self._store, _BYTES_AT_ONCE)
            for run, data in taken:
                records += self._merge(reducer, run, data)
                await asyncio.sleep(0)
            session = self._session
            now = time.monotonic()
            if self._settings.labels:
                watermark = reducer.watermark(positions.partitions_of(self.inputs))
                session.advance(watermark, EXPIRY_STEPS + _EXPIRY_STEPS_PER_CONTRIBUTION * len(taken))
            session.tick(now)
            await self._after_records(records, now)
            if records or last or (beat.due and now - last_receipt_time >= _RECEIPT_SECONDS):
                last_receipt_time = now
                receipt = msgspec.msgpack.encode(reducer.receipt(self._session, beat.announce()))
                with suppress(StorageError), self._looking_at_store():
                    await asyncio.to_thread(contributions.write_receipt, self._store, receipt)
                    self._hear(receipt)
            if last:
                return await self._end_writing()
            if records:
                await asyncio.sleep(0)
            else:
                lags, _ = self._lags()
                if not any(lags.values()):
                    self._use_idle_time(is_quiet=True)
                await self._store.pace.sleep(_LOOK_SECONDS)

    def _merge(self, reducer: Reducer, run: str, data: bytes) -> int:
        """Merge one contribution, and return its count of records. A damaged one makes its `run` start again."""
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
        """Each topic's lag, summed over all learners, and the learners' latest notes."""
        learners = self._reducer.learners if self._reducer else []
        return {topic: sum(learner.lag.get(topic, 0) for learner in learners) for topic in self.inputs}, learners
