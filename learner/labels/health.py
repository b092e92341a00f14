"""Tells whether the labels are finding their events, and if they are not, why.

With a default label, a label that misses its event teaches the model the opposite. The loss cannot show that:
a model that always says 0 is perfect when every label is 0.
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
_SPAN = 200  # labels, over which the counts fade
_ENOUGH = 50
_MOST_LATE, _MOST_STRAY = 0.25, 0.9
_SHORTEST_SILENCE, _UNSPOILT, _MISSING = 512, 256, 30
_RARE = 0.001  # a regression predicts no chance of getting a label, so this stands in
_SAMPLE_SIZE, _SAMPLE_SECONDS = 2**15, 90 * 86_400.0


class EventSample:
    """The times of some events that have no label yet, kept long after their waits, to see how late labels come."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._stride = seconds, 1
        self._times: dict[int, float] = {}

    def add(self, ids: Array, times: Array) -> None:
        chosen = ids % self._stride == 0
        self._times.update(zip(ids[chosen].tolist(), times[chosen].tolist(), strict=True))
        if len(self._times) > _SAMPLE_SIZE:
            ids, oldest = np.fromiter(self._times, np.uint64), times.max() - self._seconds
            times = np.fromiter(self._times.values(), float)
            while (kept := (ids % self._stride == 0) & (times >= oldest)).sum() > _SAMPLE_SIZE * 3 // 4:
                self._stride *= 2
            self._times = dict(zip(ids[kept].tolist(), times[kept].tolist(), strict=True))

    def delays(self, ids: Array, times: Array) -> list[float]:
        """Of those labels whose events are in the sample, which then leave it."""
        chosen = ids % self._stride == 0
        labels = zip(ids[chosen].tolist(), times[chosen].tolist(), strict=True)
        return [time - self._times.pop(key) for key, time in labels if key in self._times]


class JoinHealth:
    def __init__(self, settings: JoinSettings, schema: Schema, default: float) -> None:
        """`default` is the default label, or NaN."""
        self._settings, self._schema, self._default = settings, schema, default
        self.sample = EventSample(max(_SAMPLE_SECONDS, 4 * settings.label_wait))
        self._delays: deque[float] = deque(maxlen=_SPAN)  # of late labels
        self._told, self._told_delay = "", 0.0

    def note_labels(self, counts: JoinCounts, matched: Array, stray: Array) -> None:
        """Both have the fields `id` and `time`."""
        in_time = len(self.sample.delays(matched["id"], matched["time"]))
        # One from just before the sampled event is of an earlier event with its id, and says nothing of the delay.
        # One within the wait after it was sent when that event had been forgotten.
        delays = self.sample.delays(stray["id"], stray["time"])
        late = [abs(delay) for delay in delays if not -self._settings.label_wait <= delay < 0]
        self._delays.extend(late)
        counts.matched, counts.stray = _faded(counts.matched, counts.stray, len(matched), len(stray))
        counts.in_time, counts.late = _faded(counts.in_time, counts.late, in_time, len(late))

    def note_ready(self, counts: JoinCounts, defaulted: Array, predictions: Array) -> None:
        """Events that are about to be learned, in order, and what was predicted when they came."""
        if len(labelled := np.flatnonzero(~defaulted)):
            counts.silent_for, counts.expected, predictions = 0, 0.0, predictions[labelled[-1] + 1 :]
        # Only the first count: later predictions come from a model that has learned the silence.
        if len(first := predictions[: max(0, _UNSPOILT - counts.silent_for)]):
            counts.expected += float(self._chances_of_a_label(first).sum())
        counts.silent_for += len(predictions)

    def _chances_of_a_label(self, predictions: Array) -> Array:
        if self._schema.task == "regression":
            return np.full(len(predictions), _RARE)
        by_class = np.hstack([1 - predictions, predictions]) if self._schema.task == "binary" else predictions
        return 1 - by_class[:, int(self._default)]

    def judge(self, counts: JoinCounts) -> None:
        """Set the verdict in `counts`, and tell of a change."""
        defaults, missing = not math.isnan(self._default), counts.expected / _UNSPOILT * counts.silent_for
        late_share, stray_share = _share(counts.late, counts.in_time), _share(counts.stray, counts.matched)
        late, stray = late_share > _MOST_LATE, stray_share > _MOST_STRAY
        silent = defaults and counts.silent_for >= _SHORTEST_SILENCE and missing >= _MISSING
        counts.mislabelling = self._settings.join_check and defaults and (late or silent)
        counts.failing = counts.mislabelling or (self._settings.join_check and stray)

        cause = "late" if late else "stray" if stray else "silent" if silent else ""
        longest = max(self._delays, default=0.0) if late else 0.0
        if cause == self._told and longest <= 2 * self._told_delay:
            return
        self._told, self._told_delay, wait = cause, longest, spelled(self._settings.label_wait)
        if not cause:
            return log.info("the labels are finding their events again")
        if late and self._delays and np.median(self._delays) <= self._settings.label_wait:
            text = (
                f"{late_share:.0%} of the latest labels were sent so long after their timestamps that their events "
                f"were no longer kept. Raise --grace {spelled(self._settings.grace_seconds)}, or --max-waiting"
            )
        elif late:
            text = f"{late_share:.0%} of the latest labels came too late for --label-wait {wait}"
            if longest:
                usual = spelled(float(np.median(self._delays)))
                text += f": typically {usual} from their events, and up to {spelled(longest)}"
            text += ". Raise --label-wait"
        elif stray:
            text = (
                f"{stray_share:.0%} of the latest labels match no event. Unless they are of events from before the "
                f"first run, check that both topics have the same ids in {self._schema.id!r}, and --label-wait {wait}"
            )
        else:
            text = (
                f"the latest {counts.silent_for:,} events all got the default label, where about {missing:,.0f} "
                f"should have got another. Check the topic in --labels, its ids, and --label-wait {wait}"
            )
        log.warning("%s%s", text, ". Nothing is promoted meanwhile" * counts.failing)


def _faded(good: float, bad: float, more_good: int, more_bad: int) -> tuple[float, float]:
    kept = math.exp(-(more_good + more_bad) / _SPAN)
    return good * kept + more_good, bad * kept + more_bad


def _share(bad: float, good: float) -> float:
    return bad / (bad + good) if bad + good >= _ENOUGH else 0.0
