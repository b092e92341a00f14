"""Label statistics of every category and of the whole stream, over several spans of time.

Time counts learned events. A row of the table is LAST, SIGHTINGS and SETTLED, and then for each span a
weight and the weighted sums of the outputs. The first span is the long run; the others decay.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from ..arrays import Array
from ..column_map import ColumnMap
from ..compiled import compiled
from ..settings import ModelSettings
from .encoder import Feature

LAST, SIGHTINGS, SETTLED, _SPANS = range(4)
PRIOR_EVENTS = 10.0  # a span's mean starts at the next longer span's, which counts as this many events


class LabelStatistics:
    """A category's sums are of its labels' distance from the stream's level, so that they do not tell the time.

    Its long-run mean and frequency stop moving after `settle_after` sightings: trees need a steady code to
    tell a category by.

    The stream's level is a feature only where there is one output. A level for every class would identify the
    moment, and trees would learn the past by heart.
    """

    def __init__(self, outputs: int, settings: ModelSettings, overall: Array | None = None) -> None:
        self._outputs = outputs
        self._rates = np.log(2) / np.array([np.inf, *sorted(settings.half_lives, reverse=True)])
        self._settle_after = float(settings.settle_after or np.inf)
        self._per_column = 1 + len(self._rates) * outputs
        self._levels = len(self._rates) - 1 if outputs == 1 else 0
        self.width = _SPANS + len(self._rates) * (1 + outputs)
        self.overall = np.zeros((1, self.width)) if overall is None else overall

    def features(self, columns: Sequence[str]) -> tuple[Feature, ...]:
        """Those that `read` gives. All but the frequency and the long-run means decay."""
        means = list(itertools.product(range(len(self._rates)), range(self._outputs)))
        own = [(False, "frequency"), *((span > 0, (span, output)) for span, output in means)]
        levels = (Feature(None, True, span) for span in range(self._levels))
        return *(Feature(column, *kind) for column in columns for kind in own), *levels

    @staticmethod
    def with_classes(table: Array, columns: ColumnMap) -> Array:
        return columns.with_classes(table, np.arange(table.shape[1], _SPANS, -1 - columns.outputs))

    def sums_between(self, before: Array, after: Array, clock: int) -> Array:
        """What was added to some rows. In place of the time of the last label is its age at `clock`."""
        sums = after - self._aged(before, after[:, LAST])
        sums[:, LAST] = clock - after[:, LAST]
        return sums.astype(np.float32)

    def with_sums(self, rows: Array, sums: Array, clock: int) -> Array:
        now = np.maximum(rows[:, LAST], clock - sums[:, LAST].astype(float))
        added, settled = self._aged(rows, now) + sums, rows[:, SETTLED] > 0
        long_run = slice(SETTLED, _SPANS + 1 + self._outputs)
        added[:, LAST], added[settled, long_run] = now, rows[settled, long_run]
        added[~settled, SETTLED] = (added[:, SIGHTINGS] * (added[:, SIGHTINGS] >= self._settle_after) / clock)[~settled]
        return added

    def add_overall(self, sums: Array, clock: int) -> None:
        self.overall[:, _SPANS:] = (self._aged(self.overall, np.array([clock])) + sums)[:, _SPANS:]
        self.overall[:, LAST], self.overall[:, SIGHTINGS] = clock, self.overall[:, SIGHTINGS] + sums[:, SIGHTINGS]

    def _aged(self, rows: Array, now: Array) -> Array:
        left = np.exp(np.minimum(rows[:, LAST] - now, 0)[:, None] * self._rates).repeat(1 + self._outputs, axis=1)
        return np.hstack([rows[:, :_SPANS], rows[:, _SPANS:] * left])

    def read(self, table: Array, slots: Array, clock: int) -> Array:
        """float32 [n, features]: each category's frequency and means, and then the stream's recent levels."""
        width = slots.shape[1] * self._per_column + self._levels
        return np.ascontiguousarray(_read(table, self.overall, slots, self._rates, self._outputs, clock)[:, :width])

    def add(self, table: Array, slots: Array, targets: Array, weights: Array, clock: int) -> None:
        """Take in labelled events, the last of which makes the time `clock`."""
        everything = np.zeros((len(targets), 1), np.int64)
        _add(self.overall, everything, targets, weights, self._rates, np.inf, clock)
        level = _read(table, self.overall, slots[:1, :0].copy(), self._rates, self._outputs, clock)
        if not level.size:
            level = (self.overall[:, _SPANS + 1 :] / max(self.overall[0, _SPANS], 1e-9)).astype(np.float32)
        _add(table, slots, targets - level[:, -self._outputs :], weights, self._rates, self._settle_after, clock)


@compiled(inline="always")
def _means(row: Array, rates: Array, outputs: int, clock: int, means: Array) -> None:
    for span in range(len(rates)):
        start = _SPANS + span * (1 + outputs)
        left = np.exp((row[LAST] - clock) * rates[span]) if span else 1.0
        share = 1 / (left * row[start] + PRIOR_EVENTS)
        for output in range(outputs):
            prior = means[(span - 1) * outputs + output] if span else 0.0
            means[span * outputs + output] = (left * row[start + 1 + output] + PRIOR_EVENTS * prior) * share


@compiled(nogil=True, error_model="numpy")
def _read(table: Array, overall: Array, slots: Array, rates: Array, outputs: int, clock: int) -> Array:
    count, columns = slots.shape
    means, levels = np.empty(len(rates) * outputs), np.empty(len(rates) * outputs)
    _means(overall[0], rates, outputs, clock, levels)
    each = 1 + len(means)
    features = np.empty((count, columns * each + len(levels) - outputs), np.float32)
    for event in range(count):
        for column in range(columns):
            row = table[slots[event, column]]
            _means(row, rates, outputs, clock, means)
            features[event, column * each] = row[SETTLED] or row[SIGHTINGS] / max(overall[0, SIGHTINGS], 1)
            for index in range(len(means)):
                features[event, column * each + 1 + index] = means[index]
        for index in range(outputs, len(levels)):
            features[event, columns * each + index - outputs] = levels[index]
    return features


@compiled(allocates=False, nogil=True, error_model="numpy")
def _add(
    table: Array, slots: Array, values: Array, weights: Array, rates: Array, settle_after: float, clock: int
) -> None:
    outputs = values.shape[1]
    for event in range(len(slots)):
        for column in range(slots.shape[1]):
            row = table[slots[event, column]]
            for span in range(1 if row[SETTLED] else 0, len(rates)):
                start = _SPANS + span * (1 + outputs)
                left = np.exp((row[LAST] - clock) * rates[span]) if span and row[LAST] < clock else 1.0
                row[start] = left * row[start] + weights[event]
                for output in range(outputs):
                    place = start + 1 + output
                    row[place] = left * row[place] + weights[event] * values[event, output]
            row[LAST] = clock
            row[SIGHTINGS] += 1
            if row[SIGHTINGS] == settle_after:
                row[SETTLED] = settle_after / clock  # its frequency from now on
