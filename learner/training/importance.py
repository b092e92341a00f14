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

_LEAST_PROBABILITY = 1e-9  # so that it has a logarithm


class LeaveOneOut(NamedTuple):
    """The sufficient statistics of that quadratic: sums over labelled events, as in weighted least squares."""

    curvature: Array  # [scores, scores]
    gradient: Array  # [scores]: the descent at weights of 0
    totals: Array  # [2]: `events` and `loss`

    @classmethod
    def none(cls) -> Self:
        """The sums over no events."""
        return cls(np.zeros((0, 0)), np.zeros(0), np.zeros(2))

    @classmethod
    def restore(cls, state: State) -> Self:
        return cls(**state) if state else cls.none()

    @property
    def events(self) -> float:
        return float(self.totals[0])

    @property
    def loss(self) -> float:
        """The weighted sum over the events."""
        return float(self.totals[1])

    def plus(self, task: Task, scores: Array, expected: Array, targets: Array, weights: Array) -> "LeaveOneOut":
        """These sums with further events added. Earlier sums that are for another count of scores are dropped.

        `scores` is [events, scores, outputs]. `expected`, what was published, and `targets` are [events, outputs].
        """
        new = _sums(task, scores, expected, targets, weights)
        if self.gradient.shape != new.gradient.shape:
            return new
        return LeaveOneOut(self.curvature + new.curvature, self.gradient + new.gradient, self.totals + new.totals)

    def faded(self, share: float) -> "LeaveOneOut":
        """The sums with only this share of their weight left."""
        return LeaveOneOut(share * self.curvature, share * self.gradient, share * self.totals)

    def lost_without(self, task: Task, scores: Sequence[int], beside: Sequence[int] = ()) -> float:
        """The share by which the reported loss would rise without these `scores`, if those `beside` are absent too."""
        variance = 2 * self.loss / max(self.events, 1) if task.loss.free_variance else 1
        by_chance = 0.5 * len(scores) * variance  # a useless score gains half a nat, by Wilks's theorem
        gain = self._loss_saved(absent=beside) - self._loss_saved(absent=[*beside, *scores]) - by_chance
        return gain / max(self.loss, 1e-12) * task.loss.power

    def _loss_saved(self, absent: Sequence[int]) -> float:
        """How far the best weights for all but the `absent` scores lower the loss, from that with weights of 0."""
        kept = np.setdiff1d(np.arange(len(self.gradient)), absent)
        best_weights = solved(self.curvature[np.ix_(kept, kept)], self.gradient[kept])
        return 0.5 * float(self.gradient[kept] @ best_weights)


def _sums(task: Task, scores: Array, expected: Array, targets: Array, weights: Array) -> LeaveOneOut:
    """The statistics of one batch, from the loss's second-order expansion around the `expected` values."""
    loss = task.loss
    labels = targets.argmax(axis=1) if task.outputs > 1 else targets[:, 0]
    errors = -loss.gradient(expected, targets)
    losses = loss.event_losses(expected, labels)
    if loss.free_variance:
        losses /= 2 * loss.dispersion
    if task.outputs > 1:  # softmax sees only the differences between the classes' scores, so they are centred
        hessians = expected
        scores = scores - np.einsum("npk,nk->np", scores, expected)[:, :, None]
        margins = np.log(expected.clip(_LEAST_PROBABILITY))
        margins -= (margins * expected).sum(axis=1, keepdims=True)
    else:
        hessians = loss.curvature(expected, expected)
        margins = loss.margins(expected)
    hessians = np.maximum(hessians, loss.least_curvature * errors**2)
    design = scores.transpose(0, 2, 1).reshape(-1, scores.shape[1]).astype(np.float64)  # [events * outputs, scores]
    return LeaveOneOut(
        curvature=design.T @ (design * (weights[:, None] * hessians).reshape(-1, 1)),
        gradient=design.T @ (weights[:, None] * (hessians * margins + errors)).ravel(),
        totals=np.array([len(targets), weights @ losses]),
    )
