"""Replaces the three classes by which aiokafka turns a fetch into records, so that each poll unpacks only a share.

aiokafka's way decompresses a whole fetch at once, and cannot pass an empty control batch or an odd header's name.
"""

import bisect
import logging
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from aiokafka import TopicPartition, conn
from aiokafka.consumer import fetcher

from ...online.records.record_batch import NO_RECORDS, OFFSET, Received, RecordBatch
from .batch_head import batch_end
from .batches import RECORD_OVERHEAD, UNREADABLE, OldBatch, Piece, WireBatch, split
from .record_scan import scanned

log = logging.getLogger(__name__)

# Bytes of unpacked records in one poll. They trade memory against the number of polls.
_ALL_SHARES_BYTES = 2**26  # of all partitions together
_MIN_SHARE_BYTES = 2**16  # of one partition, however many there are
_MAX_SHARE_BYTES = 2**21  # of one partition, however few there are
_READER_BYTES = 2**23  # of a connection's buffer. With aiokafka's 64 KiB, it stops and resumes after every read


def share_of(partitions: int) -> int:
    """The bytes of unpacked records after which one of so many partitions has had its turn."""
    even_share = _ALL_SHARES_BYTES // max(partitions, 1)
    return min(max(even_share, _MIN_SHARE_BYTES), _MAX_SHARE_BYTES)


@dataclass(frozen=True)
class Unpacked:
    """One partition's records from one poll."""

    records: RecordBatch
    size: int = 0  # about the bytes that they take
    damage: int | None = None  # the offset of a batch among them that fails its checksum

    def __len__(self) -> int:
        """aiokafka counts the records, and passes over a partition that has none."""
        return len(self.records)


class _Fetched:
    """In place of aiokafka's `MemoryRecords`: the bytes that a fetch brought for one partition."""

    def __init__(self, data: bytes | None) -> None:
        self.data = data or b""

    def has_next(self) -> bool:
        """Whether there is a whole batch."""
        return batch_end(self.data, 0) <= len(self.data)

    def size_in_bytes(self) -> int:
        """Always 0: for part of a batch aiokafka would otherwise skip an offset. A later fetch brings it whole."""
        return 0


class _Partition:
    """In place of aiokafka's `PartitionRecords`: a fetch's committed records from `offset` on, unpacked on demand."""

    def __init__(self, partition: TopicPartition, fetched: _Fetched, aborted: Any, offset: int, *_: Any) -> None:
        self._partition = partition
        self.next_fetch_offset = offset
        self.damage: int | None = None
        latest_first: list[tuple[int, int]] = sorted(aborted or (), key=operator.itemgetter(1), reverse=True)
        self.pieces = self._committed_pieces(fetched.data, latest_first)

    def _committed_pieces(self, data: bytes, aborted: list[tuple[int, int]]) -> Iterator[Piece]:
        """The records in `data` but those of aborted transactions. It stops after a batch that fails its checksum.

        `aborted` has each such transaction's producer and first offset, the latest first.
        """
        aborting_producers = set()
        for batch in split(data):
            if not batch.is_intact():
                self.damage = self.next_fetch_offset
                yield self._as_one_record(batch)
                # Its last offset is damaged too, for all we know, so the next fetch asks for the one after this.
                return
            while aborted and aborted[-1][1] <= batch.base_offset:
                producer, _ = aborted.pop()
                aborting_producers.add(producer)
            if batch.is_control:
                aborting_producers.discard(batch.producer)  # a producer's next marker ends its transaction
            elif batch.producer not in aborting_producers:
                yield from self._unread_pieces(batch)
            self.next_fetch_offset = max(self.next_fetch_offset, batch.next_offset)

    def _unread_pieces(self, batch: WireBatch | OldBatch) -> Iterator[Piece]:
        """The batch's records from `next_fetch_offset` on, which it moves. If the rest is broken, it is one record."""
        topic, partition = self._partition
        try:
            for records, size in batch.pieces(topic, partition):
                offsets = _checked_offsets(records, batch.next_offset)
                first_unread = bisect.bisect_left(offsets, self.next_fetch_offset)
                if first_unread < len(records):
                    self.next_fetch_offset = int(offsets[-1]) + 1
                    yield records[first_unread:], size
        except UNREADABLE as error:
            if self.next_fetch_offset < batch.next_offset:
                where = f"offset {self.next_fetch_offset} of {topic}[{partition}]"
                log.warning("the batch at %s cannot be unpacked, and is one dead letter: %s", where, error)
                yield self._as_one_record(batch)

    def _as_one_record(self, batch: WireBatch | OldBatch) -> Piece:
        """A broken batch's bytes as the record at the next offset. No codec reads it, so it ends as a dead letter."""
        topic, partition = self._partition
        offset = self.next_fetch_offset
        self.next_fetch_offset += 1
        record = Received(topic, partition, offset, timestamp=None, key=None, value=bytes(batch.data), headers=[])
        return [record], len(batch.data)


def _checked_offsets(records: Sequence[Received], next_offset: int) -> Any:
    """The records' offsets. Raises `ValueError` unless they rise, and stay below `next_offset`."""
    if isinstance(records, RecordBatch):  # the scan has checked them
        return records.fields[:, OFFSET]
    offsets = [record.offset for record in records]
    following = [*offsets[1:], next_offset]
    if not all(map(operator.lt, offsets, following)):
        raise ValueError("its offsets are out of order")
    return offsets


class _Result(fetcher.FetchResult):
    """In place of aiokafka's `FetchResult`."""

    def getall(self, max_records: int | None = None) -> Any:
        """Unpack the partition's share of its fetch, and keep the rest for the next poll.

        It does not heed `max_records`, which aiokafka allows only if that is None.
        """
        partition = self._topic_partition
        # aiokafka would drop a paused partition's fetch, and a large batch would be unpacked again and again.
        paused = self._assignment.active and self._assignment.state_value(partition).paused
        if paused or not self.check_assignment(partition):
            return Unpacked(NO_RECORDS)
        source: Any = self._partition_records
        share = share_of(len(self._assignment.tps))
        pieces = []
        total_bytes = 0
        for records, size in source.pieces:
            pieces.append(records)
            total_bytes += size + RECORD_OVERHEAD * len(records)
            if total_bytes >= share:
                break
        self._update_position()
        unpacked = Unpacked(RecordBatch.join(pieces), total_bytes, source.damage)
        source.damage = None  # it is reported once
        if total_bytes < share:  # the fetch is used up
            self._partition_records = None
        return unpacked


def install() -> None:
    """Put our classes in aiokafka's fetcher, and compile their loops now rather than while an event waits."""
    one_record = RecordBatch.of([Received("", 0, 0, 0, None, None, [])])
    RecordBatch.join([one_record, one_record])
    scanned(b"", 0, "", 0)
    module: Any = fetcher
    module.MemoryRecords = _Fetched
    module.PartitionRecords = _Partition
    module.FetchResult = _Result
    conn.READER_LIMIT = _READER_BYTES
