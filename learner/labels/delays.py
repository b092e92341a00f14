"""How long each outcome takes to be reported: delay = scale(event) * factor, as in an accelerated failure time model.

The scale is fitted on the table, by one column if that explains the delays. Each class has a histogram of its
factors, which follows the stream. The histograms' axes are logarithmic, and a position is a point on such an axis,
where bin n runs from n to n + 1. Delays and ages are in seconds.

The table is the one that the model was bootstrapped from. `label` is a class's number, and a regression has one class.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ...model.arrays import Array, State
from ...model.axes import NOWHERE, Axes, carry
from ...model.data.sampling import draws
from ...model.data.schema import Rows, Schema

BIN_WIDTH = 0.025  # in the logarithm, so a delay is known to 2.5%
BINS = 1400  # they span a ratio of e to the 35th
_LEAST_LOG_FACTOR = -14.0  # at which the factors' axis begins: about a second, beside a scale of two weeks
_MOST_CATEGORIES = 32  # of a column that get a scale each: more fit closer, on fewer labels each
_PRIOR_LABELS = 10.0  # a category's scale starts from that of all, which counts as this many
_LEAST_SCALE_QUANTILE = 0.01  # of the delays: a line is not followed below that
_EQUAL_DELAYS = 1e-3  # of the longest: delays that differ by less are the ends of a fixed wait, and tell nothing
_MOST_TABLE_LABELS = 20_000  # that a table counts as, so that the stream can soon overrule it
_MEMORY_DELAYS = 2.0  # the histograms' memory, in the longest usual delay, so that it spans any burst of labels
_LONG_DELAY_SHARE = np.array([0.99])  # of the labels, that come within the longest usual delay
_LEAST_MEMORY_LABELS = 1000  # of all classes: more are smoother, and follow a change later
_ENOUGH_LABELS = 50  # of a class, before its histograms are used. Its memory is at least twice that
_UNLIKE_DELAYS_NATS = 10.0  # the log odds against classes with unlike delays; high, as they are looked for so often
_LARGEST_SURPRISE = 10.0  # standard deviations of a regression's label, from what its delay lets expect
_IN_TIME_SHARE = 0.99  # of the labels, that a default label waits for: more give fewer wrong defaults, and learn later
_WAIT_FACTOR = 1.5  # without a default label, the wait is this many times the longest delay, as the table may miss some
_LEAST_OLD_SHARE = 0.1  # of a table's rows that count as old enough to show a delay, which caps its weight at 10

_NO_COLUMN = NOWHERE
_MEAN, _LEAST, _INTERCEPT, _SLOPE = range(4)  # the columns of `scales`, whose width varies
_FIRST_CATEGORY = _INTERCEPT  # for a categorical column, its values' scales take the line's place


@dataclass
class DelayModel:
    """A regression has one class. A version holds the fields by these names."""

    column: Array  # [1]: the one that the scale depends on, among the numeric columns and then the categorical ones
    categories: Array  # that column's commonest hashes, ascending
    # [classes, values], in seconds: the mean delay, the least scale, and then a line's intercept and slope, or the
    # scale of each category and of all the others.
    scales: Array
    factors: Array  # [classes, bins]: the histogram of the factors
    places: Array  # [classes, bins]: the sum of those factors' places within their bins
    seconds: Array  # [classes, bins]: the histogram of the delays themselves
    waits: Array  # [2]: those that suit the table, without a default label and with one. NaN if there was no table
    # Of a regression: the sums of the products of 1, the delay and the label.
    moments: Array = field(default_factory=lambda: np.zeros((3, 3)))
    clock: Array = field(default_factory=lambda: np.full(1, -np.inf))  # [1]: the time of the stream's latest label

    @classmethod
    def start(cls, schema: Schema) -> Self:
        """A model that has seen no delay."""
        classes = len(schema.classes) or 1
        return cls(
            column=np.array([_NO_COLUMN]),
            categories=np.zeros(0, np.uint64),
            scales=np.zeros((classes, 2)),
            factors=np.zeros((classes, BINS)),
            places=np.zeros((classes, BINS)),
            seconds=np.zeros((classes, BINS)),
            waits=np.full(2, np.nan),
        )

    @classmethod
    def of_table(cls, schema: Schema, rows: Rows, delays: Array, ages: Array) -> Self:
        """Fit the model, and the waits that suit it, to a table.

        `delays` are NaN for the rows that have no label or no time for it. `ages` are the rows' at the table's end.
        """
        model = cls.start(schema)
        timed = ~np.isnan(delays)
        if not timed.any():
            return model
        timed_rows = rows[timed]
        delays = delays[timed]
        # A long delay shows only in the rows that are old enough, so it stands for the others too.
        old_enough_shares = 1 - np.sort(ages).searchsorted(delays) / len(ages)
        weights = 1 / np.maximum(old_enough_shares, _LEAST_OLD_SHARE)
        if np.ptp(delays) > _EQUAL_DELAYS * delays.max():
            model = model._with_best_column(schema, timed_rows, delays, weights)
            # A regression's open events are counted beside its labels, and so stand for themselves.
            model._count(timed_rows, delays, weights if schema.classes else np.ones(len(delays)))
            model._fade(min(_MOST_TABLE_LABELS / model.seconds.sum(), 1.0))
        longest_scale = max(model._scales(label, rows).max() for label in range(len(model.scales)))
        without_default = _WAIT_FACTOR * max(delays.max(), longest_scale)
        with_default = np.quantile(delays, _IN_TIME_SHARE, weights=weights, method="inverted_cdf")
        model.waits = np.array([without_default, with_default], float)
        return model

    def _with_best_column(self, schema: Schema, rows: Rows, delays: Array, weights: Array) -> Self:
        """A copy with scales by the column that best explains the delays, or by none, by Schwarz's criterion."""
        columns = [_NO_COLUMN, *range(len(_column_names(schema)))]
        candidates = [self._with_column(column, rows, delays, weights) for column in columns]
        return min(candidates, key=lambda candidate: candidate._misfit(rows, delays))

    def _with_column(self, column: int, rows: Rows, delays: Array, weights: Array) -> Self:
        """A copy in which each class's scale is fitted by this column: a line for a number, or a mean by category."""
        model = replace(self, column=np.array([column]))
        numeric_columns = rows.numbers.shape[1]
        if column >= numeric_columns:
            distinct, counts = np.unique(rows.categories[:, column - numeric_columns], return_counts=True)
            model.categories = np.sort(distinct[np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]])
        model.scales = np.zeros((len(self.scales), _SLOPE + 1 + len(model.categories)))
        classes = self._classes(rows)
        for label in np.unique(classes).tolist():
            members = classes == label
            model._fit_scales(label, rows[members], delays[members], weights[members])
        return model

    def _fit_scales(self, label: int, rows: Rows, delays: Array, weights: Array) -> None:
        """Fill one class's row of `scales`, from the rows of that class."""
        scales = self.scales[label]
        mean = np.average(delays, weights=weights)
        scales[_MEAN] = mean
        scales[_LEAST] = np.quantile(delays, _LEAST_SCALE_QUANTILE)
        scales[_INTERCEPT] = mean
        if len(self.categories):
            indices = self._category_indices(rows)
            count = len(self.categories) + 1
            delay_sums = np.bincount(indices, weights * delays, count) + _PRIOR_LABELS * mean
            weight_sums = np.bincount(indices, weights, count) + _PRIOR_LABELS
            scales[_FIRST_CATEGORY : _FIRST_CATEGORY + count] = delay_sums / weight_sums
        elif self.column[0] != _NO_COLUMN:
            values = rows.numbers[:, self.column[0]].astype(float)
            present = ~np.isnan(values)
            if present.any():  # weighted least squares, with a missing value at the centre
                centre = np.average(values[present], weights=weights[present])
                distances = np.where(present, values - centre, 0)
                slope = (weights * distances) @ (delays - mean) / ((weights * distances) @ distances + 1e-300)
                scales[_INTERCEPT] = mean - slope * centre
                scales[_SLOPE] = slope

    def _misfit(self, rows: Rows, delays: Array) -> float:
        """In nats: the negative log likelihood of the delays, plus the price of the scales' parameters.

        The log factors of each class are taken to follow Laplace's law, since a few delays of 0 are far off on this
        axis. Each class has its own spread, so a column that gives one outcome's exact day is sure to be found.
        """
        classes = self._classes(rows)
        positions = self._positions(rows, delays)
        parameters = 0 if self.column[0] == _NO_COLUMN else max(len(self.categories), 1)
        misfit = 0.0
        for label in np.unique(classes):
            of_class = positions[classes == label]
            spread = 1 + np.abs(of_class - np.median(of_class)).mean()  # in bins, and at least one
            misfit += len(of_class) * np.log(spread) + parameters * np.log(len(rows))
        return float(misfit)

    def state(self) -> State:
        return dict(vars(self))

    def with_columns(self, old: Schema, new: Schema) -> Self:
        """The model for a schema with other columns or more classes. If its column is gone, it goes by the mean."""
        model = type(self)(**carry(self.state(), _axes(old), _axes(new)))
        if model.column[0] == _NO_COLUMN:
            model.categories = model.categories[:0]
        return model

    def column_name(self, schema: Schema) -> str | None:
        """The column that the delays depend on, if any."""
        return None if self.column[0] == _NO_COLUMN else _column_names(schema)[self.column[0]]

    def _classes(self, rows: Rows) -> Array:
        """Each labelled row's class, which in a regression is 0."""
        return rows.labels.astype(int) if len(self.scales) > 1 else np.zeros(len(rows), int)

    def _category_indices(self, rows: Rows) -> Array:
        """The index of each row's value among `categories`. Any other value gets the index after the last."""
        values = rows.categories[:, self.column[0] - rows.numbers.shape[1]]
        indices = self.categories.searchsorted(values).clip(max=len(self.categories) - 1)
        return np.where(self.categories[indices] == values, indices, len(self.categories))

    def _scales(self, classes: Array | int, rows: Rows) -> Array:
        """Each row's expected delay for a label of `classes`, plus a second, so that a delay of 0 has a logarithm."""
        classes = np.broadcast_to(classes, len(rows))
        if len(self.categories):
            return 1 + self.scales[classes, _FIRST_CATEGORY + self._category_indices(rows)]
        if self.column[0] == _NO_COLUMN:
            return 1 + self.scales[classes, _MEAN]
        scales = self.scales[classes]
        values = rows.numbers[:, self.column[0]]
        on_line = np.maximum(scales[:, _INTERCEPT] + scales[:, _SLOPE] * values, scales[:, _LEAST])
        return 1 + np.where(np.isnan(values), scales[:, _MEAN], on_line)

    def _positions(self, rows: Rows, delays: Array, classes: Array | int | None = None) -> Array:
        """Where these delays lie on the factors' axis, for labels of `classes`: by default, the rows' labels."""
        scales = self._scales(self._classes(rows) if classes is None else classes, rows)
        log_factors = np.log((1 + np.maximum(delays, 0)) / scales)
        return ((log_factors - _LEAST_LOG_FACTOR) / BIN_WIDTH).clip(0, BINS - 1e-6)

    def add(self, rows: Rows, delays: Array, now: float) -> None:
        """Count the delays of rows whose labels have come by the time `now`. Older ones fade as the stream goes on.

        All classes fade alike, or else a rare one would keep its old delays, and seem slower or quicker than it is.
        """
        counts = self.seconds.sum(axis=1)
        if now > self.clock[0] > -np.inf and self.known:
            long_delay = max(self.quantiles(label, _LONG_DELAY_SHARE)[0] for label in self.known)
            by_time = np.exp((self.clock[0] - now) / (_MEMORY_DELAYS * (1 + long_delay)))
            by_count = max(_LEAST_MEMORY_LABELS / counts.sum(), 2 * _ENOUGH_LABELS / counts[self.known].min())
            self._fade(min(max(by_time, by_count), 1.0))
        self.clock[0] = max(self.clock[0], now)
        self._count(rows, delays, np.ones(len(rows)))

    def _count(self, rows: Rows, delays: Array, weights: Array) -> None:
        """Add labelled rows to the histograms and the moments."""
        classes = self._classes(rows)
        delays = np.maximum(delays, 0)
        within_bins, factor_bins = np.modf(self._positions(rows, delays))
        delay_bins = np.minimum(np.log1p(delays) / BIN_WIDTH, BINS - 1)
        np.add.at(self.factors, (classes, factor_bins.astype(int)), weights)
        np.add.at(self.places, (classes, factor_bins.astype(int)), weights * within_bins)
        np.add.at(self.seconds, (classes, delay_bins.astype(int)), weights)
        if len(self.scales) == 1 and rows.labels is not None:
            terms = np.stack([np.ones(len(delays)), delays, self._near_the_line(rows.labels, delays)])
            self.moments += (terms * weights) @ terms.T

    def _near_the_line(self, labels: Array, delays: Array) -> Array:
        """A regression's `labels`, with an absurd one pulled towards what its delay lets expect."""
        intercept, slope, explained = self.label_line()
        if not explained:
            return labels
        mean = self.moments[0, 2] / self.moments[0, 0]
        mean_square = self.moments[2, 2] / self.moments[0, 0]
        limit = _LARGEST_SURPRISE * np.sqrt(mean_square - mean**2)
        expected = intercept + slope * delays
        return labels.clip(expected - limit, expected + limit)

    def forget_labels(self) -> None:
        """Forget how a regression's label goes with its delay, as the labels were wrong or had another unit."""
        self.moments[:] = 0

    def _fade(self, factor: float) -> None:
        for sums in (self.factors, self.places, self.seconds, self.moments):
            sums *= factor

    def label_line(self) -> tuple[float, float, float]:
        """A regression's label by its delay: the line's intercept and slope, and the share of the variance on it."""
        if self.moments[0, 0] < _ENOUGH_LABELS:
            return 0.0, 0.0, 0.0
        products = self.moments / self.moments[0, 0]
        means = products[0, 1:]
        (delay_variance, covariance), (_, label_variance) = products[1:, 1:] - np.outer(means, means)
        if delay_variance <= (_EQUAL_DELAYS * means[0]) ** 2 or label_variance <= 0:
            return 0.0, 0.0, 0.0
        slope = covariance / delay_variance
        return means[1] - slope * means[0], slope, min(slope * covariance / label_variance, 1.0)

    @property
    def known(self) -> list[int]:
        """The classes of which enough labels have come."""
        return np.flatnonzero(self.seconds.sum(axis=1) >= _ENOUGH_LABELS).tolist()

    def reported_by(self, label: int, rows: Rows, ages: Array) -> Array:
        """For each row, the chance that a label of that class would have come by its age."""
        return self._shares_below(label, self._positions(rows, ages, label))

    def ranks_by(self, label: int, rows: Rows, delays: Array, ages: Array, ids: Array) -> Array:
        """For rows that got that label after `delays`: the share of those that come by their `ages` that are sooner."""
        known = ~np.isnan(delays)
        ranks = self._ranks(label, rows, np.where(known, delays, 0), _draws_for(rows, ids))
        ends_of_bins = np.ceil(self._positions(rows, ages, label))
        possible = np.maximum(self._shares_below(label, ends_of_bins), 1e-300)
        return np.where(known, np.minimum(ranks / possible, 1), np.nan)

    def _ranks(self, label: int, rows: Rows, delays: Array, uniform: Array) -> Array:
        """For rows that got that label after `delays`: the share of all such labels that are sooner.

        Delays in one bin are told apart by the `uniform` draws, or else those that come at once would get one rank.
        """
        return self._shares_below(label, np.floor(self._positions(rows, delays, label)) + uniform)

    def _shares_below(self, label: int, positions: Array) -> Array:
        """The share of that class's factors that lie below each of the positions."""
        return np.interp(positions, np.arange(BINS + 1), _cdf(self.factors[label]))

    def quantiles(self, label: int, shares: Array) -> Array:
        """The seconds within which these `shares` of that class's labels come."""
        return np.expm1(BIN_WIDTH * _inverse(_cdf(self.seconds[label]), shares))

    def settling_delays(self, rows: Rows, delays: Array, event_times: Array) -> Array | None:
        """After what delays these labelled rows are settled: when a label of any class would have come.

        That is the longest of the classes' delays at the row's own rank. So all classes are learned equally late, and
        none is favoured. None if the classes' delays are alike, so that all rows are settled as their labels come.
        """
        known = self.known
        held_share = self._held_share()
        if not held_share:
            return None
        milliseconds = np.abs(1000 * event_times).astype(np.uint64)
        is_held = _draws_for(rows, 3 * milliseconds) < held_share  # a draw that is unrelated to that of the rank
        settling = delays.copy()
        for label in known:
            members = np.flatnonzero(is_held & (rows.labels == label))
            of_class = rows[members]
            ranks = self._ranks(label, of_class, delays[members], _draws_for(of_class, milliseconds[members]))
            for other in known:
                if other != label:
                    settling[members] = np.maximum(settling[members], self._delays_at(other, of_class, ranks))
        return settling

    def _held_share(self) -> float:
        """The share of the labels to hold: by how much it is likelier than not that some class comes sooner.

        The evidence is the Kolmogorov-Smirnov statistic of each class's delays against those of all the others.
        """
        if len(self.known) < 2:
            return 0.0
        by_delay = self.seconds[self.known].cumsum(axis=1)
        of_others = by_delay.sum(axis=0) - by_delay
        counts = by_delay[:, -1]
        other_counts = of_others[:, -1]
        gaps = np.abs(by_delay / counts[:, None] - of_others / other_counts[:, None]).max(axis=1)
        nats = (2 * gaps**2 / (1 / counts + 1 / other_counts)).max()
        chance = 1 / (1 + np.exp(_UNLIKE_DELAYS_NATS - nats))
        return float(max(2 * chance - 1, 0))

    def _delays_at(self, label: int, rows: Rows, ranks: Array) -> Array:
        """How long a label of that class would take for each row, if it had that rank among its class."""
        bins = _inverse(_cdf(self.factors[label]), ranks).astype(int).clip(max=BINS - 1)
        # Exactly, where the label comes on a known day: else a new month's first labels would be of one class.
        within_bins = self.places[label, bins] / np.maximum(self.factors[label, bins], 1e-300)
        factors = np.exp(_LEAST_LOG_FACTOR + BIN_WIDTH * (bins + within_bins))
        return factors * self._scales(label, rows) - 1


def _draws_for(rows: Rows, keys: Array) -> Array:
    """A uniform number for each row that depends only on its features and its key, so that a replay draws the same."""
    feature_hashes = rows.categories.sum(axis=1) + rows.numbers.view(np.uint32).sum(axis=1)
    return draws((feature_hashes + keys) % 1_000_003)


def _axes(schema: Schema) -> dict[str, Axes]:
    """The layout of a `DelayModel`'s arrays."""
    classes = range(len(schema.classes) or 1)
    return {
        "column": Axes("one", places_in=_column_names(schema)),
        "scales": Axes(classes, "values"),
        "factors": Axes(classes, "bins"),
        "places": Axes(classes, "bins"),
        "seconds": Axes(classes, "bins"),
    }


def _column_names(schema: Schema) -> tuple[str, ...]:
    """The columns that a scale may depend on, as `DelayModel.column` numbers them."""
    return *schema.numeric, *schema.categorical


def _cdf(histogram: Array) -> Array:
    """[bins + 1]: the share of the histogram that is below each edge of its bins."""
    sums = histogram.cumsum()
    return np.append(0, sums) / max(sums[-1], 1e-300)


def _inverse(cdf: Array, shares: Array) -> Array:
    """The positions at which a cumulative distribution, given at the bins' edges, reaches `shares`."""
    bins = (cdf.searchsorted(shares.clip(1e-9, 1 - 1e-9)) - 1).clip(0, len(cdf) - 2)
    within_bins = (shares - cdf[bins]) / np.maximum(cdf[bins + 1] - cdf[bins], 1e-300)
    return bins + within_bins.clip(0, 1)
