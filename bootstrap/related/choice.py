"""From the tables of --related to the features that a model keeps of them, for the bootstrap and the backtest alike."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from ...model.data import columns
from ...model.data.reading import category_hashes
from ...model.data.schema import RelatedSource, Rows, Schema
from ...model.features.related.related_features import RelatedFeatures
from ...model.settings import ModelSettings
from ...model.task import Task
from ..arrivals import Arrivals
from ..report import Observer
from ..settings import ColumnSettings, RelatedSettings, TableSettings
from ..tables.objects import raw_values
from ..tables.table import Table
from .candidates import candidates
from .declaring import features_of, widened, with_features, without_unused_columns
from .keys import OurColumn
from .search import Search, sample_of
from .tables import RelatedTable, read_tables

log = logging.getLogger(__name__)
_FEWEST_ROWS = 20  # with labels. With fewer there is no model either, and training says so


class RelatedChoice:
    def __init__(self, events: Table, schema: Schema, options: ColumnSettings, values: dict[str, Any]) -> None:
        """Read the related tables of the settings in `values`. `events` is the table of `schema`, or a sample of it."""
        self._schema = schema
        self._settings = ModelSettings.among(values)
        clock = schema.time or options.event_time
        not_keys = {schema.label, clock, options.label_time, schema.weight, schema.baseline, schema.exposure}
        ours = {column.name: OurColumn(column.name, column) for column in events.frame if column.name not in not_keys}
        related = RelatedSettings.among(values)
        reading = TableSettings.among(values)
        self._tables = read_tables(related, reading, schema, ours, clock, self._settings.max_keys, options.vector)
        keys = (name for table in self._tables for name in table.source.keys)
        self._key_columns = [name for name in dict.fromkeys(keys) if name in ours and name not in schema.categorical]

    def with_keys(self, rows: Rows, piece: Table) -> Rows:
        """The `rows` of `piece`, with those of their possible keys that are no categories."""
        if not self._key_columns:
            return rows
        hashed = [
            columns.categories(raw_values(piece.column(name)), category_hashes(self._schema, name), name, {})
            for name in self._key_columns
        ]
        return rows.replace(join_keys=np.array(hashed, np.uint64).T)

    def chosen_schema(self, rows: Rows, arrivals: Arrivals | None, observer: Observer) -> Schema:
        """The schema with the features that help on `rows`, which are in time order and come from `with_keys`."""
        labelled = ~np.isnan(rows.labels)
        if labelled.sum() < _FEWEST_ROWS or len(np.unique(rows.labels[labelled])) < 2:
            return self._schema
        task = Task.fit(self._schema, rows[labelled]).with_rarity(rows.labels[labelled])
        sample = sample_of(rows, Arrivals.prompt(rows.labels) if arrivals is None else arrivals, task)
        until = float(np.fmax.reduce(sample.rows.times, initial=-np.inf)) if self._schema.time else np.inf
        offered = self._offered(until)

        def computed(names: Sequence[str]) -> tuple[Schema, Rows]:
            schema = with_features(self._schema, offered, names)
            return schema, self.observed(sample.rows, schema, self.features(schema))

        names = Search(offered, computed, sample, task, self._settings).chosen(observer)
        schema = without_unused_columns(with_features(self._schema, offered, names))
        for table in self._tables:
            if all(source.name != table.source.name for source in schema.related):
                _warn_of_unused(table, until)
        return schema

    def _offered(self, until: float) -> list[RelatedSource]:
        """Each source with all the aggregates that are worth trying."""
        offered = []
        for place, table in enumerate(self._tables):
            lookups = [earlier for earlier in self._tables[:place] if earlier.source.is_lookup]
            aggregates = candidates(table, lookups, until, self._settings.max_keys)
            offered.append(replace(table.source, aggregates=tuple(aggregates)))
        return offered

    def features(self, schema: Schema) -> RelatedFeatures:
        """The state for the related features of `schema`, before any event."""
        return features_of(schema, self._tables)

    def widened(self, rows: Rows, schema: Schema) -> Rows:
        """Rows from `with_keys`, as a decoder gives them for `schema`."""
        return widened(rows, self._schema, self._key_columns, schema)

    def observed(self, rows: Rows, schema: Schema, features: RelatedFeatures) -> Rows:
        """Rows from `with_keys`, with their related features. They keep their times, for the entities."""
        return features.observe(self.widened(rows, schema)).replace(times=rows.times)


def _warn_of_unused(table: RelatedTable, until: float) -> None:
    reason = "none of its features helps on held-out rows"
    if not (table.source.is_static or (table.rows.times < until).any()):
        reason = "it has no row from before the events that the features are chosen on"
    log.warning("the model does not use the related table %r: %s", table.source.name, reason)
