"""What one way of choosing would have gained, from the log of another.

Each slot is estimated by itself, so an outcome is taken to depend on its candidate and position, and not on its
neighbours. An interval counts requests as the independent draws.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...model.arrays import Aligned, Array

FEWEST_EFFECTIVE, LEAST_SUPPORT = 100, 0.8
_Z = 1.96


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
    """For each request, with a 95% interval."""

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
    cannot_tell: str | None


def estimate(shown: Shown, flat: bool = False) -> Evaluation:
    """In a `flat` log the rows are not grouped by their requests, each of which is taken to fill every slot."""
    count, weights = int(shown.requests.max()) + 1, shown.weights
    effective = float(weights.sum() ** 2 / ((weights**2).sum() or 1.0))
    slots = np.unique(shown.slots, return_inverse=True)[1]
    sizes, totals = np.bincount(slots), np.bincount(slots, weights)
    shares, requests = (1 / sizes[slots], int(sizes.max())) if flat else (1 / count, count)
    support = float(np.minimum(totals, sizes).sum() / len(shown))

    def estimated(weights: Array, predicted: Array, anew: Array, doubt: float) -> Estimate:
        """What the log has not tried may gain anything from nothing to twice the rest, and widens the interval."""
        errors, totals = shown.gains - predicted, np.maximum(np.bincount(slots, weights), 1e-300)
        levels = np.bincount(slots, weights * errors) / totals
        terms = anew + levels[slots] + weights * (sizes / totals)[slots] * (errors - levels[slots])
        by_request = np.bincount(shown.requests, shares * terms)
        gain = by_request.sum()
        margin = _Z * by_request.std() * np.sqrt(count) + doubt * abs(gain)
        return Estimate(float(gain), float(gain - margin), float(gain + margin))

    nothing = np.zeros(len(shown))
    logged, why = estimated(np.ones(len(shown)), nothing, nothing, 0), None
    if support < LEAST_SUPPORT:
        why = f"it has tried only about {support:.0%} of these choices"
    elif effective < FEWEST_EFFECTIVE:
        why = f"its effective sample size for these choices is {effective:.0f}, and {FEWEST_EFFECTIVE} are needed"
    if why:
        return Evaluation(requests, logged, None, None, effective, support, why)
    # The guesses are for the first position, so they are scaled to each slot's outcomes.
    scales = np.bincount(slots, shown.gains * shown.predicted) / np.maximum(
        np.bincount(slots, shown.predicted**2), 1e-300
    )
    plain = estimated(weights, nothing, nothing, 1 - support)
    robust = estimated(weights, shown.predicted * scales[slots], shown.predicted_anew * scales[slots], 1 - support)
    return Evaluation(requests, logged, plain, robust, effective, support, None)
