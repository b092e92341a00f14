"""The commands that write to a topic and read from one."""

import json
import re
import sys
from typing import Any

import click

from ..bootstrap.settings import TableSettings
from ..stream.clients import Message, Producer, Subscriber
from ..stream.settings import KafkaSettings
from .display import Display
from .settings import FeedSettings, TailSettings

_CONTROL_CHARACTER = re.compile(rb"[\x00-\x1f\x7f]")


def feed(source: str, settings: dict[str, Any]) -> None:
    from ..bootstrap.tables import Table
    from ..stream.feed import feed

    own = FeedSettings.among(settings)
    KafkaSettings.among(settings)
    table = Table.read(source, TableSettings.among(settings))
    if own.id:
        table.column(own.id, "--id")
    if own.time:
        table = table.take(table.time_order(own.time, own.time_format))
    with Producer(topic=own.topic, **KafkaSettings.own(settings)) as producer, Display() as display:
        for sent in feed(table, producer, own.id, own.rate):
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
