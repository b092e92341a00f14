"""What a model that has stopped learning falls back on, since its latest state may suit only a regime that has passed.

That is plain LightGBM trees. The rest of the model is blended in as far as that lowers the loss on a sample of the
events that were learned. After a short regime it fits few of them, and so it gets little weight.
"""

import numpy as np

from .arrays import Array, State, nest, section, without
from .axes import Axes, carry_array
from .data.sampling import draws
from .features.decoding import carried_arrays
from .features.layout import Layout
from .parts.plain_trees import PlainTrees
from .task import Task

_SAMPLE_ROWS = 1024  # more would steady the blend's weight, but each version holds them and each load predicts them
_HORIZON = 8192  # events; older ones fade from the sample, so that a change which lasts is not taken for a passing one
_RARE_SAMPLE_SHARE = 0.5  # of the sample: a rare class is drawn more often, until it is about as common as the other
_OPTIMISM = 0.15  # the share of the loss by which trees may look better on their own rows than on new ones
_CANDIDATE_WEIGHTS = np.linspace(0, 1, 21)  # of the trees, in steps of 0.05; each costs a pass over the sample


def new_fallback_state() -> State:
    """The state of a fallback that has no trees yet, and has seen no event."""
    return {"counts": np.zeros(2, int), "first_weight": np.ones(1)}


class Fallback:
    def __init__(self, state: State) -> None:
        """An empty `state` makes a new one."""
        state = state or new_fallback_state()
        trees = section(state, "trees")
        self.trees = PlainTrees.restore(trees) if trees else None
        self.sample = section(state, "sample")  # the encoders' arrays, `targets` and `weights`
        # In events: those that the model had learned when the trees were fitted, and those offered to the sample.
        self.fitted_at, self._seen = state["counts"].tolist()
        self.first_weight = state["first_weight"]  # [1]: of the trees, while there is no sample

    def state(self) -> State:
        state = nest(trees=self.trees.state() if self.trees else {}, sample=self.sample)
        return state | {"counts": np.array([self.fitted_at, self._seen]), "first_weight": self.first_weight}

    def with_columns(self, old: Layout, new: Layout) -> "Fallback":
        """A copy whose trees and sample suit a model whose layout has changed from `old` to `new`."""
        changed = Fallback(without(self.state(), "sample", "trees"))
        if self.trees:
            changed.trees = self.trees.with_columns(old, new)
        if self.sample:
            changed.sample = carried_arrays(self.sample, old.blueprint.schema, new.blueprint.schema)
            old_targets = Axes("events", range(old.blueprint.task.outputs))
            new_targets = Axes("events", range(new.blueprint.task.outputs))
            changed.sample["targets"] = carry_array(self.sample["targets"], old_targets, new_targets)
            changed.sample["weights"] = self.sample["weights"]
        return changed

    def install(self, trees: PlainTrees, fitted_at: int) -> None:
        """Take new trees, which were fitted when the model had learned `fitted_at` events."""
        self.trees = trees
        self.fitted_at = fitted_at

    def add(self, task: Task, events: State, targets: Array, weights: Array) -> None:
        """Offer learned events to the sample, by reservoir sampling. `events` are their encoders' arrays.

        Once the sample is full, each event draws a place, and is kept if that place is within the sample.
        A rare class is drawn more often, and weighs that much less.
        """
        if not self.sample:
            for name, array in (events | {"targets": targets, "weights": weights}).items():
                self.sample[name] = np.zeros((_SAMPLE_ROWS, *array.shape[1:]), array.dtype)
        serials = self._seen + np.arange(len(targets))
        self._seen += len(targets)
        draw_range = np.minimum(np.maximum(serials + 1, _SAMPLE_ROWS), _HORIZON)
        if task.rare_share:
            boost = np.minimum(draw_range / _SAMPLE_ROWS, _RARE_SAMPLE_SHARE / task.rare_share)
            boost[task.of_common_class(targets) > 0] = 1
            draw_range = draw_range / boost
            weights = weights / boost
        places = np.where(serials < _SAMPLE_ROWS, serials, draws(serials) * draw_range).astype(int)
        (kept,) = (places < _SAMPLE_ROWS).nonzero()
        places = places[kept]
        for name, array in (events | {"targets": targets, "weights": weights}).items():
            self.sample[name][places] = array.take(kept, axis=0)

    def best_weight(self, task: Task, tree_scores: Array, model_scores: Array, weight_in_floor: float | None) -> float:
        """The trees' weight in the blend that has the lowest loss on the sample. Scores are [sample rows, outputs].

        The trees were fitted to those very rows. So if the floor has weighed them on new events, they get more than
        half of the whole mixture only for a gain beyond what overfitting explains.
        """
        losses = np.empty(len(_CANDIDATE_WEIGHTS))
        for place, weight in enumerate(_CANDIDATE_WEIGHTS):
            blend = model_scores + weight * (tree_scores - model_scores)
            losses[place] = self.sample["weights"] @ task.losses(blend, self.sample["targets"])
        if weight_in_floor is not None:
            whole_shares = weight_in_floor + (1 - weight_in_floor) * _CANDIDATE_WEIGHTS
            losses *= 1 + _OPTIMISM * np.maximum(whole_shares - 0.5, 0)
        return float(_CANDIDATE_WEIGHTS[np.argmin(losses)])
