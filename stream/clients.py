"""A producer of events and a subscriber to predictions, on kafka-python."""

import itertools
import json
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from kafka import KafkaConsumer, KafkaProducer
from kafka.structs import TopicPartition

from ..model.data.python_values import json_value
from ..model.data.values import epoch_seconds
from ..model.errors import DeepGBMError
from ..model.given import Given
from ..online.records.codecs.json import encode_event
from .kafka.cluster import BrokerError, Cluster, connect, one_line_errors
from .settings import KafkaSettings, check_topic_name

_MOST_UNACKNOWLEDGED = 20_000  # events between flushes: more waits less often, and holds more memory
_LOOK_FOR_PARTITIONS_SECONDS = 5.0  # shorter finds a new partition sooner, and connects more often


def _checked(broker: str, topic: str, settings: dict[str, Any]) -> KafkaSettings:
    """The Kafka settings of a client. It raises if they, or the topic's name, are bad."""
    try:
        check_topic_name(topic)
    except ValueError as error:
        raise DeepGBMError(f"--topic: {error}") from None
    return KafkaSettings.parse(settings | {"broker": broker})


class Producer:
    """Sends events to `topic`, which it creates if need be. `settings` are `tls`, `sasl_mechanism` and so on.

    Use it in a `with` block, whose end waits until the broker has acknowledged every event.
    """

    def __init__(self, broker: str, topic: str, **settings: Any) -> None:
        self._settings = _checked(broker, topic, settings)
        self._topic = topic
        with Cluster(self._settings) as cluster:
            cluster.ensure(topic)
            rules = cluster.rules(topic)
        patience_ms = max(int(self._settings.broker_timeout * 1000), 2000)
        self._producer = connect(
            KafkaProducer,
            self._settings,
            acks="all",
            enable_idempotence=True,
            linger_ms=2,
            batch_size=min(256 * 1024, rules.largest_batch),
            max_request_size=rules.message_bytes,
            request_timeout_ms=min(patience_ms // 2, 30_000),
            delivery_timeout_ms=patience_ms,
            max_block_ms=patience_ms,
        )
        self._unacknowledged = 0
        self._failures: list[Exception] = []

    def send(
        self,
        event: Mapping[str, Any] | str | bytes,
        key: str | bytes | int | None = None,
        time: float | datetime | None = None,
    ) -> None:
        """Queue one event: a mapping, or JSON to send as it is. `time` is its record's, by default now.

        A time without a zone is UTC, as it is in a table.
        """
        if isinstance(event, bytes):
            value = event
        elif isinstance(event, str):
            value = event.encode()
        else:
            value = encode_event(json_value(event, other=lambda value: value))
        if key is not None and not isinstance(key, bytes):
            key = str(key).encode()
        seconds = epoch_seconds(time) if isinstance(time, datetime) else time
        stamp = None if seconds is None else round(seconds * 1000)
        with one_line_errors(self._settings, f"send to {self._topic!r}"):
            sent = self._producer.send(self._topic, value, key, timestamp_ms=stamp)
        sent.add_errback(self._failures.append)
        self._unacknowledged += 1
        # kafka-python's buffer has no limit of its own.
        if self._failures or self._unacknowledged >= _MOST_UNACKNOWLEDGED:
            self.flush()

    def flush(self) -> None:
        """Wait for the broker's acknowledgements, and raise if any event was refused."""
        with one_line_errors(self._settings, f"send to {self._topic!r}"):
            self._producer.flush()
        self._unacknowledged = 0
        if failures := self._failures.copy():
            self._failures.clear()
            raise BrokerError(f"{len(failures):,} events did not reach {self._topic!r}: {failures[0]}")

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._producer.close(timeout=1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass(frozen=True, slots=True)
class Message:
    partition: int
    offset: int
    time: float  # the record's Unix time
    key: bytes | None
    value: bytes | None
    headers: dict[str, bytes]
    topic: str = ""

    def json(self) -> Any:
        return json.loads(self.value or "null")


class Subscriber:
    """Reads the committed records of `topic` from `start`: earliest, latest or a time. It joins no group.

    Iterating yields each `Message`, and ends once none has come for `idle_seconds`, or never if that is None.
    """

    def __init__(
        self, broker: str, topic: str, start: str = "earliest", idle_seconds: float | None = None, **settings: Any
    ) -> None:
        Given(settings).refuse(["replication_factor"], "is for creating a topic, which a subscriber never does")
        self._settings = _checked(broker, topic, settings)
        self._topic = topic
        self._idle_seconds = idle_seconds
        try:
            where = start if start in ("earliest", "latest") else epoch_seconds(start)
        except ValueError as error:
            raise DeepGBMError(f"--start {error}") from None
        with Cluster(self._settings) as cluster:
            self._partitions = cluster.require([topic])[topic].partitions
            offsets = cluster.offsets([(topic, index) for index in range(self._partitions)], where)
        self._consumer = connect(
            KafkaConsumer,
            self._settings,
            isolation_level="read_committed",
            auto_offset_reset="earliest",
            allow_auto_create_topics=False,
            enable_auto_commit=False,
            fetch_max_wait_ms=100,
            max_poll_records=5000,
        )
        self._consumer.assign([TopicPartition(*partition) for partition in offsets])
        for partition, offset in offsets.items():
            self._consumer.seek(TopicPartition(*partition), offset)
        self._last_look = self._last_contact = time.monotonic()

    def poll(self, seconds: float = 0.5) -> list[Message]:
        """The messages that are there, or that come first within `seconds`."""
        if time.monotonic() - self._last_look > _LOOK_FOR_PARTITIONS_SECONDS:
            self._look_at_topic()
        with one_line_errors(self._settings, f"read {self._topic!r}"):
            fetched = self._consumer.poll(timeout_ms=seconds * 1000)
        messages = []
        for record in itertools.chain.from_iterable(fetched.values()):
            seconds = record.timestamp / 1000
            headers = dict(record.headers)
            messages.append(
                Message(record.partition, record.offset, seconds, record.key, record.value, headers, record.topic)
            )
        return messages

    def _look_at_topic(self) -> None:
        """Take on any partitions that the topic has gained. It raises if the broker has been away too long."""
        try:
            with Cluster(self._settings, patience=0) as cluster:
                partitions = cluster.require([self._topic])[self._topic].partitions
            self._last_contact = time.monotonic()
            if partitions > self._partitions:
                self._partitions = partitions
                positions = {partition: self._consumer.position(partition) for partition in self._consumer.assignment()}
                self._consumer.assign([TopicPartition(self._topic, index) for index in range(partitions)])
                for partition, offset in positions.items():
                    self._consumer.seek(partition, offset)
        except BrokerError:
            if time.monotonic() - self._last_contact > self._settings.broker_timeout:
                raise
        self._last_look = time.monotonic()

    def __iter__(self) -> Iterator[Message]:
        last = time.monotonic()
        while True:
            if messages := self.poll(0.2):
                yield from messages
                last = time.monotonic()
            elif self._idle_seconds is not None and time.monotonic() - last > self._idle_seconds:
                return

    def close(self) -> None:
        self._consumer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
