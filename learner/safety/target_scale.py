"""Notices when a regression's label changes its unit, as from euros to cents, and has the model change with it.

Learning such a change weight by weight would take longer than learning the task did.
"""

import logging
from dataclasses import replace
from typing import Self

import numpy as np

from ...model.arrays import Array, State
from ...model.logged import LoggedPredictions
from ..stage import Context, Review, Stage
from ..training.refits import ReplayBufferStage
from ..training.replay_buffer import ReplayBuffer

log = logging.getLogger(__name__)
_LASTING, _DOUBTFUL = 64, 8  # events in a run of labels that are mostly far off
_OFF = 3.0  # in usual errors
_FAR = 3.0  # a new unit differs by this factor, or by this many standard deviations; the model learns lesser changes
_USUAL_EVENTS = 4096


class TargetScale(Stage):
    name, immutable_state = "target_scale", True

    def __init__(self, context: Context, state: State) -> None:
        self.context = context
        self._latest = state.get("latest", np.zeros((0, 2)))  # standardised: the base margin and the label
        # The events seen, their mean error and its mean square. They start as those of a model that knows nothing.
        self._usual = state.get("usual", np.array([16, 0.8, 1.0]))

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        """Under a log link, a new unit only adds a constant to the scores."""
        loss, paper = context.model.task.loss, context.model.settings.preset == "paper"
        return cls(context, state) if loss.free_variance and not (loss.log_link or paper) else None

    def state(self) -> State:
        return {"latest": self._latest, "usual": self._usual}

    def roll_back(self, undone: int) -> None:
        self._latest = self._latest[:0]

    def review(self, batch: LoggedPredictions) -> Review:
        model, replay_buffer = self.context.model, self.context.stages[ReplayBufferStage].buffer
        task, base = model.task, model.base_margins(batch)[:, 0]
        targets = ((batch.labels - task.label_mean) / task.label_scale).clip(-1e30, 1e30)
        events = np.vstack([self._latest, np.column_stack([base, targets])])
        self._latest, (seen, error, square) = events[-_LASTING:], self._usual.tolist()
        off = np.abs(events[:, 1] - events[:, 0]) > _OFF * error
        length = int(np.append(0, (off[::-1] - 0.5).cumsum()).argmax())  # of the run that reaches the latest event
        in_run = np.arange(len(batch)) >= len(batch) - length
        lasts = length >= _LASTING and off[-_LASTING // 2 :].mean() > 0.5
        if (
            lasts
            and (unit := _new_unit(events[-length:], square))
            and _is_unheard_of(events[-length:, 1], replay_buffer)
        ):
            shift, factor = unit
            log.warning("the label's spread is now %.3g times what it was, and the model changes its unit too", factor)
            mean, self._latest = task.label_mean + shift * task.label_scale, self._latest[:0]
            task = replace(task, label_mean=mean, label_scale=factor * task.label_scale)
            labels = np.where(in_run, batch.labels, task.predictions(targets[:, None])[:, 0])
            return Review(batch.replace(labels=labels, predictions=task.predictions(base[:, None])), rescale_to=task)
        errors, share = np.minimum(np.abs(targets - base), 10 * error + 1e-6), len(batch) / (seen + len(batch))
        means = np.array([error, square]) + share * (np.array([errors.mean(), (errors**2).mean()]) - [error, square])
        self._usual = np.append(min(seen + len(batch), _USUAL_EVENTS), means)
        doubtful = _DOUBTFUL <= length < _LASTING and off[-length:].mean() > 0.75
        if doubtful and _is_unheard_of(events[-length:, 1], replay_buffer):  # a new unit may be about to show
            near = task.predictions(targets.clip(base - error, base + error)[:, None])[:, 0]
            return Review(batch.replace(labels=np.where(in_run, near, batch.labels)))
        return Review(batch)


def _is_unheard_of(run: Array, replay_buffer: ReplayBuffer) -> bool:
    """Whether the run's level or spread is far beyond that of every earlier stretch. If not, it is a spell."""
    run = run[len(run) // 4 :][-_LASTING:]
    earlier = kept.targets[:-_LASTING, 0] if (kept := replay_buffer.latest.latest()) else run[:0]
    if len(earlier) < len(run):
        return True
    stretches = np.vstack([earlier[len(earlier) % len(run) :].reshape(-1, len(run)), run])
    low, levels, high = np.quantile(stretches, [0.1, 0.5, 0.9], axis=1)
    (*levels, level), (*spreads, spread) = levels.tolist(), (high - low).tolist()
    reach = max(levels) - min(levels)
    usual_level = min(levels) - reach <= level <= max(levels) + reach
    return not (usual_level and min(spreads) / _FAR <= spread <= max(spreads) * _FAR)


def _new_unit(events: Array, noise: float) -> tuple[float, float] | None:
    """The shift and the factor that take the base margins to the labels' mean and spread, if they are far off."""
    events = events[len(events) // 4 :]  # the run may have begun by chance, a little before the change
    base, targets = events.clip(*np.quantile(events, [0.05, 0.95], axis=0)).T
    if targets.min() == targets.max():  # a stuck value has no unit
        return None
    factor = float(targets.std() / np.sqrt(base.var() + noise))
    if 1 / _FAR < factor < _FAR and abs(targets.mean() - base.mean()) < _FAR:
        return None
    return float(targets.mean() - factor * base.mean()), factor
