"""Turn a consumer's fetches into batches. The readers run on Faust's consumer thread.

`OrderedReader` is a learner's, and merges the partitions in time order. For each partition a timekeeper mends wrong
timestamps, and the merger holds the records until no earlier one can come. `GroupReader` is for a scorer, which only
predicts. Times are in seconds since 1970, and -inf is one that is not yet known. `lateness` is the seconds by which
records may be out of order. A batch's watermark is a record time, while Kafka's high watermark is a partition's end
offset. A gap is records that were lost unread.
"""

import logging
import math
import sys
import time
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import NoOffsetForPartitionError, OffsetOutOfRangeError

from ...model.errors import DeepGBMError
from ...online.records.merge import Merger, StreamClock
from ...online.records.record_batch import NO_RECORDS, OFFSET, RecordBatch
from ...online.records.timestamps import Timekeeper, compile_timekeeper
from .cluster import Partition
from .unpacking import Unpacked, share_of

log = logging.getLogger(__name__)
BATCH_RECORDS = 4096  # larger batches save about 3% of the CPU, and delay their first answers
_TICK_MILLISECONDS = 100  # the longest wait for records, so that waits and mini-batches end on a quiet topic
_STALL_SECONDS = 2.0  # without an answer, after which a partition no longer holds up the others; 40 fetches' waits


class GapError(DeepGBMError):
    """Records that the model has not seen are gone."""


@dataclass(frozen=True)
class Batch:
    """What the agent gets as one Faust event. An empty one is a tick of the clock."""

    records: Sequence[Any] = ()
    offsets: dict[Partition, int] = field(default_factory=dict)  # the next ones, once this batch is handled
    ends: dict[Partition, int] = field(default_factory=dict)  # the high watermarks, where known
    watermark: float = -math.inf  # no record of an earlier time is expected
    silent: Sequence[Partition] = ()  # for which the brokers have answered no fetch of late
    open_transactions: dict[Partition, int] = field(default_factory=dict)  # the offsets at which they stop the reading
    held_back: Collection[Partition] = ()  # of labels, whose next ones wait for events in an open transaction
    unread_from: float = math.inf  # the watermark of just those partitions that have records which are not yet read
    complete_at: float = -math.inf  # the time of day at which no record was left to read, if this batch has the last
    read_until: float = -math.inf  # every record of an earlier time that the partitions have held so far is read
    labels_until: float = -math.inf  # and every such label, which is later if labels are read ahead
    reader: object = None  # that it came from, where one may be replaced

    @property
    def leaves_no_lag(self) -> bool:
        """Whether no record that could be read now follows it."""
        blocked = {*self.open_transactions, *self.held_back}
        return all(self.offsets.get(p, end) >= end for p, end in self.ends.items() if p not in blocked)


class Joining(NamedTuple):
    """What the reader must know where labels come apart from their events."""

    events: str  # the topic. Any other has labels alone
    grace: float  # seconds by which an event or a label may be sent late


async def fetched_records(consumer: AIOKafkaConsumer, wait: bool, accept_gap: bool) -> dict[TopicPartition, Unpacked]:
    """The records that have been fetched. A batch that fails its checksum is an error, unless gaps are accepted."""
    fetched: Any = await consumer.getmany(timeout_ms=_TICK_MILLISECONDS if wait else 0)
    for (topic, index), records in fetched.items():
        if records.damage is not None:
            damage = f"the batch with offset {records.damage} of {topic}[{index}] fails its checksum"
            if not accept_gap:
                raise GapError(f"{damage}. Move its leader to another replica, or give --accept-gap to skip it")
            log.warning("accepting a gap: %s", damage)
    return fetched


def _offset(records: RecordBatch, place: int) -> int:
    """The Kafka offset of the record at the index `place`."""
    return int(records.fields[place, OFFSET])


def _gone(error: OffsetOutOfRangeError) -> str:
    """Words for a message: which offset the broker no longer has, and why that may be."""
    (topic, index), offset = next(iter(error.args[0].items()))
    return f"offset {offset} of {topic}[{index}] is gone: retention has deleted it, or the topic was made anew"


def gap_error(error: OffsetOutOfRangeError) -> GapError:
    """The error to stop with when an unread offset is gone."""
    return GapError(f"{_gone(error)}. --accept-gap goes on from the earliest record")


def _silent(consumer: AIOKafkaConsumer, waiting: Collection[TopicPartition], now: float) -> list[Partition]:
    """Those of the `waiting` partitions for which no fetch was answered in the last `_STALL_SECONDS`.

    Even a fetch that finds nothing is answered many times a second.
    """
    return [p for p in waiting if now - (consumer.last_poll_timestamp(p) or 0) / 1000 > _STALL_SECONDS]


def _is_in_transaction(consumer: AIOKafkaConsumer, partition: TopicPartition, position: int) -> bool:
    """Whether the partition has more records, which cannot be read until a producer commits or aborts."""
    stable = consumer.last_stable_offset(partition)
    return stable is not None and stable <= position < (consumer.highwater(partition) or 0)


def _ends(consumer: AIOKafkaConsumer, partitions: Collection[TopicPartition]) -> dict[Partition, int]:
    """The high watermarks of those partitions that have been fetched."""
    ends = {partition: consumer.highwater(partition) for partition in partitions}
    return {partition: end for partition, end in ends.items() if end is not None}


class OrderedReader:
    """Reads every partition by assignment, from given offsets, in time order. No group can take one away."""

    def __init__(
        self,
        offsets: Mapping[Partition, int],
        limit: int,
        lateness: float,
        newest: float,
        accept_gap: bool = False,
        joining: Joining | None = None,
    ) -> None:
        """`newest` is the latest record time that the learner already knows of."""
        self._positions = {TopicPartition(*partition): offset for partition, offset in offsets.items()}
        self._limit, self._lateness, self._accept_gap = limit, lateness, accept_gap
        self._events, self._grace = joining or ("", 0.0)
        self._merger: Merger[TopicPartition] = Merger()
        self._clock = StreamClock(newest, time.time())
        self._timekeepers: dict[TopicPartition, Timekeeper] = defaultdict(lambda: Timekeeper(lateness, self._grace))
        self._sizes: dict[TopicPartition, deque[tuple[int, int]]] = defaultdict(deque)  # by each poll's last offset
        self._moved: dict[TopicPartition, float] = {}
        self._idle_until: dict[TopicPartition, float] = {}  # the stream's time, when each last had nothing more
        self._busy = False
        compile_timekeeper()
        # Other threads set these.
        self.wanted: frozenset[Partition] = frozenset(offsets)
        self.waits_for_stalled = False  # for a partition that has stalled, however long
        self.label_lead = 0.0  # seconds by which the labels' topic is read ahead of the events' topic

    def assign(self, consumer: AIOKafkaConsumer) -> None:
        """Give `consumer` the wanted partitions, each at its position. One that is new starts at offset 0."""
        for partition in self.wanted:
            self._positions.setdefault(TopicPartition(*partition), 0)
        consumer.assign(list(self._positions))
        self.seek(consumer)

    def note_time(self, newest: float) -> None:
        """Move the stream's clock on to `newest`, a record time that other readers of the stream have seen."""
        self._clock.note(newest, time.time())

    def seek(self, consumer: AIOKafkaConsumer) -> None:
        """Move `consumer` to this reader's positions, and count no partition as stalled yet."""
        for partition, offset in self._positions.items():
            consumer.seek(partition, offset)
        self._moved = dict.fromkeys(self._positions, time.time())

    async def poll(self, consumer: AIOKafkaConsumer, most: int = sys.maxsize) -> Batch:
        """Fetches, and gives at `most` so many records that no partition which is behind can still precede."""
        limit = min(most, self._limit)
        if len(self.wanted) > len(self._positions):
            self.assign(consumer)
        try:
            fetched = await fetched_records(consumer, not self._busy, self._accept_gap)
        except OffsetOutOfRangeError as error:
            raise gap_error(error) from None
        now = time.time()
        merger = self._merger
        unfinished = []
        idle = {}  # each with the moment of its last fetch
        open_transactions = {}
        for partition in self._positions:
            # A position also passes over transaction markers and aborted records.
            position = await consumer.position(partition)
            stable = consumer.last_stable_offset(partition)
            finished = stable is not None and position >= stable
            self._hold(partition, fetched.get(partition), finished, now)
            if finished or position != self._positions[partition] or merger.held(partition):
                self._moved[partition] = now
            self._positions[partition] = position
            if not finished or self._timekeepers[partition].held_back:
                self._idle_until.pop(partition, None)
                if self.waits_for_stalled or now - self._moved[partition] < _STALL_SECONDS:
                    unfinished.append(partition)  # but one without a leader must not hold up the others
            elif _is_in_transaction(consumer, partition, position):
                open_transactions[partition] = position
            else:
                idle[partition] = (consumer.last_poll_timestamp(partition) or 0) / 1000
        self._note_idle(idle, open_transactions, now)
        ceilings = self._label_ceilings(open_transactions)
        # Events never wait for labels that are held back, or one transaction would stop every prediction.
        awaited = [
            partition for partition in unfinished if merger.latest(partition) <= ceilings.get(partition, math.inf)
        ]
        lead = self.label_lead
        leads = {partition: lead for partition in self._positions if lead and partition.topic != self._events}
        records = merger.release(awaited, limit, ceilings, leads)
        self._busy = len(records) == limit
        offsets = {}
        for partition, position in self._positions.items():
            held = merger.first(partition) or self._timekeepers[partition].held_back
            offsets[partition] = _offset(held, 0) if held else position
            (consumer.pause if self._is_full(partition) else consumer.resume)(partition)
        with_more = [partition for partition in self._positions if partition not in idle or merger.held(partition)]
        is_complete = all(p in open_transactions and not merger.held(p) for p in with_more)
        last_fetch = min(idle.values(), default=now)
        # Labels in an open transaction keep no other label from being joined.
        unread = [p for p in with_more if p.topic == self._events or p not in open_transactions or merger.held(p)]
        read_until = min(map(self._time_of, unread), default=self._clock.at(last_fetch))
        labels_times = [self._time_of(partition) for partition in unread if partition in leads]
        return Batch(
            records,
            offsets,
            ends=_ends(consumer, self._positions),
            watermark=min(map(self._time_of, self._positions)) - self._lateness,
            silent=_silent(consumer, [p for p in self._positions if not (p in fetched or merger.held(p))], now),
            open_transactions=open_transactions,
            held_back=[p for p, ceiling in ceilings.items() if merger.held(p) and merger.next_time(p) > ceiling],
            unread_from=min(map(self._time_of, with_more), default=math.inf) - self._lateness,
            complete_at=last_fetch if is_complete else -math.inf,
            read_until=read_until,
            labels_until=min(labels_times, default=read_until + lead),
        )

    def _hold(self, partition: TopicPartition, fetched: Unpacked | None, finished: bool, now: float) -> None:
        """Has the partition's timekeeper check the fetched records, and gives the merger those that may go on."""
        if fetched:
            self._sizes[partition].append((_offset(fetched.records, -1), fetched.size))
            self._idle_until.pop(partition, None)  # its producer may be catching up
        if not (fetched or finished):
            return
        new = fetched.records if fetched else NO_RECORDS
        room = 4 * share_of(len(self._positions))  # bytes that the timekeeper may hold back
        records, times = self._timekeepers[partition].checked(new, finished, now, self._clock.reached(now), room)
        if records:
            self._merger.add(partition, records, times)
            self._clock.note(self._merger.latest(partition), now)

    def _is_full(self, partition: TopicPartition) -> bool:
        """Whether the merger holds so many of its records, or so many bytes, that fetching it should pause."""
        held = self._merger.first(partition)
        sizes = self._sizes[partition]
        while sizes and (not held or sizes[0][0] < _offset(held, 0)):
            sizes.popleft()
        held_bytes = sum(size for _, size in sizes)
        return self._merger.held(partition) >= 2 * self._limit or held_bytes >= 3 * share_of(len(self._positions))

    def _note_idle(
        self, idle: Mapping[TopicPartition, float], open_transactions: Collection[TopicPartition], now: float
    ) -> None:
        """Move on the time of the partitions that have nothing to read, so that they do not hold up the watermark.

        One that is read to its end gets the stream's time as of the earliest moment in `idle`, which has each one's
        last fetch, less the lateness. One with an open transaction keeps the time that it had, until the transaction
        has hung for the grace period.
        """
        moment = min(idle.values(), default=now) - self._lateness
        reached = self._clock.at(moment)
        self._clock.forget_before(moment)
        self._idle_until.update(dict.fromkeys(idle, reached))
        for partition in open_transactions:
            self._idle_until[partition] = max(self._idle_until.get(partition, -math.inf), reached - self._grace)

    def _time_of(self, partition: TopicPartition) -> float:
        """No record of the partition that is still to be released is expected to be before this."""
        if self._merger.held(partition):
            return self._merger.next_time(partition)
        return max(self._merger.latest(partition), self._idle_until.get(partition, -math.inf))

    def _label_ceilings(self, open_transactions: Collection[TopicPartition]) -> dict[TopicPartition, float]:
        """For each partition of labels, the time after which its records must wait. Empty if none must.

        Labels do not overtake events in an open transaction, as they would be taken for earlier events' labels.
        """
        times = [
            max(self._merger.latest(partition), self._idle_until[partition])
            for partition in open_transactions
            if partition.topic == self._events
        ]
        return {partition: min(times) for partition in self._positions if times and partition.topic != self._events}


class GroupReader(ConsumerRebalanceListener):
    """Reads the partitions that a consumer group gives it, from the group's offsets or else from `first`."""

    def __init__(self, topics: Sequence[str], first: Mapping[Partition, int], accept_gap: bool) -> None:
        self._topics, self._first, self._accept_gap = topics, first, accept_gap
        self._read: dict[TopicPartition, int] = {}  # the offsets up to which this process has had the records
        self._unread: deque[tuple[TopicPartition, RecordBatch]] = deque()

    def assign(self, consumer: AIOKafkaConsumer) -> None:
        consumer.subscribe(list(self._topics), listener=self)

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Drop the records not yet handed on. The next owner repeats what is not committed, unless it is this one."""
        self._unread.clear()

    async def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        log.info("scoring partitions %s", sorted(partition.partition for partition in assigned))

    async def poll(self, consumer: AIOKafkaConsumer) -> Batch:
        """The next batch of up to `BATCH_RECORDS` records. They are not merged by time, and it has no watermark."""
        fetched = {} if self._unread else await self._fetch(consumer)
        for partition, unpacked in fetched.items():
            new = unpacked.records[unpacked.records.fields[:, OFFSET] >= self._read.get(partition, 0)]
            for start in range(0, len(new), BATCH_RECORDS):
                self._unread.append((partition, new[start : start + BATCH_RECORDS]))
        pieces = []
        offsets = {}
        while self._unread and sum(map(len, pieces)) + len(self._unread[0][1]) <= BATCH_RECORDS:
            partition, records = self._unread.popleft()
            pieces.append(records)
            offsets[partition] = self._read[partition] = _offset(records, -1) + 1
        busy = offsets.keys() | {partition for partition, _ in self._unread}
        ends = _ends(consumer, consumer.assignment())
        open_transactions = {}
        for partition in consumer.assignment() - busy:
            if partition in ends:
                # A position also passes over transaction markers; it is known once the partition has been fetched.
                offsets[partition] = position = await consumer.position(partition)
                if _is_in_transaction(consumer, partition, position):
                    open_transactions[partition] = position
        silent = _silent(consumer, consumer.assignment() - busy - fetched.keys(), time.time())
        return Batch(RecordBatch.join(pieces), offsets, ends, silent=silent, open_transactions=open_transactions)

    async def _fetch(self, consumer: AIOKafkaConsumer) -> dict[TopicPartition, Unpacked]:
        """Fetch, or else move a partition that has no usable offset to one that it has, and return nothing."""
        try:
            return await fetched_records(consumer, True, self._accept_gap)
        except NoOffsetForPartitionError as error:
            consumer.seek(error.args[0], self._first.get(error.args[0], 0))
        except OffsetOutOfRangeError as error:
            if not self._accept_gap:
                raise gap_error(error) from None
            log.warning("accepting a gap: %s", _gone(error))
            self._read = {
                partition: offset for partition, offset in self._read.items() if partition not in error.args[0]
            }
            await consumer.seek_to_beginning(*error.args[0])
        return {}
