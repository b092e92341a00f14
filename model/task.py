"""The three tasks: what the model's raw scores are fitted to, and how they become predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .arrays import Array
from .data.schema import Rows, Schema, TaskName
from .losses import Loss, largest_surprise, loss_for, loss_of

_LARGEST_TARGET = 1e6  # in standard deviations; its square fits a float32
_SMALLEST_RATE = 1e-6  # in mean labels; LightGBM refuses counts that are all 0
_LARGEST_WEIGHT = 1e4  # in mean weights
_LARGEST_SURPRISE = 10.0
_LEAST_UNEXPLAINED = 0.1  # of the dispersion, since a stream drifts from its table
_RARE = 0.02
_FEW_ROWS = 50


@dataclass(frozen=True)
class Task:
    """Scores, targets and predictions are all [n, outputs].

    A regression's target is its standardised label. Under a log link it is the label for a unit of exposure, over its
    mean, and an event weighs as much as its exposure.
    """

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
    dispersion: float = 1.0
    nonnegative: bool = False  # a regression's label has never been negative
    directions: Sequence[int] = ()  # for each numeric column 1, -1 or 0, if any is monotone

    @classmethod
    def fit(cls, schema: Schema, rows: Rows) -> "Task":
        outputs, loss = len(schema.classes) if schema.task == "multiclass" else 1, loss_of(schema)
        weight = float((rows.weights * _exposures(rows)).mean()) or 1.0
        directions = [schema.monotone.get(name, 0) for name in schema.numeric] if schema.monotone else []
        task = cls(schema.task, outputs, mean_weight=weight, loss_name=loss.name, directions=directions)
        if not loss.free_variance:
            return task
        task = replace(task, nonnegative=bool(rows.labels.min() >= 0))
        if not loss.log_link:
            return replace(task, label_mean=float(rows.labels.mean()), label_scale=float(rows.labels.std()) or 1.0)
        task = replace(task, label_scale=float((rows.weights * rows.labels).mean()) / weight or 1.0)
        return replace(task, dispersion=float((task.weights(rows) * (task.targets(rows)[:, 0] - 1) ** 2).mean()) or 1.0)

    def with_dispersion(self, scores: Array, targets: Array, weights: Array) -> "Task":
        """This task, with the dispersion that is left around `scores`, if its loss has one."""
        if not self.loss.log_link:
            return self
        expected, targets = self.loss.expected(scores)[:, 0], targets[:, 0]
        pearson = self.loss.gradient(expected, targets) ** 2 / self.loss.curvature(expected, expected)
        share = np.clip((weights * pearson).mean(), _LEAST_UNEXPLAINED, 1)
        return replace(self, dispersion=float(share * self.dispersion))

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
        return loss_for(self.name, self.loss_name)._replace(dispersion=self.dispersion)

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

    def targets(self, rows: Rows) -> Array:
        if self.name == "multiclass":
            return (rows.labels[:, None] == np.arange(self.outputs)).astype(np.float32)
        if self.name == "binary":
            return rows.labels[:, None].astype(np.float32)
        least = _SMALLEST_RATE if self.loss.log_link else -_LARGEST_TARGET
        return self.scaled(rows.labels[:, None], rows).clip(least, _LARGEST_TARGET).astype(np.float32)

    def scaled(self, values: Array, rows: Rows) -> Array:
        """The labels or predictions of `rows`, in the unit of the targets."""
        rates = values if rows.exposures is None else values / rows.exposures[:, None]
        return (rates - self.label_mean) / self.label_scale

    def clipped_targets(self, rows: Rows, predictions: Array) -> Array:
        """As `targets`, with a lone absurd value pulled towards its prediction. A shift of many passes."""
        targets = self.targets(rows)
        if self.classifies:
            return targets
        expected = self.scaled(predictions, rows).clip(-_LARGEST_TARGET, _LARGEST_TARGET).astype(np.float32)
        surprises = np.sort(np.abs(targets - expected), axis=0)
        usual = surprises[len(targets) * 3 // 4, 0] if len(targets) > 10 else 0.0
        least = _LARGEST_SURPRISE
        if self.loss.log_link:
            least = largest_surprise(self.loss, expected, self.weights(rows)[:, None])
        limit = np.maximum(least, _LARGEST_SURPRISE * usual).astype(np.float32)
        return targets.clip(expected - limit, expected + limit)

    def weights(self, rows: Rows, weights: Array | None = None) -> Array:
        """`weights` stand in for the rows' own."""
        weights = rows.weights if weights is None else weights
        return np.minimum(weights * (_exposures(rows) / self.mean_weight), _LARGEST_WEIGHT)

    def unsampled_weights(self, weights: Array) -> Array:
        """For a stage that sees every event. `mean_weight` is of those that negative sampling has kept."""
        return np.minimum(weights / (self.usual_weight or 1.0), _LARGEST_WEIGHT)

    def losses(self, scores: Array, targets: Array) -> Array:
        """[n], in the unit of the targets."""
        labels = targets.argmax(axis=1) if self.outputs > 1 else targets[:, 0]
        return self.loss.event_losses(self.loss.expected(scores), labels)

    def predictions(self, scores: Array, rows: Rows | None = None) -> Array:
        """Probabilities, or the value in the label's own units: for the exposures of `rows`, or else for 1."""
        if self.classifies:
            return self.loss.expected(scores)
        values = self.loss.expected(scores) * self.label_scale + self.label_mean
        if rows is not None and rows.exposures is not None:
            values *= rows.exposures[:, None]
        return np.maximum(values, 0) if self.nonnegative else values


def _exposures(rows: Rows) -> Array | float:
    return 1.0 if rows.exposures is None else rows.exposures
