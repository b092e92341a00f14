"""A threshold that moves, so that a given share of the events reaches it.

A quantile of the latest scores alone would flag 100 events a day give or take 20, and more when they come in bursts. So
the threshold also pays back its debt: the alerts that it has given beyond the share.
"""

import numpy as np

from ...model.arrays import Array, State
from ...model.compiled import compiled

_ALERTS_IN_WINDOW, _WINDOW_LIMITS = 100, (4096, 131_072)
_SLACK, _SLACK_EVENTS = 10.0, 1000  # a debt of this many alerts, or of those events' alerts, divides the odds by e
_DEEPEST = 6.0  # in slacks
_RATE, _SEEN, _DEBT, _RANK_AT, _DEBT_WHEN_RANKED = range(5)


class AlertRate:
    """It goes by counts alone, so the thresholds do not depend on how the events are batched."""

    def __init__(self, rate: float, state: State) -> None:
        """A `state` from another rate is not used."""
        rarer = min(rate, 1 - rate)
        self._slack = max(_SLACK, _SLACK_EVENTS * rarer)
        if not (state and state["counts"][_RATE] == rate):
            window = int(np.clip(_ALERTS_IN_WINDOW / rarer, *_WINDOW_LIMITS))
            state = {"counts": np.array([rate, 0.0, 0, 0, 0]), "latest": np.zeros(window), "ranked": np.zeros(0)}
        self._counts, self._latest, self._ranked = (state[name].copy() for name in ("counts", "latest", "ranked"))

    def state(self) -> State:
        """A copy."""
        return {"counts": self._counts.copy(), "latest": self._latest.copy(), "ranked": self._ranked}

    def thresholds(self, scores: Array) -> Array:
        """The one for each of `scores`, which then counts for the next."""
        thresholds, done = np.empty(len(scores)), 0
        while done < len(scores):
            done = _follow(self._counts, self._latest, self._ranked, self._slack, scores, thresholds, done)
            if done < len(scores):
                self._rank(float(scores[done]))
        return thresholds

    def _rank(self, next_score: float) -> None:
        counts, seen, window = self._counts, int(self._counts[_SEEN]), len(self._latest)
        # A deep debt shows that the scores have moved, so the older ones no longer tell.
        span = min(seen, window // 8 if abs(counts[_DEBT]) > 2 * self._slack else window)
        scores = self._latest.take(np.arange(seen - span, seen), mode="wrap")
        self._ranked = np.sort(scores) if seen else np.array([np.nextafter(next_score, np.inf)])
        counts[_RANK_AT], counts[_DEBT_WHEN_RANKED] = seen + max(1, span // 8), counts[_DEBT]


@compiled(error_model="numpy")
def _follow(counts: Array, latest: Array, ranked: Array, slack: float, scores: Array, found: Array, start: int) -> int:
    """Stops where the latest scores should be ranked again."""
    rate = counts[_RATE]
    for event in range(start, len(scores)):
        if counts[_SEEN] >= counts[_RANK_AT] or counts[_DEBT] > counts[_DEBT_WHEN_RANKED] + slack / 2:
            return event
        share = rate / (rate + (1 - rate) * np.exp(counts[_DEBT] / slack))
        threshold = ranked[min(int(len(ranked) * (1 - share)), len(ranked) - 1)]
        # Where many events have this very score, they are flagged only while there is no debt.
        found[event] = np.nextafter(threshold, np.inf) if counts[_DEBT] > 0 else threshold
        debt = counts[_DEBT] + (scores[event] >= found[event]) - rate
        counts[_DEBT] = min(max(debt, -_DEEPEST * slack), _DEEPEST * slack)
        latest[int(counts[_SEEN]) % len(latest)] = scores[event]
        counts[_SEEN] += 1
    return len(scores)
