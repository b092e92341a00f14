"""What a model that has stopped learning falls back on, since its latest state may suit only a spell that has passed.

That is plain LightGBM trees. The rest of the model is blended in as far as that lowers the loss on a
sample of the events that were learned. After a spell it fits few of them, and so it gets little weight.
"""

import numpy as np

from .arrays import Array, State, nest, section, without
from .column_map import ColumnMap
from .data.sampling import draws
from .features.decoding import carried_arrays
from .parts.plain_trees import PlainTrees
from .task import Task

_SAMPLE_ROWS = 1024
_HORIZON = 8192  # events; older ones fade from the sample, so that a change which lasts is not taken for a spell
_WEIGHTS = np.linspace(0, 1, 21)


class Fallback:
    def __init__(self, state: State) -> None:
        self.trees = PlainTrees.restore(trees) if (trees := section(state, "trees")) else None
        self.sample = section(state, "sample")  # the encoders' arrays, `targets` and `weights`
        self.fitted_at, self._seen = state.get("counts", np.zeros(2, int)).tolist()
        self.first_weight = state.get("first_weight", np.ones(1))  # of the trees, while there is no sample

    def state(self) -> State:
        own = {"counts": np.array([self.fitted_at, self._seen]), "first_weight": self.first_weight}
        return nest(trees=self.trees.state() if self.trees else {}, sample=self.sample) | own

    def with_columns(self, columns: ColumnMap) -> "Fallback":
        changed = Fallback(without(self.state(), "sample", "trees"))
        changed.trees = self.trees and self.trees.with_columns(columns)
        if sample := self.sample:
            changed.sample = carried_arrays(sample, columns.old.schema, columns.new.schema)
            changed.sample |= {
                "targets": columns.with_classes(sample["targets"], columns.outputs),
                "weights": sample["weights"],
            }
        return changed

    def install(self, trees: PlainTrees, fitted_at: int) -> None:
        self.trees, self.fitted_at = trees, fitted_at

    def add(self, task: Task, events: State, targets: Array, weights: Array) -> None:
        """Reservoir sampling. A rare class is drawn more often, and weighs that much less."""
        if not self.sample:
            arrays = events | {"targets": targets, "weights": weights}
            self.sample = {name: np.zeros((_SAMPLE_ROWS, *own.shape[1:]), own.dtype) for name, own in arrays.items()}
        numbers, self._seen = self._seen + np.arange(len(targets)), self._seen + len(targets)
        span = np.minimum(np.maximum(numbers + 1, _SAMPLE_ROWS), _HORIZON)
        if task.rare_share:
            boost = np.minimum(span / _SAMPLE_ROWS, 0.5 / task.rare_share)
            boost[task.of_common_class(targets) > 0] = 1
            span, weights = span / boost, weights / boost
        places = np.where(numbers < _SAMPLE_ROWS, numbers, draws(numbers) * span).astype(int)
        (kept,) = (places < _SAMPLE_ROWS).nonzero()
        places = places[kept]
        for name, own in (events | {"targets": targets, "weights": weights}).items():
            self.sample[name][places] = own.take(kept, axis=0)

    def best_weight(self, task: Task, own: Array, others: Array) -> float:
        """Of the trees, given their `own` scores for the sample and those of the rest of the model."""
        targets, weights = self.sample["targets"], self.sample["weights"]
        losses = [weights @ task.losses(others + weight * (own - others), targets) for weight in _WEIGHTS]
        return float(_WEIGHTS[np.argmin(losses)])
