"""A hashed table of offsets to the score: one for the stream, and one for each field's value. A nowcast fills it."""

import numpy as np

from .arrays import Array

_BITS = 13
ROWS = 1 + 2**_BITS


def offset_rows(keys: Array) -> Array:
    """[n, 1 + fields], for the layout's keys. The first is the stream's."""
    mixed = (keys + np.arange(keys.shape[1], dtype=np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    return np.pad(1 + (mixed >> np.uint64(64 - _BITS)).astype(np.int64), ((0, 0), (1, 0)))
