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

_HEAVIEST = 25.0


class LabelChanges(NamedTuple):
    places: Array  # of the rows that are corrections
    earlier: Array
    latest: Array


def label_changes(logged: LoggedPredictions) -> LabelChanges:
    """The corrections among `logged`, which `as_corrections` has made."""
    if logged.relabelled is None:
        return LabelChanges(np.zeros(0, np.int64), np.zeros(0), np.zeros(0))
    places = np.flatnonzero(~np.isnan(logged.relabelled[:, 0]))
    return LabelChanges(places, logged.relabelled[places, 0], logged.relabelled[places, 1])


def as_corrections(logged: LoggedPredictions, earlier: Array, schema: Schema) -> LoggedPredictions:
    """`logged` has the new labels, and `earlier` those that were learned."""
    labels, predicted = logged.labels, logged.predictions[:, 0]
    if schema.task == "multiclass":
        surprises = 1 - logged.predictions[np.arange(len(labels)), labels.astype(int)]
    elif schema.task == "binary":
        surprises = np.abs(labels - predicted)
    else:
        change = labels - earlier
        lowest = np.where(loss_of(schema).log_link or np.minimum(labels, earlier) >= 0, 0, -np.inf)
        labels = np.maximum(predicted + change, lowest)
        surprises = np.abs((labels - predicted) / change)
    weights = logged.weights / np.maximum(surprises, 1 / _HEAVIEST)
    return logged.replace(labels=labels, weights=weights, relabelled=np.column_stack([earlier, logged.labels]))
