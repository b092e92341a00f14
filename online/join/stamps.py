"""What a join goes by: an id and a record time."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ...model.arrays import Aligned, Array
from ...model.data.reading import speller
from ...model.data.schema import Schema
from ...model.data.values import id_hashes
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
    def of(cls, events: Events, schema: Schema, clock: float) -> Self:
        return cls(id_hashes(events.ids, speller(schema)), record_times(events.records, clock))
