"""Weighs the parts' scores. The weights follow a discounted, regularised Newton step after each mini-batch."""

import numpy as np

from .arrays import Array, State
from .column_map import taken
from .compiled import compiled
from .losses import Loss, centred_curvature
from .parts.monotone import SCORE_NAMES
from .task import Task

_HALF_LIFE = 32_768.0
_RIDGE = 40.0  # towards the first weights, in events
_LONGEST_STEP = 0.25
_JITTER = 1e-6


def solved(curvature: Array, ridge: Array) -> Array:
    """Scores may be copies of each other, or all zero."""
    return np.linalg.solve(curvature + np.diag(_JITTER * (1 + curvature.diagonal())), ridge)


class Stacker:
    """The loss so far is kept as a quadratic in the weights: its curvature, and its slope at `weights`."""

    def __init__(self, task: Task, state: State) -> None:
        self._task = task
        self._first, self.weights = state["first"], state["weights"]
        self._curvature, self._slope = state["curvature"], state["slope"]
        self.monotone = slice(-1 - len(SCORE_NAMES) * bool(task.directions), -1)  # those scores, before the constant

    @classmethod
    def start(cls, task: Task, weights: Array) -> "Stacker":
        curvature, slope = np.zeros((len(weights), len(weights))), np.zeros(len(weights))
        return cls(task, {"first": weights, "weights": weights, "curvature": curvature, "slope": slope})

    def state(self) -> State:
        return {"first": self._first, "weights": self.weights, "curvature": self._curvature, "slope": self._slope}

    def with_scores(self, task: Task, sources: Array) -> "Stacker":
        """An added score starts without any weight."""
        state = {name: taken(array, sources) for name, array in self.state().items()}
        return Stacker(task, state | {"curvature": taken(state["curvature"], sources, 1)})

    def imitate(self, parts: Array, wanted: Array, weights: Array) -> None:
        """Move the weights so that the scores for `parts` come near to `wanted`."""
        errors = wanted - self.scores(parts)
        if errors.shape[1] > 1:  # softmax sees only the differences between the classes' scores
            parts = parts - parts.mean(axis=2, keepdims=True)
        curvature = np.einsum("n,nio,njo->ij", weights, parts, parts) + _RIDGE * np.eye(len(self.weights))
        self.weights = self.weights + np.linalg.solve(curvature, np.einsum("n,nio,no->i", weights, parts, errors))
        self.weights[self.monotone] = self.weights[self.monotone].clip(0)

    def scores(self, parts: Array) -> Array:
        """[n, weights, outputs] -> [n, outputs]"""
        return _weighed(parts, self.weights)

    def finish(self, parts: Array, stand_ins: Array, limit: float) -> Array:
        """As `scores`, after bounding `parts`, and filling in the constant and any `stand_ins`."""
        _finish(parts, stand_ins, limit)
        return _weighed(parts, self.weights)

    def stand_ins(self, absent: Array) -> Array:
        """[weights, weights]: gives the scores that `absent` marks by the others, as well as of late they could."""
        given, curvature, others = np.diag(~absent).astype(float), self._curvature, ~absent
        others[self.monotone] = False  # a stand-in might turn them round
        given[np.ix_(absent, others)] = solved(curvature[np.ix_(others, others)], curvature[np.ix_(others, absent)]).T
        return given.astype(np.float32)

    def learn(self, parts: Array, targets: Array, weights: Array) -> None:
        """`parts` are the scores from before these events were learned."""
        left = 0.5 ** (len(targets) / _HALF_LIFE)
        slope, curvature = _derivatives(parts, self.scores(parts), targets, weights, self._task.loss)
        slope += left * self._slope
        self._curvature = left * self._curvature + curvature
        # The second term keeps the system solvable when huge scores swamp the first.
        ridge = _RIDGE + 1e-9 * self._curvature.trace()
        step = -np.linalg.solve(
            self._curvature + ridge * np.eye(len(slope)), slope + ridge * (self.weights - self._first)
        )
        step /= max(1.0, np.abs(step).max() / _LONGEST_STEP)
        if self._task.directions:
            step[self.monotone] = np.maximum(step[self.monotone], -self.weights[self.monotone])
        self.weights = self.weights + step
        self._slope = slope + self._curvature @ step


@compiled()
def _finish(parts: Array, stand_ins: Array, limit: float) -> None:
    count, size, outputs = parts.shape
    for event in range(count):
        for output in range(outputs):
            for part in range(size):
                value = parts[event, part, output]
                parts[event, part, output] = (
                    1 if part == size - 1 else min(max(value, -limit), limit) if value == value else 0
                )
            for part in range(len(stand_ins)):
                if not stand_ins[part, part]:
                    total = 0.0
                    for other in range(size):
                        total += stand_ins[part, other] * parts[event, other, output]
                    parts[event, part, output] = total


@compiled()
def _weighed(parts: Array, weights: Array) -> Array:
    scores = np.empty((parts.shape[0], parts.shape[2]))
    for event in range(parts.shape[0]):
        for output in range(parts.shape[2]):
            total = 0.0
            for part in range(len(weights)):
                total += weights[part] * parts[event, part, output]
            scores[event, output] = total
    return scores


@compiled(nogil=True, error_model="numpy")
def _derivatives(parts: Array, scores: Array, targets: Array, weights: Array, loss: Loss) -> tuple[Array, Array]:
    count, size, outputs = parts.shape
    slope, curvature, centres = np.zeros(size), np.zeros((size, size)), np.zeros(size)
    for event in range(count):
        expected = scores[event]
        loss.link(expected)
        if outputs > 1:  # softmax sees only the differences between the classes' scores
            for part in range(size):
                centres[part] = 0
                for output in range(outputs):
                    centres[part] += parts[event, part, output] * expected[output]
        for output in range(outputs):
            error = loss.gradient(expected[output], targets[event, output])
            hessian = weights[event] * centred_curvature(loss, expected, output, targets[event, output])
            for part in range(size):
                value = parts[event, part, output] - centres[part]
                slope[part] += weights[event] * error * value
                for other in range(size):
                    curvature[part, other] += hessian * value * (parts[event, other, output] - centres[other])
    return slope, curvature
