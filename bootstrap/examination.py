"""A table with its schema, as the bootstrap and the backtest both begin."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..model.arrays import Array
from ..model.data.reading import speller
from ..model.data.schema import Rows, Schema
from ..model.data.values import id_hashes
from .arrivals import Arrivals, Delays
from .doubts import doubt_order
from .settings import ColumnSettings, TableSettings
from .tables.inference import infer_schema
from .tables.label_times import LabelClock
from .tables.objects import raw_values
from .tables.order import infer_order
from .tables.source import TableReader, TableSource
from .tables.survey import Clock, Survey
from .tables.table import Table

log = logging.getLogger(__name__)
Stretch = tuple[Rows, Arrivals]
_NEARLY_ALL = 0.99


def _repeats(piece: Table, id_column: str) -> Array:
    """Rows that a join in SQL has copied. Where ids recur with other values too, equal rows are equal by chance."""
    ids = piece.column(id_column)
    if not (recurring := (~ids.is_first_distinct() & ids.is_not_null()).to_numpy()).any():
        return recurring
    copies = recurring & ~piece.frame.hash_rows().is_first_distinct().to_numpy()
    return copies & (copies.sum() >= _NEARLY_ALL * recurring.sum())


@dataclass(frozen=True)
class Examined:
    survey: Survey
    columns: ColumnSettings
    schema: Schema
    notes: dict[str, str]
    label_clock: LabelClock | None

    @classmethod
    def of(cls, table: TableSource, values: dict[str, Any]) -> "Examined":
        source = TableReader(table, TableSettings.among(values), ColumnSettings.among(values).names)
        given = {name: value for name, value in values.items() if value is not None}
        columns = ColumnSettings.among((source.captured.defaults(given) if source.captured else {}) | given)
        survey = Survey.of(source, columns.clock and Clock(*columns.clock, columns.time_format), columns.label)
        if columns.time:
            survey.sample.check_times(columns.time, columns.time_format)
        schema, notes = infer_schema(survey.sample, columns)
        label_clock = None
        if survey.clock and columns.label_time:
            label_clock = LabelClock.of(survey.sample, survey.clock, columns.label_time)
        if not (survey.clock or source.captured):
            order, kept = infer_order(survey.sample, schema, survey.rows, survey.in_time_order)
            survey = replace(survey, clock=order, in_order=not order)
            notes |= {name: ". ".join(filter(None, (notes.get(name), note))) for name, note in kept.items()}
        doubt_order(survey.sample, survey.clock, schema)
        return cls(survey, columns, schema, notes, label_clock)

    def decode(self, piece: Table) -> tuple[Rows, Array | None, Array | None]:
        """The rows, and if labels are late, when each row happened and when its label came."""
        schema, clock = self.schema, self.survey.clock
        times = piece.times(schema.time, schema.time_format) if schema.time else None  # first, for its better message
        rows = piece.rows(schema) if times is None else piece.rows(schema).replace(times=times)
        if not (clock and self.label_clock):
            return rows, None, None
        events = times
        if events is None or clock.column != schema.time:
            events = piece.times(clock.column, clock.time_format, clock.flag)
        return rows, events, self.label_clock.times(piece, events)

    @property
    def id_column(self) -> str | None:
        """A model that chooses gives its events ids, even if the table has none."""
        return self.schema.id if self.schema.id in self.survey.sample.frame.columns else None

    def stretches(self) -> Iterator[Stretch]:
        """In time order."""
        schema, survey, id_column, delays, first = self.schema, self.survey, self.id_column, None, 0
        for piece in survey.in_time_order():
            rows, events, known = self.decode(piece)
            if id_column and (repeats := _repeats(piece, id_column)).any():
                log.warning("%s rows repeat an earlier row and its id, and are not learned again", f"{repeats.sum():,}")
                rows = rows.replace(labels=np.where(repeats, np.nan, rows.labels))
            if events is None or known is None:
                yield rows, Arrivals.prompt(rows.labels, first)
            else:
                delays = delays or self._delays(
                    (rows, events, known) if survey.is_whole else self.decode(survey.sample)
                )
                ids = id_hashes(raw_values(piece.column(id_column)), speller(schema)) if id_column else None
                arrivals, labels = delays.arrivals(rows.labels, events, known, ids)
                yield rows.replace(labels=labels), arrivals
            first += len(rows)

    def _delays(self, decoded: tuple[Rows, Any, Any]) -> Delays:
        (rows, events, known), captured = decoded, self.survey.source.captured
        order = np.argsort(events, kind="stable")
        return Delays.of(rows.labels[order], events[order], known[order], captured.label_wait if captured else 0)
