"""Learns a label that replaces one which was learned already, such as a chargeback.

What was learned cannot be taken out. So the event is learned once more, with the label and the weight whose gradient
is the new label's less the old one's. In all, the event has then counted once, with its latest label.

That label and weight are only for learning. What counts events reads the two true labels, with `label_changes`.
"""

from typing import NamedTuple

import numpy as np

from ...model.arrays import Array
from ...model.data.schema import Schema
from ...model.logged import LoggedPredictions
from ...model.losses import loss_of

_HEAVIEST = 25.0  # times the event's weight, where the model already expects the new label and the factor would soar


class LabelChanges(NamedTuple):
    places: Array  # of the rows that are corrections
    earlier: Array  # their labels before the correction
    latest: Array  # and after it


_NO_CHANGES = LabelChanges(np.zeros(0, np.int64), np.zeros(0), np.zeros(0))


def label_changes(logged: LoggedPredictions) -> LabelChanges:
    """The rows of `logged` that `as_corrections` has made, with their two true labels."""
    if logged.relabelled is None:
        return _NO_CHANGES
    earlier, latest = logged.relabelled.T
    places = np.flatnonzero(~np.isnan(earlier))
    return LabelChanges(places, earlier[places], latest[places])


def as_corrections(logged: LoggedPredictions, earlier: Array, schema: Schema) -> LoggedPredictions:
    """The rows as they are learned, with the made-up labels and weights. `logged` has the new labels.

    A gradient is the label's error times its weight. So the weight is raised by as much as that error falls short of
    the change from the `earlier` label, which for a class is 1.
    """
    labels = logged.labels
    if schema.task == "multiclass":
        error_shares = 1 - logged.predictions[np.arange(len(labels)), labels.astype(int)]
    elif schema.task == "binary":
        error_shares = np.abs(labels - logged.predictions[:, 0])
    else:
        predictions = logged.predictions[:, 0]
        changes = labels - earlier
        never_negative = loss_of(schema).log_link | (np.minimum(labels, earlier) >= 0)
        labels = np.maximum(predictions + changes, np.where(never_negative, 0, -np.inf))
        error_shares = np.abs((labels - predictions) / changes)
    weights = logged.weights / np.maximum(error_shares, 1 / _HEAVIEST)
    return logged.replace(labels=labels, weights=weights, relabelled=np.column_stack([earlier, logged.labels]))
