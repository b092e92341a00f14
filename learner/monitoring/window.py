"""The latest events, for the scores and the drift that are worked out on another thread."""

import threading
from collections import deque
from typing import Generic

from ...model.arrays import A

_MOST_PIECES = 64  # beyond them they are joined, since each takes some memory, and some time to read


class Recent(Generic[A]):
    """The latest `size` rows behind a lock. One thread adds; any thread may read.

    It keeps the batches as they come, since most leave the window unread. So their arrays must not change.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._pieces: deque[A] = deque()
        self._count = 0  # of the rows in the pieces
        self._lock = threading.Lock()

    def add(self, rows: A) -> None:
        if not len(rows):
            return
        with self._lock:
            self._pieces.append(rows)
            self._count += len(rows)
            while self._count - len(self._pieces[0]) >= self._size:
                self._count -= len(self._pieces.popleft())
            if len(self._pieces) > _MOST_PIECES:
                joined = type(rows).join(self._pieces)[-self._size :]
                self._pieces = deque([joined])
                self._count = len(joined)

    def latest(self, count: int | None = None) -> A | None:
        """The latest `count` rows, or all that are kept. None if there are none."""
        with self._lock:
            pieces = list(self._pieces)
        if not pieces:
            return None
        return type(pieces[0]).join(pieces)[-min(count or self._size, self._size) :]
