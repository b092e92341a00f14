"""Gradient descent: the rate schedules and the update rules, for dense weights and for embedding rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from .arrays import Array, State, with_room
from .settings import ModelSettings, OptimizerName, ScheduleName

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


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


def _adam_direction(gradient: Tensor, mean: Tensor, square: Tensor, steps: Tensor | int) -> Tensor:
    """Advance the two moments in place, and return the bias-corrected step for a rate of 1."""
    mean.lerp_(gradient, 1 - BETA1)
    square.mul_(BETA2).addcmul_(gradient, gradient, value=1 - BETA2)
    return (mean / (1 - BETA1**steps)).div_((square / (1 - BETA2**steps)).sqrt_().add_(EPSILON))


class DenseOptimizer:
    """Moves the parameters into one flat tensor, so that an update is a handful of operations."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self.parameters = list(parameters)
        self._flat = nn.utils.parameters_to_vector(self.parameters).detach()
        nn.utils.vector_to_parameters(self._flat, self.parameters)
        self._moments = torch.zeros(2, len(self._flat))
        self.steps = 0

    def state(self) -> State:
        return {"moments": self._moments.numpy(), "steps": np.array([self.steps])}

    def restore(self, state: State) -> None:
        self._moments.copy_(torch.from_numpy(state["moments"]))
        self.steps = int(state["steps"][0])

    def step(self, gradients: Sequence[Tensor], descent: Descent) -> None:
        rate = descent.rate(self.steps)
        self.steps += 1
        direction = torch.cat([gradient.flatten() for gradient in gradients])
        if descent.optimizer == "adamw":
            self._flat.mul_(1 - rate * descent.weight_decay)
            direction = _adam_direction(direction, self._moments[0], self._moments[1], self.steps)
        self._flat.sub_(direction, alpha=rate)

    def minimise(self, loss: Tensor, descent: Descent) -> None:
        self.step(torch.autograd.grad(loss, self.parameters), descent)


class Embeddings:
    """A growing table. An update reads and writes only the rows that it uses, moments included."""

    def __init__(self, weights: Array, moments: Array) -> None:
        self._weights = weights  # float32 [slots, width]
        self._moments = moments  # float32 [slots, 2 * width + 1]: Adam's moments, and the row's own step count

    @classmethod
    def start(cls, weights: Array) -> "Embeddings":
        return cls(weights, np.zeros((len(weights), 2 * weights.shape[1] + 1), np.float32))

    def state(self, slots: int) -> State:
        return {"weights": self._weights[:slots], "moments": self._moments[:slots]}

    def look_up(self, slots: Array) -> Tensor:
        """[n, fields] -> [n, fields, width]"""
        return nn.functional.embedding(torch.from_numpy(slots), torch.from_numpy(self._weights))

    def branch(self, slots: Array, sources: Array, slot_count: int) -> None:
        """Start `slots` as copies of `sources`, so that an id's prediction does not jump when it gets a row."""
        self._weights = with_room(self._weights, slot_count)
        self._moments = with_room(self._moments, slot_count)
        self._weights[slots] = self._weights[sources]

    def forget_moments(self) -> None:
        self._moments[:] = 0

    def step(self, slots: Array, gradient: Tensor, optimizer: OptimizerName, rate: float) -> None:
        """`gradient` is with respect to `look_up(slots)`."""
        used, position = np.unique(slots.ravel(), return_inverse=True)
        width = self._weights.shape[1]
        sums = [np.bincount(position, column) for column in gradient.numpy().reshape(-1, width).T]
        direction = torch.from_numpy(np.column_stack(sums).astype(np.float32))
        if optimizer == "adamw":
            moments = torch.from_numpy(self._moments[used])
            mean, square, steps = moments.split([width, width, 1], dim=1)
            direction = _adam_direction(direction, mean, square, steps.add_(1))
            self._moments[used] = moments.numpy()
        self._weights[used] -= rate * direction.numpy()
