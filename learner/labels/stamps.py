"""What a join goes by: an id, a record time, and a hash of the content."""

import functools
import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...model.arrays import Aligned, Array
from ...model.data.schema import Rows, Schema
from ...model.data.values import id_hashes
from ...model.features import ENCODERS
from ...model.features.remembered import Remembered

NO_ID = 0


@dataclass(frozen=True, eq=False)
class Stamps(Aligned):
    ids: Array  # uint64 hashes, or NO_ID
    times: Array  # seconds

    @classmethod
    def numbered(cls, rows: Array, times: Array) -> Self:
        """Stamps for rows of a table, whose ids are their numbers plus 1, since 0 is `NO_ID`."""
        return cls(rows.astype(np.uint64) + 1, times)


def digests(rows: Rows, schema: Schema) -> Array:
    """A hash of each row's features, by which an event that is sent again is told from the next one of its id."""
    # Not its entity features, which have counted the first sending.
    names = [encoder.array for encoder in ENCODERS if encoder is not Remembered]
    if schema.keys:
        names.append("times")
    names.append("exposures")
    present = rows.state()
    arrays = [present[name] for name in names if name in present]
    total = np.zeros(len(rows), np.uint64)
    for place, array in enumerate(arrays):
        words = np.ascontiguousarray(array).reshape(len(rows), math.prod(array.shape[1:])).view(np.uint32)
        total += words @ _multipliers(place, words.shape[1])
    return (total >> np.uint64(32)).astype(np.uint32) | np.uint32(1)  # 0 stands for a digest that is not known


@functools.cache
def _multipliers(place: int, count: int) -> Array:
    """Fixed pseudo-random uint64s, one for each of `count` words in a row of the array at this `place`."""
    return id_hashes([f"{place} {column}" for column in range(count)], str)
