"""Runs a table's rows through a model as the stream will: each is predicted, waits for its label, and is learned.

The table may come in several stretches. A predicted row is kept, with its `Arrivals`, until its label is due. Rows
whose labels are not in the table at all are left over at the end, to wait on the stream.

`arrivals.events` and `arrivals.labels` are times: when each row happened, and when its label is due. That is infinity
if it never comes, and `AFTER_THE_TABLE` if it may still come on the stream. `logged` are predicted rows with the
features that they had then. Their `labels`, like those of `rows`, are values, with NaN for none.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from ..learner.learner import Learner
from ..learner.sources import Sources
from ..model.arrays import Array, State, nest
from ..model.data.schema import Rows
from ..model.logged import LoggedPredictions
from .arrivals import Arrivals
from .encoding import blocks
from .replay import Step, replay

AFTER_THE_TABLE = 1e300  # as a label's time: it is still to come. Infinity would say that it never comes


class _Predicted(NamedTuple):
    """Rows that wait for their labels."""

    logged: LoggedPredictions
    arrivals: Arrivals

    @classmethod
    def join(cls, pieces: list["_Predicted"]) -> "_Predicted":
        logged = LoggedPredictions.join([piece.logged for piece in pieces])
        return cls(logged, Arrivals.join([piece.arrivals for piece in pieces]))

    def only(self, marked: Array) -> "_Predicted":
        return self if marked.all() else _Predicted(self.logged[marked], self.arrivals[marked])


class Rehearsal:
    def __init__(
        self, predict: Callable[[Rows], LoggedPredictions], learn: Callable[[LoggedPredictions], object], block: int
    ) -> None:
        """`predict` and `learn` are each given up to `block` rows at a time."""
        self._predict = predict
        self._learn = learn
        self._block = block
        self._waiting: list[_Predicted] = []

    @classmethod
    def of_learner(cls, learner: Learner, block: int) -> "Rehearsal":
        """A rehearsal in which `learner` predicts and learns. The rows have no place in any Kafka topic."""

        def learn(batch: LoggedPredictions) -> None:
            learner.learn(batch, Sources.nowhere(len(batch)))

        return cls(lambda rows: learner.predict(rows).logged, learn, block)

    def hold(self, logged: LoggedPredictions, arrivals: Arrivals) -> None:
        """Keep rows that were predicted already until their labels are due.

        A row whose label is expected, but is not in the table, is kept to wait on the stream. One whose label will
        never come is dropped.
        """
        arrivals = _due_times(arrivals, logged.labels)
        gets_label = np.isfinite(arrivals.labels)
        if gets_label.any():
            self._waiting.append(_Predicted(logged[gets_label], arrivals[gets_label]))

    def take(self, rows: Rows, arrivals: Arrivals, track: Callable[[list[Step]], Iterable[Step]] = iter) -> Array:
        """Predict the next stretch of rows block by block, and learn every label that comes meanwhile.

        Returns their predictions [n, outputs]. The steps go through `track`, which may show the progress.
        """
        self._learn_due_before(arrivals.events[0])
        end = arrivals.events[-1] if arrivals.timed else AFTER_THE_TABLE

        # The rows are numbered from the earlier ones whose labels come during this stretch.
        earlier = self._release_due_before(end)
        timeline = Arrivals.join([*(piece.arrivals for piece in earlier), _due_times(arrivals, rows.labels)])
        first = len(timeline) - len(rows)
        steps = replay(timeline, blocks(len(timeline), self._block, first), until=end)

        latest_span = steps[0].events
        latest = self._predict(rows[: latest_span.stop - first])
        logged = LoggedPredictions.join([*(piece.logged for piece in earlier), latest]).with_room(len(timeline))
        for step in track(steps[1:]):
            # `latest` still has its forward pass, which saves the update that work.
            is_latest = np.array_equal(step.labels, np.arange(latest_span.start, latest_span.stop))
            self._learn_in_blocks(latest if is_latest else logged[step.labels])
            if step.has_events:
                latest_span = step.events
                latest = self._predict(rows[latest_span.start - first : latest_span.stop - first])
                logged[latest_span] = latest

        still_waiting = np.flatnonzero(timeline.labels >= end)
        self.hold(logged[still_waiting], timeline[still_waiting])
        return logged.predictions[first : len(timeline)]

    def finish(self) -> State:
        """Learn the labels that the table still has. Returns the rows that wait for theirs, as a version saves them."""
        self._learn_due_before(AFTER_THE_TABLE)
        if not self._waiting:
            return {}
        logged, arrivals = _Predicted.join(self._waiting)
        ids = np.zeros(len(arrivals), np.uint64) if arrivals.ids is None else arrivals.ids
        return nest(events=logged.state()) | {"ids": ids, "times": arrivals.events}

    def _release_due_before(self, time: float) -> list[_Predicted]:
        """Remove and return the waiting rows whose labels are due before `time`."""
        released = []
        still_waiting = []
        for piece in self._waiting:
            due = piece.arrivals.labels < time
            if due.any():
                released.append(piece.only(due))
            if not due.all():
                still_waiting.append(piece.only(~due))
        self._waiting = still_waiting
        return released

    def _learn_due_before(self, time: float) -> None:
        """Learn the waiting rows whose labels are due before `time`, in the order in which those come."""
        if released := self._release_due_before(time):
            logged, arrivals = _Predicted.join(released)
            self._learn_in_blocks(logged[arrivals.label_order])

    def _learn_in_blocks(self, logged: LoggedPredictions) -> None:
        for span in blocks(len(logged), self._block):
            self._learn(logged[span])


def _due_times(arrivals: Arrivals, labels: Array) -> Arrivals:
    """`arrivals` without reports, where a label that is expected but is not in `labels` is due after the table."""
    still_to_come = np.isnan(labels) & np.isfinite(arrivals.labels)
    due = np.where(still_to_come, AFTER_THE_TABLE, arrivals.labels)
    return Arrivals(arrivals.events, due, arrivals.ids, arrivals.timed)
