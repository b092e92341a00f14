"""Quantiles of the label around a prediction, by adaptive conformal inference (Gibbs and Candès, 2021).

    quantile = centre + spread * offset

The centre is the prediction. The spread's logarithm, and each quantile level's offset, are sums of weights from a
hashed table: one row for the stream, one for each of the event's values, and some for the size of its prediction. An
event's `rows` say which those are. A label above the quantile that was given raises that level's weights, and one below
lowers them, so the coverage comes right in every group of events that shares a weight.

What was `given` for an event, its centre, spread and offsets, is kept with it until its label comes.
"""

from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled
from .calibration import Sample, group_shifts, shifts

ROWS = 2**14  # of the table: more have fewer collisions, in a larger version
_STREAM = 0  # the row that every event has

# Both arrays end with an offset for each level, so their widths vary, and their columns are named by number.
_SEEN, _LOG_SPREAD, _OFFSETS = range(3)  # of the table. The first counts a row's labels
KEY, CENTRE, SPREAD, OFFSETS = range(4)  # of what was given

# Step sizes: larger ones restore the coverage sooner after a change, and make the quantiles noisier.
_STREAM_SPREAD_RATE = 0.005
_STREAM_OFFSET_RATE = 0.01
_FIRST_SPREAD_RATE = 0.02  # those of a value's row shrink as it recurs, from the first rate to the last
_FIRST_OFFSET_RATE = 0.6
_LAST_SPREAD_RATE = 0.001
_LAST_OFFSET_RATE = 0.003
_HALVING_LABELS = 300  # after which a row's rates are half the first ones

_NORMAL_DEVIATION = 1.25  # a normal's standard deviation over its mean absolute one
_FEWEST_TO_CALIBRATE = 50  # labels; the quantiles of fewer are mostly chance
_LARGEST_COLLISION = 0.25  # of a group's events. If more of others hash to its row, a shift would move them too
_LARGEST_RESIDUAL = 5.0  # in spreads, so that one absurd label does not set the spread
_LARGEST_LOG_SPREAD = 70.0  # either way, so that a spread is neither 0 nor infinite


class Conformal(NamedTuple):
    levels: Array
    densities: Array  # for each level: how fast the coverage grows with the offset, about
    table: Array  # [ROWS, 2 + levels]

    @classmethod
    def start(cls, levels: Array, spread: float) -> Self:
        """With the quantiles of normal errors whose mean size is `spread`."""
        normal = NormalDist(0, _NORMAL_DEVIATION)
        offsets = [normal.inv_cdf(level) for level in levels]
        table = np.zeros((ROWS, _OFFSETS + len(levels)))
        table[_STREAM, _LOG_SPREAD] = np.log(spread)
        table[_STREAM, _OFFSETS:] = offsets
        return cls(levels, np.array([normal.pdf(offset) for offset in offsets]), table)

    def give(self, rows: Array, centres: Array, labels: Array, pace: float = 1.0) -> Array:
        """What is given for each of these events, [n, OFFSETS + levels]. `bounds` makes quantiles of it.

        Each of `labels` that is not NaN is learned before the next event. `pace` multiplies the offsets' steps.
        """
        given = np.empty((len(rows), OFFSETS + len(self.levels)))
        given[:, KEY] = self.key
        given[:, CENTRE] = centres
        _give_and_learn(self, rows, given, labels, True, pace)
        return given

    def learn(self, rows: Array, given: Array, labels: Array) -> None:
        """Learn labels that have come some time after their quantiles were given."""
        _give_and_learn(self, rows, given, labels, False, 1.0)

    def correct(self, rows: Array, given: Array, earlier: Array, latest: Array) -> None:
        """Learn `latest` labels that replace `earlier` ones."""
        _learn_corrections(self, rows, given, earlier, latest)

    def calibrated(self, sample: Sample, *, by_group: bool) -> Self:
        """A copy whose quantiles cover their share of the sample's labels: in all, and `by_group` in each large group.

        Too few labels for that still show how wide the spread should be.
        """
        given = self.give(sample.rows, sample.centres, np.full(len(sample), np.nan))
        residuals = (sample.labels - sample.centres) / given[:, SPREAD]
        calibrated = self._replace(table=self.table.copy())
        if len(sample) < _FEWEST_TO_CALIBRATE:
            calibrated.table[_STREAM, _LOG_SPREAD] += np.log(max(np.abs(residuals).mean(), 1.0))
            return calibrated
        excess = residuals[:, None] - given[:, OFFSETS:]
        shift = shifts(excess, sample.weights, self.levels)
        calibrated.table[_STREAM, _OFFSETS:] += shift
        if by_group:
            calibrated._shift_groups(sample, excess - shift)
        return calibrated

    def _shift_groups(self, sample: Sample, excess: Array) -> None:
        """Calibrate the offsets of each row that many of the sample's events share, one column after another.

        `excess` [events, levels] is how far each label lies above each quantile, in spreads. It is kept up to date.
        """
        uses = np.bincount(sample.rows.ravel().astype(np.int64))
        for groups in sample.rows.T[::-1]:  # the size of the prediction comes first, as it sums up the columns
            for row, shift in group_shifts(excess, sample.weights, self.levels, groups).items():
                members = groups == row
                collisions = uses[row] - members.sum()
                if collisions < _LARGEST_COLLISION * members.sum():
                    self.table[row, _OFFSETS:] += shift
                    excess[members] -= shift

    @property
    def key(self) -> float:
        """A hash of the levels that fits a float. It shows what was given for other levels, before a restart."""
        return hash(tuple(self.levels.tolist())) % 2**52


def bounds(given: Array) -> Array:
    """The quantiles [n, levels], put in order only here: a level that learned from another's would never come back."""
    return given[:, [CENTRE]] + given[:, [SPREAD]] * np.sort(given[:, OFFSETS:], axis=1)


@compiled(nogil=True, error_model="numpy")
def _give_and_learn(state: Conformal, rows: Array, given: Array, labels: Array, arriving: bool, pace: float) -> None:
    """Step the table by each label that is not NaN. For `arriving` events, first write their part of `given`."""
    levels, densities, table = state
    sums = np.empty(table.shape[1])  # of the event's weights
    steps = np.empty(table.shape[1])
    for event in range(len(rows)):
        for column in range(_LOG_SPREAD, table.shape[1]):
            sums[column] = table[_STREAM, column]
            for row in rows[event]:
                sums[column] += table[row, column]
        spread = np.exp(min(max(sums[_LOG_SPREAD], -_LARGEST_LOG_SPREAD), _LARGEST_LOG_SPREAD))
        if arriving:
            given[event, SPREAD] = spread
            for level in range(len(levels)):
                given[event, OFFSETS + level] = sums[_OFFSETS + level]

        residual = labels[event] - given[event, CENTRE]
        if np.isnan(residual):
            continue
        steps[_LOG_SPREAD] = min(abs(residual) / spread, _LARGEST_RESIDUAL) - 1 if residual else 0.0
        for level in range(len(levels)):
            given_reach = given[event, SPREAD] * given[event, OFFSETS + level]
            step = levels[level] - _covered(residual, given_reach)
            if not arriving:
                # Labels that were on their way all ask for the same step. What was taken since counts towards it.
                moved_since = sums[_OFFSETS + level] - given_reach / spread
                step -= min(max(densities[level] * moved_since, -1.0), 1.0)
            steps[_OFFSETS + level] = pace * step
        _take_steps(table, rows[event], steps, 1)


@compiled(nogil=True, error_model="numpy")
def _learn_corrections(state: Conformal, rows: Array, given: Array, earlier: Array, latest: Array) -> None:
    """Step each event's offsets as its `latest` label asks, less what its `earlier` label has asked."""
    steps = np.zeros(state.table.shape[1])
    for event in range(len(rows)):
        old_residual = earlier[event] - given[event, CENTRE]
        new_residual = latest[event] - given[event, CENTRE]
        for level in range(len(state.levels)):
            given_reach = given[event, SPREAD] * given[event, OFFSETS + level]
            steps[_OFFSETS + level] = _covered(old_residual, given_reach) - _covered(new_residual, given_reach)
        _take_steps(state.table, rows[event], steps, 0)


@compiled(inline="always")
def _covered(residual: float, reach: float) -> float:
    """1 if a label is at most its quantile, and else 0. Both are measured from the centre."""
    return 1.0 if residual <= reach else 0.0


@compiled(inline="always", error_model="numpy")
def _take_steps(table: Array, rows: Array, steps: Array, new_labels: int) -> None:
    """Add `steps`, one for each column and times its rate, to the stream's weights and to those of an event's rows."""
    table[_STREAM, _LOG_SPREAD] += _STREAM_SPREAD_RATE * steps[_LOG_SPREAD]
    for column in range(_OFFSETS, table.shape[1]):
        table[_STREAM, column] += _STREAM_OFFSET_RATE * steps[column]
    share = 1 / np.sqrt(max(len(rows), 1))
    for row in rows:
        table[row, _SEEN] += new_labels
        youth = 1 / (1 + table[row, _SEEN] / _HALVING_LABELS)
        spread_rate = share * max(_FIRST_SPREAD_RATE * youth, _LAST_SPREAD_RATE)
        offset_rate = share * max(_FIRST_OFFSET_RATE * youth, _LAST_OFFSET_RATE)
        table[row, _LOG_SPREAD] += spread_rate * steps[_LOG_SPREAD]
        for column in range(_OFFSETS, table.shape[1]):
            table[row, column] += offset_rate * steps[column]
