"""Reads the committed records of the topics between learners, from given offsets and outside any consumer group."""

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, Self

import msgspec
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from ...model.errors import DeepGBMError
from ...online.distributed.messages import Message
from ...online.records.record_batch import OFFSET, VALUE_SIZE, RecordBatch
from ..kafka import retriable, unpacking
from ..kafka.cluster import Partition
from ..kafka.reader import fetched_records, gap_error
from ..settings import KafkaSettings

log = logging.getLogger(__name__)
_STOP_SECONDS = 1.0
_FETCH_BYTES = 2**22  # of one partition at once: more takes fewer requests, and more memory
_FETCH_WAIT_MILLISECONDS = 100  # for which a broker holds a fetch that finds nothing


class InnerReader:
    def __init__(self, kafka: KafkaSettings, accept_gap: bool) -> None:
        retriable.install()
        unpacking.install()
        self._accept_gap = accept_gap
        self._consumer = AIOKafkaConsumer(
            **kafka.client_options(),
            isolation_level="read_committed",
            auto_offset_reset="none",
            max_partition_fetch_bytes=_FETCH_BYTES,
            fetch_max_wait_ms=_FETCH_WAIT_MILLISECONDS,
            metadata_max_age_ms=5000,
        )
        self.positions: dict[Partition, int] = {}  # the next offsets to fetch

    async def __aenter__(self) -> Self:
        await self._consumer.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        # Just after a new assignment, aiokafka's fetcher swallows its cancellation, and `stop` would never return.
        await asyncio.wait([asyncio.create_task(self._consumer.stop())], timeout=_STOP_SECONDS)

    def read_from(self, offsets: Mapping[Partition, int]) -> None:
        """Read these partitions and no others."""
        self.positions = dict(offsets)
        self._consumer.assign([TopicPartition(*partition) for partition in offsets])
        for partition, offset in offsets.items():
            self._consumer.seek(TopicPartition(*partition), offset)

    def has_reached(self, ends: Mapping[Partition, int]) -> bool:
        return all(self.positions[partition] >= end for partition, end in ends.items())

    async def fetch(self) -> dict[Partition, RecordBatch]:
        """The next records. It waits a moment if there are none."""
        try:
            fetched = await fetched_records(self._consumer, True, self._accept_gap)
        except OffsetOutOfRangeError as error:
            if not self._accept_gap:
                raise gap_error(error) from None
            log.warning("accepting a gap: %s", gap_error(error))
            await self._consumer.seek_to_beginning(*error.args[0])
            return {}
        for partition in self.positions:  # a position also passes over transaction markers and aborted records
            self.positions[partition] = await self._consumer.position(TopicPartition(*partition))
        return {(partition.topic, partition.partition): unpacked.records for partition, unpacked in fetched.items()}


class MessageReader(InnerReader):
    """Keeps the messages of one epoch that it has fetched, until they are taken."""

    def __init__(self, kafka: KafkaSettings, accept_gap: bool) -> None:
        super().__init__(kafka, accept_gap)
        self.epoch = 0
        self.unread: dict[Partition, deque[tuple[int, Message]]] = defaultdict(deque)  # each with its offset

    def read_from(self, offsets: Mapping[Partition, int]) -> None:
        super().read_from(offsets)
        self.unread.clear()

    def next_offset(self, partition: Partition) -> int:
        """That of the first message which has not been taken."""
        unread = self.unread[partition]
        return unread[0][0] if unread else self.positions[partition]

    async def receive(self) -> list[Message]:
        """Fetch, and return the new messages, which are also `unread`."""
        received = []
        for partition, records in (await self.fetch()).items():
            data: Any = records.data.data
            places = zip(records.value_starts.tolist(), records.fields[:, [VALUE_SIZE, OFFSET]].tolist(), strict=True)
            for start, (size, offset) in places:
                message = self._decoded(data[start : start + size], partition, offset)
                if message and message.epoch == self.epoch:
                    self.unread[partition].append((offset, message))
                    received.append(message)
        return received

    def _decoded(self, data: memoryview, partition: Partition, offset: int) -> Message | None:
        try:
            return Message.from_bytes(data)
        except msgspec.DecodeError:
            problem = "offset {} of {}[{}] is damaged, or no learner's".format(offset, *partition)
        if not self._accept_gap:
            raise DeepGBMError(f"{problem}. --accept-gap skips it")
        log.warning("accepting a gap: %s", problem)
        return None
