"""Spaces the refits of the trees by what they gain, to save CPU.

After a refit the old trees run beside the new for a while, which shows how much of the loss it has saved. The less that
is, the greater the stretch: the factor on the usual interval between refits. Where a class is rare, so few of its
events come between two refits that chance would decide. Refits then keep their usual interval, and are not evaluated.
"""

import logging
import math

import numpy as np

from ...model.arrays import Array, State, nest, section
from ...model.examples import Examples
from ...model.logged import LoggedPredictions
from ...model.model import Model
from ...model.parts.trees import Teacher
from ..advice import ModelChange, RestoreTrees
from .importance import LeaveOneOut
from .measuring import EVALUATION_EVENTS, LEAST_GAIN, is_decisive, published_scores

log = logging.getLogger(__name__)
_SHORTEST_INTERVAL_EVENTS = 256  # a shorter one keeps a young model's trees fresher, for more CPU
_MATURE_EVENTS = 200_000  # a model that has learned this many would wait for as many again
_LONGEST_STRETCH = 16.0  # a greater factor saves more CPU, and notices later that refits gain again
_MOST_EVALUATIONS = 4  # of one refit. More give a surer verdict, and run two sets of trees for longer


def usual_interval(model: Model) -> int:
    """Events from the latest refit to the next. Trees fitted on few events go stale sooner, and cost less to refit."""
    by_age = model.counts.refitted_at**2 // _MATURE_EVENTS
    return min(max(by_age, _SHORTEST_INTERVAL_EVENTS), model.settings.refit_every)


class RefitPace:
    def __init__(self, model: Model, state: State) -> None:
        self._statistics = LeaveOneOut.restore(section(state, "evidence"))
        saved_trees = section(state, "old")
        self._old_trees = Teacher.restore(saved_trees, model.task) if saved_trees else None
        stretch, cost, saved_loss, total_loss = state.get("counts", np.array([1.0, 0, 0, 0])).tolist()
        self._stretch = stretch
        self._cost = cost  # of the latest refit: its rows, for each event since the one before
        # Over the evaluations so far, each counting half as much as the next.
        self._saved_loss = saved_loss
        self._total_loss = total_loss

    def state(self) -> State:
        """Its statistics, the old trees and its counts, as views that are valid until the next update."""
        counts = np.array([self._stretch, self._cost, self._saved_loss, self._total_loss])
        old_trees = self._old_trees.state() if self._old_trees else {}
        return nest(evidence=self._statistics._asdict(), old=old_trees) | {"counts": counts}

    @property
    def gaining(self) -> bool:
        """Whether the latest refits have lowered the loss."""
        return self._saved_loss > 0

    @property
    def measuring(self) -> bool:
        """Whether old trees are running beside the new."""
        return self._old_trees is not None

    def start_over(self) -> None:
        """Forget what was measured, so that refits come at their usual interval again."""
        self._end_evaluation()
        self._stretch = 1.0
        self._saved_loss = 0.0
        self._total_loss = 0.0

    def _end_evaluation(self) -> None:
        self._old_trees = None
        self._statistics = LeaveOneOut.none()

    def next_stretch(self, model: Model) -> float:
        """The factor on the interval to the next refit. It is infinite while the latest has hardly been evaluated."""
        if model.task.rare_share:
            return 1.0
        # Trees that were fitted beside a fast stream come late, when the next refit may already be due.
        if self._old_trees and self._statistics.events < usual_interval(model):
            return math.inf
        return self._stretch

    def note_refit(self, model: Model, replaced: Teacher, cost: float) -> None:
        """Begin to evaluate a refit against the trees that it `replaced`. An unfinished evaluation is judged first."""
        if self._old_trees and self._statistics.events:
            self._judge(model)
        self._old_trees = None if model.task.rare_share else replaced
        self._cost = cost

    def note(
        self, model: Model, batch: LoggedPredictions, examples: Examples, new_scores: Array | None
    ) -> list[ModelChange]:
        """Compare the old trees with the new on a learned batch, and advise going back if the old prove better.

        `new_scores` [n, scores, outputs] are the new trees' for `batch`, from before they learned it.
        """
        old_trees = self._old_trees
        if old_trees is None or new_scores is None:
            return []
        scores, expected = published_scores(model, batch)
        leaves = old_trees.forest.leaves(examples.dense)
        other_scores = np.delete(scores, model.places[model.trees], axis=1)
        compared = np.concatenate([new_scores, old_trees.scores(leaves), other_scores], axis=1)
        self._statistics = self._statistics.plus(model.task, compared, expected, examples.targets, examples.weights)
        old_trees.learn(leaves, examples.targets, examples.weights)

        evaluations_in_half_interval = usual_interval(model) // (2 * EVALUATION_EVENTS)
        evaluations = min(max(evaluations_in_half_interval, 1), _MOST_EVALUATIONS)
        if not is_decisive(self._statistics, model, evaluations):
            return []
        gain = self._judge(model)
        if gain < -LEAST_GAIN / 2:  # as when the old trees are a bootstrap's, which has seen more rows than a refit
            return [RestoreTrees(old_trees)]
        return []

    def _judge(self, model: Model) -> float:
        """End the evaluation of a refit, and adjust the stretch. Returns the share of the loss that the refit saved."""
        statistics = self._statistics
        count = len(model.trees.score_names)
        lost_without_new = statistics.lost_without(model.task, range(count))
        lost_without_old = statistics.lost_without(model.task, range(count, 2 * count))
        gain = lost_without_new - lost_without_old
        log.debug(
            "at %d events, a refit of cost %.1f saved %.2f%% of the loss", model.counts.learned, self._cost, 100 * gain
        )
        self._saved_loss = self._saved_loss / 2 + gain * statistics.loss
        self._total_loss = self._total_loss / 2 + statistics.loss
        self._adjust_stretch(decisive=is_decisive(statistics, model))
        self._end_evaluation()
        return gain

    def _adjust_stretch(self, *, decisive: bool) -> None:
        """Move the stretch towards the one at which a refit gains just what its cost asks for.

        It at most halves, and unless the evaluation was `decisive` it at most doubles.
        """
        recent_gain = self._saved_loss / max(self._total_loss, 1e-12)
        gain_over_cost = max(recent_gain / (LEAST_GAIN * self._cost), 1e-6)
        # Twice the interval halves the cost and about doubles the gain, hence the square root.
        factor = np.clip(gain_over_cost**-0.5, 0.5, np.inf if decisive else 2)
        self._stretch = float(np.clip(self._stretch * factor, 1, _LONGEST_STRETCH))
