"""Turn a consumer's fetches into batches. They run on Faust's consumer thread."""

import logging
import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import NoOffsetForPartitionError, OffsetOutOfRangeError

from ...model.errors import DeepGBMError
from ...online.merge import Merger, StreamClock
from .cluster import Partition

log = logging.getLogger(__name__)
BATCH_RECORDS = 4096
_TICK_MILLISECONDS = 100
_STALL_SECONDS = 2.0


class GapError(DeepGBMError):
    """Records that the model has not seen are gone."""


@dataclass(frozen=True)
class Batch:
    """What the agent gets as one Faust event. An empty one is a tick of the clock."""

    records: list[Any] = field(default_factory=list)
    offsets: dict[Partition, int] = field(default_factory=dict)  # the next ones, once this batch is handled
    ends: dict[Partition, int] = field(default_factory=dict)  # of the partitions, where known
    watermark: float = -math.inf  # no record of an earlier time is still to come


async def _fetch(
    consumer: AIOKafkaConsumer, wait: bool, most: int | None = None, accept_gap: bool = False
) -> dict[TopicPartition, list[Any]]:
    try:
        return await consumer.getmany(timeout_ms=_TICK_MILLISECONDS * wait, max_records=most)
    except OffsetOutOfRangeError as error:
        (topic, index), offset = next(iter(error.args[0].items()))
        if accept_gap:
            log.warning("accepting a gap: offset %d of %s[%d] is gone", offset, topic, index)
            await consumer.seek_to_beginning(*error.args[0])
            return {}
        raise GapError(
            f"offset {offset} of {topic}[{index}] is gone: retention has deleted it, or the topic was "
            "made anew. --accept-gap goes on from the earliest record"
        ) from None
    except UnicodeDecodeError:
        raise DeepGBMError("a record has a header name that is not UTF-8, which Kafka's protocol forbids") from None


class OrderedReader:
    """Reads every partition by assignment, from given offsets, in time order. No group can take one away."""

    def __init__(self, offsets: Mapping[Partition, int], limit: int, lateness: float, newest: float) -> None:
        """`newest` is the latest record time that the learner already knows of."""
        self._positions = {TopicPartition(*partition): offset for partition, offset in offsets.items()}
        self._limit, self._lateness = limit, lateness
        self._merger: Merger[TopicPartition] = Merger()
        self._clock = StreamClock(newest, time.time())
        self._moved: dict[TopicPartition, float] = {}
        self._busy = False
        # Other threads set these two.
        self.wanted: frozenset[Partition] = frozenset(offsets)
        self.waits_for_stalled = False  # for a partition that has stalled, however long

    def assign(self, consumer: AIOKafkaConsumer) -> None:
        for partition in self.wanted:
            self._positions.setdefault(TopicPartition(*partition), 0)
        consumer.assign(list(self._positions))
        for partition, offset in self._positions.items():
            consumer.seek(partition, offset)
        self._moved = dict.fromkeys(self._positions, time.time())

    async def poll(self, consumer: AIOKafkaConsumer) -> Batch:
        if len(self.wanted) > len(self._positions):
            self.assign(consumer)
        fetched = await _fetch(consumer, wait=not self._busy)
        now, merger = time.time(), self._merger
        for partition, records in fetched.items():
            merger.add(partition, records, now)
            self._clock.note(merger.latest(partition), now)
        awaited, ends, idle = [], {}, {}
        for partition in self._positions:
            # A position also passes over transaction markers and aborted records.
            position, end = await consumer.position(partition), consumer.last_stable_offset(partition)
            if end is not None:
                ends[partition] = end
            finished = end is not None and position >= end
            if finished or position != self._positions[partition] or merger.held(partition):
                self._moved[partition] = now
            self._positions[partition] = position
            if finished:
                idle[partition] = (consumer.last_poll_timestamp(partition) or 0) / 1000
            elif self.waits_for_stalled or now - self._moved[partition] < _STALL_SECONDS:
                awaited.append(partition)  # but one without a leader must not hold up the others
        records = merger.release(awaited, self._limit)
        self._busy = len(records) == self._limit
        offsets = {}
        for partition, position in self._positions.items():
            held = merger.held(partition)
            offsets[partition] = held[0].offset if held else position
            (consumer.pause if len(held) >= 2 * self._limit else consumer.resume)(partition)
        return Batch(records, offsets, ends, self._watermark(idle, now))

    def _watermark(self, idle: Mapping[TopicPartition, float], now: float) -> float:
        """The slowest partition's time. One that is read to its end has the stream's, as of its last fetch."""
        reached = self._clock.at(min(idle.values(), default=now) - self._lateness)
        times = (
            max(
                self._merger.next_time(partition),
                reached if partition in idle and not self._merger.held(partition) else -math.inf,
            )
            for partition in self._positions
        )
        return min(times) - self._lateness


class GroupReader(ConsumerRebalanceListener):
    """Reads the partitions that a consumer group gives it, from the group's offsets or else from `first`."""

    def __init__(self, topics: Sequence[str], first: Mapping[Partition, int], accept_gap: bool) -> None:
        self._topics, self._first, self._accept_gap = topics, first, accept_gap

    def assign(self, consumer: AIOKafkaConsumer) -> None:
        consumer.subscribe(list(self._topics), listener=self)

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Their next owner repeats what is not yet committed."""

    async def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        log.info("scoring partitions %s", sorted(partition.partition for partition in assigned))

    async def poll(self, consumer: AIOKafkaConsumer) -> Batch:
        try:
            fetched = await _fetch(consumer, wait=True, most=BATCH_RECORDS, accept_gap=self._accept_gap)
        except NoOffsetForPartitionError as error:
            consumer.seek(error.args[0], self._first.get(error.args[0], 0))
            return Batch()
        offsets: dict[Partition, int] = {partition: records[-1].offset + 1 for partition, records in fetched.items()}
        ends = {p: end for p in consumer.assignment() if (end := consumer.last_stable_offset(p)) is not None}
        for partition in ends.keys() & consumer.assignment():
            # A position also passes over transaction markers; it is known once the partition has been fetched.
            offsets.setdefault(partition, await consumer.position(partition))
        return Batch([record for records in fetched.values() for record in records], offsets, dict(ends.items()))
