"""Where events stand in their topic, by which a checksum shows that each was learned once."""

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
        """For events that came from no topic. They add nothing to the checksum, and their keys differ."""
        return cls(np.full(count, -1), -1 - np.arange(count))

    def corrections(self) -> Self:
        """For these events' corrected labels, whose partitions count down from -2. Twice gives these back."""
        return type(self)(-3 - self.partitions, self.offsets)

    @property
    def corrects(self) -> Array:
        return self.partitions < -1

    @property
    def event_keys(self) -> Array:
        """float64 [n]: a number for each event, which its corrections share."""
        partitions = np.where(self.corrects, self.corrections().partitions, self.partitions)
        return partitions * _OFFSETS_PER_PARTITION + self.offsets

    def checksum(self) -> int:
        """The sum of (partition + 1) * (offset + 1)^2 modulo 2^64. A loss cannot hide behind a duplicate."""
        return int(((self.partitions + 1).astype(np.uint64) * (self.offsets + 1).astype(np.uint64) ** 2).sum())
