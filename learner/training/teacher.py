"""Fits the LightGBM teacher: at bootstrap, and again as the stream goes on."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...model.arrays import Array
from ...model.features.layout import Layout
from ...model.parts.forest import Forest
from ...model.parts.plain_trees import PlainTrees, commonest, plain_inputs
from ...model.parts.trees import Examples, ReplayExamples
from ...model.settings import ModelSettings
from ...model.task import Task
from .lightgbm_import import lightgbm

_PATIENCE = 20
_SHORTEST_INTERVAL = 256
_MATURE = 200_000  # a model that has learned this many events would wait for as many again
_RARE_TO_STOP_ON = 20
_ROUNDS_WITHOUT_STOPPING = 40
_TRIAL_ROUNDS = 25
_QUICK_SHARE = 0.6  # of the rounds, whose steps are longer in proportion
_ROWS_FOR_THREADS = 20_000


def train_teacher(
    training: Examples, validation: Examples, task: Task, settings: ModelSettings, on_round: Callable[[int], None]
) -> Forest:
    """Boost until `validation` no longer improves. With too few rare rows it would stop by chance, so it does not."""
    data, rounds = _dataset(training), settings.trees
    callbacks: list[Callable[..., Any]] = [lambda env: on_round(env.iteration + 1)]
    if task.rare_share and (task.of_common_class(validation.targets) == 0).sum() < _RARE_TO_STOP_ON:
        rounds = min(rounds, _ROUNDS_WITHOUT_STOPPING)
    else:
        callbacks.append(lightgbm.early_stopping(_PATIENCE, verbose=False))
    booster = lightgbm.train(
        _parameters(training.dense, task, settings),
        data,
        rounds,
        valid_sets=[_dataset(validation, data)],
        callbacks=callbacks,
    )
    return Forest.from_lightgbm(booster.model_to_string(), task.outputs)


def refit_teacher(examples: Examples, task: Task, settings: ModelSettings, quick: bool = False) -> Forest:
    """No rows are held out, as the latest matter most. The stacker decides how far to trust the late trees."""
    parameters = _parameters(examples.dense, task, settings)
    share = _QUICK_SHARE if quick or len(examples) < settings.refit_rows - 1 else 1.0
    parameters |= {
        "learning_rate": settings.refit_learning_rate / share,
        "num_threads": 1,
        "metric": "none",
        "feature_fraction": 0.6,
        "force_col_wise": False,
        "force_row_wise": True,  # faster on one thread
    }
    if task.rare_share:  # else a leaf that holds one or two rare events takes them for a rule
        parameters["lambda_l2"] = 20.0
    rounds = round(share * settings.refit_trees)
    booster = lightgbm.train(parameters, _dataset(examples), rounds, keep_training_booster=True)
    return Forest.from_lightgbm(booster.model_to_string(), task.outputs)


def fit_fallback(
    examples: ReplayExamples, layout: Layout, task: Task, settings: ModelSettings, quick: bool = False
) -> PlainTrees:
    """LightGBM as one would fit it by hand. A `quick` fit is for a learner, and costs about as much as a refit.

    It stops early on a few blocks of rows. Single rows would reward trees that learn each spell by heart, and the
    latest block alone may be one spell.
    """
    known, whole = commonest(examples.categories)
    hidden = layout.hidden_from_fallback(whole)
    inputs = plain_inputs(examples.dense, examples.categories, hidden, known)
    places, count = np.arange(len(examples)), len(examples)
    held_out = places * 40 // count % 10 == 4 if quick else places * 15 // count % 5 == 4
    parameters = _parameters(inputs, task, settings) | {"max_bin": 255}
    if not task.loss.log_link:  # there, leaves that fit a run of zeros would make the total too low
        parameters["lambda_l2"] = 20.0 if task.rare_share else 0.0
    if quick:
        parameters |= {"learning_rate": settings.refit_learning_rate / _QUICK_SHARE, "num_threads": 1}
        rounds, patience = settings.trees, _PATIENCE // 2
    else:
        parameters["num_leaves"] = 2 * settings.leaves + 1
        rounds, patience = settings.trees * max(1, 4 // task.outputs), _PATIENCE
    whole_table = _dataset(Examples(inputs, examples.targets, examples.weights))
    whole_table.set_categorical_feature(list(range(len(hidden), inputs.shape[1])))
    whole_table.params = parameters
    if task.rare_share and (task.of_common_class(examples.targets[held_out]) == 0).sum() < _RARE_TO_STOP_ON:
        booster = lightgbm.train(parameters, whole_table, min(rounds, _ROUNDS_WITHOUT_STOPPING))
    else:
        training, validation = (whole_table.subset(places[own].tolist()) for own in (~held_out, held_out))
        stopping = lightgbm.early_stopping(patience, verbose=False)
        booster = lightgbm.train(parameters, training, rounds, [validation], callbacks=[stopping])
        if not quick:
            booster = lightgbm.train(parameters, whole_table, booster.best_iteration)
    return PlainTrees.from_lightgbm(booster.model_to_string(), task.outputs, hidden, known)


def trial_trees(examples: Examples, task: Task, settings: ModelSettings) -> Forest:
    """A few small trees, to tell which features help. The seed is fixed so that it does not change the schema."""
    parameters = _parameters(examples.dense, task, settings) | {"learning_rate": 0.2, "num_leaves": 15, "seed": 0}
    booster = lightgbm.train(parameters, _dataset(examples), _TRIAL_ROUNDS)
    return Forest.from_lightgbm(booster.model_to_string(), task.outputs)


def _dataset(examples: Examples, like: lightgbm.Dataset | None = None) -> lightgbm.Dataset:
    targets, weights = examples.targets, examples.weights
    labels = targets[:, 0] if targets.shape[1] == 1 else targets.argmax(axis=1)
    # LightGBM cannot fit rows whose weights are all zero.
    return lightgbm.Dataset(examples.dense, labels, like, None if (weights == 1).all() else weights + 1e-9)


def monotone_constraints(task: Task, features: int) -> dict[str, Any]:
    """LightGBM's parameters, for features that begin with the numeric columns."""
    directions = [*task.directions, *[0] * (features - len(task.directions))]
    return {"monotone_constraints": directions} if task.directions else {}


def _parameters(dense: Array, task: Task, settings: ModelSettings) -> dict[str, Any]:
    rows, features = dense.shape
    return (
        task.loss.objective(task.outputs)
        | monotone_constraints(task, features)
        | {
            "num_leaves": settings.leaves,
            "learning_rate": settings.teacher_learning_rate,
            "min_data_in_leaf": int(np.clip(rows // 20, 2, 20)),
            "lambda_l2": 5.0 * task.dispersion,
            "max_delta_step": task.loss.largest_leaf,  # a pure leaf would else be sure of itself
            "max_bin": 255 if task.rare_share else 63,  # a rare class lives in the tails, which few bins would blur
            "bin_construct_sample_cnt": 10_000,
            "feature_pre_filter": False,  # else a table with nothing to split on is an error
            "seed": settings.seed,
            "num_threads": int(rows < _ROWS_FOR_THREADS),  # 0 is all; on a small table they would only spin
            "deterministic": True,
            "force_col_wise": True,
            "verbosity": -1,
        }
    )


def refit_interval(learned: int, longest: int) -> int:
    """Trees fitted on few events go stale sooner, and cost less to refit."""
    return min(max(learned**2 // _MATURE, _SHORTEST_INTERVAL), longest)
