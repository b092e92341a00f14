"""The backtest's peer, and what most users run today: LightGBM with native categoricals, retrained now and then.

The streamed rows are those after the warm-up, the table's first rows. A token is the hash of a word or a list's item.
"""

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

RETRAININGS = 20  # along the stream. More would keep the peer fresher, and each costs two fits
_COUNTED_TOKENS = 250  # of each text or list. More would tell the peer more, and each is a column in memory
_MAX_ROUNDS = 1000  # only a bound: early stopping decides
_PATIENCE_ROUNDS = 30  # without a gain on the latest rows, before it stops
_PARAMETERS = {
    "num_leaves": 63,
    "learning_rate": 0.08,
    "verbosity": -1,
    "deterministic": True,
    "force_col_wise": True,
    "feature_pre_filter": False,
}


def retrained_lightgbm(
    replay: Replay, observer: Observer, seed: int = 0, times: int = RETRAININGS, **overrides: Any
) -> Array:
    """The peer's predictions [streamed rows, outputs]. `overrides` are LightGBM's parameters.

    The stream is cut into `times` stretches. Each is predicted by a new model, which is trained on the rows whose
    labels are known at its start, or on as many of the latest as memory holds.
    """
    rows = replay.rows

    def known_before(row: int) -> Array:
        return replay.known_before(row)[-replay.memory_rows :]

    task = Task.fit(replay.schema, rows[known_before(replay.warmup)])
    labels = rows.labels if task.classifies else task.targets(rows)[:, 0]
    weighted = bool(replay.schema.weight or replay.schema.exposure)
    categorical = (rows.numbers.shape[1] + np.arange(rows.categories.shape[1])).tolist()
    parameters = task.loss.objective(task.outputs) | _PARAMETERS | {"seed": seed}

    edges = np.unique(np.linspace(replay.warmup, len(rows), times + 1).astype(int)).tolist()
    predictions = []
    for start, stop in observer.track_all("Retrained LightGBM", list(itertools.pairwise(edges))):
        known = known_before(start)
        features = _features(rows[np.append(known, np.arange(start, stop))], len(known))
        weights = task.weights(rows[known]) + 1e-9 if weighted else None  # so that they are never all 0
        parameters |= monotone_constraints(task, features.shape[1]) | overrides
        booster = _fit(parameters, features[: len(known)], labels[known], weights, categorical)
        margins = np.asarray(booster.predict(features[len(known) :], raw_score=True))
        predictions.append(task.predictions(margins.reshape(stop - start, -1), rows[start:stop]))
    return np.concatenate(predictions)


def _fit(
    parameters: dict[str, Any], features: Array, labels: Array, weights: Array | None, categorical: list[int]
) -> lightgbm.Booster:
    """Train on all these rows, for as many rounds as early stopping on their latest tenth has found best."""

    def dataset(span: slice, reference: lightgbm.Dataset | None = None) -> lightgbm.Dataset:
        chosen_weights = None if weights is None else weights[span]
        return lightgbm.Dataset(
            features[span], labels[span], reference, chosen_weights, categorical_feature=categorical
        )

    cut = len(labels) * 9 // 10
    earlier = dataset(slice(cut))
    latest = dataset(slice(cut, None), reference=earlier)
    stopping = lightgbm.early_stopping(_PATIENCE_ROUNDS, verbose=False)
    rounds = lightgbm.train(parameters, earlier, _MAX_ROUNDS, [latest], callbacks=[stopping]).best_iteration
    return lightgbm.train(parameters, dataset(slice(None)), max(rounds, 1))


def _features(rows: Rows, training_rows: int) -> Array:
    """[n, features]: the numbers, the categories' codes, and counts of the tokens that the first rows hold most."""
    columns = [rows.numbers]
    columns += [_codes(hashes) for hashes in rows.categories.T]
    if rows.tokens is not None:
        columns += [_token_counts(tokens, training_rows) for tokens in rows.tokens.swapaxes(0, 1)]
    return np.column_stack(columns)


def _codes(hashes: Array) -> Array:
    """Number a column's categories in order of first sight, so that later rows do not change earlier rows' codes."""
    _, first_rows, category_of_row = np.unique(hashes, return_index=True, return_inverse=True)
    code_of_category = first_rows.argsort().argsort()
    return code_of_category[category_of_row].astype(np.float32)


def _token_counts(tokens: Array, training_rows: int) -> Array:
    """A bag of words for one text or list column, whose `tokens` [n, max tokens] are padded with 0.

    Returns [n, common + 1]: how often a row holds each token that is common in the first `training_rows`, and then how
    many tokens it has.
    """
    training = tokens[:training_rows]
    seen, counts = np.unique(training[training > 0], return_counts=True)
    common = np.sort(seen[np.argsort(-counts, kind="stable")[:_COUNTED_TOKENS]])
    rows, places = np.nonzero(np.isin(tokens, common))
    features = np.zeros((len(tokens), len(common) + 1), np.float32)
    np.add.at(features, (rows, common.searchsorted(tokens[rows, places])), 1)
    features[:, -1] = np.count_nonzero(tokens, axis=1)
    return features
