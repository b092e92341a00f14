"""Bounds what a few heavy events can do, and follows a lasting change in the weights' unit.

The level is the stream's mean weight over that of the bootstrap's table. Weights are divided by as much of it as chance
does not explain, and are then capped at the task's heaviest weight.
"""

from typing import Self

import numpy as np

from ...model.arrays import Array, State
from ...model.logged import LoggedPredictions
from ..stage import Context, Review, Stage

_LEVEL_EVENTS = 2048  # the span of the level: longer ignores more of a burst, and follows a new unit later
_TOLERATED_FACTOR = 2.0  # a level within this factor of 1 is taken for chance


class WeightBound(Stage):
    name = "weights"
    outlasts_columns = True
    immutable_state = True

    def __init__(self, context: Context, state: State) -> None:
        self._usual_weight = context.model.task.usual_weight
        self._heaviest_weight = context.model.task.heaviest_weight
        self._level = float(state["level"][0]) if state else 1.0

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        """The stage, or None unless the model's weights have a cap."""
        return cls(context, state) if context.model.task.heaviest_weight else None

    def state(self) -> State:
        return {"level": np.array([self._level])}

    def bounded(self, weights: Array) -> Array:
        """The stream's `weights`, in the table's unit and capped."""
        level_by_chance = min(max(self._level, 1 / _TOLERATED_FACTOR), _TOLERATED_FACTOR)
        unit = self._level / level_by_chance
        return np.minimum(weights / unit, self._heaviest_weight)

    def review(self, batch: LoggedPredictions) -> Review:
        """Bound the batch's weights, and move the level towards their mean."""
        weights = batch.weights
        batch.weights = self.bounded(weights)  # in place, to keep the batch's forward pass
        mean_weight = float(np.minimum(weights, self._heaviest_weight * self._level).mean())
        if mean_weight:
            step = min(1.0, len(weights) / _LEVEL_EVENTS)
            self._level += step * (mean_weight / self._usual_weight - self._level)
        return Review(batch)
