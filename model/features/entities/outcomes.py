"""What a key's labels have been. A label counts by the time of its event, however late it came."""

from typing import NamedTuple

import numpy as np

from ...arrays import Array
from ...compiled import compiled
from ...key_index import ABSENT
from .activity import LATEST as LATEST_EVENT
from .activity import Counted
from .clock import NO_TIME

NO_PERIOD = -1
LIVE, KEPT = range(2)  # a row's two copies: as it is, and as it was before this period's first label
_LATEST, _SAME_SINCE = range(2)  # the last axis of `Outcomes.times`
_LAST_LABEL, _SPANS = range(2)  # of `Outcomes.values`. Each span has a weight, and then a mean for each output
_LEADING = 3  # features before the means


class Outcomes(NamedTuple):
    times: Array  # int64 [rows, 2, 2]: of the latest labelled event, and of the first in its run of equal labels
    values: Array  # float32 [rows, 2, width]; all zero before the first label
    periods: Array  # int32 [rows]: the period of the row's latest change


def empty(spans: int, outputs: int) -> Outcomes:
    values = np.zeros((0, 2, _SPANS + spans * (1 + outputs)), np.float32)
    return Outcomes(np.zeros((0, 2, 2), np.int64), values, np.zeros(0, np.int32))


@compiled(nogil=True)
def read(table: Outcomes, counted: Counted, times: Array, spans: int, hidden: int, features: Array) -> None:
    """The labels of the period `hidden` are not read. A row that `began` anew has only its source's labels.

    The table may hold the very label of an event that it has `passed`, so that gets only a copy from before it.
    """
    stamps, values, periods = table
    rows, began, sources, _, passed = counted
    outputs = (features.shape[1] - _LEADING) // spans
    for event, row in enumerate(rows):
        if row == ABSENT:
            continue
        source = sources[event]
        if began[event] and source == ABSENT:
            values[row] = 0
        elif began[event]:
            stamps[row] = stamps[source]
            values[row] = values[source]
            periods[row] = periods[source]
        too_new = passed[event] and stamps[row, LIVE, _LATEST] >= times[event]
        side = KEPT if too_new or periods[row] == hidden else LIVE
        if values[row, side, _SPANS] and not (too_new and stamps[row, KEPT, _LATEST] >= times[event]):
            features[event, 0] = values[row, side, _LAST_LABEL]
            features[event, 1] = max(times[event] - stamps[row, side, _LATEST], 0) / 1000
            features[event, 2] = max(times[event] - stamps[row, side, _SAME_SINCE], 0) / 1000
            for span in range(spans):
                for output in range(outputs):
                    mean = values[row, side, _SPANS + span * (1 + outputs) + 1 + output]
                    features[event, _LEADING + span * outputs + output] = mean


@compiled(nogil=True, error_model="numpy")
def add(
    table: Outcomes,
    rows: Array,
    times: Array,
    event_stamps: Array,
    targets: Array,
    replaced: Array,
    half_lives: Array,
    period: int,
) -> None:
    """No label can be of a later event than its key's latest, which bounds a wrong time.

    `replaced` is NaN for a first label. A correction moves the means by the difference, and adds no weight.
    """
    stamps, values, periods = table
    outputs, latest_events = targets.shape[1], event_stamps[:, LATEST_EVENT]
    for event, row in enumerate(rows):
        if row == ABSENT:
            continue
        if periods[row] != period:
            periods[row] = period
            for place in range(values.shape[2]):
                values[row, KEPT, place] = values[row, LIVE, place]
            for place in range(2):
                stamps[row, KEPT, place] = stamps[row, LIVE, place]
        time = latest_events[row] if times[event] == NO_TIME else min(times[event], latest_events[row])
        label = targets[event, 0] if outputs == 1 else np.float32(targets[event].argmax())
        first = not values[row, LIVE, _SPANS]
        elapsed = 0 if first else time - min(stamps[row, LIVE, _LATEST], latest_events[row])
        if elapsed >= 0:
            if first or label != values[row, LIVE, _LAST_LABEL]:
                stamps[row, LIVE, _SAME_SINCE] = time
            stamps[row, LIVE, _LATEST], values[row, LIVE, _LAST_LABEL] = time, label
        corrects = elapsed <= 0 and not (first or np.isnan(replaced[event, 0]))  # else its first label is not in here
        for span, half_life in enumerate(half_lives):
            at, left = _SPANS + span * (1 + outputs), np.exp2(-abs(elapsed) / half_life)
            weight = left if elapsed < 0 else 1.0
            values[row, LIVE, at] = values[row, LIVE, at] * (1.0 if elapsed < 0 else left) + (
                0.0 if corrects else weight
            )
            for output in range(outputs):
                before = replaced[event, output] if corrects else values[row, LIVE, at + 1 + output]
                values[row, LIVE, at + 1 + output] += (targets[event, output] - before) * weight / values[row, LIVE, at]
