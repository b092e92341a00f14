"""The teacher's trees as plain arrays, so that a version holds them and evaluates them without LightGBM."""

from dataclasses import dataclass

import numpy as np

from ..arrays import Array, State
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
        blocks = model_text.partition("end of trees")[0].split("\nTree=")[1:]
        trees = [_parse_tree(block) for block in blocks]
        sizes = [len(tree["values"]) for tree in trees]
        roots = np.cumsum([0, *sizes[:-1]])
        nodes = {name: np.concatenate([tree[name] for tree in trees]) for name in trees[0]}
        nodes["children"] = (nodes["children"] + np.repeat(roots, sizes)[:, None]).astype(np.uint32)
        return cls(roots=roots, outputs=np.arange(len(trees)) % outputs, **nodes)

    def state(self) -> State:
        return dict(vars(self))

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


def _parse_tree(block: str) -> State:
    fields = dict(line.split("=", 1) for line in block.splitlines() if "=" in line)

    def read(name: str, dtype: type = np.float64) -> Array:
        return np.array(fields[name].split(), dtype)

    values, thresholds, kinds = read("leaf_value"), read("threshold"), read("decision_type", int)
    splits, leaves = len(thresholds), len(values)
    left, right = (np.where(c < 0, splits + ~c, c) for c in (read("left_child", int), read("right_child", int)))
    # LightGBM reads NaN as 0 in a feature that had no NaN in training.
    missing_left = np.where(kinds & _MISSING_TYPE == _MISSING_IS_NAN, kinds & _DEFAULT_LEFT, thresholds >= 0)
    split_children = np.column_stack([left, right, np.where(missing_left, left, right)])
    depths = np.zeros(splits + leaves, int)
    for node in range(splits):  # a parent always comes before its children
        depths[left[node]] = depths[right[node]] = depths[node] + 1
    return {
        "depths": depths.max(keepdims=True),
        "features": np.append(read("split_feature", int), np.zeros(leaves)).astype(np.uint32),
        "thresholds": np.append(thresholds, np.zeros(leaves)),
        "children": np.vstack([split_children, np.tile(splits + np.arange(leaves)[:, None], 3)]),
        "gains": np.append(read("split_gain"), np.zeros(leaves)),
        "values": np.append(np.zeros(splits), values),
    }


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


@compiled(nogil=True)
def _sweep(columns: Array, roots: Array, features: Array, thresholds: Array, children: Array) -> Array:
    """Puts every split to every row. That is more work than descending, but the processor does many rows at once."""
    count = columns.shape[1]
    nodes = np.empty((len(roots), count), np.uint32)
    for tree in range(len(roots)):
        at, node = nodes[tree], np.uint32(roots[tree])
        for row in range(count):
            at[row] = node
        while children[node, 0] != node:  # the splits come first, and a parent before its children
            values, left, right = columns[features[node]], children[node, 0], children[node, 1]
            limit, missing = np.float32(thresholds[node]), children[node, 2]
            if limit > thresholds[node]:
                limit = np.nextafter(limit, np.float32(-np.inf))
            for row in range(count):
                value, was = values[row], at[row]
                child = right if value > limit else left if value <= limit else missing
                at[row] = child if was == node else was
            node = np.uint32(node + 1)
    return nodes


@compiled()
def _add_leaves(leaves: Array, values: Array, outputs: Array) -> Array:
    scores = np.zeros((leaves.shape[1], outputs.max() + 1))
    for tree in range(len(leaves)):
        for row in range(leaves.shape[1]):
            scores[row, outputs[tree]] += values[leaves[tree, row]]
    return scores
