"""The linear part: a slow and a fast weight for every slot, stepped event by event.

It is a Kalman filter with a diagonal covariance. Every weight drifts back to zero, and its variance back to
the prior, with its own time constant; a step moves each weight in proportion to its variance.
"""

import numpy as np
from numba import njit

from .arrays import Array, State
from .schema import Rows
from .task import Task, link_in_place

PARTS = ("slow linear", "fast linear", "level")
# Prior variance, shared among the weights that an event uses, and time constant in events.
_SLOW, _FAST, _LEVEL, _PAIRS = (2.0, 1e6), (0.3, 1e3), (0.2, 500.0), (0.5, 1e5)
_PAIR_ROWS = 2**16
PAIRED_FIELDS = 8


class Linear:
    """A row of weights is the time of its last step, then [output, speed, (mean, share of variance lost)]."""

    def __init__(self, task: Task, state: State) -> None:
        self._task = task
        self._shared = state["shared"]  # row 0 is the bias; the others are hashed pairs of fields
        self._paired = state["paired"]

    @classmethod
    def start(cls, task: Task, paired: Array) -> "Linear":
        rows = 1 + (_PAIR_ROWS // task.outputs if len(paired) > 1 else 0)
        return cls(task, {"shared": np.zeros((rows, cls.width(task))), "paired": paired})

    @staticmethod
    def width(task: Task) -> int:
        return 1 + 4 * task.outputs

    def state(self) -> State:
        return {"shared": self._shared, "paired": self._paired}

    def _shared_slots(self, rows: Rows, slots: Array) -> Array:
        keys = np.hstack([slots[:, : rows.numbers.shape[1]].astype(np.uint64), rows.categories])
        return _pair_slots(np.ascontiguousarray(keys[:, self._paired]), len(self._shared) - 1)

    def _priors(self, fields: int) -> Array:
        pairs = max(1, len(self._paired) * (len(self._paired) - 1) // 2)
        kinds = [
            [(_SLOW[0] / fields, _SLOW[1]), (_FAST[0] / fields, _FAST[1])],
            [_SLOW, _LEVEL],
            [(_PAIRS[0] / pairs, _PAIRS[1]), (0, 1e3)],
        ]
        return np.array(kinds)

    def scores(self, table: Array, rows: Rows, slots: Array, clock: int) -> Array:
        """[n, parts, outputs]"""
        return _scores(table, slots, self._shared, self._shared_slots(rows, slots), self._priors(slots.shape[1]), clock)

    def learn(self, table: Array, rows: Rows, slots: Array, targets: Array, weights: Array, clock: int) -> None:
        _learn(
            table,
            slots,
            self._shared,
            self._shared_slots(rows, slots),
            self._priors(slots.shape[1]),
            clock,
            targets,
            weights,
            self._task.classifies,
        )


@njit(cache=True, nogil=True)
def _pair_slots(keys: Array, rows: int) -> Array:
    count, fields = keys.shape
    slots = np.zeros((count, 1 + fields * (fields - 1) // 2), np.int64)
    for event in range(count):
        place = 1
        for first in range(fields):
            for second in range(first):
                mixed = (keys[event, first] * np.uint64(0x9E3779B97F4A7C15) + keys[event, second]) * np.uint64(
                    0xBF58476D1CE4E5B9
                )
                slots[event, place] = 1 + np.int64(((mixed >> np.uint64(32)) * np.uint64(rows)) >> np.uint64(32))
                place += 1
    return slots


@njit(cache=True, inline="always")
def _left(elapsed: float, constant: float) -> float:
    """Close to exp(-elapsed / constant), and much cheaper."""
    x = elapsed / constant
    return 1 / (1 + x * (1 + x * (0.5 + x / 6)))


@njit(cache=True, nogil=True, error_model="numpy")
def _scores(table: Array, slots: Array, shared: Array, shared_slots: Array, priors: Array, clock: int) -> Array:
    outputs, fields = table.shape[1] // 4, slots.shape[1]
    scores = np.zeros((len(slots), 3, outputs))
    for event in range(len(slots)):
        for field in range(fields + shared_slots.shape[1]):
            row = table[slots[event, field]] if field < fields else shared[shared_slots[event, field - fields]]
            kind = 0 if field < fields else 1 if field == fields else 2
            for speed in range(2):
                left = _left(clock - row[0], priors[kind, speed, 1])
                for output in range(outputs):
                    scores[event, speed + (speed and kind == 1), output] += left * row[1 + 4 * output + 2 * speed]
    return scores


@njit(cache=True, nogil=True, error_model="numpy")
def _learn(
    table: Array,
    slots: Array,
    shared: Array,
    shared_slots: Array,
    priors: Array,
    clock: int,
    targets: Array,
    weights: Array,
    classifies: bool,
) -> None:
    outputs, fields = table.shape[1] // 4, slots.shape[1]
    expected, variance = np.empty(outputs), np.empty(outputs)
    for event in range(len(slots)):
        expected[:] = 0
        variance[:] = 0
        for field in range(fields + shared_slots.shape[1]):
            row = table[slots[event, field]] if field < fields else shared[shared_slots[event, field - fields]]
            kind = 0 if field < fields else 1 if field == fields else 2
            for speed in range(2):
                left = _left(clock + event - row[0], priors[kind, speed, 1])
                for output in range(outputs):
                    place = 1 + 4 * output + 2 * speed
                    row[place] *= left
                    row[place + 1] *= left * left
                    expected[output] += row[place]
                    variance[output] += priors[kind, speed, 0] * (1 - row[place + 1])
            row[0] = clock + event
        link_in_place(expected, classifies)
        for output in range(outputs):
            curvature = weights[event] * (expected[output] * (1 - expected[output]) if classifies else 1.0)
            damping = 1 / (1 + curvature * variance[output])
            step = weights[event] * (targets[event, output] - expected[output]) * damping
            for field in range(fields + shared_slots.shape[1]):
                row = table[slots[event, field]] if field < fields else shared[shared_slots[event, field - fields]]
                kind = 0 if field < fields else 1 if field == fields else 2
                for speed in range(2):
                    place = 1 + 4 * output + 2 * speed
                    own = priors[kind, speed, 0] * (1 - row[place + 1])
                    row[place] += own * step
                    row[place + 1] += (1 - row[place + 1]) * own * curvature * damping
