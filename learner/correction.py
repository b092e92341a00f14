"""Lets each label count for the very next event, without waiting for its mini-batch."""

from typing import Self

from ..model.arrays import Array, State
from ..model.column_map import ColumnMap
from ..model.correction.correction import Correction
from ..model.features.decoding import RowDecoder
from ..model.logged import LoggedPredictions
from .safety.weight_bound import WeightBound
from .stage import Answer, Arrival, Context, Stage


class CorrectionStage(Stage):
    name = "correction"

    def __init__(self, context: Context, state: State) -> None:
        self.context, self._correction = context, Correction(context.model, state)

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        return cls(context, state) if context.model.settings.correction else None

    def warm_up(self) -> None:
        model = self.context.model
        Correction(model, {}).correct(model, model.predict(RowDecoder(model.schema).blank(2)))

    def answer(self, answer: Answer) -> None:
        model, logged = self.context.model, answer.logged
        if self.context.progress.paused or model.nowcast is not None:  # that has fresher labels than this gets
            return
        if not answer.arrival.happened:
            answer.predictions = self._correction.preview(model, logged)
        else:
            weights = self._weights(logged) if answer.arrival is Arrival.LABELLED_EVENT else None
            answer.predictions = self._correction.correct(model, logged, weights)

    def note_labels(self, logged: LoggedPredictions, serials: Array | None) -> None:
        if not self.context.progress.paused:
            self._correction.learn(self.context.model, logged, self._weights(logged))

    def _weights(self, logged: LoggedPredictions) -> Array:
        return bound.bounded(logged.weights) if (bound := self.context.stage(WeightBound)) else logged.weights

    def keep(self) -> None:
        self._correction.keep()

    def roll_back(self, undone: int) -> None:
        self._correction.take_back()

    def rescale(self) -> None:
        self._correction.take_back()

    def state(self) -> State:
        return self._correction.state()

    @classmethod
    def state_with_columns(cls, state: State, columns: ColumnMap) -> State:
        alike = bool(columns.old.schema.monotone) == bool(columns.new.schema.monotone)
        return state if alike and not columns.added_classes else {}
