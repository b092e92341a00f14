"""All that is kept of one related source: a table for each of its aggregates, and the rows that no event has passed.

A row waits in a queue until an event comes that was known strictly later. So rows and events may be given in any
batches, and each event still sees just the rows before it.
"""

import numpy as np

from ...arrays import Array, State, copied, nest, section
from ...changes import Touched
from ...data.reading import category_hashes
from ...data.schema import RelatedSource, Rows
from ..entities.clock import FUTURE_MS, NO_TIME, milliseconds
from .rows import RelatedRows
from .table import AggregateTable, Columns

# Of the rows' times, each NO_TIME at first.
TIMES = np.dtype(
    [
        ("first", "i8"),  # the earliest that it was given
        ("newest", "i8"),  # the latest that it was given
        ("counted", "i8"),  # the latest that has left the queue
        ("table_end", "i8"),  # the latest that came from a table
    ]
)


class SourceState:
    def __init__(self, source: RelatedSource, state: State) -> None:
        """It works on `state` itself. With an empty one it starts without rows."""
        self.source = source
        self.columns = _columns_of(source)
        self.tables = []
        for number, aggregate in enumerate(source.aggregates):
            key = [source.keys.get(name, name) for name in aggregate.key]
            saved = section(state, f"table{number}")
            is_lookup = source.is_lookup and set(aggregate.key) == source.keys.keys()  # by a part of it, rows add up
            self.tables.append(AggregateTable(aggregate, key, self.columns, is_lookup, saved))
        self._times = state["times"].view(TIMES) if state else np.full(1, NO_TIME, TIMES)
        self.queue = RelatedRows(**section(state, "queue")) if state else self._no_rows()

    def _no_rows(self) -> RelatedRows:
        schema = self.source.schema
        times = np.zeros(0, np.int64)
        numbers = np.zeros((0, len(schema.numeric)), np.float32)
        return RelatedRows(times, times, numbers, np.zeros((0, len(schema.categorical)), np.uint64), np.zeros(0, bool))

    def state(self) -> State:
        """Views, valid until the next row is counted."""
        tables = nest(**{f"table{number}": table.state() for number, table in enumerate(self.tables)})
        return tables | nest(queue=self.queue.state()) | {"times": self._times.view(np.int64)}

    def touched(self) -> dict[str, Touched]:
        return nest(**{f"table{number}": table.touched() for number, table in enumerate(self.tables)})

    def copy(self) -> "SourceState":
        return SourceState(self.source, copied(self.state()))

    def seconds(self, field: str) -> float:
        """One of `TIMES` in seconds since 1970, or minus infinity while there is none."""
        time = int(self._times[field][0])
        return -np.inf if time == NO_TIME else time / 1000

    @property
    def counted_until(self) -> int:
        """The time of the latest row that has been counted, in milliseconds."""
        return int(self._times["counted"][0])

    def add(self, rows: Rows, known: Array | None = None, deleted: Array | None = None) -> None:
        """Queue rows that were decoded by the source's schema. `known` [n] are a topic's timestamps, in seconds.

        Without them the rows are a table's, and known at their own times, or from the start if they have none.
        """
        if not len(rows):
            return
        times = milliseconds(rows.times) if self.source.schema.time else np.full(len(rows), NO_TIME)
        known_ms = times if known is None else milliseconds(known)
        if known is not None:
            times = self._mended(times, known_ms)
        self._note_times(times, of_table=known is None)
        if deleted is None:
            deleted = np.zeros(len(rows), bool)
        added = RelatedRows(known_ms, times, np.ascontiguousarray(rows.numbers), rows.categories, deleted)
        queue = RelatedRows.join([self.queue, added]) if len(self.queue) else added
        if (queue.known[1:] < queue.known[:-1]).any():
            queue = queue[np.argsort(queue.known, kind="stable")]
        self.queue = queue

    def _mended(self, times: Array, known: Array) -> Array:
        """A record without a time gets its timestamp. One dated far ahead would stop its keys' counts until then."""
        times = np.where(times == NO_TIME, known, times)
        newest = self._times["newest"][0]
        is_in_future = times > np.maximum(known, newest) + FUTURE_MS
        return np.where(is_in_future, known if newest == NO_TIME else newest, times)

    def _note_times(self, times: Array, of_table: bool) -> None:
        noted = self._times[0]
        if noted["first"] == NO_TIME:
            noted["first"] = times.min()
        noted["newest"] = max(noted["newest"], times.max())
        if of_table:
            noted["table_end"] = max(noted["table_end"], times.max())

    def due_before(self, known: int) -> RelatedRows:
        """The queued rows that were known strictly before that time, in milliseconds."""
        return self.queue[: self.queue.known.searchsorted(known)]

    def dequeue(self, counted: RelatedRows) -> None:
        """Take the first rows out of the queue, which all the tables have now `counted`."""
        if len(counted):
            self._times["counted"] = max(self.counted_until, counted.times.max())
            self.queue = self.queue[len(counted) :]


def _columns_of(source: RelatedSource) -> Columns:
    """The columns that its tables count: its own, and then those that its rows get from lookups."""
    schema = source.schema
    categorical = (*schema.categorical, *source.borrowed_categories)
    missing_hashes = [category_hashes(schema, name)[None] for name in categorical]
    return Columns((*schema.numeric, *source.borrowed_numbers), categorical, missing_hashes)
