"""Sends a table's rows as events."""

import time
from collections.abc import Iterator
from typing import Any

import polars as pl

from ..bootstrap.tables import Table
from .clients import Producer

_CODE = r"^[+-]?0\d|^\+|^-?\d{16,}$|^\d+[eE]\d+$"  # as a JSON number it would be spelt differently


def events_of(table: Table) -> Iterator[dict[str, Any]]:
    """Rows as objects. A text column in which every value is a number is sent as numbers."""
    frame = pl.DataFrame([_for_json(table, column) for column in table.frame.get_columns()])
    return frame.iter_rows(named=True)


def _for_json(table: Table, column: pl.Series) -> pl.Series:
    if column.dtype.is_decimal():
        return column.cast(pl.Float64)
    if table.typed or column.dtype != pl.String:
        return column
    text = table.number_text(column)
    if text.null_count() < len(text) and not text.str.contains(_CODE).any():
        for dtype in (pl.Int64, pl.Float64):
            numbers = text.cast(dtype, strict=False)
            if numbers.null_count() == text.null_count() and numbers.is_finite().all():
                return numbers
    return column


def feed(table: Table, producer: Producer, key: str | None, rate: float | None) -> Iterator[int]:
    """Send every row, at most `rate` a second, and yield the count so far now and then."""
    started, sent = time.monotonic(), 0
    for sent, event in enumerate(events_of(table), 1):
        if rate and (early := started + (sent - 1) / rate - time.monotonic()) > 0:
            time.sleep(early)
        name = event[key] if key else None
        producer.send(event, None if name is None else str(name))
        if rate or sent % 1000 == 0:
            yield sent
    producer.flush()
    yield sent
