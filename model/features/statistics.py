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
from ..losses import Loss
from ..settings import ModelSettings
from ..task import Task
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

    def __init__(self, task: Task, settings: ModelSettings, overall: Array | None = None) -> None:
        self._loss, self._outputs = task.loss, (outputs := task.outputs)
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
        features = np.empty((len(slots), slots.shape[1] * self._per_column + self._levels), np.float32)
        _read(table, self.overall, slots, self._rates, self._loss, self._outputs, clock, features)
        return features

    def add(self, table: Array, slots: Array, targets: Array, weights: Array, clock: int) -> None:
        """Take in labelled events, the last of which makes the time `clock`."""
        _learn(table, self.overall, slots, targets, weights, self._rates, self._loss, self._settle_after, clock)


@compiled(inline="always")
def _means(table: Array, slot: int, rates: Array, outputs: int, clock: int, means: Array) -> None:
    for span in range(len(rates)):
        start = _SPANS + span * (1 + outputs)
        left = np.exp((table[slot, LAST] - clock) * rates[span]) if span else 1.0
        share = 1 / (left * table[slot, start] + PRIOR_EVENTS)
        for output in range(outputs):
            prior = means[(span - 1) * outputs + output] if span else 0.0
            means[span * outputs + output] = (left * table[slot, start + 1 + output] + PRIOR_EVENTS * prior) * share


@compiled(nogil=True, error_model="numpy")
def _read(
    table: Array, overall: Array, slots: Array, rates: Array, loss: Loss, outputs: int, clock: int, features: Array
) -> None:
    (count, columns), outputs = slots.shape, loss.outputs(outputs)
    means, each, seen = np.empty(len(rates) * outputs), 1 + len(rates) * outputs, max(overall[0, SIGHTINGS], 1)
    for column in range(columns):
        start, earlier = column * each, np.zeros(256, np.uint32)  # by a slot's last byte, an event that may have had it
        for event in range(count):
            slot = slots[event, column]
            other, earlier[slot & 255] = earlier[slot & 255], event
            if other < event and slots[other, column] == slot:
                for index in range(start, start + each):
                    features[event, np.uint64(index)] = features[other, np.uint64(index)]
                continue
            _means(table, slot, rates, outputs, clock, means)
            features[event, start] = table[slot, SETTLED] or table[slot, SIGHTINGS] / seen
            for index in range(len(means)):
                features[event, start + 1 + index] = means[index]
    _means(overall, 0, rates, outputs, clock, means)
    for index in range(features.shape[1] - columns * each):
        features[:, columns * each + index] = means[outputs + index]


@compiled(inline="always")
def _add(table: Array, slot: int, values: Array, weight: float, rates: Array, outputs: int, clock: int) -> None:
    for span in range(1 if table[slot, SETTLED] else 0, len(rates)):
        start, age = np.uint64(_SPANS + span * (1 + outputs)), table[slot, LAST] - clock
        left = np.exp(age * rates[span]) if span and age < 0 else 1.0
        table[slot, start] = left * table[slot, start] + weight
        for output in range(outputs):
            place = start + np.uint64(1 + output)
            table[slot, place] = left * table[slot, place] + weight * values[output]
    table[slot, LAST] = clock
    table[slot, SIGHTINGS] += 1


@compiled(nogil=True, error_model="numpy")
def _learn(
    table: Array,
    overall: Array,
    slots: Array,
    targets: Array,
    weights: Array,
    rates: Array,
    loss: Loss,
    settle_after: float,
    clock: int,
) -> None:
    outputs = loss.outputs(targets.shape[1])
    means, values = np.empty(len(rates) * outputs), np.empty(outputs, np.float32)
    for event in range(len(slots)):
        _add(overall, 0, targets[event], weights[event], rates, outputs, clock)
    _means(overall, 0, rates, outputs, clock, means)
    if len(rates) == 1:
        for output in range(outputs):
            means[output] = overall[0, _SPANS + 1 + output] / max(overall[0, _SPANS], 1e-9)
    for event in range(len(slots)):
        for output in range(outputs):  # from the stream's level, over the shortest span
            values[output] = targets[event, output] - np.float32(means[len(means) - outputs + output])
        for column in range(slots.shape[1]):
            slot = np.uint64(slots[event, column])
            _add(table, slot, values, weights[event], rates, outputs, clock)
            if table[slot, SIGHTINGS] == settle_after:
                table[slot, SETTLED] = settle_after / clock  # its frequency from now on
