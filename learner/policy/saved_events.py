"""The labelled events of a regression that a version holds, for fitting and calibrating its quantiles.

There are three sets: the recent scores, the replay buffer, and the model's own small sample. The last two keep
standardised targets for one unit of exposure, so their labels have to be worked out again.

A version is a saved state of the learner. An exposure is the time or size over which a count was taken.
"""

import numpy as np

from ...model.arrays import Array, section, without
from ...model.data.schema import Rows
from ...model.logged import LoggedPredictions
from ...model.model import Model
from ...store.version import Version
from ..monitoring.recent_scores import still_valid
from ..training.replay_buffer import ReplayBuffer


def recent_events(version: Version, *, corrected: bool) -> LoggedPredictions | None:
    """The latest labelled events, as predicted before they were learned: with the correction, or without."""
    arrays = section(version.arrays, "recent")
    if not arrays:
        return None
    events = still_valid(LoggedPredictions(**arrays))
    if not corrected and events.uncorrected is not None:
        events.predictions = np.where(np.isnan(events.uncorrected), events.predictions, events.uncorrected)
    return events[events.weights > 0]


def learned_events(model: Model) -> LoggedPredictions | None:
    """The model's own sample of the events that it has learned, with what it now predicts for them."""
    sample = model.fallback.sample
    if not sample or not _knows_exposures(model):
        return None
    rows = Rows(**without(sample, "targets"))
    exposures = _exposures(model, rows.weights)
    labels = _labels(model, sample["targets"], exposures)
    events = LoggedPredictions(**rows.state(), labels=labels, predictions=model.predictions(rows) * exposures)
    return events[events.weights > 0]


def replayed_events(model: Model, version: Version) -> LoggedPredictions | None:
    """The replay buffer's events, with what the model's trees predict for them."""
    if not _knows_exposures(model):
        return None
    buffer = ReplayBuffer(model.settings.replay_buffer_rows, section(version.arrays, "replay_buffer"))
    examples = buffer.for_refit()
    if not examples:
        return None
    exposures = _exposures(model, examples.weights)
    scores = model.trees.teacher.forest.scores(examples.dense)
    return LoggedPredictions(
        numbers=examples.dense[:, : len(model.schema.numeric)],
        categories=examples.categories,
        labels=_labels(model, examples.targets, exposures),
        predictions=model.task.predictions(scores) * exposures,
    )


def _knows_exposures(model: Model) -> bool:
    """Whether a learned event's exposure can be recovered. Only its product with the event's weight is kept."""
    return not (model.schema.weight and model.schema.exposure)


def _exposures(model: Model, weights: Array) -> Array | float:
    """[n, 1]: the exposures of learned events, from their `weights` [n]. It is 1 for a model without exposures."""
    return weights[:, None] * model.task.mean_weight if model.schema.exposure else 1.0


def _labels(model: Model, targets: Array, exposures: Array | float) -> Array:
    """[n]: the labels in their own unit, from standardised `targets` [n, 1]."""
    per_exposure = targets * model.task.label_scale + model.task.label_mean
    return (per_exposure * exposures)[:, 0]
