"""Tells whether the labels are finding their events, and if they are not, why.

With a default label, a label that misses its event teaches the model the opposite. The loss cannot show that:
a model that always says 0 is perfect when every label is 0.

A label is matched if it has found its event, and stray if not. A stray one is late if its event is known to have come.
A silence is a run of events that all got the default label.
"""

import logging
import math
from collections import deque

import numpy as np

from ...model.arrays import Array
from ...model.data.schema import Schema
from ...model.durations import spelled
from ...store.version import JoinCounts
from ..settings import JoinSettings

log = logging.getLogger(__name__)
_SPAN = 200  # labels, over which the counts fade; short, so that a mended join is soon trusted again
_ENOUGH = 50  # labels; a share of fewer is mostly chance
_MOST_LATE = 0.25  # of the labels. Some always miss a wait, and more bias a model that has a default label
_MOST_STRAY = 0.9  # of the labels. High, since those of events from before the first run match nothing either
_SHORTEST_SILENCE = 512  # events in a row with the default label: two mini-batches, so that a lull is no failure
_UNSPOILT = 256  # events of a silence that were predicted before the model had learned any of it: a mini-batch
_MISSING = 30  # expected labels; that none of so many comes is no chance
_RARE = 0.001  # a regression predicts no chance of getting a label, so this stands in
_SAMPLE_SIZE = 2**15  # events, which take a few megabytes
_SAMPLE_SECONDS = 90 * 86_400.0  # at least; as long as chargebacks take


class EventSample:
    """The times of some events that have no label yet, kept long after their waits, to see how late labels come."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._stride = 1
        self._times: dict[int, float] = {}

    def add(self, ids: Array, times: Array) -> None:
        """Keeps those whose id is a multiple of the stride, so that a label can tell whether its event was sampled."""
        chosen = ids % self._stride == 0
        self._times.update(zip(ids[chosen].tolist(), times[chosen].tolist(), strict=True))
        if len(self._times) > _SAMPLE_SIZE:
            self._thin(oldest=times.max() - self._seconds)

    def _thin(self, oldest: float) -> None:
        """Drops the events from before `oldest`, and doubles the stride until a quarter of the room is free."""
        ids = np.fromiter(self._times, np.uint64)
        times = np.fromiter(self._times.values(), float)
        kept = times >= oldest
        while kept.sum() > _SAMPLE_SIZE * 3 // 4:
            self._stride *= 2
            kept &= ids % self._stride == 0
        self._times = dict(zip(ids[kept].tolist(), times[kept].tolist(), strict=True))

    def delays(self, ids: Array, times: Array) -> list[float]:
        """The seconds from event to label, for those of these labels whose events are sampled. Those then leave."""
        chosen = ids % self._stride == 0
        labels = zip(ids[chosen].tolist(), times[chosen].tolist(), strict=True)
        return [time - self._times.pop(key) for key, time in labels if key in self._times]


class JoinHealth:
    def __init__(self, settings: JoinSettings, schema: Schema, default: float) -> None:
        """`default` is the default label, or NaN."""
        self._settings = settings
        self._schema = schema
        self._default = default
        self.sample = EventSample(max(_SAMPLE_SECONDS, 4 * settings.label_wait))
        self._delays: deque[float] = deque(maxlen=_SPAN)  # of late labels
        self._told = ""  # the cause in the last warning
        self._told_delay = 0.0  # and the longest delay then

    def note_labels(self, counts: JoinCounts, matched: Array, stray: Array) -> None:
        """Counts labels that have found their events, and ones that have not. Both have the fields `id` and `time`."""
        in_time = len(self.sample.delays(matched["id"], matched["time"]))
        # One from just before the sampled event is of an earlier event with its id, and says nothing of the delay.
        # One within the wait after it was sent when that event had been forgotten.
        delays = self.sample.delays(stray["id"], stray["time"])
        late = [abs(delay) for delay in delays if not -self._settings.label_wait <= delay < 0]
        self._delays.extend(late)
        counts.matched, counts.stray = _faded(counts.matched, counts.stray, len(matched), len(stray))
        counts.in_time, counts.late = _faded(counts.in_time, counts.late, in_time, len(late))

    def note_ready(self, counts: JoinCounts, defaulted: Array, predictions: Array) -> None:
        """Follows the run of default labels among events that are about to be learned, in order.

        `predictions` are those from when they came, and say how many other labels were to be expected.
        """
        labelled = np.flatnonzero(~defaulted)
        if len(labelled):
            counts.silent_for = 0
            counts.expected = 0.0
            predictions = predictions[labelled[-1] + 1 :]
        # Only the first count: later predictions come from a model that has learned the silence.
        first = predictions[: max(0, _UNSPOILT - counts.silent_for)]
        if len(first):
            counts.expected += float(self._chances_of_a_label(first).sum())
        counts.silent_for += len(predictions)

    def _chances_of_a_label(self, predictions: Array) -> Array:
        """[n]: each event's predicted chance of getting another label than the default one."""
        if self._schema.task == "regression":
            return np.full(len(predictions), _RARE)
        by_class = np.hstack([1 - predictions, predictions]) if self._schema.task == "binary" else predictions
        return 1 - by_class[:, int(self._default)]

    def judge(self, counts: JoinCounts) -> None:
        """Sets the verdict in `counts`, and logs its cause when that changes or the delays have doubled."""
        has_default = not math.isnan(self._default)
        late = _share(counts.late, counts.in_time) > _MOST_LATE
        stray = _share(counts.stray, counts.matched) > _MOST_STRAY
        silent = has_default and counts.silent_for >= _SHORTEST_SILENCE and _missing_labels(counts) >= _MISSING
        counts.mislabelling = self._settings.join_check and has_default and (late or silent)
        counts.failing = counts.mislabelling or (self._settings.join_check and stray)

        causes = {"late": late, "stray": stray, "silent": silent}
        cause = next((name for name, holds in causes.items() if holds), "")
        longest = max(self._delays, default=0.0) if late else 0.0
        if cause == self._told and longest <= 2 * self._told_delay:
            return
        self._told = cause
        self._told_delay = longest
        if not cause:
            log.info("the labels are finding their events again")
        elif counts.failing:
            log.warning("%s. Nothing is promoted meanwhile", self._warning(cause, counts))
        else:
            log.warning("%s", self._warning(cause, counts))

    def _warning(self, cause: str, counts: JoinCounts) -> str:
        """What is wrong with the join, and the setting to check."""
        wait = spelled(self._settings.label_wait)
        if cause == "stray":
            return (
                f"{_share(counts.stray, counts.matched):.0%} of the latest labels match no event. Unless they are of "
                f"events from before the first run, check that both topics have the same ids in {self._schema.id!r}, "
                f"and --label-wait {wait}"
            )
        if cause == "silent":
            return (
                f"the latest {counts.silent_for:,} events all got the default label, where about "
                f"{_missing_labels(counts):,.0f} should have got another. Check the topic in --labels, its ids, and "
                f"--label-wait {wait}"
            )
        late = f"{_share(counts.late, counts.in_time):.0%} of the latest labels"
        if not self._delays:  # the counts are from before a restart
            return f"{late} came too late for --label-wait {wait}. Raise --label-wait"
        usual = float(np.median(self._delays))
        if usual <= self._settings.label_wait:
            return (
                f"{late} were sent so long after their timestamps that their events were no longer kept. "
                f"Raise --grace {spelled(self._settings.grace_seconds)}, or --max-waiting"
            )
        return (
            f"{late} came too late for --label-wait {wait}: typically {spelled(usual)} from their events, and up to "
            f"{spelled(max(self._delays))}. Raise --label-wait"
        )


def _missing_labels(counts: JoinCounts) -> float:
    """How many labels other than the default one were to be expected during the present silence."""
    return counts.expected / _UNSPOILT * counts.silent_for


def _faded(good: float, bad: float, more_good: int, more_bad: int) -> tuple[float, float]:
    """Two counts of labels, after they have faded for the new labels and these are added."""
    kept = math.exp(-(more_good + more_bad) / _SPAN)
    return good * kept + more_good, bad * kept + more_bad


def _share(bad: float, good: float) -> float:
    """The share of the labels that are `bad`, or 0 while there are too few to tell."""
    return bad / (bad + good) if bad + good >= _ENOUGH else 0.0
