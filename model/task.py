"""The three tasks: what the model's raw scores are fitted to, and how they become predictions.

A label is in the user's unit. A target is what the parts learn in its place: 0 or 1 for each class, or a regression's
label on a standard scale. A score is a raw output, which the loss's link turns into an expected target. An exposure is
the time or the size over which a count was taken. A `Task` is fitted to the bootstrap's table, and saved in a version.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .arrays import Array
from .data.schema import Rows, Schema, TaskName
from .losses import Loss, largest_surprise, loss_for, loss_of

_LARGEST_TARGET = 1e6  # in standard deviations; its square fits a float32
_SMALLEST_RATE = 1e-6  # in mean labels; LightGBM refuses counts that are all 0
_LARGEST_WEIGHT = 1e4  # in mean weights, so that an absurd weight cannot overflow an update
_LEAST_UNEXPLAINED = 0.1  # of the dispersion, since a stream drifts from its table
_RARE_SHARE = 0.02  # of the rows. Below it the minority classes are sampled more often, and judged over more events

# A label is clipped this many standard deviations, or usual errors, from its prediction. Fewer would bias a long tail.
_LARGEST_SURPRISE = 10.0
_MIN_ROWS_FOR_USUAL_ERROR = 11  # in a smaller batch, a few absurd labels would set the usual error

# No weight is believed above a multiple of the table's heavy rows. Those are found below a few that may be mistakes.
_MAX_OUTLYING_WEIGHTS = 50  # rows
_ROWS_PER_OUTLYING_WEIGHT = 100  # in a small table, so that the heavy rows are its 99th percentile
_WEIGHT_HEADROOM = 4  # times the heavy rows' weight


def monotone_directions(schema: Schema) -> list[int]:
    """For each numeric column 1, -1 or 0, as `Task.directions` has them. Empty if no column is monotone."""
    return [schema.monotone.get(name, 0) for name in schema.numeric] if schema.monotone else []


@dataclass(frozen=True)
class Task:
    """Scores, targets and predictions are all [n, outputs].

    A regression's target is its standardised label. Under a log link it is the label for a unit of exposure, over its
    mean, and an event weighs as much as its exposure.
    """

    name: TaskName
    outputs: int = 1
    label_mean: float = 0.0  # a regression's target is (label - label_mean) / label_scale
    label_scale: float = 1.0
    mean_weight: float = 1.0  # of the table's rows, times their exposures
    common_class: int = 0  # the majority, if the others are rare
    rare_share: float = 0.0  # of the table's rows that were of any other class, if those were rare; else 0
    zero_share: float = 0.0  # of a regression's table, whose label was exactly 0
    usual_weight: float = 0.0  # in a table that had weights, before any negatives were sampled out
    heaviest_weight: float = 0.0  # that is believed
    loss_name: str = ""  # by default the first of `LOSSES` that suits it
    dispersion: float = 1.0  # the targets' variance, under a log link
    nonnegative: bool = False  # a regression's label has never been negative
    directions: Sequence[int] = ()  # for each numeric column 1, -1 or 0, if any is monotone

    @classmethod
    def fit(cls, schema: Schema, rows: Rows) -> "Task":
        """The task of a model for this table: its loss, and the scales of its labels and weights."""
        loss = loss_of(schema)
        outputs = len(schema.classes) if schema.task == "multiclass" else 1
        mean_weight = float((rows.weights * _exposures(rows)).mean()) or 1.0
        directions = monotone_directions(schema)
        task = cls(schema.task, outputs, mean_weight=mean_weight, loss_name=loss.name, directions=directions)
        if not loss.free_variance:
            return task
        task = replace(task, nonnegative=bool(rows.labels.min() >= 0))
        if not loss.log_link:
            return replace(task, label_mean=float(rows.labels.mean()), label_scale=float(rows.labels.std()) or 1.0)
        mean_rate = float((rows.weights * rows.labels).mean()) / mean_weight
        task = replace(task, label_scale=mean_rate or 1.0)
        squared_deviations = (task.targets(rows)[:, 0] - 1) ** 2  # the mean target is 1
        variance = float((task.weights(rows) * squared_deviations).mean())
        return replace(task, dispersion=variance or 1.0)

    def with_dispersion(self, scores: Array, targets: Array, weights: Array) -> "Task":
        """This task, with the dispersion that is left around `scores` (Pearson's estimate), if its loss has one."""
        if not self.loss.log_link:
            return self
        expected = self.loss.expected(scores)[:, 0]
        squared_residuals = self.loss.gradient(expected, targets[:, 0]) ** 2 / self.loss.curvature(expected, expected)
        unexplained = np.clip((weights * squared_residuals).mean(), _LEAST_UNEXPLAINED, 1)
        return replace(self, dispersion=float(unexplained * self.dispersion))

    def with_rarity(self, labels: Array) -> "Task":
        """This task, with a note of it if one class has nearly all of `labels`, or of how many amounts are 0."""
        if not self.classifies:
            return replace(self, zero_share=float(np.mean(labels == 0)))
        counts = np.bincount(labels.astype(int))
        minority_share = 1 - float(counts.max()) / len(labels)
        if 0 < minority_share < _RARE_SHARE:
            return replace(self, common_class=int(counts.argmax()), rare_share=minority_share)
        return self

    def with_weight_bound(self, weights: Array) -> "Task":
        """This task, with a bound that all but a few of the table's `weights` keep well within."""
        outliers = min(_MAX_OUTLYING_WEIGHTS, len(weights) // _ROWS_PER_OUTLYING_WEIGHT)
        rank = len(weights) - 1 - outliers
        bound = _WEIGHT_HEADROOM * float(np.partition(weights, rank)[rank])
        return replace(self, usual_weight=float(np.minimum(weights, bound).mean()), heaviest_weight=bound)

    @cached_property
    def loss(self) -> Loss:
        return loss_for(self.name, self.loss_name)._replace(dispersion=self.dispersion)

    @property
    def classifies(self) -> bool:
        return self.name != "regression"

    def is_rare(self, labels: Array) -> Array:
        """bool [n]: which labels are of a rare class. None is, in a task without one."""
        if not self.rare_share:
            return np.zeros(np.shape(labels), bool)
        return labels != self.common_class

    def of_common_class(self, chances: Array) -> Array:
        """The probability [n] of the majority class, from targets or from predictions."""
        if self.name == "multiclass":
            return chances[:, self.common_class]
        return chances[:, 0] if self.common_class else 1 - chances[:, 0]

    def rare_chances(self, predictions: Array) -> Array:
        """[n]: each event's predicted chance of a rare class, but no less than that of an average event."""
        return np.maximum(1 - self.of_common_class(predictions), self.rare_share)

    def targets(self, rows: Rows) -> Array:
        """float32 [n, outputs]: what the parts learn for the labels of `rows`."""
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
        """The rows' targets [n, outputs], with a regression's lone absurd value pulled towards its prediction.

        The limit grows with the batch's usual error, so a shift of many labels passes.
        """
        targets = self.targets(rows)
        if self.classifies:
            return targets
        expected = self.scaled(predictions, rows).clip(-_LARGEST_TARGET, _LARGEST_TARGET).astype(np.float32)
        usual_error = 0.0
        if len(targets) >= _MIN_ROWS_FOR_USUAL_ERROR:
            errors = np.sort(np.abs(targets - expected), axis=0)
            usual_error = errors[len(targets) * 3 // 4, 0]  # the upper quartile
        least_limit = _LARGEST_SURPRISE
        if self.loss.log_link:
            least_limit = largest_surprise(self.loss, expected, self.weights(rows)[:, None])
        limit = np.maximum(least_limit, _LARGEST_SURPRISE * usual_error).astype(np.float32)
        return targets.clip(expected - limit, expected + limit)

    def is_plausible(self, others: Array, predictions: Array, rows: Rows) -> Array:
        """bool [n, outputs]: which of another model's predictions are there, and not absurdly far from ours."""
        if self.classifies:
            return ~np.isnan(others)
        expected = self.scaled(predictions, rows)
        limit = _LARGEST_SURPRISE * np.sqrt(self.dispersion)
        if self.loss.log_link:
            limit = limit * np.maximum(expected, 1)
        is_near = np.abs(self.scaled(others, rows) - expected) <= limit
        return is_near & (others >= 0) if self.nonnegative else is_near

    def weights(self, rows: Rows, weights: Array | None = None) -> Array:
        """The training weights [n]: weight times exposure, over the table's mean. `weights` replace those of `rows`."""
        if weights is None:
            weights = rows.weights
        return np.minimum(weights * (_exposures(rows) / self.mean_weight), _LARGEST_WEIGHT)

    def unsampled_weights(self, weights: Array) -> Array:
        """`weights` over their usual size, for a stage that sees every event.

        `mean_weight` would not do, since it is of the rows that negative sampling has kept.
        """
        return np.minimum(weights / (self.usual_weight or 1.0), _LARGEST_WEIGHT)

    def losses(self, scores: Array, targets: Array) -> Array:
        """Each event's loss [n], in the unit of the targets."""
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
    """Each row's exposure, which is 1 in a model without them."""
    return 1.0 if rows.exposures is None else rows.exposures
