"""Gradient descent: the rate schedules, and the online update rules for dense weights and embedding rows."""

from dataclasses import dataclass

import numpy as np

from ..arrays import Array
from ..compiled import compiled
from ..settings import ModelSettings, OptimizerName, ScheduleName

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
_NEGLIGIBLE = 1e-30  # below it lie the subnormal floats, which are many times slower


@dataclass(frozen=True)
class Descent:
    optimizer: OptimizerName
    a1: float
    schedule: ScheduleName = "constant"
    a2: float = 0.0
    a3: float = 1.0
    weight_decay: float = 0.0

    @classmethod
    def offline(cls, s: ModelSettings) -> "Descent":
        return cls(s.optimizer, s.learning_rate, s.schedule, s.schedule_a2, s.schedule_a3, s.weight_decay)

    @classmethod
    def online(cls, s: ModelSettings) -> "Descent":
        schedule = s.online_schedule, s.online_schedule_a2, s.online_schedule_a3
        return cls(s.online_optimizer, s.online_learning_rate, *schedule, s.weight_decay)

    def rate(self, step: int) -> float:
        """The rate of update number `step`, counted from 0."""
        return self.a1 if self.schedule == "constant" else self.a1 / (step * self.a2 + self.a3)


@compiled(nogil=True, error_model="numpy")
def adamw(weights: Array, gradient: Array, mean: Array, square: Array, step: float, rate: float, decay: float) -> None:
    """Update number `step`, counted from 1, in place."""
    f = np.float32
    size, unbias, kept = f(rate / (1 - BETA1**step)), f(1 / (1 - BETA2**step)), f(1 - rate * decay)
    for i in range(len(weights)):
        first = f(BETA1) * mean[i] + f(1 - BETA1) * gradient[i]
        second = f(BETA2) * square[i] + f(1 - BETA2) * gradient[i] * gradient[i]
        mean[i] = first if abs(first) > f(_NEGLIGIBLE) else f(0)
        square[i] = second if second > f(_NEGLIGIBLE) else f(0)
        weights[i] = kept * weights[i] - size * first / (np.sqrt(second * unbias) + f(EPSILON))


@compiled(nogil=True, error_model="numpy")
def step_rows(table: Array, slots: Array, gradients: Array, adaptive: bool, rate: float) -> None:
    """Update only the rows in `slots` [m], by the sums of their `gradients` [m, width].

    A row of `table` is its weights, Adam's two moments and its own count of steps.
    """
    width, mask = gradients.shape[1], (1 << int(np.log2(len(slots)) + 2)) - 1
    first_use = np.full(mask + 1, -1, np.int32)  # a hash table from a slot to where it first stands
    for use in range(len(slots)):
        place = (slots[use] * 40503) & mask
        while first_use[place] >= 0 and slots[first_use[place]] != slots[use]:
            place = (place + 1) & mask
        if first_use[place] < 0:
            first_use[place] = use
        else:
            for i in range(width):
                gradients[first_use[place], i] += gradients[use, i]
    for use in first_use[first_use >= 0]:
        row = table[slots[use]]
        if adaptive:
            row[-1] += 1
            adamw(row[:width], gradients[use], row[width : 2 * width], row[2 * width : -1], float(row[-1]), rate, 0.0)
        else:
            for i in range(width):
                row[i] -= rate * gradients[use, i]
