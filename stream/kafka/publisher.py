"""Publishes in whole Kafka batches, and knows when the broker has acknowledged them."""

import asyncio
import time
from collections.abc import Awaitable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.errors import KafkaTimeoutError

from ..messages import Outgoing
from ..settings import KafkaSettings
from .cluster import Partition

# A full batch stays below a broker's default limit of 1 MiB. A larger record travels alone.
_BATCH_BYTES = 512 * 1024


class Publisher:
    def __init__(
        self, kafka: KafkaSettings, partitions: Mapping[str, int], transactional_id: str | None = None
    ) -> None:
        """`partitions` is the partition count of each topic that it sends to."""
        self._partitions = partitions
        self._producer = AIOKafkaProducer(
            **kafka.client_options(),
            enable_idempotence=True,
            transactional_id=transactional_id,
            max_batch_size=_BATCH_BYTES,
        )
        self._unacknowledged: list[asyncio.Future[Any]] = []

    async def start(self) -> None:
        await self._producer.start()

    def transaction(self) -> AbstractAsyncContextManager[Any]:
        return self._producer.transaction()

    async def add_offsets(self, offsets: Mapping[Partition, int], group: str) -> None:
        """Commit `offsets` with the open transaction."""
        await self._producer.send_offsets_to_transaction({TopicPartition(*p): o for p, o in offsets.items()}, group)

    async def send(self, topic: str, messages: Outgoing) -> list[asyncio.Future[Any]]:
        """Queue `messages`, waiting if the broker is slow. Returns their acknowledgements."""
        count, stamp = self._partitions[topic], int(time.time() * 1000)
        batches: dict[int, Any] = {}
        sent = []
        for source, key, value, headers in zip(*messages, strict=True):
            batch = batches.get(partition := source % count)
            if batch is None or not batch.append(timestamp=stamp, key=key, value=value, headers=headers):
                if batch is not None:
                    sent.append(await self._send_batch(batch, topic, partition))
                batches[partition] = self._producer.create_batch()
                batches[partition].append(timestamp=stamp, key=key, value=value, headers=headers)
        return sent + [await self._send_batch(batch, topic, partition) for partition, batch in batches.items()]

    async def _send_batch(self, batch: Any, topic: str, partition: int) -> asyncio.Future[Any]:
        while True:
            try:
                acknowledgement = await self._producer.send_batch(batch, topic, partition=partition)
            except KafkaTimeoutError:
                continue  # the batch was not queued; the watch on the broker decides when to give up
            self._unacknowledged.append(acknowledgement)
            return acknowledgement

    def acknowledged(self) -> Awaitable[Any]:
        """Done when the broker has everything queued since the last call. It raises if anything was refused."""
        waiting, self._unacknowledged = self._unacknowledged, []
        return asyncio.gather(*waiting)
