"""The rows of the nowcast's table of offsets to the score.

Row 0 is the whole stream's. Each field's value is hashed to one of the others. An event's offset is its rows' sum.

The nowcast estimates what has changed from the events that still wait for labels. A field is a column taken as a choice
among values, such as categories or a number's buckets.
"""

import numpy as np

from .arrays import Array
from .bit_mixing import GOLDEN_RATIO

_HASH_BITS = 13  # more bits mean fewer collisions, and a larger table in each version and delta
ROWS = 1 + 2**_HASH_BITS


def offset_rows(keys: Array) -> Array:
    """Each event's rows: uint64 keys [n, fields] -> int64 [n, 1 + fields]. The first is the stream's."""
    field_numbers = np.arange(keys.shape[1], dtype=np.uint64)
    hashed = (keys + field_numbers) * GOLDEN_RATIO
    rows = np.zeros((len(keys), 1 + keys.shape[1]), np.int64)
    rows[:, 1:] = 1 + (hashed >> np.uint64(64 - _HASH_BITS)).astype(np.int64)
    return rows
