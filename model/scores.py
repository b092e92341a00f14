"""How good predictions [n, outputs] are. A score that is undefined is left out, never 0."""

import numpy as np

from .arrays import Array
from .losses import Loss, loss_for

_NO_VARIANCE = 1e-12  # a variance below this is rounding


def mean_loss(loss: Loss, predictions: Array, labels: Array, weights: Array | None = None) -> float:
    """The weighted mean loss in the form that is reported, such as the RMSE for the squared loss."""
    return float(np.average(loss.event_losses(predictions, labels), weights=weights)) ** loss.power


def score(loss: Loss, predictions: Array, labels: Array, weights: Array | None = None) -> dict[str, float]:
    """The mean loss and the task's other usual metrics, by name.

    Rows that lack a label, a prediction or weight are left out.
    """
    weights = np.ones(len(labels)) if weights is None else weights
    counted = (weights > 0) & ~np.isnan(labels) & ~np.isnan(predictions[:, 0])
    predictions = predictions[counted]
    labels = labels[counted]
    weights = weights[counted]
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
    _, ranks = np.unique(-probabilities, return_inverse=True)  # from the likeliest; ties share a rank
    positives = np.bincount(ranks, weights * labels)
    negatives = np.bincount(ranks, weights * (1 - labels))
    positives_above = positives.cumsum() - positives / 2  # a tie counts half
    precision = positives.cumsum() / (positives + negatives).cumsum()
    return {
        "auc": float(negatives @ positives_above / (positives.sum() * negatives.sum())),
        "pr_auc": float(positives @ precision / positives.sum()),
    }


def quantile_scores(quantiles: dict[str, Array], labels: Array, weights: Array) -> dict[str, float]:
    """For each quantile level, such as "0.9": the pinball loss, and the share of labels at or below the quantile.

    Rows without a label or any weight are left out, and the others count alike.
    """
    counted = (weights > 0) & ~np.isnan(labels)
    if not counted.any():
        return {}
    scores = {}
    for level, predicted in quantiles.items():
        excess = (labels - predicted)[counted]
        covered = excess <= 0
        slopes = np.where(covered, float(level) - 1, float(level))
        scores[f"pinball_{level}"] = float((excess * slopes).mean())
        scores[f"coverage_{level}"] = float(covered.mean())
    return scores


def r_squared(estimate: Array, truth: Array) -> float | None:
    """The share of `truth`'s variance that `estimate` explains, or None if it has none."""
    variance = float(truth.astype(np.float64).var(axis=0).sum())
    if variance > _NO_VARIANCE:
        return 1 - float(((estimate - truth) ** 2).mean(axis=0).sum()) / variance
    return None
