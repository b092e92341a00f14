"""Lets aiokafka's producer outlast what a cluster does, through its non-public parts."""

import math
from collections.abc import Callable
from typing import Any

from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.errors import InvalidProducerIdMapping, KafkaError, NodeNotReadyError, ProducerFenced
from aiokafka.producer.sender import SendProduceReqHandler

from . import retriable
from .renewal import CheckOwner, renew_when_dropped

_SEQUENCES = 2**31  # a batch's sequence number is a signed 32-bit integer


def patient_producer(
    on_refusal: Callable[[TopicPartition, KafkaError], None], check_owner: CheckOwner | None, **options: Any
) -> AIOKafkaProducer:
    """A producer that tries again for as long as that may help, and tells `on_refusal` each time.

    Its user decides when to stop. With `check_owner`, it renews a transactional id that the brokers have dropped.
    """
    retriable.install()
    producer: Any = AIOKafkaProducer(**options, enable_idempotence=True)
    transactions = producer._txn_manager
    look_up = producer.client.coordinator_lookup

    def increment_sequence_number(partition: TopicPartition, count: int) -> None:
        """Kafka's numbers go on from 0, and aiokafka's from -2^31."""
        transactions._sequence_numbers[partition] = (transactions._sequence_numbers[partition] + count) % _SEQUENCES

    async def coordinator_lookup(*question: Any) -> int:
        """aiokafka would give up if the broker that it asks dies before it answers."""
        try:
            return await look_up(*question)
        except KafkaError as error:
            raise NodeNotReadyError() if error.retriable else error from None

    transactions.increment_sequence_number = increment_sequence_number
    producer.client.coordinator_lookup = coordinator_lookup
    producer._message_accumulator._batch_ttl = math.inf  # else a batch fails after 40 s without a leader
    producer._sender.on_refusal = on_refusal
    SendProduceReqHandler._can_retry = _can_retry
    if check_owner:
        renew_when_dropped(producer._sender, check_owner)
    return producer


def fatal_error(producer: Any) -> BaseException | None:
    """What has ended the producer, if anything. Its callers hear only of an unexpected error or a wrong state."""
    task = producer._sender.sender_task
    if not task.done() or task.cancelled():
        return None
    error = task.exception()
    if type(error) is KafkaError and error.__cause__:
        error = error.__cause__
    return ProducerFenced() if isinstance(error, InvalidProducerIdMapping) else error


def _can_retry(self: Any, error: KafkaError, batch: Any) -> bool:
    """Replaces aiokafka's decision on a refused batch: report the error, and try again if it is retriable."""
    self._sender.on_refusal(batch.tp, error)
    return error.retriable
