"""Sends a table's rows as events."""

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

_AT_ONCE, _RUNS_A_SECOND = 1024, 200
_CODE = r"^[+-]?0\d|^\+|^-?\d{16,}$|^\d+[eE]\d+$"  # as a JSON number it would be spelt differently


def events_of(table: Table) -> Iterator[dict[str, Any]]:
    """Rows as objects. A text column in which every value is a number is sent as numbers."""
    frame = pl.DataFrame([_for_json(table, column) for column in table.frame.get_columns()])
    return frame.iter_rows(named=True)


def _for_json(table: Table, column: pl.Series) -> pl.Series:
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


def whole_rows(pieces: Iterable[Table], topic: str, key: str | None) -> Iterator[Send]:
    return ((topic, event, event[key] if key else None, None) for piece in pieces for event in events_of(piece))


def labels_apart(
    pieces: Iterable[Table],
    topics: tuple[str, str],
    key: str,
    columns: tuple[str, str],
    times: Callable[[Table], tuple[Array, Array]],
) -> Iterator[Send]:
    """Events and labels as they happened. `columns` are the label and its time, which no event may carry."""
    label, later = columns[0], []
    for table in pieces:
        event_times, label_times = times(table)
        label_times = np.maximum(label_times, event_times)
        known = np.flatnonzero(~np.isnan(label_times))
        labels = zip(
            events_of(replace(table, frame=table.frame.select(key, label)[known])),
            label_times[known].tolist(),
            strict=True,
        )
        later += [(topics[1], fields, fields[key], at) for fields, at in labels if not is_missing(fields[label])]
        later.sort(key=_time)
        due = bisect.bisect_left(later, event_times.max(initial=0), key=_time)
        events = zip(events_of(replace(table, frame=table.frame.drop(columns))), event_times.tolist(), strict=True)
        yield from heapq.merge(((topics[0], event, event[key], at) for event, at in events), later[:due], key=_time)
        del later[:due]
    yield from later


def _time(send: Send) -> float:
    return send[3] or 0


def feed(sends: Iterator[Send], sender: Sender, events: str, rate: float | None = None) -> Iterator[int]:
    """Send at most `rate` records a second to the topic `events`, and yield their count so far now and then."""
    started, sent, size = time.monotonic(), 0, min(_AT_ONCE, int(rate / _RUNS_A_SECOND) + 1) if rate else _AT_ONCE
    while True:
        if rate:
            sender.sleep(started + sent / rate - time.monotonic())
        # Each has the moment when it was taken, so that a learner can merge the partitions in the table's order.
        taken = [(*send, time.time()) for send in itertools.islice(sends, size)]
        if not taken:
            return
        for topic in dict.fromkeys(send[0] for send in taken):
            _, fields, keys, stamps, moments = zip(*(send for send in taken if send[0] == topic), strict=True)
            keys = [None if key is None else str(key).encode() for key in keys]
            times = [round(1000 * (now if at is None else at)) for at, now in zip(stamps, moments, strict=True)]
            sender.send(topic, keys, list(map(encode_event, fields)), times)
            sent += len(keys) * (topic == events)
        yield sent
