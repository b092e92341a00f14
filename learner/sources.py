"""Where events stand in their topic, by which a checksum shows that each was learned once.

Partition -1 means no topic. A row that corrects an event's label has that event's offset, and -3 less its partition.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..model.arrays import Aligned, Array

_OFFSETS_PER_PARTITION = 2.0**40  # so that the keys of 8,192 partitions are exact in a float


@dataclass(frozen=True, eq=False)
class Sources(Aligned):
    partitions: Array
    offsets: Array

    @classmethod
    def nowhere(cls, count: int) -> Self:
        """Sources for events that came from no topic. They add nothing to the checksum, and their keys differ."""
        return cls(np.full(count, -1), -1 - np.arange(count))

    def corrections(self) -> Self:
        """The sources of corrections to these events. Applied to those of corrections, it gives their events'."""
        return type(self)(-3 - self.partitions, self.offsets)

    @property
    def corrects(self) -> Array:
        """bool [n]: which rows are corrections of a label, and not events."""
        return self.partitions < -1

    @property
    def has_corrections(self) -> bool:
        return bool(np.count_nonzero(self.corrects))

    @property
    def event_keys(self) -> Array:
        """float64 [n]: a number for each event, which its corrections share."""
        partitions = np.maximum(self.partitions, -3 - self.partitions)  # an event's is above its corrections'
        return partitions * _OFFSETS_PER_PARTITION + self.offsets

    def checksum(self) -> int:
        """The sum of (partition + 1) * (offset + 1)^2 modulo 2^64. A loss cannot hide behind a duplicate."""
        partitions = (self.partitions + 1).astype(np.uint64)
        offsets = (self.offsets + 1).astype(np.uint64)
        return int(partitions @ (offsets * offsets))
