"""The one way by which monotone columns reach a prediction.

Every other part scores an event as if those columns had their usual values. This one adds what the teacher's trees make
of the difference. Each tree is monotone, and the stacker gives them no negative weight, so the sum is monotone too.

A monotone column may move the prediction in one direction only. The teacher is the model's LightGBM trees, and the
stacker weighs the parts' scores into one.
"""

import numpy as np

from ..arrays import Array, State
from ..blueprint import Blueprint
from ..data.schema import Rows
from .trees import Teacher

SCORE_NAMES = "monotone early trees", "monotone late trees"


class Monotone:
    def __init__(self, blueprint: Blueprint, sample: State) -> None:
        """`sample` is the layout's few ordinary rows. A column's usual value is its median there."""
        self._columns = np.flatnonzero(blueprint.task.directions)
        self._usual = np.array([_upper_median(values) for values in sample["numbers"][:, self._columns].T])

    def held(self, rows: Rows) -> Rows:
        """`rows`, with the usual value in each monotone column."""
        numbers = rows.numbers.copy()
        numbers[:, self._columns] = self._usual
        return rows.replace(numbers=numbers)

    @staticmethod
    def scores(teacher: Teacher, dense: Array, held_dense: Array) -> Array:
        """What the monotone columns add, [n, score names, outputs]: the trees' scores with them, less with them held.

        The leaves' online updates are left out, as nothing keeps them in order.
        """
        actual = teacher.scores(teacher.forest.leaves(dense))
        held = teacher.scores(teacher.forest.leaves(held_dense))
        return (actual - held)[:, : len(SCORE_NAMES)]


def _upper_median(values: Array) -> float:
    """The middle one of the values that are not missing, or NaN if all are."""
    present = np.sort(values[~np.isnan(values)])
    return present[len(present) // 2] if len(present) else np.nan
