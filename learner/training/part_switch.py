"""Finds the parts of the model that add nothing, and has them disabled for a pause, to save CPU.

After a pause they are enabled and measured again. If they still add nothing, the next pause is twice as long.

A part is one of the model's predictors, such as the network. While it is disabled, its scores are imputed from the
others'. The switch changes nothing itself: it returns advice, on which the learner acts.
"""

import logging
from typing import Any

import numpy as np

from ...model.arrays import State, nest, section
from ...model.correction.signals import READOUT
from ...model.examples import Examples
from ...model.logged import LoggedPredictions
from ...model.model import Model
from ...model.parts.part import Part
from ..advice import DisableParts, ModelChange, WarmUpParts
from .importance import LeaveOneOut
from .measuring import LEAST_GAIN, MEASURED_SIGNALS, is_decisive, published_scores

log = logging.getLogger(__name__)
_WARMING_EVENTS = 1024  # the end of a pause, in which the parts learn again, so that they are not stale when judged
_FIRST_PAUSE_EVENTS = 65_536  # a longer pause saves more CPU, and misses a part's return to use for longer
_LONGEST_PAUSE_EVENTS = 262_144  # likewise


class PartSwitch:
    def __init__(self, state: State) -> None:
        self._statistics = LeaveOneOut.restore(section(state, "evidence"))
        # In events. The length is that of the latest pause, or 0 if the parts have been of use since.
        self._pause_length, self._pause_left = state.get("counts", np.zeros(2, np.int64)).tolist()

    def state(self) -> State:
        """Its statistics and its pause, in arrays that are never changed in place."""
        counts = np.array([self._pause_length, self._pause_left])
        return nest(evidence=self._statistics._asdict()) | {"counts": counts}

    def enable_soon(self) -> None:
        """Cut a pause short, to the events that the parts need to warm up, and forget how long pauses had grown."""
        self._pause_length = 0
        self._pause_left = min(self._pause_left, _WARMING_EVENTS)

    def note(self, model: Model, batch: LoggedPredictions, examples: Examples, cpu_to_spare: bool) -> list[ModelChange]:
        """Count a learned batch towards the end of the pause, or else measure the parts on it. Returns the advice.

        While there is `cpu_to_spare`, a pause is cut short, and no part is judged.
        """
        if cpu_to_spare:
            self.enable_soon()
        if model.disabled:
            return self._count_down(len(batch))
        predates_enabling = np.any(batch.stood_in == 1)  # then it has imputed scores, and not the parts' own
        if cpu_to_spare or predates_enabling or not _optional_parts(model):
            return []
        scores, expected = published_scores(model, batch)
        self._statistics = self._statistics.plus(model.task, scores, expected, examples.targets, examples.weights)
        evaluations = 1 if self._pause_length else 2  # a part that was idle before gets a shorter trial
        if not is_decisive(self._statistics, model, evaluations):
            return []
        return self._judge(model)

    def _count_down(self, events: int) -> list[ModelChange]:
        """Take `events` off the pause. Near its end the disabled parts should warm up, and at its end be enabled."""
        self._pause_left -= events
        if self._pause_left <= 0:
            return [DisableParts(())]
        if self._pause_left <= _WARMING_EVENTS:
            return [WarmUpParts()]
        return []

    def _judge(self, model: Model) -> list[ModelChange]:
        """End an evaluation. If some parts are idle, begin a pause and advise disabling them."""
        idle = self._idle_parts(model)
        if not idle:
            self._pause_length = self._pause_left = 0
            self._statistics = self._statistics.faded(0.5)
            return []
        doubled = max(2 * self._pause_length, _FIRST_PAUSE_EVENTS)
        self._pause_length = self._pause_left = min(doubled, _LONGEST_PAUSE_EVENTS)
        self._statistics = LeaveOneOut.none()
        return [DisableParts(idle)]

    def _idle_parts(self, model: Model) -> list[Part[Any]]:
        """The optional parts that save too little of the loss. Each is judged without those found idle before it."""
        least_gain = 2 * LEAST_GAIN if self._pause_length else LEAST_GAIN  # a short trial must show more
        idle: list[Part[Any]] = []
        absent_scores: list[int] = []
        for part in _optional_parts(model):
            scores = self._scores_of(model, part)
            gain = self._statistics.lost_without(model.task, scores, absent_scores)
            log.debug("at %d events, the %s part saves %.2f%% of the loss", model.counts.learned, part.name, 100 * gain)
            if gain < least_gain:
                idle.append(part)
                absent_scores += scores
        return idle

    def _scores_of(self, model: Model, part: Part[Any]) -> list[int]:
        """Which of the measured scores go if `part` does: its own, and the correction's readout of its embedding."""
        stacked = len(model.stacker_weights())
        scores = list(range(stacked))[model.places[part]]
        has_signals = len(self._statistics.gradient) > stacked
        if part.embedding_size and has_signals:
            scores.append(stacked + MEASURED_SIGNALS.index(READOUT))
        return scores


def _optional_parts(model: Model) -> list[Part[Any]]:
    """The parts that have learned enough to be judged. There are none unless some other part is never disabled."""
    if not any(part.optional_from == np.inf for part in model.places):
        return []
    return [part for part in model.places if model.counts.learned >= part.optional_from]
