"""Places events in time, once for all entities: by the stream's clock, and in a time branch.

An entity is a customer, a terminal or the like, whose past events are counted. The clock is the median of the latest
events' times. A time branch is a stretch of time whose events are counted apart: an event that is dated far from all
branches, a clock jump, begins a new one.

This is about the events' time column, by whichever way they come. Kafka's timestamps are another clock, which orders
records and ends waits. `online/records/timestamps.py` mends those, and can hold records back to see what follows.
"""

from typing import Any

import numpy as np

from ...arrays import Array, State
from ...compiled import compiled
from .branches import BRANCH, BRANCHES, NO_BRANCH, established_time, first_branches, follow_branches
from .clock import NO_TIME, WINDOW, follow_clock, milliseconds

# An event's place in time. Times are milliseconds since 1970.
MOMENT = np.dtype(
    [
        ("time", "i8"),  # as the event gives it, or NO_TIME
        ("clock", "i8"),  # the stream's clock at the event
        ("branch", "i8"),  # the number of its time branch, or NO_BRANCH if the stream has never jumped
        ("branch_start", "i8"),  # this and the next two are that branch's, as of the event
        ("branch_end", "i8"),
        ("forked_at", "i8"),
    ]
)


class Timeline:
    """The stream's clock and its time branches."""

    def __init__(self, state: State, reach: int) -> None:
        """It works on `state` itself. An event over `reach` milliseconds from every branch's end is a clock jump."""
        self.reach = reach
        self._recent_times = state["clock"] if "clock" in state else np.full(WINDOW, NO_TIME)
        if "eras" in state:
            self.branches = state["eras"].view(BRANCH)[:, 0]
        else:
            self.branches = first_branches(int(self._recent_times.max()))

    def state(self) -> State:
        """Views of its arrays, for saving: the latest events' times as `clock`, and the time branches as `eras`."""
        return {"clock": self._recent_times, "eras": self.branches.view(np.int64).reshape(BRANCHES, -1)}

    def copy(self) -> "Timeline":
        return Timeline({name: array.copy() for name, array in self.state().items()}, self.reach)

    @property
    def has_jumped(self) -> bool:
        """Whether a second branch was ever begun."""
        return bool(self.branches["weight"][1])

    def is_behind(self, other: "Timeline") -> bool:
        """Whether `other` has got to a later time. A branch of only a few events does not count."""
        return established_time(self.branches) < established_time(other.branches)

    def place(self, seconds: Array) -> Array:
        """Move on by events with these times, in their order, and return the MOMENT of each."""
        moments = np.empty(len(seconds), MOMENT)
        moments["time"] = milliseconds(seconds)
        follow_clock(self._recent_times, moments)
        follow_branches(self.branches, moments, self.reach)
        return moments


@compiled(allocates=False, forceinline=True)
def believed_times(moment: Any, long_half_life: float) -> tuple[int, int]:
    """The time at which to count an event, and the stream's time to check its entity's row against.

    The first events of a jump ahead get the clock's time, until enough of them have come to move the clock. Else one
    wrong date would find its entity's counts decayed to nothing. An event without a time gets the stream's too.
    """
    is_far_ahead = moment["time"] - moment["clock"] > long_half_life
    clock_is_still_at_fork = abs(moment["clock"] - moment["forked_at"]) <= long_half_life
    if is_far_ahead and clock_is_still_at_fork:
        return moment["clock"], moment["clock"]
    now = moment["clock"]
    if moment["branch"] != NO_BRANCH and not moment["branch_start"] <= now <= moment["branch_end"]:
        now = moment["branch_end"]  # the clock is in another branch
    time = now if moment["time"] == NO_TIME else moment["time"]
    return time, now
