"""Gives a saved model's related sources fresh rows from tables, for `predict`, `Predictor` and `OnlineModel`.

The model has a copy of each source, up to the time of its version. A table need not begin where that ends, since no row
is counted twice.
"""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..bootstrap.related.keys import refuse_repeats
from ..bootstrap.related.tables import decoded, naming
from ..bootstrap.settings import TableSettings
from ..bootstrap.tables.source import as_table, read_table
from ..learner.related import Related
from ..model.arrays import Array
from ..model.data.schema import RelatedSource, Rows, Schema
from ..model.durations import spelled
from ..model.errors import DeepGBMError
from ..model.features.related.source import SourceState

log = logging.getLogger(__name__)
_LOOKUP_PATIENCE_SECONDS = 86_400  # for which a lookup without half-lives may be out of date
_ROUNDING_SECONDS = 0.0005  # since a source keeps its times in whole milliseconds
_PATIENCE_SHARE = 0.01  # of a source's whole time. Tables that were exported together end at least so far apart


def source_named(schema: Schema, name: str) -> RelatedSource | None:
    """The model's source of that name. One that it lacks gets a warning, since the bootstrap may have left it out."""
    for source in schema.related:
        if source.name == name:
            return source
    names = ", ".join(repr(source.name) for source in schema.related) or "none"
    log.warning("the model does not use a related table %r, so it is not read; it uses %s", name, names)
    return None


class FreshRows:
    """Adds tables to the sources of one session."""

    def __init__(self, schema: Schema, related: Related | None, is_kept: bool) -> None:
        """`is_kept` says that the session may be saved, so that no table may take rows away from it."""
        self._schema = schema
        self._related = related
        self._is_kept = is_kept
        sources = related.current.sources if related else {}
        self._saved_until = {name: state.seconds("newest") for name, state in sources.items()}
        self._given: set[str] = set()

    def add(self, tables: Iterable[tuple[str, Any]], settings: TableSettings) -> None:
        """Queue the rows of these tables, by their sources' names. If one cannot be read, none is added."""
        read = []
        for name, table in tables:
            if source := source_named(self._schema, name):
                with naming(name):
                    read.append((source, _rows_of(table, source, settings)))
        for source, rows in read:
            self._given.add(source.name)
            if self._related and rows is not None and len(rows):
                self._add(self._related, source, rows)

    def _add(self, related: Related, source: RelatedSource, rows: Rows) -> None:
        if self._replaces(related.current.sources[source.name], rows):
            related.use(source.name, SourceState(source, {}))
        elif not source.is_static:
            is_known = rows.times <= self._saved_until[source.name] + _ROUNDING_SECONDS
            if is_known.any():
                text = "%s rows of the related table %r are no later than the model's own, and are taken to be in it"
                log.warning(text, f"{is_known.sum():,}", source.name)
            rows = rows[~is_known]
        related.writable(source.name).add(rows)

    def _replaces(self, state: SourceState, rows: Rows) -> bool:
        """Whether the rows are the source's whole history, so that even an old event can see just those before it."""
        if state.source.is_static:
            return not state.source.is_lookup  # without times, new rows cannot be told from counted ones
        begins_as_early = np.fmin.reduce(rows.times) <= state.seconds("first") + _ROUNDING_SECONDS
        ends_as_late = np.fmax.reduce(rows.times) >= state.seconds("newest") - _ROUNDING_SECONDS
        return bool(begins_as_early and (ends_as_late or not self._is_kept))

    def require_for(self, times: Array | None) -> None:
        """Refuse events of these `times` if a source was not given, and the model's copy ends long before them."""
        if self._related is None or times is None:
            return
        latest = np.fmax.reduce(times, initial=-np.inf)
        for name, state in self._related.current.sources.items():
            if state.source.is_static or name in self._given:
                continue
            behind = latest - state.seconds("newest")
            if np.isfinite(behind) and behind > _patience(state):
                way_on = f"call `add_related({{{name!r}: rows}})`" if self._is_kept else f"give --related {name}=TABLE"
                raise DeepGBMError(
                    f"the model needs the related table {name!r}: its own rows end {spelled(round(behind))} before the "
                    f"latest event; {way_on}, with the rows since then, if any"
                )


def _patience(state: SourceState) -> float:
    """The seconds by which a source may end before an event, without its features being plainly out of date."""
    half_lives = [aggregate.half_lives[0] for aggregate in state.source.aggregates if aggregate.half_lives]
    whole_time = np.nan_to_num(state.seconds("newest") - state.seconds("first"), posinf=0)
    return max(min(half_lives, default=_LOOKUP_PATIENCE_SECONDS), _PATIENCE_SHARE * float(whole_time))


def _rows_of(table: Any, source: RelatedSource, settings: TableSettings) -> Rows | None:
    """The decoded rows of a table in any form, or None for an empty list."""
    if isinstance(table, list) and not table:
        return None
    whole = read_table(as_table(table), settings, source.schema.columns)
    if not len(whole):
        return None
    rows = decoded(whole, source)
    if source.is_lookup:
        refuse_repeats(source.name, whole, list(source.keys.values()), source.schema.time)
    return rows
