"""What each key's labels have been. A label counts by the time of its event, however late it came.

The table has the same rows as the entity's `Activity`. Labels come in periods, and those of the present period can be
hidden or taken back. So each row has two copies: LIVE as it is, and KEPT as it was before its latest period's labels.

One copy's `values` are the latest label and then, for each half-life (span), the labels' decayed weight and a mean
for each output. They are all 0 before the first label. Times and half-lives are in milliseconds.

A key is the hash of one value of an entity, such as one customer. The `Activity` counts the keys' events.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from ...arrays import Array, State
from ...axes import Names
from ...compiled import compiled
from ...key_index import ABSENT
from .clock import NO_TIME, mended_time

NO_PERIOD = -1
LIVE = 0
KEPT = 1
# The times of the latest labelled event, and of the first in its run of equal labels.
LABEL_TIMES = np.dtype([("latest", "i8"), ("same_since", "i8")])
# The places in `values`, whose width depends on the task.
_LAST_LABEL = 0
_FIRST_WEIGHT = 1
_FEATURES_BEFORE_MEANS = 3


class Outcomes(NamedTuple):
    times: Array  # LABEL_TIMES [rows, 2 copies]
    values: Array  # float32 [rows, 2 copies, width]
    periods: Array  # int32 [rows]: the period of the row's latest change


def empty(spans: int, outputs: int) -> Outcomes:
    values = np.zeros((0, 2, _FIRST_WEIGHT + spans * (1 + outputs)), np.float32)
    return Outcomes(np.zeros((0, 2), LABEL_TIMES), values, np.zeros(0, np.int32))


def row_names(spans: int, outputs: int) -> Names:
    """A name for each of one copy's `values`."""
    return ["latest label", *itertools.product(range(spans), ("weight", *range(outputs)))]


def restored(state: State) -> Outcomes:
    """A table that works on the arrays of `state` itself."""
    return Outcomes(state["times"].view(LABEL_TIMES)[:, :, 0], state["values"], state["periods"])


def state_of(table: Outcomes, rows: int) -> State:
    """Views of the first `rows` rows, as plain numbers."""
    times = table.times[:rows, :, None].view(np.int64)
    return {"times": times, "values": table.values[:rows], "periods": table.periods[:rows]}


@compiled(allocates=False, nogil=True)
def read(
    table: Outcomes,
    visits: Array,
    moments: Array,
    long_half_life: float,
    spans: int,
    hidden_period: int,
    features: Array,
) -> None:
    """Write each event's label `features` [events, 3 + spans * outputs], without the labels of `hidden_period`.

    `visits` (`activity.VISIT`) say which row each event has, and a new row is first set up. The features of an event
    whose key has no labels are left as they are. `long_half_life` is that of the entity's events.
    """
    for event, visit in enumerate(visits):
        row = visit["row"]
        if row == ABSENT:
            continue
        if visit["is_new"]:
            _clear_row(table, row)
        time = mended_time(moments[event], long_half_life)
        copy = KEPT if table.periods[row] == hidden_period else LIVE
        if visit["is_overtaken"] and table.times[row, LIVE]["latest"] >= time:
            # The row may hold this event's own label. Read the older copy, or nothing, to avoid label leakage.
            copy = KEPT
            if table.times[row, KEPT]["latest"] >= time:
                continue
        if table.values[row, copy, _FIRST_WEIGHT]:
            _read_features(table.values[row, copy], table.times[row, copy], time, spans, features[event])


@compiled(allocates=False, forceinline=True)
def _clear_row(table: Outcomes, row: int) -> None:
    """Make it the row of a key without labels."""
    for copy in range(2):
        for place in range(table.values.shape[2]):
            table.values[row, copy, place] = 0


@compiled(allocates=False, forceinline=True)
def _read_features(values: Array, label_times: Any, time: int, spans: int, features: Array) -> None:
    """Write the latest label, its age at `time`, how long it has been the same (both in seconds), and the means."""
    features[0] = values[_LAST_LABEL]
    features[1] = max(time - label_times["latest"], 0) / 1000
    features[2] = max(time - label_times["same_since"], 0) / 1000
    outputs = (len(features) - _FEATURES_BEFORE_MEANS) // spans
    for span in range(spans):
        first_mean = _FIRST_WEIGHT + span * (1 + outputs) + 1
        for output in range(outputs):
            features[_FEATURES_BEFORE_MEANS + span * outputs + output] = values[first_mean + output]


@compiled(allocates=False, nogil=True, error_model="numpy")
def add(
    table: Outcomes,
    rows: Array,
    times: Array,
    event_stamps: Array,
    targets: Array,
    replaced: Array,
    half_lives: Array,
    long_half_life: float,
    period: int,
) -> None:
    """Take in labels, each in its one of `rows` [labels] unless that is ABSENT. `times` are those of their events.

    `targets` and `replaced` are [labels, outputs]. `replaced` is what a correction replaces, or NaN for a first label.
    `event_stamps` are the `Activity.stamps`. No label is of an event after its key's latest, which bounds a wrong time.
    One that is later by over `long_half_life`, that of the entity's events, belonged to a clock jump.
    """
    for place, row in enumerate(rows):
        if row == ABSENT:
            continue
        if table.periods[row] != period:
            _begin_period(table, row, period)
        values = table.values[row, LIVE]
        label_times = table.times[row, LIVE]
        latest_event = event_stamps[row]["time"]
        is_first = not values[_FIRST_WEIGHT]
        time = latest_event if times[place] == NO_TIME else min(times[place], latest_event)
        if label_times["latest"] - latest_event > long_half_life:  # the jump has been taken back since
            label_times["latest"] = time
            label_times["same_since"] = min(label_times["same_since"], time)
        if times[place] - latest_event > long_half_life and not is_first:
            time = min(label_times["latest"], time)  # a later time might outweigh the labels that are still to come
        elapsed = 0 if is_first else time - min(label_times["latest"], latest_event)
        if elapsed >= 0:
            label = _as_label(targets[place])
            if is_first or label != values[_LAST_LABEL]:
                label_times["same_since"] = time
            label_times["latest"] = time
            values[_LAST_LABEL] = label
        # The label that is replaced can be in the row only if the row has got as far as its event.
        corrects = not np.isnan(replaced[place, 0]) and not is_first and elapsed <= 0
        _move_means(values, targets[place], replaced[place], corrects, elapsed, half_lives)


@compiled(allocates=False, forceinline=True)
def _begin_period(table: Outcomes, row: int, period: int) -> None:
    """Keep the row as it is now, before the first label of `period` changes it."""
    table.periods[row] = period
    table.times[row, KEPT] = table.times[row, LIVE]
    for place in range(table.values.shape[2]):
        table.values[row, KEPT, place] = table.values[row, LIVE, place]


@compiled(allocates=False, forceinline=True)
def _as_label(target: Array) -> np.float32:
    """A target [outputs] as one number: itself, or for several classes the number of its class."""
    if len(target) == 1:
        return target[0]
    best = 0
    for output in range(1, len(target)):
        if target[output] > target[best]:
            best = output
    return np.float32(best)


@compiled(allocates=False, error_model="numpy", forceinline=True)
def _move_means(values: Array, target: Array, replaced: Array, corrects: bool, elapsed: int, half_lives: Array) -> None:
    """Add one label, whose event is `elapsed` after the latest labelled one, to each span's weight and means.

    One that `corrects` moves the means by its difference from `replaced`, and adds no weight.
    """
    outputs = len(target)
    for span, half_life in enumerate(half_lives):
        start = _FIRST_WEIGHT + span * (1 + outputs)
        decay = np.exp2(-abs(elapsed) / half_life)
        # Whichever is older has decayed: the label, or the row's earlier ones.
        weight = decay if elapsed < 0 else 1.0
        earlier_weight = values[start] * (1.0 if elapsed < 0 else decay)
        values[start] = earlier_weight if corrects else earlier_weight + weight
        for output in range(outputs):
            mean = start + 1 + output
            before = replaced[output] if corrects else values[mean]
            values[mean] += (target[output] - before) * weight / values[start]
