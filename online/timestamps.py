"""Keeps a record with a wrong timestamp from moving the stream's clock, which would end every wait for a label."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..model.arrays import Array
from .record_columns import NO_RECORDS, TIMESTAMP, Records, numbers_of

_LEAP_SECONDS = 60.0  # a smaller error is left as it is
_WITNESSES = 5


class Timekeeper:
    """For one partition. A record that is far ahead of the time of day, or of those after it, is stamped anew."""

    def __init__(self) -> None:
        self.doubted = NO_RECORDS  # the last ones read, which wait for the next ones to bear them out
        self._latest = -math.inf

    def checked(self, records: Sequence[Any], ended: bool, now: float, stream_time: float) -> Records:
        """The records that may go on. `ended` says that the partition has no more for now."""
        if not (records := Records.join([self.doubted, records])):
            return records
        stamped = numbers_of(records, "timestamp") / 1000
        future = stamped > now + _LEAP_SECONDS
        reached = stamped[~future].max(initial=stream_time)
        times = np.where(future, reached if reached > -math.inf else now, stamped)
        if (np.maximum.accumulate(times) - times).max() > _LEAP_SECONDS:
            times = self._without_spikes(times)
        settled = len(records)
        if not ended and stamped[-_WITNESSES:].max() > times[:-_WITNESSES].max(initial=self._latest) + _LEAP_SECONDS:
            settled = max(0, settled - _WITNESSES)
        wrong = np.flatnonzero(stamped[:settled] - times[:settled] > _LEAP_SECONDS)
        records.fields[wrong, TIMESTAMP] = np.rint(1000 * times[wrong])
        self._latest, self.doubted = times[:settled].max(initial=self._latest), records[settled:] or NO_RECORDS
        return records[:settled]

    def _without_spikes(self, times: Array) -> Array:
        """No time is later than the middle one of the next few, unless the partition had got that far before."""
        following = np.pad(times[1:], (0, _WITNESSES), mode="edge")
        lowered = np.minimum(times, np.sort(sliding_window_view(following, _WITNESSES))[:, _WITNESSES // 2])
        return np.minimum(times, np.maximum.accumulate(np.maximum(lowered, self._latest)))
