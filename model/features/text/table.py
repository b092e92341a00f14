"""A table of fixed size for the terms' weights. When it is full, a new term replaces a rare and idle one.

A row is a check on the term's key, the time of its last step, and for each output what the labels have said of the
weight: a precision, and that times the mean. The prior is kept apart, so that it can be learned too.
"""

import numpy as np

from ...arrays import Array
from ...compiled import compiled

CHECK, STEPPED_AT, EVIDENCE = range(3)
_WAYS = 4  # the rows in which a key may be; with one output they fill a cache line
_GRACE = 10_000.0  # events; among terms idle for less, the evidence alone decides


def empty_table(megabytes: int, outputs: int) -> Array:
    width = EVIDENCE + 2 * outputs
    return np.zeros((megabytes * 2**20 // (4 * width * _WAYS) * _WAYS, width), np.float32)


@compiled(inline="always")
def _home(table: Array, key: np.uint64) -> tuple[np.int64, np.float32]:
    """The key's first row, and its check: 24 bits, which a float32 holds exactly, and never 0."""
    u = np.uint64
    first = np.int64((key >> u(32)) * u(len(table) // _WAYS) >> u(32)) * _WAYS
    return first, np.float32(np.int64((key >> u(8)) & u(2**24 - 1)) + 1)


@compiled(inline="always")
def find(table: Array, key: np.uint64) -> int:
    """The key's row, or -1. It does not branch, so that several terms' cache misses overlap."""
    (first, check), row = _home(table, key), -1
    for way in range(_WAYS):
        row += (table[first + way, CHECK] == check) * (first + way + 1)
    return row


@compiled(inline="always")
def claim(table: Array, key: np.uint64, row: int, now: float) -> int:
    """A row for the key, which `find` had given `row`. The caller fills in its evidence."""
    first, check = _home(table, key)
    if row < 0 or table[row, CHECK] != check:
        least = np.inf
        for way in range(first, first + _WAYS):
            precision = 0.0
            for place in range(EVIDENCE, table.shape[1], 2):
                precision += table[way, place]
            if table[way, CHECK] == check:
                precision = -1.0
            worth = precision / (abs(now - table[way, STEPPED_AT]) + _GRACE)
            if worth < least:
                least, row = worth, way
    table[row, CHECK], table[row, STEPPED_AT] = check, now
    return row
