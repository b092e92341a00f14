"""The commands that write to a topic and read from one."""

import json
import re
import sys
from contextlib import ExitStack
from typing import Any

import click

from ..bootstrap.settings import TableSettings
from ..model.errors import DeepGBMError
from ..stream.clients import Message, Producer, Subscriber
from ..stream.kafka.cluster import Cluster
from ..stream.settings import KafkaSettings
from .display import Display
from .settings import FeedSettings, TailSettings

_CONTROL_CHARACTER = re.compile(rb"[\x00-\x1f\x7f]")


def feed(source: str, settings: dict[str, Any]) -> None:
    from ..bootstrap.tables.table import Table
    from ..stream.feed import feed, labels_apart, whole_rows

    own, kafka = FeedSettings.among(settings), KafkaSettings.among(settings)
    table = Table.read(source, TableSettings.among(settings))
    if own.id:
        table.column(own.id, "--id")
    if own.time:
        table = table.take(table.time_order(own.time, own.time_format))
    with ExitStack() as stack, Display() as display:

        def producer(topic: str) -> Producer:
            if own.labels:
                with Cluster(kafka) as cluster:
                    cluster.ensure(topic, configs={"retention.ms": "-1"})  # else old records are deleted at once
            return stack.enter_context(Producer(topic=topic, **KafkaSettings.own(settings)))

        if own.labels and own.id and own.time and own.label and own.label_time:
            table.column(own.label, "--label")
            times = table.times(own.time, own.time_format), table.times(own.label_time, own.time_format, "--label-time")
            if not (times[0] >= 0).all():
                raise DeepGBMError(f"to send labels late, every row needs a time since 1970 in {own.time!r}")
            events = producer(own.topic)
            sends = labels_apart(table, (events, producer(own.labels)), own.id, (own.label, own.label_time), times)
        else:
            sends = whole_rows(table, events := producer(own.topic), own.id)
        for sent in feed(sends, events, own.rate):
            display.advance("Events", sent, len(table))
    click.echo(f"Sent {len(table):,} events to {own.topic}")


def tail(settings: dict[str, Any]) -> None:
    own = TailSettings.among(settings)
    KafkaSettings.among(settings)
    reading = {"topic": own.topic, "start": own.start, "idle_seconds": own.idle_seconds}
    with Subscriber(**reading, **KafkaSettings.own(settings)) as subscriber:
        for count, message in enumerate(subscriber, 1):
            sys.stdout.buffer.write(_line(message, own.headers) + b"\n")
            sys.stdout.buffer.flush()
            if count == own.count:
                return


def _line(message: Message, whole: bool) -> bytes:
    """The value as it is, if it makes one line; else the whole record as a JSON object."""
    value = message.value
    if value and not (whole or "deepgbm-reason" in message.headers or _CONTROL_CHARACTER.search(value)):
        return value

    def text(data: bytes | None) -> str | None:
        return None if data is None else data.decode(errors="backslashreplace")

    place = {"partition": message.partition, "offset": message.offset}
    headers = {name: text(data) for name, data in message.headers.items()}
    return json.dumps(place | {"key": text(message.key), "value": text(value), "headers": headers}).encode()
