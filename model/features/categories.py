"""Categorical columns. A category is a field by its id, and dense features by the labels that it has had.

An id is a category that has come with a label. The vocabulary numbers the ids, and each has a slot: a row in the
model's tables, after all the reserved slots. Any other category has the reserved fallback slot of its column.
Arrays of slots are int64 [n, columns].

A field is a discrete input of the model, and a dense feature is a float. An id's sightings are the labels that it has
had. `clock` counts learned events.
"""

import itertools
from collections.abc import Callable

import numpy as np

from ..arrays import Array, State, nest, section
from ..axes import Axes
from ..blueprint import Blueprint
from ..compiled import compiled
from ..data import columns
from ..data.reading import category_hashes, event_times
from ..data.schema import Rows, Schema
from ..erasure import Erasure
from .encoder import Encoder, Reader, TrainingBatch
from .erased_keys import ErasedKeys
from .slots import SlotTables
from .statistics import LAST, SIGHTINGS, LabelStatistics
from .vocabulary import UNKNOWN, Vocabulary

_KEPT_SHARE = 7 / 8  # of the cap, so that evictions are rare
_SECONDS_PER_HOUR = 3600
_FIRST_WEEKDAY = 3  # counted from Monday: 1970 began on a Thursday


class Categories(Encoder):
    """Each column reserves one slot, the fallback for its ids that have none of their own."""

    kind = "categorical"
    array = "categories"
    reserved = 1

    def __init__(self, blueprint: Blueprint, tables: SlotTables, state: State) -> None:
        self._settings = blueprint.settings
        self._tables = tables
        self._given_columns = blueprint.schema.categorical
        self.fields = blueprint.schema.category_names  # with a time column, also its hour and weekday
        self._fallbacks = tables.reserve(len(self.fields)) + np.arange(len(self.fields))
        self._vocabulary = Vocabulary(state["keys"])
        self._erased = ErasedKeys(section(state, "erased"))
        tables.ids = self._vocabulary.size
        self._statistics = LabelStatistics(blueprint.task, self._settings, state.get("overall"))
        self.features = self._statistics.features(self.fields)

    @classmethod
    def columns(cls, schema: Schema) -> tuple[str, ...]:
        return schema.category_names

    @classmethod
    def reader(cls, schema: Schema) -> Reader:
        """Reads the categories as hashes, uint64 [n, columns]. A time column adds its hour and its weekday."""
        names = schema.category_names
        hashes = [category_hashes(schema, name) for name in names]
        has_calendar = schema.has_calendar

        def read(count: int, column: Callable[[str], columns.Column], faults: columns.Reasons) -> Array:
            raw = list(map(column, schema.categorical))
            if has_calendar:
                raw += _hour_and_weekday(event_times(schema, column(schema.time or ""), faults))
            hashed = list(map(columns.categories, raw, hashes, names, itertools.repeat(faults)))
            return np.array(hashed, np.uint64).reshape(len(raw), count).T.copy()

        return read

    @classmethod
    def fit(cls, blueprint: Blueprint, sample: Rows) -> State:
        return {"keys": np.zeros(0, np.uint64)}

    def add_tables(self) -> None:
        self._tables.add("statistics", self._statistics.width)

    def state(self) -> State:
        return {"keys": self._vocabulary.keys, "overall": self._statistics.overall} | nest(erased=self._erased.state())

    def axes(self, blueprint: Blueprint) -> dict[str, Axes]:
        """The ids of a dropped column stay until they are evicted, as a hash does not tell its column."""
        return {"overall": Axes("the stream", self._statistics.row_names(blueprint.task.outputs))}

    def table_axes(self, blueprint: Blueprint) -> dict[str, Axes]:
        return {"statistics": Axes("slots", self._statistics.row_names(blueprint.task.outputs))}

    def slots(self, rows: Rows) -> Array:
        """Each category's slot, or its column's fallback if it has none."""
        return _slots(self._vocabulary.find(rows.categories), self._fallbacks, self._tables.reserved)

    def derive(self, rows: Rows, slots: Array, clock: int) -> Array:
        """The label statistics of each row's categories, and of the stream, at the time `clock`."""
        return self._statistics.read(self._tables["statistics"], slots.copy(), clock)

    def keys(self, rows: Rows, slots: Array) -> Array:
        """The categories' hashes, which stay the same when an eviction renumbers the slots."""
        return self.keys_of(rows.categories)

    def keys_of(self, hashes: Array) -> Array:
        """The names under which hashed weights know these categories: their hashes, unless they were erased."""
        return self._erased.keys_of(hashes)

    def fallback_slots(self, slots: Array) -> Array:
        """The fallback slot of each column, for every row."""
        return np.tile(self._fallbacks, (len(slots), 1))

    def embedding_slots(self, slots: Array) -> Array:
        """`slots`, with the fallback for each id that has been seen too seldom for an embedding of its own."""
        statistics = self._tables["statistics"]
        return _with_fallbacks(slots.copy(), statistics, self._fallbacks, self._settings.min_sightings)

    def admit(self, rows: Rows, slots: Array) -> Array:
        """Give a slot to each category of `rows` that has none. Returns the rows' slots."""
        ids = self._vocabulary.add(rows.categories)
        self._tables.make_room(self._vocabulary.size)
        return self._tables.reserved + ids

    def learn(self, batch: TrainingBatch, slots: Array) -> None:
        """Add the labels to their categories' statistics, and then evict ids if there are too many."""
        now = batch.clock + len(slots)
        self._statistics.add(self._tables["statistics"], slots.copy(), batch.targets, batch.weights, now)
        self._tables.touched.add(self._fallbacks)
        self._evict()

    def _evict(self) -> None:
        """Over the cap, forget the idlest ids. Each doubling of its sightings lets an id idle for longer."""
        cap = self._settings.max_ids
        tables = self._tables
        if not cap or tables.ids <= cap:
            return
        statistics = tables["statistics"][tables.reserved : len(tables)]
        worth = statistics[:, LAST] + cap * np.log2(statistics[:, SIGHTINGS])
        worthiest_first = np.argsort(-worth, kind="stable")
        self._keep_ids(np.sort(worthiest_first[: int(cap * _KEPT_SHARE)]))

    def forget(self, erasure: Erasure) -> None:
        """The erased ids lose their slots, and so their rows in every table."""
        self._keep_ids(np.flatnonzero(~erasure.has(self._vocabulary.keys)))
        if erasure.categories:
            self._erased.add(erasure.hashes)

    def _keep_ids(self, kept: Array) -> None:
        self._tables.keep_ids(kept)
        self._vocabulary = Vocabulary(self._vocabulary.keys[kept])

    def cells(self, rows: Rows, width: int) -> dict[str, Array]:
        """For measuring drift: each row's cell in each column's histogram, which is its hash modulo `width`."""
        cells = (rows.categories % width).astype(np.int64)
        # The hour and the weekday come last and are left out: a short window never covers them evenly.
        return dict(zip(self._given_columns, cells.T, strict=False))


@compiled()
def _slots(ids: Array, fallbacks: Array, first_slot: int) -> Array:
    """Turn the vocabulary's rows [n, columns] into slots, in place. An unknown one gets its column's fallback."""
    for event in range(len(ids)):
        for column in range(len(fallbacks)):
            row = ids[event, column]
            ids[event, column] = fallbacks[column] if row == UNKNOWN else first_slot + row
    return ids


@compiled()
def _with_fallbacks(slots: Array, statistics: Array, fallbacks: Array, min_sightings: int) -> Array:
    """Replace each slot that has had fewer than `min_sightings` labels by its column's fallback, in place."""
    for event in range(len(slots)):
        for column in range(len(fallbacks)):
            if statistics[slots[event, column], SIGHTINGS] < min_sightings:
                slots[event, column] = fallbacks[column]
    return slots


def _hour_and_weekday(seconds: Array) -> list[columns.Column]:
    """Two columns from Unix times: the hour of the day in UTC, and the day of the week, in which Monday is 0."""
    hours = np.floor(seconds / _SECONDS_PER_HOUR)
    days_since_monday = np.floor(hours / 24) + _FIRST_WEEKDAY
    return [(hours % 24).tolist(), (days_since_monday % 7).tolist()]
