"""Reads the partitions that a consumer group gives a scorer in time order, as a learner reads all of them."""

import logging
import math
from collections.abc import Mapping, Sequence

from aiokafka import AIOKafkaConsumer, TopicPartition

from .cluster import Partition
from .reader import BATCH_RECORDS, Batch, OrderedReader
from .shared_reader import SharedReader

log = logging.getLogger(__name__)


class OrderedGroupReader(SharedReader):
    """It starts each partition at the group's offset, or else at `first`."""

    def __init__(
        self, topics: Sequence[str], first: Mapping[Partition, int], lateness: float, accept_gap: bool
    ) -> None:
        super().__init__(topics)
        self._first = first
        self._lateness = lateness
        self._accept_gap = accept_gap
        self._read: dict[Partition, int] = {}  # the offsets up to which this process has had the records
        self._placed: list[Partition] | None = None  # the assignment for which it has found the offsets

    async def poll(self, consumer: AIOKafkaConsumer) -> Batch:
        assigned = self.assigned
        if assigned is not None and assigned is not self._placed:
            self._placed = assigned
            if assigned:
                offsets = {partition: await self._start_of(consumer, partition) for partition in assigned}
                self.wanted = (
                    assigned,
                    OrderedReader(offsets, BATCH_RECORDS, self._lateness, -math.inf, self._accept_gap),
                )
            log.info("scoring partitions %s", [index for _, index in assigned])
        batch = await super().poll(consumer)
        self._read |= batch.offsets
        return batch

    async def _start_of(self, consumer: AIOKafkaConsumer, partition: Partition) -> int:
        named = TopicPartition(*partition)
        committed = await consumer.committed(named)
        offset = self._first.get(partition, 0) if committed is None else committed
        offset = max(offset, self._read.get(partition, 0))
        if not self._accept_gap:
            return offset
        earliest = (await consumer.beginning_offsets([named]))[named]
        if earliest <= offset <= (await consumer.end_offsets([named]))[named]:
            return offset
        log.warning("accepting a gap: offset %d of %s[%d] is gone", offset, *partition)
        return earliest
