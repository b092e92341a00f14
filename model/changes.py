"""Which rows of a model's large tables have changed, so that saving it need not copy them whole."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .arrays import Array, State, with_room


class ChangedRows(NamedTuple):
    """Some rows of an array that now has `length` of them."""

    rows: Array
    values: Array
    length: int


Changes = Mapping[str, Array | ChangedRows]  # an array that stands as it is has changed as a whole

# Arrays of floats that a scorer needs to a few digits only, each with the columns that it does not need at all.
Coarse = dict[str, slice]
NO_COLUMNS, ALL_COLUMNS = slice(0), slice(None)


class Touched:
    """The rows of one or more tables that have changed since `collect_changes`. Before its first call, all have."""

    def __init__(self) -> None:
        self._marks: Array | None = None

    def add(self, rows: Array) -> None:
        if self._marks is not None and rows.size:
            self._marks = with_room(self._marks, int(rows.max()) + 1)
            self._marks[rows] = True

    def add_span(self, start: int, stop: int) -> None:
        if self._marks is not None and start < stop:
            self._marks = with_room(self._marks, stop)
            self._marks[start:stop] = True

    def add_all(self) -> None:
        self._marks = None

    def collect(self) -> Array | None:
        """None stands for all."""
        marks, self._marks = self._marks, np.zeros(0, bool)
        return None if marks is None else np.flatnonzero(marks)


def collect_changes(state: State, touched: dict[str, Touched]) -> dict[str, Array | ChangedRows]:
    """A copy of `state` that has only the changed rows of the arrays named in `touched`."""
    collected = {marks: marks.collect() for marks in set(touched.values())}
    changes: dict[str, Array | ChangedRows] = {}
    for name, array in state.items():
        rows = collected[touched[name]] if name in touched else None
        changes[name] = array.copy() if rows is None else ChangedRows(rows, array.take(rows, axis=0), len(array))
    return changes
