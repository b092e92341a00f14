"""The arithmetic on one key's counts and means, which decay exponentially with time.

`values` float32 [width] is one row of an `Activity`, laid out as `activity_rows.py` says. `numbers` are an event's
numeric columns, with NaN for a missing one. `half_lives` [SPANS] and `elapsed` are in milliseconds.
"""

import numpy as np

from ...arrays import Array
from ...compiled import compiled
from .activity_rows import COUNTS, GAP, LONG_COUNT, MEANS, PER_NUMBER, SPANS

_SMALLEST_COUNT = 1e-3  # events. What is left of a float32 count below this is too little to work out a mean from
_SMALLEST_SIZE = np.float32(1e-6)  # added to a divisor, for a number that has always been 0


@compiled(allocates=False, error_model="numpy", forceinline=True)
def decay(values: Array, elapsed: int, half_lives: Array) -> None:
    """Bring the counts forward to an event that comes `elapsed` after the latest, and note that gap."""
    if values[LONG_COUNT]:
        values[GAP] = elapsed / 1000
    for span in range(SPANS):
        values[COUNTS + span] *= np.exp2(-elapsed / half_lives[span])


@compiled(allocates=False, error_model="numpy", forceinline=True)
def read_features(values: Array, numbers: Array, features: Array) -> None:
    """Write an event's `features`, which may be the same array as `values`.

    They are the gap and the counts, and then for each number four differences, in units of its mean size.
    """
    for place in range(MEANS):
        features[place] = values[place]
    for column, number in enumerate(numbers):
        start = MEANS + PER_NUMBER * column
        short_mean = values[start]
        middle_mean = values[start + 1]
        long_mean = values[start + 2]
        size = values[start + SPANS] + _SMALLEST_SIZE
        features[start] = (number - middle_mean) / size
        features[start + 1] = (number - long_mean) / size
        features[start + 2] = (short_mean - long_mean) / size
        features[start + 3] = (middle_mean - long_mean) / size


@compiled(allocates=False, error_model="numpy", forceinline=True)
def add_event(values: Array, numbers: Array, elapsed: int, half_lives: Array) -> None:
    """Count an event. With a negative `elapsed` it is out of order, and weighs what would be left of it by now."""
    for span in range(SPANS):
        weight = 1.0 if elapsed >= 0 else np.exp2(elapsed / half_lives[span])
        values[COUNTS + span] += weight
        share = weight / values[COUNTS + span]
        for column, number in enumerate(numbers):
            if np.isnan(number):
                continue
            start = MEANS + PER_NUMBER * column
            values[start + span] = _moved_mean(values[start + span], number, share)
            if span == SPANS - 1:
                values[start + SPANS] = _moved_mean(values[start + SPANS], abs(number), share)


@compiled(allocates=False, forceinline=True)
def _moved_mean(mean: float, number: float, share: float) -> float:
    """The mean once `number` has that share of all the weight. A mean of nothing is NaN."""
    return number if np.isnan(mean) else mean + share * (number - mean)


@compiled(allocates=False, error_model="numpy")
def remove_latest_event(values: Array, numbers: Array) -> None:
    """Undo `add_event` for the latest event. A span with next to nothing left gets the mean of the next longer one."""
    for column, number in enumerate(numbers):
        if np.isnan(number):
            continue
        start = MEANS + PER_NUMBER * column
        size = values[start + SPANS]
        values[start + SPANS] += (size - abs(number)) / max(values[LONG_COUNT] - 1, _SMALLEST_COUNT)
        earlier_mean = np.nan
        for span in range(SPANS - 1, -1, -1):
            mean = values[start + span]
            other_events = values[COUNTS + span] - 1
            if other_events > _SMALLEST_COUNT:
                earlier_mean = mean + (mean - number) / other_events
            values[start + span] = earlier_mean
    for span in range(SPANS):
        values[COUNTS + span] -= 1
