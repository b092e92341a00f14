"""Where events stand in their topic, by which a checksum shows that each was learned once."""

from dataclasses import dataclass

import numpy as np

from ..model.arrays import Aligned, Array


@dataclass(frozen=True, eq=False)
class Sources(Aligned):
    partitions: Array
    offsets: Array

    def checksum(self) -> int:
        """The sum of (partition + 1) * (offset + 1)^2 modulo 2^64. A loss cannot hide behind a duplicate."""
        return int(((self.partitions + 1).astype(np.uint64) * (self.offsets + 1).astype(np.uint64) ** 2).sum())
