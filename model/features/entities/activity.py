"""What a key's events say without their labels: how often they come, and what their numbers usually are.

Counts and means are kept as of the key's latest event, with one half-life for each of `SPANS`.
"""

from typing import NamedTuple

import numpy as np

from ...arrays import Array, State, with_room
from ...compiled import compiled
from ...key_index import ABSENT, find, index_of, link, unlink
from .clock import NO_TIME
from .eras import END, FORKED_AT, START, latest_row, salted

NO_ENTITY = 0
SPANS = 3
LATEST, _FINGERPRINT = range(2)  # the columns of `Activity.stamps`
_GAP, _COUNTS = 0, 1  # of `Activity.values`. Then, for each number, its means and its mean size
_MEANS, _PER_NUMBER = _COUNTS + SPANS, SPANS + 1
_LONG_COUNT = _MEANS - 1
_CANDIDATES = 8  # rows that are compared to choose the one to evict
_TRACE = 1e-3  # of a count: too little to work out a mean from


class Activity(NamedTuple):
    """A row for each value of a key. The arrays have spare room."""

    keys: Array  # uint64
    stamps: Array  # int64 [rows, 2]: the time and the fingerprint of the key's latest event
    values: Array  # float32 [rows, width]
    fill: Array  # the number of rows in use, and the row at which the next search for an idle key starts
    heads: Array  # the index
    links: Array


class EntityEvents(NamedTuple):
    """Events, as one key sees them."""

    keys: Array  # uint64, or NO_KEY
    times: Array
    clocks: Array  # the stream's clock at each
    eras: Array  # as `eras.follow` gives them
    fingerprints: Array
    numbers: Array  # float32 [n, numbers]


class Counted(NamedTuple):
    """What became of each event."""

    rows: Array  # in the table that counted it
    began: Array  # bool: it began that row anew
    sources: Array  # and if so, the row of another era that was copied, or ABSENT
    saved_rows: Array  # for a scorer, the row in the learner's table
    passed: Array  # bool: it was not counted, because the learner's table had got past it


def width(numbers: int) -> int:
    """Of a row of `values`, and also of an event's features."""
    return _MEANS + _PER_NUMBER * numbers


def with_numbers(values: Array, kept: Array) -> Array:
    """`values` with only these of their numbers."""
    return values.take(np.append(np.arange(_MEANS), width(0) + _PER_NUMBER * kept[:, None] + np.arange(_PER_NUMBER)), 1)


def empty(numbers: int) -> Activity:
    stamps, values = np.zeros((0, 2), np.int64), np.zeros((0, width(numbers)), np.float32)
    return restored({"keys": np.zeros(0, np.uint64), "stamps": stamps, "values": values, "fill": np.zeros(2, np.int64)})


def restored(state: State) -> Activity:
    index = index_of(state["keys"], int(state["fill"][0]))
    return Activity(state["keys"], state["stamps"], state["values"], state["fill"], *index)


def rows_of(table: Activity) -> State:
    return {name: getattr(table, name)[: table.fill[0]] for name in ("keys", "stamps", "values")}


def with_room_for(table: Activity, events: int, cap: int) -> Activity:
    if (rows := min(int(table.fill[0]) + events, cap)) <= len(table.keys):
        return table
    return restored({name: with_room(getattr(table, name), rows) for name in rows_of(table)} | {"fill": table.fill})


@compiled(nogil=True, error_model="numpy")
def observe(
    table: Activity,
    saved: Activity,
    reach: int,
    half_lives: Array,
    cap: int,
    counts: bool,
    events: EntityEvents,
    features: Array,
) -> Counted:
    """Fill in each event's `features`, and then, if it `counts`, count it in `table`.

    `saved` is empty for a learner. For a scorer it is the learner's table, which is only read: a key's row is
    taken from it whenever it has counted more. `reach` is that of its eras, or 0 if it has but one.
    """
    keys, stamps, values, _, heads, links = table
    saved_keys, saved_stamps, saved_values, saved_fill, saved_heads, saved_links = saved
    event_keys, times, clocks, eras, fingerprints, numbers = events
    short, long, count = half_lives[0], half_lives[-1], len(event_keys)
    rows, began, passed = np.full(count, ABSENT, np.int64), np.zeros(count, np.bool_), np.zeros(count, np.bool_)
    sources, saved_rows, left = rows.copy(), rows.copy(), np.empty(SPANS)
    latest, saved_latest = stamps[:, LATEST], saved_stamps[:, LATEST]
    for event in range(count):
        key, time, clock = event_keys[event], times[event], clocks[event]
        if key == NO_ENTITY:
            continue
        era, start, end, forked_at = (
            eras[event, 0],
            eras[event, 1 + START],
            eras[event, 1 + END],
            eras[event, 1 + FORKED_AT],
        )
        if reach:  # the learner may number its eras otherwise
            theirs = latest_row(saved_keys, saved_heads, saved_links, saved_latest, key, end + reach, forked_at + reach)
        else:
            theirs = find(saved_keys, saved_heads, saved_links, key) if saved_fill[0] else ABSENT
        saved_rows[event] = theirs
        if theirs != ABSENT and time != NO_TIME:
            same = time == saved_stamps[theirs, LATEST] and fingerprints[event] == saved_stamps[theirs, _FINGERPRINT]
            if same or time < saved_stamps[theirs, LATEST]:
                _read_passed(saved_values[theirs].copy(), same, numbers[event], features[event])
                passed[event] = True
                continue
        if time - clock > long >= abs(clock - forked_at):  # a leap ahead that too few events have yet borne out
            time = clock
        elif era >= 0 and not start <= clock <= end:
            clock = end  # the clock is still in another era
        if time == NO_TIME:
            time = clock
        own_key = salted(key, max(era, 0))
        row = find(keys, heads, links, own_key)
        if row == ABSENT or (era >= 0 and not start <= latest[row] <= end):
            source = latest_row(keys, heads, links, latest, key, end, forked_at) if era >= 0 else ABSENT
            if row == ABSENT:
                row = _new_row(table, own_key, time, long, cap)
                source = ABSENT if source == row else source  # it has just made way
            elif source != ABSENT and latest[source] == latest[row]:
                source = row  # a copy that has since counted events at the clock's time
            if source == ABSENT:
                stamps[row, LATEST], values[row] = time, np.nan
                values[row, _COUNTS:_MEANS] = 0
            else:
                stamps[row], values[row] = stamps[source], values[source]
            began[event], sources[event] = source != row, source
        if theirs != ABSENT:
            their_lead = (saved_stamps[theirs, LATEST] - stamps[row, LATEST]) / long
            blank = not counts or (began[event] and sources[event] == ABSENT)
            if blank or saved_values[theirs, _LONG_COUNT] * np.exp2(their_lead) >= values[row, _LONG_COUNT]:
                stamps[row], values[row] = saved_stamps[theirs], saved_values[theirs]
        if stamps[row, LATEST] - max(time, clock) > short:
            stamps[row, LATEST] = max(time, clock)  # the stream never got there, so that time was wrong
        elapsed = time - stamps[row, LATEST]
        for span in range(SPANS):
            left[span] = np.exp2(-abs(elapsed) / half_lives[span])
        if elapsed >= 0:
            _age(values, row, elapsed, left)
            stamps[row, LATEST], stamps[row, _FINGERPRINT] = time, fingerprints[event]
        _read(values[row], numbers[event], features[event])
        if counts:
            _count(values, row, numbers, event, left)
        rows[event] = row
    return Counted(rows, began, sources, saved_rows, passed)


@compiled(inline="always")
def _age(values: Array, row: int, elapsed: int, left: Array) -> None:
    """Bring a row up to a later event, which then weighs 1. An earlier one weighs what is `left` of it by now."""
    if values[row, _LONG_COUNT]:
        values[row, _GAP] = elapsed / 1000
    for span in range(SPANS):
        values[row, _COUNTS + span] *= left[span]
        left[span] = 1


@compiled(inline="always", error_model="numpy")
def _read(values: Array, numbers: Array, features: Array) -> None:
    for place in range(_MEANS):
        features[place] = values[place]
    for number in range(len(numbers)):
        at, value = _MEANS + _PER_NUMBER * number, numbers[number]
        short, middle, long, size = values[at], values[at + 1], values[at + 2], values[at + SPANS] + np.float32(1e-6)
        features[at], features[at + 1] = (value - middle) / size, (value - long) / size
        features[at + 2], features[at + 3] = (short - long) / size, (middle - long) / size


@compiled(error_model="numpy")
def _read_passed(values: Array, is_latest: bool, numbers: Array, features: Array) -> None:
    """If the event is the latest that `values` have counted, it is first taken out of them."""
    if is_latest:
        for number, value in enumerate(numbers):
            at, longer = _MEANS + _PER_NUMBER * number, np.nan
            if value == value:
                others = values[_LONG_COUNT] - 1
                values[at + SPANS] += (values[at + SPANS] - abs(value)) / max(others, _TRACE)
                for span in range(SPANS - 1, -1, -1):
                    mean, others = values[at + span], values[_COUNTS + span] - 1
                    values[at + span] = longer = mean + (mean - value) / others if others > _TRACE else longer
        values[_COUNTS:_MEANS] -= 1
    _read(values, numbers, features)


@compiled(inline="always", error_model="numpy")
def _count(values: Array, row: int, numbers: Array, event: int, weights: Array) -> None:
    for span in range(SPANS):
        values[row, _COUNTS + span] += weights[span]
        share = weights[span] / values[row, _COUNTS + span]
        for number in range(numbers.shape[1]):
            at, value = _MEANS + _PER_NUMBER * number, numbers[event, number]
            if value == value:
                values[row, at + span] = _moved(values[row, at + span], value, share)
                if span == SPANS - 1:
                    values[row, at + SPANS] = _moved(values[row, at + SPANS], abs(value), share)


@compiled(inline="always")
def _moved(mean: float, value: float, share: float) -> float:
    return mean + share * (value - mean) if mean == mean else value


@compiled(error_model="numpy")
def _new_row(table: Activity, key: np.uint64, now: int, half_life: float, cap: int) -> int:
    """At the cap, the least active of the next few keys makes way, so that no event waits for a sweep."""
    keys, stamps, values, fill, heads, links = table
    row = size = fill[0]
    if size < cap:
        fill[0] += 1
    else:
        row, least = fill[1], np.inf
        for step in range(_CANDIDATES):
            other = (fill[1] + step) % size
            worth = np.log2(values[other, _LONG_COUNT]) - abs(now - stamps[other, LATEST]) / half_life
            if worth < least:
                row, least = other, worth
        fill[1] = (fill[1] + _CANDIDATES) % size
        unlink(keys, heads, links, row)
    keys[row] = key
    link(keys, heads, links, row)
    return row
