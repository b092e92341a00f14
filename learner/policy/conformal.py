"""Quantiles of the label around a prediction, by adaptive conformal inference on a predicted spread.

    bound = prediction + spread * offset

The spread's logarithm, and each level's offset, are sums of weights: one for the stream, one for each of the event's
values, and some for the size of its prediction. A label above the bound that was given raises that bound's weights, and
one below lowers them, so the coverage comes right in every group of events that shares a weight.
"""

from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled
from .calibration import Sample, group_shifts, shifts

ROWS = 2**14  # of the table. The first is the stream's
_SEEN, _SPREAD, _OFFSETS = range(3)  # its columns
KEY, CENTRE, SPREAD, OFFSETS = range(4)  # those of what was given for an event
_PER_DEVIATION = 1.25  # a normal's standard deviation over its mean absolute one
_STREAM_RATES = 0.005, 0.01  # the spread's and the offsets'
_FIRST_RATES, _LAST_RATES = (0.02, 0.6), (0.001, 0.003)  # of a value's weights, whose steps shrink as it recurs
_HALVING_EVENTS = 300
_FEWEST_TO_CALIBRATE = 50
_LARGEST_COLLISION = 0.25  # of a group's events. If more of others hash to its row, a shift would move them too
_LARGEST_RESIDUAL = 5.0  # in spreads
_LOG_SPREADS = -70.0, 70.0


class Conformal(NamedTuple):
    levels: Array
    densities: Array  # for each level: how fast the coverage grows with the offset, about
    table: Array

    @classmethod
    def start(cls, levels: Array, spread: float) -> Self:
        """As if the errors were normal, with that mean size."""
        normal, table = NormalDist(0, _PER_DEVIATION), np.zeros((ROWS, _OFFSETS + len(levels)))
        table[0, _SPREAD], table[0, _OFFSETS:] = np.log(spread), list(map(normal.inv_cdf, levels))
        return cls(levels, np.array(list(map(normal.pdf, table[0, _OFFSETS:]))), table)

    def give(self, rows: Array, centres: Array, labels: Array, pace: float = 1.0) -> Array:
        """[n, OFFSETS + levels]. Each of `labels` that is not NaN counts from the next event on.

        `pace` multiplies the offsets' steps.
        """
        given = np.empty((len(rows), OFFSETS + len(self.levels)))
        given[:, KEY], given[:, CENTRE] = self.key, centres
        _steps(self, rows, given, labels, True, pace)
        return given

    def learn(self, rows: Array, given: Array, labels: Array) -> None:
        """Labels that have come some time after their bounds were given."""
        _steps(self, rows, given, labels, False, 1.0)

    def correct(self, rows: Array, given: Array, earlier: Array, latest: Array) -> None:
        """Labels that replace `earlier` ones. The offsets take the new label's steps, less those of the old."""
        _corrections(self, rows, given, earlier, latest)

    def calibrated(self, sample: Sample, *, by_group: bool) -> Self:
        """A copy whose bounds cover their share of the sample's labels: in all, and then perhaps in each large group.

        Too few labels for that still show how wide the spread should be.
        """
        given = self.give(sample.rows, sample.centres, np.full(len(sample), np.nan))
        residuals = (sample.labels - sample.centres) / given[:, SPREAD]
        table = self.table.copy()
        if len(sample) < _FEWEST_TO_CALIBRATE:
            table[0, _SPREAD] += np.log(max(np.abs(residuals).mean(), 1.0))
            return self._replace(table=table)
        excess = residuals[:, None] - given[:, OFFSETS:]
        shift = shifts(excess, sample.weights, self.levels)
        table[0, _OFFSETS:] += shift
        excess -= shift
        if not by_group:
            return self._replace(table=table)
        uses = np.bincount(sample.rows.ravel().astype(np.int64))
        for groups in sample.rows.T[::-1]:  # the size of the prediction comes first, as it sums up the columns
            for row, shift in group_shifts(excess, sample.weights, self.levels, groups).items():
                members = groups == row
                if uses[row] - members.sum() < _LARGEST_COLLISION * members.sum():
                    table[row, _OFFSETS:] += shift
                    excess[members] -= shift
        return self._replace(table=table)

    @property
    def key(self) -> float:
        """It tells what was given for other levels, before a restart."""
        return hash(tuple(self.levels.tolist())) % 2**52


def bounds(given: Array) -> Array:
    """[n, levels]. Sorted only here: a level that learned from another's bound would never come back."""
    return given[:, [CENTRE]] + given[:, [SPREAD]] * np.sort(given[:, OFFSETS:], axis=1)


@compiled(nogil=True, error_model="numpy")
def _steps(state: Conformal, rows: Array, given: Array, labels: Array, arriving: bool, pace: float) -> None:
    levels, densities, table = state
    sums = np.empty(table.shape[1])
    steps = np.empty(table.shape[1])
    for event in range(len(rows)):
        own = given[event]
        for column in range(_SPREAD, table.shape[1]):
            sums[column] = table[0, column]
            for row in rows[event]:
                sums[column] += table[row, column]
        spread = np.exp(min(max(sums[_SPREAD], _LOG_SPREADS[0]), _LOG_SPREADS[1]))
        if arriving:
            own[SPREAD] = spread
            for level in range(len(levels)):
                own[OFFSETS + level] = sums[_OFFSETS + level]
        residual = labels[event] - own[CENTRE]
        if np.isnan(residual):
            continue
        steps[_SPREAD] = min(abs(residual) / spread, _LARGEST_RESIDUAL) - 1 if residual else 0.0
        for level in range(len(levels)):
            covered = 1.0 * (residual <= own[SPREAD] * own[OFFSETS + level])
            # Labels that were on their way all ask for the same step. What has been taken since counts towards it.
            moved = sums[_OFFSETS + level] - own[OFFSETS + level] * own[SPREAD] / spread
            since = 0.0 if arriving else densities[level] * moved
            steps[_OFFSETS + level] = pace * (levels[level] - covered - min(max(since, -1.0), 1.0))
        _move(table, rows[event], steps, 1)


@compiled(nogil=True, error_model="numpy")
def _corrections(state: Conformal, rows: Array, given: Array, earlier: Array, latest: Array) -> None:
    steps = np.zeros(state.table.shape[1])
    for event in range(len(rows)):
        spread = given[event, SPREAD]
        old_residual = earlier[event] - given[event, CENTRE]
        new_residual = latest[event] - given[event, CENTRE]
        for level in range(len(state.levels)):
            reach = spread * given[event, OFFSETS + level]
            steps[_OFFSETS + level] = 1.0 * (old_residual <= reach) - 1.0 * (new_residual <= reach)
        _move(state.table, rows[event], steps, 0)


@compiled(inline="always", error_model="numpy")
def _move(table: Array, rows: Array, steps: Array, new_events: int) -> None:
    """Take `steps` in the stream's weights, and in those of one event's `rows`."""
    share = 1 / np.sqrt(max(len(rows), 1))
    for column in range(_SPREAD, table.shape[1]):
        table[0, column] += _STREAM_RATES[min(column - _SPREAD, 1)] * steps[column]
    for row in rows:
        table[row, _SEEN] += new_events
        young = 1 / (1 + table[row, _SEEN] / _HALVING_EVENTS)
        for column in range(_SPREAD, table.shape[1]):
            kind = min(column - _SPREAD, 1)
            table[row, column] += share * max(_FIRST_RATES[kind] * young, _LAST_RATES[kind]) * steps[column]
