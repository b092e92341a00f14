"""The latest events, for the scores and the drift that are worked out on another thread."""

import threading
from typing import Generic

from ...model.arrays import A
from ...model.ring import Ring


class Recent(Generic[A]):
    """A ring of the latest rows behind a lock. One thread adds; any thread may read."""

    def __init__(self, size: int) -> None:
        self._ring: Ring[A] = Ring(size)
        self._lock = threading.Lock()

    def add(self, rows: A) -> None:
        with self._lock:
            self._ring.add(rows)

    def latest(self, count: int | None = None) -> A | None:
        """The latest `count` rows, or all that are kept. None if there are none."""
        with self._lock:
            return self._ring.latest(count)
