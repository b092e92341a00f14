"""The teacher as a live part: its trees stay as they were fitted, and their leaves move event by event."""

from dataclasses import dataclass

import numpy as np
from numba import njit

from ..arrays import Aligned, Array, State, nest, section
from ..task import Task, link_in_place
from .forest import Forest

# Late trees overfit noisy streams and are needed on clean ones, so the mix weighs them apart.
PARTS = ("early trees", "late trees", "leaf updates")
_EARLY_ROUNDS = 15
_RATE = 0.01


@dataclass(frozen=True, eq=False)
class Examples(Aligned):
    """Labelled events as the trees see them: every feature comes from earlier events only."""

    dense: Array  # float32 [n, features]: the numbers, then the label statistics
    targets: Array
    weights: Array


class Teacher:
    def __init__(self, forest: Forest, task: Task, timeless: bool = False, updates: Array | None = None) -> None:
        self.forest = forest
        self.timeless = timeless  # the trees were also fitted on events whose recency features were missing
        self._task = task
        # [nodes, 3]: the fitted value, what has been added to it, and AdaGrad's sum of squares
        self._leaves = np.column_stack(
            [forest.values, np.zeros((len(forest.values), 2)) if updates is None else updates]
        )

    def state(self) -> State:
        return nest(forest=self.forest.state()) | {
            "timeless": np.array([self.timeless]),
            "updates": self._leaves[:, 1:],
        }

    @classmethod
    def restore(cls, state: State, task: Task) -> "Teacher":
        return cls(Forest(**section(state, "forest")), task, bool(state["timeless"][0]), state["updates"])

    def scores(self, leaves: Array) -> Array:
        """[n, parts, outputs] for `forest.leaves(dense)`."""
        return _scores(leaves, self._leaves, self._task.outputs, _EARLY_ROUNDS)

    def learn(self, leaves: Array, targets: Array, weights: Array) -> None:
        _learn(leaves, self._leaves, targets, weights, self._task.classifies, _RATE)


@njit(cache=True, nogil=True)
def _scores(leaves: Array, table: Array, outputs: int, early_rounds: int) -> Array:
    scores = np.zeros((leaves.shape[1], 3, outputs))
    for tree in range(len(leaves)):
        part, output = int(tree // outputs >= early_rounds), tree % outputs
        for event in range(leaves.shape[1]):
            scores[event, part, output] += table[leaves[tree, event], 0]
            scores[event, 2, output] += table[leaves[tree, event], 1]
    return scores


@njit(cache=True, nogil=True, error_model="numpy")
def _learn(leaves: Array, table: Array, targets: Array, weights: Array, classifies: bool, rate: float) -> None:
    outputs = targets.shape[1]
    expected = np.empty(outputs)
    for event in range(len(targets)):
        for output in range(outputs):
            total = 0.0
            for tree in range(output, len(leaves), outputs):
                total += table[leaves[tree, event], 0] + table[leaves[tree, event], 1]
            expected[output] = total
        link_in_place(expected, classifies)
        for output in range(outputs):
            error = weights[event] * (targets[event, output] - expected[output])
            for tree in range(output, len(leaves), outputs):
                leaf = leaves[tree, event]
                table[leaf, 2] += error * error
                table[leaf, 1] += np.float32(rate * error) / np.sqrt(np.float32(table[leaf, 2] + 1))
