"""The step before the entities and the model: it gives each event what the related sources said before it.

The features are among the schema's numeric and categorical columns, which a decoder leaves missing. Sources are taken
in the schema's order, so that one lookup's category can be the key of a later source.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from ...arrays import Array, State, nest, section
from ...changes import Touched
from ...data.reading import category_hashes
from ...data.schema import Rows, Schema
from ..decoding import RowDecoder
from ..entities.clock import NO_TIME, milliseconds
from .rows import AFTER_ALL, Askers, RelatedRows
from .source import SourceState
from .table import Columns, Query

_ROWS_AT_ONCE = 2**16  # that are counted without events, which bounds the working memory


class _Loan(NamedTuple):
    """How an activity's rows get columns from one table of a lookup, as a view gets its product's brand."""

    lookup: str
    table: int
    query: Query


class RelatedFeatures:
    def __init__(self, schema: Schema, sources: Mapping[str, SourceState]) -> None:
        """It works on `sources` themselves, which are by name."""
        self._schema = schema
        self.sources = {source.name: sources[source.name] for source in schema.related}
        categorical = (*schema.category_names, *schema.join_columns)
        missing_hashes = [category_hashes(schema, name)[None] for name in categorical]
        events = Columns(schema.numeric, categorical, missing_hashes)
        self._queries = {name: [table.query(events) for table in state.tables] for name, state in self.sources.items()}
        self._loans = {name: self._loans_of(state) for name, state in self.sources.items()}
        self._no_events = _blank_askers(events, np.zeros(0, np.int64), np.zeros(0, np.int64))

    @classmethod
    def restore(cls, schema: Schema, state: State) -> "RelatedFeatures":
        """It works on `state` itself. A source that `state` lacks starts without rows."""
        sources = {source.name: SourceState(source, section(state, source.name)) for source in schema.related}
        return cls(schema, sources)

    def _loans_of(self, borrower: SourceState) -> list[_Loan]:
        source = borrower.source
        borrowed = {*source.borrowed_numbers, *source.borrowed_categories}
        our_names = {theirs: ours for ours, theirs in source.keys.items()}
        categorical = [our_names.get(name, name) for name in borrower.columns.categorical]
        columns = borrower.columns._replace(categorical=categorical)
        loans = []
        for name, lookup in self.sources.items():
            for number, table in enumerate(lookup.tables):
                if any(feature.name in borrowed for feature in table.aggregate.features):
                    loans.append(_Loan(name, number, table.query(columns)))
        return loans

    def with_sources(self, sources: Mapping[str, SourceState]) -> "RelatedFeatures":
        """The features of these states, and of its own for the other sources."""
        return RelatedFeatures(self._schema, self.sources | dict(sources))

    def state(self) -> State:
        return nest(**{name: source.state() for name, source in self.sources.items()})

    def touched(self) -> dict[str, Touched]:
        return nest(**{name: source.touched() for name, source in self.sources.items()})

    def observe(self, rows: Rows, counting: Collection[str] | None = None) -> Rows:
        """Events with their features. The queued rows that they have passed are counted.

        That is so only in the sources that are named in `counting`, by default all. The others are left as they are.
        """
        askers = self._askers(rows)
        if len(rows):
            latest = int(askers.known.max())
            due = {name: source.due_before(latest) for name, source in self.sources.items()}
            self._take(due, askers, self.sources if counting is None else counting)
        categories = np.ascontiguousarray(askers.categories[:, : rows.categories.shape[1]])
        times = rows.times if self._schema.keys else None  # only the entities have a further use for them
        return rows.replace(numbers=askers.numbers, categories=categories, times=times, known=None, join_keys=None)

    def look_up(self, rows: Rows) -> Rows:
        """`rows` with the features that they would get as events in time order. Nothing changes."""
        order = np.argsort(self._known(rows), kind="stable")
        return self.observe(rows[order], counting=())[order.argsort()]

    def shorten_queues(self, most_rows: int, counting: Collection[str] | None = None) -> None:
        """Count the oldest queued rows of each source that has over `most_rows`, as if an event had passed them."""
        for name in self.sources if counting is None else counting:
            while (excess := len(self.sources[name].queue) - most_rows) > 0:
                self._take({name: self.sources[name].queue[: min(excess, _ROWS_AT_ONCE)]}, self._no_events, [name])

    def advance(self, known: float, counting: Collection[str] | None = None) -> None:
        """Count the queued rows that were known before that time, in seconds, as an event at that time would."""
        known_ms = int(np.clip(np.rint(1000 * known), NO_TIME + 1, AFTER_ALL))
        names = self.sources if counting is None else counting
        self._take({name: self.sources[name].due_before(known_ms) for name in names}, self._no_events, names)

    def _known(self, rows: Rows) -> Array:
        """When the events were known, in milliseconds. One whose time is missing sees no further rows."""
        if rows.known is not None:
            return milliseconds(rows.known)
        if not self._schema.time:
            return np.full(len(rows), AFTER_ALL)
        return np.maximum(milliseconds(rows.times), NO_TIME + 1)

    def _askers(self, rows: Rows) -> Askers:
        """Events, with copies of their arrays for the features to be written in."""
        times = milliseconds(rows.times) if self._schema.time else np.full(len(rows), NO_TIME)
        categories = np.hstack([rows.categories, rows.join_keys]) if rows.join_keys is not None else rows.categories
        return Askers(self._known(rows), times, rows.numbers.copy(), categories.copy())

    def _take(self, due: dict[str, RelatedRows], askers: Askers, counting: Collection[str]) -> None:
        """Take the `due` rows of each source, and the `askers` among them. Only the sources in `counting` change."""
        # Before any lookup moves on, so that each row is looked up as of its own time.
        completed = {name: self._with_borrowed(name, rows) for name, rows in due.items()}
        for name, rows in completed.items():
            source = self.sources[name]
            now = source.counted_until
            for table, query in zip(source.tables, self._queries[name], strict=True):
                take = table.count if name in counting else table.peek
                take(rows, now, askers, query)
            if name in counting:
                source.dequeue(rows)

    def _with_borrowed(self, name: str, rows: RelatedRows) -> RelatedRows:
        """The rows of that source, with the columns that they get from lookups."""
        if not (self._loans[name] and len(rows)):
            return rows
        askers = _blank_askers(self.sources[name].columns, np.maximum(rows.known, NO_TIME + 1), rows.times)
        askers.numbers[:, : rows.numbers.shape[1]] = rows.numbers
        askers.categories[:, : rows.categories.shape[1]] = rows.categories
        for loan in self._loans[name]:
            lookup = self.sources[loan.lookup]
            due = lookup.due_before(askers.known[-1])
            lookup.tables[loan.table].peek(due, lookup.counted_until, askers, loan.query)
        return rows.replace(numbers=askers.numbers, categories=askers.categories)

    def warm_up(self) -> None:
        """Compile the inner loops now, rather than while an event waits."""
        rows = RowDecoder(self._schema).blank(1).replace(known=np.ones(1))
        scratch = RelatedFeatures.restore(self._schema, {})
        for state in scratch.sources.values():
            state.add(RowDecoder(state.source.schema).blank(1), known=np.zeros(1))
        scratch.look_up(rows)
        scratch.observe(rows)


def _blank_askers(columns: Columns, known: Array, times: Array) -> Askers:
    """Askers at these times, in whose `columns` every value is missing."""
    numbers = np.full((len(known), len(columns.numeric)), np.nan, np.float32)
    categories = np.tile(np.array(columns.missing_hashes, np.uint64), (len(known), 1))
    return Askers(known, times, numbers, categories)
