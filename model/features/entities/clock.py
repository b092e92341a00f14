"""The stream's clock, which decides once for all entities whether an event's time is believed.

An entity is a customer, a terminal or the like, whose past events are counted. A time that is over `reach` from the
latest believed one is a clock jump: a wrong date, or a stream that resumes after a pause. Each event must be answered
at once, so the events that follow settle it, by a majority vote (Boyer and Moore, 1991). One that goes with the jump
adds a vote, and any other takes one away. Until the jump has won, it does not move the clock.

Times are whole milliseconds since 1970. Kafka's timestamps are another clock, which `online/records/timestamps.py`
mends. That can hold records back to see what follows.
"""

import time
from typing import Any

import numpy as np

from ...arrays import Array, State
from ...compiled import compiled

NO_TIME = -(2**62)  # in place of a time
WINDOW = 9  # believed times. Their median is the stream's time, and ignores four that are slightly wrong
MOST_VOTES = 10_000  # for an unlikely jump. More would outlast a longer burst of wrong dates, and follow it later
_LEAST_PATIENCE = 4  # events after a pause that are doubted. More would outlast a longer burst, and misdate more
_MOST_PATIENCE = 1024  # events: about the largest batch that a producer with a wrong clock sends in one piece
_BACKOFF = 4  # times the patience, after each jump that is taken back. So a wrong clock is believed at most four times
FUTURE_MS = 7 * 86_400_000  # ahead of the time of day: more than a time zone, or a long weekend in simulated events

# Where a time lies, seen from the latest believed one.
_NEAR = 0
_BEHIND = 1
_AHEAD = 2
_FUTURE = 3

VOTE = np.dtype(
    [
        ("latest", "i8"),  # the latest believed time
        ("support", "i8"),  # the events that have borne it out since the last jump, up to MOST_VOTES
        ("before_jump", "i8"),  # where the stream was before its last jump, or after it if that is earlier
        ("jump_time", "i8"),  # the latest time of the jump that is in doubt
        ("jump_side", "i8"),  # where that lies
        ("votes", "i8"),  # its lead over the other events, or 0 if no jump is in doubt
        ("patience", "i8"),  # the votes that a jump ahead must exceed
        ("calm", "i8"),  # the events since one last spoke against a jump ahead
    ]
)

# An event's place in time.
MOMENT = np.dtype(
    [
        ("time", "i8"),  # as the event gives it. NO_TIME if that is missing, or lies in the future
        ("clock", "i8"),  # the stream's time at the event
        ("is_doubted", "?"),  # whether it belongs to a jump that has not won
    ],
    align=True,
)


def milliseconds(seconds: Array) -> Array:
    """Times as the entity tables hold them: int64, with NO_TIME for NaN."""
    return np.where(np.isnan(seconds), NO_TIME, np.rint(seconds * 1000)).astype(np.int64)


def time_of_day() -> int:
    return int(1000 * time.time())


def clock_state(recent_times: Array, latest: int, support: int) -> State:
    """The state of a clock that has got to `latest`, with no jump in doubt. `recent_times` is [WINDOW]."""
    vote = np.zeros(1, VOTE)
    vote["latest"] = latest
    vote["support"] = support
    vote["before_jump"] = NO_TIME
    vote["patience"] = _LEAST_PATIENCE
    return {"clock": recent_times, "clock_vote": vote.view(np.int64)}


class Clock:
    def __init__(self, state: State, reach: int) -> None:
        """It works on `state` itself. A step of over `reach` milliseconds is a clock jump."""
        self.reach = reach
        if "clock_vote" not in state:
            state = clock_state(np.full(WINDOW, NO_TIME), NO_TIME, support=0)
        self._recent_times = state["clock"]
        self._vote = state["clock_vote"].view(VOTE)

    def state(self) -> State:
        """Views of its arrays, for saving."""
        return {"clock": self._recent_times, "clock_vote": self._vote.view(np.int64)}

    def copy(self) -> "Clock":
        return Clock({name: array.copy() for name, array in self.state().items()}, self.reach)

    @property
    def latest(self) -> int:
        """The latest believed time."""
        return int(self._vote["latest"][0])

    def place(self, seconds: Array) -> Array:
        """Move on by events with these times, in their order, and return the MOMENT of each."""
        moments = np.zeros(len(seconds), MOMENT)
        moments["time"] = milliseconds(seconds)
        _follow(self._recent_times, self._vote, self.reach, time_of_day(), moments)
        return moments


@compiled(allocates=False, forceinline=True)
def mended_time(moment: Any, long_half_life: float) -> int:
    """The time at which an entity reads and counts an event: its own, unless that is missing or could do harm.

    A doubted time does harm if it is so far ahead that it would decay most of the entity's counts. One that is behind
    decays nothing: the event counts as a late one.
    """
    is_harmful = moment["is_doubted"] and moment["time"] - moment["clock"] > long_half_life
    return moment["clock"] if is_harmful or moment["time"] == NO_TIME else moment["time"]


@compiled(nogil=True)
def _follow(recent: Array, votes: Array, reach: int, today: int, moments: Array) -> None:
    """Move the clock on by each event's `time`, and fill in the rest of its moment.

    `recent` [WINDOW] has the latest believed times, oldest first. It and `votes` VOTE [1] are updated.
    """
    vote = votes[0]
    ranked = np.sort(recent)
    for moment in moments:
        event_time = moment["time"]
        if event_time != NO_TIME:
            side = _side(event_time, vote["latest"], reach, today)
            if side == _NEAR:
                _bear_out(vote, event_time)
                _slide(recent, ranked, event_time)
            elif vote["latest"] == NO_TIME or _jump_wins(vote, event_time, side, reach):
                vote["latest"] = event_time
                recent[:] = event_time
                ranked[:] = event_time
            elif side == _FUTURE:
                moment["time"] = NO_TIME
            else:
                moment["is_doubted"] = True
        moment["clock"] = ranked[WINDOW // 2]


@compiled(inline="always")
def _side(event_time: int, latest: int, reach: int, today: int) -> int:
    """Where a time lies. `today` is the time of day, which no true pause can end long after."""
    if event_time < latest - reach:
        return _BEHIND
    if event_time <= latest + reach:
        return _NEAR
    return _FUTURE if event_time > max(today, latest) + FUTURE_MS else _AHEAD


@compiled(inline="always")
def _bear_out(vote: Any, event_time: int) -> None:
    """Count an event that is near the stream's time: against the jump that is in doubt, or else as support."""
    vote["latest"] = max(vote["latest"], event_time)
    vote["calm"] += 1
    if vote["votes"] == 0:
        vote["support"] = min(vote["support"] + 1, MOST_VOTES)
    else:
        vote["votes"] -= 1
        if vote["jump_side"] == _AHEAD:
            vote["calm"] = 0
    if vote["calm"] >= MOST_VOTES:
        vote["patience"] = _LEAST_PATIENCE


@compiled(allocates=False)
def _jump_wins(vote: Any, event_time: int, side: int, reach: int) -> bool:
    """Count an event that is far from the stream's time. Returns whether the stream has now moved there."""
    step = event_time - vote["jump_time"]
    goes_with_jump = vote["votes"] > 0 and side == vote["jump_side"] and step >= -reach
    # A pause need not wait until the votes for an unlikelier jump are used up.
    is_likelier = side == _AHEAD and vote["jump_side"] != _AHEAD
    if vote["votes"] > 1 and not (goes_with_jump or is_likelier):
        vote["votes"] -= 1
        return False
    vote["votes"] = vote["votes"] + 1 if goes_with_jump else 1
    vote["jump_time"] = event_time
    vote["jump_side"] = side
    if vote["votes"] <= _votes_to_exceed(vote, reach):
        return False

    if side == _BEHIND:  # the time that is left was wrong, and its producer may send more
        vote["patience"] = min(_BACKOFF * vote["patience"], _MOST_PATIENCE)
        vote["calm"] = 0
    # In a stream so sparse that every step is a jump, no time gets support, and so the next is believed at once.
    is_sparse = side == _AHEAD and step > reach
    vote["support"] = 0 if is_sparse else min(vote["votes"], MOST_VOTES)
    vote["before_jump"] = min(vote["latest"], event_time)
    vote["votes"] = 0
    return True


@compiled(inline="always")
def _votes_to_exceed(vote: Any, reach: int) -> int:
    """A pause is usual, and needs few votes. To take the last jump back, they must outnumber the events since."""
    if vote["jump_side"] == _AHEAD:
        return min(vote["patience"], vote["support"])
    if vote["jump_side"] == _BEHIND and vote["jump_time"] >= vote["before_jump"] - reach:
        return max(vote["support"], _LEAST_PATIENCE)
    return MOST_VOTES


@compiled(inline="always")
def _slide(recent: Array, ranked: Array, new: int) -> None:
    """Put `new` in place of the oldest of `recent`, and keep `ranked` as its sorted copy."""
    place = np.searchsorted(ranked, recent[0])
    while place + 1 < WINDOW and ranked[place + 1] < new:
        ranked[place] = ranked[place + 1]
        place += 1
    while place > 0 and ranked[place - 1] > new:
        ranked[place] = ranked[place - 1]
        place -= 1
    ranked[place] = new
    for place in range(WINDOW - 1):
        recent[place] = recent[place + 1]
    recent[-1] = new
