"""`deepgbm run`: the agent that predicts, publishes, learns and writes versions."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Mapping
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition

from ..model.store import VersionStore
from ..model.version import Version
from ..online.events import EventDecoder
from ..online.learner import Learner
from . import messages, positions
from .agent import Agent
from .cluster import Cluster, Partition, TopicShape
from .metrics import Metrics
from .publisher import Publisher
from .reader import Batch, OrderedReader
from .settings import KafkaSettings, RunSettings
from .watch import Watch

log = logging.getLogger(__name__)
_BATCH_RECORDS = 4096
_COMMIT_SECONDS = 1.0


class LearningAgent(Agent):
    def __init__(
        self, store: VersionStore, start: Version, learner: Learner, kafka: KafkaSettings, settings: RunSettings
    ) -> None:
        self._store, self._saved, self._learner, self._settings = store, start.header, learner, settings
        self._next_number = store.numbers()[-1] + 1
        self._decoder = EventDecoder(learner.model.schema)
        self._group = settings.group or f"deepgbm-{start.header.model_id}-learner"
        with Cluster(kafka) as cluster:
            self._inputs = cluster.require([settings.events])
            like_events = self._inputs[settings.events].partitions
            outputs = (settings.predictions, settings.dead_letter_topic)
            partitions = {topic: cluster.ensure(topic, like_events).partitions for topic in outputs}
            offsets = positions.place(learner.progress, cluster, self._inputs, settings.start, settings.accept_gap)
            self._published = cluster.committed(self._group, offsets)
        self._note_offsets(offsets)
        learner.progress.topic_ids |= {topic: shape.id for topic, shape in self._inputs.items() if shape.id}
        self._reader = OrderedReader(offsets, min(_BATCH_RECORDS, settings.version_every_events))
        super().__init__(kafka, self._group, list(self._inputs), self._reader)
        self._publisher = Publisher(kafka, partitions)
        self._metrics = Metrics(learner, store, lambda: self._saved)
        self._writing: asyncio.Task[None] | None = None
        self._versioned = self._committed = time.monotonic()
        self._records_since_version = 0
        self._updates_at_version = learner.progress.updates

    async def begin(self) -> None:
        self._metrics.serve(self._settings.metrics_host, self._settings.metrics_port)
        await self._publisher.start()
        await self._write(self._snapshot("start"))  # pins --start, so that a crash cannot move it
        Watch(self.kafka, self._inputs, self._read_new_partitions, self.fail_from_thread).start()
        if again := sum(max(0, mark - self._offsets()[p]) for p, mark in self._published.items()):
            log.info("the next %s offsets were published before: learning them without publishing", f"{again:,}")
        log.info("learning from %r as the group %r", self._settings.events, self._group)

    async def handle(self, batch: Batch) -> None:
        """The way of an event."""
        learner, settings, now = self._learner, self._settings, time.monotonic()
        if batch.records:
            events = self._decoder.decode(batch.records)
            predicted = learner.take(events, now)
            predictions = messages.predictions(learner.model.schema, events, predicted, self._saved.version)
            await self._publish(settings.predictions, predictions, events.records)
            if rejected := events.unusable + events.bad_labels:
                await self._publish(
                    settings.dead_letter_topic, messages.dead_letters(rejected), [r for r, _ in rejected]
                )
        learner.tick(now)
        self._note_offsets(batch.offsets)
        self._records_since_version += len(batch.records)
        self._metrics.note_lag(batch)

        if self._records_since_version >= settings.version_every_events:
            await self._checkpoint("events")
        elif self._changed and now - self._versioned >= settings.version_every_seconds:
            await self._checkpoint("time")
        elif now - self._committed >= _COMMIT_SECONDS and not self._busy_writing:
            await self._checkpoint(None)

    async def finish(self) -> None:
        self._learner.flush()
        await self._checkpoint("shutdown" if self._changed else None)
        if self._writing:
            await self._writing

    async def _publish(self, topic: str, outgoing: messages.Outgoing, sources: list[Any]) -> None:
        marks = self._published
        if any(marks.get(partition, 0) > offset for partition, offset in self._offsets().items()):
            outgoing = outgoing.only([r.offset >= marks.get((r.topic, r.partition), 0) for r in sources])
        elif topic == self._settings.predictions:
            return self._metrics.note_latency(sources, await self._publisher.send(topic, outgoing))
        await self._publisher.send(topic, outgoing)

    async def _checkpoint(self, reason: str | None) -> None:
        """Start to record what has been published and, given a reason, what has been learned."""
        if self._writing:
            await self._writing
        version = self._snapshot(reason) if reason else None
        self._committed = time.monotonic()
        self._writing = self.spawn(self._commit(self._publisher.acknowledged(), self._offsets(), version))

    async def _commit(self, sent: Awaitable[Any], offsets: dict[Partition, int], version: Version | None) -> None:
        """The order is what keeps the promises: a crash between two steps only repeats work."""
        # 1. The broker has every prediction and dead letter up to `offsets`.
        await sent
        # 2. The group's offsets say so. They never move back.
        if moved := {p: offset for p, offset in offsets.items() if offset > self._published.get(p, 0)}:
            await self._commit_offsets(moved)
            self._published |= moved
        # 3. Only now may a version say that these events are done.
        if version and not self.failed:
            await self._write(version)

    async def _commit_offsets(self, offsets: dict[Partition, int]) -> None:
        async def commit(consumer: AIOKafkaConsumer) -> None:
            await consumer.commit({TopicPartition(*partition): offset for partition, offset in offsets.items()})

        if self.reading:
            await self.app.with_consumer(commit)

    def _snapshot(self, reason: str) -> Version:
        version = self._learner.save(self._saved, self._next_number, reason)
        self._next_number += 1
        self._versioned, self._records_since_version = time.monotonic(), 0
        self._updates_at_version = self._learner.progress.updates
        return version

    async def _write(self, version: Version) -> None:
        header = version.header
        await asyncio.to_thread(lambda: self._store.write(header.version, version.to_bytes()))
        self._saved = header
        scores = "".join(f", {name} {value:.4g}" for name, value in header.scores.items())
        learned = header.progress.outcomes["learned"]
        log.info("version %d (%s): %s events learned%s", header.version, header.reason, f"{learned:,}", scores)
        await asyncio.to_thread(self._store.prune, self._settings.keep_versions)

    @property
    def _busy_writing(self) -> bool:
        return bool(self._writing and not self._writing.done())

    @property
    def _changed(self) -> bool:
        return bool(self._records_since_version) or self._learner.progress.updates != self._updates_at_version

    def _offsets(self) -> dict[Partition, int]:
        saved = self._learner.progress.offsets
        return {(topic, index): offset for topic in self._inputs for index, offset in saved[topic].items()}

    def _note_offsets(self, offsets: Mapping[Partition, int]) -> None:
        for (topic, index), offset in offsets.items():
            self._learner.progress.offsets.setdefault(topic, {})[index] = offset

    def _read_new_partitions(self, shapes: dict[str, TopicShape]) -> None:
        self._reader.wanted = frozenset(positions.partitions_of(shapes))
