"""`deepgbm feed`, `capture` and `tail`: the commands that write to a topic and read from one.

The table libraries are imported only by the commands that need them, so that `tail` starts quickly.
"""

import json
import re
import shlex
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from ..bootstrap.settings import TableSettings
from ..model.arrays import Array
from ..model.errors import DeepGBMError
from ..model.given import Given
from ..online.records.codecs.formats import Formats
from ..online.records.settings import RegistrySettings
from ..stream.clients import Message, Subscriber
from ..stream.settings import CaptureSettings, KafkaSettings, topics_by_name
from .display import Display
from .settings import FeedSettings, TailSettings
from .unused import refuse_join_flags

if TYPE_CHECKING:
    from ..bootstrap.tables.survey import Clock
    from ..bootstrap.tables.table import Table

_KEEP_FOREVER = {"retention.ms": "-1"}  # a topic's config; without it, records with old times are deleted at once
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x1f\x7f]")


def feed(source: str, settings: Given) -> None:
    """Send the rows of the table `source` as JSON events. With --labels, each label follows later, on that topic."""
    from ..bootstrap.tables.source import TableReader
    from ..bootstrap.tables.survey import Clock, Survey
    from ..bootstrap.unused import refuse_unused_by_table
    from ..stream.feed import feed, labels_apart, whole_rows
    from ..stream.kafka.sender import Sender

    asked = FeedSettings.among(settings)
    kafka = KafkaSettings.among(settings)
    refuse_unused_by_table(settings, source)
    if not asked.time:
        settings.refuse_flags(["time_format"], "needs --time, the column that it describes")
        settings.refuse(["table_times"], "needs --time, the column that holds them")
    if not asked.labels:
        settings.refuse_flags(
            ["label"], "needs --labels, the topic to send the labels to; without it each event has its own"
        )
    names = filter(None, (asked.id, asked.time, asked.label, asked.label_time))
    clock = Clock(asked.time, "--time", asked.time_format) if asked.time else None
    survey = Survey.of(TableReader(source, TableSettings.among(settings), names), clock)
    if asked.id:
        survey.sample.column(asked.id, "--id")
    table_times = partial(_record_times, clock=clock) if asked.table_times and clock else None
    if asked.labels and asked.id and clock and asked.label and asked.label_time:
        survey.sample.column(asked.label, "--label")
        times = _reader_of_times(survey.sample, clock, asked.label_time)
        topics = asked.topic, asked.labels
        configs = _KEEP_FOREVER
        sends = labels_apart(survey.in_time_order(), topics, asked.id, (asked.label, asked.label_time), times)
    else:
        topics = (asked.topic,)
        configs = _KEEP_FOREVER if table_times else None
        if table_times:
            table_times(survey.sample)  # so that bad times are refused before anything is sent
        sends = whole_rows(survey.in_time_order(), asked.topic, asked.id, table_times)
    with Sender(kafka, topics, configs) as sender, Display() as display:
        for sent in feed(sends, sender, asked.topic, asked.rate):
            display.advance("Events", sent, survey.rows)
    click.echo(f"Sent {survey.rows:,} events to {asked.topic}")


def _record_times(piece: "Table", clock: "Clock") -> Array:
    """When the rows happened, in seconds [n], to be their records' timestamps."""
    happened = piece.times(clock.column, clock.time_format)
    if not (happened >= 0).all():
        raise DeepGBMError(f"to be sent at its own time, every row needs a time since 1970 in {clock.column!r}")
    return happened


def _reader_of_times(sample: "Table", clock: "Clock", label_time: str) -> "Callable[[Table], tuple[Array, Array]]":
    """A function from a piece of the table to when its rows happened and when their labels came, in seconds [n].

    It is tried on the `sample` at once, so that bad times are refused before anything is sent.
    """
    from ..bootstrap.tables.label_times import LabelClock

    label_clock = LabelClock.of(sample, clock, label_time)

    def times(piece: "Table") -> tuple[Array, Array]:
        happened = _record_times(piece, clock)
        return happened, label_clock.times(piece, happened)

    times(sample)
    return times


def capture_counting(settings: dict[str, Any], display: Display) -> Counter[str]:
    """Capture a topic to a Parquet file by `settings`, and return how many records of each kind there were."""
    from ..learner.settings import JoinSettings
    from ..online.records.router import InputSettings
    from ..stream.capture import capture

    asked = CaptureSettings.among(settings)
    kafka = KafkaSettings.among(settings)
    inputs = InputSettings.of(asked.events, asked.labels, settings)
    return capture(kafka, asked, inputs, JoinSettings.among(settings), display)


def capture(settings: Given) -> None:
    from ..stream.capture import related_path

    refuse_join_flags(settings, but=["lateness"])
    RegistrySettings.among(settings).refuse_unused(settings)
    with Display() as display:
        counts = capture_counting(settings, display)
    click.echo(f"Wrote {settings['out']}: " + ", ".join(f"{count:,} {name}" for name, count in counts.items() if count))
    click.echo("A model that is bootstrapped from it goes on after these records. Give `run` the same topic flags.")
    asked = CaptureSettings.among(settings)
    flags = []
    for name in topics_by_name(asked.related):
        flags += "--related", f"{name}={related_path(asked.out, name)}"
    if flags:
        click.echo(f"Give `bootstrap` the related tables: {shlex.join(flags)}")


def tail(settings: Given) -> None:
    """Print a topic's messages as they come, one on each line."""
    asked = TailSettings.among(settings)
    KafkaSettings.among(settings)  # so that a bad one is refused by its flag
    settings.refuse_flags(["replication_factor"], "is for creating a topic, which `tail` never does; leave it out")
    settings.pop("replication_factor", None)
    registry = RegistrySettings.among(settings)
    registry.refuse_unused(settings)
    formats = Formats(registry)
    reading = {"topic": asked.topic, "start": asked.start, "idle_seconds": asked.idle_seconds}
    with Subscriber(**reading, **KafkaSettings.values_among(settings)) as subscriber:
        for count, message in enumerate(subscriber, 1):
            sys.stdout.buffer.write(_line(_decoded(message, formats), asked.headers) + b"\n")
            sys.stdout.buffer.flush()
            if count == asked.count:
                return


def _decoded(message: Message, formats: Formats) -> Message:
    """`message` with its value as JSON, if it names a schema of the registry and can be read by that."""
    if not (formats.registry and message.value):
        return message
    names_schema = message.value[0] == 0 or "__value_schema_id" in message.headers
    if not names_schema:
        return message
    record: Any = message
    formats.resolve(formats.unresolved([record]))
    try:
        return replace(message, value=json.dumps(formats.read(record)).encode())
    except ValueError:
        return message


def _line(message: Message, whole: bool) -> bytes:
    """What to print of a message: its value as it is, or else the record as a JSON object, with key and headers.

    That is for when the `whole` is asked for, for a dead letter, and for a value that is empty or not one line.
    """
    value = message.value
    if value and not (whole or "deepgbm-reason" in message.headers or _CONTROL_CHARACTER.search(value)):
        return value

    def text(data: bytes | None) -> str | None:
        return None if data is None else data.decode(errors="backslashreplace")

    place = {"partition": message.partition, "offset": message.offset}
    headers = {name: text(data) for name, data in message.headers.items()}
    return json.dumps(place | {"key": text(message.key), "value": text(value), "headers": headers}).encode()
