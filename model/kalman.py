"""The Kalman steps that the model's filters share: one for a diagonal covariance, and one for a full covariance.

Each filter holds a Gaussian belief about the weights of a score, `weights . inputs`, and learns a label in three moves:

1. It adds up the mean and the variance of the event's score. With a full covariance, `project` gives the variance.
2. It turns the label into an `Innovation`. The loss is taken as quadratic around the score's mean, so this is the
   extended Kalman filter (Singhal and Wu, 1989). For the squared loss it is exact.
3. It moves each weight by its gain, which is the weight's covariance with the score: by `diagonal_step`, or by
   `full_step_means` and `full_step_covariance`.

How weights drift between labels, and any guard against wild labels, are each filter's own business.
numba inlines these functions into the filters' loops, whose options, such as `fastmath`, then hold for them.
"""

from typing import Any, NamedTuple

import numpy as np

from .arrays import Array
from .compiled import compiled


class Innovation(NamedTuple):
    """What one label says about a score, allowing for the label's noise and for the score's uncertainty."""

    slope: float  # of the label's log likelihood in the score's mean. A weight's mean moves by its gain times this
    precision: float  # minus the second derivative. A weight's variance falls by its squared gain times this


class Weight(NamedTuple):
    """The belief about one weight of a diagonal filter. Zeros are the prior, so a new table needs no filling."""

    mean: float
    explained: float  # the share of the prior variance that labels have removed, from 0 to 1


# A `Weight` as the element of an array.
WEIGHT = np.dtype([("mean", "f8"), ("explained", "f8")], align=True)
WEIGHT32 = np.dtype([("mean", "f4"), ("explained", "f4")], align=True)


@compiled(error_model="numpy", inline="always")
def innovation(error: float, curvature: float, variance: float) -> Innovation:
    """Damp a label's pull on a score by the score's `variance`, so that the step does not overshoot.

    `error` is minus the loss's gradient at the score's mean, and `curvature` is its second derivative. Both include
    the event's weight.
    """
    damping = 1 / (1 + curvature * variance)
    return Innovation(error * damping, curvature * damping)


@compiled(inline="always")
def diagonal_step(weight: Weight, prior: float, value: float, news: Innovation) -> Weight:
    """The belief about one weight after a label. `prior` is its prior variance, and `value` its input in this event."""
    unexplained = 1 - weight.explained
    gain = prior * unexplained * value
    mean = weight.mean + gain * news.slope
    explained = weight.explained + unexplained * gain * value * news.precision
    return Weight(mean, explained)


@compiled(inline="always")
def assign(record: Any, weight: Weight) -> None:
    """Write `weight` to an element of an array of `WEIGHT` or `WEIGHT32`."""
    record.mean = weight.mean
    record.explained = weight.explained


@compiled(inline="always")
def project(covariance: Array, inputs: Array, gain: Array, size: int) -> float:
    """Return the variance of the score, and fill `gain` with `covariance @ inputs`.

    `covariance` is [size, size], and the vectors may be longer. A constant `size` lets the compiler unroll the loops.
    """
    variance = 0.0
    for row in range(size):
        total = covariance.dtype.type(0)  # float32 stays float32, of which a vector instruction takes twice as many
        for column in range(size):
            total += covariance[row, column] * inputs[column]
        gain[row] = total
        variance += total * inputs[row]
    return variance


@compiled(inline="always")
def full_step_means(means: Array, gain: Array, size: int, news: Innovation) -> None:
    """Move the first `size` `means` in place, along the `gain` from `project`."""
    for row in range(size):
        means[row] += gain[row] * news.slope


@compiled(inline="always")
def full_step_covariance(covariance: Array, gain: Array, size: int, news: Innovation, decay: float) -> None:
    """Take from `covariance` [size, size] what a label has explained, in place. `gain` is from `project`.

    The result is multiplied by `decay`, which saves a drifting filter a second pass over the matrix. Others give 1.
    """
    factor = covariance.dtype.type(decay)
    for row in range(size):
        shrink = covariance.dtype.type(gain[row] * news.precision)
        for column in range(size):
            covariance[row, column] = (covariance[row, column] - shrink * gain[column]) * factor


@compiled(error_model="numpy", inline="always")
def moderation(variance: float, strength: float) -> float:
    """The factor by which to shrink uncertain log odds, so that their sigmoid is about the mean probability.

    This is the moderated output of MacKay (1992), whose `strength` is pi / 8.
    """
    return 1 / np.sqrt(1 + strength * variance)
