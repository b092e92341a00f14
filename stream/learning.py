"""`deepgbm run`: the agent that predicts, publishes, learns and writes versions.

It reads from the offsets in the model's latest version. The consumer group's offsets say only what is published.

A version is a saved state of the learner, and writing the next one claims the model. The session is that state in
memory. To fence off a writer is to keep it from writing any more. A standby waits for another learner to stop.
"""

import asyncio
import logging
import time
from collections.abc import Mapping

from aiokafka.errors import CommitFailedError

from ..model.errors import DeepGBMError
from ..online.records.answers import Answers
from .delivery import Delivery, ExactDelivery
from .kafka import positions
from .kafka.cluster import Cluster, Partition, TopicShape
from .kafka.publisher import Publisher
from .kafka.reader import BATCH_RECORDS, Batch, OrderedReader
from .writing import EXPIRY_STEPS, WritingAgent

log = logging.getLogger(__name__)


class LearningAgent(WritingAgent):
    async def begin(self) -> OrderedReader:
        """Claim the model and fence off its last writer.

        Returns a reader that starts where the model's version ends.
        """
        settings = self._settings
        await self._warm_up()
        # 1. Claim the model by writing its next version.
        await self._claim()
        await asyncio.to_thread(self.check_group, self._offsets())
        await self._open_related(self._session)
        # 2. Fence off the last writer's transactions, and see that no newer writer was fenced off instead.
        transactions = self._transactions if settings.exactly_once else None
        publisher = Publisher(self.kafka, self.rules, self.health, transactions, self._check_claim)
        await publisher.start()
        await self._check_claim()
        # 3. Only now do the group's offsets say for good what has been published.
        published = await asyncio.to_thread(self._published)
        if settings.exactly_once:
            self._delivery = ExactDelivery(
                publisher,
                settings,
                self.traffic,
                self.schemas,
                published,
                lambda offsets: publisher.add_offsets(self.as_commits(offsets), self.group),
            )
        else:
            self._delivery = Delivery(publisher, settings, self.traffic, self.schemas, published, self.commit)
        self._begin_writing(lambda: self._delivery.settle(self._all_offsets()))
        if self.related:
            self.follow_related(self.related, self._fence.saved, self._offsets().values())
        log.info("learning from %r as the group %r", settings.events, self.group)
        limit = min(BATCH_RECORDS, settings.version_every_events)
        self._reader = self._reader_from(self._session, self._offsets(), limit, self._session.newest_waiting)
        return self._reader

    async def handle(self, batch: Batch) -> None:
        """Predict and publish a batch, end the waits that are over, learn, and start what is due to be recorded.

        The time until the next batch goes to replay.
        """
        session = self._session
        now = time.monotonic()
        if batch.records:
            await self._publish(await self._answers(session, batch), batch.offsets)
            await self._let_predictions_go()
        else:
            await self._publish_related_dead_letters()
        if self._settings.labels:
            session.advance(batch.watermark, EXPIRY_STEPS)
            # Events then wait for the labels that would make room.
            self._reader.waits_for_stalled = session.join_is_full
        session.tick(now)
        self._note_offsets(batch.offsets)
        await self._after_records(len(batch.records), now)
        await self._open_related(self._session)
        if batch.leaves_no_lag:
            self._use_idle_time(is_quiet=not batch.records)

    def _all_offsets(self) -> dict[Partition, int]:
        """The session's next offsets, those of the related topics too."""
        return self._offsets() | self.related.offsets if self.related else self._offsets()

    async def _publish(self, answers: Answers, offsets: dict[Partition, int]) -> None:
        """Publish the answers to the records before `offsets`, and the dead letters of the related records so far."""
        if self.related:
            offsets = offsets | self.related.offsets
        await self._delivery.publish(self._with_related_dead_letters(self._session, answers), offsets)

    async def _publish_related_dead_letters(self) -> None:
        """Publish them without any event, since a version must not be written before they are."""
        if self.related and self.related.has_rejected:
            await self._publish(self._session.take((), time.time()), {})

    async def finish(self) -> None:
        await self._publish_related_dead_letters()
        await self._end_writing()

    def _stand_by(self, waiting: bool) -> None:
        """Tell the monitor whether this learner is `waiting` for another to give up the model. The start is logged."""
        if waiting and not self.monitor.standby:
            log.info("another learner is writing %s; waiting as a standby", self._store.directory)
        self.monitor.standby = waiting

    def note_growth(self, shapes: dict[str, TopicShape]) -> None:
        self._reader.wanted = frozenset(positions.partitions_of(shapes))

    async def commit(self, offsets: Mapping[Partition, int]) -> None:
        """Commit the group's offsets. The learner is no member, so the brokers refuse that if the group has any.

        A consumer commits only its own topics. So a crash may repeat the related topics' dead letters.
        """
        of_inputs = {(topic, index): offset for (topic, index), offset in offsets.items() if topic in self.inputs}
        if not of_inputs:
            return
        try:
            await super().commit(of_inputs)
        except CommitFailedError:
            raise DeepGBMError(
                f"others read as the group {self.group!r}; a learner needs a --group of its own"
            ) from None

    def _published(self) -> dict[Partition, int]:
        """The group's offsets, below which an earlier run has published."""
        offsets = self._all_offsets()
        with Cluster(self.kafka) as cluster:
            published = cluster.committed(self.group, offsets)
        again = sum(max(0, mark - offsets[partition]) for partition, mark in published.items())
        if again:
            log.info("the next %s offsets were published before: learning them without publishing", f"{again:,}")
        return published
