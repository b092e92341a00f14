"""Reads one learner's partitions at the pace of the others, and lets its agent commit before they are taken away."""

import asyncio
import time
from collections.abc import Callable, Collection, Coroutine, Sequence
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition

from ...online.distributed.pacing import Pacing
from ..kafka.reader import Batch, OrderedReader
from ..kafka.shared_reader import SharedReader

_LOOK_SECONDS = 0.004  # between looks at whether the others have caught up
_LONGEST_WAIT_SECONDS = 0.1  # before an empty batch, since a wait also holds up the consumer's other work


class PacedReader(SharedReader):
    def __init__(self, topics: Sequence[str], let_go: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Make it on the agent's event loop, on which `let_go` is run before each rebalance."""
        super().__init__(topics)
        self._let_go = let_go
        self._agents_loop = asyncio.get_running_loop()
        self.pacing: Pacing | None = None  # None for a learner that is alone

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        await super().on_partitions_revoked(revoked)
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._let_go(), self._agents_loop))

    async def join_again(self, consumer: AIOKafkaConsumer) -> None:
        """Leave the group and join it anew, since the partitions may have gone to others unnoticed."""
        self.assigned = None
        consumer.unsubscribe()
        self.assign(consumer)

    async def _next_batch(self, reader: OrderedReader, consumer: AIOKafkaConsumer) -> Batch:
        pacing = self.pacing
        if pacing is None:
            return await reader.poll(consumer)
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while not (allowed := pacing.allowance()):
            if time.monotonic() > deadline:
                return Batch()
            await asyncio.sleep(_LOOK_SECONDS)
        batch = await reader.poll(consumer, allowed)
        lag = sum(end - batch.offsets[partition] for partition, end in batch.ends.items())
        pacing.note_batch(len(batch.records), batch.read_until, lag)
        return batch
