"""A table with its schema and its order in time, as the bootstrap and the backtest both begin.

Labels are late if the table says when each became known. `Arrivals` hold when each row happened, and when its label may
be learned. A piece is as much of a long table as is read at once. A label of NaN is missing.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..model.arrays import Array
from ..model.data.column_change import with_names_of
from ..model.data.reading import speller
from ..model.data.schema import Rows, Schema
from ..model.data.values import id_hashes
from . import deriving
from .arrivals import Arrivals, Delays
from .doubts import doubt_order
from .settings import ColumnSettings, RelatedSettings, TableSettings
from .tables.inference import infer_schema
from .tables.label_times import LabelClock
from .tables.objects import raw_values
from .tables.order import infer_order
from .tables.source import DerivedSource, TableReader, TableSource
from .tables.survey import Clock, Survey
from .tables.table import Table

if TYPE_CHECKING:
    from .related.choice import RelatedChoice

log = logging.getLogger(__name__)
Stretch = tuple[Rows, Arrivals]
_NEARLY_ALL = 0.99  # the share of the rows with a recurring id that must be exact copies, for them to count as such


def _repeats(piece: Table, id_column: str) -> Array:
    """Marks the rows that a join in SQL has copied: bool [n].

    Where ids recur with other values too, equal rows are equal by chance, and none is marked.
    """
    ids = piece.column(id_column)
    recurring = (~ids.is_first_distinct() & ids.is_not_null()).to_numpy()
    if not recurring.any():
        return recurring
    copies = recurring & ~piece.frame.hash_rows().is_first_distinct().to_numpy()
    if copies.sum() < _NEARLY_ALL * recurring.sum():
        return np.zeros_like(copies)
    return copies


def _with_notes(notes: dict[str, str], more: dict[str, str]) -> dict[str, str]:
    """Both sets of notes on columns. Two on one column become one of two sentences."""
    return notes | {name: ". ".join(filter(None, (notes.get(name), note))) for name, note in more.items()}


def _without_related_vectors(columns: ColumnSettings, values: dict[str, Any]) -> ColumnSettings:
    """`columns` without each --vector NAME.COLUMN that is about the related table NAME."""
    prefixes = tuple(f"{name}." for name, _ in RelatedSettings.among(values).related)
    return columns.model_copy(
        update={"vector": tuple(name for name in columns.vector if not name.startswith(prefixes))}
    )


@dataclass(frozen=True)
class Examined:
    survey: Survey
    columns: ColumnSettings
    schema: Schema
    notes: dict[str, str]  # on the columns whose roles a user might not expect
    label_clock: LabelClock | None  # if the table says when each label came
    related: "RelatedChoice | None" = None  # if there are related tables

    @classmethod
    def of(cls, table: TableSource, values: dict[str, Any], replaced: Schema | None = None) -> "Examined":
        """Read `table` once, by the settings in `values`, and infer the schema and the order of the rows.

        The schema of a `replaced` model hands on its columns' former names, and its derivations.
        """
        given = {name: value for name, value in values.items() if value is not None}
        settings = TableSettings.among(values)
        names = ColumnSettings.among(given).names
        source = TableReader(table, settings, names)
        derivations = deriving.derivations_to_save(source, given, replaced)
        renamed = replaced.renamed_columns if replaced else ()
        if derivations:
            source = TableReader(DerivedSource(table, derivations, renamed), settings, names)
        defaults = source.captured.defaults(given) if source.captured else {}
        columns = ColumnSettings.among(defaults | given)

        clock = Clock(*columns.clock, columns.time_format) if columns.clock else None
        survey = Survey.of(source, clock, columns.label)
        sample = survey.sample
        deriving.refuse_lacking_sources(sample, derivations[len(source.already_derived) :])
        if columns.time:
            sample.check_times(columns.time, columns.time_format)

        leaking = deriving.leaking_columns(sample, columns, derivations)
        columns = columns.model_copy(update={"ignore": (*columns.ignore, *leaking)})
        schema, notes = infer_schema(sample, _without_related_vectors(columns, given))
        schema = deriving.with_derivations(schema, derivations)
        notes = _with_notes(notes, dict.fromkeys(leaking, deriving.LEAK_NOTE))
        notes = _with_notes(notes, {each.name: f"derived as {each.sql}" for each in derivations})

        label_clock = LabelClock.of(sample, clock, columns.label_time) if clock and columns.label_time else None
        if not (clock or source.captured):
            order, notes_on_order = infer_order(sample, schema, survey.rows, survey.in_time_order)
            survey = replace(survey, clock=order, in_order=not order)
            notes = _with_notes(notes, notes_on_order)
        doubt_order(sample, survey.clock, schema)
        if replaced:
            schema = with_names_of(schema, replaced)
        related = None
        if RelatedSettings.among(given).related:
            from .related.choice import RelatedChoice  # a model without related tables loads none of their code

            related = RelatedChoice(sample, schema, columns, given)
        return cls(survey, columns, schema, notes, label_clock, related)

    def decode(self, piece: Table) -> tuple[Rows, Array | None, Array | None]:
        """The rows, and if labels are late, when each row happened and when its label came, in seconds [n]."""
        schema = self.schema
        clock = self.survey.clock
        times = piece.times(schema.time, schema.time_format) if schema.time else None  # first, for its better message
        rows = piece.rows(schema)
        if times is not None:
            rows = rows.replace(times=times)
        if self.related:
            rows = self.related.with_keys(rows, piece)
        if not (clock and self.label_clock):
            return rows, None, None
        event_times = times
        if event_times is None or clock.column != schema.time:
            event_times = piece.times(clock.column, clock.time_format, clock.flag)
        return rows, event_times, self.label_clock.times(piece, event_times)

    @property
    def id_column(self) -> str | None:
        """The table's column of ids. A model that chooses has an id in its schema even if the table has none."""
        return self.schema.id if self.schema.id in self.survey.sample.frame.columns else None

    def stretches(self) -> Iterator[Stretch]:
        """The whole table in time order, piece by piece: the rows, and when their labels arrive."""
        delays = None
        rows_before = 0
        for piece in self.survey.in_time_order():
            rows, event_times, label_times = self.decode(piece)
            rows = self._without_labels_of_repeats(rows, piece)
            if event_times is None or label_times is None:
                yield rows, Arrivals.prompt(rows.labels, rows_before)
            else:
                if delays is None:
                    decoded = rows, event_times, label_times
                    delays = self._delays(*(decoded if self.survey.is_whole else self.decode(self.survey.sample)))
                arrivals, labels = delays.arrivals(rows.labels, event_times, label_times, self._id_hashes(piece))
                yield rows.replace(labels=labels), arrivals
            rows_before += len(rows)

    def _without_labels_of_repeats(self, rows: Rows, piece: Table) -> Rows:
        """The `rows` of `piece`, with no label for each that copies an earlier one, so that it is learned once."""
        if not self.id_column:
            return rows
        repeats = _repeats(piece, self.id_column)
        if not repeats.any():
            return rows
        log.warning("%s rows repeat an earlier row and its id, and are not learned again", f"{repeats.sum():,}")
        return rows.replace(labels=np.where(repeats, np.nan, rows.labels))

    def _id_hashes(self, piece: Table) -> Array | None:
        if not self.id_column:
            return None
        return id_hashes(raw_values(piece.column(self.id_column)), speller(self.schema))

    def _delays(self, rows: Rows, event_times: Any, label_times: Any) -> Delays:
        """How late the labels come, judged by these rows and their times in seconds [n], which may be in any order."""
        captured = self.survey.source.captured
        wait = captured.label_wait if captured else 0
        order = np.argsort(event_times, kind="stable")
        return Delays.of(rows.labels[order], event_times[order], label_times[order], wait)
