"""Puts the records of several partitions in time order, so that a backlog is met as it was sent."""

import bisect
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np

from ...model.arrays import Array
from .record import Record
from .record_batch import NO_RECORDS, RecordBatch

Key = TypeVar("Key", bound=Hashable)


class Merger(Generic[Key]):
    def __init__(self) -> None:
        self._pieces: dict[Key, deque[RecordBatch]] = defaultdict(deque)
        self._times: dict[Key, Array] = {}
        self._latest: dict[Key, float] = {}

    def add(self, partition: Key, records: Sequence[Record], times: Array) -> None:
        times = np.maximum.accumulate(np.maximum(times, self.latest(partition)))
        self._latest[partition] = times[-1]
        self._pieces[partition].append(RecordBatch.of(records))
        self._times[partition] = np.concatenate([self._times.get(partition, ()), times])

    def latest(self, partition: Key) -> float:
        return self._latest.get(partition, -np.inf)

    def held(self, partition: Key) -> int:
        return len(self._times.get(partition, ()))

    def first(self, partition: Key) -> RecordBatch:
        """Some of its records, beginning with the next."""
        return self._pieces[partition][0] if self.held(partition) else NO_RECORDS

    def next_time(self, partition: Key) -> float:
        """No record of `partition` that is still to be released is before this."""
        return self._times[partition][0] if self.held(partition) else self.latest(partition)

    def release(
        self, unfinished: Collection[Key], limit: int, ceilings: Mapping[Key, float] | None = None
    ) -> RecordBatch:
        """Up to `limit` records that no record still to come can precede.

        `unfinished` are the partitions that have not been read to their end. Records of a partition with a ceiling
        stay if they are after that time.
        """
        horizon = min(map(self.latest, unfinished), default=np.inf)
        keys = [key for key in self._times if self.held(key)]
        ready: list[int] = []
        for key in keys:
            end = min(horizon, ceilings.get(key, np.inf)) if ceilings else horizon
            ready.append(min(limit, int(self._times[key].searchsorted(end, side="right"))))
        if not any(ready):
            return NO_RECORDS
        times = np.concatenate([self._times[key][:count] for key, count in zip(keys, ready, strict=True)])
        order = times.argsort(kind="stable")[:limit]
        taken = np.bincount(np.repeat(np.arange(len(keys)), ready)[order], minlength=len(keys))
        pieces = []
        for key, count in zip(keys, taken.tolist(), strict=True):
            own, self._times[key] = self._pieces[key], self._times[key][count:]
            while count:
                if len(piece := own.popleft()) > count:
                    own.appendleft(piece[count:])
                pieces.append(piece[:count])
                count -= len(pieces[-1])
        records = RecordBatch.join(pieces)
        return records if len(keys) == 1 else records[order.argsort().argsort()]


class StreamClock:
    """The time that a stream has reached: its newest record's, plus the seconds for which none newer has come.

    Live, that is the time of day. In a replay of old records it is their time, and so no wait ends early.
    """

    def __init__(self, newest: float, now: float) -> None:
        self._marks = [(now, newest)]  # when each newest record was seen

    def note(self, newest: float, now: float) -> None:
        if newest > self._marks[-1][1]:
            self._marks.append((now, newest))

    def reached(self, now: float) -> float:
        seen, newest = self._marks[-1]
        return min(now, newest + now - seen)

    def at(self, moment: float) -> float:
        """The stream's time at `moment`. What came before it is forgotten."""
        del self._marks[: max(0, bisect.bisect(self._marks, (moment, np.inf)) - 1)]
        seen, newest = self._marks[0]
        return min(moment, newest + moment - seen) if seen <= moment else -np.inf
