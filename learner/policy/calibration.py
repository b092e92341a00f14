"""How far quantiles must move to cover their share of a sample of labels, as in split conformal prediction.

`excess` is [events, levels]: how far each label lay above each of its quantiles, in spreads. A label is covered where
that is at most 0. A centre is the prediction that an event's quantiles lie around.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ...model.arrays import Aligned, Array

_TAIL_EVENTS = 30  # a level with fewer events beyond it is extrapolated from this many
_LARGEST_TAIL = 0.25  # of a small sample; nearer the middle, it is no tail
_FURTHEST_IN_TAIL = 10.0  # in median distances, so that one absurd label does not set the tail's scale
_SMALLEST_GROUP = 20  # events; a smaller group keeps the quantiles of all
_FEWEST_BEYOND = 2  # events that a group should have beyond a level, for the chi-square to hold
_BY_CHANCE = 2.0  # standard deviations of the chi-square; groups that differ by less are taken to be alike
_OUTLYING = 0.02  # the share of the errors, at each end, that is clipped before their size is measured


@dataclass(frozen=True, eq=False)
class Sample(Aligned):
    """Labelled events to calibrate on. Centres and labels are on the quantiles' scale, which may be a root."""

    rows: Array  # [n, columns]: each event's rows in the table of weights
    centres: Array
    labels: Array
    weights: Array

    def error_size(self) -> float:
        """The mean size of the errors around their trend."""
        errors = _clipped(self.labels - self.centres)
        return float(np.average(np.abs(errors - self._trend()), weights=self.weights))

    def with_errors_of(self, size: float) -> Self:
        """The sample with its errors widened to a mean `size`, since a model errs less on labels that it learned."""
        seen_size = self.error_size()
        if not 0 < seen_size < size:
            return self
        expected = self.centres + self._trend()
        return self.replace(labels=expected + (self.labels - expected) * size / seen_size)

    def _trend(self) -> Array:
        """The part of the errors that is linear in the centres, as when a model lags behind the labels' level."""
        terms = np.column_stack([np.ones(len(self)), self.centres - self.centres.mean()])
        errors = _clipped(self.labels - self.centres)
        roots = np.sqrt(self.weights)
        coefficients = np.linalg.lstsq(terms * roots[:, None], errors * roots, rcond=None)[0]
        return terms @ coefficients


def _clipped(errors: Array) -> Array:
    """The errors, winsorised: the few most extreme at each end become the next most extreme."""
    return errors.clip(*np.quantile(errors, [_OUTLYING, 1 - _OUTLYING], method="nearest"))


def shifts(excess: Array, weights: Array, levels: Array) -> Array:
    """For each level, how far its quantile must move to cover that share of the labels."""
    return np.array([_quantile(column, weights, level) for column, level in zip(excess.T, levels, strict=True)])


def group_shifts(excess: Array, weights: Array, levels: Array, groups: Array) -> dict[int, Array]:
    """The `shifts` of each large group, by its number. `groups` has each event's.

    They are shrunk as by James and Stein, down to 0 if a chi-square finds the groups' coverages off by chance alone.
    """
    numbers, sizes = np.unique(groups, return_counts=True)
    members_of = {int(group): groups == group for group in numbers[sizes >= _SMALLEST_GROUP]}
    if not members_of:
        return {}
    chi_square = np.zeros(len(levels))
    testable_levels = {}
    for group, members in members_of.items():
        events = _effective_size(weights[members])
        coverage = np.average(excess[members] <= 0, axis=0, weights=weights[members])
        testable_levels[group] = events * np.minimum(levels, 1 - levels) >= _FEWEST_BEYOND
        squared_z_scores = events * (coverage - levels) ** 2 / (levels * (1 - levels))
        chi_square += np.where(testable_levels[group], squared_z_scores, 0)
    by_chance = len(members_of) + _BY_CHANCE * np.sqrt(2 * len(members_of))
    shares_kept = 1 - by_chance / np.maximum(chi_square, by_chance)

    shifts_of = {}
    for group, members in members_of.items():
        moved = testable_levels[group] & (shares_kept > 0)
        full_shifts = shifts(excess[members][:, moved], weights[members], levels[moved])
        shifts_of[group] = np.zeros(len(levels))
        shifts_of[group][moved] = shares_kept[moved] * full_shifts
    return shifts_of


def _effective_size(weights: Array) -> float:
    """Kish's effective sample size: the number of equal weights that would tell as much."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def _quantile(values: Array, weights: Array, level: float) -> float:
    """The value that a new one stays below with the chance `level`.

    A sample cannot show a level that is rarer than its own extremes. There the tail is taken to be exponential, with
    the mean of the peaks over a threshold, and is widened for the uncertainty of that mean.
    """
    if level < 0.5:
        return -_quantile(-values, weights, 1 - level)
    order = values.argsort()
    values = values[order]
    weights = weights[order]
    events = _effective_size(weights)
    ranks = events * (weights.cumsum() - weights / 2) / weights.sum() + 0.5
    tail_share = min(_TAIL_EVENTS / events, _LARGEST_TAIL)
    threshold = float(np.interp(min(level, 1 - tail_share), ranks / (events + 1), values))
    beyond = values > threshold
    if level <= 1 - tail_share or not beyond.any():
        return threshold
    peaks = values[beyond] - threshold
    mean_peak = np.average(peaks.clip(max=_FURTHEST_IN_TAIL * np.median(peaks)), weights=weights[beyond])
    tail_events = tail_share * events
    # An exponential with an uncertain mean predicts by the Lomax distribution, and this is its quantile.
    return threshold + float(mean_peak) * tail_events * ((tail_share / (1 - level)) ** (1 / tail_events) - 1)
