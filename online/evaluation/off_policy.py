"""Off-policy evaluation: what a new way of choosing would have gained, from the log of another.

Each logged outcome is weighed by its candidate's new chance of that slot, over its logged chance. There are two
estimators: self-normalised importance sampling (Swaminathan and Joachims, 2015), and doubly robust estimation (Dudik,
Langford and Li, 2011), which weighs only the errors of the model's predicted gains.

Each slot is estimated by itself, so an outcome is taken to depend on its candidate and position, and not on its
neighbours. An interval counts requests as the independent draws.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...model.arrays import Aligned, Array

MIN_EFFECTIVE_SAMPLE = 100  # choices. With fewer, a few large weights decide, and a normal interval does not hold
MIN_SUPPORT = 0.8  # of the new choices. With less, much of an estimate would be a guess
_Z = 1.96  # standard errors, for an interval of 95%
_TINY = 1e-300  # as a divisor, in place of 0


@dataclass(frozen=True, eq=False)
class Shown(Aligned):
    """A row for each logged choice that has its outcome."""

    requests: Array  # numbered from 0
    slots: Array
    gains: Array
    weights: Array  # the new chance of this candidate in this slot, over the logged one
    predicted: Array  # the model's guess of the gain
    predicted_anew: Array  # and of the gain of what it would put in this slot


class Estimate(NamedTuple):
    """The gain for each request, with a 95% interval."""

    gain: float
    low: float
    high: float


@dataclass(frozen=True)
class Evaluation:
    requests: int
    logged: Estimate
    self_normalised: Estimate | None  # None if the log cannot tell
    doubly_robust: Estimate | None
    effective_sample_size: float
    support: float  # the share of the new choices that the log has tried
    cannot_tell: str | None  # why


def estimate(shown: Shown, flat: bool = False) -> Evaluation:
    """The gain as logged and, if the log can tell, the two estimates of the new way's gain.

    In a `flat` log the rows are not grouped by their requests, each of which is taken to fill every slot.
    """
    estimator = _Estimator(shown, flat)
    weights = shown.weights
    effective = float(weights.sum() ** 2 / ((weights**2).sum() or 1.0))  # Kish's effective sample size
    support = estimator.support()
    no_guess = np.zeros(len(shown))
    logged = estimator.estimate(np.ones(len(shown)), no_guess, no_guess, untried=0)

    if why := _why_the_log_cannot_tell(support, effective):
        return Evaluation(estimator.requests, logged, None, None, effective, support, why)
    self_normalised = estimator.estimate(weights, no_guess, no_guess, untried=1 - support)
    scales = estimator.prediction_scales()
    robust = estimator.estimate(weights, shown.predicted * scales, shown.predicted_anew * scales, untried=1 - support)
    return Evaluation(estimator.requests, logged, self_normalised, robust, effective, support, None)


def _why_the_log_cannot_tell(support: float, effective_sample_size: float) -> str | None:
    if support < MIN_SUPPORT:
        return f"it has tried only about {support:.0%} of these choices"
    if effective_sample_size < MIN_EFFECTIVE_SAMPLE:
        return (
            f"its effective sample size for these choices is {effective_sample_size:.0f}, "
            f"and {MIN_EFFECTIVE_SAMPLE} are needed"
        )
    return None


class _Estimator:
    """Its arrays have a value for each logged choice."""

    def __init__(self, shown: Shown, flat: bool) -> None:
        """Work out what each choice adds to the mean over the requests. In a `flat` log each slot has its own mean."""
        self._shown = shown
        self._slots = np.unique(shown.slots, return_inverse=True)[1]
        self._slot_sizes = self._slot_sums(np.ones(len(shown)))
        self.requests = int(self._slot_sizes.max()) if flat else int(shown.requests.max()) + 1
        self._shares = 1 / self._slot_sizes if flat else 1 / self.requests

    def _slot_sums(self, values: Array) -> Array:
        """For each choice, the sum of `values` over all the choices in its slot."""
        return np.bincount(self._slots, values)[self._slots]

    def support(self) -> float:
        """The share of the new choices that the log has tried. Where it has tried all, a slot's mean weight is 1."""
        mean_weights = self._slot_sums(self._shown.weights) / self._slot_sizes
        return float(np.minimum(mean_weights, 1).mean())

    def prediction_scales(self) -> Array:
        """For each choice, the least-squares factor from the predicted gains of its slot to the true ones.

        The predictions are for the first position, and later ones gain less.
        """
        shown = self._shown
        return self._slot_sums(shown.gains * shown.predicted) / np.maximum(self._slot_sums(shown.predicted**2), _TINY)

    def estimate(self, weights: Array, predicted: Array, predicted_anew: Array, untried: float) -> Estimate:
        """The self-normalised doubly robust estimate: `predicted_anew`, plus the weighted mean error of `predicted`.

        With predictions of 0 it is plain importance sampling. The `untried` share of the new choices may gain anything
        from nothing to twice as much as the rest, which widens the interval.
        """
        errors = self._shown.gains - predicted
        total_weights = np.maximum(self._slot_sums(weights), _TINY)
        mean_errors = self._slot_sums(weights * errors) / total_weights
        # These add up to 0 in each slot. They give the estimate its variance, by the delta method.
        deviations = weights * self._slot_sizes / total_weights * (errors - mean_errors)
        by_request = np.bincount(self._shown.requests, self._shares * (predicted_anew + mean_errors + deviations))
        gain = by_request.sum()
        margin = _Z * by_request.std() * np.sqrt(len(by_request)) + untried * abs(gain)
        return Estimate(float(gain), float(gain - margin), float(gain + margin))
