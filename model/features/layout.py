"""The feature state: turns `Rows` into statistics for the trees and slots for the per-id weights."""

import numpy as np
from numba import njit

from ..arrays import Array, State, nest, section, with_room
from ..data.schema import Rows
from ..settings import ModelSettings
from .statistics import LAST, SIGHTINGS, LabelStatistics
from .vocabulary import UNKNOWN, Vocabulary

_KEPT_SHARE = 7 / 8  # of the cap, so that evictions are rare


def quantiles(column: Array, count: int) -> Array:
    """Up to `count` + 1 distinct values of `column`, evenly spaced by rank, from its least to its greatest."""
    present = column[~np.isnan(column)]
    if not len(present):
        return present
    distinct = np.unique(present)
    if len(distinct) <= count + 1:
        return distinct
    return np.unique(np.quantile(present, np.linspace(0, 1, count + 1), method="nearest"))


class Features:
    """A slot is a row number in each of `tables`. In order, the slots are:

    - for each number, its quantile buckets and one for a missing value;
    - for each category column, a fallback for ids that have no slot of their own;
    - the vocabulary's ids.

    Whatever the model keeps for each id is in `tables`, so that the cap bounds all of it.
    """

    def __init__(self, state: State, outputs: int, settings: ModelSettings) -> None:
        self._settings = settings
        self._edges = state["edges"]  # [numbers, buckets - 1], padded with infinity
        self._fallbacks = state["fallbacks"]
        self._first_id = len(self._edges) * (settings.buckets + 1) + len(self._fallbacks)
        self._vocabulary = Vocabulary(state["keys"])
        self.table_shares = state["table_shares"]  # `shares` of the table that the model was made from
        self.statistics = LabelStatistics(outputs, settings, state.get("overall"))
        self.tables = section(state, "tables")

    @classmethod
    def fit(cls, rows: Rows, outputs: int, settings: ModelSettings) -> "Features":
        """Take the buckets from `rows`. Ids and statistics start empty."""
        sample = rows[:: max(1, len(rows) // 100_000)]
        edges = np.full((rows.numbers.shape[1], settings.buckets - 1), np.inf, np.float32)
        for index, column in enumerate(sample.numbers.T):
            inner = quantiles(column, settings.buckets)[1 : settings.buckets]
            edges[index, : len(inner)] = inner
        fallbacks = len(edges) * (settings.buckets + 1) + np.arange(rows.categories.shape[1])
        state = {"edges": edges, "fallbacks": fallbacks, "keys": np.zeros(0, np.uint64), "table_shares": edges}
        features = cls(state, outputs, settings)
        features.table_shares = features.shares(sample)
        features.tables["statistics"] = np.zeros((features.slot_count, features.statistics.width))
        return features

    def state(self) -> State:
        return {
            "edges": self._edges,
            "fallbacks": self._fallbacks,
            "keys": self._vocabulary.keys,
            "table_shares": self.table_shares,
            "overall": self.statistics.overall,
        } | nest(tables={name: table[: self.slot_count] for name, table in self.tables.items()})

    @property
    def id_count(self) -> int:
        return self._vocabulary.size

    @property
    def slot_count(self) -> int:
        return self._first_id + self.id_count

    def owners(self) -> Array:
        """For each dense feature, the field that it comes from, or -1 for the stream's level."""
        numbers, columns = len(self._edges), self.statistics.owners(len(self._fallbacks))
        return np.append(np.arange(numbers), np.where(columns < 0, -1, numbers + columns))

    def recency(self) -> Array:
        """For each dense feature, whether it tells of the latest labels."""
        return np.append(np.zeros(len(self._edges), bool), self.statistics.recency(len(self._fallbacks)))

    def slots(self, rows: Rows) -> Array:
        """int64 [n, fields]: the numbers' buckets, then the categories."""
        ids = self._vocabulary.find(rows.categories)
        return np.hstack([self._buckets(rows), np.where(ids == UNKNOWN, self._fallbacks, self._first_id + ids)])

    def fallback_slots(self, slots: Array) -> Array:
        """`slots`, with the fallback for every id."""
        shared = slots.copy()
        shared[:, len(self._edges) :] = self._fallbacks
        return shared

    def embedding_slots(self, slots: Array) -> Array:
        """`slots`, with the fallback for every id that has not yet earned an embedding."""
        shared, own = self.fallback_slots(slots), slots[:, len(self._edges) :]
        earned = self.tables["statistics"][own, SIGHTINGS] >= self._settings.min_sightings
        np.copyto(shared[:, len(self._edges) :], own, where=earned)
        return shared

    def read(self, slots: Array, clock: int) -> Array:
        """The label statistics of the rows that have `slots`. They follow the numbers as dense features."""
        return self.statistics.read(self.tables["statistics"], slots[:, len(self._edges) :].copy(), clock)

    def observe(self, rows: Rows, slots: Array, targets: Array, weights: Array, clock: int) -> Array:
        """Take in labelled rows, which had `slots`. Returns their slots now that every id has one."""
        own = self._first_id + self._vocabulary.add(rows.categories)
        self.tables = {name: with_room(table, self.slot_count) for name, table in self.tables.items()}
        statistics = self.tables["statistics"]
        if (embeddings := self.tables.get("embeddings")) is not None:
            # An id starts from its fallback, so that its predictions do not jump when it earns a row.
            event, column = np.nonzero(statistics[own, SIGHTINGS] < self._settings.min_sightings)
            embeddings[own[event, column]] = embeddings[self._fallbacks[column]]
        self.statistics.add(statistics, own, targets, weights, clock)
        return np.hstack([slots[:, : len(self._edges)], own])

    def evict(self) -> None:
        """Over the cap, forget the idlest ids. Each doubling of its sightings lets an id idle for longer."""
        cap = self._settings.max_ids
        if not cap or self.id_count <= cap:
            return
        rows = self.tables["statistics"][self._first_id : self.slot_count]
        worth = rows[:, LAST] + cap * np.log2(rows[:, SIGHTINGS])
        kept = np.sort(np.argsort(-worth, kind="stable")[: int(cap * _KEPT_SHARE)])
        for table in self.tables.values():
            table[self._first_id : self._first_id + len(kept)] = table[self._first_id + kept]
            table[self._first_id + len(kept) :] = 0
        self._vocabulary = Vocabulary(self._vocabulary.keys[kept])

    def shares(self, rows: Rows) -> Array:
        """[fields, buckets + 1]: how `rows` spread over each number's buckets and each category's hashes."""
        width = self._settings.buckets + 1
        fields = len(self._edges) + np.arange(len(self._fallbacks))
        cells = np.hstack([self._buckets(rows), fields * width + (rows.categories % width).astype(np.int64)])
        return np.bincount(cells.ravel(), minlength=cells.shape[1] * width).reshape(-1, width) / len(rows)

    def _buckets(self, rows: Rows) -> Array:
        return _bucket_slots(np.ascontiguousarray(rows.numbers), self._edges)


@njit(cache=True, nogil=True)
def _bucket_slots(numbers: Array, edges: Array) -> Array:
    buckets = edges.shape[1] + 1
    slots = np.empty(numbers.shape, np.int64)
    for row in range(numbers.shape[0]):
        for column in range(numbers.shape[1]):
            value = numbers[row, column]
            bucket = 0
            for edge in range(buckets - 1):
                bucket += value >= edges[column, edge]
            slots[row, column] = column * (buckets + 1) + (buckets if np.isnan(value) else bucket)
    return slots
