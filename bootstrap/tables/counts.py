"""Tells counts, and amounts that are often 0, from other numeric labels: class codes, ratings and measurements.

Counts get the Poisson loss, such amounts the Tweedie loss, and other numbers the squared loss. The label's name decides
first, and then the shape of its histogram. docs/counts.md gives the same rules to users.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from ...model.arrays import Array
from ...model.data.names import words_of

# Of a name in snake case. A leading "num" counts things, and a trailing one numbers them.
_COUNT_NAME = re.compile(r"(^|_)(counts?|cnt|nb|qty|quantity|units)(_|$)|^(n|num|number)_")
_CLASS_NAME = re.compile(
    r"(^|_)(class|category|code|type|kind|status|group|grade|level|severity|rating|stars|score)(_|$)"
)
_MANY_VALUES = 12  # distinct ones. A scale from 0 to 10 has fewer
_RARE_SHARE = 0.01  # of the rows. The largest count is rarer than this, and the top of a scale seldom is
_UNCOMMON_SHARE = 0.03  # the same, for a small table or a long tail
_FEW_ROWS = 10  # a value that would have fewer may be absent from a table by chance
_NOISE_DEVIATIONS = 3  # standard ones, by which two values' numbers of rows may differ by chance
_OFTEN_ZERO_SHARE = 0.1  # of the rows. With fewer zeros, an amount keeps the squared loss
_LARGEST_TYPICAL_COUNT = 100  # beside many zeros, a larger median is taken for an amount in cents
_LARGEST_MEAN_COUNT = 10  # with --exposure, whole numbers with a lower mean are counts, whatever their shape
_LEAST_SKEWNESS = 0.25  # a lower one would take more symmetric labels for skewed, by chance


@dataclass(frozen=True)
class Histogram:
    """Of a numeric label."""

    name: str  # of the column, in snake case
    values: Array  # distinct, in rising order
    rows: Array  # how many have each

    @classmethod
    def of(cls, name: str, values: pl.Series, rows: Iterable[int]) -> Self:
        """From distinct `values` in any order, and the `rows` of each. Those that are no number are left out."""
        numbers = values.to_numpy()
        order = np.argsort(numbers)[: np.isfinite(numbers).sum()]  # NaN sorts last
        return cls("_".join(words_of(name)), numbers[order], np.fromiter(rows, float)[order])

    @property
    def is_named_a_count(self) -> bool:
        return bool(_COUNT_NAME.search(self.name))

    def loss(self, has_exposure: bool) -> str:
        """The name of the loss for a regression on this label. One with an exposure needs a log link."""
        if self.are_counts:
            return "poisson"
        if has_exposure:
            return "poisson" if self._are_whole and self._mean < _LARGEST_MEAN_COUNT else "tweedie"
        are_amounts = len(self.values) >= _MANY_VALUES and not _CLASS_NAME.search(self.name)
        return "tweedie" if are_amounts and self._are_often_zero and self._is_skewed else "squared"

    @property
    def are_counts(self) -> bool:
        """Whether the values are whole numbers that are named or shaped as counts are."""
        if len(self.values) < 3 or not self._are_whole or self.values[0] < 0:
            return False
        if self.is_named_a_count:
            return True
        if _CLASS_NAME.search(self.name):
            return False
        if len(self.values) < _MANY_VALUES:
            return self.values[0] == 0 and self._thins_out
        if self._are_often_zero and self._median_without_lowest > _LARGEST_TYPICAL_COUNT:
            return False
        return self.values[0] <= 1 and self._is_skewed and self._shares[-1] < _UNCOMMON_SHARE

    @property
    def _thins_out(self) -> bool:
        """Whether, from a peak in the lower half, each value is rarer than the last, until the table has hardly any."""
        peak = int(self.rows.argmax())
        if 2 * peak >= len(self.rows):
            return False
        tail = self.rows[peak:]
        rises = np.diff(tail) > _NOISE_DEVIATIONS * np.sqrt(tail[:-1] + tail[1:])
        if rises[:-1].any():  # the last value may stand for "this many or more"
            return False
        follows_gap = np.diff(self.values) > 1
        if (follows_gap & (self._shares[1:] >= _RARE_SHARE)).any():
            return False
        rows_of_next_value = self.rows[-1] ** 2 / self.rows[-2]  # if they went on thinning at the same rate
        limit = _UNCOMMON_SHARE if rows_of_next_value < _FEW_ROWS else _RARE_SHARE
        return self._shares[-1] < limit

    @property
    def _are_whole(self) -> bool:
        return not (self.values % 1).any()

    @property
    def _are_often_zero(self) -> bool:
        """Whether the lowest value is 0, and many rows have it."""
        return self.values[0] == 0 and self._shares[0] >= _OFTEN_ZERO_SHARE

    @property
    def _shares(self) -> Array:
        """Of the rows, for each value."""
        return self.rows / self.rows.sum()

    @property
    def _mean(self) -> float:
        return float(self._shares @ self.values)

    @property
    def _median_without_lowest(self) -> float:
        rows_so_far = self.rows[1:].cumsum()
        middle = int(rows_so_far.searchsorted(rows_so_far[-1] / 2))
        return float(self.values[1:][middle])

    @property
    def _is_skewed(self) -> bool:
        """Whether it has a tail to the right."""
        deviations = self.values - self._mean
        variance = self._shares @ deviations**2
        third_moment = self._shares @ deviations**3
        return bool(third_moment > _LEAST_SKEWNESS * variance**1.5)
