"""The backtest's plainest rival: the mean of the labels that are known so far, which reads no feature."""

import numpy as np

from ...model.arrays import Array
from .replay import Replay
from .retrained import retraining_spans

_PRIOR_ROWS = 0.5  # of each class (Jeffreys' prior), so that a class which has not come yet is not impossible


def constant_predictions(replay: Replay) -> Array:
    """[streamed rows, outputs], refreshed whenever LightGBM is retrained. With exposures, the rate is constant."""
    predictions = []
    for span in retraining_spans(replay):
        mean = _mean_label(replay, replay.known_before(span.start))
        predictions.append(np.tile(mean, (span.stop - span.start, 1)))
    exposures = replay.stream.exposures
    if exposures is None:
        return np.concatenate(predictions)
    return np.concatenate(predictions) * exposures[:, None]


def _mean_label(replay: Replay, known: Array) -> Array:
    """[outputs]: the weighted mean of the rows numbered in `known`, for a unit of exposure, or the classes' shares."""
    rows = replay.rows
    labels = rows.labels[known]
    weights = rows.weights[known] + 1e-9  # so that they are never all 0
    if replay.schema.task == "multiclass":
        counts = np.bincount(labels.astype(int), weights / weights.mean(), len(replay.schema.classes)) + _PRIOR_ROWS
        return counts / counts.sum()
    total_exposure = weights.sum() if rows.exposures is None else weights @ rows.exposures[known]
    return np.array([weights @ labels / total_exposure])
