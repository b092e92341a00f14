"""The sufficient statistics of a diagonal Kalman filter. They add up, so several learners can teach one model.

Weights are arrays [..., (mean, explained)], where `explained` is the share of the prior variance that labels have
removed. Evidence is [..., (shift, precision)]: what some labels have added to a weight's precision times its mean, and
to its precision. That is the filter's information form. Precisions are in units of the prior's.
"""

import numpy as np

from .arrays import Array

_LEAST_VARIANCE = 1e-7  # a share of the prior's, about float32's resolution. It keeps a precision finite


def aged(weights: Array, left: Array) -> Array:
    """`weights` after a drift towards the prior that leaves the share `left` of each mean."""
    return weights * np.stack([left, left * left], axis=-1)


def evidence_between(before: Array, after: Array) -> Array:
    """The evidence, in float32, that turns the weights `before` into `after`. Both must be aged to the same time."""
    precision_after = _precisions(after)
    added_precision = np.maximum(precision_after - _precisions(before), 0)
    precision_before = precision_after - added_precision
    added_shift = precision_after * _means(after) - precision_before * _means(before)
    return np.stack([added_shift, added_precision], axis=-1).astype(np.float32)


def with_evidence(weights: Array, evidence: Array) -> Array:
    """`weights` as they are once they have also learned the labels behind `evidence`."""
    added_shift, added_precision = np.moveaxis(evidence, -1, 0)
    precision_before = _precisions(weights)
    precision = precision_before + added_precision
    means = (precision_before * _means(weights) + added_shift) / precision
    explained = 1 - 1 / precision
    return np.stack([means, explained], axis=-1)


def _means(weights: Array) -> Array:
    return weights[..., 0]


def _precisions(weights: Array) -> Array:
    explained = weights[..., 1]
    return 1 / np.maximum(1 - explained, _LEAST_VARIANCE)
