"""The latest events, for the scores and the drift that are worked out on another thread."""

import threading
from collections import deque
from typing import Generic

from ...model.arrays import A

_JOINED_AT_ONCE = 64  # batches. Each takes some memory, and some time to read, however few its rows


class Recent(Generic[A]):
    """The latest `size` rows behind a lock. One thread adds; any thread may read.

    It keeps the batches as they come, since most leave the window unread. So their arrays must not change.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._pieces: deque[A] = deque()
        self._count = 0  # of the rows in the pieces
        self._unjoined = 0  # the latest pieces, which are as they came
        self._lock = threading.Lock()

    def add(self, rows: A) -> None:
        if not len(rows):
            return
        with self._lock:
            self._pieces.append(rows)
            self._count += len(rows)
            while self._count - len(self._pieces[0]) >= self._size:
                self._count -= len(self._pieces.popleft())
            self._unjoined = min(self._unjoined + 1, len(self._pieces))
            if self._unjoined == _JOINED_AT_ONCE:
                latest_first = [self._pieces.pop() for _ in range(_JOINED_AT_ONCE)]
                self._pieces.append(type(rows).join(latest_first[::-1]))
                self._unjoined = 0

    def latest(self, count: int | None = None) -> A | None:
        """The latest `count` rows, or all that are kept. None if there are none."""
        count = min(count or self._size, self._size)
        latest_first = []
        found = 0
        with self._lock:
            for piece in reversed(self._pieces):
                latest_first.append(piece)
                found += len(piece)
                if found >= count:
                    break
        if not latest_first:
            return None
        return type(latest_first[0]).join(latest_first[::-1])[-count:]
