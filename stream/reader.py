"""Turns a consumer's fetches into batches of records in time order. It runs on Faust's consumer thread."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from ..model.arrays import Array
from ..model.errors import DeepGBMError
from ..online.merge import Merger
from .cluster import Partition

log = logging.getLogger(__name__)
TICK_SECONDS = 0.1
_STALL_SECONDS = 2.0


class GapError(DeepGBMError):
    """Records that the model has not seen are gone."""


@dataclass(frozen=True)
class Batch:
    """What the agent gets as one Faust event. An empty one is a tick of the clock."""

    records: list[Any] = field(default_factory=list)
    times: Array = field(default_factory=lambda: np.zeros(0))
    offsets: dict[Partition, int] = field(default_factory=dict)  # the next ones, once this batch is handled
    ends: dict[Partition, int] = field(default_factory=dict)  # of the partitions, where known


class OrderedReader:
    """Reads every partition by assignment, from given offsets. No group can take one away from it."""

    def __init__(self, offsets: Mapping[Partition, int], limit: int) -> None:
        self._positions = {TopicPartition(*partition): offset for partition, offset in offsets.items()}
        self._limit = limit
        self._merger: Merger[TopicPartition] = Merger()
        self._moved: dict[TopicPartition, float] = {}
        self._busy = False
        self.wanted: frozenset[Partition] = frozenset(offsets)  # another thread may widen it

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
        try:
            fetched = await consumer.getmany(timeout_ms=0 if self._busy else int(TICK_SECONDS * 1000))
        except OffsetOutOfRangeError as error:
            (topic, index), offset = next(iter(error.args[0].items()))
            raise GapError(
                f"offset {offset} of {topic}[{index}] is gone: retention has deleted it, or the topic was "
                "made anew. --accept-gap goes on from the earliest record"
            ) from None
        now, merger = time.time(), self._merger
        for partition, records in fetched.items():
            merger.add(partition, records, now)
        unfinished, ends = [], {}
        for partition in self._positions:
            # A position also passes over transaction markers and aborted records.
            position, end = await consumer.position(partition), consumer.last_stable_offset(partition)
            if end is not None:
                ends[partition] = end
            finished = end is not None and position >= end
            if finished or position != self._positions[partition] or merger.held(partition):
                self._moved[partition] = now
            self._positions[partition] = position
            # One partition without a leader must not hold up the others.
            if not finished and now - self._moved[partition] < _STALL_SECONDS:
                unfinished.append(partition)
        records, times = merger.release(unfinished, self._limit)
        self._busy = len(records) == self._limit
        offsets = {}
        for partition, position in self._positions.items():
            held = merger.held(partition)
            offsets[partition] = held[0].offset if held else position
            (consumer.pause if len(held) >= 2 * self._limit else consumer.resume)(partition)
        return Batch(records, times, offsets, ends)
