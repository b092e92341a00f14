"""The compiled loops that sum up each column of a window of events, for the reference profile."""

import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled

QUANTILES = 32  # that stand for a column's distribution in a window: more show smaller shifts, and take more room
_FEWEST_VALUES = 24  # in a window; a statistic of fewer is mostly chance


@compiled(error_model="numpy")
def category_statistics(
    hashes: Array, missing_hashes: Array, slots: Array, unknown: Array, newest_slots: Array
) -> tuple[Array, Array, Array]:
    """For each categorical column: the share of missing values, the share of new values, and the highest slot.

    `hashes`, `slots` and `unknown` are [rows, columns], and the others [columns]. Slots are given out in order of
    first sight, so a value is new if the model has no slot for it, or one above the column's `newest_slots`.
    """
    rows = len(hashes)
    columns = len(missing_hashes)
    missing_shares = np.zeros(columns)
    new_shares = np.zeros(columns)
    highest_slots = np.full(columns, -1)
    for row in range(rows):
        for column in range(columns):
            is_missing = hashes[row, column] == missing_hashes[column]
            slot = -1 if unknown[row, column] else slots[row, column]
            is_new = unknown[row, column] | (slot > newest_slots[column])
            missing_shares[column] += is_missing
            new_shares[column] += is_new & (not is_missing)
            highest_slots[column] = max(highest_slots[column], slot)
    for column in range(columns):
        missing_shares[column] /= rows
        new_shares[column] /= rows
    return missing_shares, new_shares, highest_slots


@compiled(error_model="numpy")
def number_statistics(sorted_columns: Array, earlier_log_sizes: Array) -> tuple[Array, Array, Array, Array]:
    """For each numeric column: its share of missing values, its quantiles, its log size, and the change in that.

    `sorted_columns` is [columns, rows], ascending with NaN last. A size is the median magnitude of the values that are
    not 0, and its change is from the mean of `earlier_log_sizes` [columns, windows]. Too few values give NaN.
    """
    columns = len(sorted_columns)
    missing_shares = np.empty(columns)
    quantiles = np.full((columns, QUANTILES), np.nan, np.float32)
    log_sizes = np.full(columns, np.nan)
    log_size_changes = np.empty(columns)
    for column, values in enumerate(sorted_columns):
        negative = positive = present = 0
        for value in values:
            negative += value < 0
            positive += value > 0
            present += not np.isnan(value)
        missing_shares[column] = (len(values) - present) / len(values)
        if present >= _FEWEST_VALUES:
            for place in range(QUANTILES):
                quantiles[column, place] = values[int(present * (place + 0.5) / QUANTILES)]
        if negative + positive >= _FEWEST_VALUES:
            log_sizes[column] = np.log(_median_magnitude(values[:present], negative, positive))
        log_size_changes[column] = log_sizes[column] - np.nanmean(earlier_log_sizes[column])
    return missing_shares, quantiles, log_sizes, log_size_changes


@compiled(inline="always", error_model="numpy")
def _median_magnitude(ascending: Array, negative: int, positive: int) -> float:
    """The median of the absolute values that are not 0, given the counts of each sign. It walks outwards from 0."""
    next_negative = negative - 1
    next_positive = len(ascending) - positive
    magnitude = 0.0
    for _ in range((negative + positive) // 2 + 1):
        no_positive_left = next_positive == len(ascending)
        if no_positive_left or (next_negative >= 0 and -ascending[next_negative] < ascending[next_positive]):
            magnitude = -ascending[next_negative]
            next_negative -= 1
        else:
            magnitude = ascending[next_positive]
            next_positive += 1
    return magnitude


@compiled(error_model="numpy")
def ks_distances(now: Array, earlier: Array) -> Array:
    """[columns]: the Kolmogorov-Smirnov distance between two samples of each column, each [columns, values]."""
    distances = np.zeros(len(now))
    for column in range(len(now)):
        for value in now[column]:
            below, up_to = _shares_below(now[column], value)
            was_below, was_up_to = _shares_below(earlier[column], value)
            distance = max(abs(below - was_below), abs(up_to - was_up_to))
            if distance > distances[column]:  # a NaN, from an empty sample, is not
                distances[column] = distance
    return distances


@compiled(allocates=False, error_model="numpy")
def _shares_below(sample: Array, value: float) -> tuple[float, float]:
    """The share of `sample` that is below `value`, and the share that is at most `value`. A NaN is left out."""
    below = up_to = present = 0
    for place in range(len(sample)):
        below += sample[place] < value
        up_to += sample[place] <= value
        present += not np.isnan(sample[place])
    return below / present, up_to / present
