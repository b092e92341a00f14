"""Refits the teacher on the latest events, so that its trees do not go stale."""

from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...model.arrays import State, section
from ...model.changes import Touched
from ...model.column_map import ADDED, ColumnMap, taken
from ...model.features.decoding import RowDecoder
from ...model.features.layout import Layout
from ...model.logged import LoggedPredictions
from ...model.model import Model
from ...model.parts.forest import Forest
from ...model.parts.plain_trees import PlainTrees
from ...model.parts.trees import ReplayExamples, Teacher
from ...model.settings import ModelSettings, OnlineSettings
from ...model.task import Task
from ...store.version import Version
from ..stage import Context, Stage
from .compute_budget import ComputeBudget, RefitPace
from .rare_replay_buffer import replay_buffer_for
from .replay_buffer import ReplayBuffer
from .teacher import fit_fallback, refit_interval, refit_teacher

_LONGEST_FALLBACK_INTERVAL = 2**19
_FIRST_AFTER_CHANGE = 512  # events from a change of columns to a refit. The later ones follow as those events double


def _fallback_due(model: Model) -> bool:
    """Seldom, since the learner itself gains nothing by it."""
    fitted_at = model.fallback.fitted_at
    age = (
        fitted_at if model.counts.changed_at is None else max(fitted_at - model.counts.changed_at, _FIRST_AFTER_CHANGE)
    )
    return model.counts.learned - fitted_at >= min(age, _LONGEST_FALLBACK_INTERVAL)


def _fit(
    examples: ReplayExamples, layout: Layout, task: Task, settings: ModelSettings, fallback: bool, quick: bool = False
) -> tuple[Forest, PlainTrees | None]:
    forest = refit_teacher(examples, task, settings, quick)
    return forest, fit_fallback(examples, layout, task, settings, quick=True) if fallback else None


@dataclass(frozen=True)
class _Refit:
    trees: Future[tuple[Forest, PlainTrees | None]]  # the teacher's, and the fallback's if they were due too
    learned: int  # the model's count when it began


class ReplayBufferStage(Stage):
    """Keeps the replay buffer."""

    name = "replay_buffer"

    def __init__(self, context: Context, state: State) -> None:
        self.context, self.buffer = context, replay_buffer_for(context.model.task, context.model.settings, state)

    def learn(self, batch: LoggedPredictions, examples: ReplayExamples) -> None:
        self.buffer.add(examples, self.context.model.counts.learned, batch.predictions)

    def roll_back(self, undone: int) -> None:
        self.buffer.forget(undone, self.context.model.counts.learned)

    def state(self) -> State:
        return self.buffer.state()

    def touched(self) -> dict[str, Touched]:
        return self.buffer.touched()

    @classmethod
    def state_with(cls, current: Version, source: Version) -> State:
        return section(source.arrays, cls.name)

    @classmethod
    def state_with_columns(cls, state: State, columns: ColumnMap) -> State:
        state, missing = dict(state), RowDecoder(columns.new.schema).blank(1).categories.astype(np.uint32)
        for half in {name.partition(".")[0] for name in state}:
            dense, categories, targets = (f"{half}.{name}" for name in ("dense", "categories", "targets"))
            state[dense] = taken(state[dense], columns.features, 1, np.nan)
            state[categories] = np.where(
                columns.categories == ADDED, missing, taken(state[categories], columns.categories, 1)
            )
            state[targets] = columns.with_classes(state[targets], columns.outputs)
        return state


def refit_now(model: Model, replay_buffer: State) -> None:
    """For a model that has lost a column."""
    examples = replay_buffer_for(model.task, model.settings, replay_buffer).for_refit()
    if examples and len(examples) >= min(model.counts.learned, model.settings.refit_rows) // 2 and model.has_fallback:
        forest, fallback = _fit(examples, model.layout, model.task, model.settings, True)
        model.install(Teacher(forest, model.task), model.counts.learned)
        model.fallback.trees = fallback


class Refits(Stage):
    """With an executor, a refit runs beside the learner. Until it is installed it changes nothing, so a
    restarted learner simply finds it due again."""

    name = "refits"

    def __init__(self, context: Context, state: State) -> None:
        self.context, self._executor = context, context.executor
        self._running: _Refit | None = None

    @property
    def replay_buffer(self) -> ReplayBuffer:
        return self.context.stages[ReplayBufferStage].buffer

    def tick(self) -> None:
        model, budget = self.context.model, self.context.stage(ComputeBudget)
        old, fitted_at = model.trees.teacher, model.counts.refitted_at
        if self._advance(model, budget.pace if budget else None):
            self.context.progress.refits += 1
            if budget:
                budget.pace.note_refit(model, old, len(self.replay_buffer) / (model.counts.refitted_at - fitted_at))

    def _advance(self, model: Model, pace: RefitPace | None) -> bool:
        """Start a refit that is due, and install one that is done. True if `model` has new trees."""
        stretch = pace.next_stretch(model) if pace else 1.0
        if not self._running and self._due(model, stretch) and (examples := self.replay_buffer.for_refit()):
            quick = bool(pace and not pace.gaining)
            work = partial(_fit, examples, model.layout, model.task, model.settings, _fallback_due(model), quick)
            if self._executor:
                trees = self._executor.submit(work)
            else:
                (trees := Future()).set_result(work())
            self._running = _Refit(trees, model.counts.learned)
        if not (self._running and self._running.trees.done()):
            return False
        refit, self._running = self._running, None
        forest, fallback = refit.trees.result()
        if fallback:
            model.fallback.install(fallback, refit.learned)
        teacher = Teacher(forest, model.task)
        if since := self.replay_buffer.latest.latest(model.counts.learned - refit.learned):
            teacher.learn(teacher.forest.leaves(np.ascontiguousarray(since.dense)), since.targets, since.weights)
        model.install(teacher, refit.learned)
        return True

    def roll_back(self, undone: int) -> None:
        self._running = None  # it has seen those events

    def _due(self, model: Model, stretch: float) -> bool:
        """`stretch` lengthens the interval, but not beyond a --refit-every that the user has chosen."""
        settings = model.settings
        if not settings.refit_every or "teacher" in settings.without:
            return False
        # After a rollback the replay buffer may be nearly empty, and trees fitted on it would know little.
        enough = len(self.replay_buffer) >= min(model.counts.learned, settings.refit_rows) // 2
        interval = stretch * refit_interval(model.counts.refitted_at, settings.refit_every)
        if settings.refit_every != OnlineSettings.model_fields["refit_every"].default:
            interval = min(interval, settings.refit_every)
        if (changed_at := model.counts.changed_at) is not None:
            since = max(model.counts.refitted_at - changed_at, 0)
            interval = min(interval, changed_at + max(2 * since, _FIRST_AFTER_CHANGE) - model.counts.refitted_at)
        return enough and model.counts.learned - model.counts.refitted_at >= interval
