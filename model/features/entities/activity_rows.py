"""The table of what an entity's events say without their labels, and how its rows are made, saved and evicted.

It has a row for each key, which is the hash of one value of the entity, such as one customer. A row's `values` are as
of the key's latest event, and decay with three half-lives, which are called spans:

    the seconds between its last two events
    its number of events                      for the short, the middle and the long span
    then, for each numeric column: its mean   for the short, the middle and the long span
                       and its mean size      for the long span

An entity is a customer, a terminal or the like. A row's stamp has the time of its key's latest event.
"""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ...arrays import Array, State, with_room
from ...axes import Names
from ...compiled import compiled
from ...key_index import index_of, link, unlink

SPANS = 3
# The places in a row of `values`, whose width depends on the entity.
GAP = 0
COUNTS = 1
LONG_COUNT = COUNTS + SPANS - 1
MEANS = COUNTS + SPANS
PER_NUMBER = SPANS + 1

STAMP = np.dtype([("time", "i8"), ("fingerprint", "i8")])  # of a key's latest event
FILL = np.dtype([("rows", "i8"), ("cursor", "i8")])  # rows in use, and where the next search for one to evict starts
ROW_ARRAYS = "keys", "stamps", "values"  # those of the saved arrays that have a row for each key
_EVICTION_CANDIDATES = 8  # rows. More would find an idler one, and take longer for each new key


class Activity(NamedTuple):
    """The arrays have spare rows."""

    keys: Array  # uint64 [rows]
    stamps: Array  # STAMP [rows]
    values: Array  # float32 [rows, width]
    fill: Array  # FILL [1]
    heads: Array  # this and `links` are the `key_index` of the keys
    links: Array


def width(numbers: int) -> int:
    """The width of a row of `values` for so many numeric columns, and also of the features that are read from it."""
    return MEANS + PER_NUMBER * numbers


def size(table: Activity) -> int:
    """The number of rows in use."""
    return int(table.fill["rows"][0])


def row_names(numbers: Iterable[str]) -> Names:
    """A name for each value in a row of `values`, for these numeric columns."""
    spans = ("short", "middle", "long")
    return ["gap", *spans, *itertools.product(numbers, (*spans, "size"))]


def empty(numbers: int) -> Activity:
    """A table without rows, for so many numeric columns."""
    keys = np.zeros(0, np.uint64)
    values = np.zeros((0, width(numbers)), np.float32)
    return Activity(keys, np.zeros(0, STAMP), values, np.zeros(1, FILL), *index_of(keys, 0))


def restored(state: State) -> Activity:
    """A table that works on the arrays of `state` itself."""
    fill = state["fill"].view(FILL)
    heads, links = index_of(state["keys"], int(fill["rows"][0]))
    return Activity(state["keys"], state["stamps"].view(STAMP)[:, 0], state["values"], fill, heads, links)


def state_of(table: Activity) -> State:
    """Views of the rows in use, as plain numbers."""
    rows = size(table)
    return {
        "keys": table.keys[:rows],
        "stamps": table.stamps[:rows].view(np.int64).reshape(rows, 2),
        "values": table.values[:rows],
        "fill": table.fill.view(np.int64),
    }


def with_only(state: State, kept: Array) -> State:
    """A saved table, and any further arrays that have its rows, with only the rows that the mask `kept` marks."""
    rows = {name: array[kept] for name, array in state.items() if name != "fill"}
    return rows | {"fill": np.array([kept.sum(), 0], np.int64)}


def with_room_for(table: Activity, events: int, cap: int) -> Activity:
    """`table`, or a larger copy, with a spare row for each of so many events, up to `cap` rows in all."""
    rows = min(size(table) + events, cap)
    if rows <= len(table.keys):
        return table
    keys = with_room(table.keys, rows)
    heads, links = index_of(keys, size(table))
    return Activity(keys, with_room(table.stamps, rows), with_room(table.values, rows), table.fill, heads, links)


@compiled(allocates=False, error_model="numpy")
def new_row(table: Activity, key: np.uint64, now: int, long_half_life: float, cap: int) -> int:
    """Give `key` a row, whose stamp and values the caller must set. With `cap` rows in use, another key is evicted."""
    fill = table.fill[0]
    if fill["rows"] < cap:
        row = fill["rows"]
        fill["rows"] += 1
    else:
        row = _idle_row(table, now, long_half_life)
        unlink(table.keys, table.heads, table.links, row)
    table.keys[row] = key
    link(table.keys, table.heads, table.links, row)
    return row


@compiled(allocates=False, error_model="numpy", forceinline=True)
def _idle_row(table: Activity, now: int, long_half_life: float) -> int:
    """Of the next few rows, the one whose count has decayed lowest by `now`. So no event waits for a whole sweep."""
    fill = table.fill[0]
    idlest = fill["cursor"]
    lowest = np.inf
    for step in range(_EVICTION_CANDIDATES):
        row = (fill["cursor"] + step) % fill["rows"]
        idle_half_lives = abs(now - table.stamps[row]["time"]) / long_half_life
        log_count = np.log2(table.values[row, LONG_COUNT]) - idle_half_lives
        if log_count < lowest:
            idlest = row
            lowest = log_count
    fill["cursor"] = (fill["cursor"] + _EVICTION_CANDIDATES) % fill["rows"]
    return idlest


@compiled(allocates=False, forceinline=True)
def clear_row(table: Activity, row: int, time: int) -> None:
    """Make it the row of a key without events, as of `time`: its counts are 0, and the rest is missing."""
    table.stamps[row]["time"] = time
    for place in range(table.values.shape[1]):
        table.values[row, place] = 0 if COUNTS <= place < MEANS else np.nan


@compiled(allocates=False, forceinline=True)
def copy_row(table: Activity, row: int, source_table: Activity, source_row: int) -> None:
    """Overwrite the stamp and the values of `row`. It keeps its key."""
    table.stamps[row] = source_table.stamps[source_row]
    for place in range(table.values.shape[1]):
        table.values[row, place] = source_table.values[source_row, place]
