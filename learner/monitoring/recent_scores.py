"""Keeps the latest labelled events with their predictions, for the metrics, `deepgbm status` and the quantiles.

A run keeps a window of them in memory. A version saves the latest few, and the next run saves those again until its own
have taken their place. Saved events may be marked `inherited`, if the live model did not predict them, or `undone`, if
their labels were taken back. A corrected label is kept aside, and put in whenever the events are read.

A version is a saved state of the learner, and a run lasts from a learner's start to its stop.
"""

from collections import OrderedDict

import numpy as np

from ...model.arrays import Array, State, section
from ...model.features.layout import Layout
from ...model.logged import LoggedPredictions
from ...store.version import Version
from ..labels.carry_over import carried_over
from ..sources import Sources
from ..stage import Context, Stage
from .window import Recent

_SAVED_EVENTS = 2000  # on which `status` judges the quality: more make that surer, and every version larger
_INHERITED_ROWS = 4096  # on which the first quantiles are calibrated: more show rarer levels, in a larger version
_SPARE_CORRECTIONS = 16_384  # kept beyond the window's size, since many are of events that are not in it


def inherited(events: LoggedPredictions) -> State:
    """The stage's state, for labelled rows that the live model did not predict. Only the quantiles use them."""
    events = events[-_INHERITED_ROWS:]
    marks = np.ones(len(events), np.float32)
    return events.replace(derived=None, scores=None, source_keys=None, inherited=marks).state()


def still_valid(events: LoggedPredictions) -> LoggedPredictions:
    """Of saved events, those whose labels the model has not taken back."""
    return events if events.undone is None else events[events.undone != 1]


class RecentScores(Stage):
    name = "recent"
    immutable_state = True

    def __init__(self, context: Context, state: State) -> None:
        self._events: Recent[LoggedPredictions] = Recent(context.settings.score_window)
        self._corrected_labels = OrderedDict[float, float]()  # by the event's source key, oldest first
        self._most_corrected = context.settings.score_window + _SPARE_CORRECTIONS
        self._events_since_undoing: int | None = None  # None until this run has a rollback or a new unit
        self._earlier_runs = state
        self._classifies = context.model.task.classifies

    def note_batch(self, batch: LoggedPredictions, sources: Sources) -> None:
        """Add labelled events to the window, with the predictions that were given out."""
        events = batch.as_answered()
        events.source_keys = sources.event_keys
        self._events.add(events)
        if self._events_since_undoing is not None:
            self._events_since_undoing += len(events)

    def note_corrections(self, events: LoggedPredictions, earlier: Array, sources: Sources) -> None:
        """Remember the latest labels of these events. The oldest corrections make room."""
        for key, label in zip(sources.event_keys.tolist(), events.labels.tolist(), strict=True):
            self._corrected_labels[key] = label
            self._corrected_labels.move_to_end(key)
        while len(self._corrected_labels) > self._most_corrected:
            self._corrected_labels.popitem(last=False)

    def roll_back(self, undone: int) -> None:
        """Have the events so far saved as undone, so that no quantile is fitted to them. The scores keep them."""
        self._events_since_undoing = 0

    def rescale(self) -> None:
        """Have the events so far saved as undone, since their labels are in another unit."""
        self._events_since_undoing = 0

    def latest(self) -> LoggedPredictions | None:
        """This run's window of events, with their latest labels. Any thread may ask."""
        events = self._events.latest()
        return self._with_latest_labels(events) if events else None

    def _with_latest_labels(self, events: LoggedPredictions) -> LoggedPredictions:
        """`events`, with the corrected label in place of the first for each that has had one."""
        if not self._corrected_labels or events.source_keys is None:
            return events
        labels = map(self._corrected_labels.get, events.source_keys.tolist(), events.labels.tolist())
        return events.replace(labels=np.fromiter(labels, np.float64))

    def state(self) -> State:
        """The latest events, of earlier runs and then of this one, without what only learning needs."""
        pieces = [LoggedPredictions(**self._earlier_runs)] if self._earlier_runs else []
        if latest := self._events.latest(_SAVED_EVENTS):
            uncorrected = None if self._classifies else latest.uncorrected  # only quantiles need it
            pieces.append(latest.replace(derived=None, scores=None, uncorrected=uncorrected))
        if not pieces:
            return {}
        events = self._with_latest_labels(LoggedPredictions.join(pieces)[-_SAVED_EVENTS:])
        if self._events_since_undoing is not None:
            ages = np.arange(len(events))[::-1]
            undone = ages >= self._events_since_undoing
            events = events.replace(undone=undone.astype(np.float32))
        return events.state()

    @classmethod
    def state_with(cls, current: Version, source: Version) -> State:
        """A regression inherits the events of `source`, for its quantiles. A classifier starts anew."""
        arrays = section(source.arrays, cls.name)
        if not arrays or source.header.origin.schema.classes:
            return {}
        return inherited(LoggedPredictions(**arrays))

    @classmethod
    def state_with_columns(cls, state: State, old: Layout, new: Layout) -> State:
        """A regression inherits its valid events in the new columns, for its quantiles. A classifier starts anew."""
        if not state or new.blueprint.task.classifies:
            return {}
        events = still_valid(LoggedPredictions(**state))
        if not len(events):
            return {}
        rows = carried_over(events, old.blueprint.schema, new.blueprint.schema)
        return inherited(LoggedPredictions(**rows.state(), predictions=events.predictions))

    def carry_on_from(self, earlier: "RecentScores") -> None:
        """Take over the window of the stage that this one replaces."""
        self._events = earlier._events
        self._corrected_labels = earlier._corrected_labels
        self._events_since_undoing = earlier._events_since_undoing
        self._earlier_runs = earlier._earlier_runs
