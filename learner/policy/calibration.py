"""How far bounds must move to cover their share of a sample of labels, as in split conformal prediction.

`excess` is [events, levels]: how far each label lay above each of its bounds, in spreads.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ...model.arrays import Aligned, Array

_TAIL_EVENTS = 30  # a level with fewer beyond it is extrapolated from this many
_LARGEST_TAIL = 0.25  # of a small sample; nearer the middle, it is no tail
_FURTHEST_IN_TAIL = 10.0  # in median distances, so that one absurd label does not set the tail's scale
_SMALLEST_GROUP = 20  # events; a smaller group keeps the bounds of all
_FEWEST_BEYOND = 2  # events that a group should have beyond a level, for the chi-square to hold
_BY_CHANCE = 2.0  # standard deviations of the chi-square; groups that differ by less are taken to be alike
_OUTLYING = 0.02  # the share of the errors, at each end, that is clipped before their size is measured


@dataclass(frozen=True, eq=False)
class Sample(Aligned):
    """Labelled events to calibrate on. Centres and labels are on the scale of the bounds, which may be a root."""

    rows: Array  # [n, columns]: each event's rows in the table of weights
    centres: Array
    labels: Array
    weights: Array

    def error_size(self) -> float:
        """The mean size of the errors around their trend."""
        errors = _clipped(self.labels - self.centres)
        return float(np.average(np.abs(errors - self._trend()), weights=self.weights))

    def with_errors_of(self, size: float) -> Self:
        """For a model that has learned these labels: its errors, widened to the `size` that they have on new ones."""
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
    return errors.clip(*np.quantile(errors, [_OUTLYING, 1 - _OUTLYING], method="nearest"))


def shifts(excess: Array, weights: Array, levels: Array) -> Array:
    """For each level, that quantile of its excess."""
    return np.array([_quantile(column, weights, level) for column, level in zip(excess.T, levels, strict=True)])


def group_shifts(excess: Array, weights: Array, levels: Array, groups: Array) -> dict[int, Array]:
    """The `shifts` of each large group, shrunk as by James and Stein: the less the coverages are off, the more."""
    names, sizes = np.unique(groups, return_counts=True)
    members = {int(name): groups == name for name in names[sizes >= _SMALLEST_GROUP]}
    if not members:
        return {}
    chi_square = np.zeros(len(levels))
    telling = {}
    for name, among in members.items():
        events = _effective_size(weights[among])
        covered = np.average(excess[among] <= 0, axis=0, weights=weights[among])
        telling[name] = events * np.minimum(levels, 1 - levels) >= _FEWEST_BEYOND
        chi_square += telling[name] * events * (covered - levels) ** 2 / (levels * (1 - levels))
    by_chance = len(members) + _BY_CHANCE * np.sqrt(2 * len(members))
    trust = 1 - by_chance / np.maximum(chi_square, by_chance)
    found = {}
    for name, among in members.items():
        moved = telling[name] & (trust > 0)
        found[name] = np.zeros(len(levels))
        found[name][moved] = trust[moved] * shifts(excess[among][:, moved], weights[among], levels[moved])
    return found


def _effective_size(weights: Array) -> float:
    """Kish's: the number of equal weights that would tell as much."""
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
    tail = min(_TAIL_EVENTS / events, _LARGEST_TAIL)
    threshold = float(np.interp(min(level, 1 - tail), ranks / (events + 1), values))
    beyond = values > threshold
    if level <= 1 - tail or not beyond.any():
        return threshold
    peaks = values[beyond] - threshold
    scale = np.average(peaks.clip(max=_FURTHEST_IN_TAIL * np.median(peaks)), weights=weights[beyond])
    count = tail * events
    return threshold + float(scale) * count * ((tail / (1 - level)) ** (1 / count) - 1)
