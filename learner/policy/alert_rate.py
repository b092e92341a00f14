"""A threshold that moves, so that a given share of the events reaches it.

A quantile of the latest scores alone would flag 100 events a day give or take 20, and more when they come in bursts. So
the threshold also pays back its debt: the alerts that it has given beyond the share. A debt of one slack divides the
odds of an alert by e. The latest scores are sorted only now and then, and the threshold is read from that sorted copy.
"""

import numpy as np

from ...model.arrays import Array, State
from ...model.compiled import compiled
from ...model.named_fields import with_fields, without_fields

_ALERTS_IN_WINDOW = 100  # that the latest scores should hold: more steady the quantile, and follow a change later
_SHORTEST_WINDOW = 4096  # events, likewise
_LONGEST_WINDOW = 131_072  # events, which bounds the sorting and a version's size
_RECENT_PART = 8  # under a deep debt only the latest eighth of the window is sorted
_SORTS_PER_WINDOW = 8  # more keep the sorted copy fresher, for more CPU
_LEAST_SLACK = 10.0  # alerts: less keeps closer to the rate, and makes the threshold jump more
_SLACK_EVENTS = 1000  # where alerts are common, the slack is the alerts of this many events
_DEEP_DEBT = 2.0  # in slacks: it shows that the scores have moved, so that the older ones no longer tell
_DEEPEST_DEBT = 6.0  # in slacks, so that a long burst is not paid back for ever

_COUNTS = np.dtype(
    [
        ("rate", "f8"),
        ("seen", "f8"),  # events
        ("debt", "f8"),  # alerts
        ("sort_at", "f8"),  # the count of events at which the scores are next sorted
        ("debt_when_sorted", "f8"),
    ]
)


class AlertRate:
    """It goes by counts alone, so the thresholds do not depend on how the events are batched."""

    def __init__(self, rate: float, state: State) -> None:
        """`rate` is the share of the events to flag. A `state` from another rate is not used."""
        rarer_share = min(rate, 1 - rate)
        self._slack = max(_LEAST_SLACK, _SLACK_EVENTS * rarer_share)
        saved_counts = with_fields(state["counts"][None], _COUNTS) if state else None
        if saved_counts is not None and saved_counts[0]["rate"] == rate:
            self._counts = saved_counts.copy()  # one record
            self._latest = state["latest"].copy()  # a ring of scores
            self._sorted = state["ranked"].copy()
        else:
            self._counts = np.zeros(1, _COUNTS)
            self._counts["rate"] = rate
            window = int(np.clip(_ALERTS_IN_WINDOW / rarer_share, _SHORTEST_WINDOW, _LONGEST_WINDOW))
            self._latest = np.zeros(window)
            self._sorted = np.zeros(0)

    def state(self) -> State:
        """A copy."""
        counts = without_fields(self._counts)[0]
        return {"counts": counts.copy(), "latest": self._latest.copy(), "ranked": self._sorted}

    def thresholds(self, scores: Array) -> Array:
        """The threshold for each of `scores` in turn. Each score then counts for the next one's threshold."""
        thresholds = np.empty(len(scores))
        done = 0
        while done < len(scores):
            done = _fill_thresholds(self._counts, self._latest, self._sorted, self._slack, scores, thresholds, done)
            if done < len(scores):
                self._sort_latest(float(scores[done]))
        return thresholds

    def _sort_latest(self, next_score: float) -> None:
        """Renew the sorted copy of the latest scores. Before any has come, it is set just above `next_score`."""
        counts = self._counts[0]
        seen = int(counts["seen"])
        window = len(self._latest)
        if abs(counts["debt"]) > _DEEP_DEBT * self._slack:
            window //= _RECENT_PART
        span = min(seen, window)
        if seen:
            self._sorted = np.sort(self._latest.take(np.arange(seen - span, seen), mode="wrap"))
        else:
            self._sorted = np.array([np.nextafter(next_score, np.inf)])
        counts["sort_at"] = seen + max(1, span // _SORTS_PER_WINDOW)
        counts["debt_when_sorted"] = counts["debt"]


@compiled(error_model="numpy")
def _fill_thresholds(
    records: Array, latest: Array, ascending: Array, slack: float, scores: Array, thresholds: Array, start: int
) -> int:
    """Write the `thresholds` of `scores` from `start` on, and count each event into `records[0]` and `latest`.

    Returns where it stopped: at the end, or earlier if the `ascending` copy of the latest scores must be renewed.
    """
    counts = records[0]
    rate = counts["rate"]
    for event in range(start, len(scores)):
        if counts["seen"] >= counts["sort_at"] or counts["debt"] > counts["debt_when_sorted"] + slack / 2:
            return event
        share_to_flag = rate / (rate + (1 - rate) * np.exp(counts["debt"] / slack))
        threshold = ascending[min(int(len(ascending) * (1 - share_to_flag)), len(ascending) - 1)]
        if counts["debt"] > 0:  # where many events have this very score, they are flagged only while there is no debt
            threshold = np.nextafter(threshold, np.inf)
        thresholds[event] = threshold
        alerts = 1.0 if scores[event] >= threshold else 0.0
        debt = counts["debt"] + alerts - rate
        counts["debt"] = min(max(debt, -_DEEPEST_DEBT * slack), _DEEPEST_DEBT * slack)
        latest[int(counts["seen"]) % len(latest)] = scores[event]
        counts["seen"] += 1
    return len(scores)
