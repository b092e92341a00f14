"""Whether one set of predictions is better than another, and how sure that is.

Neighbouring events share their luck, so an interval that took them for independent would be far too narrow. This one
rests on 20 stretches of time, and is widened if neighbouring stretches agree too.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ...model.arrays import Array
from ...model.losses import Loss

_STRETCHES, _STUDENTS_T = 20, 2.093  # for 95%, with 19 degrees of freedom
_MOST_AGREEMENT = 0.5  # more is a trend in the lead, and no luck


@dataclass(frozen=True)
class Comparison:
    """`change` is our loss over theirs, less 1. `low` and `high` bound it with 95% confidence."""

    loss_name: str
    ours: float
    theirs: float
    change: float
    low: float
    high: float
    events: int

    @property
    def verdict(self) -> Literal["better", "worse", "no different"]:
        return "better" if self.high < 0 else "worse" if self.low > 0 else "no different"

    def sentence(self, ours: str, theirs: str) -> str:
        change = f"its {self.loss_name} is {abs(self.change):.1%} {'lower' if self.change < 0 else 'higher'}"
        figures = f"{self.ours:.4g} against {self.theirs:.4g} on {self.events:,} events."
        if self.verdict == "no different":
            interval = f"the 95% interval, {self.low:+.1%} to {self.high:+.1%}, includes 0"
            return f"{ours} against {theirs} is inconclusive: {change}, but {interval}; {figures}"
        least, most = sorted(map(abs, (self.low, self.high)))
        return f"{ours} is {self.verdict} than {theirs}: {change} (95% interval: {least:.1%} to {most:.1%}), {figures}"


def compare(loss: Loss, ours: Array, theirs: Array, labels: Array, weights: Array) -> Comparison | None:
    """The events are in time order. None if fewer than 20 have a label and both predictions."""
    counted = (weights > 0) & ~np.isnan(labels + ours[:, 0] + theirs[:, 0])
    if (count := int(counted.sum())) < _STRETCHES:
        return None
    starts, weights = np.arange(_STRETCHES) * count // _STRETCHES, weights[counted]
    our_sums, their_sums = (
        np.add.reduceat(weights * loss.event_losses(own[counted], labels[counted]), starts) / weights.sum() + 1e-30
        for own in (ours, theirs)
    )
    ratio = our_sums.sum() / their_sums.sum()
    luck = (our_sums - ratio * their_sums) / their_sums.mean()
    agreement = np.clip(luck[1:] @ luck[:-1] / (luck @ luck + 1e-300), 0, _MOST_AGREEMENT)
    margin = _STUDENTS_T * luck.std(ddof=1) * np.sqrt((1 + agreement) / (1 - agreement) / _STRETCHES)
    figures = np.array([our_sums.sum(), their_sums.sum(), ratio, max(ratio - margin, 0), ratio + margin])
    our_loss, their_loss, change, low, high = (figures**loss.power - [0, 0, 1, 1, 1]).tolist()
    return Comparison(loss.title, our_loss, their_loss, change, low, high, count)
