"""The stream's own idea of the time, which a few wrong times do not move."""

import numpy as np

from ...arrays import Array
from ...compiled import compiled

NO_TIME = -(2**62)  # times are whole milliseconds since 1970
_WINDOW = 9


def milliseconds(seconds: Array) -> Array:
    return np.where(np.isnan(seconds), NO_TIME, np.rint(seconds * 1000)).astype(np.int64)


class EventClock:
    """The median of the latest events' times. It follows a true leap, forwards or back, after five events."""

    def __init__(self, latest: Array | None = None) -> None:
        self.latest = np.full(_WINDOW, NO_TIME) if latest is None else latest

    def follow(self, times: Array) -> Array:
        """The clock at each of these events."""
        return _follow(self.latest, times)

    @property
    def now(self) -> int:
        return int(np.sort(self.latest)[_WINDOW // 2])


@compiled(nogil=True)
def _follow(latest: Array, times: Array) -> Array:
    clocks, ranked = np.empty(len(times), np.int64), np.sort(latest)
    for event, time in enumerate(times):
        if time != NO_TIME:
            if latest[0] == NO_TIME:
                latest[:], ranked[:] = time, time
            place = np.searchsorted(ranked, latest[0])  # the oldest makes way, and `ranked` stays sorted
            while place + 1 < _WINDOW and ranked[place + 1] < time:
                ranked[place] = ranked[place + 1]
                place += 1
            while place and ranked[place - 1] > time:
                ranked[place] = ranked[place - 1]
                place -= 1
            ranked[place] = time
            for older in range(_WINDOW - 1):
                latest[older] = latest[older + 1]
            latest[-1] = time
        clocks[event] = ranked[_WINDOW // 2]
    return clocks
