"""`deepgbm feed`: sends a table's rows as events, whole or with their labels apart. The table comes in pieces.

A `Send` is one record to be sent: its topic, its content, its key, and its time in seconds, or None for now.
"""

import bisect
import heapq
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from ..bootstrap.tables import objects
from ..bootstrap.tables.inference import twins
from ..bootstrap.tables.table import Table
from ..model.arrays import Array
from ..model.data.values import is_missing
from ..online.records.codecs.json import encode_event
from .kafka.sender import Sender

_AT_ONCE = 1024  # records in one send: more is faster, and holds more memory
_RUNS_A_SECOND = 200  # sends under a rate: more is smoother, and costs more CPU
_CODE = r"^[+-]?0\d|^\+|^-?\d{16,}$|^\d+[eE]\d+$"  # as a JSON number it would be spelt differently


def events_of(table: Table) -> Iterator[dict[str, Any]]:
    """Rows as objects. A text column in which every value is a number is sent as numbers."""
    frame = pl.DataFrame([_for_json(table, column) for column in table.frame.get_columns()])
    return frame.iter_rows(named=True)


def _for_json(table: Table, column: pl.Series) -> pl.Series:
    """A column as it should be sent: JSON as it is, decimals as floats, and text as numbers if that loses nothing."""
    if column.dtype == objects.JSON:
        return pl.Series(column.name, objects.raw_values(column), pl.Object)
    if column.dtype.is_decimal():
        return column.cast(pl.Float64)
    if (table.typed and not table.amounts) or column.dtype != pl.String:
        return column
    text = table.number_text(column)
    if text.null_count() < len(text) and not (text.str.contains(_CODE).any() or twins(text)):
        for dtype in (pl.Int64, pl.Float64):
            numbers = text.cast(dtype, strict=False)
            if numbers.null_count() == text.null_count() and numbers.is_finite().all():
                return numbers
    return column


Send = tuple[str, dict[str, Any], Any, float | None]  # the topic, the event, its key and its record's time


def whole_rows(
    pieces: Iterable[Table], topic: str, key: str | None, times: Callable[[Table], Array] | None = None
) -> Iterator[Send]:
    """Each row as one event, with its label, keyed by the column `key` if there is one.

    `times` gives a piece's timestamps in seconds. Without it the records get the time of day.
    """
    for piece in pieces:
        timestamps = times(piece).tolist() if times else [None] * len(piece)
        for event, at in zip(events_of(piece), timestamps, strict=True):
            yield topic, event, event[key] if key else None, at


def labels_apart(
    pieces: Iterable[Table],
    topics: tuple[str, str],
    key: str,
    columns: tuple[str, str],
    times: Callable[[Table], tuple[Array, Array]],
) -> Iterator[Send]:
    """Events and labels as separate records, in the order in which they happened.

    `topics` are those of the events and of the labels. `columns` are the label and its time, which no event may carry.
    `times` gives a piece's event times and label times, in seconds, with NaN for a label that never came.
    """
    events_topic, labels_topic = topics
    label_column = columns[0]
    pending_labels: list[Send] = []
    for table in pieces:
        event_times, label_times = times(table)
        label_times = np.maximum(label_times, event_times)
        known = np.flatnonzero(~np.isnan(label_times))
        labels = events_of(replace(table, frame=table.frame.select(key, label_column)[known]))
        for label, at in zip(labels, label_times[known].tolist(), strict=True):
            if not is_missing(label[label_column]):
                pending_labels.append((labels_topic, label, label[key], at))
        pending_labels.sort(key=_time)
        due = bisect.bisect_left(pending_labels, event_times.max(initial=0), key=_time)
        events = events_of(replace(table, frame=table.frame.drop(columns)))
        sends = ((events_topic, event, event[key], at) for event, at in zip(events, event_times.tolist(), strict=True))
        yield from heapq.merge(sends, pending_labels[:due], key=_time)
        del pending_labels[:due]
    yield from pending_labels


def _time(send: Send) -> float:
    _, _, _, at = send
    return at or 0


def feed(sends: Iterator[Send], sender: Sender, events: str, rate: float | None = None) -> Iterator[int]:
    """Send at most `rate` records a second to the topic `events`, and yield their count so far now and then."""
    started = time.monotonic()
    sent = 0
    run_size = min(_AT_ONCE, int(rate / _RUNS_A_SECOND) + 1) if rate else _AT_ONCE
    while True:
        if rate:
            sender.sleep(started + sent / rate - time.monotonic())
        by_topic: dict[str, list[tuple[dict[str, Any], Any, float]]] = {}
        for topic, event, key, at in itertools.islice(sends, run_size):
            # Each gets the moment when it is taken, so that a learner can merge the partitions in the table's order.
            by_topic.setdefault(topic, []).append((event, key, time.time() if at is None else at))
        if not by_topic:
            return
        for topic, records in by_topic.items():
            keys = [None if key is None else str(key).encode() for _, key, _ in records]
            values: list[bytes | None] = [encode_event(event) for event, _, _ in records]
            times_ms = [round(1000 * at) for _, _, at in records]
            sender.send(topic, keys, values, times_ms)
            if topic == events:
                sent += len(records)
        yield sent
