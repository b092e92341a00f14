"""Numeric columns. A number is a dense feature as it is, and a field by its quantile bucket.

A bucket's slot is its row in the model's tables. A column's slots are its buckets in order, and last one for a missing
value. The edges between the buckets are quantiles of the bootstrap's table, or of an added column's first values.
"""

from collections.abc import Callable

import numpy as np

from ..arrays import Array, State, nest, section
from ..axes import Added, Axes
from ..blueprint import Blueprint
from ..compiled import compiled
from ..data import columns, vectors
from ..data.reading import number_reader
from ..data.schema import Rows, Schema
from ..data.values import LARGEST_NUMBER
from .encoder import Encoder, Reader, TrainingBatch
from .first_values import FirstValues
from .slots import SlotTables


def quantiles(column: Array, count: int) -> Array:
    """Up to `count` + 1 distinct values of `column`, evenly spaced by rank, from its least to its greatest."""
    present = column[~np.isnan(column)]
    if not len(present):
        return present
    distinct = np.unique(present)
    if len(distinct) <= count + 1:
        return distinct
    return np.unique(np.quantile(present, np.linspace(0, 1, count + 1), method="nearest"))


def _fit_edges(edges: Array, column: Array) -> None:
    """Write the edges between one column's buckets into `edges`. Those that it has no use for are infinite."""
    inner = quantiles(column, len(edges) + 1)[1 : len(edges) + 1]
    edges[: len(inner)] = inner
    edges[len(inner) :] = np.inf


class Numbers(Encoder):
    """Each column has a slot for each bucket, and one for a missing value."""

    kind = "numeric"
    array = "numbers"

    def __init__(self, blueprint: Blueprint, tables: SlotTables, state: State) -> None:
        self.fields = blueprint.schema.numeric
        self._edges = state["edges"]  # [columns, buckets - 1], padded with infinity
        self._added = FirstValues(section(state, "added"))
        self.reserved = blueprint.settings.buckets + 1
        self._first_slot = tables.reserve(len(self._edges) * self.reserved)

    @classmethod
    def reader(cls, schema: Schema) -> Reader:
        """Reads the numbers as float32 [n, columns]: all at once if they are plain, and else column by column."""
        names = cls.subjects(schema)
        readers = {name: number_reader(schema, name) for name in names}
        readers |= {name: vectors.reader(name, length) for name, length in schema.vectors.items()}
        may_be_plain = not (schema.reading.amounts or schema.reading.days or schema.vectors)

        def read(count: int, column: Callable[[str], columns.Column], faults: columns.Reasons) -> Array:
            raw = list(map(column, readers))
            numbers = columns.plain_numbers(raw) if may_be_plain else None
            if numbers is None:
                numbers = np.empty((len(names), count), np.float64)
                first = 0
                for (name, read_column), values in zip(readers.items(), raw, strict=True):
                    width = schema.vectors.get(name, 1)
                    numbers[first : first + width] = np.transpose(read_column(values, faults))
                    first += width
            return _narrowed(numbers)

        return read

    @classmethod
    def subjects(cls, schema: Schema) -> tuple[str, ...]:
        """A vector's elements go by its name."""
        return tuple(map(schema.column_of, schema.numeric))

    @classmethod
    def fit(cls, blueprint: Blueprint, sample: Rows) -> State:
        """Set each column's edges at the quantiles of `sample`."""
        buckets = blueprint.settings.buckets
        edges = np.full((sample.numbers.shape[1], buckets - 1), np.inf, np.float32)
        for index, column in enumerate(sample.numbers.T):
            _fit_edges(edges[index], column)
        return {"edges": edges}

    def state(self) -> State:
        return nest(added=self._added.state) | {"edges": self._edges}

    def axes(self, blueprint: Blueprint) -> dict[str, Axes]:
        """An added column has a single bucket, until its first values come."""
        columns = blueprint.schema.numeric
        return nest(added=FirstValues.axes(columns)) | {"edges": Axes(columns, "edges", fill=np.inf)}

    def adapt(self, added: Added) -> None:
        self._added.adapt(added.numbers)

    def learn(self, batch: TrainingBatch, slots: Array) -> None:
        """Fit the edges of added columns, once they have had enough values."""
        for column, values in self._added.add(batch.rows.numbers):
            _fit_edges(self._edges[column], values)

    def slots(self, rows: Rows) -> Array:
        """The slot of each number's bucket: int64 [n, columns]."""
        return _bucket_slots(np.ascontiguousarray(rows.numbers), self._edges, self._first_slot)

    def cells(self, rows: Rows, width: int) -> dict[str, Array]:
        """For measuring drift: each row's bucket in each column. `width` is the number of a column's slots."""
        buckets = (self.slots(rows) - self._first_slot) % width
        return dict(zip(self.fields, buckets.T, strict=True))


@compiled(nogil=True)
def _narrowed(by_column: Array) -> Array:
    """float64 [columns, n] as float32 [n, columns], with huge and infinite values clipped. NaN stays."""
    numbers = np.empty((by_column.shape[1], len(by_column)), np.float32)
    for row in range(len(numbers)):
        for column in range(len(by_column)):
            value = by_column[column, row]
            numbers[row, column] = np.copysign(LARGEST_NUMBER, value) if abs(value) > LARGEST_NUMBER else value
    return numbers


@compiled(nogil=True)
def _bucket_slots(numbers: Array, edges: Array, first_slot: int) -> Array:
    """The slots [n, columns] of `numbers`. A number's bucket is how many of its column's `edges` it has reached."""
    buckets = edges.shape[1] + 1
    slots = np.empty(numbers.shape, np.int64)
    values = np.empty(len(numbers), np.float32)
    row_buckets = np.empty(len(numbers), np.int32)
    for column in range(numbers.shape[1]):
        for row in range(len(numbers)):
            values[row] = numbers[row, column]
            row_buckets[row] = buckets if np.isnan(values[row]) else 0  # NaN reaches no edge, and so stays there
        for edge in range(buckets - 1):
            limit = edges[column, edge]
            for row in range(len(numbers)):  # innermost, so that the processor compares many rows at once
                row_buckets[row] += values[row] >= limit
        for row in range(len(numbers)):
            slots[row, column] = first_slot + column * (buckets + 1) + row_buckets[row]
    return slots
