"""Refits the teacher on the latest events, so that its trees do not go stale."""

from concurrent.futures import Executor, Future
from dataclasses import dataclass

import numpy as np

from ..model.history import History
from ..model.model import Model
from ..model.parts.forest import Forest
from ..model.parts.trees import Teacher
from ..model.settings import OnlineSettings
from .teacher import refit_teacher

_SHORTEST_INTERVAL = 256
_MATURE = 200_000  # a model that has learned this many events would wait for as many again


def refit_interval(learned: int, longest: int) -> int:
    """Trees fitted on few events go stale sooner, and cost less to refit."""
    return min(max(learned**2 // _MATURE, _SHORTEST_INTERVAL), longest)


@dataclass(frozen=True)
class _Refit:
    forest: Future[Forest]
    knows_long_run: bool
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
        if not self._running and self._due(model, stretch) and (kept := self.history.for_refit(model.layout.recent)):
            examples, knows_long_run = kept
            if self._executor:
                forest = self._executor.submit(refit_teacher, examples, model.task, model.settings)
            else:
                (forest := Future()).set_result(refit_teacher(examples, model.task, model.settings))
            self._running = _Refit(forest, knows_long_run, model.counts.learned)
        if not (self._running and self._running.forest.done()):
            return False
        refit, self._running = self._running, None
        teacher = Teacher(refit.forest.result(), model.task, refit.knows_long_run)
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
        if not model.trees.knows_long_run and self.history.teaches_long_run(model.layout.recent):
            stretch = 1.0  # a model that is served without learning gains by this refit, even if the live one does not
        interval = stretch * refit_interval(model.counts.refitted_at, settings.refit_every)
        if settings.refit_every != OnlineSettings.model_fields["refit_every"].default:
            interval = min(interval, settings.refit_every)
        return enough and model.counts.learned - model.counts.refitted_at >= interval
