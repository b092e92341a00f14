"""How good predictions [n, outputs] are. A score that is undefined is left out, never 0."""

import numpy as np

from .arrays import Array
from .losses import Loss, loss_for


def mean_loss(loss: Loss, predictions: Array, labels: Array, weights: Array | None = None) -> float:
    """As `loss.metric`, such as the RMSE."""
    return float(np.average(loss.event_losses(predictions, labels), weights=weights)) ** loss.power


def score(loss: Loss, predictions: Array, labels: Array, weights: Array | None = None) -> dict[str, float]:
    """Rows without a label, a prediction or any weight do not count."""
    weights = np.ones(len(labels)) if weights is None else weights
    counted = (weights > 0) & ~np.isnan(labels) & ~np.isnan(predictions[:, 0])
    predictions, labels, weights = predictions[counted], labels[counted], weights[counted]
    if not len(labels):
        return {}
    scores = {loss.metric: mean_loss(loss, predictions, labels, weights)}
    if loss.log_link:
        scores["rmse"] = mean_loss(loss_for("regression"), predictions, labels, weights)
    elif predictions.shape[1] > 1:
        scores["accuracy"] = float(np.average(predictions.argmax(axis=1) == labels, weights=weights))
    elif "binary" in loss.tasks and labels.min() < labels.max():
        scores |= _ranking(predictions[:, 0], labels, weights)
    return scores


def _ranking(probabilities: Array, labels: Array, weights: Array) -> dict[str, float]:
    """The area under the ROC curve, and that under the precision-recall curve as average precision."""
    _, level = np.unique(-probabilities, return_inverse=True)
    positives, negatives = np.bincount(level, weights * labels), np.bincount(level, weights * (1 - labels))
    above = positives.cumsum() - positives / 2  # a tie counts half
    precision = positives.cumsum() / (positives + negatives).cumsum()
    return {
        "auc": float(negatives @ above / (positives.sum() * negatives.sum())),
        "pr_auc": float(positives @ precision / positives.sum()),
    }


def quantile_scores(quantiles: dict[str, Array], labels: Array, weights: Array) -> dict[str, float]:
    """For each level, the pinball loss, and the share of the labels that are at or below its bounds."""
    counted, scores = (weights > 0) & ~np.isnan(labels), {}
    for level, bounds in quantiles.items() if counted.any() else ():
        excess = (labels - bounds)[counted]
        scores[f"pinball_{level}"] = float((excess * (float(level) - (excess <= 0))).mean())
        scores[f"coverage_{level}"] = float((excess <= 0).mean())
    return scores


def r_squared(estimate: Array, truth: Array) -> float | None:
    """The share of `truth`'s variance that `estimate` explains, or None if it has none."""
    variance = float(truth.astype(np.float64).var(axis=0).sum())
    return 1 - float(((estimate - truth) ** 2).mean(axis=0).sum()) / variance if variance > 1e-12 else None
