"""Reads each event's features from its key's row of an `Activity`, and then counts the event there.

A key is the hash of one value of an entity, such as one customer, and its row has decayed counts and means of its
events. A learner is the process that learns, and a scorer only predicts.

A learner has one table. A scorer has two: the learner's `saved` table, which lags behind the stream and is only read,
and a table of its own, in which it counts the events that it gets meanwhile. For a learner, `saved` is empty.

A `moment` is an event's `clock.MOMENT`. Times and half-lives are in milliseconds.
"""

from typing import Any, NamedTuple

import numpy as np

from ...arrays import Array
from ...compiled import compiled
from ...key_index import ABSENT, find
from .activity_rows import LONG_COUNT, Activity, clear_row, copy_row, new_row
from .clock import NO_TIME, mended_time
from .decayed import add_event, decay, read_features, remove_latest_event
from .keys import NO_ENTITY

# What became of an event. The table of labels has the same rows, and follows this.
VISIT = np.dtype(
    [
        ("row", "i8"),  # the row that it was read from, or ABSENT
        ("saved_row", "i8"),  # for a scorer, the key's row in the learner's table, or ABSENT
        ("is_new", "?"),  # whether `row` was begun for this event
        ("is_overtaken", "?"),  # whether the learner's table had already got past it, so that it was not counted
    ],
    align=True,
)


class EntityEvents(NamedTuple):
    """Events, as one entity sees them."""

    keys: Array  # uint64 [events]
    moments: Array  # MOMENT [events]
    fingerprints: Array  # int64 [events], which tell events of one time apart
    numbers: Array  # float32 [events, numbers]


@compiled(allocates=False, nogil=True, error_model="numpy")
def observe(
    table: Activity,
    saved: Activity,
    half_lives: Array,
    cap: int,
    counts: bool,
    events: EntityEvents,
    features: Array,
    visits: Array,
) -> None:
    """Write each event's `features` [events, width or more], and then, if it `counts`, count it in `table`.

    `visits` VISIT [events] come as zeros, and are filled in. `cap` is the most rows that `table` may have.
    """
    short_half_life = half_lives[0]
    long_half_life = half_lives[-1]
    for event, key in enumerate(events.keys):
        visit = visits[event]
        visit["row"] = ABSENT
        visit["saved_row"] = ABSENT
        if key == NO_ENTITY:
            continue
        moment = events.moments[event]
        numbers = events.numbers[event]
        fingerprint = events.fingerprints[event]

        if saved.fill[0]["rows"]:
            visit["saved_row"] = find(saved.keys, saved.heads, saved.links, key)
        if visit["saved_row"] != ABSENT and moment["time"] != NO_TIME:
            saved_stamp = saved.stamps[visit["saved_row"]]
            is_latest = moment["time"] == saved_stamp["time"] and fingerprint == saved_stamp["fingerprint"]
            if is_latest or moment["time"] < saved_stamp["time"]:
                _read_overtaken(saved.values[visit["saved_row"]], is_latest, numbers, features[event])
                visit["is_overtaken"] = True
                continue

        time = mended_time(moment, long_half_life)
        visit["row"] = find(table.keys, table.heads, table.links, key)
        if visit["row"] == ABSENT:
            visit["row"] = new_row(table, key, time, long_half_life, cap)
            visit["is_new"] = True
            clear_row(table, visit["row"], time)
        if visit["saved_row"] != ABSENT and (not counts or _saved_knows_more(table, saved, visit, long_half_life)):
            copy_row(table, visit["row"], saved, visit["saved_row"])

        stamp = table.stamps[visit["row"]]
        values = table.values[visit["row"]]
        now = max(time, moment["clock"])
        if stamp["time"] - now > short_half_life:
            stamp["time"] = now  # the stream never got there, so the row's time was wrong
        elapsed = time - stamp["time"]
        if elapsed >= 0:
            decay(values, elapsed, half_lives)
            stamp["time"] = time
            stamp["fingerprint"] = fingerprint
        read_features(values, numbers, features[event])
        if counts:
            add_event(values, numbers, elapsed, half_lives)


@compiled(allocates=False, error_model="numpy")
def _read_overtaken(saved_values: Array, is_latest: bool, numbers: Array, features: Array) -> None:
    """Write the features of an event that the learner's row has already got past, and leave that row as it is.

    If the event `is_latest` in the row, it is first taken out, so that it does not see itself.
    """
    for place, value in enumerate(saved_values):
        features[place] = value
    if is_latest:
        remove_latest_event(features, numbers)
    read_features(features, numbers, features)


@compiled(allocates=False, error_model="numpy", forceinline=True)
def _saved_knows_more(table: Activity, saved: Activity, visit: Any, long_half_life: float) -> bool:
    """Whether the learner's row has counted at least as many events as the scorer's, when decayed to the same time."""
    if visit["is_new"]:
        return True
    lead = (saved.stamps[visit["saved_row"]]["time"] - table.stamps[visit["row"]]["time"]) / long_half_life
    return saved.values[visit["saved_row"], LONG_COUNT] * np.exp2(lead) >= table.values[visit["row"], LONG_COUNT]
