"""The stacker: the model's score is a weighted sum of the parts' scores, and the weights are learned online.

After each mini-batch the weights take a Newton step on the discounted past loss, with a ridge towards their first
values. That loss is kept as a quadratic in the weights: its curvature, and its slope at the present weights.

Throughout, `parts` is float32 [n, scores, outputs]. Its last score is the constant 1. The scores of monotone columns,
if there are any, come just before it, and their weights are never negative. A part that is disabled to save CPU has
its scores imputed from the others'.
"""

import numpy as np

from .arrays import Array, State
from .axes import Axes, Names
from .compiled import REORDERED, compiled
from .losses import Loss, centred_curvature
from .parts.monotone import SCORE_NAMES
from .task import Task

_HALF_LIFE_EVENTS = 32_768.0  # of the past loss. Shorter follows a change of the best part sooner, with more noise
_RIDGE_EVENTS = 40.0  # the first weights count as about this many events, so that a few labels cannot throw them
_RELATIVE_RIDGE = 1e-9  # a share of the curvature's trace. It keeps the system solvable when huge scores swamp the rest
_LONGEST_STEP = 0.25  # of a weight in one mini-batch, since the quadratic holds only near the present weights
_JITTER = 1e-6  # a share of the diagonal, so that a singular matrix can be solved


def solved(curvature: Array, right_side: Array) -> Array:
    """Solve `curvature @ x = right_side`, even where scores are copies of each other or all zero."""
    jitter = np.diag(_JITTER * (1 + curvature.diagonal()))
    return np.linalg.solve(curvature + jitter, right_side)


class Stacker:
    def __init__(self, task: Task, state: State) -> None:
        self._task = task
        self._first_weights = state["first"]
        self.weights = state["weights"]
        self._curvature = state["curvature"]
        self._slope = state["slope"]
        monotone_scores = len(SCORE_NAMES) if task.directions else 0
        self.monotone = slice(-1 - monotone_scores, -1)  # their places among the scores

    @classmethod
    def start(cls, task: Task, weights: Array) -> "Stacker":
        """A stacker that has seen no label. `weights` are also what the ridge pulls towards."""
        size = len(weights)
        state = {"first": weights, "weights": weights, "curvature": np.zeros((size, size)), "slope": np.zeros(size)}
        return cls(task, state)

    def state(self) -> State:
        return {
            "first": self._first_weights,
            "weights": self.weights,
            "curvature": self._curvature,
            "slope": self._slope,
        }

    @staticmethod
    def axes(scores: Names) -> dict[str, Axes]:
        """The layout of `state` for these scores. An added one has no weight."""
        return {
            "first": Axes(scores),
            "weights": Axes(scores),
            "curvature": Axes(scores, scores),
            "slope": Axes(scores),
        }

    def imitate(self, parts: Array, wanted: Array, event_weights: Array) -> None:
        """Move the weights by ridge regression, so that the scores for `parts` come near to `wanted` [n, outputs]."""
        errors = wanted - self.scores(parts)
        if errors.shape[1] > 1:  # softmax sees only the differences between the classes' scores
            parts = parts - parts.mean(axis=2, keepdims=True)
        curvature = np.einsum("n,nio,njo->ij", event_weights, parts, parts)
        ridge = _RIDGE_EVENTS * np.eye(len(self.weights))
        pull = np.einsum("n,nio,no->i", event_weights, parts, errors)
        self.weights = self.weights + np.linalg.solve(curvature + ridge, pull)
        self.weights[self.monotone] = self.weights[self.monotone].clip(min=0)

    def scores(self, parts: Array) -> Array:
        """The weighted sums, [n, outputs]."""
        return _weighted_sums(parts, self.weights, self._task.loss)

    def finish(self, parts: Array, stand_ins: Array) -> Array:
        """Complete the raw `parts` in place, and return their weighted sums [n, outputs].

        Scores are bounded, the constant is set, and absent scores are imputed. `stand_ins` is from the method of that
        name, or is empty if no score is absent.
        """
        return _finish(parts, self.weights, stand_ins, self._task.loss)

    def stand_ins(self, absent: Array) -> Array:
        """The matrix [scores, scores] that imputes the scores which the mask `absent` marks.

        An absent score's row is its regression on the others, over recent events. The other rows are the identity's.
        """
        predictors = ~absent
        predictors[self.monotone] = False  # a negative coefficient would reverse a monotone effect
        among_predictors = self._curvature[np.ix_(predictors, predictors)]
        with_absent = self._curvature[np.ix_(predictors, absent)]
        matrix = np.diag(~absent).astype(float)
        matrix[np.ix_(absent, predictors)] = solved(among_predictors, with_absent).T
        return matrix.astype(np.float32)

    def learn(self, parts: Array, targets: Array, event_weights: Array) -> None:
        """Take one Newton step. `parts` must be the scores from before these events were learned."""
        loss = self._task.loss
        slope, curvature = _quadratic(parts, targets, event_weights, loss, self.weights, self._slope, self._curvature)
        first_monotone = len(self.weights) + self.monotone.start
        self.weights = _newton_step(self.weights, self._first_weights, slope, curvature, first_monotone)
        self._slope = slope
        self._curvature = curvature


@compiled()
def _finish(parts: Array, weights: Array, stand_ins: Array, loss: Loss) -> Array:
    """Bound `parts` in place, set their constant and impute the absent scores. Return their weighted sums."""
    size = len(weights)
    limit = loss.largest_score
    for event in range(len(parts)):
        for output in range(loss.outputs(parts.shape[2])):
            for part in range(size):
                score = parts[event, part, output]
                parts[event, part, output] = 0 if np.isnan(score) else min(max(score, -limit), limit)
            parts[event, size - 1, output] = 1
            for part in range(len(stand_ins)):
                is_absent = stand_ins[part, part] == 0
                if is_absent:
                    imputed = 0.0
                    for other in range(size):
                        imputed += stand_ins[part, other] * parts[event, other, output]
                    parts[event, part, output] = imputed
    return _weighted_sums(parts, weights, loss)


@compiled()
def _weighted_sums(parts: Array, weights: Array, loss: Loss) -> Array:
    """Sum each event's scores by the stacker's weights: [n, scores, outputs] -> [n, outputs]."""
    sums = np.empty((parts.shape[0], parts.shape[2]))
    for event in range(parts.shape[0]):
        for output in range(loss.outputs(parts.shape[2])):
            total = 0.0
            for part in range(len(weights)):
                total += weights[part] * parts[event, part, output]
            sums[event, output] = total
    return sums


@compiled(nogil=True, error_model="numpy", fastmath=REORDERED)
def _derivatives(parts: Array, sums: Array, targets: Array, event_weights: Array, loss: Loss) -> tuple[Array, Array]:
    """The slope [scores] and the curvature [scores, scores] of one mini-batch's loss in the stacker's weights.

    `sums` [n, outputs] are the stacker's scores for `parts`. They are overwritten.
    """
    size = parts.shape[1]
    outputs = loss.outputs(parts.shape[2])
    terms = len(parts) * outputs  # of the loss: one for each event and output
    inputs = np.empty((size, terms))
    gradients = np.empty(terms)
    hessians = np.empty(terms)
    for event in range(len(parts)):
        first_term = event * outputs
        expected = sums[event]
        loss.link(expected)
        for output in range(outputs):
            target = targets[event, output]
            gradients[first_term + output] = event_weights[event] * loss.gradient(expected[output], target)
            hessians[first_term + output] = event_weights[event] * centred_curvature(loss, expected, output, target)
        for part in range(size):
            centre = 0.0
            if outputs > 1:  # softmax sees only the differences between the classes' scores
                for output in range(outputs):
                    centre += parts[event, part, output] * expected[output]
            for output in range(outputs):
                inputs[part, first_term + output] = parts[event, part, output] - centre

    slope = np.empty(size)
    curvature = np.empty((size, size))
    for part in range(size):
        for other in range(part + 1):
            part_slope = 0.0
            pair_curvature = 0.0
            for term in range(terms):
                part_slope += gradients[term] * inputs[part, term]
                pair_curvature += hessians[term] * inputs[part, term] * inputs[other, term]
            slope[part] = part_slope
            curvature[part, other] = pair_curvature
            curvature[other, part] = pair_curvature
    return slope, curvature


@compiled(error_model="numpy")
def _quadratic(
    parts: Array,
    targets: Array,
    event_weights: Array,
    loss: Loss,
    weights: Array,
    past_slope: Array,
    past_curvature: Array,
) -> tuple[Array, Array]:
    """The slope and the curvature, at `weights`, of one mini-batch's loss plus the discounted past loss."""
    sums = _weighted_sums(parts, weights, loss)
    slope, curvature = _derivatives(parts, sums, targets, event_weights, loss)
    discount = 0.5 ** (len(targets) / _HALF_LIFE_EVENTS)
    for part in range(len(slope)):
        slope[part] += discount * past_slope[part]
        for other in range(len(slope)):
            curvature[part, other] += discount * past_curvature[part, other]
    return slope, curvature


@compiled(error_model="numpy")
def _newton_step(weights: Array, first_weights: Array, slope: Array, curvature: Array, first_monotone: int) -> Array:
    """Return the weights after a bounded Newton step, and move `slope`, in place, to what it is at those weights.

    The weights from `first_monotone` up to the constant's stop at zero.
    """
    size = len(weights)
    ridge = _RIDGE_EVENTS
    for part in range(size):
        ridge += _RELATIVE_RIDGE * curvature[part, part]
    system = curvature.copy()
    step = np.empty(size)
    for part in range(size):
        system[part, part] += ridge
        step[part] = -slope[part] - ridge * (weights[part] - first_weights[part])
    _solve_in_place(system, step)

    longest = _LONGEST_STEP
    for part in range(size):
        longest = max(longest, abs(step[part]))
    for part in range(size):
        step[part] *= _LONGEST_STEP / longest
        if first_monotone <= part < size - 1:
            step[part] = max(step[part], -weights[part])
        for other in range(size):
            slope[other] += curvature[other, part] * step[part]
    return weights + step


@compiled(allocates=False, error_model="numpy")
def _solve_in_place(system: Array, values: Array) -> None:
    """Replace `values` by the x of `system @ x = values`, by Gauss-Jordan elimination, which spoils `system`.

    `system` must be positive definite. numba's own solver would load SciPy.
    """
    for pivot in range(len(values)):
        for row in range(len(values)):
            if row != pivot:
                factor = system[row, pivot] / system[pivot, pivot]
                values[row] -= factor * values[pivot]
                for column in range(pivot, len(values)):
                    system[row, column] -= factor * system[pivot, column]
    for row in range(len(values)):
        values[row] /= system[row, row]
