"""Bounds what a few heavy events can do, and follows a lasting change in the weights' unit."""

import numpy as np

from ..model.arrays import Array, State
from ..model.task import Task

_LEVEL_EVENTS = 2048
_TOLERATED = 2.0  # a level within this factor of the table's is chance


class WeightBound:
    def __init__(self, task: Task, state: State) -> None:
        self._usual, self._heaviest = task.usual_weight, task.heaviest_weight
        self._level = float(state["level"][0]) if state else 1.0  # the stream's mean weight over the table's

    def state(self) -> State:
        return {"level": np.array([self._level])} if self._heaviest else {}

    def bounded(self, weights: Array) -> Array:
        """In the table's unit."""
        if not self._heaviest:
            return weights
        unit = self._level / min(max(self._level, 1 / _TOLERATED), _TOLERATED)
        return np.minimum(weights / unit, self._heaviest)

    def follow(self, weights: Array) -> None:
        if self._heaviest and (mean := float(np.minimum(weights, self._heaviest * self._level).mean())):
            self._level += min(1.0, len(weights) / _LEVEL_EVENTS) * (mean / self._usual - self._level)
