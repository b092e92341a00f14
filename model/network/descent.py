"""Gradient descent: the rate schedules, and the online update rules for dense weights and embedding rows.

A slot is a row of the embedding table, which belongs to one category or one bucket of a number.
"""

from dataclasses import dataclass

import numpy as np

from ..arrays import Array
from ..compiled import compiled
from ..key_index import ABSENT, find, link
from ..settings import ModelSettings, OptimizerName, ScheduleName

# Adam's defaults (Kingma and Ba, 2015), which are torch's too.
BETA1 = 0.9  # what a step keeps of the gradient's mean
BETA2 = 0.999  # what it keeps of the mean square
EPSILON = 1e-8
_NEGLIGIBLE = 1e-30  # below it lie the subnormal floats, which are many times slower


@dataclass(frozen=True)
class Descent:
    """An optimiser and its rate: `base_rate`, or by the inverse-time schedule `base_rate / (step * decay + offset)`."""

    optimizer: OptimizerName
    base_rate: float
    schedule: ScheduleName = "constant"
    decay: float = 0.0
    offset: float = 1.0
    weight_decay: float = 0.0

    @classmethod
    def offline(cls, settings: ModelSettings) -> "Descent":
        """The optimiser and the rate for the bootstrap's joint training."""
        return cls(
            optimizer=settings.optimizer,
            base_rate=settings.learning_rate,
            schedule=settings.schedule,
            decay=settings.schedule_a2,
            offset=settings.schedule_a3,
            weight_decay=settings.weight_decay,
        )

    @classmethod
    def online(cls, settings: ModelSettings) -> "Descent":
        """The optimiser and the rate for the updates on the stream."""
        return cls(
            optimizer=settings.online_optimizer,
            base_rate=settings.online_learning_rate,
            schedule=settings.online_schedule,
            decay=settings.online_schedule_a2,
            offset=settings.online_schedule_a3,
            weight_decay=settings.weight_decay,
        )

    def rate(self, step: int) -> float:
        """The rate of update number `step`, counted from 0."""
        return self.base_rate if self.schedule == "constant" else self.base_rate / (step * self.decay + self.offset)


@compiled(nogil=True, error_model="numpy")
def adamw(weights: Array, gradient: Array, mean: Array, square: Array, step: float, rate: float, decay: float) -> None:
    """One AdamW update of `weights` and of the gradient's running `mean` and mean `square`, in place.

    All four arrays are float32 [weights], and so is the arithmetic. `step` counts from 1.
    """
    f32 = np.float32
    step_size = f32(rate / (1 - BETA1**step))
    square_correction = f32(1 / (1 - BETA2**step))
    kept = f32(1 - rate * decay)
    for i in range(len(weights)):
        new_mean = f32(BETA1) * mean[i] + f32(1 - BETA1) * gradient[i]
        new_square = f32(BETA2) * square[i] + f32(1 - BETA2) * gradient[i] * gradient[i]
        mean[i] = new_mean if abs(new_mean) > f32(_NEGLIGIBLE) else f32(0)
        square[i] = new_square if new_square > f32(_NEGLIGIBLE) else f32(0)
        weights[i] = kept * weights[i] - step_size * new_mean / (np.sqrt(new_square * square_correction) + f32(EPSILON))


@compiled(nogil=True, error_model="numpy")
def step_rows(table: Array, slots: Array, gradients: Array, adaptive: bool, rate: float, decay: float) -> None:
    """Update only the embedding rows in `slots` [uses], by the sums of their `gradients` [uses, width].

    A row of `table` is its weights, Adam's two moments and its own count of steps. The update is AdamW's if
    `adaptive`, and else plain gradient descent. `gradients` is overwritten.
    """
    width = gradients.shape[1]
    for use in _sum_by_slot(slots, gradients):
        row = table[slots[use]]
        if adaptive:
            row[-1] += 1
            mean = row[width : 2 * width]
            square = row[2 * width : -1]
            adamw(row[:width], gradients[use], mean, square, float(row[-1]), rate, decay)
        else:
            for i in range(width):
                row[i] -= rate * gradients[use, i]


@compiled(nogil=True)
def _sum_by_slot(slots: Array, gradients: Array) -> Array:
    """Add the gradient of each later use of a slot to that of its first use, in place. Returns the first uses."""
    keys = slots.astype(np.uint64)
    heads = np.full(1 << int(np.log2(len(slots)) + 2), ABSENT, np.int32)  # 2 to 4 buckets for each use
    links = np.empty(len(slots), np.int32)
    first_uses = np.empty(len(slots), np.int32)
    distinct = 0
    for use in range(len(slots)):
        first_use = find(keys, heads, links, keys[use])
        if first_use == ABSENT:
            link(keys, heads, links, use)
            first_uses[distinct] = use
            distinct += 1
        else:
            for i in range(gradients.shape[1]):
                gradients[first_use, i] += gradients[use, i]
    return first_uses[:distinct]
