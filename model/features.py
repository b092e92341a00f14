"""The feature state: turns `Rows` into dense features for the trees and slots for the embeddings."""

import numpy as np
from numba import njit

from .arrays import Array, State, nest, section
from .schema import Rows
from .statistics import LabelStatistics
from .vocabulary import UNKNOWN, Vocabulary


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
    """A slot is a row of the embedding table. In order, the slots are:

    - for each number, its quantile buckets and one for a missing value;
    - for each category column, a fallback for ids that have no slot of their own;
    - the vocabulary's ids.
    """

    def __init__(self, edges: Array, columns: int, vocabulary: Vocabulary, statistics: LabelStatistics) -> None:
        self._edges = edges  # [numbers, buckets - 1], padded with infinity
        self._vocabulary = vocabulary
        self._statistics = statistics
        bucket_slots = len(edges) * (edges.shape[1] + 2)
        self._fallbacks = bucket_slots + np.arange(columns)
        self._first_id = bucket_slots + columns

    @classmethod
    def fit(cls, rows: Rows, outputs: int, buckets: int) -> "Features":
        """Take the buckets from `rows`. Ids and statistics start empty."""
        edges = np.full((rows.numbers.shape[1], buckets - 1), np.inf, np.float32)
        for index, column in enumerate(rows.numbers.T):
            inner = quantiles(column, buckets)[1:buckets]
            edges[index, : len(inner)] = inner
        return cls(edges, rows.categories.shape[1], Vocabulary.empty(), LabelStatistics.empty(outputs))

    def state(self) -> State:
        return {"edges": self._edges, "fallbacks": self._fallbacks} | nest(
            vocabulary=self._vocabulary.state(), statistics=self._statistics.state(self._vocabulary.size)
        )

    @classmethod
    def restore(cls, state: State) -> "Features":
        vocabulary = Vocabulary(**section(state, "vocabulary"))
        statistics = LabelStatistics(**section(state, "statistics"))
        return cls(state["edges"], len(state["fallbacks"]), vocabulary, statistics)

    @property
    def slot_count(self) -> int:
        return self._first_id + self._vocabulary.size

    def dense(self, rows: Rows) -> Array:
        """float32 [n, features]: the numbers, then the categories' statistics."""
        return np.hstack([rows.numbers, self._statistics.read(self._vocabulary.find(rows.categories))])

    def slots(self, rows: Rows) -> Array:
        """int64 [n, numbers + categories]."""
        ids = self._vocabulary.find(rows.categories)
        category_slots = np.where(ids == UNKNOWN, self._fallbacks, self._first_id + ids)
        return np.hstack([_bucket_slots(np.ascontiguousarray(rows.numbers), self._edges), category_slots])

    def observe(self, rows: Rows, targets: Array) -> tuple[Array, Array]:
        """Take in labelled rows. Returns the slots that are new, and the fallback that each replaces."""
        known = self._vocabulary.size
        ids = self._vocabulary.add(rows.categories)
        self._statistics.add(ids, targets)
        new = ids >= known
        return self._first_id + ids[new], np.broadcast_to(self._fallbacks, ids.shape)[new]


@njit(cache=True)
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
