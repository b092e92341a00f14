"""How good predictions [n, outputs] are. A score that is undefined is left out, never 0."""

import numpy as np

from .arrays import Array
from .schema import TaskName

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


def loss(task: TaskName, predictions: Array, labels: Array) -> float:
    """RMSE or log loss."""
    mean = float(event_losses(task, predictions, labels).mean())
    return mean**0.5 if task == "regression" else mean


def score(task: TaskName, predictions: Array, labels: Array) -> dict[str, float]:
    if not len(labels):
        return {}
    scores = {loss_name(task): loss(task, predictions, labels)}
    if task == "multiclass":
        scores["accuracy"] = float((predictions.argmax(axis=1) == labels).mean())
    if task == "binary" and labels.min() < labels.max():
        scores["auc"] = _auc(predictions[:, 0], labels)
    return scores


def _auc(probabilities: Array, labels: Array) -> float:
    _, level = np.unique(probabilities, return_inverse=True)
    positives, negatives = np.bincount(level, labels), np.bincount(level, 1 - labels)
    beaten = negatives.cumsum() - negatives / 2  # a tie counts half
    return float(positives @ beaten / (positives.sum() * negatives.sum()))


def r_squared(estimate: Array, truth: Array) -> float | None:
    """The share of `truth`'s variance that `estimate` explains, or None if it has none."""
    variance = float(truth.astype(np.float64).var(axis=0).sum())
    return 1 - float(((estimate - truth) ** 2).mean(axis=0).sum()) / variance if variance > 1e-12 else None
