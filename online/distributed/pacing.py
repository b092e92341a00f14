"""Keeps the learners together in a backlog, so that it is met much as it was sent.

A learner that ran far ahead in the records' time would lack the others' latest events and labels in its entity
features. So it may read only so many records beyond the slowest learner (bounded staleness). Live events never wait.
"""

import math
import sys
import time
from collections import deque

from ...model.data.schema import Schema
from .peers import BACKLOG_RECORDS

_FEWEST_AHEAD = 1024  # records. Fewer keep a sparse stream's features fresher, and wait more often for the brokers
MOST_AHEAD = 65_536  # records. More wait less, and hold more labels in the inboxes
_AHEAD_HALF_LIVES = 0.125  # of the entities' shortest half-life
_PATIENCE_SECONDS = 3.0  # for a slowest learner that does not move, since it may be dead
_LIVE_SECONDS = 60.0  # records that were written this lately are live, unless they are many
_RATE_MEMORY = 0.8  # the weight of the earlier batches in the stream's rate


def tolerated_seconds(schema: Schema) -> float:
    """How far in the records' time a learner may be ahead, without a marked change in the entity features."""
    return _AHEAD_HALF_LIVES * min((entity.half_lives[0] for entity in schema.keys), default=math.inf)


class Pacing:
    """The reader's thread notes the batches and asks for the allowance. Another sets `slowest` and `tolerated`."""

    def __init__(self, tolerated: float) -> None:
        self.tolerated = tolerated
        self.slowest = -math.inf  # the record time that all learners have reached
        self.is_waiting = False
        self._ahead: deque[tuple[float, int]] = deque()  # batches, each with the time before it and its records
        self._read_until = -math.inf
        self._lag = 0
        self._records = 0.0  # these two fade, and give the stream's rate
        self._seconds = 0.0
        self._slowest_seen = -math.inf, time.monotonic()  # its time, and since when

    def note_batch(self, records: int, read_until: float, lag: int) -> None:
        if records:
            self._ahead.append((self._read_until, records))
        if records and math.isfinite(read_until - self._read_until):
            self._records = _RATE_MEMORY * self._records + records
            self._seconds = _RATE_MEMORY * self._seconds + max(read_until - self._read_until, 0)
        self._read_until = read_until
        self._lag = lag

    @property
    def most_ahead(self) -> int:
        """As many records as come in the tolerated time."""
        if not self._records:
            return _FEWEST_AHEAD
        records = self.tolerated * self._records / max(self._seconds, 1e-9)
        return int(min(max(records, _FEWEST_AHEAD), MOST_AHEAD))

    def allowance(self) -> int:
        """How many records may be read now."""
        slowest = self.slowest
        if slowest != self._slowest_seen[0]:
            self._slowest_seen = slowest, time.monotonic()
        is_stuck = time.monotonic() - self._slowest_seen[1] > _PATIENCE_SECONDS
        while self._ahead and (self._ahead[0][0] <= slowest or is_stuck):
            self._ahead.popleft()
        is_recent = self._read_until > time.time() - _LIVE_SECONDS
        if is_recent and self._lag < BACKLOG_RECORDS:
            allowed = sys.maxsize
        else:
            most_ahead = self.most_ahead
            is_far_ahead = sum(records for _, records in self._ahead) >= most_ahead
            allowed = 0 if is_far_ahead else most_ahead // 2
        self.is_waiting = not allowed
        return allowed
