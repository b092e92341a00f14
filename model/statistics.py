"""Each category's label mean and frequency, from the events learned so far."""

import numpy as np

from .arrays import Array, State, with_room
from .vocabulary import UNKNOWN

# A category's mean starts at the overall mean, which counts as this many events.
PRIOR_EVENTS = 5.0


class LabelStatistics:
    """A row of sums is the count of events, then the sum of their targets."""

    def __init__(self, overall: Array, sums: Array) -> None:
        self._overall = overall  # [1 + outputs]
        self._sums = sums  # [ids, 1 + outputs]

    @classmethod
    def empty(cls, outputs: int) -> "LabelStatistics":
        return cls(np.zeros(1 + outputs), np.zeros((0, 1 + outputs)))

    def state(self, ids: int) -> State:
        return {"overall": self._overall, "sums": self._sums[:ids]}

    def read(self, ids: Array) -> Array:
        """For ids [n, columns], float32 [n, columns * (1 + outputs)]: each one's frequency, then its means."""
        sums = np.zeros((*ids.shape, len(self._overall)))
        sums[ids != UNKNOWN] = self._sums[ids[ids != UNKNOWN]]
        total = max(self._overall[0], 1.0)
        counts = sums[..., :1]
        means = (sums[..., 1:] + PRIOR_EVENTS * self._overall[1:] / total) / (counts + PRIOR_EVENTS)
        return np.concatenate([counts / total, means], axis=2).reshape(len(ids), -1).astype(np.float32)

    def add(self, ids: Array, targets: Array) -> None:
        terms = np.column_stack([np.ones(len(targets)), targets])
        self._overall = self._overall + terms.sum(axis=0)
        self._sums = with_room(self._sums, ids.max(initial=-1) + 1)
        np.add.at(self._sums, ids, terms[:, None])
