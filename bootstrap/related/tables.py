"""Reads the tables of --related: it settles each one's keys, time and columns, and decodes its rows.

A table is held whole. "Ours" is a column of the events, or a category that a lookup gives them.
"""

import dataclasses
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import polars as pl
from msgspec.structs import replace

from ...model.data import values
from ...model.data.names import nearest
from ...model.data.reading import category_hashes, missing_words
from ...model.data.schema import RelatedSource, Rows, Schema
from ...model.errors import DeepGBMError
from ..settings import ColumnSettings, RelatedSettings, TableSettings
from ..tables.captured import EVENT_TIME, Captured
from ..tables.inference import infer_related_schema
from ..tables.objects import raw_values
from ..tables.source import TableReader
from ..tables.spellings import DATE
from ..tables.table import Table
from . import keys
from .keys import Join, OurColumn

log = logging.getLogger(__name__)
_SAMPLE_ROWS = 100_000  # from which the columns' roles are inferred, as for a long table of events
_COUNTED_VALUES = 6  # of a category, the commonest, whose rows may be counted apart, such as an action's "cart"
_COUNTED_SHARE = 0.5  # of the rows, which those must have together. A column with more varied values is an id


class RelatedTable(NamedTuple):
    source: RelatedSource  # with all its columns, and no aggregates yet
    rows: Rows
    looked_up: dict[str, str]  # for each column of a lookup, the name of its feature
    counted_values: dict[str, dict[int, str]]  # for some categorical columns, their commonest values by their hashes


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Say which related table an error is about."""
    try:
        yield
    except DeepGBMError as error:
        raise DeepGBMError(f"the related table {name!r}: {error}") from None


def read_tables(
    settings: RelatedSettings,
    reading: TableSettings,
    schema: Schema,
    events: Mapping[str, OurColumn],
    clock: str | None,
    cap: int,
    vectors: Sequence[str] = (),
) -> list[RelatedTable]:
    """The related tables, each after the lookups that give its keys. `events` are the columns that may be keys.

    `clock` is the events' column of times, which is --time unless the model has none. A lookup may have `cap` keys.
    `vectors` are those of --vector, where a related table's is NAME.COLUMN.
    """
    waiting = {}
    captures = {}
    for name, source in settings.related:
        with naming(name):
            table_reader = TableReader(source, reading)
            waiting[name] = Table.join(list(table_reader.pieces()))
            captures[name] = table_reader.captured
            if not len(waiting[name]):
                raise DeepGBMError("it has no rows")
    ours = dict(events)
    tables = []
    while waiting:
        # Lookups tend to be small and to have no time, and they must come first.
        names = sorted(waiting, key=lambda name: (clock in waiting[name].frame.columns, len(waiting[name])))
        readers = [_Reader(name, waiting[name], captures[name], settings, schema, ours, clock) for name in names]
        reader = _next_to_read(readers)
        with naming(reader.name):
            prefix = f"{reader.name}."
            tables.append(reader.read([name.removeprefix(prefix) for name in vectors if name.startswith(prefix)]))
            _refuse_too_many_keys(tables[-1], cap)
        table = waiting.pop(reader.name)
        for column, feature in tables[-1].looked_up.items():
            if column in tables[-1].source.schema.categorical:
                ours[feature] = OurColumn(feature, table.column(column).alias(feature))
                ours.setdefault(column, ours[feature])
    return tables


def _refuse_too_many_keys(table: RelatedTable, cap: int) -> None:
    """Refuse a lookup that would lose keys, since nothing brings those back."""
    source = table.source
    if not source.is_lookup or len(table.rows) <= cap:
        return
    places = [source.schema.categorical.index(theirs) for theirs in source.keys.values()]
    key_count = len(np.unique(table.rows.categories[:, places].sum(axis=1)))
    if key_count > cap:
        raise DeepGBMError(f"it has {key_count:,} keys, and the model keeps {cap:,}; raise --max-keys of `bootstrap`")


def _next_to_read(readers: list["_Reader"]) -> "_Reader":
    """The first whose keys are there. If there is none, the first of all, which will say what it lacks."""
    return next((reader for reader in readers if reader.has_keys), readers[0])


class _Reader:
    """Reads one table, given `ours`: the columns that may be its keys, by the names that it may have for them."""

    def __init__(
        self,
        name: str,
        table: Table,
        captured: Captured | None,
        settings: RelatedSettings,
        schema: Schema,
        ours: Mapping[str, OurColumn],
        clock: str | None,
    ) -> None:
        self.name = name
        self._table = table
        self._events = schema
        self._ours = ours
        with naming(name):
            given = keys.given_pairs(settings.keys_of(name), table)
        self._time = next((theirs for theirs, our_name in given if our_name == clock), None)
        if self._time is None and clock in table.frame.columns:
            self._time = clock
        self._is_changelog = bool(captured and captured.is_changelog)
        if captured and (self._is_changelog or not self._time):  # a row's own time may not say when it changed
            self._time = EVENT_TIME
        elif captured and self._time != EVENT_TIME:  # the topic's records do not hold it
            self._table = dataclasses.replace(table, frame=table.frame.drop(EVENT_TIME))
        self._given = [(theirs, our_name) for theirs, our_name in given if our_name != clock]
        self._pairs = self._given or keys.shared_pairs(name, table, ours)

    @property
    def has_keys(self) -> bool:
        return bool(self._pairs) and all(our_name in self._ours for _, our_name in self._pairs)

    def read(self, vectors: Sequence[str]) -> RelatedTable:
        self._check_keys()
        if self._time and not self._events.time:
            raise DeepGBMError(f"it has the times {self._time!r}, and the model has none; give --time {self._time}")
        sample = self._table.take(slice(None, None, math.ceil(len(self._table) / _SAMPLE_ROWS)))
        dates = [column.name for column in sample.frame if column.name != self._time and _holds_dates(column)]
        join = keys.join_of(self.name, self._table, self._pairs, self._ours, self._time, bool(self._given))
        if dates and not self._time:
            self._doubt_date(join, dates[0])
        if self._is_changelog:  # of two rows for one key and time, the later wins
            join = join._replace(is_lookup=True)
        elif join.is_lookup:
            keys.refuse_repeats(self.name, self._table, list(join.keys.values()), self._time)
        schema = self._schema(sample, join, dates if join.is_lookup and self._events.time else [], vectors)
        source = RelatedSource(name=self.name, is_lookup=join.is_lookup, schema=schema, keys=join.keys, aggregates=())
        own = [name for name in (*schema.numeric, *schema.categorical) if name not in join.keys.values()]
        looked_up = {name: self._feature_name(name) for name in own if join.is_lookup}
        counted = {name: _commonest(sample, schema, name) for name in own if name in schema.categorical}
        return RelatedTable(source, decoded(self._table, source), looked_up, counted)

    def _doubt_date(self, join: Join, date: str) -> None:
        """For a table with dates and no time: refuse it if events would plainly see later rows, and else warn."""
        events = self._events
        if events.time:
            way_on = f"If {date!r} says when a row became known, give --related-key {self.name}={date}:{events.time}"
        else:
            way_on = (
                f"If {date!r} says when a row became known, give --time {date if date in events.columns else 'COL'}"
            )
        keys_recur = self._table.frame.select(join.keys.values()).drop_nulls().is_duplicated().any()
        if keys_recur:
            kind = "it is a lookup with two rows for one key" if join.is_lookup else "its rows add up"
            raise DeepGBMError(f"{kind}, and without their times an event would see later rows. {way_on}")
        if date in events.columns and not events.time:
            raise DeepGBMError(f"it shares dates with the events, and so an event might see later rows. {way_on}")
        log.warning("the related table %r has no time, so every event sees all of it. %s", self.name, way_on)

    def _check_keys(self) -> None:
        if not self._pairs:
            raise keys.no_shared_key(self.name, self._table, self._ours)
        for _, our_name in self._pairs:
            if our_name not in self._ours:
                near = nearest(our_name, list(self._ours))
                hint = f"the nearest is {near!r}" if near else "write THEIRS:OURS, with the events' column last"
                raise DeepGBMError(f"--related-key names {our_name!r}, which the events have no key of; {hint}")

    def _feature_name(self, column: str) -> str:
        name = f"{self.name}.{column}"
        return f"{name} (looked up)" if name in self._events.columns else name

    def _schema(self, sample: Table, join: Join, dates: list[str], vectors: Sequence[str]) -> Schema:
        """How the table's rows are decoded. Its keys are read as the events read theirs, and `dates` as numbers."""
        events = self._events
        their_keys = tuple(join.keys.values())
        # A label that has no time would be the event's own.
        ignored = [events.label] if events.label in sample.frame.columns and not self._time else []
        options = ColumnSettings(
            label="",
            time=self._time,
            time_format=events.time_format if self._time not in (None, EVENT_TIME) else None,
            categorical=their_keys,
            ignore=(*ignored, *dates),
            vector=tuple(vectors),
            recognise_text=False,
        )
        inferred = infer_related_schema(sample, options)
        if self._time:
            sample.check_times(self._time, events.time_format)
        for name in dates:
            sample.check_times(name, None, "--related")

        reading = inferred.reading
        key_words = {theirs: tuple(sorted(missing_words(events.reading, ours))) for ours, theirs in join.keys.items()}
        key_flags = [theirs for ours, theirs in join.keys.items() if ours in events.reading.flags]
        reading = replace(
            reading,
            missing_in=reading.missing_in | key_words,
            flags=(*(name for name in reading.flags if name not in their_keys), *key_flags),
            days=tuple(dates),
            plain_categories=events.reading.plain_categories,
        )
        hashed_as = {name: self._feature_name(name) for name in inferred.categorical}
        hashed_as |= {theirs: events.first_name(ours) for ours, theirs in join.keys.items()}
        return replace(
            inferred,
            numeric=(*inferred.numeric, *dates),
            ignored=tuple(name for name in inferred.ignored if name not in dates),
            reading=reading,
            hashed_as=hashed_as,
        )


def _holds_dates(column: pl.Series) -> bool:
    if column.dtype != pl.String:
        return column.dtype in (pl.Datetime, pl.Date)
    text = column.drop_nulls()
    text = text.filter(text != "")
    return len(text) > 0 and text.str.contains(DATE).all()


def _commonest(sample: Table, schema: Schema, name: str) -> dict[int, str]:
    """The values of a categorical column whose rows are worth counting apart, by their hashes. An id has none."""
    counts = sample.column(name).alias("value").drop_nulls().value_counts()
    counts = counts.sort("count", "value", descending=[True, False]).head(_COUNTED_VALUES)
    if counts["count"].sum() < _COUNTED_SHARE * len(sample):
        return {}
    hashes = category_hashes(schema, name)
    return {hashes[value]: values.exact_spelling(value) for value in raw_values(counts["value"])}


def decoded(table: Table, source: RelatedSource) -> Rows:
    """The rows of a source's table. An activity's rows without a time are left out, since they may be from later."""
    schema = source.schema
    rows = table.rows(replace(schema, time=None), labelled=False)
    rows = Rows(numbers=rows.numbers, categories=rows.categories)
    if not schema.time:
        return rows
    rows = rows.replace(times=table.times(schema.time, schema.time_format, "--related"))
    timeless = np.isnan(rows.times)
    if source.is_lookup or not timeless.any():
        return rows
    log.warning("%s rows of the related table %r have no time, and are left out", f"{timeless.sum():,}", source.name)
    return rows[~timeless]
