"""Label statistics of every category and of the whole stream, over several spans of time.

These are target encodings that fade. Time counts learned events. A row of the table, for one category, is:

    LAST       the time of its latest label, at which its sums are up to date
    SIGHTINGS  how many labels it has had
    SETTLED    0, or the frequency that it had when its long run was frozen
    and then, for each span: the labels' weight, and a weighted sum for each output

The first span is the long run, which never decays. The others decay at `rates`, from the slowest to the fastest.
`overall` is one such row for the whole stream. Its means are the stream's levels.

A slot is a category's row number in that table.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from ..arrays import Array
from ..axes import Names
from ..compiled import compiled
from ..losses import Loss
from ..settings import ModelSettings
from ..task import Task
from .encoder import Feature

LAST, SIGHTINGS, SETTLED, _FIRST_SPAN = range(4)  # columns of a row
PRIOR_EVENTS = 10.0  # a span's mean starts at the next longer span's, which counts as this many events
_SMALLEST_WEIGHT = 1e-9  # keeps a mean finite while no label has had any weight
_RECENT_SLOTS = 256  # that `_read` remembers, so as not to compute a common category's features again; a power of two


class LabelStatistics:
    """A category's sums are of its labels' distance from the stream's level, so that they do not tell the time.

    Its long-run mean and frequency stop moving after `settle_after` sightings: trees need a steady code to
    tell a category by.

    The stream's level is a feature only where there is one output. A level for every class would identify the
    moment, and trees would learn the past by heart.
    """

    def __init__(self, task: Task, settings: ModelSettings, overall: Array | None = None) -> None:
        self._loss = task.loss
        self._outputs = task.outputs
        self._rates = np.log(2) / np.array([np.inf, *sorted(settings.half_lives, reverse=True)])
        self._settle_after = float(settings.settle_after or np.inf)
        spans = len(self._rates)
        self._features_per_column = 1 + spans * task.outputs
        self._level_count = spans - 1 if task.outputs == 1 else 0
        self.width = _FIRST_SPAN + spans * (1 + task.outputs)
        self.overall = np.zeros((1, self.width)) if overall is None else overall

    def features(self, columns: Sequence[str]) -> tuple[Feature, ...]:
        """Describe the features that `read` gives for these columns, in order."""
        features = []
        for column in columns:
            features.append(Feature(column, recent=False, detail="frequency"))
            for span, output in itertools.product(range(len(self._rates)), range(self._outputs)):
                features.append(Feature(column, recent=span > 0, detail=(span, output)))
        for level in range(self._level_count):
            features.append(Feature(None, recent=True, detail=level))
        return tuple(features)

    def row_names(self, outputs: int) -> Names:
        """A name for each value in a row, were there so many outputs."""
        spans = itertools.product(range(len(self._rates)), ("weight", *range(outputs)))
        return ["last", "sightings", "settled", *spans]

    def read(self, table: Array, slots: Array, clock: int) -> Array:
        """float32 [n, features]: each category's frequency and means, and then the stream's recent levels."""
        features = np.empty((len(slots), slots.shape[1] * self._features_per_column + self._level_count), np.float32)
        _read(table, self.overall, slots, self._rates, self._loss, self._outputs, clock, features)
        return features

    def add(self, table: Array, slots: Array, targets: Array, weights: Array, clock: int) -> None:
        """Take in labelled events, the last of which makes the time `clock`."""
        _learn(table, self.overall, slots, targets, weights, self._rates, self._loss, self._settle_after, clock)


@compiled(inline="always")
def _means(table: Array, slot: int, rates: Array, outputs: int, clock: int, means: Array) -> None:
    """Write one row's means at the time `clock` into `means` [spans * outputs].

    Each is shrunk towards that of the next longer span, and the long run's towards 0.
    """
    for span in range(len(rates)):
        start = _FIRST_SPAN + span * (1 + outputs)
        decay = np.exp((table[slot, LAST] - clock) * rates[span]) if span else 1.0
        inverse_weight = 1 / (decay * table[slot, start] + PRIOR_EVENTS)
        for output in range(outputs):
            prior = means[(span - 1) * outputs + output] if span else 0.0
            total = decay * table[slot, start + 1 + output] + PRIOR_EVENTS * prior
            means[span * outputs + output] = total * inverse_weight


@compiled(nogil=True, error_model="numpy")
def _read(
    table: Array, overall: Array, slots: Array, rates: Array, loss: Loss, outputs: int, clock: int, features: Array
) -> None:
    """Fill `features` [n, features]: a frequency and the means for each of `slots` [n, columns], then the levels."""
    count, columns = slots.shape
    outputs = loss.outputs(outputs)
    means = np.empty(len(rates) * outputs)
    per_column = 1 + len(rates) * outputs
    all_sightings = max(overall[0, SIGHTINGS], 1)
    for column in range(columns):
        start = column * per_column
        latest_events = np.zeros(_RECENT_SLOTS, np.uint32)  # by a slot's low bits, an event that may have had it
        for event in range(count):
            slot = slots[event, column]
            low_bits = slot & (_RECENT_SLOTS - 1)
            earlier = latest_events[low_bits]
            latest_events[low_bits] = event
            if earlier < event and slots[earlier, column] == slot:
                for index in range(start, start + per_column):
                    features[event, np.uint64(index)] = features[earlier, np.uint64(index)]
                continue
            _means(table, slot, rates, outputs, clock, means)
            features[event, start] = table[slot, SETTLED] or table[slot, SIGHTINGS] / all_sightings
            for index in range(len(means)):
                features[event, start + 1 + index] = means[index]
    _means(overall, 0, rates, outputs, clock, means)
    first_level = columns * per_column
    for level in range(features.shape[1] - first_level):
        features[:, first_level + level] = means[outputs + level]  # the long run is left out


@compiled(inline="always")
def _add(table: Array, slot: int, values: Array, weight: float, rates: Array, outputs: int, clock: int) -> None:
    """Decay one row to the time `clock`, and add one label's `values` [outputs]. A settled long run is left alone."""
    first_moving_span = 1 if table[slot, SETTLED] else 0
    for span in range(first_moving_span, len(rates)):
        start = np.uint64(_FIRST_SPAN + span * (1 + outputs))
        age = clock - table[slot, LAST]
        decay = np.exp(-age * rates[span]) if span and age > 0 else 1.0
        table[slot, start] = decay * table[slot, start] + weight
        for output in range(outputs):
            place = start + np.uint64(1 + output)
            table[slot, place] = decay * table[slot, place] + weight * values[output]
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
    """Add a batch's targets to the stream's row, and then their distances from its level to their categories' rows.

    The level is the stream's mean over the shortest span. A category settles at its `settle_after`-th sighting.
    """
    outputs = loss.outputs(targets.shape[1])
    for event in range(len(slots)):
        _add(overall, 0, targets[event], weights[event], rates, outputs, clock)
    means = np.empty(len(rates) * outputs)
    _means(overall, 0, rates, outputs, clock, means)
    if len(rates) == 1:  # the long run is then the level, and must not be shrunk towards 0
        for output in range(outputs):
            means[output] = overall[0, _FIRST_SPAN + 1 + output] / max(overall[0, _FIRST_SPAN], _SMALLEST_WEIGHT)
    shortest_span = len(means) - outputs
    distances = np.empty(outputs, np.float32)
    for event in range(len(slots)):
        for output in range(outputs):
            distances[output] = targets[event, output] - np.float32(means[shortest_span + output])
        for column in range(slots.shape[1]):
            slot = np.uint64(slots[event, column])
            _add(table, slot, distances, weights[event], rates, outputs, clock)
            if table[slot, SIGHTINGS] == settle_after:
                table[slot, SETTLED] = settle_after / clock  # its frequency from now on
