"""What a join goes by: an id and a record time."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import xxhash

from ...model.arrays import Aligned, Array
from ...model.data.values import spelling
from ..events import Events
from ..records import record_times

NO_ID = 0


@dataclass(frozen=True, eq=False)
class Stamps(Aligned):
    ids: Array  # uint64 hashes, or NO_ID
    times: Array  # seconds

    @classmethod
    def numbered(cls, rows: Array, times: Array) -> Self:
        """For rows of a table, which go by their numbers."""
        return cls(rows.astype(np.uint64) + 1, times)

    @classmethod
    def of(cls, events: Events, clock: float) -> Self:
        names = map(spelling, events.ids)
        ids = [xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass")) if name else NO_ID for name in names]
        return cls(np.array(ids, np.uint64), record_times(events.records, clock))
