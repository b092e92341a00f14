"""Two of the correction's signals: the recent residual of each value that an event has, such as its airport.

A fast and a slow diagonal Kalman filter each explain the label as the base margin plus one weight for each field's
value. They share one table, whose rows `fading` describes, and to which the values are hashed. Time counts labels.

The correction adjusts a prediction by the very latest labels. The base margin is the model's score before that. A field
is a column taken as a choice among values, such as categories or a number's buckets.
"""

from typing import NamedTuple

import numpy as np

from .. import kalman
from ..arrays import Array
from ..compiled import REORDERED, compiled
from ..fading import STEPPED_AT, faded_weight, row_width, store_weight, weight_column
from ..losses import Loss

# Time constants. With two, the correction's weights can choose between following a change and averaging noise out.
_FAST_LABELS = 20.0
_SLOW_LABELS = 300.0
# Prior variances of the score, which the fields share. A wider one moves further on each label.
_FAST_PRIOR = 3.0
_SLOW_PRIOR = 1.0
_TABLE_WEIGHTS = 2**14  # of each speed, shared out among the outputs. More mean fewer collisions, and larger versions
_FEWEST_ROWS = 1024  # however many outputs there are

SPEEDS = 2
_FAST = 0
_SLOW = 1


class Lookup(NamedTuple):
    """Scratch for what the table says of one event."""

    weights: Array  # `kalman.WEIGHT` [outputs, fields, speeds]
    sums: Array  # `kalman.WEIGHT` [outputs, speeds]: over the fields
    expected: Array  # [speeds, outputs]: each filter's prediction


@compiled()
def empty_lookup(outputs: int, fields: int) -> Lookup:
    weights = np.empty((outputs, fields, SPEEDS), kalman.WEIGHT)
    return Lookup(weights, np.empty((outputs, SPEEDS), kalman.WEIGHT), np.empty((SPEEDS, outputs)))


def empty_table(outputs: int) -> Array:
    rows = max(_TABLE_WEIGHTS // outputs, _FEWEST_ROWS)
    return np.zeros((rows, row_width(SPEEDS, outputs)))


@compiled(allocates=False, error_model="numpy", fastmath=REORDERED, forceinline=True)
def look_up(table: Array, rows: Array, now: float, outputs: int, lookup: Lookup) -> None:
    """Fill `lookup` with the weights in one event's `rows` [fields] as they have faded by `now`, and their sums."""
    for output in range(outputs):
        fast_column = weight_column(_FAST, output, outputs)
        slow_column = weight_column(_SLOW, output, outputs)
        fast_sum = kalman.Weight(0.0, 0.0)
        slow_sum = kalman.Weight(0.0, 0.0)
        for field in range(len(rows)):
            fast = faded_weight(table, rows[field], fast_column, now, _FAST_LABELS)
            slow = faded_weight(table, rows[field], slow_column, now, _SLOW_LABELS)
            kalman.assign(lookup.weights[output, field, _FAST], fast)
            kalman.assign(lookup.weights[output, field, _SLOW], slow)
            fast_sum = kalman.Weight(fast_sum.mean + fast.mean, fast_sum.explained + fast.explained)
            slow_sum = kalman.Weight(slow_sum.mean + slow.mean, slow_sum.explained + slow.explained)
        kalman.assign(lookup.sums[output, _FAST], fast_sum)
        kalman.assign(lookup.sums[output, _SLOW], slow_sum)


@compiled(allocates=False, error_model="numpy", fastmath=REORDERED, forceinline=True)
def learn(
    table: Array, rows: Array, now: float, lookup: Lookup, base: Array, target: Array, weight: float, loss: Loss
) -> None:
    """Step both filters on one label. `lookup` must be from `look_up`, for the same `rows` [fields] and `now`.

    `base` and `target` are [outputs]: the event's base margin, and its label.
    """
    outputs = loss.outputs(len(base))
    fields = len(rows)
    for speed in range(SPEEDS):
        for output in range(outputs):
            lookup.expected[speed, output] = base[output] + lookup.sums[output, speed].mean
        loss.link(lookup.expected[speed])
    fast_prior = _FAST_PRIOR / fields
    slow_prior = _SLOW_PRIOR / fields
    for output in range(outputs):
        fast_variance = fast_prior * (fields - lookup.sums[output, _FAST].explained)
        slow_variance = slow_prior * (fields - lookup.sums[output, _SLOW].explained)
        fast_news = _innovation(lookup.expected[_FAST, output], fast_variance, target[output], weight, loss)
        slow_news = _innovation(lookup.expected[_SLOW, output], slow_variance, target[output], weight, loss)
        fast_column = weight_column(_FAST, output, outputs)
        slow_column = weight_column(_SLOW, output, outputs)
        for field in range(fields):
            row = rows[field]
            fast = kalman.diagonal_step(lookup.weights[output, field, _FAST], fast_prior, 1.0, fast_news)
            slow = kalman.diagonal_step(lookup.weights[output, field, _SLOW], slow_prior, 1.0, slow_news)
            table[row, STEPPED_AT] = now
            store_weight(table, row, fast_column, fast)
            store_weight(table, row, slow_column, slow)


@compiled(allocates=False, error_model="numpy", fastmath=REORDERED, forceinline=True)
def _innovation(expected: float, variance: float, target: float, weight: float, loss: Loss) -> kalman.Innovation:
    """What a label with this event `weight` says of a score with that `variance`, whose prediction was `expected`."""
    error = -weight * loss.gradient(expected, target)
    curvature = weight * loss.curvature(expected, target)
    return kalman.innovation(error, curvature, variance)
