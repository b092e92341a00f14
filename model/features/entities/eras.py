"""Keeps events that are dated far from the stream's time apart from the others.

Nothing in such events tells a wrong date from a stream that resumes after a gap. So each stretch of time, an era, has
its own row for a value of a key. That row starts as a copy of the value's latest earlier one, so a gap loses nothing,
and the earlier row stays as it is, for events that come back to its time.
"""

import numpy as np

from ...arrays import Array
from ...compiled import compiled
from ...key_index import ABSENT, find
from .clock import NO_TIME

ERAS = 4
LONGEST_REACH = 30 * 86_400_000
# Of an era: its earliest and latest times; the stream's time when it began; its events, fading; 1 for the last event's.
START, END, FORKED_AT, _WEIGHT, _CURRENT = range(5)
_ESTABLISHED = 5  # events
_FADES_AT = 2**16
_SALT = np.uint64(0xD6E8FEB86659FD93)


def first_eras(now: int) -> Array:
    """int64 [ERAS, 5], for a stream that has got to `now`."""
    eras = np.zeros((ERAS, 5), np.int64)
    eras[0] = NO_TIME, now, NO_TIME, _ESTABLISHED, 1
    return eras


def stream_time(eras: Array) -> int:
    """The latest time that more than a few events bear out."""
    return int(eras[eras[:, _WEIGHT] >= _ESTABLISHED, END].max(initial=NO_TIME))


def has_leapt(eras: Array) -> bool:
    return bool(eras[1, _WEIGHT])


@compiled(nogil=True)
def follow(eras: Array, times: Array, reach: int) -> Array:
    """For each event, the number of its era, and that era's START, END and FORKED_AT. The number is -1 until a leap."""
    found, current = np.empty((len(times), 4), np.int64), int(eras[:, _CURRENT].argmax())
    for event, time in enumerate(times):
        if time != NO_TIME:
            if eras[0, END] == NO_TIME:
                eras[0, END] = time
            if eras[1, _WEIGHT] or abs(time - eras[0, END]) > reach:
                current = _era_at(eras, time, reach, current)
            eras[current, START], eras[current, END] = min(eras[current, START], time), max(eras[current, END], time)
            eras[current, _WEIGHT] += 1
            if eras[current, _WEIGHT] >= _FADES_AT:
                for era in range(ERAS):
                    eras[era, _WEIGHT] -= eras[era, _WEIGHT] // 2
        found[event, 0] = current if eras[1, _WEIGHT] else -1
        for column in range(3):
            found[event, 1 + column] = eras[current, column]
    for era in range(ERAS):
        eras[era, _CURRENT] = era == current
    return found


@compiled()
def _era_at(eras: Array, time: int, reach: int, current: int) -> int:
    """The heaviest within reach. If there is none, the lightest makes way, unless the stream is in it."""
    near = lightest = -1
    heaviest = 0
    for era in range(ERAS):
        weight = eras[era, _WEIGHT]
        if weight and abs(time - eras[era, END]) <= reach and (near < 0 or weight > eras[near, _WEIGHT]):
            near = era
        if (era != current or weight < _ESTABLISHED) and (lightest < 0 or weight < eras[lightest, _WEIGHT]):
            lightest = era
        if weight > eras[heaviest, _WEIGHT]:
            heaviest = era
    if near >= 0:
        return near
    eras[lightest, FORKED_AT], eras[lightest, _WEIGHT] = eras[heaviest, END], 0
    eras[lightest, START] = eras[lightest, END] = time
    return lightest


@compiled(inline="always")
def salted(key: np.uint64, era: int) -> np.uint64:
    """The key of a value's row in that era."""
    return key + _SALT * np.uint64(era)


@compiled()
def latest_row(
    keys: Array, heads: Array, links: Array, latest: Array, key: np.uint64, until: int, or_until: int
) -> int:
    """Of a value's rows, the one with the latest event up to `until`, or else up to `or_until`."""
    for limit in (until, or_until):
        best = ABSENT
        for era in range(ERAS):
            row = find(keys, heads, links, salted(key, era))
            if row != ABSENT and latest[row] <= limit and (best == ABSENT or latest[row] > latest[best]):
                best = row
        if best != ABSENT:
            return best
    return ABSENT


@compiled(nogil=True)
def label_rows(
    keys: Array, heads: Array, links: Array, latest: Array, wanted: Array, times: Array, eras: Array, reach: int
) -> Array:
    """[labels, ERAS]: the rows that have counted each label's event, be it as a copy of another."""
    rows = np.full((len(wanted), ERAS), ABSENT, np.int64)
    for label, key in enumerate(wanted):
        time = eras[eras[:, _CURRENT].argmax(), END] if times[label] == NO_TIME else times[label]
        only = -1  # an era that lies before the one that it forked from is the source of no copies
        for era in range(ERAS):
            if eras[era, START] <= time <= eras[era, END] < eras[era, FORKED_AT] - reach:
                only = era
        for era in range(ERAS):
            row = find(keys, heads, links, salted(key, era))
            if row != ABSENT and only in (-1, era) and latest[row] >= time - reach:
                rows[label, era] = row
    return rows


@compiled(nogil=True)
def kindred_rows(keys: Array, heads: Array, links: Array, latest: Array, others: Array, their_latest: Array) -> Array:
    """For each of another table's rows, this table's latest row of the same value that is not later."""
    rows = np.full(len(others), ABSENT, np.int64)
    for other, key in enumerate(others):
        until = their_latest[other]
        for era in range(ERAS):
            row = latest_row(keys, heads, links, latest, key - _SALT * np.uint64(era), until, until)
            if row != ABSENT and (rows[other] == ABSENT or latest[row] > latest[rows[other]]):
                rows[other] = row
    return rows
