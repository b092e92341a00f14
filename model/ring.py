"""A ring buffer: a fixed room for the latest rows, in which each new row overwrites the oldest."""

from typing import Generic

import numpy as np

from .arrays import A, Array, State
from .changes import Touched


class Ring(Generic[A]):
    """The latest `capacity` rows that were added."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._rows: A | None = None  # made at the first `add`, which shows their arrays
        self._end = 0  # the place of the next row
        self._count = 0
        self._used = 0  # how many of its places have ever held a row
        self.touched = Touched()

    def __len__(self) -> int:
        return self._count

    def add(self, rows: A) -> None:
        """Write `rows` after the latest, and wrap round to the start with those that do not fit."""
        if self._rows is None:
            self._rows = rows[np.arange(0)].with_room(self._capacity)
        if len(rows) > self._capacity:
            rows = rows[-self._capacity :]
        count = len(rows)
        stop = self._end + count
        if stop <= self._capacity:
            self._rows[self._end : stop] = rows
        else:
            fitting = self._capacity - self._end
            self._rows[self._end :] = rows[:fitting]
            self._rows[: count - fitting] = rows[fitting:]
            self.touched.add_span(0, count - fitting)
        self.touched.add_span(self._end, min(stop, self._capacity))
        self._used = max(self._used, min(stop, self._capacity))
        self._end = stop % self._capacity
        self._count = min(self._count + count, self._capacity)

    def latest(self, count: int | None = None) -> A | None:
        """A copy of the latest `count` rows, by default all, oldest first. None if there are none."""
        pieces = self.views(count)
        return type(pieces[0]).join(pieces) if pieces else None

    def views(self, count: int | None = None) -> list[A]:
        """The latest `count` rows, by default all, oldest first: as two views that are valid until the next change.

        The list is empty if there are no rows.
        """
        count = self._count if count is None else min(count, self._count)
        if self._rows is None or not count:
            return []
        start = self._end - count
        before_wrap = self._rows[start:] if start < 0 else self._rows[:0]
        after_wrap = self._rows[max(start, 0) : self._end]
        return [before_wrap, after_wrap]

    def by_age(self, places: Array) -> A | None:
        """A copy of the rows at `places`, where 0 is the oldest."""
        if self._rows is None:
            return None
        oldest = self._end - self._count
        return self._rows[(oldest + places) % self._capacity]

    def state(self) -> State:
        """Views of the rows where they lie, so that a row that stays is not saved again."""
        if self._rows is None:
            return {}
        return self._rows[: self._used].state() | {"cursor": np.array([self._end, self._count])}

    def restore(self, kind: type[A], state: State) -> None:
        """Fill an empty ring from what `state` gave. `kind` is the class of its rows."""
        if state:
            self.add(kind(**{name: array for name, array in state.items() if name != "cursor"}))
            self._end, self._count = map(int, state["cursor"])

    def drop_latest(self, count: int) -> None:
        """Forget the latest `count` rows. Those that they overwrote do not come back."""
        count = min(count, self._count)
        if count:
            self._end = (self._end - count) % self._capacity
            self._count -= count
