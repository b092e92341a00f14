"""One learner's work on its partitions, from one start in the model's offsets until a rebalance or a refusal."""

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
        self.assigned, self.reader, self._deliveries, self._publishers = assigned, reader, deliveries, publishers
        self.run, self.number, self.watermark = uuid.uuid4().hex, 0, -math.inf
        self._starts, self._ends = dict(starts), dict(starts)
        self._sent: dict[int, int] = {}  # the events of each contribution that is not known to be merged
        self.broken = False  # its offsets may not be committed, so the learner must start again at once
        self.unheard = False  # the reducer has missed some of it, so the learner must start again when one listens

    async def publish(self, answers: Answers | None, batch: Batch) -> None:
        self._ends, self.watermark = self._ends | batch.offsets, batch.watermark
        if answers:
            await asyncio.gather(
                *(
                    own.publish(answers.of_partition(*partition) if partition else answers, self._of(partition))
                    for partition, own in self._deliveries.items()
                )
            )

    def _of(self, partition: Partition | None) -> dict[Partition, int]:
        return {partition: self._ends[partition]} if partition else self._ends

    def end_round(self, events: int) -> tuple[dict[str, Any], Awaitable[Any]]:
        """What the contribution must say of its place. The second is done when its answers are safe."""
        place = {"starts": _nested(self._starts), "ends": _nested(self._ends), "watermark": float(self.watermark)}
        self.number, self._starts = self.number + 1, self._ends
        self._sent[self.number] = events
        return place, asyncio.gather(*(own.settle(self._of(partition)) for partition, own in self._deliveries.items()))

    def unmerged_events(self, merged: Mapping[str, int]) -> int:
        self._sent = {number: events for number, events in self._sent.items() if number > merged.get(self.run, 0)}
        return sum(self._sent.values())

    async def close(self) -> None:
        await asyncio.gather(*(own.abandon() for own in self._publishers))


def _nested(offsets: Mapping[Partition, int]) -> Offsets:
    return {topic: {index: own for (name, index), own in offsets.items() if name == topic} for topic, _ in offsets}
