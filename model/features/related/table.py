"""The state of one aggregate: a row for each value of its key, with counts, means and the latest row's values.

A key of several columns also keeps the hash of each of them, so that its rows can be found by one.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ...arrays import Array, State, with_room
from ...changes import Touched
from ...data.aggregates import Aggregate, RelatedFeature
from ...erasure import Erasure
from ...key_index import ABSENT, find_all
from ..entities import activity_rows
from ..entities.activity_rows import MEANS, PER_NUMBER, SPANS, Activity
from ..entities.keys import NO_ENTITY, keys_of
from .loops import AVERAGED, READOUT, STATISTICS, Due, Plan, count_and_read
from .rows import Askers, RelatedRows

T = TypeVar("T")
_NEVER_MS = 1e30  # the half-life of what does not decay. It is finite, so that the oldest key still makes way first
_INDEX_BYTES = 12  # for each key, at most: a link, and up to two buckets


class Columns(NamedTuple):
    """The names of the columns of some rows' arrays."""

    numeric: Sequence[str]
    categorical: Sequence[str]
    missing_hashes: Sequence[int]  # of each categorical one


class Query(NamedTuple):
    """Where askers have a table's key, and where they get its features."""

    key_places: Array
    missing_hashes: Array
    readouts: Array  # READOUT [features]


class AggregateTable:
    def __init__(
        self, aggregate: Aggregate, key: Sequence[str], columns: Columns, is_lookup: bool, state: State
    ) -> None:
        """It works on `state` itself. The rows to count have `columns`, of which those in `key` make their key."""
        self.aggregate = aggregate
        self._columns = columns
        self._key_places, self._missing_hashes = _places_and_missing(columns, key)
        features = aggregate.features
        self._averaged = _distinct([(f.column, f.value) for f in features if f.statistic in ("mean", "sum")])
        self._numbers = _distinct([f.column for f in features if f.statistic in ("number", "days since")])
        key_parts = list(key) if len(key) > 1 else []
        self._categories = _distinct(key_parts + [f.column for f in features if f.is_category])
        self._plan = self._planned(is_lookup)
        self._touched = Touched()
        if state:
            self._activity = activity_rows.restored(state)
            self._hashes = state["hashes"]
        else:
            width = activity_rows.width(len(self._averaged)) + len(self._numbers)
            self._activity = activity_rows.empty(0)._replace(values=np.zeros((0, width), np.float32))
            self._hashes = np.zeros((0, len(self._categories)), np.uint64)

    def _planned(self, is_lookup: bool) -> Plan:
        numeric = self._columns.numeric
        categorical = self._columns.categorical
        averaged = [((categorical if value else numeric).index(name), value) for name, value in self._averaged]
        half_lives = [1000.0 * seconds for seconds in self.aggregate.half_lives] or [_NEVER_MS] * SPANS
        return Plan(
            is_lookup,
            self.aggregate.cap,
            np.array(half_lives),
            np.array(averaged, AVERAGED),
            np.array([numeric.index(name) for name in self._numbers], np.int64),
            np.array([categorical.index(name) for name in self._categories], np.int64),
        )

    @property
    def size(self) -> int:
        """The number of rows in use."""
        return activity_rows.size(self._activity)

    @property
    def bytes_per_key(self) -> int:
        arrays = self._activity.keys, self._activity.stamps, self._activity.values, self._hashes
        return _INDEX_BYTES + sum(array.itemsize * int(np.prod(array.shape[1:])) for array in arrays)

    def state(self) -> State:
        """Views, valid until the next row is counted."""
        return activity_rows.state_of(self._activity) | {"hashes": self._hashes[: self.size]}

    def state_without(self, erasure: Erasure) -> State:
        """`state` without the rows whose keys have an erased value. As another key's latest value, it is missing."""
        state = self.state()
        is_erased = erasure.has(state["hashes"])
        key_parts = len(self._key_places) if len(self._key_places) > 1 else 0
        kept = ~(erasure.has(state["keys"]) | is_erased[:, :key_parts].any(axis=1))
        _, missing_hashes = _places_and_missing(self._columns, self._categories)
        return activity_rows.with_only(state | {"hashes": np.where(is_erased, missing_hashes, state["hashes"])}, kept)

    def touched(self) -> dict[str, Touched]:
        return dict.fromkeys((*activity_rows.ROW_ARRAYS, "hashes"), self._touched)

    def query(self, askers: Columns) -> Query:
        """How askers with these columns read the table. They get those of its features that they have a column for."""
        readouts = []
        for feature in self.aggregate.features:
            names = askers.categorical if feature.is_category else askers.numeric
            if feature.name not in names:
                continue
            missing = 0
            if feature.is_category:
                missing = self._columns.missing_hashes[self._columns.categorical.index(feature.column)]
            statistic = STATISTICS.index(feature.statistic)
            readouts.append((statistic, self._slot(feature), feature.span, names.index(feature.name), missing))
        return Query(*_places_and_missing(askers, self.aggregate.key), np.array(readouts, READOUT))

    def _slot(self, feature: RelatedFeature) -> int:
        """The place of what `feature` is read from, in a row of the hashes or of the values."""
        if feature.is_category:
            return self._categories.index(feature.column)
        if feature.statistic in ("number", "days since"):
            return activity_rows.width(len(self._averaged)) + self._numbers.index(feature.column)
        if feature.statistic in ("mean", "sum"):
            return MEANS + PER_NUMBER * self._averaged.index((feature.column, feature.value)) + feature.span
        return 0

    def count(self, rows: RelatedRows, now: int, askers: Askers, query: Query) -> None:
        """Count `rows`, and write the features of the `askers` among them. `now` is the latest time counted so far."""
        if len(rows):
            self._activity = activity_rows.with_room_for(self._activity, len(rows), self.aggregate.cap)
            self._hashes = with_room(self._hashes, len(self._activity.keys))
        keys = keys_of(askers.categories, query.key_places, query.missing_hashes)
        due = self._due(rows)
        changed = count_and_read(self._activity, self._hashes, self._plan, due, now, askers, keys, query.readouts)
        self._touched.add(changed)

    def peek(self, rows: RelatedRows, now: int, askers: Askers, query: Query) -> None:
        """Write the features as `count` does, but change nothing: `rows` are counted in a copy of the asked keys."""
        keys = keys_of(askers.categories, query.key_places, query.missing_hashes)
        due = self._due(rows)
        table = self._activity
        hashes = self._hashes
        if len(rows):
            asked = np.unique(keys)
            due.keys[~np.isin(due.keys, asked)] = NO_ENTITY  # so that they are passed over
            table, hashes = self._copy_of(asked)
        plan = self._plan._replace(cap=len(keys))
        count_and_read(table, hashes, plan, due, now, askers, keys, query.readouts)

    def _due(self, rows: RelatedRows) -> Due:
        keys = keys_of(rows.categories, self._key_places, self._missing_hashes)
        return Due(keys, rows.known, rows.times, rows.numbers, rows.categories, rows.deleted)

    def _copy_of(self, keys: Array) -> tuple[Activity, Array]:
        """A table and its hashes with the rows of only these distinct keys, and room for those that have none."""
        table = self._activity
        rows = find_all(table.keys, table.heads, table.links, keys)
        rows = rows[rows != ABSENT]
        state = self.state()
        copy = {name: with_room(state[name][rows], len(keys)) for name in (*activity_rows.ROW_ARRAYS, "hashes")}
        return activity_rows.restored(copy | {"fill": np.array([len(rows), 0])}), copy["hashes"]


def _distinct(items: list[T]) -> list[T]:
    return list(dict.fromkeys(items))


def _places_and_missing(columns: Columns, names: Sequence[str]) -> tuple[Array, Array]:
    """The places of these categorical columns, and the hashes of their missing values."""
    places = [columns.categorical.index(name) for name in names]
    return np.array(places, np.int64), np.array([columns.missing_hashes[place] for place in places], np.uint64)
