"""Bounds what a few heavy events can do, and follows a lasting change in the weights' unit."""

from typing import Self

import numpy as np

from ...model.arrays import Array, State
from ...model.column_map import ColumnMap
from ...model.logged import LoggedPredictions
from ..stage import Context, Review, Stage

_LEVEL_EVENTS = 2048
_TOLERATED = 2.0  # a level within this factor of the table's is chance


class WeightBound(Stage):
    name, immutable_state = "weights", True

    def __init__(self, context: Context, state: State) -> None:
        self._usual, self._heaviest = context.model.task.usual_weight, context.model.task.heaviest_weight
        self._level = float(state["level"][0]) if state else 1.0  # the stream's mean weight over the table's

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        return cls(context, state) if context.model.task.heaviest_weight else None

    def state(self) -> State:
        return {"level": np.array([self._level])}

    @classmethod
    def state_with_columns(cls, state: State, columns: ColumnMap) -> State:
        return state

    def bounded(self, weights: Array) -> Array:
        """In the table's unit."""
        unit = self._level / min(max(self._level, 1 / _TOLERATED), _TOLERATED)
        return np.minimum(weights / unit, self._heaviest)

    def review(self, batch: LoggedPredictions) -> Review:
        weights = batch.weights
        batch.weights = self.bounded(weights)  # in place, to keep the batch's forward pass
        if mean := float(np.minimum(weights, self._heaviest * self._level).mean()):
            self._level += min(1.0, len(weights) / _LEVEL_EVENTS) * (mean / self._usual - self._level)
        return Review(batch)
