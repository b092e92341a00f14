"""Puts the records of several partitions in time order, so that a backlog is met as it was sent.

Times are in seconds since 1970. A partition's own records always keep their order.

`now` is the time of day. The watermark is the record time before which no more records are expected.
"""

import bisect
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ...model.arrays import Array
from .record import Record
from .record_batch import NO_RECORDS, RecordBatch

Key = TypeVar("Key", bound=Hashable)


class Merger(Generic[Key]):
    """Holds each partition's records until no other partition can still bring an earlier one."""

    def __init__(self) -> None:
        self._pieces: dict[Key, deque[RecordBatch]] = defaultdict(deque)
        self._times: dict[Key, Array] = {}  # of the held records. They never fall
        self._latest: dict[Key, float] = {}

    def add(self, partition: Key, records: Sequence[Record], times: Array) -> None:
        """Hold a partition's next records, at least one. One that is out of order is merged by the time before it."""
        times = np.maximum.accumulate(np.maximum(times, self.latest(partition)))
        self._latest[partition] = times[-1]
        self._pieces[partition].append(RecordBatch.of(records))
        self._times[partition] = np.concatenate([self._times.get(partition, ()), times])

    def latest(self, partition: Key) -> float:
        """The latest time that was ever added for it, or -inf."""
        return self._latest.get(partition, -np.inf)

    def held(self, partition: Key) -> int:
        """How many of its records are not yet released."""
        return len(self._times.get(partition, ()))

    def first(self, partition: Key) -> RecordBatch:
        """Some of its held records, beginning with the next. They stay held."""
        return self._pieces[partition][0] if self.held(partition) else NO_RECORDS

    def next_time(self, partition: Key) -> float:
        """No record of `partition` that is still to be released is before this."""
        return self._times[partition][0] if self.held(partition) else self.latest(partition)

    def release(
        self,
        unfinished: Collection[Key],
        limit: int,
        ceilings: Mapping[Key, float] | None = None,
        leads: Mapping[Key, float] | None = None,
    ) -> RecordBatch:
        """Up to `limit` records that no record still to come can precede, in time order.

        `unfinished` are the partitions that have not been read to their end. Records of a partition with a ceiling
        stay if they are after that time. Those of one with a lead come that many seconds early.
        """
        ceilings = ceilings or {}
        leads = leads or {}
        watermark = min((self.latest(partition) - leads.get(partition, 0) for partition in unfinished), default=np.inf)
        partitions = [partition for partition in self._times if self.held(partition)]
        ready_times = []
        for partition in partitions:
            times = self._times[partition][:limit]
            if partition in ceilings:
                times = times[: times.searchsorted(ceilings[partition], side="right")]
            if partition in leads:
                times = times - leads[partition]
            ready_times.append(times[: times.searchsorted(watermark, side="right")])
        ready_counts = list(map(len, ready_times))
        if not any(ready_counts):
            return NO_RECORDS

        earliest = np.concatenate(ready_times).argsort(kind="stable")[:limit]
        partition_numbers = np.repeat(np.arange(len(partitions)), ready_counts)
        taken_counts = np.bincount(partition_numbers[earliest], minlength=len(partitions))
        pieces = []
        for partition, count in zip(partitions, taken_counts.tolist(), strict=True):
            pieces += self._take(partition, count)
        records = RecordBatch.join(pieces)
        if len(partitions) == 1:
            return records
        # `earliest` counts all the ready records, and its ranks count only those that were taken.
        return records[earliest.argsort().argsort()]

    def _take(self, partition: Key, count: int) -> list[RecordBatch]:
        """Remove the partition's next `count` records, and return them in pieces."""
        self._times[partition] = self._times[partition][count:]
        queue = self._pieces[partition]
        taken = []
        while count:
            piece = queue.popleft()
            if len(piece) > count:
                queue.appendleft(piece[count:])
            taken.append(piece[:count])
            count -= len(taken[-1])
        return taken


class _Mark(NamedTuple):
    seen_at: float  # the time of day
    newest: float  # the time of the newest record by then

    def stream_time(self, moment: float) -> float:
        """The stream's time at `moment`, a time of day, if no newer record has come since. It is never after that."""
        return min(moment, self.newest + moment - self.seen_at)


class StreamClock:
    """The time that a stream has reached: its newest record's, plus the seconds for which none newer has come.

    Live, that is the time of day. In a replay of old records it is their time, and so no wait ends early.
    """

    def __init__(self, newest: float, now: float) -> None:
        self._marks = [_Mark(now, newest)]  # oldest first

    def note(self, newest: float, now: float) -> None:
        """A record of the time `newest` is seen at the time of day `now`."""
        if newest > self._marks[-1].newest:
            self._marks.append(_Mark(now, newest))

    def reached(self, now: float) -> float:
        """The stream's time at present."""
        return self._marks[-1].stream_time(now)

    def at(self, moment: float) -> float:
        """The stream's time at an earlier time of day, or -inf if that is unknown."""
        marks_by_then = bisect.bisect(self._marks, _Mark(moment, np.inf))
        return self._marks[marks_by_then - 1].stream_time(moment) if marks_by_then else -np.inf

    def forget_before(self, moment: float) -> None:
        """No earlier time of day will be asked for."""
        marks_by_then = bisect.bisect(self._marks, _Mark(moment, np.inf))
        del self._marks[: max(marks_by_then - 1, 0)]
