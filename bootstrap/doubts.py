"""Warnings about a table that would give a model which only looks good."""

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
_FEWEST_ROWS = 50
_SORTED = 0.01  # of the changes that shuffled labels would have
_NEARLY_PERFECT = {"auc": 0.999, "accuracy": 0.995}
_UNEXPLAINED = 0.15  # the error of a nearly perfect regression, over a constant's
_POISSON_NOISE = 0.5  # a deviance. The true rates leave about 1 of large counts, so only a leak leaves less than this
_LEAKING_SHARE = 0.8  # of the trees' gain
_LEAST_GAIN = 0.005


def doubt_order(sample: Table, clock: Clock | None, schema: Schema) -> None:
    column = sample.column(schema.label)
    column = column[clock.keys(sample).argsort()] if clock else column
    labels = sample.number_text(column).drop_nulls()
    if len(labels) < _FEWEST_ROWS:
        return
    if schema.classes:
        shares = labels.unique_counts().to_numpy() / len(labels)
        changes, expected = int((labels != labels.shift()).sum()), len(labels) * float(1 - shares @ shares)
        is_sorted = expected > 5 * len(shares) and changes <= max(len(shares) - 1, _SORTED * expected)
    else:
        steps = np.diff(labels.cast(pl.Float64, strict=False).drop_nulls().to_numpy())
        is_sorted = len(steps) >= _FEWEST_ROWS and bool((steps >= 0).all() or (steps <= 0).all())
    if is_sorted:
        log.warning(
            "the rows seem to be sorted by the label %r. They are learned in order, so the model will favour the last "
            "ones, and its scores mean nothing. %s",
            schema.label,
            "Check the times" if clock else "If their order is not that of time, give --time or shuffle them",
        )


def _constant_predictions(schema: Schema, earlier: Rows, latest: Rows) -> Array:
    """[latest rows, outputs], by a model that knows no feature. With exposures, it is the rate that is constant."""
    if schema.task == "multiclass":
        shares = np.bincount(earlier.labels.astype(int), minlength=len(schema.classes)) / len(earlier)
        return np.tile(shares, (len(latest), 1))
    if earlier.exposures is None or latest.exposures is None:
        return np.full((len(latest), 1), earlier.labels.mean())
    rate = earlier.labels.sum() / earlier.exposures.sum()
    return rate * latest.exposures[:, None]


def _is_nearly_perfect(schema: Schema, found: dict[str, float], constant_loss: float) -> bool:
    if schema.classes:
        return any(found.get(score, 0) >= least for score, least in _NEARLY_PERFECT.items())
    loss = loss_of(schema)
    error = found[loss.metric]
    if loss.name == "poisson" and error < _POISSON_NOISE:
        return error < _UNEXPLAINED * constant_loss
    # A deviance is like a squared error, and an RMSE is the root of one.
    return error < _UNEXPLAINED ** (2 * loss.power) * constant_loss


def doubt_scores(model: Model, found: dict[str, float], earlier: Rows, latest: Rows) -> None:
    """Warn of a model that is too bad or too good. It was trained on `earlier`, and scored `found` on `latest`."""
    schema, name = model.schema, loss_of(model.schema).metric
    if name not in found or len(latest) < _FEWEST_ROWS // 5:
        return
    constant = _constant_predictions(schema, earlier, latest)
    plain = scores.score(loss_of(schema), constant, latest.labels, latest.weights)[name]
    if found[name] >= (1 - _LEAST_GAIN) * plain:
        about = "the model is no better than a constant: its %s is %.4g, and the constant's %.4g. Check the columns"
        log.warning(about, name, found[name], plain)
    elif _is_nearly_perfect(schema, found, plain):
        gains = model.importance()
        if gains and gains[column := max(gains, key=gains.__getitem__)] >= _LEAKING_SHARE * sum(gains.values()) > 0:
            log.warning("the column %r alone gives the label away. If it is only known afterwards, --ignore it", column)
