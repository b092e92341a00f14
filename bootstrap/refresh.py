"""Refits the teacher on the latest events, so that its trees do not go stale."""

from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..model.features.layout import Layout
from ..model.history import History
from ..model.model import Model
from ..model.parts.forest import Forest
from ..model.parts.plain_trees import PlainTrees
from ..model.parts.trees import KeptExamples, Teacher
from ..model.settings import ModelSettings, OnlineSettings
from ..model.task import Task
from .teacher import fit_fallback, refit_teacher

_SHORTEST_INTERVAL = 256
_LONGEST_FALLBACK_INTERVAL = 2**19
_MATURE = 200_000  # a model that has learned this many events would wait for as many again


def refit_interval(learned: int, longest: int) -> int:
    """Trees fitted on few events go stale sooner, and cost less to refit."""
    return min(max(learned**2 // _MATURE, _SHORTEST_INTERVAL), longest)


def _fallback_due(model: Model) -> bool:
    """Seldom, since the learner itself gains nothing by it."""
    fitted_at = model.fallback.fitted_at
    return model.counts.learned - fitted_at >= min(fitted_at, _LONGEST_FALLBACK_INTERVAL)


def _fit(
    examples: KeptExamples, layout: Layout, task: Task, settings: ModelSettings, fallback: bool
) -> tuple[Forest, PlainTrees | None]:
    forest = refit_teacher(examples, task, settings)
    return forest, fit_fallback(examples, layout, task, settings, quick=True) if fallback else None


@dataclass(frozen=True)
class _Refit:
    trees: Future[tuple[Forest, PlainTrees | None]]  # the teacher's, and the fallback's if they were due too
    learned: int  # the model's count when it began


class Refresher:
    """With an executor, a refit runs beside the learner. Until it is installed it changes nothing, so a
    restarted learner simply finds it due again."""

    def __init__(self, history: History, executor: Executor | None) -> None:
        self.history = history
        self._executor = executor
        self._running: _Refit | None = None

    def advance(self, model: Model, stretch: float = 1.0) -> bool:
        """Start a refit that is due, and install one that is done. True if `model` has new trees.

        `stretch` lengthens the interval, but not beyond a --refit-every that the user has chosen.
        """
        if not self._running and self._due(model, stretch) and (examples := self.history.for_refit()):
            work = partial(_fit, examples, model.layout, model.task, model.settings, _fallback_due(model))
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
        if since := self.history.latest.latest(model.counts.learned - refit.learned):
            teacher.learn(teacher.forest.leaves(np.ascontiguousarray(since.dense)), since.targets, since.weights)
        model.install(teacher, refit.learned)
        return True

    def forget(self, count: int, learned: int) -> None:
        """Take back the latest `count` of `learned` events, and any refit that has seen them."""
        self.history.forget(count, learned)
        self._running = None

    def _due(self, model: Model, stretch: float) -> bool:
        settings = model.settings
        if not settings.refit_every or "teacher" in settings.without:
            return False
        # After a rollback the history may be nearly empty, and trees fitted on it would know little.
        enough = len(self.history) >= min(model.counts.learned, settings.refit_rows) // 2
        interval = stretch * refit_interval(model.counts.refitted_at, settings.refit_every)
        if settings.refit_every != OnlineSettings.model_fields["refit_every"].default:
            interval = min(interval, settings.refit_every)
        return enough and model.counts.learned - model.counts.refitted_at >= interval
