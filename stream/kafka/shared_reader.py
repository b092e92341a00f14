"""Reads the partitions that a consumer group gives one of several learners, from where its agent says."""

import asyncio
import dataclasses
from collections.abc import Collection, Sequence

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import IllegalStateError

from .cluster import Partition
from .reader import Batch, OrderedReader

_TICK_SECONDS = 0.05  # between the empty batches that keep the agent turning while nothing is read


class SharedReader(ConsumerRebalanceListener):
    """It runs on Faust's consumer thread. The agent reads `assigned`, and sets `wanted` and `newest`."""

    def __init__(self, topics: Sequence[str]) -> None:
        self._topics = topics
        self._reading = None
        self.assigned: list[Partition] | None = None  # another list after each rebalance, and None during one
        self.wanted: tuple[object, OrderedReader] | None = None  # for that list
        self.newest = -float("inf")

    def assign(self, consumer: AIOKafkaConsumer) -> None:
        self._consumer = consumer
        consumer.subscribe(list(self._topics), listener=self)

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        self.assigned = None

    async def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Hold the new partitions paused, until the agent says from where to read them."""
        self._consumer.pause(*assigned)
        for partition in assigned:  # else it would look for the group's offsets, and may find none
            self._consumer.seek(partition, 0)
        self.assigned = sorted((partition.topic, partition.partition) for partition in assigned)

    async def poll(self, consumer: AIOKafkaConsumer) -> Batch:
        """The next batch from the reader that the agent wants. It is empty if that is for an old assignment."""
        assigned, reader = self.wanted or (None, None)
        if not reader or assigned is not self.assigned:
            await asyncio.sleep(_TICK_SECONDS)
            return Batch()
        try:
            if reader is not self._reading:
                self._reading = reader
                reader.seek(consumer)
                consumer.resume(*consumer.assignment())
            reader.note_time(self.newest)
            return dataclasses.replace(await self._next_batch(reader, consumer), reader=reader)
        except (IllegalStateError, AssertionError):  # aiokafka's, for a partition that has just been taken away
            if assigned is self.assigned:
                raise
            return Batch()

    async def _next_batch(self, reader: OrderedReader, consumer: AIOKafkaConsumer) -> Batch:
        return await reader.poll(consumer)
