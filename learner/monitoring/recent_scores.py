"""Keeps the latest labelled events with their predictions, for the metrics, `deepgbm status` and the quantiles."""

from collections import OrderedDict

import numpy as np

from ...model.arrays import Array, State, section
from ...model.column_map import ColumnMap
from ...model.logged import LoggedPredictions
from ...store.version import Version
from ..labels.carry_over import carried_over
from ..sources import Sources
from ..stage import Context, Stage
from .window import Recent

_SAVED_EVENTS = 2000
_TABLE_ROWS = 4096
_SPARE_CORRECTIONS = 16_384  # kept beyond the window's size, since many are of events that are not in it


def inherited(events: LoggedPredictions) -> State:
    """The stage's state, for labelled rows that the live model did not predict. Only the quantiles use them."""
    events = events[-_TABLE_ROWS:]
    marks = np.ones(len(events), np.float32)
    return events.replace(derived=None, scores=None, source_keys=None, inherited=marks).state()


def still_valid(events: LoggedPredictions) -> LoggedPredictions:
    """Of saved events, those whose labels the model has not taken back."""
    return events if events.undone is None else events[events.undone != 1]


class RecentScores(Stage):
    name, immutable_state = "recent", True

    def __init__(self, context: Context, state: State) -> None:
        self._events: Recent[LoggedPredictions] = Recent(context.settings.score_window)
        self._corrected = OrderedDict[float, float]()  # the latest label, by the event's key
        self._most_corrected = context.settings.score_window + _SPARE_CORRECTIONS
        self._since_undoing: int | None = None  # events, if this run has had a rollback or a new unit
        self._saved = state
        self._classifies = context.model.task.classifies

    def note_batch(self, batch: LoggedPredictions, sources: Sources) -> None:
        events = batch.as_answered()
        events.source_keys = sources.event_keys
        self._events.add(events)
        if self._since_undoing is not None:
            self._since_undoing += len(events)

    def note_corrections(self, events: LoggedPredictions, earlier: Array, sources: Sources) -> None:
        for key, label in zip(sources.event_keys.tolist(), events.labels.tolist(), strict=True):
            self._corrected[key] = label
            self._corrected.move_to_end(key)
        while len(self._corrected) > self._most_corrected:
            self._corrected.popitem(last=False)

    def roll_back(self, undone: int) -> None:
        """The events were predicted as they were, so the scores keep them. No quantile may be fitted to them."""
        self._since_undoing = 0

    def rescale(self) -> None:
        self._since_undoing = 0

    def latest(self) -> LoggedPredictions | None:
        """This run's window of events. Any thread may ask."""
        events = self._events.latest()
        return self._with_latest_labels(events) if events else None

    def _with_latest_labels(self, events: LoggedPredictions) -> LoggedPredictions:
        if not self._corrected or events.source_keys is None:
            return events
        labels = map(self._corrected.get, events.source_keys.tolist(), events.labels.tolist())
        return events.replace(labels=np.fromiter(labels, np.float64))

    def state(self) -> State:
        latest = self._events.latest(_SAVED_EVENTS)
        known = [LoggedPredictions(**self._saved)] if self._saved else []
        if latest:
            uncorrected = None if self._classifies else latest.uncorrected  # only quantiles need it
            known.append(latest.replace(derived=None, scores=None, uncorrected=uncorrected))
        if not known:
            return {}
        events = self._with_latest_labels(LoggedPredictions.join(known)[-_SAVED_EVENTS:])
        if self._since_undoing is not None:
            ages = np.arange(len(events))[::-1]
            events = events.replace(undone=(ages >= self._since_undoing).astype(np.float32))
        return events.state()

    @classmethod
    def state_with(cls, current: Version, source: Version) -> State:
        arrays = section(source.arrays, cls.name)
        return inherited(LoggedPredictions(**arrays)) if arrays and not source.header.origin.schema.classes else {}

    @classmethod
    def state_with_columns(cls, state: State, columns: ColumnMap) -> State:
        if not state or columns.new.task.classifies:
            return {}
        events = still_valid(LoggedPredictions(**state))
        if not len(events):
            return {}
        rows = carried_over(events, columns.old.schema, columns.new.schema)
        return inherited(LoggedPredictions(**rows.state(), predictions=events.predictions))

    def carry_on_from(self, earlier: "RecentScores") -> None:
        self._events = earlier._events
        self._corrected = earlier._corrected
        self._since_undoing = earlier._since_undoing
        self._saved = earlier._saved
