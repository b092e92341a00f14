"""Tree groups: which trees each network imitates, and which features it sees."""

from dataclasses import dataclass

import numpy as np

from ..model.arrays import Array
from ..model.parts.forest import Forest


@dataclass(frozen=True)
class TreeGroups:
    of_tree: Array  # [trees]: each tree's group
    outputs: Array  # [groups]: each group's output
    features: Array  # [groups, chosen]: most important first

    def __len__(self) -> int:
        return len(self.outputs)


def group_trees(teacher: Forest, groups: int, feature_count: int, group_features: int) -> TreeGroups:
    """Deal each output's trees out in turn, so that every group gets its share of the strong early ones."""
    outputs = int(teacher.outputs.max()) + 1
    rounds = len(teacher.roots) // outputs
    per_output = min(-(-groups // outputs), rounds)
    of_tree = teacher.outputs * per_output + np.arange(len(teacher.roots)) // outputs % per_output
    gains = [teacher.gain_by_feature(np.flatnonzero(of_tree == g), feature_count) for g in np.unique(of_tree)]
    features = np.argsort(-np.array(gains), axis=1, kind="stable")[:, :group_features]
    return TreeGroups(of_tree, np.repeat(np.arange(outputs), per_output), features)
