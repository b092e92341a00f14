"""The stream's clock: a running median of its events' times, which a few wrong times do not move.

It gives a time to an event that has none, and is what an event's own time is checked against.
"""

import numpy as np

from ...arrays import Array
from ...compiled import compiled

NO_TIME = -(2**62)  # in place of a time. Times are whole milliseconds since 1970
# Events. Their median ignores four wrong times, and follows a true jump, forwards or back, at the fifth event.
WINDOW = 9


def milliseconds(seconds: Array) -> Array:
    """Times as the entity tables hold them: int64, with NO_TIME for NaN."""
    return np.where(np.isnan(seconds), NO_TIME, np.rint(seconds * 1000)).astype(np.int64)


@compiled(nogil=True)
def follow_clock(recent: Array, moments: Array) -> None:
    """Move the clock on by each event's `time`, and write what it then shows as the event's `clock`.

    `recent` [WINDOW] has the latest times, oldest first, and is updated. `moments` [events] are `timeline.MOMENT`s.
    """
    ranked = np.sort(recent)
    for moment in moments:
        if moment["time"] != NO_TIME:
            if recent[0] == NO_TIME:  # the stream's first time fills the window
                recent[:] = moment["time"]
                ranked[:] = moment["time"]
            _replace_in_sorted(ranked, recent[0], moment["time"])
            for place in range(WINDOW - 1):
                recent[place] = recent[place + 1]
            recent[-1] = moment["time"]
        moment["clock"] = ranked[WINDOW // 2]


@compiled(inline="always")
def _replace_in_sorted(ranked: Array, old: int, new: int) -> None:
    """Take `old` out of `ranked` and put `new` in, so that it stays sorted."""
    place = np.searchsorted(ranked, old)
    while place + 1 < WINDOW and ranked[place + 1] < new:
        ranked[place] = ranked[place + 1]
        place += 1
    while place > 0 and ranked[place - 1] > new:
        ranked[place] = ranked[place - 1]
        place -= 1
    ranked[place] = new
