"""Keeps the latest labelled events with their predictions, for the metrics, `deepgbm status` and the quantiles."""

import numpy as np

from ...model.arrays import State, section, without
from ...model.column_map import ColumnMap
from ...model.model import LoggedPredictions
from ...store.version import Version
from ..labels.carry_over import carried_over
from ..sources import Sources
from ..stage import Context, Stage
from .window import Recent

_SAVED_EVENTS = 2000
_TABLE_ROWS = 4096


def inherited(events: LoggedPredictions) -> State:
    """The stage's state, for labelled rows that the live model did not predict. Only the quantiles use them."""
    events = events[-_TABLE_ROWS:]
    return without(events.state(), "derived", "scores") | {"inherited": np.ones(len(events), np.float32)}


class RecentScores(Stage):
    name, immutable_state = "recent", True

    def __init__(self, context: Context, state: State) -> None:
        self.events: Recent[LoggedPredictions] = Recent(context.settings.score_window)
        self._saved, self._unused = state, ("derived", "scores", *["uncorrected"] * context.model.task.classifies)

    def note_batch(self, batch: LoggedPredictions, sources: Sources) -> None:
        self.events.add(batch.as_answered())

    def state(self) -> State:
        latest = self.events.latest(_SAVED_EVENTS)
        pieces = self._saved, without(latest.state(), *self._unused) if latest else {}
        known = [LoggedPredictions(**arrays) for arrays in pieces if arrays]
        return LoggedPredictions.join(known)[-_SAVED_EVENTS:].state() if known else {}

    @classmethod
    def state_with(cls, current: Version, source: Version) -> State:
        arrays = section(source.arrays, cls.name)
        return inherited(LoggedPredictions(**arrays)) if arrays and not source.header.origin.schema.classes else {}

    @classmethod
    def state_with_columns(cls, state: State, columns: ColumnMap) -> State:
        if not state or columns.new.task.classifies:
            return {}
        rows = carried_over(events := LoggedPredictions(**state), columns.old.schema, columns.new.schema)
        return inherited(LoggedPredictions(**rows.state(), predictions=events.predictions))

    def carry_on_from(self, earlier: "RecentScores") -> None:
        self.events, self._saved = earlier.events, earlier._saved
