"""The backtest's peer, and what most users run today: LightGBM with native categoricals, retrained now and then.

The streamed rows are those after the warm-up, the table's first rows. A token is the hash of a word or a list's item.
A row is known once its label has come, and settled once any outcome would have: see `settled.py`.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from ...bootstrap.report import Observer
from ...learner.training.lightgbm_import import lightgbm
from ...learner.training.teacher import monotone_constraints
from ...model.arrays import Array
from ...model.data.schema import Rows
from ...model.losses import loss_of
from ...model.task import Task
from .replay import Replay
from .settled import settled_among

RETRAININGS = 20  # along the stream. More would keep the peer fresher, and each costs two fits
_LEAST_UNSETTLED_SHARE = 0.01  # of the known rows. Fewer hardly bias a model, and are not worth a second fit
_LEAST_SETTLED_ROWS = 100  # with fewer, early stopping would rest on under ten rows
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


class Peer(NamedTuple):
    predictions: Array  # [streamed rows, outputs]
    note: str = ""  # which rows it learned from, if there was a choice


def best_lightgbm(replay: Replay, observer: Observer, seed: int = 0, times: int = RETRAININGS) -> Peer:
    """LightGBM retrained on the known rows or on only the settled ones, whichever has the lower loss on the stream.

    The known rows are fresher, but where one outcome is reported sooner than another, the young ones are biased.
    """
    on_known = retrained_lightgbm(replay, observer, seed, times)
    on_settled = _retrained_on_settled(replay, observer, seed, times, on_known)
    if on_settled is None:
        return Peer(on_known)
    loss = loss_of(replay.schema)
    known_loss = replay.score(on_known).get(loss.metric)
    settled_loss = replay.score(on_settled).get(loss.metric)
    if known_loss is None or settled_loss is None:  # no streamed row has a label
        return Peer(on_known)
    known = "all rows whose label had come"
    settled = "only settled rows, old enough for any outcome to be known"
    note = "Retrained LightGBM learned from {}: its {} is {:.4g}, and would be {:.4g} from {}."
    if settled_loss < known_loss:
        return Peer(on_settled, note.format(settled, loss.title, settled_loss, known_loss, known))
    return Peer(on_known, note.format(known, loss.title, known_loss, settled_loss, settled))


def retrained_lightgbm(
    replay: Replay, observer: Observer, seed: int = 0, times: int = RETRAININGS, **overrides: Any
) -> Array:
    """Predictions [streamed rows, outputs] from the known rows. `overrides` are LightGBM's parameters.

    The stream is cut into `times` stretches. Each is predicted by a new model, which is trained on the rows whose
    labels are known at its start, or on as many of the latest as memory holds.
    """
    trainer = _Trainer(replay, seed, overrides)
    predictions = []
    for span in observer.track_all("Retrained LightGBM", retraining_spans(replay, times)):
        predictions.append(trainer.predict(_latest_known(replay, span.start), span))
    return np.concatenate(predictions)


def _retrained_on_settled(replay: Replay, observer: Observer, seed: int, times: int, on_known: Array) -> Array | None:
    """As `retrained_lightgbm`, from the settled rows. None if they are never worth a fit of their own.

    A stretch for which they are not keeps the predictions of `on_known`.
    """
    has_default_label = replay.true_labels is not None  # then a row is not known before its wait has ended
    if replay.event_times is None or has_default_label:
        return None
    trainer = _Trainer(replay, seed, {})
    predictions = on_known.copy()
    differs = False
    for span in observer.track_all("LightGBM on settled rows", retraining_spans(replay, times)):
        known = _latest_known(replay, span.start)
        settled = settled_among(replay, known, span.start)
        if _LEAST_SETTLED_ROWS <= len(settled) <= (1 - _LEAST_UNSETTLED_SHARE) * len(known):
            predictions[span.start - replay.warmup : span.stop - replay.warmup] = trainer.predict(settled, span)
            differs = True
    return predictions if differs else None


def retraining_spans(replay: Replay, times: int = RETRAININGS) -> list[slice]:
    """The table's rows that each of a rival's `times` fits predicts."""
    edges = np.unique(np.linspace(replay.warmup, len(replay.rows), times + 1).astype(int)).tolist()
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def _latest_known(replay: Replay, row: int) -> Array:
    """The numbers of the rows that are known when `row` arrives, or of as many of the latest as memory holds."""
    return replay.known_before(row)[-replay.memory_rows :]


class _Trainer:
    """Fits LightGBM to any of a table's rows, for the task that the warm-up shows."""

    def __init__(self, replay: Replay, seed: int, overrides: dict[str, Any]) -> None:
        rows = replay.rows
        task = Task.fit(replay.schema, rows[_latest_known(replay, replay.warmup)])
        self._rows = rows
        self._task = task
        self._labels = rows.labels if task.classifies else task.targets(rows)[:, 0]
        self._weighted = bool(replay.schema.weight or replay.schema.exposure)
        self._categorical = (rows.numbers.shape[1] + np.arange(rows.categories.shape[1])).tolist()
        self._parameters = task.loss.objective(task.outputs) | _PARAMETERS | {"seed": seed}
        self._overrides = overrides

    def predict(self, training: Array, span: slice) -> Array:
        """Predictions [rows, outputs] for the rows in `span`, by a new model of the rows numbered in `training`."""
        rows = self._rows
        task = self._task
        count = len(training)
        features = _features(rows[np.append(training, np.arange(span.start, span.stop))], count)
        weights = task.weights(rows[training]) + 1e-9 if self._weighted else None  # so that they are never all 0
        parameters = self._parameters | monotone_constraints(task, features.shape[1]) | self._overrides
        booster = _fit(parameters, features[:count], self._labels[training], weights, self._categorical)
        margins = np.asarray(booster.predict(features[count:], raw_score=True))
        return task.predictions(margins.reshape(span.stop - span.start, -1), rows[span])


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
