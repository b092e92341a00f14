"""Tree groups: which of the teacher's trees each network of GBDT2NN imitates, and which features it sees.

A boosting round has one tree for each output, such as a class. All the trees of a group are for one output.
"""

import math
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
    """Make about that many `groups`, each with the `group_features` features that gain most in its trees.

    Each output's trees are dealt out in turn, so that every group gets its share of the strong early ones.
    """
    outputs = int(teacher.outputs.max()) + 1
    rounds = len(teacher.roots) // outputs
    groups_per_output = min(math.ceil(groups / outputs), rounds)
    round_of_tree = np.arange(len(teacher.roots)) // outputs
    group_of_tree = teacher.outputs * groups_per_output + round_of_tree % groups_per_output

    gains = []
    for group in np.unique(group_of_tree):
        gains.append(teacher.gain_by_feature(np.flatnonzero(group_of_tree == group), feature_count))
    features = np.argsort(-np.array(gains), axis=1, kind="stable")[:, :group_features]
    return TreeGroups(group_of_tree, np.repeat(np.arange(outputs), groups_per_output), features)
