"""The three tasks: what the model's raw scores are fitted to, and how they become predictions."""

from dataclasses import dataclass

import numpy as np

from .arrays import Array
from .schema import Schema, TaskName

# In standard deviations. One absurd label must not overflow the optimiser's squared gradients.
_LARGEST_TARGET = 1000.0


@dataclass(frozen=True)
class Task:
    """Scores, targets and predictions are all [n, outputs]. Regression learns the standardised label."""

    name: TaskName
    outputs: int = 1
    label_mean: float = 0.0
    label_scale: float = 1.0

    @classmethod
    def fit(cls, schema: Schema, labels: Array) -> "Task":
        if schema.task == "regression":
            return cls("regression", 1, float(labels.mean()), float(labels.std()) or 1.0)
        return cls(schema.task, len(schema.classes) if schema.task == "multiclass" else 1)

    def targets(self, labels: Array) -> Array:
        if self.name == "multiclass":
            return (labels[:, None] == np.arange(self.outputs)).astype(np.float32)
        standardised = (labels[:, None] - self.label_mean) / self.label_scale
        return standardised.clip(-_LARGEST_TARGET, _LARGEST_TARGET).astype(np.float32)

    def link(self, scores: Array) -> Array:
        """The expected target: sigmoid, softmax or identity."""
        scores = scores.astype(np.float64)
        if self.name == "binary":
            return np.exp(-np.logaddexp(0, -scores))
        if self.name == "multiclass":
            odds = np.exp(scores - scores.max(axis=1, keepdims=True))
            return odds / odds.sum(axis=1, keepdims=True)
        return scores

    def predictions(self, scores: Array) -> Array:
        """Probabilities, or the value in the label's own units."""
        return self.link(scores) * self.label_scale + self.label_mean
