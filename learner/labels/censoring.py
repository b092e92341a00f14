"""What an open event says about a regression's label that grows with its own delay, as a duration does.

Such an event is right-censored: its delay is longer than its age. A life table of the labels and the open events gives
the chance that its label will still come, and the expected delay if so. A line through the labels by their delays turns
that into an expected label, as in Buckley and James (1979). Delays and ages are in seconds.
"""

from typing import NamedTuple

import numpy as np

from ...model.arrays import Array
from .delays import BIN_WIDTH, BINS, DelayModel

_BINS_PER_INTERVAL = 5  # of the delays' histogram, in one interval of the life table: an eighth in the logarithm
_WIDTH = _BINS_PER_INTERVAL * BIN_WIDTH
_LAST_INTERVALS = 3  # whose trend is taken to go on beyond the oldest event: more are steadier, and less recent
_FURTHER_INTERVALS = 12  # for which it goes on, to 4.5 times that age. What is left then is taken never to come


class Imputed(NamedTuple):
    """For each open event."""

    labels: Array  # expected, if one comes
    weights: Array  # from 0 to 1: the chance that one comes, times the share of its variance that the delay explains


def imputed(delays: DelayModel, labelled: float, ages: Array, stride: float = 1.0, wait: float = np.inf) -> Imputed:
    """Impute the labels of open events of these `ages`. Each stands for `stride` events, beside `labelled` others.

    No label is seen after the `wait`, so an event grows no older than that.
    """
    ages = np.minimum(ages, wait)
    intercept, slope, explained = delays.label_line()
    intervals = _intervals(ages)
    hazards = _hazards(delays, labelled, stride * np.bincount(intervals), wait)
    middles = np.expm1(_WIDTH * (np.arange(len(hazards)) + 0.5))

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


def drawn_labels(delays: DelayModel, labelled: float, expired: float, wait: float, draws: Array) -> Array:
    """A likely label for each event whose `wait` has ended without one, by uniform `draws` [n, 2].

    It is NaN where none would have come, or as often as the delay says nothing of the label. So far `labelled` events
    have got their labels, and `expired` have not.
    """
    intercept, slope, explained = delays.label_line()
    last_interval = int(_intervals(np.array([wait]))[0])
    hazards = _hazards(delays, labelled, np.append(np.zeros(last_interval), expired), wait)[last_interval:]
    come_by_then = np.append(0, 1 - np.cumprod(1 - hazards))
    further_intervals = np.interp(draws[:, 0], come_by_then, np.arange(len(come_by_then)), right=np.nan)
    labels = intercept + slope * wait * np.exp(_WIDTH * further_intervals)
    return np.where(draws[:, 1] < explained, labels, np.nan)


def _intervals(ages: Array) -> Array:
    """The interval of the life table that each age is in."""
    return np.minimum(np.log1p(np.maximum(ages, 0)) / _WIDTH, BINS // _BINS_PER_INTERVAL - 1).astype(int)


def _hazards(delays: DelayModel, labelled: float, open_events: Array, wait: float) -> Array:
    """For each interval of age, the chance that an event which is open at its start gets its label within it.

    `open_events` counts those in each interval, beside `labelled` others. The result goes on beyond the oldest of all.
    """
    labels = delays.seconds[0].reshape(-1, _BINS_PER_INTERVAL).sum(axis=1)
    labels *= labelled / max(labels.sum(), 1e-300)
    labels[_intervals(np.array([wait]))[0] + 1 :] = 0  # those are the table's, and no open event is at risk beside them
    open_events = np.pad(open_events, (0, len(labels) - len(open_events)))
    leaving = np.trim_zeros(labels + open_events, "b")
    labels = labels[: len(leaving)]
    at_risk = leaving[::-1].cumsum()[::-1] - open_events[: len(leaving)] / 2

    hazards = (labels / at_risk)[:-1]  # the oldest open events have lived through only a part of their interval
    return np.append(hazards, _further_hazards(hazards))


def _further_hazards(hazards: Array) -> Array:
    """Extrapolate a life table. Its last hazard goes on, unless the labels have been thinning out faster than that.

    Then they go on thinning out, and the events that are left over are taken to be abandoned.
    """
    still_open = np.append(1, np.cumprod(1 - hazards))
    shares = hazards * still_open[:-1]  # of all events, that get their label in each interval
    last_share = shares[-_LAST_INTERVALS:].sum()
    earlier_share = shares[-2 * _LAST_INTERVALS : -_LAST_INTERVALS].sum()
    last_hazard = last_share / max(still_open[-1 - _LAST_INTERVALS : -1].sum(), 1e-300)
    decay = min(last_share / max(earlier_share, 1e-300), 1) ** (1 / _LAST_INTERVALS)

    further = np.zeros(_FURTHER_INTERVALS)
    share = last_share / _LAST_INTERVALS * decay ** (_LAST_INTERVALS / 2)
    left = still_open[-1]
    for interval in range(_FURTHER_INTERVALS):
        share *= decay
        further[interval] = min(share / max(left, 1e-300), last_hazard)
        left *= 1 - further[interval]
    return further
