"""Counts a source's rows in one aggregate's table, and reads the events' features between them, in one pass.

The table is an entity's `Activity`, whose counts and means decay in the same way. Its `values` go on with the numbers
of each key's latest row, and `hashes` has that row's categories. Reading changes nothing.
"""

from typing import Any, NamedTuple, get_args

import numpy as np

from ...arrays import Array
from ...compiled import compiled
from ...data.aggregates import Statistic
from ...key_index import ABSENT, find
from ..entities.activity_rows import COUNTS, LONG_COUNT, SPANS, Activity, clear_row, new_row
from ..entities.clock import NO_TIME
from ..entities.decayed import add_event, decay
from ..entities.keys import NO_ENTITY
from .rows import Askers

STATISTICS: tuple[str, ...] = get_args(Statistic)
_CATEGORY = STATISTICS.index("category")
_NUMBER = STATISTICS.index("number")
_DAYS_SINCE = STATISTICS.index("days since")
_AGE = STATISTICS.index("age")
_COUNT = STATISTICS.index("count")
_MEAN = STATISTICS.index("mean")
_SUM = STATISTICS.index("sum")
_DAY_MS = 86_400_000
_TREND_PRIOR = 0.5  # rows, added to the long count, so that a key with next to no rows shows no trend

# What is averaged: a numeric column, or with a `value`, whether a categorical column has it.
AVERAGED = np.dtype([("column", "i8"), ("value", "u8")])
# How to read one feature. `slot` is its place in a row of `values` or `hashes`, and `place` among the asker's columns.
READOUT = np.dtype([("statistic", "i8"), ("slot", "i8"), ("span", "i8"), ("place", "i8"), ("missing", "u8")])


class Plan(NamedTuple):
    """What a table keeps of a source's rows."""

    is_lookup: bool
    cap: int
    half_lives: Array  # float64 [SPANS], in milliseconds
    averaged: Array  # AVERAGED [any]
    number_columns: Array  # int64: those whose latest value is kept, at the end of a row of `values`
    category_columns: Array  # int64: the same for `hashes`


class Due(NamedTuple):
    """The `RelatedRows` to count, with their keys."""

    keys: Array
    known: Array
    times: Array
    numbers: Array
    categories: Array
    deleted: Array


@compiled(nogil=True)
def count_and_read(
    table: Activity, hashes: Array, plan: Plan, due: Due, now: int, askers: Askers, keys: Array, readouts: Array
) -> Array:
    """Count all of `due`. Each of `askers`, whose `keys` these are, is read after the rows that were known before it.

    An asker without a time is read as of the latest counted row, whose time is `now` at the start.
    Returns the table's rows that have changed. It must have room for the new keys.
    """
    changed = np.full(len(due.keys), ABSENT)
    scratch = np.empty(len(plan.averaged), np.float32)
    _merge(table, hashes, plan, due, now, askers, keys, readouts, scratch, changed)
    return changed[changed != ABSENT]


@compiled(allocates=False, error_model="numpy")
def _merge(
    table: Activity,
    hashes: Array,
    plan: Plan,
    due: Due,
    now: int,
    askers: Askers,
    keys: Array,
    readouts: Array,
    scratch: Array,
    changed: Array,
) -> None:
    """Take the rows and the askers in turn, as `count_and_read` says, and note each row's place in `changed`."""
    counted = 0
    asker = 0
    while counted < len(due.keys) or asker < len(keys):
        if asker == len(keys) or (counted < len(due.keys) and due.known[counted] < askers.known[asker]):
            changed[counted] = _count(table, hashes, plan, due, counted, scratch)
            now = max(now, due.times[counted])
            counted += 1
            continue
        if keys[asker] != NO_ENTITY:
            time = now if askers.times[asker] == NO_TIME else askers.times[asker]
            row = find(table.keys, table.heads, table.links, keys[asker])
            _read(table, hashes, plan.half_lives, row, time, readouts, askers.numbers[asker], askers.categories[asker])
        asker += 1


@compiled(allocates=False, error_model="numpy", forceinline=True)
def _count(table: Activity, hashes: Array, plan: Plan, due: Due, place: int, scratch: Array) -> int:
    """Count the row at `place` in `due`. Returns its key's row in the table, or ABSENT if it changes nothing."""
    key = due.keys[place]
    time = due.times[place]
    if key == NO_ENTITY:
        return ABSENT
    row = find(table.keys, table.heads, table.links, key)
    if due.deleted[place]:
        if row == ABSENT or not plan.is_lookup:
            return ABSENT
        clear_row(table, row, time)  # with a count of 0, it is the first to make way
        hashes[row] = 0
        return row
    if row == ABSENT:
        row = new_row(table, key, time, plan.half_lives[-1], plan.cap)
        clear_row(table, row, time)

    values = table.values[row]
    is_first = values[LONG_COUNT] == 0
    elapsed = 0 if is_first else time - table.stamps[row]["time"]
    if elapsed > 0:
        decay(values, elapsed, plan.half_lives)
    if elapsed > 0 or is_first:
        table.stamps[row]["time"] = time
    for slot, averaged in enumerate(plan.averaged):
        scratch[slot] = _averaged_value(averaged, due.numbers[place], due.categories[place])
    add_event(values, scratch, elapsed, plan.half_lives)

    replaces = plan.is_lookup or is_first or elapsed > 0
    if replaces or elapsed == 0:
        _keep_latest(values, hashes[row], plan, due.numbers[place], due.categories[place], replaces)
    return row


@compiled(allocates=False, forceinline=True)
def _averaged_value(averaged: Any, numbers: Array, categories: Array) -> float:
    if not averaged["value"]:
        return float(numbers[averaged["column"]])
    return 1.0 if categories[averaged["column"]] == averaged["value"] else 0.0


@compiled(allocates=False, forceinline=True)
def _keep_latest(values: Array, hashes: Array, plan: Plan, numbers: Array, categories: Array, replaces: bool) -> None:
    """Keep a row's values as its key's latest. Unless it `replaces` them, it is of the same time, and the larger wins.

    So the result does not depend on the order of such rows, which a topic's partitions do not keep.
    """
    first_slot = len(values) - len(plan.number_columns)
    for slot, column in enumerate(plan.number_columns):
        kept = values[first_slot + slot]
        if replaces or np.isnan(kept) or numbers[column] > kept:
            values[first_slot + slot] = numbers[column]
    for slot, column in enumerate(plan.category_columns):
        if replaces or categories[column] > hashes[slot]:
            hashes[slot] = categories[column]


@compiled(allocates=False, error_model="numpy", forceinline=True)
def _read(
    table: Activity,
    hashes: Array,
    half_lives: Array,
    row: int,
    time: int,
    readouts: Array,
    numbers: Array,
    categories: Array,
) -> None:
    """Write one asker's features, which come as missing. A key without rows has counts and sums of 0, and no others."""
    if row == ABSENT or table.values[row, LONG_COUNT] == 0:
        for readout in readouts:
            if readout["statistic"] == _COUNT or readout["statistic"] == _SUM:
                numbers[readout["place"]] = 0
        return
    elapsed = max(time - table.stamps[row]["time"], 0)
    for readout in readouts:
        if readout["statistic"] != _CATEGORY:
            numbers[readout["place"]] = _number(table.values[row], half_lives, readout, time, elapsed)
        elif hashes[row, readout["slot"]] != readout["missing"]:
            categories[readout["place"]] = hashes[row, readout["slot"]]


@compiled(allocates=False, error_model="numpy", forceinline=True)
def _number(values: Array, half_lives: Array, readout: Any, time: int, elapsed: int) -> float:
    """One numeric feature at `time`, which is `elapsed` after the key's latest row."""
    statistic = readout["statistic"]
    kept = float(values[readout["slot"]])
    if statistic in (_NUMBER, _MEAN):
        return kept
    if statistic == _DAYS_SINCE:
        return np.nan if time == NO_TIME else time / _DAY_MS - kept
    if statistic == _AGE:
        return elapsed / 1000
    count = float(values[COUNTS + readout["span"]] * np.exp2(-elapsed / half_lives[readout["span"]]))
    if statistic == _COUNT:
        return count
    if statistic == _SUM:
        return count * kept
    long_count = values[LONG_COUNT] * np.exp2(-elapsed / half_lives[SPANS - 1])
    return count / (long_count + _TREND_PRIOR)
