"""Finds the columns that a table is sorted or partitioned by, and tests whether its rows behave as a time series."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from ...model.arrays import Array
from .table import Table

_BY_CHANCE = 10  # the breaks in an order that shuffling must cause, before their absence means anything
_MOST_PARTITIONS, _FEWEST_PARTITION_ROWS = 100, 10
_LONGEST_LAG = 48
_CLOSER, _SIGNIFICANT = 0.6, 4.0  # a ratio of distances, and a t statistic


@dataclass(frozen=True)
class Ranked:
    """A column as each value's place among its distinct values. A missing one is 0."""

    ranks: Array
    numeric: bool

    @classmethod
    def of(cls, table: Table, name: str) -> "Ranked":
        if not (column := table.column(name)).dtype.is_numeric():
            text = column.cast(pl.String) if column.dtype == pl.Boolean else table.number_text(column)
            numbers = text.cast(pl.Float64, strict=False)
            column = numbers if numbers.null_count() == text.null_count() else text
        column = column.fill_nan(None) if column.dtype.is_float() else column
        return cls(column.rank("dense").fill_null(0).to_numpy().astype(np.int64), column.dtype.is_numeric())

    def distance(self, rows: Array, others: Array) -> Array:
        """Between 0 and 1."""
        steps = np.abs(self.ranks[rows] - self.ranks[others])
        return steps / max(self.ranks.max(), 1) if self.numeric else np.minimum(steps, 1).astype(float)


def trend(values: Array) -> float:
    """Their rank correlation with the rows' numbers."""
    ranks = pl.Series(values).rank().to_numpy()
    return float(np.corrcoef(ranks, np.arange(len(ranks)))[0, 1]) if len(ranks) and np.ptp(ranks) else 0.0


def split(groups: Array, ranks: Array) -> Array:
    """Numbers the runs of rows that share their group and their rank."""
    return np.append(0, np.cumsum((np.diff(groups) != 0) | (np.diff(ranks) != 0)))


def direction(ranks: Array, groups: Array) -> int | None:
    """Within each group: 1 if they rise, -1 if they fall, 0 if equal ones merely stand together. Else None."""
    within = np.diff(groups) == 0
    shuffled = ranks[np.argsort(groups + np.random.default_rng(0).random(len(ranks)))]
    for sign in (1, -1):
        for missing in (0, ranks.max() + 1):  # a sort puts them first or last
            own, chance = (sign * np.diff(np.where(r, r, missing))[within] for r in (ranks, shuffled))
            if not (own < 0).any() and 2 * (chance < 0).sum() >= _BY_CHANCE + 2 * np.count_nonzero(own) ** 0.5:
                return sign
    runs = split(groups, ranks)[-1] + 1
    if split(groups, shuffled)[-1] + 1 - runs < _BY_CHANCE or runs > len(np.unique(groups * (ranks.max() + 1) + ranks)):
        return None
    steps = np.sign(np.diff(ranks)[within])
    collated = abs(steps.sum()) > 0.6 * np.count_nonzero(steps)  # sorted, by other rules for case, accents or digits
    few = runs <= _MOST_PARTITIONS * (groups[-1] + 1)
    return 0 if runs * _FEWEST_PARTITION_ROWS <= len(ranks) and (few or collated) else None


def autocorrelated(columns: list[Ranked], rows: Array, length: int) -> bool:
    """Whether, in some column, each of `rows` is more like the row before it than rows a little further apart are.

    A sort key cannot cause that: it changes too little over so few rows.
    """
    reach = int(np.clip(length // 200, 2, _LONGEST_LAG // 2))
    if len(rows := rows[(rows > reach) & (rows < length - reach)]) < _BY_CHANCE:
        return False
    random = np.random.default_rng(0)
    before, after = random.integers(reach // 2, reach + 1, (2, len(rows)))
    for column in columns:
        near, far = column.distance(rows - 1, rows), column.distance(rows - 1 - before, rows + after)
        apart = column.distance(rows, random.integers(length, size=len(rows))).mean()
        # A column that hardly ever changes, or that follows the rows, may be a mere function of the key.
        if 0.03 * apart < near.mean() < _CLOSER * far.mean() and abs(trend(column.ranks)) < 0.95:
            gains = far - near
            if gains.mean() * len(rows) ** 0.5 > _SIGNIFICANT * gains.std():
                return True
    return False


def restarts(columns: list[Ranked], groups: Array) -> bool:
    """Whether some column takes the same course in every group, as it does when each group spans the same time."""
    sizes = np.bincount(groups)
    tenths = (10 * (np.arange(len(groups)) - (sizes.cumsum() - sizes)[groups]) // sizes[groups]).astype(int)
    for ranks in (column.ranks for column in columns if column.numeric):
        course = np.bincount(tenths, ranks) / np.maximum(np.bincount(tenths), 1)
        if course[tenths].var() > 0.5 * ranks.var():
            return True
    return False
