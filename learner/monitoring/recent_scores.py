"""Keeps the latest labelled events with their predictions, for the metrics and for `deepgbm status`."""

from ...model.arrays import State, without
from ...model.model import LoggedPredictions
from ..stage import Context, Stage
from .window import Recent

_SAVED_EVENTS = 2000


class RecentScores(Stage):
    name, immutable_state = "recent", True

    def __init__(self, context: Context, state: State) -> None:
        self.events: Recent[LoggedPredictions] = Recent(context.settings.score_window)
        self._saved = state

    def note_batch(self, batch: LoggedPredictions) -> None:
        self.events.add(batch.as_answered())

    def state(self) -> State:
        latest = self.events.latest(_SAVED_EVENTS)
        pieces = self._saved, without(latest.state(), "derived", "scores") if latest else {}
        known = [LoggedPredictions(**arrays) for arrays in pieces if arrays]
        return LoggedPredictions.join(known)[-_SAVED_EVENTS:].state() if known else {}

    def carry_on_from(self, earlier: "RecentScores") -> None:
        self.events, self._saved = earlier.events, earlier._saved
