"""The commands that write to a topic and read from one."""

import json
import re
import sys
from collections import Counter
from dataclasses import replace
from typing import Any

import click

from ..bootstrap.settings import TableSettings
from ..model.errors import DeepGBMError
from ..model.given import Given
from ..online.records.codecs.formats import Formats
from ..online.records.settings import RegistrySettings
from ..stream.clients import Message, Subscriber
from ..stream.settings import CaptureSettings, KafkaSettings
from .display import Display
from .settings import FeedSettings, TailSettings
from .unused import refuse_join_flags

_CONTROL_CHARACTER = re.compile(rb"[\x00-\x1f\x7f]")


def feed(source: str, settings: Given) -> None:
    from ..bootstrap.tables.label_times import LabelClock
    from ..bootstrap.tables.source import TableReader
    from ..bootstrap.tables.survey import Clock, Survey
    from ..bootstrap.unused import refuse_unused_by_table
    from ..stream.feed import feed, labels_apart, whole_rows
    from ..stream.kafka.sender import Sender

    own, kafka = FeedSettings.among(settings), KafkaSettings.among(settings)
    refuse_unused_by_table(settings, source)
    if not own.time:
        settings.refuse_flags(["time_format"], "needs --time, the column that it describes")
    if not own.labels:
        settings.refuse_flags(
            ["label"], "needs --labels, the topic to send the labels to; without it each event has its own"
        )
    names = filter(None, (own.id, own.time, own.label, own.label_time))
    clock = Clock(own.time, "--time", own.time_format) if own.time else None
    survey = Survey.of(TableReader(source, TableSettings.among(settings), names), clock)
    table, pieces = survey.sample, survey.in_time_order()
    if own.id:
        table.column(own.id, "--id")
    if own.labels and own.id and own.time and own.label and own.label_time:
        table.column(own.label, "--label")
        label_clock = LabelClock.of(table, Clock(own.time, "--time", own.time_format), own.label_time)

        def times(piece: Any) -> tuple[Any, Any]:
            if not ((happened := piece.times(own.time, own.time_format)) >= 0).all():
                raise DeepGBMError(f"to send labels late, every row needs a time since 1970 in {own.time!r}")
            return happened, label_clock.times(piece, happened)

        times(table)  # before anything is sent
        topics, configs = (own.topic, own.labels), {"retention.ms": "-1"}  # else old records are deleted at once
        sends = labels_apart(pieces, topics, own.id, (own.label, own.label_time), times)
    else:
        topics, configs, sends = (own.topic,), None, whole_rows(pieces, own.topic, own.id)
    with Sender(kafka, topics, configs) as sender, Display() as display:
        for sent in feed(sends, sender, own.topic, own.rate):
            display.advance("Events", sent, survey.rows)
    click.echo(f"Sent {survey.rows:,} events to {own.topic}")


def capture_counting(settings: dict[str, Any], display: Display) -> Counter[str]:
    from ..learner.settings import JoinSettings
    from ..online.records.router import InputSettings
    from ..stream.capture import capture

    own, kafka = CaptureSettings.among(settings), KafkaSettings.among(settings)
    return capture(
        kafka, own, InputSettings.of(own.events, own.labels, settings), JoinSettings.among(settings), display
    )


def capture(settings: Given) -> None:
    refuse_join_flags(settings, but=["lateness"])
    RegistrySettings.among(settings).refuse_unused(settings)
    with Display() as display:
        counts = capture_counting(settings, display)
    click.echo(f"Wrote {settings['out']}: " + ", ".join(f"{count:,} {name}" for name, count in counts.items() if count))
    click.echo("A model that is bootstrapped from it goes on after these records. Give `run` the same topic flags.")


def tail(settings: Given) -> None:
    own = TailSettings.among(settings)
    KafkaSettings.among(settings)
    settings.refuse_flags(["replication_factor"], "is for creating a topic, which `tail` never does; leave it out")
    settings.pop("replication_factor", None)
    registry = RegistrySettings.among(settings)
    registry.refuse_unused(settings)
    formats = Formats(registry)
    reading = {"topic": own.topic, "start": own.start, "idle_seconds": own.idle_seconds}
    with Subscriber(**reading, **KafkaSettings.own(settings)) as subscriber:
        for count, message in enumerate(subscriber, 1):
            sys.stdout.buffer.write(_line(_decoded(message, formats), own.headers) + b"\n")
            sys.stdout.buffer.flush()
            if count == own.count:
                return


def _decoded(message: Message, formats: Formats) -> Message:
    record: Any = message
    if not (formats.registry and message.value and (not message.value[0] or "__value_schema_id" in message.headers)):
        return message
    formats.resolve(formats.unresolved([record]))
    try:
        return replace(message, value=json.dumps(formats.read(record)).encode())
    except ValueError:
        return message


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
