"""Events and labels that a learner has got before it has reached their time, as it may in a backlog.

To use them sooner would leak them into the predictions of earlier events.
"""

from collections.abc import Iterator

from ...model.arrays import State
from .messages import Kind, concatenated
from .tables import length, rows_of

KINDS = Kind.ENTITY_EVENTS, Kind.EXAMPLES, Kind.CORRECTIONS, Kind.ENTITY_LABELS  # in the order in which they are taken
_MOST_ROWS = 500_000  # beyond which all are due, to bound the memory of a learner that is far behind the others


class DueRows:
    """Each table has the column `due`, which is a record time."""

    def __init__(self) -> None:
        self._tables: dict[Kind, list[State]] = {kind: [] for kind in KINDS}
        self._rows = 0

    def add(self, kind: Kind, table: State) -> None:
        times = table["due"]
        if (times[1:] < times[:-1]).any():
            table = rows_of(table, times.argsort(kind="stable"))
        if len(times):
            self._tables[kind].append(table)
            self._rows += len(times)

    def take(self, until: float) -> Iterator[tuple[Kind, State]]:
        """Take out the rows whose time is not after `until`."""
        if self._rows > _MOST_ROWS:
            until = float("inf")
        for kind, tables in self._tables.items():
            due = []
            later = []
            for table in tables:
                count = int(table["due"].searchsorted(until, "right"))
                if count:
                    due.append(rows_of(table, slice(count)))
                if count < length(table):
                    later.append(rows_of(table, slice(count, None)) if count else table)
                self._rows -= count
            tables[:] = later
            for table in concatenated(due):
                order = table["due"].argsort(kind="stable") if len(due) > 1 else slice(None)
                yield kind, rows_of(table, order)
