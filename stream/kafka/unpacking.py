"""Replaces how aiokafka turns a fetch into records.

Its own way decompresses a whole fetch at once, and cannot pass an empty control batch or an odd header's name.
"""

import bisect
import logging
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from aiokafka import TopicPartition
from aiokafka.consumer import fetcher

from ...online.records.record_batch import NO_RECORDS, OFFSET, Received, RecordBatch
from .batches import RECORD_OVERHEAD, UNREADABLE, OldBatch, Piece, WireBatch, split
from .record_scan import scanned

log = logging.getLogger(__name__)


def share_of(partitions: int) -> int:
    """The bytes of unpacked records after which a partition has had its turn."""
    return min(max(2**26 // max(partitions, 1), 2**16), 2**21)


@dataclass(frozen=True)
class Unpacked:
    """One partition's records from one poll."""

    records: RecordBatch
    size: int = 0
    damage: int | None = None  # the offset of a batch among them that fails its checksum

    def __len__(self) -> int:
        """aiokafka counts the records, and passes over a partition that has none."""
        return len(self.records)


class _Fetched:
    def __init__(self, data: bytes | None) -> None:
        self.data = data or b""

    def has_next(self) -> bool:
        return 12 + int.from_bytes(self.data[8:12]) <= len(self.data)

    def size_in_bytes(self) -> int:
        """For part of a batch aiokafka would skip an offset. A later fetch brings it whole."""
        return 0


class _Partition:
    """It reads committed records only."""

    def __init__(self, partition: TopicPartition, fetched: _Fetched, aborted: Any, offset: int, *_: Any) -> None:
        self._partition, self.next_fetch_offset = partition, offset
        self.damage: int | None = None
        self.pieces = self._pieces(fetched.data, sorted(aborted or (), key=lambda pair: -pair[1]))

    def _pieces(self, data: bytes, aborted: list[tuple[int, int]]) -> Iterator[Piece]:
        """`aborted` are producers with their transactions' first offsets, the latest first."""
        aborting = set()
        for batch in split(data):
            if not batch.is_intact():
                self.damage = self.next_fetch_offset
                yield self._as_one_record(batch)
                # Its last offset is damaged too, for all we know, so the next fetch asks for the one after this.
                return
            while aborted and aborted[-1][1] <= batch.base_offset:
                aborting.add(aborted.pop()[0])
            if batch.is_control:
                aborting.discard(batch.producer)  # a producer's next marker is the one that ends its transaction
            elif batch.producer not in aborting:
                yield from self._unread(batch)
            self.next_fetch_offset = max(self.next_fetch_offset, batch.next_offset)

    def _unread(self, batch: WireBatch | OldBatch) -> Iterator[Piece]:
        try:
            for records, size in batch.pieces(*self._partition):
                if isinstance(records, RecordBatch):  # the scan has checked their order
                    offsets = records.fields[:, OFFSET]
                else:
                    offsets = [record.offset for record in records]
                    if not all(map(operator.lt, offsets, [*offsets[1:], batch.next_offset])):
                        raise ValueError("its offsets are out of order")
                if records := records[bisect.bisect_left(offsets, self.next_fetch_offset) :]:
                    self.next_fetch_offset = int(offsets[-1]) + 1
                    yield records, size
        except UNREADABLE as error:
            if self.next_fetch_offset < batch.next_offset:
                where = f"offset {self.next_fetch_offset} of {self._partition.topic}[{self._partition.partition}]"
                log.warning("the batch at %s cannot be unpacked, and is one dead letter: %s", where, error)
                yield self._as_one_record(batch)

    def _as_one_record(self, batch: WireBatch | OldBatch) -> Piece:
        """No codec reads it, so it ends as a dead letter."""
        self.next_fetch_offset += 1
        record = Received(*self._partition, self.next_fetch_offset - 1, None, None, bytes(batch.data), [])
        return [record], len(batch.data)


class _Result(fetcher.FetchResult):
    def getall(self, max_records: int | None = None) -> Any:
        """It may give a piece more than `max_records`, which aiokafka allows only if that is None."""
        partition = self._topic_partition
        # aiokafka would drop a paused partition's fetch, and a large batch would be unpacked again and again.
        paused = self._assignment.active and self._assignment.state_value(partition).paused
        if paused or not self.check_assignment(partition):
            return Unpacked(NO_RECORDS)
        source: Any = self._partition_records
        share, pieces, total = share_of(len(self._assignment.tps)), [], 0
        for records, size in source.pieces:
            pieces.append(records)
            if (total := total + size + RECORD_OVERHEAD * len(records)) >= share:
                break
        self._update_position()
        found, source.damage = Unpacked(RecordBatch.join(pieces), total, source.damage), None
        self._partition_records = source if total >= share else None
        return found


def install() -> None:
    one = RecordBatch.of([Received("", 0, 0, 0, None, None, [])])
    RecordBatch.join([one, one])  # these two are compiled now, rather than while an event waits
    scanned(b"", 0, "", 0)
    module: Any = fetcher
    module.MemoryRecords, module.PartitionRecords, module.FetchResult = _Fetched, _Partition, _Result
