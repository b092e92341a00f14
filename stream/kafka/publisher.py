"""Publishes in whole Kafka batches, and knows when the broker has acknowledged them.

What it waits for is noted in `health`, where a wait that lasts is a stall; a note of None ends the wait.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.errors import InvalidTransactionTimeout, KafkaError, KafkaTimeoutError, UnknownTopicOrPartitionError
from aiokafka.structs import OffsetAndMetadata

from ...online.records.byte_column import ByteColumn
from ..messages import Outgoing
from ..monitoring.health import Health
from ..settings import KafkaSettings
from .batch_writer import OutgoingBatch, compile_writer
from .cluster import Partition, TopicRules
from .producer import fatal_error, patient_producer
from .renewal import CheckOwner

_BATCH_BYTES = 512 * 1024  # a larger record travels alone
_STOP_SECONDS = 5.0  # for what is queued to go out when it is abandoned
_DEFAULT_TRANSACTION_SECONDS = 60.0  # the clients' default
_LONGEST_TRANSACTION_SECONDS = 900.0  # the most that brokers allow by default


class Sent(NamedTuple):
    acknowledgements: list[asyncio.Future[Any]]
    too_large: list[int]  # the places of the messages that the topic would refuse, which were not sent


class Publisher:
    _producer: AIOKafkaProducer

    def __init__(
        self,
        kafka: KafkaSettings,
        rules: Mapping[str, TopicRules],
        health: Health,
        transactional_id: str | None = None,
        check_owner: CheckOwner | None = None,
    ) -> None:
        """`rules` are those of each topic that it sends to. `check_owner` is asked when its id must be renewed."""
        self._check_owner = check_owner
        self._kafka = kafka
        self.rules = rules
        self._health = health
        self._transactional_id = transactional_id
        self._unacknowledged: list[asyncio.Future[Any]] = []
        self._in_flight: Counter[Partition] = Counter()
        compile_writer()

    async def start(self) -> None:
        """Connect. A transaction may stay open for as long as a broker may be away, if the brokers allow that."""
        wanted_seconds = min(self._kafka.broker_timeout + _DEFAULT_TRANSACTION_SECONDS, _LONGEST_TRANSACTION_SECONDS)
        with self._health.attempt("publish", "the brokers have not registered the producer"):
            try:
                await self._start(wanted_seconds)
            except InvalidTransactionTimeout:
                await self._producer.client.close()
                await self._start(_DEFAULT_TRANSACTION_SECONDS)

    async def _start(self, transaction_seconds: float) -> None:
        """Make and start a producer whose transactions time out after `transaction_seconds`."""
        self._producer = patient_producer(
            self._note_refusal,
            self._check_owner,
            **self._kafka.client_options(),
            transactional_id=self._transactional_id,
            transaction_timeout_ms=int(1000 * transaction_seconds),
            metadata_max_age_ms=5000,
        )
        for topic in self.rules:
            self._producer.client.add_topic(topic)
        await self._producer.start()

    async def abandon(self) -> None:
        """Close it, whether or not all that was queued has gone out."""
        for partition in self._in_flight:
            self._health.note("publish", None, partition)
        with suppress(KafkaError, TimeoutError):
            await asyncio.wait_for(self._producer.stop(), _STOP_SECONDS)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        """Commit what is sent within the block as one transaction.

        After an error it is left open. The process ends, and the next producer with its id aborts it.
        """
        with self._health.attempt("commit", "a transaction is not yet committed"):
            try:
                await self._producer.begin_transaction()
                yield
                await self._producer.commit_transaction()
            except Exception:
                if cause := fatal_error(self._producer):
                    raise cause from None
                raise

    async def add_offsets(self, offsets: Mapping[TopicPartition, OffsetAndMetadata], group: str) -> None:
        """Commit `offsets` with the open transaction."""
        await self._producer.send_offsets_to_transaction(dict(offsets), group)

    async def send(self, topic: str, messages: Outgoing, times: Sequence[int] | None = None) -> Sent:
        """Queue `messages`, waiting if the broker is slow. Their `times` are in milliseconds, and by default now."""
        partition_count = await self._partition_count(topic)
        largest = self.rules[topic].largest_batch
        batch_bytes = min(_BATCH_BYTES, largest)
        partitions = np.asarray(messages.partitions, np.int64) % partition_count
        stamps = np.array(times, np.int64) if times else np.full(len(partitions), int(time.time() * 1000))
        headers = messages.headers or [b""] * len(partitions)
        columns = [ByteColumn.of(column) for column in (messages.keys, messages.values, headers)]
        sent = Sent([], [])
        for partition in np.flatnonzero(np.bincount(partitions)).tolist():
            places = np.flatnonzero(partitions == partition)
            while len(places):
                batch = OutgoingBatch(stamps, columns, places, batch_bytes, bool(self._transactional_id))
                if batch.size() <= largest:
                    sent.acknowledgements.append(await self._send_batch(batch, topic, partition))
                else:  # it holds a single record
                    sent.too_large.append(int(places[0]))
                places = places[batch.record_count() :]
        return sent

    async def _partition_count(self, topic: str) -> int:
        """How many partitions `topic` has. It waits until the brokers know of it."""
        with self._health.attempt("publish", f"the brokers do not know of the topic {topic!r}"):
            while True:
                try:
                    if partitions := await self._producer.partitions_for(topic):
                        return len(partitions)
                except UnknownTopicOrPartitionError:
                    pass  # a broker that has just started may say so
                await asyncio.sleep(0.1)

    async def _send_batch(self, batch: Any, topic: str, partition: int) -> asyncio.Future[Any]:
        """Queue one batch, however long that takes. Returns the future of its acknowledgement."""
        self._count_in_flight((topic, partition), 1)
        while True:
            try:
                acknowledgement = await self._producer.send_batch(batch, topic, partition=partition)
            except (KafkaTimeoutError, UnknownTopicOrPartitionError):
                continue  # the batch was not queued; the agent decides when to give up
            acknowledgement.add_done_callback(lambda _: self._count_in_flight((topic, partition), -1))
            self._unacknowledged.append(acknowledgement)
            return acknowledgement

    def _count_in_flight(self, partition: Partition, change: int) -> None:
        """Count a batch as queued (+1) or acknowledged (-1), and keep the partition's wait in `health` up to date.

        Each acknowledgement is progress, and starts the clock anew.
        """
        self._in_flight[partition] += change
        acknowledged = change < 0
        if acknowledged:
            self._health.note("publish", None, partition)
        waiting = self._in_flight[partition]
        if waiting and (acknowledged or waiting == 1):
            topic, index = partition
            self._health.note("publish", f"{topic}[{index}] has not acknowledged a write", partition)

    def _note_refusal(self, partition: TopicPartition, error: KafkaError) -> None:
        """Tell `health` why a partition has refused a write that will be tried again."""
        text = f"{partition.topic}[{partition.partition}] does not take writes: {type(error).__name__}"
        self._health.note("publish", text, tuple(partition))

    def acknowledged(self) -> Awaitable[Any]:
        """Done when the broker has everything queued since the last call. It raises if anything was refused."""
        waiting = self._unacknowledged
        self._unacknowledged = []
        return asyncio.gather(*waiting)
