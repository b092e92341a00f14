"""How far a model that has stopped learning leans on its long history, rather than on its latest state."""

from dataclasses import dataclass

import numpy as np

from .arrays import Array
from .task import Task

_MOST = 0.5
_PULL = 150.0  # towards `_MOST`
_LEFT_AFTER_256 = 0.95


@dataclass
class LongRunBlend:
    """Most spells pass, so the long history gets half of the say, unless the events show that it no longer holds."""

    sums: Array  # the curvature of the loss in the share, and that times the best share

    @classmethod
    def start(cls) -> "LongRunBlend":
        return cls(np.zeros(2))

    @property
    def share(self) -> float:
        """0 until the long history has been tried."""
        curvature, weighted = self.sums.tolist()
        return min(max((weighted + _PULL * _MOST) / (curvature + _PULL), 0), _MOST) if curvature else 0.0

    def scores(self, latest: Array, long_run: Array) -> Array:
        return latest + self.share * (long_run - latest)

    def learn(self, task: Task, latest: Array, long_run: Array, targets: Array, weights: Array) -> None:
        """A Newton step, from the scores [n, outputs] that a stale state gave to events with these targets."""
        expected, gaps = task.link(self.scores(latest, long_run)), long_run - latest
        curvature = weights @ (gaps**2 * (expected * (1 - expected) if task.classifies else 1)).sum(axis=1)
        slope = weights @ (gaps * (expected - targets)).sum(axis=1)
        self.sums = _LEFT_AFTER_256 ** (len(targets) / 256) * self.sums + [curvature, curvature * self.share - slope]
