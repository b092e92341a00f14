"""A key is one hash of the values of one or more categorical columns, such as a customer and a device."""

import numpy as np

from ...arrays import Array
from ...bit_mixing import GOLDEN_RATIO
from ...compiled import compiled

NO_ENTITY = 0  # the key of a row in which one of the values is missing


@compiled(nogil=True)
def keys_of(categories: Array, places: Array, missing_hashes: Array) -> Array:
    """uint64 [n]: the key of each row of `categories`, made of the columns at `places`, which have `missing_hashes`."""
    keys = np.zeros(len(categories), np.uint64)
    for row in range(len(categories)):
        for part, place in enumerate(places):
            if categories[row, place] == missing_hashes[part]:
                keys[row] = NO_ENTITY
                break
            keys[row] = keys[row] * GOLDEN_RATIO + categories[row, place]
    return keys
