"""Keeps the learners together in a backlog, so that it is met much as it was sent.

A learner that ran far ahead in the records' time would lack the others' latest labels in its entity features. So it may
read only so many records beyond the slowest learner (bounded staleness). Live events never wait.

Waiting costs CPU, in many small rounds. So where labels come long after their events, a backlog's labels are read and
joined ahead of the events. A learner may then be ahead by part of that lead, and still has each label in time.

The trainer's model reaches the others about a second late, and changes most early in a stream. So a new stream's
backlog starts slowly, and each second may take a share of all the records so far.
"""

import math
import statistics
import sys
import time
from collections import deque

import numpy as np

from ...model.arrays import Array
from ...model.data.schema import Schema
from ...store.version import Progress
from .peers import BACKLOG_RECORDS

_FEWEST_AHEAD = 1024  # records. Fewer keep a sparse stream's features fresher, and wait more often for the brokers
MOST_AHEAD = 65_536  # records. More wait less, and hold more labels in the inboxes
_AHEAD_HALF_LIVES = 1 / 32  # of the entities' median half-life
_LEAD_DELAYS = 0.9  # of the shortest delay, so that a label's event has been predicted when it is joined
_AHEAD_LEADS = 0.5  # of the labels' lead. The rest is for a batch that overshoots
_LABELS_BEFORE_LEAD = 1000  # that must show that no delay is shorter
_FIRST_RECORDS_A_SECOND = 20_000  # of all learners
_GROWTH_A_SECOND = 0.1  # of the records so far. More end the slow start sooner, with a staler model
_PATIENCE_SECONDS = 3.0  # for a slowest learner that does not move, since it may be dead
LIVE_SECONDS = 60.0  # records that were written this lately are live, unless they are many
_RATE_MEMORY = 0.8  # the weight of the earlier batches in the stream's rate


def tolerated_seconds(schema: Schema, label_lead: float) -> float:
    """How far in the records' time a learner may be ahead, without a marked change in the entity features."""
    half_lives = [half_life for entity in schema.keys for half_life in entity.half_lives]
    return max(_AHEAD_HALF_LIVES * statistics.median(half_lives or [math.inf]), _AHEAD_LEADS * label_lead)


def fastest_rate(progress: Progress, learners: int) -> float:
    """The most records a second that one learner may read of a backlog."""
    records = sum(progress.outcomes.values()) + sum(progress.label_outcomes.values())
    return max(_GROWTH_A_SECOND * records, _FIRST_RECORDS_A_SECOND) / learners


class LabelLead:
    """By how many seconds a backlog's labels may be read and joined ahead of its events."""

    def __init__(self) -> None:
        self._labels = 0
        self._shortest_delay = math.inf

    def note_delays(self, delays: Array) -> None:
        """`delays` are NaN for events that have got the default label."""
        known = delays[~np.isnan(delays)]
        self._labels += len(known)
        self._shortest_delay = float(known.min(initial=self._shortest_delay))

    def seconds(self, read_until: float) -> float:
        """The lead for a learner that has read so far. It never reaches to the labels that are live."""
        if self._labels < _LABELS_BEFORE_LEAD:
            return 0.0
        return max(min(_LEAD_DELAYS * self._shortest_delay, time.time() - LIVE_SECONDS - read_until), 0.0)


class Pacing:
    """The reader's thread notes the batches and asks for the allowance. Another sets the first three attributes."""

    def __init__(self) -> None:
        self.slowest = -math.inf  # the record time that all learners have reached
        self.tolerated_seconds = 0.0
        self.fastest_rate = math.inf
        self.is_waiting = False  # for the slowest
        self._ahead: deque[tuple[float, int]] = deque()  # batches, each with the time before it and its records
        self._read_until = -math.inf
        self._lag = 0
        self._records = 0.0  # these two fade, and give the stream's rate
        self._seconds = 0.0
        self._next_batch_at = 0.0
        self._waits_for = math.nan  # the slowest's time, and since when
        self._waits_since = 0.0

    def note_batch(self, records: int, read_until: float, lag: int) -> None:
        if records:
            self._ahead.append((self._read_until, records))
            self._next_batch_at = time.monotonic() + records / self.fastest_rate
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
        records = self.tolerated_seconds * self._records / max(self._seconds, 1e-9)
        return int(min(max(records, _FEWEST_AHEAD), MOST_AHEAD))

    def allowance(self) -> int:
        """How many records may be read now."""
        slowest = self.slowest
        while self._ahead and self._ahead[0][0] <= slowest:
            self._ahead.popleft()
        most_ahead = self.most_ahead
        is_live = self._read_until > time.time() - LIVE_SECONDS and self._lag < BACKLOG_RECORDS
        is_far_ahead = sum(records for _, records in self._ahead) >= most_ahead
        if is_live or (is_far_ahead and self._has_waited_in_vain(slowest)):
            self._ahead.clear()
            self.is_waiting = False
            return sys.maxsize
        self.is_waiting = is_far_ahead
        return 0 if is_far_ahead or time.monotonic() < self._next_batch_at else most_ahead // 2

    def _has_waited_in_vain(self, slowest: float) -> bool:
        """Whether the slowest learner has stood still for so long that it may be dead."""
        if slowest != self._waits_for:
            self._waits_for = slowest
            self._waits_since = time.monotonic()
        return time.monotonic() - self._waits_since > _PATIENCE_SECONDS
