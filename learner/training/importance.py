"""How much of the loss some scores save, beside all the others.

Around what was published, the loss is close to a quadratic in the weights of the scores. A set of scores is worth the
loss that the best weights without them would add, less what as many useless scores would seem to be worth by chance.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from ...model.arrays import Array, State
from ...model.stacker import solved
from ...model.task import Task

_SUREST = 1e-9


class LeaveOneOut(NamedTuple):
    """Sums over labelled events."""

    curvature: Array  # [scores, scores]
    gradient: Array  # [scores]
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

    def plus(self, task: Task, scores: Array, expected: Array, targets: Array, weights: Array) -> "LeaveOneOut":
        """`scores` are [n, scores, outputs]. Evidence on another count of scores is dropped."""
        loss, labels = task.loss, targets.argmax(axis=1) if task.outputs > 1 else targets[:, 0]
        errors, losses = -loss.gradient(expected, targets), loss.event_losses(expected, labels)
        losses /= 2 * loss.dispersion if loss.free_variance else 1
        if task.outputs > 1:  # softmax sees only the differences between the classes' scores
            curvature, published = expected, np.log(expected.clip(_SUREST))
            scores = scores - np.einsum("npk,nk->np", scores, expected)[:, :, None]
            published -= (published * expected).sum(axis=1, keepdims=True)
        else:
            curvature, published = loss.curvature(expected, expected), loss.margins(expected)
        hessians = np.maximum(curvature, loss.least_curvature * errors**2)
        flat = scores.transpose(0, 2, 1).reshape(-1, scores.shape[1]).astype(np.float64)
        curvature = flat.T @ (flat * (weights[:, None] * hessians).reshape(-1, 1))
        gradient = flat.T @ (weights[:, None] * (hessians * published + errors)).ravel()
        new = LeaveOneOut(curvature, gradient, np.array([len(targets), weights @ losses]))
        return LeaveOneOut(*map(np.add, self, new)) if self.gradient.shape == gradient.shape else new

    def faded(self, share: float) -> "LeaveOneOut":
        return LeaveOneOut(*(share * array for array in self))

    def lost_without(self, task: Task, scores: Sequence[int], beside: Sequence[int] = ()) -> float:
        """As a share of the loss. The scores `beside` are taken to be absent anyway."""
        chance = 0.5 * len(scores) * (2 * self.loss / max(self.events, 1) if task.loss.free_variance else 1)
        gain = self._saved(beside) - self._saved([*beside, *scores]) - chance
        return gain / max(self.loss, 1e-12) * task.loss.power

    def _saved(self, absent: Sequence[int]) -> float:
        kept = np.setdiff1d(np.arange(len(self.gradient)), absent)
        return 0.5 * float(self.gradient[kept] @ solved(self.curvature[np.ix_(kept, kept)], self.gradient[kept]))
