"""What most users run today: LightGBM with native categoricals, trained again from scratch now and then."""

import itertools
from typing import Any

import numpy as np

from ...bootstrap.report import Observer
from ...learner.training.lightgbm_import import lightgbm
from ...learner.training.teacher import monotone_constraints
from ...model.arrays import Array
from ...model.data.schema import Rows
from ...model.task import Task
from .replay import Replay

RETRAININGS = 20
_COUNTED_TOKENS = 250
_PARAMETERS = {"num_leaves": 63, "learning_rate": 0.08, "verbosity": -1, "deterministic": True, "force_col_wise": True}


def retrained_lightgbm(
    replay: Replay, observer: Observer, seed: int = 0, times: int = RETRAININGS, **overrides: Any
) -> Array:
    """Predictions for the streamed rows. Each model has the rows that memory holds; a tenth chose its size.

    `overrides` are LightGBM's parameters.
    """
    rows, task = (
        replay.rows,
        Task.fit(replay.schema, replay.rows[replay.known_before(replay.warmup)[-replay.memory_rows :]]),
    )
    categorical = (rows.numbers.shape[1] + np.arange(rows.categories.shape[1])).tolist()
    labels = rows.labels if task.classifies else task.targets(rows)[:, 0]
    parameters = task.loss.objective(task.outputs) | _PARAMETERS | {"seed": seed, "feature_pre_filter": False}

    def dataset(features: Array, chosen: Array, like: lightgbm.Dataset | None = None) -> lightgbm.Dataset:
        weights = task.weights(rows[chosen]) + 1e-9 if replay.schema.weight or replay.schema.exposure else None
        return lightgbm.Dataset(features, labels[chosen], like, weights, categorical_feature=categorical)

    edges = np.unique(np.linspace(replay.warmup, len(rows), times + 1).astype(int)).tolist()
    predictions = []
    for start, stop in observer.track("Retrained LightGBM", itertools.pairwise(edges), len(edges) - 1):
        known = replay.known_before(start)[-replay.memory_rows :]
        features, cut = _features(rows[np.append(known, np.arange(start, stop))], len(known)), len(known) * 9 // 10
        parameters |= monotone_constraints(task, features.shape[1]) | overrides
        training = dataset(features[:cut], known[:cut])
        latest = dataset(features[cut : len(known)], known[cut:], training)
        stopping = lightgbm.early_stopping(30, verbose=False)
        rounds = lightgbm.train(parameters, training, 1000, [latest], callbacks=[stopping]).best_iteration
        booster = lightgbm.train(parameters, dataset(features[: len(known)], known), max(rounds, 1))
        raw = np.asarray(booster.predict(features[len(known) :], raw_score=True))
        predictions.append(task.predictions(raw.reshape(stop - start, -1), rows[start:stop]))
    return np.concatenate(predictions)


def _features(rows: Rows, known: int) -> Array:
    tokens = rows.tokens.swapaxes(0, 1) if rows.tokens is not None else ()
    return np.column_stack(
        [rows.numbers, *map(_codes, rows.categories.T), *(_token_counts(own, known) for own in tokens)]
    )


def _codes(hashes: Array) -> Array:
    """Numbers in order of first sight, so that later rows do not change them."""
    _, first, places = np.unique(hashes, return_index=True, return_inverse=True)
    return first.argsort().argsort()[places].astype(np.float32)


def _token_counts(tokens: Array, known_rows: int) -> Array:
    """Each value's length, and how often it holds each of the training rows' commonest words or items."""
    known, counts = np.unique(tokens[:known_rows][tokens[:known_rows] > 0], return_counts=True)
    common = np.sort(known[np.argsort(-counts, kind="stable")[:_COUNTED_TOKENS]])
    rows, places = np.nonzero(np.isin(tokens, common))
    features = np.zeros((len(tokens), len(common) + 1), np.float32)
    np.add.at(features, (rows, common.searchsorted(tokens[rows, places])), 1)
    features[:, -1] = np.count_nonzero(tokens, axis=1)
    return features
