"""The teacher's trees as plain arrays, so that a version holds them and evaluates them without LightGBM."""

import re
from dataclasses import dataclass

import numpy as np

from ..arrays import Array, State
from ..column_map import UNSEEN_SCORE, ColumnMap, destinations
from ..compiled import compiled

# Bits of LightGBM's `decision_type` (include/LightGBM/tree.h).
_DEFAULT_LEFT = 2
_MISSING_TYPE = 12
_MISSING_IS_NAN = 8
_FEWEST_TO_SWEEP, _MOST_NODES_TO_SWEEP = 32, 128  # rows, and nodes in a tree


@dataclass(frozen=True)
class Forest:
    """All trees' nodes in one list. A leaf is a node whose children are itself."""

    roots: Array  # [trees]: a tree's nodes run from its root to the next root
    outputs: Array  # [trees]: the output that each tree adds to
    depths: Array  # [trees]
    features: Array  # [nodes]
    thresholds: Array  # [nodes]
    children: Array  # [nodes, 3]: for a value up to the threshold, above it, and missing
    gains: Array  # [nodes]: 0 at a leaf
    values: Array  # [nodes]: 0 at a split

    @classmethod
    def from_lightgbm(cls, model_text: str, outputs: int) -> "Forest":
        """Read `Booster.model_to_string()` of a model with numeric splits only."""
        text = model_text.partition("end of trees")[0]

        def read(name: str, dtype: type = np.float64) -> Array:
            """Of all trees at once."""
            return np.array(" ".join(re.findall(f"\n{name}=(.*)", text)).split(), dtype)

        splits = read("num_leaves", int) - 1
        sizes = 2 * splits + 1
        roots, count = sizes.cumsum() - sizes, int(sizes.sum())
        is_split = np.arange(count) < (roots + splits).repeat(sizes)  # in each tree the splits come first
        features, thresholds, gains, values = np.zeros(count, np.uint32), *np.zeros((3, count))
        features[is_split], thresholds[is_split] = read("split_feature", int), read("threshold")
        gains[is_split], values[~is_split] = read("split_gain"), read("leaf_value")
        left, right = (
            roots.repeat(splits) + np.where(child < 0, splits.repeat(splits) + ~child, child)
            for child in (read("left_child", int), read("right_child", int))
        )
        # LightGBM reads NaN as 0 in a feature that had no NaN in training.
        kinds = read("decision_type", int)
        goes_left = np.where(kinds & _MISSING_TYPE == _MISSING_IS_NAN, kinds & _DEFAULT_LEFT, thresholds[is_split] >= 0)
        children = np.arange(count, dtype=np.uint32).repeat(3).reshape(count, 3)
        children[is_split] = np.column_stack([left, right, np.where(goes_left, left, right)])
        depths, level = np.zeros(count, int), roots
        while len(level := level[is_split[level]]):
            depths[children[level, :2]], level = depths[level, None] + 1, children[level, :2].ravel()
        deepest = np.maximum.reduceat(depths, roots)
        return cls(roots, np.arange(len(roots)) % outputs, deepest, features, thresholds, children, gains, values)

    def state(self) -> State:
        return dict(vars(self))

    def with_columns(self, features: Array, columns: ColumnMap) -> "Forest":
        """`features` are each new feature's source. A split on a dropped one takes every value to be missing.

        An added class gets a leaf for each round.
        """
        places, outputs, added = (
            destinations(features, self.features.astype(int)),
            columns.outputs,
            columns.added_classes,
        )
        children = np.where((places < 0)[:, None], self.children[:, 2:], self.children)
        ends, tree_ends = self.round_ends(outputs), np.arange(outputs, len(self.roots) + 1, outputs)
        moved = np.arange(len(places)) + added * ends.searchsorted(np.arange(len(places)), "right")
        new = np.setdiff1d(np.arange(len(places) + added * len(ends)), moved)
        values, children = columns.with_classes(self.values, ends), columns.with_classes(moved[children], ends, axis=0)
        values[new[:added]], children[new] = UNSEEN_SCORE, new[:, None]
        return Forest(
            roots := np.sort(np.append(moved[self.roots], new)),
            np.arange(len(roots)) % (outputs + added),
            columns.with_classes(self.depths, tree_ends),
            columns.with_classes(places.clip(0).astype(np.uint32), ends),
            columns.with_classes(self.thresholds, ends),
            children.astype(np.uint32),
            columns.with_classes(self.gains * (places >= 0), ends),
            values,
        )

    def round_ends(self, outputs: int) -> Array:
        """The node after each round of trees."""
        return np.append(self.roots[outputs::outputs], len(self.values))

    def leaves(self, dense: Array) -> Array:
        """uint32 [trees, n]: the node at which each row ends in each tree."""
        if len(dense) >= _FEWEST_TO_SWEEP and len(self.values) <= _MOST_NODES_TO_SWEEP * len(self.roots):
            return _sweep(
                np.ascontiguousarray(dense.T, np.float32), self.roots, self.features, self.thresholds, self.children
            )
        return _descend(dense, self.roots, self.depths, self.features, self.thresholds, self.children)

    def scores(self, dense: Array) -> Array:
        """Raw scores [n, outputs]."""
        return _add_leaves(self.leaves(dense), self.values, self.outputs)

    def gain_by_feature(self, trees: Array, feature_count: int) -> Array:
        tree_of_node = np.searchsorted(self.roots, np.arange(len(self.values)), side="right") - 1
        chosen = np.isin(tree_of_node, trees)
        return np.bincount(self.features[chosen], self.gains[chosen], feature_count)


@compiled(nogil=True)
def _descend(dense: Array, roots: Array, depths: Array, features: Array, thresholds: Array, children: Array) -> Array:
    nodes = np.empty((len(roots), len(dense)), np.uint32)
    for start in range(0, len(dense), 256):
        block = dense[start : start + 256]
        for tree in range(len(roots)):
            at = nodes[tree, start : start + 256]
            for row in range(len(block)):
                at[row] = roots[tree]
            # Level by level over many rows: no branch to mispredict, and independent loads overlap.
            for _ in range(depths[tree]):
                for row in range(len(block)):
                    node = at[row]
                    value = block[row, features[node]]
                    at[row] = children[node, np.uint8((value > thresholds[node]) + 2 * (value != value))]
    return nodes


@compiled(inline="always")
def _rounded_down(value: float) -> np.float32:
    """`nextafter` would take longer than the split."""
    near = np.float32(value)
    return np.int32(near.view(np.int32) - (near > value) * (1 if near > 0 else -1)).view(np.float32)


@compiled(nogil=True)
def _sweep(columns: Array, roots: Array, features: Array, thresholds: Array, children: Array) -> Array:
    """Puts every split to every row. That is more work than descending, but the processor does many rows at once."""
    count = columns.shape[1]
    nodes = np.empty((len(roots), count), np.uint32)
    for tree in range(len(roots)):
        node = np.uint32(roots[tree])
        for row in range(count):
            nodes[tree, row] = node
        while children[node, 0] != node:  # the splits come first, and a parent before its children
            feature, left, right, missing = features[node], children[node, 0], children[node, 1], children[node, 2]
            limit = _rounded_down(thresholds[node])
            for row in range(count):
                value, was = columns[feature, row], nodes[tree, row]
                child = right if value > limit else left if value <= limit else missing
                nodes[tree, row] = child if was == node else was
            node = np.uint32(node + 1)
    return nodes


@compiled()
def _add_leaves(leaves: Array, values: Array, outputs: Array) -> Array:
    scores = np.zeros((leaves.shape[1], outputs.max() + 1))
    for tree in range(len(leaves)):
        for row in range(leaves.shape[1]):
            scores[row, outputs[tree]] += values[leaves[tree, row]]
    return scores
