"""How much of the loss a key that is no column would save, if it were added as one.

Events are grouped by the key's value. Each event's score then takes a Newton step on the errors of the other events in
its groups, which is a leave-one-out estimate of what a weight for each group would learn.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...model.arrays import Array
from ...model.data.schema import TEXT, VECTOR
from ...model.data.values import LARGEST_NUMBER, number
from ...model.model import Model

_FEWEST_LABELS = 200  # with fewer, the estimate is mostly chance
_BUCKETS = 16  # for a number: more follow a finer curve, with fewer events in each

# The best pair is taken, since no one strength suits both a key with few values and a text.
_RIDGE_PENALTIES = 1, 4, 16
_STEP_SIZES = 0.25, 1


def likely_gain(
    model: Model, role: str, values: Sequence[Any], scores: Array, targets: Array, weights: Array
) -> float | None:
    """The share of the loss that a key with these `values` would save, or None if too few events have a label.

    `scores` are the model's margins for those events. They and `targets` are [events, outputs]. A vector's values make
    no groups, so it gets None too.
    """
    if len(values) < _FEWEST_LABELS or role.startswith(VECTOR):
        return None
    task = model.task
    events, groups = _number_groups(values) if role == "numeric" else _term_groups(role, values)

    # These have a row for each pair of an event and one of its groups.
    predictions = task.loss.expected(scores)
    gradients = (weights[:, None] * task.loss.gradient(predictions, targets))[events]
    hessians = (weights[:, None] * task.loss.curvature(predictions, targets) * np.ones_like(scores))[events]
    others_gradients = _sums_of_others(gradients, groups)
    others_hessians = _sums_of_others(hessians, groups)

    # An error that all events share is no merit of this key.
    intercept = -gradients.sum(axis=0) / (hessians.sum(axis=0) + 1)
    loss_without = weights @ task.losses(scores + intercept, targets)
    loss_with = np.inf
    for penalty, step_size in itertools.product(_RIDGE_PENALTIES, _STEP_SIZES):
        newton_steps = -(others_gradients + intercept * others_hessians) / (others_hessians + penalty)
        offsets = np.zeros((len(values), task.outputs))
        np.add.at(offsets, events, newton_steps)
        loss_with = min(loss_with, weights @ task.losses(scores + intercept + step_size * offsets, targets))
    if loss_without > 0:
        return max(0.0, 1 - float(loss_with / loss_without) ** task.loss.power)
    return 0.0


def _sums_of_others(terms: Array, groups: Array) -> Array:
    """For each row of `terms` [n, outputs], the sum of the other rows in its group."""
    sums = np.zeros((groups.max(initial=0) + 1, terms.shape[1]))
    np.add.at(sums, groups, terms)
    return sums[groups] - terms


def _number_groups(values: Sequence[Any]) -> tuple[Array, Array]:
    """Each event's index, and its group: its value's quantile bucket, or one more bucket if that is missing."""
    numbers = np.array([number(value) for value in values]).clip(-LARGEST_NUMBER, LARGEST_NUMBER)
    missing = np.isnan(numbers)
    edges = [] if missing.all() else np.quantile(numbers[~missing], np.arange(1, _BUCKETS) / _BUCKETS)
    return np.arange(len(values)), np.where(missing, _BUCKETS, np.searchsorted(edges, numbers))


def _term_groups(role: str, values: Sequence[Any]) -> tuple[Array, Array]:
    """Pairs of an event's index and a group's, as two arrays. Each distinct category, word or item is a group."""
    group_of_term: dict[str, int] = {}
    events = []
    groups = []
    for event, value in enumerate(values):
        for term in dict.fromkeys(_terms(role, value)):
            events.append(event)
            groups.append(group_of_term.setdefault(term, len(group_of_term)))
    return np.array(events, int), np.array(groups, int)


def _terms(role: str, value: Any) -> list[str]:
    """A list's items, a text's words, or else the value alone."""
    if isinstance(value, list):
        return [str(item) for item in value]
    if role == TEXT:
        return str(value).lower().split()
    return [str(value)]
