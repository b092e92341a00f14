"""The live DeepGBM network: score = w1 * GBDT2NN(x) + w2 * CatNN(x), and its online update."""

from typing import NamedTuple

import numpy as np

from ..arrays import Array, State, nest, section
from ..task import Task
from .backprop import CatnnBranch, Gbdt2nnBranch, Pass, flat_views
from .descent import Descent, adamw, step_rows


class Activations(NamedTuple):
    scores: Array  # [n, outputs]
    gbdt2nn: Pass | None
    catnn: Pass | None


def embedding_table(weights: Array) -> Array:
    """`weights` [slots, outputs + embedding], with room for each row's optimiser state."""
    return np.pad(weights.astype(np.float32), ((0, 0), (0, 2 * weights.shape[1] + 1)))


class Student:
    """Weights have the names of the torch modules' parameters, and constants those of their buffers."""

    def __init__(self, task: Task, state: State) -> None:
        self._task = task
        weights, self._constants = dict(sorted(section(state, "weights").items())), section(state, "constants")
        shapes = {name: array.shape for name, array in weights.items()}
        self._flat = np.concatenate([array.ravel() for array in weights.values()])
        self._flat_gradient = np.zeros_like(self._flat)
        self.weights, self.gradients = flat_views(shapes, self._flat), flat_views(shapes, self._flat_gradient)
        self._moments = state.get("moments", np.zeros((2, len(self._flat)), np.float32))
        self._steps = state.get("steps", np.zeros(1, np.int64))

        def own(branch: str) -> tuple[State, State]:
            return section(self.weights, branch), section(self.gradients, branch)

        constants = section(self._constants, "gbdt2nn")
        self._gbdt2nn = Gbdt2nnBranch(*own("gbdt2nn"), constants) if constants else None
        self._catnn = CatnnBranch(*own("catnn")) if "catnn.bias" in weights else None

    def state(self) -> State:
        return nest(weights=self.weights, constants=self._constants) | {"moments": self._moments, "steps": self._steps}

    @np.errstate(all="ignore")
    def forward(self, dense: Array, embeddings: Array, slots: Array) -> Activations:
        gbdt2nn = self._gbdt2nn.forward(dense) if self._gbdt2nn else None
        catnn = self._catnn.forward(embeddings, slots) if self._catnn else None
        scores = np.zeros((len(dense), self._task.outputs), np.float32)
        for weight, branch in (("w1", gbdt2nn), ("w2", catnn)):
            if branch:
                scores += self.weights[weight] * branch.scores
        return Activations(scores, gbdt2nn, catnn)

    def backward(self, forward: Activations, targets: Array, weights: Array) -> Array | None:
        """Fill in `gradients` for the mean task loss. Returns the gradients of the looked-up rows."""
        loss = self._task.loss
        errors = loss.gradient(loss.expected(forward.scores), targets) * (2 if loss.free_variance else 1)
        upstream = (errors * weights[:, None] / len(targets)).astype(np.float32)
        if self._gbdt2nn and forward.gbdt2nn:
            self.gradients["w1"][:] = np.vdot(upstream, forward.gbdt2nn.scores)
            self._gbdt2nn.backward(forward.gbdt2nn, self.weights["w1"] * upstream)
        if self._catnn and forward.catnn:
            self.gradients["w2"][:] = np.vdot(upstream, forward.catnn.scores)
            return self._catnn.backward(forward.catnn, self.weights["w2"] * upstream)
        return None

    @np.errstate(all="ignore")
    def step(self, by_row: Array | None, embeddings: Array, slots: Array, descent: Descent, scale: float) -> bool:
        """Apply the gradients at `scale` times the rate. An update that is not finite changes nothing."""
        rate, gradient = descent.rate(int(self._steps[0])) * scale, self._flat_gradient
        size = gradient @ gradient + (0 if by_row is None else np.vdot(by_row, by_row))
        if not np.isfinite(size * np.float32(max(rate, 1.0)) ** 2):
            return False
        self._steps += 1
        adaptive = descent.optimizer == "adamw"
        if adaptive:
            mean, square = self._moments
            adamw(self._flat, gradient, mean, square, float(self._steps[0]), rate, descent.weight_decay)
        else:
            self._flat -= np.float32(rate) * gradient
        if by_row is not None:
            step_rows(embeddings, slots.ravel(), by_row, adaptive, rate)
        return True
