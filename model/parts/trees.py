"""The teacher as a live part: its trees stay as they were fitted, and their leaves move event by event."""

from dataclasses import dataclass

import numpy as np

from ..arrays import Aligned, Array, State, nest, section
from ..blueprint import Blueprint
from ..changes import Coarse
from ..column_map import ColumnMap
from ..compiled import REORDERED, compiled
from ..features.encoder import TrainingBatch
from ..features.layout import Layout
from ..losses import Loss
from ..task import Task
from .forest import Forest
from .part import Encoded, Part

_EARLY_ROUNDS = 15
_RATE = 0.01


@dataclass(frozen=True, eq=False)
class Examples(Aligned):
    """Labelled events as the trees see them: every feature comes from earlier events only."""

    dense: Array  # float32 [n, features]: as the layout places them
    targets: Array
    weights: Array


@dataclass(frozen=True, eq=False)
class ReplayExamples(Examples):
    """As the replay buffer keeps them, with what the fallback's trees need too."""

    categories: Array  # uint32 [n, categorical columns]: the low half of each hash

    @classmethod
    def of(cls, examples: Examples, categories: Array) -> "ReplayExamples":
        return cls(**examples.state(), categories=categories.astype(np.uint32))


class Teacher:
    def __init__(self, forest: Forest, task: Task, updates: Array | None = None) -> None:
        self.forest = forest
        self._task = task
        # [nodes, 3]: the fitted value, what has been added to it, and AdaGrad's sum of squares
        self._leaves = np.column_stack(
            [forest.values, np.zeros((len(forest.values), 2)) if updates is None else updates]
        )

    def state(self) -> State:
        return nest(forest=self.forest.state()) | {"updates": self._leaves[:, 1:]}

    @classmethod
    def restore(cls, state: State, task: Task) -> "Teacher":
        return cls(Forest(**section(state, "forest")), task, state["updates"])

    def scores(self, leaves: Array) -> Array:
        """[n, score names, outputs] for `forest.leaves(dense)`."""
        return _scores(leaves, self._leaves, self._task.outputs, _EARLY_ROUNDS)

    def learn(self, leaves: Array, targets: Array, weights: Array) -> None:
        _learn(leaves, self._leaves, targets, weights, self._task.loss, _RATE)


class Trees(Part[Array]):
    """Its work is the leaf at which each row ends in each tree. A refit replaces `teacher`."""

    name, switches = "trees", ("teacher",)
    # Late trees overfit noisy streams and are needed on clean ones, so the stacker weighs them apart.
    score_names = "early trees", "late trees", "leaf updates"
    learns_from = "a sample"

    def __init__(self, blueprint: Blueprint, layout: Layout, state: State) -> None:
        self._layout = layout
        self.teacher = Teacher.restore(state, blueprint.task)

    def state(self) -> State:
        return self.teacher.state()

    def state_with_columns(self, columns: ColumnMap, layout: Layout) -> State:
        forest = self.teacher.forest
        updates = columns.with_classes(self.state()["updates"], forest.round_ends(columns.outputs), axis=0)
        return Teacher(forest.with_columns(columns.features, columns), columns.new.task, updates).state()

    def coarse(self) -> Coarse:
        return {"trees.updates": slice(1, None)}

    def prepare(self, encoded: Encoded) -> Array:
        return self.teacher.forest.leaves(encoded.dense)

    def scores(self, encoded: Encoded, work: Array) -> Array:
        return self.teacher.scores(work)

    def learn(self, batch: TrainingBatch, work: Array) -> bool:
        self.teacher.learn(work, batch.targets, batch.weights)
        return True

    def gains(self) -> dict[str | None, float]:
        """The gain of the splits on each column."""
        forest, layout = self.teacher.forest, self._layout
        return layout.by_column(forest.gain_by_feature(np.arange(len(forest.roots)), len(layout.features)))


@compiled(nogil=True)
def _scores(leaves: Array, table: Array, outputs: int, early_rounds: int) -> Array:
    scores = np.zeros((leaves.shape[1], 3, outputs))
    for event in range(leaves.shape[1]):
        for output in range(outputs):
            fitted = added = early = 0.0
            for tree in range(output, len(leaves), outputs):
                fitted, added = fitted + table[leaves[tree, event], 0], added + table[leaves[tree, event], 1]
                early = fitted if tree < early_rounds * outputs else early
            scores[event, 0, output], scores[event, 1, output], scores[event, 2, output] = early, fitted - early, added
    return scores


@compiled(nogil=True, error_model="numpy", fastmath=REORDERED)
def _learn(leaves: Array, table: Array, targets: Array, weights: Array, loss: Loss, rate: float) -> None:
    outputs = loss.outputs(targets.shape[1])
    rounds = len(leaves) // outputs
    expected, own = np.empty(outputs), np.empty((outputs, rounds), np.uint32)
    steps = np.empty((outputs, rounds), np.float32)
    for event in range(len(targets)):
        for output in range(outputs):
            total = 0.0
            for tree in range(rounds):
                own[output, tree] = leaf = leaves[tree * outputs + output, event]
                total, steps[output, tree] = total + (table[leaf, 0] + table[leaf, 1]), table[leaf, 2]
            expected[output] = total
        loss.link(expected)
        for output in range(outputs):
            error = -weights[event] * loss.gradient(expected[output], targets[event, output])
            size, added = np.float32(rate * error), np.float32(error * error + 1)
            for tree in range(rounds):  # in a loop of its own, the processor takes many roots at once
                steps[output, tree] = size / np.sqrt(steps[output, tree] + added)
            for tree in range(rounds):
                table[own[output, tree], 1] += steps[output, tree]
                table[own[output, tree], 2] += error * error
