"""Which rows of a model's large tables have changed, so that saving it need not copy them whole."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .arrays import Array, State, with_room


class ChangedRows(NamedTuple):
    """Some rows of an array that now has `length` of them."""

    rows: Array  # their numbers
    values: Array  # their contents
    length: int


Changes = Mapping[str, Array | ChangedRows]  # an array that stands as it is has changed as a whole

# Arrays of floats that a scorer needs to a few digits only, each with the columns that it does not need at all.
Coarse = dict[str, slice]
NO_COLUMNS = slice(0)
ALL_COLUMNS = slice(None)


class Touched:
    """The rows of one or more tables that have changed since `collect_changes`. Before its first call, all have."""

    def __init__(self) -> None:
        self._marks: Array | None = None  # bool for each row, or None while all count as changed

    def add(self, rows: Array) -> None:
        """Mark the rows with these numbers as changed."""
        if self._marks is not None and rows.size:
            self._marks = with_room(self._marks, int(rows.max()) + 1)
            self._marks[rows] = True

    def add_span(self, start: int, stop: int) -> None:
        """Mark the rows from `start` up to `stop` as changed."""
        if self._marks is not None and start < stop:
            self._marks = with_room(self._marks, stop)
            self._marks[start:stop] = True

    def add_all(self) -> None:
        """Mark every row as changed."""
        self._marks = None

    def collect(self) -> Array | None:
        """The numbers of the changed rows, or None for all. The marks are then cleared."""
        marks = self._marks
        self._marks = np.zeros(0, bool)
        return None if marks is None else np.flatnonzero(marks)


def collect_changes(state: State, touched: dict[str, Touched]) -> dict[str, Array | ChangedRows]:
    """A copy of `state` that has only the changed rows of the arrays named in `touched`."""
    # Arrays may share a tracker, which can be collected only once.
    collected = {tracker: tracker.collect() for tracker in set(touched.values())}
    changes: dict[str, Array | ChangedRows] = {}
    for name, array in state.items():
        rows = collected[touched[name]] if name in touched else None
        if rows is None:
            changes[name] = array.copy()
        else:
            changes[name] = ChangedRows(rows, array.take(rows, axis=0), len(array))
    return changes
