"""`deepgbm score`: an agent that shares a topic with others, and predicts with the promoted model.

A scorer never learns. `following` keeps up with the model directory, and gives the session to predict with.
"""

import asyncio
import logging
import math
import time
from contextlib import suppress

from aiokafka import AIOKafkaConsumer
from aiokafka.errors import CommitFailedError, IllegalStateError

from ..learner.settings import JoinSettings
from ..online.records.answers import Answers
from ..online.records.router import InputSettings
from .agent import Agent
from .delivery import Delivery
from .following import Following
from .kafka import positions
from .kafka.cluster import Cluster, Partition
from .kafka.faust_hooks import Reader
from .kafka.ordered_group_reader import OrderedGroupReader
from .kafka.publisher import Publisher
from .kafka.reader import Batch, GroupReader
from .settings import KafkaSettings, ScoreSettings

log = logging.getLogger(__name__)
_COMMIT_SECONDS = 1.0  # between commits: about this much of the predictions is repeated after a crash
_LATENESS_SECONDS = JoinSettings().lateness  # a learner's default, so that both order the records alike


class ScoringAgent(Agent):
    role = "scorer"

    def __init__(
        self,
        following: Following,
        kafka: KafkaSettings,
        settings: ScoreSettings,
        inputs: InputSettings,
        shared_group: bool,
    ) -> None:
        """`shared_group` says that the group comes from settings which a learner reads too."""
        self._settings = settings
        self._following = following
        served = following.current
        group = settings.group or f"deepgbm-{served.header.model_id}-scorer"
        if settings.group and shared_group:
            group = f"{settings.group}-scorer"
        chooses = bool(served.model.schema.candidates)
        super().__init__(following.directory, kafka, settings, group, inputs.formats, chooses, _LATENESS_SECONDS)
        self.app.consumer_options |= {"session_timeout_ms": 10_000, "heartbeat_interval_ms": 1000}
        self._offsets: dict[Partition, int] = {}
        self._committing: asyncio.Task[None] | None = None
        self._last_commit_time = time.monotonic()

    async def begin(self) -> Reader:
        """Start to follow the promoted model. Returns a reader of the partitions that the group gives this scorer."""
        await asyncio.to_thread(self.check_group, dict.fromkeys(positions.partitions_of(self.inputs), math.inf))
        await asyncio.to_thread(self._following.session().warm_up)
        publisher = Publisher(self.kafka, self.rules, self.health)
        await publisher.start()
        self._delivery = Delivery(publisher, self._settings, self.traffic, self.schemas, {}, self.commit)
        self.spawn(self._following.follow(self.health, self._settings.reload_seconds))
        self.monitor.add(self._following)
        first = await asyncio.to_thread(self._first_offsets)
        log.info("scoring %r in the group %r", self._settings.events, self.group)
        if not self.related:
            return GroupReader(list(self.inputs), first, self._settings.accept_gap)
        from .related.copies import RelatedCopies

        self._copies = RelatedCopies(self.related, self._following, self._settings.accept_gap)
        await self._copies.renew()
        self.follow_related(self.related, self._following.current.header, first.values())
        # In time order, since the related sources can only move on.
        return OrderedGroupReader(list(self.inputs), first, _LATENESS_SECONDS, self._settings.accept_gap)

    def _first_offsets(self) -> dict[Partition, int]:
        """Where --start points, for the partitions of which the group has no offset."""
        with Cluster(self.kafka) as cluster:
            return positions.first_offsets(cluster, self.inputs, self._settings.start)

    async def handle(self, batch: Batch) -> None:
        """Predict and publish a batch, and start a commit if one is due."""
        if batch.records:
            await self._following.ready()
        if self.related:
            await self._copies.renew()
            self._copies.drop_rejected()
        if batch.records:
            await self._delivery.publish(await self._answers(batch), batch.offsets)
        self._offsets |= batch.offsets
        commit_is_running = self._committing is not None and not self._committing.done()
        if not commit_is_running and time.monotonic() - self._last_commit_time >= _COMMIT_SECONDS:
            self._committing = self.spawn(self._settle())
            self._last_commit_time = time.monotonic()

    async def _answers(self, batch: Batch) -> Answers:
        if self.related and self.related.session:
            return await self.related.answer(self.related.session, batch)
        return self._following.session().take(batch.records, time.time())

    async def _settle(self) -> None:
        """Commit the offsets that were read since the last call, once the broker has their predictions."""
        offsets = self._offsets
        self._offsets = {}
        with suppress(CommitFailedError, IllegalStateError):  # a rebalance; each batch brings the offsets again
            await self._delivery.settle(offsets)

    async def finish(self) -> None:
        """Commit all that was published, save the decisions' threshold, and leave the group."""
        if self._committing:
            await self._committing
        await self._settle()
        await self._following.keep_threshold()
        await self.app.with_consumer(AIOKafkaConsumer.stop)  # leaving the group spares the others its timeout
