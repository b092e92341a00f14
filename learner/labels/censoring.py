"""What an open event says about a regression's label that grows with its own delay, as a duration does.

Such an event is right-censored: its delay is longer than its age. A life table of the labels and the open events gives
the chance that its label will still come, and the expected delay if so. A line through the labels by their delays turns
that into an expected label, as in Buckley and James (1979). Delays and ages are in seconds.
"""

from typing import NamedTuple

import numpy as np

from ...model.arrays import Array
from .delays import BIN_WIDTH, DelayModel

_BINS_PER_INTERVAL = 5  # of the delays' histogram, in one interval of the life table: an eighth in the logarithm
_LAST_INTERVALS = 3  # whose hazard is taken to go on beyond the oldest event: more are steadier, and less recent
_FURTHER_INTERVALS = 12  # for which it goes on, to 4.5 times that age. What is left then is taken never to come


class Imputed(NamedTuple):
    """For each open event."""

    labels: Array  # expected, if one comes
    weights: Array  # from 0 to 1: the chance that one comes, times the share of its variance that the delay explains


def imputed(delays: DelayModel, labelled: float, ages: Array, stride: float = 1.0) -> Imputed:
    """Impute the labels of open events of these `ages`. Each stands for `stride` events, beside `labelled` others."""
    intercept, slope, explained = delays.label_line()
    width = _BINS_PER_INTERVAL * BIN_WIDTH
    labels = delays.seconds[0].reshape(-1, _BINS_PER_INTERVAL).sum(axis=1)
    labels *= labelled / max(labels.sum(), 1e-300)
    intervals = np.minimum(np.log1p(np.maximum(ages, 0)) / width, len(labels) - 1).astype(int)
    hazards = _hazards(labels, stride * np.bincount(intervals, minlength=len(labels)))
    middles = np.expm1(width * (np.arange(len(hazards)) + 0.5))

    # Backwards through the table: for an event that is open at an interval's start, the chance and the expected delay.
    chances = np.zeros(len(hazards) + 1)
    delay_sums = np.zeros(len(hazards) + 1)
    for interval in range(len(hazards) - 1, -1, -1):
        hazard = hazards[interval]
        chances[interval] = hazard + (1 - hazard) * chances[interval + 1]
        delay_sums[interval] = hazard * middles[interval] + (1 - hazard) * delay_sums[interval + 1]
    comes = chances[intervals + 1]
    expected_delays = np.maximum(delay_sums[intervals + 1] / np.maximum(comes, 1e-300), ages)
    return Imputed(intercept + slope * expected_delays, comes * explained)


def _hazards(labels: Array, open_events: Array) -> Array:
    """For each interval of age, the chance that an event which is open at its start gets its label within it.

    `labels` and `open_events` count those in each interval. The result goes on beyond the oldest of them.
    """
    leaving = np.trim_zeros(labels + open_events, "b")
    labels = labels[: len(leaving)]
    at_risk = leaving[::-1].cumsum()[::-1] - open_events[: len(leaving)] / 2
    last_hazard = labels[-_LAST_INTERVALS:].sum() / at_risk[-_LAST_INTERVALS:].sum()
    return np.append(labels / at_risk, np.full(_FURTHER_INTERVALS, last_hazard))
