"""The teacher as a live part: its trees stay as they were fitted, and their leaves move event by event.

The teacher is the LightGBM model from which the network was distilled. A boosting round has one tree for each output.
A leaf keeps its fitted value apart from its online update, which is learned by AdaGrad (Duchi et al., 2011).
"""

from collections.abc import Sequence

import numpy as np

from ..arrays import Array, State, nest, section
from ..axes import Added, Axes
from ..blueprint import Blueprint
from ..changes import Coarse
from ..compiled import REORDERED, compiled
from ..features.encoder import TrainingBatch
from ..features.layout import Layout
from ..losses import Loss
from ..task import Task
from .forest import Forest
from .part import Encoded, Gather, Part

_EARLY_ROUNDS = 15  # boosting rounds that the stacker weighs apart. With more, overfitted trees are among them
_LEAF_RATE = 0.01  # a leaf's longest step, in units of the score. A higher one follows drift sooner, and noise too

_EARLY_TREES, _LATE_TREES, _LEAF_UPDATES = range(3)  # the places of `Trees.score_names`
_NODE = np.dtype([("fitted", "f8"), ("update", "f8"), ("squared_gradients", "f8")], align=True)


class Teacher:
    """A forest, with what its leaves have learned online."""

    def __init__(self, forest: Forest, task: Task, updates: Array | None = None) -> None:
        """`updates` [nodes, 2] are as `state` has them: each node's update and its sum of squared gradients."""
        self.forest = forest
        self._task = task
        self._nodes = np.zeros(len(forest.values), _NODE)
        self._nodes["fitted"] = forest.values
        if updates is not None:
            self._updates()[:] = updates

    def _updates(self) -> Array:
        """A view [nodes, 2] of the nodes' fields that are learned online."""
        return self._nodes.view(np.float64).reshape(-1, 3)[:, 1:]

    def state(self) -> State:
        return nest(forest=self.forest.state()) | {"updates": self._updates()}

    @classmethod
    def restore(cls, state: State, task: Task) -> "Teacher":
        return cls(Forest(**section(state, "forest")), task, state["updates"])

    def scores(self, leaves: Array) -> Array:
        """The sums [n, 3, outputs] of the early trees, the late trees and the updates, for `forest.leaves(dense)`."""
        return _scores(leaves, self._nodes, self._task.outputs, _EARLY_ROUNDS)

    def learn(self, leaves: Array, targets: Array, weights: Array) -> None:
        """Move the `leaves` [trees, n] that the events reached towards their targets."""
        _learn(leaves, self._nodes, targets, weights, self._task.loss, _LEAF_RATE)


class Trees(Part[Array]):
    """Its work is the leaf at which each row ends in each tree. A refit replaces `teacher`."""

    name = "trees"
    switches = ("teacher",)
    # Late trees overfit noisy streams and are needed on clean ones, so the stacker weighs them apart.
    score_names = "early trees", "late trees", "leaf updates"

    def __init__(self, blueprint: Blueprint, layout: Layout, state: State) -> None:
        self._layout = layout
        self.teacher = Teacher.restore(state, blueprint.task)

    def state(self) -> State:
        return self.teacher.state()

    def axes(self, layout: Layout) -> dict[str, Axes]:
        forest = self.teacher.forest
        outputs = layout.blueprint.task.outputs
        updates = Axes(forest.node_names(outputs), "(update, squared gradients)")
        return nest(forest=forest.axes(layout.features, outputs)) | {"updates": updates}

    def adapt(self, added: Added) -> None:
        self.teacher.forest = self.teacher.forest.without_dropped_splits()

    def coarse(self) -> Coarse:
        """Scorers need the leaves' updates to a few digits only, and not the sums of squared gradients."""
        return {"trees.updates": slice(1, None)}

    def prepare(self, encoded: Encoded) -> Array:
        return self.teacher.forest.leaves(encoded.dense)

    def gathered(self, encoded: Encoded, works: Sequence[Array], gather: Gather) -> Array:
        return gather(works, row_axis=1)  # the leaves are [trees, n]

    def scores(self, encoded: Encoded, work: Array) -> Array:
        return self.teacher.scores(work)

    def learn(self, batch: TrainingBatch, work: Array) -> bool:
        self.teacher.learn(work, batch.targets, batch.weights)
        return True

    def gains(self) -> dict[str | None, float]:
        """The gain of the splits on each column."""
        forest = self.teacher.forest
        all_trees = np.arange(len(forest.roots))
        return self._layout.by_column(forest.gain_by_feature(all_trees, len(self._layout.features)))


@compiled(nogil=True)
def _scores(leaves: Array, nodes: Array, outputs: int, early_rounds: int) -> Array:
    """Add up the `leaves` [trees, n] of each event, as [n, 3, outputs]: early trees, late trees and online updates."""
    scores = np.zeros((leaves.shape[1], 3, outputs))
    for event in range(leaves.shape[1]):
        for output in range(outputs):
            fitted = early_fitted = updates = 0.0
            for tree in range(output, len(leaves), outputs):
                leaf = nodes[leaves[tree, event]]
                fitted += leaf["fitted"]
                updates += leaf["update"]
                if tree < early_rounds * outputs:
                    early_fitted = fitted
            scores[event, _EARLY_TREES, output] = early_fitted
            scores[event, _LATE_TREES, output] = fitted - early_fitted
            scores[event, _LEAF_UPDATES, output] = updates
    return scores


@compiled(nogil=True, error_model="numpy", fastmath=REORDERED)
def _learn(leaves: Array, nodes: Array, targets: Array, weights: Array, loss: Loss, rate: float) -> None:
    """For each event in turn, predict it from its `leaves` [trees, n], and move each of them by an AdaGrad step."""
    outputs = loss.outputs(targets.shape[1])
    rounds = len(leaves) // outputs
    expected = np.empty(outputs)
    reached = np.empty((outputs, rounds), np.uint32)
    squares = np.empty((outputs, rounds), np.float32)
    steps = np.empty(rounds, np.float32)
    for event in range(len(targets)):
        for output in range(outputs):
            score = 0.0
            for tree in range(rounds):
                node = leaves[tree * outputs + output, event]
                reached[output, tree] = node
                score += nodes[node]["fitted"] + nodes[node]["update"]
                squares[output, tree] = nodes[node]["squared_gradients"]
            expected[output] = score
        loss.link(expected)
        for output in range(outputs):
            error = -weights[event] * loss.gradient(expected[output], targets[event, output])
            plain_step = np.float32(rate * error)
            new_square = np.float32(error * error + 1)  # AdaGrad's sum starts at 1
            for tree in range(rounds):  # in a loop of its own, the processor takes many roots at once
                steps[tree] = plain_step / np.sqrt(squares[output, tree] + new_square)
            for tree in range(rounds):
                leaf = nodes[reached[output, tree]]
                leaf["update"] += steps[tree]
                leaf["squared_gradients"] += error * error
