"""Finds the columns that a table is sorted or partitioned by, and tests whether its rows behave as a time series.

A column is looked at as its `ranks` [rows]. `groups` [rows] numbers, from 0, the runs of rows that share the sort keys
found so far. An order counts only if shuffling the rows within their groups would clearly break it.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from ...model.arrays import Array
from .table import Table

_FEWEST_CASES = 10  # breaks in an order, or pairs of neighbours. With fewer, a finding may be chance
_MOST_PARTITIONS = 100  # in each group. More runs than this are a key only if they are nearly sorted
_FEWEST_PARTITION_ROWS = 10  # on average. Shorter runs are taken for bursts in a stream
_COLLATED_LEAN = 0.6  # the share of steps that go one way, less the others', in values that are nearly sorted
# The test of autocorrelation. Looser limits would keep the order of more sorted tables, and shuffle fewer time series.
_ROWS_PER_LAG = 200  # of the table, for each row of distance at which rows count as further apart
_LONGEST_LAG = 24  # rows, on either side
_NEIGHBOUR_RATIO = 0.6  # neighbours differ by under this share of what rows further apart do
_SIGNIFICANT_T = 4.0  # the t statistic of that difference
_LEAST_CHANGE = 0.03  # neighbours differ by over this share of what random rows do
_MOST_TREND = 0.95  # a rank correlation with the rows' numbers
# The test of a repeated course.
_COURSE_PARTS = 10  # into which each group is cut
_COURSE_SHARE = 0.5  # of a column's variance, which the part of its group that a row is in must explain


@dataclass(frozen=True)
class Ranked:
    """A column as each value's place among its distinct values, from 1. A missing one is 0."""

    ranks: Array
    numeric: bool

    @classmethod
    def of(cls, table: Table, name: str) -> "Ranked":
        """Text is ranked as numbers if all of it is numbers, and else alphabetically."""
        column = table.column(name)
        if not column.dtype.is_numeric():
            text = column.cast(pl.String) if column.dtype == pl.Boolean else table.number_text(column)
            numbers = text.cast(pl.Float64, strict=False)
            column = numbers if numbers.null_count() == text.null_count() else text
        if column.dtype.is_float():
            column = column.fill_nan(None)
        ranks = column.rank("dense").fill_null(0).to_numpy().astype(np.int64)
        return cls(ranks, column.dtype.is_numeric())

    def distance(self, rows: Array, others: Array) -> Array:
        """From 0 to 1: how much the value in each of `rows` differs from that in `others`. Texts are equal or not."""
        steps = np.abs(self.ranks[rows] - self.ranks[others])
        if self.numeric:
            return steps / max(self.ranks.max(), 1)
        return (steps > 0).astype(float)


def trend(values: Array) -> float:
    """Spearman's rank correlation of the values with the rows' numbers. It is 0 if they are all equal."""
    ranks = pl.Series(values).rank().to_numpy()
    if not len(ranks) or np.ptp(ranks) == 0:
        return 0.0
    return float(np.corrcoef(ranks, np.arange(len(ranks)))[0, 1])


def split(groups: Array, ranks: Array) -> Array:
    """Smaller groups: it numbers the runs of rows that share both their group and their rank."""
    begins_run = (np.diff(groups) != 0) | (np.diff(ranks) != 0)
    return np.append(0, np.cumsum(begins_run))


def direction(ranks: Array, groups: Array) -> int | None:
    """Within each group: 1 if the ranks rise, -1 if they fall, 0 if equal ones merely stand together. Else None."""
    jitter = np.random.default_rng(0).random(len(ranks))
    shuffled = ranks[np.argsort(groups + jitter)]
    for sign in (1, -1):
        for missing_rank in (0, ranks.max() + 1):  # a sort puts missing values first or last
            steps = sign * _steps_within(ranks, groups, missing_rank)
            if (steps < 0).any():
                continue
            breaks_by_chance = (sign * _steps_within(shuffled, groups, missing_rank) < 0).sum()
            if breaks_by_chance >= _FEWEST_CASES / 2 + np.count_nonzero(steps) ** 0.5:
                return sign
    return 0 if _is_partitioned(ranks, shuffled, groups) else None


def _steps_within(ranks: Array, groups: Array, missing_rank: int = 0) -> Array:
    """The change in rank from each row to the next one of its group."""
    steps = np.diff(np.where(ranks == 0, missing_rank, ranks))
    return steps[np.diff(groups) == 0]


def _is_partitioned(ranks: Array, shuffled: Array, groups: Array) -> bool:
    """Whether each value of a group stands in one long run, as it does not in the same ranks `shuffled`."""
    runs = split(groups, ranks)[-1] + 1
    runs_by_chance = split(groups, shuffled)[-1] + 1
    if runs_by_chance - runs < _FEWEST_CASES:
        return False
    pairs_of_group_and_rank = len(np.unique(groups * (ranks.max() + 1) + ranks))
    if runs > pairs_of_group_and_rank or runs * _FEWEST_PARTITION_ROWS > len(ranks):
        return False
    signs = np.sign(_steps_within(ranks, groups))
    # A database may have sorted them by other rules for case, accents or digits.
    is_collated = abs(signs.sum()) > _COLLATED_LEAN * np.count_nonzero(signs)
    return bool(is_collated or runs <= _MOST_PARTITIONS * (groups[-1] + 1))


def autocorrelated(columns: list[Ranked], rows: Array, length: int) -> bool:
    """Whether, in some column, each of `rows` is more like the row before it than rows a little further apart are.

    A sort key cannot cause that: it changes too little over so few rows. The columns have `length` rows.
    """
    lag = int(np.clip(length // _ROWS_PER_LAG, 2, _LONGEST_LAG))
    rows = rows[(rows > lag) & (rows < length - lag)]
    if len(rows) < _FEWEST_CASES:
        return False
    random = np.random.default_rng(0)
    lags_before, lags_after = random.integers(lag // 2, lag + 1, (2, len(rows)))
    for column in columns:
        near = column.distance(rows - 1, rows)
        far = column.distance(rows - 1 - lags_before, rows + lags_after)
        at_random = column.distance(rows, random.integers(length, size=len(rows)))
        if near.mean() >= _NEIGHBOUR_RATIO * far.mean():
            continue
        # A column that hardly ever changes, or that follows the rows, may be a mere function of the key.
        if near.mean() <= _LEAST_CHANGE * at_random.mean() or abs(trend(column.ranks)) >= _MOST_TREND:
            continue
        gains = far - near
        if gains.mean() * len(rows) ** 0.5 > _SIGNIFICANT_T * gains.std():
            return True
    return False


def restarts(columns: list[Ranked], groups: Array) -> bool:
    """Whether some column takes the same course in every group, as it does when each group spans the same time."""
    sizes = np.bincount(groups)
    starts = sizes.cumsum() - sizes
    rows_into_group = np.arange(len(groups)) - starts[groups]
    parts = _COURSE_PARTS * rows_into_group // sizes[groups]
    for column in columns:
        if column.numeric:
            part_means = np.bincount(parts, column.ranks) / np.maximum(np.bincount(parts), 1)
            if part_means[parts].var() > _COURSE_SHARE * column.ranks.var():
                return True
    return False
