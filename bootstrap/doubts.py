"""Warnings about a table that would give a model which only looks good: sorted labels, no signal, or label leakage."""

import logging

import numpy as np
import polars as pl

from ..model import scores
from ..model.arrays import Array
from ..model.data.schema import Rows, Schema
from ..model.losses import loss_of
from ..model.model import Model
from .tables.survey import Clock
from .tables.table import Table

log = logging.getLogger(__name__)

# Each of these trades a missed warning against a false one.
_MIN_ROWS_FOR_ORDER = 50  # fewer labels may be in order by chance
_MIN_CHANGES_PER_CLASS = 5  # that shuffled labels would have, for few changes to mean anything
_SORTED_SHARE = 0.01  # of the changes that shuffled labels would have
_MIN_ROWS_FOR_SCORES = 10  # validation rows
_NEARLY_PERFECT = {"auc": 0.999, "accuracy": 0.995}
_NEARLY_PERFECT_ERROR = 0.15  # of a regression, over a constant's error
_POISSON_NOISE = 0.5  # a deviance. The true rates leave about 1 of large counts, so only a leak leaves less than this
_LEAKING_SHARE = 0.8  # of the trees' gain, in one column
_MIN_IMPROVEMENT = 0.005  # of a constant's loss


def doubt_order(sample: Table, clock: Clock | None, schema: Schema) -> None:
    """Warn if the rows seem to be sorted by their label, when they are put in the order of `clock`."""
    column = sample.column(schema.label)
    if clock:
        column = column[clock.keys(sample).argsort()]
    labels = sample.number_text(column).drop_nulls()
    if len(labels) < _MIN_ROWS_FOR_ORDER:
        return
    is_sorted = _classes_are_grouped(labels) if schema.classes else _numbers_are_sorted(labels)
    if is_sorted:
        log.warning(
            "the rows seem to be sorted by the label %r. They are learned in order, so the model will favour the last "
            "ones, and its scores mean nothing. %s",
            schema.label,
            "Check the times" if clock else "If their order is not that of time, give --time or shuffle them",
        )


def _classes_are_grouped(labels: pl.Series) -> bool:
    """Whether the class changes from one row to the next far less often than it would in shuffled rows."""
    shares = labels.unique_counts().to_numpy() / len(labels)
    changes_if_shuffled = len(labels) * float(1 - shares @ shares)
    if changes_if_shuffled <= _MIN_CHANGES_PER_CLASS * len(shares):
        return False
    changes = int((labels != labels.shift()).sum())
    return changes <= max(len(shares) - 1, _SORTED_SHARE * changes_if_shuffled)


def _numbers_are_sorted(labels: pl.Series) -> bool:
    """Whether there are enough numbers among `labels` to tell, and they never fall or never rise."""
    steps = np.diff(labels.cast(pl.Float64, strict=False).drop_nulls().to_numpy())
    return len(steps) >= _MIN_ROWS_FOR_ORDER and bool((steps >= 0).all() or (steps <= 0).all())


def doubt_scores(model: Model, model_scores: dict[str, float], training: Rows, validation: Rows) -> None:
    """Warn if the model's scores on `validation` are no better than a constant's, or so good that a column leaks."""
    schema = model.schema
    loss = loss_of(schema)
    if loss.metric not in model_scores or len(validation) < _MIN_ROWS_FOR_SCORES:
        return
    constant = _constant_predictions(schema, training, validation)
    constant_loss = scores.score(loss, constant, validation.labels, validation.weights)[loss.metric]
    model_loss = model_scores[loss.metric]
    if model_loss >= (1 - _MIN_IMPROVEMENT) * constant_loss:
        text = "the model is no better than a constant: its %s is %.4g, and the constant's %.4g. Check the columns"
        log.warning(text, loss.metric, model_loss, constant_loss)
    elif _is_nearly_perfect(schema, model_scores, constant_loss):
        column = _dominant_column(model)
        if column is not None:
            log.warning("the column %r alone gives the label away. If it is only known afterwards, --ignore it", column)


def _constant_predictions(schema: Schema, training: Rows, validation: Rows) -> Array:
    """[validation rows, outputs], by a model that knows no feature. With exposures, it is the rate that is constant."""
    if schema.task == "multiclass":
        shares = np.bincount(training.labels.astype(int), minlength=len(schema.classes)) / len(training)
        return np.tile(shares, (len(validation), 1))
    if training.exposures is None or validation.exposures is None:
        return np.full((len(validation), 1), training.labels.mean())
    rate = training.labels.sum() / training.exposures.sum()
    return rate * validation.exposures[:, None]


def _is_nearly_perfect(schema: Schema, model_scores: dict[str, float], constant_loss: float) -> bool:
    """Whether the scores are better than honest data allows. A regression is judged against a constant's loss."""
    if schema.classes:
        return any(model_scores.get(name, 0) >= least for name, least in _NEARLY_PERFECT.items())
    loss = loss_of(schema)
    model_loss = model_scores[loss.metric]
    if loss.name == "poisson" and model_loss < _POISSON_NOISE:
        return model_loss < _NEARLY_PERFECT_ERROR * constant_loss
    # A deviance is like a squared error, and an RMSE is the root of one.
    return model_loss < _NEARLY_PERFECT_ERROR ** (2 * loss.power) * constant_loss


def _dominant_column(model: Model) -> str | None:
    """The column that has most of the trees' gain by itself, if there is one."""
    gains = model.importance()
    least = _LEAKING_SHARE * sum(gains.values())
    return next((column for column, gain in gains.items() if gain >= least), None)
