"""The teacher's trees as plain arrays, so that a version holds them and evaluates them without LightGBM.

All trees' nodes lie in one list. In each tree the splits come first, a parent before its children, and then the
leaves. The trees are in the order of boosting: each round has one tree for each output.

The teacher is the LightGBM model from which the network is distilled. A version is a saved state of the model.
"""

import itertools
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..arrays import Array, State
from ..axes import NOWHERE, UNSEEN_SCORE, Axes, Names
from ..compiled import compiled

# Bits of LightGBM's `decision_type` (include/LightGBM/tree.h).
_DEFAULT_LEFT = 2
_MISSING_TYPE = 12
_MISSING_IS_NAN = 8

LEFT, RIGHT, MISSING = range(3)  # the columns of `Forest.children`

# A sweep puts every split to every row, many rows at once. So it beats descending only for many rows and small trees.
_FEWEST_TO_SWEEP = 32  # rows
_MOST_NODES_TO_SWEEP = 128  # in a tree, on average
BLOCK_ROWS = 256  # that descend together; the features of many more would not stay in the processor's cache


class NodeName(NamedTuple):
    round: int
    output: int
    number: int  # within its tree, whose root is 0


@dataclass(frozen=True)
class Forest:
    """All trees' nodes in one list. A leaf is a node whose children are itself."""

    roots: Array  # [trees]: a tree's nodes run from its root to the next root
    outputs: Array  # [trees]: the output that each tree adds to
    depths: Array  # [trees]
    features: Array  # [nodes]: the dense feature that a split reads
    thresholds: Array  # [nodes]
    children: Array  # [nodes, 3]: for a value up to the threshold, above it, and missing
    gains: Array  # [nodes]: 0 at a leaf
    values: Array  # [nodes]: 0 at a split

    @classmethod
    def from_lightgbm(cls, model_text: str, outputs: int) -> "Forest":
        """Read `Booster.model_to_string()` of a model with numeric splits only."""
        text = model_text.partition("end of trees")[0]

        def read(name: str, dtype: type = np.float64) -> Array:
            """The numbers on the lines of that name, of all trees in one array."""
            return np.array(" ".join(re.findall(f"\n{name}=(.*)", text)).split(), dtype)

        split_counts = read("num_leaves", int) - 1
        node_counts = 2 * split_counts + 1
        roots = node_counts.cumsum() - node_counts
        first_leaves = roots + split_counts
        count = int(node_counts.sum())
        is_split = np.arange(count) < first_leaves.repeat(node_counts)

        def on_nodes(where: Array, given: Array) -> Array:
            """An array for all nodes, with `given` at those `where` is true and 0 at the others."""
            array = np.zeros(count, given.dtype)
            array[where] = given
            return array

        def read_children(name: str) -> Array:
            """One child of each split, as a node. LightGBM numbers a tree's splits from 0, and its leaves from -1."""
            child = read(name, int)
            return np.where(child < 0, first_leaves.repeat(split_counts) + ~child, roots.repeat(split_counts) + child)

        thresholds = read("threshold")
        left = read_children("left_child")
        right = read_children("right_child")
        missing = np.where(_missing_goes_left(read("decision_type", int), thresholds), left, right)
        children = np.arange(count, dtype=np.uint32).repeat(3).reshape(count, 3)
        children[is_split] = np.column_stack([left, right, missing])
        return cls(
            roots=roots,
            outputs=np.arange(len(roots)) % outputs,
            depths=_tree_depths(roots, children, is_split),
            features=on_nodes(is_split, read("split_feature", np.uint32)),
            thresholds=on_nodes(is_split, thresholds),
            children=children,
            gains=on_nodes(is_split, read("split_gain")),
            values=on_nodes(~is_split, read("leaf_value")),
        )

    def state(self) -> State:
        return dict(vars(self))

    def axes(self, features: Names, outputs: int) -> dict[str, Axes]:
        """The layout of `state` for these features and outputs. Once carried, it needs `without_dropped_splits`.

        An added class gets a tree of one leaf in each round, and the first of those makes it a rare class.
        """
        trees = self._tree_names(outputs)
        nodes = self.node_names(outputs)
        roots = [place for place, node in enumerate(nodes) if node.number == 0]
        itself = np.arange(len(nodes))[:, None]
        first_values = [UNSEEN_SCORE if node.round == 0 else 0 for node in nodes]
        return {
            "roots": Axes(trees, places_in=nodes, fill=roots),
            "outputs": Axes(trees, fill=[output for _, output in trees]),
            "depths": Axes(trees),
            "features": Axes(nodes, places_in=features),
            "thresholds": Axes(nodes),
            "children": Axes(nodes, "branches", places_in=nodes, fill=itself),
            "gains": Axes(nodes),
            "values": Axes(nodes, fill=first_values),
        }

    def without_dropped_splits(self) -> "Forest":
        """This carried forest, in which a split on a dropped feature takes every value to be missing."""
        is_dropped = self.features == NOWHERE
        children = np.where(is_dropped[:, None], self.children[:, MISSING, None], self.children)
        return replace(
            self,
            features=np.where(is_dropped, 0, self.features).astype(np.uint32),
            children=children.astype(np.uint32),
            gains=np.where(is_dropped, 0, self.gains),
        )

    def node_names(self, outputs: int) -> list[NodeName]:
        """A name for each node, were there so many outputs. A tree of an output that it lacks has one node."""
        present_trees = self._tree_names(int(self.outputs.max()) + 1)
        node_counts = dict(zip(present_trees, np.diff(self.roots, append=len(self.values)), strict=True))
        names = []
        for tree in self._tree_names(outputs):
            names += [NodeName(*tree, number) for number in range(node_counts.get(tree, 1))]
        return names

    def _tree_names(self, outputs: int) -> list[tuple[int, int]]:
        """The round and the output of each tree, were there so many outputs."""
        rounds = np.count_nonzero(self.outputs == 0)
        return list(itertools.product(range(rounds), range(outputs)))

    def leaves(self, dense: Array) -> Array:
        """uint32 [trees, n]: the node at which each row ends in each tree."""
        if len(dense) >= _FEWEST_TO_SWEEP and len(self.values) <= _MOST_NODES_TO_SWEEP * len(self.roots):
            by_feature = np.ascontiguousarray(dense.T, np.float32)
            return _sweep(by_feature, self.roots, self.features, self.thresholds, self.children)
        return _descend(dense, self.roots, self.depths, self.features, self.thresholds, self.children)

    def scores(self, dense: Array) -> Array:
        """Raw scores [n, outputs]."""
        return self.scores_at(self.leaves(dense))

    def scores_at(self, leaves: Array) -> Array:
        """Raw scores [n, outputs] of the rows that end at these `leaves` [trees, n]."""
        return _add_leaves(leaves, self.values, self.outputs)

    def gain_by_feature(self, trees: Array, feature_count: int) -> Array:
        """[features]: the gain of the splits on each feature, summed over the `trees` with these numbers."""
        tree_of_node = np.searchsorted(self.roots, np.arange(len(self.values)), side="right") - 1
        chosen = np.isin(tree_of_node, trees)
        return np.bincount(self.features[chosen], self.gains[chosen], feature_count)


def _missing_goes_left(decision_types: Array, thresholds: Array) -> Array:
    """For each split, whether LightGBM sends NaN left. It reads NaN as 0 in a feature that had none in training."""
    trained_on_nan = (decision_types & _MISSING_TYPE) == _MISSING_IS_NAN
    default_is_left = (decision_types & _DEFAULT_LEFT) != 0
    return np.where(trained_on_nan, default_is_left, thresholds >= 0)


def _tree_depths(roots: Array, children: Array, is_split: Array) -> Array:
    """[trees]: the most splits on a path from each root to a leaf."""
    depths = np.zeros(len(children), int)
    parents = roots[is_split[roots]]
    while len(parents):
        below = children[parents, LEFT : RIGHT + 1]
        depths[below] = depths[parents, None] + 1
        parents = below[is_split[below]]
    return np.maximum.reduceat(depths, roots)


@compiled(inline="always")
def branch(value: float, threshold: float) -> np.uint8:
    """LEFT, RIGHT or MISSING for a value at a split. It is arithmetic, since a jump would often be mispredicted."""
    return np.uint8(RIGHT * (value > threshold) + MISSING * np.isnan(value))


@compiled(nogil=True)
def _descend(dense: Array, roots: Array, depths: Array, features: Array, thresholds: Array, children: Array) -> Array:
    """The leaves [trees, n] of the rows of `dense` [n, features], found by walking down each tree."""
    nodes = np.empty((len(roots), len(dense)), np.uint32)
    for start in range(0, len(dense), BLOCK_ROWS):
        block = dense[start : start + BLOCK_ROWS]
        for tree in range(len(roots)):
            reached = nodes[tree, start : start + BLOCK_ROWS]
            for row in range(len(block)):
                reached[row] = roots[tree]
            # Level by level over many rows: no branch to mispredict, and independent loads overlap.
            for _ in range(depths[tree]):
                for row in range(len(block)):
                    node = reached[row]
                    reached[row] = children[node, branch(block[row, features[node]], thresholds[node])]
    return nodes


@compiled(inline="always")
def _rounded_down(value: float) -> np.float32:
    """The greatest float32 that is at most `value`. It steps the bits, as `nextafter` takes longer than a split."""
    nearest = np.float32(value)
    bits = nearest.view(np.int32)
    step_down = -1 if nearest > 0 else 1  # the bits hold the sign and the size
    return np.int32(bits + step_down if nearest > value else bits).view(np.float32)


@compiled(nogil=True)
def _sweep(by_feature: Array, roots: Array, features: Array, thresholds: Array, children: Array) -> Array:
    """The leaves [trees, n] of the rows in `by_feature` [features, n], found by putting every split to every row.

    A row moves only if it stands at that split. That is more work than descending, but the processor does many rows
    at once.
    """
    count = by_feature.shape[1]
    nodes = np.empty((len(roots), count), np.uint32)
    for tree in range(len(roots)):
        node = np.uint32(roots[tree])
        for row in range(count):
            nodes[tree, row] = node
        while children[node, LEFT] != node:  # until the tree's first leaf
            feature = features[node]
            left = children[node, LEFT]
            right = children[node, RIGHT]
            missing = children[node, MISSING]
            threshold = _rounded_down(thresholds[node])
            for row in range(count):
                value = by_feature[feature, row]
                reached = nodes[tree, row]
                child = left if value <= threshold else missing  # NaN fails both comparisons
                child = right if value > threshold else child
                nodes[tree, row] = child if reached == node else reached
            node = np.uint32(node + 1)
    return nodes


@compiled()
def _add_leaves(leaves: Array, values: Array, outputs: Array) -> Array:
    """Scores [n, outputs]: each tree adds the value of the row's leaf to its own output."""
    scores = np.zeros((leaves.shape[1], outputs.max() + 1))
    for tree in range(len(leaves)):
        for row in range(leaves.shape[1]):
            scores[row, outputs[tree]] += values[leaves[tree, row]]
    return scores
