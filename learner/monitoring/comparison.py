"""Whether one set of predictions is better than another, and how sure that is.

Neighbouring events share their luck, so an interval that took them for independent would be far too narrow. This one
is by the method of batch means: it rests on 20 stretches of time, and is widened if neighbouring stretches agree too.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ...model.arrays import Array
from ...model.losses import Loss

_STRETCHES = 20  # more give a steadier interval, but are shorter and so less independent
_STUDENTS_T = 2.093  # for 95%, with 19 degrees of freedom
_LARGEST_AUTOCORRELATION = 0.5  # of neighbouring stretches; more is a trend in the lead, and no luck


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
        """How ours stands to theirs: it differs only if the whole interval is on one side of 0."""
        if self.high < 0:
            return "better"
        if self.low > 0:
            return "worse"
        return "no different"

    def sentence(self, ours: str, theirs: str) -> str:
        """The verdict and its figures for a person, with these names for the two sides."""
        change = f"its {self.loss_name} is {abs(self.change):.1%} {'lower' if self.change < 0 else 'higher'}"
        figures = f"{self.ours:.4g} against {self.theirs:.4g} on {self.events:,} events."
        if self.verdict == "no different":
            interval = f"the 95% interval, {self.low:+.1%} to {self.high:+.1%}, includes 0"
            return f"{ours} against {theirs} is inconclusive: {change}, but {interval}; {figures}"
        least, most = sorted([abs(self.low), abs(self.high)])
        return f"{ours} is {self.verdict} than {theirs}: {change} (95% interval: {least:.1%} to {most:.1%}), {figures}"


def compare(loss: Loss, ours: Array, theirs: Array, labels: Array, weights: Array) -> Comparison | None:
    """Compare two sets of predictions [events, outputs] for the same events, which are in time order.

    None if fewer than 20 events have a label and both predictions.
    """
    counted = (weights > 0) & ~np.isnan(labels + ours[:, 0] + theirs[:, 0])
    count = int(counted.sum())
    if count < _STRETCHES:
        return None
    our_losses = _losses_by_stretch(loss, ours[counted], labels[counted], weights[counted])
    their_losses = _losses_by_stretch(loss, theirs[counted], labels[counted], weights[counted])
    ratio = our_losses.sum() / their_losses.sum()
    margin = _margin_of_error((our_losses - ratio * their_losses) / their_losses.mean())

    def as_reported(value: float) -> float:
        """A mean squared error is reported by its root."""
        return float(value**loss.power)

    return Comparison(
        loss_name=loss.title,
        ours=as_reported(our_losses.sum()),
        theirs=as_reported(their_losses.sum()),
        change=as_reported(ratio) - 1,
        low=as_reported(max(ratio - margin, 0)) - 1,
        high=as_reported(ratio + margin) - 1,
        events=count,
    )


def _losses_by_stretch(loss: Loss, predictions: Array, labels: Array, weights: Array) -> Array:
    """[stretches]: what each stretch of events adds to the weighted mean loss. It is never 0, so ratios exist."""
    starts = np.arange(_STRETCHES) * len(labels) // _STRETCHES
    sums = np.add.reduceat(weights * loss.event_losses(predictions, labels), starts)
    return sums / weights.sum() + 1e-30


def _margin_of_error(deviations: Array) -> float:
    """Half the 95% interval of an estimate, from each stretch's deviation from it, taken as an AR(1) series."""
    autocorrelation = deviations[1:] @ deviations[:-1] / (deviations @ deviations + 1e-300)
    autocorrelation = np.clip(autocorrelation, 0, _LARGEST_AUTOCORRELATION)
    variance_inflation = (1 + autocorrelation) / (1 - autocorrelation)
    return _STUDENTS_T * deviations.std(ddof=1) * np.sqrt(variance_inflation / _STRETCHES)
