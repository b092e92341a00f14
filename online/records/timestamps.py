"""Mends the records whose timestamps are wrong, so that they end no wait and hold up no other record.

A partition's records stand in the order in which they were written. The partition's time is the latest timestamp that
is believed. A record that is over `lateness` behind it, or that jumps ahead while the next records do not follow, is
out of order, and does not move that time. It, or those around it, were sent late, and it keeps its timestamp; or if it
is too far for that, it has a wrong clock, and gets the time of the record before it.

Times are in seconds since 1970, `now` is the time of day, and -inf is a time that is not yet known.

`stream_time` is the time that all partitions together have reached. A stream is live if that is within `_LIVE_SECONDS`
of `now`, and else it is a replay of old records. In `times`, NaN stands for a timestamp in the future, which is never
believed. A wait is that of an event for its label.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled
from .record_batch import KEY_SIZE, NO_RECORDS, TIMESTAMP, RecordBatch, numbers_of

# Records that must go with a clock jump before it is taken for a pause in the stream. More would catch a longer run
# of wrong ones, and hold more records back after each true pause.
_WITNESSES = 10_000
_MOST_HELD = 2 * _WITNESSES  # records behind a jump, so that scattered times, which settle nothing, fill no memory
_MOST_COMPARED = 4 * _WITNESSES  # records after a jump, which bounds the work for each
_LIVE_SECONDS = 60.0  # a stream is live if it is this near the time of day, and else a replay
_HOLD_SECONDS = 1.0  # that a jump at the end of a replay waits for the next records, which may just be being written


class Timekeeper:
    """Mends the timestamps of one partition."""

    def __init__(self, lateness: float, grace: float = 0.0) -> None:
        """A record that is out of order keeps its timestamp if that is within `grace` of the partition's time."""
        self._lateness = lateness
        self._grace = grace
        self.held_back = NO_RECORDS  # a jump and what follows it, which wait for further records to bear it out
        self._read_at = np.zeros(0)  # when each of those was read
        self._partition_time = -math.inf
        self._caught_up = False  # whether the last fetch reached the partition's end

    def checked(
        self, records: Sequence[Any], ended: bool, now: float, stream_time: float, most_bytes: float = math.inf
    ) -> tuple[RecordBatch, Array]:
        """Take a fetch. Returns the records that may go on, mended, and the partition's time at each.

        The others stay in `held_back`, up to `most_bytes` of them. `ended` says that the partition has no more for now.
        `stream_time` is the time that all partitions together have reached.
        """
        is_replay = -math.inf < stream_time < now - _LIVE_SECONDS
        is_live = self._caught_up and not is_replay
        self._caught_up = ended
        read_at = np.append(self._read_at, np.full(len(records), now))
        batch = RecordBatch.join([self.held_back, records])
        if not batch:
            return batch, np.zeros(0)

        times = numbers_of(batch, "timestamp") / 1000
        times[times > now + self._lateness] = np.nan  # nothing can bear out a time in the future
        due = _due_at_end(times, read_at, now, stream_time) if ended else _due_for_room(batch, most_bytes)
        reached, out_of_order = self._settle(times, due)
        count = len(reached)

        if out_of_order.any():
            reached[reached == -math.inf] = _first_time(times[:count][~out_of_order], stream_time, now)
            is_near = np.abs(times[:count] - reached) <= self._grace  # never for NaN, the future
            wrong = np.flatnonzero(out_of_order & ~is_near)
            # Live, a record has only just been written, while the one before it may be old.
            mended = np.maximum(reached[wrong], stream_time) if is_live else reached[wrong]
            batch.fields[wrong, TIMESTAMP] = np.rint(1000 * mended)
        self.held_back = batch[count:] or NO_RECORDS
        self._read_at = read_at[count:]
        return batch[:count], np.minimum(reached, now)

    def _settle(self, times: Array, due: int) -> tuple[Array, Array]:
        """Judge as many of the first records as can be judged, and at least `due`, and move the partition's time on.

        Returns, for each of those, the partition's time at it and whether it is out of order.
        """
        reached = np.empty(len(times))
        out_of_order = np.zeros(len(times), bool)
        count = _judge(times, self._partition_time, self._lateness, due, reached, out_of_order)
        if self._partition_time == -math.inf and out_of_order[:count].all():
            count = min(count, max(due, count - _WITNESSES))  # there is no true time to give them yet, so they wait
        self._partition_time = reached[:count].max(initial=self._partition_time)
        return reached[:count], out_of_order[:count]


def _due_at_end(times: Array, read_at: Array, now: float, stream_time: float) -> int:
    """How many of the first records must go on, now that the partition has no more.

    That is all of them, unless a suspect one has only just been read: the next records may yet show it to be wrong.

    A record is suspect if it jumps over `_LIVE_SECONDS` ahead of the stream and is still as far in the past. So is one
    from the future, NaN, while the stream has no time to give it instead. `read_at` is when each was read.
    """
    jumps_in_replay = (times > stream_time + _LIVE_SECONDS) & (times < now - _LIVE_SECONDS)
    has_no_time_to_take = np.isnan(times) & (stream_time == -math.inf)
    may_wait = (jumps_in_replay | has_no_time_to_take) & (read_at > now - _HOLD_SECONDS)
    return int(may_wait.argmax()) if may_wait.any() else len(times)


def _due_for_room(records: RecordBatch, most_bytes: float) -> int:
    """How many of the first records must go on, so that the rest take at most `most_bytes`."""
    sizes = records.fields[:, KEY_SIZE:].sum(axis=1)  # of the key, the value and the traces
    bytes_from_end = sizes[::-1].cumsum()
    return int((bytes_from_end > most_bytes).sum())


def _first_time(believed_times: Array, stream_time: float, now: float) -> float:
    """The time for wrong records at the very start of a partition, which have no record before them."""
    if len(believed_times):
        return believed_times[0]
    return stream_time if stream_time > -math.inf else now


def compile_timekeeper() -> None:
    """Compile its loop now, rather than while an event waits."""
    _judge(np.zeros(0), 0.0, 0.0, 0, np.zeros(0), np.zeros(0, bool))


@compiled(nogil=True)
def _judge(times: Array, latest: float, lateness: float, due: int, reached: Array, out_of_order: Array) -> int:
    """Write for each record whether it is `out_of_order`, and the time that the partition has `reached` at it.

    `latest` is the partition's time before them, and NaN in `times` is the future. Returns how many records are
    settled: all up to a jump that is still in doubt, and at least `due`.
    """
    earliest_from = _earliest_from(times)
    for place, time in enumerate(times):
        out_of_order[place] = np.isnan(time) or time < latest - lateness
        if time > latest + lateness:
            following, staying = _votes_on_jump(times, earliest_from, place, latest, lateness)
            out_of_order[place] = staying > following
            in_doubt = staying <= following < _WITNESSES
            if in_doubt and place >= due and len(times) - place < _MOST_HELD:
                return place
        if not out_of_order[place]:
            latest = max(latest, time)
        reached[place] = latest
    return len(times)


@compiled()
def _earliest_from(times: Array) -> Array:
    """[records + 1]: the earliest of the times from each place on, leaving out NaN. It is inf where there is none."""
    earliest = np.full(len(times) + 1, np.inf)
    for place in range(len(times) - 1, -1, -1):
        earliest[place] = times[place] if times[place] < earliest[place + 1] else earliest[place + 1]
    return earliest


@compiled(inline="always")
def _votes_on_jump(times: Array, earliest_from: Array, jump: int, latest: float, lateness: float) -> tuple[int, int]:
    """How many records go with the clock jump at the place `jump`, itself included, and how many go on from `latest`.

    The count stops once the latter are more, once there are enough of the former, or where none comes back any more.
    """
    jumped_to = times[jump] - lateness
    following = 1
    staying = 0
    for place in range(jump + 1, min(len(times), jump + _MOST_COMPARED)):
        if earliest_from[place] >= jumped_to or staying > following or following >= _WITNESSES:
            break
        if times[place] >= jumped_to:
            following += 1
        elif times[place] >= latest - lateness:
            staying += 1
    return following, staying
