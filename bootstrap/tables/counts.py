"""Tells counts, and amounts that are often 0, from other numeric labels: class codes, ratings and measurements."""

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
_MANY_VALUES = 12  # a scale from 0 to 10 has fewer
_RARE, _UNCOMMON = 0.01, 0.03  # shares of the rows
_OFTEN_ZERO = 0.1


@dataclass(frozen=True)
class Histogram:
    name: str  # of the column, in snake case
    values: Array  # distinct, in order
    rows: Array  # how many have each

    @classmethod
    def of(cls, name: str, values: pl.Series, rows: Iterable[int]) -> Self:
        numbers = values.to_numpy()
        order = np.argsort(numbers)[: np.isfinite(numbers).sum()]
        return cls("_".join(words_of(name)), numbers[order], np.fromiter(rows, float)[order])

    @property
    def is_named_a_count(self) -> bool:
        return bool(_COUNT_NAME.search(self.name))

    def loss(self, has_exposure: bool) -> str:
        if self.are_counts or (has_exposure and self._are_whole and self._mean < 10):
            return "poisson"
        often_zero = len(self.values) >= _MANY_VALUES and not self.values[0] and self._shares[0] >= _OFTEN_ZERO
        return (
            "tweedie"
            if has_exposure or (often_zero and self._is_skewed and not _CLASS_NAME.search(self.name))
            else "squared"
        )

    @property
    def are_counts(self) -> bool:
        if len(self.values) < 3 or not self._are_whole or self.values[0] < 0:
            return False
        if self.is_named_a_count or _CLASS_NAME.search(self.name):
            return self.is_named_a_count
        if len(self.values) < _MANY_VALUES:
            return not self.values[0] and self._thins_out
        # Where many are 0 and the others large, they are amounts in whole cents.
        typical = self.values[1:][self.rows[1:].cumsum().searchsorted(self.rows[1:].sum() / 2)]
        amounts = not self.values[0] and self._shares[0] >= _OFTEN_ZERO and typical > 100
        return self.values[0] <= 1 and self._is_skewed and self._shares[-1] < _UNCOMMON and not amounts

    @property
    def _thins_out(self) -> bool:
        """From a peak in the lower half, each value is rarer than the last, until the table has hardly any."""
        rows, peak = self.rows, int(self.rows.argmax())
        rises = np.diff(rows[peak:]) > 3 * np.sqrt(rows[peak:-1] + rows[peak + 1 :])
        gaps = np.diff(self.values) > 1
        if 2 * peak >= len(rows) or rises[:-1].any() or gaps[self._shares[1:] >= _RARE].any():
            return False
        one_more = rows[-1] ** 2 / rows[-2]  # the rows that a further value would have
        return self._shares[-1] < _RARE or (self._shares[-1] < _UNCOMMON and one_more < 10)

    @property
    def _are_whole(self) -> bool:
        return not (self.values % 1).any()

    @property
    def _shares(self) -> Array:
        return self.rows / self.rows.sum()

    @property
    def _mean(self) -> float:
        return float(self._shares @ self.values)

    @property
    def _is_skewed(self) -> bool:
        """It has a tail to the right."""
        distances = self.values - self._mean
        return bool(self._shares @ distances**3 > 0.25 * (self._shares @ distances**2) ** 1.5)
