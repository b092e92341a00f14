"""The LightGBM teacher."""

from collections.abc import Callable
from typing import Any

import lightgbm
import numpy as np

from ..model.arrays import Array
from ..model.forest import Forest
from ..model.settings import ModelSettings
from ..model.task import Task

_PATIENCE = 20


def objective(task: Task) -> dict[str, Any]:
    return {"objective": task.name} | ({"num_class": task.outputs} if task.name == "multiclass" else {})


def lightgbm_labels(targets: Array) -> Array:
    return targets[:, 0] if targets.shape[1] == 1 else targets.argmax(axis=1)


def train_teacher(
    dense: Array, targets: Array, split: int, task: Task, settings: ModelSettings, on_round: Callable[[int], None]
) -> Forest:
    """Boost on the rows before `split`, and stop when the rows after it no longer improve."""
    parameters = objective(task) | {
        "num_leaves": settings.leaves,
        "learning_rate": settings.teacher_learning_rate,
        "min_data_in_leaf": int(np.clip(split // 20, 2, 20)),
        "feature_pre_filter": False,  # else a table with nothing to split on is an error
        "seed": settings.seed,
        "deterministic": True,
        "force_col_wise": True,
        "verbosity": -1,
    }
    labels = lightgbm_labels(targets)
    training = lightgbm.Dataset(dense[:split], labels[:split])
    booster = lightgbm.train(
        parameters,
        training,
        settings.trees,
        valid_sets=[training.create_valid(dense[split:], labels[split:])],
        callbacks=[lightgbm.early_stopping(_PATIENCE, verbose=False), lambda env: on_round(env.iteration + 1)],
    )
    return Forest.from_lightgbm(booster.model_to_string(), task.outputs)
