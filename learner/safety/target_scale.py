"""Notices when a regression's label changes its unit, as from euros to cents, and has the model change with it.

Learning such a change weight by weight would take longer than learning the task did. The sign of it is a run: the
latest events, in which the labels are mostly far from the model's base margins. The model takes a new mean and spread
once a run has lasted, unless the replay buffer shows that the stream has had such a regime before.

Margins and targets are standardised here, by the mean and spread that the model now has for its label.

A base margin is the model's score before any correction, and a target is the label. The replay buffer holds learned
events, for refitting the trees.
"""

import logging
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from ...model.arrays import Array, State
from ...model.logged import LoggedPredictions
from ...model.task import Task
from ..stage import Context, Review, Stage, required
from ..training.replay_buffer_stage import ReplayBufferStage

log = logging.getLogger(__name__)
_FAR_OFF = 3.0  # in usual errors: a label that far from its margin counts towards a run
_LASTING_RUN = 64  # events: a shorter one acts sooner, and measures the new spread less well
_DOUBTFUL_RUN = 8  # events, from which a run's labels are held near their predictions until it ends or lasts
_DOUBTFUL_SHARE = 0.75  # of such a run that must be far off: lower holds back more honest labels
_NEW_UNIT = 3.0  # a factor of the spread, or standard deviations of the mean; lesser changes are learned as drift
_USUAL_EVENTS = 4096  # the span of the usual error: long beside a run, so that a run hardly moves it
_LARGEST_ERROR = 10  # in usual errors, so that one absurd label does not set them


class _UsualError(NamedTuple):
    """A version holds it as an array. It starts as that of a model which knows nothing of a normal label."""

    events: float = 16.0  # that it counts as: few, so that the stream soon overrules the start
    mean_absolute: float = 0.8
    mean_square: float = 1.0

    def after(self, errors: Array) -> "_UsualError":
        """The running means, once they include these further errors."""
        sizes = np.minimum(np.abs(errors), _LARGEST_ERROR * self.mean_absolute + 1e-6)
        step = len(errors) / (self.events + len(errors))
        return _UsualError(
            events=min(self.events + len(errors), _USUAL_EVENTS),
            mean_absolute=self.mean_absolute + step * (float(sizes.mean()) - self.mean_absolute),
            mean_square=self.mean_square + step * (float((sizes**2).mean()) - self.mean_square),
        )


class _Unit(NamedTuple):
    """A label in the new unit is `shift + factor * (that label in the old one)`, both standardised."""

    shift: float
    factor: float


class TargetScale(Stage):
    name = "target_scale"
    immutable_state = True
    _replay = required(ReplayBufferStage)

    def __init__(self, context: Context, state: State) -> None:
        self.context = context
        self._latest = state.get("latest", np.zeros((0, 2)))  # [events, 2]: the base margin and the target
        self._usual = _UsualError(*state["usual"].tolist()) if "usual" in state else _UsualError()

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        """The stage, or None unless the loss is the squared one and the preset is not the paper's.

        Under a log link a unit is just an intercept.
        """
        loss = context.model.task.loss
        if not loss.free_variance or loss.log_link or context.model.settings.preset == "paper":
            return None
        return cls(context, state)

    def state(self) -> State:
        return {"latest": self._latest, "usual": np.array(self._usual)}

    def roll_back(self, undone: int) -> None:
        """Forget the latest events, so that no run rests on labels that were taken back."""
        self._latest = self._latest[:0]

    def review(self, batch: LoggedPredictions) -> Review:
        """Ask for a new unit if a run has lasted. While one is still in doubt, pull its labels to their predictions."""
        task = self.context.model.task
        usual = self._usual
        margins = self.context.model.base_margins(batch)[:, 0]
        targets = ((batch.labels - task.label_mean) / task.label_scale).clip(-1e30, 1e30)
        events = np.vstack([self._latest, np.column_stack([margins, targets])])
        self._latest = events[-_LASTING_RUN:]
        event_margins, event_targets = events.T

        far_off = np.abs(event_targets - event_margins) > _FAR_OFF * usual.mean_absolute
        run_length = _run_length(far_off)
        run = slice(len(events) - run_length, None)
        in_run = np.arange(len(batch)) >= len(batch) - run_length

        if run_length >= _LASTING_RUN and far_off[-_LASTING_RUN // 2 :].mean() > 0.5:
            unit = _new_unit(events[run], usual.mean_square)
            if unit and self._is_unheard_of(event_targets[run]):
                return self._change_unit(unit, batch, margins, targets, in_run)

        self._usual = usual.after(targets - margins)
        doubtful = _DOUBTFUL_RUN <= run_length < _LASTING_RUN and far_off[run].mean() > _DOUBTFUL_SHARE
        if doubtful and self._is_unheard_of(event_targets[run]):
            pulled = targets.clip(margins - usual.mean_absolute, margins + usual.mean_absolute)
            return Review(batch.replace(labels=np.where(in_run, _as_labels(task, pulled), batch.labels)))
        return Review(batch)

    def _change_unit(
        self, unit: _Unit, batch: LoggedPredictions, margins: Array, targets: Array, in_run: Array
    ) -> Review:
        """The review that rescales the task. The batch's predictions, and its labels before the run, are converted."""
        log.warning("the label's spread is now %.3g times what it was, and the model changes its unit too", unit.factor)
        self._latest = self._latest[:0]
        old = self.context.model.task
        new = replace(
            old, label_mean=old.label_mean + unit.shift * old.label_scale, label_scale=unit.factor * old.label_scale
        )
        labels = np.where(in_run, batch.labels, _as_labels(new, targets))
        return Review(batch.replace(labels=labels, predictions=new.predictions(margins[:, None])), rescale_to=new)

    def _is_unheard_of(self, run_targets: Array) -> bool:
        """Whether a run's level or spread is far beyond that of every stretch of its length in the replay buffer."""
        run_targets = _without_start(run_targets)[-_LASTING_RUN:]
        length = len(run_targets)
        kept = self._replay.buffer.latest.latest()
        earlier = kept.targets[:-_LASTING_RUN, 0] if kept else np.zeros(0)
        if len(earlier) < length:
            return True
        earlier_stretches = earlier[len(earlier) % length :].reshape(-1, length)
        lows, medians, highs = np.quantile(np.vstack([earlier_stretches, run_targets]), [0.1, 0.5, 0.9], axis=1)
        *earlier_levels, level = medians.tolist()
        *earlier_spreads, spread = (highs - lows).tolist()
        reach = max(earlier_levels) - min(earlier_levels)
        usual_level = min(earlier_levels) - reach <= level <= max(earlier_levels) + reach
        usual_spread = min(earlier_spreads) / _NEW_UNIT <= spread <= max(earlier_spreads) * _NEW_UNIT
        return not (usual_level and usual_spread)


def _run_length(far_off: Array) -> int:
    """The count of latest events in which those that are `far_off` most outnumber the others. It may be 0."""
    excess_by_length = np.append(0, (far_off[::-1] - 0.5).cumsum())
    return int(excess_by_length.argmax())


def _without_start(run: Array) -> Array:
    """A run less its first quarter, since it may have begun by chance, a little before the change."""
    return run[len(run) // 4 :]


def _as_labels(task: Task, targets: Array) -> Array:
    """Standardised values [n], in the unit that `task` has for its label."""
    return task.predictions(targets[:, None])[:, 0]


def _new_unit(run: Array, noise_variance: float) -> _Unit | None:
    """The unit that gives the margins the mean and spread of a run's targets, or None if it is close to the old one.

    `run` is [events, 2]: the base margin and the target. Its outliers are clipped.
    """
    run = _without_start(run)
    margins, targets = run.clip(*np.quantile(run, [0.05, 0.95], axis=0)).T
    if targets.min() == targets.max():  # a stuck value has no unit
        return None
    factor = float(targets.std() / np.sqrt(margins.var() + noise_variance))
    if 1 / _NEW_UNIT < factor < _NEW_UNIT and abs(targets.mean() - margins.mean()) < _NEW_UNIT:
        return None
    return _Unit(shift=float(targets.mean() - factor * margins.mean()), factor=factor)
