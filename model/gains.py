"""How much of the loss some scores save, beside all the others.

Around what was published, the loss is close to a quadratic in the weights of the scores. A set of scores is worth the
loss that the best weights without them would add, less what as many useless scores would seem to be worth by chance.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from .arrays import Array, State
from .task import Task

_RIDGE = 1e-6
_SUREST = 1e-9


class Evidence(NamedTuple):
    """Sums over labelled events."""

    curvature: Array  # [scores, scores]
    pull: Array  # [scores]
    totals: Array  # of events, and of their loss

    @classmethod
    def none(cls) -> Self:
        return cls(np.zeros((0, 0)), np.zeros(0), np.zeros(2))

    @classmethod
    def restore(cls, state: State) -> Self:
        return cls(**state) if state else cls.none()

    @property
    def events(self) -> float:
        return float(self.totals[0])

    @property
    def loss(self) -> float:
        return float(self.totals[1])

    def plus(self, task: Task, scores: Array, predictions: Array, targets: Array, weights: Array) -> "Evidence":
        """`scores` are [n, scores, outputs]. Evidence on another count of scores is dropped."""
        if task.classifies:
            chances = predictions.clip(_SUREST, 1 - _SUREST)
            errors, others = targets - chances, 1 - chances if task.outputs == 1 else 1.0
            bends = np.maximum(chances * others, 0.25 * errors**2)
            published, likelihoods = np.log(chances / others), (targets * chances).sum(axis=1)
            losses = -np.log(1 - np.abs(errors[:, 0]) if task.outputs == 1 else likelihoods)
            if task.outputs > 1:  # softmax sees only the differences between the classes' scores
                scores = scores - np.einsum("npk,nk->np", scores, chances)[:, :, None]
                published -= (published * chances).sum(axis=1, keepdims=True)
        else:
            published = (predictions - task.label_mean) / task.label_scale
            errors, bends = targets - published, np.ones(1)
            losses = 0.5 * errors[:, 0] ** 2
        flat = scores.transpose(0, 2, 1).reshape(-1, scores.shape[1]).astype(np.float64)
        curvature = flat.T @ (flat * (weights[:, None] * bends).reshape(-1, 1))
        pull = flat.T @ (weights[:, None] * (bends * published + errors)).ravel()
        new = Evidence(curvature, pull, np.array([len(targets), weights @ losses]))
        return Evidence(*map(np.add, self, new)) if self.pull.shape == pull.shape else new

    def faded(self, share: float) -> "Evidence":
        return Evidence(*(share * array for array in self))

    def lost_without(self, task: Task, scores: Sequence[int], beside: Sequence[int] = ()) -> float:
        """As a share of the loss. The scores `beside` are taken to be absent anyway."""
        chance = 0.5 * len(scores) * (1 if task.classifies else 2 * self.loss / max(self.events, 1))
        gain = self._saved(beside) - self._saved([*beside, *scores]) - chance
        return gain / max(self.loss, 1e-12) / (1 if task.classifies else 2)  # a root halves a share

    def _saved(self, absent: Sequence[int]) -> float:
        kept = np.setdiff1d(np.arange(len(self.pull)), absent)
        return 0.5 * float(self.pull[kept] @ solved(self.curvature[np.ix_(kept, kept)], self.pull[kept]))


def solved(curvature: Array, pull: Array) -> Array:
    """Scores may be copies of each other, or all zero."""
    return np.linalg.solve(curvature + np.diag(_RIDGE * (1 + curvature.diagonal())), pull)
