"""The live DeepGBM network: score = w1 * GBDT2NN(x) + w2 * CatNN(x), and its online update.

It runs in NumPy, so a learner needs no torch. GBDT2NN reads the dense features, and CatNN reads the rows of an
embedding table at each event's slots. An ablation may leave either branch out.

It learns in two ways. A step on new events moves the weights at once. Steps on replayed rows are taken by a second set
of weights, and the predicting ones follow it as a moving average, which evens out the noise of those steps. Only the
difference between the two is kept: the `lead`. Without replay it stays 0.

A slot is the row of one category, or of one bucket of a number. Dense features are floats.
"""

import itertools
from typing import NamedTuple

import numpy as np

from ..arrays import Array, State, nest, section
from ..axes import Names
from ..examples import Examples
from ..task import Task
from .backprop import CatnnBranch, CatnnPass, Gbdt2nnBranch, Gbdt2nnPass, flat_views
from .descent import Descent, adamw, step_rows

_AVERAGED_STEPS = 100.0  # of replay, that the moving average spans: more are steadier, and show what is learned later
# A replayed row has been fitted before, so its id's embedding knows its label. Decay keeps that from piling up.
_EMBEDDING_DECAY = 2.0  # AdamW's, on replayed rows


class Activations(NamedTuple):
    """A forward pass, kept for the backward pass."""

    scores: Array  # [n, outputs]
    gbdt2nn: Gbdt2nnPass | None
    catnn: CatnnPass | None


def embedding_table(weights: Array) -> Array:
    """`weights` [slots, outputs + embedding], with zeros after each row for Adam's two moments and count of steps."""
    return np.pad(weights.astype(np.float32), ((0, 0), (0, 2 * weights.shape[1] + 1)))


def embedding_row_names(outputs: int, embedding_size: int) -> Names:
    """A name for each value in a row of `embedding_table`."""
    linear = [("linear", output) for output in range(outputs)]
    embedding = [("embedding", place) for place in range(embedding_size)]
    return [*itertools.product(("weight", "first moment", "second moment"), linear + embedding), "steps"]


class Student:
    """Weights have the names of the torch modules' parameters, and constants those of their buffers."""

    def __init__(self, task: Task, state: State) -> None:
        self._task = task
        self._constants = section(state, "constants")
        weights = dict(sorted(section(state, "weights").items()))
        shapes = {name: array.shape for name, array in weights.items()}
        self._flat_weights = np.concatenate([array.ravel() for array in weights.values()])
        self._flat_gradient = np.zeros_like(self._flat_weights)
        self.weights = flat_views(shapes, self._flat_weights)
        self.gradients = flat_views(shapes, self._flat_gradient)
        # Weights that come from torch, or from a change of columns, start the optimiser anew.
        self._moments = state.get("moments", np.zeros((2, len(self._flat_weights)), np.float32))
        self._steps = state.get("steps", np.zeros(1, np.int64))
        self._lead = state.get("lead", np.zeros_like(self._flat_weights))

        self._gbdt2nn: Gbdt2nnBranch | None = None
        if constants := section(self._constants, "gbdt2nn"):
            self._gbdt2nn = Gbdt2nnBranch(
                section(self.weights, "gbdt2nn"), section(self.gradients, "gbdt2nn"), constants
            )
        self._catnn: CatnnBranch | None = None
        if "catnn.bias" in weights:
            self._catnn = CatnnBranch(
                section(self.weights, "catnn"), section(self.gradients, "catnn"), section(self._constants, "catnn")
            )

    def state(self) -> State:
        optimiser = {"moments": self._moments, "steps": self._steps, "lead": self._lead}
        return nest(weights=self.weights, constants=self._constants) | optimiser

    @np.errstate(all="ignore")
    def forward(self, dense: Array, embeddings: Array, slots: Array) -> Activations:
        """Score events by their features `dense` [n, features], and their `slots` [n, fields] in `embeddings`."""
        gbdt2nn = self._gbdt2nn.forward(dense) if self._gbdt2nn else None
        catnn = self._catnn.forward(dense, embeddings, slots) if self._catnn else None
        scores = np.zeros((len(dense), self._task.outputs), np.float32)
        if gbdt2nn:
            scores += self.weights["w1"].item() * gbdt2nn.scores
        if catnn:
            scores += self.weights["w2"].item() * catnn.scores
        return Activations(scores, gbdt2nn, catnn)

    def backward(self, forward: Activations, targets: Array, weights: Array) -> Array | None:
        """Fill in `gradients` for the mean task loss. Returns the gradients of the looked-up rows."""
        loss = self._task.loss
        errors = loss.gradient(loss.expected(forward.scores), targets)
        if loss.free_variance:
            errors = errors * 2  # the loss is then a deviance, which is twice the negative log likelihood
        upstream = (errors * weights[:, None] / len(targets)).astype(np.float32)
        if self._gbdt2nn and forward.gbdt2nn:
            self.gradients["w1"][:] = np.vdot(upstream, forward.gbdt2nn.scores)
            self._gbdt2nn.backward(forward.gbdt2nn, self.weights["w1"] * upstream)
        if self._catnn and forward.catnn:
            self.gradients["w2"][:] = np.vdot(upstream, forward.catnn.scores)
            return self._catnn.backward(forward.catnn, self.weights["w2"] * upstream)
        return None

    @np.errstate(all="ignore")
    def step(
        self,
        row_gradients: Array | None,
        embeddings: Array,
        slots: Array,
        descent: Descent,
        scale: float = 1.0,
        embedding_decay: float = 0.0,
    ) -> bool:
        """Apply what `backward` has found to the weights and to `embeddings`, at `scale` times the rate.

        An update that is not finite changes nothing, and returns False.
        """
        rate = descent.rate(int(self._steps[0])) * scale
        gradient = self._flat_gradient
        squared_norm = gradient @ gradient
        if row_gradients is not None:
            squared_norm += np.vdot(row_gradients, row_gradients)
        if not np.isfinite(squared_norm * np.float32(max(rate, 1.0)) ** 2):
            return False
        self._steps += 1
        adaptive = descent.optimizer == "adamw"
        if adaptive:
            mean, square = self._moments
            adamw(self._flat_weights, gradient, mean, square, float(self._steps[0]), rate, descent.weight_decay)
        else:
            self._flat_weights -= np.float32(rate) * gradient
        if row_gradients is not None:
            step_rows(embeddings, slots.ravel(), row_gradients, adaptive, rate, embedding_decay)
        return True

    @np.errstate(all="ignore")
    def replay(self, examples: Examples, embeddings: Array, slots: Array, descent: Descent) -> None:
        """Take a step on old `examples` with the leading weights, and move their average a little towards them."""
        average = self._flat_weights.copy()
        self._flat_weights += self._lead
        forward = self.forward(examples.dense, embeddings, slots)
        row_gradients = self.backward(forward, examples.targets, examples.weights)
        if not self.step(row_gradients, embeddings, slots, descent, embedding_decay=_EMBEDDING_DECAY):
            self._flat_weights[:] = average
            return
        np.subtract(self._flat_weights, average, out=self._lead)
        self._lead *= np.float32(1 - 1 / _AVERAGED_STEPS)
        self._flat_weights -= self._lead
