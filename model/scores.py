"""How good predictions [n, outputs] are. A score that is undefined is left out, never 0."""

import numpy as np

from .arrays import Array
from .data.schema import TaskName

_SMALLEST_PROBABILITY = 1e-15


def loss_name(task: TaskName) -> str:
    return "rmse" if task == "regression" else "log_loss"


def event_losses(task: TaskName, predictions: Array, labels: Array) -> Array:
    """Each event's squared error or log loss."""
    if task == "regression":
        return (predictions[:, 0] - labels) ** 2
    if task == "binary":
        likelihood = np.where(labels == 1, predictions[:, 0], 1 - predictions[:, 0])
    else:
        likelihood = predictions[np.arange(len(labels)), labels.astype(int)]
    return -np.log(np.maximum(likelihood, _SMALLEST_PROBABILITY))


def loss(task: TaskName, predictions: Array, labels: Array, weights: Array | None = None) -> float:
    """RMSE or log loss."""
    mean = float(np.average(event_losses(task, predictions, labels), weights=weights))
    return mean**0.5 if task == "regression" else mean


def score(task: TaskName, predictions: Array, labels: Array, weights: Array | None = None) -> dict[str, float]:
    """Rows without a label, a prediction or any weight do not count."""
    weights = np.ones(len(labels)) if weights is None else weights
    counted = (weights > 0) & ~np.isnan(labels) & ~np.isnan(predictions[:, 0])
    predictions, labels, weights = predictions[counted], labels[counted], weights[counted]
    if not len(labels):
        return {}
    scores = {loss_name(task): loss(task, predictions, labels, weights)}
    if task == "multiclass":
        scores["accuracy"] = float(np.average(predictions.argmax(axis=1) == labels, weights=weights))
    if task == "binary" and labels.min() < labels.max():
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


def r_squared(estimate: Array, truth: Array) -> float | None:
    """The share of `truth`'s variance that `estimate` explains, or None if it has none."""
    variance = float(truth.astype(np.float64).var(axis=0).sum())
    return 1 - float(((estimate - truth) ** 2).mean(axis=0).sum()) / variance if variance > 1e-12 else None
