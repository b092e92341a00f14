"""The events of the guard's open evaluation, with how the live model and the last good state did on each.

The last good state is a copy of the model from when all was well. In an evaluation, both predict the same new events.
"""

import numpy as np

from ...model.arrays import Array, side_by_side
from ...model.data.schema import Rows
from ...model.task import Task


class EvaluatedEvents:
    """A version holds them as one `table`, with a row for each event. It is replaced, and never changed in place."""

    def __init__(self, outputs: int, table: Array | None) -> None:
        self._losses, self._good_predictions, self._targets = side_by_side([2, outputs, outputs])
        self.table = np.zeros((0, self._targets.stop)) if table is None else table

    def __len__(self) -> int:
        return len(self.table)

    def add(self, task: Task, batch: Rows, live_predictions: Array, good_predictions: Array) -> None:
        """Add labelled events, given both models' predictions [events, outputs] for them."""
        columns = [
            task.loss.event_losses(live_predictions, batch.labels),
            task.loss.event_losses(good_predictions, batch.labels),
            task.scaled(good_predictions, batch),
            task.targets(batch),
        ]
        self.table = np.vstack([self.table, np.column_stack(columns)])

    def clear(self) -> None:
        self.table = self.table[:0]

    @property
    def live_losses(self) -> Array:
        return self.table[:, 0]

    @property
    def good_losses(self) -> Array:
        return self.table[:, 1]

    @property
    def good_predictions(self) -> Array:
        """[events, outputs]: the last good state's, in the unit of the targets."""
        return self.table[:, self._good_predictions]

    @property
    def targets(self) -> Array:
        """[events, outputs]: the labels, on the scale that the model learns."""
        return self.table[:, self._targets]

    def larger_total_loss(self) -> float:
        """The summed loss of the model that has done worse."""
        return float(self.table[:, self._losses].sum(axis=0).max())
