"""How long each outcome takes to be reported: delay = scale(event) * factor, as in an accelerated failure time model.

The scale is fitted on the table, by one column if that explains the delays. Each class has a histogram of its
factors, which follows the stream.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...model.arrays import Array, State
from ...model.column_map import ColumnMap, destinations, sources
from ...model.data.sampling import draws
from ...model.data.schema import Rows, Schema

_BIN, _BINS = 0.025, 1400  # on a logarithmic axis
_FIRST_FACTOR = -14.0  # the logarithm at which their axis begins
_NO_COLUMN, _CATEGORIES = -1, 32
_EXPLAINED = 0.1  # of the variance of the delays' logarithms, for a column to count
_PRIOR_LABELS = 10.0  # a category's scale starts from that of all, which counts as this many
_MEMORY, _ENOUGH = 20_000, 50  # labels of a class
_SOONER = 2.0  # a ratio of median delays, from which learning labels as they come would favour the quick class
_IN_TIME = 0.99  # the share of the labels that a default label waits for
_ROOM = 1.5  # without a default label, the wait is this many times the longest delay
_LEAST_SEEN = 0.1  # of a table's rows that were old enough to show a delay


@dataclass
class DelayModel:
    """A regression has one class."""

    column: Array  # [1]: among the numeric columns and then the categorical ones
    categories: Array  # that column's commonest hashes, in order
    # [classes, values], in seconds: the mean delay, the least scale, and then a line's intercept and slope or each
    # category's scale.
    scales: Array
    factors: Array  # [classes, bins]
    places: Array  # [classes, bins]: the sum of those factors' places within their bins
    seconds: Array  # [classes, bins]: the histogram of the delays themselves
    waits: Array  # that suit the table: without a default label, and with one. NaN if there was none

    @classmethod
    def start(cls, schema: Schema) -> Self:
        classes, no_column = len(schema.classes) or 1, np.array([_NO_COLUMN])
        histograms = np.zeros((3, classes, _BINS))
        return cls(no_column, np.zeros(0, np.uint64), np.zeros((classes, 2)), *histograms, waits=np.full(2, np.nan))

    @classmethod
    def of_table(cls, schema: Schema, rows: Rows, delays: Array, ages: Array) -> Self:
        """`delays` are NaN for the rows that have no label or no time for it. `ages` are theirs at the table's end."""
        model, every_row = cls.start(schema), rows
        if not (timed := ~np.isnan(delays)).any():
            return model
        rows, delays = rows[timed], delays[timed]
        # A long delay shows only in the rows that are old enough, so it stands for the others too.
        weights = 1 / np.maximum(1 - np.sort(ages).searchsorted(delays) / len(ages), _LEAST_SEEN)
        if np.ptp(delays) > 1e-3 * delays.max():  # else they are the ends of a wait
            columns = range(len(schema.numeric) + len(schema.categorical)) if len(delays) >= 4 * _ENOUGH else ()
            fitted = [model._fitted(column, rows, delays, weights) for column in (_NO_COLUMN, *columns)]
            left = np.array([own._unexplained(rows, delays) for own in fitted])
            model = fitted[int(left.argmin()) if left.min() < (1 - _EXPLAINED) * left[0] else 0]
            model.add(rows, delays, weights)
        longest = max(delays.max(), *(model._scales(own, every_row).max() for own in range(len(model.scales))))
        model.waits[:] = _ROOM * longest, np.quantile(delays, _IN_TIME, weights=weights, method="inverted_cdf")
        return model

    def _fitted(self, column: int, rows: Rows, delays: Array, weights: Array) -> Self:
        numeric, fitted = rows.numbers.shape[1], replace(self, column=np.array([column]))
        if column >= numeric:
            distinct, counts = np.unique(rows.categories[:, column - numeric], return_counts=True)
            fitted.categories = np.sort(distinct[np.argsort(-counts, kind="stable")[:_CATEGORIES]])
        fitted.scales = np.zeros((len(self.scales), 4 + len(fitted.categories)))
        for label in np.unique(classes := self._classes(rows)).tolist():
            own, seconds, shares = rows[classes == label], delays[classes == label], weights[classes == label]
            scales, mean = fitted.scales[label], np.average(seconds, weights=shares)
            scales[:3] = mean, np.quantile(seconds, 0.01), mean
            if column >= numeric:
                places, size = fitted._category_places(own), len(fitted.categories) + 1
                sums, counts = (np.bincount(places, values, size) for values in (shares * seconds, shares))
                scales[2 : 2 + size] = (sums + _PRIOR_LABELS * mean) / (counts + _PRIOR_LABELS)
            elif column != _NO_COLUMN and (known := ~np.isnan(values := own.numbers[:, column].astype(float))).any():
                centre = np.average(values[known], weights=shares[known])
                distances = np.where(known, values - centre, 0)
                slope = (shares * distances) @ (seconds - mean) / ((shares * distances) @ distances + 1e-300)
                scales[2:4] = mean - slope * centre, slope
        return fitted

    def _unexplained(self, rows: Rows, delays: Array) -> float:
        """By the mean distance from the median, as a few delays of 0 are far off on this axis."""
        classes, positions = self._classes(rows), self._positions(rows, delays)
        by_class = (positions[classes == label] for label in np.unique(classes))
        return (sum(np.abs(own - np.median(own)).sum() for own in by_class) / len(rows)) ** 2

    def state(self) -> State:
        return dict(vars(self))

    def with_columns(self, columns: ColumnMap) -> Self:
        before, after = ((*own.schema.numeric, *own.schema.categorical) for own in (columns.old, columns.new))
        column = destinations(sources(before, after), self.column)  # or _NO_COLUMN
        by_class = ("scales", "factors", "places", "seconds")
        widened = {name: columns.with_classes(getattr(self, name), len(self.scales), axis=0) for name in by_class}
        return replace(self, column=column, categories=self.categories[: None if column[0] >= 0 else 0], **widened)

    def column_name(self, schema: Schema) -> str | None:
        return None if self.column[0] == _NO_COLUMN else (*schema.numeric, *schema.categorical)[self.column[0]]

    def _classes(self, rows: Rows) -> Array:
        return rows.labels.astype(int) if len(self.scales) > 1 else np.zeros(len(rows), int)

    def _category_places(self, rows: Rows) -> Array:
        values = rows.categories[:, self.column[0] - rows.numbers.shape[1]]
        places = self.categories.searchsorted(values).clip(max=len(self.categories) - 1)
        return np.where(self.categories[places] == values, places, len(self.categories))

    def _scales(self, classes: Array | int, rows: Rows) -> Array:
        """Plus a second, so that a delay of 0 has a logarithm."""
        classes, column = np.broadcast_to(classes, len(rows)), self.column[0]
        if len(self.categories):
            return 1 + self.scales[classes, 2 + self._category_places(rows)]
        if column == _NO_COLUMN:
            return 1 + self.scales[classes, 0]
        mean, least, intercept, slope = self.scales[classes].T
        return 1 + np.where(
            np.isnan(values := rows.numbers[:, column]), mean, np.maximum(intercept + slope * values, least)
        )

    def _positions(self, rows: Rows, delays: Array, classes: Array | int | None = None) -> Array:
        """On the factors' axis, where bin n runs from n to n + 1."""
        scales = self._scales(self._classes(rows) if classes is None else classes, rows)
        return ((np.log((1 + np.maximum(delays, 0)) / scales) - _FIRST_FACTOR) / _BIN).clip(0, _BINS - 1e-6)

    def add(self, rows: Rows, delays: Array, weights: Array | float = 1.0) -> None:
        """Of labelled rows. Older delays fade."""
        classes, bins = self._classes(rows), np.minimum(np.log1p(np.maximum(delays, 0)) / _BIN, _BINS - 1)
        places, factor_bins = np.modf(self._positions(rows, delays))
        for sums, own, values in (
            (self.factors, factor_bins, 1),
            (self.places, factor_bins, places),
            (self.seconds, bins, 1),
        ):
            np.add.at(sums, (classes, own.astype(int)), weights * values)
        left = _MEMORY / np.maximum(self.seconds.sum(axis=1, keepdims=True), _MEMORY)
        for sums in (self.factors, self.places, self.seconds):
            sums *= left

    @property
    def known(self) -> list[int]:
        """The classes of which enough labels have come."""
        return np.flatnonzero(self.seconds.sum(axis=1) >= _ENOUGH).tolist()

    def reported_by(self, label: int, rows: Rows, ages: Array) -> Array:
        """For each row, the chance that a label of that class would have come by its age."""
        return np.interp(self._positions(rows, ages, label), np.arange(_BINS + 1), _curve(self.factors[label]))

    def quantiles(self, label: int, shares: Array) -> Array:
        """Of that class's delays, in seconds."""
        return np.expm1(_BIN * _inverse(_curve(self.seconds[label]), shares))

    def fair_delays(self, rows: Rows, delays: Array) -> Array | None:
        """When to learn labelled rows, so that no class comes sooner than the slowest. None if none is much quicker.

        A quick label waits for as long as a slow one of the same rank would have taken for that event.
        """
        if len(known := self.known) < 2:
            return None
        medians = {label: float(self.quantiles(label, np.array([0.5]))[0]) for label in known}
        slowest = max(known, key=medians.__getitem__)
        if not (quick := [label for label in known if _SOONER * (medians[label] + 1) < medians[slowest]]):
            return None
        fair = delays.copy()
        for label in quick:
            own = rows[places := np.flatnonzero(rows.labels == label)]
            # Delays in one bin are told apart by chance, or else those that come at once would all get one rank.
            within = draws((own.categories.sum(axis=1) + own.numbers.view(np.uint32).sum(axis=1)) % 1_000_003)
            positions = np.floor(self._positions(own, delays[places])) + within
            ranks = np.interp(positions, np.arange(_BINS + 1), _curve(self.factors[label]))
            # Exactly, where the slow label comes on a known day: else a new month's first labels would be of one class.
            bins = _inverse(_curve(self.factors[slowest]), ranks).astype(int).clip(max=_BINS - 1)
            within = self.places[slowest, bins] / np.maximum(self.factors[slowest, bins], 1e-300)
            factors = np.exp(_FIRST_FACTOR + _BIN * (bins + within))
            fair[places] = factors * self._scales(slowest, own) - 1
        return np.maximum(fair, delays)


def _curve(histogram: Array) -> Array:
    """The share that is below each bin's edge."""
    return np.append(0, sums := histogram.cumsum()) / max(sums[-1], 1e-300)


def _inverse(curve: Array, shares: Array) -> Array:
    """The positions at which a curve that never falls reaches `shares`."""
    bins = (curve.searchsorted(shares.clip(1e-9, 1 - 1e-9)) - 1).clip(0, len(curve) - 2)
    return bins + ((shares - curve[bins]) / np.maximum(curve[bins + 1] - curve[bins], 1e-300)).clip(0, 1)
