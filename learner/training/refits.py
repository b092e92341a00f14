"""Fits the trees anew as the stream goes on, so that their splits do not go stale.

It fits LightGBM on the replay buffer whenever that is due. A refit gives the teacher's trees, and the fallback's: the
floor's plain trees. Those are left out of most refits while they have no weight.

The teacher is the model's own LightGBM trees. The stretch is the factor by which refits are spaced out while they gain
little. A rollback undoes the latest `undone` learned events.
"""

import importlib
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np

from ...model.arrays import State
from ...model.examples import ReplayExamples
from ...model.features.layout import Layout
from ...model.model import Model
from ...model.parts.forest import Forest
from ...model.parts.plain_trees import PlainTrees
from ...model.parts.trees import Teacher
from ...model.settings import ModelSettings, OnlineSettings
from ...model.task import Task
from ..advice import InstallRefit, ModelChange
from ..labels.open_events import open_examples, spread_among
from ..labels.slow_outcomes import SlowOutcomes
from ..stage import Context, Stage, optional, required
from .compute_budget import ComputeBudget
from .rare_replay_buffer import replay_buffer_for
from .refit_pace import usual_interval
from .replay_buffer_stage import ReplayBufferStage

# For a fallback without weight, which only a model that has stopped learning leans on. A longer one leaves it staler.
_LONGEST_FALLBACK_INTERVAL_EVENTS = 2**19
_FALLBACK_GROWTH = 0.125  # of the events, after which trees with weight are refitted: less is fresher, for more CPU
# From a change of columns to the first refit. Fewer let the trees use a new column sooner, and on less data.
_FIRST_AFTER_CHANGE_EVENTS = 512


class _FittedTrees(NamedTuple):
    forest: Forest  # the teacher's
    fallback: PlainTrees | None


class _RunningRefit(NamedTuple):
    trees: Future[_FittedTrees]
    began_at: int  # how many events the model had learned


class _FallbackJob(NamedTuple):
    """What a refit of the fallback needs beside the replay buffer."""

    open_examples: ReplayExamples | None  # a regression's open events, with their expected labels
    rival: PlainTrees | None  # the present trees, if they may know more than the buffer
    unseen: int  # how many of the buffer's latest events those have not seen


def _fit(
    examples: ReplayExamples, layout: Layout, task: Task, settings: ModelSettings, job: _FallbackJob | None, quick: bool
) -> _FittedTrees:
    """Fit the teacher's trees on `examples`, and with a `job` the fallback's. A `quick` fit takes fewer steps."""
    from .teacher import refit_fallback, refit_teacher  # here, so that a scorer does not load LightGBM

    forest = refit_teacher(examples, task, settings, quick)
    if job is None:
        return _FittedTrees(forest, None)
    if job.open_examples:
        examples = spread_among(examples, job.open_examples)
    return _FittedTrees(forest, refit_fallback(examples, layout, task, settings, job.rival, job.unseen))


def _are_enough_to_refit(rows: int, model: Model) -> bool:
    """Whether that many rows are half of what a refit should have. After a rollback, few may be left."""
    return rows >= min(model.counts.learned, model.settings.refit_rows) // 2


def _fallback_is_due(model: Model) -> bool:
    """Whether it is in use, or else the events since the bootstrap or a change of columns have doubled since."""
    if model.uses_fallback:
        return True
    fitted_at = model.fallback.fitted_at
    interval = fitted_at
    if model.counts.changed_at is not None:
        interval = max(fitted_at - model.counts.changed_at, _FIRST_AFTER_CHANGE_EVENTS)
    return model.counts.learned - fitted_at >= min(interval, _LONGEST_FALLBACK_INTERVAL_EVENTS)


def _interval(model: Model, stretch: float) -> float:
    """Events from the latest refit to the next: the usual interval times `stretch`, within limits.

    It is never beyond a --refit-every that the user has chosen. After a change of columns, a refit comes each time
    that the events since the change double.
    """
    interval = stretch * usual_interval(model)
    if model.uses_fallback:  # the stretch was measured on the teacher, and says nothing of the fallback
        interval = min(interval, max(usual_interval(model), _FALLBACK_GROWTH * model.counts.refitted_at))
    refit_every = model.settings.refit_every
    if refit_every != OnlineSettings.model_fields["refit_every"].default:
        interval = min(interval, refit_every)
    counts = model.counts
    if counts.changed_at is not None:
        change_to_latest_refit = max(counts.refitted_at - counts.changed_at, 0)
        next_refit_at = counts.changed_at + max(2 * change_to_latest_refit, _FIRST_AFTER_CHANGE_EVENTS)
        interval = min(interval, next_refit_at - counts.refitted_at)
    return interval


def refit_now(model: Model, replay_buffer: State) -> None:
    """Give a model that has lost a column new trees and a new fallback, if the saved buffer has enough events."""
    examples = replay_buffer_for(model.task, model.settings, replay_buffer).for_refit()
    if examples and _are_enough_to_refit(len(examples), model) and model.has_fallback:
        fitted = _fit(examples, model.layout, model.task, model.settings, _FallbackJob(None, None, 0), quick=False)
        model.install(Teacher(fitted.forest, model.task), model.counts.learned)
        model.fallback.trees = fitted.fallback


class Refits(Stage):
    """Runs the refits, beside the learner if it has an executor.

    A refit changes nothing until it is installed, so a restarted learner simply finds it due again.
    """

    name = "refits"
    _replay = required(ReplayBufferStage)
    _budget = optional(ComputeBudget)
    _slow_outcomes = optional(SlowOutcomes)

    def __init__(self, context: Context, state: State) -> None:
        self.context = context
        self._running: _RunningRefit | None = None
        importlib.import_module(".teacher", __package__)  # load LightGBM now, and not while an event waits

    def tick(self) -> Sequence[ModelChange]:
        """Start a refit that is due, and advise installing one that is done."""
        if self._running is None and self._is_due():
            self._running = self._start_refit()
        refit = self._running
        if refit is None or not refit.trees.done():
            return []
        self._running = None
        return [self._finish(refit)]

    def roll_back(self, undone: int) -> None:
        """Abandon a running refit, since it has seen the events that are undone."""
        self._running = None

    def _is_due(self) -> bool:
        """Whether refits are on, their interval has passed, and the replay buffer has enough events for one."""
        model = self.context.model
        if not model.settings.refit_every or "teacher" in model.settings.without:
            return False
        stretch = self._budget.pace.next_stretch(model) if self._budget else 1.0
        if model.counts.learned - model.counts.refitted_at < _interval(model, stretch):
            return False
        return _are_enough_to_refit(len(self._replay.buffer), model)

    def _start_refit(self) -> _RunningRefit | None:
        """Fit trees on the replay buffer: on the executor, or else at once. None if the buffer is empty."""
        examples = self._replay.buffer.for_refit()
        if not examples:
            return None
        model = self.context.model
        quick = self._budget is not None and not self._budget.pace.gaining
        job = self._fallback_job(len(examples)) if _fallback_is_due(model) else None
        fit = partial(_fit, examples, model.layout, model.task, model.settings, job, quick)
        if self.context.executor:
            trees = self.context.executor.submit(fit)
        else:
            trees = Future[_FittedTrees]()
            trees.set_result(fit())
        return _RunningRefit(trees, model.counts.learned)

    def _fallback_job(self, rows: int) -> _FallbackJob:
        """What the fallback needs to be refitted on a replay buffer of that many `rows`."""
        model = self.context.model
        learned = model.counts.learned
        open_events = self._slow_outcomes.imputed_events() if self._slow_outcomes else None
        examples = open_examples(model, open_events, share=rows / learned) if open_events else None
        rival = model.fallback.trees if learned > rows else None
        return _FallbackJob(examples, rival, unseen=min(learned - model.fallback.fitted_at, rows // 2))

    def _finish(self, refit: _RunningRefit) -> InstallRefit:
        """Teach a finished refit's trees the events that were learned while it ran, and advise installing them."""
        model = self.context.model
        buffer = self._replay.buffer
        fitted = refit.trees.result()
        teacher = Teacher(fitted.forest, model.task)
        if missed := buffer.latest.latest(model.counts.learned - refit.began_at):
            leaves = teacher.forest.leaves(np.ascontiguousarray(missed.dense))
            teacher.learn(leaves, missed.targets, missed.weights)
        rows_per_event = len(buffer) / (refit.began_at - model.counts.refitted_at)
        return InstallRefit(teacher, fitted.fallback, refit.began_at, rows_per_event)
