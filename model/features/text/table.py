"""A set-associative hash table of fixed size for the terms' weights. A new term replaces a rare and idle one.

A row is float32: a check on the term's key, the time of its last step, and for each output the sufficient statistics of
the weight. Those are the precision that labels have added, and the shift, which is the whole precision times the mean.
The prior is kept apart, so that it can be learned too.
"""

import numpy as np

from ...arrays import Array
from ...bit_mixing import bucket_of
from ...compiled import compiled

# The columns of a row. Their count depends on the outputs, so it is no record.
CHECK = 0
STEPPED_AT = 1
_FIRST_STATISTIC = 2

NOT_FOUND = -1
_WAYS = 4  # the rows in which a key may be; with one output they fill a cache line
_GRACE_EVENTS = 10_000.0  # among terms that have been idle for less, the precision decides which is replaced


def empty_table(megabytes: int, outputs: int) -> Array:
    """A table that takes at most so many MiB."""
    width = _FIRST_STATISTIC + 2 * outputs
    set_bytes = _WAYS * width * np.dtype(np.float32).itemsize
    sets = megabytes * 2**20 // set_bytes
    return np.zeros((sets * _WAYS, width), np.float32)


@compiled(inline="always")
def outputs_of(table: Array) -> int:
    return (table.shape[1] - _FIRST_STATISTIC) // 2


@compiled(inline="always")
def precision_column(output: int) -> int:
    return _FIRST_STATISTIC + 2 * output


@compiled(inline="always")
def shift_column(output: int) -> int:
    return _FIRST_STATISTIC + 2 * output + 1


@compiled(inline="always")
def _first_row(table: Array, key: np.uint64) -> np.int64:
    """The first of the `_WAYS` rows in which the key may be."""
    return np.int64(bucket_of(key, len(table) // _WAYS)) * _WAYS


@compiled(inline="always")
def _check(key: np.uint64) -> np.float32:
    """What a row keeps of its key: 24 bits, which a float32 holds exactly. It is never 0, which marks a free row."""
    bits = (key >> np.uint64(8)) & np.uint64(2**24 - 1)
    return np.float32(np.int64(bits) + 1)


@compiled(inline="always")
def find(table: Array, key: np.uint64) -> int:
    """The key's row, or `NOT_FOUND`."""
    first = _first_row(table, key)
    check = _check(key)
    row = NOT_FOUND
    for way in range(_WAYS):
        # At most one row matches. Arithmetic in place of a branch lets several terms' cache misses overlap.
        matches = table[first + way, CHECK] == check
        row += matches * (first + way - NOT_FOUND)
    return row


@compiled(inline="always")
def claim(table: Array, key: np.uint64, found_row: int, now: float) -> int:
    """Return the row in which to store the key's weight, marked as stepped `now`. The caller fills in its statistics.

    `found_row` is what `find` gave. If there was none, or another key has since taken it, the key takes the row of its
    set that is worth least: by its precision over its idle time.
    """
    check = _check(key)
    row = found_row
    if row == NOT_FOUND or table[row, CHECK] != check:
        first = _first_row(table, key)
        least_worth = np.inf
        for candidate in range(first, first + _WAYS):
            precision = 0.0
            for output in range(outputs_of(table)):
                precision += table[candidate, precision_column(output)]
            if table[candidate, CHECK] == check:
                precision = -1.0  # this row must win, so that no check is in a set twice
            worth = precision / (abs(now - table[candidate, STEPPED_AT]) + _GRACE_EVENTS)
            if worth < least_worth:
                least_worth = worth
                row = candidate
    table[row, CHECK] = check
    table[row, STEPPED_AT] = now
    return row
