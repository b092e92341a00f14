"""The one way by which monotone columns reach a prediction.

Every other part scores an event as if those columns had their usual values. This one adds what the teacher's trees make
of the difference. Each tree is monotone, and the stacker gives them no negative weight, so the sum is monotone too.
"""

import numpy as np

from ..arrays import Array, State
from ..blueprint import Blueprint
from ..data.schema import Rows
from .trees import Teacher

SCORE_NAMES = "monotone early trees", "monotone late trees"


class Monotone:
    def __init__(self, blueprint: Blueprint, sample: State) -> None:
        """`sample` is the layout's."""
        self._columns = np.flatnonzero(blueprint.task.directions)
        known = (own[~np.isnan(own)] for own in sample["numbers"][:, self._columns].T)
        self._usual = np.array([np.sort(own)[len(own) // 2] if len(own) else np.nan for own in known])

    def held(self, rows: Rows) -> Rows:
        """`rows`, with the usual value in each monotone column."""
        numbers = rows.numbers.copy()
        numbers[:, self._columns] = self._usual
        return rows.replace(numbers=numbers)

    @staticmethod
    def scores(teacher: Teacher, dense: Array, held_dense: Array) -> Array:
        """[n, score names, outputs]. The leaves' online updates are left out, as nothing keeps them in order."""
        own, held = (teacher.scores(teacher.forest.leaves(features)) for features in (dense, held_dense))
        return (own - held)[:, : len(SCORE_NAMES)]
