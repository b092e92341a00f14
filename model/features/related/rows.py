"""Rows of a related source, and the events that ask about them, as the compiled loops take them.

Each has two times, in milliseconds. `known` puts rows and events in order: an event sees the rows that were known
strictly before it. `times` say when they happened, which ages the counts. In a table the two are the same.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ...arrays import Aligned, Array

AFTER_ALL = 2**62  # as `known`, for an event that sees every row


@dataclass(frozen=True, eq=False)
class RelatedRows(Aligned):
    """Rows of one source, in the order of `known`. Their columns are those of the source's schema."""

    known: Array  # int64 [n]; NO_TIME for a row that is known from the start
    times: Array  # int64 [n], or NO_TIME
    numbers: Array  # float32 [n, numeric columns]
    categories: Array  # uint64 [n, categorical columns]
    deleted: Array  # bool [n]: the row takes its key out of a lookup


class Askers(NamedTuple):
    """Those who get features: events, or an activity's rows that are looked up. The features are written in place."""

    known: Array  # int64 [n]
    times: Array  # int64 [n], or NO_TIME
    numbers: Array  # float32 [n, any]
    categories: Array  # uint64 [n, any], which also has their keys
