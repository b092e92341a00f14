"""Finds the records whose timestamps are wrong, so that they end no wait and hold up no other record.

A partition's records stand in the order in which they were written, so one that is far from its neighbours in time does
not move the partition's time. It, or they, were sent late, and it keeps its timestamp; or if it is too far for that, it
has a wrong clock, and gets the time of the record before it.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled
from .record_batch import KEY_SIZE, NO_RECORDS, TIMESTAMP, RecordBatch, numbers_of

_WITNESSES = 10_000  # records that must follow a leap in time, before it is believed
_LIVE_SECONDS = 60.0  # a stream is live if it is this near the time of day
_HOLD_SECONDS = 1.0


class Timekeeper:
    """For one partition."""

    def __init__(self, lateness: float, grace: float = 0.0) -> None:
        """A record that is out of order keeps its timestamp if that is within `grace` of the partition's time."""
        self._lateness = lateness
        self._grace = grace
        self.doubted = NO_RECORDS  # a leap and what follows it, which wait for further records to bear it out
        self._read_at = np.zeros(0)  # when each of those was read
        self._latest = -math.inf
        self._caught_up = False

    def checked(
        self, records: Sequence[Any], ended: bool, now: float, stream_time: float, most_bytes: float = math.inf
    ) -> tuple[RecordBatch, Array]:
        """The records that may go on, and the partition's time at each. `ended` says that it has no more for now."""
        live, self._caught_up = self._caught_up and not -math.inf < stream_time < now - _LIVE_SECONDS, ended
        read_at = np.append(self._read_at, np.full(len(records), now))
        if not (records := RecordBatch.join([self.doubted, records])):
            return records, read_at
        stamped = numbers_of(records, "timestamp") / 1000
        times = np.where(stamped > now + self._lateness, np.nan, stamped)
        if ended:
            # In a replay, a leap may be the first of some wrong records, so it waits a moment for the next ones.
            unforeseen = (times > stream_time + _LIVE_SECONDS) & (times < now - _LIVE_SECONDS)
            unforeseen |= np.isnan(times) & (stream_time == -math.inf)
            due = int(np.append(unforeseen & (read_at > now - _HOLD_SECONDS), True).argmax())
        else:
            due = int((records.fields[::-1, KEY_SIZE:].sum(axis=1).cumsum() > most_bytes).sum())
        reached, wrong = np.empty(len(times)), np.zeros(len(times), bool)
        count = _follow(times, self._latest, self._lateness, due, reached, wrong)
        if not (believed := np.flatnonzero(~wrong[:count])).size and self._latest == -math.inf:
            count = min(count, max(due, count - _WITNESSES))  # they wait for a time to take
        reached, wrong = reached[:count], wrong[:count]
        self._latest = reached.max(initial=self._latest)
        if wrong.any():
            present = stream_time if stream_time > -math.inf else now
            reached[reached == -math.inf] = times[believed[0]] if believed.size else present
            wrong &= ~(np.abs(times[:count] - reached) <= self._grace)  # NaN, for the future, stays wrong
            records.fields[np.flatnonzero(wrong), TIMESTAMP] = np.rint(
                1000 * np.maximum(reached[wrong], stream_time if live else -math.inf)
            )
        self.doubted, self._read_at = records[count:] or NO_RECORDS, read_at[count:]
        return records[:count], np.minimum(reached, now)


def compile_timekeeper() -> None:
    """Now, rather than while an event waits."""
    _follow(np.zeros(0), 0.0, 0.0, 0, np.zeros(0), np.zeros(0, bool))


@compiled(nogil=True)
def _follow(times: Array, latest: float, lateness: float, due: int, reached: Array, wrong: Array) -> int:
    """Returns how many records are settled: all up to a leap that is still in doubt, and at least `due`.

    A leap is wrong if the next records go on from before it, and outnumber those that went with it. NaN is the future.
    """
    earliest = np.full(len(times) + 1, np.inf)  # of the records from each one on
    for place in range(len(times) - 1, -1, -1):
        earliest[place] = times[place] if times[place] < earliest[place + 1] else earliest[place + 1]
    for place, time in enumerate(times):
        wrong[place] = not time >= latest - lateness
        if time > latest + lateness:
            ahead, behind, later = 1, 0, place + 1
            while earliest[later] < time - lateness and behind <= ahead < _WITNESSES and later - place < 4 * _WITNESSES:
                ahead += times[later] >= time - lateness
                behind += latest - lateness <= times[later] < time - lateness
                later += 1
            wrong[place] = behind > ahead
            if not wrong[place] and place >= due and ahead < _WITNESSES and len(times) - place < 2 * _WITNESSES:
                return place
        if not wrong[place]:
            latest = max(latest, time)
        reached[place] = latest
    return len(times)
