"""One learner's work on its partitions, from one start in the model's offsets until a rebalance or a refusal.

The work is cut into numbered rounds, each of which is handed to the reducer as a contribution.

The reducer is the learner that merges those and writes the model. `run` is the name by which it knows this work, whose
rounds count from 1. A delivery publishes answers and commits their offsets. The watermark is the record time before
which no more records are expected.
"""

import asyncio
import math
import uuid
from collections.abc import Awaitable, Mapping
from typing import Any

from ...online.distributed.contribution import Offsets
from ...online.records.answers import Answers
from ..delivery import Delivery
from ..kafka.cluster import Partition
from ..kafka.publisher import Publisher
from ..kafka.reader import Batch, OrderedReader


class Share:
    def __init__(
        self,
        assigned: list[Partition],
        starts: Mapping[Partition, int],
        reader: OrderedReader | None,
        deliveries: Mapping[Partition | None, Delivery],
        publishers: list[Publisher],
    ) -> None:
        """`deliveries` has one for each partition, or else one for all under None. It owns `publishers`."""
        self.assigned = assigned
        self.reader = reader
        self._deliveries = deliveries
        self._publishers = publishers
        self.run = uuid.uuid4().hex
        self.number = 0
        self.watermark = -math.inf
        self._starts = dict(starts)
        self._ends = dict(starts)
        self._sent: dict[int, int] = {}  # the events of each contribution that is not known to be merged
        self.broken = False  # its offsets may not be committed, so the learner must start again at once
        self.unheard = False  # the reducer has missed some of it, so the learner must start again when one listens

    async def publish(self, answers: Answers | None, batch: Batch) -> None:
        """Note how far `batch` has read, and publish each partition's answers through its delivery."""
        self._ends = self._ends | batch.offsets
        self.watermark = batch.watermark
        if answers:
            publishing = []
            for partition, delivery in self._deliveries.items():
                its_answers = answers.of_partition(*partition) if partition else answers
                publishing.append(delivery.publish(its_answers, self._ends_of(partition)))
            await asyncio.gather(*publishing)

    def _ends_of(self, partition: Partition | None) -> dict[Partition, int]:
        """The offsets that the reading has reached: of `partition`, or of all for None."""
        return {partition: self._ends[partition]} if partition else self._ends

    def end_round(self, events: int) -> tuple[dict[str, Any], Awaitable[Any]]:
        """Close a round of `events` events.

        Returns its offsets and watermark, for the contribution, and an awaitable that is done when its answers are
        safe.
        """
        place = {"starts": _nested(self._starts), "ends": _nested(self._ends), "watermark": float(self.watermark)}
        self.number += 1
        self._starts = self._ends
        self._sent[self.number] = events
        settling = [delivery.settle(self._ends_of(partition)) for partition, delivery in self._deliveries.items()]
        return place, asyncio.gather(*settling)

    def unmerged_events(self, merged: Mapping[str, int]) -> int:
        """How many events the reducer has yet to merge. `merged` is the last round that it has of each run."""
        self._sent = {number: events for number, events in self._sent.items() if number > merged.get(self.run, 0)}
        return sum(self._sent.values())

    async def close(self) -> None:
        """Abandon the publishers that this share owns."""
        await asyncio.gather(*(publisher.abandon() for publisher in self._publishers))


def _nested(offsets: Mapping[Partition, int]) -> Offsets:
    """The same offsets by topic, and within it by partition."""
    nested: Offsets = {}
    for (topic, index), offset in offsets.items():
        nested.setdefault(topic, {})[index] = offset
    return nested
