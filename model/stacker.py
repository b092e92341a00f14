"""Weighs the parts' scores. The weights follow a discounted, regularised Newton step after each mini-batch."""

import numpy as np

from .arrays import Array, State
from .column_map import taken
from .compiled import REORDERED, compiled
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
        return _weighed(parts, self.weights, self._task.loss)

    def finish(self, parts: Array, stand_ins: Array) -> Array:
        """As `scores`, after bounding `parts`, and filling in the constant and any `stand_ins`."""
        return _finish(parts, self.weights, stand_ins, self._task.loss)

    def stand_ins(self, absent: Array) -> Array:
        """[weights, weights]: gives the scores that `absent` marks by the others, as well as of late they could."""
        given, curvature, others = np.diag(~absent).astype(float), self._curvature, ~absent
        others[self.monotone] = False  # a stand-in might turn them round
        given[np.ix_(absent, others)] = solved(curvature[np.ix_(others, others)], curvature[np.ix_(others, absent)]).T
        return given.astype(np.float32)

    def learn(self, parts: Array, targets: Array, weights: Array) -> None:
        """`parts` are the scores from before these events were learned."""
        before, first_monotone = (self.weights, self._slope, self._curvature), len(self.weights) + self.monotone.start
        after = _step(parts, targets, weights, self._task.loss, self._first, *before, first_monotone)
        self.weights, self._slope, self._curvature = after


@compiled()
def _finish(parts: Array, weights: Array, stand_ins: Array, loss: Loss) -> Array:
    size, limit = len(weights), loss.largest_score
    for event in range(len(parts)):
        for output in range(loss.outputs(parts.shape[2])):
            for part in range(size):
                value = parts[event, part, output]
                parts[event, part, output] = min(max(value, -limit), limit) if value == value else 0
            parts[event, size - 1, output] = 1
            for part in range(len(stand_ins)):
                if not stand_ins[part, part]:
                    total = 0.0
                    for other in range(size):
                        total += stand_ins[part, other] * parts[event, other, output]
                    parts[event, part, output] = total
    return _weighed(parts, weights, loss)


@compiled()
def _weighed(parts: Array, weights: Array, loss: Loss) -> Array:
    scores = np.empty((parts.shape[0], parts.shape[2]))
    for event in range(parts.shape[0]):
        for output in range(loss.outputs(parts.shape[2])):
            total = 0.0
            for part in range(len(weights)):
                total += weights[part] * parts[event, part, output]
            scores[event, output] = total
    return scores


@compiled(nogil=True, error_model="numpy", fastmath=REORDERED)
def _derivatives(parts: Array, scores: Array, targets: Array, weights: Array, loss: Loss) -> tuple[Array, Array]:
    count, size, outputs = len(parts), parts.shape[1], loss.outputs(parts.shape[2])
    values, errors, hessians = np.empty((size, count * outputs)), np.empty(count * outputs), np.empty(count * outputs)
    for event in range(count):
        expected, first = scores[event], event * outputs
        loss.link(expected)
        for output in range(outputs):
            errors[first + output] = weights[event] * loss.gradient(expected[output], targets[event, output])
            hessians[first + output] = weights[event] * centred_curvature(
                loss, expected, output, targets[event, output]
            )
        for part in range(size):
            centre = 0.0  # softmax sees only the differences between the classes' scores
            if outputs > 1:
                for output in range(outputs):
                    centre += parts[event, part, output] * expected[output]
            for output in range(outputs):
                values[part, first + output] = parts[event, part, output] - centre
    slope, curvature = np.empty(size), np.empty((size, size))
    for part in range(size):
        for other in range(part + 1):
            first = second = 0.0
            for row in range(len(errors)):
                first += errors[row] * values[part, row]
                second += hessians[row] * values[part, row] * values[other, row]
            slope[part], curvature[part, other], curvature[other, part] = first, second, second
    return slope, curvature


@compiled(error_model="numpy")
def _step(
    parts: Array,
    targets: Array,
    event_weights: Array,
    loss: Loss,
    first: Array,
    weights: Array,
    old_slope: Array,
    old_curvature: Array,
    first_monotone: int,
) -> tuple[Array, Array, Array]:
    """Returns the new weights, slope and curvature."""
    slope, curvature = _derivatives(parts, _weighed(parts, weights, loss), targets, event_weights, loss)
    size, left, ridge = len(weights), 0.5 ** (len(targets) / _HALF_LIFE), _RIDGE
    system, step, longest = np.empty((size, size)), np.empty(size), _LONGEST_STEP
    for part in range(size):
        slope[part] += left * old_slope[part]
        for other in range(size):
            system[part, other] = curvature[part, other] = curvature[part, other] + left * old_curvature[part, other]
        ridge += 1e-9 * curvature[part, part]  # keeps the system solvable when huge scores swamp the rest
    for part in range(size):
        system[part, part] += ridge
        step[part] = -slope[part] - ridge * (weights[part] - first[part])
    _solve(system, step)
    for part in range(size):
        longest = max(longest, abs(step[part]))
    for part in range(size):
        step[part] *= _LONGEST_STEP / longest
        if first_monotone <= part < size - 1:
            step[part] = max(step[part], -weights[part])
        for other in range(size):
            slope[other] += curvature[other, part] * step[part]
    return weights + step, slope, curvature


@compiled(allocates=False, error_model="numpy")
def _solve(system: Array, values: Array) -> None:
    """In place, for a positive definite `system`. numba's own solver would load SciPy."""
    for pivot in range(len(values)):
        for row in range(len(values)):
            if row != pivot:
                factor = system[row, pivot] / system[pivot, pivot]
                values[row] -= factor * values[pivot]
                for column in range(pivot, len(values)):
                    system[row, column] -= factor * system[pivot, column]
    for row in range(len(values)):
        values[row] /= system[row, row]
