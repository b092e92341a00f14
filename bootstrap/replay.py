"""Replays a table's rows through the learner: each is predicted, waits for its label's time, and is learned."""

from collections.abc import Iterable

import numpy as np

from ..learner.learner import Learner
from ..learner.sources import Sources
from ..model.arrays import Aligned, Array, State, nest
from ..model.data.schema import Rows
from ..model.logged import LoggedPredictions
from .arrivals import Arrivals
from .encoding import blocks

NOT_IN_THE_TABLE = 1e300  # as a label's time: it is still to come


class _Notes(Aligned):
    """Beside each waiting row."""

    def __init__(self, due: Array, ids: Array, happened: Array) -> None:
        self.due, self.ids, self.happened = due, ids, happened

    @classmethod
    def of(cls, arrivals: Arrivals, labels: Array) -> "_Notes":
        due = np.where(np.isnan(labels) & np.isfinite(arrivals.labels), NOT_IN_THE_TABLE, arrivals.labels)
        return cls(due, np.zeros(len(due), np.uint64) if arrivals.ids is None else arrivals.ids, arrivals.events)


class TableReplay:
    """`block` rows are predicted, and then the labels that have come meanwhile are learned."""

    def __init__(self, learner: Learner, block: int) -> None:
        self._learner, self._block = learner, block
        self._waiting: list[tuple[LoggedPredictions, _Notes]] = []

    def hold(self, logged: LoggedPredictions, arrivals: Arrivals) -> None:
        """Rows that were predicted earlier. One without a label, and with a time for it, waits beyond the table."""
        self._hold(logged, _Notes.of(arrivals, logged.labels))

    def _hold(self, logged: LoggedPredictions, notes: _Notes) -> None:
        if (comes := np.isfinite(notes.due)).any():
            self._waiting.append((logged[comes], notes[comes]))

    def take(self, rows: Rows, arrivals: Arrivals, spans: Iterable[slice] | None = None) -> Array:
        """Returns their predictions. `spans` are their blocks, for a caller that shows the progress."""
        earlier, earlier_notes = self._due_before(arrivals.events[-1])
        notes = _Notes.join([*earlier_notes, _Notes.of(arrivals, rows.labels)])
        order, first = notes.due.argsort(kind="stable"), len(notes) - len(rows)
        comes, taught, logged = notes.due[order], 0, None
        for span in blocks(len(rows), self._block) if spans is None else spans:
            new = self._learner.predict(rows[span]).logged
            logged = LoggedPredictions.join([*earlier, new]).with_room(len(notes)) if logged is None else logged
            logged[first + span.start : first + span.stop] = new
            now = arrivals.events[min(span.stop, len(rows) - 1)] if arrivals.timed else arrivals.events[span][-1] + 1
            came, taught = order[taught : (known := int(comes.searchsorted(now)))], known
            in_order = len(came) == len(new) and (came == np.arange(span.start, span.stop) + first).all()
            self._learn(new if in_order else logged[came])  # `new` still has its forward pass
        assert logged is not None
        self._hold(logged[order[taught:]], notes[order[taught:]])
        return logged.predictions[first : len(notes)]

    def _due_before(self, time: float) -> tuple[list[LoggedPredictions], list[_Notes]]:
        marked = [(logged, notes, notes.due < time) for logged, notes in self._waiting]
        self._waiting = [(a[~due], b[~due]) if due.any() else (a, b) for a, b, due in marked if not due.all()]
        return [a[due] for a, _, due in marked if due.any()], [b[due] for _, b, due in marked if due.any()]

    def _learn(self, logged: LoggedPredictions) -> None:
        for span in blocks(len(logged), self._block):
            self._learner.learn(batch := logged[span], Sources.nowhere(len(batch)))

    def finish(self) -> State:
        """Learn the labels that the table still has. Returns what a learner needs of the rows that wait for theirs."""
        logged, notes = self._due_before(NOT_IN_THE_TABLE)
        if logged:
            self._learn(LoggedPredictions.join(logged)[_Notes.join(notes).due.argsort(kind="stable")])
        if not self._waiting:
            return {}
        logged, notes = zip(*self._waiting, strict=True)
        stamps = _Notes.join(notes)
        return nest(events=LoggedPredictions.join(logged).state()) | {"ids": stamps.ids, "times": stamps.happened}
