"""The blend of a model that has stopped learning."""

import numpy as np
import pytest

from deepgbm.model.fallback import Fallback
from deepgbm.model.task import Task


@pytest.mark.parametrize(
    ("trees_error", "in_floor", "weight"), [(0.98, 0.0, 0.5), (0.98, 0.5, 0), (0.98, None, 1), (0.7, 0.5, 1)]
)
def test_trees_get_over_half_of_the_mixture_only_for_a_gain_beyond_overfitting(trees_error, in_floor, weight):
    fallback = Fallback({})
    fallback.sample = {"targets": np.zeros((8, 1)), "weights": np.ones(8)}
    model_scores = np.ones((8, 1))
    assert fallback.best_weight(Task("regression"), trees_error * model_scores, model_scores, in_floor) == weight
