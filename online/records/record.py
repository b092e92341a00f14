"""What the learner needs to know of a record in a log."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ...learner.sources import Sources
from ...model.arrays import Array
from .record_batch import numbers_of

MAX_RECORD_BYTES = 512 * 1024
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
    """In seconds since 1970. A time in the future is taken to be now."""
    return np.minimum(numbers_of(records, "timestamp") / 1000, clock)


def sources_of(records: Sequence[Record]) -> Sources:
    return Sources(numbers_of(records, "partition"), numbers_of(records, "offset"))
