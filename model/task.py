"""The three tasks: what the model's raw scores are fitted to, and how they become predictions."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .arrays import Array
from .data.schema import Rows, Schema, TaskName
from .losses import Loss, loss_for

_LARGEST_TARGET = 1e6  # in standard deviations; its square fits a float32
_LARGEST_WEIGHT = 1e4  # in mean weights
_LARGEST_SURPRISE = 10.0
_RARE = 0.02
_FEW_ROWS = 50


@dataclass(frozen=True)
class Task:
    """Scores, targets and predictions are all [n, outputs]. Regression learns the standardised label."""

    name: TaskName
    outputs: int = 1
    label_mean: float = 0.0
    label_scale: float = 1.0
    mean_weight: float = 1.0
    common_class: int = 0
    rare_share: float = 0.0  # of the table's rows that were of any other class, if those were rare; else 0
    zero_share: float = 0.0  # of a regression's table, whose label was exactly 0
    usual_weight: float = 0.0  # in a table that had weights, before any negatives were sampled out
    heaviest_weight: float = 0.0  # that is believed
    loss_name: str = ""  # by default the first of `LOSSES` that suits it

    @classmethod
    def fit(cls, schema: Schema, rows: Rows) -> "Task":
        outputs, weight = len(schema.classes) if schema.task == "multiclass" else 1, float(rows.weights.mean()) or 1.0
        task = cls(schema.task, outputs, mean_weight=weight, loss_name=loss_for(schema.task).name)
        if not task.loss.free_variance:
            return task
        return replace(task, label_mean=float(rows.labels.mean()), label_scale=float(rows.labels.std()) or 1.0)

    def with_rarity(self, labels: Array) -> "Task":
        """This task, with a note of it if one class has nearly all of `labels`, or of how many amounts are 0."""
        if not self.classifies:
            return replace(self, zero_share=float(np.mean(labels == 0)))
        counts = np.bincount(labels.astype(int))
        others = 1 - float(counts.max()) / len(labels)
        return replace(self, common_class=int(counts.argmax()), rare_share=others) if 0 < others < _RARE else self

    def with_weight_bound(self, weights: Array) -> "Task":
        """This task, with a bound that all but a few of the table's `weights` keep well within."""
        few = min(_FEW_ROWS, len(weights) // 100)
        heaviest = 4 * float(np.partition(weights, -1 - few)[-1 - few])
        return replace(self, usual_weight=float(np.minimum(weights, heaviest).mean()), heaviest_weight=heaviest)

    @cached_property
    def loss(self) -> Loss:
        return loss_for(self.name, self.loss_name)

    @property
    def classifies(self) -> bool:
        return self.name != "regression"

    def is_rare(self, labels: Array) -> Array:
        return (labels != self.common_class) & bool(self.rare_share)

    def of_common_class(self, chances: Array) -> Array:
        """[n], from targets or from predictions."""
        if self.name == "multiclass":
            return chances[:, self.common_class]
        return chances[:, 0] if self.common_class else 1 - chances[:, 0]

    def targets(self, labels: Array) -> Array:
        if self.name == "multiclass":
            return (labels[:, None] == np.arange(self.outputs)).astype(np.float32)
        standardised = (labels[:, None] - self.label_mean) / self.label_scale
        return standardised.clip(-_LARGEST_TARGET, _LARGEST_TARGET).astype(np.float32)

    def clipped_targets(self, labels: Array, predictions: Array) -> Array:
        """As `targets`, with a lone absurd value pulled towards its prediction. A shift of many passes."""
        targets = self.targets(labels)
        if self.classifies:
            return targets
        expected = self.targets(predictions[:, 0])
        surprises = np.sort(np.abs(targets - expected), axis=0)
        usual = surprises[len(targets) * 3 // 4, 0] if len(targets) > 10 else 0.0
        limit = np.float32(_LARGEST_SURPRISE * max(1.0, usual))
        return targets.clip(expected - limit, expected + limit)

    def weights(self, weights: Array) -> Array:
        return np.minimum(weights / self.mean_weight, _LARGEST_WEIGHT)

    def unsampled_weights(self, weights: Array) -> Array:
        """For a stage that sees every event. `mean_weight` is of those that negative sampling has kept."""
        return np.minimum(weights / (self.usual_weight or 1.0), _LARGEST_WEIGHT)

    def link(self, scores: Array) -> Array:
        """The expected target: sigmoid, softmax or identity."""
        return self.loss.expected(scores)

    def losses(self, scores: Array, targets: Array) -> Array:
        """[n]: the log loss, or the squared error of the standardised label."""
        labels = targets.argmax(axis=1) if self.outputs > 1 else targets[:, 0]
        return self.loss.event_losses(self.link(scores), labels)

    def predictions(self, scores: Array) -> Array:
        """Probabilities, or the value in the label's own units."""
        return self.link(scores) * self.label_scale + self.label_mean
