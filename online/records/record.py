"""What the learner needs to know of a record in a log."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ...learner.sources import Sources
from ...model.arrays import Array
from .record_batch import numbers_of

# A record beyond either limit is a dead letter. They trade what one record may cost against which are refused.
MAX_RECORD_BYTES = 512 * 1024  # of its value
MAX_KEY_BYTES = 16 * 1024


class Record(Protocol):
    topic: str
    partition: int
    offset: int
    timestamp: int | None  # milliseconds since 1970
    key: bytes | None
    value: bytes | None
    headers: Any  # pairs of a name and bytes


def record_times(records: Sequence[Record], clock: float) -> Array:
    """Each record's time in seconds since 1970. One that is later than `clock` is taken to be `clock`."""
    return np.minimum(numbers_of(records, "timestamp") / 1000, clock)


def sources_of(records: Sequence[Record]) -> Sources:
    """Each record's partition and offset."""
    return Sources(numbers_of(records, "partition"), numbers_of(records, "offset"))
