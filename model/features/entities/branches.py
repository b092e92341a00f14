"""Time branches, which keep events that are dated far from the stream's time apart from the others.

After a clock jump, the events may have wrong dates, or the stream may have resumed after a gap. Only later events tell
which, and each event must be answered at once. Mending its time would have to choose, so both pasts are kept.

A branch is a stretch of time. An event belongs to it if it is within `reach` milliseconds of the branch's end. A key,
such as one customer, has a row in each branch, which starts as a copy of its latest earlier row. So a gap loses
nothing, and the earlier row stays as it is for events that come back to its time. Until a jump there is only branch 0.

Here `table` is an `Activity`: rows that are found by key, each stamped with the time of its latest event.
"""

import numpy as np

from ...arrays import Array
from ...compiled import compiled
from ...key_index import ABSENT, find
from .activity_rows import Activity
from .clock import NO_TIME, WINDOW

BRANCH = np.dtype(
    [
        ("start", "i8"),  # its earliest time
        ("end", "i8"),  # its latest time
        ("forked_at", "i8"),  # the stream's time when it began
        ("weight", "i8"),  # its number of events, in which old ones count less. 0 if the branch is unused
        ("is_current", "i8"),  # 1 if the last event was in it
    ]
)
NO_BRANCH = -1
BRANCHES = 4  # more would keep more wrong clocks apart, but after a jump each costs a look-up for every label
_ESTABLISHED_EVENTS = WINDOW // 2 + 1  # as many as move the stream's clock
_HALVING_EVENTS = 2**16  # all weights are halved when one gets here, so that a branch that was left can be outweighed
_SALT = np.uint64(0xD6E8FEB86659FD93)


def first_branches(now: int) -> Array:
    """BRANCH [BRANCHES], for a stream that has got to `now` without a jump."""
    branches = np.zeros(BRANCHES, BRANCH)
    first = branches[0]
    first["start"] = NO_TIME
    first["end"] = now
    first["forked_at"] = NO_TIME
    first["weight"] = _ESTABLISHED_EVENTS
    first["is_current"] = 1
    return branches


def established_time(branches: Array) -> int:
    """The latest time that more than a few events bear out."""
    established = branches["weight"] >= _ESTABLISHED_EVENTS
    return int(branches["end"][established].max(initial=NO_TIME))


@compiled(allocates=False, nogil=True)
def follow_branches(branches: Array, moments: Array, reach: int) -> None:
    """Put each event in the branch of its `time`, and note that branch in its moment, a `timeline.MOMENT`.

    An event without a time is in the branch of the one before it.
    """
    current = _current(branches)
    for moment in moments:
        if moment["time"] != NO_TIME:
            if branches[0]["end"] == NO_TIME:
                branches[0]["end"] = moment["time"]
            if branches[1]["weight"] or abs(moment["time"] - branches[0]["end"]) > reach:
                current = _branch_at(branches, moment["time"], reach, current)
            _add_event(branches, current, moment["time"])
        has_jumped = branches[1]["weight"] > 0
        moment["branch"] = current if has_jumped else NO_BRANCH
        moment["branch_start"] = branches[current]["start"]
        moment["branch_end"] = branches[current]["end"]
        moment["forked_at"] = branches[current]["forked_at"]
    for number in range(BRANCHES):
        branches[number]["is_current"] = 1 if number == current else 0


@compiled(allocates=False)
def _current(branches: Array) -> int:
    """The number of the last event's branch."""
    for number in range(BRANCHES):
        if branches[number]["is_current"]:
            return number
    return 0


@compiled(allocates=False, forceinline=True)
def _add_event(branches: Array, number: int, time: int) -> None:
    """Stretch that branch to `time`, and add 1 to its weight."""
    branch = branches[number]
    branch["start"] = min(branch["start"], time)
    branch["end"] = max(branch["end"], time)
    branch["weight"] += 1
    if branch["weight"] >= _HALVING_EVENTS:
        for each in branches:
            each["weight"] -= each["weight"] // 2  # rounds up, since 0 would mean unused


@compiled(allocates=False)
def _branch_at(branches: Array, time: int, reach: int, current: int) -> int:
    """The number of the heaviest branch within reach of `time`. If there is none, a new one is begun."""
    best = NO_BRANCH
    best_weight = 0
    for number, branch in enumerate(branches):
        if branch["weight"] > best_weight and abs(time - branch["end"]) <= reach:
            best = number
            best_weight = branch["weight"]
    return best if best != NO_BRANCH else _fork(branches, time, current)


@compiled(allocates=False)
def _fork(branches: Array, time: int, current: int) -> int:
    """Begin a branch at `time`, forked from the heaviest, and return its number.

    It takes the place of the lightest, though not of the `current` one if that is established.
    """
    heaviest = 0
    lightest = NO_BRANCH
    for number, branch in enumerate(branches):
        if branch["weight"] > branches[heaviest]["weight"]:
            heaviest = number
        may_go = number != current or branch["weight"] < _ESTABLISHED_EVENTS
        if may_go and (lightest == NO_BRANCH or branch["weight"] < branches[lightest]["weight"]):
            lightest = number
    new = branches[lightest]
    new["forked_at"] = branches[heaviest]["end"]
    new["start"] = time
    new["end"] = time
    new["weight"] = 0
    return lightest


@compiled(allocates=False, forceinline=True)
def key_in_branch(key: np.uint64, branch: int) -> np.uint64:
    """What the row of `key` in that branch is filed under. In branch 0 it is `key` itself."""
    return key + _SALT * np.uint64(branch)


@compiled(allocates=False)
def latest_row(table: Activity, key: np.uint64, until: int) -> int:
    """Of the rows that `key` has in all branches, the latest whose time is not after `until`, or ABSENT."""
    best = ABSENT
    for branch in range(BRANCHES):
        row = find(table.keys, table.heads, table.links, key_in_branch(key, branch))
        if row == ABSENT or table.stamps[row]["time"] > until:
            continue
        if best == ABSENT or table.stamps[row]["time"] > table.stamps[best]["time"]:
            best = row
    return best


@compiled(nogil=True)
def rows_for_labels(table: Activity, keys: Array, times: Array, branches: Array, reach: int) -> Array:
    """int64 [labels, BRANCHES]: the rows that have counted each label's event, or were copied from one that had.

    The others are ABSENT. `keys` and `times` [labels] are those of the labels' events.
    """
    rows = np.full((len(keys), BRANCHES), ABSENT, np.int64)
    now = branches[_current(branches)]["end"]
    for label, key in enumerate(keys):
        time = now if times[label] == NO_TIME else times[label]
        only = _backward_branch_at(branches, time, reach)
        for branch in range(BRANCHES):
            if only != NO_BRANCH and branch != only:
                continue
            row = find(table.keys, table.heads, table.links, key_in_branch(key, branch))
            if row != ABSENT and table.stamps[row]["time"] >= time - reach:
                rows[label, branch] = row
    return rows


@compiled(allocates=False)
def _backward_branch_at(branches: Array, time: int, reach: int) -> int:
    """The branch that holds `time` and came of a jump back, or NO_BRANCH. No later row is a copy of such a one's."""
    found = NO_BRANCH
    for number, branch in enumerate(branches):
        if branch["start"] <= time <= branch["end"] and branch["end"] < branch["forked_at"] - reach:
            found = number
    return found


@compiled(nogil=True)
def ancestor_rows(table: Activity, later: Activity) -> Array:
    """For each row of `later`, a table that has gone on from `table`: the row of `table` that it stems from, or ABSENT.

    That is the latest row of the same key, in any branch, that is not after it.
    """
    rows = np.full(later.fill[0]["rows"], ABSENT, np.int64)
    for place in range(len(rows)):
        for branch in range(BRANCHES):  # a row does not say which branch it is in, so each is tried
            key = later.keys[place] - _SALT * np.uint64(branch)
            row = latest_row(table, key, later.stamps[place]["time"])
            if row == ABSENT:
                continue
            if rows[place] == ABSENT or table.stamps[row]["time"] > table.stamps[rows[place]]["time"]:
                rows[place] = row
    return rows
