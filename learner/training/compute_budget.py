"""Saves CPU: a part that adds nothing is disabled, and refits that gain nothing come more seldom.

It goes by counts of events and by losses, and keeps all of that in the versions, so that a replay decides the same.
"""

import logging
import math
from typing import Any, Self

import numpy as np

from ...model.arrays import Array, State, nest, section
from ...model.correction.signals import OF_THE_BASE, READOUT, SIGNALS
from ...model.data.schema import Rows
from ...model.logged import LoggedPredictions
from ...model.model import Model
from ...model.parts.part import Part
from ...model.parts.trees import Examples, ReplayExamples, Teacher
from ..monitoring.drift_monitor import DriftMonitor
from ..safety.guard import Guard
from ..stage import Arrival, Context, Review, Stage
from .importance import LeaveOneOut
from .teacher import refit_interval

log = logging.getLogger(__name__)
_LEAST_GAIN = 0.004  # a share of the loss
_EVALUATION_EVENTS = 4096
_EVALUATION_LOSS, _LONGEST_EVALUATION = 1000.0, 131_072  # a rare class has little loss to judge by
_WARMING_EVENTS = 1024
_FIRST_PAUSE, _LONGEST_PAUSE = 65_536, 262_144
_LONGEST_STRETCH = 16.0
# Through one that holds the base margin, a part that is left out would come back in, and seem to add nothing.
_SIGNALS = [signal for signal in range(SIGNALS) if signal not in OF_THE_BASE]
_JUMP, _USUAL_EVENTS = 1.5, 65_536


def _decisive(evidence: LeaveOneOut, model: Model, evaluations: int = 1) -> bool:
    telling = (
        model.task.loss.free_variance
        or evidence.loss >= _EVALUATION_LOSS * evaluations
        or evidence.events >= _LONGEST_EVALUATION
    )
    return telling and evidence.events >= _EVALUATION_EVENTS * evaluations


def _as_published(model: Model, batch: LoggedPredictions) -> tuple[Array, Array]:
    """The scores that made the predictions, the correction's signals last, and those predictions as targets."""
    if batch.signals is None or batch.corrected is None or np.isnan(batch.corrected).any():
        return batch.scores, model.task.scaled(batch.predictions, batch)
    scores = np.concatenate([batch.scores, batch.signals[:, _SIGNALS]], axis=1)
    return scores, model.task.scaled(batch.corrected, batch)


class PartSwitch:
    def __init__(self, state: State) -> None:
        self._evidence = LeaveOneOut.restore(section(state, "evidence"))
        # The length of the latest pause, or 0 if the parts have been of use since; and what is left of it.
        self._length, self._left = state.get("counts", np.zeros(2, np.int64)).tolist()

    def state(self) -> State:
        """Arrays that are never changed in place."""
        return nest(evidence=self._evidence._asdict()) | {"counts": np.array([self._length, self._left])}

    def enable_soon(self) -> None:
        self._length, self._left = 0, min(self._left, _WARMING_EVENTS)

    def note(self, model: Model, batch: LoggedPredictions, examples: Examples) -> None:
        """After `model` has learned `batch`."""
        if model.disabled:
            self._left -= len(batch)
            if self._left <= 0:
                model.disable(())
            elif self._left <= _WARMING_EVENTS:
                model.warm_up_disabled()
        elif self._candidates(model) and not np.any(batch.stood_in == 1):
            self._evidence = self._evidence.plus(
                model.task, *_as_published(model, batch), examples.targets, examples.weights
            )
            if _decisive(self._evidence, model, evaluations=1 if self._length else 2):
                self._judge(model)

    @staticmethod
    def _candidates(model: Model) -> list[Part[Any]]:
        """Some part must be left that is never disabled."""
        found = [part for part in model.places if model.counts.learned >= part.optional_from]
        return found if any(part.optional_from == np.inf for part in model.places) else []

    def _judge(self, model: Model) -> None:
        evidence, idle, absent = self._evidence, [], []
        mixed = len(model.stacker_weights())
        for part in self._candidates(model):
            own = list(range(mixed))[model.places[part]]
            own += [mixed + _SIGNALS.index(READOUT)] * (bool(part.embedding_size) and len(evidence.gradient) > mixed)
            gain = evidence.lost_without(model.task, own, absent)
            log.debug("at %d events, the %s part saves %.2f%% of the loss", model.counts.learned, part.name, 100 * gain)
            if gain < _LEAST_GAIN * (2 if self._length else 1):  # one short evaluation must show more
                idle, absent = [*idle, part], absent + own
        self._length = self._left = min(max(2 * self._length, _FIRST_PAUSE), _LONGEST_PAUSE) if idle else 0
        self._evidence = LeaveOneOut.none() if idle else evidence.faded(0.5)
        if idle:
            model.disable(idle)


class RefitPace:
    """After a refit the old trees run beside the new for a while, which shows what the refit has gained."""

    def __init__(self, model: Model, state: State) -> None:
        self._evidence = LeaveOneOut.restore(section(state, "evidence"))
        self._old = Teacher.restore(old, model.task) if (old := section(state, "old")) else None
        # The stretch multiplies the interval between refits. The cost is the rows refitted for each event.
        self._stretch, self._cost, self._gain, self._loss = state.get("counts", np.array([1.0, 0, 0, 0])).tolist()

    def state(self) -> State:
        """Views, valid until the next update."""
        counts = np.array([self._stretch, self._cost, self._gain, self._loss])
        return nest(evidence=self._evidence._asdict(), old=self._old.state() if self._old else {}) | {"counts": counts}

    def start_over(self) -> None:
        self._old, self._evidence, self._stretch, self._gain, self._loss = None, LeaveOneOut.none(), 1.0, 0.0, 0.0

    def next_stretch(self, model: Model) -> float:
        """Trees that were fitted beside a fast stream come late, and the next refit waits for their evaluation."""
        usual = refit_interval(model.counts.refitted_at, model.settings.refit_every)
        return math.inf if self._old and self._evidence.events < usual else self._stretch

    def note_refit(self, model: Model, old: Teacher, cost: float) -> None:
        if self._old and self._evidence.events:
            self._judge(model)
        self._old, self._cost = old, cost

    def note(self, model: Model, batch: LoggedPredictions, examples: Examples, new_scores: Array | None) -> None:
        """`new_scores` are the present trees' for `batch`, from before they learned it."""
        if self._old and new_scores is not None:
            scores, expected = _as_published(model, batch)
            leaves = self._old.forest.leaves(examples.dense)
            others = np.delete(scores, model.places[model.trees], axis=1)
            both = np.concatenate([new_scores, self._old.scores(leaves), others], axis=1)
            self._evidence = self._evidence.plus(model.task, both, expected, examples.targets, examples.weights)
            self._old.learn(leaves, examples.targets, examples.weights)
            evaluations = refit_interval(model.counts.refitted_at, model.settings.refit_every) // (
                2 * _EVALUATION_EVENTS
            )
            if _decisive(self._evidence, model, min(max(evaluations, 1), 4)):  # a long interval deserves a long look
                old = self._old
                if self._judge(model) < -_LEAST_GAIN / 2:  # a bootstrap's trees have seen more rows than a refit does
                    model.install(old, model.counts.refitted_at)

    @property
    def gaining(self) -> bool:
        """Whether the latest refits have lowered the loss."""
        return self._gain > 0

    @property
    def measuring(self) -> bool:
        return self._old is not None

    def _judge(self, model: Model) -> float:
        """Returns the share of the loss that the new trees have saved."""
        evidence, count = self._evidence, len(model.trees.score_names)
        new, old = range(count), range(count, 2 * count)
        gain = evidence.lost_without(model.task, new) - evidence.lost_without(model.task, old)
        self._gain, self._loss = self._gain / 2 + gain * evidence.loss, self._loss / 2 + evidence.loss
        # A refit should gain in proportion to its cost. Twice the interval halves that, and about doubles the gain.
        worth = max(self._gain / max(self._loss, 1e-12) / (_LEAST_GAIN * self._cost), 1e-6)
        step = np.clip(worth**-0.5, 0.5, np.inf if _decisive(evidence, model) else 2)
        log.debug(
            "at %d events, a refit of cost %.1f saved %.2f%% of the loss", model.counts.learned, self._cost, 100 * gain
        )
        self._stretch = float(np.clip(self._stretch * step, 1, _LONGEST_STRETCH))
        self._old, self._evidence = None, LeaveOneOut.none()
        return gain


class ComputeBudget(Stage):
    """When the loss jumps, what was measured no longer holds, and everything works again."""

    name = "compute_budget"

    def __init__(self, context: Context, state: State) -> None:
        self.context, self._tree_scores = context, None
        self.parts, self.pace = PartSwitch(section(state, "parts")), RefitPace(context.model, section(state, "pace"))
        # The usual mean loss; and the loss and the events of the present period.
        self._usual, self._loss, self._events = state.get("losses", np.zeros(3)).tolist()

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        return cls(context, state) if context.model.settings.thrift else None

    def state(self) -> State:
        losses = np.array([self._usual, self._loss, self._events])
        return nest(parts=self.parts.state(), pace=self.pace.state()) | {"losses": losses}

    def start_over(self) -> None:
        self.parts.enable_soon()
        self.pace.start_over()

    def observe(self, rows: Rows, arrival: Arrival) -> Rows:
        if (monitor := self.context.stage(DriftMonitor)) and monitor.has_just_drifted:
            self.pace.start_over()  # the trees may know nothing of such values
        return rows

    def review(self, batch: LoggedPredictions) -> Review:
        if (guard := self.context.stage(Guard)) and guard.doubts_labels:
            self.start_over()  # if the change is real, all that was measured is void
        self._tree_scores = self.context.model.tree_scores(batch) if self.pace.measuring else None
        return Review(batch)

    def roll_back(self, undone: int) -> None:
        self.start_over()

    def learn(self, batch: LoggedPredictions, examples: ReplayExamples) -> None:
        model = self.context.model
        self.pace.note(model, batch, examples, self._tree_scores)
        self.parts.note(model, batch, examples)
        self._loss += float(model.task.loss.event_losses(batch.predictions, batch.labels).sum())
        self._events += len(batch)
        if self._events >= _EVALUATION_EVENTS / (min(1, 50 * model.task.rare_share) or 1):
            mean, usual = self._loss / self._events, self._usual or self._loss / self._events
            if jumped := mean > _JUMP * usual:
                self.start_over()
            share = 1 if jumped else min(1, self._events / _USUAL_EVENTS)
            self._usual, self._loss, self._events = usual + share * (mean - usual), 0.0, 0
