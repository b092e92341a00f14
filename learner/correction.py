"""The stage that lets each label count for the very next event, without waiting for its mini-batch.

`Correction` does the mathematics: it adjusts the model's predictions by the errors on the latest labelled events.
"""

import sys
from typing import Self

from ..model.arrays import Array, State
from ..model.correction.correction import Correction, ForeseenLabels
from ..model.features.decoding import RowDecoder
from ..model.features.layout import Layout
from ..model.logged import LoggedPredictions
from .answer import Answer, Arrival
from .safety.weight_bound import WeightBound
from .stage import Context, Stage, optional


class CorrectionStage(Stage):
    name = "correction"
    _weight_bound = optional(WeightBound)

    def __init__(self, context: Context, state: State) -> None:
        self.context = context
        self._correction = Correction(context.model, state)
        # While a replay sets this, `answer` learns these labels between its rows, and `note_labels` skips them.
        self.foreseen: ForeseenLabels | None = None

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        """The stage, unless the model's settings turn the correction off."""
        return cls(context, state) if context.model.settings.correction else None

    def warm_up(self) -> None:
        """Compile the loops by correcting two blank rows, with a correction that is then thrown away."""
        model = self.context.model
        blank_rows = RowDecoder(model.schema).blank(2)
        Correction(model, {}).correct(model, model.predict(blank_rows))

    def answer(self, answer: Answer) -> None:
        """Replace the predictions with corrected ones. A row that brings its label counts for the rows after it."""
        model = self.context.model
        if not self._corrects:
            return
        if self.foreseen is not None:
            answer.predictions = self._correction.correct_among(model, answer.logged, self.foreseen, self._weights)
        elif not answer.arrival.happened:
            answer.predictions = self._correction.preview(model, answer.logged)
        elif answer.arrival is Arrival.LABELLED_EVENT:
            answer.predictions = self._correction.correct(model, answer.logged, self._weights(answer.logged))
        else:
            answer.predictions = self._correction.correct(model, answer.logged, None)

    @property
    def _corrects(self) -> bool:
        """Whether answers are corrected: not in a pause, nor beside a nowcast, which has fresher labels."""
        return not self.context.progress.paused and self.context.model.nowcast is None

    def note_labels(self, logged: LoggedPredictions, serials: Array | None) -> None:
        """Learn late labels as soon as they come, unless learning is paused."""
        if self.foreseen is not None and self._corrects:  # `answer` has learned them
            return
        if not self.context.progress.paused:
            self._correction.learn(self.context.model, logged, self._weights(logged))

    def labels_to_spare(self) -> int:
        """Any number, since a replay gives them as `foreseen`, and each is then learned at its time."""
        return sys.maxsize

    def _weights(self, logged: LoggedPredictions) -> Array:
        """[n]: the events' weights, with the heaviest bounded if the pipeline has such a bound."""
        if self._weight_bound is None:
            return logged.weights
        return self._weight_bound.bounded(logged.weights)

    def keep(self) -> None:
        self._correction.keep()

    def roll_back(self, undone: int) -> None:
        self._correction.take_back()

    def rescale(self) -> None:
        """Forget the latest labels, which were read in the wrong unit."""
        self._correction.take_back()

    def state(self) -> State:
        return self._correction.state()

    @classmethod
    def state_with_columns(cls, state: State, old: Layout, new: Layout) -> State:
        """Keep the state, unless classes were added, or the model got its first monotone column or lost its last."""
        was_monotone = bool(old.blueprint.schema.monotone)
        is_monotone = bool(new.blueprint.schema.monotone)
        has_added_classes = new.blueprint.task.outputs > old.blueprint.task.outputs
        if has_added_classes or was_monotone != is_monotone:
            return {}
        return state
